"""An ambiguity that can change the result is resolved by the data, or raises an error that names the option."""

import gzip

import h5py
import numpy as np
import pandas as pd
import pytest

from vpi_agents import VPI, Transitions
from vpi_agents.data import FileFormatError
from vpi_agents.data.sources import read_transitions
from vpi_agents.data.tables import frames


def make_episodes(lengths=(8,) * 6, **columns):
    """Return one episode for each of `lengths`, with extra `columns`. A correct transition increases `level` by 1."""
    row_count = sum(lengths)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"episode": np.repeat(range(len(lengths)), lengths), "level": np.arange(row_count) + 0.5})
    table = table.assign(action=rng.integers(3, size=row_count), reward=rng.normal(size=row_count).round(3))
    return table.assign(**{name: np.resize(values, row_count) for name, values in columns.items()})


def make_trajectory(row_count=60, **columns):
    return make_episodes([row_count], **columns).drop(columns="episode")


def find_last_rows(table):
    return ~table["episode"].duplicated(keep="last")


def make_hourly_times(row_count):
    return pd.date_range("2026-03-01", periods=row_count, freq="h")


@pytest.fixture
def read_via_csv(tmp_path):
    """Read a table through a CSV file. Assert that the report covers every row and transitions join adjacent rows."""

    def read_via_csv(table, **options):
        table.to_csv(tmp_path / "log.csv", index=False)
        data = Transitions.from_table(tmp_path / "log.csv", verbose=False, **options)
        rows = [*data.account.used, *(row for rows in data.account.left_out.values() for row in rows)]
        assert sorted(rows) == list(range(2, len(table) + 2)) and len(data.account.used) == len(data)
        level = data.layout.feature_names.index("level")
        assert ((data.next_observations - data.observations)[~data.terminated, level] == 1).all()
        return data

    return read_via_csv


def assert_same_transitions(first, second):
    assert first.layout == second.layout and first.get_columns().keys() == second.get_columns().keys()
    for name, column in first.get_columns().items():
        np.testing.assert_array_equal(second.get_columns()[name], column, name)


# Labels


@pytest.mark.parametrize("label", ["average", "Total", "sum", "#1", "NA", "none", "-", "?", "null", "demand"])
def test_no_row_is_dropped_for_a_label(label, read_via_csv):
    table = make_episodes(action=["+", label, "="])
    table.insert(0, "demand", np.resize(["high", "low", label], len(table)))
    data = read_via_csv(table)
    assert len(data) == 42 and label in data.layout.vocabulary.categories["demand"]
    assert data.layout.vocabulary.decode_action_labels(data.actions)[1] == label


@pytest.mark.parametrize("name", ["episode", "site"])
def test_episodes_may_be_named_with_a_hash(name, read_via_csv):
    table = make_episodes()
    assert (
        len(read_via_csv(table.assign(episode="#" + table["episode"].astype(str)).rename(columns={"episode": name})))
        == 42
    )


@pytest.mark.parametrize("spelling", ["North", "north."])
def test_alternative_spelling_of_a_site_does_not_start_an_episode(spelling, read_via_csv):
    table = make_trajectory(site=np.repeat(["north", "south"], 30))
    assert_same_transitions(
        read_via_csv(table), read_via_csv(table.assign(site=table["site"].mask(table.index == 5, spelling)))
    )


def test_dotted_codes_are_a_category(read_via_csv):
    codes = ["1.0.1.0", "2.0.2.0", "3.0.3.0"]
    assert read_via_csv(make_episodes(lesson=codes)).layout.vocabulary.categories == {"lesson": codes}


def test_numbers_with_a_unit_are_read_unless_the_units_differ(read_via_csv):
    table = make_episodes(temp=[f"{value} °C" for value in np.arange(48) / 4])
    assert read_via_csv(table).observations[:7, 1].tolist() == (np.arange(7) / 4).tolist()
    table.loc[5, "temp"] = "70 °F"
    with pytest.raises(ValueError, match="Row 7, column 'temp' has '70 °F'"):
        read_via_csv(table)
    assert read_via_csv(make_episodes(action=["10mg", "20mg"])).layout.vocabulary.actions == [["10mg", "20mg"]]


