"""Energy arbitrage with a home battery: buy electricity at low prices and sell it at high prices."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .tariff import HOURS_PER_DAY, TARIFF

SELL, WAIT, BUY = range(3)
ENERGY_FLOWS = (-2, 0, 2)  # kWh into the battery, by action
BATTERY_CAPACITY = 10
INITIAL_CHARGE = 4
EFFICIENCY = 0.95  # of charging, and of discharging
DEGRADATION_COST = 0.01  # the cost of moving a kWh
DRIFT_AUTOCORRELATION = 0.8
DRIFT_NOISE_STD = 0.02
BATTERY_EPISODE_STEPS = 7 * HOURS_PER_DAY
DRIFT_GRID = np.linspace(-0.2, 0.2, 401)  # six standard deviations in each direction


class Battery(gym.Env):
    """Each hour, sell 2 kWh (0), wait (1) or buy 2 kWh (2). The observation is the hour, the charge and the price.

    The price is a daily tariff plus an AR(1) drift. Selling when empty and buying when full have no effect, or raise
    ValueError if `strict`. `action_masks` returns the valid actions.
    """

    def __init__(self, strict: bool = False) -> None:
        low, high = np.array([[0, 0, -1], [HOURS_PER_DAY - 1, BATTERY_CAPACITY, 1]], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Discrete(len(ENERGY_FLOWS))
        self.strict = strict
        self.hour = 0
        self.charge = INITIAL_CHARGE
        self.drift = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour = 0
        self.charge = INITIAL_CHARGE
        self.drift = 0.0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.strict and not self.action_masks()[action]:
            raise ValueError(
                f"action={action} is illegal at charge={self.charge} with strict=True: use action_masks()."
            )
        flow = _compute_energy_flow(self.charge, action)
        reward = _compute_reward(flow, TARIFF[self.hour] + self.drift)
        self.charge += flow
        self.hour = (self.hour + 1) % HOURS_PER_DAY
        self.drift = DRIFT_AUTOCORRELATION * self.drift + self.np_random.normal(0, DRIFT_NOISE_STD)
        return self._get_observation(), float(reward), False, False, {}

    def action_masks(self) -> np.ndarray:
        """Return (3,) whether each action is valid at the current charge."""
        return np.array([self.charge > 0, True, self.charge < BATTERY_CAPACITY])

    def rule(self, observation: Any) -> int:
        """Return the baseline action for `observation`: buy at night and sell in the evening, at any price."""
        hour, charge, _ = observation
        if hour < 5 and charge < BATTERY_CAPACITY:
            return BUY
        if 16 <= hour <= 20 and charge > 0:
            return SELL
        return WAIT

    def optimal_action(self, observation: Any) -> int:
        """Return the long-run optimal valid action for `observation`, with the drift rounded to a grid of 0.001."""
        hour, charge, price = observation
        drift_index = np.abs(TARIFF[int(hour)] + DRIFT_GRID - price).argmin()
        action = int(self._optimal_policy[int(hour)][int(charge), drift_index])
        return action if _compute_energy_flow(int(charge), action) else WAIT

    def optimal_return(self, steps: int = BATTERY_EPISODE_STEPS) -> float:
        """Return the maximum expected return over the next `steps` steps, with the drift on a grid of 0.001."""
        values = _compute_q_values(self.hour, steps).max(axis=0)
        return float(np.interp(self.drift, DRIFT_GRID, values[self.charge]))

    @cached_property
    def _optimal_policy(self) -> list[np.ndarray]:
        """For each hour, the actions (charges, drifts). A horizon of over two days does not change them."""
        return [_compute_q_values(hour, 2 * HOURS_PER_DAY).argmax(axis=0) for hour in range(HOURS_PER_DAY)]

    def _get_observation(self) -> np.ndarray:
        return np.array([self.hour, self.charge, TARIFF[self.hour] + self.drift], np.float32)


def _compute_energy_flow(charge: int, action: int) -> int:
    """Return the kWh that `action` moves into a battery at `charge`."""
    return min(max(ENERGY_FLOWS[action], -charge), BATTERY_CAPACITY - charge)


def _compute_reward(flow: int, price: Any) -> Any:
    grid_energy = flow / EFFICIENCY if flow > 0 else flow * EFFICIENCY
    return -price * grid_energy - DEGRADATION_COST * abs(flow)


def _compute_q_values(hour: int, steps: int) -> np.ndarray:
    """Return the Q-values (actions, charges, drifts) at `hour` with `steps` steps left, by backward induction."""
    z_scores = (DRIFT_GRID[:, None] - DRIFT_AUTOCORRELATION * DRIFT_GRID) / DRIFT_NOISE_STD
    drift_probabilities = np.exp(-0.5 * z_scores**2)  # (next drift, drift)
    drift_probabilities /= drift_probabilities.sum(axis=0)
    q = np.zeros((len(ENERGY_FLOWS), BATTERY_CAPACITY + 1, len(DRIFT_GRID)))
    for step in reversed(range(steps)):
        prices = TARIFF[(hour + step) % HOURS_PER_DAY] + DRIFT_GRID
        expected_next_values = q.max(axis=0) @ drift_probabilities
        for action, charge in np.ndindex(q.shape[:2]):
            flow = _compute_energy_flow(charge, action)
            q[action, charge] = _compute_reward(flow, prices) + expected_next_values[charge + flow]
    return q
