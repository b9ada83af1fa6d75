"""Parses cells as numbers, vectors, flags or category codes. A missing value becomes NaN."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow

from ..schema import Label, make_label_key, normalize_text
from .options import TableOptions, format_option, match_columns
from .read_report import format_row_id

MISSING_TOKENS = ["", "nan", "#n/a", "<na>"]
# In a categorical column, the additional tokens are ordinary labels.
MISSING_NUMBER_TOKENS = [*MISSING_TOKENS, "na", "n/a", "null", "none", "-", "--", "?", "\u2013", "\u2014"]
NUMBER_PATTERNS = {  # by decimal mark
    ".": r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?",
    ",": r"[-+]?(?:(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d*)?|,\d+)(?:e[-+]?\d+)?",
}
ANY_NUMBER_PATTERN = f"(?:{NUMBER_PATTERNS['.']}|{NUMBER_PATTERNS[',']})"
VECTOR_PATTERN = r"(?s)(?:array\(|tensor\()?(?:\[|\(.*[,;]\s)[^a-z]*(?:\d|true|false|nan).*[\])]"
JSON_START_PATTERN = r"""(?:\[\s*)*(?:\{\s*["'}]|\[\s*["'])"""  # an object, or a list of objects or strings
CURRENCY_PATTERN = "[$€£¥]"
MAGNITUDE_SUFFIXES = ("k", "m", "b", "mn", "bn", "mio")
LOW_CARDINALITY = 20  # a column with up to this many distinct values is plausibly categorical


class ParsedColumns(NamedTuple):
    """The numeric form of k columns.

    values: (n, k) numbers or category codes.
    names: (k,) the name of each column.
    labels: (k,) the category labels of each column, or None for a numeric one.
    """

    values: np.ndarray
    names: list[str]
    labels: list[list[Label] | None]

    def select_rows(self, rows: np.ndarray) -> ParsedColumns:
        """Return the same columns with only `rows`, an array of indices or a boolean mask."""
        return self._replace(values=self.values[rows])


def normalize_dtype(cells: pd.Series) -> pd.Series:
    """Return `cells` as numbers, dates, durations, arrays or dicts if they are those, and else as stripped text."""
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    if cells.dtype.kind in "Oc" and not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype(object)  # unwraps categorical and Arrow values
        inferred_type = pd.api.types.infer_dtype(cells.dropna())
        if inferred_type == "period":
            return cells.dropna().map(pd.Period.to_timestamp).reindex(cells.index)
        if inferred_type in ("date", "datetime"):
            return pd.to_datetime(cells, utc=inferred_type == "datetime")
        if inferred_type == "timedelta":
            return pd.to_timedelta(cells)
        if cells.dropna().head(1).map(pd.api.types.is_list_like).any():
            return cells
    return _convert_to_text(cells) if cells.dtype.kind in "Oc" else cells


def _convert_to_text(cells: pd.Series) -> pd.Series:
    return cells.astype(str).where(cells.notna(), "").str.strip()


def normalize_cells(text: pd.Series) -> pd.Series:
    """Apply `normalize_text` to each cell of `text`, for parsing. Labels do not use it, and keep their spelling."""
    return text if text.str.isascii().all() else text.map(normalize_text)


def expand_objects(cells: pd.Series) -> dict[str, pd.Series]:
    """Return one column, such as state.x, for each field if `cells` are dicts or JSON objects, and else `cells`."""
    if cells.dtype.kind == "O" and sample_text(cells.head(1000)).str.startswith("{").any():
        with suppress(ValueError, TypeError, SyntaxError):  # parse_columns reports the column, if it is used
            present = cells[~is_missing(cells)]
            fields = pd.json_normalize([*map(_parse_object, present)]).set_axis(present.index).reindex(cells.index)
            return {f"{cells.name}.{field}": normalize_dtype(values) for field, values in fields.items()}
    return {cells.name: cells}


def _parse_object(cell: Any) -> dict:
    """Parse a dict, a JSON object or the repr of a dict."""
    if not isinstance(cell, str):
        return dict(cell)
    return {**ast.literal_eval(cell)} if cell.startswith("{'") else {**(json.loads(cell) or {})}


def contains_json(cells: pd.Series) -> bool:
    """Return whether most `cells` start as a JSON object, or as a list of objects or strings."""
    return is_text(cells) and sample_text(cells).str.match(JSON_START_PATTERN).mean() > 0.5


def is_text(cells: pd.Series) -> bool:
    """Return whether `cells`, a result of `normalize_dtype`, are strings."""
    return len(cells) > 0 and isinstance(cells.iloc[0], str)


def is_missing(cells: pd.Series) -> np.ndarray:
    """Return a mask (n,) of the missing values in `cells` (n,)."""
    return (cells.str.lower().isin(MISSING_TOKENS) if is_text(cells) else cells.isna()).to_numpy()


def sample_text(cells: pd.Series) -> pd.Series:
    """Return up to 1000 evenly spaced non-missing `cells`, as normalized lowercase text."""
    sample = cells.iloc[:: len(cells) // 1000 + 1]
    present = cells[~is_missing(cells)].head(1000) if is_missing(sample).all() else sample[~is_missing(sample)]
    return normalize_cells(present.astype(str)).str.lower()


def contains_labels(cells: pd.Series) -> bool:
    """Return whether `cells` are text that is mostly neither numbers nor vectors.

    Values such as 10mg are labels if there are up to LOW_CARDINALITY distinct ones, and else numbers with a unit.
    """
    if not is_text(cells) or (text := sample_text(cells)).empty:
        return False
    text = text[~text.isin(MISSING_NUMBER_TOKENS)]
    unit_pattern = r"\D*" if text.nunique() > LOW_CARDINALITY else "%?"
    is_number = _strip_number_formatting(text).str.fullmatch(ANY_NUMBER_PATTERN + unit_pattern)
    return not (is_number | text.str.fullmatch(VECTOR_PATTERN)).mean() > 0.5


def validate_cells(cells: pd.Series, is_invalid: Any, remedy: str) -> None:
    """Raise a ValueError if `is_invalid` (n,) marks any of `cells` (n,). It names the first, and ends with `remedy`."""
    if invalid_count := np.sum(is_invalid):
        index = int(np.argmax(is_invalid))
        similar = f" (and {invalid_count - 1:,} similar cells)" if invalid_count > 1 else ""
        raise ValueError(
            f"Row {format_row_id(cells.index[index])}, column {cells.name!r} "
            f"has {str(cells.iloc[index])[:60]!r}{similar}: {remedy}."
        )


def parse_flags(cells: pd.Series, role: str) -> np.ndarray:
    """Parse `cells` (n,) as booleans (n,), with False for a missing value. `role` is the option to name in an error."""
    text = normalize_cells(_convert_to_text(cells)).str.lower().str.replace(r"[.,]0*$", "", regex=True)
    is_true = text.isin(["1", "true", "t", "yes", "y", "x"])
    validate_cells(
        cells,
        ~is_true & ~text.isin(["0", "false", "f", "no", "n", *MISSING_NUMBER_TOKENS]),
        f"write true or false, or pass {format_option(role, [])} if the column does not mark episode ends",
    )
    return is_true.to_numpy()


def parse_columns(
    frame: pd.DataFrame, columns: list[str], options: TableOptions, allow_labels: bool = False
) -> ParsedColumns:
    """Parse `columns` of `frame` as numbers. A column of vectors gives one column for each component.

    options: supplies `categories` and `decimal`.
    allow_labels: encode a column of labels as category codes, instead of raising a ValueError.
    """
    categorical_columns = [
        column for name in options.get_column_names("categories") for column in match_columns(columns, name)
    ]
    arrays, names, all_labels = [], [], []
    for column in columns:
        cells, labels = frame[column], None
        if column not in categorical_columns and contains_json(cells):
            validate_cells(
                cells,
                ~is_missing(cells),
                "not every cell of this column can be parsed as JSON fields; write a JSON object or a list of numbers "
                "in every row, or name the features with observation=",
            )
        if allow_labels and (column in categorical_columns or contains_labels(cells) or _contains_long_codes(cells)):
            values, labels = _encode_labels(_convert_to_text(cells.convert_dtypes()))
        elif cells.dtype.kind in "mM":
            durations = (
                cells if cells.dtype.kind == "m" else pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")
            )
            values = durations.dt.total_seconds().to_numpy(float, na_value=np.nan)[:, None]
        elif not is_text(cells) and cells.dtype != object:
            values = cells.to_numpy(float, na_value=np.nan)[:, None]
        elif not is_text(cells) or sample_text(cells).str.fullmatch(VECTOR_PATTERN).mean() > 0.5:
            values = _parse_vectors(cells)
        else:
            values = _parse_numbers(cells, frame, options.decimal, allow_labels)[:, None]
        validate_cells(cells, np.isinf(values).any(axis=1), "write a finite number, or leave the cell empty")
        arrays.append(values)
        names += [column] if values.shape[1] == 1 else [f"{column}[{index}]" for index in range(values.shape[1])]
        all_labels += [labels] * values.shape[1]
    return ParsedColumns(np.hstack(arrays), names, all_labels)


def _contains_long_codes(cells: pd.Series) -> bool:
    """Return whether `cells` has a few distinct integers with more digits than a float can represent."""
    if cells.dtype.kind == "f":
        return False
    text = sample_text(cells)
    return text.nunique() <= LOW_CARDINALITY and text.str.fullmatch(r"\d{16,}").any()


def _parse_numbers(cells: pd.Series, frame: pd.DataFrame, decimal: str | None, allow_labels: bool) -> np.ndarray:
    """Parse text `cells` (n,) as floats (n,). The other columns of `frame` resolve an ambiguous decimal mark."""
    decimal_mark = decimal or _infer_decimal_mark(sample_text(cells))
    if decimal_mark == "." or (decimal_mark == "," and not cells.str.contains(".", regex=False).any()):
        with suppress(ValueError):  # the fast path, for unformatted numbers
            return _cast_to_float(cells.replace("", "nan"), decimal_mark)

    # Each distinct cell is parsed once. The index of `text` and of `digits` holds the cell's code.
    cell_codes, distinct_cells = pd.factorize(cells)
    text = normalize_cells(pd.Series(distinct_cells))
    text = text[~text.str.lower().isin(MISSING_NUMBER_TOKENS)]
    currencies = text.str.extract(f"({CURRENCY_PATTERN})")[0].dropna()
    is_other_currency = np.isin(cell_codes, currencies.index[currencies != currencies.mode().get(0)])
    validate_cells(cells, is_other_currency, "convert the column to one currency")
    digits = _remove_unit(_strip_number_formatting(text)).str.lower()
    divisors = np.where(digits.str.endswith("%"), 100, 1)
    digits = digits.str.removesuffix("%")

    decimal_mark = decimal or _infer_decimal_mark(digits)
    if not decimal_mark and (is_ambiguous := digits.str.fullmatch(r"[-+]?\d+[.,]\d{3}")).any():
        decimal_mark = _infer_decimal_mark(
            pd.concat([sample_text(other) for _, other in frame.items() if is_text(other)])
        )
        if not decimal_mark and (frame.attrs.get("expects_decimal_commas") or digits.str.contains(",").any()):
            validate_cells(
                cells,
                np.isin(cell_codes, digits.index[is_ambiguous]),
                "the separator could mark decimals or thousands; "
                f"pass {format_option('decimal', '.')} or {format_option('decimal', ',')}",
            )
    alternative = f", or pass {format_option('categories', cells.name)} if the column is categorical"
    validate_cells(
        cells,
        np.isin(cell_codes, digits.index[~digits.str.fullmatch(NUMBER_PATTERNS[decimal_mark or "."])]),
        f"write a number in the format of the other cells{alternative if allow_labels else ''}",
    )
    numbers = _cast_to_float(digits.str.replace("." if decimal_mark == "," else ",", ""), decimal_mark) / divisors
    return pd.Series(numbers, digits.index).reindex(cell_codes).to_numpy()


def _cast_to_float(digits: pd.Series, decimal_mark: str | None) -> np.ndarray:
    text = digits.str.replace(",", ".") if decimal_mark == "," else digits
    return pyarrow.array(text, pyarrow.large_string()).cast(pyarrow.float64()).to_numpy()


def _infer_decimal_mark(text: pd.Series) -> str | None:
    """Return the decimal mark under which more cells parse, or None for a tie. 1.234 parses under both."""
    point_count, comma_count = (text.str.fullmatch(NUMBER_PATTERNS[mark]).sum() for mark in ".,")
    return "." if point_count > comma_count else "," if point_count < comma_count else None


def _strip_number_formatting(text: pd.Series) -> pd.Series:
    """Undo spreadsheet formats: booleans, spaces between thousands, currency signs and other notations for minus."""
    digits = text.str.replace("(?i)^true$", "1", regex=True).str.replace("(?i)^false$", "0", regex=True)
    # A separator between digits groups thousands only if three digits follow: 5'11 is not 511.
    digits = digits.str.replace("(\\d)[\\s'\u2019]+(\\d{1,2}|\\d{4,})(\\D|$)", r"\1_\2\3", regex=True)
    digits = digits.str.replace(f"[\\s'\u2019\u066c]|{CURRENCY_PATTERN}", "", regex=True).str.replace("\u066b", ".")
    return digits.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)


def _remove_unit(digits: pd.Series) -> pd.Series:
    """Strip the most common suffix, in its exact letter case, unless it changes the value as in 10², 1½ or 2k."""
    suffixes = digits.str.replace(f"(?i)^{ANY_NUMBER_PATTERN}", "", regex=True)
    unit = suffixes.mode().get(0, "")
    is_magnitude = unit.lower() in MAGNITUDE_SUFFIXES and ((suffixes == "") & (digits != "0")).any()
    changes_value = is_magnitude or re.search(r"[\d%]", unit) or unit.lstrip("⁺⁻")[:1].isnumeric()
    return digits if not unit or changes_value else digits.str.removesuffix(unit)


def _encode_labels(cells: pd.Series) -> tuple[np.ndarray, list[Label]]:
    """Return category codes (n, 1), and their labels in alphabetical order, each in its most frequent spelling."""
    spelling_indices, spellings = pd.factorize(cells)
    by_frequency = spellings[np.argsort(np.bincount(spelling_indices))]
    label_by_key = {
        make_label_key(spelling): spelling for spelling in by_frequency if spelling.lower() not in MISSING_TOKENS
    }
    code_by_key = {key: code for code, key in enumerate(sorted(label_by_key))}
    spelling_codes = np.array([code_by_key.get(make_label_key(spelling), np.nan) for spelling in spellings], float)
    return spelling_codes[spelling_indices, None], [label_by_key[key] for key in code_by_key]


def _parse_vectors(cells: pd.Series) -> np.ndarray:
    """Return (n, k) from `cells` (n,) that hold arrays, or the printed form of lists, tuples or arrays."""
    vectors = [
        _split_vector(cell) if isinstance(cell, str) else np.ravel(cell) if np.ndim(cell) else [] for cell in cells
    ]
    sizes = np.array([len(vector) for vector in vectors])
    values = np.full((len(vectors), np.bincount(sizes[sizes > 0]).argmax()), np.nan)
    for row in np.flatnonzero(sizes).tolist():
        try:
            values[row] = np.array(vectors[row], float).reshape(values.shape[1])
        except TypeError, ValueError:
            validate_cells(cells, np.arange(len(cells)) == row, f"write {values.shape[1]} numbers, as in other rows")
    return values


def _split_vector(cell: str) -> list[str]:
    """Return the components of the printed vector `cell`, as strings that `float` accepts."""
    text = re.sub(r",?\s*dtype=[\w.]+|np\.\w+(?=\()|array|tensor|[][()]", " ", normalize_text(cell).lower())
    text = text.replace(",", ".").replace(";", " ") if ";" in text else text.replace(",", " ")
    literals = {"true": "1", "false": "0", "null": "nan", "none": "nan"}
    return [] if cell.lower() in MISSING_NUMBER_TOKENS else [literals.get(token, token) for token in text.split()]
