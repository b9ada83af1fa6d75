"""Assigns roles to columns: by their names, and by their values where a name such as `T` is ambiguous."""

import difflib
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from ..schema import MAX_FEATURE_COUNT, format_list
from .cells import (
    LOW_CARDINALITY,
    contains_json,
    contains_labels,
    is_missing,
    parse_columns,
    parse_flags,
    sample_text,
    validate_cells,
)
from .identifiers import factorize_keys, is_identifier
from .options import (
    DEFAULT_NAMES,
    END_FLAG_ROLES,
    TableOptions,
    format_option,
    get_root_name,
    match_columns,
    normalize_name,
)

MULTI_COLUMN_ROLES = ("observation", "next_observation", "action", "mask", "episode", "time")
LOCATION_NAMES = ("site", "site_id", "device", "device_id")
# These are known only after acting, or carry no information about the state.
NON_FEATURE_NAMES = (
    "reward rewards rew cost costs return info infos log_prob action_logp timestamp datetime date_time date"
)
CANDIDATE_TIME_NAMES = ("time", "step", "timestep", "time_step", "t")
INDEX_LEVEL_PREFIX = "index_level_"  # of the columns made from the unnamed outer levels of a MultiIndex
CANDIDATE_EPISODE_NAMES = ("run", "id", f"{INDEX_LEVEL_PREFIX}0", *LOCATION_NAMES)
MIN_CONTIGUOUS_ROWS = 3  # episodes are interleaved if the mean run of one episode's rows is shorter
SUBSTANTIAL_FRACTION = 0.25  # of the rows

ColumnRoles = dict[str, list[str]]  # the names of the columns that have each role


def validate_feature_count(columns: Collection, options: TableOptions) -> None:
    """Raise a ValueError if the header `columns` alone implies too many features, unless `options` names them."""
    if len(columns) <= MAX_FEATURE_COUNT or options.observation is not None:
        return
    reserved_names = {normalize_name(name) for role in DEFAULT_NAMES for name in options.get_column_names(role)}
    reserved_names.update(
        *map(str.split, [*DEFAULT_NAMES.values(), NON_FEATURE_NAMES]),
        CANDIDATE_TIME_NAMES,
        CANDIDATE_EPISODE_NAMES,
        [""],
    )
    other_role_pattern = re.compile(r"(next|new|actions?|mask|unnamed)_|sp_?\d*$|.*_(next|prime)$")
    feature_count = sum(
        name not in reserved_names and not other_role_pattern.match(name)
        for name in map(normalize_name, map(str, columns))
    )
    if feature_count > MAX_FEATURE_COUNT:
        raise ValueError(
            f"{feature_count:,} features exceed the limit of {MAX_FEATURE_COUNT:,}: name fewer with observation=."
        )


def assign_roles(columns: list[str], options: TableOptions) -> ColumnRoles:
    """Return, for each role, those of `columns` that `options` names, or else those with its default names."""
    roles = {
        role: _resolve_option(columns, options, role) for role in DEFAULT_NAMES if getattr(options, role) is not None
    }
    _resolve_option(columns, options, "categories")  # raises for an unknown name
    if roles.get("reward") or roles.get("cost"):
        roles = {"reward": [], "cost": []} | roles
    for role in DEFAULT_NAMES:
        # A feature can also be an episode key.
        assigned = [column for other in roles if other != "observation" or role != "episode" for column in roles[other]]
        roles.setdefault(role, _match_default_names([column for column in columns if column not in assigned], role))
    if roles["cost"] and [*map(normalize_name, roles["reward"])] == ["r"]:
        raise ValueError(
            f"Column {roles['reward'][0]!r} could be the reward or a feature: "
            f"pass {format_option('reward', roles['reward'][0])} or {format_option('cost', roles['cost'][0])}."
        )
    roles["cost"] = [] if roles["reward"] else roles["cost"]
    fields = [column.partition(".")[2] for column in roles["observation"]]
    next_by_field = {column.partition(".")[2]: column for column in roles["next_observation"]}
    if sorted(fields) == sorted(next_by_field) and all(fields):  # objects may list their fields in any order
        roles["next_observation"] = [next_by_field[field] for field in fields]
    for role, role_columns, keywords in (
        ("action", roles["action"], "action= (--action)"),
        ("reward", roles["reward"] + roles["cost"], "reward= or cost= (--reward, --cost)"),
    ):
        if not role_columns:
            raise ValueError(
                f"No column has a default name for the {role}: name it with {keywords}. "
                f"The columns are {format_list(columns)}."
            )
    for role, role_columns in roles.items():
        if len(role_columns) > 1 and role not in MULTI_COLUMN_ROLES:
            raise ValueError(
                f"The {role} could be any of {format_list(role_columns)}: "
                f"name one, as in {format_option(role, role_columns[0])}."
            )
    return roles


