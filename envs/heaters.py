"""Several rooms, each with its own heater: an action with many components."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

POWER_LEVEL_COUNT = 3
HEAT_RETENTION = 0.8  # the fraction of a room's temperature that remains after a step
HEAT_LOSS = 1.0  # per step; half power compensates for it
MAX_HEAT = 2.0
TEMPERATURE_NOISE_STD = 0.3


class Heaters(gym.Env):
    """Keep `rooms` temperatures at 0. A step costs their mean square. Each heater is off, at half or at full power.

    declared: "multidiscrete" for those levels, "multibinary" for off or full, or "box" for any power from 0 to 1.
    coupling: the fraction of each heater's heat that goes to the next room, around a ring. The optimal power of one
    heater then depends on its neighbour's.
    """

    def __init__(self, rooms: int = 7, declared: str = "multidiscrete", coupling: float = 0.0) -> None:
        action_spaces: dict[str, spaces.Space] = {
            "multidiscrete": spaces.MultiDiscrete([POWER_LEVEL_COUNT] * rooms),
            "multibinary": spaces.MultiBinary(rooms),
            "box": spaces.Box(0, 1, (rooms,)),
        }
        if declared not in action_spaces:
            raise ValueError(f"declared={declared!r} is not a supported action space: use {', '.join(action_spaces)}.")
        self.action_space = action_spaces[declared]
        self.observation_space = spaces.Box(-np.inf, np.inf, (rooms,))
        self._max_action = POWER_LEVEL_COUNT - 1 if declared == "multidiscrete" else 1
        identity = np.eye(rooms)
        self._heat_matrix = MAX_HEAT * ((1 - coupling) * identity + coupling * np.roll(identity, 1, axis=0))
        self.temperatures = np.zeros(rooms)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.temperatures = self.np_random.normal(0, 2, len(self.temperatures))
        return self.temperatures.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        heat = self._heat_matrix @ (np.asarray(action) / self._max_action)
        noise = self.np_random.normal(0, TEMPERATURE_NOISE_STD, len(self.temperatures))
        self.temperatures = HEAT_RETENTION * self.temperatures - HEAT_LOSS + heat + noise
        return self.temperatures.astype(np.float32), -float(np.mean(self.temperatures**2)), False, False, {}

    def rule(self, observation: Any) -> np.ndarray:
        """Return the baseline action for `observation`: each heater drives its own room to 0, and ignores coupling."""
        power = np.clip((HEAT_LOSS - HEAT_RETENTION * observation) / MAX_HEAT, 0, 1) * self._max_action
        is_box = isinstance(self.action_space, spaces.Box)
        return (power if is_box else np.round(power)).astype(self.action_space.dtype)
