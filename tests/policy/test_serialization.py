"""Models round-trip through files, saves are atomic, and damaged files raise clear errors."""

import io
import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import asdict, make_dataclass
from pathlib import Path

import numpy as np
import pytest

from toys import sample_observations
from vpi_agents import ODDSTD, VPI, Policy
from vpi_agents.data import FileFormatError
from vpi_agents.data.archive import MissingObjectError
from vpi_agents.data.sources import read_transitions
from vpi_agents.dictionaries import RBF, Atoms, Dictionary, Features
from vpi_agents.policy.serialization import TYPE_REGISTRY, deserialize_value, read_buffer, serialize_value

FORMATS_DIRECTORY = Path(__file__).parent / "formats"


@pytest.fixture(scope="module")
def model() -> VPI:
    return VPI("rbf+tiles+wavelets", "CartPole-v1", seed=0, max_atoms=20).learn(60)


@pytest.fixture(scope="module")
def members(model):
    model.save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def replace_header(members, edit_header):
    """Return the zip `members` with `edit_header` applied in place to the parsed header."""
    header = json.loads(members["header.json"])
    edit_header(header)
    return members | {"header.json": json.dumps(header)}


@pytest.mark.parametrize("policy", ["rbf", "tiles", "wavelets", "fourier", "rbf+tiles"])
def test_saving_changes_no_q_value(Agent, policy, tmp_path):
    model = Agent(policy, "CartPole-v1", seed=0).learn(260)
    model.save(tmp_path / "model")
    for loaded in (Agent.load(tmp_path / "model"), Policy.load(tmp_path / "model")):
        np.testing.assert_array_equal(loaded.q_values(sample_observations()), model.q_values(sample_observations()))


@pytest.mark.parametrize("directory", sorted(FORMATS_DIRECTORY.iterdir()), ids=lambda directory: directory.name)
def test_files_of_every_released_format_still_open(directory):
    for name, case in json.loads((directory / "expected.json").read_text()).items():
        model = {"vpi": VPI, "odds-td": ODDSTD}[case["algorithm"]].load(directory / name, case["env"])
        observations, actions = np.array(case["observations"]), case.get("actions")
        np.testing.assert_allclose(model.q_values(observations, actions, None, True), case["q_values"], rtol=1e-7)
        assert actions is None or model.predict(observations, None, True, deterministic=True)[0].tolist() == actions
        assert "unfamiliar" not in case or model.policy.unfamiliar(observations).tolist() == case["unfamiliar"]
        assert getattr(model.fit_report, "verdict", None) == case.get("verdict")
        model.load_replay_buffer(directory / f"{name}_buffer.zip")
        model.learn(5, reset_num_timesteps=False)
        assert (len(model.replay_buffer), model.num_timesteps) == (case["rows"] + 5, case["steps"] + 5)


def test_a_policy_runs_without_torch_or_sb3(model, tmp_path):
    model.save(tmp_path / "model")
    code = """import sys; from vpi_agents import Policy
value = Policy.load(sys.argv[1]).q_values([0, 0, 0.1, 0])[0]
print(value, {"torch", "stable_baselines3", "numba"} & set(sys.modules))"""
    value, heavy_modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True).split()
    assert float(value) == pytest.approx(model.q_values([0, 0, 0.1, 0])[0]) and heavy_modules == "set()"


SAVE_WITH_FILE_SIZE_LIMIT_SCRIPT = """
import os, resource, signal, sys
from vpi_agents import Policy
policy = Policy.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN if sys.argv[2] == "full" else lambda *_: os.kill(os.getpid(), 9))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
policy.save(sys.argv[1])
"""


@pytest.mark.parametrize(("fault", "exit_code", "file_count"), [("full", 1, 2), ("killed", -9, 3)])
def test_full_disk_or_kill_during_save_leaves_the_previous_file_intact(model, tmp_path, fault, exit_code, file_count):
    model.save(path := tmp_path / "model.zip")
    previous_bytes = path.read_bytes()
    assert (
        subprocess.run(
            [sys.executable, "-B", "-c", SAVE_WITH_FILE_SIZE_LIMIT_SCRIPT, path, fault], capture_output=True
        ).returncode
        == exit_code
    )
    assert path.read_bytes() == previous_bytes and len(list(tmp_path.iterdir())) == file_count


