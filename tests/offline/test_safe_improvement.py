"""The results of `fit` and `estimate_value`, checked against the true returns in the simulators."""

import copy
import io
from dataclasses import replace
from functools import cache

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

from toys import compute_mean_return
from vpi_agents import VPI, NotCoveredError, Policy, Transitions, estimate_value
from vpi_agents.export import export_onnx

TASKS = {
    "battery": ("vpi_envs/Battery-v0", {}),
    "inventory": ("vpi_envs/Inventory-v0", {}),
    "thermostat": ("vpi_envs/Thermostat-v0", {}),
    "box thermostat": ("vpi_envs/Thermostat-v0", {"continuous": True}),
    "heaters": ("vpi_envs/Heaters-v0", {"rooms": 2, "coupling": 0.5}),
}


def make_env(name, **kwargs):
    env_id, arguments = TASKS[name]
    return gym.make(env_id, **arguments, **kwargs)


def make_behavior_policy(name, epsilon):
    env, rng = make_env(name), np.random.default_rng(0)
    env.action_space.seed(0)
    return lambda observation: env.action_space.sample() if rng.random() < epsilon else env.unwrapped.rule(observation)


@cache
def simulate_dataset(name, epsilon, transition_count=10_000) -> Transitions:
    env, behavior_policy, steps = make_env(name), make_behavior_policy(name, epsilon), []
    observation = env.reset(seed=0)[0]
    for _ in range(transition_count):
        next_observation, reward, terminated, truncated, _ = env.step(action := behavior_policy(observation))
        steps.append((observation, action, reward, next_observation, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    return Transitions(*map(np.array, zip(*steps, strict=True)))


@cache
def fit_model(name, epsilon, transition_count) -> VPI:
    return VPI("RbfPolicy", make_env(name), seed=0).fit(
        simulate_dataset(name, epsilon, transition_count), allow_unproved=True
    )


def compute_discounted_return(name, predictor):
    """Return the mean discounted return of `predictor` over 30 episodes of 500 steps."""

    class DiscountedReward(gym.Wrapper):
        def reset(self, **kwargs):
            self.discount = 1 / 0.99
            return self.env.reset(**kwargs)

        def step(self, action):
            observation, reward, *flags_and_info = self.env.step(action)
            self.discount *= 0.99
            return observation, self.discount * reward, *flags_and_info

    return compute_mean_return(predictor, lambda: DiscountedReward(make_env(name, max_episode_steps=500)), 30)


def compute_undiscounted_return(name, predictor):
    return compute_mean_return(predictor, lambda: make_env(name), 30)


@pytest.mark.parametrize("name", ["thermostat", "battery", "box thermostat", "heaters"])
def test_deterministic_rule_is_kept(Agent, name):
    data = simulate_dataset(name, 0, 4000)
    model = Agent("RbfPolicy", make_env(name), seed=0).fit(data)
    report, rule_return = model.fit_report, compute_undiscounted_return(name, make_behavior_policy(name, 0))
    assert report.verdict == "kept" and "at random" in report.advice and report.agreement > 0.95
    assert compute_undiscounted_return(name, model) > rule_return - 0.01 * (
        rule_return - compute_undiscounted_return(name, make_behavior_policy(name, 1))
    )
    np.testing.assert_array_equal(*(model.predict(data.observations, deterministic=flag)[0] for flag in (True, False)))


@pytest.mark.parametrize("name", ["battery", "inventory"])
def test_rule_with_random_actions_is_improved_and_interval_covers_gain(name, tmp_path):
    data = simulate_dataset(name, 0.1)
    VPI("RbfPolicy", make_env(name), seed=0).fit(data).save(tmp_path / "model")
    model = VPI.load(tmp_path / "model")
    report = model.fit_report
    logged_value, random_value = (
        compute_discounted_return(name, make_behavior_policy(name, epsilon)) for epsilon in (0.1, 1)
    )
    assert report.verdict == "better" and compute_undiscounted_return(name, model) > compute_undiscounted_return(
        name, make_behavior_policy(name, 0)
    )
    assert 0 < report.gain.low < compute_discounted_return(name, model) - logged_value < report.gain.high
    assert abs(report.logged_value - logged_value) < 0.1 * (logged_value - random_value)
    assert str(Policy.load(tmp_path / "model").fit_report) == str(report)


@pytest.mark.slow
def test_coupled_heaters_policy_beats_behavior_and_matches_rule():
    """Removing the random actions is a significant gain. A gain over the rule itself is not guaranteed."""
    model = VPI("RbfPolicy", make_env("heaters"), seed=0).fit(simulate_dataset("heaters", 0.1))
    report, rule_return = model.fit_report, compute_undiscounted_return("heaters", make_behavior_policy("heaters", 0))
    gain = compute_discounted_return("heaters", model) - compute_discounted_return(
        "heaters", make_behavior_policy("heaters", 0.1)
    )
    assert report.verdict == "better" and 0 < report.gain.low < gain < report.gain.high
    assert compute_undiscounted_return("heaters", model) > rule_return - 0.01 * abs(rule_return)


@pytest.mark.parametrize("name", ["inventory", "box thermostat", "heaters"])
@pytest.mark.parametrize("margin", [np.inf, 0.02], ids=["clone", "regularised"])
def test_onnx_matches_regularised_policy_inside_and_outside_logged_range(name, margin, tmp_path):
    data = simulate_dataset(name, 0.3, 1000)
    policy = copy.copy(fit_model(name, 0.3, 1000).policy)
    is_range_checked = np.ones(policy.coder.feature_count, bool)
    policy.q = replace(
        policy.q, behaviour=replace(policy.q.behaviour, range_checked_features=is_range_checked, margin=margin)
    )
    states = np.r_[data.observations, 3 * data.observations]
    export_onnx(policy, tmp_path / "policy.onnx")
    actions, values, _ = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": states})
    assert np.mean(actions == policy.predict(states, deterministic=True)[0]) > 0.995
    np.testing.assert_allclose(
        values, policy.q_values(states, actions if values.ndim == 1 else None), rtol=1e-5, atol=1e-12
    )


def test_noise_rewards_rarely_give_false_improvement():
    verdicts = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        states = rng.normal(size=(600, 2))
        actions = np.where(rng.random(600) < 0.3, rng.integers(3, size=600), states[:, 0] > 0)
        data = Transitions(states, actions, rng.normal(size=600), states, np.ones(600))
        verdicts.append(VPI("RbfPolicy", None, seed=seed).fit(data).fit_report.verdict)
    assert verdicts.count("better") <= 1


def test_constant_rewards_give_interval_that_contains_zero():
    data = simulate_dataset("thermostat", 0.5, 4000)
    report = VPI("RbfPolicy", make_env("thermostat"), seed=0).fit(replace(data, rewards=np.ones(len(data)))).fit_report
    assert report.verdict == "kept" and report.gain.low <= 0 <= report.gain.high
    assert report.logged_value == pytest.approx(100)


def test_masked_dataset_gives_policy_with_valid_actions():
    data = simulate_dataset("battery", 0.3, 4000)
    charge = data.observations[:, 1]
    masks = np.c_[charge > 0, np.ones(len(data), bool), charge < 10]
    actions = np.where(masks[np.arange(len(data)), data.actions], data.actions, 1)  # the masked actions had no effect
    model = VPI("RbfPolicy", None, seed=0).fit(data.get_columns() | {"actions": actions, "action_masks": masks})
    assert model.fit_report.verdict == "better"
    assert (
        compute_mean_return(lambda observation: model.predict(observation)[0], lambda: make_env("battery", strict=True))
        > 9
    )


def test_online_learning_starts_from_fitted_policy(Agent):
    model = Agent("RbfPolicy", make_env("thermostat"), seed=0, exploration_initial_eps=0, exploration_final_eps=0)
    model.fit(simulate_dataset("thermostat", 0, 4000)).save(file := io.BytesIO(), include=["experience"])
    fitted_policy = Policy.load(file)
    model = Agent.load(file, make_env("thermostat")).learn(300)
    online = model.experience().take(np.arange(4000, 4300))
    np.testing.assert_array_equal(online.actions, fitted_policy.predict(online.observations)[0])
    assert compute_undiscounted_return("thermostat", model) > 1.02 * compute_undiscounted_return(
        "thermostat", make_behavior_policy("thermostat", 0)
    )


@pytest.mark.parametrize("name", ["thermostat", "box thermostat"])
@pytest.mark.parametrize("epsilon", [0, 0.1])
@pytest.mark.slow
def test_estimate_value_requires_coverage(name, epsilon):
    env, data = make_env(name), simulate_dataset(name, epsilon)
    estimate = estimate_value(env.unwrapped.rule, data)
    assert estimate.value == pytest.approx(compute_discounted_return(name, env.unwrapped.rule), abs=0.6)
    assert (estimate.gain.low > 0) == (epsilon > 0)
    full_power = np.ones(1) if env.action_space.shape else 3
    for unsupported_policy in (lambda _: full_power, lambda _: 0 * full_power, lambda _: full_power / 3):
        with pytest.raises(NotCoveredError, match="does not cover"):
            estimate_value(unsupported_policy, data, action_space=env.action_space)
