"""Standardizes raw states, with statistics that are estimated from the data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

MAX_Z_SCORE = 12.0  # standardized values are clipped to this magnitude
MAX_ONE_HOT_CATEGORIES = 64  # a feature's most frequent categories get coordinates; the others get indicator atoms only
COLUMN_BLOCK_SIZE = 64
RANGE_ROUNDING_STEP = 0.2  # in standard deviations of each feature


def make_column_blocks(column_count: int) -> list[slice]:
    """Split `column_count` columns into slices, so that work on each fits the CPU cache and avoids a full copy."""
    return [slice(start, start + COLUMN_BLOCK_SIZE) for start in range(0, column_count, COLUMN_BLOCK_SIZE)]


def format_rounded(value: float, scale: float) -> str:
    """Format `value` with the precision of the third significant digit of `scale`."""
    return f"{round(float(value), 3 - math.ceil(math.log10(scale))) + 0.0:.12g}"


class FeatureNames(list[str]):
    """The `names` of the features. `categories` maps the name of a labelled feature to the labels of codes 0, 1, ..."""

    def __init__(self, names: Iterable[str], categories: Mapping[str, Sequence[Any]]) -> None:
        super().__init__(names)
        self.categories = categories


def get_labels(names: Sequence[str], column: int) -> Sequence[Any]:
    """Return the category labels of feature `column`. They are empty if it has none, or if `names` is a plain list."""
    return names.categories.get(names[column], ()) if isinstance(names, FeatureNames) else ()


def format_code(names: Sequence[str], column: int, code: float) -> str:
    """Return the label that `names` has for the category of `column` nearest to `code`, or else the rounded code."""
    labels = get_labels(names, column)
    return str(labels[min(max(round(code), 0), len(labels) - 1)] if labels else round(code))


@dataclass(frozen=True, eq=False)
class RobustMoments:
    """Each feature's `centre` (d,) and `scale` (d,), winsorized where tails are heavy. A constant has scale 0."""

    centre: np.ndarray
    scale: np.ndarray

    @property
    def is_varying(self) -> np.ndarray:
        """(d,) whether each feature takes more than one value."""
        return self.scale > 0

    def round_outward(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the range from `low` (d,) to `high` (d,), widened slightly so that its limits reveal no data value."""
        step = RANGE_ROUNDING_STEP * np.where(self.is_varying, self.scale, 1.0)
        return (
            self.centre + step * np.floor((low - self.centre) / step - 0.5),
            self.centre + step * np.ceil((high - self.centre) / step + 0.5),
        )

    @classmethod
    def from_states(cls, states: np.ndarray) -> RobustMoments:
        """Estimate the mean and the standard deviation of each feature of `states` (n, d).

        Where winsorizing 2% of each tail more than halves the standard deviation, the winsorized mean and twice the
        winsorized standard deviation are used.
        """
        if states.shape[1] > COLUMN_BLOCK_SIZE:
            blocks = [cls.from_states(states[:, columns]) for columns in make_column_blocks(states.shape[1])]
            return cls(
                np.concatenate([block.centre for block in blocks]), np.concatenate([block.scale for block in blocks])
            )
        sorted_values = np.sort(states, axis=0).astype(float)
        tail_count = len(sorted_values) // 50
        winsorized = np.clip(sorted_values, sorted_values[tail_count], sorted_values[-1 - tail_count])
        winsorized_scale = winsorized.std(axis=0)
        scale = sorted_values.std(axis=0)
        is_heavy_tailed = (scale > 2 * winsorized_scale) & (winsorized[0] < winsorized[-1])
        centre = np.where(is_heavy_tailed, winsorized.mean(axis=0), sorted_values.mean(axis=0))
        scale = np.where(is_heavy_tailed, 2 * winsorized_scale, scale)
        return cls(centre, np.where(sorted_values[0] < sorted_values[-1], scale, 0.0))


class PaddedParameters(NamedTuple):
    """The parameters of k coordinates and of a last one that is always 1. `columns` is (k + 1,), others (1, k + 1)."""

    columns: np.ndarray
    category_codes: np.ndarray
    centre: np.ndarray
    inverse_scale: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """Maps raw states to k coordinates by one-hot encoding, standardizing and clipping. All fields are (k,).

    columns: the feature that each coordinate reads.
    category_codes: the category that a one-hot coordinate indicates, or NaN for a continuous coordinate.
    centre, scale: each coordinate's mean and standard deviation.
    relevance: each coordinate's fraction of the squared distance between two states.

    The methods that format a `coordinate` take its index, and the `names` of the d features.
    """

    columns: np.ndarray
    category_codes: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    relevance: np.ndarray

    @classmethod
    def from_states(
        cls, states: np.ndarray, category_counts: np.ndarray, moments: RobustMoments, relevance: np.ndarray
    ) -> FeatureScaler:
        """Return a scaler for the features whose `relevance` (d,) is not 0.

        states: (n, d) the data from which category frequencies are estimated.
        category_counts: (d,) each feature's number of categories, or 0 for a continuous feature.
        moments: the centres and scales of the continuous features.
        """
        records: list[tuple] = []
        for column in np.flatnonzero(relevance):
            if category_counts[column]:
                codes, counts = np.unique(states[:, column], return_counts=True)
                for index in np.argsort(-counts, kind="stable")[:MAX_ONE_HOT_CATEGORIES]:
                    records.append((column, codes[index], counts[index] / len(states), 0.5, relevance[column] / 2))
            else:
                records.append((column, np.nan, moments.centre[column], moments.scale[column], relevance[column]))
        columns, *parameters = np.array(records or [(0, np.nan, moments.centre[0], 1.0, 1.0)], np.float64).T.copy()
        return cls(columns.astype(np.int64), *parameters)

    def __len__(self) -> int:
        return len(self.columns)

    def standardize_states(self, states: np.ndarray) -> np.ndarray:
        """Return the coordinates (n, k + 1) of `states` (n, d). The last is 1, so that an affine map is one product."""
        columns, category_codes, centre, inverse_scale, low, high = self.padded_parameters
        values = states.take(columns, axis=1).astype(float, copy=False)
        if self.has_categories:
            values = np.where(np.isnan(category_codes), values, values == category_codes)
        values -= centre
        values *= inverse_scale
        return np.minimum(np.maximum(values, low, out=values), high, out=values)

    def transform_states(self, states: np.ndarray) -> np.ndarray:
        """Return the weighted coordinates (n, k) of `states` (n, d), which have a norm of about 1."""
        return self.standardize_states(states)[:, :-1] * self.feature_weights

    def get_top_indices(self, count: int | None = None) -> np.ndarray:
        """Return the indices of the `count` most relevant coordinates, or of all, in descending order."""
        return np.argsort(-self.relevance, kind="stable")[:count]

    def is_equivalent(self, other: FeatureScaler) -> bool:
        """Return whether `other` gives the same standardized coordinates."""
        return type(self) is type(other) and all(
            np.array_equal(parameter, other_parameter, equal_nan=True)
            for parameter, other_parameter in zip(self.padded_parameters, other.padded_parameters, strict=True)
        )

    @cached_property
    def padded_parameters(self) -> PaddedParameters:
        """The parameters of `standardize_states`."""
        return PaddedParameters(
            columns=np.append(self.columns, 0),
            category_codes=np.append(self.category_codes, np.nan)[None],
            centre=np.append(self.centre, 0)[None],
            inverse_scale=np.append(1 / self.scale, 0)[None],
            low=np.append(np.full(len(self), -MAX_Z_SCORE), 1)[None],
            high=np.append(np.full(len(self), MAX_Z_SCORE), 1)[None],
        )

    def draw_groups(self, count: int, max_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw `count` groups of 1 to `max_size` distinct coordinates with `rng`, in proportion to their relevance.

        Most groups have several coordinates, since features interact.
        """
        sizes = np.minimum(rng.integers(1, max_size + 1, (2, count)).max(axis=0), len(self))
        # Weighted sampling without replacement, by sorting exponential keys (Efraimidis and Spirakis).
        permutations = np.argsort(rng.exponential(size=(count, len(self))) / self.relevance, axis=1)
        return [permutation[:size] for permutation, size in zip(permutations, sizes, strict=True)]

    @cached_property
    def relative_widths(self) -> np.ndarray:
        """(k,) how much coarser than the most relevant coordinate each coordinate's resolution may be."""
        return np.minimum(self.feature_weights.max() / self.feature_weights, 8.0)

    @cached_property
    def feature_weights(self) -> np.ndarray:
        """(k,) the factors from standardized to weighted coordinates."""
        return np.sqrt(self.relevance)

    @cached_property
    def has_categories(self) -> bool:
        """Whether any coordinate is one-hot."""
        return not np.isnan(self.category_codes).all()

    def format_coordinate(self, coordinate: int, names: Sequence[str]) -> str:
        """Return the name of `coordinate`, with its category if it is one-hot."""
        name = names[self.columns[coordinate]]
        code = self.category_codes[coordinate]
        return name if np.isnan(code) else f"[{name} is {format_code(names, self.columns[coordinate], code)}]"

    def has_ordinal_labels(self, coordinate: int, names: Sequence[str]) -> bool:
        """Return whether `coordinate` treats the codes of categories that `names` labels as an ordinal value."""
        return bool(np.isnan(self.category_codes[coordinate]) and get_labels(names, self.columns[coordinate]))

    def format_interval(self, coordinate: int, names: Sequence[str], z_score: float, radius: float) -> str:
        """Return "name = centre ± radius" for the feature of `coordinate`, ignoring any projection.

        z_score: the interval's centre, standardized.
        radius: its half-width, in raw units.
        """
        name = FeatureScaler.format_coordinate(self, coordinate, names)
        centre = float(self.centre[coordinate] + z_score * self.scale[coordinate])
        if self.has_ordinal_labels(coordinate, names):
            return f"{name} = {format_code(names, self.columns[coordinate], centre)} ± {radius:.2g} categories"
        return f"{name} = {format_rounded(centre, radius)} ± {format_rounded(radius, radius)}"

    def format_centred_coordinate(self, coordinate: int, names: Sequence[str]) -> str:
        """Return an expression for `coordinate` minus its centre, in raw units."""
        name = self.format_coordinate(coordinate, names)
        centre = self.centre[coordinate]
        if self.has_ordinal_labels(coordinate, names):
            return f"(categories after {name} = {format_code(names, self.columns[coordinate], centre)})"
        return f"({name} {'+' if centre < 0 else '-'} {format_rounded(abs(centre), self.scale[coordinate])})"

    def invert_transform(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized features (k,) of a weighted `point` (k,), and the length (k,) of a unit of each."""
        return point / self.feature_weights, self.feature_weights


@dataclass(frozen=True, eq=False)
class ProjectedFeatureScaler(FeatureScaler):
    """A scaler for a Mahalanobis metric.

    projection_matrix: (k, k) maps the standardized features to the coordinates, each with a standard deviation of 1.
    relevance: applies to the projected coordinates.
    """

    projection_matrix: np.ndarray

    def standardize_states(self, states: np.ndarray) -> np.ndarray:
        return super().standardize_states(states).dot(self.padded_projection)

    @cached_property
    def padded_projection(self) -> np.ndarray:
        """(k + 1, k + 1) `projection_matrix`, extended to preserve the constant coordinate."""
        projection = np.eye(len(self) + 1)
        projection[:-1, :-1] = self.projection_matrix
        return projection

    def is_equivalent(self, other: FeatureScaler) -> bool:
        return (
            isinstance(other, ProjectedFeatureScaler)
            and super().is_equivalent(other)
            and np.array_equal(self.projection_matrix, other.projection_matrix)
        )

    def format_coordinate(self, coordinate: int, names: Sequence[str]) -> str:
        top_indices = np.argsort(-np.abs(self.projection_matrix[:, coordinate]))[:2]
        return f"a blend of {' and '.join(names[column] for column in self.columns[top_indices])}"

    def format_centred_coordinate(self, coordinate: int, names: Sequence[str]) -> str:
        return f"({self.format_coordinate(coordinate, names)})"

    def invert_transform(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.solve(self.projection_matrix.T, point / self.feature_weights), np.sqrt(
            self.compute_metric().diagonal()
        )

    def compute_metric(self) -> np.ndarray:
        """Return the matrix (k, k) of the squared Mahalanobis distance between standardized features."""
        return self.projection_matrix * self.relevance @ self.projection_matrix.T


@dataclass(frozen=True, eq=False)
class FeatureRelevance:
    """The result of feature selection. All fields are (d,).

    importances: how strongly Q depended on each feature, or 0 where that was not measured.
    passed_screening: whether each feature passed the screening tests.
    is_eligible: whether each feature may have a nonzero weight, however small.
    """

    importances: np.ndarray
    passed_screening: np.ndarray
    is_eligible: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> FeatureRelevance:
        """Return equal relevance for the features in the boolean `mask` (d,)."""
        return cls(np.zeros(len(mask)), mask, mask)

    def pad_features(self, feature_count: int) -> FeatureRelevance:
        """Return a copy that is extended to `feature_count` features. The new features have not been screened."""
        padding = (0, feature_count - len(self.importances))
        return FeatureRelevance(
            *(np.pad(values, padding) for values in (self.importances, self.passed_screening, self.is_eligible))
        )
