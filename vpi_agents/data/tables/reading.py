"""Converts a table to transitions, with a report that covers every row."""

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from ..autoreset import AUTORESET_REASON, find_autoreset_rows
from ..schema import DatasetSchema, Vocabulary, encode_labels, format_list, make_label_key, make_missing_column_error
from .cells import ParsedColumns, contains_labels, is_missing, normalize_dtype, parse_columns, validate_cells
from .choices import align_masks, encode_actions
from .cleaning import drop_blank_rows, drop_summary_rows, expand_columns, format_column_name
from .columns import ColumnRoles, assign_roles, find_feature_columns, find_key_columns, parse_end_flags
from .episodes import ParsedRows, StepOutcomes, infer_outcomes
from .frames import load_frame, move_index_to_columns
from .options import TableOptions, format_option
from .order import RowOrder, order_rows
from .read_report import ReadReport, format_row_id

ROLES_WITH_LABELS = ("observation", "next_observation", "action")
PARSED_ROLES = (*ROLES_WITH_LABELS, "reward", "cost", "mask", "propensity")
MAX_DISCRETE_STATES = 100_000


class ParsedTable(NamedTuple):
    """The result of `read_table`.

    columns: the arrays of `Transitions`, with its extras.
    layout: the inferred spaces, feature names and labels.
    account: the report of how each row and column was used.
    """

    columns: dict[str, np.ndarray]
    layout: DatasetSchema
    account: ReadReport


def read_table(source: Any, options: TableOptions, known_features: Collection[str] = ()) -> ParsedTable:
    """Return the transitions in `source`, a DataFrame, file, directory or glob pattern with one step per row.

    options: the column roles and formats that are not to be inferred.
    known_features: the names of a model's features, which remain features even if they look like identifiers.
    """
    if not isinstance(source, pd.DataFrame | str | os.PathLike):
        raise ValueError(f"Cannot read a table from a {type(source).__name__}: pass a DataFrame or a path.")
    frame, blank_rows = drop_blank_rows(load_frame(source, options))
    frame = expand_columns(frame, [*options.get_column_names("categories"), *known_features])
    roles = assign_roles(list(frame.columns), options)
    frame, summary_rows = drop_summary_rows(frame, roles["action"][0], (roles["reward"] + roles["cost"])[0])
    roles["episode"], roles["time"] = find_key_columns(frame, roles, options)
    order = order_rows(frame, roles["episode"], roles["time"], options)
    dropped_rows = {
        "that are empty or repeat the header": blank_rows,
        "of units, totals or notes": summary_rows,
        "that repeat another, with its time": frame.index.delete(order.indices),
    }
    end_flags = parse_end_flags(frame, roles).iloc[order.indices]
    is_start = order.is_start | np.roll(end_flags.any(axis=1), 1) | (options.ends == "every-row")
    roles["observation"], roles["next_observation"] = find_feature_columns(
        frame.iloc[order.indices], roles, options, is_start, known_features
    )

    parsed = {
        role: parse_columns(frame, roles[role], options, role in ROLES_WITH_LABELS).select_rows(order.indices)
        for role in PARSED_ROLES
        if roles[role]
    }
    rows = _build_rows(parsed, end_flags)
    if (is_reset := _find_reset_rows(rows, order)).any():
        dropped_rows[AUTORESET_REASON] = rows.ids[is_reset]
        rows, order = _drop_reset_rows(rows, order, is_reset)
        parsed = {role: role_columns.select_rows(~is_reset) for role, role_columns in parsed.items()}
    outcomes = infer_outcomes(rows, order, bool(roles["episode"]), options)
    if isinstance(rows.ids, pd.MultiIndex) and not (
        roles["time"] or roles["next_observation"] or options.episode is not None or order.is_start[1:].any()
    ):
        _validate_file_boundaries(rows.ids, outcomes)

    is_kept = np.ones(len(order.indices), bool)
    for reason, is_incomplete in {
        "that only hold an episode's last state": outcomes.is_final_state,
        "with no action": ~rows.has_action,
        "with no reward": np.isnan(rows.rewards),
        "with no next state, being the last before a cut or a gap": ~outcomes.has_next_state,
    }.items():
        dropped_rows[reason] = rows.ids[is_kept & is_incomplete]
        is_kept &= ~is_incomplete
    report = ReadReport(
        "the table" if isinstance(source, pd.DataFrame) else Path(source).name,
        rows.ids[is_kept],
        {reason: row_ids for reason, row_ids in dropped_rows.items() if len(row_ids)},
        _format_notes(frame, roles, parsed, outcomes),
    )
    if not is_kept.any():
        raise ValueError(f"No row is a complete transition: check the roles of the columns. {report}")

    columns = _build_transition_columns(rows, outcomes, order, is_kept)
    mask = parsed["mask"].select_rows(is_kept) if "mask" in parsed else None
    columns["actions"], action_space, action_labels = encode_actions(
        parsed["action"].select_rows(is_kept), mask, options.action_names
    )
    if mask:
        columns["action_masks"] = align_masks(mask, action_labels, options.action_names)
    if "propensity" in parsed:
        propensities = columns["propensity"] = parsed["propensity"].values[is_kept, 0]
        max_propensity = np.inf if isinstance(action_space, spaces.Box) else 1  # a continuous action's is a density
        validate_cells(
            frame[roles["propensity"][0]].iloc[order.indices[is_kept]],
            (propensities <= 0) | (propensities > max_propensity),
            f"write a probability above 0 and up to 1, or pass {format_option('propensity', [])} if it is a feature",
        )
    return ParsedTable(columns, _infer_schema(parsed["observation"], columns, action_space, action_labels), report)


