"""Estimates a controller's internal state, such as an integrator, a timer or a relay, from its logged history.

Actions that depend on such a state look random given the observation alone. They are not, and the state may be
correlated with unobserved causes of the reward. Off-policy estimates therefore condition on the action that the history
predicts.
"""

from dataclasses import replace

import numpy as np

from ...learners.action_constraints import get_allowed_actions
from ...learners.features.standardization import standardize
from ...learners.trajectories import TrajectoryBatch, compute_discounted_cumsum
from ..behavior_cloning import BehaviorClone, clone_behavior
from .cross_fitting import FOLDS, CrossFitDataset, CrossFitRidge, append_state_features

MAX_HISTORY_SOURCE_COUNT = 8  # of action features, and of observation features, whose history is read
ACTION_LAG_COUNT = 3
SUM_DECAYS = (0.7, 0.9, 0.98, 1.0)  # of the running sums; 1 gives an integrator
HISTORY_TREE_OPTIONS = {"max_leaf_nodes": 24, "min_samples_leaf": 15, "random_state": 0}
MIN_EXPLAINED_FRACTION = 0.1  # of the action's variance given the observation, on held-out transitions
MIN_CONFOUNDED_FRACTION = 0.02  # of an outcome's variance given the observation and the action
HISTORY_BLOCK_SIZE = 16


def append_controller_state(
    dataset: CrossFitDataset, clone: BehaviorClone, rng: np.random.Generator
) -> tuple[CrossFitDataset, BehaviorClone]:
    """Return `dataset` and `clone` with the controller's state appended, if an estimate needs it.

    It does not if no such state is detected, or if actions are random given that state and it predicts no outcome, as
    when random actions are repeated. More features would only make the matching of states coarser there.
    rng: the source of all random numbers.
    """
    predicted_actions = predict_actions_from_history(dataset, clone)
    if predicted_actions is None:
        return dataset, clone
    extended = append_state_features(dataset, predicted_actions, rng)
    history_clone = clone_behavior(extended.transitions, extended.representation.sample, clone.action_set, rng)
    if history_clone.is_stochastic and not _is_confounder(
        predicted_actions[: dataset.trajectories.transition_count], dataset
    ):
        return dataset, clone
    return extended, history_clone


def _is_confounder(predicted_actions: np.ndarray, dataset: CrossFitDataset) -> bool:
    """Return whether `predicted_actions` (n, k) predict the reward or a feature's step, given the state and action."""
    residuals = dataset.compute_outcome_residuals(
        dataset.representation.sample.inputs.get_top_indices(MAX_HISTORY_SOURCE_COUNT)
    )
    actions = dataset.config.actions.build_regressors(dataset.transitions.actions, MAX_HISTORY_SOURCE_COUNT)
    factors = np.c_[np.ones(len(actions)), actions[:, :MAX_HISTORY_SOURCE_COUNT]]
    interactions = (predicted_actions[:, :, None] * factors[:, None]).reshape(len(actions), -1)
    regression = CrossFitRidge(
        standardize(np.c_[factors, interactions]).astype(np.float32), dataset.folds[: len(actions)]
    )
    remaining_errors = np.sum((residuals - regression.predict_out_of_fold(residuals)) ** 2, axis=0)
    return bool((remaining_errors < (1 - MIN_CONFOUNDED_FRACTION) * np.sum(residuals**2, axis=0)).any())


def predict_actions_from_history(dataset: CrossFitDataset, clone: BehaviorClone) -> np.ndarray | None:
    """Return cross-fitted predictions (N, k) of the action's features in each state of `dataset`.

    Return None unless the history explains MIN_EXPLAINED_FRACTION of the variance that `clone` leaves unexplained.
    """
    trajectories = dataset.trajectories
    if not trajectories.continuation_discounts.any():
        return None
    modal_actions = clone.predict_mode(trajectories.states, get_allowed_actions(trajectories, clone.action_set, None))
    all_features = dataset.config.actions.build_regressors(
        np.concatenate([dataset.transitions.actions, modal_actions]), MAX_HISTORY_SOURCE_COUNT
    )
    logged, modal = np.split(all_features.astype(float), [trajectories.transition_count])
    squared_errors = np.mean((logged - modal[: trajectories.transition_count]) ** 2, axis=0)
    columns = np.argsort(-squared_errors, kind="stable")[:MAX_HISTORY_SOURCE_COUNT]
    logged, modal = logged[:, columns], modal[:, columns]
    errors = logged - modal[: trajectories.transition_count]

    # Folds of short blocks, unlike a few whole episodes, both cover all the states.
    block_folds = np.arange(trajectories.transition_count) // HISTORY_BLOCK_SIZE % len(FOLDS)
    dataset = replace(
        dataset, folds=np.r_[block_folds, block_folds[trajectories.next_state_indices >= trajectories.transition_count]]
    )
    state_features = np.c_[dataset.state_features, modal]
    residuals = errors - _predict_by_ridge(state_features, errors, dataset)[: trajectories.transition_count]
    history = _compute_history_features(dataset, logged, residuals)
    predicted_errors = _predict_by_ridge(np.c_[state_features, history], errors, dataset)
    tree_features = np.c_[history, modal, predicted_errors]
    predicted_errors += _predict_by_tree(
        tree_features, errors - predicted_errors[: trajectories.transition_count], dataset
    )

    history_error = np.sum((errors - predicted_errors[: trajectories.transition_count]) ** 2)
    baseline_error = min(np.sum(residuals**2), np.sum(errors**2))
    return modal + predicted_errors if history_error < (1 - MIN_EXPLAINED_FRACTION) * baseline_error else None


