"""A heat pump that keeps a house comfortable under a daily tariff."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .tariff import HOURS_PER_DAY, TARIFF

STEP_HOURS = 0.5
MAX_POWER_LEVEL = 3
FULL_POWER_KWH = 2
FULL_POWER_DEGREES = 1.5
HEAT_LOSS_RATE = 0.04  # the fraction of the indoor-outdoor difference that is lost in a step
DISCOMFORT_COST = 0.3  # for each degree outside the comfortable range
MIN_DAY_TEMPERATURE = 20
MIN_NIGHT_TEMPERATURE = 16
MAX_COMFORT_TEMPERATURE = 24


class Thermostat(gym.Env):
    """Every half hour, set the power to one of four levels or, if `continuous`, to any fraction from 0 to 1.

    The observation is the hour, the indoor and outdoor temperatures, and the price. A step costs its energy, plus
    discomfort below 20 degrees from 7:00 to 22:00, below 16 at night, and above 24.
    """

    def __init__(self, continuous: bool = False) -> None:
        low, high = np.array([[0, -10, -30, 0], [HOURS_PER_DAY, 45, 30, 1]], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space: spaces.Space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(MAX_POWER_LEVEL + 1)
        self.continuous = continuous
        self.hour = 0.0
        self.indoor_temperature = 20.0
        self.weather_anomaly = 0.0  # degrees above the mean outdoor temperature for the hour

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour = 0.0
        self.indoor_temperature = self.np_random.uniform(18, 22)
        self.weather_anomaly = self.np_random.normal(0, 2)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        power = float(np.clip(action, 0, 1).item()) if self.continuous else int(action) / MAX_POWER_LEVEL
        energy_cost = FULL_POWER_KWH * power * self._get_price()
        temperature_change = (
            HEAT_LOSS_RATE * (self._compute_outdoor_temperature() - self.indoor_temperature)
            + FULL_POWER_DEGREES * power
        )
        self.indoor_temperature += temperature_change + self.np_random.normal(0, 0.05)
        self.weather_anomaly = 0.98 * self.weather_anomaly + self.np_random.normal(0, 0.4)
        self.hour = (self.hour + STEP_HOURS) % HOURS_PER_DAY
        return self._get_observation(), -(energy_cost + DISCOMFORT_COST * self._compute_discomfort()), False, False, {}

    def rule(self, observation: Any) -> Any:
        """Return the baseline action for `observation`.

        Its setpoint is just above the minimum comfortable temperature, and it preheats for two hours each morning.
        """
        hour, indoor_temperature, outdoor_temperature, _ = observation
        setpoint = 20.3 if 5 <= hour < 21.5 else 16.5
        unheated_temperature = indoor_temperature + HEAT_LOSS_RATE * (outdoor_temperature - indoor_temperature)
        power = np.clip((setpoint - unheated_temperature) / FULL_POWER_DEGREES, 0, 1)
        return np.array([power], np.float32) if self.continuous else round(power * MAX_POWER_LEVEL)

    def _get_price(self) -> float:
        return float(TARIFF[int(self.hour)])

    def _compute_outdoor_temperature(self) -> float:
        mean_temperature = 4 + 5 * math.sin(math.tau * (self.hour - 9) / HOURS_PER_DAY)
        return mean_temperature + self.weather_anomaly

    def _compute_discomfort(self) -> float:
        min_temperature = MIN_DAY_TEMPERATURE if 7 <= self.hour < 22 else MIN_NIGHT_TEMPERATURE
        return max(min_temperature - self.indoor_temperature, self.indoor_temperature - MAX_COMFORT_TEMPERATURE, 0)

    def _get_observation(self) -> np.ndarray:
        return np.array(
            [self.hour, self.indoor_temperature, self._compute_outdoor_temperature(), self._get_price()], np.float32
        )
