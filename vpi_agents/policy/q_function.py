"""A fitted Q-function: linear in a dictionary's atoms, and in the atoms that earlier iterations learned.

The weights give *scores*, which equal the Q-values before truncation. In files of formats 1 to 3, the action gaps of
the scores are larger than those of the Q-values. Only this module converts between the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..actions import ActionSet
from ..dictionaries import Atoms
from ..dictionaries.base import apply_in_chunks
from ..dictionaries.scaling import FeatureRelevance, ProjectedFeatureScaler, RobustMoments
from .action_constraints import ActionMaskModel, ActionSupport
from .behavior_policy import BehaviourPolicy
from .history import HistoryFeatures
from .links import Truncation
from .out_of_distribution import OutOfDistributionDetector

UNSUPPORTED_PENALTY_FRACTION = 1e-3  # of the range of values


@dataclass(frozen=True)
class ValueBounds:
    """The range of a Q-function, and the conversion of its scores to values.

    low, high: the bounds on the values that the rewards allow.
    offset: the score where every atom is 0, that is, far from the data.
    action_gap_scale: the ratio of an action gap in scores to the same gap in Q-values.
    """

    low: float
    high: float
    offset: float
    action_gap_scale: float = 1.0

    @cached_property
    def min_score(self) -> float:
        """The lower bound of the truncated scores."""
        return self.high - self.action_gap_scale * (self.high - self.low)

    @property
    def unsupported_action_penalty(self) -> float:
        """The distance below `min_score` at which an unsupported action is scored."""
        return UNSUPPORTED_PENALTY_FRACTION * (self.high - self.low)

    def truncate(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores`, of any shape, clipped to [`min_score`, `high`]."""
        return np.minimum(np.maximum(scores, self.min_score), self.high)

    def to_state_values(self, best_scores: np.ndarray) -> np.ndarray:
        """Return the state values (n,): the greedy actions' `best_scores` (n,), clipped to [`low`, `high`]."""
        return np.minimum(np.maximum(best_scores, self.low), self.high)

    def to_value_gaps(self, score_gaps: Any) -> Any:
        """Convert `score_gaps`, a number or an array of differences between scores, to differences of Q-values."""
        return score_gaps / self.action_gap_scale

    def to_q_values(self, scores: np.ndarray, best_scores: np.ndarray) -> np.ndarray:
        """Convert `scores` (..., n) to Q-values, in states whose greedy actions have `best_scores` (n,)."""
        return self.to_state_values(best_scores) - self.to_value_gaps(best_scores - scores)


@dataclass(frozen=True, eq=False)
class LearnedAtom:
    """An atom of Value Pursuit Iteration: `link` of an earlier truncated Q-function, minus `shift`.

    weights: (heads, m) that Q-function's coefficients of the dictionary's atoms.
    learned_atom_weights: its coefficients of the learned atoms that precede this one.
    """

    link: Callable[[np.ndarray], np.ndarray]
    weights: np.ndarray
    learned_atom_weights: np.ndarray
    shift: float


def add_learned_atoms(scores: np.ndarray, coefficients: np.ndarray, learned_values: list[np.ndarray]) -> np.ndarray:
    """Add the sum of `coefficients[i] * learned_values[i]` to `scores` (heads, n) in place, and return `scores`."""
    for index, coefficient in enumerate(coefficients.tolist()):
        if coefficient:
            scores += coefficient * learned_values[index]
    return scores


