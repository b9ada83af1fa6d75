"""Reads action masks from every layer of a VecEnv."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from ..actions import ActionSet
from ..actions.base import MASK_INFO_KEY, MASK_METHOD_NAME, flatten_masks, stack_masks
from .hooks import ON_RETURN, MethodHook

Infos = Sequence[dict[str, Any]]


class MaskReader:
    """Intersects the masks of the VecEnv layers' `action_masks()` with those of the envs' method, or else their infos.

    Create it before the reset of `env`, and call `start` after each reset.
    """

    def __init__(self, env: VecEnv, action_set: ActionSet) -> None:
        self._env = env
        self._action_set = action_set
        self._layers = [env]  # the outermost first
        while isinstance(layer := self._layers[-1], VecEnvWrapper):
            self._layers.append(layer.venv)
        self._unwrapped_masks: list[Any] | None = None  # from the last reset or step, before any wrapper ran
        if len(self._layers) > 1:
            self._hooks = [
                MethodHook(env.unwrapped, "reset", ON_RETURN, self._record_reset_masks),
                MethodHook(env.unwrapped, "step_wait", ON_RETURN, self._record_step_masks),
            ]

    def start(self) -> None:
        """Find the layers, methods and infos that provide masks."""
        env, innermost = self._env, self._layers[-1]
        method_layers = [
            layer for layer in self._layers if inspect.getattr_static(layer, MASK_METHOD_NAME, None) is not None
        ]
        # Below a wrapper that has its own action space and masks, other masks describe other actions.
        self._method_layers = [layer for layer in method_layers if layer.action_space == env.action_space]
        self._reads_envs = not self._method_layers or innermost.action_space == env.action_space
        self._has_env_method = self._reads_envs and env.has_attr(MASK_METHOD_NAME)
        if not self._has_env_method and isinstance(innermost, DummyVecEnv | SubprocVecEnv):
            has_method = innermost.env_method("has_wrapper_attr", MASK_METHOD_NAME)
            if any(has_method) and not all(has_method):
                raise ValueError(
                    f"Env {has_method.index(False)} has no {MASK_METHOD_NAME}() but others do: define it in all."
                )
        self._reset_layer = next(filter(self._has_wrapper_reset_masks, self._layers), None)
        self._info_masks = [info.get(MASK_INFO_KEY) for info in (self._reset_layer or innermost).reset_infos]

    def update(self, dones: list[bool], infos: Infos) -> None:
        """Store the masks in a step's `infos`, or in the reset's infos for each env whose entry of `dones` is True."""
        reset_infos = (self._reset_layer or self._layers[-1]).reset_infos
        self._info_masks = [
            (reset_infos if done else infos)[index].get(MASK_INFO_KEY) for index, done in enumerate(dones)
        ]

    def check_infos(self, infos: Infos) -> None:
        """Raise `ValueError` if a wrapper changes the masks in a step's `infos` but provides none after a reset."""
        if self._unwrapped_masks is None or self._reset_layer or self._method_layers:
            return
        is_superseded = self._has_env_method and not any(MASK_INFO_KEY in info for info in infos)
        if not is_superseded and _list_masks(infos) != self._unwrapped_masks:
            raise ValueError(
                f'A VecEnvWrapper changes info["{MASK_INFO_KEY}"] in steps but not in reset_infos, so the first '
                f"action of an episode has no valid mask: define {MASK_METHOD_NAME}() on that wrapper, or pass "
                "use_masking=False."
            )

    def read(self, error_prefix: str) -> np.ndarray | None:
        """Return the masks (n_heads, n_envs), True for the valid actions, or None if no layer provides any.

        error_prefix: the start of the error message for an invalid mask.
        """
        action_set, env_count = self._action_set, self._env.num_envs
        attributes = [getattr(layer, MASK_METHOD_NAME) for layer in self._method_layers]
        masks = [
            action_set.read_masks(value() if callable(value) else value, env_count, error_prefix)
            for value in attributes
        ]
        sources = [self._env.env_method(MASK_METHOD_NAME)] if self._has_env_method else []
        if self._reads_envs and (self._reset_layer or not self._has_env_method):
            sources.append(self._info_masks)
        masks += [
            stack_masks(action_set, source, error_prefix)
            for source in sources
            if any(mask is not None for mask in source)
        ]
        if len(masks) > 1:
            return action_set.read_masks(
                np.logical_and.reduce(masks).T, env_count, f"{error_prefix}, combined over layers,"
            )
        return masks[0] if masks else None

    def _record_reset_masks(self, *_: Any) -> None:
        self._unwrapped_masks = _list_masks(self._layers[-1].reset_infos)

    def _record_step_masks(self, _: Any, step_result: tuple) -> None:
        self._unwrapped_masks = _list_masks(step_result[3])

    def _has_wrapper_reset_masks(self, layer: VecEnv) -> bool:
        """Return whether a wrapper has changed the masks in the `reset_infos` of `layer`."""
        infos = layer.reset_infos
        has_masks = any(MASK_INFO_KEY in info for info in infos)
        return has_masks and self._unwrapped_masks is not None and _list_masks(infos) != self._unwrapped_masks


def _list_masks(infos: Infos) -> list[Any]:
    """Return a copy of the mask in each of `infos` as a list, which compares by value, or None if it has none."""
    return [
        np.ravel(flatten_masks(info[MASK_INFO_KEY], 1)).tolist() if MASK_INFO_KEY in info else None for info in infos
    ]
