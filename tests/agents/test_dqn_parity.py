"""The state that a callback can read and edit matches that under SB3's DQN."""

import copy
import threading

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from toys import Counter
from vpi_agents import VPI

EVENTS = ("training_start", "rollout_start", "step", "rollout_end", "training_end")
# DQN's networks, their training schedule and its buffer class, which have no counterpart.
NETWORK_ATTRIBUTES = {
    *("q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target", "_n_calls", "lr_schedule"),
    *("batch_size", "tau", "train_freq", "gradient_steps", "max_grad_norm", "target_update_interval", "n_steps"),
    *("exploration_fraction", "exploration_schedule", "use_sde_at_warmup"),
    *("optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs", "_episode_storage"),
}
COMPARED_ATTRIBUTES = (
    *("num_timesteps", "_total_timesteps", "_num_timesteps_at_start", "_episode_num", "_current_progress_remaining"),
    *("n_envs", "gamma", "seed", "verbose", "_last_obs", "_last_episode_starts", "observation_space", "action_space"),
)
COMPARED_LOCALS = (
    *("total_timesteps", "log_interval", "reset_num_timesteps", "progress_bar", "action_noise"),
    *("num_collected_steps", "num_collected_episodes", "continue_training", "new_obs", "rewards", "dones"),
)


class MutableInfo(gym.Wrapper):
    """Updates one array of its info in place."""

    def __init__(self):
        super().__init__(Counter())
        self.step_count = np.zeros(1)

    def step(self, action):
        self.step_count += 1
        return *self.env.step(action)[:4], {"nested": {"step_count": self.step_count}, "is_success": True}


class EventCallback(BaseCallback):
    """Calls `handler(callback, event)` at each event."""

    def __init__(self, handler):
        super().__init__()
        for event in EVENTS:
            setattr(self, f"_on_{event}", lambda event=event: handler(self, event) is not False)

    def _on_step(self):
        raise NotImplementedError


def make_dqn(env, **keywords):
    return DQN("MlpPolicy", env, train_freq=20, buffer_size=100, learning_starts=100, seed=0, **keywords)


def record_events(model):
    snapshots = []

    def take_snapshot(callback, event):
        local_variables = callback.locals
        snapshot = {name: getattr(model, name) for name in COMPARED_ATTRIBUTES}
        snapshot |= {name: local_variables[name] for name in COMPARED_LOCALS if name in local_variables}
        snapshot |= {
            "event": event,
            "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
            "successes": list(model.ep_success_buffer),
            "actions": [
                (local_variables[name].shape, local_variables[name].dtype)
                for name in local_variables
                if name.endswith("actions")
            ],
            "original_obs": model._last_original_obs if model.get_vec_normalize_env() else None,
        }
        infos = [{**info, "episode": sorted(info.get("episode", ()))} for info in local_variables.get("infos", ())]
        snapshots.append(copy.deepcopy(snapshot) | {"infos": infos})  # the infos are deliberately not copied

    callback = EventCallback(take_snapshot)
    model.learn(20 * model.n_envs, callback)
    return snapshots, set(callback.locals)


@pytest.mark.parametrize(
    "make_env",
    [
        MutableInfo,
        lambda: VecFrameStack(DummyVecEnv([MutableInfo] * 2), 2),
        lambda: VecNormalize(DummyVecEnv([MutableInfo] * 2)),
    ],
    ids=["plain", "stacked", "normalised"],
)
def test_attributes_and_locals_match_dqn_at_every_event(make_env):
    dqn, model = make_dqn(make_env()), VPI("RbfPolicy", make_env(), seed=0)
    (expected, expected_names), (actual, actual_names) = record_events(dqn), record_events(model)
    np.testing.assert_equal(actual, expected)
    assert expected_names - actual_names <= {"idx", "done", "__class__"}
    assert {name for name in vars(dqn) if not hasattr(model, name)} <= NETWORK_ATTRIBUTES


def shift_rewards(local_variables):
    local_variables["rewards"] += local_variables["new_obs"][:, 1]


def set_observations(local_variables):
    local_variables["new_obs"][:, 0] = 5


def set_dones(local_variables):
    local_variables["dones"] |= local_variables["new_obs"][:, 1] == 3


def clear_truncation(local_variables):
    local_variables["infos"][0]["TimeLimit.truncated"] = False


def replace_final_observation(local_variables):
    if local_variables["dones"][0]:
        local_variables["infos"][0]["terminal_observation"] = np.float32([9, 9])


@pytest.mark.parametrize(
    "edit", [shift_rewards, set_observations, set_dones, clear_truncation, replace_final_observation]
)
def test_callback_mutations_are_stored_as_under_dqn(edit):
    def apply_edits(local_variables, _):
        local_variables["buffer_actions"][:] = local_variables["self"].num_timesteps % 2
        edit(local_variables)
        return True

    expected = make_dqn(Counter()).learn(20, apply_edits).replay_buffer
    actual = VPI("RbfPolicy", Counter(), seed=0).learn(20, apply_edits).experience()
    for name in ("observations", "next_observations", "actions", "rewards"):
        np.testing.assert_array_equal(getattr(actual, name).ravel(), getattr(expected, name)[:20].ravel(), name)
    np.testing.assert_array_equal(actual.terminated, (expected.dones * (1 - expected.timeouts))[:20, 0])


def test_an_info_that_cannot_be_copied_is_passed_through():
    lock, env, received = threading.Lock(), Counter(), []
    step = env.step
    env.step = lambda action: (*step(action)[:4], {"lock": lock})
    VPI("RbfPolicy", env).learn(1, lambda local_variables, _: received.append(local_variables["infos"][0]["lock"]))
    assert received == [lock]


@pytest.mark.parametrize("recording_event", EVENTS)
def test_tensorboard_shows_the_hparams_of_a_callback(recording_event, tmp_path):
    def record_hparams(callback, event):
        if event == recording_event:
            callback.logger.record("hparams", HParam({"plant": "north"}, {"score": 0.0}), "stdout")
            callback.logger.dump()

    VPI("RbfPolicy", Counter(), tensorboard_log=str(tmp_path)).learn(5, EventCallback(record_hparams))
    events = EventAccumulator(str(tmp_path / "VPI_1")).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["plant"].string_value == "north"
