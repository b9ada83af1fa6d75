"""The regressions of a fit: on atoms that pursuit selects, and on their interactions with action features."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dpotrs
from threadpoolctl import ThreadpoolController

from ...dictionaries import Dictionary, Indicators, Sample
from ...dictionaries.base import Atoms, ConcatenatedAtoms, Matrix, compute_chunk_size, to_dense
from ...dictionaries.polynomial import DegreeScales, PolynomialAtoms
from ...sparse.pursuit import run_simultaneous_omp
from .. import hyperparameters

RELATIVE_RIDGE = 1e-5  # of an atom's squared norm, which covers the rounding of sums in single precision
MAX_FULL_GRAM_ATOMS = 3000  # among more, it is cheaper to compute only the columns that pursuit reads
MAX_DENSE_ATOMS = 1000
TINY = float(np.finfo(np.float32).tiny)


def build_atoms(
    dictionary: Dictionary, sample: Sample, trend: DegreeScales | None, rng: np.random.Generator
) -> ConcatenatedAtoms:
    """Return the atoms of `dictionary` on `sample`, drawn with `rng`.

    A built-in dictionary also gets indicators of the categories in use, and polynomial atoms with the scales `trend`.
    """
    parts = list(dictionary.get_members())
    is_builtin = any(part.is_builtin for part in parts)
    if is_builtin and sample.inputs.has_categories and Indicators() not in parts:
        parts.append(Indicators())
    members = [part.build(sample, rng) for part in parts]
    if is_builtin and trend:
        members.append(PolynomialAtoms.from_scaler(sample.metric_scaler, trend))
    return ConcatenatedAtoms(tuple(members))


def build_dense_atoms(dictionary: Dictionary, sample: Sample, trend: DegreeScales, rng: np.random.Generator) -> Atoms:
    """Return `build_atoms(dictionary, sample, trend, rng)`, without the rarest indicators beyond MAX_DENSE_ATOMS."""
    atoms = build_atoms(dictionary, sample, trend, rng)
    if len(atoms) <= MAX_DENSE_ATOMS:
        return atoms
    nonzero_counts = (build_design_matrix(atoms, sample.states, np.float32) != 0).sum(axis=0)
    return atoms.select(np.flatnonzero(nonzero_counts * MAX_DENSE_ATOMS > len(sample.states)))


def build_design_matrix(atoms: Atoms, states: np.ndarray, dtype: DTypeLike) -> Matrix:
    """Return the values (N, m) of `atoms` at `states` (N, d) in `dtype`, computed in cache-sized blocks of rows."""
    block_size = compute_chunk_size(len(atoms))
    first_block = atoms(states[:block_size], dtype)
    if len(states) <= block_size:
        return first_block
    starts = range(block_size, len(states), block_size)
    if sparse.issparse(first_block):
        blocks = [sparse.csr_array(atoms(states[start : start + block_size], dtype)) for start in starts]
        return sparse.vstack([first_block, *blocks], format="csr", dtype=dtype)
    matrix = np.empty((len(states), len(atoms)), dtype)
    matrix[:block_size] = first_block
    for start in starts:
        matrix[start : start + block_size] = to_dense(atoms(states[start : start + block_size], dtype))
    return matrix


def compute_cholesky_factor(gram: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor (k, k) of `gram`, after the least jitter that makes it positive definite.

    Even with a ridge it may not be, since atoms can coincide and are rounded to single precision.
    """
    diagonal = gram.diagonal()
    jitter = 1e-12
    factor, has_failed = dpotrf(gram.T, lower=True)
    while has_failed and jitter < 1:
        factor, has_failed = dpotrf(gram.T + np.diag(jitter * (diagonal + (diagonal.mean() or 1.0))), lower=True)
        jitter *= 100
    return factor


