"""Discrete actions: one component as in a Discrete space, or several as in a MultiDiscrete or a MultiBinary space."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from .base import MAX_HEAD_COUNT, ActionSet, apply_mask

CategoricalSpace = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def get_code_ranges(space: CategoricalSpace) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of codes (c,) and the lowest code (c,) of each component of `space`."""
    if isinstance(space, spaces.MultiBinary):
        code_counts = np.full(np.prod(space.shape), 2)
        return code_counts, np.zeros_like(code_counts)
    code_counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    return code_counts, np.ravel(space.start).astype(np.int64)


class CategoricalActions(ActionSet):
    """Actions with one head for each code of each component. Encoded actions count from 0."""

    def __init__(self, space: CategoricalSpace) -> None:
        head_counts, self.first_codes = get_code_ranges(space)
        if not 0 < head_counts.sum() <= MAX_HEAD_COUNT:
            raise ValueError(
                f"action_space has {head_counts.sum()} actions: merge some, to have at most {MAX_HEAD_COUNT}."
            )
        super().__init__(space, head_counts)

    def contains(self, actions: np.ndarray) -> np.ndarray:
        codes = actions - self.first_codes
        return ((codes >= 0) & (codes < self.head_counts) & (codes == np.round(codes))).all(axis=1)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        return (actions.astype(np.int64) - self.first_codes).reshape(-1, *self.encoded_shape)

    def decode(self, encoded_actions: np.ndarray) -> np.ndarray:
        return (encoded_actions + self.first_codes).astype(self.space.dtype, copy=False).reshape(self._batch_shape)

    def sample_batch(
        self, rng: np.random.Generator, state_count: int, action_mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = (self.n_heads, state_count)
        valid_counts = np.add.reduceat(np.ones(shape) if action_mask is None else 1.0 * action_mask, self.head_offsets)
        return self.select_greedy(rng.random(shape), action_mask), np.prod(1 / valid_counts, axis=0)

    @cached_property
    def padded_head_indices(self) -> np.ndarray:
        """(c, max head count) each component's head indices, padded with its last, so argmax never selects padding."""
        codes = np.minimum(np.arange(self.head_counts.max()), self.head_counts[:, None] - 1)
        return self.head_offsets[:, None] + codes


class DiscreteActions(CategoricalActions):
    """Actions with one discrete component."""

    @classmethod
    def from_count(cls, action_count: int) -> DiscreteActions:
        """Return the actions 0 to `action_count` - 1."""
        return cls(spaces.Discrete(action_count))

    def select_greedy(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        return apply_mask(head_values, action_mask).argmax(axis=0)

    def compute_max_values(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        return apply_mask(head_values, action_mask).max(axis=0)

    def compute_values(self, head_values: np.ndarray, encoded_actions: np.ndarray) -> np.ndarray:
        return head_values.take(encoded_actions * head_values.shape[1] + np.arange(len(encoded_actions)))

    def sample(self, rng: np.random.Generator, action_mask: np.ndarray | None = None) -> Any:
        if action_mask is None:
            return int(rng.integers(self.n_heads))
        valid_actions = np.flatnonzero(action_mask)
        return int(valid_actions[rng.integers(len(valid_actions))])


class FactoredActions(CategoricalActions):
    """Actions with several discrete components."""

    def select_greedy(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        return apply_mask(head_values, action_mask)[self.padded_head_indices].argmax(axis=1).T

    def compute_max_values(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        return apply_mask(head_values, action_mask)[self.padded_head_indices].max(axis=1).mean(axis=0)

    def compute_values(self, head_values: np.ndarray, encoded_actions: np.ndarray) -> np.ndarray:
        flat_indices = self.get_head_indices(encoded_actions).T * head_values.shape[1] + np.arange(len(encoded_actions))
        return head_values.take(flat_indices).mean(axis=0)

    def sample(self, rng: np.random.Generator, action_mask: np.ndarray | None = None) -> np.ndarray:
        mask_column = None if action_mask is None else action_mask[:, None]
        return self.select_greedy(rng.random((self.n_heads, 1)), mask_column)[0]
