"""The state of training, apart from the policy and the replay buffer."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Progress:
    """The counters and random generators that training resumes from.

    step_count: the number of env steps and offline transitions so far. Unlike SB3's `num_timesteps`, it is never reset.
    next_fit_step: the `step_count` at which the next fit is due.
    deployed_at: the `step_count` at which the policy was last replaced.
    task_started_at: the `step_count` at the last change point that `fit` detected.
    is_reward_informative: whether the rewards depend detectably on the state. None before the first fit.
    exploration_step_budget: the number of steps that are due to the exploration policy.
    """

    step_count: int = 0
    next_fit_step: int = 1
    deployed_at: int = 0
    task_started_at: int = 0
    is_reward_informative: bool | None = None
    exploration_step_budget: float = 0.0
    # One generator for each purpose, so that evaluation never changes training.
    explore_rng: np.random.Generator = field(default_factory=np.random.default_rng)
    fit_rng: np.random.Generator = field(default_factory=np.random.default_rng)
    predict_rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def seed(self, seed: int) -> None:
        """Replace the three generators with independent streams derived from `seed`."""
        _, self.explore_rng, self.fit_rng, self.predict_rng = np.random.default_rng(seed).spawn(4)
