"""Reads offline datasets from tables, .npz files, Minari datasets and SB3 replay buffers."""

import os
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ..actions import make_action_set
from ..actions.base import MASK_INFO_KEY
from ..extras import make_missing_extra_error
from . import archive
from .autoreset import AUTORESET_REASON, find_autoreset_rows
from .buffer import ReplayBuffer
from .schema import DatasetSchema
from .spaces import ObservationCoder
from .transitions import MASK_COLUMN, STATE_COLUMNS, TRANSITION_COLUMNS, Transitions

COLUMN_BY_D4RL_NAME = {"terminals": "terminated", "timeouts": "truncated"}


def read_transitions(source: Any, *, known_inputs: Collection[str] = (), **table_options: Any) -> Transitions:
    """Return the transitions in `source`.

    source: `Transitions`, a dict or .npz file of their fields, a table, a Minari dataset or an SB3 `ReplayBuffer`.
    known_inputs, table_options: as for `Transitions.from_table`.
    """
    if is_table(source):
        return Transitions.from_table(source, known_inputs=known_inputs, **table_options)
    if table_options:
        raise ValueError(f"{table_options} applies only to a table, not to a {type(source).__name__}: leave it out.")
    if isinstance(source, Transitions):
        return source if source.account else _drop_autoreset_rows(source)
    if isinstance(source, str | os.PathLike):
        return _read_npz(Path(source))
    if isinstance(source, Mapping):
        return _read_columns(source)
    if hasattr(source, "iterate_episodes"):
        with archive.wrap_format_errors(source.id, "Minari"):
            return _read_minari(source)
    if hasattr(source, "timeouts"):
        return _read_sb3_buffer(source)
    if isinstance(source, ReplayBuffer):
        raise ValueError("data is an agent's replay_buffer, which is internal: pass other_model.experience().")
    raise ValueError(
        f"Cannot read transitions from a {type(source).__name__}: "
        "pass Transitions, a DataFrame, the path of a table or an .npz file, a Minari dataset or an SB3 ReplayBuffer."
    )


def open_minari(dataset_id: str) -> Any:
    """Return the local Minari dataset `dataset_id`, after checking that loading it runs no code that it names."""
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
    except ModuleNotFoundError as error:
        raise make_missing_extra_error("Minari is an extra", "minari") from error
    from .tables.frames import get_declared_byte_count

    if not (directory := minari.storage.get_dataset_path(dataset_id) / "data").is_dir():
        raise FileNotFoundError(f"There is no {directory}: name a file, or run `minari download {dataset_id}` first.")
    with archive.wrap_format_errors(directory, "Minari"):
        metadata = MinariStorage.read_raw_metadata(directory)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError(
                "it stores no spaces, so Minari would run the env that it names; "
                "if you trust it, pass minari.load_dataset(...) to fit() in Python"
            )
        if metadata["total_episodes"] > sum(path.stat().st_size for path in directory.rglob("*")):
            raise ValueError(f"it declares more episodes ({metadata['total_episodes']:,}) than it has bytes")
        archive.check_declared_size(sum(map(get_declared_byte_count, directory.glob("*.hdf5"))))
        return minari.load_dataset(dataset_id, download=False)


