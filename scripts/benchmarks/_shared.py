"""Training, timing and table output that the benchmarks share."""

import math
import time
from pathlib import Path

import numpy as np

from vpi_agents import VPI
from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, run_benchmark
from vpi_agents.experiments.summary import summarize_runs

CLASSIC_ENV_IDS = ("CartPole-v1", "MountainCar-v0", "Acrobot-v1")
IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "images"


def measure_algorithm(task, algorithm, seed_count, timesteps, stop_when_solved=False):
    """Return the `Summary` of `algorithm` on `task`, timed as in `vpi compare`."""
    config = BenchmarkConfig(agent_timesteps=timesteps)
    runs = [BenchmarkRun(task, algorithm, seed, config) for seed in range(seed_count)]
    outcomes = [(run, run_benchmark(run, stop_when_solved)) for run in runs]
    for _, result in outcomes:
        if "error" in result:
            raise RuntimeError(result["traceback"])
    return summarize_runs(outcomes)[0]


def measure_final_returns(task, timesteps, **settings):
    """Return the mean return of VPI's final policy, for each of 5 seeds."""
    models = (VPI("RbfPolicy", task.make(), seed=seed, **settings).learn(timesteps) for seed in range(5))
    return [Evaluator(task.make).run_episodes(model, range(10**6, 10**6 + 40)).returns.mean() for model in models]


def format_steps_to_solve(summary):
    return f"{summary.steps_to_solve:,.0f}" if math.isfinite(summary.steps_to_solve) else "unsolved"


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def measure_wall_time(function, repeats=5):
    """Return the median wall time of `function()`, in seconds."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))
