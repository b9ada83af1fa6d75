"""Splits a dataset's episodes into two folds, and fits regressions that predict each fold from the other.

Shapes: n transitions, N states (those of `TrajectoryBatch`), m features.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...data import Transitions
from ...dictionaries import RBF
from ...dictionaries.base import to_dense
from ...dictionaries.polynomial import DegreeScales
from ...dictionaries.scaling import FeatureRelevance
from ...learners import hyperparameters
from ...learners.actor_critic.action_effects import build_head_features, compute_action_features
from ...learners.features.regression import build_dense_atoms, build_design_matrix, make_cholesky_solver
from ...learners.features.representation import (
    LearnerConfig,
    StateRepresentation,
    apply_relevance,
    draw_sample,
    select_representation,
)
from ...learners.features.standardization import standardize
from ...learners.trajectories import TrajectoryBatch

FOLDS = (0, 1)
MAX_CROSS_FIT_TRANSITIONS = 40_000
TARGET_EPISODE_COUNT = 20  # long episodes are split to reach this count, into segments of at least two horizons
OUTCOME_DICTIONARY = RBF(n_centres=130, widths=(0.4, 0.8, 1.5))
OUTCOME_DEGREE_SCALES = DegreeScales(constant=4.0, linear=4.0, quadratic=0.5)
CROSS_FIT_RIDGES = 10.0 ** np.arange(-2, 5)
APPENDED_FEATURE_WEIGHT = 0.5  # in total, in a distance between states where the original features have weight 1


class CrossFitRidge:
    """Ridge regression on `design` (n, m), which is fitted for each of the `folds` (n,) on the other fold."""

    def __init__(self, design: np.ndarray, folds: np.ndarray) -> None:
        self._folds = folds
        self._designs = [design[folds == fold] for fold in FOLDS]
        self._grams = [(rows.T @ rows).astype(float) for rows in self._designs]
        self._solvers = [
            [make_cholesky_solver(gram + ridge * np.eye(len(gram))) for ridge in CROSS_FIT_RIDGES]
            for gram in self._grams
        ]

    def fit_coefficients(self, targets: np.ndarray) -> np.ndarray:
        """Return coefficients (folds, m, t) for `targets` (n, t), each with the ridge of least held-out error."""
        moments = [self._designs[fold].T @ targets[self._folds == fold].astype(np.float32) for fold in FOLDS]
        coefficients = np.empty((len(CROSS_FIT_RIDGES), len(FOLDS), *moments[0].shape), np.float32)
        errors = np.zeros((len(CROSS_FIT_RIDGES), targets.shape[1]))  # squared, minus the targets' sum of squares
        for fold, other_fold in zip(FOLDS, FOLDS[::-1], strict=True):
            coefficients[:, fold] = fitted = np.array(
                [solve(moments[other_fold]) for solve in self._solvers[other_fold]]
            )
            errors += np.sum(fitted * (self._grams[fold] @ fitted - 2 * moments[fold]), axis=1)
        return np.take_along_axis(coefficients, errors.argmin(axis=0)[None, None, None], axis=0)[0]

    def predict_out_of_fold(self, targets: np.ndarray) -> np.ndarray:
        """Return predictions (n, t) of `targets` (n, t), each from the regression on the other fold."""
        predictions = np.empty(targets.shape)
        for fold, coefficients in enumerate(self.fit_coefficients(targets)):
            predictions[self._folds == fold] = self._designs[fold] @ coefficients
        return predictions


@dataclass(frozen=True, eq=False)
class CrossFitDataset:
    """The n transitions and N states of `trajectories`, with their folds and an outcome model.

    source_indices: (n,) each transition's index in the full dataset.
    is_start: (n,) whether an episode of the task starts at the transition.
    episode_ids: (n,) consecutive numbers of the episodes, which are assumed to be independent.
    folds: (N,) each state's fold.
    state_features: (N, m) the values of the atoms.
    effect_modifiers: (N, p) the features that interact with the action.
    head_features: the action features of each head.
    outcome_model: a regression on `state_features`, and on the products of `effect_modifiers` and action features.
    """

    config: LearnerConfig
    representation: StateRepresentation
    trajectories: TrajectoryBatch
    source_indices: np.ndarray
    is_start: np.ndarray
    episode_ids: np.ndarray
    folds: np.ndarray
    state_features: np.ndarray
    effect_modifiers: np.ndarray
    head_features: np.ndarray
    outcome_model: CrossFitRidge

    @property
    def transitions(self) -> Transitions:
        """The n encoded transitions."""
        return self.trajectories.data

    @property
    def is_one_step(self) -> bool:
        """Whether no transition bootstraps, as in a contextual bandit."""
        return not self.trajectories.discounts.any()

    def sum_by_episode(self, terms: np.ndarray) -> np.ndarray:
        """Return the sums (episodes, ...) of `terms` (n, ...) within each episode."""
        return np.add.reduceat(terms, np.flatnonzero(np.diff(self.episode_ids, prepend=-1)))

    def compute_outcome_residuals(self, coordinates: np.ndarray) -> np.ndarray:
        """Return out-of-fold residuals (n, 1 + k) of the standardized reward and steps of k scaler `coordinates`."""
        transitions = self.transitions
        scaler = self.representation.sample.inputs
        steps = scaler.standardize_states(transitions.next_observations) - scaler.standardize_states(
            transitions.observations
        )
        outcomes = standardize(np.c_[transitions.rewards, steps[:, coordinates] * ~transitions.terminated[:, None]])
        return outcomes - self.outcome_model.predict_out_of_fold(outcomes)

    def predict_outcome(self, coefficients: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the outcome model's predictions (k,) for encoded `actions` (k, ...) in the first k states.

        coefficients: (folds, m) of one target, from `outcome_model.fit_coefficients`.
        """
        state_count = len(actions)
        action_features = compute_action_features(self.config.actions, self.head_features, actions)
        state_coefficients, interaction_coefficients = np.split(coefficients, [self.state_features.shape[1]], axis=1)
        effects = self.effect_modifiers[:state_count] @ interaction_coefficients.reshape(
            len(FOLDS), -1, action_features.shape[1]
        )
        by_fold = state_coefficients @ self.state_features[:state_count].T + np.sum(effects * action_features, axis=2)
        return by_fold[self.folds[:state_count], np.arange(state_count)].astype(float)


