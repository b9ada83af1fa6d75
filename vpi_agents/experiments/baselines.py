"""SB3's algorithms as baselines: the spaces that each supports, its hyperparameters, and env wrappers for SB3.

The hyperparameters are RL Baselines3 Zoo's. scripts/update_zoo.py writes them to zoo.json.
"""

import importlib
import json
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ..actions.base import MASK_INFO_KEY, MASK_METHOD_NAME, flatten_masks
from ..actions.discrete import get_code_ranges

CategoricalSpace = spaces.Discrete | spaces.MultiDiscrete
DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
UNTUNED_BASELINE_TIMESTEPS = 100_000  # the Zoo's default entries specify a million, which takes hours
ACTION_NOISE_CLASSES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


class Baseline(NamedTuple):
    """An SB3-style algorithm.

    module, class_name: where its class is defined.
    zoo_name: the algorithm in the Zoo whose hyperparameters it uses.
    action_spaces: the types of action space that it supports.
    requires_masks: whether it only runs on envs with action masks.
    """

    module: str
    class_name: str
    zoo_name: str
    action_spaces: tuple[type[spaces.Space], ...]
    requires_masks: bool = False

    def supports_env(self, env: gym.Env) -> bool:
        """Return whether the algorithm can train on `env`, which may be reset."""
        return isinstance(env.action_space, self.action_spaces) and (not self.requires_masks or has_action_masks(env))


BASELINES = {
    "dqn": Baseline("stable_baselines3", "DQN", "dqn", (spaces.Discrete,)),
    "ppo": Baseline("stable_baselines3", "PPO", "ppo", (*DISCRETE_SPACES, spaces.Box)),
    "a2c": Baseline("stable_baselines3", "A2C", "a2c", (*DISCRETE_SPACES, spaces.Box)),
    "sac": Baseline("stable_baselines3", "SAC", "sac", (spaces.Box,)),
    "td3": Baseline("stable_baselines3", "TD3", "td3", (spaces.Box,)),
    "qrdqn": Baseline("sb3_contrib", "QRDQN", "qrdqn", (spaces.Discrete,)),
    "tqc": Baseline("sb3_contrib", "TQC", "tqc", (spaces.Box,)),
    "maskable-ppo": Baseline("sb3_contrib", "MaskablePPO", "ppo", DISCRETE_SPACES, requires_masks=True),
}


class BaselineHyperparameters(NamedTuple):
    """The training configuration of one baseline on one task.

    timesteps: the length of its schedules.
    model_kwargs: keyword arguments of the algorithm's constructor.
    normalize: whether the env is wrapped in VecNormalize.
    is_tuned: whether the Zoo has an entry for the task.
    """

    timesteps: int
    model_kwargs: dict[str, Any]
    n_envs: int
    normalize: bool
    is_tuned: bool


def find_zoo_hyperparameters(algo: str, env: gym.Env) -> BaselineHyperparameters:
    """Return the Zoo's hyperparameters of `algo` for the unwrapped `env`, or else its default ones."""
    entries = json.loads(resources.files(__package__).joinpath("zoo.json").read_bytes())
    task_name = _find_nearest_zoo_task([key.split()[1] for key in entries if key.startswith(f"{algo} ")], env)
    model_kwargs = entries[f"{algo} {task_name or 'default'}"]
    timesteps = model_kwargs.pop("n_timesteps")
    n_envs = model_kwargs.pop("n_envs", 1)
    normalize = model_kwargs.pop("normalize", False)
    for key, value in model_kwargs.items():
        if isinstance(value, str) and value.startswith("lin_"):
            model_kwargs[key] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if "activation_fn" in (policy_kwargs := model_kwargs.get("policy_kwargs", {})):
        policy_kwargs["activation_fn"] = getattr(torch.nn, policy_kwargs["activation_fn"])
    if "noise_type" in model_kwargs:
        noise_mean = np.zeros(env.action_space.shape or ())
        model_kwargs["action_noise"] = ACTION_NOISE_CLASSES[model_kwargs.pop("noise_type")](
            mean=noise_mean, sigma=np.full_like(noise_mean, model_kwargs.pop("noise_std"))
        )
    return BaselineHyperparameters(
        timesteps if task_name else UNTUNED_BASELINE_TIMESTEPS,
        model_kwargs,
        n_envs,
        normalize,
        is_tuned=task_name is not None,
    )


