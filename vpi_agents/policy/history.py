"""History features for `memory=True`: lags and moving averages over the last steps of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..actions import ActionSet, ContinuousActions
from ..data import Transitions
from ..dictionaries.base import compute_chunk_size

HISTORY_WINDOW = 16  # steps

MISSING_STATE_MESSAGE = """\
state=None after the start of an episode, but this policy remembers the past (memory=True). Pass the state that the \
previous call returned:
    state, episode_start = None, True
    while True:
        action, state = model.predict(observation, state=state, episode_start=episode_start)
        observation, reward, terminated, truncated, info = env.step(action)
        episode_start = terminated or truncated
        if episode_start:
            observation, info = env.reset()"""
MASKABLE_EVALUATION_HINT = """
sb3_contrib's maskable evaluate_policy and MaskableEvalCallback discard that state whenever they pass action_masks, so
they cannot evaluate a policy with memory. Use the loop above with action_masks, or SB3's own evaluate_policy."""


@dataclass(frozen=True, eq=False)
class HistoryFeatures:
    """t linear filters (terms) of an episode's history, whose values follow the d observation features in a state.

    Each step has s = d + c sources: its features, and then the components of its action. A history
    (HISTORY_WINDOW, n, s) contains the sources of the previous steps, most recent first. Term i is the weighted mean of
    one source over the history. If the source is a feature, the term is its current value minus that mean.

    source_indices: (t,) the source of each term.
    weights: (t, HISTORY_WINDOW) the filter of each term.
    padding_action: (c,) pads the actions before an episode's start. The initial observation pads the features.

    An instance with no terms is falsy, like an empty list, but its policy still requires a `state`.
    """

    source_indices: np.ndarray
    weights: np.ndarray
    padding_action: np.ndarray

    @classmethod
    def create_empty(cls, actions: ActionSet) -> HistoryFeatures:
        """Return an instance with no terms, whose padding action is the midpoint of the range of `actions`."""
        if isinstance(actions, ContinuousActions):
            midpoint = actions.midpoint
        else:
            lowest_action = _decode_to_floats(actions, np.zeros((1, *actions.encoded_shape), int))[0]
            midpoint = lowest_action + (actions.head_counts - 1) / 2
        return cls(np.zeros(0, np.int64), np.zeros((0, HISTORY_WINDOW)), midpoint)

    def __len__(self) -> int:
        return len(self.source_indices)

    def add_term(self, source_index: int, weights: np.ndarray) -> HistoryFeatures:
        """Return a copy that also filters `source_index` with `weights` (HISTORY_WINDOW,), unless that term exists.

        Existing terms keep their indices, so an earlier Q-function can still read the extended states.
        """
        if ((self.source_indices == source_index) & (self.weights == weights).all(axis=1)).any():
            return self
        return replace(
            self,
            source_indices=np.append(self.source_indices, source_index),
            weights=np.vstack([self.weights, weights]),
        )

    def format_names(self, feature_names: Sequence[str]) -> list[str]:
        """Return a description of each term, given the d `feature_names`."""
        action_names = [
            f"action[{index}]" if len(self.padding_action) > 1 else "action"
            for index in range(len(self.padding_action))
        ]
        source_names = [*feature_names, *action_names]
        return [
            _format_term(source_names[source_index], weights, is_feature=source_index < len(feature_names))
            for source_index, weights in zip(self.source_indices, self.weights, strict=True)
        ]

    def read_history(self, features: np.ndarray, state: Any, episode_start: Any, has_masks: bool = False) -> np.ndarray:
        """Validate the `state` and `episode_start` of `predict`, and return the history (HISTORY_WINDOW, n, s).

        features: (n, d) the current observation of each episode.
        has_masks: whether the caller passed action masks, which adds a hint to the error for a missing `state`.
        """
        batch_size = len(features)
        is_start = np.zeros(batch_size, bool) if episode_start is None else np.ravel(episode_start).astype(bool)
        if len(is_start) not in (1, batch_size):
            raise ValueError(
                f"episode_start has {len(is_start)} flags: pass one for each of {batch_size} observations."
            )
        padding = self._build_padding(features)
        history_shape = (HISTORY_WINDOW, *padding.shape)
        if is_start.all():
            return np.broadcast_to(padding, history_shape)
        if state is None:
            raise ValueError(MISSING_STATE_MESSAGE + (MASKABLE_EVALUATION_HINT if has_masks else ""))
        if np.shape(state) != (1, *history_shape):
            raise ValueError(
                f"state does not fit {batch_size} observation(s): its shape is {np.shape(state)} instead of "
                f"{(1, *history_shape)}. Pass the state that the previous call returned."
            )
        history = np.where(is_start[:, None], padding, np.asarray(state[0], float))
        if not np.isfinite(history).all():
            raise ValueError("state contains NaN or infinity: pass the state that the previous call returned.")
        return history

    def build_states(self, features: np.ndarray, history: np.ndarray) -> np.ndarray:
        """Return the states (n, d + t): `features` (n, d), and the terms of `history` (HISTORY_WINDOW, n, s)."""
        return self._append_terms(features, history[:, :, self.source_indices])

    def advance_history(
        self, history: np.ndarray, features: np.ndarray, actions: ActionSet, encoded: np.ndarray
    ) -> np.ndarray:
        """Return `history` shifted by one step, in which `features` (n, d) led to the `encoded` `actions`."""
        return np.concatenate([np.hstack([features, _decode_to_floats(actions, encoded)])[None], history[:-1]])

    def build_dataset_states(
        self, data: Transitions, actions: ActionSet, indices: np.ndarray, use_next_observations: bool = False
    ) -> np.ndarray:
        """Return the states (r, d + t) of the transitions at `indices` (r,) of `data`, whose `actions` are encoded.

        With `use_next_observations`, return their next states.
        """
        feature_count = data.observations.shape[1]
        used_sources, term_columns = np.unique(self.source_indices, return_inverse=True)
        used_features = used_sources[used_sources < feature_count]
        used_components = used_sources[used_sources >= feature_count] - feature_count
        sources = np.hstack(
            [data.observations[:, used_features], _decode_to_floats(actions, data.actions)[:, used_components]]
        )
        episode_starts = np.maximum.accumulate(np.arange(len(data)) * np.r_[True, ~data.has_successor[:-1]])
        features = data.next_observations if use_next_observations else data.observations
        chunk_size = compute_chunk_size(HISTORY_WINDOW * len(self))
        states = []
        for chunk in (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)):
            lagged_indices = chunk + use_next_observations - np.arange(1, HISTORY_WINDOW + 1)[:, None]
            is_in_episode = lagged_indices >= episode_starts[chunk]
            padding = self._build_padding(data.observations[episode_starts[chunk]])[:, used_sources]
            history = np.where(is_in_episode[:, :, None], sources.take(lagged_indices, axis=0, mode="clip"), padding)
            states.append(self._append_terms(features[chunk], history[:, :, term_columns]))
        return np.concatenate(states)

    def _append_terms(self, features: np.ndarray, term_history: np.ndarray) -> np.ndarray:
        """Return `features` (n, d) and the terms, given each term's source history (HISTORY_WINDOW, n, t)."""
        means = np.einsum("wnt,tw->nt", term_history, self.weights)
        current_values = features.take(self.source_indices, axis=1, mode="clip")
        terms = np.where(self.source_indices < features.shape[1], current_values - means, means)
        return np.concatenate([features, terms], axis=1, dtype=np.result_type(features, np.float32))

    def _build_padding(self, initial_features: np.ndarray) -> np.ndarray:
        """Return the sources (n, s) assumed before episodes that start at `initial_features` (n, d)."""
        return np.hstack(
            [initial_features, np.broadcast_to(self.padding_action, (len(initial_features), len(self.padding_action)))]
        )