def is_table(source: Any) -> bool:
    """Return whether `source` is a pandas object, or a path to anything but an .npz file."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "iloc")
    if not zipfile.is_zipfile(source):
        return Path(source).suffix.lower() != ".npz"
    with archive.open_zip(source, "data") as file:
        return not any(name.endswith(".npy") for name in file.namelist())


def _read_npz(path: Path) -> Transitions:
    with archive.open_zip(path, "data (.npz)") as file:
        names = [
            name
            for name in (*TRANSITION_COLUMNS, *COLUMN_BY_D4RL_NAME, MASK_COLUMN)
            if f"{name}.npy" in file.namelist()
        ]
        return _read_columns({name: archive.read_array(file, f"{name}.npy") for name in names})


def _read_columns(source: Mapping[str, Any]) -> Transitions:
    columns = {name: source[name] for name in TRANSITION_COLUMNS if name in source}
    for d4rl_name, name in COLUMN_BY_D4RL_NAME.items():
        if d4rl_name in source and not np.array_equal(columns.setdefault(name, source[d4rl_name]), source[d4rl_name]):
            raise ValueError(f"{name} and {d4rl_name} mean the same but differ: keep one")
    # D4RL files often omit the next observations, since their rows are sequential.
    is_sequential = "next_observations" not in columns and set(COLUMN_BY_D4RL_NAME) <= set(source)
    optional_names = {"truncated", "next_observations"} if is_sequential else {"truncated"}
    if missing_names := [name for name in TRANSITION_COLUMNS if name not in columns and name not in optional_names]:
        raise ValueError(
            f"{' and '.join(missing_names)} missing: save {', '.join(TRANSITION_COLUMNS)}, "
            "or D4RL's terminals and timeouts for the last two"
        )
    columns["extras"] = {MASK_COLUMN: source[MASK_COLUMN]} if MASK_COLUMN in source else {}
    if not is_sequential:
        return _drop_autoreset_rows(Transitions(**columns))
    data = Transitions(**columns, next_observations=np.roll(columns["observations"], -1, axis=0))
    is_reset = find_autoreset_rows(
        _flatten_rows(data.observations), None, data.rewards, data.terminated | data.truncated
    )
    has_next_state = (~data.truncated | np.roll(is_reset, -1)) & (np.arange(len(data)) < len(data) - 1)
    is_kept = (has_next_state | data.terminated) & ~is_reset
    return _attach_read_report(data.take(np.flatnonzero(is_kept)), is_kept, is_reset)


def _drop_autoreset_rows(data: Transitions) -> Transitions:
    observations = {name: _stack_rows(getattr(data, name)) for name in STATE_COLUMNS}
    leaf_pairs: list[tuple[np.ndarray, ...]] = []  # (observations, next_observations) for each leaf space
    try:
        _map_leaves(lambda *pair: leaf_pairs.append(tuple(map(np.asarray, pair))), *observations.values())
        numeric_pairs = [pair for pair in leaf_pairs if pair[0].dtype.kind in "biuf" and len(pair[0]) == len(data)]
        states, next_states = (
            np.column_stack([*map(_flatten_rows, leaves)]) for leaves in zip(*numeric_pairs, strict=True)
        )
    except KeyError, TypeError, ValueError:  # encoding reports what is wrong with such observations
        return data
    if states.shape != next_states.shape:
        return data
    is_reset = find_autoreset_rows(states, next_states, data.rewards, data.terminated | data.truncated)
    if not is_reset.any():
        return data
    columns = {
        name: column[~is_reset]
        if hasattr(column, "shape")
        else _map_leaves(lambda leaf: np.asarray(leaf)[~is_reset], observations[name])
        for name, column in data.get_columns().items()
    }
    return _attach_read_report(Transitions.from_columns(columns, data.layout), ~is_reset, is_reset)


def _flatten_rows(values: np.ndarray) -> np.ndarray:
    """Reshape `values` (n, ...) to (n, d)."""
    return values.reshape(len(values), -1)


def _stack_rows(observations: Any) -> Any:
    """Convert a DataFrame, or a list of n nested observations, to a dict or tuple of arrays (n, ...)."""
    if isinstance(observations, list):
        return _map_leaves(lambda *rows: np.array(rows), *observations)
    return dict(observations.items()) if hasattr(observations, "columns") else observations


def _attach_read_report(data: Transitions, is_kept: np.ndarray, is_reset: np.ndarray) -> Transitions:
    """Return `data` with a report on the source's n rows, if any was an autoreset. is_kept, is_reset: (n,)."""
    if not is_reset.any():
        return data
    from .tables.read_report import ReadReport  # pandas is slow to load

    mask_by_reason = {AUTORESET_REASON: is_reset, "with no next state": ~is_kept & ~is_reset}
    dropped_rows: dict[str, Any] = {
        reason: np.flatnonzero(mask).tolist() for reason, mask in mask_by_reason.items() if mask.any()
    }
    return replace(data, account=ReadReport("the arrays", np.flatnonzero(is_kept).tolist(), dropped_rows, []))


