"""Resuming restores the full training state, and several short calls of `learn` are equivalent to a long one."""

import io
import shutil

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import CheckpointCallback

from toys import collect_random_transitions, compute_mean_return, sample_observations
from vpi_agents import VPI, Policy
from vpi_agents.data import archive

CARTPOLE, MOUNTAIN_CAR, PENDULUM = "CartPole-v1", "MountainCar-v0", "Pendulum-v1"


def assert_same_transitions(first, second):
    np.testing.assert_equal(first.experience().get_columns(), second.experience().get_columns())


@pytest.mark.parametrize(
    ("env_id", "steps", "resume_count"), [(CARTPOLE, 300, 5), (CARTPOLE, 7, 45), ("FrozenLake-v1", 200, 4)]
)
def test_resuming_from_files_equals_resuming_in_memory(Agent, env_id, steps, resume_count, tmp_path):
    in_memory = Agent("RbfPolicy", env_id, seed=0, exploration_fade=50)
    in_memory.save(tmp_path / "model")
    for resume_index in range(resume_count):
        resumed = Agent.load(tmp_path / "model", env_id)
        in_memory.set_env(env_id)
        for model in (in_memory, resumed):
            model.get_env().seed(resume_index)
            model.learn(steps, reset_num_timesteps=False)
        resumed.save(tmp_path / "model")
    assert_same_transitions(resumed, in_memory)
    np.testing.assert_array_equal(resumed.policy.q.weights, in_memory.policy.q.weights)
    assert len(resumed.replay_buffer) == steps * resume_count
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.experience", "model.zip"]


def test_checkpoint_contains_all_transitions_up_to_its_step(tmp_path):
    model = VPI("RbfPolicy", CARTPOLE, seed=0).learn(400, CheckpointCallback(200, tmp_path))
    assert len(VPI.load(tmp_path / "rl_model_200_steps.zip").replay_buffer) == 200
    assert_same_transitions(VPI.load(tmp_path / "rl_model_400_steps.zip"), model)
    assert_same_transitions(VPI("RbfPolicy", CARTPOLE, seed=0).learn(400), model)


@pytest.mark.parametrize(("interrupted_file", "expected_steps"), [("model.zip", 100), ("model.experience", 150)])
def test_interrupted_save_leaves_a_model_with_a_matching_buffer(
    interrupted_file, expected_steps, tmp_path, monkeypatch
):
    model = VPI("RbfPolicy", CARTPOLE, seed=0).learn(100)
    model.save(tmp_path / "model")
    replace_file = archive.replace_file

    def replace_or_interrupt(source, target):
        if target.name == interrupted_file:
            raise KeyboardInterrupt
        replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(archive, "replace_file", replace_or_interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                model.learn(50, reset_num_timesteps=False).save(tmp_path / "model")
    loaded = VPI.load(tmp_path / "model")
    assert len(loaded.replay_buffer) == loaded.num_timesteps == expected_steps
    model.save(tmp_path / "model")
    assert len(list(tmp_path.iterdir())) == 2


def test_buffer_of_another_checkpoint_is_not_loaded(tmp_path):
    for name, seed in (("first", 0), ("second", 1)):
        VPI("RbfPolicy", CARTPOLE, seed=seed).learn(100).save(tmp_path / name)
    shutil.copy(tmp_path / "second.zip", tmp_path / "first.zip")
    with pytest.warns(UserWarning, match="another save"):
        assert VPI.load(tmp_path / "first").experience() is None


def test_buffer_is_saved_for_a_file_object_and_only_on_request_for_a_stream(tmp_path):
    model = VPI("RbfPolicy", CARTPOLE, seed=0).learn(100)
    with open(tmp_path / "model.zip", "wb") as file:
        model.save(file)
    with open(tmp_path / "model.zip", "rb") as file:
        assert_same_transitions(VPI.load(file), model)
    model.save(stream_without_buffer := io.BytesIO())
    model.save(stream_with_buffer := io.BytesIO(), include=["experience"])
    assert VPI.load(stream_without_buffer).experience() is None
    assert_same_transitions(VPI.load(stream_with_buffer), model)


@pytest.mark.filterwarnings("ignore:The policy is unchanged")
@pytest.mark.parametrize("env_id", [CARTPOLE, MOUNTAIN_CAR])
def test_model_loaded_without_its_buffer_predicts_explains_and_keeps_its_return(env_id, tmp_path):
    model = VPI("RbfPolicy", env_id, seed=0).learn(5000)
    model.save(tmp_path / "model", exclude=["experience"])
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]
    loaded = VPI.load(tmp_path / "model", env_id)
    np.testing.assert_array_equal(
        loaded.q_values(sample_observations(env_id)), model.q_values(sample_observations(env_id))
    )
    np.testing.assert_allclose(loaded.explain().relevance, model.explain().relevance, atol=0.2)
    min_return = min(compute_mean_return(model, lambda: gym.make(env_id), 20), gym.spec(env_id).reward_threshold)
    for steps in (50, 500, 3000, 3000):
        loaded.learn(steps).save(tmp_path / "model")
        loaded = VPI.load(tmp_path / "model", env_id)
        assert compute_mean_return(loaded, lambda: gym.make(env_id), 20) >= min_return


def test_undertrained_model_loaded_without_its_buffer_improves():
    VPI("RbfPolicy", CARTPOLE, seed=0).learn(20).save(file := io.BytesIO())
    loaded = VPI.load(file, CARTPOLE)
    assert compute_mean_return(loaded, lambda: gym.make(CARTPOLE)) < 200
    assert compute_mean_return(loaded.learn(10_000), lambda: gym.make(CARTPOLE)) >= 475


def test_short_learn_calls_improve_a_model_loaded_without_its_buffer():
    VPI("RbfPolicy", PENDULUM, seed=0).learn(300).save(file := io.BytesIO())
    loaded = VPI.load(file, PENDULUM)
    assert compute_mean_return(loaded, lambda: gym.make(PENDULUM)) < -600
    with pytest.warns(UserWarning, match="unchanged: it was fitted on 300 rows"):
        loaded.learn(150)
    for _ in range(24):
        loaded.learn(150)
    assert compute_mean_return(loaded, lambda: gym.make(PENDULUM)) > -250


@pytest.mark.filterwarnings("ignore:The policy is unchanged")
def test_model_repeatedly_loaded_without_its_buffer_is_eventually_refitted():
    model = VPI("RbfPolicy", CARTPOLE, seed=0).learn(400)
    transition_counts = []
    for _ in range(3):
        model.save(file := io.BytesIO())
        model = VPI.load(file, CARTPOLE).learn(150)
        transition_counts.append(model.policy.q.transition_count)
    assert transition_counts == [400, 400, 150]


@pytest.mark.slow
def test_short_learn_calls_without_a_reset_solve_cartpole():
    returns = []
    for seed in range(5):
        model = VPI("RbfPolicy", CARTPOLE, seed=seed)
        for _ in range(40):
            model.learn(50, reset_num_timesteps=False)
        returns.append(compute_mean_return(model, lambda: gym.make(CARTPOLE)))
    assert np.median(returns) >= 475


def test_fit_report_is_cleared_when_its_policy_is_replaced():
    model = VPI("RbfPolicy", CARTPOLE, seed=0).fit(collect_random_transitions(gym.make(CARTPOLE), 1000))
    evaluated_q, report = model.policy.q, model.fit_report
    assert model.learn(20).policy.q is evaluated_q and model.fit_report is report
    model.learn(200).save(file := io.BytesIO())
    assert model.policy.q is not evaluated_q and model.fit_report is None and Policy.load(file).fit_report is None
