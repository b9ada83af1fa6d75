"""The interface through which all other code handles actions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

MAX_HEAD_COUNT = 1_024
UNIT_DISTANCE_FRACTION = 1 / 8  # the fraction of an ordinal or continuous range that counts as a distance of 1
ACTION_MATCH_TOLERANCE = 0.025  # as a fraction of a continuous range
MASK_METHOD_NAME = "action_masks"
MASK_INFO_KEY = "action_mask"


class ActionSet(ABC):
    """The actions of one space, and their relation to the `n_heads` outputs of a Q-function.

    An action has c components, and `head_counts` (c,) gives the number of consecutive heads of each. A Q-value is the
    mean of one term for each component, computed from that component's heads, so each is maximized independently.

    In all methods, `head_values` is (n_heads, n) and `action_mask` is a boolean (n_heads, n), or None if every action
    is allowed. Encoded actions are (n,) for one component, and (n, c) for several.
    """

    is_continuous = False
    is_countable = True

    def __init__(self, space: spaces.Space, head_counts: np.ndarray) -> None:
        self.space = space
        self.head_counts = head_counts
        self.n_components = len(head_counts)
        self.n_heads = int(head_counts.sum())
        self.head_offsets = np.cumsum(head_counts) - head_counts
        self.head_component_indices = np.repeat(np.arange(len(head_counts)), head_counts)
        self.encoded_shape = (self.n_components,) if self.n_components > 1 else ()
        self.encoded_dtype = np.dtype(np.float64 if self.is_continuous else np.int64)
        self._batch_shape = (-1, *(space.shape or ()))

    @property
    def is_single_discrete(self) -> bool:
        """Whether there is one discrete component, so that an encoded action is the index of its head."""
        return self.n_components == 1 and not self.is_continuous

    @abstractmethod
    def contains(self, actions: np.ndarray) -> np.ndarray:
        """Return (n,) whether each of the env's `actions`, flattened to (n, c), lies in the space."""

    @abstractmethod
    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Convert the env's `actions`, flattened to (n, c), to the encoding that the buffer and the learners use."""

    @abstractmethod
    def decode(self, encoded_actions: np.ndarray) -> np.ndarray:
        """Convert `encoded_actions` to the env's actions (n, ...), in the space's shape and dtype."""

    @abstractmethod
    def select_greedy(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        """Return each state's encoded action that maximizes `head_values` among those in `action_mask`."""

    @abstractmethod
    def compute_max_values(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        """Return (n,) each state's maximum Q-value under `head_values`, over the actions in `action_mask`."""

    @abstractmethod
    def compute_values(self, head_values: np.ndarray, encoded_actions: np.ndarray) -> np.ndarray:
        """Return (k,) the Q-values of k `encoded_actions`, one for each of the first k states of `head_values`."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, action_mask: np.ndarray | None = None) -> Any:
        """Sample one encoded action uniformly with `rng`. Here `action_mask` is (n_heads,), for one state."""

    @abstractmethod
    def sample_batch(
        self, rng: np.random.Generator, state_count: int, action_mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample an action uniformly from `action_mask` with `rng`, in each of `state_count` states.

        Return the encoded actions, and (state_count,) the probability or density of each.
        """

    def add_noise(self, encoded_actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return `encoded_actions` plus `noise` (n, c) in half-ranges, clipped. Discrete actions are unchanged."""
        return encoded_actions

    def remove_head_means(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (n, n_heads) minus their mean over each component's heads."""
        component_means = np.add.reduceat(values, self.head_offsets, axis=1) / self.head_counts
        return values - component_means[:, self.head_component_indices]

    def get_head_indices(self, encoded_actions: np.ndarray) -> np.ndarray:
        """Return (n, c) the index of the head that is nearest to each component of `encoded_actions`."""
        return encoded_actions.reshape(-1, self.n_components) + self.head_offsets

    def compute_head_weights(self, encoded_actions: np.ndarray) -> np.ndarray:
        """Return (n, n_heads) the weight of each head in the Q-value of each of `encoded_actions`."""
        weights = np.zeros((len(encoded_actions), self.n_heads))
        np.put_along_axis(weights, self.get_head_indices(encoded_actions), 1 / self.n_components, axis=1)
        return weights

    @property
    def normalized_head_actions(self) -> np.ndarray:
        """(n_heads,) the action component that each head represents, on the scale of `normalize`."""
        return np.arange(self.n_heads) - self.head_offsets[self.head_component_indices]

    @property
    def head_distance_scales(self) -> np.ndarray:
        """(n_heads,) the difference in normalized action that counts as much as a different category."""
        head_actions = self.normalized_head_actions
        ranges = head_actions[self.head_offsets + self.head_counts - 1] - head_actions[self.head_offsets]
        return UNIT_DISTANCE_FRACTION * np.maximum(ranges, 1)[self.head_component_indices]

    def compute_distances(self, encoded_actions: np.ndarray, is_ordinal: bool = False) -> np.ndarray:
        """Return head values (n_heads, n) whose Q-value is an action's distance from each of `encoded_actions`.

        A different category has distance 1. Continuous components, and discrete ones if `is_ordinal`, use the squared
        difference in units of `head_distance_scales`.
        """
        differences = (
            self.normalized_head_actions[:, None] - self.normalize(encoded_actions).T[self.head_component_indices]
        )
        if self.is_continuous or is_ordinal:
            return (differences / self.head_distance_scales[:, None]) ** 2
        return (differences != 0).astype(float)

    def are_close(
        self, first_actions: np.ndarray, second_actions: np.ndarray, tolerance: float = ACTION_MATCH_TOLERANCE
    ) -> np.ndarray:
        """Return (n,) whether the encoded `first_actions` and `second_actions` match in every component.

        Discrete components must be equal. Continuous ones may differ by `tolerance`, a fraction of their range.
        """
        return (np.abs(self.normalize(first_actions) - self.normalize(second_actions)) <= 2 * tolerance).all(axis=1)

    def normalize(self, encoded_actions: np.ndarray) -> np.ndarray:
        """Return `encoded_actions` as (n, c): codes for discrete components, and continuous ones scaled to [-1, 1]."""
        return encoded_actions.reshape(-1, self.n_components)

    def build_regressors(self, encoded_actions: np.ndarray, max_column_count: int) -> np.ndarray:
        """Return regressors (n, k) that distinguish `encoded_actions`.

        Continuous components are normalized. Discrete ones get indicators of their most frequent codes: about
        `max_column_count` in total, but at least two for each component.
        """
        component_codes = encoded_actions.reshape(-1, self.n_components).T
        indicator_count = max(max_column_count // self.n_components, 2)
        return np.hstack(
            [codes[:, None] == np.argsort(-np.bincount(codes))[:indicator_count] for codes in component_codes]
        )

    def read_masks(self, masks: Any, state_count: int, subject: str = "action_masks") -> np.ndarray:
        """Validate `masks` and return them as a boolean (n_heads, state_count).

        masks: for each state, the concatenated flags of all components, as in sb3-contrib.
        subject: the name of `masks` in error messages.
        """
        if self.is_continuous:
            raise ValueError(f"{subject} cannot apply to continuous actions ({self.space}): leave it out.")
        flags = np.asarray(flatten_masks(masks, state_count))
        has_expected_shape = flags.size == state_count * self.n_heads and (
            state_count <= 1 or len(flags) == state_count
        )
        if not has_expected_shape or flags.dtype.kind not in "biuf":
            raise ValueError(
                f"{subject} has shape {flags.shape}, for {state_count} observation(s): "
                f"give {self.n_heads} flags for each, one for each choice in {self.space}."
            )
        action_mask = flags.reshape(state_count, self.n_heads).T > 0
        has_valid_action = np.logical_or.reduceat(action_mask, self.head_offsets)
        if not has_valid_action.all():
            component, row = np.argwhere(~has_valid_action)[0]
            component_text = f" for component {component}" if self.n_components > 1 else ""
            row_text = f" in row {row}" if state_count > 1 else ""
            raise ValueError(
                f"{subject} allows no action{component_text}{row_text}: allow at least one, or end the episode there."
            )
        return action_mask

    def combine_masks(self, action_mask: np.ndarray | None, preferred_mask: np.ndarray) -> np.ndarray:
        """Return the intersection of `action_mask` and `preferred_mask`, both (n_heads, n).

        A component whose intersection is empty keeps its `action_mask`.
        """
        intersection = preferred_mask if action_mask is None else action_mask & preferred_mask
        is_empty = ~np.logical_or.reduceat(intersection, self.head_offsets)[self.head_component_indices]
        return intersection | (is_empty if action_mask is None else action_mask & is_empty)


def flatten_masks(masks: Any, state_count: int) -> Any:
    """Return the `masks` of `state_count` states, with the components' flags concatenated for each state.

    Gymnasium's mask for one state is a tuple with an array for each component, nested like `nvec`.
    """
    if state_count > 1:
        return [flatten_masks(mask, 1) for mask in masks] if isinstance(masks, list | tuple) else masks
    if isinstance(masks, list | tuple) and any(isinstance(part, list | tuple | np.ndarray) for part in masks):
        return np.hstack([np.ravel(flatten_masks(part, 1)) for part in masks])
    return masks


def apply_mask(head_values: np.ndarray, action_mask: np.ndarray | None) -> np.ndarray:
    """Return `head_values` (n_heads, n) with -inf wherever `action_mask` is false."""
    return head_values if action_mask is None else np.where(action_mask, head_values, -np.inf)


def stack_masks(actions: ActionSet, masks: Sequence[Any], subject: str) -> np.ndarray:
    """Return a boolean (n_heads, n) from the `masks` of n envs, where None allows all `actions`.

    subject: the name of the masks in error messages.
    """
    all_allowed = np.ones((actions.n_heads, 1), bool)
    return np.hstack([all_allowed if mask is None else actions.read_masks(mask, 1, subject) for mask in masks])
