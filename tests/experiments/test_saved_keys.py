"""Run directories keep their JSON keys, and those of a released version still open and resume.

Version 0.4.0 wrote run_directories/0.4.0 with these commands. Event files and the HTML report are omitted.

    vpi train --env CartPole-v1 --env-kwargs sutton_barto_reward=False --noise-inputs 1 --steps 60 --n-envs 2 --seed 3
        --wrapper gymnasium.wrappers:RecordEpisodeStatistics --episode-cap 10 --set gamma=0.9
    vpi compare --env CartPole-v1 --algo vpi:gamma=0.9 a2c random --seeds 1 --first-seed 2 --timesteps 40
        --episode-cap 10 --threshold 9
"""

import json
import shutil
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from vpi_agents import VPI, __version__, compare
from vpi_agents.cli import main
from vpi_agents.data.archive import FileFormatError
from vpi_agents.experiments.comparison import VERSIONED_PACKAGES
from vpi_agents.experiments.race import BENCHMARK_CONFIG_KEYS, ENTRANT_KEYS, BenchmarkConfig, Entrant
from vpi_agents.experiments.tasks import TASK_KEYS, Task
from vpi_agents.experiments.timed_evaluation import TIMING_KEYS, Timing
from vpi_agents.experiments.training import TRAINING_CONFIG_KEYS, TrainingConfig

RELEASED_DIRECTORY = Path(__file__).parent / "run_directories" / "0.4.0"


def load_json(path):
    return json.loads(path.read_text())


@pytest.fixture
def training_directory(tmp_path):
    return shutil.copytree(RELEASED_DIRECTORY / "train", tmp_path / "train")


@pytest.fixture
def comparison_directory(tmp_path):
    """A copy with the installed versions of the dependencies, since a comparison does not resume under others."""
    directory = shutil.copytree(RELEASED_DIRECTORY / "compare", tmp_path / "compare")
    manifest = load_json(directory / "comparison.json")
    manifest["versions"] |= {name: metadata.version(name) for name in VERSIONED_PACKAGES}
    (directory / "comparison.json").write_text(json.dumps(manifest))
    return directory


@pytest.mark.parametrize(
    ("saved_class", "saved_keys"),
    [
        (TrainingConfig, TRAINING_CONFIG_KEYS),
        (Task, TASK_KEYS),
        (Entrant, ENTRANT_KEYS),
        (BenchmarkConfig, BENCHMARK_CONFIG_KEYS),
        (Timing, TIMING_KEYS),
    ],
)
def test_every_field_has_one_saved_key(saved_class, saved_keys):
    assert sorted(saved_keys.attribute_by_key.values()) == sorted(field.name for field in fields(saved_class))


def test_released_training_run_evaluates_to_the_same_return(training_directory, capsys):
    assert main(["evaluate", str(training_directory), "--episodes", "5"]) == 0
    output = capsys.readouterr().out
    assert "CartPole-v1(sutton_barto_reward=False)+RecordEpisodeStatistics+1noise: mean return 9.8 +/- 0.4" in output
    assert "4 were truncated at 10 steps" in output
    assert main(["evaluate", str(training_directory), "--best", "--episodes", "1"]) == 0


def test_released_training_run_resumes_with_its_settings_and_transitions(training_directory):
    expected_settings = load_json(training_directory / "settings.json") | {"timesteps": 70}
    expected_observations = VPI.load(training_directory / "model").experience().observations
    assert main(["train", "--resume", str(training_directory), "--steps", "70", "--no-progress"]) == 0

    settings = load_json(training_directory / "settings.json")
    assert settings | {"resolved": None} == expected_settings | {"resolved": None}
    model = VPI.load(training_directory / "model")
    assert model.num_timesteps == len(model.experience()) == 70
    assert {*map(tuple, expected_observations)} < {*map(tuple, model.experience().observations)}


def test_released_comparison_opens_with_the_same_results(comparison_directory):
    expected_manifest = load_json(comparison_directory / "comparison.json")
    assert expected_manifest["versions"]["vpi-agents"] == "0.4.0"
    expected_manifest["versions"]["vpi-agents"] = __version__
    expected_csv = (comparison_directory / "evaluations.csv").read_text()
    result = compare(resume=comparison_directory, jobs=1)
    np.testing.assert_allclose([summary.final_return.mean for summary in result.summaries], [10, 9.07, 9.98])
    assert load_json(comparison_directory / "comparison.json") == expected_manifest
    assert (comparison_directory / "evaluations.csv").read_text() == expected_csv


@pytest.mark.parametrize("entrant_slug", ["vpi_gamma=0.9", "random"])
def test_released_comparison_resumes_and_writes_the_same_keys(comparison_directory, entrant_slug, capsys):
    result_path = comparison_directory / "CartPole-v1" / entrant_slug / "seed2" / "result.json"
    expected_keys = set(load_json(result_path))
    result_path.unlink()
    assert main(["compare", "--resume", str(comparison_directory), "--jobs", "1"]) == 0
    assert "1 runs to do" in capsys.readouterr().out
    assert set(load_json(result_path)) == expected_keys


def test_unknown_saved_key_is_a_format_error(comparison_directory):
    manifest = load_json(comparison_directory / "comparison.json")
    manifest["tasks"][0]["frame_skip"] = 4
    (comparison_directory / "comparison.json").write_text(json.dumps(manifest))
    with pytest.raises(FileFormatError, match="frame_skip"):
        compare(resume=comparison_directory)
