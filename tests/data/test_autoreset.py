"""The rows of Gymnasium's next-step autoreset are dropped and counted, and real rows are kept."""

from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from vpi_agents import VPI, Transitions
from vpi_agents.data.sources import read_transitions
from vpi_agents.data.transitions import TRANSITION_COLUMNS

ENV_IDS = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1", "Taxi-v4", "Blackjack-v1"]


@cache
def record_steps(env_id, mode="NextStep"):
    """Return the columns (steps, envs, ...) of three envs, with "is_reset" and "episode"."""
    envs = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, max_episode_steps=20)
    observation, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    rows, has_ended, episode = [], np.zeros(3, bool), np.arange(3)
    for _ in range(300):
        action = envs.action_space.sample()
        next_observation, reward, terminated, truncated, _ = envs.step(action)
        state, next_state = (
            np.transpose(batch) if type(batch) is tuple else batch for batch in (observation, next_observation)
        )
        rows.append((state, action, reward, next_state, terminated, truncated, has_ended, episode))
        observation, has_ended = next_observation, terminated | truncated
        episode = episode + 3 * has_ended
    return dict(zip([*TRANSITION_COLUMNS, "is_reset", "episode"], map(np.array, zip(*rows, strict=True)), strict=True))


def make_columns(env_id, by_env=True, mode="NextStep"):
    steps = record_steps(env_id, mode)
    return {name: np.concatenate(column.swapaxes(0, 1) if by_env else column) for name, column in steps.items()}


@pytest.mark.parametrize("by_env", [True, False])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_autoreset_rows_are_dropped_from_arrays(env_id, by_env):
    columns = make_columns(env_id, by_env)
    data = read_transitions(columns)
    for name in TRANSITION_COLUMNS:
        np.testing.assert_array_equal(getattr(data, name).ravel(), columns[name][~columns["is_reset"]].ravel())
    assert f"; {columns['is_reset'].sum()} that only record a vector env's autoreset" in data.account.tally()


def test_the_report_counts_autoreset_rows_of_a_file(tmp_path):
    np.savez(tmp_path / "log.npz", **(columns := make_columns("CartPole-v1")))
    model = VPI("RbfPolicy", None, seed=0).fit(tmp_path / "log.npz")
    assert model.experience().rewards.all() and f"{columns['is_reset'].sum()} that" in model.fit_report.account


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, lambda rows: {"a": rows[:, :1], "b": rows[:, 1:]}, lambda rows: [{"a": row} for row in rows]],
)
def test_autoreset_rows_are_dropped_from_nested_observations(convert):
    columns = make_columns("CartPole-v1")
    parts = {name: convert(columns[name]) for name in ("observations", "next_observations")}
    data = read_transitions(Transitions(**{name: columns[name] for name in TRANSITION_COLUMNS} | parts))
    assert len(data) == np.sum(~columns["is_reset"]) and data.rewards.all()


@pytest.mark.parametrize(
    "table_format", ["next states", "interleaved", "following row", "following row, episodes", "D4RL"]
)
def test_autoreset_rows_are_dropped_from_tables(table_format):
    columns = make_columns("CartPole-v1", by_env=table_format != "interleaved")
    if "following" in table_format or table_format == "D4RL":
        columns = {name: column[:300] for name, column in columns.items() if name != "next_observations"}
    is_reset = columns.pop("is_reset")
    if table_format == "D4RL":
        data = read_transitions(columns | {"terminals": columns["terminated"], "timeouts": columns["truncated"]})
    else:
        table = pd.DataFrame({name: list(column) for name, column in columns.items()})
        data = read_transitions(
            table.drop(columns="episode") if table_format == "following row" else table, verbose=False
        )
    assert sorted(data.account.left_out["that only record a vector env's autoreset"]) == [*np.flatnonzero(is_reset)]
    assert len(data) >= np.sum(~is_reset) - 1 and data.truncated[:-1].any()
    assert np.abs(data.next_observations - data.observations)[:, 2].max() < 0.08


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_same_step_autoreset_drops_no_row(env_id):
    assert len(read_transitions(make_columns(env_id, mode="SameStep"))) == 900


@pytest.mark.parametrize("rewards", ["all 0", "sparse", "0 in first steps"])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("dynamics", ["random walk", "mean reversion", "ring"])
def test_episodes_that_start_at_the_previous_final_state_keep_all_rows(dynamics, flag, rewards):
    rng = np.random.default_rng(0)
    states = [0.0]
    for increment in rng.choice([-1, 1], 600):
        next_state_by_dynamics = {"random walk": states[-1] + increment, "ring": (states[-1] + increment) % 9}
        states.append(next_state_by_dynamics.get(dynamics, 0.7 * states[-1] + rng.normal()))
    steps = np.arange(600) % 20
    columns = {"observations": np.c_[states[:-1]], "next_observations": np.c_[states[1:]], "actions": steps % 2}
    columns["rewards"] = {"all 0": 0 * steps, "sparse": steps == 19, "0 in first steps": steps}[rewards]
    assert len(read_transitions(columns | {"terminated": steps < 0, flag: steps == 19})) == 600
