"""Tests whether an integer feature or action is ordinal, whatever its space declares, by von Neumann's ratio."""

import numpy as np

from ...data import Transitions
from .standardization import standardize, subtract_means

MAX_VON_NEUMANN_RATIO = 0.3
MIN_ORDINALITY_Z_SCORE = 2.5  # which takes about eight distinct values
MIN_DISTINCT_VALUE_COUNT = 7  # fewer can never reach that score
MAX_OUTCOME_FEATURES = 8
MIN_LINEAR_ACTION_COUNT = 4  # three actions can be collinear by chance
MIN_SQUARED_CORRELATION = 0.97


def detect_ordinal_features(data: Transitions, columns: np.ndarray) -> np.ndarray:
    """Return (k,) whether the mean of some outcome in `data` changes smoothly with each of k feature `columns`.

    The outcomes are the reward, the termination, and the next values of a few other features. A feature's own next
    value is no evidence: it is near the present one under any numbering of a maze's rows.
    """
    changing = np.flatnonzero((data.next_observations != data.observations).any(axis=0))[:MAX_OUTCOME_FEATURES]
    shared_outcomes = _compute_outcome_residuals(data, changing)
    is_ordinal = np.zeros(len(columns), bool)
    for index, column in enumerate(columns):
        others = changing[changing != column]
        outcomes = _compute_outcome_residuals(data, others) if column in changing else shared_outcomes
        is_ordinal[index] = _is_smooth(data.observations[:, column], outcomes)
    return is_ordinal


def detect_ordinal_actions(data: Transitions, columns: np.ndarray) -> np.ndarray:
    """Return (c,) whether each action component of `data` is ordinal, with the next `columns` among the outcomes."""
    codes_by_component = data.actions.reshape(len(data), -1).T
    is_ordinal = np.zeros(len(codes_by_component), bool)
    for component, codes in enumerate(codes_by_component):
        if len(np.unique(codes)) >= MIN_LINEAR_ACTION_COUNT:
            outcomes = _compute_outcome_residuals(data, np.unique(columns)[:MAX_OUTCOME_FEATURES], codes)
            is_ordinal[component] = _is_linear(codes, outcomes) or _is_smooth(codes, outcomes)
    return is_ordinal


def _is_linear(values: np.ndarray, outcomes: np.ndarray) -> bool:
    """Return whether some outcome's mean is linear in `values` (n,), which can be too few to show smoothness."""
    distinct_values, _, means = _compute_group_means(values, outcomes)
    means = means[:, np.ptp(means, axis=0) > 0]
    return bool(means.size and (np.corrcoef(distinct_values, means.T)[0, 1:] ** 2).max() > MIN_SQUARED_CORRELATION)


def _compute_outcome_residuals(
    data: Transitions, columns: np.ndarray, action_codes: np.ndarray | None = None
) -> np.ndarray:
    """Return (n, 2 + k) the reward, the termination and the next values of k `columns`, less their present effect.

    A controller's action depends on the state. With `action_codes` (n,), that effect is estimated within each action.
    """
    outcomes = subtract_means(np.column_stack([data.rewards, data.terminated, data.next_observations[:, columns]]))
    features = standardize(data.observations[:, columns])
    regressors = features
    if action_codes is not None and len(columns):
        distinct_codes, _, means = _compute_group_means(action_codes, features)
        regressors = features - means[distinct_codes.searchsorted(action_codes)]
    residuals = outcomes - features @ np.linalg.lstsq(regressors.T @ regressors, regressors.T @ outcomes, rcond=1e-9)[0]
    is_rounding_error = np.ptp(residuals, axis=0) <= 1e-6 * np.ptp(outcomes, axis=0)
    return np.asfortranarray(np.where(is_rounding_error, 0.0, residuals))


def _compute_group_means(values: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the c distinct `values` in order, their counts, and the means (c, k) of `outcomes` (n, k) at each."""
    distinct_values, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return distinct_values, counts, np.array([np.bincount(indices, outcome) / counts for outcome in outcomes.T]).T


def _is_smooth(values: np.ndarray, outcomes: np.ndarray) -> bool:
    """Test von Neumann's ratio: half the squared difference of successive means, over their variance. Noise gives 1."""
    _, counts, means = _compute_group_means(values, outcomes)
    if len(counts) < MIN_DISTINCT_VALUE_COUNT:
        return False
    weights = np.sqrt(np.minimum(counts[:-1], counts[1:]))
    weights /= weights.sum()
    centred = means - weights @ (means[:-1] + means[1:]) / 2
    variances = weights @ (centred[:-1] ** 2 + centred[1:] ** 2)
    squared_differences = weights @ np.diff(means, axis=0) ** 2
    ratio = np.min(squared_differences[variances > 0] / variances[variances > 0], initial=1.0)
    z_score = (1 - ratio) / np.linalg.norm(weights)
    return bool(ratio < MAX_VON_NEUMANN_RATIO and z_score > MIN_ORDINALITY_Z_SCORE)
