"""Polynomial and sigmoid atoms, which model the global shape of a value function outside the support of local atoms."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from .base import Atoms, ScaledAtoms
from .centres import draw_quantized_centres
from .scaling import FeatureScaler

MAX_QUADRATIC_FEATURES = 8
SIGMOID_SCALE = 0.5


@dataclass(frozen=True)
class DegreeScales:
    """The scale of the polynomial atoms of each degree. A smaller scale is a stronger ridge, and 0 omits the degree."""

    constant: float
    linear: float
    quadratic: float


@dataclass(frozen=True, eq=False)
class PolynomialAtoms(ScaledAtoms):
    """Atom i is `scales[i] * point[first_indices[i]] * point[second_indices[i]]`, where `point[k]` is 1."""

    first_indices: np.ndarray
    second_indices: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_scaler(cls, scaler: FeatureScaler, degree_scales: DegreeScales) -> PolynomialAtoms:
        """Return the monomials of degree 0 to 2 in the coordinates of `scaler`, scaled by `degree_scales`.

        Only the MAX_QUADRATIC_FEATURES most relevant coordinates have quadratic terms.
        """
        constant_index = len(scaler)
        top_indices = np.argsort(-scaler.relevance)[:MAX_QUADRATIC_FEATURES]
        pair_rows, pair_columns = np.triu_indices(len(top_indices))
        first = np.r_[np.arange(constant_index + 1), top_indices[pair_rows]]
        second = np.r_[np.full(constant_index + 1, constant_index), top_indices[pair_columns]]
        weights = np.append(scaler.feature_weights, 1.0)
        degrees = np.count_nonzero([first < constant_index, second < constant_index], axis=0)
        scales = np.array(astuple(degree_scales))[degrees]
        is_used = scales > 0
        return cls(scaler, first[is_used], second[is_used], (scales * weights[first] * weights[second])[is_used])

    def __len__(self) -> int:
        return len(self.scales)

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        values = points.take(self.first_indices, axis=1)
        values *= points.take(self.second_indices, axis=1)
        values *= self.scales[None]  # equal shapes skip broadcasting, which halves the cost for one state
        return values

    def select(self, indices: np.ndarray) -> Atoms:
        return type(self)(self.scaler, self.first_indices[indices], self.second_indices[indices], self.scales[indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        coordinates = [i for i in (self.first_indices[index], self.second_indices[index]) if i < len(self.scaler)]
        factors = [self.scaler.format_centred_coordinate(coordinate, names) for coordinate in coordinates]
        return "in proportion to " + " * ".join(factors) if factors else "a constant"


@dataclass(frozen=True, eq=False)
class SigmoidAtoms(ScaledAtoms):
    """Sigmoids of the signed distances from m hyperplanes."""

    normals: np.ndarray  # (k + 1, m); the last row holds the offsets

    @classmethod
    def from_states(
        cls, scaler: FeatureScaler, states: np.ndarray, count: int, rng: np.random.Generator
    ) -> SigmoidAtoms:
        """Return `count` sigmoids in the coordinates of `scaler`, each bisecting two `states` (n, d) that `rng` draws.

        A sigmoid's width is the standard deviation of the states along its normal.
        """
        endpoints = draw_quantized_centres(scaler, states[rng.integers(len(states), size=2 * count)])
        first_points, second_points = np.split(endpoints, 2)
        normals = first_points - second_points
        widths = (scaler.transform_states(states[:500]) @ normals.T).std(axis=0)
        normals /= np.where(widths > 1e-9, widths, np.inf)[:, None]
        offsets = -np.sum(normals * (first_points + second_points) / 2, axis=1)
        return cls(scaler, np.vstack([(normals * scaler.feature_weights).T, offsets]))

    def __len__(self) -> int:
        return self.normals.shape[1]

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        distances = points.dot(self.normals.astype(points.dtype, copy=False))
        return SIGMOID_SCALE * distances / np.sqrt(1 + distances * distances)  # shaped like tanh, which is slow

    def select(self, indices: np.ndarray) -> Atoms:
        return replace(self, normals=self.normals[:, indices])

    def describe(self, index: int, names: Sequence[str]) -> str:
        dominant_coordinate = int(np.abs(self.normals[:-1, index]).argmax())
        return f"a step, mostly along {self.scaler.format_coordinate(dominant_coordinate, names)}"
