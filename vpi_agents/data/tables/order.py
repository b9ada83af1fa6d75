"""Sorts the rows by episode and time, and finds episode starts, gaps and duplicate rows."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import contains_labels, is_missing, is_text, normalize_cells, parse_columns, validate_cells
from .columns import MIN_CONTIGUOUS_ROWS, compute_episode_ids
from .options import TableOptions, format_option

SECONDS_PER_DAY = 86_400


class RowOrder(NamedTuple):
    """The chronological order of a table's m distinct rows. All fields are (m,), in that order.

    indices: the position of each row in the table.
    is_start: true where the episode key changes or the time restarts.
    gap_lengths: the number of steps that are missing before each row.
    """

    indices: np.ndarray
    is_start: np.ndarray
    gap_lengths: np.ndarray


def order_rows(
    frame: pd.DataFrame, episode_columns: list[str], time_columns: list[str], options: TableOptions
) -> RowOrder:
    """Return the order of the rows of `frame` by `episode_columns`, then `time_columns`. Either list can be empty.

    Unless `options.dayfirst` is set, dates are parsed both ways, and the more regular order is chosen.
    """
    episode_ids = compute_episode_ids(frame, episode_columns)
    if not time_columns or options.ends == "every-row":
        run_ids = np.cumsum(np.diff(episode_ids, prepend=-1) != 0)
        if len(frame) >= MIN_CONTIGUOUS_ROWS * run_ids[-1]:  # not interleaved, so a key that recurs is a new episode
            episode_ids = run_ids
        indices = np.argsort(episode_ids, kind="stable")
        return RowOrder(indices, np.diff(episode_ids[indices], prepend=-1) != 0, np.zeros(len(frame)))
    cells = frame[time_columns[0]]
    validate_cells(
        cells, is_missing(cells), f"write the row's time, or pass {format_option('time', [])} to keep the table's order"
    )
    if len(time_columns) > 1:
        cells = cells.astype(str).str.removesuffix(" 00:00:00").str.cat(frame[time_columns[1:]].astype(str), sep=" ")
    is_date = len(time_columns) > 1 or cells.dtype.kind == "M" or contains_labels(cells)
    candidate_times = (
        _parse_dates(cells, options.dayfirst) if is_date else [parse_columns(frame, time_columns, options).values[:, 0]]
    )
    # With only a step counter and no episode key, equal rows can be the same step of different episodes.
    has_unique_keys = is_date or cells.dtype.kind == "m" or episode_columns
    is_duplicate = pd.DataFrame({"episode": episode_ids, "time": candidate_times[0]}).duplicated().to_numpy()
    if is_duplicate.any() and not (has_unique_keys and frame.astype(str).duplicated()[is_duplicate].all()):
        is_duplicate = np.zeros(len(frame), bool)
    order, *alternatives = sorted(
        (_sort_by_time(episode_ids, times, ~is_duplicate, cells) for times in candidate_times),
        key=_count_irregularities,
    )
    for alternative in alternatives:
        if _count_irregularities(alternative) == _count_irregularities(order):
            differs = (order.indices != alternative.indices) | (
                (order.gap_lengths > 0) != (alternative.gap_lengths > 0)
            )
            validate_cells(
                cells,
                np.isin(np.arange(len(cells)), order.indices[differs]),
                "the day or the month could come first; pass dayfirst=True or False (--dayfirst, --no-dayfirst)",
            )
    return order


def _count_irregularities(order: RowOrder) -> int:
    """Count episode starts, gaps and reordered rows. Swapping the day and the month creates more of them."""
    index_steps = np.diff(order.indices)[~order.is_start[1:]]
    return int(np.sum(order.is_start | (order.gap_lengths > 0)) + min(np.sum(index_steps > 0), np.sum(index_steps < 0)))


def _parse_dates(cells: pd.Series, dayfirst: bool | None) -> list[np.ndarray]:
    """Return the times (n,) in seconds, once for each order of day and month under which all `cells` (n,) parse.

    Weekends are removed from the time axis of daily rows that have only weekdays.
    """
    cell_codes, distinct_cells = pd.factorize(normalize_cells(cells) if is_text(cells) else cells)
    is_year_first = cells.dtype.kind == "M" or distinct_cells.str.match(r"\d{4}\D").all()
    candidate_times = []
    for is_day_first in [False] if is_year_first else [True, False] if dayfirst is None else [dayfirst]:
        with warnings.catch_warnings(action="ignore"):  # in the format of the first cell, then per cell where it fails
            dates = pd.Series(pd.to_datetime(distinct_cells, dayfirst=is_day_first, errors="coerce", utc=True))
            other_dates = pd.to_datetime(
                distinct_cells[dates.isna()], dayfirst=is_day_first, errors="coerce", utc=True, format="mixed"
            )
        dates = dates.fillna(pd.Series(other_dates, dates.index[dates.isna()]))
        if dates.notna().all():
            seconds = (dates - pd.Timestamp("2001-01-01", tz="UTC")).dt.total_seconds().to_numpy()  # a Monday
            weeks = seconds // (7 * SECONDS_PER_DAY)
            skips_weekends = (
                np.ptp(seconds % SECONDS_PER_DAY) == 0 and dates.dt.day_of_week.max() < 5 and np.ptp(weeks) > 1
            )
            candidate_times.append((seconds - 2 * SECONDS_PER_DAY * weeks * skips_weekends)[cell_codes])
    if not candidate_times:
        validate_cells(cells, dates.isna().to_numpy()[cell_codes], "write a date or a time, as in 2026-01-31 08:30")
    return candidate_times


def _sort_by_time(episode_ids: np.ndarray, times: np.ndarray, is_kept: np.ndarray, cells: pd.Series) -> RowOrder:
    """Order the rows where `is_kept` by `episode_ids` and `times`. `cells` is the time column. All are (n,).

    If an episode key's times repeat, as a step counter's do, or have no date, its rows keep the table's order. That
    order is reversed if the newest row comes first.
    """
    table = pd.DataFrame({"episode": episode_ids, "time": times})[is_kept]
    times_by_episode = table.groupby("episode")["time"]
    positions = table.index * (-1 if np.sign(times_by_episode.diff()).sum() < 0 else 1)
    is_time_of_day = str(cells.iloc[0]).partition(":")[0].isdigit() and ":" in str(cells.iloc[0])
    keeps_order = table["episode"].isin(table["episode"][table.duplicated()]) | is_time_of_day
    indices = table.index.to_numpy()[np.lexsort((np.where(keeps_order, positions, table["time"]), table["episode"]))]

    intervals = np.diff(times[indices], prepend=np.nan)
    is_new_key = np.diff(episode_ids[indices], prepend=-1) != 0
    is_start = is_new_key | (intervals <= 0)
    is_partial_restart = is_start & ~is_new_key & (times[indices] > times_by_episode.transform("min")[indices])
    validate_cells(
        cells,
        np.isin(np.arange(len(cells)), indices[is_partial_restart]),
        f"the time does not increase there; pass {format_option('time', [])} if the rows are already in order, as "
        "when daylight saving time ends, or name the column that identifies the episodes with episode=",
    )
    gap_lengths = np.zeros(len(indices))
    if not is_start.all():
        interval_ratios = intervals[~is_start] / np.quantile(intervals[~is_start], 0.5, method="lower")
        if np.mean(np.abs(interval_ratios - 1) < 0.25) > 0.5:  # the sampling is regular, so a longer interval is a gap
            gap_lengths[~is_start] = np.maximum(np.round(interval_ratios) - 1, 0)
    return RowOrder(indices, is_start, gap_lengths)
