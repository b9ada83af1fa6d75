"""Behaviour cloning: estimates the behaviour policy from states and actions alone.

Each action component gets the one of four models with the least held-out error: a constant, a linear model, a
decision tree, which fits threshold rules, and a smooth RBF model, which fits curved ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import softmax

from ..actions import ActionSet
from ..actions.continuous import ACTION_GRID, INTERPOLATION_NODES
from ..data import Transitions
from ..dictionaries import RBF, Atoms, Sample
from ..dictionaries.base import ConcatenatedAtoms, to_dense
from ..dictionaries.leaves import Leaf, LeafAtoms, RankEncoder
from ..dictionaries.polynomial import DegreeScales, PolynomialAtoms
from ..dictionaries.scaling import FeatureScaler
from ..learners import hyperparameters
from ..learners.features.ordinality import detect_ordinal_actions
from ..learners.features.regression import build_dense_atoms, build_design_matrix
from ..policy.behavior_policy import BehaviourPolicy
from .ope.cross_fitting import CrossFitDataset
from .robust_regression import fit_median_regression, fit_robust_softmax

MAX_CLONING_TRANSITIONS = 12_000
MIN_CLONING_TRANSITIONS = 1000
MAX_CLONING_ENTRIES = 10**6  # transitions times features, and transitions times heads
HELD_OUT_PERIOD = 6  # one block of consecutive transitions in this many is held out
MAX_HELD_OUT_BLOCK_SIZE = 10
TREE_LEAF_COUNTS = (4, 8, 16, 32, 64, 128, 256)
SMOOTH_DICTIONARY = RBF(n_centres=120, widths=(0.4, 0.8, 1.5))
# Large linear atoms are barely penalized, and extrapolate a rule more safely than curved ones.
CLONING_DEGREE_SCALES = DegreeScales(constant=30.0, linear=30.0, quadratic=0.0)
CONSTANT_ATOMS = LeafAtoms.from_leaves([Leaf(0, {})])
MAX_SMOOTH_FEATURE_COUNT = 32
MIN_LEAF_PROBABILITY = 1e-6  # of an action that no transition in a leaf has
# An action is supported if this fraction of the held-out transitions, and at least this many, have one as unlikely.
MIN_SUPPORT_FRACTION = 0.003
MIN_SUPPORT_COUNT = 4
SUPPORT_THRESHOLD_FACTOR = 1.3  # so that random actions also support the ends of a range
MIN_ORDINAL_ACTION_COUNT = 8  # a discrete action with this many ordered values is treated as ordinal
NEAR_UNIFORM_DISTANCE_RATIO = 0.75  # the logged actions' distance from the mode, over that of uniform actions
MIN_STOCHASTIC_FRACTION = 0.02  # fewer non-modal actions than this may be errors of both models
MAX_PINNED_COUNT = 32  # of the categorical features that are tested for being unused
PINNING_Z_SCORE = 3.0  # of the increase in error at which such a feature counts as used
MAX_PINNING_ERROR = 0.02  # an increase in the mean error that counts too, since a small dataset gives no high z-score
COPY_TEST_PERIOD = 5  # one episode in this many tests a copy of the behaviour
MIN_COPY_TEST_COUNT = 30  # transitions; no error in so many bounds the error rate at 0.1
GRID_ROUNDING = 1 / (len(ACTION_GRID) - 1) + 1e-6  # in half-ranges; a constant action may lie between grid points
MAX_COPY_ERROR_RATIO = 0.1  # a copy's held-out error over that of the best constant action


@dataclass(frozen=True, eq=False)
class BehaviorClone:
    """The estimated behaviour policy, and its support. `masks` are valid actions (heads, n), or None for all.

    model: the model with the least held-out error.
    smooth_model: one whose logits decay with the distance from where an action is taken. A classification tree's
        do not.
    support_threshold: the largest log-probability gap of a supported action.
    is_stochastic: whether the behaviour takes different actions in similar states.
    is_near_uniform: whether the modal action is hardly nearer to the logged action than to a uniform random one.
    """

    model: BehaviourPolicy
    smooth_model: BehaviourPolicy
    action_set: ActionSet
    support_threshold: float = 0.0
    is_stochastic: bool = False
    is_near_uniform: bool = False

    def predict_mode(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the most likely encoded actions (n, ...) in `states` (n, d), among those that `masks` allows."""
        return self.model.predict_mode(states, self.action_set, masks)

    def compute_log_prob_gaps(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return max log p - log p (heads, n) in `states` (n, d), with the maximum over the actions in `masks`."""
        logits = self.smooth_model.compute_logits(states)
        return self.action_set.compute_values(logits, self.action_set.select_greedy(logits, masks)) - logits

    def is_supported(self, log_prob_gaps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return whether (n,) the data supports the encoded `actions`, given the states' `log_prob_gaps` (heads, n)."""
        return self.action_set.compute_values(log_prob_gaps, actions) <= self.support_threshold

    def estimate_propensities(self, transitions: Transitions) -> np.ndarray:
        """Return the probability (n,), at least 1 / n, of each action in `transitions`, for a Discrete action space."""
        probabilities = self.model.compute_probabilities(
            transitions.observations, transitions.actions, self.action_set, _get_masks(transitions)
        )
        return np.maximum(probabilities, 1 / len(transitions))


class ComponentModel(NamedTuple):
    """A model of one action component, with `weights` (heads, m) on `atoms` for its logits.

    epsilon: the probability of a uniform random action.
    """

    atoms: Atoms
    weights: np.ndarray
    epsilon: float
    held_out_error: float


def clone_behavior(
    transitions: Transitions, sample: Sample, action_set: ActionSet, rng: np.random.Generator
) -> BehaviorClone:
    """Return the behaviour policy over `action_set` of encoded `transitions`, whose states `sample` describes.

    rng: the source of all random numbers.
    """
    max_count = MAX_CLONING_ENTRIES // max(len(sample.category_counts), action_set.n_heads)
    transitions = transitions.subsample(int(np.clip(max_count, MIN_CLONING_TRANSITIONS, MAX_CLONING_TRANSITIONS)))
    is_held_out = transitions.make_holdout_mask(
        HELD_OUT_PERIOD, min(MAX_HELD_OUT_BLOCK_SIZE, len(transitions) // 100 + 1)
    )
    held_out_indices = np.flatnonzero(is_held_out) if is_held_out.any() else np.arange(len(transitions))
    fitter = _ComponentFitter(
        transitions.observations,
        RankEncoder(transitions.observations),
        sample,
        np.flatnonzero(~is_held_out),
        held_out_indices,
        rng,
    )
    components = [
        fitter.fit_continuous(targets) if action_set.is_continuous else fitter.fit_discrete(targets, action_count)
        for targets, action_count in zip(
            action_set.normalize(transitions.actions).T, action_set.head_counts, strict=True
        )
    ]
    tree_model = fitter.combine_components([models["tree"] for models in components])
    smooth_model = fitter.combine_components([models["smooth"] for models in components])
    best_model = fitter.combine_components(
        [min(models.values(), key=lambda model: model.held_out_error) for models in components]
    )
    best_model = _drop_unused_categories(
        replace(best_model, is_ordinal=_has_ordinal_actions(action_set, transitions)), transitions, sample, action_set
    )
    clone = BehaviorClone(best_model, best_model if action_set.is_continuous else smooth_model, action_set)

    # The support threshold is an upper quantile of the held-out actions' log-probability gaps.
    held_out = transitions.take(held_out_indices)
    states, masks = held_out.observations, _get_masks(held_out)
    sorted_gaps = np.sort(action_set.compute_values(clone.compute_log_prob_gaps(states, masks), held_out.actions))
    tail_count = min(max(round(MIN_SUPPORT_FRACTION * len(held_out)), MIN_SUPPORT_COUNT), len(held_out))

    modal_actions = clone.predict_mode(states, masks)
    uniform_actions = np.array(
        [action_set.sample(rng, None if masks is None else masks[:, index]) for index in range(len(held_out))]
    )
    logged_distance, uniform_distance = (
        action_set.compute_values(action_set.compute_distances(modal_actions), actions).mean()
        for actions in (held_out.actions, uniform_actions)
    )
    is_near_uniform = bool(logged_distance > NEAR_UNIFORM_DISTANCE_RATIO * uniform_distance)
    # Two dissimilar models seldom share an error, so where they agree, a non-modal action is the behaviour's noise.
    is_confident = action_set.are_close(
        tree_model.predict_mode(states, action_set, masks), smooth_model.predict_mode(states, action_set, masks)
    )
    noisy_count = np.sum(is_confident & ~action_set.are_close(modal_actions, held_out.actions))
    return replace(
        clone,
        support_threshold=SUPPORT_THRESHOLD_FACTOR * float(sorted_gaps[-tail_count]),
        is_stochastic=bool(noisy_count > MIN_STOCHASTIC_FRACTION * is_confident.sum()) or is_near_uniform,
        is_near_uniform=is_near_uniform,
    )


def _get_masks(transitions: Transitions) -> np.ndarray | None:
    return None if transitions.masks is None else transitions.masks.T


def _drop_unused_categories(
    model: BehaviourPolicy, transitions: Transitions, sample: Sample, action_set: ActionSet
) -> BehaviourPolicy:
    """Fix at one code each categorical feature that neither `sample` nor the actions of `transitions` depend on.

    The policy then does not read that feature, so the model file needs none of its labels.
    """

    def compute_errors(candidate: BehaviourPolicy) -> np.ndarray:
        modal_actions = candidate.predict_mode(transitions.observations, action_set, _get_masks(transitions))
        return action_set.compute_values(action_set.compute_distances(modal_actions), transitions.actions)

    columns = np.setdiff1d(
        np.flatnonzero((sample.category_counts > 0) & sample.moments.is_varying), sample.inputs.columns
    )
    for column in columns[np.argsort(-sample.category_counts[columns], kind="stable")[:MAX_PINNED_COUNT]]:
        pinned = replace(model, low=model.low.copy(), high=model.high.copy())
        pinned.low[column] = pinned.high[column] = stats.mode(sample.states[:, column]).mode
        increases = compute_errors(pinned) - compute_errors(model)
        if increases.sum() <= min(PINNING_Z_SCORE * np.linalg.norm(increases), MAX_PINNING_ERROR * len(transitions)):
            model = pinned
    return model


def build_verified_copy(dataset: CrossFitDataset, rng: np.random.Generator) -> BehaviourPolicy | None:
    """Return a clone that reproduces the actions of held-out episodes of `dataset`, or None if it does not.

    Where the episodes are too few for that, the last transitions are held out.
    In each action component, an upper confidence bound on its mean error must be at most MAX_COPY_ERROR_RATIO of the
    best constant's error. A ratio, unlike an accuracy, is not met by ignoring a rare action or a narrow range.
    rng: the source of all random numbers.
    """
    action_set, transitions = dataset.config.actions, dataset.transitions
    if len(transitions) < 2 * MIN_COPY_TEST_COUNT:
        return None
    is_held_out = dataset.episode_ids % COPY_TEST_PERIOD == 1
    if not MIN_COPY_TEST_COUNT <= is_held_out.sum() <= len(transitions) / 2:
        is_held_out = np.arange(len(transitions))[::-1] < max(MIN_COPY_TEST_COUNT, len(transitions) / COPY_TEST_PERIOD)
    training, held_out = (transitions.take(np.flatnonzero(is_part)) for is_part in (~is_held_out, is_held_out))
    clone = clone_behavior(training, dataset.representation.sample, action_set, rng)
    predicted = action_set.normalize(clone.predict_mode(held_out.observations, _get_masks(held_out)))
    logged = action_set.normalize(transitions.actions)
    if action_set.is_continuous:
        constant_errors = np.abs(logged - np.median(logged, axis=0)).mean(axis=0)
        tolerances = np.where(constant_errors > 0, 0.0, GRID_ROUNDING)
        errors = np.maximum(np.abs(predicted - logged[is_held_out]) - tolerances, 0)
    else:
        errors = predicted != logged[is_held_out]
        constant_errors = (logged != stats.mode(logged).mode).mean(axis=0)
    upper_bounds = errors.mean(axis=0) + 2 * stats.sem(errors)
    return clone.model if (upper_bounds <= MAX_COPY_ERROR_RATIO * constant_errors).all() else None


def _has_ordinal_actions(action_set: ActionSet, transitions: Transitions) -> bool:
    """Return whether every action component is discrete, with many values whose order predicts their effects."""
    if action_set.is_continuous or action_set.head_counts.min() < MIN_ORDINAL_ACTION_COUNT:
        return False
    subsample = transitions.subsample(hyperparameters.SAMPLE_SIZE)
    return bool(detect_ordinal_actions(subsample, np.arange(transitions.observations.shape[1])).all())


class FittedTree(NamedTuple):
    """A decision tree, with one of `atoms` for each leaf.

    leaf_indices: (n,) each state's leaf.
    importances: (d,) each feature's fraction of the impurity decrease.
    """

    atoms: LeafAtoms
    leaf_indices: np.ndarray
    importances: np.ndarray
    held_out_error: float


@dataclass(frozen=True, eq=False)
class _ComponentFitter:
    """Fits the four models of one action component at a time, on `states` (n, d), which `sample` describes."""

    states: np.ndarray
    rank_encoder: RankEncoder
    sample: Sample
    training_indices: np.ndarray
    held_out_indices: np.ndarray
    rng: np.random.Generator

    def combine_components(self, components: Sequence[ComponentModel]) -> BehaviourPolicy:
        """Return the behaviour policy with one model from `components` for each action component."""
        low, high = self.sample.moments.round_outward(self.states.min(axis=0), self.states.max(axis=0))
        return BehaviourPolicy(
            ConcatenatedAtoms(tuple(component.atoms for component in components)),
            block_diag(*(component.weights for component in components)),
            low,
            high,
            range_checked_features=np.zeros(len(low), bool),
            is_ordinal=False,
            noise_model=np.array([component.epsilon for component in components]),
        )

    def fit_discrete(self, actions: np.ndarray, action_count: int) -> dict[str, ComponentModel]:
        """Return classifiers by name, for `actions` (n,) below `action_count`. Their errors are Brier scores."""
        one_hot = np.eye(action_count)[actions[self.held_out_indices]]

        def fit_model(atoms: Atoms) -> ComponentModel:
            features = to_dense(build_design_matrix(atoms, self.states, np.float32))
            weights, epsilon = fit_robust_softmax(
                features[self.training_indices], actions[self.training_indices], action_count
            )
            logits = features[self.held_out_indices] @ weights.T
            probabilities = (1 - epsilon) * softmax(logits, axis=1) + epsilon / action_count
            return ComponentModel(atoms, weights, epsilon, np.sum((probabilities - one_hot) ** 2) / len(one_hot))

        tree = self._fit_tree(actions, is_continuous=False)
        counts = np.zeros((action_count, len(tree.atoms)))
        np.add.at(counts, (actions, tree.leaf_indices), 1)
        leaf_logits = np.log(np.maximum(counts / counts.sum(axis=0), MIN_LEAF_PROBABILITY))
        linear_atoms, smooth_atoms = self._build_atoms(tree.importances)
        return {
            "constant": fit_model(CONSTANT_ATOMS),
            "linear": fit_model(linear_atoms),
            "tree": ComponentModel(tree.atoms, leaf_logits, 0.0, tree.held_out_error),
            "smooth": fit_model(smooth_atoms),
        }

    def fit_continuous(self, actions: np.ndarray) -> dict[str, ComponentModel]:
        """Return median regressions by name, for `actions` (n,) in [-1, 1]. Their errors are mean absolute errors.

        Logits fall with the squared distance from the conditional median, which is robust to random actions.
        """

        def fit_model(leaf_atoms: LeafAtoms, *other_atoms: Atoms) -> ComponentModel:
            atoms = ConcatenatedAtoms((leaf_atoms, *other_atoms))
            features = to_dense(build_design_matrix(atoms, self.states, np.float32))
            coefficients = fit_median_regression(features[self.training_indices], actions[self.training_indices])
            errors = actions - np.clip(features @ coefficients, -1, 1)
            intercept_weights = np.arange(len(atoms)) < len(leaf_atoms)  # the leaf indicators sum to 1
            weights = np.outer(2 * INTERPOLATION_NODES, coefficients) - np.outer(
                INTERPOLATION_NODES**2, intercept_weights
            )
            return ComponentModel(atoms, weights, 0.0, np.abs(errors[self.held_out_indices]).mean())

        tree = self._fit_tree(actions, is_continuous=True)
        linear_atoms, smooth_atoms = self._build_atoms(tree.importances)
        return {
            "constant": fit_model(CONSTANT_ATOMS),
            "linear": fit_model(CONSTANT_ATOMS, linear_atoms),
            "tree": fit_model(tree.atoms, smooth_atoms),
            "smooth": fit_model(CONSTANT_ATOMS, smooth_atoms),
        }

    def _fit_tree(self, actions: np.ndarray, is_continuous: bool) -> FittedTree:
        """Choose the leaf count by held-out error, with early stopping. Refit a classifier on all states."""
        from sklearn.tree import DecisionTreeRegressor  # slow to load

        features = self.rank_encoder.ranks
        # On one-hot targets, the squared error is both Gini's criterion and the Brier score.
        targets = actions[:, None] if is_continuous else np.eye(actions.max() + 1)[actions]
        min_error = np.inf
        for leaf_count in TREE_LEAF_COUNTS:
            tree = DecisionTreeRegressor(max_leaf_nodes=leaf_count, random_state=0).fit(
                features[self.training_indices], targets[self.training_indices]
            )
            predictions = tree.predict(features[self.held_out_indices]).reshape(-1, targets.shape[1])
            error = np.sum((predictions - targets[self.held_out_indices]) ** 2) / len(predictions)
            if error < min_error:
                best_tree, min_error = tree, error
            elif leaf_count > 2 * best_tree.max_leaf_nodes:
                break
        if not is_continuous:
            best_tree.fit(features, targets)
        leaves = sorted(self.rank_encoder.iterate_leaves(best_tree.tree_), key=lambda leaf: leaf.node)
        leaf_indices = np.searchsorted([leaf.node for leaf in leaves], best_tree.apply(features))
        return FittedTree(LeafAtoms.from_leaves(leaves), leaf_indices, best_tree.feature_importances_, min_error)

    def _build_atoms(self, importances: np.ndarray) -> tuple[Atoms, Atoms]:
        """Return linear atoms on the top features by a tree's `importances` (d,), and RBF atoms weighted by those."""
        is_selected = self.sample.moments.is_varying.copy()
        is_selected[np.argsort(-importances, kind="stable")[MAX_SMOOTH_FEATURE_COUNT:]] = False
        uniform_scaler, importance_scaler = (
            FeatureScaler.from_states(
                self.sample.states, self.sample.category_counts, self.sample.moments, weights / (weights.sum() or 1.0)
            )
            for weights in (1.0 * is_selected, np.sqrt(importances) * is_selected)
        )
        weighted_sample = replace(self.sample, inputs=importance_scaler, all_states=self.states)
        return (
            PolynomialAtoms.from_scaler(uniform_scaler, CLONING_DEGREE_SCALES),
            build_dense_atoms(SMOOTH_DICTIONARY, weighted_sample, CLONING_DEGREE_SCALES, self.rng),
        )