def read_inputs(table: Any, names: list[str], categories: list[str]) -> np.ndarray:
    """Parse the k features in `names` from `table`, as `read_table` does. Those in `categories` remain labels.

    Returns (n, k) for a DataFrame or a dict of columns, and (k,) for a Series or a dict of one observation.
    """
    is_batch = isinstance(table, pd.DataFrame) or (
        isinstance(table, Mapping) and any(np.ndim(table.get(name, 0)) for name in names)
    )
    frame = move_index_to_columns(pd.DataFrame(table if is_batch else [dict(table)]))
    required_columns = {
        column: normalize_dtype(frame.iloc[:, index])
        for index, column in enumerate(map(format_column_name, frame.columns))
        if any(name == column or name.startswith((f"{column}.", f"{column}[")) for name in names)
    }
    frame = expand_columns(pd.DataFrame(required_columns), categories)
    features: dict[str, np.ndarray] = {}
    for column in frame.columns.intersection([*names, *(name.rpartition("[")[0] for name in names)]):
        is_categorical = column in categories
        if not is_categorical and contains_labels(frame[column]):
            validate_cells(frame[column], ~is_missing(frame[column]), "pass numbers for this feature")
        parsed = parse_columns(frame, [column], TableOptions(categories=[column] * is_categorical), is_categorical)
        vocabulary = Vocabulary({column: parsed.labels[0] or []} if is_categorical else {})
        features |= vocabulary.decode_feature_labels(parsed.values, parsed.names)
    if missing_names := [name for name in names if name not in features]:
        raise make_missing_column_error(missing_names[0])
    values = np.column_stack([features[name] for name in names])
    return values if is_batch else values[0]


def _find_reset_rows(rows: ParsedRows, order: RowOrder) -> np.ndarray:
    """Return a mask (n,) of the autoreset rows, in episode order.

    The consecutive episodes of interleaved envs can be matched only in the table's order, which is tried second.
    """
    is_reset = find_autoreset_rows(rows.states, rows.logged_next_states, rows.rewards, rows.is_flagged)
    if rows.logged_next_states is not None and not is_reset.any() and (np.diff(order.indices) < 0).any():
        table_order = np.argsort(order.indices)
        columns = (rows.states, rows.logged_next_states, rows.rewards, rows.is_flagged)
        is_reset[table_order] = find_autoreset_rows(*(column[table_order] for column in columns))
    return is_reset


def _drop_reset_rows(rows: ParsedRows, order: RowOrder, is_reset: np.ndarray) -> tuple[ParsedRows, RowOrder]:
    """Drop the rows where `is_reset` (n,) is true. The state of each remains the next state of the previous row."""
    next_states = rows.logged_next_states
    if next_states is None:
        next_states = np.roll(np.where(is_reset[:, None], rows.states, np.nan), -1, axis=0)
    copy_with: Any = copy.replace  # mypy does not know that it takes a NamedTuple
    row_fields = copy_with(rows, logged_next_states=next_states)
    order = copy_with(order, is_start=order.is_start | np.roll(order.is_start & is_reset, 1))
    return ParsedRows(*(field[~is_reset] for field in row_fields)), RowOrder(*(field[~is_reset] for field in order))


def _build_rows(parsed: dict[str, ParsedColumns], end_flags: pd.DataFrame) -> ParsedRows:
    """Combine the `parsed` columns of each role with `end_flags`, whose index holds the row ids.

    In place, next states are recoded with the observation's labels, which gain those that occur only in next states.
    """
    states, next_states = parsed["observation"], parsed.get("next_observation")
    if next_states and [*map(bool, states.labels)] != [*map(bool, next_states.labels)]:
        raise ValueError(
            f"The next observation ({format_list(next_states.names)}) does not match the observation "
            f"({format_list(states.names)}): name both, or pass {format_option('next_observation', [])} "
            "to take it from the following row."
        )
    for index, labels in enumerate(states.labels):
        if labels and next_states and (next_labels := next_states.labels[index]):
            known_keys = set(map(make_label_key, labels))
            labels += [label for label in next_labels if make_label_key(label) not in known_keys]
            new_codes = pd.Series(encode_labels(next_labels, labels, ""))
            next_states.values[:, index] = new_codes.reindex(next_states.values[:, index])
    rewards = parsed["reward"].values if "reward" in parsed else -parsed["cost"].values
    if rewards.shape[1] > 1:
        raise ValueError(f"The reward has {rewards.shape[1]} numbers per row: name a scalar column with reward=.")
    return ParsedRows(
        ids=end_flags.index,
        states=states.values,
        logged_next_states=next_states.values if next_states else None,
        has_action=~np.isnan(parsed["action"].values).any(axis=1),
        rewards=rewards.ravel(),
        end_flags=end_flags,
    )


