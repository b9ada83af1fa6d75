"""A batch of transitions, with its validation, encoding and episode structure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from ..actions import ActionSet
from .schema import DatasetSchema, Imputer, compute_fill_values, find_informative_missingness, infer_action_space
from .spaces import ObservationCoder, get_column_labels

if TYPE_CHECKING:
    from .tables.read_report import ReadReport

STATE_COLUMNS = ("observations", "next_observations")
TRANSITION_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
MASK_COLUMN = "action_masks"
AFTER_GAP_COLUMN = "after_gap"
SUBSAMPLE_BLOCK_SIZE = 50


@dataclass(frozen=True, eq=False)
class Transitions:
    """n transitions, from any array-likes.

    observations, next_observations: (n, ...), a DataFrame, or a dict or tuple of arrays for a Dict or Tuple space.
    actions: (n,), or (n, ...) in the shape of their space.
    rewards: (n,).
    terminated: (n,) true where the episode reached a terminal state, whose value is 0.
    truncated: (n,) true where the episode ended in a nonterminal state, as at a time limit. All false by default.
    extras: additional columns (n, ...) by name, which stay aligned with their rows. "action_masks" contains the valid
        actions in each row's observation.
    layout: the spaces, feature names and category labels, if the source has them.
    account: a report of how a table was read, and of which rows were dropped. A table's missing values are NaN here.
    """

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    layout: DatasetSchema | None = None
    account: ReadReport | None = None

    def __post_init__(self) -> None:
        row_count = len(self.actions) if hasattr(self.actions, "__len__") else 1
        actions = _to_finite_column("actions", self.actions, row_count)
        object.__setattr__(self, "actions", actions.reshape(row_count) if set(actions.shape[1:]) <= {1} else actions)
        if self.truncated is None:
            object.__setattr__(self, "truncated", np.zeros(row_count, bool))
        object.__setattr__(self, "rewards", _to_scalar_column("rewards", self.rewards, row_count))
        for name in ("terminated", "truncated"):
            flags = _to_scalar_column(name, getattr(self, name), row_count)
            _reject_invalid_values(name, flags, (flags != 0) & (flags != 1), "use true or false")
            object.__setattr__(self, name, flags.astype(bool, copy=False))
        if not self._is_from_table:
            for name in STATE_COLUMNS:
                object.__setattr__(self, name, _to_observation_column(name, getattr(self, name), row_count))
        object.__setattr__(
            self, "extras", {name: _to_numeric_column(name, values, row_count) for name, values in self.extras.items()}
        )

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def _is_from_table(self) -> bool:
        return bool(self.layout and self.layout.feature_names)

    def get_columns(self) -> dict[str, Any]:
        """Return every column by name, including the extras."""
        return {**{name: getattr(self, name) for name in TRANSITION_COLUMNS}, **self.extras}

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], schema: DatasetSchema | None = None) -> Transitions:
        """Return transitions with `schema` from `columns` by name. Columns that are not fields become extras."""
        extras = {name: column for name, column in columns.items() if name not in TRANSITION_COLUMNS}
        return cls(**{name: columns[name] for name in TRANSITION_COLUMNS}, extras=extras, layout=schema)

    @classmethod
    def from_table(
        cls, table: Any, *, verbose: bool = True, known_inputs: Collection[str] = (), **options: Any
    ) -> Transitions:
        """Read transitions from a table with one step in each row.

        table: a DataFrame, or a CSV, Excel, Parquet, JSON Lines or HDF5 file, directory or glob pattern.
        verbose: print how the table was read.
        known_inputs: a model's `feature_names`, which remain features even if they look like identifiers in this table.
        options: the roles of columns with nonstandard names, as in `action="mode"`. docs/tables.md lists them.
        """
        from .tables import TableOptions, read_table  # pandas is slow to load

        if unknown_options := set(options) - set(vars(TableOptions())):
            raise ValueError(f"A table has no option {min(unknown_options)!r}: use {', '.join(vars(TableOptions()))}.")
        parsed = read_table(table, TableOptions(**options), known_inputs)
        if verbose:
            print(parsed.account, flush=True)
        return replace(cls.from_columns(parsed.columns, parsed.layout), account=parsed.account)

    @cached_property
    def has_missing_values(self) -> bool:
        """Whether the transitions come from a table in which a feature has missing values."""
        return self._is_from_table and any(np.isnan(getattr(self, name)).any() for name in STATE_COLUMNS)

    def fit_imputer(self, coder: ObservationCoder) -> Imputer:
        """Return an imputer without indicators, since the observation space of `coder` is already fixed."""
        return Imputer(
            compute_fill_values(self._extract_features("observations", coder), coder.category_counts > 0), []
        )

    def infer_schema(self) -> DatasetSchema:
        """Return the source's schema, with an imputer if values are missing, or else infer one from the values."""
        if self.layout and self.has_missing_values:
            is_categorical = np.isin(self.layout.feature_names or [], list(self.layout.vocabulary.categories))
            indicator_indices = find_informative_missingness(self.observations, self.actions, self.rewards)
            return self.layout.attach_imputer(
                Imputer(compute_fill_values(self.observations, is_categorical), indicator_indices)
            )
        if self.layout:
            return self.layout
        if not len(self):
            raise ValueError("There are no transitions: pass at least one.")
        return DatasetSchema(self.infer_observation_space(), infer_action_space(self.actions), self.get_feature_names())

    def infer_observation_space(self) -> spaces.Box:
        """Return an unbounded Box of the observations' shape."""
        is_row_sequence = isinstance(self.observations, list | tuple) and len(self.observations) == len(self)
        if not hasattr(self.observations, "shape") and not (is_row_sequence and _is_rectangular(self.observations)):
            raise ValueError(
                f"The observations are a {type(self.observations).__name__} and have parts: "
                "pass their observation_space."
            )
        values = np.asarray(self.observations)
        return spaces.Box(-np.inf, np.inf, values.shape[1:], np.result_type(values, np.float32).type)

    def get_feature_names(self) -> list[str] | None:
        """Return the feature names if the source is a table or a DataFrame with string labels, and otherwise None."""
        if self.layout:
            return self.layout.feature_names
        labels = get_column_labels(self.observations)
        return labels if labels and all(isinstance(label, str) for label in labels) else None

    def encode(self, coder: ObservationCoder, actions: ActionSet) -> Transitions:
        """Return the transitions for learners: states (n, feature_count) from `coder`, and encoded `actions`."""
        action_column = encode_actions(self.actions, actions)
        states: dict[str, Any] = {name: self._encode_states(name, coder) for name in STATE_COLUMNS}
        extras = dict(self.extras)
        if MASK_COLUMN in extras and len(self):
            extras[MASK_COLUMN] = actions.read_masks(extras[MASK_COLUMN], len(self)).T
            is_valid = np.take_along_axis(extras[MASK_COLUMN], actions.get_head_indices(action_column), axis=1)
            _reject_invalid_values(
                "actions",
                self.actions,
                ~is_valid.reshape(self.actions.shape),
                "that row's mask forbids it; pass the mask of observations, not of next_observations",
            )
        return replace(
            self,
            actions=action_column,
            rewards=self.rewards.astype(float),
            extras=extras,
            layout=None,
            account=None,
            **states,
        )

    def _encode_states(self, name: str, coder: ObservationCoder) -> np.ndarray:
        states = self._extract_features(name, coder)
        if self.has_missing_values and not coder.imputer:
            states = self.fit_imputer(coder).transform(states)
        _reject_invalid_values(name, states, ~np.isfinite(states), "drop or repair that row")
        return states

    def _extract_features(self, name: str, coder: ObservationCoder) -> np.ndarray:
        """Return the column `name` as (n, feature_count), with NaN for missing values that `coder` does not impute."""
        values = getattr(self, name)
        reads_by_name = coder.has_custom_names or isinstance(coder.space, spaces.Dict)
        if reads_by_name and self.layout and self.layout.feature_names:
            values = self.layout.vocabulary.decode_feature_labels(values, self.layout.feature_names)
        if not reads_by_name and get_column_labels(values):
            values = np.asarray(values)
        flat_shapes = [(coder.feature_count,), ()] if coder.feature_count == 1 else [(coder.feature_count,)]
        if isinstance(values, np.ndarray) and values.shape[1:] in flat_shapes:
            states = values.reshape(len(self), coder.feature_count).astype(
                np.result_type(values, np.float32), copy=False
            )
            return coder.imputer.transform(states) if coder.imputer and self.has_missing_values else states
        try:
            states = coder.encode(values)[0]
            if len(states) != len(self):
                raise ValueError(f"they make {len(states)} rows, not {len(self)}. Pass one observation for each step.")
        except ValueError as error:
            raise ValueError(f"{name} do not fit the observation space: {error}") from error
        return states

    # The methods below require encoded transitions.

    @property
    def masks(self) -> np.ndarray | None:
        """(n, n_heads) the valid actions in each row's observation, or None if they were not recorded."""
        return self.extras.get(MASK_COLUMN)

    def check_categories(self, coder: ObservationCoder) -> None:
        """Raise ValueError if a category code is outside the space of `coder`.

        Codes that a dataset numbers differently from its space would be learned as the wrong categories.
        """
        if not coder.category_counts.any():
            return
        for name in STATE_COLUMNS:
            states = getattr(self, name)
            codes = states - coder.first_codes
            is_unknown = (coder.category_counts > 0) & (
                (codes != np.round(codes)) | (codes < 0) | (codes >= coder.category_counts)
            )
            _reject_invalid_values(
                name, states, is_unknown, f"it is no category of {coder.space}; renumber it, or pass the right space"
            )

    @cached_property
    def has_successor(self) -> np.ndarray:
        """(n,) true where the next row belongs to the same episode and starts at this row's next observation."""
        next_states, following_states = self.next_observations[:-1], self.observations[1:]
        is_equal = next_states == following_states
        if self.has_missing_values:
            is_equal |= np.isnan(next_states) & np.isnan(following_states)
        return np.r_[is_equal.all(axis=1), False][: len(self)] & ~self.terminated & ~self.truncated

    def find_episode_starts(self) -> np.ndarray:
        """Return the indices of the rows that start an episode.

        A row that only follows a gap in a table is excluded, unless there is no other start.
        """
        follows_boundary = np.r_[True, ~self.has_successor[:-1]]
        is_start = follows_boundary & (self.extras.get(AFTER_GAP_COLUMN, 0) != 1)
        return np.flatnonzero(is_start if is_start.any() else follows_boundary)

    def make_holdout_mask(self, period: int, block_size: int) -> np.ndarray:
        """Return (n,) true for the last of every `period` blocks of `block_size` consecutive rows."""
        return np.arange(len(self)) // block_size % period == period - 1

    def take(self, indices: np.ndarray) -> Transitions:
        """Return the rows at `indices`. A row that is not followed by its successor is marked truncated."""
        columns = {name: column[indices] for name, column in self.get_columns().items()}
        loses_successor = np.diff(indices, append=-1) != 1
        columns["truncated"] |= loses_successor & ~columns["terminated"]
        return Transitions.from_columns(columns, self.layout)

    def take_range(self, start: int | None = None, stop: int | None = None) -> Transitions:
        """Return the rows of the slice [`start`:`stop`], as `take` does."""
        return self.take(np.arange(len(self))[start:stop])

    def subsample(self, max_count: int, prioritize_ends: bool = False) -> Transitions:
        """Return at most `max_count` rows: all, or those that `sample_block_indices` selects with `prioritize_ends`."""
        return self if len(self) <= max_count else self.take(self.sample_block_indices(max_count, prioritize_ends))

    def sample_block_indices(self, max_count: int, prioritize_ends: bool) -> np.ndarray:
        """Return at most `max_count` row indices, in blocks of consecutive rows.

        Blocks are sampled by position alone, so that value estimates stay unbiased.

        prioritize_ends: sample most densely the earliest rows, which contain the failures, and the latest.
        """
        block_size = max(1, min(SUBSAMPLE_BLOCK_SIZE, max_count // 20))
        ranks = np.arange(1, len(self) // block_size + 1)
        weights = 1 / ranks + 0.3 / ranks[::-1] if prioritize_ends else np.ones(len(ranks))
        block_indices = np.random.default_rng(0).choice(
            len(ranks), max_count // block_size, replace=False, p=weights / weights.sum()
        )
        return (np.sort(block_indices)[:, None] * block_size + np.arange(block_size)).ravel()

    @staticmethod
    def concatenate(batches: Sequence[Transitions]) -> Transitions:
        """Return the rows of all `batches` in order. A batch that lacks an extra column gets placeholders in it."""
        templates = {name: column for batch in batches for name, column in batch.extras.items()}
        padded_batches = [
            {name: make_placeholder_column(template, len(batch)) for name, template in templates.items()}
            | batch.get_columns()
            for batch in batches
        ]
        return Transitions.from_columns(
            {name: np.concatenate([columns[name] for columns in padded_batches]) for name in padded_batches[0]}
        )


def encode_actions(env_actions: np.ndarray, actions: ActionSet) -> np.ndarray:
    """Validate `env_actions` (n, ...) against the space of `actions`, and return them encoded."""
    shape = actions.space.shape or ()
    if env_actions.shape[1:] not in (shape, actions.encoded_shape, (actions.n_components,)) and len(env_actions):
        raise ValueError(f"actions has shape {env_actions.shape}: pass one action in each row, of shape {shape}.")
    flat_actions = env_actions.reshape(len(env_actions), actions.n_components)
    _reject_invalid_values("actions", env_actions, ~actions.contains(flat_actions), f"it is not in {actions.space}")
    return actions.encode(flat_actions)


def make_placeholder_column(template: np.ndarray, row_count: int) -> np.ndarray:
    """Return `row_count` rows with the row shape and dtype of `template`: true for masks, -1 for ids, otherwise NaN."""
    placeholder = {"b": True, "f": np.nan}.get(template.dtype.kind, -1)
    return np.full((row_count, *template.shape[1:]), placeholder).astype(template.dtype)


def _reject_invalid_values(name: str, values: np.ndarray, is_invalid: np.ndarray, advice: str) -> None:
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        location = f"row {index[0]}" + "".join(f", input {axis_index}" for axis_index in index[1:])
        raise ValueError(f"{name} has {values[index]} at {location}: {advice}.")


def _to_numeric_column(name: str, values: Any, row_count: int) -> np.ndarray:
    try:
        column = np.asarray(values)
        if column.dtype.kind not in "biuf":
            column = column.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a numeric array ({error}): pass rows of equal length.") from error
    if not column.ndim or len(column) != row_count:
        raise ValueError(
            f"{name} has {len(column) if column.ndim else 'no'} rows, but actions has {row_count}: "
            "pass one for each step."
        )
    return column


def _to_finite_column(name: str, values: Any, row_count: int) -> np.ndarray:
    column = _to_numeric_column(name, values, row_count)
    _reject_invalid_values(name, column, ~np.isfinite(column), "drop or repair that row")
    return column


def _to_scalar_column(name: str, values: Any, row_count: int) -> np.ndarray:
    column = _to_finite_column(name, values, row_count)
    if column.size != row_count:
        raise ValueError(f"{name} has shape {column.shape}: pass one value in each row.")
    return column.reshape(row_count)


def _to_observation_column(name: str, values: Any, row_count: int) -> Any:
    """Return `values` as an array. A DataFrame or nested observations stay unchanged until their space is known."""
    has_nested_rows = isinstance(values, list) and values and isinstance(values[0], Mapping | tuple)
    is_structured = hasattr(values, "columns") or isinstance(values, Mapping | tuple)
    if is_structured or (has_nested_rows and not _is_rectangular(values[0])):
        return values
    return _to_finite_column(name, values, row_count)


def _is_rectangular(values: Any) -> bool:
    """Return whether `values` can be converted to one float array."""
    try:
        np.asarray(values, float)
    except TypeError, ValueError:
        return False
    return True
