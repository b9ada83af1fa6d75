"""Turns the steps of a VecEnv into raw, validated transitions."""

import copy
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from ..data.transitions import encode_actions
from ..policy.policy import Policy
from . import normalisation
from .env_checks import FINAL_OBSERVATION_KEY, EnvUsageDetector, FinalObservationGuard
from .hooks import ON_RETURN, MethodHook
from .masking import MaskReader
from .trainer import Step

MISSING_FINAL_OBSERVATION_WARNING = (
    f'The last transition of a truncated episode is not stored, since its info has no "{FINAL_OBSERVATION_KEY}": '
    "set that key in the VecEnv, and keep it in every wrapper."
)
OVERWRITTEN_FINAL_OBSERVATION_WARNING = (
    "The last transition of a truncated episode is not stored, since the env's reset may have overwritten its final "
    "observation: return a copy of each array from step(), or use a DummyVecEnv."
)


class PendingStep(NamedTuple):
    """A step that is not stored yet. Callbacks may edit `actions` and `step_result` in place.

    states: (n_envs, d) the encoded observations before the step.
    masks: (n_heads, n_envs) True for the valid actions, or None.
    encoded: (n_envs, ...) the encoded actions.
    actions: (n_envs, ...) the same actions, decoded.
    step_result: the observations, rewards, dones and infos that the env returned.
    was_reset: (n_envs,) whether each env was reset after the step.
    rewards: (n_envs,) before normalisation.
    """

    states: np.ndarray
    masks: np.ndarray | None
    encoded: np.ndarray
    actions: np.ndarray
    step_result: tuple
    was_reset: list[bool]
    rewards: np.ndarray


