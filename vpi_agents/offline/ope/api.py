"""`estimate_value`: off-policy evaluation of any policy, from the transitions of another."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ...data import Transitions
from ...data.deduplication import sort_into_episodes
from ...data.schema import DatasetSchema, infer_action_space
from ...data.sources import read_transitions
from ...dictionaries import RBF
from ...learners.features.regression import use_one_thread
from ...learners.features.representation import LearnerConfig
from ...learners.settings import ODDSSettings
from ...policy.fit_report import Estimate
from ...policy.history import append_history_features
from ...policy.policy import Policy
from ..behavior_cloning import clone_behavior
from ..preprocessing import align_policy_schema, encode_dataset
from .controller_state import append_controller_state
from .cross_fitting import split_into_folds
from .diagnostics import DELAYED_EFFECTS, EXPLORATION_REMEDY, MAX_UNSUPPORTED_RATE, check_support, find_change_point
from .doubly_robust import DoublyRobustEstimator
from .importance_weights import ActionDistribution, count_draws

# A mostly deterministic behaviour shows the effect of single deviations, but not the drift from a sequence of them.
MIN_CONTROLLER_ACCURACY = 0.75  # of the modal action, above which the behaviour counts as mostly deterministic
MAX_DEVIATION_RATE = 0.5


class NotCoveredError(ValueError):
    """The data does not cover the policy's actions or states, so its value cannot be estimated."""


@dataclass(frozen=True)
class ValueEstimate(Estimate):
    """A policy's value with its 90% interval. The other fields are those of `FitReport`."""

    logged_value: float
    gain: Estimate
    agreement: float
    overlap: float


def estimate_value(
    policy: Any,
    data: Any,
    gamma: float = 0.99,
    *,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    seed: int | None = 0,
    **table_options: Any,
) -> ValueEstimate:
    """Return a doubly robust estimate of the return of `policy` from the logged start states, with a 90% interval.

    policy: a function from one observation to its action, or to the probability of each discrete action; or a model
        with SB3's `predict`.
    data: anything that `fit` takes. The estimate is biased upward for a model that was fitted on the same data.
    gamma: the discount factor.
    observation_space, action_space: by default the model's, or else inferred from `data`.
    seed: for the split into folds and the regressions' atoms.
    table_options: those of `Transitions.from_table`, if `data` is a table.
    Raises `NotCoveredError` if the policy takes actions or reaches states that `data` does not cover.
    """
    settings = ODDSSettings(gamma=gamma)
    vpi_policy = next((each for each in (policy, getattr(policy, "policy", None)) if isinstance(each, Policy)), None)
    raw_transitions = read_transitions(
        data, known_inputs=vpi_policy.coder.given_names if vpi_policy else (), **table_options
    )
    encoder = align_policy_schema(
        vpi_policy or Policy(*_infer_schema(policy, raw_transitions, observation_space, action_space)), raw_transitions
    )
    transitions = sort_into_episodes(encode_dataset(encoder, raw_transitions))
    feature_names = encoder.coder.feature_names
    if vpi_policy and vpi_policy.history_features:
        transitions = append_history_features(transitions, vpi_policy.actions, vpi_policy.history_features)
        feature_names = vpi_policy.state_names
    rng = np.random.default_rng(seed)
    with use_one_thread():
        dataset = split_into_folds(
            LearnerConfig(RBF(), encoder.coder.category_counts, encoder.actions, settings), transitions, rng
        )
        if change_point := find_change_point(dataset, feature_names):
            transitions = transitions.take_range(start=change_point.transition_index)
            dataset = split_into_folds(dataset.config, transitions, rng)
        clone = clone_behavior(transitions, dataset.representation.sample, encoder.actions, rng)
        estimator = DoublyRobustEstimator(*append_controller_state(dataset, clone, rng))
        states = dataset.trajectories.states
        if vpi_policy:
            masks = vpi_policy.get_action_mask(states) if estimator.action_masks is None else estimator.action_masks
            distribution = ActionDistribution.from_draws(
                [vpi_policy.select_actions(states, masks, rng) for _ in range(count_draws(vpi_policy.q))]
            )
        else:
            distribution = _parse_outputs(_query_policy(policy, encoder, states), encoder, estimator.modal_actions)
        estimate = estimator.evaluate_policy(distribution)

    if failed_check := check_support(estimate, estimator.dataset, feature_names):
        raise NotCoveredError(f"The log does not cover this policy. {failed_check.reason} {failed_check.advice}")
    is_modal = encoder.actions.are_close(
        estimator.modal_actions[: dataset.trajectories.transition_count], dataset.transitions.actions
    )
    if (
        not dataset.is_one_step
        and is_modal.mean() > MIN_CONTROLLER_ACCURACY
        and estimate.deviation_rate > MAX_DEVIATION_RATE
    ):
        raise NotCoveredError(
            "The log does not cover this policy. It deviates from the behaviour's most likely action in "
            f"{estimate.deviation_rate:.0%} of its steps (limit {MAX_DEVIATION_RATE:.0%}), and the log in "
            f"{1 - is_modal.mean():.0%}. What would help: a log of a more similar policy."
        )
    if change_point:
        warnings.warn(
            f"{change_point.to_failed_check().reason} This estimate uses only the {len(transitions):,} rows since "
            "then.",
            stacklevel=2,
        )
    if estimate.gain_with_delayed_effects:
        warnings.warn(
            f"{DELAYED_EFFECTS.reason} The interval includes them, and is wide. {DELAYED_EFFECTS.advice}", stacklevel=2
        )
    interval = estimate.value.clip_interval(*estimator.value_range)
    return ValueEstimate(
        value=interval.value,
        low=interval.low,
        high=interval.high,
        logged_value=estimator.logged_value,
        gain=estimator.compute_gain_interval(estimate),
        agreement=estimate.agreement,
        overlap=1 - estimate.unsupported_rate,
    )


