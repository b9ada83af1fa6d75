"""The Stable-Baselines3 contract, for both agents."""

import inspect
import io
import os

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toys import Counter, sample_observations
from vpi_agents import ODDSTD, VPI

ENV_ID = "CartPole-v1"


class EventRecorder(callbacks.BaseCallback):
    def __init__(self, stop_step=None):
        super().__init__()
        self.stop_step, self.events, self.step_records = stop_step, "", []

    def _on_training_start(self):
        self.events += "["

    def _on_training_end(self):
        self.events += "]"

    def _on_rollout_start(self):
        self.events += "("

    def _on_rollout_end(self):
        self.events += ")"

    def _on_step(self):
        self.events += "."
        self.step_records.append((self.num_timesteps, len(self.model.replay_buffer), self.model._n_updates))
        return self.num_timesteps != self.stop_step


def test_is_a_base_algorithm_with_the_signatures_of_dqn(Agent):
    assert issubclass(Agent, BaseAlgorithm)
    assert list(inspect.signature(Agent.learn).parameters) == list(inspect.signature(DQN.learn).parameters)
    assert list(inspect.signature(Agent.predict).parameters) == [
        *inspect.signature(DQN.predict).parameters,
        "action_masks",
    ]


def test_callbacks_run_before_a_step_is_stored_and_fits_come_between_rollouts(Agent):
    recorder = EventRecorder()
    Agent("RbfPolicy", ENV_ID, seed=0).learn(350, recorder)
    assert recorder.events == f"[({'.' * 249})({'.' * 80})({'.' * 21})]"
    assert recorder.step_records[248:250] == [(249, 248, 0), (250, 249, 1)] and recorder.step_records[-1] == (
        350,
        349,
        2,
    )
    assert (len(recorder.model.replay_buffer), recorder.model._n_updates) == (350, 3)


class LocalsRecorder(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.step_records, self.rollout_end_steps = [], []

    def _on_step(self):
        model, local_variables = self.model, self.locals
        counts = (
            model.replay_buffer.size(),
            model._episode_num,
            len(model.ep_info_buffer),
            local_variables["dones"].tolist(),
        )
        observations = model._last_obs, local_variables["new_obs"]
        self.step_records.append((self.num_timesteps, model._current_progress_remaining, counts, observations))
        assert local_variables["env"] is model.get_env() and local_variables["replay_buffer"] is model.replay_buffer
        local_variables["rewards"] *= 3
        return self.num_timesteps < 20

    def _on_rollout_end(self):
        self.rollout_end_steps.append(self.num_timesteps)


def test_callback_reads_and_edits_the_same_locals_as_under_dqn(Agent):
    dqn_recorder, agent_recorder = LocalsRecorder(), LocalsRecorder()
    dqn = DQN("MlpPolicy", Counter(), train_freq=100).learn(40, dqn_recorder)
    model = Agent("RbfPolicy", Counter()).learn(40, agent_recorder)
    np.testing.assert_equal(agent_recorder.step_records, dqn_recorder.step_records)
    assert agent_recorder.rollout_end_steps == dqn_recorder.rollout_end_steps == [] and set(dqn_recorder.locals) - set(
        agent_recorder.locals
    ) <= {"idx", "done", "__class__"}
    assert (
        model.experience().rewards.tolist() == [3] * 20 and dqn.replay_buffer.rewards[:19].ravel().tolist() == [3] * 19
    )


def test_assigning_a_setting_equals_passing_the_keyword(Agent, tmp_path):
    settings = {"gamma": 0.5, "learning_starts": 400, "buffer_size": 300, "n_centres": 30, "exploration_fade": 5}
    constructed, assigned = Agent("RbfPolicy", ENV_ID, seed=0, **settings), Agent("RbfPolicy", ENV_ID, seed=0)
    for name, value in settings.items():
        setattr(assigned, name, value)
    np.testing.assert_array_equal(
        assigned.learn(500).q_values(sample_observations()), constructed.learn(500).q_values(sample_observations())
    )
    assert assigned.q_values(sample_observations()).max() <= 2 and len(assigned.replay_buffer) == 300
    assigned.save(tmp_path / "model")
    assert {name: getattr(Agent.load(tmp_path / "model"), name) for name in settings} == settings


def test_setting_assigned_between_learn_calls_takes_effect():
    model = VPI("RbfPolicy", ENV_ID, seed=0).learn(300)
    fit_count = model._n_updates
    model.learning_starts, model.gamma = 10_000, 0.5
    assert model.learn(500)._n_updates == fit_count + 1 and model.q_values(sample_observations()).max() <= 2


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [("gamma", 2, "from 0 to 1"), ("learning_rate", 0.1, "no network"), ("exploration_rate", 0, "deterministic")],
)
def test_invalid_assignment_error_names_the_fix(name, value, fix):
    with pytest.raises(ValueError, match=fix):
        setattr(VPI("RbfPolicy", ENV_ID), name, value)