@dataclass(frozen=True, eq=False)
class LinearQFunction:
    """score = `bounds.offset` + `weights` (heads, m) · `atoms` + `learned_atom_weights` · `learned_atoms`.

    relevance: the result of feature screening.
    bellman_error: the root mean squared Bellman error of the fit.
    feature_moments: the mean and scale of each feature in the training data.
    transition_count: the size of the training data.
    tabular_pair_count: the number of state-action pairs with tabular values, or 0 for a fit on atoms.
    projected_scaler: the coordinates of the learned metric, if the fit used one.
    """

    atoms: Atoms
    weights: np.ndarray
    bounds: ValueBounds
    relevance: FeatureRelevance
    bellman_error: float
    feature_moments: RobustMoments
    transition_count: int
    learned_atoms: tuple[LearnedAtom, ...] = ()
    learned_atom_weights: np.ndarray = field(default_factory=lambda: np.zeros(0))
    tabular_pair_count: int = 0
    projected_scaler: ProjectedFeatureScaler | None = None

    def compute_linear_scores(self, states: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Return the scores (heads, n) of `states` (n, d), with no penalty for unsupported actions.

        dtype: the precision in which the atoms are evaluated.
        """
        return apply_in_chunks(lambda chunk: self._compute_linear_chunk(chunk, dtype), states, self.weights.shape[1])

    def _compute_linear_chunk(self, states: np.ndarray, dtype: type) -> np.ndarray:
        weights, offsets = self._stacked_coefficients
        stacked_scores = self.atoms(states, dtype).dot(weights).T + offsets
        head_count = len(self.weights)
        learned_values: list[np.ndarray] = []
        # Each learned atom consumes one block of `head_count` rows, and the last block is this function's.
        for atom in self.learned_atoms:
            earlier_scores = add_learned_atoms(stacked_scores[:head_count], atom.learned_atom_weights, learned_values)
            learned_values.append(atom.link(self.bounds.truncate(earlier_scores)))
            stacked_scores = stacked_scores[head_count:]
        return add_learned_atoms(stacked_scores, self.learned_atom_weights, learned_values)

    def compute_atom_weights(self) -> np.ndarray:
        """Return each atom's effective weight (heads, m) in the Q-values.

        It includes the contribution through learned atoms whose link is `Truncation`, and ignores nonlinear links.
        """
        expanded_weights: list[np.ndarray] = []
        for atom in self.learned_atoms:
            weights = add_learned_atoms(atom.weights.copy(), atom.learned_atom_weights, expanded_weights)
            expanded_weights.append(weights if isinstance(atom.link, Truncation) else np.zeros_like(weights))
        weights = add_learned_atoms(self.weights.copy(), self.learned_atom_weights, expanded_weights)
        mean_weights = weights.mean(axis=0)
        return mean_weights + self.bounds.to_value_gaps(weights - mean_weights)

    def prune_atoms(self) -> Self:
        """Return an equivalent Q-function without the dictionary atoms and the learned atoms that it never uses."""
        is_learned_used = np.pad(
            self.learned_atom_weights != 0, (0, len(self.learned_atoms) - len(self.learned_atom_weights))
        )
        is_atom_used = np.asarray(self.weights.any(axis=0))
        for index, atom in reversed(list(enumerate(self.learned_atoms))):
            if is_learned_used[index]:
                is_learned_used[: len(atom.learned_atom_weights)] |= atom.learned_atom_weights != 0
                is_atom_used[: atom.weights.shape[1]] |= atom.weights.any(axis=0)
        used_indices = np.flatnonzero(is_atom_used) if is_atom_used.any() else np.array([0])

        def select_used_columns(weights: np.ndarray) -> np.ndarray:
            padded = np.pad(weights, ((0, 0), (0, len(is_atom_used) - weights.shape[1])))
            return np.ascontiguousarray(padded[:, used_indices])

        return replace(
            self,
            atoms=self.atoms.select(used_indices),
            weights=select_used_columns(self.weights),
            learned_atoms=tuple(
                LearnedAtom(
                    atom.link,
                    select_used_columns(atom.weights),
                    atom.learned_atom_weights[is_learned_used[: len(atom.learned_atom_weights)]],
                    atom.shift,
                )
                for atom, is_used in zip(self.learned_atoms, is_learned_used, strict=True)
                if is_used
            ),
            learned_atom_weights=self.learned_atom_weights[is_learned_used[: len(self.learned_atom_weights)]],
        )

    @cached_property
    def _stacked_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights (m, r) and offsets (r, 1) of each learned atom's Q-function, followed by those of this one."""
        weights = np.vstack([*(atom.weights for atom in self.learned_atoms), self.weights])
        learned_weights = [*(atom.learned_atom_weights for atom in self.learned_atoms), self.learned_atom_weights]
        shifts = np.array([atom.shift for atom in self.learned_atoms])
        offsets = [self.bounds.offset - coefficients @ shifts[: len(coefficients)] for coefficients in learned_weights]
        return weights.T.copy(), np.repeat(offsets, len(self.weights))[:, None]


@dataclass(frozen=True, eq=False)
class QFunction(LinearQFunction):
    """A linear Q-function, with the models that the deployed policy adds to it.

    exploration_scale: the amount of exploration that costs little return, or 0 if it was not measured. For a Box it is
        a standard deviation in half-ranges, and otherwise the epsilon of temporally extended epsilon-greedy.
    action_support: set by an offline fit.
    action_mask_model: set by a fit on atoms, if the env masked any action.
    behaviour: the dataset's behaviour policy, towards which the policy is regularised.
    is_offline: whether `fit` produced this Q-function.
    history_features: the terms that follow the observation's features in a state.
    ood_detector: a summary of the training states. Formats 1 to 3 have none.
    is_withheld: whether `fit` validated no policy. It then gives Q-values and a warm start for `learn`, but must
        not act.
    """

    exploration_scale: float = 0.0
    action_support: ActionSupport | None = None
    action_mask_model: ActionMaskModel | None = None
    behaviour: BehaviourPolicy | None = None
    is_offline: bool = False
    history_features: HistoryFeatures | None = None
    ood_detector: OutOfDistributionDetector | None = None
    is_withheld: bool = False

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """Return the Q-values (actions, n) of raw `states` (n, d), for one discrete action component.

        `Policy.q_values` supports every action space.
        """
        scores = self.compute_scores(states)
        return self.bounds.to_q_values(scores, scores.max(axis=0))

    def compute_scores(self, states: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Return the scores (heads, n) of `states` (n, d), which rank actions as the Q-values do and cost less.

        dtype: the precision in which the atoms are evaluated.
        """
        return apply_in_chunks(lambda chunk: self._compute_chunk(chunk, dtype), states, self.weights.shape[1])

    def predict_action_mask(self, states: np.ndarray, actions: ActionSet) -> np.ndarray | None:
        """Return the predicted mask (heads, n) of valid `actions` in `states` (n, d), or None without a mask model."""
        return self.action_mask_model.predict_nonempty_mask(states, actions) if self.action_mask_model else None

    def compute_preferences(
        self, states: np.ndarray, actions: ActionSet, allowed: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return the preferences (heads, n) whose greedy `allowed` action is the policy's action in `states` (n, d).

        allowed: (heads, n) the mask of valid `actions`, or None if all are valid.
        rng: used only by a stochastic policy, as in `BehaviourPolicy.sample_scores`.
        """
        if self.behaviour is None or not self.behaviour.margin:
            return self.compute_scores(states)
        if self.behaviour.is_stochastic:
            return self.behaviour.sample_scores(states, actions, rng)
        if self.behaviour.margin == np.inf:
            return self.behaviour.compute_logits(states)
        return self.behaviour.compute_regularised_scores(self.compute_scores(states), states, actions, allowed)

    def is_supported(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask (heads, n) of the `scores` above the lower bound, which excludes unsupported actions."""
        return scores > self.bounds.min_score + 1e-3 * self.bounds.unsupported_action_penalty

    @property
    def is_stochastic(self) -> bool:
        """Whether the policy samples its actions, as a clone of a stochastic behaviour policy does in format 4."""
        return self.behaviour is not None and self.behaviour.is_stochastic

    @cached_property
    def is_action_independent(self) -> bool:
        """Whether all actions have the same preference in every state."""
        has_only_weights = not self.learned_atoms and self.action_support is None and self.behaviour is None
        return has_only_weights and bool((self.weights == self.weights[0]).all())

    def _compute_chunk(self, states: np.ndarray, dtype: type) -> np.ndarray:
        scores = self._compute_linear_chunk(states, dtype)
        if self.action_support is None:
            return scores
        unsupported_score = (
            np.minimum(scores.min(axis=0), self.bounds.min_score) - self.bounds.unsupported_action_penalty
        )
        return np.where(self.action_support.predict_mask(states), scores, unsupported_score)
