"""Inventory control with random demand and lost sales."""

import math
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STOCK_CAPACITY = 50
MAX_ORDER = 20
MEAN_DEMAND = 8
LOST_SALE_COST = 9  # per unit; holding a unit overnight costs 1
INITIAL_STOCK = 10
INITIAL_ORDER = 8
BASE_STOCK = 23
INVENTORY_EPISODE_STEPS = 100


class Inventory(gym.Env):
    """Each day, order 0 to 20 units, which arrive for the next day's Poisson(8) demand. The capacity is 50 units.

    The observation is the stock and the outstanding order. `declared` is the type of the observation space: "box",
    "multidiscrete" or "dict".
    """

    def __init__(self, declared: str = "box") -> None:
        self.observation_space = _build_observation_space(declared)
        self.action_space = spaces.Discrete(MAX_ORDER + 1)
        self.stock = INITIAL_STOCK
        self.ordered = INITIAL_ORDER

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock = INITIAL_STOCK
        self.ordered = INITIAL_ORDER
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        available = _count_available_units(self.stock, self.ordered)
        demand = self.np_random.poisson(MEAN_DEMAND)
        sold = min(available, demand)
        self.stock = available - sold
        self.ordered = int(action)
        cost = self.stock + LOST_SALE_COST * (demand - sold)
        return self._get_observation(), -float(cost), False, False, {}

    def rule(self, observation: Any) -> int:
        """Return the baseline action for `observation`: order up to a base stock of 23."""
        return min(max(BASE_STOCK - _count_observed_units(observation), 0), MAX_ORDER)

    def optimal_action(self, observation: Any) -> int:
        """Return the order with the lowest long-run cost for `observation`."""
        return int(self._optimal_orders[_count_observed_units(observation)])

    def optimal_return(self, steps: int = INVENTORY_EPISODE_STEPS) -> float:
        """Return the maximum expected return over the next `steps` steps."""
        return float(_compute_q_values(steps)[_count_available_units(self.stock, self.ordered)].max())

    @cached_property
    def _optimal_orders(self) -> np.ndarray:
        return _compute_q_values(INVENTORY_EPISODE_STEPS).argmax(axis=1)

    def _get_observation(self) -> Any:
        if isinstance(self.observation_space, spaces.Dict):
            return {"stock": self.stock, "ordered": self.ordered}
        return np.array([self.stock, self.ordered], self.observation_space.dtype)


def _build_observation_space(declared: str) -> spaces.Space:
    match declared:
        case "box":
            return spaces.Box(np.zeros(2, np.float32), np.array([STOCK_CAPACITY, MAX_ORDER], np.float32))
        case "multidiscrete":
            return spaces.MultiDiscrete([STOCK_CAPACITY + 1, MAX_ORDER + 1])
        case "dict":
            return spaces.Dict(stock=spaces.Discrete(STOCK_CAPACITY + 1), ordered=spaces.Discrete(MAX_ORDER + 1))
    raise ValueError(f"declared={declared!r} is not a supported observation space: use box, multidiscrete or dict.")


def _count_available_units(stock: int, ordered: int) -> int:
    """Return the units in stock once the order has arrived, which are a sufficient statistic of the state."""
    return min(int(stock + ordered), STOCK_CAPACITY)


def _count_observed_units(observation: Any) -> int:
    return (
        _count_available_units(**observation) if isinstance(observation, dict) else _count_available_units(*observation)
    )


def _compute_q_values(steps: int) -> np.ndarray:
    """Return the Q-values (units available, orders) with `steps` steps left, by backward induction."""
    units = np.arange(STOCK_CAPACITY + 1)
    demand_probabilities = np.array(
        [math.exp(-MEAN_DEMAND) * MEAN_DEMAND**k / math.factorial(k) for k in range(STOCK_CAPACITY)]
    )
    leftover_probabilities = np.zeros((len(units), len(units)))  # (available, left over)
    for available in units:
        leftover_probabilities[available, available:0:-1] = demand_probabilities[:available]
        leftover_probabilities[available, 0] = 1 - demand_probabilities[:available].sum()
    mean_leftover = leftover_probabilities @ units
    mean_sold = units - mean_leftover
    cost = mean_leftover + LOST_SALE_COST * (MEAN_DEMAND - mean_sold)
    next_available = np.minimum(units[:, None] + np.arange(MAX_ORDER + 1), STOCK_CAPACITY)  # (left over, orders)
    q = np.zeros(next_available.shape)
    for _ in range(steps):
        values = q.max(axis=1)
        q = leftover_probabilities @ values[next_available] - cost[:, None]
    return q
