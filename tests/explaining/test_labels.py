"""Explanations show labels and the values of the user's spaces, never internal codes."""

import re
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from toys import Guess
from vpi_agents import VPI, Policy
from vpi_agents.data.schema import Vocabulary
from vpi_agents.dictionaries import RBF, Fourier, Tiles, Wavelets
from vpi_agents.dictionaries.base import Sample
from vpi_agents.dictionaries.polynomial import DegreeScales, PolynomialAtoms
from vpi_agents.dictionaries.scaling import FeatureNames, FeatureScaler, RobustMoments
from vpi_agents.explaining.labels import LabelFormatter
from vpi_agents.policy.history import HISTORY_WINDOW, HistoryFeatures


def test_atom_description_uses_the_category_label():
    rng = np.random.default_rng(0)
    store, action = rng.integers(1, 5, 600), rng.integers(2, size=600)
    table = pd.DataFrame({"store": store, "level": rng.random(600), "action": action, "terminated": True})
    table["reward"] = (store == 3) * (1.0 + action)
    model = VPI("rbf", None, seed=0).fit(table, categories=["store"], verbose=False)
    descriptions = [term.description for term in model.explain().terms]
    assert re.search(r"store is (\d)", " ".join(descriptions))[1] == "3"
    assert not any("store is 0" in description for description in descriptions)


@pytest.mark.parametrize("is_ordinal", [False, True])
@pytest.mark.parametrize("dictionary", [RBF(), Tiles(), Wavelets(), Fourier(), None])
def test_every_dictionary_describes_categories_by_label(dictionary, is_ordinal):
    labels = [f"store_{letter}" for letter in "abcdefghij"]
    states = np.tile(np.arange(10.0), 20)[:, None]
    category_counts, moments = np.array([0 if is_ordinal else 10]), RobustMoments.from_states(states)
    scaler = FeatureScaler.from_states(states, category_counts, moments, np.ones(1))
    sample = Sample(states, np.ones(200), category_counts, scaler, states, moments)
    rng = np.random.default_rng(0)
    atoms = dictionary.build(sample, rng) if dictionary else PolynomialAtoms.from_scaler(scaler, DegreeScales(0, 1, 1))
    values = atoms(states[:10])
    for index in range(len(atoms)):
        text = atoms.describe(index, FeatureNames(["site"], {"site": labels}))
        assert "store_" in text or text.endswith("categories")
        assert not re.search(r"site (is|=|<|-) \d", text)
        if isinstance(dictionary, Tiles):
            assert set(re.findall(r"store_\w", text)) == {labels[code] for code in np.flatnonzero(values[:, index])}


@pytest.mark.parametrize("space", [gym.spaces.Discrete(4, start=1), gym.spaces.Box(1, 4, (1,), int)])
def test_tabular_atom_description_names_its_state(space):
    env = Guess(space, lambda store: np.ravel(store)[0] == 3)
    terms = VPI("rbf", env, seed=0, feature_names=["store"]).learn(300).explain().terms
    assert [term.description[-1] for term in terms if term.weights.argmax() == 1] == ["3"]
    assert all(re.fullmatch(r"(at )?store (is|=) [1-4]", term.description) for term in terms)


@pytest.mark.parametrize(
    ("action_space", "encoded", "expected"),
    [
        (gym.spaces.Discrete(3, start=-1), 0, "action -1"),
        (gym.spaces.MultiDiscrete([2, 2], start=[5, 7]), [0, 1], "action [5, 8]"),
        (gym.spaces.Box(0, 5000, (1,), int), 1234.0, "action 1234"),
        (gym.spaces.Box(1000, 1002, (1,)), 1001.25, "action 1001.25"),
    ],
)
def test_features_and_actions_are_formatted_as_values_of_their_spaces(action_space, encoded, expected):
    policy = Policy(gym.spaces.Discrete(9000, start=1), action_space)
    formatter = LabelFormatter(policy, np.array([[1.0], [1234.0], [9000.0]]))
    assert (formatter.format_value(0, 1234.0), formatter.format_action(encoded)) == ("1234", expected)


def test_history_features_have_a_legend_of_category_codes():
    vocabulary = Vocabulary({"sky": ["sun", "rain"]}, [["stay", "go"]])
    policy = Policy(gym.spaces.Discrete(2), gym.spaces.Discrete(2, start=1), ["sky"], vocabulary)
    lag = np.eye(HISTORY_WINDOW)[0]
    q = VPI("rbf", "CartPole-v1", seed=0).learn(20).policy.q
    policy.q = replace(
        q, history_features=HistoryFeatures.create_empty(policy.actions).add_term(0, lag).add_term(1, lag)
    )
    assert LabelFormatter(policy, np.zeros((2, 3))).format_history_legend() == [
        "Terms of the past count sky as 0 = sun, 1 = rain.",
        "Terms of the past count action as 1 = stay, 2 = go.",
    ]
