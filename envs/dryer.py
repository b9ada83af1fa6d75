"""A grain dryer with a known optimal policy, whose dynamics can be shifted through `efficiency`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

POWER_LEVEL_COUNT = 4
COOLING_RATE = 0.3  # the fraction of the drum's excess temperature that is lost in a step
FUEL_PRICE = 0.15


class Dryer(gym.Env):
    """Choose one of four power levels. The drum's target temperature rises with the moisture of each load of grain.

    The observation is the drum's temperature and the load's moisture in percent. A step costs its fuel, plus the
    squared error of the next temperature. `efficiency` scales the burner's heat, and falls as it fouls.
    """

    def __init__(self, efficiency: float = 1.0) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(POWER_LEVEL_COUNT)
        self.efficiency = efficiency
        self.state = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform([50, 16], [70, 24])
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        next_state, reward = self.simulate_step(self.state, action, self.np_random.normal(size=2))
        self.state = next_state
        return next_state.copy(), float(reward), False, False, {}

    def simulate_step(self, state: np.ndarray, action: Any, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the next states (2, ...) and the rewards (...) for `state` (2, ...) and `action` (...).

        noise: (2, ...) standard normal samples.
        """
        temperature, moisture = state
        next_temperature = temperature - COOLING_RATE * (temperature - 20) + 9 * self.efficiency * action + noise[0]
        reward = -(((next_temperature - 3 * moisture) / 5) ** 2) - FUEL_PRICE * action
        next_moisture = 20 + 0.8 * (moisture - 20) + 1.5 * noise[1]
        return np.array(np.broadcast_arrays(next_temperature, next_moisture)), reward

    def rule(self, observation: Any) -> int:
        """Return the baseline action for `observation`: a thermostat, which ignores the moisture."""
        return 2 if observation[0] < 60 else 1
