from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3
import yaml
from gymnasium import spaces
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from toys import Guess
from vpi_agents import compare
from vpi_agents.experiments.baselines import (
    BaselineHyperparameters,
    build_baseline,
    find_zoo_hyperparameters,
    wrap_for_sb3,
)
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, Entrant, run_benchmark
from vpi_agents.experiments.tasks import Task
from vpi_envs import Battery

DISCRETE_ENV_IDS = ("CartPole-v1", "MountainCar-v0", "Acrobot-v1")
CONTINUOUS_ENV_IDS = ("Pendulum-v1", "MountainCarContinuous-v0")


@pytest.mark.parametrize(
    ("algo", "env_id"),
    [
        *product(["dqn", "qrdqn", "ppo", "a2c"], DISCRETE_ENV_IDS),
        *product(["ppo", "a2c", "sac", "td3", "tqc"], CONTINUOUS_ENV_IDS),
    ],
)
def test_hyperparameters_match_the_zoo(algo, env_id):
    expected = yaml.safe_load((Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml").read_text())[env_id]
    hyperparameters = find_zoo_hyperparameters(algo, gym.make(env_id))
    assert expected.pop("policy") == "MlpPolicy" and hyperparameters.is_tuned
    assert (hyperparameters.timesteps, hyperparameters.n_envs) == (
        expected.pop("n_timesteps"),
        expected.pop("n_envs", 1),
    )
    if "noise_type" in expected:
        noise = hyperparameters.model_kwargs.pop("action_noise")
        assert isinstance(noise, OrnsteinUhlenbeckActionNoise) == (expected.pop("noise_type") != "normal")
        assert f"sigma=[{expected.pop('noise_std')}]" in repr(noise)
    assert hyperparameters.normalize == expected.pop("normalize", False) and set(hyperparameters.model_kwargs) == set(
        expected
    )
    for name, actual in hyperparameters.model_kwargs.items():
        if isinstance(actual, LinearSchedule):
            assert (actual(1.0), actual(0.0)) == (float(expected[name].removeprefix("lin_")), 0)
        elif isinstance(actual, dict):
            assert expected[name] == f"dict({', '.join(f'{key}={value}' for key, value in actual.items())})"
        else:
            assert actual == expected[name]


def test_wrapped_tasks_inherit_hyperparameters_and_unknown_tasks_use_defaults():
    for task in (Task("MountainCar-v0", noise_inputs=3), Task("vpi_envs/NoisyMountainCar-v0")):
        hyperparameters = find_zoo_hyperparameters("ppo", task.make())
        assert hyperparameters == find_zoo_hyperparameters("ppo", gym.make("MountainCar-v0"))
    model = build_baseline("ppo", hyperparameters, task.make, 0)
    assert model.n_envs == 16 and model.get_vec_normalize_env().norm_reward
    assert not find_zoo_hyperparameters("ppo", gym.make("Taxi-v4")).is_tuned
    assert not find_zoo_hyperparameters(
        "ppo", Task("Pendulum-v1", action_levels=3).make()
    ).is_tuned  # that entry needs a Box
    default_entry = find_zoo_hyperparameters("td3", gym.make("vpi_envs/Thermostat-v0", continuous=True))
    assert not default_entry.is_tuned and "action_noise" in default_entry.model_kwargs


def test_default_entrants_support_each_task_and_the_report_lists_mask_users(tmp_path):
    tasks = {"box": "Pendulum-v1", "switches": "vpi_envs/Heaters-v0", "masked": "vpi_envs/Battery-v0"}
    result = compare(tasks, seeds=1, timesteps=20, episode_cap=2, jobs=1, logs=tmp_path)
    assert not result.failures
    assert {task: [summary.entrant for summary in result.summaries if summary.task == task][2:] for task in tasks} == {
        "box": ["sac", "ppo"],
        "switches": ["ppo"],
        "masked": ["dqn", "ppo", "maskable-ppo"],
    }
    report = (result.folder / "report.html").read_text()
    assert report.count("used the action masks") == report.count("masks: vpi, odds-td, maskable-ppo.") == 1


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("td3", "Pendulum-v1"),
        ("tqc", "Pendulum-v1"),
        ("maskable-ppo", "Taxi-v4"),
        ("maskable-ppo", partial(Battery, True)),
    ],
)
def test_remaining_baselines_train_and_evaluate(algo, env):
    result = run_benchmark(
        BenchmarkRun(Task(env, episodes=2), Entrant(algo), 0, BenchmarkConfig(timesteps=110, episode_cap=30))
    )
    assert result.get("steps") == 110, result


