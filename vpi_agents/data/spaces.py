"""Gymnasium observation spaces: which are supported, and how observations are flattened to feature vectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from numbers import Real
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..actions.discrete import CategoricalSpace, get_code_ranges
from .schema import MAX_FEATURE_COUNT, Imputer, Label, encode_labels, format_list, make_missing_column_error

RESET_HINT = "If it came from reset(), that returns (observation, info)."

KeyPath = tuple[Any, ...]


class LeafSpace(NamedTuple):
    """A subspace that is neither a Dict nor a Tuple. `path` contains the keys from the root space to it."""

    path: KeyPath
    shape: tuple[int, ...]
    space: spaces.Space

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class ObservationCoder:
    """Flattens an observation of `space` to a state: a vector of `feature_count` numbers.

    feature_names: one for each feature. `has_custom_names` is whether the user gave them.
    categories: the labels of the features that have any, by name.
    imputer: imputes missing values, if they are allowed. Its indicators are the last features of the space.
    given_names: the names of the features that an observation contains, which excludes those indicators.
    category_counts: (feature_count,) the number of categories of each feature, or 0 if it is continuous.
    first_codes: (feature_count,) each feature's lowest category code. States keep the space's codes.
    dtype: the smallest float type that represents every feature exactly.
    """

    def __init__(
        self,
        space: spaces.Space,
        feature_names: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[Label]] | None = None,
        imputer: Imputer | None = None,
    ) -> None:
        self.space = space
        self.imputer = imputer
        self._leaves = list(_iterate_leaves(space))
        self._leaf_bounds = list(pairwise(accumulate((leaf.size for leaf in self._leaves), initial=0)))
        self.feature_count = sum(leaf.size for leaf in self._leaves)
        if not 0 < self.feature_count <= MAX_FEATURE_COUNT:
            raise ValueError(
                f"observation_space has {self.feature_count} inputs: reduce it to between 1 and {MAX_FEATURE_COUNT:,}."
            )
        code_ranges = [
            get_code_ranges(leaf.space)
            if isinstance(leaf.space, CategoricalSpace)
            else np.zeros((2, leaf.size), np.int64)
            for leaf in self._leaves
        ]
        self.category_counts, self.first_codes = np.concatenate(code_ranges, axis=1)
        box_dtypes = [leaf.space.dtype for leaf in self._leaves if isinstance(leaf.space, spaces.Box)]
        max_code = (self.category_counts + abs(self.first_codes)).max()
        self.dtype = np.result_type(np.float32 if max_code < 2**20 else np.float64, *box_dtypes)

        default_names = [_format_path(leaf.path, index) for leaf in self._leaves for index in np.ndindex(leaf.shape)]
        self.feature_names = default_names if feature_names is None else [str(name) for name in feature_names]
        self.has_custom_names = self.feature_names != default_names
        if len(self.feature_names) != self.feature_count:
            raise ValueError(
                f"feature_names has {len(self.feature_names)} names: give one for each of {self.feature_count} inputs."
            )
        self._labels_by_column = {self.feature_names.index(name): labels for name, labels in (categories or {}).items()}
        for column, labels in self._labels_by_column.items():
            self.category_counts[column] = len(labels)
        self._vector_shape = (self.feature_count,) if isinstance(space, spaces.Box) and len(space.shape) == 1 else None

        self.given_names = self.feature_names[: len(imputer.fill_values)] if imputer else self.feature_names
        if imputer and len(imputer.fill_values) + len(imputer.indicator_indices) != self.feature_count:
            raise ValueError(
                f"The imputer has {len(imputer.fill_values)} fill values and {len(imputer.indicator_indices)} "
                f"indicators, which do not fit {space}: use a model of the same task."
            )
        self._has_indicators = len(self.given_names) < self.feature_count

    @property
    def space_signature(self) -> list[tuple]:
        """The structure that two spaces must share for a state to have the same meaning in both."""
        return [(path, shape, None if isinstance(space, spaces.Box) else space) for path, shape, space in self._leaves]

    def encode(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Return states (n, feature_count) for one `observation` or a batch, and whether it was a batch."""
        is_state_array = (
            type(observation) is np.ndarray and observation.shape[-1:] == self._vector_shape and observation.ndim < 3
        )
        if is_state_array and (self._has_indicators or not (self._labels_by_column or self.imputer)):
            return (observation, True) if observation.ndim == 2 else (observation[None], False)
        cells = self._select_named_columns(observation)
        if cells is None and (self._labels_by_column or self._has_indicators):
            cells = self._to_cell_array(observation)
            cells = cells[..., None] if isinstance(self.space, spaces.Discrete) else np.atleast_1d(cells)
        if cells is not None:
            return self.encode_features(cells), cells.ndim == 2
        parts = list(_read_leaves(self.space, observation, ()))
        if len({part.batch_size for part in parts}) > 1:
            raise ValueError(
                "The parts of the observation have different numbers of rows "
                f"({format_list([part.batch_size or 'unbatched' for part in parts])}): use one batch size for all."
            )
        return self.encode_features(np.hstack([part.values for part in parts])), parts[0].batch_size is not None

    def encode_features(self, values: Any) -> np.ndarray:
        """Return states (n, feature_count) for `values` (k,) or (n, k): a number or label for each of `given_names`."""
        cells = self._to_cell_array(values)
        if cells.ndim > 2 or cells.shape[-1:] != (len(self.given_names),):
            raise ValueError(
                f"The observation has shape {cells.shape}: pass {format_list(self.given_names)}, or a batch."
            )
        for column, labels in self._labels_by_column.items():
            cells[..., column] = _encode_categories(cells[..., column], labels, f"Input {self.feature_names[column]}")
        features = np.atleast_2d(_to_float_array(cells, ()))
        return self.imputer.transform(features) if self.imputer else features

    def decode(self, states: np.ndarray) -> Any:
        """Return the observation for `states` (feature_count,), or the batch for `states` (n, feature_count)."""
        if self._labels_by_column or self._has_indicators:
            cells = states[..., : len(self.given_names)].astype(object if self._labels_by_column else float)
            for column, labels in self._labels_by_column.items():
                cells[..., column] = np.array(labels, object)[states[..., column].astype(int)]
            return cells[..., 0][()] if isinstance(self.space, spaces.Discrete) else cells
        parts = (
            states[..., start:stop].reshape((*states.shape[:-1], *leaf.shape)).astype(leaf.space.dtype)[()]
            for leaf, (start, stop) in zip(self._leaves, self._leaf_bounds, strict=True)
        )
        return _unflatten_parts(self.space, parts)

    def encode_env_batch(self, observation: Any, env_count: int) -> np.ndarray:
        """Return a copy (env_count, feature_count) of the batched `observation` of a vector env.

        As in SB3, a part may be anything that broadcasts to its subspace.
        """
        if self._vector_shape and np.size(observation) == env_count * self.feature_count:
            return np.array(observation, self.dtype).reshape(env_count, self.feature_count)
        states = np.empty((env_count, self.feature_count), self.dtype)
        for leaf, (start, stop) in zip(self._leaves, self._leaf_bounds, strict=True):
            states[:, start:stop] = np.reshape(reduce(getitem, leaf.path, observation), (env_count, -1))
        return states

    def require_finite(
        self, states: np.ndarray, subject: str, advice: str = "make the env return finite numbers"
    ) -> None:
        """Raise ValueError if `states` (n, feature_count) has NaN or infinity, citing `subject` and `advice`."""
        # This runs at every step, and NumPy is slower than Python on small arrays.
        total = sum(states.ravel().tolist()) if states.size < 64 else states.sum(dtype=float)
        if math.isfinite(total):
            return
        for row, column in np.argwhere(~np.isfinite(states)):
            row_text = f" of row {row}" if len(states) > 1 else ""
            raise ValueError(
                f"{subject} has {states[row, column]} in input {self.feature_names[column]}{row_text}: {advice}."
            )

    def _to_cell_array(self, values: Any) -> np.ndarray:
        return np.array(values, object) if self._labels_by_column else _to_float_array(values, ())

    def _select_named_columns(self, table: Any) -> np.ndarray | None:
        """Return cells (n, k) or (k,) from a DataFrame, a Series or a dict. None if its keys are not feature names."""
        names = self.given_names
        column_labels = get_column_labels(table)
        if self._needs_parsing(table, column_labels):
            from .tables import read_inputs  # pandas is slow to load

            return read_inputs(table, names, [self.feature_names[column] for column in self._labels_by_column])
        if isinstance(table, Mapping) and self.has_custom_names and all(name in table for name in names):
            return np.array([table[name] for name in names], object if self._labels_by_column else None).T
        if column_labels is None:
            return None
        column_names = [str(label) for label in column_labels]
        if column_names == names:
            return _get_cells(table)
        label_by_name = dict(zip(column_names, column_labels, strict=True))
        missing_names = [name for name in names if name not in label_by_name]
        if not missing_names:
            cells = _get_cells(table[[label_by_name[name] for name in names]])
            if cells.shape[-1] != len(names) or len(set(names)) < len(names):
                raise ValueError(
                    f"Two columns ({format_list(column_names)}) or two feature_names ({format_list(names)}) are "
                    "the same: give each input its own name."
                )
            return cells
        has_space_keys = isinstance(self.space, spaces.Dict) and set(self.space) <= set(column_labels)
        if self.has_custom_names and not has_space_keys and any(isinstance(label, str) for label in column_labels):
            raise make_missing_column_error(missing_names[0])
        return None

    def _needs_parsing(self, table: Any, column_labels: list | None) -> bool:
        """Return whether a labelled `table` stores a feature as anything but a column of plain numbers or labels."""
        is_mapping = isinstance(table, Mapping)
        keys = table if is_mapping else [label for label in column_labels or () if not isinstance(label, Real)]
        if not self.has_custom_names or isinstance(self.space, spaces.Dict) or not (keys or is_mapping):
            return False
        key_by_name = {str(key): key for key in column_labels or keys}
        return not all(
            name in key_by_name and _has_plain_values(table[key_by_name[name]], column in self._labels_by_column)
            for column, name in enumerate(self.given_names)
        )


