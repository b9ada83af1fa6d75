import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

from toys import Guess, TableMDP, collect_random_transitions, sample_observations
from vpi_agents import VPI
from vpi_agents.dictionaries import Features
from vpi_agents.export import export_onnx

MIXED_SPACE = gym.spaces.Tuple([gym.spaces.Discrete(5), gym.spaces.Box(-1, 1, (2,))])


def assert_export_matches_policy(model, observations, path):
    export_onnx(model.policy, path)
    actions, values, _ = onnxruntime.InferenceSession(path).run(
        None, {"observation": observations.astype(model.policy.coder.dtype)}
    )
    expected = model.policy.compute_head_values(observations).T
    np.testing.assert_allclose(values, expected, rtol=1e-7, atol=1e-7)
    has_unique_maximum = np.diff(np.sort(expected)[:, -2:]).ravel() > 1e-6
    assert has_unique_maximum.mean() > 0.9
    np.testing.assert_array_equal(
        actions[has_unique_maximum],
        model.policy.predict(model.policy.coder.decode(observations), deterministic=True)[0][has_unique_maximum],
    )


@pytest.mark.parametrize("policy", ["rbf", "tiles"])
def test_onnxruntime_matches_predict(Agent, policy, tmp_path):
    assert_export_matches_policy(
        Agent(policy, "CartPole-v1", seed=0).learn(600),
        sample_observations(observation_count=10_000),
        tmp_path / "policy.onnx",
    )


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        (lambda: TableMDP(start=-1), {}),
        (lambda: Guess(MIXED_SPACE, lambda obs: obs[0] % 2), {"kernel": "gaussian"}),
        (lambda: TableMDP(observation_type="box"), {}),
    ],
    ids=["table", "mixed", "recurring states"],
)
def test_tabular_and_indicator_atoms_match_predict(make_env, settings, tmp_path):
    model = VPI("rbf", make_env(), seed=0, **settings).learn(500)
    assert_export_matches_policy(model, model.experience().observations, tmp_path / "policy.onnx")


def test_learned_atoms_match_predict(tmp_path):
    env = Guess(gym.spaces.Box(-1, 1, (1,)), lambda x: x[0] > 0)
    model = VPI("rbf", env, seed=0, n_centres=2, preset="paper", iterations=10).learn(500)
    assert {type(atom.link).__name__ for atom in model.policy.q.learned_atoms} == {"Truncation", "Sigmoid"}
    assert_export_matches_policy(model, model.experience().observations, tmp_path / "policy.onnx")


def test_an_offline_model_exports_its_action_support(tmp_path):
    columns = collect_random_transitions(gym.make("CartPole-v1"), 2000)
    is_retained = (columns["actions"] == 0) | (columns["observations"][:, 3] > 0)
    model = VPI("rbf", "CartPole-v1", seed=0)
    model.fit({name: column[is_retained] for name, column in columns.items()}, allow_unproved=True)
    assert not model.policy.q.action_support.allowed.all()
    assert_export_matches_policy(model, columns["observations"], tmp_path / "policy.onnx")


@pytest.mark.parametrize("policy", ["wavelets", "fourier", Features(np.sin)])
def test_error_for_unsupported_dictionary_suggests_policy_load(policy, tmp_path):
    with pytest.raises(ValueError, match=r"Policy\.load"):
        export_onnx(VPI(policy, "CartPole-v1", seed=0).learn(260).policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
