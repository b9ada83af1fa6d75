"""The part of an agent that is independent of SB3: action selection, the replay buffer and the fit schedule."""

import math
import time
import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data import ObservationCoder, ReplayBuffer, Transitions
from ..data.deduplication import select_new_transitions, sort_into_episodes
from ..data.transitions import MASK_COLUMN
from ..learners import Learner, hyperparameters
from ..learners.features.history_selection import get_memory_advice, select_history_features
from ..learners.features.representation import attach_ood_detector
from ..offline.reporting import report_no_new_rows
from ..offline.safe_improvement import ImprovementRequest, improve_policy
from ..policy.fit_report import KEPT, FitReport
from ..policy.history import HistoryFeatures, append_history_features
from ..policy.policy import Policy
from ..policy.progress import Progress
from ..policy.q_function import QFunction
from ..policy.serialization import BufferRecord
from .configuration import Configuration
from .exploration import ActionRandomizer, ExplorationPolicy

# Exploration treats a longer episode as several, so that the exploration policy also runs in continuing tasks.
MAX_EXPLORATION_EPISODE_STEPS = 2000


class Step(NamedTuple):
    """One env's transition, without its reward.

    state: (d,) the encoded observation.
    action: the encoded action.
    next_state: (d,), or None if the episode ended and its final observation is unknown.
    mask: (n_heads,) True for the actions that were valid in `state`, or None if the env has no masks.
    """

    state: np.ndarray
    action: Any
    next_state: np.ndarray | None
    terminated: bool
    truncated: bool
    mask: np.ndarray | None


