"""SBX (SB3 on JAX) with the Zoo's hyperparameters, timed as in `vpi compare`. It needs `.venv/bin/pip install sbx-rl`.

Arguments select algorithms.
"""

import sys

from _shared import format_steps_to_solve, measure_algorithm, print_header, print_row

from vpi_agents.experiments.baselines import BASELINES
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, Entrant, run_benchmark
from vpi_agents.experiments.summary import summarize_runs
from vpi_agents.experiments.tasks import Task

CASES = [
    (Task("CartPole-v1"), "ppo"),
    (Task("CartPole-v1"), "dqn"),
    (Task("Acrobot-v1"), "ppo"),
    (Task("Pendulum-v1", threshold=-200), "sac"),
]
SEED_COUNT = 3

if __name__ == "__main__":
    print_header("Task", "Algorithm", "Solved", "Steps", "CPU s")
    for task, algo in CASES:
        if sys.argv[1:] and algo not in sys.argv[1:]:
            continue
        for module in ("sbx", "stable_baselines3") if algo == "ppo" else ("sbx",):
            BASELINES[algo] = BASELINES[algo]._replace(module=module)
            runs = [
                BenchmarkRun(task, Entrant(algo), seed, BenchmarkConfig(stop_when_solved=True))
                for seed in range(SEED_COUNT)
            ]
            outcomes = [(run, run_benchmark(run)) for run in runs]
            for _, result in outcomes:
                if "error" in result:
                    raise RuntimeError(result["traceback"])
            (summary,) = summarize_runs(outcomes)
            print_row(
                task.name,
                f"{module} {algo}",
                f"{summary.solved_count}/{SEED_COUNT}",
                format_steps_to_solve(summary),
                summary.seconds_to_solve,
            )
        if algo != "dqn":
            summary = measure_algorithm(task, Entrant("vpi"), 20, 10_000, stop_when_solved=True)
            print_row(
                task.name, "vpi", f"{summary.solved_count}/20", format_steps_to_solve(summary), summary.seconds_to_solve
            )