def _has_plain_values(values: Any, is_categorical: bool) -> bool:
    cells = np.asarray(values)
    if cells.dtype.kind not in "OU":
        return cells.dtype.kind in "biuf"
    plain_types = (Real, type(None), str) if is_categorical else (Real, type(None))
    return all(issubclass(cell_type, plain_types) for cell_type in set(map(type, cells.flat)))


def _encode_categories(cells: np.ndarray, labels: Sequence[Label], subject: str) -> np.ndarray:
    """Return the codes of `cells`, with NaN where missing. A number matches its text, as in postal codes."""
    if all(label is None for label in labels):  # the policy does not use this feature, so its labels were not saved
        return np.zeros(cells.shape)
    unique_cells = [cell for cell in set(cells.flat) if cell is not None and cell == cell and cell != ""]
    texts = [cell if isinstance(cell, str) else str(cell).removesuffix(".0") for cell in unique_cells]
    code_by_cell = dict(zip(unique_cells, encode_labels(texts, labels, subject, is_lenient=True), strict=True))
    return np.reshape([code_by_cell.get(cell, np.nan) for cell in cells.flat], cells.shape)


def _get_cells(table: Any) -> np.ndarray:
    """Return the values of a DataFrame or a Series, with NaN for each of pandas's missing-value markers."""
    cells = np.asarray(table)
    return np.where(table.isna(), np.nan, cells) if cells.dtype == object else cells


