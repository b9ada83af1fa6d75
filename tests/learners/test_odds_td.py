"""Policy evaluation by ODDS-TD and DS-TD, against exact values and LSTD."""

import gymnasium as gym
import numpy as np
import pytest

from vpi_agents import ODDSTD, Transitions, evaluate_values
from vpi_agents.dictionaries import RBF, Features
from vpi_envs import CorruptedChain


def compute_mean_value_error(transition_count, **settings):
    """Return the value error of `evaluate_values` with `settings` on the corrupted chain, averaged over 5 seeds."""
    chain = CorruptedChain()
    datasets = (Transitions(**chain.sample(transition_count, seed)) for seed in range(5))
    return np.mean([chain.value_error(evaluate_values(data, gamma=0.9, **settings)) for data in datasets])


@pytest.mark.parametrize(("transition_count", "max_error"), [(1000, 0.7), (4000, 0.2)])
def test_default_method_is_consistent_on_the_corrupted_chain(transition_count, max_error):
    assert compute_mean_value_error(transition_count) <= max_error


def test_ds_td_is_consistent_and_the_paper_preset_is_not():
    assert compute_mean_value_error(4000, method="ds-td") < 0.3
    assert compute_mean_value_error(4000, preset="paper") > 2


@pytest.mark.parametrize("method", ["odds-td", "ds-td"])
def test_zero_bound_gives_the_lstd_solution(method):
    data = Transitions(**CorruptedChain(n_noise=3).sample(500, 0))
    features, next_features = data.observations, data.next_observations
    lstd_weights = np.linalg.solve(features.T @ (features - 0.9 * next_features), features.T @ data.rewards)
    value_function = evaluate_values(data, Features(np.asarray), 0.9, method=method, bound=0)
    np.testing.assert_allclose(value_function(features), features @ lstd_weights, atol=1e-5)
    assert value_function(features[0]) == pytest.approx(features[0] @ lstd_weights, abs=1e-5)


@pytest.mark.parametrize("trace_decay", [0.0, 0.8])
@pytest.mark.parametrize(("dictionary", "is_categorical"), [(RBF(40), False), ("tiles", True)])
def test_values_from_truncated_trajectories_match_exact_values(dictionary, is_categorical, trace_decay):
    env = gym.make("vpi_envs/ChainWalk-v0")
    policy, transitions, state = env.unwrapped.compute_optimal_actions(), [], env.reset(seed=0)[0]
    for step in range(10_000):
        next_state, reward, terminated, _, _ = env.step(policy[state])
        truncated = step % 8 == 7
        transitions.append((state, policy[state], reward, next_state, terminated, truncated))
        state = env.reset()[0] if truncated else next_state
    space = env.observation_space if is_categorical else None
    data = Transitions(*map(list, zip(*transitions, strict=True)))
    value_function = evaluate_values(data, dictionary, 0.9, trace_decay=trace_decay, observation_space=space)
    np.testing.assert_allclose(value_function(np.arange(20)), env.unwrapped.exact_values(0.9), rtol=0.08)


@pytest.mark.parametrize("preset", ["paper", "ds-td"])
def test_agent_presets_fit_nonconstant_q_values(preset):
    model = ODDSTD("RbfPolicy", "CartPole-v1", preset=preset, seed=0).learn(300)
    assert np.ptp(model.q_values(model.experience().observations)) > 1