def _resolve_option(columns: list[str], options: TableOptions, role: str) -> list[str]:
    """Return the `columns` that the option `role` names. Raise a ValueError for a name that matches none."""
    names = options.get_column_names(role)
    for name in names:
        if not match_columns(columns, name):
            close_matches = difflib.get_close_matches(name, columns, n=1)
            hint = f"did you mean {close_matches[0]!r}?" if close_matches else f"use one of {format_list(columns)}."
            raise ValueError(f"The table has no column {name!r} for {role}=: {hint}")
    return [column for name in names for column in match_columns(columns, name)]


def _match_default_names(columns: list[str], role: str) -> list[str]:
    """Return the `columns` that match the first default name of `role` that matches any."""
    names = DEFAULT_NAMES[role].split()
    if role == "episode":  # all names count, since each run may number its episodes from 0
        return [column for column in columns if normalize_name(column) in names]
    for name in names:
        matches = [column for column in columns if normalize_name(column) == name]
        if not matches and role in ("observation", "next_observation", "action", "mask"):
            matches = match_columns(columns, name)
        if not matches and name in ("action", "action_mask", "mask"):  # such as mask_buy and mask_sell
            matches = [column for column in columns if normalize_name(column).startswith(f"{name}_")]
        if matches:
            return matches
    return []


def find_key_columns(frame: pd.DataFrame, roles: ColumnRoles, options: TableOptions) -> tuple[list[str], list[str]]:
    """Return the episode columns and the time columns of `frame`.

    They are those in `roles`, plus those that the values show if `options` leaves the role unset.
    """
    assigned = {column for role_columns in roles.values() for column in role_columns}
    time_candidates = [
        column for column in frame.columns if normalize_name(column) in CANDIDATE_TIME_NAMES and column not in assigned
    ]
    episode_columns, time_columns = roles["episode"], roles["time"]
    if options.time is None and all(normalize_name(column) == "date" for column in time_columns):
        time_columns = time_columns + [column for column in time_candidates if _contains_dates(frame[column])][:1]
    if options.episode is None and options.ends != "every-row":
        for column in frame.columns.difference([*assigned.difference(roles["observation"])], sort=False):
            if normalize_name(column) in CANDIDATE_EPISODE_NAMES and _is_episode_key(
                frame, column, episode_columns, time_columns or time_candidates[:1]
            ):
                episode_columns = [*episode_columns, column]
    if options.time is None and not time_columns:
        time_columns = _find_step_counter(
            frame, time_candidates, roles | {"episode": episode_columns}, options
        ) or _find_monotonic_dates(frame)
    return episode_columns, time_columns


def compute_episode_ids(frame: pd.DataFrame, episode_columns: list[str]) -> np.ndarray:
    """Number the distinct keys in `episode_columns` of `frame` in order of appearance, and return each row's id (n,).

    A key that is written only in an episode's first row applies to all its rows.
    """
    episode_ids = np.zeros(len(frame), int)
    for column in episode_columns:
        cells = frame[column]
        key_codes = factorize_keys(cells)
        if is_missing(cells.head(1))[0] or not _are_contiguous(key_codes):
            validate_cells(cells, is_missing(cells), "write the row's episode key")
        episode_ids = pd.factorize(episode_ids * len(frame) + key_codes)[0]
    return episode_ids


def _are_contiguous(codes: np.ndarray) -> bool:
    """Return whether each value of `codes` (n,), which count from 0, occupies a single run of rows."""
    return np.count_nonzero(np.diff(codes)) == codes.max()


