"""Wrappers that add irrelevant features to a task, or discretize its actions."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MAX_GRID_ACTIONS = 1024
MAX_NOISE_FEATURES = 20_000
INITIAL_UNIX_TIME = 1.7e9


class NoisyInputs(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Append `count` standard normal AR(1) features, with the lag-1 `autocorrelation`, to the observations of `env`.

    A Box is flattened and extended, a Tuple gains an element and a Dict gains the key "noise". Any other space becomes
    a Dict of "observation" and "noise". The noise has its own generator, so a seed gives the same underlying episodes
    with and without the wrapper.
    """

    def __init__(self, env: gym.Env, count: int = 100, autocorrelation: float = 0.0) -> None:
        if not 1 <= count <= MAX_NOISE_FEATURES:
            raise ValueError(
                f"count is {count}: use 1 to {MAX_NOISE_FEATURES:,} noise features, or remove the wrapper."
            )
        if not -1 < autocorrelation < 1:
            raise ValueError(f"autocorrelation is {autocorrelation}: use a value between -1 and 1, such as 0.9.")
        gym.utils.RecordConstructorArgs.__init__(self, count=count, autocorrelation=autocorrelation)
        gym.ObservationWrapper.__init__(self, env)
        self.autocorrelation = autocorrelation
        self._rng = np.random.default_rng()
        self._noise = np.zeros(count)
        inner_space = env.observation_space
        noise_space = spaces.Box(-np.inf, np.inf, (count,), np.float32)
        if isinstance(inner_space, spaces.Box):
            low = np.append(inner_space.low, noise_space.low)
            high = np.append(inner_space.high, noise_space.high)
            self.observation_space = spaces.Box(low, high, dtype=low.dtype)
        elif isinstance(inner_space, spaces.Tuple):
            self.observation_space = spaces.Tuple([*inner_space.spaces, noise_space])
        elif isinstance(inner_space, spaces.Dict):
            if "noise" in inner_space.spaces:
                raise ValueError('env.observation_space already has a key "noise": rename it, or wrap env only once.')
            self.observation_space = spaces.Dict([*inner_space.spaces.items(), ("noise", noise_space)])
        else:
            self.observation_space = spaces.Dict([("observation", inner_space), ("noise", noise_space)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._noise = self._rng.standard_normal(len(self._noise))
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        innovations = self._rng.standard_normal(len(self._noise))
        self._noise = self.autocorrelation * self._noise + np.sqrt(1 - self.autocorrelation**2) * innovations
        inner_space = self.env.observation_space
        noise = self._noise.astype(np.float32)
        if isinstance(inner_space, spaces.Box):
            return np.concatenate([np.ravel(observation), noise], dtype=self.observation_space.dtype)
        if isinstance(inner_space, spaces.Tuple):
            return (*observation, noise)
        if isinstance(inner_space, spaces.Dict):
            return {**observation, "noise": noise}
        return {"observation": observation, "noise": noise}


class Clock(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Append a Unix time to the Box of `env`. It advances by a second with each observation, also across resets.

    Add to `now` to evaluate a policy at a later time. With `dtype` float32, the resolution is 128 seconds.
    """

    def __init__(self, env: gym.Env, dtype: Any = np.float64) -> None:
        if not isinstance(env.observation_space, spaces.Box):
            raise ValueError(
                f"Clock needs a Box, but env.observation_space is {env.observation_space}: "
                "apply FlattenObservation first."
            )
        gym.utils.RecordConstructorArgs.__init__(self, dtype=dtype)
        gym.ObservationWrapper.__init__(self, env)
        self.now = INITIAL_UNIX_TIME
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.observation_space.low.size + 1,), dtype)

    def observation(self, observation: Any) -> np.ndarray:
        self.now += 1
        return np.append(observation, self.now).astype(self.observation_space.dtype)


class RandomCategories(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Observe a Dict of "real", the observation of `env`, and "idle", `count` categories resampled at each step.

    Each has `levels` values. They have their own generator, like the noise of `NoisyInputs`.
    """

    def __init__(self, env: gym.Env, count: int = 5, levels: int = 5) -> None:
        if count < 1 or levels < 1:
            raise ValueError(f"count is {count} and levels is {levels}: set both to at least 1.")
        gym.utils.RecordConstructorArgs.__init__(self, count=count, levels=levels)
        gym.ObservationWrapper.__init__(self, env)
        self.count = count
        self.levels = levels
        self._rng = np.random.default_rng()
        self.observation_space = spaces.Dict(real=env.observation_space, idle=spaces.MultiDiscrete([levels] * count))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> dict[str, Any]:
        return {"real": observation, "idle": self._rng.integers(self.levels, size=self.count)}


class GridActions(gym.ActionWrapper, gym.utils.RecordConstructorArgs):
    """Discretize the Box actions of `env` into all combinations of `levels` evenly spaced values per component."""

    def __init__(self, env: gym.Env, levels: int = 3) -> None:
        space = env.action_space
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            raise ValueError(
                f"GridActions needs a bounded Box of actions, but env.action_space is {space}: "
                "bound it, or remove the wrapper."
            )
        if levels < 2 or levels**space.low.size > MAX_GRID_ACTIONS:
            raise ValueError(
                f"levels={levels} is out of range for {space.low.size} action component(s): "
                f"use at least 2 levels and at most {MAX_GRID_ACTIONS} combinations."
            )
        gym.utils.RecordConstructorArgs.__init__(self, levels=levels)
        gym.ActionWrapper.__init__(self, env)
        axes = np.linspace(space.low.ravel(), space.high.ravel(), levels, axis=1)
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        self.grid = points.reshape(-1, *space.shape).astype(space.dtype)
        self.action_space = spaces.Discrete(len(self.grid))

    def action(self, action: Any) -> np.ndarray:
        return self.grid[int(action)].copy()
