"""History features, against a step-by-step reference implementation."""

import gymnasium as gym
import numpy as np
import pytest

from toys import collect_random_transitions
from vpi_agents import Transitions
from vpi_agents.actions import make_action_set
from vpi_agents.policy.history import HISTORY_WINDOW, HistoryFeatures, append_history_features


def test_history_features_are_lags_and_means_within_each_episode():
    env = gym.make("CartPole-v1")
    data, action_set = Transitions(**collect_random_transitions(env, 200)), make_action_set(env.action_space)
    weights = np.array(
        [np.eye(HISTORY_WINDOW)[2], np.eye(HISTORY_WINDOW)[1], np.full(HISTORY_WINDOW, 1 / HISTORY_WINDOW)]
    )
    padding_action = HistoryFeatures.create_empty(action_set).padding_action
    history_features = HistoryFeatures(np.array([2, 4, 4]), weights, padding_action)
    augmented = append_history_features(data, action_set, history_features)

    angles, actions = [], []
    for index in range(len(data)):
        angle, next_angle = data.observations[index, 2], data.next_observations[index, 2]
        angles, actions = angles or [angle] * HISTORY_WINDOW, actions or [0.5] * HISTORY_WINDOW
        expected = [angle - angles[-3], actions[-2], np.mean(actions)]
        assert augmented.observations[index, 4:] == pytest.approx(expected, abs=1e-6)
        angles, actions = [*angles[1:], angle], [*actions[1:], data.actions[index]]
        expected = [next_angle - angles[-3], actions[-2], np.mean(actions)]
        assert augmented.next_observations[index, 4:] == pytest.approx(expected, abs=1e-6)
        if data.terminated[index]:
            angles, actions = [], []
    np.testing.assert_array_equal(augmented.has_successor, data.has_successor)
    assert history_features.format_names("abcd") == [
        "change of c in 3 steps",
        "action 2 steps ago",
        "action's mean over about 16 steps",
    ]
