"""`fit` on a model that already has a deployed policy."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from deployment import collect_with_propensities

from vpi_agents import VPI, Policy
from vpi_agents.cli import main


def simulate_week(model, seed, sites=("north", "south"), threshold=0.0, shift=0.0, row_count=1500):
    """Action b has a positive advantage where x is above a threshold, and always in the east."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(shift, size=row_count), "site": rng.choice(sites, row_count)})
    table["action"], table["propensity"] = rng.choice(["a", "b"], row_count), 0.5
    if model:
        model.policy.rng = rng
        table["action"], table["propensity"] = model.policy.explore(table[["x", "site"]], 0.4)
    advantage = np.where(table.site == "east", 2, table.x - threshold)
    return table.assign(reward=(table.action == "b") * advantage + rng.normal(0, 0.3, row_count))


def fit_table(model: VPI, table):
    return model.fit(table, ends="every-row", verbose=False).fit_report


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    model, path = VPI("RbfPolicy", None, seed=0), tmp_path_factory.mktemp("refits") / "model.zip"
    assert fit_table(model, simulate_week(None, 0)).running_value is None
    model.save(path)
    return path


def test_deployed_policy_is_kept_until_gain_is_significant(model_path):
    model = VPI.load(model_path)
    weights = model.policy.q.weights
    report = fit_table(model, simulate_week(model, 1))
    assert (report.verdict, report.chosen, report.rows) == ("kept", "running", 3000) and "x has" not in str(report)
    assert model.policy.q.weights is weights and report.gain.value == 0
    assert report.running_value == pytest.approx(0.4, abs=0.06)  # the mean of max(x, 0)

    report = fit_table(model, simulate_week(model, 2, threshold=1.5, shift=1))
    true_gain = np.mean(np.where((x := np.random.default_rng(0).normal(1, size=10**5)) > 0, np.maximum(1.5 - x, 0), 0))
    assert (report.verdict, report.rows) == ("better", 1500) and report.gain.low < true_gain < report.gain.high
    assert [line.split(" has")[0] for line in report.moved] == ["the reward", "x"]
    assert "Value of the running policy" in str(report) and "x has moved from" in str(report)
    assert fit_table(model, simulate_week(model, 3, threshold=1.5, shift=1)).rows == 3000  # none from before the change


def test_new_category_is_learned_and_reported(model_path, tmp_path):
    model = VPI.load(model_path)
    report = fit_table(model, simulate_week(None, 1, ("east", "north", "south")))
    assert report.verdict == "better" and "site has new categories: east" in report.moved
    model.save(tmp_path / "model")
    policy = Policy.load(tmp_path / "model")
    assert [policy.predict({"x": -1, "site": site})[0] for site in ("north", "east")] == ["a", "b"]


def test_fit_command_refits_saved_model(model_path, tmp_path):
    simulate_week(VPI.load(model_path), 1, threshold=1.5, shift=1).to_csv(tmp_path / "week.csv", index=False)
    arguments = ["fit", str(tmp_path / "week.csv"), "--ends", "every-row", "--model", str(model_path)]
    assert main([*arguments, "--logs", str(tmp_path)]) == 0
    page = (tmp_path / "week_vpi_1" / "report.html").read_text()
    assert "Value of the running policy" in page and "x has moved from" in page


def test_dataset_that_does_not_cover_deployed_policy_cannot_replace_it():
    env = gym.make("vpi_envs/Dryer-v0")
    model = VPI("RbfPolicy", env, seed=0).learn(600)
    rng, weights = np.random.default_rng(0), model.policy.q.weights
    report = model.fit(collect_with_propensities(env, lambda _: (3 * rng.integers(2), 0.5), 1000, 0)).fit_report
    assert report.verdict == "kept" and "do not cover the running policy" in report.reason
    assert model.policy.q.weights is weights
