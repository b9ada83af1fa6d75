"""Feature screening: z-tests, with a familywise error rate, of which features the transitions tie to the task."""

from functools import partial

import numpy as np
from scipy import fft, sparse

from ...actions import ActionSet
from ...data import Transitions
from ...dictionaries.scaling import MAX_Z_SCORE, RobustMoments, make_column_blocks
from .. import hyperparameters
from .standardization import standardize

FAMILYWISE_ERROR_RATE = 0.01  # about the probability that one screening passes any pure noise feature
TESTS_PER_FEATURE = 50
PAIRED_ACTION_COUNT = 2  # the most frequent actions, whose rewards are also tested on a passed times a new feature
MAX_AUTOCORRELATION_LAG = 100
MAX_PAIRED_FEATURES = 256  # the cost of testing all pairs is their square
MAGNITUDE_DISCOUNT = 0.8  # a feature's absolute value is skewed, so its z-scores have heavier tails

_standardize = partial(standardize, min_scale=1e-6)  # its arguments are scaled already, so less is rounding


def find_monotonic_features(data: Transitions) -> np.ndarray:
    """Return (d,) whether each feature of `data` is monotonic even across resets, so that no value of it recurs."""
    changes = data.next_observations - data.observations
    jumps = np.diff(data.observations[np.r_[True, ~data.has_successor[:-1]]], axis=0)  # between the starts of episodes
    up_counts, down_counts = (jumps > 0).sum(axis=0), (jumps < 0).sum(axis=0)
    # A counter restarts when a run is resumed, so a few jumps may go the other way.
    is_increasing = (changes >= 0).all(axis=0) & (up_counts > 9 * down_counts)
    is_decreasing = (changes <= 0).all(axis=0) & (down_counts > 9 * up_counts)
    return is_increasing | is_decreasing


def screen_features(
    data: Transitions, actions: ActionSet, category_counts: np.ndarray, is_eligible: np.ndarray
) -> np.ndarray:
    """Return (d,) whether each feature that `is_eligible` (d,) passes on `data`, which is in time order.

    A feature passes if actions or passed features predict its innovation, or if it predicts the reward, the reward's
    change, the termination or a passed feature's innovation. Noise does neither, however autocorrelated it is.
    Each round runs the next test only if the cheaper ones pass nothing.
    actions: the action set that encoded `data`.
    category_counts: (d,) each feature's number of categories, or 0 for a continuous feature.
    """
    columns = np.flatnonzero(is_eligible)
    features = _FeatureSeries(data, columns, is_category=category_counts[columns] > 2)
    action_features = _standardize(actions.build_regressors(data.actions, hyperparameters.MAX_MAIN_FEATURES))
    task_outcomes = _compute_task_outcomes(data)
    z_threshold = np.sqrt(2 * np.log(TESTS_PER_FEATURE * max(len(columns), 1) / FAMILYWISE_ERROR_RATE))

    z_scores = np.zeros(len(columns))
    while (z_scores <= z_threshold).any():
        pending = np.flatnonzero(z_scores <= z_threshold)
        passed = np.argsort(-z_scores)[: min(len(columns) - len(pending), hyperparameters.MAX_MAIN_FEATURES)]
        regressors = np.c_[action_features, features.values[:, passed]]

        # Test 1: do the regressors predict the feature's innovation?
        covariances = regressors.T.astype(np.float32) @ features.innovations
        z_scores[pending] = np.abs(covariances).max(axis=0)[pending] / np.sqrt(len(data))
        if z_scores[pending].max() > z_threshold:
            continue

        # Test 2: does the feature predict the residual of an outcome, alone or in interaction with a regressor?
        residuals = _compute_residuals(np.c_[task_outcomes, features.innovations[:, passed]], regressors)
        reward_by_action = _build_interactions(residuals[:, :1], action_features)
        responses = np.c_[
            _build_interactions(residuals, regressors),
            _build_interactions(reward_by_action[:, 1 : 1 + PAIRED_ACTION_COUNT], features.values[:, passed]),
        ]
        z_scores[pending] = features.compute_z_scores(responses)[pending]

        # Test 3: does its product with another pending feature predict the reward? More tests need a larger score.
        if z_scores[pending].max() <= z_threshold and len(pending) <= MAX_PAIRED_FEATURES:
            pair_z_scores = features.compute_pair_z_scores(pending, reward_by_action)
            z_scores[pending] = np.sqrt(np.maximum(pair_z_scores**2 - 2 * np.log(len(pending)), 0))
        if z_scores[pending].max() <= z_threshold:
            break
    return np.isin(np.arange(len(is_eligible)), columns[z_scores > z_threshold])


