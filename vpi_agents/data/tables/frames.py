"""Loads files as a DataFrame, whose index holds the row numbers that a user sees in the file."""

import csv
import glob
import io
import json
import re
from collections.abc import Iterable
from compression import zstd
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.dataset
import pyarrow.fs
from pandas.io.common import get_handle

from .. import archive
from .columns import INDEX_LEVEL_PREFIX, validate_feature_count
from .options import DEFAULT_NAMES, TableOptions, format_option, match_columns

HEADER_SEARCH_ROWS = 50
MAX_DECOMPRESSED_BYTES = 2**30
PARQUET_SUFFIXES = (".parquet", ".pq")
# For each unsupported suffix, the call that the error suggests.
EXTERNAL_READERS = {
    **dict.fromkeys([".rda", ".rdata", ".rds"], "pyreadr.read_r({!r}).popitem()[1]"),
    **dict.fromkeys([".pkl", ".pickle"], "pandas.read_pickle({!r}), which runs any code in it,"),
    **dict.fromkeys([".xls", ".xlsb", ".ods"], "pandas.read_excel({!r})"),
    **dict.fromkeys([".feather", ".arrow"], "pandas.read_feather({!r})"),
    **dict.fromkeys([".db", ".sqlite"], "pandas.read_sql('SELECT * FROM log', sqlite3.connect({!r}))"),
    ".tar": "pandas.read_csv({!r})",
    ".json": "pandas.read_json({!r})",
    ".xml": "pandas.read_xml({!r})",
    ".dta": "pandas.read_stata({!r})",
    ".sav": "pandas.read_spss({!r})",
    ".sas7bdat": "pandas.read_sas({!r})",
}


def load_frame(source: Any, options: TableOptions) -> pd.DataFrame:
    """Load `source`, a DataFrame, file, directory or glob pattern, with the `encoding` and `sheet` of `options`.

    The index of the result holds row numbers, or (file, row number) pairs for a directory or a pattern.
    """
    if isinstance(source, pd.DataFrame):
        validate_feature_count(source.columns, options)
        return move_index_to_columns(source)
    path = Path(source)
    if path.is_dir():  # names that start with . or _ are hidden or hold metadata
        entries = [
            entry for entry in path.rglob("*") if not re.search(r"(^|/)[._]", entry.relative_to(path).as_posix())
        ]
    else:
        entries = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = [str(entry) for entry in entries if entry.is_file()]
    if path.is_file() or not files:
        return _read_file(path, options)
    files.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))  # part 2 before part 10
    with archive.wrap_format_errors(path, "table"):
        frame = _read_files(files, path, options)
    if "file" in options.get_column_names("episode") and "file" not in frame:
        frame["file"] = frame.index.codes[0]
    return frame