def _map_leaves(function: Any, *trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of `trees`, which are arrays or nested dicts and tuples of them."""
    if isinstance(trees[0], Mapping):
        return {key: _map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_map_leaves(function, *subtrees) for subtrees in zip(*trees, strict=True))
    return function(*trees)


def _read_minari(dataset: Any) -> Transitions:
    ObservationCoder(dataset.observation_space)  # rejects an unsupported space by name, before any episode is read
    make_action_set(dataset.action_space)
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise ValueError("it has no episodes; collect some first")

    def concatenate_observations(steps: slice) -> Any:
        return _map_leaves(
            lambda *leaves: np.concatenate([leaf[steps] for leaf in leaves]),
            *(episode.observations for episode in episodes),
        )

    actions, rewards, terminated, truncated = (
        np.concatenate([getattr(episode, name) for episode in episodes])
        for name in ("actions", "rewards", "terminations", "truncations")
    )
    truncated[np.cumsum([len(episode.rewards) for episode in episodes]) - 1] = True
    extras = {}
    if all(MASK_INFO_KEY in (episode.infos or {}) for episode in episodes):
        extras[MASK_COLUMN] = np.concatenate(
            [episode.infos[MASK_INFO_KEY][: len(episode.rewards)] for episode in episodes]
        )
    data = Transitions(
        observations=concatenate_observations(slice(-1)),
        actions=actions,
        rewards=rewards,
        next_observations=concatenate_observations(slice(1, None)),
        terminated=terminated,
        truncated=truncated,
        extras=extras,
        layout=DatasetSchema(dataset.observation_space, dataset.action_space),
    )
    return replace(data, truncated=data.truncated & ~data.terminated)


def _read_sb3_buffer(buffer: Any) -> Transitions:
    """Return the transitions of `buffer`, whose arrays are (slots, envs, ...), grouped by env and oldest first."""
    if not buffer.handle_timeout_termination:
        raise ValueError(
            "This buffer has handle_timeout_termination=False, so its time limits look like terminations: "
            "collect with that on and optimize_memory_usage off, which SB3 requires for it, "
            "or build Transitions with the right flags."
        )
    oldest_slot = buffer.pos if buffer.full else 0
    slots = (oldest_slot + np.arange(buffer.size())) % buffer.buffer_size

    def flatten_by_env(array: np.ndarray) -> np.ndarray:
        return array[slots].swapaxes(0, 1).reshape(-1, *array.shape[2:])

    is_done = flatten_by_env(buffer.dones) > 0
    is_timeout = flatten_by_env(buffer.timeouts) > 0
    is_unfinished_end = np.tile(slots == slots[-1:], buffer.n_envs) & ~is_done
    actions = flatten_by_env(buffer.actions)
    if isinstance(space := buffer.action_space, spaces.Box):  # SB3's off-policy agents store these scaled to [-1, 1]
        actions = space.low + (actions.reshape(-1, *space.shape) + 1) / 2 * (space.high - space.low)
    return Transitions(
        observations=_map_leaves(flatten_by_env, buffer.observations),
        actions=actions,
        rewards=flatten_by_env(buffer.rewards),
        next_observations=_map_leaves(flatten_by_env, buffer.next_observations),
        terminated=is_done & ~is_timeout,
        truncated=is_timeout | is_unfinished_end,
        layout=DatasetSchema(buffer.observation_space, buffer.action_space),
    )
