"""A classifier and a regression that are robust to the random actions in a dataset."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, softmax

from ..learners.features.regression import compute_cholesky_factor, make_cholesky_solver

WHITENING_RIDGE = 0.1
SOFTMAX_RIDGE = 0.001
MAX_SOFTMAX_EVALUATIONS = 80
MEDIAN_RIDGE = 1e-5  # per row
MEDIAN_ITERATION_COUNT = 10
MIN_MEDIAN_RESIDUAL = 2e-3  # caps the weight of a row


def fit_robust_softmax(features: np.ndarray, labels: np.ndarray, class_count: int) -> tuple[np.ndarray, float]:
    """Fit a mixture of softmax regression and uniform label noise to `labels` (n,), by L-BFGS on whitened features.

    Return the weights (class_count, m), and epsilon, the probability of a uniform label. Without epsilon, a few random
    actions would blur a sharp decision boundary. `features` (n, m) must span a constant.
    """
    row_count, feature_count = features.shape
    row_indices = np.arange(row_count)
    gram = features.T.astype(float) @ features / row_count
    identity = np.eye(feature_count)
    whitening = solve_triangular(compute_cholesky_factor(gram + WHITENING_RIDGE * identity).T, identity).astype(
        np.float32
    )
    whitened = np.ascontiguousarray((features @ whitening).T)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        epsilon, weights = expit(parameters[0]), parameters[1:].reshape(class_count, feature_count)
        probabilities = softmax(weights.astype(np.float32) @ whitened, axis=0)
        softmax_likelihoods = (1 - epsilon) * probabilities[labels, row_indices].astype(float)
        likelihoods = softmax_likelihoods + epsilon / class_count + 1e-12
        responsibilities = softmax_likelihoods / likelihoods  # the posterior probability that a label is not noise
        probabilities[labels, row_indices] -= 1  # now the cross-entropy's gradient with respect to the logits
        gradient = (probabilities * responsibilities.astype(np.float32)) @ whitened.T + SOFTMAX_RIDGE * weights
        loss = SOFTMAX_RIDGE / 2 * np.sum(weights**2) - np.log(likelihoods).sum()
        return loss / row_count, np.r_[np.sum(epsilon - 1 + responsibilities), gradient.ravel()] / row_count

    result = minimize(
        compute_loss_and_gradient,
        x0=np.r_[-2.0, np.zeros(class_count * feature_count)],  # the logit of epsilon, and the weights
        jac=True,
        method="L-BFGS-B",
        options={"maxfun": MAX_SOFTMAX_EVALUATIONS},
    )
    return result.x[1:].reshape(class_count, feature_count) @ whitening.T, float(expit(result.x[0]))


def fit_median_regression(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return least absolute deviation coefficients (m,) of `features` (n, m), by iteratively reweighted least squares.

    `targets` (n,) are censored at -1 and 1, so a prediction beyond a censored target has no error.
    """
    features = features.astype(float)
    ridge = MEDIAN_RIDGE * len(features) * np.eye(features.shape[1])
    row_weights = np.ones(len(features))
    working_targets = targets
    for _ in range(MEDIAN_ITERATION_COUNT):
        weighted = features * np.sqrt(row_weights)[:, None]
        coefficients = make_cholesky_solver(weighted.T @ weighted + ridge)((row_weights * working_targets) @ features)
        predictions = features @ coefficients
        residuals = np.abs(np.clip(predictions, -1, 1) - targets)
        working_targets = np.where(residuals == 0, predictions, targets)
        row_weights = 1 / np.maximum(residuals, MIN_MEDIAN_RESIDUAL)
    return coefficients
