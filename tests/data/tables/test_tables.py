"""Every file format and spreadsheet convention gives the same transitions, or an error that names the cause."""

import io
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from vpi_agents import VPI, Policy, Transitions
from vpi_agents.data import FileFormatError

MODES = ["off", "low", "high"]


def make_site_table(lengths=(6, 6, 2)):
    """Return one episode for each of `lengths`, interleaved by time. A correct transition increases `load` by 1."""
    rows = [
        (f"site {site}", pd.Timestamp("2026-01-31 20:00") + step * pd.Timedelta("2h"), 1000.5 + 10 * site + step, step)
        for site, length in enumerate(lengths)
        for step in range(length)
    ]
    table = pd.DataFrame(rows, columns=["Site", "Time", "load", "step"]).sort_values("Time", kind="stable")
    steps = table.pop("step").to_numpy()
    table = table.assign(sky=np.take(["rain", "sun"], steps % 2), Action=np.take(MODES, steps % 3), Cost=steps / 8)
    return table.reset_index(drop=True)


def read_table(source, **options):
    return Transitions.from_table(source, verbose=False, **options)


def assert_same_transitions(first, second):
    for name, column in first.get_columns().items():
        np.testing.assert_array_equal(second.get_columns()[name], column, name)
    assert first.layout == second.layout


def test_interleaved_sites_with_labels_and_a_cost(capsys):
    data = Transitions.from_table(make_site_table())
    steps = np.r_[0:5, 0:5, 0]
    site = np.repeat([0, 1, 2], [5, 5, 1])
    np.testing.assert_array_equal(data.observations, np.c_[site, 1000.5 + 10 * site + steps, steps % 2])
    np.testing.assert_array_equal(data.next_observations[:, 1], data.observations[:, 1] + 1)
    assert data.layout.vocabulary.decode_action_labels(data.actions).tolist() == [MODES[step % 3] for step in steps]
    assert data.rewards.tolist() == (-steps / 8).tolist() and data.layout.feature_names == ["Site", "load", "sky"]
    assert not data.terminated.any() and np.flatnonzero(data.truncated).tolist() == [4, 9, 10]
    report = capsys.readouterr().out
    assert all(
        text in report for text in ("11 transitions", "episode: Site", "3 were truncated", "3 with no next state")
    )


