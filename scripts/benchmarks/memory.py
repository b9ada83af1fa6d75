"""VPI with memory, compared with RecurrentPPO and a frame-stacked PPO. Arguments select sections."""

import sys
from functools import partial
from importlib import resources

import gymnasium as gym
import numpy as np
import torch
import yaml
from _shared import format_steps_to_solve, measure_algorithm, print_header, print_row
from _suite_tasks import CASES, MEMORY
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, Entrant, run_benchmark
from vpi_agents.experiments.tasks import Task
from vpi_agents.experiments.timed_evaluation import TimedEvalCallback

ZOO_ENTRIES = {
    "blind-cartpole": "CartPoleNoVel-v1",
    "blind-mountain-car": "MountainCarNoVel-v0",
    "blind-pendulum": "PendulumNoVel-v1",
    "reactor": "PendulumNoVel-v1",  # the nearest that the Zoo has
}
RECURRENT_STEPS = 20_000
STACKED_STEPS = 80_000
STACKED_FRAME_COUNT = 4


def run_fully_observed_benchmark():
    print_header("Task", "Steps without memory", "With memory")
    for name in ("cartpole", "mountain-car", "box-pendulum"):
        algorithms = [Entrant("vpi", {"memory": memory}) for memory in (False, True)]
        print_row(
            name,
            *(
                format_steps_to_solve(measure_algorithm(CASES[name].task, algorithm, 10, 10_000, stop_when_solved=True))
                for algorithm in algorithms
            ),
        )


def train_recurrent_ppo(name, seed):
    zoo_file = resources.files("rl_zoo3").joinpath("hyperparams/ppo_lstm.yml")
    settings = yaml.safe_load(zoo_file.read_text())[ZOO_ENTRIES[name]]
    task, total_timesteps = MEMORY[name].task, int(settings.pop("n_timesteps"))
    del settings["normalize"]
    env = VecNormalize(make_vec_env(task.make, settings.pop("n_envs"), seed), gamma=settings["gamma"])
    for key, value in settings.items():
        if str(value).startswith("lin_"):
            settings[key] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    settings["policy_kwargs"] = eval(settings.get("policy_kwargs", "None"), {"nn": torch.nn})  # as the Zoo reads it
    callback = TimedEvalCallback(Evaluator(task.make), task.threshold, seed, RECURRENT_STEPS, stop_when_solved=True)
    return vars(
        callback.train_and_evaluate(RecurrentPPO(env=env, seed=seed, device="cpu", **settings), total_timesteps)
    )


def train_frame_stacked_ppo(name, seed):
    """Train PPO on stacked frames, with the Zoo's hyperparameters for the underlying env."""
    task = MEMORY[name].task
    wrappers = [*task.wrappers, partial(gym.wrappers.FrameStackObservation, stack_size=STACKED_FRAME_COUNT)]
    stacked_task = Task(task.env, threshold=task.threshold, wrappers=wrappers)
    return run_benchmark(
        BenchmarkRun(
            stacked_task, Entrant("ppo"), seed, BenchmarkConfig(timesteps=STACKED_STEPS, stop_when_solved=True)
        )
    )


def run_baselines_benchmark(seed_count=1):
    torch.set_num_threads(1)
    print_header("Task", "Algorithm", "Steps to solve", "CPU s", "Last return")
    for name in MEMORY:
        for label, train in (
            ("RecurrentPPO", train_recurrent_ppo),
            (f"PPO on {STACKED_FRAME_COUNT} frames", train_frame_stacked_ppo),
        ):
            results = [train(name, seed) for seed in range(seed_count)]
            steps_to_solve = np.median([result["steps_to_solve"] or np.inf for result in results])
            seconds, final_return = (
                np.median([result[key] for result in results]) for key in ("cpu_seconds", "final_return")
            )
            print_row(
                name,
                label,
                f"{steps_to_solve:,.0f}" if steps_to_solve < np.inf else f"over {results[0]['steps']:,}",
                seconds,
                final_return,
            )


SECTIONS = {"nothing_hidden": run_fully_observed_benchmark, "baselines": run_baselines_benchmark}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
