"""Link functions: each maps a truncated Q-function to a learned atom."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Truncation:
    """The identity link, a candidate in every iteration: its atom is the truncated Q-function itself."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values


@dataclass(frozen=True)
class Sigmoid:
    """The link tanh((Q - `centre`) / `width`)."""

    centre: float
    width: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.tanh((values - self.centre) / self.width)


@dataclass(frozen=True)
class UserLink:
    """A user's elementwise `function` of the truncated Q-values. A file stores only `name`, and `width`: one atom."""

    function: Callable[[np.ndarray], np.ndarray]
    name: str
    width: int = 1

    def __call__(self, values: np.ndarray) -> np.ndarray:
        outputs = np.asarray(self.function(values), dtype=float)
        if outputs.shape != values.shape or not np.isfinite(outputs.sum()):
            raise ValueError(
                f"The link {self.name} must map an array of Q-values to finite numbers of the same shape, but for "
                f"shape {values.shape} it returned shape {outputs.shape} with sum {outputs.sum():g}."
            )
        return outputs
