"""Novelty as an intrinsic reward, and the test of whether the task's own reward is informative."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from ..actions import ActionSet
from ..data import Transitions
from ..dictionaries import Sample
from ..dictionaries.centres import compute_knn_distances
from ..dictionaries.scaling import FeatureScaler
from ..policy.q_function import QFunction
from . import hyperparameters
from .features.representation import compute_feature_weights


def compute_novelty(data: Transitions, sample: Sample) -> np.ndarray:
    """Return the distance (n,) of each next state of `data` from its two nearest neighbors among `sample`."""
    pool = sample.inputs.transform_states(sample.states[: hyperparameters.EVALUATION_STATE_COUNT])
    # The nearest neighbor may be the state itself.
    return compute_knn_distances(sample.inputs.transform_states(data.next_observations), pool, neighbour_count=2)


def add_tie_breaking_bonus(data: Transitions, sample: Sample) -> Transitions:
    """Return `data`, with a tiny bonus for states far from the centre of `sample` if all its returns are equal."""
    if np.ptp(data.rewards) or _has_informative_terminations(data):
        return data
    squared_distances = np.sum(sample.inputs.transform_states(data.next_observations) ** 2, axis=1)
    scale = hyperparameters.TIE_BREAKING_SCALE * (abs(data.rewards[0]) or 1.0)
    return replace(data, rewards=data.rewards + scale * (squared_distances - squared_distances.mean()))


def _has_informative_terminations(data: Transitions) -> bool:
    """Return whether a termination has changed a return, which needs a reward other than 0."""
    return bool(data.terminated.any() and data.rewards.any())


def is_reward_informative(data: Transitions, actions: ActionSet, q: QFunction) -> bool:
    """Return False while each reward of `data` is a function of the action alone, plus noise of any size.

    Noise is uncorrelated between neighbors, so this tests whether the largest residuals correlate with those of their
    nearest neighbors, in the action and in the features that `q` uses.
    actions: the action set that encoded `data`.
    """
    if _has_informative_terminations(data) or not np.ptp(data.rewards):
        return _has_informative_terminations(data)
    data = data.take_range(start=-hyperparameters.SAMPLE_SIZE)  # earlier transitions have been tested
    rewards = data.rewards - data.rewards.mean()
    head_weights = actions.compute_head_weights(data.actions)
    residuals = rewards - head_weights @ np.linalg.lstsq(head_weights.T @ head_weights, rewards @ head_weights)[0]
    if residuals.var() <= hyperparameters.MIN_RESIDUAL_VARIANCE_FRACTION * rewards.var():
        return False
    feature_weights = compute_feature_weights(q.relevance) * q.feature_moments.is_varying
    scaler = FeatureScaler.from_states(
        data.observations, np.zeros(len(feature_weights), int), q.feature_moments, feature_weights
    )
    points = np.c_[scaler.transform_states(data.observations), head_weights]
    outliers = np.argsort(-np.abs(residuals))[: hyperparameters.EVALUATION_STATE_COUNT]
    distances = cdist(points[outliers], points)
    distances[np.arange(len(outliers)), outliers] = np.inf
    covariance = residuals[outliers] @ residuals[distances.argmin(axis=1)]
    threshold = hyperparameters.INFORMATIVE_REWARD_Z_SCORE * np.linalg.norm(residuals[outliers]) * residuals.std()
    return bool(covariance > threshold)
