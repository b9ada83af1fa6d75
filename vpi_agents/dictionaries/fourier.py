"""Random Fourier features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .base import Atoms, BuiltinDictionary, Sample, ScaledAtoms, validate_sizes

FOURIER_SCALE = 0.2  # a cosine has global support, so its scale is smaller than that of a local atom


@dataclass(frozen=True)
class Fourier(BuiltinDictionary):
    """Cosines in random directions of the relevant features, with random phases.

    n_atoms: the number of atoms at 2,000 transitions.
    widths: length scales, in standard deviations of the data.
    """

    n_atoms: int = 150
    widths: tuple[float, ...] = (0.3, 0.6, 1.5)

    def __post_init__(self) -> None:
        validate_sizes(self, "n_atoms", "widths")

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        atom_count = sample.scale_atom_count(self.n_atoms)
        frequencies = rng.standard_normal((len(sample.inputs), atom_count)) / rng.choice(self.widths, atom_count)
        phases = rng.uniform(0, 2 * np.pi, atom_count)
        return FourierAtoms(sample.inputs, np.vstack([frequencies * sample.inputs.feature_weights[:, None], phases]))


@dataclass(frozen=True, eq=False)
class FourierAtoms(ScaledAtoms):
    """Cosines of m affine functions of the standardized coordinates."""

    frequencies: np.ndarray  # (k + 1, m); the last row holds the phases

    def __len__(self) -> int:
        return self.frequencies.shape[1]

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        return FOURIER_SCALE * np.cos(points @ self.frequencies.astype(points.dtype, copy=False))

    def select(self, indices: np.ndarray) -> Atoms:
        return replace(self, frequencies=self.frequencies[:, indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        magnitudes = np.abs(self.frequencies[:-1, index])
        dominant_coordinate = int(magnitudes.argmax())
        period = 2 * np.pi * self.scaler.scale[dominant_coordinate] / magnitudes[dominant_coordinate]
        unit = " categories" if self.scaler.has_ordinal_labels(dominant_coordinate, names) else ""
        name = self.scaler.format_coordinate(dominant_coordinate, names)
        return f"wave, mostly along {name}, with period {period:.3g}{unit}"
