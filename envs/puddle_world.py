"""Puddle World: reach a corner of the unit square while avoiding two puddles."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = 0.05 * np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
PUDDLE_STARTS = np.array([[0.1, 0.75], [0.45, 0.4]])
PUDDLE_ENDS = np.array([[0.45, 0.75], [0.45, 0.8]])
PUDDLE_RADIUS = 0.1


class PuddleWorld(gym.Env):
    """Move left, right, down or up by 0.05, plus Gaussian noise of standard deviation `noise`, until x + y >= 1.9.

    A step costs 1, plus 400 times its depth into each of two capsule-shaped puddles. Episodes start anywhere outside
    the goal.
    """

    def __init__(self, noise: float = 0.01) -> None:
        self.observation_space = spaces.Box(0.0, 1.0, (2,), np.float32)
        self.action_space = spaces.Discrete(len(MOVES))
        self.noise = noise
        self.position = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.random(2)
        while self._is_at_goal():
            self.position = self.np_random.random(2)
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = np.clip(self.position + MOVES[action] + self.np_random.normal(0, self.noise, 2), 0, 1)
        nearest_points = np.clip(self.position, PUDDLE_STARTS, PUDDLE_ENDS)  # both puddles lie along an axis
        depths = np.maximum(PUDDLE_RADIUS - np.linalg.norm(self.position - nearest_points, axis=1), 0)
        return self.position.astype(np.float32), float(-1 - 400 * depths.sum()), self._is_at_goal(), False, {}

    def _is_at_goal(self) -> bool:
        return bool(self.position.sum() >= 1.9)
