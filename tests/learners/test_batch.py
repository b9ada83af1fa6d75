"""Subsampling of the transitions for a fit."""

import numpy as np
import pytest

from vpi_agents import Transitions
from vpi_agents.learners.batch import subsample_transitions


@pytest.mark.parametrize("prefer_recent", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_subsample_keeps_each_rare_outcome_and_its_preceding_steps(seed, prefer_recent):
    rng, states = np.random.default_rng(seed), np.arange(100_000.0)[:, None]
    high_reward_index, low_reward_index, terminal_index = rare_indices = rng.integers(100, len(states), 3)
    rewards = np.bincount([high_reward_index, low_reward_index], [5, -5], len(states)) - 1
    data = Transitions(states, np.zeros(len(states), int), rewards, states + 1, states == terminal_index)
    sample, weights = subsample_transitions(data, 5000, prefer_recent)
    is_required = np.isin(sample.observations[:, 0], rare_indices[:, None] - np.arange(50))
    assert 4800 < len(sample) <= 5000 and is_required.sum() == 150
    # With `prefer_recent`, the latest 2,500 transitions are half of the subsample.
    sampling_probability = (2500 - 150) / 97_500 if prefer_recent else 0.0485
    np.testing.assert_allclose(weights, np.where(is_required, sampling_probability, 1))