MEMORY_LIMIT_SCRIPT = """
import resource, sys
import gymnasium as gym
from vpi_agents import Policy
from vpi_agents.dictionaries import RBF
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
binary_space = gym.spaces.Discrete(2)
for attempt in [
    lambda: Policy(gym.spaces.MultiBinary(10**12), binary_space),
    lambda: Policy(binary_space, gym.spaces.Discrete(10**12)),
    lambda: RBF(10**12),
    *(lambda path=path: Policy.load(path) for path in sys.argv[1:]),
]:
    try:
        attempt()
    except ValueError as error:
        print(error)
"""


def test_oversized_values_are_rejected_under_a_memory_limit(members, tmp_path):
    oversized_space = {"kind": "MultiBinary", "n": 10**12}
    wide_path = write_zip(
        tmp_path / "wide.zip",
        replace_header(members, lambda header: header["content"].update(observation_space=oversized_space)),
    )
    with zipfile.ZipFile(large_path := write_zip(tmp_path / "large.zip", members), "a") as archive:
        archive.writestr("more", "")
        archive.getinfo("0.npy").file_size = 2**40
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    lines = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, wide_path, large_path], text=True, env=environment
    ).splitlines()
    for line, limit in zip(lines, ["20,000", "1024", "200,000", "20,000", "16 GB"], strict=True):
        assert limit in line