def append_history_features(
    data: Transitions, actions: ActionSet, history_features: HistoryFeatures | None
) -> Transitions:
    """Return `data`, whose `actions` are encoded, with the terms of `history_features` appended to its observations.

    A transition that does not continue the previous one starts an episode.
    """
    if not history_features:
        return data
    states = history_features.build_dataset_states(data, actions, np.arange(len(data)))
    next_states = np.roll(states, -1, axis=0)
    episode_ends = np.flatnonzero(~data.has_successor)
    next_states[episode_ends] = history_features.build_dataset_states(
        data, actions, episode_ends, use_next_observations=True
    )
    return replace(data, observations=states, next_observations=next_states)


def _format_term(source_name: str, weights: np.ndarray, is_feature: bool) -> str:
    """Describe the filter `weights` (HISTORY_WINDOW,) of a feature or an action component: a lag or a moving mean."""
    if weights.max() == 1:
        lag = int(weights.argmax()) + 1
        steps = "1 step" if lag == 1 else f"{lag} steps"
        return f"change of {source_name} in {steps}" if is_feature else f"{source_name} {steps} ago"
    mean = f"mean over about {1 / weights.max():.0f} steps"
    return f"{source_name} less its {mean}" if is_feature else f"{source_name}'s {mean}"


def _decode_to_floats(actions: ActionSet, encoded: np.ndarray) -> np.ndarray:
    """Return the `encoded` actions as floats (n, c) in the env's units."""
    return actions.decode(encoded).reshape(len(encoded), -1).astype(float)
