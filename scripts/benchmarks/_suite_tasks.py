"""The suite: groups of tasks, each task with a step budget and a target return.

The third-party packages of the extra `suite` are imported only when one of their tasks is created.
"""

import os
from dataclasses import dataclass, replace
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vpi_agents.experiments.tasks import Task

DEEP_SEA_MAPPING_SEED = 42  # training and evaluation must agree on which action goes right


@dataclass(frozen=True)
class Case:
    """One environment of the suite. Cases with the same `group` count as one task, which is met if all of them are."""

    task: Task
    budget: int
    group: str

    @property
    def name(self):
        return self.task.name

    @property
    def target(self):
        return self.task.threshold

    @property
    def episodes(self):
        return self.task.episodes


class BsuiteEnv(gym.Env):
    """A bsuite environment with a flat observation. It takes a seed only when built, so a seeded reset rebuilds it."""

    def __init__(self, build_env):
        self.build_env = build_env
        self.dm_env = build_env(seed=None)
        self.observation_space = spaces.Box(0, 1, (int(np.prod(self.dm_env.observation_spec().shape)),))
        self.action_space = spaces.Discrete(self.dm_env.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.dm_env = self.build_env(seed=seed % 2**32)
        return self.dm_env.reset().observation.ravel(), {}

    def step(self, action):
        time_step = self.dm_env.step(int(action))
        return time_step.observation.ravel(), float(time_step.reward), time_step.last(), False, {}


class LastRewardOnly(gym.Wrapper):
    """Zeroes the umbrella task's random intermediate rewards, whose mean is 0 under any policy.

    With them, the mean of 100 episodes has a standard error of 0.3, and an optimal policy often misses the target.
    """

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward if terminated else 0.0, terminated, truncated, info


class DeepMindEnv(gym.Env):
    """A DeepMind Control task with a flat observation and an action repeat of 2, whose rewards are summed."""

    def __init__(self, name):
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self.dm_env = suite.load(*name.split("-"), environment_kwargs={"flat_observation": True})
        action_spec = self.dm_env.action_spec()
        self.observation_space = spaces.Box(-np.inf, np.inf, self.dm_env.observation_spec()["observations"].shape)
        self.action_space = spaces.Box(
            np.float32(action_spec.minimum), np.float32(action_spec.maximum), action_spec.shape
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.dm_env.task.random.seed(seed % 2**32)
        return np.float32(self.dm_env.reset().observation["observations"]), {}

    def step(self, action):
        first_step, second_step = self.dm_env.step(action), self.dm_env.step(action)
        return (
            np.float32(second_step.observation["observations"]),
            first_step.reward + second_step.reward,
            False,
            second_step.last(),
            {},
        )


class RewriteWrapper(gym.Wrapper):
    """Changes the rewards of `env`, or adds one termination.

    transform_reward: maps (reward, action, terminated, rng) to the new reward.
    termination_step: the step of the whole run at which the episode terminates.
    """

    def __init__(self, env, transform_reward=None, termination_step=None):
        super().__init__(env)
        self.transform_reward = transform_reward
        self.termination_step = termination_step
        self.step_count = 0
        self.rng = np.random.default_rng(0)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_count += 1
        if self.transform_reward:
            reward = float(self.transform_reward(reward, action, terminated, self.rng))
        return observation, reward, terminated or self.step_count == self.termination_step, truncated, info


def make_catch():
    from bsuite.environments.catch import Catch

    return BsuiteEnv(Catch)


def make_umbrella():
    from bsuite.environments.umbrella_chain import UmbrellaChain

    return BsuiteEnv(partial(UmbrellaChain, chain_length=10, n_distractor=20))


def make_deep_sea(size):
    from bsuite.environments.deep_sea import DeepSea

    return BsuiteEnv(partial(DeepSea, size, mapping_seed=DEEP_SEA_MAPPING_SEED))


def make_minigrid(env_id):
    from minigrid.wrappers import ImgObsWrapper

    return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make(env_id)))


def make_breakout():
    from minatar.gym import BaseEnv

    env = BaseEnv("breakout", use_minimal_action_set=True)
    return gym.wrappers.TransformObservation(env, lambda image: np.float32(image).ravel(), spaces.Box(0, 1, (400,)))


def _make_case(name, env, budget, target, group=None, **options):
    return Case(Task(env, threshold=target, label=name, **options), budget, group or name)


def _make_registered_case(name, env_id, group=None, **env_kwargs):
    target = gym.spec(env_id).reward_threshold
    return _make_case(name, partial(gym.make, env_id, **env_kwargs), 20_000, target, group, episodes=200)


_CASES = [
    _make_case("cartpole", "CartPole-v1", 10_000, 475),
    _make_case("mountain-car", "MountainCar-v0", 10_000, -110),
    _make_case("acrobot", "Acrobot-v1", 15_000, -100),
    _make_case("lunar-lander", "LunarLander-v3", 100_000, 200),
    _make_case("frozen-lake", "FrozenLake-v1", 30_000, 0.70),
    _make_case("taxi", "Taxi-v4", 100_000, 7.5),
    _make_registered_case("battery", "vpi_envs/Battery-v0"),
    _make_registered_case("thermostat", "vpi_envs/Thermostat-v0"),
    _make_registered_case("inventory-box", "vpi_envs/Inventory-v0"),
    _make_registered_case(
        "inventory-multidiscrete", "vpi_envs/Inventory-v0", "inventory-integers", declared="multidiscrete"
    ),
    _make_registered_case("inventory-dict", "vpi_envs/Inventory-v0", "inventory-integers", declared="dict"),
    _make_registered_case("goal-noise", "vpi_envs/Goal-v0", noise=20),
    _make_case("catch", make_catch, 10_000, 0.95),
    _make_case("umbrella", make_umbrella, 20_000, 0.9, scoring_wrapper=LastRewardOnly),
    _make_case("deep-sea-10", partial(make_deep_sea, 10), 5_000, 0.9),
    _make_case("deep-sea-20", partial(make_deep_sea, 20), 20_000, 0.9),
    _make_case("minigrid-empty", partial(make_minigrid, "MiniGrid-Empty-Random-6x6-v0"), 10_000, 0.9),
    _make_case("minigrid-door-key", partial(make_minigrid, "MiniGrid-DoorKey-5x5-v0"), 30_000, 0.9),
    _make_case("mountain-car-continuous", "MountainCarContinuous-v0", 10_000, 90, action_levels=3),
    _make_case("inverted-pendulum", "InvertedPendulum-v5", 10_000, 950, action_levels=5),
    _make_case("breakout", make_breakout, 50_000, 5),
]
SUITE = {case.name: case for case in _CASES}

