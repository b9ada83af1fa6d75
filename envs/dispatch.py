"""A dispatcher that routes jobs to machines: a task with many features, all of them relevant."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DISPATCH_EPISODE_STEPS = 200
MIN_MEAN_SPEED, MAX_MEAN_SPEED = 0.5, 1.5
MAX_SPEED_DEVIATION = 0.4  # as a fraction of the machine's mean speed
SPEED_CHANGE_PROBABILITY = 0.03  # for each machine and step
MAX_INITIAL_BACKLOG = 8
LOAD_FACTOR = 1.1  # the arrival rate of work, divided by the machines' capacity
JOB_SIZE_SHAPE = 3  # the shape parameter of the gamma distribution
JOB_VALUES = (8.0, 16.0, 30.0)


class Dispatch(gym.Env):
    """Assign each job to one of the `machines`, or reject it with the last action.

    The observation is each machine's backlog, each machine's speed, and the job's size and value. The reward for an
    accepted job is its value minus its completion time.
    """

    def __init__(self, machines: int = 8) -> None:
        self.observation_space = spaces.Box(0, np.inf, (2 * machines + 2,), np.float64)
        self.action_space = spaces.Discrete(machines + 1)
        self.machines = machines
        self.backlogs = np.zeros(machines)
        self.speeds = np.ones(machines)
        self.size = 0.0
        self.value = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.backlogs = self.np_random.uniform(0, MAX_INITIAL_BACKLOG, self.machines)
        self.speeds = self._sample_speeds()
        return self._sample_next_job(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        if action != self.machines:
            self.backlogs[action] += self.size
            reward = float(self.value - self.backlogs[action] / self.speeds[action])
        self.backlogs = (self.backlogs - self.speeds).clip(min=0)
        is_resampled = self.np_random.random(self.machines) < SPEED_CHANGE_PROBABILITY
        self.speeds[is_resampled] = self._sample_speeds()[is_resampled]
        return self._sample_next_job(), reward, False, False, {}

    def rule(self, observation: Any) -> int:
        """Return the machine that finishes the job in `observation` first, or reject a job with negative reward."""
        *machine_features, size, value = observation
        backlogs, speeds = np.split(np.array(machine_features), 2)
        return int(np.argmin([*(backlogs + size) / speeds, value]))

    def _sample_speeds(self) -> np.ndarray:
        mean_speeds = np.linspace(MIN_MEAN_SPEED, MAX_MEAN_SPEED, self.machines)
        return mean_speeds * self.np_random.uniform(1 - MAX_SPEED_DEVIATION, 1 + MAX_SPEED_DEVIATION, self.machines)

    def _sample_next_job(self) -> np.ndarray:
        self.size = self.np_random.gamma(JOB_SIZE_SHAPE, LOAD_FACTOR * self.machines / JOB_SIZE_SHAPE)
        self.value = JOB_VALUES[self.np_random.integers(len(JOB_VALUES))]
        return np.concatenate([self.backlogs, self.speeds, [self.size, self.value]])
