"""Off-policy evaluation on one-step (contextual bandit) data."""

import numpy as np
import pandas as pd
import pytest

from vpi_agents import VPI, Transitions, estimate_value


def build_one_step_dataset(observations, actions, rewards, **extras):
    observations = np.reshape(observations, (len(actions), -1))
    return Transitions(observations, actions, rewards, observations, np.ones(len(actions)), extras=extras)


def test_ab_test_with_rounded_features_is_better_and_report_uses_one_step_terms():
    rng = np.random.default_rng(0)
    actions = 1 * (rng.random(2000) < 0.2)
    data = build_one_step_dataset(rng.normal(size=2000).round(2), actions, actions + rng.normal(0, 0.2, 2000))
    report = VPI("RbfPolicy", None, seed=0).fit(data).fit_report
    assert report.verdict == "better" and report.gain.value == pytest.approx(0.8, abs=0.05)
    assert "decisions" in str(report) and not any(word in str(report) for word in ("state", "discount", " run"))


def test_periodic_observations_do_not_bias_estimate():
    phases, actions = np.arange(4500) % 3, np.random.default_rng(0).integers(2, size=4500)
    rewards = np.where(phases == 0, actions, 0.6 * (1 - actions))
    estimate = estimate_value(lambda _: 1, build_one_step_dataset(phases, actions, rewards))
    assert estimate.logged_value == pytest.approx(rewards.mean()) and estimate.value == pytest.approx(1 / 3, abs=0.01)


def test_action_value_is_estimated_when_most_state_action_pairs_are_unobserved():
    rng = np.random.default_rng(0)
    actions = rng.integers(34, size=3000)
    data = build_one_step_dataset(
        rng.integers(8, size=(3000, 2)), actions, rng.random(3000) < np.where(actions == 7, 0.6, 0.1)
    )
    estimate = estimate_value(lambda _: 7, data)
    assert 0.35 < estimate.low < 0.6 < estimate.high < 0.9


def test_probabilities_follow_order_of_action_names():
    table = pd.DataFrame({"x": np.linspace(0, 1, 200), "action": ["mail", "call"] * 100, "reward": [0, 1] * 100})
    table = table.sample(frac=1, random_state=0)
    estimate = estimate_value(lambda _: [0.8, 0.2], table, ends="every-row", action_names=["call", "mail"])
    assert estimate.value == pytest.approx(0.8, abs=0.01)


def test_logged_propensities_correct_unobserved_confounding():
    """The behaviour mostly takes action 1 where an unobserved confounder gives reward 1. The action has no effect."""
    rng = np.random.default_rng(0)
    confounder = rng.integers(2, size=3000)
    probabilities = np.where(confounder, 0.8, 0.2)
    actions = 1 * (rng.random(3000) < probabilities)
    columns = (rng.random(3000), actions, confounder)
    assert estimate_value(lambda _: 1, build_one_step_dataset(*columns)).value == pytest.approx(0.8, abs=0.05)
    data = build_one_step_dataset(*columns, propensity=np.where(actions, probabilities, 1 - probabilities))
    assert estimate_value(lambda _: 1, data).value == pytest.approx(0.5, abs=0.05)
    with pytest.raises(ValueError, match="above 0"):
        estimate_value(lambda _: 1, build_one_step_dataset(*columns, propensity=actions))


@pytest.mark.parametrize("episode_length", [1, 50])
def test_policy_can_return_probabilities(episode_length):
    rng = np.random.default_rng(0)
    observations, actions = rng.random((2001, 1)), rng.integers(3, size=2000)
    is_last = np.arange(1, 2001) % episode_length == 0
    data = Transitions(
        observations[:-1],
        actions,
        actions * observations[:-1, 0],
        observations[1:],
        is_last * (episode_length == 1),
        is_last,
    )
    estimate = estimate_value(lambda x: [1 - x[0], 0, x[0]], data, gamma=0.5)
    expected = 2 / 3 * (1 if episode_length == 1 else 2)  # 2 E[x^2] per step
    assert estimate.low < expected < estimate.high and estimate.high - estimate.low < 0.5 * expected
    with pytest.raises(ValueError, match="add up to 1"):
        estimate_value(lambda _: [1, 1, 1], data)