def _find_nearest_zoo_task(task_names: list[str], env: gym.Env) -> str | None:
    """Among `task_names` with the same class as the unwrapped `env`, return the one whose arguments differ least."""
    base_env = env.unwrapped
    if type(base_env.action_space) is not type(env.action_space):  # the hyperparameters may be invalid for this space
        return None
    env_kwargs = base_env.spec.kwargs if base_env.spec else {}
    difference_counts = {}
    for spec in gym.registry.values():
        module_name, _, class_name = str(spec.entry_point).partition(":")
        is_same_class = class_name == type(base_env).__name__ and type(base_env).__module__.startswith(module_name)
        if is_same_class and spec.name in task_names:
            difference_counts[spec.name] = sum(
                repr(env_kwargs.get(key)) != repr(spec.kwargs.get(key)) for key in {*env_kwargs, *spec.kwargs}
            )
    return min(difference_counts, key=difference_counts.__getitem__, default=None)


def load_baseline_class(algo: str) -> type[BaseAlgorithm]:
    """Import and return the class of `algo`, which is a key of BASELINES."""
    try:
        return getattr(importlib.import_module(BASELINES[algo].module), BASELINES[algo].class_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"{algo} needs sb3-contrib: pip install sb3-contrib") from error


def has_action_masks(env: gym.Env) -> bool:
    """Return whether `env` provides action masks, through a method or in `info`. This may reset `env`."""
    return isinstance(env.action_space, DISCRETE_SPACES) and (
        env.has_wrapper_attr(MASK_METHOD_NAME) or MASK_INFO_KEY in env.reset(seed=0)[1]
    )


class InfoMaskWrapper(gym.Wrapper):
    """Exposes `info["action_mask"]` through the method that MaskablePPO calls."""

    def reset(self, **kwargs: Any) -> Any:
        observation, self._info = self.env.reset(**kwargs)
        return observation, self._info

    def step(self, action: Any) -> Any:
        *step_result, self._info = self.env.step(action)
        return *step_result, self._info

    def action_masks(self) -> np.ndarray:
        """Return the mask of the latest step or reset, as a flat boolean array."""
        return np.ravel(flatten_masks(self._info[MASK_INFO_KEY], 1)).astype(bool)


def build_baseline(
    algo: str, hyperparameters: BaselineHyperparameters, make_env: Callable[[], gym.Env], seed: int, **overrides: Any
) -> BaseAlgorithm:
    """Return an untrained model of `algo` on envs from `make_env`, seeded with `seed`.

    `overrides` take precedence over the `model_kwargs` of `hyperparameters`.
    """
    model_kwargs = hyperparameters.model_kwargs | overrides

    def make_env_with_masks() -> gym.Env:
        env = make_env()
        return (
            InfoMaskWrapper(env)
            if BASELINES[algo].requires_masks and not env.has_wrapper_attr(MASK_METHOD_NAME)
            else env
        )

    vec_env = make_vec_env(make_env_with_masks, hyperparameters.n_envs, seed)
    if hyperparameters.normalize:
        vec_env = _wrap_in_normalizer(vec_env, model_kwargs.get("gamma", 0.99))
    policy = "MultiInputPolicy" if isinstance(vec_env.observation_space, spaces.Dict) else "MlpPolicy"
    return load_baseline_class(algo)(policy, vec_env, seed=seed, device="cpu", **model_kwargs)


