"""Validation of the user's env, and the VecEnv that wraps plain Gymnasium envs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

import vpi_envs  # noqa: F401  (registers its ids)

from ..actions import make_action_set
from ..data import ObservationCoder
from ..evaluation import stack_observations
from .normalisation import WRAPPER_ORDER_ERROR


class CopyingVecEnv(DummyVecEnv):
    """A `DummyVecEnv` that copies each final observation before the reset, and supports nested spaces."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]]) -> None:
        envs = [make_env() for make_env in env_fns]
        self.envs = [env if is_wrapped(env, Monitor) else Monitor(env) for env in envs]
        VecEnv.__init__(self, len(envs), envs[0].observation_space, envs[0].action_space)
        self.metadata = envs[0].metadata

    def step_wait(self) -> Any:
        observations = []
        rewards = np.empty(self.num_envs)
        dones = np.empty(self.num_envs, bool)
        infos = []
        for index, env in enumerate(self.envs):
            observation, rewards[index], terminated, truncated, info = env.step(self.actions[index])
            dones[index] = terminated or truncated
            info = {key: _copy_value(value) for key, value in info.items()}
            info["TimeLimit.truncated"] = bool(truncated and not terminated)
            if dones[index]:
                info["terminal_observation"] = stack_observations(self.observation_space, [observation], as_batch=False)
                observation, self.reset_infos[index] = env.reset()
            observations.append(observation)
            infos.append(info)
        return stack_observations(self.observation_space, observations), rewards, dones, infos

    def reset(self) -> Any:
        observations = []
        for index, env in enumerate(self.envs):
            options: dict[str, Any] = {"options": self._options[index]} if self._options[index] else {}
            observation, self.reset_infos[index] = env.reset(seed=self._seeds[index], **options)
            observations.append(observation)
        self._reset_seeds()
        self._reset_options()
        return stack_observations(self.observation_space, observations)


def _copy_value(value: Any) -> Any:
    """Return a deep copy, as SB3 makes of infos, or `value` itself if it cannot be copied, like a simulator handle."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def to_vec_env(env: Any, verbose: int) -> VecEnv:
    """Return `env`, which is a Gymnasium id, an env or a VecEnv, as a VecEnv. `verbose` is passed to SB3.

    Raises `ValueError` if its type, its spaces or the order of its wrappers is not supported.
    """
    env = maybe_make_env(env, verbose)
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            f"env is {env}, a gymnasium.vector.VectorEnv, which SB3 does not support: "
            "use stable_baselines3.common.env_util.make_vec_env(env_id, n_envs)."
        )
    if not isinstance(env, gym.Env | VecEnv):
        raise ValueError(f"env is a {type(env).__name__}: pass a Gymnasium id, a gymnasium.Env or an SB3 VecEnv.")
    # Both constructors raise for an unsupported space.
    make_action_set(env.action_space)
    ObservationCoder(env.observation_space)
    if isinstance(env, gym.Env):
        return CopyingVecEnv([lambda: env])
    normalizer = unwrap_vec_normalize(env)
    if normalizer and normalizer.observation_space != env.observation_space:
        raise ValueError(WRAPPER_ORDER_ERROR.format("observations"))
    return env
