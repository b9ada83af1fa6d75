"""Value Pursuit Iteration as published, and fitted Q-iteration. docs/vpi.md describes the presets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.linalg import block_diag

from ..actions import ActionSet
from ..data import Transitions
from ..dictionaries import Dictionary
from ..dictionaries.base import ConcatenatedAtoms, to_dense
from ..dictionaries.centres import draw_quantized_centres
from ..dictionaries.polynomial import DegreeScales
from ..dictionaries.rbf import RadialAtoms
from ..policy.links import Sigmoid, Truncation
from ..policy.q_function import LearnedAtom, QFunction, ValueBounds, add_learned_atoms
from ..sparse.pursuit import run_omp
from . import hyperparameters
from .base import Algorithm, Fit
from .batch import Batch
from .features.ordinality import detect_ordinal_actions
from .features.regression import build_atoms, build_design_matrix, make_cholesky_solver
from .features.representation import StateRepresentation
from .settings import VPISettings
from .trajectories import ValueRange

SIGMOID_QUANTILES = (0.25, 0.5, 0.75)
RESIDUAL_ATOM_COUNT = 12
RESIDUAL_WIDTHS = (0.15, 0.3)
VALIDATION_PERIOD = 5  # one block in this many is held out
VALIDATION_BLOCK_SIZE = 10
MAX_RIDGE_COLUMNS = 16_000
# Of the Legendre polynomials of an action component, from degree 1 up. A smaller scale is a larger effective ridge.
CONTINUOUS_DEGREE_SCALES = (3.0, 2.0, 0.4, 0.25)
ORDINAL_DEGREE_SCALES = (0.6, 0.6, 0.6)


@dataclass(frozen=True)
class ValuePursuitIteration(Algorithm):
    """Algorithm 1 of A. Farahmand and D. Precup, "Value Pursuit Iteration", NeurIPS 2012.

    It is fitted Q-iteration whose regression is orthogonal matching pursuit (OMP) on state-action atoms, and whose
    dictionary grows by link functions of each iterate. With `selection="all"`, the regression is ridge on all atoms:
    that is plain fitted Q-iteration (D. Ernst, P. Geurts and L. Wehenkel, JMLR 2005).
    """

    dictionary: Dictionary
    settings: VPISettings

    can_resample = True

    def fit(
        self,
        draw_batch: Callable[[], Batch],
        representation: StateRepresentation,
        previous_q: QFunction | None,
        rng: np.random.Generator,
    ) -> Fit:
        settings = self.settings
        iterate = _Iterate(self.dictionary, settings, draw_batch(), representation, rng)  # Q_0 = 0 on B_0
        is_pursuit = settings.selection != "all"
        for iteration in range(settings.iterations):
            if iteration:
                iterate.use_batch(draw_batch())  # the dataset D_k
            scores = (
                previous_q.compute_scores(iterate.states) if previous_q and not iteration else iterate.compute_scores()
            )
            targets = iterate.compute_bellman_targets(scores)  # r + gamma max Q_k, with Q_k truncated
            if iteration and is_pursuit and settings.learned_atoms:
                iterate.extend_dictionary(scores, targets)  # B'_k, from the link functions of Q_k
            # OMP, with the complexity-regularized choice of its number of atoms, gives Q_{k+1}.
            iterate.set_coefficients(iterate.run_omp(targets) if is_pursuit else iterate.solve_ridge(targets))
        return iterate.to_fit()


class _Iterate:
    """The dictionary and the Q-function of the current iteration, evaluated on the current batch.

    The regression's columns are each of m atoms times each of b functions of the action, and then the learned atoms.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        settings: VPISettings,
        batch: Batch,
        representation: StateRepresentation,
        rng: np.random.Generator,
    ) -> None:
        self._settings = settings
        self._representation = representation
        self._actions = batch.actions
        data, sample = batch.trajectories.data, representation.sample
        max_value = np.abs(data.rewards).max() / (1 - batch.trajectories.gamma)
        self._bounds = ValueBounds(*ValueRange.from_bounds(-max_value, max_value), offset=0.0)
        self._action_basis = _build_action_basis(batch.actions, data, sample.inputs.columns)
        trend = (
            DegreeScales(0.0, hyperparameters.LINEAR_SCALE, hyperparameters.QUADRATIC_SCALE) if settings.trend else None
        )
        self._atoms = build_atoms(dictionary, replace(sample, all_states=data.observations), trend, rng)
        self._initial_atom_count = len(self._atoms)
        self._learned_atoms: list[LearnedAtom] = []
        self.set_coefficients(np.zeros(self._product_count))
        self._evaluate_dictionary(batch)

    def _evaluate_dictionary(self, batch: Batch) -> None:
        self._batch = batch
        data = batch.trajectories.data
        self._features = build_design_matrix(self._atoms, self.states, np.float64)
        self._action_factors = (self._actions.compute_head_weights(data.actions) @ self._action_basis.T).T
        is_validation = self._settings.selection == "validation" and data.make_holdout_mask(
            VALIDATION_PERIOD, VALIDATION_BLOCK_SIZE
        )
        self._training_weights = np.where(is_validation, 0.0, batch.weights)
        self._gram_columns: dict[int, np.ndarray] = {}
        self._solver: Callable[[np.ndarray], np.ndarray] | None = None
        self._learned_values: list[np.ndarray] = []  # (heads, N) each
        for atom in self._learned_atoms:
            self._learned_values.append(
                atom.link(self._bounds.truncate(self._compute_scores(atom.weights, atom.learned_atom_weights)))
            )

    @property
    def states(self) -> np.ndarray:
        """(N, d) of the current batch."""
        return self._batch.trajectories.states

    @property
    def _product_count(self) -> int:
        return len(self._action_basis) * len(self._atoms)

    def use_batch(self, batch: Batch) -> None:
        """Make `batch` the data of the next regression."""
        if batch is not self._batch:
            self._evaluate_dictionary(batch)

    def set_coefficients(self, coefficients: np.ndarray) -> None:
        """Make the regression's `coefficients` (b * m + learned atoms,) the current Q-function."""
        product_weights, self._learned_weights = np.split(coefficients, [self._product_count])
        self._weights = self._action_basis.T @ product_weights.reshape(len(self._action_basis), -1)
        self._support_size = int(np.count_nonzero(coefficients))

    def compute_scores(self) -> np.ndarray:
        """Return the current Q-values (heads, N), before truncation."""
        return self._compute_scores(self._weights, self._learned_weights)

    def compute_bellman_targets(self, scores: np.ndarray) -> np.ndarray:
        """Return r + gamma max Q (n,), for the Q-values `scores` (heads, N) after truncation."""
        trajectories = self._batch.trajectories
        values = self._bounds.truncate(self._actions.compute_values(scores, self._batch.select_greedy_actions(scores)))
        return trajectories.data.rewards + trajectories.discounts * values[trajectories.next_state_indices]

    def extend_dictionary(self, scores: np.ndarray, targets: np.ndarray) -> None:
        """Add the link functions of the current `scores` (heads, N), and radial atoms where they miss `targets`."""
        predictions = self._select_taken(scores)
        for link in self._iterate_links(predictions):
            self._learned_atoms.append(LearnedAtom(link, self._weights, self._learned_weights, 0.0))
            self._learned_values.append(link(self._bounds.truncate(scores)))
        if "residual" in self._settings.links:
            scaler = self._representation.sample.inputs
            states = self.states[np.argsort(-np.abs(targets - predictions))[:RESIDUAL_ATOM_COUNT]]
            atoms = RadialAtoms(
                scaler, draw_quantized_centres(scaler, states), np.resize(RESIDUAL_WIDTHS, len(states)), "matern"
            )
            self._atoms = ConcatenatedAtoms((*self._atoms.members, atoms))
            self._features = np.hstack([to_dense(self._features), atoms(self.states)])
            self._gram_columns.clear()

    def run_omp(self, targets: np.ndarray) -> np.ndarray:
        """Return the coefficients of OMP on `targets` (n,), at the best length of its path.

        That is where the truncated fit has the least validation error, or the least error plus complexity penalty.
        """
        count = len(targets)
        features = self._features[:count]
        weights = self._training_weights
        learned_features = np.reshape([self._select_taken(values) for values in self._learned_values], (-1, count))

        def get_column(index: int) -> np.ndarray:
            if index >= self._product_count:
                return learned_features[index - self._product_count]
            basis_index, atom_index = divmod(index, len(self._atoms))
            return to_dense(features[:, [atom_index]]).ravel() * self._action_factors[basis_index]

        def compute_gram_column(index: int) -> np.ndarray:
            if index not in self._gram_columns:
                self._gram_columns[index] = self._correlate(get_column(index))
            column = np.r_[self._gram_columns[index], learned_features @ (weights * get_column(index))]
            column[index] += self._settings.action_ridge
            return column

        product_norms = ((self._action_factors**2 * weights) @ features**2).ravel()
        squared_norms = np.r_[product_norms, learned_features**2 @ weights]
        squared_norms[squared_norms > 0] += self._settings.action_ridge
        correlations = np.r_[self._correlate(targets), learned_features @ (weights * targets)]
        max_count = min(self._representation.sample.scale_atom_count(self._settings.max_atoms), count)
        path = run_omp(compute_gram_column, squared_norms, correlations, max_count)
        coefficients = np.zeros(len(squared_norms))
        if len(path.order):
            predictions = self._bounds.truncate(
                path.support_path @ np.array([get_column(index) for index in path.order])
            )
            validation_weights = self._batch.weights - weights
            errors = (predictions - targets) ** 2 @ (validation_weights if validation_weights.any() else weights)
            if not validation_weights.any():
                errors += self._settings.penalty * np.log(count) / count * errors.min() * np.arange(1, len(errors) + 1)
            coefficients[path.order] = path.support_path[errors.argmin()]
        return coefficients

    def solve_ridge(self, targets: np.ndarray) -> np.ndarray:
        """Return the coefficients of ridge regression on `targets` (n,), in its dual form if that is smaller."""
        count, column_count = len(targets), self._product_count
        weights, ridge = self._training_weights, self._settings.action_ridge
        if min(count, column_count) > MAX_RIDGE_COLUMNS:
            raise ValueError(
                f"selection='all' with {column_count:,} atoms needs too much memory: use selection='penalty'."
            )
        is_dual = column_count > count
        if self._solver is None:
            features = to_dense(self._features[:count])
            if is_dual:
                kernel = (features @ features.T) * (self._action_factors.T @ self._action_factors)
                self._solver = make_cholesky_solver(kernel + np.diag(ridge / weights))
            else:
                design = np.hstack([features * (np.sqrt(weights) * factor)[:, None] for factor in self._action_factors])
                self._solver = make_cholesky_solver(design.T @ design + ridge * np.eye(column_count))
        return self._correlate(self._solver(targets) / weights) if is_dual else self._solver(self._correlate(targets))

    def to_fit(self) -> Fit:
        """Return the current Q-function, without its unused atoms, and its statistics."""
        scores = self.compute_scores()
        bellman_errors = self.compute_bellman_targets(scores) - self._select_taken(scores)
        q = QFunction(
            atoms=self._atoms,
            weights=self._weights,
            learned_atoms=tuple(self._learned_atoms),
            learned_atom_weights=self._learned_weights,
            bounds=self._bounds,
            relevance=self._representation.relevance,
            bellman_error=float(np.sqrt(np.mean(bellman_errors**2))),
            feature_moments=self._representation.sample.moments,
            transition_count=len(self._representation.sample.all_states),
            action_support=self._batch.action_support,
            action_mask_model=self._batch.mask_model,
        )
        added_weights = np.r_[self._learned_weights, self._weights[:, self._initial_atom_count :].ravel()]
        return Fit.from_q(
            q.prune_atoms(),
            atoms_chosen=self._support_size,
            atoms_available=self._product_count + len(self._learned_atoms),
            learned_atoms=int(np.count_nonzero(added_weights)),
        )

    def _compute_scores(self, weights: np.ndarray, learned_weights: np.ndarray) -> np.ndarray:
        """Return (heads, N). `weights` may be from before the dictionary grew."""
        padded = np.pad(weights, ((0, 0), (0, len(self._atoms) - weights.shape[1])))
        return add_learned_atoms(
            np.ascontiguousarray((self._features @ padded.T).T), learned_weights, self._learned_values
        )

    def _select_taken(self, scores: np.ndarray) -> np.ndarray:
        return self._actions.compute_values(scores, self._batch.trajectories.data.actions)

    def _iterate_links(self, predictions: np.ndarray) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        yield Truncation()
        for link in self._settings.links:
            if callable(link):
                yield link
            elif link == "sigmoid" and predictions.std():
                for centre in np.quantile(predictions, SIGMOID_QUANTILES):
                    yield Sigmoid(float(centre), float(predictions.std()) / 2)

    def _correlate(self, values: np.ndarray) -> np.ndarray:
        """Return the inner product (b * m,) of `values` (n,) with each atom times each function of the action."""
        return ((self._action_factors * (self._training_weights * values)) @ self._features[: len(values)]).ravel()


def _build_action_basis(actions: ActionSet, data: Transitions, columns: np.ndarray) -> np.ndarray:
    """Return the functions (b, heads) of the action that multiply each atom: indicators of choices, and polynomials."""
    if actions.is_single_discrete:
        return np.eye(actions.n_heads)

    def build_polynomials(head_count: int, degree_scales: tuple[float, ...]) -> np.ndarray:
        return (legvander(np.linspace(-1, 1, head_count), len(degree_scales))[:, 1:] * degree_scales).T

    if actions.is_continuous:
        blocks = [build_polynomials(count, CONTINUOUS_DEGREE_SCALES) for count in actions.head_counts]
    else:
        blocks = [
            np.vstack([build_polynomials(count, ORDINAL_DEGREE_SCALES if is_ordinal else ()), np.eye(count)])
            for count, is_ordinal in zip(actions.head_counts, detect_ordinal_actions(data, columns), strict=True)
        ]
    return np.vstack([np.ones(actions.n_heads), actions.n_components * block_diag(*blocks)])