class Trainer:
    """Selects training actions for `policy`, stores transitions, and refits the policy's Q-function."""

    def __init__(self, policy: Policy, configuration: Configuration, progress: Progress) -> None:
        self.policy = policy
        self.progress = progress
        self.configuration = configuration
        self.buffer = ReplayBuffer(
            configuration.loop.buffer_size, policy.coder.feature_count, policy.coder.dtype, policy.actions
        )
        self.randomizer = ActionRandomizer(policy, configuration.loop, progress)
        self.exploration_policy = ExplorationPolicy(policy.actions, progress)
        self._episode_steps: dict[int, int] = {}  # by env index
        self._history_state: Any = None  # as the `state` of `predict`, if there are history features
        self._episode_starts = np.zeros(0, bool)  # (n_envs,) whether each env is at the start of an episode
        self._size_at_memory_check = 0  # of the buffer, when `get_memory_advice` last ran its test

    def set_configuration(self, configuration: Configuration) -> None:
        """Apply `configuration` from the next step on, and resize the buffer if `buffer_size` has changed."""
        if not self.configuration.learner.memory:
            self._history_state = None
        if configuration.loop.buffer_size != self.configuration.loop.buffer_size:
            self.buffer.resize(configuration.loop.buffer_size)
        self.configuration = configuration
        self.randomizer.settings = configuration.loop

    @property
    def learner(self) -> Learner:
        """A new learner for the current configuration and the policy's spaces."""
        return self._make_learner(self.policy.coder)

    def _make_learner(self, coder: ObservationCoder) -> Learner:
        return self.configuration.learner_type(
            self.configuration.dictionary, coder.category_counts, self.policy.actions, self.configuration.learner
        )

    @property
    def steps_until_fit(self) -> int:
        """The number of steps until the next fit is due, which is not positive once it is.

        A fit on fewer transitions than the policy was fitted on would lose what it has learned, so with an incomplete
        buffer that many steps are taken first.
        """
        due_step = max(self.progress.next_fit_step, self.configuration.loop.learning_starts)
        if self.policy.q and self.is_buffer_incomplete:
            due_step = max(due_step, self.progress.deployed_at + self.policy.q.transition_count)
        return due_step - self.progress.step_count

    @property
    def can_fit(self) -> bool:
        """Whether the buffer has transitions, and a fit either is due or need not wait for the schedule."""
        return len(self.buffer) > 0 and (self.steps_until_fit <= 0 or not self._should_defer_fit)

    @property
    def is_buffer_incomplete(self) -> bool:
        """Whether the buffer is not full and has fewer transitions than the policy was fitted on."""
        return self.policy.q is not None and len(self.buffer) < min(
            self.policy.q.transition_count, self.buffer.buffer_size
        )

    @property
    def _should_defer_fit(self) -> bool:
        """Whether an online fit on the buffer could not reproduce the current policy."""
        return self.is_buffer_incomplete or (self.policy.q is not None and self.policy.q.is_offline)

    # Data collection

    def start_training(self) -> None:
        """Prepare for a call of `learn`."""
        q = self.policy.q
        self.exploration_policy.tabular_pair_count = q.tabular_pair_count if q else 0
        if q and q.is_withheld:  # it acts until the next fit, which may replace it on any number of transitions
            self.deploy(replace(q, is_withheld=False, is_offline=False, transition_count=0))

    def start_episodes(self, n_envs: int) -> None:
        """Start an episode in each of `n_envs` envs after a reset, so that no stored trajectory continues."""
        self.buffer.close_all_episodes()
        self.exploration_policy = ExplorationPolicy(
            self.policy.actions, self.progress, self.exploration_policy.tabular_pair_count
        )
        self._episode_starts = np.ones(n_envs, bool)
        for env_index in range(n_envs):
            self._start_episode(env_index)

    def select_actions(self, observations: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return an encoded training action for each env.

        observations: (n_envs, d) encoded, without history features.
        masks: (n_heads, n_envs) True for the valid actions, or None if all are valid.
        """
        if not self.configuration.learner.memory and self.policy.history_features is None:
            return self._select_actions_in_states(observations, masks)
        history_features = self.policy.history_features or HistoryFeatures.create_empty(self.policy.actions)
        episode_starts = self._episode_starts | (self._history_state is None)
        history = history_features.read_history(observations, self._history_state, episode_starts)
        actions = self._select_actions_in_states(history_features.build_states(observations, history), masks)
        self._history_state = (history_features.advance_history(history, observations, self.policy.actions, actions),)
        return actions

    def _select_actions_in_states(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        q, action_set = self.policy.q, self.policy.actions
        is_warmup = self.progress.step_count < self.configuration.loop.learning_starts and not self._should_defer_fit
        acting_q = None if is_warmup or q is None or q.is_action_independent else q
        scores = (
            acting_q.compute_preferences(states, action_set, masks, self.progress.explore_rng)
            if acting_q
            else np.zeros((action_set.n_heads, len(states)))
        )
        if action_set.is_continuous:
            actions = self._apply_exploration_policy(action_set.select_greedy(scores), states, masks)
            max_std = self.configuration.learner.exploration_noise
            noise_std = (
                min(acting_q.exploration_scale or max_std, max_std) if acting_q else hyperparameters.WARMUP_NOISE_SCALE
            )
            return self.randomizer.add_noise(actions, noise_std)
        actions = self.randomizer.select_epsilon_greedy(scores, masks, is_warmup=acting_q is None)
        return self._apply_exploration_policy(actions, states, masks)

    def _apply_exploration_policy(
        self, actions: np.ndarray, states: np.ndarray, masks: np.ndarray | None
    ) -> np.ndarray:
        """Overwrite `actions` in each env that the exploration policy controls, after refitting it if that is due."""
        if self.policy.q and len(self.buffer) and self.exploration_policy.needs_fit():
            transitions = append_history_features(
                self.buffer.get_transitions(copy=False), self.policy.actions, self.policy.history_features
            )
            self.exploration_policy.fit(self.learner, transitions, self.policy.q)
        for env_index, state in enumerate(states):
            if self.exploration_policy.is_active(env_index):
                actions[env_index] = self.exploration_policy.select_action(
                    env_index, state, mask=None if masks is None else masks[:, [env_index]]
                )
        return actions

    def store_step(self, env_index: int, step: Step, reward: float) -> None:
        """Append the `step` and `reward` of env `env_index` to the buffer, unless its bootstrap state is unknown."""
        is_done = self._episode_starts[env_index] = step.terminated or step.truncated
        if step.next_state is None and not step.terminated:
            self.buffer.close_episode(env_index)
        else:
            transition = {
                "observations": step.state,
                "actions": step.action,
                "rewards": reward,
                # Nothing is bootstrapped from the state after a termination, so any state is a valid placeholder.
                "next_observations": step.state if step.next_state is None else step.next_state,
                "terminated": step.terminated,
                "truncated": step.truncated,
            }
            if step.mask is not None:
                transition[MASK_COLUMN] = step.mask
            self.buffer.append(env_index, transition)
        self.progress.step_count += 1
        self.exploration_policy.count_step(env_index)
        self._episode_steps[env_index] += 1
        if is_done or self._episode_steps[env_index] == MAX_EXPLORATION_EPISODE_STEPS:
            self._start_episode(env_index)

    def _start_episode(self, env_index: int) -> None:
        self._episode_steps[env_index] = 0
        self.randomizer.reset_env_state(env_index)
        self.exploration_policy.start_episode(env_index)

    # Fitting

    def fit(self) -> dict[str, float]:
        """Fit the Q-function to the buffer, schedule the next fit, and return statistics for the logger."""
        stored = self.buffer.get_transitions(copy=False)
        if not stored:
            raise ValueError("There are no transitions to fit: call learn() or load_replay_buffer() first.")
        start_time = time.perf_counter()
        learner = self.learner
        history_features = select_history_features(learner.config, stored, self.policy.q, self.progress.fit_rng)
        transitions = append_history_features(stored, self.policy.actions, history_features)
        result = learner.fit(transitions, self.policy.q, self.progress.fit_rng)
        if result.accepted and result.q:
            self.exploration_policy.update_schedule(transitions, result.q)
            self.deploy(attach_ood_detector(result.q, learner.config, stored, history_features))
        self._schedule_fit()
        return result.statistics | {"fit_seconds": time.perf_counter() - start_time}

    def get_memory_advice(self) -> str:
        """Return a warning if `memory=True` would help, or else an empty string.

        The test is repeated only once the buffer has doubled, so that short calls of `learn` stay cheap.
        """
        if self.policy.q is None or len(self.buffer) <= 2 * self._size_at_memory_check:
            return ""
        self._size_at_memory_check = len(self.buffer)
        stored = self.buffer.get_transitions(copy=False)
        return get_memory_advice(self.learner.config, stored, self.policy.q, self.policy.coder.feature_names)

    def fit_offline(self, dataset: Transitions, coder: ObservationCoder, allow_unproved: bool) -> FitReport:
        """Run safe policy improvement on the buffer and `dataset`, and return its report.

        dataset: transitions encoded by `coder`. Those that are not yet in the buffer are appended to it.
        allow_unproved: deploy the best candidate even if its gain is not significant.
        """
        stored = self.buffer.get_transitions() or None
        new = select_new_transitions(sort_into_episodes(dataset), stored)
        last_report = self.policy.fit_report
        requests_unproved = allow_unproved and (last_report is None or last_report.verdict == KEPT)
        if stored and self.policy.q and not new and not requests_unproved:
            return report_no_new_rows(last_report, self.policy.q, stored, self.learner.config, allow_unproved)

        # Only the transitions since the last detected change of the task are used.
        stored_count = min(len(self.buffer), self.progress.step_count - self.progress.task_started_at)
        combined = new
        if stored and stored_count:
            combined = Transitions.concatenate([stored.take_range(start=-stored_count), new])
        deployed_q = None if self.policy.q and self.policy.q.is_withheld else self.policy.q
        # The transitions that selected the deployed policy bias its estimate upward, so they evaluate it only if there
        # are no others.
        in_sample_count = max(stored_count - (self.progress.step_count - self.progress.deployed_at), 0) if new else 0
        request = ImprovementRequest(
            combined, stored_count, deployed_q, in_sample_count, coder.feature_names, allow_unproved
        )
        q, report = improve_policy(self._make_learner(coder), request, self.progress.fit_rng)
        self.buffer.extend(new, spare_capacity=self.configuration.loop.buffer_size)
        self.progress.step_count += len(new)
        if report.rows < len(combined):
            self.progress.task_started_at = self.progress.step_count - report.rows
        if q is not deployed_q:
            self.deploy(q)
        self._schedule_fit()
        return report

    def deploy(self, q: QFunction | None) -> None:
        """Make `q` the policy's Q-function, and discard the fit report, which describes the previous one."""
        self.policy.q = q
        self.policy.fit_report = None
        self.progress.deployed_at = self.progress.step_count

    def _schedule_fit(self) -> None:
        fit_size = min(len(self.buffer), self.configuration.learner.max_rows)
        interval = max(math.ceil(self.configuration.loop.fit_growth * fit_size), hyperparameters.MIN_FIT_INTERVAL)
        is_warmup = self.progress.step_count < self.configuration.loop.learning_starts
        self.progress.next_fit_step = self.progress.step_count + (1 if is_warmup else interval)

    # Saved buffers

    def make_buffer_record(self) -> BufferRecord:
        """Return the buffer's contents with a new checkpoint id, whose file a later save may overwrite."""
        checkpoint_id = uuid.uuid4().hex
        self.buffer.owned_checkpoint_ids.add(checkpoint_id)
        return BufferRecord(
            self.buffer.get_transitions(copy=False),
            self.buffer.buffer_size,
            checkpoint_id,
            self.policy.vocabulary.categories,
        )

    def load_buffer(self, record: BufferRecord, capacity: int = 0, append: bool = False) -> None:
        """Replace the buffer's transitions with those of `record`, or `append` them.

        The buffer grows to hold them all, and to at least `capacity`. A record that it already contains is skipped.
        """
        if not append:
            self.buffer.reset()
        if record.checkpoint_id not in self.buffer.owned_checkpoint_ids:
            self.buffer.extend(record.transitions, spare_capacity=capacity - len(record.transitions))
        self.progress.step_count = max(self.progress.step_count, len(self.buffer))
        if isinstance(record.checkpoint_id, str):
            self.buffer.owned_checkpoint_ids.add(record.checkpoint_id)


def validate_buffer_record(record: BufferRecord, policy: Policy) -> BufferRecord:
    """Return the saved `record` if it matches the spaces of `policy`, and restore its category labels in `policy`.

    Its transitions are encoded already: encoding them again only raises `ValueError` on a mismatch.
    """
    saved, action_set = record.transitions, policy.actions
    if saved.actions.shape[1:] != action_set.encoded_shape or saved.actions.dtype.kind != action_set.encoded_dtype.kind:
        raise ValueError(
            f"its actions are not those of {action_set.space}: "
            f"they have shape {saved.actions.shape[1:]} and dtype {saved.actions.dtype}"
        )
    transitions = replace(saved, actions=action_set.decode(saved.actions)).encode(policy.coder, action_set)
    policy.restore_labels(record.labels)
    return replace(record, transitions=transitions)
