"""`estimate_value` on small MDPs."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN

from toys import TableMDP, collect_random_transitions
from vpi_agents import VPI, estimate_value


@pytest.mark.parametrize("observation_type", ["category", "box"])
def test_intervals_cover_dynamic_programming_values(observation_type):
    is_covered = []
    for seed in range(10):
        env = TableMDP(seed, observation_type=observation_type, terminal=True)
        actions = np.random.default_rng(seed).integers(3, size=6)

        def select_action(observation, env=env, actions=actions):
            return actions[np.abs(env.list_observations() - observation).reshape(6, -1).sum(axis=1).argmin()]

        estimate = estimate_value(select_action, collect_random_transitions(env, 3000), 0.9)
        expected = env.compute_exact_q(0.9, actions)[np.arange(6), actions].mean()
        assert estimate.value == pytest.approx(expected, rel=0.15) and estimate.high - estimate.low < expected
        is_covered.append(estimate.low <= expected <= estimate.high)
    assert sum(is_covered) >= 8


def test_model_and_equivalent_function_have_equal_estimates():
    data = collect_random_transitions(gym.make("FrozenLake-v1"), 3000)
    for model in (DQN("MlpPolicy", "FrozenLake-v1", seed=0), VPI("RbfPolicy", "FrozenLake-v1", seed=0).learn(2000)):
        table = model.predict(np.arange(16), deterministic=True)[0]
        as_function = estimate_value(table.__getitem__, data, observation_space=model.observation_space)
        assert estimate_value(model, data) == as_function
