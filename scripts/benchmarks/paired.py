"""Compares configurations with a reference on all tuning tasks, seed by seed.

A run's score is its mean return at half and at all of a short budget, from 0 for a random policy to 1 for the target.
A configuration is written as in `vpi compare`. Names in capitals are constants of hyperparameters.py, as in
vpi:PRIORITIZED_FRACTION=0. A constant that is a setting's default is rejected: change the setting.
"""

import argparse
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import numpy as np
from _shared import print_header, print_row
from _suite_tasks import CASES, PUBLISHED_TUNING
from joblib import Parallel, delayed

from vpi_agents.agents import AGENTS
from vpi_agents.cli.values import parse_positive_integer, parse_seed, parse_variant
from vpi_agents.evaluation import Evaluator, RandomPolicy
from vpi_agents.learners import hyperparameters

FIRST_SEED = 100  # defaults are chosen by these runs, so reports use other seeds
FIRST_EVALUATION_SEED = 10**6
EPISODE_COUNT = 16
DEEPMIND_EPISODE_COUNT = 4

# Each budget ends while the defaults still improve, where a difference shows most.
BUDGETS = {
    "cartpole": 1_200,
    "mountain-car": 2_000,
    "acrobot": 500,
    "lunar-lander": 14_000,
    "frozen-lake": 6_000,
    "taxi": 12_000,
    "battery": 4_000,
    "thermostat": 3_000,
    "inventory-box": 4_000,
    "goal-noise": 4_000,
    "catch": 1_500,
    "umbrella": 2_000,
    "deep-sea-10": 1_000,
    "minigrid-empty": 2_000,
    "minigrid-door-key": 8_000,
    "mountain-car-continuous": 3_000,
    "inverted-pendulum": 1_500,
    "breakout": 8_000,
    "dispatch-8": 8_000,
    "dispatch-16": 8_000,
    "box-pendulum": 1_000,
    "box-inverted-pendulum": 1_200,
    "box-mountain-car": 5_000,
    "box-thermostat": 3_000,
    "box-double-pendulum": 5_000,
    "box-reacher": 10_000,
    "box-lunar-lander": 12_000,
} | dict.fromkeys(PUBLISHED_TUNING, 12_000)


@cache
def get_evaluator(name):
    return Evaluator(CASES[name].task.make_evaluation_env, pool_size=DEEPMIND_EPISODE_COUNT)


def compute_mean_return(name, policy):
    episode_count = DEEPMIND_EPISODE_COUNT if name in PUBLISHED_TUNING else EPISODE_COUNT
    return (
        get_evaluator(name)
        .run_episodes(policy, range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + episode_count))
        .returns.mean()
    )


@cache
def compute_random_return(name):
    with CASES[name].task.make() as env:
        env.action_space.seed(0)
        return compute_mean_return(name, RandomPolicy(env.action_space))


def parse_configuration(configuration):
    """Return the algorithm and its overrides. Raise ValueError for a constant whose patch would have no effect."""
    algo, overrides = parse_variant(configuration, AGENTS)
    if algo not in AGENTS:
        raise ValueError(f"Unknown algorithm in {configuration}: use {' or '.join(AGENTS)}.")
    for constant in filter(str.isupper, overrides):
        setting = constant.lower()
        is_setting = setting in AGENTS[algo]("rbf", None).settings
        if not hasattr(hyperparameters, constant):
            fix = f"use the setting, as in {algo}:{setting}=..." if is_setting else "see learners/hyperparameters.py."
            raise ValueError(f"{constant} is not a constant that can be patched: {fix}")
    return algo, overrides


def train_and_evaluate(configuration, name, timesteps, run_seed):
    """Return the mean returns after half of `timesteps`, and after all."""
    algo, overrides = parse_configuration(configuration)
    with ExitStack() as patches:
        for constant in filter(str.isupper, list(overrides)):
            patches.enter_context(patch.object(hyperparameters, constant, overrides.pop(constant)))
        model = AGENTS[algo](overrides.pop("policy", "rbf"), CASES[name].task.make(), seed=run_seed, **overrides)
        return [compute_mean_return(name, model.learn(timesteps // 2, reset_num_timesteps=False)) for _ in range(2)]


def normalize_returns(name, returns):
    """Return the mean normalized score of `returns`, clipped to [0, 1.1] so that no run can outweigh a task."""
    random_return = compute_random_return(name)
    return float(np.clip((np.array(returns) - random_return) / (CASES[name].target - random_return), 0, 1.1).mean())


def measure_scores(configuration, names, seeds, jobs):
    """Return the normalized scores (tasks, seeds) of `configuration`."""
    runs = [(name, run_seed) for name in names for run_seed in seeds]
    results = Parallel(jobs)(
        delayed(train_and_evaluate)(configuration, name, BUDGETS[name], run_seed) for name, run_seed in runs
    )
    return np.reshape(
        [normalize_returns(name, returns) for (name, _), returns in zip(runs, results, strict=True)], (len(names), -1)
    )


def compute_paired_difference(scores, reference):
    """Return the mean of `scores` - `reference` (tasks, seeds), and its standard error over seeds with tasks fixed."""
    differences = scores - reference
    return differences.mean(), np.sqrt(differences.var(axis=1, ddof=1).mean() / differences.size)


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark paired", description=__doc__)
    parser.add_argument("reference", help="such as vpi")
    parser.add_argument("others", nargs="+", metavar="other", help="such as vpi:learned_atoms=False or odds-td")
    parser.add_argument("--tasks", nargs="+", choices=BUDGETS, default=list(BUDGETS), metavar="TASK")
    parser.add_argument("--seeds", type=parse_positive_integer, default=3, metavar="N", help="at least 2 (default 3)")
    parser.add_argument("--first-seed", type=parse_seed, default=FIRST_SEED, metavar="SEED")
    parser.add_argument(
        "--jobs", type=parse_positive_integer, default=-1, metavar="N", help="runs at once (default: one a core)"
    )
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a standard error needs --seeds 2 or more")
    try:
        for configuration in [options.reference, *options.others]:
            parse_configuration(configuration)
    except ValueError as error:
        parser.error(str(error))
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    reference = measure_scores(options.reference, options.tasks, seeds, options.jobs)
    for other in options.others:
        scores = measure_scores(other, options.tasks, seeds, options.jobs)
        print_header("Task", options.reference, other, "Difference")
        for name, task_scores, task_reference_scores in zip(options.tasks, scores, reference, strict=True):
            print_row(
                name,
                f"{task_reference_scores.mean():.2f}",
                f"{task_scores.mean():.2f}",
                f"{task_scores.mean() - task_reference_scores.mean():+.2f}",
            )
        print_row(
            "All",
            f"{reference.mean():.3f}",
            f"{scores.mean():.3f}",
            "{:+.3f} ± {:.3f}".format(*compute_paired_difference(scores, reference)),
        )


if __name__ == "__main__":
    main()
