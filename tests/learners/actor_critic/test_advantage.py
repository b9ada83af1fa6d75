"""Shrinkage of the residual advantage."""

import numpy as np
import pytest

from vpi_agents.learners.actor_critic.advantage import fit_residual_advantage
from vpi_agents.learners.features.regression import select_interactions


@pytest.mark.parametrize(("effect_size", "min_rms", "max_rms"), [(0.0, 0.0, 0.1), (1.0, 0.85, 1.15)])
def test_residual_advantage_shrinks_noise_and_preserves_signal(effect_size, min_rms, max_rms):
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(1000, 50)).astype("f")
    atoms[:, 0] = 1
    action_residuals = rng.choice([-1, 1], (1000, 1)).astype("f")
    td_errors = effect_size * action_residuals[:, 0] + rng.normal(size=1000)
    regression = select_interactions(atoms, action_residuals, td_errors[:, None], np.ones(1000, "f"), 50, ridge=1.0)
    assert regression.fit_effects(td_errors[:, None]).std() > 0.15  # without shrinkage, least squares fits the noise
    coefficients = fit_residual_advantage(regression, action_residuals, td_errors)
    assert min_rms <= np.sqrt(np.mean(coefficients**2)) <= max_rms
