"""The Dantzig selector family: plain, generalised, weighted, multi-stage and ODDS."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from .homotopy import BoundRule, DantzigResult, solve_dantzig_lp
from .validation import validate_matrix, validate_regression_data

DEFAULT_BOUND_FACTOR = 0.7


def make_noise_bound_rule(X: np.ndarray, y: np.ndarray, factor: float) -> BoundRule:
    """Return a rule that accepts bounds up to `factor` * sqrt(2 ln m) * rms(X b - y), for `X` (n, m) and `y` (n,)."""
    multiplier = factor * np.sqrt(2 * np.log(max(X.shape[1], 2)))

    def compute_max_bounds(coefs: np.ndarray) -> np.ndarray:
        support = coefs.any(axis=0)
        return multiplier * np.sqrt(np.mean((coefs[:, support] @ X[:, support].T - y) ** 2, axis=1))

    return compute_max_bounds


def dantzig_selector(
    X: ArrayLike,
    y: ArrayLike,
    bound: float | BoundRule | None = None,
    denoiser: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    stages: int = 1,
    path: bool = False,
) -> DantzigResult:
    """Minimise sum(weights * |b|) subject to |Q'(X b - y)| <= bound, without rescaling `X` (n, m) or `y` (n,).

    bound: by default, the first breakpoint of the path that is within the noise level of its own residual.
    denoiser: Q (n, p), by default X.
    weights: (m,) non-negative, by default ones.
    stages: each stage after the first solves again, with smaller weights on the large coefficients.
    path: whether to also return every breakpoint of the last stage.
    """
    X, y = validate_regression_data(X, y)
    Q = X if denoiser is None else validate_matrix(denoiser, "denoiser")
    costs = np.ones(X.shape[1]) if weights is None else np.asarray(weights, dtype=float)
    if len(Q) != len(X):
        raise ValueError(f"denoiser has {len(Q)} rows: it needs one for each of the {len(X)} rows of X.")
    if costs.shape != X.shape[1:] or not (np.isfinite(costs) & (costs >= 0)).all():
        raise ValueError(
            f"weights is {np.array2string(costs, threshold=10)}, of shape {costs.shape}: "
            f"pass {X.shape[1]} finite, non-negative numbers, one for each column of X."
        )
    if stages < 1:
        raise ValueError(f"stages is {stages}: use 1 for the plain selector, or more to reweight.")
    if bound is None:
        bound = make_noise_bound_rule(X, y, DEFAULT_BOUND_FACTOR * np.linalg.norm(Q) / np.sqrt(Q.shape[1]))
    elif not callable(bound) and not bound >= 0:
        raise ValueError(f"bound is {bound}: pass a non-negative number, or None to select it automatically.")

    matrix = Q.T @ X
    target = y @ Q
    result = solve_dantzig_lp(matrix, target, costs, bound, path)
    for _ in range(stages - 1):  # iteratively reweighted l1 minimisation
        magnitudes = np.abs(result.coef)
        if magnitudes.any():
            result = solve_dantzig_lp(matrix, target, costs / (magnitudes + 0.1 * magnitudes.max()), bound, path)
    return result


def odds(
    X: ArrayLike,
    y: ArrayLike,
    bound: float | BoundRule | None = None,
    radius: float = 1.0,
    weights: ArrayLike | None = None,
    stages: int = 1,
    path: bool = False,
) -> DantzigResult:
    """Solve the Dantzig selector with Q = `denoising_matrix(X, radius)`.

    The columns of `X` (n, m) are scaled to unit norm for both steps, and the coefficients are scaled back. The
    other arguments and the result are those of `dantzig_selector`.
    """
    X, y = validate_regression_data(X, y)
    normalized, norms = _normalize_columns(X)
    normalized_bound = (lambda coefs: bound(coefs / norms)) if callable(bound) else bound
    denoiser = denoising_matrix(normalized, radius)
    result = dantzig_selector(normalized, y, normalized_bound, denoiser, weights, stages, path)
    return replace(result, coef=result.coef / norms, path=result.path / norms)


def _normalize_columns(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` (n, m) with columns of norm 1, and the divisors (m,). Zero columns stay zero."""
    norms = np.linalg.norm(X, axis=0)
    norms[norms == 0] = 1.0
    return X / norms, norms


def _compute_denoising_weights(gram: np.ndarray, radius: float) -> np.ndarray:
    """Return W (m, m) with Q = X W, from `gram` = X'X. Column j is (gram + mu_j I)^-1 e_j, within the range of X'."""
    if not 0 < radius < np.inf:
        raise ValueError(f"radius is {radius}: pass a positive number, such as 1.")
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > eigenvalues[-1] * len(gram) * np.finfo(float).eps
    eigenvalues, eigenvectors = eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]
    numerators = eigenvectors * eigenvectors * eigenvalues
    mu = np.zeros(len(gram))
    for _ in range(100):  # Newton's method on the secular equation 1 / |q_j| = 1 / radius, nearly linear in mu_j
        reciprocals = 1 / (eigenvalues + mu[:, None])
        terms = numerators * reciprocals * reciprocals
        squared_norms = terms.sum(axis=1)
        excess = np.sqrt(squared_norms) / radius - 1
        is_violated = excess > 1e-10
        if not is_violated.any():
            break
        mu[is_violated] += (excess * squared_norms)[is_violated] / np.einsum("ij,ij->i", terms, reciprocals)[
            is_violated
        ]
    return eigenvectors @ (eigenvectors * reciprocals).T


def denoising_matrix(X: ArrayLike, radius: float = 1.0) -> np.ndarray:
    """Return the Q (n, m) that minimises |Q'X - I| with column norms of at most `radius`.

    The columns of `X` (n, m) are first scaled to unit norm.
    """
    normalized, _ = _normalize_columns(validate_matrix(X))
    return normalized @ _compute_denoising_weights(normalized.T @ normalized, radius)