class _FeatureSeries:
    """The k feature `columns` of `data`, each as an AR(1) process.

    values: (n, k) standardized. For a category, whether it has its most frequent code.
    autocorrelations: (k,) at lag 1.
    innovations: (n, k) standardized AR(1) residuals, or whether a category changes.
    """

    def __init__(self, data: Transitions, columns: np.ndarray, is_category: np.ndarray) -> None:
        self.values, self.innovations = np.empty((2, len(columns), len(data)), np.float32).swapaxes(1, 2)
        self.autocorrelations = np.empty(len(columns))
        self._continuous_blocks = _split_into_blocks(np.flatnonzero(~is_category))
        self._category_blocks: list[tuple[np.ndarray, _CategoryIndex]] = []
        for block in [*self._continuous_blocks, *_split_into_blocks(np.flatnonzero(is_category))]:
            fit_block = self._fit_categories if is_category[block[0]] else self._fit_continuous
            states = data.observations.take(columns[block], axis=1)
            fit_block(block, states, data.next_observations.take(columns[block], axis=1))

    def _fit_continuous(self, indices: np.ndarray, states: np.ndarray, next_states: np.ndarray) -> None:
        moments = RobustMoments.from_states(states[:: len(states) // 1000 + 1])
        scale = np.where(moments.is_varying, moments.scale, 1.0)
        values = _standardize(np.clip((states - moments.centre) / scale, -MAX_Z_SCORE, MAX_Z_SCORE))
        next_values = _standardize(np.clip((next_states - moments.centre) / scale, -MAX_Z_SCORE, MAX_Z_SCORE))
        self.values[:, indices] = values
        self.autocorrelations[indices] = np.mean(values * next_values, axis=0)
        self.innovations[:, indices] = _standardize(next_values - self.autocorrelations[indices] * values)

    def _fit_categories(self, indices: np.ndarray, states: np.ndarray, next_states: np.ndarray) -> None:
        categories = _CategoryIndex(states)
        has_changed = states != next_states
        independent_change_rates = 1 - categories.sum_by_column((categories.counts / len(states)) ** 2)
        change_ratios = has_changed.mean(axis=0) / np.maximum(independent_change_rates, 1e-9)
        self._category_blocks.append((indices, categories))
        self.values[:, indices] = _standardize(categories.indices == categories.get_mode_indices())
        self.autocorrelations[indices] = np.clip(1 - change_ratios, 0, 1)
        self.innovations[:, indices] = _standardize(has_changed)

    def compute_z_scores(self, responses: np.ndarray) -> np.ndarray:
        """Return the largest z-score (k,) of each feature's value, magnitude or category on `responses` (n, p)."""
        variances = self._compute_null_variances(np.arange(len(self.autocorrelations)), responses)
        z_scores = np.empty(len(self.autocorrelations))
        for indices in self._continuous_blocks:
            values = self.values[:, indices]
            magnitudes = _standardize(np.abs(values)).astype(np.float32)
            covariances = [responses.T @ values, MAGNITUDE_DISCOUNT * (responses.T @ magnitudes)]
            z_scores[indices] = (np.abs(covariances) / np.sqrt(variances[:, indices])).max(axis=(0, 1))
        for indices, categories in self._category_blocks:
            z_scores[indices] = _compute_anova_z_scores(categories, responses, variances[:, indices])
        return z_scores

    def compute_pair_z_scores(self, indices: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """Return the largest z-score of each feature of `indices` times any other of them, on `responses` (n, p)."""
        values = self.values[:, indices]
        squares = values**2
        z_scores = np.zeros(len(indices))
        for response, variances in zip(responses.T, self._compute_null_variances(indices, responses), strict=True):
            covariances = (values.T * response) @ values
            independent_variances = np.maximum((squares.T * response**2) @ squares, len(values))
            inflation = np.minimum.outer(variances, variances) / len(values)
            pair_z_scores = np.abs(covariances) / np.sqrt(independent_variances * inflation)
            z_scores = np.maximum(z_scores, pair_z_scores.max(axis=0))
        return z_scores

    def _compute_null_variances(self, indices: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """Return the variance (p, k) of each sum of products of independent series, by Bartlett's formula."""
        count = len(responses)
        fft_length = fft.next_fast_len(count + MAX_AUTOCORRELATION_LAG, real=True)
        lags = np.arange(1, MAX_AUTOCORRELATION_LAG)
        power_spectra = np.abs(fft.rfft(responses.T, fft_length)) ** 2
        response_autocorrelations = fft.irfft(power_spectra, fft_length)[:, lags] / count
        feature_autocorrelations = np.abs(self.autocorrelations[indices]) ** lags[:, None]
        return count * np.maximum(1 + 2 * response_autocorrelations @ feature_autocorrelations, 1.0)


def _split_into_blocks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[block] for block in make_column_blocks(len(indices))]


def _compute_task_outcomes(data: Transitions) -> np.ndarray:
    """Return (n, 4) the reward, the termination, and the reward's change after and before each transition.

    A goal that is constant within an episode gives few independent rewards, but many independent changes.
    """
    rewards = (data.rewards - data.rewards.min()) / (np.ptp(data.rewards) or 1.0)
    changes = np.where(data.has_successor, np.roll(rewards, -1) - rewards, 0.0)
    return _standardize(np.c_[rewards, data.terminated, changes, np.roll(changes, 1)])


def _compute_residuals(outcomes: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    gram = regressors.T @ regressors + 1e-9 * len(regressors) * np.eye(regressors.shape[1])
    return _standardize(outcomes - regressors @ np.linalg.solve(gram, regressors.T @ outcomes))


def _build_interactions(outcomes: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return (n, p) each outcome that varies, alone and times each regressor, and a last column of zeros."""
    count = len(regressors)
    products = outcomes[:, outcomes.any(axis=0), None] * np.c_[np.ones(count), regressors][:, None]
    return _standardize(np.c_[products.reshape(count, -1), np.zeros(count)]).astype(np.float32)


def _compute_anova_z_scores(categories: _CategoryIndex, responses: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return (k,) each column's largest chi-squared statistic on `responses` (n, p), as a Wilson-Hilferty z-score."""
    between_group_squares = categories.sum_by_category(responses) ** 2 / categories.counts[:, None]
    chi_squared = categories.sum_by_column(between_group_squares) * len(responses) / variances.T
    degrees_of_freedom = np.maximum(np.diff(categories.offsets) - 1, 1)
    variance = 2 / (9 * degrees_of_freedom)
    return (np.cbrt(chi_squared.max(axis=1) / degrees_of_freedom) - 1 + variance) / np.sqrt(variance)


class _CategoryIndex:
    """Numbers the g categories that occur in the k columns of `codes` (n, k), column by column.

    indices: (n, k) each cell's category.
    counts: (g,) the number of cells in each category.
    offsets: (k + 1,) the index of each column's first category.
    """

    def __init__(self, codes: np.ndarray) -> None:
        global_codes = (codes - codes.min(axis=0)).astype(np.int64)
        code_ranges: np.ndarray = global_codes.max(axis=0) + 1
        global_codes += np.cumsum(code_ranges) - code_ranges
        if code_ranges.sum() > global_codes.size:  # a count for every code would take more memory than the data
            present_codes, indices = np.unique(global_codes, return_inverse=True)
        else:
            is_present = np.bincount(global_codes.ravel()) > 0
            present_codes, indices = np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[global_codes]
        self.indices: np.ndarray = indices.reshape(codes.shape)
        self.counts: np.ndarray = np.bincount(self.indices.ravel())
        self.offsets = np.asarray(present_codes.searchsorted(np.r_[0, np.cumsum(code_ranges)]))

    def sum_by_category(self, values: np.ndarray) -> np.ndarray:
        """Return the sums (g, p) of `values` (n, p) over the rows of each category."""
        row_count, column_count = self.indices.shape
        entries = (
            np.ones(self.indices.size, values.dtype),
            self.indices.ravel(),
            np.arange(row_count + 1) * column_count,
        )
        return sparse.csc_array(entries, (len(self.counts), row_count)) @ values

    def sum_by_column(self, category_values: np.ndarray) -> np.ndarray:
        """Return the sums (k, ...) of `category_values` (g, ...) over the categories of each column."""
        return np.add.reduceat(category_values, self.offsets[:-1])

    def get_mode_indices(self) -> np.ndarray:
        """Return the index (k,) of each column's most frequent category."""
        columns = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        return np.lexsort((-self.counts, columns))[self.offsets[:-1]]