def split_into_folds(
    config: LearnerConfig,
    transitions: Transitions,
    rng: np.random.Generator,
    representation: StateRepresentation | None = None,
) -> CrossFitDataset:
    """Return the dataset of encoded `transitions`, which are in episode order, for the task of `config`.

    Beyond MAX_CROSS_FIT_TRANSITIONS, `rng` subsamples whole episodes. `representation` is selected if it is None.
    """
    config = config.extend_to(transitions)
    episode_ids = _assign_episode_ids(transitions, config.settings.gamma)
    lengths = np.bincount(episode_ids)
    shuffled_ids = rng.permutation(len(lengths))
    preceding_counts = np.cumsum(lengths[shuffled_ids]) - lengths[shuffled_ids]
    indices = np.flatnonzero(np.isin(episode_ids, shuffled_ids[preceding_counts < MAX_CROSS_FIT_TRANSITIONS]))
    episode_ids = np.unique(episode_ids[indices], return_inverse=True)[1]
    subsample = transitions.take(indices)
    is_truncated = (np.diff(episode_ids, append=-1) != 0) & ~subsample.terminated
    trajectories = TrajectoryBatch(replace(subsample, truncated=is_truncated), config.settings.gamma)

    # Each pair of consecutive episodes is split at random, so the folds are balanced in time and follow no period.
    transition_folds = (episode_ids + rng.integers(2, size=len(episode_ids))[episode_ids // 2]) % 2
    return _build_dataset(
        config,
        representation or _select_cross_fit_representation(config, transitions, rng),
        trajectories,
        source_indices=indices,
        is_start=np.isin(indices, transitions.find_episode_starts()),
        episode_ids=episode_ids,
        folds=np.r_[
            transition_folds, transition_folds[trajectories.next_state_indices >= trajectories.transition_count]
        ],
        rng=rng,
    )


def append_state_features(dataset: CrossFitDataset, features: np.ndarray, rng: np.random.Generator) -> CrossFitDataset:
    """Return `dataset` with the same folds, and with the continuous `features` (N, k) appended to each state.

    rng: draws the new outcome model's sample and atoms.
    """
    transitions = replace(
        dataset.transitions,
        observations=np.c_[dataset.transitions.observations, features[: dataset.trajectories.transition_count]],
        next_observations=np.c_[
            dataset.transitions.next_observations, features[dataset.trajectories.next_state_indices]
        ],
    )
    config = dataset.config.extend_to(transitions)
    is_used = np.isin(np.arange(len(dataset.config.category_counts)), dataset.representation.sample.inputs.columns)
    weights = np.r_[is_used / is_used.sum(), np.full(features.shape[1], APPENDED_FEATURE_WEIGHT / features.shape[1])]
    relevance = FeatureRelevance(weights, weights > 0, weights > 0)
    return _build_dataset(
        config,
        StateRepresentation(
            apply_relevance(draw_sample(transitions, config.category_counts, rng), relevance), relevance, None
        ),
        TrajectoryBatch(transitions, dataset.trajectories.gamma),
        dataset.source_indices,
        dataset.is_start,
        dataset.episode_ids,
        dataset.folds,
        rng,
    )


def _build_dataset(
    config: LearnerConfig,
    representation: StateRepresentation,
    trajectories: TrajectoryBatch,
    source_indices: np.ndarray,
    is_start: np.ndarray,
    episode_ids: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
) -> CrossFitDataset:
    """Build the atoms and the outcome model. The arguments are the fields of `CrossFitDataset`."""
    transitions = trajectories.data
    sample = replace(representation.sample, all_states=transitions.observations[::2])  # sizes the atoms for one fold
    atoms = build_dense_atoms(OUTCOME_DICTIONARY, sample, OUTCOME_DEGREE_SCALES, rng)
    state_features = to_dense(build_design_matrix(atoms, trajectories.states, np.float32))
    head_features = build_head_features(config.actions, transitions, sample)
    action_features = compute_action_features(config.actions, head_features, transitions.actions)

    # The effect modifiers are a constant, the top features and random atoms, in that order, up to a budget.
    top_features = sample.inputs.transform_states(trajectories.states)[:, sample.inputs.get_top_indices()]
    modifier_count = 2 * sample.scale_atom_count(OUTCOME_DICTIONARY.n_centres) // action_features.shape[1] + 1
    modifiers = np.hstack(
        [
            np.full((len(top_features), 1), OUTCOME_DEGREE_SCALES.constant),
            OUTCOME_DEGREE_SCALES.linear * top_features,
            rng.permutation(state_features, axis=1),
        ],
        dtype=np.float32,
    )[:, :modifier_count]
    interactions = (modifiers[: trajectories.transition_count, :, None] * action_features[:, None]).reshape(
        trajectories.transition_count, -1
    )
    return CrossFitDataset(
        config,
        representation,
        trajectories,
        source_indices,
        is_start,
        episode_ids,
        folds,
        state_features,
        modifiers,
        head_features,
        CrossFitRidge(
            np.hstack([state_features[: trajectories.transition_count], interactions]),
            folds[: trajectories.transition_count],
        ),
    )


def _assign_episode_ids(transitions: Transitions, gamma: float) -> np.ndarray:
    """Return consecutive episode ids (n,). If there are few trajectories, they are split into equal segments."""
    start_indices = np.flatnonzero(np.r_[True, ~transitions.has_successor[:-1]])
    lengths = np.diff(start_indices, append=len(transitions))
    segment_length = max(min(len(transitions), MAX_CROSS_FIT_TRANSITIONS) / TARGET_EPISODE_COUNT, 2 / (1 - gamma))
    segment_counts = np.maximum(np.round(lengths / segment_length), 1)
    first_ids = np.repeat(np.cumsum(segment_counts) - segment_counts, lengths)
    time_steps = np.arange(len(transitions)) - np.repeat(start_indices, lengths)
    return (first_ids + time_steps * np.repeat(segment_counts / lengths, lengths)).astype(int)


def _select_cross_fit_representation(
    config: LearnerConfig, transitions: Transitions, rng: np.random.Generator
) -> StateRepresentation:
    """Select the learner's representation, but reject a sparsely visited table of non-integer states.

    Rounded measurements recur too, but tabular values from a few transitions each would not generalize to neighbours.
    """
    sample, relevance, tabular = select_representation(config, transitions, None, rng)
    if tabular is None:
        return StateRepresentation(sample, relevance, None)
    is_sparsely_visited = np.mean(tabular.counts >= 2) < hyperparameters.MIN_VISITED_PAIR_FRACTION
    has_non_integer_states = (sample.states[:, tabular.columns] % 1).any()
    uniform_relevance = FeatureRelevance.from_mask(np.isin(np.arange(len(config.category_counts)), tabular.columns))
    if is_sparsely_visited and has_non_integer_states:
        return StateRepresentation(apply_relevance(sample, uniform_relevance), uniform_relevance, None)
    return StateRepresentation(apply_relevance(sample, uniform_relevance), relevance, tabular)
