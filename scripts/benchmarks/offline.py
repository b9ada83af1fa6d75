"""`fit` on offline datasets, checked against true returns. Datasets and d3rlpy's results are cached in logs/offline."""

import argparse
import json
import pickle
import subprocess
import time
import venv
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from _datasets import (
    CONTROLLERS,
    OTHER_ACTION_CONTROLLERS,
    PolicyReturns,
    collect_dqn_transitions,
    collect_random_transitions,
    collect_transitions,
    evaluate_policy,
    make_epsilon_greedy_policy,
    make_greedy_policy,
)
from _shared import print_header, print_row
from threadpoolctl import threadpool_limits

from vpi_agents.agents import AGENTS
from vpi_agents.policy.fit_report import NO_POLICY, FitReport

ROOT = Path(__file__).parents[2]
CACHE_DIRECTORY = ROOT / "logs" / "offline"
ALL_CONTROLLERS = CONTROLLERS | OTHER_ACTION_CONTROLLERS
EPSILONS = (0.1, 0.5)  # verdicts.py also samples datasets with epsilon 0
CONTROLLER_TRANSITION_COUNT = 10_000
EXPLORATORY_TRANSITION_COUNT = 20_000
EXPLORATORY_DATASETS = [("Acrobot-v1", "random"), ("MountainCar-v0", "random"), ("Pendulum-v1", "random")]
EXPLORATORY_DATASETS += [("CartPole-v1", "random"), ("CartPole-v1", "dqn")]
HARM_THRESHOLD = 0.05  # as a fraction of the behaviour policy's gain over a random policy


def load_or_compute(name, compute):
    path = CACHE_DIRECTORY / f"{name}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def make_behaviour_policy(name, epsilon, seed, action_seed):
    controller = ALL_CONTROLLERS[name]
    return make_epsilon_greedy_policy(
        controller.make_policy(controller.make_env(), seed), epsilon, controller, action_seed
    )


def load_controller_dataset(name, epsilon, seed):
    controller = ALL_CONTROLLERS[name]
    return load_or_compute(
        f"{name}_{epsilon}_{seed}",
        lambda: collect_transitions(
            controller.make_env(),
            make_behaviour_policy(name, epsilon, seed, seed),
            CONTROLLER_TRANSITION_COUNT,
            seed,
            controller.with_masks,
        ),
    )


def evaluate_behaviour_policy(name, epsilon, seed):
    """Return the behaviour policy's `PolicyReturns`. Only a trained agent's depend on `seed`."""
    seed = seed if "agent" in name and epsilon < 1 else 0
    return load_or_compute(
        f"returns_{name}_{epsilon}_{seed}",
        lambda: evaluate_policy(ALL_CONTROLLERS[name].make_env, make_behaviour_policy(name, epsilon, seed, 1)),
    )


def load_exploratory_dataset(env_id, collector_name, seed):
    collect = {"random": collect_random_transitions, "dqn": collect_dqn_transitions}[collector_name]
    return load_or_compute(
        f"{env_id}_{collector_name}_{seed}", lambda: collect(env_id, seed, EXPLORATORY_TRANSITION_COUNT)
    )


class FitResult(NamedTuple):
    report: FitReport
    seconds: float
    policy_returns: PolicyReturns


def fit_and_evaluate(algo, make_env, data, seed, behaviour_policy=None, **options):
    """Fit on `data`, and return a `FitResult`.

    behaviour_policy: acts if the model has no policy. The default is uniformly random.
    """
    env = make_env()
    env.action_space.seed(seed)
    behaviour_policy = behaviour_policy or (lambda observations, _: [env.action_space.sample() for _ in observations])
    model = AGENTS[algo]("rbf", None, observation_space=env.observation_space, action_space=env.action_space, seed=seed)
    start_time = time.process_time()
    model.fit(data)
    seconds = time.process_time() - start_time
    has_policy = model.fit_report.chosen != NO_POLICY
    act = (lambda observations, _: make_greedy_policy(model)(observations)) if has_policy else behaviour_policy
    return FitResult(model.fit_report, seconds, evaluate_policy(make_env, act, **options))


def check_fit_report(algo, name, epsilon, seed):
    """Fit once, and return the true returns and whether the report's verdict and interval were correct."""
    report, seconds, policy_returns = fit_and_evaluate(
        algo,
        ALL_CONTROLLERS[name].make_env,
        load_controller_dataset(name, epsilon, seed),
        seed,
        make_behaviour_policy(name, epsilon, seed, 1),
    )
    behaviour_returns = evaluate_behaviour_policy(name, epsilon, seed)
    random_returns = evaluate_behaviour_policy(name, 1.0, seed)
    return_drop = behaviour_returns.episode_return - policy_returns.episode_return
    return_gap = behaviour_returns.episode_return - random_returns.episode_return
    value_gap = behaviour_returns.value - random_returns.value
    gain = policy_returns.value - behaviour_returns.value
    return {
        "logged": behaviour_returns.episode_return,
        "return": policy_returns.episode_return,
        "harm": return_drop >= HARM_THRESHOLD * return_gap,
        "better": report.verdict == "better",
        "wrong": report.verdict == "better" and gain <= 0,
        "covers": report.gain.low <= gain <= report.gain.high,
        "value_error": abs(report.logged_value - behaviour_returns.value) / value_gap,
        "seconds": seconds,
    }