def _validate_file_boundaries(row_ids: pd.MultiIndex, outcomes: StepOutcomes) -> None:
    """Raise a ValueError if an episode spans two files, unless the name of the first, part..., marks it as a shard."""
    continues_in_next_file = (np.diff(row_ids.codes[0]) != 0) & ~(outcomes.terminated | outcomes.truncated)[:-1]
    for index in np.flatnonzero(continues_in_next_file):
        if not Path(row_ids[index][0]).name.startswith("part"):
            raise ValueError(
                f"No column shows whether row {format_row_id(row_ids[index + 1])} follows row "
                f"{format_row_id(row_ids[index])}: pass {format_option('episode', 'file')} if each file is an episode, "
                f"or {format_option('episode', [])} if the files are consecutive."
            )


def _build_transition_columns(
    rows: ParsedRows, outcomes: StepOutcomes, order: RowOrder, is_kept: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays of `Transitions` except the actions, for the rows where `is_kept` (n,) is true."""
    precedes_gap = ~np.roll(is_kept & (order.gap_lengths == 0), -1)
    columns = {
        "observations": rows.states,
        "rewards": rows.rewards,
        "next_observations": outcomes.next_states,
        "terminated": outcomes.terminated,
        "truncated": (outcomes.truncated | precedes_gap) & ~outcomes.terminated,
    }
    is_start = np.roll(outcomes.terminated | outcomes.truncated | outcomes.is_final_state, 1)
    follows_gap = ~is_start & (~np.roll(is_kept, 1) | (order.gap_lengths > 0))
    if follows_gap[is_kept].any():
        columns["after_gap"] = follows_gap.astype(np.int8)
    return {name: column[is_kept] for name, column in columns.items()}


def _infer_schema(
    features: ParsedColumns, columns: dict[str, np.ndarray], action_space: spaces.Space, action_labels: list
) -> DatasetSchema:
    """Return the spaces, names and labels. A single feature of labels or integers is Discrete, and any other a Box."""
    first_feature = np.r_[columns["observations"][:, 0], columns["next_observations"][:, 0]]
    if len(features.names) == 1 and (first_feature % 1 == 0).all() and np.ptp(first_feature) < MAX_DISCRETE_STATES:
        low, high = (
            (0, len(features.labels[0]) - 1) if features.labels[0] else (first_feature.min(), first_feature.max())
        )
        space: spaces.Space = spaces.Discrete(int(high) + 1 - int(low), start=int(low))
    else:
        bounds = np.array([(0, len(labels) - 1) if labels else (-np.inf, np.inf) for labels in features.labels], float)
        space = spaces.Box(bounds[:, 0], bounds[:, 1], dtype=np.float64)
    categories = {name: labels for name, labels in zip(features.names, features.labels, strict=True) if labels}
    vocabulary = Vocabulary(categories, action_labels, True) if any(action_labels) else Vocabulary(categories)
    return DatasetSchema(space, action_space, features.names, vocabulary)


def _format_notes(
    frame: pd.DataFrame, roles: ColumnRoles, parsed: dict[str, ParsedColumns], outcomes: StepOutcomes
) -> list[str]:
    """Return the report's lines on column roles, labels, missing values, unused columns and episode ends."""
    features = parsed["observation"]
    used_columns = {column for role_columns in roles.values() for column in role_columns}
    missing_counts = np.isnan(features.values).sum(axis=0)
    sections: dict[str, list | None] = {
        **{role: roles[role] for role in vars(TableOptions()) if role in roles},
        **{
            f"labels of {name}": labels
            for role_columns in (parsed["action"], features)
            for name, labels in zip(role_columns.names, role_columns.labels, strict=True)
        },
        "missing values, to be imputed": [
            f"{count:,} of {name}" for name, count in zip(features.names, missing_counts, strict=True) if count
        ],
        "unused columns": [column for column in frame.columns if column not in used_columns],
    }
    terminated_count, truncated_count = outcomes.terminated.sum(), outcomes.truncated.sum()
    return [
        *(f"{title}: {format_list(items)}" for title, items in sections.items() if items),
        f"episodes: {terminated_count + truncated_count:,}, of which {terminated_count:,} terminated and "
        f"{truncated_count:,} were truncated ({outcomes.end_rule})",
    ]
