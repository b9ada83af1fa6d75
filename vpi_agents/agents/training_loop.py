"""SB3's training loop: callbacks see the same events, state and locals as under DQN."""

import time
import warnings
from collections import deque
from typing import Any, Self

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from ..policy.policy import Policy
from ..policy.serialization import Counters
from . import callbacks
from .env_adapter import Stepper
from .environments import to_vec_env
from .trainer import Trainer


class TrainingLoop(BaseAlgorithm):
    """Runs a `Trainer` in an env. A rollout lasts from one fit to the next."""

    policy: Policy  # type: ignore[assignment]
    trainer: Trainer
    _stepper: Stepper | None = None

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return to_vec_env(env, verbose)

    def describe(self) -> dict[str, callbacks.Primitive]:
        """Return the algorithm, the dictionary and every setting, as bools, numbers and strings."""
        description = {
            "algorithm": type(self).__name__,
            "seed": self.seed,
            "n_envs": self.n_envs,
            **self.trainer.configuration.describe(),
        }
        return {key: callbacks.to_primitive(value) for key, value in description.items()}

    @property
    def exploration_rate(self) -> float:
        """The current epsilon: the probability of starting a repeated random action."""
        return self.trainer.randomizer.epsilon

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Take `total_timesteps` env steps, end with a fit, and return this model.

        callback: an SB3 callback, a list of them, or a function of the loop's locals and globals.
        log_interval: the number of episodes between logs, which are also written after each fit. None disables both.
        tb_log_name: the name of the TensorBoard run. The default is the name of the class.
        reset_num_timesteps: reset the env and `num_timesteps`. With False, the episode and the run continue.
        progress_bar: show SB3's progress bar.
        """
        if self.env is None:
            raise ValueError("env is None, so there is no env to learn in: call set_env(env), or pass one to load().")
        stepper = self._get_stepper()
        needs_reset = (
            reset_num_timesteps
            or self._last_obs is None
            or not stepper.can_continue(self.trainer.configuration.loop.use_masking)
        )
        if needs_reset:
            self._last_obs = None  # so that SB3 resets the env
        tb_log_name = tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self.trainer.start_training()
        if needs_reset:
            self._handle_reset(self._last_obs)
        with callbacks.record_settings(self.logger, self.describe()):
            callback.on_training_start(locals(), globals())
            self._run_rollouts(total_timesteps, callback, log_interval)
            callback.on_training_end()
        return self

    def _run_rollouts(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        while self.num_timesteps < total_timesteps and self.collect_rollouts(callback, log_interval):
            if self.trainer.can_fit:
                self.train()
            if log_interval:
                self.dump_logs()
        if self.logger.name_to_value:
            self.dump_logs()
        if self.trainer.is_buffer_incomplete:
            warnings.warn(
                f"The policy is unchanged: it was fitted on {self.policy.get_fitted_q().transition_count:,} "
                "rows, and the replay buffer has fewer. The next fit is deferred until that many steps have been "
                "taken: continue with learn(), call load_replay_buffer(), or call train() to fit now.",
                stacklevel=3,
            )
        if advice := self.trainer.get_memory_advice():
            warnings.warn(advice, stacklevel=3)

    def collect_rollouts(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Step the env until a fit is due or `total_timesteps` is reached, and log every `log_interval` episodes.

        Returns False if `callback` has stopped training.
        """
        # Only callbacks read these locals, which DQN has too.
        train_freq = TrainFreq(max(self.trainer.steps_until_fit // self.n_envs, 1), TrainFrequencyUnit.STEP)
        replay_buffer = self.trainer.buffer
        action_noise = None
        learning_starts = self.trainer.configuration.loop.learning_starts
        num_collected_steps = 0
        num_collected_episodes = 0
        continue_training = True

        callback.on_rollout_start()
        while self.num_timesteps < self._total_timesteps and (
            self.trainer.steps_until_fit > 0 or not self.trainer.can_fit
        ):
            env = self.env
            assert env is not None
            stepper = self._get_stepper()
            if not stepper.can_continue(self.trainer.configuration.loop.use_masking):
                self._handle_reset(env.reset())  # a callback has used or replaced the env
            is_exploring = [self.trainer.exploration_policy.is_active(index) for index in range(env.num_envs)]
            masks = stepper.read_masks(self.num_timesteps + 1)
            encoded = self.trainer.select_actions(stepper.states, masks)
            actions, (new_obs, rewards, dones, infos) = stepper.step(encoded, masks, self.num_timesteps + 1)
            buffer_actions = actions
            self.num_timesteps += env.num_envs
            num_collected_steps += 1

            try:
                callback.update_locals(locals())
                continue_training = callback.on_step()
            finally:  # unlike DQN, store the step on which a callback stops or raises
                self._last_obs = new_obs
                self._store_pending_steps()
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._update_last_original_obs()
            num_collected_episodes += self._record_episodes(dones, infos, is_exploring, log_interval)
            if not continue_training:
                return False
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Fit the Q-function to the stored transitions, and schedule the next fit."""
        self._store_pending_steps()
        statistics = self.trainer.fit()
        self._n_updates += 1
        if hasattr(self, "_logger"):
            for name, value in (statistics | {"n_updates": self._n_updates}).items():
                self.logger.record(f"train/{name}", float(value))

    def dump_logs(self) -> None:
        """Write the tags that DQN has, and all other recorded values."""
        elapsed_seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        if episodes := self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", float(sum(episode["r"] for episode in episodes) / len(episodes)))
            self.logger.record("rollout/ep_len_mean", float(sum(episode["l"] for episode in episodes) / len(episodes)))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", float(np.mean(self.ep_success_buffer)))
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed_seconds))
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("time/time_elapsed", int(elapsed_seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _get_counters(self) -> Counters:
        episodes = [(float(episode["r"]), int(episode["l"])) for episode in self.ep_info_buffer or ()]
        return Counters(self.num_timesteps, self._episode_num, self._n_updates, episodes)

    def _restore_counters(self, counters: Counters) -> None:
        self.num_timesteps = counters.timesteps
        self._episode_num = counters.episodes
        self._n_updates = counters.updates
        episodes = [{"r": episode_return, "l": length} for episode_return, length in counters.recent_episodes]
        self.ep_info_buffer = deque(episodes, self._stats_window_size)
        self.ep_success_buffer = deque(maxlen=self._stats_window_size)

    def _get_stepper(self) -> Stepper:
        """Return the stepper of the current env. A new stepper cannot continue until the env is reset."""
        assert self.env is not None
        if self._stepper is None or not self._stepper.is_attached(self.env, self.policy):
            self._stepper = Stepper(self.env, self.policy)
        return self._stepper

    def _handle_reset(self, observation: Any) -> None:
        """Continue from the `observation` that a reset returned. No return is computed across this boundary."""
        self._get_stepper().start(observation, self.num_timesteps + 1, self.trainer.configuration.loop.use_masking)
        self._last_obs = observation
        self._update_last_original_obs()
        self.trainer.start_episodes(self.n_envs)

    def _store_pending_steps(self) -> None:
        """Store the last step. Callbacks run before that, so saving and fitting call this first to lose no step."""
        if self._stepper:
            for env_index, (step, reward) in enumerate(self._stepper.pop_pending_steps(self.num_timesteps)):
                self.trainer.store_step(env_index, step, reward)

    def _update_last_original_obs(self) -> None:
        self._last_original_obs = (
            self._vec_normalize_env.get_original_obs() if self._vec_normalize_env else self._last_obs
        )

    def _record_episodes(
        self, dones: np.ndarray, infos: list[dict[str, Any]], is_exploring: list[bool], log_interval: int | None
    ) -> int:
        """Record the statistics of the episodes that have ended, and return their number.

        Only the infos of those envs are read: an env that reuses its info dict leaves stale entries in the others.
        is_exploring: for each env, whether the exploration policy acted. Its returns have a separate tag.
        """
        done_indices = dones.nonzero()[0].tolist()
        for index in done_indices:
            if not is_exploring[index]:
                self._update_info_buffer([infos[index]], dones[[index]])
            elif "episode" in infos[index]:
                self.logger.record_mean("rollout/scout_ep_rew_mean", float(infos[index]["episode"]["r"]))
            self._episode_num += 1
            if log_interval and self._episode_num % log_interval == 0:
                self.dump_logs()
        return len(done_indices)
