"""Where atoms are placed, and how distances are measured: prioritized sampling and metric learning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...dictionaries import Sample
from ...dictionaries.scaling import FeatureRelevance, FeatureScaler, ProjectedFeatureScaler, RobustMoments
from ...policy.q_function import QFunction
from .. import hyperparameters
from .representation import apply_relevance, compute_feature_weights

MIN_PROJECTED_SCALE = 1e-6  # features can be exact linear combinations of others


def sample_by_td_error(sample: Sample, states: np.ndarray, td_errors: np.ndarray, rng: np.random.Generator) -> Sample:
    """Return `sample` redrawn by `rng` from `states` (n, d), prioritized in part by `td_errors` (n,).

    No feature's scale increases.
    """
    fraction = hyperparameters.PRIORITIZED_FRACTION
    magnitudes = np.abs(td_errors)
    priorities = 1 - fraction + fraction * magnitudes / (magnitudes.mean() or 1.0)
    indices = rng.choice(len(states), len(sample.states), replace=fraction > 0, p=priorities / priorities.sum())
    drawn = RobustMoments.from_states(states[indices])
    scale = np.where(drawn.is_varying, np.minimum(drawn.scale, sample.moments.scale), sample.moments.scale)
    moments = RobustMoments(drawn.centre, scale)
    return replace(sample, states=states[indices], residuals=magnitudes[indices], all_states=states, moments=moments)


def update_metric(
    sample: Sample, relevance: FeatureRelevance, previous_q: QFunction
) -> tuple[Sample, FeatureRelevance]:
    """Return `sample` and `relevance` with a metric that is closer to the gradient outer product of `previous_q`.

    An exponent below 1, a floor and momentum keep any direction's weight from converging to all or nothing.
    """
    columns = np.unique(sample.inputs.columns)
    if len(columns) > hyperparameters.EVALUATION_STATE_COUNT:  # so few gradients cannot rank so many features
        return sample, relevance
    compute_scores = partial(previous_q.compute_linear_scores, dtype=np.float32)
    outer_product = compute_gradient_outer_product(compute_scores, sample, columns)
    is_projected = not sample.inputs.has_categories and 1 < len(columns) <= hyperparameters.MAX_MAIN_FEATURES
    old_metric = np.diag(compute_feature_weights(relevance)[columns])
    if is_projected and previous_q.projected_scaler and np.array_equal(previous_q.projected_scaler.columns, columns):
        old_metric = previous_q.projected_scaler.compute_metric()
    eigenvalues, eigenvectors = np.linalg.eigh(outer_product if is_projected else np.diag(outer_product.diagonal()))
    eigenvalues = np.maximum(eigenvalues, 0) ** hyperparameters.METRIC_EXPONENT
    uniform_weights = compute_feature_weights(replace(relevance, importances=np.zeros_like(relevance.importances)))[
        columns
    ]
    floor = hyperparameters.METRIC_FLOOR * np.diag(uniform_weights)
    new_metric = (eigenvectors * eigenvalues) @ eigenvectors.T / (eigenvalues.sum() or 1.0) + floor
    metric = old_metric / (np.trace(old_metric) or 1.0) + new_metric / (np.trace(new_metric) or 1.0)

    relevance = replace(relevance, importances=np.bincount(columns, metric.diagonal() / 2, len(relevance.importances)))
    sample = apply_relevance(sample, relevance)
    projected_scaler = build_projected_scaler(sample.inputs, sample.states, metric) if is_projected else None
    return replace(sample, projected_scaler=projected_scaler), relevance


def compute_gradient_outer_product(
    compute_scores: Callable[[np.ndarray], np.ndarray], sample: Sample, columns: np.ndarray
) -> np.ndarray:
    """Return the expected gradient outer product (k, k) in k `columns`, of the value and of the advantages equally.

    compute_scores: maps states (n, d) to (heads, n). Finite differences at the states of `sample` work for every
    dictionary, tiles too. A category is replaced by that of another state.
    """
    states = sample.states[: hyperparameters.EVALUATION_STATE_COUNT].astype(float)
    scores = compute_scores(states)
    steps = np.resize([hyperparameters.FINITE_DIFFERENCE_STEP, -hyperparameters.FINITE_DIFFERENCE_STEP], len(states))
    gradients = np.empty((len(columns), *scores.shape))
    for gradient, column in zip(gradients, columns, strict=True):
        original = states[:, column].copy()
        is_category = sample.category_counts[column] > 0
        states[:, column] = np.roll(original, 1) if is_category else original + steps * sample.moments.scale[column]
        gradient[:] = (compute_scores(states) - scores) / (np.sqrt(2) if is_category else steps)
        states[:, column] = original
    value_gradients = gradients.mean(axis=1)
    advantage_gradients = (gradients - value_gradients[:, None]).reshape(len(columns), -1)
    return np.sum([part @ part.T / (np.sum(part**2) or 1.0) for part in (value_gradients, advantage_gradients)], axis=0)


def build_projected_scaler(scaler: FeatureScaler, states: np.ndarray, metric: np.ndarray) -> ProjectedFeatureScaler:
    """Return `scaler` projected on the eigenvectors of `metric` (k, k), with unit variance among `states` (n, d)."""
    eigenvalues, eigenvectors = np.linalg.eigh(metric)
    projections = scaler.standardize_states(states)[:, :-1] @ eigenvectors
    scales = np.maximum(np.sqrt(np.mean(projections**2, axis=0)), MIN_PROJECTED_SCALE)
    weights = eigenvalues * scales**2
    return ProjectedFeatureScaler(
        scaler.columns,
        scaler.category_codes,
        scaler.centre,
        scaler.scale,
        weights / weights.sum(),
        eigenvectors / scales,
    )
