"""Steps and CPU seconds to solve a task, measured the same way for any SB3-style model."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from threadpoolctl import threadpool_limits

from ..evaluation import Evaluator
from .saved_keys import SavedKeys
from .tasks import DEFAULT_EVALUATION_EPISODES

FIRST_EVALUATION_STEP = 250
EVALUATION_STEP_GROWTH = 1.2
PERIODIC_EVALUATION_EPISODES = 20
RECENT_TRAINING_EPISODES = 10
EPISODE_SEEDS_PER_RUN = 1_000_000
FINAL_SEED_BLOCK = 0
TIMING_KEYS = SavedKeys(
    "threshold evaluations steps_to_solve seconds_to_solve steps cpu_seconds final_return best_return "
    "last_training_return",
    episodes_cut="truncated_episode_count",
)


@dataclass
class Timing:
    """The measurements of one run.

    evaluations: for each periodic evaluation, its `steps`, `cpu_seconds`, `mean_return` and `std_return`.
    best_return: with `score_best`, the mean return of the best evaluation's policy on the episodes of `final_return`.
    truncated_episode_count: the number of evaluation episodes that the episode cap ended.
    """

    threshold: float | None
    evaluations: list[dict[str, float]] = field(default_factory=list)
    steps_to_solve: int | None = None
    seconds_to_solve: float | None = None
    steps: int = 0
    cpu_seconds: float = 0.0
    final_return: float = math.nan
    best_return: float | None = None
    last_training_return: float | None = None
    truncated_episode_count: int = 0


class PolicySnapshot:
    """A copy of the parameters and observation statistics that determine the greedy actions of `model`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.normalizer = model.get_vec_normalize_env()
        self.parameters = copy.deepcopy(model.get_parameters())
        self.observation_moments = copy.deepcopy(getattr(self.normalizer, "obs_rms", None))

    def restore_policy(self) -> None:
        """Write the copied state back into the model."""
        self.model.set_parameters(self.parameters)
        if self.observation_moments is not None:
            self.normalizer.obs_rms = self.observation_moments


class TimedEvalCallback(BaseCallback):
    """Evaluates the greedy policy on a geometric grid of steps, with the CPU clock paused.

    evaluator: runs the evaluation episodes.
    threshold: the task is solved once the mean return reaches this on 20 episodes, and then on `episode_count` new
        ones. None if the task has no threshold.
    seed: the episodes depend only on this and the grid point, so every algorithm is evaluated on the same ones.
    max_timesteps: training stops at this step.
    stop_when_solved: whether training stops once the task is solved.
    episode_count: the number of episodes that confirm a solution and evaluate the final policy.
    score_best: whether to keep the policy of the best evaluation and evaluate it again at the end. The first estimate
        is biased upward, since it is the maximum of many noisy means.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        threshold: float | None,
        seed: int = 0,
        max_timesteps: float = math.inf,
        stop_when_solved: bool = False,
        episode_count: int = DEFAULT_EVALUATION_EPISODES,
        score_best: bool = False,
    ) -> None:
        super().__init__()
        self.evaluator = evaluator
        self.max_timesteps = max_timesteps
        self.stop_when_solved = stop_when_solved
        self.episode_count = episode_count
        self.score_best = score_best
        self.timing = Timing(threshold)
        self._first_episode_seed = EPISODE_SEEDS_PER_RUN * (seed + 1)
        self._next_evaluation_step = FIRST_EVALUATION_STEP
        self._clock_start = 0.0
        self._best_snapshot: PolicySnapshot | None = None
        self._best_mean_return = -math.inf

    def train_and_evaluate(self, model: Any, total_timesteps: int) -> Timing:
        """Train `model` on one thread for `total_timesteps`, evaluate its final policy, and return the measurements."""
        with threadpool_limits(1):
            self._clock_start = time.process_time()
            model.learn(total_timesteps, callback=self)
            self.timing.cpu_seconds += time.process_time() - self._clock_start
            self.timing.steps = model.num_timesteps
            if not self.timing.evaluations or self.timing.evaluations[-1]["steps"] < self.timing.steps:
                self._record_evaluation()
            self.evaluate_final_policy(model)
            if self._best_snapshot:
                final_snapshot = PolicySnapshot(model)
                self._best_snapshot.restore_policy()
                self.timing.best_return = self._estimate_mean_return(FINAL_SEED_BLOCK)
                final_snapshot.restore_policy()
        if recent_returns := [episode["r"] for episode in model.ep_info_buffer][-RECENT_TRAINING_EPISODES:]:
            self.timing.last_training_return = float(np.mean(recent_returns))
        return self.timing

    def evaluate_final_policy(self, policy: Any) -> Timing:
        """Evaluate `policy`, trained or fixed, on the final episodes, and return the measurements."""
        self.model = policy
        self.timing.final_return = self._estimate_mean_return(FINAL_SEED_BLOCK)
        self.timing.truncated_episode_count = self.evaluator.capped_episode_count
        return self.timing

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._next_evaluation_step:
            self.timing.cpu_seconds += time.process_time() - self._clock_start
            self._record_evaluation()
            while self._next_evaluation_step <= self.num_timesteps:
                self._next_evaluation_step = math.ceil(EVALUATION_STEP_GROWTH * self._next_evaluation_step)
            self._clock_start = time.process_time()
        if self.stop_when_solved and self.timing.steps_to_solve:
            return False
        return self.num_timesteps < self.max_timesteps

    def _record_evaluation(self) -> None:
        seed_block = 2 * len(self.timing.evaluations) + 1  # the next block is reserved for confirming a solution
        returns = self._run_episodes(seed_block, PERIODIC_EVALUATION_EPISODES)
        mean_return = float(returns.mean())
        self.timing.evaluations.append(
            {
                "steps": self.model.num_timesteps,
                "cpu_seconds": self.timing.cpu_seconds,
                "mean_return": mean_return,
                "std_return": float(returns.std()),
            }
        )
        if self.score_best and mean_return >= self._best_mean_return:
            self._best_snapshot = PolicySnapshot(self.model)
            self._best_mean_return = mean_return
        if self.timing.threshold is None or self.timing.steps_to_solve is not None:
            return
        if mean_return >= self.timing.threshold and self._estimate_mean_return(seed_block + 1) >= self.timing.threshold:
            self.timing.steps_to_solve = self.model.num_timesteps
            self.timing.seconds_to_solve = self.timing.cpu_seconds

    def _estimate_mean_return(self, seed_block: int) -> float:
        return float(self._run_episodes(seed_block, self.episode_count).mean())

    def _run_episodes(self, seed_block: int, count: int) -> np.ndarray:
        """Return the returns (count,) of the first episodes of `seed_block`. Blocks are disjoint ranges of seeds."""
        first_seed = self._first_episode_seed + seed_block * max(self.episode_count, PERIODIC_EVALUATION_EPISODES)
        return self.evaluator.run_episodes(self.model, range(first_seed, first_seed + count)).returns
