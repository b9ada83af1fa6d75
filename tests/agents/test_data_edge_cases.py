"""Constant features, extreme scales, high cardinality, nested masks and numeric action labels."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.envs import BitFlippingEnv

from vpi_agents import VPI, Policy, Transitions


def make_terminal_transitions(states, actions, rewards):
    return Transitions(states, actions, rewards, states, np.ones(len(states)))


@pytest.mark.parametrize("constant", [0.1, 1e-9, 1e9 / 7])
def test_fit_handles_a_constant_feature(constant):
    rng = np.random.default_rng(0)
    states, actions = np.c_[rng.normal(size=300), np.full(300, constant)], rng.integers(4, size=300)
    model = VPI("RbfPolicy", None, seed=0).fit(make_terminal_transitions(states, actions, 1.0 * (actions == 2)))
    assert np.mean(model.predict(states)[0] == 2) > 0.95


@pytest.mark.parametrize("seed", [14, 22])
def test_fit_handles_few_distinct_states_with_many_features(seed):
    env = BitFlippingEnv(4, continuous=True)
    buffer = SAC("MultiInputPolicy", env, seed=seed, learning_starts=1000, buffer_size=1000).learn(300).replay_buffer
    model = VPI("RbfPolicy", env, seed=seed).fit(buffer, allow_unproved=True)  # the gain is not significant
    assert model.fit_report.rows == 300 and env.action_space.contains(model.predict(env.reset()[0])[0])


def test_deterministic_behavior_policy_is_cloned_at_a_small_feature_scale():
    states = np.random.default_rng(0).random((2000, 1))
    actions = (states[:, 0] * 8).astype(int) % 2
    model = VPI("RbfPolicy", None, seed=0).fit(make_terminal_transitions(1e-9 * states, actions, np.zeros(2000)))
    assert np.mean(model.predict(1e-9 * states)[0] == actions) > 0.99


def test_high_cardinality_feature_has_bounded_peak_memory():
    rng, count = np.random.default_rng(0), 10_000
    data = make_terminal_transitions(rng.permutation(count), rng.integers(2, size=count), rng.normal(size=count))
    model = VPI("RbfPolicy", None, seed=0, observation_space=spaces.Discrete(count), action_space=spaces.Discrete(2))
    tracemalloc.start()
    model.fit(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 300e6  # a dense one-hot matrix would take 400 MB


def test_predict_accepts_a_nested_gymnasium_mask():
    space = spaces.MultiDiscrete([[2, 3], [4, 2]])
    valid_action = np.array([[1, 2], [3, 0]])
    mask = tuple(
        tuple(np.eye(size, dtype=np.int8)[index] for size, index in zip(*row, strict=True))
        for row in zip(space.nvec, valid_action, strict=True)
    )
    policy = Policy(spaces.Box(0, 1, (1,)), space)
    np.testing.assert_array_equal(space.sample(mask), valid_action)
    np.testing.assert_array_equal(policy.predict([0.5], action_masks=mask)[0], valid_action)
    np.testing.assert_array_equal(
        policy.predict([[0.5], [0.2]], action_masks=[mask, mask])[0], [valid_action, valid_action]
    )


def test_names_are_exposed_and_numeric_action_labels_are_returned_as_numbers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"level": rng.random(300), "action": rng.choice([0.0, 2.5, 7.5], 300)})
    frame["reward"] = 1.0 * (frame.action == 2.5)
    model = VPI("RbfPolicy", None, seed=0).fit(frame, ends="every-row")
    actions = model.predict(frame[["level"]])[0]
    assert model.feature_names == ["level"] and model.action_names == [0, 2.5, 7.5]
    assert actions.dtype == float and (actions == 2.5).all()
