"""One configuration on DeepMind Control, compared with the published means and with the CPU time of SB3's SAC."""

import argparse
import resource
import time

import numpy as np
import torch
from _shared import print_header, print_row
from _suite_tasks import DEEPMIND, PUBLISHED_HELD_OUT, PUBLISHED_TUNING
from joblib import Parallel, delayed
from stable_baselines3 import SAC

from vpi_agents.agents import AGENTS
from vpi_agents.cli.values import parse_positive_integer, parse_seed, parse_variant
from vpi_agents.evaluation import Evaluator

FIRST_EVALUATION_SEED = 10**6
SAC_STEPS = 500  # its cost per step is constant throughout a run
GROUPS = {"tuning": PUBLISHED_TUNING, "held-out": PUBLISHED_HELD_OUT}


def measure_cpu_ms_per_step(model, steps):
    start_time = time.process_time()
    model.learn(steps)
    return 1e3 * (time.process_time() - start_time) / steps


def run_task(configuration, name, run_seed):
    """Return the final policy's mean return, the CPU ms per step of the agent and of SAC, and the worker's peak MB."""
    torch.set_num_threads(1)
    case = DEEPMIND[name]
    algo, settings = parse_variant(configuration, AGENTS)
    model = AGENTS[algo](settings.pop("policy", "rbf"), case.task.make(), seed=run_seed, **settings)
    agent_ms = measure_cpu_ms_per_step(model, case.budget)
    sac_ms = measure_cpu_ms_per_step(SAC("MlpPolicy", case.task.make(), learning_starts=0, seed=run_seed), SAC_STEPS)
    episodes = Evaluator(case.task.make, pool_size=1).run_episodes(
        model, range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + case.episodes)
    )
    return episodes.returns.mean(), agent_ms, sac_ms, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark deepmind", description=__doc__)
    parser.add_argument("--algo", default="vpi", help="as in vpi compare (default vpi)")
    parser.add_argument("--group", choices=GROUPS, help="default: both. Never tune on the held-out tasks.")
    parser.add_argument("--seeds", type=parse_positive_integer, default=3, metavar="N", help="default 3")
    parser.add_argument("--first-seed", type=parse_seed, default=0, metavar="SEED", help="default 0")
    parser.add_argument(
        "--jobs", type=parse_positive_integer, default=-1, metavar="N", help="runs at once (default: one a core)"
    )
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for group in [options.group] if options.group else GROUPS:
        published = GROUPS[group]
        runs = Parallel(options.jobs)(
            delayed(run_task)(options.algo, name, run_seed) for name in published for run_seed in seeds
        )
        results = np.reshape(runs, (len(published), len(seeds), -1))
        table = np.c_[results[:, :, 0].mean(axis=1), list(published.values()), results[:, :, 1:3].mean(axis=1)]
        print_header(f"Task, {group}", options.algo, "SAC", "DreamerV3", "TD-MPC2", "CPU ms a step", "SB3's SAC")
        for name, values in zip([*published, "Mean"], [*table, table.mean(axis=0)], strict=True):
            print_row(name, *(f"{score:.0f}" for score in values[:4]), *map(float, values[4:]))
        print(f"\nPeak memory: {results[:, :, 3].max():,.0f} MB.", flush=True)


if __name__ == "__main__":
    main()
