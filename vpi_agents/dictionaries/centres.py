"""Selects centres among the states. Models are shared, so a centre reveals only its state's cell in a coarse grid."""

import numpy as np

from .scaling import FeatureScaler

QUANTIZATION_CELL_WIDTH = 0.4  # in standard deviations of each feature


def select_covering_centres(scaler: FeatureScaler, states: np.ndarray, count: int) -> np.ndarray:
    """Return `count` centres (count, k) among the shuffled `states` (n, d), in the weighted coordinates of `scaler`.

    The first half is a random sample, and the second half is chosen by farthest-point sampling.
    """
    left_factor, right_factor = _factorize_squared_distances(scaler.transform_states(states))
    min_squared_distances = np.full(len(states), np.inf, np.float32)
    state_indices = np.arange(count) % len(states)
    for index in range(count // 2, count - 1):
        np.minimum(min_squared_distances, left_factor[state_indices[index]] @ right_factor, out=min_squared_distances)
        state_indices[index + 1] = min_squared_distances.argmax()
    return draw_quantized_centres(scaler, states[state_indices])


def draw_quantized_centres(scaler: FeatureScaler, states: np.ndarray) -> np.ndarray:
    """Return a random point (m, k) in the cell of each of `states` (m, d), in the weighted coordinates of `scaler`.

    Categorical coordinates are unchanged. The offset within the cell is independent of the state, whereas noise that
    is added to the state itself could be averaged out.
    """
    points = scaler.standardize_states(states)[:, :-1]
    cell_offsets = np.random.default_rng(0).random(points.shape)
    quantized_points = QUANTIZATION_CELL_WIDTH * (np.floor(points / QUANTIZATION_CELL_WIDTH) + cell_offsets)
    return np.where(np.isnan(scaler.category_codes), quantized_points, points) * scaler.feature_weights


def build_distance_form(scaler: FeatureScaler, centres: np.ndarray) -> np.ndarray:
    """Return the matrix (2k + 2, m) that maps [points, points^2] to the squared distances from `centres` (m, k).

    The points are standardized by `scaler`, and `centres` and the distances are in its weighted coordinates.
    """
    feature_weights = scaler.feature_weights[:, None]
    linear_terms = -2 * feature_weights * centres.T
    constant_terms = (centres**2).sum(axis=1)
    quadratic_terms = np.repeat(feature_weights**2, len(centres), axis=1)
    return np.vstack([linear_terms, constant_terms, quadratic_terms, np.zeros(len(centres))])


def _factorize_squared_distances(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return factors (n, k + 2) and (k + 2, n) of the matrix of squared distances between `points` (n, k)."""
    squared_norms = np.einsum("ij,ij->i", points, points)
    ones = np.ones(len(points))
    left_factor = np.column_stack([points, squared_norms, ones])
    right_factor = np.vstack([-2 * points.T, ones, squared_norms])
    return left_factor.astype(np.float32), right_factor.astype(np.float32)


def compute_knn_distances(points: np.ndarray, reference_points: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return the mean distance (n,) from `points` (n, k) to their `neighbour_count` nearest `reference_points`."""
    squared_distances = _factorize_squared_distances(points)[0] @ _factorize_squared_distances(reference_points)[1]
    count = min(neighbour_count, len(reference_points))
    return np.sqrt(np.abs(np.partition(squared_distances, count - 1, axis=1)[:, :count])).mean(axis=1, dtype=float)
