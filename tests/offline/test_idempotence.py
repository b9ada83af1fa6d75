"""Fitting the same rows again changes nothing, and each new transition is stored once."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from deployment import collect_with_propensities

from vpi_agents import VPI, Transitions
from vpi_agents.data.deduplication import select_new_transitions

DRYER_ENV_ID = "vpi_envs/Dryer-v0"
EVALUATION_OBSERVATIONS = np.random.default_rng(0).uniform([50, 16], [70, 24], (200, 2))


def simulate_dryer_dataset(step_count, seed):
    rng = np.random.default_rng(seed)

    def select_action(observation):
        return rng.integers(4) if rng.random() < 0.3 else 1 + (observation[0] < 60), 0.25

    columns = collect_with_propensities(gym.make(DRYER_ENV_ID), select_action, step_count, seed).get_columns()
    del columns["propensity"]
    return Transitions(**columns)


def get_deployed_actions(model):
    q = model.policy.q
    return (
        None if q is None or q.is_withheld else model.predict(EVALUATION_OBSERVATIONS, deterministic=True)[0].tolist()
    )


@pytest.mark.filterwarnings("ignore:The policy is unchanged")
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_store_each_transition_once_and_replace_policy_only_if_improved(seed, tmp_path):
    rng = np.random.default_rng(seed)
    source = simulate_dryer_dataset(6000, 100 + seed)
    model = VPI("RbfPolicy", DRYER_ENV_ID, seed=seed, max_atoms=40)
    is_fitted = np.zeros(len(source), bool)
    online_count = 0
    windows = []
    for operation in ["fit", *rng.choice(["learn", "fit", "repeat", "overlap", "reload"], 11)]:
        actions, q = get_deployed_actions(model), model.policy.q
        if operation == "learn":
            model.learn(60, reset_num_timesteps=False)
            online_count += 60
        elif operation == "reload":
            model.save(tmp_path / "model")
            model = VPI.load(tmp_path / "model", DRYER_ENV_ID)
            assert get_deployed_actions(model) == actions
        else:
            if operation == "repeat":
                indices = windows[rng.integers(len(windows))]
            else:
                start = rng.choice(np.flatnonzero(is_fitted)) if operation == "overlap" else is_fitted.argmin()
                indices = np.arange(start, start + rng.choice([7, 150, 900]))
            windows.append(indices)
            report = model.fit(source.take(indices)).fit_report
            if is_fitted[indices].all():
                assert model.policy.q is q and report.verdict == "kept" and "no new rows" in report.reason
            elif actions is not None and model.policy.q is not q:
                assert report.verdict == "better" and report.gain.low > 0 and report.baseline == "the running policy"
            is_fitted[indices] = True
        rewards = model.experience().rewards
        assert len(rewards) == is_fitted.sum() + online_count and np.isin(source.rewards[is_fitted], rewards).all()


@pytest.mark.parametrize("allow_unproved", [False, True])
def test_repeated_load_fit_save_is_idempotent(allow_unproved, tmp_path):
    VPI("RbfPolicy", DRYER_ENV_ID, seed=0).fit(simulate_dryer_dataset(3000, 0)).save(tmp_path / "model")
    new_data = simulate_dryer_dataset(1000, 1)
    results = []
    for _ in range(3):
        model = VPI.load(tmp_path / "model").fit(new_data, allow_unproved=allow_unproved)
        model.save(tmp_path / "model")
        results.append((model.policy.q.weights.tolist(), get_deployed_actions(model), len(model.replay_buffer)))
    assert results[0] == results[1] == results[2] and results[0][1] is not None
    assert str(model.fit_report).count("no new rows") == 1


def test_fit_on_own_experience_keeps_policy():
    model = VPI("RbfPolicy", DRYER_ENV_ID, seed=0).learn(300)
    q = model.policy.q
    report = model.fit(model.experience()).fit_report
    assert model.policy.q is q and (report.verdict, report.chosen, report.rows) == ("kept", "running", 300)
    assert "nan" not in str(report)


def draw_offers(rng, row_count):
    """Twelve distinct rows, of which a few are most of the table."""
    return pd.DataFrame(
        {
            "segment": rng.choice(["new", "loyal", "lapsed"], row_count, p=[0.7, 0.2, 0.1]),
            "action": rng.choice(["mail", "call"], row_count, p=[0.8, 0.2]),
            "reward": 1.0 * (rng.random(row_count) < 0.2),
        }
    )


def test_small_categorical_tables_are_stored_and_counted_once():
    rng = np.random.default_rng(0)
    model = VPI("RbfPolicy", None, seed=0)
    tables = [draw_offers(rng, row_count) for row_count in (2000, 10, 17, 30)]
    for index, table in enumerate(tables):
        for fitted_table in (table, tables[index // 2]):
            model.fit(fitted_table, ends="every-row", verbose=False)
            assert model.fit_report.rows == len(model.replay_buffer) == sum(map(len, tables[: index + 1]))


@pytest.mark.parametrize("symbol_count", [2, 6, 50, 10**9])
@pytest.mark.parametrize("stored_count", [30, 3000])
def test_deduplication_drops_only_overlap_when_transitions_recur(symbol_count, stored_count):
    rng = np.random.default_rng(0)

    def draw_transitions(row_count):
        observations = rng.integers(symbol_count, size=(row_count, 1)).astype(float)
        actions = rng.integers(2, size=row_count)
        return Transitions(observations, actions, np.zeros(row_count), observations, np.ones(row_count))

    for new_count in rng.integers(10, 200, 20):
        stored, new = select_new_transitions(draw_transitions(stored_count), None), draw_transitions(new_count)
        overlap = stored.take(np.arange(stored_count)[-200:])
        for data in (new, Transitions.concatenate([stored, new]), Transitions.concatenate([overlap, new])):
            np.testing.assert_array_equal(select_new_transitions(data, stored).observations, new.observations)