def _wrap_in_normalizer(env: VecEnv, gamma: float) -> VecNormalize:
    """Normalize rewards and Box observations. Categorical observations have no scale, and stay unchanged."""
    if not isinstance(env.observation_space, spaces.Dict):
        return VecNormalize(env, norm_obs=isinstance(env.observation_space, spaces.Box), gamma=gamma)
    box_keys = [key for key, subspace in env.observation_space.items() if isinstance(subspace, spaces.Box)]
    return VecNormalize(env, norm_obs=bool(box_keys), norm_obs_keys=box_keys, gamma=gamma)


def wrap_for_sb3(env: gym.Env) -> gym.Env:
    """Wrap `env` so that SB3 supports its spaces: categories start at 0, Boxes are float, nested spaces are flat."""
    action_space = env.action_space
    if isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary) and len(action_space.shape) > 1:
        category_counts, offsets = get_code_ranges(action_space)
        env = gym.wrappers.TransformAction(
            env, lambda action: (action + offsets).reshape(action_space.shape), spaces.MultiDiscrete(category_counts)
        )
    elif isinstance(action_space, CategoricalSpace) and np.any(action_space.start):
        env = gym.wrappers.TransformAction(
            env, lambda action: action + action_space.start, _make_zero_based_space(action_space)
        )
    elif isinstance(action_space, spaces.Box) and (
        action_space.dtype.kind != "f" or (action_space.low == action_space.high).any()
    ):
        env = _wrap_with_float_actions(env, action_space)
    space = env.observation_space
    adapter = _build_dict_adapter(space) if isinstance(space, spaces.Dict) else _build_space_adapter(space)
    if adapter.space == space:
        return env
    return gym.wrappers.TransformObservation(env, adapter.convert_observation, adapter.space)


def _wrap_with_float_actions(env: gym.Env, action_space: spaces.Box) -> gym.Env:
    """SB3 samples floats and divides by their range, so map each integer or constant to an interval of width 1."""
    is_integer = action_space.dtype.kind != "f"
    margin = np.where(is_integer | (action_space.low == action_space.high), 0.5, 0.0)
    float_space = spaces.Box(np.float32(action_space.low - margin), np.float32(action_space.high + margin))

    def project_action(action: np.ndarray) -> np.ndarray:
        rounded = np.round(action) if is_integer else action
        return np.clip(rounded, action_space.low, action_space.high).astype(action_space.dtype)

    return gym.wrappers.TransformAction(env, project_action, float_space)


class _SpaceAdapter(NamedTuple):
    """A space that SB3 supports, and the function that converts an observation into it."""

    space: spaces.Space
    convert_observation: Callable[[Any], Any]


def _build_dict_adapter(space: spaces.Dict) -> _SpaceAdapter:
    adapters = {key: _build_space_adapter(subspace) for key, subspace in space.items()}
    return _SpaceAdapter(
        spaces.Dict([(key, adapter.space) for key, adapter in adapters.items()]),
        lambda observation: {key: adapter.convert_observation(observation[key]) for key, adapter in adapters.items()},
    )


def _build_space_adapter(space: spaces.Space) -> _SpaceAdapter:
    is_multidimensional_categorical = isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1
    if isinstance(space, spaces.Dict | spaces.Tuple) or is_multidimensional_categorical:
        flat_adapter = _build_space_adapter(spaces.flatten_space(space))
        return _SpaceAdapter(
            flat_adapter.space, lambda observation: flat_adapter.convert_observation(spaces.flatten(space, observation))
        )
    if isinstance(space, spaces.Box) and space.dtype.kind != "f":  # VecNormalize would round its results to this dtype
        scale = np.float32(255 if is_image_space(space) else 1)  # as SB3 scales an image
        float_space = spaces.Box(space.low.astype(np.float32) / scale, space.high.astype(np.float32) / scale)
        return _SpaceAdapter(float_space, lambda observation: np.asarray(observation, np.float32) / scale)
    if isinstance(space, CategoricalSpace) and np.any(space.start):
        return _SpaceAdapter(_make_zero_based_space(space), lambda observation: observation - space.start)
    return _SpaceAdapter(space, lambda observation: observation)


def _make_zero_based_space(space: CategoricalSpace) -> spaces.Space:
    return spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(space.nvec)