def _unflatten_parts(space: spaces.Space, parts: Iterator[np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unflatten_parts(subspace, parts) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_unflatten_parts(subspace, parts) for subspace in space)
    return next(parts)


def get_column_labels(table: Any) -> list | None:
    """Return the column labels if `table` is a DataFrame, the index if it is a Series, and otherwise None."""
    if hasattr(table, "columns"):
        return list(table.columns)
    return list(table.index) if hasattr(table, "iloc") else None


class _LeafValues(NamedTuple):
    """values: (n, size) for one leaf space. batch_size: n for a batch, and None for one observation."""

    values: np.ndarray
    batch_size: int | None


def _read_leaves(space: spaces.Space, value: Any, path: KeyPath) -> Iterator[_LeafValues]:
    """Yield the values of each leaf space. A dict or a tuple contains parts, and a list or an array contains rows."""
    if isinstance(space, spaces.Dict):
        for key, subspace in space.items():
            yield from _read_leaves(subspace, _get_dict_part(value, key, path), (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(_split_tuple_parts(space, value, path)):
            yield from _read_leaves(space[index], part, (*path, index))
    else:
        yield _read_leaf(tuple(space.shape or ()), _to_float_array(value, path), path)


def _read_leaf(shape: tuple[int, ...], values: np.ndarray, path: KeyPath) -> _LeafValues:
    size = math.prod(shape)
    if values.shape == shape or (size == 1 and not values.ndim):
        return _LeafValues(values.reshape(1, size), None)
    is_column = not shape and values.shape[1:] == (1,)  # as SB3's buffers store a Discrete
    if values.ndim and (values.shape[1:] == shape or is_column):
        return _LeafValues(values.reshape(len(values), size), len(values))
    raise ValueError(
        f"{_format_path(path)} has shape {values.shape}: pass one of shape {shape}, or a batch of those. {RESET_HINT}"
    )


def _get_dict_part(value: Any, key: Any, path: KeyPath) -> Any:
    try:
        return [row[key] for row in value] if isinstance(value, list) else value[key]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot read {_format_path((*path, key))} from a {type(value).__name__}: pass a dict with that key. "
            f"{RESET_HINT}"
        ) from error


def _split_tuple_parts(space: spaces.Tuple, value: Any, path: KeyPath) -> list:
    """Return one part for each subspace, from one element of `space`, a sequence of elements, or batched parts."""
    items = np.asarray(value) if get_column_labels(value) else value
    if not isinstance(items, tuple | list | np.ndarray) or getattr(items, "ndim", 1) == 0:
        raise ValueError(f"{_format_path(path)} is a {type(value).__name__}: pass a tuple of {len(space)} parts.")
    if _is_single_element(space, items):
        return list(items)
    is_element = [isinstance(item, tuple | list | np.ndarray) and _is_single_element(space, item) for item in items]
    is_tuple_of_parts = isinstance(items, tuple) and not all(isinstance(item, tuple) for item in items)
    if all(is_element) and not is_tuple_of_parts:
        return [[row[index] for row in items] for index in range(len(space))]
    if len(items) == len(space):
        return list(items)
    raise ValueError(
        f"{_format_path(path)} has {len(items)} parts: pass a tuple of {len(space)}, or a list of those. {RESET_HINT}"
    )


def _is_single_element(space: spaces.Tuple, items: Any) -> bool:
    """Return whether `items` has the shape of a single element of `space`."""
    try:
        return len(items) == len(space) and all(
            part.batch_size is None
            for subspace, item in zip(space, items, strict=True)
            for part in _read_leaves(subspace, item, ())
        )
    except ValueError:
        return False


def _to_float_array(value: Any, path: KeyPath) -> np.ndarray:
    try:
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {_format_path(path)} ({error}): pass numbers. {RESET_HINT}") from error


def _format_path(path: KeyPath, index: tuple[int, ...] = ()) -> str:
    subscripts = "".join(f"[{key!r}]" for key in path)
    return f"obs{subscripts}{list(index)}" if index else f"obs{subscripts}"


def _iterate_leaves(space: spaces.Space, path: KeyPath = ()) -> Iterator[LeafSpace]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iterate_leaves(subspace, (*path, key))
    elif not isinstance(space, spaces.Box | CategoricalSpace):
        raise ValueError(
            f"{_format_path(path)} is a {type(space).__name__}: turn it into a Box or a Discrete in a wrapper."
        )
    elif isinstance(space, spaces.Box) and _is_image(space):
        raise ValueError(
            f"{_format_path(path)} is an image, {space.shape}: extract a few features from it in an "
            "ObservationWrapper, or use SB3's CnnPolicy."
        )
    else:
        yield LeafSpace(path, tuple(space.shape or ()), space)


def _is_image(box: spaces.Box) -> bool:
    has_two_large_axes = len(box.shape) >= 2 and sorted(box.shape)[-2] >= 32
    has_channels = len(box.shape) >= 3
    return (has_channels or has_two_large_axes) if box.dtype == np.uint8 else (has_channels and has_two_large_axes)
