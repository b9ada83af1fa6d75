"""A partially linear model of each action's effect on the reward and on the next state.

Where time steps are short, an action's effect on the return is smaller than the value's approximation error. Its effect
on the next state is easy to estimate, since each transition gives one low-noise target for each feature.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...actions import ActionSet
from ...data import Transitions
from ...dictionaries import Atoms, Sample
from ...dictionaries.base import compute_chunk_size, to_dense
from .. import hyperparameters
from ..batch import Batch
from ..features.ordinality import detect_ordinal_actions
from ..features.regression import TINY, RidgeRegression, select_interactions

MAX_EFFECT_ENTRIES = 10**8  # transitions times action features times shifted state features


def build_head_features(actions: ActionSet, data: Transitions, sample: Sample) -> np.ndarray:
    """Return the action features (heads, b) of each discrete choice of `actions`. They are empty for a Box.

    They are one-hot, and also linear and quadratic in a component that `data` shows to be ordinal.
    sample: its selected features are among the outcomes of that test.
    """
    if actions.is_continuous:
        return np.zeros((0, 0), np.float32)
    components = actions.head_component_indices
    normalized = np.zeros((actions.n_heads, actions.n_components))
    max_codes = np.maximum(actions.head_counts - 1, 1)[components]
    normalized[np.arange(actions.n_heads), components] = 2 * actions.normalized_head_actions / max_codes - 1
    normalized = normalized[
        :, detect_ordinal_actions(data.subsample(hyperparameters.SAMPLE_SIZE), sample.inputs.columns)
    ]
    return np.hstack([np.eye(actions.n_heads), normalized, normalized**2], dtype=np.float32)


def compute_continuous_features(normalized_actions: np.ndarray) -> np.ndarray:
    """Return the action features (..., 2c) of a Box: `normalized_actions` (..., c) in [-1, 1], and their squares."""
    return np.concatenate([normalized_actions, normalized_actions**2], axis=-1, dtype=np.float32)


def compute_action_features(actions: ActionSet, head_features: np.ndarray, encoded: np.ndarray) -> np.ndarray:
    """Return the features (n, b) of `encoded` actions, in which effects are linear. Choices sum `head_features`."""
    if actions.is_continuous:
        return compute_continuous_features(actions.normalize(encoded))
    return head_features[actions.get_head_indices(encoded)].sum(axis=1)


@dataclass(frozen=True, eq=False)
class ActionEffectModel:
    """The fitted effects of b action features in each of n transitions.

    coefficients: (n, b, 1 + k) each action feature's effect on the reward and on k state features.
    shifted_columns: (k,) the indices of those features.
    next_states: (n, d) as observed.
    """

    coefficients: np.ndarray
    shifted_columns: np.ndarray
    next_states: np.ndarray

    def iterate_next_features(self, atoms: Atoms, indices: np.ndarray, shifts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, in blocks, `atoms` (r, m) at the next states of the transitions `indices`, plus `shifts` (r, k).

        A counterfactual next state thus keeps the observed transition noise, as in stochastic value gradients
        (Heess et al., 2015), and the model's errors that do not depend on the action cancel.
        """
        block_size = compute_chunk_size(len(atoms))
        for start in range(0, len(indices), block_size):
            states = self.next_states[indices[start : start + block_size]]
            states[:, self.shifted_columns] += shifts[start : start + block_size]
            yield to_dense(atoms(states, np.float32))


def fit_action_effects(
    batch: Batch,
    sample: Sample,
    state_regression: RidgeRegression,
    action_residuals: np.ndarray,
    leading_atom_values: np.ndarray,
) -> ActionEffectModel:
    """Return a regression of the outcomes of `batch` on `action_residuals` (n, b), both residualized on the state.

    leading_atom_values: (n, p) the first atoms that pursuit selected. Effects may vary with these and the features.
    sample: selects and scales the features.
    state_regression: the regression that residualizes the outcomes.
    """
    data = batch.trajectories.data
    scaler = sample.inputs
    top = scaler.get_top_indices(min(hyperparameters.MAX_MAIN_FEATURES, MAX_EFFECT_ENTRIES // action_residuals.size))
    columns = scaler.columns[top[np.isnan(scaler.category_codes[top])]]  # a category cannot shift by a fraction
    is_nonterminal = ~data.terminated  # a terminal reward is no smooth function of the action
    rewards = np.where(is_nonterminal, data.rewards, data.rewards[is_nonterminal].mean() if is_nonterminal.any() else 0)
    state_changes = data.next_observations[:, columns] - data.observations[:, columns]
    outcomes = state_regression.compute_residuals(np.c_[rewards, state_changes])

    points = scaler.standardize_states(data.observations)
    intercept = hyperparameters.LINEAR_SCALE * points[:, -1:]
    modifiers = np.hstack([intercept, points[:, top] / 2, leading_atom_values], dtype=np.float32)
    term_count = sample.scale_atom_count(
        round(hyperparameters.AUXILIARY_TERM_COUNT * np.sqrt(action_residuals.shape[1]))
    )
    outlier_penalties = 1 + hyperparameters.EFFECT_OUTLIER_RATE * _compute_relative_squared_norms(outcomes)
    weights = (batch.weights * is_nonterminal / outlier_penalties).astype(np.float32)
    regression = select_interactions(
        modifiers, action_residuals, outcomes, weights, term_count, hyperparameters.EFFECT_RIDGE
    )
    return ActionEffectModel(regression.fit_effects(outcomes), columns, data.next_observations)


def _compute_relative_squared_norms(outcomes: np.ndarray) -> np.ndarray:
    """Return the squared norm (n,) of each row of `outcomes` (n, t) over the median row's, in any units."""
    magnitudes = np.abs(outcomes, dtype=float)
    medians = np.maximum(np.median(magnitudes, axis=0), 1e-6 * magnitudes.max(axis=0)) + TINY
    squared_norms = np.mean((magnitudes / medians) ** 2, axis=1)
    return squared_norms / (np.median(squared_norms) or 1.0)