def test_numbers_can_be_named_as_categories(read_via_csv):
    table = make_episodes(rooms=["1", "2", "3", "4+"], area=[101, 205])
    with pytest.raises(ValueError, match=r"column 'rooms' has '4\+'.*categories='rooms' \(--categories rooms\)"):
        read_via_csv(table)
    model = VPI("RbfPolicy", None, seed=0).fit(
        table.assign(action=1), categories=["rooms", "area"], allow_unproved=True
    )
    assert model.policy.vocabulary.categories == {"rooms": ["1", "2", "3", "4+"], "area": ["101", "205"]}
    assert model.predict({"level": 3, "rooms": 2, "area": 205})[0] == 1


def test_total_row_is_detected_by_its_sum(read_via_csv):
    table = make_trajectory(sky=["rain", "sun"])[["sky", "level", "action", "reward"]]
    total = table.sum(numeric_only=True).to_frame().T.assign(sky="Everything")
    assert_same_transitions(read_via_csv(table), read_via_csv(pd.concat([table, total])))
    assert_same_transitions(read_via_csv(table), read_via_csv(pd.concat([table, total.assign(sky="")])))


# Columns


@pytest.mark.parametrize("name", ["T", "time", "step"])
def test_measurement_with_the_name_of_a_time_is_a_feature(name, read_via_csv):
    sawtooth = 20 - np.arange(300) * 0.2371 % 1.7
    data = read_via_csv(make_trajectory(300, **{name: sawtooth}))
    assert len(data) == 299 and data.layout.feature_names == ["level", name]


@pytest.mark.parametrize(
    "values", [np.arange(60)[::-1], np.random.default_rng(0).permutation(60), np.arange(60) ** 1.5]
)
def test_ambiguous_time_column_raises(values, read_via_csv):
    with pytest.raises(ValueError, match=r"time='t' \(--time t\).*time=\[\]"):
        read_via_csv(make_trajectory(t=values))
    assert read_via_csv(make_trajectory(t=values), time=[]).layout.feature_names == ["level", "t"]
    sorted_table = make_trajectory(t=np.sort(values))
    assert_same_transitions(
        read_via_csv(sorted_table, time="t"), read_via_csv(sorted_table.sample(frac=1, random_state=0), time="t")
    )


def test_time_restart_is_a_reset_only_after_an_end_flag(read_via_csv):
    with pytest.raises(ValueError, match=r"'time' has the name of a time.*time=\[\]"):
        read_via_csv(make_episodes([48, 48], time=range(24)))
    data = read_via_csv(make_trajectory(48, time=range(24), terminated=np.arange(24) == 23))
    assert len(data) == 48 and data.layout.feature_names == ["level"]


def test_device_is_a_feature_unless_it_is_an_episode_key(read_via_csv):
    devices = np.random.default_rng(0).choice(["ios", "android", "web"], 60)
    for data, expected_count in [
        (read_via_csv(make_trajectory(device=devices), ends="every-row"), 60),
        (read_via_csv(make_episodes(device=devices)), 42),
    ]:
        assert data.layout.feature_names == ["level", "device"] and len(data) == expected_count
    with pytest.raises(ValueError, match=r"'device' could identify.*episode=\['device'\].*episode=\[\]"):
        read_via_csv(make_trajectory(device=devices))
    assert len(read_via_csv(make_trajectory(device=devices), episode=[])) == 59


@pytest.mark.parametrize("options", [{}, {"episode": ["site", "episode"]}])
def test_site_is_both_an_episode_key_and_a_feature(options, read_via_csv):
    data = read_via_csv(make_episodes(site=np.repeat(["north", "south"], 8)), **options)
    assert data.layout.feature_names == ["level", "site"] and len(data.find_episode_starts()) == 6


