"""Detects the rows that Gymnasium's next-step autoreset adds to the dataset of a vector env.

The step after an episode's end ignores its action, has reward 0, and goes from the final observation to an
initial one.
"""

import numpy as np

AUTORESET_REASON = "that only record a vector env's autoreset"
MAX_ENV_COUNT = 4096
SIGNIFICANCE_LEVEL = 1e-3
OUTLIER_FRACTION = 0.05


def find_autoreset_rows(
    states: np.ndarray, next_states: np.ndarray | None, rewards: np.ndarray, is_end: np.ndarray
) -> np.ndarray:
    """Return (n,) whether each row is an autoreset step. Rows are ordered by env or by time step.

    A real first step can also start at the previous final state with reward 0, so a significance test over the whole
    dataset must support the reset.

    states, next_states: (n, d). If `next_states` is None, each row's next state is the state of the following row.
    rewards: (n,).
    is_end: (n,) true where the episode terminated or was truncated.
    """
    is_candidate = np.zeros(len(states), bool)
    if not (is_end.any() and (rewards == 0).any()):
        return is_candidate
    successor_states = np.vstack([states[1:], states[-1:]]) if next_states is None else next_states
    stride = 1 if next_states is None else _infer_env_count(states, successor_states)
    end_rows = np.flatnonzero(is_end[:-stride])
    candidate_rows = end_rows[_compare_rows(successor_states[end_rows], states[end_rows + stride])] + stride
    if 2 * len(candidate_rows) <= len(end_rows) or rewards[candidate_rows].any() or is_end[candidate_rows].any():
        return is_candidate
    is_candidate[candidate_rows] = True

    states, successor_states = np.nan_to_num(states.astype(float)), np.nan_to_num(successor_states.astype(float))
    state_deltas = successor_states - states
    is_ordinary = ~is_candidate & (~is_end if (~is_end & ~is_candidate).any() else True)
    scale = np.sqrt(np.mean(state_deltas[is_ordinary] ** 2, axis=0)) + 1e-3 * states.std(axis=0) + 1e-12
    distances = np.linalg.norm(state_deltas / scale, axis=1)
    # If final steps have equally large distances, the reset already happened within them (same-step autoreset).
    threshold = max(np.quantile(distances[is_ordinary], 1 - OUTLIER_FRACTION), np.median(distances[end_rows]))
    outlier_count = np.sum(distances[candidate_rows] > 1.01 * threshold)
    zero_reward_probability = ((np.sum(rewards[~is_candidate] == 0) + 1) / (np.sum(~is_candidate) + 2)) ** len(
        candidate_rows
    )
    if 2 * outlier_count > len(candidate_rows):
        return is_candidate & (zero_reward_probability * OUTLIER_FRACTION**outlier_count < SIGNIFICANCE_LEVEL)

    # With no discontinuity, zero rewards suffice if they are otherwise rare, unless the states contradict a reset.
    if next_states is None or len(candidate_rows) < 3 or (states[candidate_rows] == states[0]).all():
        return np.zeros_like(is_candidate)
    ordinary_ratio = _compute_variance_ratio(states[is_ordinary] / scale, successor_states[is_ordinary] / scale)
    candidate_ratio = _compute_variance_ratio(states[candidate_rows] / scale, successor_states[candidate_rows] / scale)
    is_independent = ordinary_ratio > 0.8 or candidate_ratio > (1 + ordinary_ratio) / 2
    return is_candidate & (is_independent and zero_reward_probability < SIGNIFICANCE_LEVEL)


def _compare_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (n,) whether the rows of `first` and `second` (n, d) are equal up to float32 rounding."""
    return np.isclose(first, second, rtol=1e-6, atol=0, equal_nan=True).all(axis=1)


def _infer_env_count(states: np.ndarray, next_states: np.ndarray) -> int:
    """Return the offset between consecutive rows of one env: 1, unless envs are interleaved. Arrays are (n, d)."""
    strides = range(1, min(MAX_ENV_COUNT, len(states) // 2) + 1)
    sample_rows = np.linspace(0, len(states) - len(strides) - 1, 100).astype(int)
    sample_rows = np.minimum(sample_rows + np.arange(100) % 7, sample_rows[-1])  # avoids aliasing with episodes
    for stride in strides:
        if _compare_rows(next_states[sample_rows, :32], states[sample_rows + stride, :32]).mean() > 0.9:
            return stride
    return 1


def _compute_variance_ratio(states: np.ndarray, next_states: np.ndarray) -> float:
    """Return the variance of `next_states` - `states` (n, d), relative to its value if they were independent."""
    covariance = np.mean((states - states.mean(axis=0)) * (next_states - next_states.mean(axis=0)), axis=0).sum()
    variance = states.var(axis=0).sum() + next_states.var(axis=0).sum()
    return float(1 - 2 * covariance / variance) if variance else 1.0
