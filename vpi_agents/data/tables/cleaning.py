"""Normalizes a table's columns, and drops rows without a step: blank rows, repeated headers, units and totals."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from .cells import expand_objects, is_missing, is_text, normalize_dtype, parse_columns
from .options import TableOptions

MAX_SUMMARY_ROWS = 2  # a total and a mean


def format_column_name(label: object) -> str:
    """Return the pandas column `label` as text. MultiIndex levels are joined by dots, as an object's fields are."""
    levels = label if isinstance(label, tuple) else [label]
    return ".".join(filter(None, (" ".join(str(level).split()) for level in levels)))


def expand_columns(frame: pd.DataFrame, categories: Collection[str]) -> pd.DataFrame:
    """Return `frame` with one column for each field of an object, except in the columns named in `categories`."""
    columns: dict[str, pd.Series] = {}
    for column, cells in frame.items():
        fields = {column: cells} if column in categories else expand_objects(cells)
        if duplicates := fields.keys() & columns.keys():
            raise ValueError(f"Several columns or fields are called {duplicates.pop()!r}: rename all but one.")
        columns |= fields
    expanded = pd.DataFrame(columns, copy=False)
    expanded.attrs = frame.attrs
    return expanded


def drop_blank_rows(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Index]:
    """Normalize the column names and dtypes of `table`, and drop the rows that are empty or repeat the header.

    Returns the remaining rows, and the ids of the dropped ones.
    """
    columns = pd.Index([format_column_name(label) for label in table.columns])
    if len(duplicates := columns[columns.duplicated() & (columns != "")]):
        raise ValueError(f"Several columns are called {duplicates[0]!r}: rename all but one.")
    is_named = ~columns.str.fullmatch(r"|Unnamed: \d+")  # the others hold a saved index
    frame = pd.DataFrame({columns[index]: normalize_dtype(table.iloc[:, index]) for index in np.flatnonzero(is_named)})
    frame.attrs = table.attrs
    is_blank = np.ones(len(frame), bool)
    for column, cells in frame.items():
        candidates = cells[is_blank]
        is_blank[is_blank] = is_missing(candidates) | (is_text(candidates) and (candidates == column).to_numpy())
    if is_blank.all():
        raise ValueError("The table has no rows of data: pass a table with one row for each step.")
    return frame[~is_blank], frame.index[is_blank]


def drop_summary_rows(frame: pd.DataFrame, action_column: str, reward_column: str) -> tuple[pd.DataFrame, pd.Index]:
    """Return `frame` without its rows of units, totals and footers, and the ids of those rows.

    A row of units is the first, and has no number. Totals and footers are the last, and either have no value in
    `action_column` or aggregate `reward_column`.
    """
    has_action = ~is_missing(frame[action_column])
    if not has_action.any():
        raise ValueError(f"Column {action_column!r} is empty: fill it, or name the action column with action=.")
    is_dropped = np.arange(len(frame)) > np.flatnonzero(has_action)[-1]
    trailing_rows = frame[is_dropped].astype(str)
    is_footer = ((trailing_rows != "").sum(axis=1) == 1) & ~trailing_rows.map(_is_number).any(axis=1)
    is_dropped[is_dropped] = is_footer | trailing_rows[reward_column].str.contains("[1-9]")
    is_dropped[0] |= frame.head(2).map(_is_number).any(axis=1).tolist() == [False, True]
    is_dropped[np.flatnonzero(~is_dropped)[::-1][: _count_summary_rows(frame[~is_dropped], reward_column)]] = True
    return frame[~is_dropped], frame.index[is_dropped]


def _count_summary_rows(frame: pd.DataFrame, reward_column: str) -> int:
    """Return the number of final rows that hold sums or means of the rows above them.

    A reward can equal those by coincidence, so a row also needs a label, or the same statistic in all other cells.
    """
    for row_count in range(min(MAX_SUMMARY_ROWS, len(frame) - 2), 0, -1):
        matches = _match_statistics(frame, reward_column, row_count)
        if not matches.any(axis=0).all() or frame[reward_column].nunique() <= 2:
            continue
        first_cells = frame.iloc[:, 0].astype(str)
        is_label = first_cells.str.fullmatch(r"[^\d]*[^\W\d][^\d]*") & ~first_cells.duplicated(keep=False)
        if is_label.iloc[-row_count:].all() and not is_label.all():
            return row_count
        for column in frame.columns:
            matches &= is_missing(frame[column])[-row_count:] | _match_statistics(frame, column, row_count)
        if len(frame) > row_count + 2 and matches.any(axis=0).all():
            return row_count
    return 0


def _match_statistics(frame: pd.DataFrame, column: str, row_count: int) -> np.ndarray:
    """Return (2, row_count): whether each final cell is the sum, and the mean, of those above, up to rounding."""
    try:
        numbers = parse_columns(frame, [column], TableOptions()).values[:, 0]
    except ValueError:
        return np.zeros((2, row_count), bool)
    statistics = pd.Series(numbers[:-row_count]).agg(["sum", "mean"]).to_numpy()[:, None]
    return np.any([np.isclose(numbers[-row_count:], statistics.round(decimals)) for decimals in (2, 3, 4, 12)], axis=0)


def _is_number(cell: object) -> bool:
    return bool(re.match(r"\W*\d", str(cell)))