WRITERS = {
    "log.csv": lambda table, path: table.to_csv(path),
    "log.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "log.parquet": pd.DataFrame.to_parquet,
    "indexed.parquet": lambda table, path: table.set_index(["Site", "Time"]).to_parquet(path),
    "log.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
    "log.xlsx": lambda table, path: table.to_excel(path, startrow=2, index=False),
    **dict.fromkeys(["log.csv.gz", "log.csv.bz2", "log.csv.xz", "log.zip"], pd.DataFrame.to_csv),
    "log.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_transitions(name, tmp_path):
    WRITERS[name](make_site_table(), tmp_path / name)
    assert_same_transitions(read_table(make_site_table()), read_table(tmp_path / name))


def format_csv(table, **options):
    return table.to_csv(index=False, lineterminator="\n", **options)


def format_thousands(table, thousands_mark, decimal_mark):
    return table.assign(
        load=[f"{value:,.2f}".translate({44: thousands_mark, 46: decimal_mark}) for value in table["load"]]
    )


CSV_VARIANTS = {
    "decimal commas": lambda table: format_csv(table, sep=";", decimal=","),
    "quoted decimal commas": lambda table: format_csv(table, decimal=","),
    "thousands": lambda table: format_csv(format_thousands(table, ",", ".")),
    "thousands with points": lambda table: format_csv(format_thousands(table, ".", ","), sep=";", decimal=","),
    "a currency": lambda table: format_csv(table.assign(Cost=[f"{cost} €" for cost in table["Cost"]])),
    "a title": lambda table: "Heating log;;;;;\nExported today, by site\n\n" + format_csv(table, sep=";", decimal=","),
    "empty rows": lambda table: format_csv(table).replace("\n", "\n,,,,,\n\n"),
    "units": lambda table: format_csv(table).replace("\n", "\n,,[kW],,,EUR\n", 1),
    "wide digits": lambda table: format_csv(table).replace("1001", "\uff11001").replace("off", "off.", 1),
    "a total": lambda table: format_csv(table) + "Total,,,,,4.5\n",
    "Windows": lambda table: "\ufeff" + format_csv(table).replace("\n", ",\r\n"),
    "spaces and capitals": lambda table: (
        format_csv(table).replace(",", " , ").replace("Action", "ACTION").replace("off", "Off", 1)
    ),
    "quotes after spaces": lambda table: format_csv(table, quoting=1).replace(",", ", "),
    "short rows": lambda table: format_csv(table).replace("\n", ",note\n", 1),
    "day first": lambda table: format_csv(table, date_format="%d.%m.%Y %H:%M"),
    "month first": lambda table: format_csv(table, date_format="%m/%d/%y %I:%M %p"),
    "named months": lambda table: format_csv(table, date_format="%d-%b-%Y %H:%M"),
    "two exports": lambda table: format_csv(table[:7]) + format_csv(table[7:]),
    "newest first": lambda table: format_csv(table.sort_values("Time", ascending=False, kind="stable")),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_spreadsheet_variants_give_the_same_transitions(variant, tmp_path):
    (tmp_path / "log.csv").write_bytes(CSV_VARIANTS[variant](make_site_table()).encode())
    assert_same_transitions(read_table(make_site_table()), read_table(tmp_path / "log.csv"))


def read_csv_text(text, tmp_path, **options):
    (tmp_path / "log.csv").write_text(text)
    return Transitions.from_table(tmp_path / "log.csv", **options)


def test_missing_reward_or_row_is_a_reported_gap(tmp_path, capsys):
    table = make_site_table([12, 12]).astype({"Cost": object}).drop(index=14)
    table.loc[4, "Cost"] = "#N/A"
    data = read_csv_text(format_csv(table), tmp_path)
    np.testing.assert_array_equal(data.next_observations[:, 1], data.observations[:, 1] + 1)
    assert len(data) == 22 - 3 and data.observations[data.find_episode_starts(), 1].tolist() == [1000.5, 1010.5]
    report = capsys.readouterr().out
    assert "rows with no reward: 6\n" in report and "before a cut or a gap: 14, 23, 24\n" in report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,a,r\n1,0,1\n2,0,1\n3O,1,1\n", "Row 4, column 'x' has '3O'"),
        ("x,a,r\n1,0,1\n2,0,inf\n", "Row 3, column 'r'"),
        ("x;a;r\n1.234;0;1\n2.345;1;1\n", "Row 2, column 'x'.*decimal="),
        ('x,a,r\n"1,234",0,1\n"2,345",1,1\n', "decimal="),
        ("x,a,r\n1,5,0,1\n2,0,1\n", "row 2 has more cells"),
        ('x,a,r\n1,0,1\n2,"0,1\n3,0,1\n', "row 3 opens a quote"),
        ("x,a,r\n1,,1\n2,,1\n", "Column 'a' is empty"),
        ("x,a,r,done\n1,0,1,maybe\n", "Row 2, column 'done'.*true or false"),
        ('s,a,r\n"[1, 2]",0,1\n"[1, 2]",0,1\n[1],0,1\n', "Row 4, column 's'.*write 2 numbers"),
        ("date,x,a,r\n01/02/2026,1,0,1\n02/01/2026,2,0,1\n", "dayfirst"),
        ("time,x,a,r\n2026-01-01,1,0,1\nsoon,2,0,1\n", "Row 3, column 'time' has 'soon'"),
        ("time,hall,x,a,r\n1,A,1,0,1\n1,B,2,0,1\n2,A,1,0,1\n2,B,2,0,1\n", "episode="),
        ("ep,x,a,r\n1,1,0,1\n1,2,0,1\n2,1,0,1\n3,1,0,1\n", "row 4, after 1 step.*ends="),
        ("T,x,a,r\n20.1,1,0,1\n23.5,1,0,1\n19.2,1,0,1\n21.7,1,0,1\n20.2,1,0,1\n", "'T' has the name of a time"),
        ("x,x,a,r\n1,2,0,1\n1,2,0,1\n", "Several columns are called 'x'"),
        ("x,mode,r\n1,0,1\n", "action=.*x, mode, r"),
        ("x,a,r\n", "no rows"),
    ],
)
def test_invalid_cell_or_ambiguity_raises(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_csv_text(text, tmp_path)


def test_options_resolve_ambiguities(tmp_path):
    text = "x;a;r\n1.234;0;1\n2.345;1;1\n"
    assert [read_csv_text(text, tmp_path, decimal=decimal_mark).observations.item() for decimal_mark in ".,"] == [
        1.234,
        1234,
    ]
    text = "date,x,a,r\n01/02/2026,1,0,1\n02/01/2026,2,0,1\n"
    assert [read_csv_text(text, tmp_path, dayfirst=dayfirst).observations.item() for dayfirst in (True, False)] == [
        2,
        1,
    ]
    (tmp_path / "log.csv").write_bytes("°C,a,r\n1.5,0,1\n2,1,1\n".encode("cp1252"))
    with pytest.raises(ValueError, match="name its encoding"):
        read_table(tmp_path / "log.csv")
    assert read_table(tmp_path / "log.csv", encoding="cp1252").layout.feature_names == ["°C"]


def test_lists_in_cells_with_done_and_an_unfinished_episode(tmp_path):
    rows = [(0, "[1, 2]", False), (0, "[3, 4]", True), (1, "[5, 6]", False), (1, "[7, 8]", False)]
    table = pd.DataFrame(rows, columns=["episode_id", "state", "done"]).assign(action=0, reward=1.0)
    data = read_csv_text(table.to_csv(), tmp_path)
    assert data.observations.tolist() == [[1, 2], [3, 4], [5, 6]] and data.terminated.tolist() == [False, True, False]
    assert data.next_observations[[0, 2]].tolist() == [[3, 4], [7, 8]] and data.truncated[-1]


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_state_discontinuities_end_episodes_of_printed_vectors(ends, tmp_path):
    trajectories = np.split(np.random.default_rng(0).normal(size=(12, 30)).round(3), [3, 8])
    rows = [
        (trajectory[i], 1, 0.5, trajectory[i + 1]) for trajectory in trajectories for i in range(len(trajectory) - 1)
    ]
    text = format_csv(pd.DataFrame(rows, columns=["observation", "action", "reward", "next_observation"]))
    data = read_csv_text(text, tmp_path, ends=ends)
    np.testing.assert_array_equal(data.next_observations, [row[3] for row in rows])
    assert np.flatnonzero(~data.has_successor).tolist() == [1, 5, 8]
    assert np.flatnonzero(data.terminated).tolist() == ([1, 5, 8] if ends == "terminated" else [])


def test_one_based_codes_are_preserved(tmp_path):
    (tmp_path / "log.csv").write_text("s,a,r,sp\n" + "1,1,0,1\n1,2,0,2\n2,2,0,2\n2,1,5,3\n3,2,0,1\n" * 40)
    model = VPI("RbfPolicy", None).fit(tmp_path / "log.csv", allow_unproved=True)  # the baseline is stochastic
    assert model.observation_space == spaces.Discrete(3, start=1) and model.action_space == spaces.Discrete(2, start=1)
    assert model.predict([1, 2, 3])[0].tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    ("lengths", "terminations"),
    [([3, 3, 3, 2], []), ([2, 4, 4, 4, 1], [1]), ([2, 3, 4, 1], [1, 4, 8]), ([1] * 4, [0, 1, 2])],
)
def test_done_at_a_time_limit_is_not_a_termination(lengths, terminations):
    steps = np.concatenate([np.arange(length) for length in lengths])
    done = np.append(steps[1:] == 0, False)
    table = pd.DataFrame({"obs": steps + 0.5, "next_obs": steps + 1.5, "action": 0, "reward": 1, "done": done})
    assert np.flatnonzero(read_table(table).terminated).tolist() == terminations


