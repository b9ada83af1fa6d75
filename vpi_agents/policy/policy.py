"""A Q-function with its spaces: everything that inference needs, with no dependency on torch or SB3."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..actions import make_action_set
from ..data import ObservationCoder
from ..data.archive import File
from ..data.schema import Vocabulary, encode_labels, format_list
from ..data.transitions import encode_actions
from ..dictionaries.features import FeatureCountError
from ..validation import validate_number
from . import checkpoints
from .fit_report import FitReport
from .history import HistoryFeatures
from .out_of_distribution import OutOfDistributionDetector
from .q_function import QFunction
from .serialization import PolicyRecord


class PolicyInput(NamedTuple):
    """The arguments of `Policy.predict`, validated and converted to arrays.

    features: (n, d) the raw flattened observations.
    states: (n, d + t) `features`, followed by the t history features.
    allowed: (heads, n) the mask of valid actions, or None if all are valid.
    history: as in `HistoryFeatures`. For a policy without history features, the `state` argument unchanged.
    is_batch: whether the caller passed a batch of observations.
    """

    features: np.ndarray
    states: np.ndarray
    allowed: np.ndarray | None
    history: Any
    is_batch: bool


class Policy:
    """The greedy policy of the Q-function `q`. Before the first fit, every Q-value is 0.

    It takes raw observations, except that `model.policy` takes the same observations as its model, as in SB3.

    observation_space, action_space: the env's spaces.
    feature_names: the name of each flattened observation feature, or None for generated names.
    vocabulary: the labels of categorical features and actions, and the imputation of missing values.

    Its agent may set two attributes:
    get_moments: returns the mean and scale (2, d) that convert a normalised observation to a raw one, or None.
    initial_history_features: maintains `state` for a model with `memory=True`, until `q` has history features.
    """

    get_moments: Callable[[], np.ndarray | None] | None = None
    initial_history_features: HistoryFeatures | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        feature_names: Sequence[str] | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.vocabulary = vocabulary or Vocabulary()
        self.actions = make_action_set(action_space)
        self.coder = ObservationCoder(
            observation_space, feature_names, self.vocabulary.categories, self.vocabulary.imputer
        )
        self.q: QFunction | None = None
        self.fit_report: FitReport | None = None
        self.rng = np.random.default_rng()
        head_counts = self.actions.head_counts.tolist()
        label_counts = [
            len(labels) if labels else count for labels, count in zip_longest(self.vocabulary.actions, head_counts)
        ]
        if label_counts != head_counts or (self.vocabulary.actions and self.actions.is_continuous):
            raise ValueError(
                f"action_names does not fit {action_space}: it has {label_counts} names per component. "
                "Give one name for each discrete action."
            )

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return the policy's action, or an array of actions for a batch, and the `state` for the next call.

        observation: one observation, or a batch.
        state, episode_start: as in RecurrentPPO. Only a policy with `memory=True` reads them.
        deterministic: matters only for a model of format 4 that cloned a stochastic behaviour policy, which samples its
            action. If True, each observation has one fixed sample.
        action_masks: the valid actions, as in MaskablePPO. If None, they are predicted from the masks seen in training.

        Raise `ValueError` if `fit` validated no policy.
        """
        policy_input = self.build_input(*self.encode_as_raw(observation), state, episode_start, action_masks)
        encoded = self.select_actions(policy_input.states, policy_input.allowed, None if deterministic else self.rng)
        return self.format_prediction(policy_input, encoded)

    def explore(
        self,
        observation: Any,
        share: float = 0.1,
        action_masks: Any = None,
        state: Any = None,
        episode_start: Any = None,
    ) -> tuple[Any, ...]:
        """Return an epsilon-greedy action and its propensity. A policy with `memory=True` also returns `state`.

        share: epsilon, the probability of replacing the action of `predict` with a uniformly random valid action.
        observation, action_masks, state, episode_start: as in `predict`.

        For a real-valued Box, the propensity of a random action is a probability density.
        """
        epsilon = validate_number("share", share, float, 0, 1)
        policy_input = self.build_input(*self.encode_as_raw(observation), state, episode_start, action_masks)
        states, allowed = policy_input.states, policy_input.allowed
        policy_actions = self.select_actions(states, allowed, self.rng)
        random_actions, uniform_probabilities = self.actions.sample_batch(self.rng, len(states), allowed)
        encoded = np.where(self.rng.random(len(states)) < epsilon, random_actions.T, policy_actions.T).T
        if self.q and self.q.behaviour and self.q.behaviour.is_stochastic:
            policy_probabilities = self.q.behaviour.compute_probabilities(states, encoded, self.actions, allowed)
        else:
            policy_probabilities = self.actions.are_close(encoded, policy_actions, tolerance=0)
        # A continuous uniform sample equals the policy's action with probability 0, so it adds nothing to that mass.
        has_uniform_term = self.actions.is_countable | (policy_probabilities == 0)
        propensities = (1 - epsilon) * policy_probabilities + epsilon * uniform_probabilities * has_uniform_term
        action, state = self.format_prediction(policy_input, encoded)
        result = action, propensities if policy_input.is_batch else float(propensities[0])
        return result if self._active_history_features is None else (*result, state)

    def unfamiliar(self, observation: Any) -> Any:
        """Return whether `observation` is outside the training distribution: a bool, or an array (n,) for a batch."""
        features, is_batch = self.encode_as_raw(observation)
        is_outlier = self._get_ood_detector().detect_outliers(features)
        return is_outlier if is_batch else bool(is_outlier[0])

    def unfamiliar_inputs(self, observation: Any) -> list[Any]:
        """Return the names of the features that make `observation` unfamiliar. For a batch, return a list of lists."""
        features, is_batch = self.encode_as_raw(observation)
        outlier_masks = self._get_ood_detector().find_outlying_features(features)
        names = [list(compress(self.coder.feature_names, mask)) for mask in outlier_masks]
        return names if is_batch else names[0]

    def q_values(self, observation: Any, actions: Any = None, state: Any = None, episode_start: Any = None) -> Any:
        """Return the Q-value of one of `actions` for each observation: a number, or (n,) for a batch.

        actions: if None, return the Q-values of all actions, (n_actions,) for one observation and (n, n_actions) for a
            batch. That requires a single discrete action component.
        observation, state, episode_start: as in `predict`.
        """
        return self.compute_q_values(self.build_input(*self.encode_as_raw(observation), state, episode_start), actions)

    @property
    def history_features(self) -> HistoryFeatures | None:
        """The history features of `q`, if any."""
        return self.q.history_features if self.q else None

    @property
    def _active_history_features(self) -> HistoryFeatures | None:
        """The history features that read and update `state`."""
        return self.initial_history_features if self.history_features is None else self.history_features

    @property
    def state_names(self) -> list[str]:
        """The names of the observation's features, followed by those of the history features."""
        return self.coder.feature_names + (
            self.history_features.format_names(self.coder.feature_names) if self.history_features else []
        )

    @property
    def state_category_counts(self) -> np.ndarray:
        """The number of categories (d + t,) of each state feature: 0 for a continuous or a history feature."""
        return np.pad(self.coder.category_counts, (0, len(self.history_features or ())))

    def build_input(
        self,
        features: np.ndarray,
        is_batch: bool,
        state: Any = None,
        episode_start: Any = None,
        action_masks: Any = None,
    ) -> PolicyInput:
        """Return the `PolicyInput` for the results of `encode`: raw `features` (n, d) and `is_batch`.

        state, episode_start, action_masks: as in `predict`.
        """
        states = features
        if (history_features := self._active_history_features) is not None:
            if state is None and self.history_features is None:  # no Q-function reads the history yet
                episode_start = True
            state = history_features.read_history(features, state, episode_start, has_masks=action_masks is not None)
            states = history_features.build_states(features, state)
        return PolicyInput(features, states, self.get_action_mask(states, action_masks), state, is_batch)

    def format_prediction(self, policy_input: PolicyInput, encoded: np.ndarray) -> tuple[Any, Any]:
        """Return the action and the next `state`, as `predict` does, for the `encoded` actions in `policy_input`."""
        actions = self.decode_actions(encoded)
        state = policy_input.history
        if (history_features := self._active_history_features) is not None:
            state = (history_features.advance_history(state, policy_input.features, self.actions, encoded),)
        return actions if policy_input.is_batch else actions[0], state

    def _get_ood_detector(self) -> OutOfDistributionDetector:
        if detector := self.get_fitted_q().ood_detector:
            return detector
        raise ValueError(
            "This policy has no out-of-distribution detector, because an older release fitted it: "
            "fit or train it again."
        )

    def encode(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Return `observation` as finite features (n, d), and whether it is a batch."""
        features, is_batch = self.coder.encode(observation)
        self.coder.require_finite(
            features,
            "The observation",
            "pass finite numbers; only a model that was fitted on a table with missing values can impute them",
        )
        return features, is_batch

    def encode_as_raw(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Return `encode(observation)`, with the normalisation that `get_moments` describes inverted."""
        features, is_batch = self.encode(observation)
        moments = self.get_moments and self.get_moments()
        return features if moments is None else features * moments[1] + moments[0], is_batch

    def without_normalisation(self) -> Policy:
        """Return a shallow copy that takes raw observations."""
        policy = copy.copy(self)
        policy.get_moments = None
        return policy

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy or a pickle the current moments instead of a reference to the env."""
        return vars(self) | {"get_moments": self.get_moments and partial(copy.copy, self.get_moments())}

    def decode_actions(self, encoded: np.ndarray) -> np.ndarray:
        """Return the `encoded` actions as elements (n, ...) of the action space, or as labels if it returns labels."""
        actions = self.actions.decode(encoded)
        if not self.vocabulary.returns_labels:
            return actions
        labelled_actions = self.vocabulary.decode_action_labels(actions)
        has_strings = any(isinstance(label, str) for labels in self.vocabulary.actions for label in labels or ())
        return labelled_actions if has_strings else np.array(labelled_actions.tolist())

    def encode_action_labels(self, labelled_actions: Any) -> np.ndarray:
        """Return `labelled_actions` (n, ...), which may be labels or numbers, as floats in the action space's units."""
        actions = np.asarray(labelled_actions, object)
        has_strings = any(isinstance(value, str) for value in actions[:1].ravel())
        if has_strings and not self.vocabulary.actions:
            raise ValueError(
                f"The actions are strings, such as {actions[0]!r}, but those of {self.action_space} are numbers: "
                "list the labels in the order of their codes, as action_names."
            )
        if has_strings or self.vocabulary.returns_labels:
            columns = actions.reshape(len(actions), -1).copy()
            lowest_action = self.actions.decode(np.zeros((1, *self.actions.encoded_shape), int)).ravel()
            for index, labels in enumerate(self.vocabulary.actions[: columns.shape[1]]):
                if labels:
                    columns[:, index] = encode_labels(columns[:, index], labels, "An action") + lowest_action[index]
            actions = columns.reshape(actions.shape)
        return actions.astype(float)

    def get_action_mask(self, states: np.ndarray, action_masks: Any = None) -> np.ndarray | None:
        """Return the mask (heads, n) of valid actions in raw `states` (n, d + t), or None if all are valid.

        It is `action_masks` if that is given, and otherwise is predicted from the masks seen in training.
        """
        if action_masks is not None:
            return self.actions.read_masks(action_masks, len(states))
        return self.q.predict_action_mask(states, self.actions) if self.q else None

    def select_actions(
        self, states: np.ndarray, allowed: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return the policy's encoded action in each of the raw `states` (n, d + t).

        allowed: (heads, n) the mask of valid actions, or None if all are valid.
        rng: used only by a stochastic policy, as in `BehaviourPolicy.sample_scores`.
        """
        if self.q is None:
            return self.actions.select_greedy(np.zeros((self.actions.n_heads, len(states))), allowed)
        return self.actions.select_greedy(
            self.get_deployed_q().compute_preferences(states, self.actions, allowed, rng), allowed
        )

    def compute_head_values(self, states: np.ndarray) -> np.ndarray:
        """Return the Q-value (heads, n) of each head in raw `states` (n, d + t).

        Action gaps are relative to the best valid action, because no data supports the scores of invalid actions.
        """
        if self.q is None:
            return np.zeros((self.actions.n_heads, len(states)))
        scores = self.q.compute_scores(states)
        return self.q.bounds.to_q_values(scores, self.actions.compute_max_values(scores, self.get_action_mask(states)))

    def compute_q_values(self, policy_input: PolicyInput, actions: Any) -> Any:
        """Return the Q-values of `actions`, or of all actions if it is None, in `policy_input`. See `q_values`."""
        states, is_batch = policy_input.states, policy_input.is_batch
        if actions is None and not self.actions.is_single_discrete:
            raise ValueError(
                f"actions=None, but {self.action_space} has too many actions to list: "
                "call q_values(observation, actions)."
            )
        if actions is None:
            values = self.compute_head_values(states).T
        else:
            actions = self.encode_action_labels(
                np.atleast_1d(actions) if is_batch else np.asarray(actions, object).reshape(1, -1)
            )
            if actions.shape[:1] != (len(states),):
                raise ValueError(f"actions has shape {actions.shape}: pass one for each of {len(states)} observations.")
            values = self.actions.compute_values(
                self.compute_head_values(states), encode_actions(actions, self.actions)
            )
        return values if is_batch else values[0]

    def check_spaces(self, env: Any) -> None:
        """Raise `ValueError` unless `env` has this policy's spaces. Observation bounds are unused, and may differ."""
        if self.vocabulary.returns_labels or self.vocabulary.categories:
            raise ValueError(
                "This model's features or actions are a table's labels, and the env's codes for them are unknown: "
                "fit a model that has the env, with action_names in the order of its codes."
            )
        space_matches = {
            "observation_space": ObservationCoder(env.observation_space).space_signature == self.coder.space_signature,
            "action_space": env.action_space == self.action_space,
        }
        for name, is_match in space_matches.items():
            if not is_match:
                raise ValueError(
                    f"The env's {name} is {getattr(env, name)}, but the model's is {getattr(self, name)}: "
                    "use the task and the wrappers that it was trained with."
                )

    def get_fitted_q(self) -> QFunction:
        """Return `q`. Raise `ValueError` before the first fit."""
        if self.q is None:
            raise ValueError("Nothing has been fitted yet: call learn() or fit() first.")
        return self.q

    def get_deployed_q(self) -> QFunction:
        """Return the Q-function to act on. Raise `ValueError` if there is none, or if `fit` has withheld it."""
        q = self.get_fitted_q()
        if q.is_withheld:
            raise ValueError(
                "This model has no policy: its dataset showed no significant gain, and behaviour cloning did not "
                "reproduce the logged actions. Keep the controller that produced the data, and see fit_report for what "
                "to collect. To get the best unproved policy, call fit(data, allow_unproved=True) or "
                "vpi fit --allow-unproved."
            )
        return q

    def set_q(self, q: QFunction | None, has_user_code: bool = False) -> None:
        """Validate `q` against this policy's spaces, and make it the policy's Q-function.

        has_user_code: whether `q` may call a user's functions, whose exceptions during validation are ignored.
        """
        if q is not None:
            state_size = self.coder.feature_count + len(q.history_features or ())
            if (len(q.weights), q.feature_moments.centre.shape) != (self.actions.n_heads, (state_size,)):
                raise ValueError(
                    f"The Q-function is for other spaces: it has {len(q.weights)} heads and states of shape "
                    f"{q.feature_moments.centre.shape}, instead of {self.actions.n_heads} and {(state_size,)}. "
                    "Use one trained on the same task"
                )
            self._validate_outputs(q, has_user_code)
        self.q = q

    def _validate_outputs(self, q: QFunction, has_user_code: bool) -> None:
        """Run each part of `q` on the mean state, so that a damaged Q-function fails now instead of in `predict`."""
        features = np.where(
            self.coder.category_counts > 0, self.coder.first_codes, q.feature_moments.centre[: self.coder.feature_count]
        )[None]
        states = np.pad(features, ((0, 0), (0, len(q.history_features or ()))))
        try:
            if q.ood_detector:
                q.ood_detector.detect_outliers(features)
            if q.history_features is not None:
                q.history_features.build_states(features, q.history_features.read_history(features, None, True))
            values = q(states).reshape(self.actions.n_heads)
            q.compute_preferences(states, self.actions, q.predict_action_mask(states, self.actions))
        except Exception as error:
            if has_user_code and not isinstance(error, FeatureCountError):
                return  # a user's function need not accept a state that never occurs
            raise
        if not np.isfinite(values).all():
            raise ValueError(
                f"The Q-function has values that are not finite, such as {values[~np.isfinite(values)][0]} "
                "at the mean state: use an undamaged one"
            )

    def restore_labels(self, saved_labels: Mapping[str, list[Any]]) -> None:
        """Restore the category labels that the model file redacted, from a buffer's `saved_labels` by feature name.

        Raise `ValueError` if the buffer uses other codes for the labels that this policy has.
        """
        categories = dict(self.vocabulary.categories)
        for name in categories.keys() & saved_labels.keys():
            labels = saved_labels[name]
            if any(None not in pair and pair[0] != pair[1] for pair in zip(categories[name], labels, strict=False)):
                raise ValueError(
                    f"its codes of {name} stand for {format_list(labels)}; fit the table that it came from"
                )
            if categories[name] == [None] * len(labels):
                categories[name] = labels
        self.vocabulary = replace(self.vocabulary, categories=categories)
        self.coder = ObservationCoder(self.observation_space, self.coder.feature_names, categories, self.coder.imputer)

    def to_record(self) -> PolicyRecord:
        """Return the attributes that a model file stores."""
        return PolicyRecord(
            self.observation_space,
            self.action_space,
            self.coder.feature_names,
            self.vocabulary,
            self.fit_report,
            self.q,
        )

    @classmethod
    def from_record(cls, record: PolicyRecord, has_user_code: bool) -> Policy:
        """Return the policy that `record` describes. `has_user_code` is as in `set_q`."""
        policy = cls(record.observation_space, record.action_space, record.feature_names, record.vocabulary)
        policy.fit_report = record.fit_report
        policy.set_q(record.q, has_user_code)
        return policy

    def save(self, path: File) -> None:
        """Write a model file to `path`, a stream or a file name to which .zip is added if it is missing."""
        checkpoints.write_model(path, self.to_record())

    @classmethod
    def load(cls, path: File, custom_objects: Mapping[str, Any] | None = None) -> Policy:
        """Return the policy in the model file `path`. It takes raw observations, even after training with VecNormalize.

        custom_objects: the user's functions and classes that the file names, by name.
        """
        with checkpoints.open_model(path, custom_objects) as model:
            policy = cls.from_record(model.read_policy(), bool(custom_objects))
            policy.initial_history_features = (
                HistoryFeatures.create_empty(policy.actions) if model.has_memory() else None
            )
        return policy
