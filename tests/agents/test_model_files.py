"""A model file contains only registered types and numeric arrays. Custom functions are restored by name."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest

from toys import sample_observations
from vpi_agents import VPI
from vpi_agents.dictionaries import RBF, Features
from vpi_agents.policy import serialization

CARTPOLE = "CartPole-v1"


def test_model_file_uses_only_registered_types(Agent):
    """Renaming an attribute requires updating its entry in TYPE_REGISTRY, which keeps the saved key unchanged."""
    for name, schema in serialization.TYPE_REGISTRY.items():
        unsaved_fields = {"account"} if name == "Transitions" else set()
        assert set(schema.attributes.values()) == set(schema.python_type.__dataclass_fields__) - unsaved_fields, name
    Agent("rbf+tiles", CARTPOLE, seed=0).learn(260).save(file := io.BytesIO())
    type_names = set()
    json.loads(zipfile.ZipFile(file).read("header.json"), object_hook=lambda node: type_names.add(node.get("$type")))
    assert {"QFunction", "Tiles"} < type_names - {None} <= set(serialization.TYPE_REGISTRY)


def test_model_file_contains_only_json_and_numeric_arrays(Agent, tmp_path, monkeypatch):
    Agent("rbf+tiles+wavelets", CARTPOLE, seed=0).learn(260).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        arrays = [
            np.load(archive.open(name), allow_pickle=False) for name in archive.namelist() if name != "header.json"
        ]
    assert arrays and all(array.dtype.kind in "biuf" for array in arrays)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert Agent.load(tmp_path / "model").num_timesteps == 260


def append_squares(states):
    return np.c_[states, states**2]


def test_custom_functions_are_restored_from_custom_objects(tmp_path):
    model = VPI(
        RBF() + Features(append_squares), CARTPOLE, seed=0, preset="paper", iterations=3, links=[np.cbrt]
    ).learn(400)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"your own function.*custom_objects=\{'(append_squares|cbrt)'"):
        VPI.load(tmp_path / "model")
    with pytest.raises(ValueError, match="returns 4 features, but the model was fitted on 8"):
        VPI.load(tmp_path / "model", custom_objects={"append_squares": np.square, "cbrt": np.cbrt})
    loaded = VPI.load(tmp_path / "model", CARTPOLE, custom_objects={"append_squares": append_squares, "cbrt": np.cbrt})
    np.testing.assert_array_equal(loaded.q_values(sample_observations()), model.q_values(sample_observations()))
    assert loaded.learn(20).num_timesteps == 20


def test_two_lambdas_require_distinct_names_and_round_trip(Agent, tmp_path):
    identity, square = (lambda x: x), (lambda x: x**2)
    with pytest.raises(ValueError, match="give each its own name"):
        Agent(Features(identity) + Features(square), CARTPOLE)
    model = Agent(Features(identity, "identity") + Features(square, "squared"), CARTPOLE, seed=0).learn(260)
    model.save(tmp_path / "model")
    loaded = Agent.load(tmp_path / "model", custom_objects={"identity": identity, "squared": square})
    np.testing.assert_array_equal(loaded.q_values(sample_observations()), model.q_values(sample_observations()))
