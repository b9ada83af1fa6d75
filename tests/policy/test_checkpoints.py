"""No save destroys transitions that the model did not load."""

import gc
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from vpi_agents import VPI, Policy
from vpi_agents.data import archive
from vpi_agents.policy import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:The policy is unchanged")


class UniqueRewardEnv(gym.Env):
    """Each step of any instance returns a unique reward, which serves as the id of its transition."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    reward_counter = count(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(next(self.reward_counter)), True, False, {}


def create_model() -> VPI:
    return VPI("RbfPolicy", UniqueRewardEnv())


def get_transition_ids(model: VPI):
    return set(model.replay_buffer.get_transitions().rewards)


def read_saved_ids(directory):
    """Return the ids of the transitions in all buffer files of `directory`, and of those embedded in its model."""
    ids = set()
    for path in [*directory.glob("m.experience*"), *directory.glob("rows.pkl*")]:
        ids |= set(checkpoints.read_buffer(path).transitions.rewards)
    with suppress(FileNotFoundError), checkpoints.open_model(directory / "m.zip") as model:
        buffer = model.read_embedded_buffer()
        ids |= set(buffer.transitions.rewards if buffer else ())
    return ids


def read_first_reward(path):
    return checkpoints.read_buffer(path).transitions.rewards[:1].tolist()


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


def save_until_interrupted(model, path, rename_count, monkeypatch, **keywords):
    """Save `model` to `path`, and raise KeyboardInterrupt in place of the file rename after `rename_count` renames."""
    remaining_renames, replace = iter(range(rename_count)), os.replace

    def replace_or_interrupt(source, target):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_or_interrupt)
        model.save(path, **keywords)


@pytest.mark.filterwarnings("ignore:.*load_replay_buffer")
@pytest.mark.parametrize("seed", range(12))
def test_every_saved_transition_remains_in_a_file(seed, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(seed), tmp_path / "m.zip"
    model, saved_ids, backups = create_model().learn(3), set(), []
    operations = ["learn", "save", "exclude", "include", "policy", "kill", "restore backup", "load", "restart"]
    operations += ["save buffer", "load buffer", "append buffer", "reset"]
    for operation in rng.choice(operations, 100, p=np.array([7, 6, 1, 1, 1, 3, 2, 4, 1, 2, 3, 1, 1]) / 33):
        buffer_paths = sorted([*tmp_path.glob("m.experience*"), *tmp_path.glob("rows.pkl*")], key=read_first_reward)
        if operation == "learn":
            model.learn(3)
        elif operation == "save":
            model.save(path)
            saved_ids |= get_transition_ids(model)
            backups.append(path.read_bytes())
            assert get_transition_ids(VPI.load(path)) == get_transition_ids(model)
        elif operation == "save buffer":
            model.save_replay_buffer(tmp_path / "rows")
            saved_ids |= get_transition_ids(model)
        elif operation == "load buffer" and buffer_paths:
            model.load_replay_buffer(rng.choice(buffer_paths))
        elif operation == "append buffer" and buffer_paths:
            model.load_replay_buffer(rng.choice(buffer_paths), append=True)
        elif operation == "reset":
            model.replay_buffer.reset()
        elif operation in ("exclude", "include"):
            model.save(path, **{operation: ["experience"]})
            saved_ids |= get_transition_ids(model) if operation == "include" else set()
        elif operation == "policy" and path.exists():
            expected_ids = get_transition_ids(VPI.load(path))
            model.policy.save(path)
            assert get_transition_ids(VPI.load(path)) == expected_ids
        elif operation == "kill":
            save_until_interrupted(model, path, rng.integers(4), monkeypatch)
        elif operation == "restore backup" and backups:
            with checkpoints.open_model(path) as file:
                is_only_copy = bool(file.read_embedded_buffer())
            if not is_only_copy:  # otherwise the user would destroy the embedded transitions
                path.write_bytes(backups[rng.integers(len(backups))])
        elif operation == "load" and path.exists():
            model = VPI.load(path, UniqueRewardEnv())
        elif operation == "restart":
            model = create_model()
        assert saved_ids <= read_saved_ids(tmp_path), operation
    assert len(saved_ids) > 6


@pytest.mark.parametrize("mismatch_cause", ["restored", "excluded"])
def test_checkpoint_mismatch_warns_and_the_buffer_stays_linked_to_its_model(mismatch_cause, tmp_path):
    path = tmp_path / "m.zip"
    model = create_model().learn(10)
    model.save(path)
    older_bytes = path.read_bytes()
    model.learn(15).save(path)
    newer_bytes = path.read_bytes()
    if mismatch_cause == "restored":
        path.write_bytes(older_bytes)
    else:
        model.save(path, exclude=["experience"])
    with pytest.warns(UserWarning, match=r"m\.experience contains the transitions of another save"):
        other_model = VPI.load(path, UniqueRewardEnv())
    with pytest.warns(UserWarning, match=r"now in .*m\.experience\.[0-9a-f]{32}"):
        other_model.learn(5).save(path)
    assert len(get_transition_ids(VPI.load(path))) == 5
    path.write_bytes(newer_bytes)
    assert get_transition_ids(VPI.load(path)) == get_transition_ids(model)


def test_overwritten_buffer_file_is_backed_up(tmp_path):
    first_model = create_model().learn(5)
    first_model.save_replay_buffer(tmp_path / "rows")
    first_model.learn(5).save_replay_buffer(tmp_path / "rows")
    with pytest.warns(UserWarning, match="would have lost"):
        create_model().learn(3).save_replay_buffer(tmp_path / "rows")
    (backup_path,) = tmp_path.glob("rows.pkl.*")
    assert set(checkpoints.read_buffer(backup_path).transitions.rewards) == get_transition_ids(first_model)


@pytest.mark.filterwarnings("error")
def test_rerun_or_full_buffer_creates_no_backup(tmp_path):
    for _ in range(2):
        VPI("RbfPolicy", "CartPole-v1", seed=0, buffer_size=20).learn(30).save(tmp_path / "m")
    VPI.load(tmp_path / "m", "CartPole-v1").learn(30).save(tmp_path / "m")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.experience", "m.zip"]


KILLED_WRITE_SCRIPT = f"""
import os, sys
from vpi_agents.data.archive import {archive.write_atomically.__name__} as write
with write(sys.argv[1]), write(sys.argv[2]), write(sys.argv[3]):
    os.kill(os.getpid(), 9)
