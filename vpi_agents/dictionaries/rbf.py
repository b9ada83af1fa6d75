"""Radial basis functions centred among the visited states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .base import Atoms, BuiltinDictionary, Sample, ScaledAtoms, validate_sizes
from .centres import build_distance_form, select_covering_centres

KERNELS = ("matern", "gaussian")
MAX_KERNEL_EXPONENT = 40.0  # a larger one would give denormal values, which slow every later product


@dataclass(frozen=True)
class RBF(BuiltinDictionary):
    """Radial basis functions. Half of the centres cover the visited region, and half follow the density of the data.

    n_centres: the number of atoms at 2,000 transitions.
    widths: length scales, in standard deviations of the data. Each atom draws one.
    kernel: "matern" (3/2), which fits non-smooth values, or "gaussian".
    """

    n_centres: int = 220
    widths: tuple[float, ...] = (0.27, 0.54, 1.0)
    kernel: str = "matern"

    def __post_init__(self) -> None:
        validate_sizes(self, "n_centres", "widths")
        if self.kernel not in KERNELS:
            raise ValueError(f"Unknown kernel {self.kernel!r}: use {' or '.join(KERNELS)}.")

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        atom_count = min(sample.scale_atom_count(self.n_centres), max(len(sample.states), self.n_centres))
        centres = select_covering_centres(sample.metric_scaler, sample.states, atom_count)
        return RadialAtoms(sample.metric_scaler, centres, rng.choice(self.widths, atom_count), self.kernel)


@dataclass(frozen=True, eq=False)
class RadialAtoms(ScaledAtoms):
    """The `kernel` at each of `centres` (m, k), with `widths` (m,). Both are in weighted coordinates."""

    centres: np.ndarray
    widths: np.ndarray
    kernel: str

    def __len__(self) -> int:
        return len(self.widths)

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        squared_radii = np.concatenate([points, points * points], axis=1).dot(self._forms_by_dtype[points.dtype])
        np.abs(squared_radii, out=squared_radii)  # rounding can give a small negative value
        if self.kernel == "gaussian":
            return np.exp(-np.minimum(squared_radii / 6, MAX_KERNEL_EXPONENT))
        # The Matérn 3/2 kernel (1 + r) / exp(r), computed in the buffer of r.
        radii = np.sqrt(squared_radii, out=squared_radii)
        np.minimum(radii, MAX_KERNEL_EXPONENT, out=radii)
        exponentials = np.exp(radii)
        radii += 1
        return np.divide(radii, exponentials, out=radii)

    @cached_property
    def quadratic_form(self) -> np.ndarray:
        """(2k + 2, m), which maps [points, points^2] to 3 * (weighted distance from each centre / width)^2."""
        return build_distance_form(self.scaler, self.centres) * (3 / self.widths**2)

    @cached_property
    def _forms_by_dtype(self) -> dict[np.dtype, np.ndarray]:
        return {np.dtype(dtype): self.quadratic_form.astype(dtype) for dtype in (np.float32, np.float64)}

    def select(self, indices: np.ndarray) -> Atoms:
        return replace(self, centres=self.centres[indices], widths=self.widths[indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        intervals: list[str] = []
        centre, weights = self.scaler.invert_transform(self.centres[index])
        for coordinate in np.argsort(-weights)[:4]:
            radius = self.widths[index] * self.scaler.scale[coordinate] / weights[coordinate]
            if intervals and radius > 4 * self.scaler.scale[coordinate]:
                break  # the atom is nearly constant along this feature and the remaining ones
            intervals.append(self.scaler.format_interval(coordinate, names, centre[coordinate], radius))
        return "near " + ", ".join(intervals)
