import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toys import collect_random_transitions
from vpi_agents import VPI, __version__
from vpi_agents.cli import main
from vpi_agents.policy.checkpoints import read_buffer
from vpi_agents.policy.serialization import BufferRecord, write_buffer

CUSTOM_ENV_SOURCE = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Failing(CartPoleEnv):
    steps = 0
    def step(self, action):
        self.steps += 1
        if self.steps == 330:
            raise RuntimeError("the simulator failed")
        return super().step(action)

def wrap_reward(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

def choose_goal_action(state):
    return {0: 2, 1: 2, 2: 1}.get(state, 0)

gym.register("Custom-v0", CartPoleEnv, max_episode_steps=30)
gym.register("Failing-v0", Failing, max_episode_steps=5)
"""


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("custom_env.py").write_text(CUSTOM_ENV_SOURCE)


def run_cli(command):
    try:
        return main(command.split())
    except SystemExit as exit_error:
        return exit_error.code


def test_train_then_evaluate_render_and_record(capsys):
    assert (
        run_cli(
            "train --env CartPole-v1 --steps 300 --n-envs 2 --episode-cap 40 "
            "--set gamma=0.98 preset=paper links=sigmoid,residual learned_atoms=false"
        )
        == 0
    )
    assert "tensorboard --logdir logs" in capsys.readouterr().out
    (run_directory,) = Path("logs").iterdir()
    assert {"settings.json", "model.zip", "best_model.zip", "buffer.zip"} < {
        path.name for path in run_directory.iterdir()
    }
    resolved = json.loads((run_directory / "settings.json").read_text())["resolved"]
    assert [resolved[key] for key in ("gamma", "links", "learned_atoms", "n_envs")] == [
        0.98,
        "sigmoid, residual",
        False,
        2,
    ]
    steps = [event.step for event in EventAccumulator(str(run_directory)).Reload().Scalars("eval/mean_reward")]
    assert len(steps) >= 20 and steps[-1] == 300
    assert run_cli(f"evaluate {run_directory} --best --episodes 1 --render --video") == 0
    assert "over 1 episodes" in capsys.readouterr().out and b"ftyp" in (run_directory / "video.mp4").read_bytes()[:16]


def test_odds_td_trains_with_task_wrappers(capsys):
    assert (
        run_cli(
            "train --env Pendulum-v1 --action-levels 3 --noise-inputs 2 "
            "--algo odds-td --policy rbf+tiles --steps 30 --episode-cap 5"
        )
        == 0
    )
    assert run_cli(f"evaluate {next(Path('logs').iterdir())}") == 0
    assert "100 were truncated at 5 steps" in capsys.readouterr().out.splitlines()[-1]


def test_run_directory_never_causes_an_import(capsys):
    assert run_cli("train --env custom_env:Custom-v0 --steps 30") == 0
    assert run_cli("evaluate logs/Custom-v0_vpi_1") == 2 and "pass it with --env" in capsys.readouterr().err
    assert run_cli("evaluate logs/Custom-v0_vpi_1 --env custom_env:Custom-v0") == 0


@pytest.mark.parametrize(
    ("command", "expected_fix"),
    [
        ("train --env Cartpole-v1", "CartPole-v1"),
        ("train --env Taxi-v3", "Taxi-v4"),
        ("train --env nowhere:Custom-v0", "Cannot import 'nowhere'"),
        ("compare --env Pendulum-v1 --algo dqn", "dqn needs Discrete actions"),
        ("train --env CartPole-v1 --sed 3", "did you mean --seed"),
        ("train --env CartPole-v1 --steps -5", "from 1 up"),
        ("train --env CartPole-v1 --seed x", "x is not an integer from 0 to"),
        ("train --env CartPole-v1 --set gama=0.9", "did you mean gamma"),
        ("train --env CartPole-v1 --set gamma", "NAME=VALUE"),
        ("train --env CartPole-v1 --set widths=wide", "above 0"),
        ("train --env CartPole-v1 --policy tile", "tiles"),
        ("train --env CartPole-v1 --algo dqn", "odds-td"),
        ("evaluate nowhere", "vpi train"),
        ("train", "add --env"),
        ("train --resume somewhere --seed 3", "remove --seed"),
        ("fit nowhere.npz", "nowhere.npz"),
        ("export nowhere policy.onnx", "vpi train"),
        ("compare --algo rainbow", "dqn, ppo"),
        ("compare --algo vpi:gama=0.5", "did you mean gamma"),
        ("compare --algo dqn:gama=0.5", "gama"),
        ("compare --resume nowhere", "vpi compare"),
    ],
)
def test_usage_error_prints_one_line_with_the_fix(command, expected_fix, capsys):
    assert run_cli(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_fix in line and not Path("logs").exists()


def test_error_in_a_custom_env_keeps_its_traceback_and_saves_the_run():
    with pytest.raises(RuntimeError, match="simulator failed"):
        run_cli("train --env custom_env:Failing-v0 --steps 9000")
    model = VPI.load("logs/Failing-v0_vpi_1/model")
    model.load_replay_buffer("logs/Failing-v0_vpi_1/buffer.zip")
    assert len(model.replay_buffer) == model.num_timesteps == 329 and model.policy.q


def test_signals_save_model_and_buffer_and_concurrent_runs_use_distinct_directories():
    command = [
        sys.executable,
        "-m",
        "vpi_agents",
        "train",
        "--env",
        "custom_env:Custom-v0",
        "--steps",
        "50000",
        "--no-progress",
    ]
    processes = {
        signal_number: subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    run_directories = {
        signal_number: Path(process.stdout.readline().split()[-1]) for signal_number, process in processes.items()
    }
    assert len(set(run_directories.values())) == 2
    for signal_number, process in processes.items():
        while not (run_directories[signal_number] / "best_model.zip").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal_number)
    for signal_number, process in processes.items():
        assert process.wait(60) == 130
        model = VPI.load(run_directories[signal_number] / "model")
        model.load_replay_buffer(run_directories[signal_number] / "buffer.zip")
        assert 0 < len(model.replay_buffer) == model.num_timesteps < 50_000

    total_timesteps = model.num_timesteps + 100
    assert (
        run_cli(f"train --resume {run_directories[signal_number]} --env custom_env:Custom-v0 --steps {total_timesteps}")
        == 0
    )
    model.load_replay_buffer(run_directories[signal_number] / "buffer.zip")
    steps = [event.step for event in EventAccumulator(str(run_directories[signal_number])).Reload().Scalars("time/fps")]
    assert (
        len(model.replay_buffer) == steps[-1] == total_timesteps
        and steps == sorted(steps)
        and steps[0] < total_timesteps - 100
    )


def test_fit_explain_and_export(capsys):
    np.savez("log.npz", **collect_random_transitions(gym.make("CartPole-v1"), 2000))
    assert run_cli("fit log.npz --set feature_names=x,v,angle,spin") == 0
    assert "Verdict: better" in capsys.readouterr().out
    assert run_cli("explain logs/log_vpi_1") == 0 and "angle" in capsys.readouterr().out
    assert Path("logs/log_vpi_1/explanation.png").read_bytes().startswith(b"\x89PNG")
    assert run_cli("export logs/log_vpi_1 policy.onnx") == 0 and Path("policy.onnx").stat().st_size > 1000
    assert run_cli("evaluate logs/log_vpi_1") == 2 and "add --env" in capsys.readouterr().err
    assert run_cli("evaluate logs/log_vpi_1 --env CartPole-v1 --episodes 2") == 0


def test_env_arguments_and_wrappers_are_saved_but_never_imported(capsys):
    task_options = (
        "--env FrozenLake-v1 --env-kwargs is_slippery=False desc=['SFF','HHG'] --wrapper custom_env:wrap_reward"
    )
    assert (
        run_cli(f"train {task_options} --steps 300 --no-progress") == 0 and "mean return 2 " in capsys.readouterr().out
    )
    (run_directory,) = Path("logs").iterdir()
    del sys.modules["custom_env"]
    for command in (f"evaluate {run_directory}", f"train --resume {run_directory} --steps 320"):
        assert run_cli(command) == 2 and "pass them with --wrapper" in capsys.readouterr().err
    assert (
        run_cli(f"explain {run_directory}") == 0
        and "rules earn" not in capsys.readouterr().out
        and "custom_env" not in sys.modules
    )
    for command in (f"evaluate {run_directory}", f"train --resume {run_directory} --steps 320"):
        assert (
            run_cli(f"{command} --wrapper custom_env:wrap_reward") == 0 and "mean return 2 " in capsys.readouterr().out
        )
    assert (
        run_cli(f"explain {run_directory} --wrapper custom_env:wrap_reward") == 0
        and "rules earn 2," in capsys.readouterr().out
    )

    assert (
        run_cli(
            f"compare {task_options} --algo random custom_env:choose_goal_action {run_directory} "
            "--seeds 1 --jobs 1 --logs comparisons"
        )
        == 0
    )
    assert "tied, with a return of 2." in capsys.readouterr().out
    assert run_cli("compare --resume comparisons/compare_1") == 2 and "--wrapper" in capsys.readouterr().err
    assert run_cli("train --env FrozenLake-v1 --env-kwargs slippery=False") == 2
    assert "takes no argument 'slippery'" in capsys.readouterr().err


def test_killed_run_resumes_with_the_transitions_of_its_last_checkpoint(monkeypatch):
    save = VPI.save

    def save_until_killed(model, path, **kwargs):
        if model.num_timesteps == 160 and not Path("killed").exists():
            shutil.copytree("logs", "killed")
        save(model, path, **kwargs)

    monkeypatch.setattr(VPI, "save", save_until_killed)
    assert run_cli("train --env CartPole-v1 --steps 100 --episode-cap 5 --no-progress") == 0
    assert run_cli("train --resume logs/CartPole-v1_vpi_1 --steps 500") == 0
    assert run_cli("train --resume killed/CartPole-v1_vpi_1 --steps 200") == 0
    resumed, uninterrupted = (VPI.load(f"{logs}/CartPole-v1_vpi_1/model").experience() for logs in ("killed", "logs"))
    assert len(resumed) == 200
    np.testing.assert_array_equal(resumed.observations[:140], uninterrupted.observations[:140])


def test_killed_run_in_format_3_resumes_with_its_incremental_transitions():
    assert run_cli("train --env CartPole-v1 --steps 100 --episode-cap 5 --no-progress") == 0
    run_directory = Path("logs/CartPole-v1_vpi_1")
    transitions = read_buffer(run_directory / "buffer.zip").transitions
    buffer_slices = {"buffer": (0, 60, "new"), "new_rows/000001": (60, 100, "new"), "new_rows/000002": (0, 30, "stale")}
    for name, (start, end, checkpoint_id) in buffer_slices.items():
        write_buffer(
            run_directory / f"{name}.zip",
            BufferRecord(transitions.take(np.arange(start, end)), checkpoint_id=checkpoint_id),
        )
    assert run_cli(f"train --resume {run_directory} --steps 110") == 0
    resumed = VPI.load(run_directory / "model").experience()
    assert len(resumed) == 110
    np.testing.assert_array_equal(resumed.observations[:100], transitions.observations)


def test_fit_on_csv_writes_a_report_and_explains_one_observation(capsys):
    rng = np.random.default_rng(0)
    level, mode = rng.random(600).round(3), rng.choice(["<b>idle</b>", "$pump$"], 600)
    table = {"level": level, "mode": mode, "cost": np.where(mode == "$pump$", 0.5, level)}
    pd.DataFrame(table).to_csv("log.csv", sep=";", decimal=",", index=False)
    assert run_cli("fit log.csv") == 2 and "name it with action=" in capsys.readouterr().err
    assert run_cli("fit log.csv --action mode --ends every-row") == 0
    assert {"Read", "600", "better."} < set(capsys.readouterr().out.split())
    page = Path("logs/log_vpi_1/report.html").read_text()
    assert "Verdict: better" in page and page.count("data:image/png") == 2 and "<b>" not in page
    assert (
        run_cli("explain logs/log_vpi_1 --observation level=0.9") == 0 and "chooses $pump$" in capsys.readouterr().out
    )


def test_small_dataset_returns_an_unproved_policy_only_on_request():
    np.savez("log.npz", **collect_random_transitions(gym.make("CartPole-v1"), 100))
    assert run_cli("fit log.npz") == run_cli("fit log.npz --allow-unproved") == 0
    assert [VPI.load(f"logs/log_vpi_{run_number}/model").fit_report.verdict for run_number in (1, 2)] == [
        "kept",
        "unproved",
    ]


def test_resuming_a_fit_reports_the_cause_and_the_fix(capsys):
    np.savez("log.npz", **collect_random_transitions(gym.make("CartPole-v1"), 100))
    assert run_cli("fit log.npz --env CartPole-v1") == 0
    assert run_cli("train --resume logs/log_vpi_1") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "written by `vpi fit`" in line and "learn()" in line and "restore" not in line


def test_version_option_prints_the_package_version(capsys):
    assert run_cli("--version") == 0
    assert capsys.readouterr().out == f"vpi {__version__}\n"


def test_export_error_names_the_supported_format(capsys):
    assert run_cli("export run policy.c") == 2 and "ONNX is the only format" in capsys.readouterr().err