def run_controllers_benchmark(algo, seeds, names=CONTROLLERS):
    print_header(
        "Log", "Random actions", "Logged return", "Median return", "Worst", "Harm", "Better", "Covers", "CPU s"
    )
    all_fits = []
    for name in names:
        for epsilon in EPSILONS:
            fits = [check_fit_report(algo, name, epsilon, seed) for seed in seeds]
            all_fits += fits
            metrics = {key: np.array([result[key] for result in fits]) for key in fits[0]}
            returns = (
                f"{value:.4g}"
                for value in (np.median(metrics["logged"]), np.median(metrics["return"]), metrics["return"].min())
            )
            counts = (f"{metrics[key].sum()}/{len(fits)}" for key in ("harm", "better", "covers"))
            print_row(name, f"{epsilon:.0%}", *returns, *counts, float(np.median(metrics["seconds"])))
    metrics = {key: np.array([result[key] for result in all_fits]) for key in all_fits[0]}
    print(
        f"\n{algo}, {len(all_fits)} fits: {metrics['harm'].sum()} did harm, "
        f"{metrics['wrong'].sum()} of {metrics['better'].sum()} called better were not, "
        f"and {metrics['covers'].sum()} intervals cover the gain. The logged value is within 10% "
        f"in {np.sum(metrics['value_error'] <= 0.1)}, and off by {metrics['value_error'].max():.0%} at most."
    )


def run_other_actions_benchmark(algo, seeds):
    run_controllers_benchmark(algo, seeds, OTHER_ACTION_CONTROLLERS)


def run_exploratory_datasets_benchmark(algo, seeds):
    print_header("Task", "Logged by", "Median return", "Worst", "Better", "CPU s")
    for env_id, collector_name in EXPLORATORY_DATASETS:
        fits = [
            fit_and_evaluate(
                algo, partial(gym.make, env_id), load_exploratory_dataset(env_id, collector_name, seed), seed, horizon=0
            )
            for seed in seeds
        ]
        returns = [result.policy_returns.episode_return for result in fits]
        better_count = sum(result.report.verdict == "better" for result in fits)
        seconds = float(np.median([result.seconds for result in fits]))
        print_row(
            env_id,
            collector_name,
            f"{np.median(returns):.4g}",
            f"{min(returns):.4g}",
            f"{better_count}/{len(fits)}",
            seconds,
        )


def run_d3rlpy(name, env_id, data, algo):
    python = CACHE_DIRECTORY / "venv/bin/python"
    if not python.exists():
        venv.create(CACHE_DIRECTORY / "venv", with_pip=True)
        for packages in ([f"torch=={torch.__version__}", "d3rlpy==2.8.1"], ["--no-deps", ROOT]):
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    path = CACHE_DIRECTORY / f"{name}.npz"
    np.savez(path, **data.get_columns())
    output = subprocess.check_output(
        [python, Path(__file__).with_name("_d3rlpy_peer.py"), path, env_id, algo], text=True
    )
    return json.loads(output.splitlines()[-1])


def run_d3rlpy_benchmark(algo, seeds):
    """Compare with d3rlpy's BC, BCQ and CQL, on the first of `seeds` only."""
    print_header("Return (CPU s)", algo, "BC", "BCQ", "CQL")
    datasets = {
        f"{name}, 10% random": (controller.make_env().spec.id, load_controller_dataset(name, 0.1, seeds[0]))
        for name, controller in CONTROLLERS.items()
        if "cartpole" not in name
    }
    for env_id, collector_name in (EXPLORATORY_DATASETS[0], EXPLORATORY_DATASETS[1], EXPLORATORY_DATASETS[-1]):
        datasets[f"{env_id}, {collector_name}"] = env_id, load_exploratory_dataset(env_id, collector_name, seeds[0])
    for name, (env_id, data) in datasets.items():
        agent_result = fit_and_evaluate(algo, partial(gym.make, env_id), data, seeds[0], horizon=0)
        d3rlpy_results = [
            load_or_compute(f"{name}_{seeds[0]}_{baseline}", partial(run_d3rlpy, name, env_id, data, baseline))
            for baseline in ("bc", "bcq", "cql")
        ]
        cells = [
            (agent_result.policy_returns.episode_return, agent_result.seconds),
            *(result.values() for result in d3rlpy_results),
        ]
        print_row(name, *(f"{mean_return:.4g} ({seconds:.2g})" for mean_return, seconds in cells))


SECTIONS = {
    "controllers": run_controllers_benchmark,
    "other_actions": run_other_actions_benchmark,
    "plays": run_exploratory_datasets_benchmark,
    "peers": run_d3rlpy_benchmark,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark offline", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--algo", choices=AGENTS, default="vpi")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    threadpool_limits(1)
    # A first fit keeps imports out of the timings.
    fit_and_evaluate(
        options.algo, partial(gym.make, "CartPole-v1"), collect_random_transitions("CartPole-v1", 0, 300), 0, horizon=0
    )
    for section in options.sections or SECTIONS:
        SECTIONS[section](options.algo, range(options.first_seed, options.first_seed + options.seeds))
