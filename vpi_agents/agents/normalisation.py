"""Inverts the transformations of VecNormalize.

The agents standardize features themselves, so they store and learn from raw observations and rewards. The running
statistics of VecNormalize then never mix two scales in one fit.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from ..data import ObservationCoder

WRAPPER_ORDER_ERROR = "A wrapper changes the {} of VecNormalize: put VecNormalize outermost, or remove it."


def get_moments(normalizer: VecNormalize, coder: ObservationCoder) -> np.ndarray | None:
    """Return the mean and the scale (2, d) of `normalizer`, in the feature order of `coder`.

    They convert a normalised state back to a raw one. Returns None if observations are not normalised.
    """
    if not normalizer.norm_obs:
        return None
    running_moments = normalizer.obs_rms
    if not isinstance(running_moments, dict):
        return np.array([running_moments.mean.ravel(), np.sqrt(running_moments.var.ravel() + normalizer.epsilon)])
    assert isinstance(coder.space, spaces.Dict)
    means = {key: np.zeros(space.shape or ()) for key, space in coder.space.items()}
    scales = {key: mean + 1 for key, mean in means.items()}
    for key, key_moments in running_moments.items():
        means[key] = key_moments.mean
        scales[key] = np.sqrt(key_moments.var + normalizer.epsilon)
    return np.concatenate([coder.encode(means)[0], coder.encode(scales)[0]])


def get_raw_rewards(normalizer: VecNormalize, rewards: np.ndarray) -> np.ndarray:
    """Return the rewards (n_envs,) before `normalizer`, given the `rewards` that the outermost wrapper returned."""
    if not normalizer.norm_reward:
        return rewards
    raw_rewards = normalizer.get_original_reward()
    if np.isfinite(raw_rewards).all() and not np.array_equal(rewards, normalizer.normalize_reward(raw_rewards)):
        raise ValueError(WRAPPER_ORDER_ERROR.format("rewards"))
    return raw_rewards


def check_observations(normalizer: VecNormalize, coder: ObservationCoder, observation: Any) -> None:
    """Raise `ValueError` if a wrapper outside `normalizer` has changed `observation`, as encoded by `coder`."""
    expected = coder.encode_env_batch(normalizer.normalize_obs(normalizer.get_original_obs()), normalizer.num_envs)
    if not np.array_equal(coder.encode_env_batch(observation, normalizer.num_envs), expected, equal_nan=True):
        raise ValueError(WRAPPER_ORDER_ERROR.format("observations"))


def is_clipped(normalizer: VecNormalize, observation: Any) -> bool:
    """Return whether `normalizer` has clipped the normalised `observation`, so that it cannot be inverted."""
    if not normalizer.norm_obs:
        return False
    keys = normalizer.norm_obs_keys
    parts = [observation[key] for key in keys] if isinstance(observation, dict) and keys else [observation]
    return any((np.abs(part) >= np.float32(normalizer.clip_obs)).any() for part in parts)
