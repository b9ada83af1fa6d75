"""A partially observable reactor: its only sensor is delayed, so a good policy needs history features."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SENSOR_DELAY = 4
AMBIENT_TEMPERATURE, MAX_SAFE_TEMPERATURE = 60.0, 100.0
OVERHEATING_COST = 20.0


class Reactor(gym.Env):
    """Set a heater's power from 0 to 1. The yield rises with the temperature, and each step above 100 degrees costs 20.

    The heater has a first-order lag, the feed adds an AR(1) heat disturbance, and the noisy sensor is delayed by four
    steps. A tuned PI controller has a return of about 149 in 200 steps.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Box(0, 1, (1,), np.float64)
        self.temperatures = deque([AMBIENT_TEMPERATURE], SENSOR_DELAY + 1)
        self.power = 0.0
        self.disturbance = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.temperatures.extend([self.np_random.uniform(75, 88)] * (SENSOR_DELAY + 1))
        self.power = 0.4
        self.disturbance = self.np_random.normal(0, 0.3)
        return np.array([self.temperatures[0]]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.power = 0.6 * self.power + 0.4 * float(np.clip(action[0], 0, 1))
        self.disturbance = 0.97 * self.disturbance + self.np_random.normal(0, 0.07)
        temperature = (
            AMBIENT_TEMPERATURE
            + 0.92 * (self.temperatures[-1] - AMBIENT_TEMPERATURE)
            + 5 * self.power
            + self.disturbance
        )
        self.temperatures.append(temperature)
        reward = (min(temperature, MAX_SAFE_TEMPERATURE) - 80) / 20 - OVERHEATING_COST * (
            temperature > MAX_SAFE_TEMPERATURE
        )
        return np.array([self.np_random.normal(self.temperatures[0], 0.3)]), float(reward), False, False, {}