def _is_episode_key(frame: pd.DataFrame, column: str, episode_columns: list[str], time_columns: list[str]) -> bool:
    """Return whether `column` separates episodes together with `episode_columns`. Raise a ValueError if ambiguous."""
    cells = frame[column]
    if cells.is_unique or is_missing(cells).all():
        return False
    episode_ids = compute_episode_ids(frame, episode_columns)
    key_codes = factorize_keys(cells)
    refined_ids = pd.factorize(episode_ids * len(frame) + key_codes)[0]
    has_long_episodes = len(frame) >= MIN_CONTIGUOUS_ROWS * (refined_ids.max() + 1)
    if refined_ids.max() == episode_ids.max() or (has_long_episodes and _are_contiguous(refined_ids)):
        return True
    if time_columns and has_long_episodes:
        rows = frame.astype(str).drop_duplicates()  # arrays in cells are not hashable
        keys = episode_columns + time_columns
        if rows.duplicated(keys).mean() > SUBSTANTIAL_FRACTION and not rows.duplicated([*keys, column]).any():
            return True
    is_round_robin = np.mean(np.diff(key_codes) == 0) < 0.1 / (key_codes.max() + 1)
    if episode_columns and not is_round_robin:
        return False
    raise ValueError(
        f"Column {column!r} could identify interleaved episodes, or only be a feature: pass "
        f"{format_option('episode', [*episode_columns, column])} or {format_option('episode', episode_columns)}, "
        f"or {format_option('ends', 'every-row')} if each row is an independent decision."
    )


def _contains_dates(cells: pd.Series) -> bool:
    return sample_text(cells).str.contains(r"\d:\d\d|\d[-/. ]\w+[-/. ]+\d\d").mean() >= 0.5


def _find_monotonic_dates(frame: pd.DataFrame) -> list[str]:
    """Return the first column, of any name, whose ISO dates strictly increase or decrease, in a list."""
    for column, cells in frame.items():
        is_date = sample_text(cells.head()).str.match(r"\d{4}-\d\d-\d\d").any() and not is_missing(cells).any()
        if is_date and cells.is_unique and (cells.is_monotonic_increasing or cells.is_monotonic_decreasing):
            return [column]
    return []


def _find_step_counter(
    frame: pd.DataFrame, candidates: list[str], roles: ColumnRoles, options: TableOptions
) -> list[str]:
    """Return the first of `candidates` that counts steps, in a list. Otherwise raise a ValueError if one is ambiguous.

    A counter has a constant increment, and may restart from 0 or 1. A measurement is autocorrelated and fluctuates.
    """
    ambiguous_columns = []
    for column in (column for column in candidates if not contains_labels(frame[column])):
        values = pd.Series(parse_columns(frame, [column], options).values[:, 0])
        by_episode = values.groupby(compute_episode_ids(frame, roles["episode"]))
        differences = by_episode.diff().dropna()
        is_restart = (differences <= 0) & (values[differences.index] == values.min()) & (values.min() in (0, 1))
        if "step" not in normalize_name(column):  # the hour of the day also restarts, but without an end flag
            is_flagged = pd.Series(parse_end_flags(frame, roles).any(axis=1).to_numpy())
            is_restart &= is_flagged.shift(fill_value=False)[differences.index]
        increments = differences[~is_restart]
        if (
            increments.median() > 0
            and (increments >= 0).all()
            and np.isclose(increments, increments.median()).mean() > 1 - SUBSTANTIAL_FRACTION
        ):
            return [column]
        # Von Neumann ratio test: shuffled times would have a ratio near 2.
        variance = (values - by_episode.transform("mean")).var()
        is_measurement = (
            differences.var() < 2 * variance * (1 - 3 / np.sqrt(len(values)))
            and (differences < 0).mean() > SUBSTANTIAL_FRACTION
            and (differences > 0).mean() > SUBSTANTIAL_FRACTION / 4
        )
        if not is_measurement and values.nunique() > 1 and options.ends != "every-row":
            ambiguous_columns.append(column)
    if ambiguous_columns:
        raise ValueError(
            f"Column {ambiguous_columns[0]!r} has the name of a time, but no constant increment: pass "
            f"{format_option('time', ambiguous_columns[0])} to order the rows by it, or {format_option('time', [])} if "
            "it is a feature. If episodes are interleaved, name their column with episode=."
        )
    return []