@pytest.mark.parametrize("kind", ["buffer", "npz"])
def test_damaged_data_files_load_unchanged_or_raise_a_format_error(model, kind, tmp_path):
    path, rng, data = tmp_path / "data.npz", np.random.default_rng(0), model.experience()
    if kind == "buffer":
        model.save_replay_buffer(path)
    else:
        np.savez_compressed(path, **data.get_columns())
    intact_bytes, rejected_count = path.read_bytes(), 0
    for trial in range(300):
        damaged = bytearray(intact_bytes if trial % 10 else intact_bytes[: rng.integers(1, len(intact_bytes))])
        damaged[rng.integers(len(damaged))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = read_buffer(path).transitions if kind == "buffer" else read_transitions(path)
        except FileFormatError:
            rejected_count += 1
        else:
            np.testing.assert_equal(asdict(loaded), asdict(data))
    assert rejected_count > 150


def test_error_for_a_wrong_file_names_the_path_and_the_cause(model, members, tmp_path):
    model.save_replay_buffer(tmp_path / "buffer.zip")
    (tmp_path / "cut.zip").write_bytes(write_zip(tmp_path / "intact.zip", members).read_bytes()[:3000])
    write_zip(tmp_path / "foreign.zip", {"data": "{}"})
    write_zip(tmp_path / "newer.zip", replace_header(members, lambda header: header.update(version=99)))
    causes = {"buffer": "holds a vpi-agents buffer", "cut": "cut off", "foreign": "no header", "newer": "upgrade"}
    for name, cause in causes.items():
        with pytest.raises(FileFormatError, match=f"{name}.zip.*{cause}"):
            VPI.load(tmp_path / name)
    other_model = VPI("RbfPolicy", "MountainCar-v0").learn(5)
    with pytest.raises(FileFormatError, match="another task"):
        other_model.load_replay_buffer(tmp_path / "buffer.zip")
    assert len(other_model.replay_buffer) == 5


def test_a_name_in_a_file_is_never_imported(members, tmp_path):
    changed_members = replace_header(members, lambda header: header["content"]["q"].update({"$type": "this.s"}))
    with pytest.raises(MissingObjectError):
        Policy.load(write_zip(tmp_path / "model.zip", changed_members))
    assert "this" not in sys.modules


@pytest.mark.parametrize("description", [{"descr": "<f8", "shape": (10**11,)}, {"descr": "|O", "shape": (1,)}])
def test_declared_shape_allocates_no_memory_and_no_pickle_is_read(members, tmp_path, description):
    np.lib.format.write_array_header_1_0(array := io.BytesIO(), description | {"fortran_order": False})
    path = write_zip(tmp_path / "model.zip", members | {"0.npy": array.getvalue() + bytes(8)})
    tracemalloc.start()
    with pytest.raises(FileFormatError, match=r"0\.npy"):
        Policy.load(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**7


@pytest.mark.filterwarnings("ignore")
def test_seeded_mutations_load_or_raise_a_format_error(members, tmp_path):
    rng, rejected_count = np.random.default_rng(0), 0
    invalid_values = [
        None,
        -1,
        10**30,
        0.5,
        "x",
        [],
        {},
        [[]],
        {"$array": 1},
        {"$array": 999},
        {"$tuple": 1},
        float("nan"),
    ]

    def replace_random_node(node):
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
                break
            node = node[key]
        node[key] = invalid_values[rng.integers(len(invalid_values))]

    intact_bytes = write_zip(tmp_path / "model.zip", members).read_bytes()
    for trial in range(400):
        if trial % 4:
            write_zip(
                tmp_path / "model.zip", replace_header(members, lambda header: replace_random_node(header["content"]))
            )
        else:
            data = bytearray(intact_bytes)
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
            (tmp_path / "model.zip").write_bytes(data)
        try:
            loaded = VPI.load(tmp_path / "model.zip")
        except FileFormatError, MissingObjectError:
            rejected_count += 1
        else:
            assert np.isfinite(loaded.q_values(sample_observations(observation_count=5))).all()
    assert rejected_count > 250


def test_repeated_references_to_one_array_are_rejected(members, tmp_path):
    def expand_members(header):
        header["content"]["q"]["atoms"]["members"]["$tuple"] *= 1000

    with pytest.raises(FileFormatError, match="twice"):
        Policy.load(write_zip(tmp_path / "model.zip", replace_header(members, expand_members)))


@pytest.mark.parametrize("name", TYPE_REGISTRY)
def test_a_user_class_may_have_the_name_and_the_fields_of_a_builtin(name):
    keys = list(TYPE_REGISTRY[name].attributes)
    user_class = make_dataclass(name, keys)
    value = user_class(*range(len(keys)))
    assert deserialize_value(serialize_value([value, RBF()]), {name: user_class}) == [value, RBF()]


@pytest.mark.parametrize("version", [4, 5])
def test_a_model_with_user_classes_of_builtin_names_loads(version, tmp_path):
    def evaluate(self, states, dtype=np.float64):
        return (states > self.edges).astype(dtype)

    methods = {"__len__": lambda self: 4, "__call__": evaluate}
    atoms_class = make_dataclass("StepAtoms", ["edges"], bases=(Atoms,), namespace=methods)
    methods = {"build": lambda self, sample, rng: atoms_class(np.quantile(sample.states, self.level, axis=0))}
    dictionary_class = make_dataclass("Indicators", ["level"], bases=(Dictionary,), namespace=methods)
    model = VPI(dictionary_class(0.5) + RBF(5), "CartPole-v1", seed=0, penalty=0).learn(300)
    model.save(path := tmp_path / "m.zip")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert b'"$class": "StepAtoms"' in members["header.json"] and b'"$type": "StepAtoms"' in members["header.json"]
    if version == 4:
        members["header.json"] = members["header.json"].replace(b'"$class"', b'"$type"')
        write_zip(path, replace_header(members, lambda header: header.update(version=4)))
    with pytest.raises(MissingObjectError, match="StepAtoms"):
        Policy.load(path)
    custom_objects = {"StepAtoms": atoms_class, "Indicators": dictionary_class}
    for _ in range(2):
        loaded = VPI.load(path, custom_objects=custom_objects)
        assert loaded.dictionary == model.dictionary
        np.testing.assert_array_equal(loaded.q_values(sample_observations()), model.q_values(sample_observations()))
        Policy.load(path, custom_objects).save(path)


@pytest.mark.parametrize("name", ["trend", "penalty", "links", "seed", "RBF"])
def test_a_user_function_may_have_the_name_of_a_setting_or_a_builtin(name):
    model = VPI(RBF(5) + Features(np.tanh, name), "CartPole-v1", seed=0).learn(30)
    model.save(file := io.BytesIO())
    loaded = VPI.load(file, custom_objects={name: np.tanh})
    assert loaded.settings == model.settings
    np.testing.assert_array_equal(loaded.q_values(sample_observations()), model.q_values(sample_observations()))