@pytest.mark.parametrize(
    ("save_name", "load_name"), [("rb", "rb.pkl"), ("rb", "rb"), ("rb.pkl", "rb"), ("rb.x", "rb.x")]
)
def test_buffer_file_names_match_dqn(save_name, load_name, tmp_path):
    for model in (DQN("MlpPolicy", ENV_ID, buffer_size=50), VPI("RbfPolicy", ENV_ID)):
        model.learn(20).save_replay_buffer(tmp_path / type(model).__name__ / save_name)
        model.learn(20).load_replay_buffer(tmp_path / type(model).__name__ / load_name)
        assert model.replay_buffer.size() == 20
    assert os.listdir(tmp_path / "DQN") == os.listdir(tmp_path / "VPI")


@pytest.mark.parametrize("name", ["add", "sample", "rewards"])
def test_unsupported_sb3_buffer_attributes_name_the_alternative(name):
    with pytest.raises(AttributeError, match=r"experience\(\).*fit\("):
        getattr(VPI("RbfPolicy", ENV_ID).replay_buffer, name)


def test_falsy_callback_result_stops_training_immediately(Agent):
    model = Agent("RbfPolicy", ENV_ID, seed=0).learn(1000, EventRecorder(stop_step=270))
    assert (model.num_timesteps, len(model.replay_buffer), model._n_updates) == (270, 270, 1)


def test_total_timesteps_rounds_up_to_a_vector_step_and_can_continue(Agent):
    model, recorder = Agent("RbfPolicy", make_vec_env(ENV_ID, 3), seed=0), EventRecorder()
    assert model.learn(100).num_timesteps == 102
    assert model.learn(9, recorder, reset_num_timesteps=False).num_timesteps == 111
    assert recorder.locals["total_timesteps"] == 111 and len(recorder.step_records) == 3
    assert model.learn(9).num_timesteps == 9 and len(model.replay_buffer) == 120


def test_sb3_callbacks(Agent, tmp_path):
    evaluation = callbacks.EvalCallback(
        make_vec_env(ENV_ID, seed=1),
        callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(100),
        callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(50),
        **{"eval_freq": 250, "n_eval_episodes": 2, "best_model_save_path": tmp_path, "log_path": tmp_path},
    )
    checkpoints = callbacks.CheckpointCallback(250, tmp_path, save_replay_buffer=True)
    periodic = callbacks.EveryNTimesteps(100, periodic_recorder := EventRecorder())
    model = Agent("RbfPolicy", ENV_ID, seed=0)
    model.learn(5000, [evaluation, checkpoints, periodic, callbacks.LogEveryNTimesteps(100)], progress_bar=True)
    assert model.num_timesteps < 5000 and evaluation.best_mean_reward >= 100
    assert len(periodic_recorder.step_records) == model.num_timesteps // 100
    np.testing.assert_array_equal(
        Agent.load(tmp_path / "best_model").q_values(sample_observations()), model.q_values(sample_observations())
    )
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_250_steps.pkl")
    assert len(model.replay_buffer) == 250 and Agent.load(tmp_path / "rl_model_250_steps.zip").num_timesteps == 250
    assert model.learn(10**6, callbacks.StopTrainingOnMaxEpisodes(2))._episode_num == 2
    assert model.learn(100, lambda *_: False).num_timesteps == 1


