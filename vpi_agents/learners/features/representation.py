"""Selects how a fit represents states: each feature's scale and weight, and tabular or linear approximation."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...actions import ActionSet
from ...data import Transitions
from ...dictionaries import Dictionary, Sample
from ...dictionaries.scaling import FeatureRelevance, FeatureScaler, RobustMoments
from ...policy.history import HistoryFeatures
from ...policy.out_of_distribution import OutOfDistributionDetector
from ...policy.q_function import QFunction
from .. import hyperparameters
from ..settings import FitSettings
from ..tabular import EmpiricalMDP, find_volatile_features, try_tabulate
from .ordinality import detect_ordinal_features
from .regression import use_one_thread
from .screening import find_monotonic_features, screen_features

MAX_SAMPLE_ENTRIES = 3 * 10**7  # states times features, which limits a sample among very many features


@dataclass(frozen=True, eq=False)
class LearnerConfig:
    """What is the same in every fit. `category_counts` (d,) is 0 for a continuous feature."""

    dictionary: Dictionary
    category_counts: np.ndarray
    actions: ActionSet
    settings: FitSettings

    def extend_to(self, data: Transitions) -> LearnerConfig:
        """Return this configuration for the states of `data`, which may end with continuous history features."""
        return replace(
            self,
            category_counts=np.pad(self.category_counts, (0, data.observations.shape[1] - len(self.category_counts))),
        )


class StateRepresentation(NamedTuple):
    """States are those of the `tabular` MDP if there is one, and otherwise the weighted features of `sample`."""

    sample: Sample
    relevance: FeatureRelevance
    tabular: EmpiricalMDP | None


def select_representation(
    config: LearnerConfig,
    data: Transitions,
    previous_q: QFunction | None,
    rng: np.random.Generator,
    allow_tabular: bool = True,
) -> StateRepresentation:
    """Return the representation of the states of the encoded `data`, starting from the relevance of `previous_q`.

    config: the learner's dictionary, category counts, actions and settings.
    rng: draws the sample of states.
    allow_tabular: whether the result may be an `EmpiricalMDP`.
    """
    config = config.extend_to(data)

    def tabulate(is_used: np.ndarray) -> EmpiricalMDP | None:
        return (
            try_tabulate(data, is_used, config.category_counts, config.actions, config.dictionary)
            if allow_tabular
            else None
        )

    sample = draw_sample(data, config.category_counts, rng)
    is_volatile = find_volatile_features(data)
    all_features = np.ones(len(config.category_counts), bool)
    if not is_volatile.any() and (mdp := tabulate(all_features)):
        return StateRepresentation(sample, FeatureRelevance.from_mask(all_features), mdp)

    relevance = FeatureRelevance.from_mask(sample.moments.is_varying)
    if config.settings.learn_relevance:
        relevance = _screen_relevance(data, config.actions, sample, previous_q)
    # Screening can miss a feature that rarely matters, so tabular values keep the non-volatile ones if they can.
    is_selected = compute_feature_weights(relevance) > 0 if relevance.passed_screening.any() else all_features
    feature_sets = [is_selected] if (is_selected | is_volatile).all() else [is_selected | ~is_volatile, is_selected]
    for is_used in feature_sets:
        if mdp := tabulate(is_used):
            return StateRepresentation(sample, replace(relevance, is_eligible=is_used), mdp)
    return StateRepresentation(apply_relevance(sample, relevance), relevance, None)


def _get_sample_size(feature_count: int) -> int:
    return min(hyperparameters.SAMPLE_SIZE, MAX_SAMPLE_ENTRIES // feature_count)


def draw_sample(data: Transitions, category_counts: np.ndarray, rng: np.random.Generator) -> Sample:
    """Return a sample of the states of `data`, with equal weights for all varying features and no residuals.

    category_counts: (d,). In the sample it is 0 for an integer feature that proves to be ordinal.
    rng: draws the states.
    """
    indices = rng.choice(len(data), min(len(data), _get_sample_size(len(category_counts))), replace=False)
    states = data.observations[indices]
    moments = RobustMoments.from_states(states)
    category_counts = category_counts.copy()
    integer_columns = np.flatnonzero(category_counts > 2)
    if len(integer_columns):
        is_ordinal = detect_ordinal_features(data.subsample(hyperparameters.SAMPLE_SIZE), integer_columns)
        category_counts[integer_columns[is_ordinal]] = 0
    weights = np.where(moments.is_varying, 1 / max(moments.is_varying.sum(), 1), 0.0)
    scaler = FeatureScaler.from_states(states, category_counts, moments, weights)
    return Sample(states, np.zeros(len(indices)), category_counts, scaler, data.observations, moments)


def _screen_relevance(
    data: Transitions, actions: ActionSet, sample: Sample, previous_q: QFunction | None
) -> FeatureRelevance:
    """Return the weights of `previous_q`, with the features that pass screening on `data` and the eligible ones."""
    is_varying = sample.moments.is_varying
    subsample = data.subsample(_get_sample_size(len(is_varying)), prioritize_ends=True)
    is_eligible = is_varying & ~find_monotonic_features(subsample)
    previous = (previous_q.relevance if previous_q else FeatureRelevance.from_mask(np.zeros(0, bool))).pad_features(
        len(is_varying)
    )
    has_passed = previous.passed_screening & is_eligible
    if (is_eligible & ~has_passed).any():
        is_retained = has_passed & (
            previous.importances >= hyperparameters.RETENTION_THRESHOLD * previous.importances.max()
        )
        has_passed = screen_features(subsample, actions, sample.category_counts, is_eligible) | is_retained
    if has_passed.any():  # screening may miss a continuous feature's effect, but a category or a counter is dropped
        changes = (subsample.next_observations - subsample.observations)[~subsample.terminated]
        is_counter = (changes > 0).any(axis=0) != (changes < 0).any(axis=0)
        is_eligible &= has_passed | ((sample.category_counts == 0) & ~is_counter)
    return FeatureRelevance(previous.importances, has_passed, is_eligible)


def compute_feature_weights(relevance: FeatureRelevance) -> np.ndarray:
    """Return weights (d,) from `relevance` that sum to 1, or are all 0 if no feature is eligible.

    Features that failed screening keep a small weight, but only if they are few.
    """
    measured = relevance.importances[relevance.importances > 0]
    weights = np.where(relevance.importances > 0, relevance.importances, measured.mean() if len(measured) else 1.0)
    weights[~relevance.is_eligible] = 0
    is_unselected = relevance.is_eligible & ~relevance.passed_screening
    count = is_unselected.sum()
    if count and relevance.passed_screening.any():
        weights[is_unselected] *= 1 / count**2 if count <= hyperparameters.MAX_UNSELECTED_FEATURES else 0
    return weights / (weights.sum() or 1.0)


def apply_relevance(sample: Sample, relevance: FeatureRelevance) -> Sample:
    """Return `sample` with coordinates that are weighted by `relevance`."""
    weights = np.where(sample.moments.is_varying, compute_feature_weights(relevance), 0.0)
    return replace(
        sample, inputs=FeatureScaler.from_states(sample.states, sample.category_counts, sample.moments, weights)
    )


def attach_ood_detector(
    q: QFunction, config: LearnerConfig, data: Transitions, history: HistoryFeatures | None
) -> QFunction:
    """Return `q` with its `history` features, and an out-of-distribution detector for `data`, which lacks those.

    config: gives the category counts of the observation features.
    """
    feature_count = len(config.category_counts)
    indices = np.random.default_rng(0).permutation(len(data))[: _get_sample_size(feature_count)]
    weights = compute_feature_weights(q.relevance)[:feature_count]
    moments = RobustMoments(q.feature_moments.centre[:feature_count], q.feature_moments.scale[:feature_count])
    with use_one_thread():
        detector = OutOfDistributionDetector.fit(
            data.observations[indices], data.rewards[indices], config.category_counts, moments, weights
        )
    return replace(q, history_features=history, ood_detector=detector)
