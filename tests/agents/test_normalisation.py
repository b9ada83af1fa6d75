"""Under VecNormalize, `model.policy` takes what the model takes. Files and explanations take raw observations."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from toys import collect_random_transitions, compute_mean_return, sample_observations
from vpi_agents import VPI, Policy, estimate_value
from vpi_agents.export import export_onnx

ENV_ID = "CartPole-v1"


@pytest.fixture(scope="module")
def model():
    env = VecNormalize(make_vec_env(ENV_ID, seed=0))
    trained = VPI("RbfPolicy", env, seed=0).learn(500)
    env.training = False
    return trained


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    model_path = tmp_path_factory.mktemp("normalised") / "model"
    model.save(model_path)
    return model_path


def test_policy_evaluates_like_its_model(model, path):
    env = model.get_env()

    def get_returns(predictor):
        env.seed(1)
        return evaluate_policy(predictor, env, 2, return_episode_rewards=True)[1]

    expected = get_returns(model)
    policies = [model.policy, VPI.load(path).policy, VPI.load(path, env).policy, copy.deepcopy(model.policy)]
    assert [get_returns(policy) for policy in policies] == [expected] * 4
    assert get_returns(Policy.load(path)) != expected


def test_every_policy_method_takes_normalised_observations(model, path):
    raw_policy, raw = Policy.load(path), np.r_[sample_observations(observation_count=50), [[0, 0, 0.6, 0]]]
    normalised = model.get_env().normalize_obs(raw)
    for policy in (model.policy, pickle.loads(pickle.dumps(model.policy))):
        np.testing.assert_allclose(policy.q_values(normalised), raw_policy.q_values(raw), atol=1e-3)
        np.testing.assert_array_equal(policy.explore(normalised, share=0)[0], raw_policy.predict(raw)[0])
        np.testing.assert_array_equal(policy.unfamiliar(normalised), raw_policy.unfamiliar(raw))
        assert policy.unfamiliar_inputs(normalised) == raw_policy.unfamiliar_inputs(raw)


def test_files_and_explanations_take_raw_observations(model, path, tmp_path):
    raw = sample_observations()
    expected = Policy.load(path).predict(raw)[0]
    model.policy.save(tmp_path / "policy")
    export_onnx(model.policy, tmp_path / "policy.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"observation": raw})[0]
    np.testing.assert_array_equal(exported, expected)
    np.testing.assert_array_equal(Policy.load(tmp_path / "policy").predict(raw)[0], expected)
    np.testing.assert_array_equal(VPI.load(path, ENV_ID).policy.predict(raw)[0], expected)
    explanation = model.explain(max_rules=2)
    assert [explanation.explain_observation(observation).action for observation in raw[:20]] == expected[:20].tolist()


def test_evaluator_and_estimate_value_accept_normalised_models(model, path):
    predictors = [Policy.load(path), model, model.policy, VPI.load(path)]
    assert len({compute_mean_return(predictor, lambda: gym.make(ENV_ID), 2) for predictor in predictors}) == 1
    dataset = collect_random_transitions(gym.make(ENV_ID), 1500)
    assert len({estimate_value(predictor, dataset, gamma=0.5).value for predictor in predictors[:3]}) == 1
