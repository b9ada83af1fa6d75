"""The exploration policy finds sparse rewards in a decaying fraction of the steps, and the latest fit is deployed."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from toys import OneState, compute_mean_return
from vpi_agents import VPI, Transitions
from vpi_agents.learners import hyperparameters
from vpi_agents.policy.serialization import BufferRecord
from vpi_envs import GridActions


class CombinationLock(gym.Env):
    """The correct action advances at a small cost, and the other terminates. Only 15 correct actions give a reward."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (16,)), spaces.Discrete(2)
        self.correct_actions = np.random.default_rng(0).integers(2, size=15)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.eye(16, dtype="f")[0], {}

    def step(self, action):
        is_correct = action == self.correct_actions[self.position]
        self.position += int(is_correct)
        reward = 1.0 if self.position == 15 else -0.001 * is_correct
        return np.eye(16, dtype="f")[self.position], reward, bool(not is_correct or self.position == 15), False, {}


def test_combination_lock_is_solved_although_terminating_has_the_best_observed_return(Agent):
    assert compute_mean_return(Agent("RbfPolicy", CombinationLock(), seed=0).learn(2000), CombinationLock, 1) > 0.9


@pytest.mark.slow
def test_sparse_goal_is_found_despite_action_costs(Agent):
    def make_env():
        return GridActions(gym.make("MountainCarContinuous-v0"))

    assert (
        np.median(
            [
                compute_mean_return(Agent("RbfPolicy", make_env(), seed=seed).learn(6000), make_env, 3)
                for seed in range(3)
            ]
        )
        > 90
    )


class UninformativeRewardEnv(gym.Env):
    """A random walk on which action 0 is free and action 1 costs. The reward never depends on the state."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=1).astype("f")
        return self.position, {}

    def step(self, action):
        self.position = (self.position + action + self.np_random.normal()).astype("f")
        return self.position, -float(action), False, False, {}


def test_exploration_fraction_decays_and_its_episodes_are_excluded_from_the_training_curve(monkeypatch):
    monkeypatch.setattr(hyperparameters, "EXPLORATION_DECAY_START_STEPS", 600)
    model, is_exploring = (
        VPI("RbfPolicy", gym.wrappers.TimeLimit(UninformativeRewardEnv(), 20), seed=0, stats_window_size=10**4),
        [],
    )
    model.learn(5000, lambda *_: is_exploring.append(model.trainer.exploration_policy.is_active(0)) or True)
    assert np.mean(is_exploring[300:700]) > 0.6 and np.mean(is_exploring[-1000:]) < 0.15
    assert len(model.ep_info_buffer) == (5000 - sum(is_exploring)) // 20


def test_exploration_policy_is_inactive_on_cartpole():
    model = VPI("RbfPolicy", "CartPole-v1", seed=0)
    assert model.learn(4000, lambda *_: not model.trainer.exploration_policy.is_active(0)).num_timesteps == 4000


class OneOptimalAction(OneState):
    def step(self, action):
        observation, _, *flags_and_info = super().step(action)
        return observation, {0: 1.0, 37: 2.0}.get(int(action), 0.0), *flags_and_info


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (1,)), spaces.Discrete(1)])
def test_every_action_is_tried_although_the_first_is_rewarded(Agent, space):
    """With no random actions after the first step, only the exploration policy can find the best action."""
    settings = {"learning_starts": 1, "exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = Agent("RbfPolicy", OneOptimalAction(actions=200, space=space), seed=0, **settings).learn(700)
    assert set(model.experience().actions) == set(range(200))
    assert model.predict(model.experience().observations[0], deterministic=True)[0] == 37


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(3)], ids=["atoms", "tabular"])
@pytest.mark.parametrize("terminated", [False, True])
def test_deployed_policy_never_selects_an_untried_action(Agent, space, terminated):
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (500, 1)) if space.shape else rng.integers(3, size=(500, 1))
    transitions = Transitions(
        states, rng.integers(1, 3, 500), -5 - np.abs(states[:, 0]), states[::-1], [terminated] * 500
    )
    model = Agent("RbfPolicy", None, observation_space=space, action_space=spaces.Discrete(4), seed=0)
    model.trainer.load_buffer(BufferRecord(transitions))
    assert set(model.train() or model.predict(states, deterministic=True)[0]) <= {1, 2}


@pytest.mark.slow
def test_policy_adapts_after_set_env_to_a_mirrored_task():
    def make_env(mirrored):
        env = gym.make("CartPole-v1", max_episode_steps=100 if mirrored else 500)
        return gym.wrappers.TransformAction(env, lambda action: action ^ mirrored, env.action_space)

    model = VPI("RbfPolicy", make_env(0), seed=0, buffer_size=3000).learn(5000)
    model.set_env(make_env(1))
    assert compute_mean_return(model.learn(12_000), lambda: make_env(1)) > 90


@pytest.mark.parametrize(
    "make_env", [lambda: make_vec_env("CartPole-v1", 8), UninformativeRewardEnv], ids=["many envs", "no episodes"]
)
def test_the_last_fit_is_deployed(make_env):
    assert VPI("RbfPolicy", make_env(), seed=0).learn(6000).policy.q.transition_count == 6000