def test_site_does_not_confound_the_action_effect():
    rng = np.random.default_rng(0)
    is_north, level = np.repeat(np.arange(10) % 2, 200), rng.random(2000)
    action = np.where(rng.random(2000) < 0.2, rng.integers(2, size=2000), level > np.where(is_north, 0.2, 0.8))
    table = make_episodes([200] * 10, level=level, action=action, site=np.where(is_north, "north", "south"))
    table["reward"] = 2 * is_north - 0.3 * action + rng.normal(0, 0.1, 2000)
    model = VPI("RbfPolicy", None, gamma=0.9, seed=0).fit(table)
    assert model.predict(table)[0].mean() < 0.05


@pytest.mark.parametrize("name", ["index", "NO", "row", "sp", "s1", "state_of_charge"])
def test_feature_with_a_reserved_looking_name_is_kept(name, read_via_csv):
    assert read_via_csv(make_episodes(**{name: [3, 1, 4, 1, 5]})).layout.feature_names == ["level", name]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"r": 1.5, "cost": 2.5}, "reward='r'.*cost='cost'"),
        ({"reward": 1, "prob": 0.5}, r"propensity='prob'.*propensity=\[\]"),
        ({"reward": 1, "next_level": 0.5, "price": 2.5}, r"'price' has none: pass observation=\['level'\]"),
        ({"reward": 1, "terminal": [1, 2, 3]}, r"column 'terminal'.*terminated=\[\]"),
    ],
)
def test_ambiguous_role_raises(columns, message, read_via_csv):
    table = make_trajectory(**columns)
    with pytest.raises(ValueError, match=message):
        read_via_csv(table if "reward" in columns else table.drop(columns="reward"))


def test_propensity_is_stored_per_transition_and_is_not_a_feature(read_via_csv):
    table = make_episodes(propensity_score=[0.25, 0.5, np.nan])
    data = read_via_csv(table)
    np.testing.assert_array_equal(data.extras["propensity"], table["propensity_score"][~find_last_rows(table)])
    assert_same_transitions(
        data, read_via_csv(table.rename(columns={"propensity_score": "logged_p"}), propensity="logged_p")
    )
    model = VPI("RbfPolicy", None, seed=0).fit(data)
    assert model.policy.coder.feature_names == ["level"]
    np.testing.assert_array_equal(model.experience().extras["propensity"], data.extras["propensity"])
    with pytest.raises(ValueError, match="cannot be a feature"):
        read_via_csv(table, observation=["level", "propensity_score"], propensity="propensity_score")
    for propensity in (0, 25):
        with pytest.raises(ValueError, match=r"Row 3, column 'pscore'.*above 0 and up to 1"):
            read_via_csv(make_episodes(pscore=[0.5, propensity]))


# Time


@pytest.mark.parametrize("flag", ["truncated", "done"])
@pytest.mark.parametrize("time", ["timestamp", "step"])
def test_duplicate_row_is_dropped(flag, time, read_via_csv):
    table = make_episodes([24, 24], **{time: make_hourly_times(24) if time == "timestamp" else range(24)})
    table[flag] = find_last_rows(table)
    data = read_via_csv(table.iloc[np.r_[:5, 4:48]])
    assert_same_transitions(read_via_csv(table), data)
    assert not data.terminated.any() and list(data.account.left_out["that repeat another, with its time"]) == [7]


def test_business_days_are_consecutive_but_a_missing_one_is_a_gap(read_via_csv):
    table = make_trajectory(480, date=pd.bdate_range("2024-01-01", periods=480))
    assert len(read_via_csv(table)) == 479 and len(read_via_csv(table.drop(index=100))) == 477


def test_many_missing_rows_are_still_gaps(read_via_csv):
    table = make_trajectory(300, timestamp=make_hourly_times(300)).sample(frac=0.7, random_state=0).sort_index()
    assert len(read_via_csv(table)) == np.sum(np.diff(table.index) == 1)


