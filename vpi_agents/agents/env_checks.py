"""Detects two causes of invalid transitions: other code using the env, and overwritten final observations."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from .environments import CopyingVecEnv
from .hooks import ON_CALL, ON_RETURN, MethodHook

FINAL_OBSERVATION_KEY = "terminal_observation"
STEPPING_METHODS = ("reset", "step", "step_wait")


class EnvUsageDetector:
    """Records resets and steps at the innermost layers, which a call through any wrapper reaches.

    used_layers: since it was last cleared, "vec_env" for the innermost VecEnv and "env" for an env in this process.
    """

    def __init__(self, env: VecEnv) -> None:
        self.used_layers: set[str] = set()
        self._vec_env = env.unwrapped
        self._envs = list(self._get_envs())
        layers = [("vec_env", self._vec_env), *(("env", inner.unwrapped) for inner in self._envs)]
        self._hooks = [
            MethodHook(layer, method_name, ON_CALL, partial(self._record_call, layer_name))
            for layer_name, layer in layers
            for method_name in STEPPING_METHODS
        ]
        self._env_method_hook = MethodHook(self._vec_env, "env_method", ON_CALL, self._record_env_method)

    def has_same_envs(self) -> bool:
        """Return whether the innermost VecEnv still holds the envs that the hooks observe."""
        return self._envs == self._get_envs()

    def _get_envs(self) -> list[Any]:
        return self._vec_env.envs if isinstance(self._vec_env, DummyVecEnv) else []

    def _record_call(self, layer_name: str, *_: Any) -> None:
        self.used_layers.add(layer_name)

    def _record_env_method(self, local_variables: Mapping[str, Any], _: None) -> None:
        """Record a reset or step through `env_method`, the only other access to an env in a subprocess."""
        if local_variables.get("method_name") in STEPPING_METHODS:
            self.used_layers.add("vec_env")


class FinalObservationGuard:
    """SB3's VecEnvs reset an env before they copy its final observation, so an env that reuses an array overwrites it.

    In a `DummyVecEnv`, this copies the info just before the reset. Elsewhere it compares values, below all wrappers.
    unreliable_env_indices: the envs whose final observation in the last step may be overwritten.
    """

    def __init__(self, env: VecEnv) -> None:
        self.unreliable_env_indices: set[int] = set()
        self._vec_env = vec_env = env.unwrapped
        self._previous_parts: list[np.ndarray] = []
        self._varying_parts: set[int] = set()  # have changed within an episode
        self._intact_parts: set[int] = set()  # have had a final value that differs from the one after the reset
        self._hooks = []
        if isinstance(vec_env, DummyVecEnv) and type(vec_env).step_wait is DummyVecEnv.step_wait:
            self._hooks = [
                MethodHook(inner, "reset", ON_CALL, partial(_copy_info, vec_env.buf_infos, index))
                for index, inner in enumerate(vec_env.envs)
            ]
        if not isinstance(vec_env, CopyingVecEnv) and not (self._hooks and all(hook.is_active for hook in self._hooks)):
            self._hooks = [
                MethodHook(vec_env, "reset", ON_RETURN, self._record_observations),
                MethodHook(vec_env, "step_wait", ON_RETURN, self._check_step),
            ]

    def _record_observations(self, _: Any, observations: Any) -> None:
        self._previous_parts = [np.array(part) for part in _split_parts(self._vec_env.observation_space, observations)]

    def _check_step(self, local_variables: Mapping[str, Any], step_result: tuple) -> None:
        observations, _, dones, infos = step_result
        previous_parts = self._previous_parts
        self._record_observations(None, observations)
        is_running = np.logical_not(dones)
        for part_index, (previous, current) in enumerate(zip(previous_parts, self._previous_parts, strict=False)):
            if part_index not in self._varying_parts and (previous != current)[is_running].any():
                self._varying_parts.add(part_index)
        # A worker pickles both observations in one message, which preserves object identity until they are stacked.
        messages = local_variables.get("results") if type(self._vec_env).step_wait is SubprocVecEnv.step_wait else None
        self.unreliable_env_indices = {
            index
            for index in np.flatnonzero(dones).tolist()
            if previous_parts
            and (final_observation := infos[index].get(FINAL_OBSERVATION_KEY)) is not None
            and not self._is_intact(index, final_observation, messages[index][0] if messages else None, previous_parts)
        }

    def _is_intact(
        self, index: int, final_observation: Any, reset_observation: Any, previous_parts: list[np.ndarray]
    ) -> bool:
        """Return whether no part of the `final_observation` of env `index` can have been overwritten by its reset.

        reset_observation: the object that the reset returned, not a copy, or None if that is not available.
        previous_parts: the parts of the batch of observations before the step.
        """
        space = self._vec_env.observation_space
        reset_parts = [] if reset_observation is None else _split_parts(space, reset_observation)
        shares_container = final_observation is reset_observation and isinstance(final_observation, dict | list)
        is_intact = True
        for part_index, part in enumerate(_split_parts(space, final_observation)):
            previous, current = previous_parts[part_index][index], self._previous_parts[part_index][index]
            if (np.ravel(part).astype(current.dtype) != current.ravel()).any():
                self._intact_parts.add(part_index)
            is_scalar = np.isscalar(part)
            is_shared = shares_container or (not is_scalar and any(part is other for other in reset_parts))
            is_immutable = is_scalar and (part is final_observation or reset_observation is not None)
            is_constant = part_index not in self._varying_parts and np.array_equal(previous, current)
            is_intact &= part_index in self._intact_parts or (not is_shared and (is_immutable or is_constant))
        return is_intact


def _copy_info(infos: list[dict[str, Any]], index: int, *_: Any) -> None:
    infos[index] = copy.deepcopy(infos[index])


def _split_parts(space: spaces.Space, observation: Any) -> list[Any]:
    """Return the leaves of an observation or of a batch. Unlike `ObservationCoder`, this accepts images."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [observation]
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [part for key, child in children for part in _split_parts(child, observation[key])]