def _infer_schema(
    policy: Any, transitions: Transitions, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> DatasetSchema:
    """Return a schema with the given spaces, or else those of `policy`, or else those inferred from `transitions`."""
    observation_space = observation_space or getattr(policy, "observation_space", None)
    action_space = action_space or getattr(policy, "action_space", None)
    if observation_space is not None:
        return DatasetSchema(observation_space, action_space or infer_action_space(transitions.actions))
    inferred = transitions.infer_schema()
    if action_space is None:
        return inferred
    vocabulary = replace(inferred.vocabulary, actions=(), returns_labels=False)
    return DatasetSchema(inferred.observation_space, action_space, inferred.feature_names, vocabulary)


def _query_policy(policy: Any, encoder: Policy, states: np.ndarray) -> Any:
    """Return the raw output of `policy` in each of `states` (N, d), which `encoder` decodes to observations."""
    if hasattr(policy, "predict"):
        batch = encoder.coder.decode(states)
        normalizer = policy.get_vec_normalize_env() if hasattr(policy, "get_vec_normalize_env") else None
        return policy.predict(normalizer.normalize_obs(batch) if normalizer else batch, deterministic=True)[0]
    if callable(policy):
        return [policy(encoder.coder.decode(state)) for state in states]
    raise ValueError(
        f"policy is a {type(policy).__name__}, which is not callable and has no predict method: pass a function of "
        "the observation, or a model."
    )


def _parse_outputs(outputs: Any, encoder: Policy, modal_actions: np.ndarray) -> ActionDistribution:
    """Return the distribution that a policy's `outputs` in N states specify, as actions or as probabilities.

    An action space that was inferred from the data may narrowly exclude a few actions. `modal_actions` replace those.
    """
    action_set = encoder.actions
    if action_set.is_single_discrete and np.size(outputs[0]) == action_set.n_heads > 1:
        probabilities = np.array(outputs, float).reshape(len(modal_actions), -1).T
        is_valid = (probabilities >= 0).all(axis=0) & np.isclose(probabilities.sum(axis=0), 1, atol=1e-4)
        if not is_valid.all():
            raise ValueError(
                f"policy returned {probabilities[:, is_valid.argmin()]}, which are not probabilities: return "
                f"{len(probabilities)} non-negative numbers that add up to 1."
            )
        return ActionDistribution(np.indices(probabilities.shape)[0], probabilities)
    actions = encoder.encode_action_labels(outputs).reshape(len(modal_actions), -1)
    if actions.shape[1] != action_set.n_components:
        raise ValueError(
            f"policy returned {actions.shape[1]} numbers for one observation: return an action of {action_set.space}, "
            "or for a Discrete space the probability of each action."
        )
    is_in_space = action_set.contains(actions)
    if np.mean(~is_in_space) > MAX_UNSUPPORTED_RATE:
        raise NotCoveredError(
            f"The log does not cover this policy: it takes {actions[is_in_space.argmin()].squeeze()}, "
            f"which is not in {action_set.space}. What would help: {EXPLORATION_REMEDY}."
        )
    encoded = modal_actions.copy()
    encoded[is_in_space] = action_set.encode(actions[is_in_space])
    return ActionDistribution.from_draws([encoded])
