"""Transitions in trajectory order, and the discounted sums along them: TD errors, returns and their range."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from ..data import Transitions


def compute_discounted_cumsum(trace_coefficients: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return x with x[i] = terms[i] + trace_coefficients[i] * x[i + 1], for `terms` (n,) or (n, k).

    With TD errors as the terms and gamma * lambda as the coefficients, this is the generalized advantage estimate
    (GAE; Schulman et al., 2016). It takes one banded solve.
    """
    band = np.empty((2, len(trace_coefficients)), order="F")  # LAPACK reads neither the unit diagonal nor the corner
    np.negative(trace_coefficients[:-1], out=band[0, 1:])
    return dtbtrs(band, terms, diag="U")[0]


class TrajectoryBatch:
    """n encoded transitions `data`, with their N `states` (N, d): their own, and then those after truncations.

    next_state_indices: (n,) into `states`. After a termination it is the transition's own state.
    discounts: (n,) `gamma`, or 0 at a termination.
    continuation_discounts: (n,) the same, but 0 wherever the next transition does not continue the trajectory.
    """

    def __init__(self, data: Transitions, gamma: float) -> None:
        self.data = data
        self.transition_count = len(data)
        self.gamma = gamma
        truncated_indices = np.flatnonzero(~data.has_successor & ~data.terminated)
        self.states = np.concatenate([data.observations, data.next_observations[truncated_indices]])
        self.next_state_indices = np.arange(self.transition_count) + data.has_successor
        self.next_state_indices[truncated_indices] = self.transition_count + np.arange(len(truncated_indices))
        self.discounts = np.where(data.terminated, 0.0, gamma)
        self.continuation_discounts = self.discounts * data.has_successor

    def compute_td_errors(self, values: np.ndarray) -> np.ndarray:
        """Return the TD errors (n,) of the state `values` (N,)."""
        return self.data.rewards + self.discounts * values[self.next_state_indices] - values[: self.transition_count]

    def build_td_equations(
        self, features: np.ndarray, rewards: np.ndarray, trace_decay: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return A (n, m) and b (n,), where A @ weights = b says that each value equals its lambda-return.

        features: (N, m) the atoms at `states`.
        rewards: (n,) one for each transition.
        trace_decay: lambda.
        """
        trace_coefficients = trace_decay * self.continuation_discounts
        bootstrap_terms = (self.discounts - trace_coefficients)[:, None] * features[self.next_state_indices]
        bootstrap_features = compute_discounted_cumsum(trace_coefficients, bootstrap_terms)
        return features[: self.transition_count] - bootstrap_features, compute_discounted_cumsum(
            trace_coefficients, rewards
        )

    def compute_monte_carlo_returns(self, bootstrap_value: float | np.ndarray) -> np.ndarray:
        """Return each transition's discounted return (n,). `bootstrap_value`, a number or (n,), follows truncations."""
        return compute_discounted_cumsum(
            self.continuation_discounts,
            self.data.rewards + (self.discounts - self.continuation_discounts) * bootstrap_value,
        )


class ValueRange(NamedTuple):
    """The lower and upper bounds of the values."""

    low: float
    high: float

    @classmethod
    def from_bounds(cls, low: float, high: float) -> ValueRange:
        """Return the range from `low` to `high`, widened just beyond rounding if they are equal."""
        return cls(float(low), float(high if high > low else low + 1e-9 * (abs(low) or 1.0)))


def compute_value_range(data: Transitions, gamma: float) -> ValueRange:
    """Return the range of the returns that the rewards of `data` allow at `gamma`. A terminal reward counts once."""
    returns = np.where(data.terminated, data.rewards, data.rewards / (1 - gamma))
    if data.terminated.any():
        returns = np.append(returns, 0.0)
    return ValueRange.from_bounds(returns.min(), returns.max())
