"""Q-values against exact dynamic programming."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from toys import OneState, TableMDP, collect_random_transitions
from vpi_agents import VPI
from vpi_agents.dictionaries import Features
from vpi_envs import ChainWalk, GridActions


@pytest.mark.parametrize("observation_type", ["category", "box"])
@pytest.mark.parametrize(
    ("seed", "stochastic", "terminal", "gamma"),
    [(0, False, False, 0.9), (1, True, False, 0.9), (2, True, True, 0.95), (3, True, False, 0.995)],
)
def test_values_and_policy_match_dynamic_programming(observation_type, seed, stochastic, terminal, gamma):
    """Only VPI is tested, since both agents share the tabular solver."""
    env = TableMDP(seed, stochastic=stochastic, observation_type=observation_type, terminal=terminal)
    model = VPI("RbfPolicy", env, gamma=gamma, seed=seed).learn(10_000)
    optimal_values = env.compute_exact_q(gamma).max(axis=1)
    np.testing.assert_allclose(model.q_values(env.list_observations()).max(axis=1), optimal_values, rtol=0.05)
    policy = model.predict(env.list_observations(), deterministic=True)[0]
    np.testing.assert_allclose(
        env.compute_exact_q(gamma, policy)[np.arange(len(policy)), policy], optimal_values, rtol=0.01
    )


def test_tabular_q_values_preserve_action_gaps(Agent):
    env = TableMDP(0, stochastic=False, observation_type="box")
    model = Agent("RbfPolicy", env, gamma=0.9, exploration_final_eps=0.5, seed=0).learn(3000)
    # The action gaps are about 20% of the values.
    np.testing.assert_allclose(model.q_values(env.list_observations()), env.compute_exact_q(0.9), rtol=0.01)


def test_chain_walk_values_match_exact_values():
    model = VPI("RbfPolicy", "vpi_envs/ChainWalk-v0", gamma=0.9, seed=0).learn(20_000)
    error = model.q_values(np.arange(20)).max(axis=1) - ChainWalk().exact_values(0.9)
    assert np.sqrt(np.mean(error**2)) < 0.05 * ChainWalk().exact_values(0.9).mean()


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (1,)), spaces.Discrete(1)])
@pytest.mark.parametrize("reward", [1.0, -1.0])
@pytest.mark.parametrize(("terminates", "horizon"), [(False, 10), (True, 1)])
def test_values_bootstrap_after_truncation_but_not_after_termination(Agent, space, reward, terminates, horizon):
    env = OneState(reward, terminates, space=space)
    model = Agent("RbfPolicy", env, gamma=0.9, seed=0).learn(1000)
    np.testing.assert_allclose(model.q_values(env.observation), reward * horizon, rtol=0.02)


@pytest.mark.parametrize("preset", ["paper", "fqi"])
def test_presets_converge_to_exact_q_values(preset):
    env = TableMDP(1, observation_type="box")
    model = VPI("RbfPolicy", env, gamma=0.8, preset=preset, exploration_final_eps=0.5, n_centres=20, seed=0).learn(3000)
    np.testing.assert_allclose(model.q_values(env.list_observations()), env.compute_exact_q(0.8), rtol=0.05)


def test_cliff_walking_takes_the_shortest_path(Agent):
    model, env = Agent("RbfPolicy", "CliffWalking-v1", seed=0).learn(10_000), gym.make("CliffWalking-v1")
    observation, episode_return = env.reset(seed=0)[0], 0
    for _ in range(13):
        observation, reward, terminated, _, _ = env.step(model.predict(observation, deterministic=True)[0])
        episode_return += reward
    assert terminated and episode_return == -13


def test_tabular_fit_retains_every_state_action_pair_beyond_max_rows(Agent):
    env = TableMDP(0, stochastic=False)
    model = Agent("RbfPolicy", env, gamma=0.9, max_rows=20, seed=0).learn(2000)
    np.testing.assert_allclose(model.q_values(env.list_observations()), env.compute_exact_q(0.9), atol=0.01)


def shift_rewards(env, offset):
    """Add `offset` to each reward, after quantizing it to 1/256 so that float32 represents the sum exactly."""
    return gym.wrappers.TransformReward(env, lambda reward: round(256 * reward) / 256 + offset)


@pytest.mark.parametrize("is_online", [True, False], ids=["online", "offline"])
@pytest.mark.parametrize("relative_offset", [-100, 100])
@pytest.mark.parametrize(
    ("make_env", "reward_range"),
    [(lambda: GridActions(gym.make("Pendulum-v1")), 16), (lambda: TableMDP(1), 1)],
    ids=["atoms", "tabular"],
)
def test_reward_offset_only_shifts_the_values_of_a_continuing_task(
    Agent, make_env, reward_range, relative_offset, is_online
):
    models = []
    for offset in (0, relative_offset * reward_range):
        model = Agent("RbfPolicy", shift_rewards(make_env(), offset), gamma=0.95, seed=0 if is_online else 1)
        models.append(
            model.learn(450)
            if is_online
            else model.fit(collect_random_transitions(shift_rewards(make_env(), offset), 600))
        )
    baseline_values, shifted_values = (
        model.policy.compute_head_values(models[0].experience().observations).T for model in models
    )
    np.testing.assert_array_equal(*(model.experience().actions for model in models))
    np.testing.assert_allclose(
        shifted_values - relative_offset * reward_range / 0.05, baseline_values, atol=0.02 * np.ptp(baseline_values)
    )


def test_q_values_on_atoms_preserve_action_gaps(Agent):
    """Custom indicator features use linear function approximation, not the tabular solver."""
    env = TableMDP(0, stochastic=False)
    dictionary = Features(lambda states: states == np.arange(6), "indicators")
    model = Agent(dictionary, env, gamma=0.9, seed=0).fit(collect_random_transitions(env, 10_000))
    for _ in range(20):
        model.set_parameters(model.get_parameters())  # so that the next fit is deployed immediately
        model.train()
    np.testing.assert_allclose(model.q_values(env.list_observations()), env.compute_exact_q(0.9), rtol=0.01)
