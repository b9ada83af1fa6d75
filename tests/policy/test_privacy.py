"""A model file reveals no transition's and no episode's value of a continuous feature."""

import io
import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from toys import collect_random_transitions
from vpi_agents import ODDSTD, VPI, Policy, Transitions
from vpi_agents.dictionaries import RBF, Features, Union
from vpi_agents.dictionaries.centres import draw_quantized_centres
from vpi_agents.dictionaries.scaling import FeatureScaler
from vpi_agents.dictionaries.tiles import StateAtoms

CARTPOLE_ID = "CartPole-v1"
FORMATS_DIRECTORY = Path(__file__).parent / "formats"


def simulate_personal_data(dynamic_kind, continuous=False):
    """Return the static covariates (30, 2) and the transitions of 30 episodes of 50 steps.

    Weight and income are constant within an episode, and both affect the optimal action.
    dynamic_kind: whether the third feature is "constant", "binary" or "real".
    """
    rng = np.random.default_rng(0)
    covariates = np.c_[rng.normal(75, 12, 30), rng.lognormal(10.5, 0.4, 30)]
    dynamic_values = {"constant": np.zeros(1501), "binary": rng.integers(2, size=1501), "real": rng.normal(size=1501)}[
        dynamic_kind
    ]
    states, next_states = (
        np.c_[covariates.repeat(50, axis=0), part] for part in (dynamic_values[:-1], dynamic_values[1:])
    )
    optimal_actions = (states[:, 0] > 75) ^ (states[:, 1] > 36_000)
    actions = np.where(rng.random(1500) < 0.4, rng.integers(2, size=1500), states[:, 0] > 70)
    if continuous:
        actions = (actions + rng.normal(0, 0.2, 1500))[:, None]
    rewards = -np.abs(actions.ravel() - optimal_actions) + 0.2 * states[:, 2]
    return covariates, Transitions(states, actions, rewards, next_states, np.zeros(1500), np.arange(1500) % 50 == 49)


def iterate_nodes(value):
    """Yield `value` and, recursively, its dataclass fields and sequence items."""
    yield value
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_nodes(item)


def find_centres(q) -> list[tuple[FeatureScaler, np.ndarray]]:
    """Return each array of centres in `q`, with the scaler that defines its weighted coordinates."""
    return [
        (next(child for child in vars(node).values() if isinstance(child, FeatureScaler)), node.centres)
        for node in iterate_nodes(q)
        if hasattr(node, "centres")
    ]


def read_all_numbers(file):
    """Return every float in the header of the model `file`, and every array element."""
    numbers = []
    with zipfile.ZipFile(file) as archive:
        json.loads(archive.read("header.json"), parse_float=lambda text: numbers.append(float(text)))
        arrays = [np.load(archive.open(name)).ravel() for name in archive.namelist() if name.endswith(".npy")]
    return np.concatenate([numbers, *arrays])


RESIDUAL_LINK_SETTINGS = {"preset": "paper", "links": ["residual"], "iterations": 3}


def get_raw_features(states):
    return states


@pytest.mark.parametrize(
    ("policy", "dynamic_kind", "continuous"),
    [
        ("rbf", "constant", False),
        ("rbf", "binary", False),
        ("rbf", "real", False),
        ("rbf", "real", True),
        ("tiles+wavelets+fourier", "real", False),
        (Union((RBF(), Features(get_raw_features))), "real", False),
    ],
)
def test_no_saved_array_decodes_to_a_persons_values(policy, dynamic_kind, continuous):
    covariates, data = simulate_personal_data(dynamic_kind, continuous)
    settings = RESIDUAL_LINK_SETTINGS if dynamic_kind == "binary" else {}
    VPI(policy, None, seed=0, **settings).fit(data).save(file := io.BytesIO())
    q = Policy.load(file, {"get_raw_features": get_raw_features}).q
    assert not any(isinstance(node, StateAtoms) for node in iterate_nodes(q))

    numbers = read_all_numbers(file)
    numbers = numbers[np.isfinite(numbers) & (numbers != 0)]
    for decoded_values in (numbers, 1 / numbers):
        assert not np.isclose(decoded_values[:, None], covariates.ravel(), rtol=1e-7, atol=0).any()

    assert find_centres(q)
    for scaler, centres in find_centres(q):
        standardised = np.array([scaler.invert_transform(centre)[0] for centre in centres])
        for index in np.flatnonzero(scaler.columns < 2):
            true_values = (covariates[:, scaler.columns[index]] - scaler.centre[index]) / scaler.scale[index]
            distances = np.abs(standardised[:, index, None] - true_values).min(axis=1)
            assert np.median(distances) > 0.005 and np.mean(distances < 1e-4) < 0.03  # as for random points