def test_learns_in_subprocesses(Agent):
    env = make_vec_env(ENV_ID, 2, seed=0, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = Agent("RbfPolicy", env, seed=0).learn(2000)
    assert evaluate_policy(model, env, 2)[0] > 100
    env.close()


def test_predict_shapes_before_and_after_a_fit(Agent):
    model, batch = Agent("RbfPolicy", ENV_ID, seed=0), sample_observations()
    for _ in range(2):
        action, state = model.predict(batch[0], deterministic=True)
        assert np.shape(action) == () and model.action_space.contains(action) and state is None
        assert model.predict(batch[:1])[0].shape == (1,) and model.q_values(batch[0].tolist()).shape == (2,)
        np.testing.assert_array_equal(model.predict(batch, deterministic=True)[0], model.q_values(batch).argmax(axis=1))
        np.testing.assert_allclose(model.q_values(batch[3]), model.q_values(batch)[3], rtol=1e-9)
        model.learn(300)


def test_stochastic_predict_is_epsilon_greedy(Agent):
    model = Agent("RbfPolicy", ENV_ID, exploration_initial_eps=0.4, exploration_final_eps=0.4, seed=0).learn(300)
    batch = np.tile(sample_observations(), (20, 1))
    assert np.mean(model.predict(batch)[0] != model.predict(batch, deterministic=True)[0]) == pytest.approx(
        0.2, abs=0.03
    )


def test_tensorboard_has_sb3_tags_train_tags_and_settings(Agent, tmp_path):
    model = Agent("RbfPolicy", ENV_ID, seed=0, tensorboard_log=str(tmp_path), gamma=0.97)
    model.learn(400, callbacks.EvalCallback(make_vec_env(ENV_ID), eval_freq=200, n_eval_episodes=1))
    model.save(tmp_path / "model")
    Agent.load(tmp_path / "model", ENV_ID).learn(100, reset_num_timesteps=False)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == [f"{Agent.__name__}_1"]
    events = EventAccumulator(str(tmp_path / f"{Agent.__name__}_1")).Reload()
    train_tags = [
        "bellman_error",
        "atoms_chosen",
        "atoms_available",
        "fit_seconds",
        "learned_atom_weight",
        "nonzero_weights",
    ]
    for tag in ["rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps", *(f"train/{name}" for name in train_tags)]:
        steps = [event.step for event in events.Scalars(tag)]
        assert steps == sorted(steps) and {400, 500} <= set(steps), tag
    assert [event.step for event in events.Scalars("eval/mean_reward")] == [200, 400]
    assert b"gamma: 0.97" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    assert events.PluginTagToContent("hparams")


def test_set_logger(Agent, tmp_path):
    model = Agent("RbfPolicy", ENV_ID, seed=0)
    model.set_logger(configure(str(tmp_path), ["csv", "json", "log"]))
    model.learn(260)
    assert "train/bellman_error" in (tmp_path / "progress.csv").read_text().splitlines()[0]


def test_save_and_load(Agent, tmp_path):
    model = Agent("RbfPolicy", ENV_ID, seed=0, gamma=0.98, n_centres=50).learn(400)
    model.save(tmp_path / "new directory" / "gamma0.98")
    assert (tmp_path / "new directory" / "gamma0.98.zip").exists()
    loaded = Agent.load(tmp_path / "new directory" / "gamma0.98", device="cpu")
    assert loaded.describe() == model.describe() and loaded.num_timesteps == 400
    model.save(stream := io.BytesIO())
    changed = Agent.load(
        stream, gym.make(ENV_ID), custom_objects={"learning_rate": 0, "ridge": 2}, gamma=0.5, verbose=1, n_centres=9
    )
    assert (changed.gamma, changed.ridge, changed.verbose) == (0.5, 2, 1)
    assert changed.dictionary.n_centres == 9
    np.testing.assert_array_equal(changed.q_values(sample_observations()), model.q_values(sample_observations()))
    with pytest.raises(ValueError, match="observation_space"):
        Agent.load(stream, "MountainCar-v0")
    with pytest.raises(ValueError, match="that agent's class"):
        (VPI if Agent is ODDSTD else ODDSTD).load(stream)
    with pytest.raises(ValueError, match="set_env"):
        loaded.learn(10)


def test_load_with_another_preset_matches_the_constructor(Agent):
    presets = [None, *Agent.learner_type.settings_type.presets]
    for saved_preset in presets:
        Agent("RbfPolicy", ENV_ID, seed=0, preset=saved_preset, gamma=0.9).learn(30).save(stream := io.BytesIO())
        for preset in presets:
            expected = Agent("RbfPolicy", ENV_ID, seed=0, preset=preset, gamma=0.9, iterations=2).describe()
            assert Agent.load(stream, custom_objects={"preset": preset, "iterations": 2}).describe() == expected
            loaded = Agent.load(stream, ENV_ID, preset=preset, iterations=2)
            assert loaded.describe() == expected
            assert np.isfinite(loaded.learn(40).q_values(sample_observations())).all() and loaded._n_updates > 1


def test_parameters_transfer_between_models(Agent, tmp_path):
    trained = Agent("RbfPolicy", ENV_ID, seed=0).learn(300)
    trained.save(tmp_path / "model")
    for source in (trained.get_parameters(), tmp_path / "model"):
        untrained = Agent("RbfPolicy", ENV_ID)
        untrained.set_parameters(source)
        np.testing.assert_array_equal(
            untrained.q_values(sample_observations()), trained.q_values(sample_observations())
        )
        with pytest.raises(ValueError, match="other spaces"):
            Agent("RbfPolicy", "MountainCar-v0").set_parameters(source)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"learning_rate": 1e-3, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}},
            "Remove batch_size, learning_rate, net_arch",
        ),
        ({"gama": 0.9}, "did you mean gamma"),
        ({"gamma": 1.0}, "no bound"),
        ({"gamma": "high"}, "number from 0 to 1"),
        ({"buffer_size": 0.5}, "an integer"),
        ({"preset": "best"}, "use paper"),
        ({"n_tiles": 5}, "no setting 'n_tiles'"),
        ({"kernel": "cubic"}, "matern or gaussian"),
        ({"feature_names": ["x"]}, "each of 4 inputs"),
    ],
)
def test_invalid_setting_error_names_the_fix(Agent, keywords, message):
    with pytest.raises(ValueError, match=message):
        Agent("RbfPolicy", ENV_ID, **keywords)


def test_settings_accept_yaml_value_types(Agent):
    model = Agent("rbf+tiles", ENV_ID, buffer_size=1e5, ridge="1e-2", widths=[0.5, 1], policy_kwargs={"n_tiles": 9})
    assert (model.buffer_size, model.ridge) == (100_000, 0.01)
    assert model.dictionary.members[0].widths == (0.5, 1) and model.dictionary.members[1].n_tiles == 9