@pytest.mark.parametrize("step", ["h", "15min"])
def test_repeated_hour_at_the_end_of_daylight_saving_time_raises(step, read_via_csv):
    times = pd.date_range("2026-10-24 22:00", periods=60, freq=step, tz="Europe/Berlin")
    table = make_trajectory(timestamp=times.strftime("%Y-%m-%d %H:%M"))
    with pytest.raises(ValueError, match=r"'2026-10-25 02:00'.*time=\[\]"):
        read_via_csv(table)
    assert_same_transitions(read_via_csv(table, time=[]), read_via_csv(make_trajectory(timestamp=times.astype(str))))


def test_times_of_day_are_not_sorted_across_midnight(read_via_csv):
    assert (
        len(read_via_csv(make_trajectory(24, time=(make_hourly_times(24) + pd.Timedelta("12h")).strftime("%H:%M"))))
        == 22
    )


def test_descending_dates_under_any_name_reverse_the_rows(read_via_csv):
    table = make_trajectory(logged=make_hourly_times(60))
    assert_same_transitions(read_via_csv(table), read_via_csv(table[::-1]))


# Episode ends


@pytest.mark.parametrize("flags", [None, "on the closing row", "on the row before"])
def test_row_without_an_action_gives_the_final_state(flags, read_via_csv):
    table = make_episodes([4, 6, 3, 5]).assign(reward=-1.0)
    if flags:
        table["done"] = find_last_rows(table).shift(-1 if "before" in flags else 0, fill_value=False)
    table.loc[find_last_rows(table), ["action", "reward"]] = np.nan
    for ends in ("terminated", "truncated"):
        data = read_via_csv(table, ends=ends)
        assert (
            np.flatnonzero(getattr(data, ends)).tolist()
            == [2, 7, 9, 13]
            == np.flatnonzero(~data.has_successor).tolist()
        )
        assert (data.next_observations == data.observations + 1).all() and len(data.find_episode_starts()) == 4
    with pytest.raises(ValueError, match="Row 5 ends an episode with a reward but no action"):
        read_via_csv(table.fillna({"reward": 5.0}), ends="terminated")


@pytest.mark.parametrize("lengths", [[3, 4, 5, 6, 7] * 4, [3, 5, 7, 7, 7, 7], [5] * 6])
def test_end_with_a_terminal_reward_is_not_a_time_limit(lengths, read_via_csv):
    table = make_episodes(lengths)
    data = read_via_csv(table.assign(done=find_last_rows(table), reward=find_last_rows(table) * (table["episode"] % 2)))
    assert data.terminated.sum() == len(lengths) and data.rewards.sum() == len(lengths) // 2


def test_ambiguous_episode_ends_raise(read_via_csv):
    table = make_episodes([3, 5, 9, 9, 9, 9])
    with pytest.raises(ValueError, match=r"time_limit=9 \(--time-limit 9\).*ends='terminated'"):
        read_via_csv(table.assign(done=find_last_rows(table)))
    assert np.flatnonzero(read_via_csv(table.assign(done=find_last_rows(table)), time_limit=9).terminated).tolist() == [
        2,
        7,
    ]
    with pytest.raises(ValueError, match="time_limit=8"):
        read_via_csv(make_episodes().assign(done=find_last_rows(make_episodes())))
    with pytest.raises(ValueError, match=r"row 4, after 3 step.*ends='terminated'"):
        read_via_csv(table.assign(truncated=find_last_rows(table) & (table["episode"] > 1)))
    terminal_reward_table = make_episodes().assign(reward=find_last_rows(make_episodes()) * 10)
    with pytest.raises(ValueError, match=r"outlying final reward.*ends='terminated'"):
        read_via_csv(terminal_reward_table)
    assert read_via_csv(terminal_reward_table, ends="terminated").rewards.sum() == 60


# Files


def read_source(path, **options):
    return read_transitions(path, verbose=False, **options)