def test_centres_are_identical_for_states_in_one_cell():
    scaler = FeatureScaler(
        np.arange(2), np.array([np.nan, 1]), np.array([70, 0.5]), np.array([10, 0.5]), np.full(2, 0.5)
    )
    light_centres, heavy_centres = (
        draw_quantized_centres(scaler, np.tile([weight, 1], (50, 1))) for weight in (74.1, 77.9)
    )
    np.testing.assert_array_equal(light_centres, heavy_centres)
    weights, indicators = (light_centres / scaler.feature_weights * scaler.scale + scaler.centre).T
    assert 74 <= weights.min() < 74.5 and 77.5 < weights.max() <= 78 and np.allclose(indicators, 1)


@pytest.mark.parametrize("policy", ["rbf", "tiles+wavelets+fourier"])
@pytest.mark.parametrize("rounded", [False, True], ids=["distinct rows", "recurring rows"])
def test_model_file_contains_no_training_state(policy, rounded):
    columns = collect_random_transitions(gym.make(CARTPOLE_ID), 1500)
    if rounded:
        columns |= {name: (columns[name] * 8).round() / 8 + 0.0123 for name in ("observations", "next_observations")}
    VPI(policy, CARTPOLE_ID, seed=0, **RESIDUAL_LINK_SETTINGS).fit(columns).save(file := io.BytesIO())
    states = np.r_[columns["observations"], columns["next_observations"]].astype(float)
    centre_sets = find_centres(Policy.load(file).q)
    assert len(centre_sets) > (policy == "rbf")
    for scaler, centres in centre_sets:
        assert np.linalg.norm(centres[:, None] - scaler.transform_states(states), axis=2).min() > 1e-4
    assert not np.isin(read_all_numbers(file).astype(np.float32), states.astype(np.float32)).any()


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_refit_described_in_the_changelog_replaces_every_centre_of_an_older_model(version):
    checked_count = 0
    for name, case in json.loads((FORMATS_DIRECTORY / version / "expected.json").read_text()).items():
        model = {"vpi": VPI, "odds-td": ODDSTD}[case["algorithm"]].load(FORMATS_DIRECTORY / version / name)
        old_q = model.policy.q
        model.load_replay_buffer(FORMATS_DIRECTORY / version / f"{name}_buffer.zip")
        if old_q.is_offline:
            model.set_parameters({"policy": {"q_function": None}})
            model.fit(model.experience())
        else:
            model.train()
        model.save(file := io.BytesIO())
        for _, centres in find_centres(old_q):
            assert not np.isin(centres[centres != 0], read_all_numbers(file)).any()
            checked_count += 1
    assert checked_count


def simulate_customer_table(seed, customers):
    """Return a table whose best action depends on x and plan. Neither it nor the logged action depends on customer."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=2000), "plan": rng.choice(["basic", "premium"], 2000)})
    table["customer"] = rng.choice(customers, 2000)
    table["action"] = np.where(rng.random(2000) < 0.4, rng.integers(2, size=2000), table.x > 0.5)
    table["reward"] = table.action * (table.x + 2 * (table.plan == "premium") - 1) + rng.normal(0, 0.2, 2000)
    return table


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("include", [None, ["experience"]])
def test_labels_of_an_unused_feature_are_saved_only_with_the_transitions(seed, include, tmp_path):
    customers = [f"person{index}@example.com" for index in range(50)]
    options = {"observation": ["x", "plan", "customer"], "ends": "every-row", "verbose": False}
    table = simulate_customer_table(seed, customers[:40])
    model = VPI("RbfPolicy", None, seed=seed).fit(table, **options)
    model.fit(simulate_customer_table(seed + 10, customers), **options).save(tmp_path / "model", include=include)
    Policy.load(tmp_path / "model").save(tmp_path / "model")
    content = (tmp_path / "model.zip").read_bytes()
    assert b"example.com" not in content and b"premium" in content

    expected = model.predict(table)[0]
    np.testing.assert_array_equal(Policy.load(tmp_path / "model").predict(table)[0], expected)
    resumed_model = VPI.load(tmp_path / "model").fit(table, **options)
    assert resumed_model.policy.vocabulary == model.policy.vocabulary and len(resumed_model.replay_buffer) == 4000

    (tmp_path / "model.experience").unlink()
    shared_model = VPI.load(tmp_path / "model")
    assert "premium" in str(shared_model.explain()) or "basic" in str(shared_model.explain())
    np.testing.assert_array_equal(shared_model.fit(table, **options).predict(table)[0], expected)


def test_buffer_with_other_category_labels_is_rejected(tmp_path):
    options = {"observation": ["x", "customer"], "ends": "every-row", "verbose": False}
    first_model, second_model = (
        VPI("RbfPolicy", None, seed=0).fit(simulate_customer_table(0, names)[:200], **options)
        for names in (["ann", "bob"], ["bob", "cyd"])
    )
    first_model.save_replay_buffer(tmp_path / "rows")
    with pytest.raises(ValueError, match="codes of customer stand for"):
        second_model.load_replay_buffer(tmp_path / "rows", append=True)
