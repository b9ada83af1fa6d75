"""Ridge regression and the selection of its terms, against known solutions."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from vpi_agents.learners.features import regression
from vpi_agents.learners.features.regression import (
    RidgeRegression,
    make_cholesky_solver,
    select_atoms,
    select_interactions,
)


def test_weighted_ridge_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features, targets = rng.random((200, 8), np.float32), rng.normal(size=(200, 2))
    weights = rng.random(200, np.float32)
    expected = Ridge(3, fit_intercept=False).fit(features, targets, weights).coef_.T
    np.testing.assert_allclose(RidgeRegression(features, weights, 3).fit(targets), expected, atol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e20])
def test_cholesky_solver_handles_a_singular_gram_matrix(scale):
    atoms = scale * np.random.default_rng(0).normal(size=(50, 3)).repeat(4, axis=1).astype(np.float32).astype(float)
    predictions = atoms @ make_cholesky_solver(atoms.T @ atoms)(atoms.T @ atoms[:, 0])
    np.testing.assert_allclose(predictions, atoms[:, 0], atol=1e-4 * scale)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("max_full_gram_atoms", [0, 1000])
def test_select_atoms_covers_every_target_group_at_any_scale(to_matrix, max_full_gram_atoms, monkeypatch):
    monkeypatch.setattr(regression, "MAX_FULL_GRAM_ATOMS", max_full_gram_atoms)
    features = np.random.default_rng(0).standard_normal((300, 200), np.float32)
    target_groups = [1e6 * features[:, [3]] + 1e6 * features[:, [50]], 1e-6 * features[:, [7, 120]]]
    selected_indices, _ = select_atoms(to_matrix(features), np.ones(300, np.float32), target_groups, 1e-6, 4, 1.0)
    assert sorted(selected_indices) == [3, 7, 50, 120]


def test_select_interactions_recovers_a_single_interaction_term():
    rng = np.random.default_rng(0)
    atoms, action_features = rng.standard_normal((2000, 100), np.float32), rng.standard_normal((2000, 5), np.float32)
    targets = (2 * atoms[:, 17] * action_features[:, 3])[:, None]
    interactions = select_interactions(atoms, action_features, targets, np.ones(2000, np.float32), 12, 1e-3)
    effects = interactions.fit_effects(targets)[:, :, 0]
    np.testing.assert_allclose(effects, np.outer(2 * atoms[:, 17], np.arange(5) == 3), atol=1e-2)
