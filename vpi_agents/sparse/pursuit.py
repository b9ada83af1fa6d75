"""Orthogonal matching pursuit (OMP) on a Gram matrix that is read one column at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import daxpy, dtrsv
from scipy.linalg.lapack import dtrtri

from .validation import validate_regression_data

SelectionRule = Literal["omp", "order-recursive"]

# An atom with less than this fraction of its squared norm outside the selected span would make the factor singular.
LINEAR_DEPENDENCE_TOLERANCE = 1e-11
# A score below this fraction of the first is the rounding error of an exact fit.
MIN_RELATIVE_SCORE = 1e-24
# A group of targets counts as fitted once this fraction of its sum of squares remains: single-precision rounding.
EXACT_FIT_TOLERANCE = 1e-5


@dataclass(frozen=True)
class OMPResult:
    """The result of k steps of pursuit over `n_atoms` atoms.

    order: (k,) the indices of the atoms, in order of selection.
    cholesky_factor: (k, k) the lower Cholesky factor of their Gram matrix.
    projections: (k,) the target along each orthonormalised atom. Its square is that step's decrease in squared error.
    """

    n_atoms: int
    order: np.ndarray
    cholesky_factor: np.ndarray
    projections: np.ndarray

    @cached_property
    def coef(self) -> np.ndarray:
        """(n_atoms,) the least-squares coefficients after the last step."""
        coef = np.zeros(self.n_atoms)
        if len(self.order):
            coef[self.order] = dtrsv(self.cholesky_factor.T, self.projections)
        return coef

    @cached_property
    def support_path(self) -> np.ndarray:
        """(k, k): row i holds the coefficients of the atoms in `order` after i + 1 steps."""
        if not len(self.order):
            return np.zeros((0, 0))
        inverse_factor, _ = dtrtri(self.cholesky_factor.T)
        return np.cumsum(inverse_factor.T * self.projections[:, None], axis=0)

    @property
    def path(self) -> np.ndarray:
        """(k, n_atoms): row i holds all coefficients after i + 1 steps."""
        path = np.zeros((len(self.order), self.n_atoms))
        path[:, self.order] = self.support_path
        return path


def run_omp(
    get_gram_column: Callable[[int], np.ndarray],
    squared_norms: np.ndarray,
    correlations: np.ndarray,
    max_atoms: int,
    rule: SelectionRule = "omp",
) -> OMPResult:
    """Select at most `max_atoms` of m atoms by OMP, with an incremental Cholesky factorization.

    get_gram_column: maps j to X'x_j (m,).
    squared_norms: (m,) diag(X'X).
    correlations: (m,) X'y.
    rule: "omp" selects the unit-norm atom most correlated with the residual, and "order-recursive" the atom that
        reduces the error most. Neither depends on the atoms' scales.
    """
    max_steps = min(max_atoms, len(squared_norms))
    inner_products = np.empty((max_steps, len(squared_norms)))  # of each orthonormalised atom with every atom
    order = np.empty(max_steps, int)
    projections = np.empty(max_steps)
    correlations = correlations.astype(float)
    # Each atom's squared norm outside the selected span, or inf once it is excluded.
    residual_squared_norms = np.where(squared_norms > 0, squared_norms, np.inf).astype(float)
    score_divisors = residual_squared_norms if rule == "order-recursive" else residual_squared_norms.copy()
    scores = np.empty(len(squared_norms))
    min_score = 0.0
    step = 0
    with np.errstate(divide="ignore", invalid="ignore"):
        while step < max_steps:
            np.multiply(correlations, correlations, out=scores)
            scores /= score_divisors
            best = int(scores.argmax())
            if residual_squared_norms[best] <= LINEAR_DEPENDENCE_TOLERANCE * squared_norms[best]:
                is_dependent = residual_squared_norms <= LINEAR_DEPENDENCE_TOLERANCE * squared_norms
                residual_squared_norms[is_dependent] = score_divisors[is_dependent] = np.inf
                continue
            if not scores[best] > min_score:
                break
            if step == 0:
                min_score = MIN_RELATIVE_SCORE * scores[best]
            inverse_norm = residual_squared_norms[best] ** -0.5
            row = inner_products[step]
            np.subtract(get_gram_column(best), inner_products[:step, best] @ inner_products[:step], out=row)
            row *= inverse_norm
            order[step] = best
            projections[step] = correlations[best] * inverse_norm
            daxpy(row, correlations, a=-projections[step])
            residual_squared_norms -= row * row
            residual_squared_norms[best] = score_divisors[best] = np.inf
            step += 1
    return OMPResult(
        len(squared_norms), order[:step], np.tril(inner_products[:step, order[:step]].T), projections[:step]
    )


def omp(X: ArrayLike, y: ArrayLike, max_atoms: int | None = None, rule: SelectionRule = "omp") -> OMPResult:
    """Fit `y` (n,) with at most `max_atoms` columns of `X` (n, m), or until the fit is exact.

    rule: "omp" selects the column most correlated with the residual, and "order-recursive" the one that reduces the
        error most.

    The result holds `.coef` (m,), the `.order` of the selected columns and the whole `.path`. Zero and linearly
    dependent columns are never selected.
    """
    X, y = validate_regression_data(X, y)
    if rule not in ("omp", "order-recursive"):
        raise ValueError(f"Unknown rule {rule!r}: use 'omp' or 'order-recursive'.")
    if max_atoms is not None and (not isinstance(max_atoms, int | np.integer) or max_atoms < 0):
        raise ValueError(f"max_atoms is {max_atoms!r}: pass a non-negative integer, or None for no limit.")
    max_steps = min(X.shape) if max_atoms is None else min(max_atoms, *X.shape)
    if X.shape[1] <= 12 * max_steps:  # one matrix product is then faster than a pass over X for each step
        gram = X.T @ X
        return run_omp(lambda j: gram[j], gram.diagonal(), y @ X, max_steps, rule)
    return run_omp(lambda j: X[:, j].copy() @ X, np.einsum("ij,ij->j", X, X), y @ X, max_steps, rule)


def run_simultaneous_omp(
    get_gram_column: Callable[[int], np.ndarray],
    squared_norms: np.ndarray,
    correlations: np.ndarray,
    group_indices: np.ndarray,
    group_sums_of_squares: np.ndarray,
    max_atoms: int,
    min_gain: float,
) -> np.ndarray:
    """Return the indices (k,) of at most `max_atoms` atoms that t targets share, by simultaneous order-recursive OMP.

    get_gram_column: maps j to X'x_j (m,).
    squared_norms: (m,) diag(X'X).
    correlations: (t, m) X'y for each target y.
    group_indices: (t,) the group of each target.
    group_sums_of_squares: (g,) the total sum of squares of each group's targets.
    min_gain: the pursuit stops when no atom gains more. An atom's gain is the fraction of each group's remaining error
        that it removes, summed over the groups, so it does not depend on their units.
    """
    inner_products = np.empty((min(max_atoms, len(squared_norms)), len(squared_norms)))
    order: list[int] = []
    correlations = correlations.astype(float)
    residual_squared_norms = np.where(squared_norms > 0, squared_norms, np.inf).astype(float)
    dependence_thresholds = LINEAR_DEPENDENCE_TOLERANCE * squared_norms
    group_errors = group_sums_of_squares * (1 + EXACT_FIT_TOLERANCE) + np.finfo(float).tiny
    for step, row in enumerate(inner_products):
        gains = (1 / group_errors)[group_indices] @ correlations**2 / residual_squared_norms
        best = int(gains.argmax())
        if not gains[best] > min_gain:
            break
        inverse_norm = residual_squared_norms[best] ** -0.5
        np.subtract(get_gram_column(best), inner_products[:step, best] @ inner_products[:step], out=row)
        row *= inverse_norm
        projections = correlations[:, best] * inverse_norm
        correlations -= projections[:, None] * row
        group_errors -= np.bincount(group_indices, projections**2)
        residual_squared_norms -= row * row
        residual_squared_norms[best] = 0
        residual_squared_norms[residual_squared_norms <= dependence_thresholds] = np.inf
        order.append(best)
    return np.array(order, int)
