"""Random valid tables with ambiguous names and labels give their true transitions, or an error that names a column."""

import re

import numpy as np
import pandas as pd

from vpi_agents import Transitions

NUMERIC_COLUMN_NAMES = [
    "T",
    "t",
    "time",
    "step",
    "run",
    "id",
    "index",
    "No",
    "row",
    "sp",
    "s1",
    "state",
    "total",
    "x (m)",
    "r",
]
CATEGORICAL_COLUMN_NAMES = ["device", "site", "demand", "average", "Step", "state_of_day"]
LABELS = ["average", "Total", "NA", "-", "+", "#1", "none", "null", "?", "a", "sum", "May", "1.0.2", "x, y", "=", "é"]
WRITERS = {
    "log.csv": lambda table, path: table.to_csv(path, index=False),
    "numbered.csv": lambda table, path: table.to_csv(path),
    "german.csv": lambda table, path: table.to_csv(
        path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"
    ),
    "titled.csv": lambda table, path: path.write_text("Log, by site\n\n" + table.to_csv(index=False), "utf-8"),
    "log.tsv.gz": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "log.parquet": lambda table, path: table.to_parquet(path, index=False),
    "log.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
    "log.xlsx": lambda table, path: table.to_excel(path, index=False),
}


def generate_steps(rng):
    """Return a table of all states, final ones included, with their actions and rewards, and its feature names."""
    lengths = rng.integers(4, 12, rng.integers(3, 7))
    table = pd.DataFrame({"episode": np.repeat(range(len(lengths)), lengths)})
    row_count = len(table)
    for name in rng.choice(NUMERIC_COLUMN_NAMES, rng.integers(1, 4), replace=False):
        values = [rng.normal(size=row_count), rng.normal(size=row_count).cumsum(), rng.integers(2, 6, row_count)][
            rng.integers(3)
        ]
        table[name] = np.where(rng.random(row_count) < rng.choice([0, 0.05]), np.nan, values.round(2))
    for name in rng.choice(CATEGORICAL_COLUMN_NAMES, rng.integers(3), replace=False):
        table[name] = rng.choice(rng.choice(LABELS, 3, replace=False), row_count)
    features = list(table.columns[1:])
    table["action"] = rng.choice(rng.choice(LABELS, 3, replace=False) if rng.random() < 0.5 else 3, row_count)
    table["reward"] = rng.normal(size=row_count).round(2)
    return table, features


def generate_table(rng):
    """Return a table in a random layout and row order, its feature names, and its expected transitions."""
    steps, features = generate_steps(rng)
    step_index = steps.groupby("episode").cumcount()
    remaining_steps = steps.groupby("episode").cumcount(ascending=False)
    steps["terminated"] = (remaining_steps == 1) & (rng.random(len(steps)) < 0.5)
    steps["truncated"] = (remaining_steps == 1) & ~steps["terminated"]
    next_columns = [f"next_{name}" for name in features]
    steps[next_columns] = steps[features].shift(-1)
    expected = steps[remaining_steps > 0]

    layout = rng.choice(["following row", "closing row", "next columns"])
    table = steps.drop(columns=next_columns)
    if layout == "next columns":  # a truncated row whose next values are all missing has no next state
        table, expected = expected.copy(), expected[~expected["truncated"] | expected[next_columns].notna().any(axis=1)]
    elif layout == "closing row":
        table[["action", "reward"]] = table[["action", "reward"]].where(remaining_steps > 0)
    else:
        table, expected = table[remaining_steps > 0].copy(), expected[~expected["truncated"]]

    order = rng.choice(["flags", "episodes", "counter", "interleaved", "newest first", "shuffled", "a row twice"])
    if order == "flags":
        table = table.drop(columns="episode")
    elif order == "counter":
        table["timestep"] = step_index
    elif order != "episodes":
        table["timestamp"] = pd.Timestamp("2026-01-31 20:00") + pd.to_timedelta(step_index, "h")
        table = {
            "interleaved": table.sort_values("timestamp"),
            "newest first": table[::-1],
            "shuffled": table.sample(frac=1, random_state=rng),
            "a row twice": table.iloc[np.r_[:2, 1 : len(table)]],
        }[order]
    return table[rng.permutation(table.columns)].reset_index(drop=True), features, expected


def format_rows(features, actions, rewards, next_states, terminated):
    """Return the transitions as sorted rows of text, ignoring the next state after a termination."""
    next_states = next_states.astype(object).mask(pd.Series(terminated, next_states.index), "", axis=0)
    cells = np.column_stack([features.astype(object), actions, rewards, next_states, np.where(terminated, "end", "")])
    return sorted([cell if isinstance(cell, str) else f"{cell + 0.0:.6g}" for cell in row] for row in cells)


def check_round_trip(seed, directory):
    """Return whether the table of `seed` is read. Assert that its transitions match, or the error names a feature."""
    rng = np.random.default_rng(seed)
    table, features, expected = generate_table(rng)
    name = list(WRITERS)[seed % len(WRITERS)]
    WRITERS[name](table, directory / name)
    try:
        data = Transitions.from_table(directory / name, verbose=False)
    except ValueError as error:
        assert set(re.findall(r"[Cc]olumns? (?:are called )?'(.*?)'", str(error))) & set(features), (seed, error)
        return False
    _, _, names, vocabulary = data.layout
    assert sorted(names) == sorted(features), seed
    states, parsed_next_states = (
        pd.DataFrame(vocabulary.decode_feature_labels(array, names))[features]
        for array in (data.observations, data.next_observations)
    )
    actual_rows = format_rows(
        states,
        vocabulary.decode_action_labels(data.actions).astype(object),
        data.rewards,
        parsed_next_states,
        data.terminated,
    )
    next_states = expected[[f"next_{name}" for name in features]]
    expected_rows = format_rows(
        expected[features],
        expected["action"].astype(object),
        expected["reward"],
        next_states,
        expected["terminated"].to_numpy(),
    )
    assert actual_rows == expected_rows, seed
    reported_rows = [*data.account.used, *(row for rows in data.account.left_out.values() for row in rows)]
    assert len(set(reported_rows)) == len(reported_rows) == len(table), seed
    return True


def test_random_table_gives_its_true_transitions_or_names_a_column(tmp_path):
    assert np.mean([check_round_trip(seed, tmp_path) for seed in range(160)]) > 0.7
