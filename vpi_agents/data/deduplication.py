"""Prepares a dataset for a fit: drops transitions that are already stored, and sorts the others into episodes."""

from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from .transitions import Transitions

DATASET_INDEX_COLUMN = "log_index"  # numbers the datasets in a buffer; it is -1 for steps collected online
MIN_PREFIX_LENGTH = 10  # a longer dataset can start with a shorter stored one by chance
MIN_COUNT_FOR_ROW_IDENTITY = 200  # fewer transitions can all differ by chance, even where states recur


def select_new_transitions(dataset: Transitions, stored: Transitions | None) -> Transitions:
    """Return the transitions of `dataset` that are not in `stored`, with the next DATASET_INDEX_COLUMN.

    Both are encoded, and in episode order. Where states recur, two equal transitions can be different steps. They are
    duplicates only within an equal sequence too long to be a coincidence, or where `dataset` starts with a stored one.
    """
    dataset_index = 0
    if stored:
        combined = Transitions.concatenate([stored, dataset])
        dtype = stored.observations.dtype
        states = [combined.observations.astype(dtype), combined.next_observations.astype(dtype)]
        ids = factorize_rows(np.column_stack([*states, combined.actions, combined.rewards, combined.terminated]))
        stored_ids, dataset_ids = np.split(ids, [len(stored)])
        dataset_indices = stored.extras.get(DATASET_INDEX_COLUMN, np.full(len(stored), -1))
        new_rows = np.flatnonzero(~_match_long_sequences(dataset_ids, stored_ids))
        for stored_dataset_ids in [stored_ids, *np.split(stored_ids, np.flatnonzero(np.diff(dataset_indices)) + 1)]:
            is_long_enough = len(stored_dataset_ids) >= min(len(new_rows), MIN_PREFIX_LENGTH)
            if is_long_enough and np.array_equal(dataset_ids[new_rows[: len(stored_dataset_ids)]], stored_dataset_ids):
                new_rows = new_rows[len(stored_dataset_ids) :]
        dataset = dataset.take(new_rows)
        dataset_index = dataset_indices.max() + 1
    return replace(dataset, extras={**dataset.extras, DATASET_INDEX_COLUMN: np.full(len(dataset), dataset_index)})


def _match_long_sequences(dataset_ids: np.ndarray, stored_ids: np.ndarray) -> np.ndarray:
    """Return (n,) whether each of `dataset_ids` (n,) lies in a window that `stored_ids` has too.

    The window is twice the length at which no two windows of one source are equal, or as long as the shorter source.
    """
    row_count = len(dataset_ids)
    max_length = min(row_count, len(stored_ids))
    length = 1  # of the windows that the ids represent
    while not (_are_distinct(dataset_ids) and _are_distinct(stored_ids)):
        if 2 * length > max_length:
            return np.zeros(row_count, bool)
        dataset_ids, stored_ids = _extend_windows(dataset_ids, stored_ids, length)
        length *= 2
    is_row_identity = length == 1 and row_count + len(stored_ids) >= MIN_COUNT_FOR_ROW_IDENTITY
    if not is_row_identity and (extension := min(length, max_length - length)):
        dataset_ids, stored_ids = _extend_windows(dataset_ids, stored_ids, extension)
        length += extension
    starts = np.flatnonzero(np.isin(dataset_ids, stored_ids))
    edges = np.bincount(starts, minlength=row_count + 1) - np.bincount(starts + length, minlength=row_count + 1)
    return edges.cumsum()[:-1] > 0


def _extend_windows(first_ids: np.ndarray, second_ids: np.ndarray, extension: int) -> list[np.ndarray]:
    """Return the ids of both sources for windows that are longer by `extension`, which is at most their length."""
    pairs = [np.c_[ids[:-extension], ids[extension:]] for ids in (first_ids, second_ids)]
    return np.split(factorize_rows(np.vstack(pairs)), [len(pairs[0])])


def factorize_rows(rows: np.ndarray) -> np.ndarray:
    """Return (n,) an integer id from 0 for each of `rows` (n, k). Equal rows get the same id."""
    as_bytes = np.ascontiguousarray(rows + 0).view(f"V{rows.shape[1] * rows.itemsize}")  # adding 0 turns -0.0 into 0.0
    return np.unique(as_bytes.ravel(), return_inverse=True)[1]


def _are_distinct(ids: np.ndarray) -> bool:
    return bool(np.bincount(ids).max() == 1)


def sort_into_episodes(data: Transitions) -> Transitions:
    """Return encoded `data` in trajectory order, by matching each next state with a row that starts at it.

    If at least 90% of the rows that end no episode are already followed by their successor, return `data` unchanged.
    """
    is_mid_episode = ~data.terminated & ~data.truncated
    if data.has_successor.sum() >= 0.9 * is_mid_episode.sum():
        return data
    rows_by_state: dict[bytes, deque[int]] = defaultdict(deque)
    for row, state in enumerate(data.observations):
        rows_by_state[state.tobytes()].append(row)
    next_states = data.next_observations.astype(data.observations.dtype, copy=False)
    successors = {}
    for row in np.flatnonzero(is_mid_episode).tolist():
        if unmatched_rows := rows_by_state.get(next_states[row].tobytes()):
            successors[row] = unmatched_rows.popleft()

    trajectory_starts = sorted(set(range(len(data))) - set(successors.values()))
    order: dict[int, None] = {}  # an ordered set
    for row in [*trajectory_starts, *successors]:  # rows that no trajectory start reaches lie on a cycle
        while row >= 0 and row not in order:
            order[row] = None
            row = successors.get(row, -1)
    indices = np.array(list(order))
    return Transitions.from_columns({name: column[indices] for name, column in data.get_columns().items()})