"""


def test_save_removes_only_the_partial_files_of_its_name(tmp_path):
    names = ["m.zip", f"m.experience.{'a' * 32}", "m2.zip"]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITE_SCRIPT, *(tmp_path / name for name in names)]).returncode
        == -9
    )
    assert len(list(tmp_path.glob(".*.partial"))) == 3
    create_model().learn(5).save(tmp_path / "m")
    (remaining_path,) = tmp_path.glob(".*.partial")
    assert remaining_path.name.startswith(".m2.zip.")


@pytest.mark.parametrize("discard", ["load_replay_buffer", "reset", "shrink"])
def test_transitions_discarded_from_the_buffer_are_not_overwritten(discard, tmp_path):
    old_model, model = create_model().learn(3), create_model().learn(4)
    expected_ids = get_transition_ids(old_model) | get_transition_ids(model)
    old_model.save(tmp_path / "m")
    with pytest.warns(UserWarning, match="would have lost") as caught:
        model.save(tmp_path / "m")
    assert caught[0].filename == __file__
    if discard == "load_replay_buffer":
        model.load_replay_buffer(re.search(r"now in (\S+):", str(caught[0].message))[1])
    elif discard == "reset":
        model.replay_buffer.reset()
    else:
        model.buffer_size = 2
    with pytest.warns(UserWarning, match="would have lost"):
        model.learn(1).save(tmp_path / "m")
    assert expected_ids < read_saved_ids(tmp_path)


def test_model_saved_over_a_buffer_file_backs_it_up(tmp_path):
    old_model = create_model().learn(3)
    old_model.save_replay_buffer(tmp_path / "m.zip")
    with pytest.warns(UserWarning, match="would have lost"):
        create_model().learn(2).save(tmp_path / "m")
    assert get_transition_ids(old_model) < read_saved_ids(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("include", [[], ["experience"]])
def test_a_policy_saved_over_its_agent_keeps_the_agent(include, tmp_path):
    model = VPI("RbfPolicy", "CartPole-v1", seed=0, gamma=0.9).learn(30)
    model.save(tmp_path / "m", include=include)
    Policy.load(tmp_path / "m").save(tmp_path / "m")
    loaded = VPI.load(tmp_path / "m")
    assert (loaded.describe(), loaded.num_timesteps) == (model.describe(), 30)
    np.testing.assert_equal(loaded.experience().get_columns(), model.experience().get_columns())
    assert list_files(tmp_path) == ["m.experience", "m.zip"]
    with checkpoints.open_model(tmp_path / "m") as file:
        assert file.read_embedded_buffer() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["1", "2", "3", "4"])
def test_a_policy_saved_over_an_agent_of_an_older_format_keeps_the_agent(version, tmp_path):
    shutil.copytree(Path(__file__).parent / "formats" / version, tmp_path, dirs_exist_ok=True)

    def read_agent(path):
        with checkpoints.open_model(path) as file:
            record, buffer = file.read_agent(), checkpoints.read_experience(path, file)
            return record.dictionary, record.arguments, record.counters, buffer and buffer.transitions.get_columns()

    paths = [path for path in tmp_path.glob("*.zip") if "buffer" not in path.name]
    assert paths
    for path in paths:
        expected = read_agent(path)
        Policy.load(path).save(path)
        np.testing.assert_equal(read_agent(path), expected)


def test_policy_of_another_task_does_not_inherit_the_agent(tmp_path):
    model = create_model().learn(3)
    model.save(tmp_path / "m")
    Policy(gym.spaces.Discrete(5), gym.spaces.Discrete(2)).save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"Policy\.load"):
        VPI.load(tmp_path / "m")
    assert read_saved_ids(tmp_path) == get_transition_ids(model)


def save_with_hook(model, path, hook):
    """Save `model` to `path`, and call `hook` before each line that runs in the modules that write files."""
    untraced_functions = (archive._pack, archive.ArchiveReader.unpack, archive.read_array, archive.lock_directory)
    untraced_names = {function.__name__ for function in untraced_functions}

    def on_trace_event(frame, event, _):
        if frame.f_code.co_filename not in (checkpoints.__file__, archive.__file__):
            return None
        if event == "line" and frame.f_code.co_name not in untraced_names:
            hook()
        return on_trace_event

    previous_trace = sys.gettrace()
    sys.settrace(on_trace_event)
    try:
        model.save(path)
    finally:
        sys.settrace(previous_trace)


@pytest.mark.filterwarnings("ignore:.*would have lost")
@pytest.mark.parametrize(
    ("previous_buffer", "error"),
    [("own", KeyboardInterrupt), ("foreign", SystemExit), ("own embedded", SystemExit), ("embedded", SystemExit)],
)
def test_interrupt_at_any_line_leaves_a_consistent_checkpoint_and_no_duplicate(
    previous_buffer, error, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # partially written zips raise when finalised
    model = create_model().learn(3)
    old_ids = get_transition_ids(model)
    model.save(tmp_path / "start" / "m", include=["experience"] if "embedded" in previous_buffer else [])
    model = (model if "own" in previous_buffer else create_model()).learn(2)
    for line_count in count():
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(line_count))
        lines = count()

        def raise_at_line(lines=lines, line_count=line_count):
            if next(lines) == line_count:
                raise error

        with suppress(error):
            save_with_hook(model, directory / "m", raise_at_line)
            break
        loaded_ids = get_transition_ids(VPI.load(directory / "m"))
        assert loaded_ids in (old_ids, get_transition_ids(model)) and old_ids <= read_saved_ids(directory)
        if loaded_ids == old_ids:
            assert list_files(directory) == list_files(tmp_path / "start")
        else:
            assert len(list_files(directory)) == (2 if "own" in previous_buffer else 3)
    assert line_count > 50
    gc.collect()


@pytest.mark.filterwarnings("ignore:.*would have lost")
@pytest.mark.parametrize("next_saver", ["loaded", "unrelated"])
def test_the_next_save_recovers_from_a_kill_at_any_line(next_saver, tmp_path):
    model = create_model().learn(3)
    model.save(tmp_path / "live" / "m")
    snapshots = {}  # what a kill would leave, by the names of the files and the model's bytes

    def take_snapshot():
        key = (*list_files(tmp_path / "live"), (tmp_path / "live" / "m.zip").read_bytes())
        if key not in snapshots:
            snapshots[key] = shutil.copytree(tmp_path / "live", tmp_path / str(len(snapshots)))

    save_with_hook(model.learn(2), tmp_path / "live" / "m", take_snapshot)
    assert len(snapshots) == 6
    for directory in snapshots.values():
        loaded = VPI.load(directory / "m")
        assert len(get_transition_ids(loaded)) in (3, 5)
        (loaded if next_saver == "loaded" else create_model().learn(1)).save(directory / "m")
        assert get_transition_ids(loaded) <= read_saved_ids(directory)
        assert len(list_files(directory)) == (2 if next_saver == "loaded" else 3)


def save_and_load_repeatedly(path, step_count):
    model = create_model().learn(step_count)
    for _ in range(25):
        model.save(path)
        loaded = VPI.load(path)
        assert len(loaded.replay_buffer) == loaded.num_timesteps


@pytest.mark.filterwarnings("ignore:.*would have lost")
def test_threads_and_processes_can_save_and_load_under_one_name(tmp_path):
    code = f"import runpy, sys; run = runpy.run_path({__file__!r})['save_and_load_repeatedly']; "
    code += "print(flush=True); run(sys.argv[1], 3)"
    command = [sys.executable, "-W", "ignore", "-c", code, tmp_path / "m"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        process.stdout.readline()
        list(pool.map(save_and_load_repeatedly, [tmp_path / "m"] * 2, [4, 5]))
    assert process.returncode == 0
    assert len(list_files(tmp_path)) == 4  # the last save's two files, and backups of the other two buffers


@pytest.mark.filterwarnings("error")
def test_fix_in_the_backup_warning_merges_the_transitions(tmp_path):
    old_model, model = create_model().learn(3), create_model().learn(4)
    expected_ids = get_transition_ids(old_model) | get_transition_ids(model)
    old_model.save(tmp_path / "m")
    with pytest.warns(UserWarning, match="append=True"):
        model.save(tmp_path / "m")
    (path,) = tmp_path.glob("m.experience.*")
    for _ in range(2):
        model.load_replay_buffer(path, append=True)
    model.save(tmp_path / "m")
    assert sorted(VPI.load(tmp_path / "m").experience().rewards) == sorted(expected_ids)
    assert list_files(tmp_path) == ["m.experience", "m.zip"]
