"""Feature screening on a linear system with known relevant features."""

import numpy as np
import pytest
from scipy.signal import lfilter

from vpi_agents import Transitions
from vpi_agents.actions import DiscreteActions
from vpi_agents.learners.features.screening import screen_features


def sample_ar1_noise(rng, step_count, feature_count, autocorrelation):
    """Return (`step_count`, `feature_count`) independent AR(1) processes with a stationary variance of 1."""
    innovations = rng.normal(size=(step_count, feature_count))
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], innovations, axis=0)


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9, 0.99])
@pytest.mark.parametrize("seed", range(3))
def test_screening_passes_all_relevant_features_and_no_noise(autocorrelation, seed):
    rng, count = np.random.default_rng(seed), 3000
    states, actions = sample_ar1_noise(rng, count + 1, 60, autocorrelation), rng.integers(2, size=count)
    states[:, 2:5] = sample_ar1_noise(rng, count + 1, 3, 0.5)
    disturbance, reward_coefficient, tracking_error = states[:-1, 2:5].T
    states[1:, 0] = lfilter([1], [1, -0.9], 2 * actions - 1 + disturbance)  # velocity
    states[1:, 1] = lfilter([1], [1, -0.9], states[:-1, 0])  # position, a leaky integral of the velocity
    rewards = reward_coefficient * (2 * actions - 1) - tracking_error**2
    data = Transitions(states[:-1], actions, rewards, states[1:], np.zeros(count))
    passed_screening = screen_features(data, DiscreteActions.from_count(2), np.zeros(60), np.ones(60, bool))
    assert np.flatnonzero(passed_screening).tolist() == [0, 1, 2, 3, 4]
