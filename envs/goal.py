"""Navigation to a goal that is resampled in every episode."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEP_SIZE = 0.1
MOVES = STEP_SIZE * np.array([[-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])
GOAL_EPISODE_STEPS = 50


class Goal(gym.Env):
    """Move left, right, down or up by 0.1, or stand still, within the square from -1 to 1.

    The observation is the position, the goal, and `noise` standard normal features. A step costs the remaining
    Manhattan distance. The reward depends on the goal although no action changes it.
    """

    def __init__(self, noise: int = 0) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (4 + noise,))
        self.action_space = spaces.Discrete(len(MOVES))
        self.noise = noise
        self.position = np.zeros(2)
        self.goal = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        self.goal = self.np_random.uniform(-1, 1, 2)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = (self.position + MOVES[action]).clip(-1, 1)
        distance = np.abs(self.position - self.goal).sum()
        return self._get_observation(), -float(distance), False, False, {}

    def rule(self, observation: Any) -> int:
        """Return the greedy action for `observation`: the move that ends nearest to the goal."""
        position, goal = observation[:2], observation[2:4]
        next_positions = (position + MOVES).clip(-1, 1)
        return int(np.abs(next_positions - goal).sum(axis=1).argmin())

    def optimal_return(self, steps: int = GOAL_EPISODE_STEPS) -> float:
        """Return the maximum return over the next `steps` steps.

        It can exceed that of `rule`: a move into a wall is clipped, and later moves may then end nearer the goal.
        """
        x_axis, y_axis = _AxisGrid(self.position[0]), _AxisGrid(self.position[1])
        distances = np.abs(x_axis.coordinates - self.goal[0])[:, None] + np.abs(y_axis.coordinates - self.goal[1])
        values = np.zeros_like(distances)
        for _ in range(steps):
            arrival_values = values - distances
            q_values = [
                arrival_values[x_axis.lower_indices],
                arrival_values[x_axis.higher_indices],
                arrival_values[:, y_axis.lower_indices],
                arrival_values[:, y_axis.higher_indices],
                arrival_values,
            ]
            values = np.max(q_values, axis=0)
        return float(values[x_axis.start_index, y_axis.start_index])

    def _get_observation(self) -> np.ndarray:
        noise = self.np_random.standard_normal(self.noise)
        return np.concatenate([self.position, self.goal, noise], dtype=np.float32)


class _AxisGrid:
    """The reachable `coordinates` on one axis: multiples of STEP_SIZE from `start`, or from a wall.

    `start_index` indexes `coordinates`. So do `lower_indices` and `higher_indices`, which give the result of a move
    from each coordinate.
    """

    def __init__(self, start: float) -> None:
        offsets = np.arange(0, 2 + STEP_SIZE / 2, STEP_SIZE)
        self.coordinates = np.unique(np.concatenate([start - offsets, start + offsets, offsets - 1]).clip(-1, 1))
        self.start_index = self._find_nearest_indices(start)
        self.lower_indices = self._find_nearest_indices(self.coordinates - STEP_SIZE)
        self.higher_indices = self._find_nearest_indices(self.coordinates + STEP_SIZE)

    def _find_nearest_indices(self, points: Any) -> Any:
        return np.abs(np.subtract.outer(points, self.coordinates)).argmin(axis=-1)