OFFSET_DISCRETE = spaces.Discrete(3, start=-1)
OFFSET_MULTI_DISCRETE = spaces.MultiDiscrete([2, 3], start=[5, -4])


class ActionCheckingEnv(Guess):
    """Rewards the action -1, and raises on an action outside its space."""

    def __init__(self, space):
        super().__init__(space, lambda _: -1)
        self.action_space = OFFSET_DISCRETE

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(action)


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
@pytest.mark.parametrize(
    "space",
    [
        OFFSET_DISCRETE,
        OFFSET_MULTI_DISCRETE,
        spaces.MultiDiscrete([[2, 3], [2, 2]]),
        spaces.Dict(one=OFFSET_DISCRETE, pair=OFFSET_MULTI_DISCRETE, real=spaces.Box(0, 1, (2,))),
        spaces.Dict(
            inner=spaces.Dict(one=OFFSET_DISCRETE), both=spaces.Tuple([OFFSET_MULTI_DISCRETE, spaces.Box(0, 1, (2,))])
        ),
        spaces.Tuple([spaces.Dict(one=OFFSET_DISCRETE), spaces.Tuple([OFFSET_DISCRETE])]),
    ],
    ids=["discrete", "multidiscrete", "grid", "dict", "nested dict", "nested tuple"],
)
def test_baselines_learn_on_offset_and_nested_spaces(algo, space):
    settings = {"learning_rate": 0.01} | ({"n_steps": 64} if algo == "ppo" else {"buffer_size": 200})
    result = run_benchmark(
        BenchmarkRun(Task(lambda: ActionCheckingEnv(space)), Entrant(algo, settings), 0, BenchmarkConfig(timesteps=200))
    )
    assert result.get("final_return") == 1, result


def test_zero_based_spaces_preserve_every_category():
    env = wrap_for_sb3(ActionCheckingEnv(spaces.Dict(one=OFFSET_DISCRETE, pair=OFFSET_MULTI_DISCRETE)))
    assert env.observation_space == spaces.Dict(one=spaces.Discrete(3), pair=spaces.MultiDiscrete([2, 3]))
    observation = env.observation({"one": -1, "pair": np.array([6, -2])})
    assert (observation["one"], observation["pair"].tolist()) == (0, [1, 2])
    assert [env.env.action(action) for action in range(3)] == [-1, 0, 1]


UINT8_BOX = spaces.Box(0, 255, (4,), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        UINT8_BOX,
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Tuple([OFFSET_DISCRETE, UINT8_BOX]),
        spaces.Dict(a=UINT8_BOX, b=OFFSET_DISCRETE),
    ],
    ids=["bytes", "image", "tuple", "dict"],
)
def test_normalized_baselines_receive_float_observations(space):
    hyperparameters = BaselineHyperparameters(100, {}, n_envs=8, normalize=True, is_tuned=True)
    observation = build_baseline("ppo", hyperparameters, lambda: wrap_for_sb3(ActionCheckingEnv(space)), 0).env.reset()
    observation = observation["a"] if isinstance(observation, dict) else observation
    assert observation.dtype == np.float32 and -3 < observation.min() < 0 and (observation % 1 != 0).any()


def test_inherited_normalization_skips_discrete_observations():
    def make_env():
        env = gym.make("MountainCar-v0")
        return gym.wrappers.TransformObservation(env, lambda state: int(state[1] > 0), spaces.Discrete(2))

    result = run_benchmark(
        BenchmarkRun(Task(make_env, episodes=2), Entrant("ppo"), 0, BenchmarkConfig(timesteps=260, episode_cap=5))
    )
    assert "error" not in result and result["settings"]["normalize"], result


@pytest.mark.parametrize("algo", ["sac", "td3", "ppo"])
@pytest.mark.parametrize(
    "action_space", [spaces.Box(-2, 3, (2,), np.int64), spaces.Box(np.float32([0, 1]), np.float32([2, 1]))], ids=str
)
def test_baselines_take_valid_integer_and_constant_actions(algo, action_space):
    class ActionRewardEnv(ActionCheckingEnv):
        def __init__(self):
            super().__init__(spaces.Box(0, 1, (1,)))
            self.action_space = action_space

        def step(self, action):
            assert action_space.contains(action), action
            return self.observation, float(action[0]), True, False, {}

    settings = {"n_steps": 64} if algo == "ppo" else {"buffer_size": 200}
    result = run_benchmark(
        BenchmarkRun(Task(ActionRewardEnv, episodes=2), Entrant(algo, settings), 0, BenchmarkConfig(timesteps=110))
    )
    assert result.get("steps") == 110, result
