"""Tensor products of scaling functions and wavelets, truncated to a few features and a small total level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from .base import Atoms, BuiltinDictionary, Sample, ScaledAtoms, validate_sizes

FAMILIES = {"haar": "haar", "linear": "bior2.2", "spline": "bior3.3"} | {f"db{n}": f"db{n}" for n in range(2, 7)}
CASCADE_DEPTH = 12
TABLE_RESOLUTION = 2**CASCADE_DEPTH  # table entries per unit of length
WAVELET_ROW, CONSTANT_ROW = 1, 2  # rows of the lookup table; row 0 is the scaling function
WAVELET_SCALE = 0.4  # many atoms overlap
LEVEL_DECAY = 0.35  # finer atoms have smaller scales, so that the ridge prefers coarse ones
PRIORITIZED_ATOM_FRACTION = 0.3  # of the atoms, whose positions are drawn in proportion to the squared residual


@cache
def tabulate_family(family: str) -> np.ndarray:
    """Return the lookup table (3, entries) of `family`: its scaling function, its wavelet and a constant, of peak 1.

    Entry i > 0 is the value at (i - 1) / TABLE_RESOLUTION. The first and last entries lie outside the support.
    """
    import pywt  # only wavelets need it

    filter_bank = pywt.Wavelet(FAMILIES[family])
    *_, scaling, wavelet, _ = filter_bank.wavefun(level=CASCADE_DEPTH)
    if not filter_bank.orthogonal:
        wavelet = -wavelet  # the sign that the weights of saved models assume
    return np.array([scaling / np.abs(scaling).max(), wavelet / np.abs(wavelet).max(), np.ones(len(scaling))])


@dataclass(frozen=True)
class Wavelets(BuiltinDictionary):
    """A multiresolution family on the relevant features, located at the data, and a third of it at large residuals.

    family: "spline" (quadratic, bior3.3), "linear" (bior2.2), "haar", or Daubechies "db2" to "db6".
    n_atoms: the maximum number of atoms at 2,000 transitions.
    width: the spacing of the scaling functions, in standard deviations of the data.
    max_level: the maximum sum of an atom's levels. Level 0 is the scaling function, level 1 the wavelet of the
        same spacing, and each further level halves the spacing.
    max_inputs: the maximum number of factors in an atom.
    """

    family: str = "spline"
    n_atoms: int = 200
    width: float = 1.3
    max_level: int = 4
    max_inputs: int = 4

    def __post_init__(self) -> None:
        validate_sizes(self, "n_atoms", "width", "max_level", "max_inputs")
        if self.family not in FAMILIES:
            raise ValueError(f"Unknown wavelet family {self.family!r}: use one of {', '.join(FAMILIES)}.")

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        scaler = sample.inputs
        max_atoms = sample.scale_atom_count(self.n_atoms)
        draw_count = 2 * max_atoms  # some draws are duplicates
        coordinates = np.full((draw_count, self.max_inputs), -1)
        for row, group in zip(coordinates, scaler.draw_groups(draw_count, self.max_inputs, rng), strict=True):
            row[: len(group)] = np.sort(group)
        is_used = coordinates >= 0
        total_levels = np.maximum(rng.integers(-self.max_level, self.max_level + 1, draw_count), 0)
        levels = rng.multinomial(total_levels, is_used / is_used.sum(axis=1, keepdims=True))

        # Each fit draws a new origin for the lattice, so that the atoms' knots do not stay at fixed positions.
        spacing = self.width * scaler.relative_widths
        origin = rng.random(len(scaler))
        anchor_states = sample.states[sample.draw_indices(draw_count, PRIORITIZED_ATOM_FRACTION, rng)]
        anchors = scaler.standardize_states(anchor_states)[:, :-1] / spacing + origin
        energy = tabulate_family(self.family)[:CONSTANT_ROW] ** 2
        centroids = energy @ np.arange(energy.shape[1]) / energy.sum(axis=1) / TABLE_RESOLUTION
        positions = np.take_along_axis(anchors, coordinates, axis=1) * _compute_dilation(levels)
        shifts = np.round(positions - centroids[np.minimum(levels, WAVELET_ROW)]).astype(np.int64)

        factors = np.stack([coordinates, levels, np.where(is_used, shifts, 0)], axis=2)
        _, unique_indices = np.unique(factors.reshape(draw_count, -1), axis=0, return_index=True)
        return WaveletAtoms(scaler, self.family, spacing, origin, factors[np.sort(unique_indices)[:max_atoms]])


def _compute_dilation(levels: np.ndarray) -> np.ndarray:
    return 2.0 ** np.maximum(levels - 1, 0)


class FactorLookup(NamedTuple):
    """Locates f distinct factors in the flattened lookup table. All fields but the last are (f,).

    A factor is `scales * table[row_offsets + point[coordinates] * slopes + intercepts]`.
    factor_indices: (g, m) the factors of each atom.
    """

    coordinates: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray
    row_offsets: np.ndarray
    scales: np.ndarray
    factor_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class WaveletAtoms(ScaledAtoms):
    """Products of up to g scaling functions and wavelets of `family`.

    spacing, origin: (k,) the lattice of each standardized coordinate.
    factors: (m, g, 3) the coordinate (-1 for none), level and shift of each factor of each atom.
    """

    family: str
    spacing: np.ndarray
    origin: np.ndarray
    factors: np.ndarray

    def __len__(self) -> int:
        return len(self.factors)

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        table = tabulate_family(self.family)
        lookup = self._factor_lookup
        positions = points.take(lookup.coordinates, axis=1) * lookup.slopes + lookup.intercepts
        table_indices = positions.clip(0, table.shape[1] - 1, out=positions).astype(np.intp) + lookup.row_offsets
        factor_values = (table.take(table_indices) * lookup.scales).astype(points.dtype, copy=False)
        values = WAVELET_SCALE * factor_values.take(lookup.factor_indices[0], axis=1)
        for indices in lookup.factor_indices[1:]:
            values *= factor_values.take(indices, axis=1)
        return values

    @cached_property
    def _factor_lookup(self) -> FactorLookup:
        """Atoms share most of their factors, so each distinct factor is looked up once."""
        unique_factors, factor_indices = np.unique(self.factors.reshape(-1, 3), axis=0, return_inverse=True)
        coordinates, levels, shifts = unique_factors.T
        dilation = _compute_dilation(levels)
        table_rows = np.where(coordinates < 0, CONSTANT_ROW, np.minimum(levels, WAVELET_ROW))
        return FactorLookup(
            coordinates=coordinates,
            slopes=TABLE_RESOLUTION * dilation / self.spacing[coordinates],
            intercepts=TABLE_RESOLUTION * (dilation * self.origin[coordinates] - shifts) + 1,
            row_offsets=table_rows * tabulate_family(self.family).shape[1],
            scales=LEVEL_DECAY**levels,
            factor_indices=factor_indices.reshape(len(self), -1).T.copy(),
        )

    def select(self, indices: np.ndarray) -> Atoms:
        return replace(self, factors=self.factors[indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        descriptions = []
        support_midpoint = tabulate_family(self.family).shape[1] / TABLE_RESOLUTION / 2
        for coordinate, level, shift in self.factors[index]:
            if coordinate >= 0:
                position = (shift + support_midpoint) / _compute_dilation(level) - self.origin[coordinate]
                radius = self.spacing[coordinate] * self.scaler.scale[coordinate] / _compute_dilation(level)
                interval = self.scaler.format_interval(coordinate, names, position * self.spacing[coordinate], radius)
                descriptions.append(f"{'ripple' if level else 'bump'} at {interval}")
        return " times ".join(descriptions)