@pytest.mark.parametrize(
    "extra_columns", [{}, {"site": np.repeat(["a", "b"], 8), "cost": 0.5}], ids=["joined files", "sites"]
)
def test_reused_episode_number_starts_a_new_episode(extra_columns):
    steps = np.tile(np.arange(4), 4)
    table = pd.DataFrame(
        {"episode": np.repeat([0, 1, 0, 1], 4), "x": steps + 0.5, "action": 0, "reward": 1} | extra_columns
    )
    data = read_table(table)
    assert data.layout.feature_names == (["x", "site"] if extra_columns else ["x"]) and len(data) == 12
    assert (data.next_observations[:, 0] == data.observations[:, 0] + 1).all()


def test_step_counter_restart_is_a_reset():
    steps = np.tile(np.arange(4), 3)
    data = read_table(pd.DataFrame({"step": steps, "x": steps + 0.5, "action": 0, "reward": 1}))
    assert len(data) == 9 and (data.next_observations == data.observations + 1).all()


@pytest.mark.parametrize(
    ("actions", "space", "expected_labels"),
    [
        ({"action": [0, 500, 2000]}, spaces.Discrete(3), [500]),
        ({"action_0": [1, 2, 3], "action_1": ["a", "b", "a"]}, spaces.MultiDiscrete([3, 2], start=[1, 0]), [2, "b"]),
        ({"action": np.linspace(-1, 2, 30)}, spaces.Box(-1, 2, (1,), np.float64), None),
    ],
)
def test_action_space_is_inferred_from_values(actions, space, expected_labels):
    table = pd.DataFrame({name: np.resize(values, 30) for name, values in actions.items()})
    data = read_table(table.assign(x=0.5, reward=1), ends="every-row")
    assert data.layout.action_space == space
    assert (
        expected_labels is None
        or np.ravel(data.layout.vocabulary.decode_action_labels(data.actions)[1]).tolist() == expected_labels
    )