class Stepper:
    """Steps the VecEnv `env` for `policy`. Create it before the env's reset, and call `start` after each reset.

    states: (n_envs, d) the env's current raw observations, encoded.
    The `step_number` parameter of each method is used only in error messages.
    """

    def __init__(self, env: VecEnv, policy: Policy) -> None:
        self._env = env
        self._policy = policy
        self._normalizer = normalizer = unwrap_vec_normalize(env)
        self._usage_detector = EnvUsageDetector(env)
        self._final_observation_guard = FinalObservationGuard(env)
        self._mask_reader = MaskReader(env, policy.actions)
        # By env index, the last step's final observations before VecNormalize.
        self._raw_final_observations: dict[int, Any] = {}
        self._hook = normalizer and MethodHook(normalizer.venv, "step_wait", ON_RETURN, self._record_final_observations)
        self._is_synchronised = False  # whether `states` are those of the env's last reset or step
        self._pending: tuple[PendingStep, list[Step]] | None = None

    def is_attached(self, env: VecEnv | None, policy: Policy) -> bool:
        """Return whether this stepper was created for `env` and `policy`, and no inner env has been replaced."""
        return env is self._env and policy is self._policy and self._usage_detector.has_same_envs()

    def start(self, observation: Any, step_number: int, use_masking: bool) -> None:
        """Start from the `observation` that a reset returned. Action masks are read if `use_masking`."""
        self._is_synchronised = False
        self._use_masking = use_masking
        self._reads_masks = use_masking and not self._policy.actions.is_continuous
        if self._reads_masks:
            self._mask_reader.start()
        self.states = self._read_current_states(observation, step_number)
        self._usage_detector.used_layers.clear()
        self._is_synchronised = True

    def can_continue(self, use_masking: bool) -> bool:
        """Return whether training can continue without a reset.

        It cannot after a failed step, after a change of `use_masking`, or once other code, such as `evaluate_policy`,
        has reset or stepped the env.
        """
        if self._is_synchronised and self._usage_detector.used_layers == {"env"}:
            warnings.warn(
                "Other code reset or stepped the training env: training continues from a reset.", stacklevel=2
            )
        return self._is_synchronised and not self._usage_detector.used_layers and use_masking == self._use_masking

    def read_masks(self, step_number: int) -> np.ndarray | None:
        """Return the current action masks (n_heads, n_envs), or None if there are none."""
        return self._mask_reader.read(f"At step {step_number}, the env's mask") if self._reads_masks else None

    def step(self, encoded: np.ndarray, masks: np.ndarray | None, step_number: int) -> tuple[np.ndarray, tuple]:
        """Take the `encoded` actions (n_envs, ...), which were selected under `masks` (n_heads, n_envs).

        Returns the decoded actions and the result of the env's step. The transitions are validated, and are pending
        until `pop_pending_steps`.
        """
        self._is_synchronised = False
        actions = self._policy.actions.decode(encoded)
        step_result = _, rewards, dones, infos = self._env.step(actions.copy())
        if self._reads_masks:
            self._mask_reader.check_infos(infos)
        was_reset = np.asarray(dones, bool).tolist()
        raw_rewards = normalisation.get_raw_rewards(self._normalizer, rewards) if self._normalizer else rewards
        pending = PendingStep(self.states, masks, encoded, actions, step_result, was_reset, raw_rewards)
        steps = self._build_steps(pending, self._read_next_states(pending, step_number))
        _validate_rewards(raw_rewards, step_number)
        self._pending = pending, steps
        self._usage_detector.used_layers.clear()
        self._is_synchronised = True
        return actions, step_result

    def pop_pending_steps(self, step_number: int) -> list[tuple[Step, float]]:
        """Return each env's pending step and its reward, or an empty list if no step is pending.

        As under DQN, they include a callback's in-place edits.
        """
        if self._pending is None:
            return []
        pending, steps = self._pending
        self._pending = None
        if not self._usage_detector.used_layers:  # otherwise the env may have overwritten what it returned
            self._is_synchronised = False  # until the edits are validated
            next_states = [step.next_state for step in steps]
            if not self._normalizer:  # under VecNormalize, DQN too stores the original observations
                edited_states = zip(self._read_next_states(pending, step_number), next_states, strict=True)
                next_states = [original if edited is None else edited for edited, original in edited_states]
            steps = self._build_steps(pending, next_states)
            self._is_synchronised = True
        if any(step.next_state is None and not step.terminated for step in steps):
            warnings.warn(
                OVERWRITTEN_FINAL_OBSERVATION_WARNING
                if self._final_observation_guard.unreliable_env_indices
                else MISSING_FINAL_OBSERVATION_WARNING,
                stacklevel=2,
            )
        return list(zip(steps, _validate_rewards(pending.rewards, step_number), strict=True))

    def _read_next_states(self, pending: PendingStep, step_number: int) -> list[np.ndarray | None]:
        """Return each env's next state (d,), or None if it is unknown, and update `states`."""
        observation, _, _, infos = pending.step_result
        self.states = self._read_current_states(observation, step_number)
        return [
            self._read_final_state(index, infos[index], step_number) if is_done else self.states[index]
            for index, is_done in enumerate(pending.was_reset)
        ]

    def _build_steps(self, pending: PendingStep, next_states: list[np.ndarray | None]) -> list[Step]:
        _, _, dones, infos = pending.step_result
        action_set, encoded, masks = self._policy.actions, pending.encoded, pending.masks
        if pending.actions.tobytes() != action_set.decode(encoded).tobytes():
            encoded = encode_actions(pending.actions, action_set)
            if masks is not None:  # a stored action must be valid under its stored mask
                masks[action_set.get_head_indices(encoded).T, np.arange(len(encoded))] = True
        if self._reads_masks:
            self._mask_reader.update(pending.was_reset, infos)
        steps = []
        for index, action in enumerate(encoded.tolist()):
            terminated = bool(dones[index] and not infos[index].get("TimeLimit.truncated"))
            truncated = bool(dones[index] or pending.was_reset[index]) and not terminated
            mask = None if masks is None else masks[:, index]
            steps.append(Step(pending.states[index], action, next_states[index], terminated, truncated, mask))
        return steps

    def _read_current_states(self, observation: Any, step_number: int) -> np.ndarray:
        if self._normalizer:
            if self._normalizer is not self._env:
                normalisation.check_observations(self._normalizer, self._policy.coder, observation)
            observation = self._normalizer.get_original_obs()
        return self._encode_observations(observation, self._env.num_envs, step_number)

    def _read_final_state(self, index: int, info: dict[str, Any], step_number: int) -> np.ndarray | None:
        """Return the final state (d,) of the episode of env `index`, or None if it is unknown."""
        final_observation = info.get(FINAL_OBSERVATION_KEY)
        if final_observation is not None and self._normalizer:
            final_observation = (
                self._raw_final_observations.get(index)
                if normalisation.is_clipped(self._normalizer, final_observation)
                else self._normalizer.unnormalize_obs(final_observation)
            )
        if final_observation is None or index in self._final_observation_guard.unreliable_env_indices:
            return None
        return self._encode_observations(final_observation, 1, step_number)[0]

    def _record_final_observations(self, _: Any, step_result: tuple) -> None:
        _, _, dones, infos = step_result
        self._raw_final_observations = {
            index: copy.deepcopy(infos[index].get(FINAL_OBSERVATION_KEY)) for index, done in enumerate(dones) if done
        }

    def _encode_observations(self, observation: Any, batch_size: int, step_number: int) -> np.ndarray:
        states = self._policy.coder.encode_env_batch(observation, batch_size)
        self._policy.coder.require_finite(states, f"At step {step_number}, the observation")
        return states


def _validate_rewards(rewards: np.ndarray, step_number: int) -> list[float]:
    values = np.ravel(rewards).tolist()
    for reward in values:
        if not math.isfinite(reward):
            raise ValueError(f"At step {step_number}, the reward is {reward}: the env must return finite rewards.")
    return values
