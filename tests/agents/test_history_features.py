"""Agents with `memory=True`, through SB3's evaluation, `predict`, ONNX export, explanations and offline fits."""

import io
from functools import cache

import numpy as np
import onnxruntime
import pytest
from _families import Delay
from _suite_tasks import MEMORY
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from toys import compute_mean_return
from vpi_agents import VPI, Policy, estimate_value
from vpi_agents.dictionaries import Features
from vpi_agents.export import export_onnx
from vpi_agents.policy.history import HISTORY_WINDOW

make_position_only_cartpole = MEMORY["blind-cartpole"].task.make


@cache
def train_model(case_name):
    return VPI("RbfPolicy", MEMORY[case_name].task.make(), seed=0, memory=True).learn(1500)


def test_agent_learns_cartpole_without_velocities_under_sb3_wrappers_and_callbacks(Agent, tmp_path):
    envs, eval_envs = (VecNormalize(make_vec_env(make_position_only_cartpole, 2, seed)) for seed in (0, 10))
    callback = EvalCallback(eval_envs, eval_freq=700, n_eval_episodes=2, verbose=0)
    model = Agent("RbfPolicy", envs, seed=0, memory=True).learn(3000, callback)
    assert callback.best_mean_reward > 300
    model.save(tmp_path / "model")
    for predictor in (Policy.load(tmp_path / "model"), model):
        assert compute_mean_return(predictor, make_position_only_cartpole, 4) > 300
    assert Agent.load(tmp_path / "model", make_position_only_cartpole()).learn(10).policy.history_features


def test_missing_or_mismatched_state_raises_an_error_that_shows_the_usage():
    model = train_model("blind-cartpole")
    for method in (model.predict, model.policy.predict, model.q_values, model.policy.explore, model.explain):
        with pytest.raises(ValueError, match=r"action, state = model\.predict"):
            method([0.0, 0.0])
    with pytest.raises(ValueError, match="remembers the past"):
        model.predict(np.zeros((2, 2)), episode_start=[True, False])
    with pytest.raises(ValueError, match="state does not fit 2"):
        model.predict(np.zeros((2, 2)), model.predict([0.0, 0.0], episode_start=True)[1])
    assert evaluate_policy(model.policy, make_vec_env(make_position_only_cartpole, 2, 0), 2)[0] > 100


def test_maskable_evaluation_error_names_the_function_that_discards_the_state():
    env = make_vec_env(lambda: ActionMasker(make_position_only_cartpole(), lambda _: [True, True]))
    with pytest.raises(ValueError, match="maskable evaluate_policy and MaskableEvalCallback discard"):
        evaluate_with_masks(train_model("blind-cartpole"), env, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, None])
def test_non_finite_state_is_rejected(value):
    model = train_model("blind-cartpole")
    state = np.array(model.predict([0.0, 0.0], episode_start=True)[1]).tolist()
    state[0][3][0][1] = value
    for method in (model.predict, model.q_values, model.explain, model.policy.predict, model.policy.explore):
        with pytest.raises(ValueError, match="state contains NaN or infinity"):
            method([0.0, 0.0], state=state)


@pytest.mark.parametrize("source", ["constructor", "assignment", "load"])
def test_explore_returns_a_state_that_stays_valid_across_the_first_fit(source):
    model = VPI("RbfPolicy", make_position_only_cartpole(), seed=0, memory=source != "assignment")
    if source == "assignment":
        assert len(model.learn(20).policy.explore([0.0, 0.0])) == 2
        model.memory = True
    elif source == "load":
        model.save(file := io.BytesIO())
        model = VPI.load(file, make_position_only_cartpole())
    _, _, state = model.policy.explore([0.5, 0.25], episode_start=True)
    assert state[0][0, 0, :2].tolist() == [0.5, 0.25] and model.predict([0.0, 0.0])[0] in (0, 1)
    _, _, state = model.learn(260).policy.explore([0.0, 0.0], state=state)
    assert state[0][1, 0, :2].tolist() == [0.5, 0.25]


@pytest.mark.parametrize("case_name", ["blind-cartpole", "reactor"])
def test_onnx_actions_and_state_match_the_policy(case_name, tmp_path):
    policy, envs = train_model(case_name).policy, make_vec_env(MEMORY[case_name].task.make, 3, 0)
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observations, state, onnx_state = envs.reset(), None, np.zeros((HISTORY_WINDOW, 3, policy.coder.feature_count + 1))
    for step in range(40):
        episode_starts = np.array([not step, step % 7 == 0, step % 20 == 0])
        actions, state = policy.predict(observations, state, episode_starts)
        onnx_inputs = {"observation": observations, "state": onnx_state, "episode_start": episode_starts}
        onnx_actions, onnx_state = session.run(["action", "next_state"], onnx_inputs)
        np.testing.assert_array_equal(onnx_actions, actions)
        np.testing.assert_allclose(onnx_state, state[0])
        observations = envs.step(actions)[0]


def test_explanation_names_the_lag_features():
    model = train_model("reactor")
    explanation = model.explain(max_rules=4)
    assert "action 4 steps ago" in explanation.names and "action 4 steps ago" in str(explanation)
    assert explanation.figure() and model.explain([90.0], episode_start=True, max_rules=4).rule in list(
        explanation.rules
    )
    assert (
        compute_mean_return(
            train_model("blind-cartpole").explain(env=make_position_only_cartpole, max_rules=4).rules,
            make_position_only_cartpole,
            2,
        )
        > 30
    )


def test_disabled_memory_warns_under_partial_observability_and_changes_are_validated(recwarn):
    VPI("RbfPolicy", "CartPole-v1", seed=0).learn(400)
    assert not [warning for warning in recwarn if "memory" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"change of obs\[0\] in 1 step: try memory=True"):
        model = VPI("RbfPolicy", MEMORY["blind-mountain-car"].task.make(), seed=0).learn(400)
    model.memory = True
    assert model.learn(100, reset_num_timesteps=False).policy.history_features
    model.memory = False
    with pytest.raises(ValueError, match="keep memory=True"):
        model.train()
    with pytest.raises(ValueError, match="use a built-in one"):
        VPI(Features(np.square), "CartPole-v1", memory=True)


def test_offline_gain_estimate_accounts_for_a_delayed_cost():
    family = Delay(np.random.default_rng(0))
    family.lag, family.cost, family.epsilon = 5, 2, 1.0
    data = family.generate_dataset(4000, np.random.default_rng(0))
    report = VPI("RbfPolicy", None, seed=0).fit(data).fit_report
    assert report.verdict == "kept" and "action 5 steps ago: try memory=True" in report.advice

    VPI("RbfPolicy", None, seed=0, memory=True).fit(data).save(file := io.BytesIO())
    policy = Policy.load(file)
    state, actions = None, []
    for step, observation in enumerate(data.observations[:200]):
        action, state = policy.predict(observation, state, not step)
        actions.append(action)
    assert policy.fit_report.verdict == "better" and np.mean(actions) < 0.02
    # The gain over the uniform behavior policy of never taking action 1.
    expected_gain = 0.5 * (2 * 0.99**5 - 1) * 100
    for gain in (policy.fit_report.gain, estimate_value(policy, data).gain):
        assert gain.low < expected_gain < gain.high and gain.value == pytest.approx(expected_gain, rel=0.2)