def test_masks_are_aligned_with_action_labels():
    table = pd.DataFrame({"x": 0.5, "action": ["sell", "buy"], "reward": 1, "mask_sell": [1, 0], "mask_buy": [1, 1]})
    assert read_table(table, ends="every-row").masks.tolist() == [[True, True], [True, False]]
    vector_masks = table.filter(["x", "action", "reward"]).assign(mask=["[1, 1]", "[0, 1]"])
    assert read_table(vector_masks, ends="every-row", action_names=["sell", "buy"]).masks.tolist() == [
        [True, True],
        [False, True],
    ]
    with pytest.raises(ValueError, match="order of the mask is ambiguous"):
        read_table(vector_masks, ends="every-row")


def test_d4rl_arrays_in_hdf5(tmp_path):
    states, actions = np.random.default_rng(0).normal(size=(2, 40, 2)).astype(np.float32)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(observations=states, actions=actions, rewards=np.ones((40, 1)), **{"infos/qpos": states})
        file.update(terminals=np.arange(40) == 9, timeouts=np.arange(40) == 19)
    data = read_table(tmp_path / "log.hdf5")
    kept_rows = np.r_[0:19, 20:39]
    np.testing.assert_array_equal(np.c_[data.observations, data.actions], np.c_[states, actions][kept_rows])
    np.testing.assert_array_equal(data.next_observations[10:], states[kept_rows[10:] + 1])
    assert np.flatnonzero(data.terminated).tolist() == [9]


def test_pickle_in_an_hdf5_file_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    make_site_table().to_hdf(tmp_path / "log.h5", key="log", format="table")
    with h5py.File(tmp_path / "log.h5", "a") as file:
        file["log"].attrs["non_index_axes"] = np.bytes_(pickle.dumps(Payload(), 0))
    with pytest.raises(FileFormatError, match="read_hdf"):
        read_table(tmp_path / "log.h5")
    assert not (tmp_path / "ran").exists()


def test_nested_json_is_flattened_and_an_invalid_line_raises(tmp_path):
    rows = [{"state": {"x": step, "y": 0.5}, "action": 0, "reward": 1} for step in range(3)]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_table(path).next_observations.tolist() == [[1, 0.5], [2, 0.5]]
    path.write_text(path.read_text() + "\n{oops")
    with pytest.raises(ValueError, match="row 4"):
        read_table(path)


@pytest.mark.parametrize("seed", [0, 15])  # with 15, random actions match the rule on most held-out rows
def test_model_fitted_on_a_table_accepts_and_returns_labels(Agent, seed):
    table = make_site_table([80]).drop(columns="Site")
    table["Action"] = np.where(table["sky"] == "rain", "high", "off")
    Agent("RbfPolicy", None, seed=seed).fit(table).save(file := io.BytesIO())
    for model in (Agent.load(file), Policy.load(file)):
        assert model.predict(table[["sky", "Cost", "load"]])[0].tolist() == table["Action"].tolist()
        assert model.predict({"sky": "Rain", "load": 1010})[0] == model.predict([1010, "rain"])[0] == "high"
        assert model.q_values([1010, "sun"], "off") == model.q_values([1010, "sun"])[1]
        with pytest.raises(ValueError, match=r"sky has 'fog'.*rain, sun"):
            model.predict([1010, "fog"])
    model = Agent.load(file).fit(table[table["sky"] == "sun"].assign(load=1.0)[::-1].iloc[:, ::-1])
    assert (model.experience().actions == 1).all() and (model.experience().observations == [1, 1]).all()
    with pytest.raises(ValueError, match="action_names in the order"):
        model.set_env("CartPole-v1")


def test_mapping_labels_to_env_actions_requires_action_names():
    table = make_site_table().drop(columns="sky").assign(speed=0.0).rename(columns={"Site": "episode"})
    with pytest.raises(ValueError, match="action_names"):
        VPI("RbfPolicy", "MountainCar-v0").fit(table)
    model = VPI("RbfPolicy", "MountainCar-v0", action_names=MODES).fit(table, allow_unproved=True)
    assert model.experience().actions[:4].tolist() == [0, 1, 2, 0] and model.predict([1000.5, 0])[0] in range(3)


def test_model_without_spaces_raises_until_an_env_is_set():
    model = VPI("RbfPolicy", None)
    for call in (lambda: model.predict([0.0]), lambda: model.save(io.BytesIO())):
        with pytest.raises(ValueError, match="no spaces yet"):
            call()
    model.set_env("CartPole-v1")
    assert model.learn(10).q_values(np.zeros(4)).shape == (2,)