def test_directory_or_pattern_is_one_table(tmp_path):
    table = make_trajectory(sky=["rain", "sun"])
    for part in range(12):
        table[5 * part : 5 * part + 5].to_parquet(tmp_path / f"part-{part}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_same_transitions(read_source(table), read_source(tmp_path))
    assert_same_transitions(read_source(table), read_source(tmp_path / "part-*.parquet"))
    with pytest.raises(FileNotFoundError, match="week_"):
        read_source(tmp_path / "week_*.csv")
    table.drop(columns="sky").to_parquet(tmp_path / "part-12.parquet")
    with pytest.raises(ValueError, match=r"part-12.parquet has column 'sky'"):
        read_source(tmp_path)


def test_a_partitioned_dataset_keeps_its_column(tmp_path):
    table = make_episodes(site=np.repeat(["north", "south"], 24))
    table.to_parquet(tmp_path, partition_cols=["site"])
    assert_same_transitions(read_source(table), read_source(tmp_path))


def test_ambiguous_file_boundaries_raise(tmp_path):
    for week in range(3):
        make_trajectory()[20 * week : 20 * week + 20].to_csv(tmp_path / f"week_{week}.csv", index=False)
    with pytest.raises(ValueError, match=r"row 2 of .*week_1.csv follows row 21 of .*episode='file'"):
        read_source(tmp_path)
    data = read_source(tmp_path, episode="file")
    assert len(data) == 57 and data.layout.feature_names == ["level"]
    assert_same_transitions(read_source(make_trajectory()), read_source(tmp_path, episode=[]))


def test_compressed_file_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "MAX_DECOMPRESSED_BYTES", 1000)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"x,a,r\n" + b"1,0,1\n" * 1000))
    with pytest.raises(FileFormatError, match="decompress it first"):
        read_source(tmp_path / "log.csv.gz")


@pytest.mark.parametrize(
    ("name", "reader"), [("log.rda", "read_r"), ("log.pkl.gz", "read_pickle"), ("a.ods", "read_excel")]
)
def test_unsupported_format_error_names_a_reader(name, reader, tmp_path):
    (tmp_path / name).write_bytes(b"\x1f\x8b\xff")
    with pytest.raises(FileFormatError, match=rf"files are not supported; pass \w+\.{reader}\('.*{name}'\)"):
        read_source(tmp_path / name)


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_to_hdf_file_error_names_read_hdf(layout, tmp_path):
    make_episodes().to_hdf(tmp_path / "log.h5", key="log", format=layout)
    with pytest.raises(FileFormatError, match=r"pandas\.read_hdf\('.*log\.h5'\)"):
        read_source(tmp_path / "log.h5")


@pytest.mark.parametrize("layout", ["1", "2", "2 with tuples", "records"])
def test_d3rlpy_files_and_records(layout, tmp_path):
    table = make_episodes([4, 6, 3, 6] * 3)
    table["terminated"] = find_last_rows(table) & (table["episode"] % 2 == 0)
    states = np.c_[table["level"], -table["level"]]
    with h5py.File(tmp_path / "log.h5", "w") as file:
        if layout == "records":
            file["log"] = table.assign(opposite=states[:, 1]).to_records(index=False)
        elif layout == "1":
            file.update(observations=states, actions=table["action"], rewards=table["reward"], version="1.0")
            file.update(
                terminals=table["terminated"] * 1.0, episode_terminals=find_last_rows(table) * 1.0, discrete_action=True
            )
        else:
            file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=12, version="2.1")
            for number, rows in table.groupby("episode"):
                episode_states = states[rows.index]
                for suffix, part in (
                    {"": episode_states}
                    if layout == "2"
                    else {"_0": episode_states[:, :1], "_1": episode_states[:, 1:]}
                ).items():
                    file[f"observations_{number}{suffix}"] = part
                file.update({f"actions_{number}": rows[["action"]], f"rewards_{number}": rows[["reward"]]})
                file[f"terminated_{number}"] = rows["terminated"].any()
    data = read_source(tmp_path / "log.h5")
    for name, column in read_source(table.assign(opposite=states[:, 1])).get_columns().items():
        np.testing.assert_array_equal(data.get_columns()[name], column, name)
    assert len(data) == 57 - 6 and data.terminated.sum() == 6 and len(data.find_episode_starts()) == 12
