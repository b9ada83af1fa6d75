"""Finds each row's next state and the episode boundaries, and classifies each end as a termination or a truncation."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from .options import TableOptions, format_option
from .order import RowOrder
from .read_report import format_row_id

# Relative to a feature's standard deviation: a next state may be rounded differently from the following row's state.
STATE_TOLERANCE = 1e-3
MIN_INFERRED_TIME_LIMIT = 20  # a shorter common episode length may well be the task's own horizon


class ParsedRows(NamedTuple):
    """The n rows of a table, in episode order.

    ids: (n,) the index label of each row.
    states: (n, d).
    logged_next_states: (n, d) from the table's next-observation columns, or None if it has none.
    has_action, rewards: (n,).
    end_flags: a boolean column (n,) for each of terminated, truncated and done that the table has.
    """

    ids: pd.Index
    states: np.ndarray
    logged_next_states: np.ndarray | None
    has_action: np.ndarray
    rewards: np.ndarray
    end_flags: pd.DataFrame

    @property
    def is_flagged(self) -> np.ndarray:
        """A mask (n,) of the rows in which any end flag is true."""
        return self.end_flags.to_numpy().any(axis=1)


class StepOutcomes(NamedTuple):
    """The outcome of the step in each of n rows.

    next_states: (n, d).
    has_next_state: (n,) whether the next state is known, or not needed because the episode terminates.
    is_final_state: (n,) true for a row that only holds an episode's final state.
    terminated, truncated: (n,).
    end_rule: how terminations were distinguished from truncations, for the report.
    """

    next_states: np.ndarray
    has_next_state: np.ndarray
    is_final_state: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    end_rule: str


def infer_outcomes(rows: ParsedRows, order: RowOrder, has_episode_key: bool, options: TableOptions) -> StepOutcomes:
    """Return the next state and the episode end of each of `rows`.

    order: the episode starts and gaps of those rows.
    has_episode_key: whether a column identifies episodes. If none does, a discontinuity in the states ends one.
    options: supplies `ends` and `time_limit`.
    """
    all_false = np.zeros(len(rows.states), bool)
    if options.ends == "every-row":
        return StepOutcomes(rows.states, ~all_false, all_false, ~all_false, all_false, "every row is an episode")
    is_end = np.append(order.is_start[1:], True) | rows.is_flagged
    is_final_state = (
        ~rows.has_action & ~order.is_start & (order.gap_lengths == 0) & (is_end | np.roll(rows.is_flagged, 1))
    )
    # Unless most episodes end with such a row, its action is merely missing.
    is_final_state &= is_final_state.sum() > np.sum(is_end & ~is_final_state & ~np.roll(is_final_state, -1))
    if (has_reward := is_final_state & (np.abs(rows.rewards) > 0)).any():
        raise ValueError(
            f"Row {format_row_id(rows.ids[has_reward.argmax()])} ends an episode with a reward but no action: "
            f"add its reward of {rows.rewards[has_reward][0]:g} to the previous row."
        )
    precedes_final_state = np.roll(is_final_state, -1)
    end_flags = {
        role: (flags.to_numpy() | (np.roll(flags, -1) & precedes_final_state)) & ~is_final_state
        for role, flags in rows.end_flags.items()
    }
    is_end = (is_end | precedes_final_state) & ~is_final_state

    next_states = np.roll(rows.states, -1, axis=0)
    has_next_state = (~is_end | precedes_final_state) & (np.roll(order.gap_lengths, -1) == 0)
    if rows.logged_next_states is not None:
        is_continuous = _are_states_equal(rows.logged_next_states, next_states)
        is_sequential = 2 * np.sum(is_continuous & has_next_state) >= has_next_state.sum()
        if is_sequential and not has_episode_key:
            is_end |= has_next_state & ~is_continuous & ~is_final_state
        has_next_state &= is_continuous & is_sequential
        next_states = np.where(has_next_state[:, None], next_states, rows.logged_next_states)
        has_next_state |= ~np.isnan(rows.logged_next_states).all(axis=1)

    step_counts = np.where(np.roll(is_end | is_final_state, 1), 1, 1 + order.gap_lengths) * ~is_final_state
    ends = pd.DataFrame({**end_flags, "reward": rows.rewards, "has_next_state": has_next_state}, rows.ids)[is_end]
    ends["length"] = np.diff(np.cumsum(step_counts)[is_end], prepend=0)
    terminated = all_false.copy()
    terminated[is_end], end_rule = _classify_ends(ends, rows.rewards[~is_end], options)
    # Nothing is bootstrapped from the state after a termination, so the current state serves as a placeholder.
    next_states[~has_next_state] = rows.states[~has_next_state]
    return StepOutcomes(
        next_states, has_next_state | terminated, is_final_state, terminated, is_end & ~terminated, end_rule
    )


def _are_states_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare states (n, d) by row, and return (n,). Integer features must match exactly, and NaN matches anything."""
    is_integer = (np.nan_to_num(second) % 1 == 0).all(axis=0)
    return ~(np.abs(first - second) > np.where(is_integer, 0, STATE_TOLERANCE * pd.DataFrame(second).std())).any(axis=1)