def move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a unique integer index.

    An index level that has a name, holds times or groups the rows becomes a column, unless a column has that name.
    """
    if frame.index.is_unique and frame.index.dtype.kind == "i" and frame.index.name is None:
        return frame
    result = frame.reset_index(drop=True)
    for level_number, name in reversed(list(enumerate(frame.index.names))):
        level = frame.index.get_level_values(level_number)
        is_time = level.dtype.kind == "M" or isinstance(level, pd.PeriodIndex)
        if name is None and (is_time or level_number < frame.index.nlevels - 1):
            name = "index" if is_time and "index" not in result else f"{INDEX_LEVEL_PREFIX}{level_number}"
        if name is not None and name not in result:
            result.insert(0, name, level)
    return result


def _read_files(files: list[str], root: Path, options: TableOptions) -> pd.DataFrame:
    """Concatenate `files`, with a column for each Hive partition key, as in the directory name site=north.

    Arrow parses the partition keys for all formats, and reads Parquet files as one dataset.
    """
    factory = pyarrow.dataset.FileSystemDatasetFactory(
        pyarrow.fs.LocalFileSystem(),
        files,
        pyarrow.dataset.ParquetFileFormat(),
        pyarrow.dataset.FileSystemFactoryOptions(str(root), pyarrow.dataset.HivePartitioning.discover()),
    )
    is_parquet = all(Path(file).suffix.lower() in PARQUET_SUFFIXES for file in files) or root.suffix in PARQUET_SUFFIXES
    dataset = factory.finish(factory.inspect(promote_options="permissive", fragments=None if is_parquet else 0))
    fragments = list(dataset.get_fragments())
    if is_parquet:
        _validate_same_columns(files, [fragment.physical_schema.names for fragment in fragments])
        row_ids = [
            (file, row) for file, fragment in zip(files, fragments, strict=True) for row in range(fragment.count_rows())
        ]
        return _read_parquet(dataset, options).set_axis(pd.MultiIndex.from_tuples(row_ids))
    frames = [_read_file(Path(file), options) for file in files]
    for frame, fragment in zip(frames, fragments, strict=True):
        for key, value in pyarrow.dataset.get_partition_keys(fragment.partition_expression).items():
            frame[key] = frame.get(key, value)
    _validate_same_columns(files, [frame.columns for frame in frames])
    return pd.concat(frames, keys=files)


def _validate_same_columns(files: list[str], headers: list[Iterable]) -> None:
    for file, header in zip(files, headers, strict=True):
        if differing := (set(header) ^ set(headers[0])) - {"__index_level_0__"}:
            raise ValueError(
                f"only one of {files[0]} and {file} has column {differing.pop()!r}; give all files the same columns"
            )


def _read_parquet(dataset: pyarrow.dataset.Dataset, options: TableOptions) -> pd.DataFrame:
    validate_feature_count(dataset.schema.names, options)
    archive.check_declared_size(8 * dataset.count_rows() * len(dataset.schema))
    return move_index_to_columns(dataset.to_table().to_pandas())


def _read_file(path: Path, options: TableOptions) -> pd.DataFrame:
    """Read `path` in the format that its suffix names, or as delimited text for an unknown suffix."""
    archive.check_declared_size(path.stat().st_size)
    is_compressed = path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip", ".zst")
    suffix = Path(path.stem if is_compressed else path).suffix.lower()
    with archive.wrap_format_errors(path, "table"):
        if suffix in EXTERNAL_READERS:
            raise ValueError(
                f"{suffix} files are not supported; pass {EXTERNAL_READERS[suffix].format(str(path))} instead"
            )
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(pyarrow.dataset.dataset(path), options)
        if suffix in (".h5", ".hdf5", ".hdf"):
            return load_frame(_read_hdf5(path), options)
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, options)
        is_zstd = path.suffix.lower() == ".zst"  # pandas would need the zstandard package
        with zstd.open(path) if is_zstd else get_handle(path, "rb", compression="infer", is_text=False) as opened:
            stream: Any = getattr(opened, "handle", opened)
            content = stream.read(MAX_DECOMPRESSED_BYTES if is_compressed else -1)
            if stream.read(1):
                raise ValueError(f"it decompresses to over {MAX_DECOMPRESSED_BYTES >> 30} GB; decompress it first")
        try:
            text = content.decode(options.encoding)
        except UnicodeError as error:
            raise ValueError(
                f"{error}; if it is text, name its encoding, as in {format_option('encoding', 'cp1252')}"
            ) from error
        return _read_json_lines(text, options) if suffix in (".jsonl", ".ndjson") else _read_delimited(text, options)


def _read_json_lines(text: str, options: TableOptions) -> pd.DataFrame:
    """Parse one JSON object per line of `text`. A nested object gives columns such as state.x."""
    records = {}
    for row_number, line in enumerate(text.rstrip().split("\n"), start=1):
        try:
            records[row_number] = dict(json.loads(line.strip() or "{}"))
        except (ValueError, TypeError) as error:
            raise ValueError(f"row {row_number} is not a JSON object ({error}); write one object per line") from error
    validate_feature_count(records[1], options)
    return pd.json_normalize(list(records.values())).set_axis(list(records))


def _find_header(rows: list[list[str]], options: TableOptions) -> tuple[bool, int, int]:
    """Find the first of the widest `rows`, preferring those that name an action column.

    Returns whether it names one, its count of non-empty cells, and its row number from 1, or 0 if all rows are empty.
    """
    action_names = options.get_column_names("action") or DEFAULT_NAMES["action"].split()
    best = (False, 0, 0)
    for row_number, row in enumerate(rows, start=1):
        cells = [cell for cell in row if cell.strip()]
        # A data row can also hold a label such as "a", but it has numbers.
        is_data = best[1] >= max(2, len(cells) - 1) and any(re.fullmatch(r"[-\d.,]+", cell) for cell in cells)
        if not is_data:
            has_action = len(cells) > 1 and any(match_columns(cells, name) for name in action_names)
            best = max(best, (has_action, len(cells), row_number), key=lambda header: header[:2])
    return best


def _read_workbook(path: Path, options: TableOptions) -> pd.DataFrame:
    """Read `options.sheet`, or else the only sheet with an action column, or else the first sheet."""
    with archive.open_zip(path, "table"):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    headers = {
        name: _find_header(sheet.head(HEADER_SEARCH_ROWS).map(str).to_numpy().tolist(), options)
        for name, sheet in sheets.items()
    }
    names = [options.sheet] if options.sheet else [name for name in sheets if headers[name][0]] or list(sheets)[:1]
    if len(names) > 1 or names[0] not in sheets:
        raise ValueError(
            f"sheet={options.sheet!r} does not select one of its sheets, {', '.join(sheets)}; "
            f"name one, as in {format_option('sheet', next(iter(sheets)))}"
        )
    sheet, header_number = sheets[names[0]], headers[names[0]][2]
    if not header_number:
        raise ValueError(f"its sheet {names[0]!r} is empty")
    sheet.index += 1
    return sheet.loc[header_number + 1 :].set_axis(sheet.loc[header_number], axis=1).infer_objects()


def _split_first_rows(text: str, delimiter: str) -> list[list[str]]:
    """Return the cells of the first HEADER_SEARCH_ROWS rows of `text`."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    return list(islice(reader, HEADER_SEARCH_ROWS))


