"""TD errors and their discounted sums, against the recursive definition of the lambda-return."""

import numpy as np
import pytest

from vpi_agents import Transitions
from vpi_agents.learners.trajectories import TrajectoryBatch, compute_discounted_cumsum


@pytest.mark.parametrize("seed", range(5))
def test_td_errors_sum_to_lambda_returns_within_episodes(seed):
    rng, states = np.random.default_rng(seed), np.arange(50.0)[:, None]
    data = Transitions(states, np.zeros(50, int), rng.normal(size=50), states + 1, *(rng.random((2, 50)) < 0.1))
    values, expected, lambda_return = rng.normal(size=51), np.zeros(50), 0.0
    for step in reversed(range(50)):
        is_truncated = step == 49 or data.truncated[step]
        next_value = values[step + 1] if is_truncated else 0.2 * values[step + 1] + 0.8 * lambda_return
        expected[step] = lambda_return = data.rewards[step] + 0.9 * next_value * (not data.terminated[step])

    trajectories = TrajectoryBatch(data, 0.9)
    td_errors = trajectories.compute_td_errors(values[trajectories.states[:, 0].astype(int)])
    lambda_td_errors = compute_discounted_cumsum(0.8 * trajectories.continuation_discounts, td_errors)
    np.testing.assert_allclose(values[:50] + lambda_td_errors, expected)
