"""Deterministic evaluation rollouts of a function or of any SB3-style model, on seeded environments."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .actions import ActionSet, make_action_set
from .actions.base import MASK_INFO_KEY, MASK_METHOD_NAME, stack_masks

DEFAULT_POOL_SIZE = 20
DEFAULT_EPISODE_CAP = 2_000


class EpisodeResults(NamedTuple):
    """The undiscounted return and the step count of each episode. Both are (episodes,)."""

    returns: np.ndarray
    lengths: np.ndarray


class RandomPolicy:
    """The uniform random policy over the valid actions of `space`."""

    def __init__(self, space: spaces.Space, seed: int = 0) -> None:
        self._actions = make_action_set(space)
        self._rng = np.random.default_rng(seed)

    def sample_action(self, action_mask: np.ndarray | None) -> Any:
        """Return one env action that `action_mask` (n_heads,) allows. None allows every action."""
        return self._actions.decode(np.array([self._actions.sample(self._rng, action_mask)]))[0]


def supports_masks(model: Any) -> bool:
    """Return whether `model` accepts action masks and has masking enabled."""
    if not hasattr(model, "predict"):
        return isinstance(model, RandomPolicy)
    return MASK_METHOD_NAME in inspect.signature(model.predict).parameters and getattr(model, "use_masking", True)


@cache
def _supports_recurrent_state(predict: Any) -> bool:
    return callable(predict) and "episode_start" in inspect.signature(predict).parameters


class Evaluator:
    """Runs episodes in lockstep, so that `predict` receives batches, with the env's masks if it supports them.

    make_env: creates one environment.
    episode_cap: the maximum episode length. By default it is the env's time limit, or 2,000 if it declares none.
        `capped_episode_count` counts the episodes that the cap truncated.
    pool_size: the number of environments, and so the maximum batch size.
    """

    def __init__(
        self, make_env: Callable[[], gym.Env], episode_cap: int | None = None, pool_size: int = DEFAULT_POOL_SIZE
    ) -> None:
        self.envs = [make_env() for _ in range(pool_size)]
        self.episode_cap = episode_cap or _get_default_episode_cap(self.envs[0])
        self.capped_episode_count = 0
        self._observation_space = self.envs[0].observation_space
        self._has_mask_method = self.envs[0].has_wrapper_attr(MASK_METHOD_NAME)

    def run_episodes(self, model: Any, seeds: Sequence[int]) -> EpisodeResults:
        """Run one episode for each of `seeds`, and return their returns and lengths.

        model: an object with SB3's `predict`, a `RandomPolicy`, or a function of one observation.
        """
        returns = np.zeros(len(seeds))
        lengths = np.zeros(len(seeds), int)
        for start in range(0, len(seeds), len(self.envs)):
            batch = slice(start, start + len(self.envs))
            self._run_batch(model, seeds[batch], returns[batch], lengths[batch])
        return EpisodeResults(returns, lengths)

    def close(self) -> None:
        """Close every environment."""
        for env in self.envs:
            env.close()

    def _run_batch(self, model: Any, seeds: Sequence[int], returns: np.ndarray, lengths: np.ndarray) -> None:
        """Run at most `pool_size` episodes, and accumulate their results in the zeroed `returns` and `lengths`."""
        active_observations = {}  # the latest observation of each unfinished episode, by env index
        infos = {}
        uses_masks = supports_masks(model) and not isinstance(self.envs[0].action_space, spaces.Box)
        if hasattr(model, "without_normalisation"):  # these envs return raw observations
            model = model.without_normalisation()
        for index, seed in enumerate(seeds):
            observation, infos[index] = self.envs[index].reset(seed=seed)
            active_observations[index] = stack_observations(self._observation_space, [observation], as_batch=False)
        step_count = 0
        recurrent_state = None
        while active_observations and step_count < self.episode_cap:
            step_count += 1
            env_indices = list(active_observations)
            masks = [self._get_mask(index, infos[index]) for index in env_indices] if uses_masks else []
            actions, recurrent_state = self._predict_actions(
                model, list(active_observations.values()), masks, recurrent_state
            )
            for index, action in zip(env_indices, actions, strict=True):
                observation, reward, terminated, truncated, infos[index] = self.envs[index].step(action)
                returns[index] += np.asarray(reward).item()
                lengths[index] = step_count
                if terminated or truncated:
                    del active_observations[index]
                else:
                    active_observations[index] = stack_observations(
                        self._observation_space, [observation], as_batch=False
                    )
            # As in RecurrentPPO, each array of the state has a column for each env.
            if recurrent_state is not None and len(active_observations) < len(env_indices):
                recurrent_state = tuple(
                    array[:, np.isin(env_indices, list(active_observations))] for array in recurrent_state
                )
        self.capped_episode_count += len(active_observations)

    @cached_property
    def _actions(self) -> ActionSet:
        """Built only when there are masks, since a baseline may use an action space that `ActionSet` rejects."""
        return make_action_set(self.envs[0].action_space)

    def _get_mask(self, env_index: int, info: dict[str, Any]) -> Any:
        return (
            self.envs[env_index].get_wrapper_attr(MASK_METHOD_NAME)()
            if self._has_mask_method
            else info.get(MASK_INFO_KEY)
        )

    def _predict_actions(
        self, model: Any, observations: list[Any], masks: list[Any], recurrent_state: Any
    ) -> tuple[Any, Any]:
        """Return an action for each of `observations`, and the model's next recurrent state or None."""
        has_masks = any(mask is not None for mask in masks)
        action_masks = stack_masks(self._actions, masks, "The env's mask").T if has_masks else None
        if isinstance(model, RandomPolicy):
            return [
                model.sample_action(None if action_masks is None else action_masks[index])
                for index in range(len(observations))
            ], None
        if not hasattr(model, "predict"):
            return [model(observation) for observation in observations], None
        batch = stack_observations(self._observation_space, observations)
        if hasattr(model, "get_vec_normalize_env") and (normalizer := model.get_vec_normalize_env()):
            batch = normalizer.normalize_obs(batch)
        keywords: dict[str, Any] = {} if action_masks is None else {"action_masks": action_masks}
        if not _supports_recurrent_state(getattr(type(model), "predict", None)):
            return model.predict(batch, deterministic=True, **keywords)[0], None
        episode_starts = np.full(len(observations), recurrent_state is None)
        return model.predict(batch, state=recurrent_state, episode_start=episode_starts, deterministic=True, **keywords)


def _get_default_episode_cap(env: gym.Env) -> float:
    if env.spec and env.spec.max_episode_steps:
        return env.spec.max_episode_steps
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return math.inf  # an unregistered env has no spec to read the limit from, but it truncates its episodes
        env = env.env
    return DEFAULT_EPISODE_CAP


def stack_observations(space: spaces.Space, observations: list[Any], as_batch: bool = True) -> Any:
    """Copy `observations` into one batch with the shapes and dtypes of `space`.

    Unlike Gymnasium's `concatenate`, this accepts every observation that SB3 accepts.

    as_batch: if false, return only the first observation, without the batch axis.
    """
    if isinstance(space, spaces.Dict):
        return {
            key: stack_observations(subspace, [observation[key] for observation in observations], as_batch)
            for key, subspace in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            stack_observations(subspace, [observation[index] for observation in observations], as_batch)
            for index, subspace in enumerate(space)
        )
    batch = np.empty((len(observations), *(space.shape or ())), space.dtype)
    for index, observation in enumerate(observations):
        batch[index : index + 1] = observation
    return batch if as_batch else batch[0]
