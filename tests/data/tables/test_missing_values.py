"""Missing feature values are imputed, and get an indicator feature where missingness is informative."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from vpi_agents import VPI, Policy, Transitions, estimate_value, evaluate_values
from vpi_agents.cli import main
from vpi_agents.export import export_onnx


def mask_random_cells(table, missing_fraction):
    return table.mask(np.random.default_rng(1).random(table.shape) < missing_fraction)


def make_bandit_table(row_count=600):
    """Return single-step episodes in which action 1 is optimal where `level` is high or `sensor` is missing."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "level": rng.random(row_count),
            "sensor": rng.normal(size=row_count),
            "sky": rng.choice(["rain", "sun"], row_count),
        }
    )
    table["sensor"] = table["sensor"].mask(rng.random(row_count) < 0.3)
    table["action"] = rng.integers(2, size=row_count)
    table["reward"] = table["action"] * np.where(table["sensor"].isna(), 1, table["level"] - 0.7)
    table.loc[[3, 50], "sky"] = None
    return table


def predict_with_onnx(model, features, path):
    export_onnx(model.policy, path)
    return onnxruntime.InferenceSession(path).run(None, {"observation": features})[0]


def test_rare_missing_values_drop_no_row_and_add_no_indicator(tmp_path):
    rng = np.random.default_rng(0)
    features = mask_random_cells(pd.DataFrame(rng.normal(size=(600, 30))).add_prefix("x"), 0.005)
    table = features.assign(action=rng.integers(2, size=600), reward=rng.random(600), done=np.arange(600) == 599)
    table.to_csv(tmp_path / "log.csv", index=False)
    model = VPI("RbfPolicy", None, gamma=0.5, seed=0).fit(tmp_path / "log.csv", allow_unproved=True)
    transitions = model.experience()
    np.testing.assert_allclose(transitions.observations, features.fillna(features.mean()))
    assert transitions.has_successor.sum() == 599 and "600 rows: 600 transitions" in str(model.fit_report)
    np.testing.assert_allclose(model.q_values(features), model.q_values(transitions.observations))
    np.testing.assert_array_equal(
        predict_with_onnx(model, features.to_numpy(), tmp_path / "a.onnx"),
        model.predict(features, deterministic=True)[0],
    )


def test_informative_missingness_adds_an_indicator(tmp_path):
    table = make_bandit_table()
    VPI("RbfPolicy", None, seed=0).fit(table, ends="every-row").save(file := io.BytesIO())
    for model in (Policy.load(file), VPI.load(file)):
        assert [model.predict([0.1, sensor, "sun"])[0] for sensor in (0.0, None, np.nan)] == [0, 1, 1]
        assert model.predict({"level": 0.1, "sensor": None, "sky": None})[0] == 1
    assert model.policy.coder.feature_names == ["level", "sensor", "sky", "sensor is empty"]
    assert model.feature_names == ["level", "sensor", "sky"]
    assert model.fit_report.account == "600 rows: 600 transitions"
    actions = model.predict(table)[0]
    np.testing.assert_array_equal(model.predict(table.convert_dtypes())[0], actions)
    encoded_observations = Transitions.from_table(table, ends="every-row").observations
    np.testing.assert_array_equal(predict_with_onnx(model, encoded_observations, tmp_path / "a.onnx"), actions)
    assert "sensor is empty" in str(model.explain()) and "1" in str(model.explain([0.1, None, "sun"]))


def test_rare_missingness_correlated_with_reward_adds_an_indicator():
    table = make_bandit_table().fillna({"sensor": 0.0})
    table.loc[10:19, ["level", "reward"]] = np.nan, -5
    names = Transitions.from_table(table, ends="every-row").infer_schema().feature_names
    assert names == ["level", "sensor", "sky", "level is empty"]


def test_later_tables_are_imputed_with_the_stored_values():
    table = make_bandit_table(200).dropna()
    model = VPI("RbfPolicy", None, seed=0).fit(table, ends="every-row")
    with pytest.raises(ValueError, match="nan in input level: pass finite numbers"):
        model.predict([np.nan, 0, "sun"])
    for shift in (1, 2):
        later_table = table.assign(level=table["level"].mask(table.index < 20) + shift, sensor=table["sensor"] + shift)
        model.fit(later_table, ends="every-row")
    expected = table["level"][table.index >= 20].mean() + 1
    assert np.isclose(model.experience().observations[:, 0], expected).sum() == 2 * np.sum(table.index < 20)
    assert model.q_values([np.nan, 0, "sun"]) == pytest.approx(model.q_values([expected, 0, "sun"]))


def test_model_with_an_env_imputes_without_indicators():
    table = make_bandit_table(200).drop(columns="sky")
    model = VPI("RbfPolicy", "MountainCar-v0", seed=0).fit(table, ends="every-row")
    assert model.experience().observations.shape == (200, 2) and model.predict([0.5, np.nan])[0] in range(3)


def test_value_estimation_imputes_missing_values():
    data = Transitions.from_table(make_bandit_table().drop(columns="sky"), ends="every-row")

    def select_action_one(observation):
        assert observation.shape == (2,) and np.isfinite(observation).all()
        return 1

    assert estimate_value(select_action_one, data).value == pytest.approx(0.3 - 0.7 * 0.2, abs=0.08)
    assert np.isfinite(evaluate_values(data)([0.5, 0.0]))


def test_cli_fits_a_file_pattern_and_explains_a_missing_value(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = make_bandit_table().assign(
        logged_p=0.5, sky=lambda rows: rows["sky"].map({"rain": "1.0.1", "sun": "2.0.1"})
    )
    table.loc[7, "reward"] = np.nan
    for week in range(2):
        table[300 * week : 300 * week + 300].to_csv(f"week_{week}.csv.gz", index=False)
    assert main(["fit", "week_*.csv.gz", "--ends", "every-row", "--propensity", "logged_p", "--time", ""]) == 0
    (run_directory,) = (tmp_path / "logs").iterdir()
    for report in ("report.txt", "report.html"):
        text = (run_directory / report).read_text()
        assert "600 rows: 599 transitions; 1 with no reward" in text and "9 of week_0.csv.gz" in text
    capsys.readouterr()
    assert main(["explain", str(run_directory), "--observation", "level=0.1", "sensor=nan", "sky=2.0.1"]) == 0
    assert "chooses action 1" in capsys.readouterr().out