def parse_end_flags(frame: pd.DataFrame, roles: ColumnRoles) -> pd.DataFrame:
    """Return a boolean column (n,) for each of terminated, truncated and done that `roles` finds in `frame`."""
    flags = {role: parse_flags(frame[roles[role][0]], role) for role in END_FLAG_ROLES if roles[role]}
    return pd.DataFrame(flags, frame.index, dtype=bool)


def find_feature_columns(
    frame: pd.DataFrame,
    roles: ColumnRoles,
    options: TableOptions,
    is_start: np.ndarray,
    known_features: Collection[str],
) -> tuple[list[str], list[str]]:
    """Return the columns of the observation, and those of the next observation if the table has any.

    frame: n rows in episode order.
    roles: the roles assigned so far.
    options: if it sets `observation` or `next_observation`, those columns are not inferred.
    is_start: (n,) true in each episode's first row.
    known_features: the names of a model's features, which remain features regardless of their values.
    """
    columns = list(frame.columns)
    column_by_name = {normalize_name(column): column for column in columns}
    next_columns = dict(zip(roles["observation"], roles["next_observation"], strict=False))
    for name, column in column_by_name.items():
        next_names = {f"next_{name}", f"{name}_next", f"{name}_prime", re.sub(r"^s(?=_?\d*$)", "sp", name)} - {name}
        for next_name in column_by_name.keys() & next_names:
            next_columns[column] = column_by_name[next_name]
    features = roles["observation"]
    if options.observation is None:
        excluded = {column for role in roles if role not in ("observation", "episode") for column in roles[role]}
        excluded.update(next_columns.values())
        required = {*known_features, *_resolve_option(columns, options, "categories")}
        inferred = [
            column
            for column in columns
            if column not in excluded
            and (
                column in required
                or (
                    _is_feature(frame[column], column in roles["episode"])
                    and not is_identifier(frame[column], is_start)
                )
            )
        ]
        features = features if set(inferred) == set(features) else inferred
    if not features:
        raise ValueError(f"No column is left as a feature: name some of {format_list(columns)} with observation=.")
    is_propensity_resolved = roles["propensity"] or options.propensity is not None or options.observation is not None
    for column in features:
        if column in roles["propensity"]:
            raise ValueError(
                f"Column {column!r} is the propensity, so it cannot be a feature: remove it from observation=."
            )
        if normalize_name(column) in ("prob", "probability") and not is_propensity_resolved:
            raise ValueError(
                f"If column {column!r} is the probability of the logged action, "
                f"pass {format_option('propensity', column)}, or else {format_option('propensity', [])}."
            )
    paired = [column for column in features if column in next_columns]
    if options.next_observation is not None or not paired:
        return features, roles["next_observation"]
    if unpaired := [column for column in features if column not in paired + roles["episode"]]:
        raise ValueError(
            f"Column {paired[0]!r} has a next value, but {unpaired[0]!r} has none: "
            f"pass {format_option('observation', paired)}, or {format_option('next_observation', [])} "
            "to take each next state from the following row."
        )
    return features, [next_columns.get(column, column) for column in features]


def _is_feature(cells: pd.Series, is_episode_key: bool) -> bool:
    """Return False for a column that is an outcome, empty, a date, free text, a row number or only an episode key."""
    name = normalize_name(cells.name)
    text = sample_text(cells)
    if (
        get_root_name(cells.name) in ("info", "infos")
        or name in NON_FEATURE_NAMES.split()
        or name.startswith(INDEX_LEVEL_PREFIX)
        or text.empty
        or text.str.match(r"\d{4}-\d\d-\d\d([ t]|$)").all()
    ):
        return False
    if is_episode_key:  # a few locations can differ in their rewards, whereas an episode's id never recurs
        is_location = name in LOCATION_NAMES or (
            contains_labels(cells) and name not in [*DEFAULT_NAMES["episode"].split(), "run", "id"]
        )
        return is_location and cells.nunique() <= LOW_CARDINALITY
    if contains_labels(cells) and not contains_json(cells):  # ids and free text mostly differ from row to row
        return text.nunique() <= max(len(text) / 2, LOW_CARDINALITY * np.mean(~is_missing(cells.head(1000))))
    if name in ("index", "idx", "id", "row", "no", "nr", "#"):
        numbers = pd.to_numeric(cells, errors="coerce").astype(float)
        return not ((numbers.is_unique and (numbers % 1 == 0).all()) or (numbers.diff() == 1).mean() > 0.9)
    return True