def _classify_ends(ends: pd.DataFrame, interior_rewards: np.ndarray, options: TableOptions) -> tuple[pd.Series, str]:
    """Return whether each episode terminated, and the rule that decided it. Raise a ValueError if that is ambiguous.

    ends: the last row of each episode, with its end flags, reward, has_next_state and the episode's length.
    interior_rewards: the rewards of all other rows.
    """
    if "terminated" in ends:
        return ends["terminated"], "as flagged"
    may_terminate = ends.get("done", True) & ~ends.get("truncated", pd.Series(False, ends.index))
    if options.time_limit:
        return may_terminate & (ends["length"] < options.time_limit), "as set by time_limit"
    if options.ends:
        return may_terminate & (options.ends == "terminated"), "as set by ends"
    max_length = int(ends["length"].max())
    if ("done" in ends and "truncated" in ends) or max_length == 1:
        return may_terminate, "as flagged, or after one step"
    is_longest = may_terminate & (ends["length"] == max_length)
    baseline_rewards = pd.Series(interior_rewards).round(9)
    deviations = (ends["reward"][is_longest].round(9) - baseline_rewards.mean()).round(9)
    has_terminal_reward = (deviations**2).mean() > 9 * baseline_rewards.var()  # over 3 standard deviations
    termination_hint = f"{format_option('ends', 'terminated')} if they reached a terminal state"

    if "done" in ends:
        are_all_longest = is_longest.sum() == may_terminate.sum() > 1
        has_peak_at_max = is_longest.sum() > max(2, 2 * np.sum(ends["length"] == max_length - 1))
        if has_terminal_reward or not (are_all_longest or has_peak_at_max):
            return may_terminate, "done is a termination"
        would_drop_rewards = ends["reward"][is_longest & ~ends["has_next_state"]].any()
        if (are_all_longest and max_length >= MIN_INFERRED_TIME_LIMIT) or not would_drop_rewards:
            return may_terminate & ~is_longest, f"done after {max_length:,} steps is a time limit"
        raise ValueError(
            f"{is_longest.sum():,} episodes are done after exactly {max_length:,} steps: pass "
            f"{format_option('time_limit', max_length)} if a time limit truncated them, or {termination_hint}."
        )

    is_irregular = ends["length"] != ends["length"].iloc[0] if may_terminate.all() else may_terminate
    if not may_terminate.all() or (len(ends) > 2 and ends["length"].iloc[-1] < max_length):
        is_irregular = is_irregular.iloc[:-1]  # the table may stop in the middle of an episode
    if not is_irregular.any() and not (has_terminal_reward and may_terminate.all() and len(ends) > 1):
        return may_terminate & False, "no evidence of a termination"
    example = ends.iloc[is_irregular.argmax()]
    raise ValueError(
        f"No column says how the episode ends at row {format_row_id(example.name)}, after {example['length']:,.0f} "
        f"step(s) and {'unlike other episodes' if is_irregular.any() else 'with an outlying final reward'}. For all "
        f"such episodes, pass {termination_hint}, or {format_option('ends', 'truncated')} if only the recording stops."
    )
