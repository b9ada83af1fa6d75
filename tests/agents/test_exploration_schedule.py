"""Exploration under constant, sparse and action-dependent rewards."""

import gymnasium as gym
import numpy as np
import pytest

from toys import compute_mean_return, sample_observations
from vpi_agents import VPI

CARTPOLE, MOUNTAIN_CAR = "CartPole-v1", "MountainCar-v0"


def test_constant_reward_gives_finite_q_values_and_is_marked_uninformative(Agent):
    model = Agent("RbfPolicy", gym.make(MOUNTAIN_CAR, max_episode_steps=20), seed=0, exploration_fade=100).learn(600)
    values = model.q_values(sample_observations(MOUNTAIN_CAR))
    assert np.isfinite(values).all() and values.min() < -1
    assert model.trainer.progress.is_reward_informative is False


class ActionCost(gym.Wrapper):
    def __init__(self, env, cost):
        super().__init__(env)
        self.cost = cost

    def step(self, action):
        observation, reward, *other_outputs = self.env.step(action)
        return observation, reward - self.cost * action, *other_outputs


def test_epsilon_decays_only_if_exploration_is_costly(Agent):
    """After 5 * `exploration_fade` steps, epsilon is 1/5 of its initial value, unless random actions cost little."""

    def compute_epsilon_ratio(cost):
        env = ActionCost(gym.make(CARTPOLE), cost)
        model = Agent("RbfPolicy", env, seed=0, gamma=0.5, exploration_fade=120, exploration_final_eps=0).learn(600)
        return model.exploration_rate / model.exploration_initial_eps

    assert compute_epsilon_ratio(cost=1000) == pytest.approx(1 / 5, rel=0.01) and compute_epsilon_ratio(cost=0) > 1


@pytest.mark.slow
def test_goal_is_reached_with_a_sparse_terminal_reward():
    class SparseReward(gym.Wrapper):
        def step(self, action):
            observation, _, terminated, truncated, info = self.env.step(action)
            return observation, float(terminated), terminated, truncated, info

    model = VPI("RbfPolicy", SparseReward(gym.make(MOUNTAIN_CAR)), seed=0).learn(4000)
    assert compute_mean_return(model, lambda: gym.make(MOUNTAIN_CAR)) > -140
