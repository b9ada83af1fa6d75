"""Forward selection of history features: lags, differences and moving averages that predict what the state does not."""

from collections.abc import Sequence

import numpy as np

from ...actions import ActionSet
from ...data import Transitions
from ...dictionaries import RBF, Sample
from ...dictionaries.base import to_dense
from ...dictionaries.polynomial import DegreeScales
from ...policy.history import HISTORY_WINDOW, HistoryFeatures, append_history_features
from ...policy.q_function import QFunction
from .. import hyperparameters
from ..settings import FitSettings
from .regression import RidgeRegression, build_dense_atoms, build_design_matrix, use_one_thread
from .representation import LearnerConfig, apply_relevance, draw_sample, select_representation
from .standardization import standardize


def select_history_features(
    config: LearnerConfig, data: Transitions, previous_q: QFunction | None, rng: np.random.Generator
) -> HistoryFeatures | None:
    """Return the history features of `previous_q`, extended for the encoded `data`, or None if `memory` is False.

    config: the learner's settings and actions.
    rng: draws the transitions and atoms of the selection.
    """
    history = previous_q.history_features if previous_q else None
    if not config.settings.memory:
        if history is not None:
            raise ValueError(
                "memory=False, but the policy was fitted with it: keep memory=True, or create a new model."
            )
        return None
    history = history or HistoryFeatures.create_empty(config.actions)
    with use_one_thread():
        extended_data = append_history_features(data, config.actions, history)
        sample = select_representation(config, extended_data, previous_q, rng, allow_tabular=False).sample
        return _extend_history(
            history, data, sample, config.actions, hyperparameters.MIN_HISTORY_VARIANCE_FRACTION, rng
        )


def get_memory_advice(config: LearnerConfig, data: Transitions, q: QFunction, feature_names: Sequence[str]) -> str:
    """Return a sentence if `q` has no history features although one clearly predicts outcomes in `data`, or else "".

    config: the learner's category counts and actions.
    feature_names: the names of the d features, for the sentence.
    """
    if q.history_features is not None or not data.has_successor.any():
        return ""
    rng = np.random.default_rng(0)
    with use_one_thread():
        sample = apply_relevance(draw_sample(data, config.category_counts, rng), q.relevance)
        min_fraction = hyperparameters.MIN_ADVICE_VARIANCE_FRACTION
        history = _extend_history(
            HistoryFeatures.create_empty(config.actions), data, sample, config.actions, min_fraction, rng
        )
    names = history.format_names(feature_names)
    return f"The past predicts what the inputs do not, above all the {names[0]}: try memory=True." if names else ""


def _extend_history(
    history: HistoryFeatures,
    data: Transitions,
    sample: Sample,
    actions: ActionSet,
    min_fraction: float,
    rng: np.random.Generator,
) -> HistoryFeatures:
    """Return `history` with the features that explain `min_fraction` of the reward or of a feature's next change.

    Both sides are first residualized on the state and the action.
    sample: states that include the features of `history`.
    """
    max_count = hyperparameters.MAX_MAIN_FEATURES
    feature_count = data.observations.shape[1]
    indices = np.sort(rng.permutation(len(data))[: hyperparameters.SAMPLE_SIZE])
    top_coordinates = sample.inputs.get_top_indices(max_count)
    columns = np.intersect1d(sample.inputs.columns[top_coordinates], np.arange(feature_count))
    source_indices = np.r_[columns, feature_count + np.arange(actions.n_components)[:max_count]]
    filters = _build_filters()
    candidates = HistoryFeatures(
        source_indices.repeat(len(filters)), np.tile(filters, (len(source_indices), 1)), history.padding_action
    )

    states = sample.all_states[indices]
    degree_scales = DegreeScales(*[hyperparameters.LINEAR_SCALE] * 3)
    atoms = build_dense_atoms(RBF(hyperparameters.AUXILIARY_TERM_COUNT), sample, degree_scales, rng)
    action_features = actions.build_regressors(data.actions[indices], max_count)
    modifier_indices = np.r_[-1, top_coordinates[: max_count // action_features.shape[1]]]
    modifiers = sample.inputs.standardize_states(states)[:, modifier_indices]
    interactions = (modifiers[:, :, None] * action_features[:, None]).reshape(len(indices), -1)
    design = np.hstack([to_dense(build_design_matrix(atoms, states, np.float32)), interactions], dtype=np.float32)
    markov_regression = RidgeRegression(design, np.ones(len(indices), np.float32), FitSettings.ridge)

    changes = (data.next_observations[indices] - data.observations[indices])[:, columns]
    outcomes = np.c_[data.rewards[indices], changes * ~data.terminated[indices, None]]
    candidate_values = candidates.build_dataset_states(data, actions, indices)[:, feature_count:]
    outcome_residuals = markov_regression.compute_residuals(standardize(outcomes))
    candidate_residuals = markov_regression.compute_residuals(standardize(candidate_values))
    for candidate in _select_forward(candidate_residuals, outcome_residuals, min_fraction):
        source_index, filter_index = candidates.source_indices[candidate], candidate % len(filters)
        # A delayed action is pending until it acts, so the state needs each later action too.
        is_action_lag = source_index >= feature_count and filter_index < HISTORY_WINDOW
        for weights in filters[filter_index::-1] if is_action_lag else filters[[filter_index]]:
            history = history.add_term(source_index, weights)
    return history


def _build_filters() -> np.ndarray:
    """Return the weights (f, HISTORY_WINDOW) of each lag, and of each exponential moving average."""
    decays = (1 - np.array(hyperparameters.MOVING_AVERAGE_RATES)[:, None]) ** np.arange(HISTORY_WINDOW)
    return np.r_[np.eye(HISTORY_WINDOW), decays / decays.sum(axis=1, keepdims=True)]


def _select_forward(candidates: np.ndarray, outcomes: np.ndarray, min_fraction: float) -> list[int]:
    """Return the `candidates` (n, t) that in turn explain most of any of `outcomes` (n, k).

    Both are residuals of variables with variance 1.
    """
    count = len(candidates)
    selected: list[int] = []
    while True:
        # The ridge excludes a candidate that is nearly a function of the state, or of the selected ones.
        squared_norms = np.sum(candidates**2, axis=0)[:, None] + count * min_fraction**2
        fractions = (candidates.T @ outcomes) ** 2 / (count * squared_norms)
        significant_fractions = hyperparameters.MIN_HISTORY_Z_SCORE**2 * outcomes.var(axis=0) / count
        fractions[fractions < np.maximum(min_fraction, significant_fractions)] = 0
        if not fractions.any():
            return selected
        selected.append(int(fractions.max(axis=1).argmax()))
        direction = candidates[:, selected[-1]] / np.linalg.norm(candidates[:, selected[-1]])
        outcomes = outcomes - np.outer(direction, direction @ outcomes)
        candidates = candidates - np.outer(direction, direction @ candidates)