def make_cholesky_solver(gram: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps b (k, ...) to the x (k, ...) with `gram` @ x = b."""
    factor = compute_cholesky_factor(gram)
    return lambda right_side: dpotrs(factor, right_side, lower=True)[0]


def _compute_gram(features: Matrix, weights: np.ndarray) -> np.ndarray:
    weighted_features = features * np.sqrt(weights)[:, None]
    return to_dense(weighted_features.T @ weighted_features).astype(float)


class RidgeRegression:
    """Ridge regression on `features` (n, m) with sample `weights` (n,), both in single precision.

    gram: (m, m) without the ridge. Pass it if it is known.
    ridges: (m,) each feature's penalty.
    """

    def __init__(self, features: np.ndarray, weights: np.ndarray, ridge: float, gram: np.ndarray | None = None) -> None:
        self.features = features
        self.weights = weights
        self.ridge = ridge
        self.gram = _compute_gram(features, weights) if gram is None else gram
        self.ridges = ridge + RELATIVE_RIDGE * self.gram.diagonal()
        self._solve = make_cholesky_solver(self.gram + np.diag(self.ridges))

    def fit(self, targets: np.ndarray) -> np.ndarray:
        """Return the coefficients (m,) for `targets` (n,), or (m, t) for (n, t)."""
        correlations = (targets.T * self.weights).astype(np.float32) @ self.features
        return self._solve(correlations.T).astype(np.float32)

    def compute_residuals(self, targets: np.ndarray) -> np.ndarray:
        """Return the residuals of `targets` (n,) or (n, t), after an intercept and the features."""
        centred = (targets - targets.mean(axis=0)).astype(np.float32)
        return centred - self.features @ self.fit(centred)


def select_atoms(
    features: Matrix, weights: np.ndarray, target_groups: list[np.ndarray], ridge: float, max_count: int, penalty: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the columns of `features` (n, m) in the order of simultaneous OMP, and the Gram matrix if it was computed.

    weights: (n,) the sample weights.
    target_groups: arrays (n, t), which count equally whatever their units.
    ridge: added to the diagonal of the Gram matrix.
    Pursuit stops at `max_count` columns, or where one removes less than `penalty` * log(n) / n of the error.
    """
    sample_count, atom_count = features.shape
    targets = np.hstack(target_groups)
    gram = _compute_gram(features, weights) if atom_count <= MAX_FULL_GRAM_ATOMS else None
    squared_norms = weights @ features**2 if gram is None else gram.diagonal()
    ridges = ridge + RELATIVE_RIDGE * squared_norms

    def compute_gram_column(index: int) -> np.ndarray:
        column = (to_dense(features[:, [index]]).ravel() * weights) @ features if gram is None else gram[index].copy()
        column[index] += ridges[index]
        return column

    group_indices = np.repeat(np.arange(len(target_groups)), [group.shape[1] for group in target_groups])
    order = run_simultaneous_omp(
        compute_gram_column,
        squared_norms + ridges,
        (targets.T * weights).astype(np.float32) @ features,
        group_indices,
        np.bincount(group_indices, weights @ targets**2),
        min(max_count, sample_count),
        penalty * np.log(sample_count) / sample_count,
    )
    return order, gram


@dataclass(frozen=True, eq=False)
class InteractionRegression:
    """A `regression` whose column i is `atom_values[:, atom_indices[i]]` times action feature `action_indices[i]`.

    atom_values: (n, p) the values of p atoms.
    action_feature_count: the number b of action features.
    """

    atom_values: np.ndarray
    atom_indices: np.ndarray
    action_indices: np.ndarray
    action_feature_count: int
    regression: RidgeRegression

    def fit_effects(self, targets: np.ndarray) -> np.ndarray:
        """Return the effect (n, b, t) of a unit of each action feature on `targets` (n, t), in each sample's state."""
        coefficients = np.zeros((self.atom_values.shape[1], self.action_feature_count, targets.shape[1]), np.float32)
        coefficients[self.atom_indices, self.action_indices] = self.regression.fit(targets)
        effects = self.atom_values @ coefficients.reshape(len(coefficients), -1)
        return effects.reshape(len(targets), self.action_feature_count, -1)


def select_interactions(
    atom_values: np.ndarray,
    action_features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    term_count: int,
    ridge: float,
) -> InteractionRegression:
    """Return about `term_count` products of `atom_values` (n, p) and `action_features` (n, b) for `targets` (n, t).

    The products are too many for a Gram matrix, so pursuit selects them in a few batches.
    weights, ridge: the sample weights (n,) and the ridge coefficient of the regression.
    """
    atom_rows = np.ascontiguousarray(atom_values.T)
    action_rows = np.ascontiguousarray(action_features.T)

    def build_regression(flat_indices: np.ndarray) -> InteractionRegression:
        action_indices, atom_indices = np.divmod(flat_indices, len(atom_rows))
        design = atom_rows[atom_indices]
        design *= action_rows[action_indices]
        regression = RidgeRegression(design.T, weights, ridge)
        return InteractionRegression(atom_values, atom_indices, action_indices, len(action_rows), regression)

    if len(atom_rows) * len(action_rows) <= term_count:
        return build_regression(np.arange(len(atom_rows) * len(action_rows)))
    weighted_action_rows = action_rows * weights
    squared_norms = (weighted_action_rows * action_rows) @ atom_values**2 + ridge + TINY
    selected = np.zeros(0, int)
    residuals = targets
    for _ in range(hyperparameters.INTERACTION_BATCH_COUNT):
        if len(selected):
            regression = build_regression(selected).regression
            residuals = targets - regression.features @ regression.fit(targets)
        normalized = residuals / (np.linalg.norm(residuals, axis=0) + TINY)  # so that no target's units matter
        squared_correlations = sum(((weighted_action_rows * column) @ atom_values) ** 2 for column in normalized.T)
        gains = (squared_correlations / squared_norms).ravel()
        gains[selected] = -1
        selected = np.union1d(selected, np.argsort(-gains)[: term_count // hyperparameters.INTERACTION_BATCH_COUNT + 1])
    return build_regression(selected)


def use_one_thread() -> AbstractContextManager:
    """Return a context in which BLAS has one thread, since more cost a fit's small products more than they gain."""
    return _get_blas_controller().limit(limits=1)


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")
