"""Exploration: temporally extended epsilon-greedy actions, autocorrelated action noise, and an exploration policy."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..actions import ActionSet
from ..data import Transitions
from ..learners import Learner, hyperparameters
from ..learners.intrinsic_reward import is_reward_informative
from ..policy.policy import Policy
from ..policy.progress import Progress
from ..policy.q_function import QFunction
from .configuration import LoopSettings


class RepeatedAction(NamedTuple):
    """An encoded random action, and the number of steps for which it is still to be taken."""

    action: Any
    remaining_steps: int


@dataclass
class NoiseProcess:
    """One env's AR(1) action noise.

    state: (n_components,) with a stationary standard deviation of 1.
    autocorrelation: of `state`, from one step to the next.
    scale: the factor by which `state` is multiplied, at most 1.
    remaining_steps: until `autocorrelation` and `scale` are resampled.
    """

    state: np.ndarray
    autocorrelation: float
    scale: float
    remaining_steps: int


class ActionRandomizer:
    """Randomizes the training actions of `policy`, according to `settings` and the step count in `progress`."""

    def __init__(self, policy: Policy, settings: LoopSettings, progress: Progress) -> None:
        self.settings = settings
        self._policy = policy
        self._action_set = policy.actions
        self._progress = progress
        self._repeated_actions: dict[int, RepeatedAction] = {}  # by env index
        self._noise_processes: dict[int, NoiseProcess] = {}  # by env index

    @property
    def epsilon(self) -> float:
        """The probability of starting a repeated random action.

        It decays as 1 / steps, but not below the epsilon at which the last fit estimated a small loss of return.
        """
        initial, final = self.settings.exploration_initial_eps, self.settings.exploration_final_eps
        decay_factor = min(1.0, self.settings.exploration_fade / (self._progress.step_count + 1))
        decayed_epsilon = final + max(initial - final, 0.0) * decay_factor
        q = self._policy.q
        adaptive_epsilon = q.exploration_scale if q and not self._action_set.is_continuous else 0.0
        return max(decayed_epsilon, min(adaptive_epsilon, hyperparameters.MAX_EPSILON_RATIO * initial))

    def reset_env_state(self, env_index: int) -> None:
        """Discard the repeated action and the noise process of env `env_index`."""
        self._repeated_actions.pop(env_index, None)
        self._noise_processes.pop(env_index, None)

    def add_noise(self, actions: np.ndarray, max_std: float) -> np.ndarray:
        """Return the encoded `actions` (n_envs, n_components) plus Gaussian noise, clipped to the Box.

        max_std: the maximum standard deviation of the noise, as a fraction of half the action range.
        """
        noise = np.array([self._sample_noise(env_index) for env_index in range(len(actions))])
        return self._action_set.add_noise(actions, max_std * noise)

    def _sample_noise(self, env_index: int) -> np.ndarray:
        """Advance the env's noise process, and return its value (n_components,).

        The scale and the autocorrelation are resampled periodically, so that no single value has to suit the task.
        """
        rng = self._progress.explore_rng
        innovation = rng.normal(size=self._action_set.n_components)
        noise = self._noise_processes.get(env_index)
        if noise is None or not noise.remaining_steps:
            noise = self._noise_processes[env_index] = NoiseProcess(
                state=innovation,
                autocorrelation=rng.choice(hyperparameters.NOISE_AUTOCORRELATIONS),
                scale=hyperparameters.NOISE_SCALE_RATIO ** -rng.random(),  # log-uniform
                remaining_steps=hyperparameters.NOISE_RESAMPLE_INTERVAL,
            )
        else:
            noise.state = noise.autocorrelation * noise.state + math.sqrt(1 - noise.autocorrelation**2) * innovation
        noise.remaining_steps -= 1
        return noise.scale * noise.state

    def select_epsilon_greedy(self, scores: np.ndarray, masks: np.ndarray | None, is_warmup: bool) -> np.ndarray:
        """Return an encoded action for each env by temporally extended epsilon-greedy exploration.

        With probability epsilon, a random action starts and is repeated for a Zipf-distributed number of steps
        (Dabney, Ostrovski and Barreto, 2021). It ends early if the mask forbids it.

        scores: (n_heads, n_envs) whose maximum is the greedy action.
        masks: (n_heads, n_envs) True for the valid actions, or None if all are valid.
        is_warmup: use an epsilon of 1 and longer durations.
        """
        rng = self._progress.explore_rng
        epsilon, zipf_exponent, max_repeat = self.epsilon, hyperparameters.ZIPF_EXPONENT, self.settings.max_repeat
        if is_warmup:
            epsilon, zipf_exponent, max_repeat = (
                1.0,
                hyperparameters.WARMUP_ZIPF_EXPONENT,
                hyperparameters.WARMUP_MAX_REPEAT,
            )
        actions = self._action_set.select_greedy(scores, masks)
        for env_index, env_scores in enumerate(scores.T):
            mask = None if masks is None else masks[:, env_index]
            repeated = self._repeated_actions.pop(env_index, None)
            if (
                repeated
                and mask is not None
                and not mask[self._action_set.get_head_indices(np.asarray(repeated.action))].all()
            ):
                repeated = None
            if repeated is None and rng.random() < epsilon:
                repeated = RepeatedAction(
                    action=self._action_set.sample(rng, mask),
                    remaining_steps=min(int(rng.zipf(zipf_exponent)), max_repeat),
                )
            # A tabular Q-function gives all actions the same score in an unvisited state.
            is_unvisited = env_scores[0] == env_scores[-1] and not np.ptp(env_scores)
            if repeated is None and is_unvisited:
                repeated = RepeatedAction(self._action_set.sample(rng, mask), remaining_steps=1)
            if repeated:
                actions[env_index] = repeated.action
                if repeated.remaining_steps > 1:
                    self._repeated_actions[env_index] = RepeatedAction(repeated.action, repeated.remaining_steps - 1)
        return actions


class ExplorationPolicy:
    """The greedy policy of a second Q-function, which is fitted on an intrinsic novelty reward.

    It controls whole episodes while the task's reward is uninformative, and when the task's Q-function is tabular,
    since that cannot generalize to untried actions. A deficit counter in `progress` limits its fraction of the steps.

    tabular_pair_count: the number of state-action pairs in the task's latest Q-function, or 0 if that is not tabular.
    """

    def __init__(self, action_set: ActionSet, progress: Progress, tabular_pair_count: int = 0) -> None:
        self.tabular_pair_count = tabular_pair_count
        self._action_set = action_set
        self._progress = progress
        self._q: QFunction | None = None
        self._last_fit_step = 0
        # By the index of each env that it controls and by state, the count (n_heads, 1) of each action in this episode.
        self._action_counts: dict[int, dict[bytes, np.ndarray]] = {}

    def is_active(self, env_index: int) -> bool:
        """Return whether this policy controls the current episode of env `env_index`."""
        return env_index in self._action_counts

    def start_episode(self, env_index: int) -> None:
        """Take control of the new episode of env `env_index` if the step budget is positive."""
        self._action_counts.pop(env_index, None)
        if self._progress.exploration_step_budget > 0 and self._compute_step_fraction():
            self._action_counts[env_index] = {}

    def count_step(self, env_index: int) -> None:
        """Update the step budget after one step of env `env_index`."""
        self._progress.exploration_step_budget += self._compute_step_fraction()
        if self.is_active(env_index):
            self._progress.exploration_step_budget -= 1

    def update_schedule(self, transitions: Transitions, task_q: QFunction) -> None:
        """Update the conditions for exploring after `task_q` was fitted on `transitions`.

        Once the reward has tested as informative, it is not tested again.
        """
        self.tabular_pair_count = task_q.tabular_pair_count
        if not self._progress.is_reward_informative:
            self._progress.is_reward_informative = is_reward_informative(transitions, self._action_set, task_q)

    def needs_fit(self) -> bool:
        """Return whether it controls any env and the step count has grown enough since its last fit."""
        growth = (
            hyperparameters.TABULAR_FIT_GROWTH if self.tabular_pair_count else hyperparameters.EXPLORATION_FIT_GROWTH
        )
        return bool(self._action_counts) and self._progress.step_count >= self._last_fit_step * (1 + growth) + 10

    def fit(self, learner: Learner, transitions: Transitions, task_q: QFunction) -> None:
        """Fit the intrinsic reward's Q-function with `learner` on `transitions`, in the representation of `task_q`."""
        self._q = learner.fit_exploration_policy(transitions, self._q, task_q, self._progress.fit_rng).q
        self._last_fit_step = self._progress.step_count

    def select_action(self, env_index: int, state: np.ndarray, mask: np.ndarray | None) -> Any:
        """Return an encoded action for env `env_index` in `state` (d,) that `mask` (n_heads, 1) allows.

        It is the best of the actions taken least often in this exact state and episode, so that an outdated
        Q-function causes no cycle.
        """
        counts = self._action_counts[env_index].setdefault(state.tobytes(), np.zeros((self._action_set.n_heads, 1)))
        scores = self._q.compute_scores(state[None]) if self._q else np.zeros(counts.shape)
        normalized_scores = (scores - scores.max()) / (np.ptp(scores) or 1.0)  # in [-1, 0], so the counts dominate
        tie_breaker = 1e-9 * self._progress.explore_rng.random(counts.shape)
        action = self._action_set.select_greedy(normalized_scores + tie_breaker - 2 * counts, mask)
        counts[self._action_set.get_head_indices(action)[0]] += 1
        return action[0]

    def _compute_step_fraction(self) -> float:
        """Return the target fraction of steps for this policy, which is constant and then decays as 1 / steps."""
        is_reward_uninformative = self._progress.is_reward_informative is False
        if not is_reward_uninformative and not self.tabular_pair_count:
            return 0.0
        initial_fraction = (
            hyperparameters.EXPLORATION_FRACTION
            if is_reward_uninformative
            else hyperparameters.TABULAR_EXPLORATION_FRACTION
        )
        decay_start_step = max(
            hyperparameters.EXPLORATION_DECAY_START_STEPS,
            hyperparameters.DECAY_START_STEPS_PER_PAIR * self.tabular_pair_count,
        )
        return initial_fraction * min(1.0, decay_start_step / (self._progress.step_count + 1))
