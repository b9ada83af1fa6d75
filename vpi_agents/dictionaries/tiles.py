"""Indicator atoms of grid cells: tile coding, categories, and recurring states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .base import MAX_DICTIONARY_ATOMS, MAX_SPARSE_DENSITY, Atoms, BuiltinDictionary, Matrix, Sample, validate_sizes
from .scaling import format_code, format_rounded, get_labels

MAX_CATEGORY_COMBINATIONS = 4096
MAX_CELL_INDEX = 1e15  # fits a 64-bit integer
MAX_DENSE_ENTRIES = 100_000  # building a sparse array costs more than filling this many entries
TILE_SCALE = 0.3  # many tiles overlap, and each is a discontinuity in the value


@dataclass(frozen=True)
class Tiles(BuiltinDictionary):
    """Tile coding of small groups of relevant features, at several resolutions. Only visited tiles get atoms.

    n_tiles: the maximum number of atoms at 2,000 transitions. Tiles with the largest total residual come first.
    n_groups: the number of groups of features that are drawn, each with one of `widths`.
    n_tilings: the number of tilings of each group, offset by 1, 3, 5, ... steps along its features.
    widths: tile widths, in standard deviations of the data.
    max_inputs: the maximum number of features in a group.
    """

    n_tiles: int = 500
    n_groups: int = 9
    n_tilings: int = 8
    widths: tuple[float, ...] = (0.7, 1.4, 2.8)
    max_inputs: int = 4

    def __post_init__(self) -> None:
        validate_sizes(self, "n_tiles", "n_groups", "n_tilings", "widths", "max_inputs")

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        scaler = sample.inputs
        columns = np.zeros((self.n_groups, self.n_tilings, self.max_inputs), np.int64)
        inverse_widths, offsets = np.zeros((2, *columns.shape))
        for index, group in enumerate(scaler.draw_groups(self.n_groups, self.max_inputs, rng)):
            widths = self.widths[index % len(self.widths)] * scaler.scale[group] * scaler.relative_widths[group]
            displacements = np.outer(np.arange(self.n_tilings), 2 * np.arange(len(group)) + 1) / self.n_tilings
            is_categorical = ~np.isnan(scaler.category_codes[group])
            columns[index, :, : len(group)] = scaler.columns[group]
            inverse_widths[index, :, : len(group)] = np.where(is_categorical, 1.0, 1 / widths)
            offsets[index, :, : len(group)] = np.where(
                is_categorical, 0.5, displacements + rng.random(len(group)) - scaler.centre[group] / widths
            )
        grid = TilingGrid(*(array.reshape(-1, self.max_inputs) for array in (columns, inverse_widths, offsets)))
        squared_residuals = sample.residuals**2
        priorities = 1 + squared_residuals / (squared_residuals.mean() or 1)
        return grid.build_atoms(sample.states, TILE_SCALE, sample.scale_atom_count(self.n_tiles), priorities)


@dataclass(frozen=True)
class Indicators(BuiltinDictionary):
    """One atom for each visited category of each discrete feature, and for each visited combination of them.

    If the observation is one categorical feature, or several with at most 4,096 combinations, the values are tabular.
    """

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        categorical_columns = np.flatnonzero(sample.category_counts)
        if has_few_combinations(sample.category_counts):
            return build_category_atoms(sample.all_states, categorical_columns)
        if not len(categorical_columns):
            raise ValueError(
                f"Indicators() needs a categorical feature, but all {len(sample.category_counts)} features are "
                "continuous or ordinal: use RBF() or Tiles()."
            )
        relevant_columns = np.intersect1d(categorical_columns, sample.inputs.columns)
        columns = relevant_columns if len(relevant_columns) else categorical_columns
        # One tiling for each feature, and for a few features also one for their combination.
        group_masks = np.eye(len(columns), dtype=bool)
        if 1 < len(columns) <= 12:
            group_masks = np.r_[group_masks, np.ones((1, len(columns)), bool)]
        order = np.argsort(~group_masks, axis=1, kind="stable")[:, : group_masks.sum(axis=1).max()]
        is_used = np.take_along_axis(group_masks, order, axis=1)
        grid = TilingGrid(columns[order], np.where(is_used, 1.0, 0.0), np.where(is_used, 0.5, 0.0))
        return grid.build_atoms(sample.states, 1.0, sample.scale_atom_count(500))


def has_few_combinations(category_counts: np.ndarray) -> bool:
    """Return whether features with `category_counts` (d,) are all categorical, and fit in one table of values."""
    return bool(category_counts.all()) and (
        len(category_counts) == 1 or math.prod(category_counts.tolist()) <= MAX_CATEGORY_COMBINATIONS
    )


@dataclass(frozen=True, eq=False)
class TilingGrid:
    """t tilings of g features. A state's cell is floor(state[columns] * inverse_widths + offsets); all are (t, g)."""

    columns: np.ndarray
    inverse_widths: np.ndarray
    offsets: np.ndarray

    def compute_cells(self, states: np.ndarray) -> np.ndarray:
        """Return the integer cell coordinates (n, t, g) of `states` (n, d) in each tiling."""
        positions = states.take(self.columns, axis=1) * self.inverse_widths
        positions += self.offsets
        return np.floor(positions.clip(-MAX_CELL_INDEX, MAX_CELL_INDEX, out=positions), out=positions).astype(np.int64)

    def hash_cells(self, tiling_indices: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return a 64-bit key (...) for each of `cells` (..., g) in the tilings `tiling_indices` (...)."""
        return cells @ self.hash_multipliers + tiling_indices

    @cached_property
    def hash_multipliers(self) -> np.ndarray:
        """(g,) the odd multipliers of `hash_cells`."""
        return np.bitwise_or(np.random.default_rng(0).integers(2**60, 2**63, size=self.columns.shape[1:]), 1)

    def find_key_indices(self, sorted_keys: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return the index (n, t) in `sorted_keys` (m,) of the cell of `states` (n, d) in each tiling, or -1."""
        query_keys = self.hash_cells(np.arange(len(self.columns)), self.compute_cells(states))
        indices = sorted_keys[:-1].searchsorted(query_keys)
        return np.where(sorted_keys[indices] == query_keys, indices, -1)

    def build_atoms(
        self, states: np.ndarray, scale: float, max_atoms: int, priorities: np.ndarray | None = None
    ) -> CellAtoms:
        """Return indicators, times `scale`, of at most `max_atoms` cells that contain `states` (n, d).

        Cells are ranked by the sum of their states' `priorities` (n,), or by their number of states.
        """
        tiling_count = len(self.columns)
        cells = self.compute_cells(states)
        _, first_indices, cell_ids = np.unique(
            self.hash_cells(np.arange(tiling_count), cells).ravel(), return_index=True, return_inverse=True
        )
        totals = np.bincount(cell_ids, None if priorities is None else np.repeat(priorities, tiling_count))
        top_indices = np.sort(first_indices[np.argsort(-totals, kind="stable")[:max_atoms]])
        return CellAtoms(self, top_indices % tiling_count, cells.reshape(-1, cells.shape[2])[top_indices], scale)


@dataclass(frozen=True, eq=False)
class CellAtoms(Atoms):
    """Atom i is `scale` in the cell `cells[i]` of the tiling `tiling_indices[i]` of `grid`, and 0 elsewhere."""

    grid: TilingGrid
    tiling_indices: np.ndarray  # (m,)
    cells: np.ndarray  # (m, g)
    scale: float

    def __len__(self) -> int:
        return len(self.tiling_indices)

    def find_atom_indices(self, states: np.ndarray) -> np.ndarray:
        """Return the index (n, t) of the atom that contains each of `states` (n, d) in each tiling, or -1."""
        sorted_keys, atom_indices = self._lookup_table
        return atom_indices[self.grid.find_key_indices(sorted_keys, states)]

    @cached_property
    def _lookup_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells' sorted keys (m,), and their atom indices (m + 1,), with a final -1 for a missing key."""
        keys = self.grid.hash_cells(self.tiling_indices, self.cells)
        order = keys.argsort()
        return keys[order], np.append(order, -1)

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        return _build_indicator_matrix(self.find_atom_indices(states), len(self), self.scale, dtype)

    def select(self, indices: np.ndarray) -> Atoms:
        used_tilings, tiling_indices = np.unique(self.tiling_indices[indices], return_inverse=True)
        grid = TilingGrid(
            self.grid.columns[used_tilings], self.grid.inverse_widths[used_tilings], self.grid.offsets[used_tilings]
        )
        return CellAtoms(grid, tiling_indices, self.cells[indices], self.scale)

    def describe(self, index: int, names: Sequence[str]) -> str:
        tiling = self.tiling_indices[index]
        conditions = []
        for column, inverse_width, offset, cell in zip(
            self.grid.columns[tiling],
            self.grid.inverse_widths[tiling],
            self.grid.offsets[tiling],
            self.cells[index],
            strict=True,
        ):
            if (inverse_width, offset) == (1.0, 0.5):
                conditions.append(f"{names[column]} is {format_code(names, column, cell)}")
            elif inverse_width and (labels := get_labels(names, column)):
                codes = np.flatnonzero(np.floor(np.arange(len(labels)) * inverse_width + offset) == cell)
                conditions.append(f"{names[column]} is {' or '.join(str(labels[code]) for code in codes.tolist())}")
            elif inverse_width:
                low, high = (
                    format_rounded((edge - offset) / inverse_width, 1 / inverse_width) for edge in (cell, cell + 1)
                )
                conditions.append(f"{low} <= {names[column]} < {high}")
        return " and ".join(conditions)


def _build_indicator_matrix(atom_indices: np.ndarray, atom_count: int, scale: float, dtype: DTypeLike) -> Matrix:
    """Return a matrix (n, atom_count) with `scale` at each row's `atom_indices` (n, t), where -1 means no atom."""
    is_found = atom_indices >= 0
    shape = (len(atom_indices), atom_count)
    if (
        math.prod(shape) <= MAX_DENSE_ENTRIES
        or is_found.mean() * atom_indices.shape[1] > MAX_SPARSE_DENSITY * atom_count
    ):
        values = np.zeros(shape, dtype)
        values[is_found.nonzero()[0], atom_indices[is_found]] = scale
        return values
    row_offsets = np.r_[0, is_found.sum(axis=1).cumsum()]
    return sparse.csr_array((np.full(row_offsets[-1], scale, dtype), atom_indices[is_found], row_offsets), shape)


def build_category_atoms(states: np.ndarray, columns: np.ndarray) -> CellAtoms:
    """Return one atom for each combination of the categories in `columns` that occurs in `states` (n, d)."""
    grid = TilingGrid(columns[None], np.ones((1, len(columns))), np.full((1, len(columns)), 0.5))
    return grid.build_atoms(states, 1.0, MAX_DICTIONARY_ATOMS)


@dataclass(frozen=True, eq=False)
class StateAtoms(Atoms):
    """One indicator for each visited state.

    grid: one tiling that is fine enough to separate all visited states.
    keys: (m,) the sorted hashes of their cells. The states themselves are not stored.
    """

    grid: TilingGrid
    keys: np.ndarray

    @classmethod
    def from_states(cls, states: np.ndarray, columns: np.ndarray) -> StateAtoms:
        """Return one atom for each distinct value of the features `columns` in `states` (n, d)."""
        inverse_widths, offsets = np.zeros((2, len(columns)))
        for index, column in enumerate(columns):
            values = np.unique(states[:, column]).astype(float)
            inverse_widths[index] = 2 / np.diff(values).min() if len(values) > 1 else 0.0
            # Centres the values in their cells, so that rounding changes no state's cell.
            offsets[index] = (0.5 - values[0] * inverse_widths[index]) % 1
        grid = TilingGrid(columns[None], inverse_widths[None], offsets[None])
        return cls(grid, np.unique(grid.hash_cells(np.zeros(1, int), grid.compute_cells(states))))

    def __len__(self) -> int:
        return len(self.keys)

    def find_atom_indices(self, states: np.ndarray) -> np.ndarray:
        """Return the index (n, 1) of the atom of each of `states` (n, d), or -1."""
        return self.grid.find_key_indices(self.keys, states)

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        return _build_indicator_matrix(self.find_atom_indices(states), len(self), 1.0, dtype)

    def select(self, indices: np.ndarray) -> Atoms:
        return replace(self, keys=self.keys[indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        return f"in one recurring state (atom {index})"
