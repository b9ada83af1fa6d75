"""Detects states that are far from the training data, from a summary that contains no training state."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..dictionaries.centres import build_distance_form, select_covering_centres
from ..dictionaries.scaling import FeatureScaler, ProjectedFeatureScaler, RobustMoments

OOD_CENTRE_COUNT = 100
# The fraction of the training states below all lower bounds together, above all upper bounds together, and beyond the
# distance threshold.
OUTLIER_FRACTION = 0.002
TAIL_CUTOFF_Z_SCORE = 4.5  # standard deviations from the mean at which a heavy tail is cut off
MAX_TAIL_FRACTION = 0.02  # the largest fraction of the training states that this cutoff may exclude
DISTANCE_THRESHOLD_FACTOR = 2.0  # on the squared distance: consecutive training states are closer than new states are
MIN_WHITENING_SCALE = 0.1  # the lower bound on the standard deviation along a principal axis, in standardised units
MAX_WHITENED_COORDINATES = 64  # the distance uses only this many of the most relevant coordinates


@dataclass(frozen=True, eq=False)
class OutOfDistributionDetector:
    """Flags a state if a feature is out of range, or if its Mahalanobis distance to every centre is too large.

    low, high: (d,) the range of each feature, infinite for a feature that is not checked.
    scaler: maps states to k whitened coordinates, so that a state that breaks a correlation is distant.
    centres: (m, k). Like RBF centres, they reveal only which cell of a coarse lattice contained a training state.
    squared_distance_threshold: the largest in-distribution squared distance to the nearest centre.
    reward_moments: the mean and scale of the training rewards, to which those of a later dataset are compared.
    """

    low: np.ndarray
    high: np.ndarray
    scaler: ProjectedFeatureScaler
    centres: np.ndarray
    squared_distance_threshold: float
    reward_moments: RobustMoments

    @classmethod
    def fit(
        cls,
        states: np.ndarray,
        rewards: np.ndarray,
        category_counts: np.ndarray,
        moments: RobustMoments,
        relevance: np.ndarray,
    ) -> OutOfDistributionDetector:
        """Return a detector for the shuffled training `states` (n, d) and their `rewards` (n,).

        category_counts: (d,) the number of categories of each feature, or 0 for a continuous feature.
        moments: the mean and scale of each feature.
        relevance: (d,) each feature's weight. Only features that have a positive weight or are constant are checked.
        """
        relevance = relevance * moments.is_varying
        is_relevant_continuous = (relevance > 0) & (category_counts == 0)
        bounds = np.tile(moments.centre, (2, 1))
        if is_relevant_continuous.any():
            bounds[:, is_relevant_continuous] = _compute_robust_range(states[:, is_relevant_continuous])
        low, high = moments.round_outward(*bounds)
        is_range_checked = is_relevant_continuous | ~moments.is_varying

        # PCA whitening of the most relevant coordinates, each with weight 1.
        full_scaler = FeatureScaler.from_states(states, category_counts, moments, relevance)
        top = full_scaler.get_top_indices(MAX_WHITENED_COORDINATES)
        ones = np.ones(len(top))
        scaler = FeatureScaler(
            full_scaler.columns[top],
            full_scaler.category_codes[top],
            full_scaler.centre[top],
            full_scaler.scale[top],
            ones,
        )
        points = scaler.transform_states(states)
        variances, principal_axes = np.linalg.eigh(points.T @ points / len(points))
        whitening = principal_axes / np.sqrt(np.maximum(variances, MIN_WHITENING_SCALE**2))
        identity_scaler = FeatureScaler(np.arange(len(top)), np.nan * ones, 0 * ones, ones, ones)
        detector = cls(
            low=np.where(is_range_checked, low, -np.inf),
            high=np.where(is_range_checked, high, np.inf),
            scaler=ProjectedFeatureScaler(
                scaler.columns, scaler.category_codes, scaler.centre, scaler.scale, ones, whitening
            ),
            centres=select_covering_centres(identity_scaler, points @ whitening, min(OOD_CENTRE_COUNT, len(states))),
            squared_distance_threshold=0.0,
            reward_moments=RobustMoments.from_states(rewards[:, None]),
        )
        distance_quantile = np.quantile(detector.compute_squared_distances(states).min(axis=1), 1 - OUTLIER_FRACTION)
        return replace(detector, squared_distance_threshold=DISTANCE_THRESHOLD_FACTOR * float(distance_quantile))

    def detect_outliers(self, states: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the `states` (n, d) that are out of distribution."""
        is_distant = self.compute_squared_distances(states).min(axis=1) > self.squared_distance_threshold
        return self._is_out_of_range(states).any(axis=1) | is_distant

    def find_outlying_features(self, states: np.ndarray) -> np.ndarray:
        """Return a mask (n, d) of the features that make each of `states` (n, d) out of distribution.

        These are the features that are out of range. If there are none and the state exceeds the distance threshold,
        they are those whose contribution to the squared distance is at least a quarter of the largest.
        """
        distances = self.compute_squared_distances(states)
        offsets = self.scaler.transform_states(states) - self.centres[distances.argmin(axis=1)]
        coordinate_contributions = (offsets @ np.linalg.inv(self.scaler.projection_matrix)) * (
            offsets @ self.scaler.projection_matrix.T
        )
        contributions = np.zeros(states.shape)
        np.add.at(contributions.T, self.scaler.columns, coordinate_contributions.T)
        is_distant = distances.min(axis=1, keepdims=True) > self.squared_distance_threshold
        is_main_contributor = contributions >= contributions.max(axis=1, keepdims=True) / 4
        is_out_of_range = self._is_out_of_range(states)
        return np.where(is_out_of_range.any(axis=1, keepdims=True), is_out_of_range, is_distant & is_main_contributor)

    @cached_property
    def quadratic_form(self) -> np.ndarray:
        """The matrix (2k + 2, m) that maps standardised points and their squares to squared distances."""
        return build_distance_form(self.scaler, self.centres)

    def compute_squared_distances(self, states: np.ndarray) -> np.ndarray:
        """Return the squared whitened distance (n, m) from each of `states` (n, d) to each centre."""
        points = self.scaler.standardize_states(states)
        return np.concatenate([points, points * points], axis=1).dot(self.quadratic_form)

    def _is_out_of_range(self, states: np.ndarray) -> np.ndarray:
        return (states < self.low) | (states > self.high)


def _compute_robust_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper bounds (k,) that contain nearly all rows of `values` (n, k)."""
    tail = OUTLIER_FRACTION / values.shape[1]
    outer_low, inner_low, inner_high, outer_high = np.quantile(
        values, [tail, MAX_TAIL_FRACTION, 1 - MAX_TAIL_FRACTION, 1 - tail], axis=0
    )
    low, high = values.mean(axis=0) + np.outer([-TAIL_CUTOFF_Z_SCORE, TAIL_CUTOFF_Z_SCORE], values.std(axis=0))
    return np.clip(low, outer_low, inner_low), np.clip(high, inner_high, outer_high)