def _compute_history_features(
    dataset: CrossFitDataset, action_features: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return standardized features (N, f) of the steps before each state.

    They are lags of `action_features` (n, k), the last change of the observation, decayed sums of `residuals` (n, k),
    of the observations and of time, and the number of steps for which the last action was repeated.
    """
    trajectories = dataset.trajectories
    scaler = dataset.representation.sample.inputs
    observations = scaler.standardize_states(trajectories.states)[:, scaler.get_top_indices(MAX_HISTORY_SOURCE_COUNT)]

    action_lags = [_shift_to_next_states(trajectories, action_features)]
    while len(action_lags) < ACTION_LAG_COUNT:
        action_lags.append(_shift_to_next_states(trajectories, action_lags[-1][: trajectories.transition_count]))
    observation_change = _shift_to_next_states(
        trajectories, observations[trajectories.next_state_indices] - observations[: trajectories.transition_count]
    )

    step_counts = np.ones((trajectories.transition_count, 1))
    summands = np.c_[residuals, observations[: trajectories.transition_count], step_counts]
    is_continued = np.r_[False, dataset.transitions.has_successor[:-1]]
    running_sums = [_compute_running_sum(summands, decay * is_continued) for decay in SUM_DECAYS]
    is_repeated = is_continued & (action_features == action_lags[0][: trajectories.transition_count]).all(axis=1)
    running_sums.append(_compute_running_sum(step_counts, 1.0 * is_repeated))

    features = np.hstack(
        [*action_lags, observation_change, _shift_to_next_states(trajectories, np.hstack(running_sums))]
    )
    return standardize(features)


def _compute_running_sum(terms: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Return sums (n, k) with sums[i] = terms[i] + decays[i] * sums[i - 1]."""
    return compute_discounted_cumsum(decays[::-1], terms[::-1])[::-1]


def _shift_to_next_states(trajectories: TrajectoryBatch, values: np.ndarray) -> np.ndarray:
    """Return (N, k) with each transition's `values` (n, k) at its next state, and 0 at the start of an episode."""
    shifted = np.zeros((len(trajectories.states), values.shape[1]))
    has_next_state = ~trajectories.data.terminated
    shifted[trajectories.next_state_indices[has_next_state]] = values[has_next_state]
    return shifted


def _predict_by_ridge(features: np.ndarray, targets: np.ndarray, dataset: CrossFitDataset) -> np.ndarray:
    """Return (N, k) for `features` (N, m), each from the `targets` (n, k) of the other fold."""
    features = features.astype(np.float32)
    weights = CrossFitRidge(
        features[: dataset.trajectories.transition_count], dataset.folds[: dataset.trajectories.transition_count]
    ).fit_coefficients(targets)
    return (features @ weights)[dataset.folds, np.arange(len(features))].astype(float)


def _predict_by_tree(features: np.ndarray, targets: np.ndarray, dataset: CrossFitDataset) -> np.ndarray:
    """Return out-of-fold tree predictions (N, k) of `targets`, shrunk by their least-squares coefficient."""
    from sklearn.tree import DecisionTreeRegressor  # slow to load

    predictions = np.zeros((len(features), targets.shape[1]))
    for fold in FOLDS:
        training_indices = np.flatnonzero(dataset.folds[: len(targets)] != fold)
        is_held_out = dataset.folds == fold
        if len(training_indices) and is_held_out.any():
            tree = DecisionTreeRegressor(**HISTORY_TREE_OPTIONS).fit(
                features[training_indices], targets[training_indices]
            )
            predictions[is_held_out] = tree.predict(features[is_held_out]).reshape(-1, targets.shape[1])
    at_transitions = predictions[: len(targets)]
    coefficient = np.sum(at_transitions * targets) / (np.sum(at_transitions**2) or 1.0)
    return np.clip(coefficient, 0, 1) * predictions
