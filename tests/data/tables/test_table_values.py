"""Cells keep their values, and a DataFrame is parsed identically by `fit` and `predict`."""

import io
import json
from compression import zstd
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from vpi_agents import VPI, Policy, Transitions
from vpi_agents.data import ObservationCoder
from vpi_agents.data.schema import encode_labels
from vpi_agents.data.sources import read_transitions
from vpi_agents.data.tables import frames, reading

ROW_COUNT = 120
STEPS = np.arange(ROW_COUNT) * 7 % 5 + 1


def make_table(row_count=ROW_COUNT, episode_length=10, **columns):
    """Return a table with extra `columns`. Every episode terminates, so each row is a transition."""
    rng = np.random.default_rng(0)
    rows = np.arange(row_count)
    table = pd.DataFrame({"episode": rows // episode_length, "x": rng.random(row_count).round(4)})
    table = table.assign(action=rng.integers(3, size=row_count), reward=rng.normal(size=row_count).round(2))
    columns = {name: np.resize(cells, row_count) if type(cells) is list else cells for name, cells in columns.items()}
    return table.assign(terminated=rows % episode_length == episode_length - 1, **columns)


def read_table(source, **options):
    return Transitions.from_table(source, verbose=False, **options)


def make_coder(data):
    layout = data.infer_schema()
    vocabulary = layout.vocabulary
    return ObservationCoder(layout.observation_space, layout.feature_names, vocabulary.categories, vocabulary.imputer)


def assert_same_transitions(first, second):
    assert first.layout == second.layout
    for name, column in first.get_columns().items():
        np.testing.assert_array_equal(second.get_columns()[name], column, name)


def assert_predict_parses_as_fit(table, data):
    coder = make_coder(data)
    expected = coder.imputer.transform(data.observations) if coder.imputer else data.observations
    np.testing.assert_array_equal(coder.encode(table)[0], expected)
    np.testing.assert_array_equal(coder.encode(table[3:4])[0], expected[3:4])


# Numbers and labels


@pytest.mark.parametrize("cell", ["10²", "1½", "½", "10₂", "10⁻³", "①", "5'11", "1 2", "1 1/2", "2k"])
def test_cell_that_would_parse_as_another_number_is_rejected(cell):
    table = make_table(y=[str(value) for value in range(40)])
    table.loc[4, "y"] = cell
    with pytest.raises(ValueError, match=f"Row 4, column 'y' has .{cell}"):
        read_table(table)


@pytest.mark.parametrize(
    ("template", "other"), [("{}²", "1"), ("{}½", "1"), ("{} mW", "3 MW"), ("${}", "€3"), ("{}k", "900")]
)
def test_suffix_or_currency_that_changes_the_value_is_rejected(template, other):
    table = make_table(y=[*map(template.format, range(1, 40)), other])
    with pytest.raises(ValueError, match="column 'y'"):
        read_table(table)


@pytest.mark.parametrize("cell", ["١٢٣٤٫٥", "१२३४.५", "１２３４．５", "1\u202f234.5", "1'234.5", "1.2345E3"])  # noqa: RUF001
def test_other_digits_and_separators_keep_their_value(cell):
    assert read_table(make_table(y=[cell, "2.5"])).observations[:2, 1].tolist() == [1234.5, 2.5]


def test_a_unit_may_have_an_exponent():
    data = read_table(make_table(y=[f"{value} m³" for value in range(40)]))
    assert data.observations[:40, 1].tolist() == list(range(40))


DISTINCT_LABELS = [
    ["5 m³", "plan²", "plan2", "10 mW", "10 MW"],
    ["10²", "10³", "CO₂", "CO2"],
    ["AA", "Aa", "aa", "mWh", "MWh"],
    ["Maße", "Masse", "プランＡ", ".", ".."],
    ["9007199254740992", "9007199254740993"],
]


@pytest.mark.parametrize("labels", DISTINCT_LABELS)
def test_distinct_labels_stay_distinct(labels):
    table = make_table(action=labels, kind=labels)
    data = read_table(table)
    assert data.layout.vocabulary.decode_action_labels(data.actions).tolist() == table["action"].tolist()
    assert sorted(data.layout.vocabulary.categories["kind"]) == sorted(labels)
    assert_predict_parses_as_fit(table, data)


def test_action_labels_keep_their_spelling_after_save_and_refit():
    labels = DISTINCT_LABELS[0]
    table = make_table(300, action=labels, kind=labels)
    VPI("RbfPolicy", None, seed=0).fit(table).save(file := io.BytesIO(), include=["experience"])
    assert Policy.load(file).predict(table)[0].tolist() == table["action"].tolist()
    model = VPI.load(file).fit(make_table(20, action=["10 MW"], kind=["10 MW"], x=0.5))
    assert set(model.policy.decode_actions(model.experience().actions[300:])) == {"10 MW"}
    with pytest.raises(ValueError, match="'5 m3', which is unknown"):
        model.fit(make_table(20, action=["5 m3"], kind=["10 MW"]))


def test_lenient_label_matching_requires_a_unique_match():
    labels = ["NY", "5 m3", "Köln", "10 mW", "102", "Aa", "aa"]
    assert encode_labels(["ny", "5 m³", "KO\u0308LN."], labels, "It", is_lenient=True).tolist() == [0, 1, 2]
    for value in ("10 MW", "10²", "AA"):
        with pytest.raises(ValueError, match="unknown"):
            encode_labels([value], labels, "It", is_lenient=True)


# DataFrames

DURATIONS = pd.Series(pd.to_timedelta(STEPS, unit="s"))
NUMERIC_COLUMNS = {
    **{f"timedelta[{unit}]": DURATIONS.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    **{f"timedelta as {dtype}": DURATIONS.astype(dtype) for dtype in ("object", "category", "duration[ms][pyarrow]")},
    **{dtype: pd.Series(STEPS).astype(dtype) for dtype in ("Int64", "Float32", "int8[pyarrow]", "category", "str")},
    "sparse": pd.Series(STEPS).astype("Sparse[int]"),
    "Decimal": pd.Series([Decimal(int(step)) for step in STEPS]),
    "Arrow decimal": pd.Series([Decimal(int(step)) for step in STEPS], dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
    "currency": pd.Series([f"${step}.00" for step in STEPS]),
}


@pytest.mark.parametrize("has_missing_value", [False, True])
@pytest.mark.parametrize("name", NUMERIC_COLUMNS)
def test_numeric_dtypes_give_the_same_numbers(name, has_missing_value):
    is_present = np.arange(ROW_COUNT) != (5 if has_missing_value else -1)
    table = make_table(y=NUMERIC_COLUMNS[name].where(is_present))
    data = read_table(table)
    np.testing.assert_array_equal(data.observations[:, 1], np.where(is_present, STEPS, np.nan))
    assert_predict_parses_as_fit(table, data)
    assert make_coder(data).encode(table.iloc[3])[0][0, 1] == STEPS[3]
    assert make_coder(data).encode(table.iloc[3].to_dict())[0][0, 1] == STEPS[3]


@pytest.mark.parametrize(
    "cells",
    [
        *(pd.Series(STEPS > 2).astype(dtype).shift() for dtype in (object, "boolean", "bool[pyarrow]", "category")),
        *(pd.Series(np.take([*"-abcde"], STEPS)).astype(dtype).shift() for dtype in ("category", "string[pyarrow]")),
        pd.Series(pd.cut(STEPS, [0, 2, 5])),
        pd.Series([[step, 0.123456789012] for step in STEPS], dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
        pd.Series([np.array([step, 0.5]) for step in STEPS]),
    ],
    ids=lambda cells: str(cells.dtype),
)
def test_other_dtypes_are_features_in_fit_and_predict(cells):
    table = make_table(y=cells)
    data = read_table(table)
    assert len(np.unique(data.observations[1:, 1])) == len(set(map(str, cells[1:])))
    assert_predict_parses_as_fit(table, data)


DAYS = pd.Series(pd.date_range("2026-01-01", periods=ROW_COUNT))


@pytest.mark.parametrize(
    "days",
    [
        DAYS.dt.as_unit("s"),
        DAYS.dt.tz_localize("UTC").dt.as_unit("ns"),
        DAYS.dt.date,
        DAYS.dt.to_period("D"),
        DAYS.astype("category"),
        DAYS.astype("date32[pyarrow]"),
    ],
    ids=lambda days: str(days.dtype),
)
def test_dates_order_rows_and_are_features_only_if_named(days):
    table = make_table(date=days)
    assert_same_transitions(read_table(make_table()), read_table(table[::-1].sort_values("episode", kind="stable")))
    table = make_table(due=days[STEPS].array)
    assert read_table(table).layout.feature_names == ["x"]
    data = read_table(table, observation=["x", "due"])
    assert data.observations[0, 1] == DAYS[STEPS[0]].timestamp()
    assert_predict_parses_as_fit(table, data)


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table.set_index("episode", drop=False),
        lambda table: table.set_index(["episode", "x"]),
        lambda table: table.set_index(["episode", "x"], drop=False),
        lambda table: table.set_index("x", append=True),
        lambda table: table.set_axis(pd.period_range("2026-01", periods=ROW_COUNT, freq="M")),
        lambda table: table.set_axis(pd.MultiIndex.from_product([table.columns, [""]]), axis=1),
        lambda table: table.rename(columns={"x": " x "}),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    ],
)
def test_indexes_and_labels(transform):
    table = transform(make_table())
    assert_same_transitions(read_table(make_table()), read_table(table))
    assert_predict_parses_as_fit(table, read_table(table))


def test_the_keys_of_concatenated_frames_separate_episodes():
    table = make_table().drop(columns="terminated")
    joined = pd.concat([rows.drop(columns="episode") for _, rows in table.groupby("episode")], keys=range(12))
    assert_same_transitions(read_table(table), read_table(joined))


def test_predict_rejects_text_for_a_numeric_feature():
    with pytest.raises(ValueError, match="column 'x' has '3O'"):
        make_coder(read_table(make_table())).encode({"x": "3O"})


# Objects in cells

OBJECTS = pd.Series([{"size": int(step), "shelf": {"side": "left" if step % 2 else "right"}} for step in STEPS])


@pytest.mark.parametrize("kind", ["dict", "JSON", "repr", "Arrow", "Parquet"])
def test_fields_of_objects_are_features(kind, tmp_path):
    cells = {"JSON": OBJECTS.map(json.dumps), "repr": OBJECTS.map(repr)}.get(kind, OBJECTS)
    table = source = make_table(item=cells, info=cells)
    if kind in ("Arrow", "Parquet"):
        table.to_parquet(path := tmp_path / "log.parquet")
        source = path if kind == "Parquet" else (table := pd.read_parquet(path, dtype_backend="pyarrow"))
    data = read_table(source)
    assert data.layout.feature_names == ["x", "item.size", "item.shelf.side"]
    np.testing.assert_array_equal(data.observations[:, 1:], np.c_[STEPS, 1 - STEPS % 2])
    assert_predict_parses_as_fit(table, data)
    np.testing.assert_array_equal(make_coder(data).encode({"x": 0.5, "item": OBJECTS[0]})[0], [[0.5, 1, 0]])
    assert read_table(source, observation="item").layout.feature_names == ["item.size", "item.shelf.side"]


def test_next_fields_are_paired_by_name():
    table = make_table(obs=[{"a": 1, "b": 2}], next_state=[{"b": 4, "a": 3}]).drop(columns="x")
    assert read_table(table).next_observations[0].tolist() == [3, 4]


@pytest.mark.parametrize("cells", [['{"a": 1}', '{"a": '], ['["red", "blue"]', '["red"]'], ['[{"a": 1}]']])
def test_json_without_fields_raises(cells):
    with pytest.raises(ValueError, match=r"column 'item'.*JSON"):
        read_table(make_table(item=cells))
    assert len(read_table(make_table(item=cells), observation="x")) == ROW_COUNT


# Summary rows


@pytest.mark.parametrize("statistics", [["mean"], ["sum", "mean"]])
@pytest.mark.parametrize("has_label", [False, True])
def test_final_summary_rows_are_dropped(statistics, has_label, tmp_path):
    table = make_table(sky=["rain", "sun"])[["sky", "x", "action", "reward"]]
    summary = table.drop(columns="sky").agg(statistics).round(2).assign(sky=statistics if has_label else "")
    pd.concat([table, summary]).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    assert_same_transitions(read_table(table), read_table(tmp_path / "log.csv"))


# Files


@pytest.mark.parametrize("towns", [["Köln", "Port Alder"], ["50%=a/b", "c"], [3, 12]])
def test_a_parquet_directory_gives_what_pandas_reads(towns, tmp_path):
    root = tmp_path / "run=3" / "log"
    root.parent.mkdir()
    make_table(**{"home town": np.repeat(towns, 60)}).to_parquet(root, partition_cols=["home town"])
    (root / "_temporary").mkdir()
    make_table().to_parquet(root / "_temporary" / "part-0.parquet")
    data, expected = read_table(root), read_table(pd.read_parquet(root).sort_values("episode", kind="stable"))
    assert_same_transitions(expected, data)
    assert data.layout.feature_names == ["x", "home town"]


def test_partition_directories_of_csv_files_give_a_column(tmp_path):
    table = make_table(town=np.repeat(["Köln", "Port Alder"], 60))
    for directory, (_, rows) in zip(["town=Köln", "town=Port%20Alder"], table.groupby("town"), strict=True):
        (tmp_path / directory).mkdir()
        rows.drop(columns="town").to_csv(tmp_path / directory / "log.csv", index=False)
    for source in (tmp_path, tmp_path / "*" / "*.csv"):
        assert_same_transitions(read_table(table), read_table(source))


def test_zstandard_files_are_read(tmp_path):
    (tmp_path / "log.csv.zst").write_bytes(zstd.compress(make_table().to_csv().encode()))
    assert_same_transitions(read_table(make_table()), read_table(tmp_path / "log.csv.zst"))


@pytest.mark.parametrize("as_file", [False, True])
def test_too_many_features_are_rejected_before_cells_are_parsed(as_file, tmp_path, monkeypatch):
    source = pd.DataFrame(np.full((2, 20_001), 0.123456)).add_prefix("x").join(make_table(2).drop(columns="x"))
    if as_file:
        source.to_csv(source := tmp_path / "log.csv")
    monkeypatch.setattr(reading, "drop_blank_rows", lambda frame: pytest.fail("cells were parsed"))
    monkeypatch.setattr(frames.pyarrow.csv, "read_csv", None)
    with pytest.raises(ValueError, match=r"20,001 features.*20,000"):
        read_table(source)


# Identifiers

PERSON_NAMES = [f"{first} {last}" for first in ("Ann", "Bo", "Cy", "Di", "Ed") for last in "KLMNOPQRST"]
IDENTIFIERS = [
    ("contact", [f"person{number}@example.com" for number in range(50)]),
    ("contact", [f"person{number}@example.com" for number in range(3)]),
    ("who", PERSON_NAMES),
    ("who", PERSON_NAMES[:12]),
    ("name", PERSON_NAMES[:4]),
    ("kunde", [f"C-{number * 37:04}" for number in range(50)]),
    ("customer_id", [number * 37 for number in range(50)]),
    ("kunde", [40_001_234 + number * 3571 for number in range(50)]),
    ("kunde", list(range(1, 51))),
]


@pytest.mark.parametrize("layout", ["one episode each", "three episodes each", "flags only", "key"])
@pytest.mark.parametrize(("column", "values"), IDENTIFIERS)
def test_identifier_is_not_a_feature_unless_named(column, values, layout):
    cells = np.repeat(values * (3 if layout == "three episodes each" else 1), 6)
    table = make_table(len(cells), 6, **{column: cells})
    table = table.drop(columns="episode") if layout in ("flags only", "key") else table
    options = {"episode": column} if layout == "key" else {}
    data = read_table(table, **options)
    assert data.layout.feature_names == ["x"] and data.account.tally() == f"{len(cells)} rows: {len(cells)} transitions"
    assert read_table(table, observation=["x", column], **options).layout.feature_names == ["x", column]
    assert read_table(table, categories=column, **options).layout.feature_names == ["x", column]
    known = read_transitions(table, known_inputs=["x", column], verbose=False, **options)
    assert known.layout.feature_names == ["x", column]


def test_person_names_in_a_bandit_table_are_not_a_feature():
    assert read_table(make_table(250, who=PERSON_NAMES), ends="every-row").layout.feature_names == ["x"]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("weather", ["rain", "sun", "fog", "snow", "wind"] * 4),
        ("store", PERSON_NAMES[:12]),
        ("product_id", ["p1", "p2", "p3"] * 20),
        ("region", PERSON_NAMES[:30] * 12),
        ("age", np.random.default_rng(0).integers(20, 60, 200).tolist()),
        ("budget", np.random.default_rng(0).integers(10_000, 99_999, 50).tolist()),
    ],
)
def test_per_episode_category_or_number_is_a_feature(column, values):
    table = make_table(6 * len(values), 6, **{column: np.repeat(values, 6)})
    assert read_table(table).layout.feature_names == ["x", column]