_CONTINUOUS = [
    _make_case("box-pendulum", "Pendulum-v1", 10_000, -200),
    _make_case("box-inverted-pendulum", "InvertedPendulum-v5", 10_000, 950),
    _make_case("box-mountain-car", "MountainCarContinuous-v0", 10_400, 90),
    _make_registered_case("box-thermostat", "vpi_envs/Thermostat-v0", continuous=True),
    _make_case("box-double-pendulum", "InvertedDoublePendulum-v5", 34_000, 9_100),
    _make_case("box-reacher", "Reacher-v5", 48_000, -5.5),
    _make_case("box-lunar-lander", "LunarLanderContinuous-v3", 48_000, 200),
]
CONTINUOUS = {case.name: case for case in _CONTINUOUS}

_DISPATCHERS = [
    _make_case("dispatch-8", "vpi_envs/Dispatch-v0", 30_000, 1_950),
    _make_case("dispatch-16", "vpi_envs/Dispatch-v0", 50_000, 1_200, env_kwargs={"machines": 16}),
]
DISPATCHERS = {case.name: case for case in _DISPATCHERS}

# None of these changes the optimal policy.
_REWRITES = {
    "fall": {"transform_reward": lambda reward, action, terminated, rng: -terminated},
    "effort": {
        "transform_reward": lambda reward, action, terminated, rng: -terminated - 1e-4 * np.sum(np.square(action))
    },
    "jitter": {"transform_reward": lambda reward, action, terminated, rng: reward + 1e-6 * rng.normal()},
    "prize": {"transform_reward": lambda reward, action, terminated, rng: terminated},
    "rescaled": {"transform_reward": lambda reward, action, terminated, rng: 1e-4 * float(reward) + 100},
    "one-end": {"termination_step": 130},
}


def _make_rewritten_case(original, rewrite):
    """Return a case that trains on the rewritten task, and is evaluated on the original."""
    case = (SUITE | CONTINUOUS)[original]
    name = f"{original}+{rewrite}"
    wrapper = partial(RewriteWrapper, **_REWRITES[rewrite])
    return Case(
        replace(case.task, label=name, wrappers=[wrapper], scoring_wrapper=lambda env: env.env), case.budget, name
    )


_REWRITTEN = [
    _make_rewritten_case(original, rewrite)
    for originals, rewrites in (
        (["cartpole", "box-inverted-pendulum"], ["fall", "effort"]),
        (["mountain-car"], ["jitter", "prize"]),
        (["box-pendulum", "thermostat"], ["rescaled", "one-end"]),
    )
    for original in originals
    for rewrite in rewrites
]
REWRITTEN = {case.name: case for case in _REWRITTEN}


def _select_features(feature_indices, env):
    space = spaces.Box(-np.inf, np.inf, (len(feature_indices),))
    return gym.wrappers.TransformObservation(env, lambda observation: observation[feature_indices], space)


def _make_case_without_velocities(name, env_id, target, feature_indices):
    return Case(
        Task(env_id, threshold=target, label=name, wrappers=[partial(_select_features, feature_indices)]), 10_000, name
    )


_MEMORY = [
    _make_case_without_velocities("blind-cartpole", "CartPole-v1", 475, [0, 2]),
    _make_case_without_velocities("blind-mountain-car", "MountainCar-v0", -110, [0]),
    _make_case_without_velocities("blind-pendulum", "Pendulum-v1", -250, [0, 1]),
    _make_case("reactor", "vpi_envs/Reactor-v0", 15_000, 149),
]
MEMORY = {case.name: case for case in _MEMORY}

# The published means of SAC, DreamerV3 and TD-MPC2 after 50,000 decisions (Hansen, Su and Wang, 2024).
PUBLISHED_TUNING = {
    "cartpole-balance": (999, 913, 998),
    "cartpole-swingup": (835, 677, 839),
    "pendulum-swingup": (96, 699, 724),
    "ball_in_cup-catch": (958, 870, 981),
    "reacher-easy": (540, 872, 937),
    "finger-spin": (762, 328, 948),
    "walker-walk": (708, 630, 962),
    "cheetah-run": (310, 336, 519),
}
PUBLISHED_HELD_OUT = {
    "acrobot-swingup": (8, 101, 179),
    "cartpole-swingup_sparse": (0, 315, 0),
    "walker-stand": (341, 885, 981),
    "reacher-hard": (161, 813, 414),
    "finger-turn_easy": (386, 228, 488),
}
DEEPMIND = {
    name: _make_case(name, partial(DeepMindEnv, name), 50_000, 1_000, episodes=10)
    for name in PUBLISHED_TUNING | PUBLISHED_HELD_OUT
}
CASES = SUITE | CONTINUOUS | DISPATCHERS | REWRITTEN | MEMORY | DEEPMIND
