"""A ring buffer of transitions that records the episode of each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..actions import ActionSet
from .transitions import Transitions, make_placeholder_column

SB3_ATTRIBUTES = frozenset(
    ["add", "sample", "pos", "full", "observations", "next_observations", "actions", "rewards", "dones", "timeouts"]
)


class ReplayBuffer:
    """Stores the latest `buffer_size` transitions of any number of envs. Memory is allocated as they arrive.

    States are rows of `feature_count` unscaled values of `dtype`, and actions are encoded by `actions`. Transitions may
    have extra named columns.

    owned_checkpoint_ids: identify the saved files whose transitions this buffer has loaded or written, and which a save
        may therefore overwrite.
    """

    def __init__(self, buffer_size: int, feature_count: int, dtype: np.dtype, actions: ActionSet) -> None:
        self.buffer_size = buffer_size
        self._empty_columns = {
            "observations": np.empty((0, feature_count), dtype),
            "actions": np.empty((0, *actions.encoded_shape), actions.encoded_dtype),
            "rewards": np.empty(0),
            "next_observations": np.empty((0, feature_count), dtype),
            "terminated": np.empty(0, bool),
            "truncated": np.empty(0, bool),
        }
        self.reset()

    def reset(self) -> None:
        """Discard every transition. Later saves no longer overwrite the files that contain them."""
        self.owned_checkpoint_ids: set[str] = set()
        self._clear_transitions()

    def _clear_transitions(self) -> None:
        self._added_count = 0
        self._columns = dict(self._empty_columns)
        self._episode_ids = np.empty(0, np.int64)  # an episode's id is `_added_count` at its first transition
        self._open_episode_ids: dict[int, int] = {}  # by env index

    def __len__(self) -> int:
        return min(self._added_count, self.buffer_size)

    def size(self) -> int:
        """Return the number of stored transitions, as in SB3."""
        return len(self)

    def __getattr__(self, name: str) -> Any:
        if name in SB3_ATTRIBUTES:
            raise AttributeError(
                f"This buffer has no {name}, unlike SB3's: read its transitions from model.experience(), "
                "and add your own with model.fit(Transitions(...))."
            )
        raise AttributeError(f"ReplayBuffer has no attribute {name!r}")

    def append(self, env_index: int, transition: Mapping[str, Any]) -> None:
        """Store one `transition` of env `env_index`: a value for each column of `Transitions`, and for any extras."""
        write_index = self._added_count % self.buffer_size
        self._reserve_capacity(write_index + 1)
        if transition.keys() != self._columns.keys():
            self._add_columns({name: np.asarray(value)[None] for name, value in transition.items()})
            placeholders = {name: make_placeholder_column(column, 1)[0] for name, column in self._columns.items()}
            transition = placeholders | dict(transition)
        for name, value in transition.items():
            self._columns[name][write_index] = value
        self._episode_ids[write_index] = self._open_episode_ids.setdefault(env_index, self._added_count)
        self._added_count += 1
        if transition["terminated"] or transition["truncated"]:
            self.close_episode(env_index)

    def extend(self, transitions: Transitions, spare_capacity: int = 0) -> None:
        """Store encoded `transitions`, and grow the buffer to fit all of its contents plus `spare_capacity`."""
        combined = Transitions.concatenate([self.get_transitions(), transitions]) if len(self) else transitions
        self._replace_contents(combined, max(self.buffer_size, len(combined) + spare_capacity))

    def resize(self, buffer_size: int) -> None:
        """Set the capacity to `buffer_size`, and discard the oldest transitions that exceed it."""
        stored = self.get_transitions()
        if len(stored) > buffer_size:
            self.reset()
        self._replace_contents(stored.take_range(start=-buffer_size), buffer_size)

    def close_episode(self, env_index: int) -> None:
        """Mark an episode boundary: the next transition of env `env_index` starts a new episode."""
        self._open_episode_ids.pop(env_index, None)

    def close_all_episodes(self) -> None:
        """Mark an episode boundary in every env."""
        self._open_episode_ids.clear()

    def get_transitions(self, copy: bool = True) -> Transitions:
        """Return the transitions grouped by episode, oldest first. The last of an open episode is marked truncated.

        copy: if false, the result may share memory with the buffer, and is valid only until the buffer changes.
        """
        indices_by_age = np.arange(self._added_count - len(self), self._added_count) % self.buffer_size
        order: Any = indices_by_age[np.argsort(self._episode_ids[indices_by_age], kind="stable")]
        if not copy and np.array_equal(order, np.arange(len(order))):
            order = slice(len(order))
        columns = {name: column[order] for name, column in self._columns.items()}
        is_episode_end = np.diff(self._episode_ids[order], append=-1) != 0
        columns["truncated"] = columns["truncated"] | (is_episode_end & ~columns["terminated"])
        return Transitions.from_columns(columns)

    def _replace_contents(self, transitions: Transitions, buffer_size: int) -> None:
        self._clear_transitions()
        self.buffer_size = buffer_size
        self._add_columns(transitions.get_columns())
        self._reserve_capacity(len(transitions))
        for name, column in transitions.get_columns().items():
            self._columns[name][: len(transitions)] = column
        self._episode_ids[: len(transitions)] = 0  # terminated and truncated already mark their episode boundaries
        self._added_count = len(transitions)

    def _add_columns(self, templates: Mapping[str, np.ndarray]) -> None:
        for name, template in templates.items():
            if name not in self._columns:
                self._columns[name] = make_placeholder_column(template, len(self._episode_ids))

    def _reserve_capacity(self, required_count: int) -> None:
        allocated_count = len(self._episode_ids)
        if required_count > allocated_count:
            capacity = min(max(required_count, 2 * allocated_count), self.buffer_size)
            self._columns = {name: _grow_column(column, capacity) for name, column in self._columns.items()}
            self._episode_ids = _grow_column(self._episode_ids, capacity)


def _grow_column(column: np.ndarray, row_count: int) -> np.ndarray:
    """Return a copy of `column` that is extended to `row_count` rows. The new rows are uninitialized."""
    grown_column = np.empty((row_count, *column.shape[1:]), column.dtype)
    grown_column[: len(column)] = column
    return grown_column