def _read_delimited(text: str, options: TableOptions) -> pd.DataFrame:
    """Detect the delimiter and the header of `text`. Cells stay text: only whole columns show the decimal mark."""
    prefix = text[: 2**22]
    first_rows = {
        delimiter: _split_first_rows(prefix, delimiter)
        for delimiter in [character for character in "\t;,|" if character in prefix] or ","
    }
    headers = {delimiter: _find_header(rows, options) for delimiter, rows in first_rows.items()}
    delimiter = max(headers, key=lambda candidate: headers[candidate][:2])
    header_number = headers[delimiter][2]
    if not header_number:
        raise ValueError("it is empty")
    header = first_rows[delimiter][header_number - 1]
    validate_feature_count(header, options)
    placeholder_names = [str(index) for index in range(len(header))]
    ragged_lines: dict[int, str] = {}  # by row number, those whose cell count differs from the header's

    def record_ragged_row(row: Any) -> str:
        ragged_lines[row.number] = row.text
        return "skip"

    if ' "' in text:  # Arrow does not recognize a quote after a space
        text = re.sub(f'(?<={re.escape(delimiter)}) +"(?!")', '"', text)
    frame = pyarrow.csv.read_csv(
        pyarrow.py_buffer(text.encode()),
        pyarrow.csv.ReadOptions(column_names=placeholder_names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=record_ragged_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(placeholder_names, pyarrow.string())),
    ).to_pandas()
    frame.index = pd.RangeIndex(1, len(frame) + len(ragged_lines) + 1).difference(list(ragged_lines))
    ragged_records = []
    for row_number, line in ragged_lines.items():
        if "\n" in line and line.count('"') % 2:
            raise ValueError(f"row {row_number} opens a quote that is never closed; remove it")
        cells = _split_first_rows(line, delimiter)[0]
        if row_number > header_number and "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"row {row_number} has more cells than the header's {len(header)}; "
                f"quote any cell that contains {delimiter!r}"
            )
        ragged_records.append(dict(zip(placeholder_names, cells, strict=False)))
    if ragged_records:
        frame = pd.concat([frame, pd.DataFrame(ragged_records, list(ragged_lines))]).sort_index()
    frame.attrs["expects_decimal_commas"] = delimiter == ";"
    return frame.loc[header_number + 1 :].set_axis(header, axis=1)


def get_declared_byte_count(path: Path) -> int:
    """Return the total size in bytes that the arrays in the HDF5 file `path` declare, without reading them."""
    sizes: list[int] = []
    with h5py.File(path, "r") as file:
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    return sum(sizes)


def _read_hdf5(path: Path) -> pd.DataFrame:
    """Read parallel arrays as in D4RL, an array of records, or a dataset of d3rlpy 1 or 2."""
    archive.check_declared_size(get_declared_byte_count(path))
    with h5py.File(path, "r") as file:
        if "PYTABLES_FORMAT_VERSION" in file.attrs:
            raise ValueError(f"to_hdf files can contain code; if you trust it, pass pandas.read_hdf({str(path)!r})")
        arrays = _read_arrays(file)
    if "num_episodes" in arrays:
        arrays = _concatenate_episodes(arrays)
    elif "episode_terminals" in arrays:  # d3rlpy 1 marks both terminations and truncations there
        arrays["done"] = arrays.pop("episode_terminals")
    elif len(arrays) == 1 and (records := next(iter(arrays.values()))).dtype.names:
        arrays = {name: records[name] for name in records.dtype.names}
    row_count = max((len(values) for values in arrays.values() if values.ndim), default=0)
    columns: dict[str, np.ndarray] = {}
    for name, values in arrays.items():
        if values.shape[:1] == (row_count,):  # any other array is metadata
            decoded = np.char.decode(values.astype(bytes)) if values.dtype.kind in "SO" else values
            columns |= {
                name if decoded.size == row_count else f"{name}[{index}]": component
                for index, component in enumerate(decoded.reshape(row_count, -1).T)
            }
    return pd.DataFrame(columns)


def _read_arrays(group: h5py.Group) -> dict[str, np.ndarray]:
    """Read the arrays of `group`, or of its only subgroup. Links and data stored in other files are skipped."""
    items = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
    if len(items) == 1 and isinstance(subgroup := next(iter(items.values())), h5py.Group):
        return _read_arrays(subgroup)
    return {
        name: np.asarray(item[()])
        for name, item in items.items()
        if isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual)
    }


def _concatenate_episodes(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Join the per-episode `arrays` of d3rlpy 2: actions_0, actions_1, ..., and observations_0_1 for a tuple's item."""
    episodes = range(int(arrays["num_episodes"]))
    lengths = [len(arrays[f"rewards_{episode}"]) for episode in episodes]
    columns = {"episode": np.repeat(episodes, lengths), "terminated": np.zeros(sum(lengths), bool)}
    columns["terminated"][np.cumsum(lengths) - 1] = [arrays[f"terminated_{episode}"] for episode in episodes]
    for key in arrays:
        if match := re.fullmatch(r"(observations|actions|rewards)_0(_.*|)", key):
            name, suffix = match.groups()
            columns[name + suffix] = np.concatenate([arrays[f"{name}_{episode}{suffix}"] for episode in episodes])
    return columns
