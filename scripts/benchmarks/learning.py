"""Steps to solve, and whether the final policy still solves, with default settings. Arguments select sections."""

import sys
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
from _shared import (
    CLASSIC_ENV_IDS,
    format_steps_to_solve,
    measure_algorithm,
    measure_final_returns,
    print_header,
    print_row,
)
from _suite_tasks import CASES, REWRITTEN

from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.race import Entrant
from vpi_agents.experiments.tasks import Task


def print_results_table(cases, budget, seed_count=10, check_final_policy=True):
    print_header(
        "Agent",
        "Dictionary",
        "Task",
        "Solved",
        "Steps",
        "CPU s",
        *[f"Holds at {budget:,}", "Training return"] * check_final_policy,
    )
    for algo, policy, task in cases:
        summary = measure_algorithm(
            task, Entrant(algo, {"policy": policy}), seed_count, budget, stop_when_solved=not check_final_policy
        )
        final_cells = [
            f"{summary.final_solved_count}/{seed_count}",
            summary.compute_median("last_training_return"),
        ] * check_final_policy
        print_row(
            algo,
            policy,
            task.name,
            f"{summary.solved_count}/{seed_count}",
            format_steps_to_solve(summary),
            summary.seconds_to_solve,
            *final_cells,
        )


def run_classic_benchmark():
    for algo, seed_count in (("vpi", 20), ("odds-td", 10)):
        print_results_table(
            [(algo, "rbf", Task(env)) for env in CLASSIC_ENV_IDS], 15_000, seed_count, check_final_policy=False
        )


def run_stability_benchmark():
    print_results_table([("vpi", "rbf", Task(env)) for env in CLASSIC_ENV_IDS[:2]], 10_000, seed_count=20)


def run_rewritten_benchmark():
    originals = [CASES[name] for name in ("box-pendulum", "box-inverted-pendulum", "thermostat")]
    print_results_table(
        [("vpi", "rbf", case.task) for case in (*originals, *REWRITTEN.values())],
        10_000,
        seed_count=3,
        check_final_policy=False,
    )


def run_lander_benchmark():
    print_results_table([("vpi", "rbf", Task("LunarLander-v3"))], 100_000, seed_count=20, check_final_policy=False)


def run_dictionaries_benchmark():
    policies = ("tiles", "wavelets")
    print_results_table(
        [("vpi", policy, Task(env)) for policy in policies for env in CLASSIC_ENV_IDS[:2]],
        15_000,
        seed_count=20,
        check_final_policy=False,
    )
    other_pairs = [("vpi", "fourier"), ("vpi", "rbf+tiles+wavelets"), *(("odds-td", policy) for policy in policies)]
    print_results_table(
        [(*pair, Task(env)) for pair in other_pairs for env in CLASSIC_ENV_IDS[:2]], 15_000, check_final_policy=False
    )


def make_shuffled_noisy_task(env_id):
    """Return a task with 100 noise features, and with all features permuted and scaled by 1e-3 to 1e3."""

    def make_env():
        env, rng = Task(env_id, 100).make(), np.random.default_rng(0)
        permutation = rng.permutation(env.observation_space.shape[0])
        scales = 10 ** rng.uniform(-3, 3, len(permutation))
        space = gym.spaces.Box(-np.inf, np.inf, permutation.shape, np.float64)
        return gym.wrappers.TransformObservation(env, lambda observation: observation[permutation] * scales, space)

    return Task(make_env, label=f"{env_id}+100noise, shuffled and rescaled")


def run_noise_benchmark():
    cases = [
        ("vpi", "rbf", task)
        for env in CLASSIC_ENV_IDS
        for task in (make_shuffled_noisy_task(env), Task(env, 20, 0.9), Task(env, 1000))
    ]
    cases += [("vpi", policy, Task(env, 20)) for policy in ("tiles", "wavelets") for env in CLASSIC_ENV_IDS[:2]]
    print_results_table(
        cases + [("odds-td", "rbf", make_shuffled_noisy_task(env)) for env in CLASSIC_ENV_IDS[:2]],
        15_000,
        check_final_policy=False,
    )


def make_modified_task(env_id, label, wrap=lambda env: env, **constants):
    def make_env():
        env = gym.make(env_id)
        vars(env.unwrapped).update(constants)
        return wrap(env)

    return Task(make_env, label=f"{env_id}, {label}")


def add_action_noise(env):
    def sample_action(action):
        return env.np_random.integers(env.action_space.n) if env.np_random.random() < 0.1 else action

    return gym.wrappers.TransformAction(env, sample_action, env.action_space)


def add_sensor_noise(env):
    noise_std = np.float32([0.01, 0.05, 0.005, 0.05])
    return gym.wrappers.TransformObservation(
        env, lambda observation: observation + noise_std * env.np_random.standard_normal(4, "f"), None
    )


def run_other_tasks_benchmark():
    """Tasks on which no default was tuned."""
    tasks = [
        make_modified_task(
            "CartPole-v1", "pole twice as long, force 6", length=1.0, polemass_length=0.1, force_mag=6.0
        ),
        make_modified_task("CartPole-v1", "10% of actions slip", add_action_noise),
        make_modified_task("CartPole-v1", "noisy sensors", add_sensor_noise),
        make_modified_task("MountainCar-v0", "10% of actions slip", add_action_noise),
        make_modified_task("MountainCar-v0", "engine 20% weaker", force=0.0008),
        make_modified_task(
            "MountainCar-v0",
            "rewards times 1,000",
            lambda env: gym.wrappers.TransformReward(env, lambda reward: 1e3 * reward),
        ),
        make_modified_task("Acrobot-v1", "second link 50% heavier", LINK_MASS_2=1.5),
        Task("vpi_envs/PuddleWorld-v0"),
    ]
    print_header("Task", "Median return at 10,000 steps", "Worst of 5 seeds")
    for task in tasks:
        returns = measure_final_returns(task, 10_000)
        print_row(task.name, f"{np.median(returns):,.0f}", f"{min(returns):,.0f}")


def run_continuous_benchmark():
    print_results_table([("vpi", "rbf", Task("Pendulum-v1", 20, threshold=-200))], 10_000, check_final_policy=False)
    tasks = [Task("Pendulum-v1", threshold=-200), Task("InvertedPendulum-v5")]
    print_results_table([("odds-td", "rbf", task) for task in tasks], 10_000, check_final_policy=False)


def run_components_benchmark():
    """Seven heaters, uncoupled and with half of each one's heat going to the next room."""
    print_header("Actions", "Coupling", "Median return", "Worst of 5 seeds", "A rule for each room")
    for declared, coupling in product(("multidiscrete", "box"), (0, 0.5)):
        task = Task(partial(gym.make, "vpi_envs/Heaters-v0", declared=declared, coupling=coupling))
        returns = measure_final_returns(task, 10_000)
        rule_return = (
            Evaluator(task.make).run_episodes(task.make().unwrapped.rule, range(10**6, 10**6 + 40)).returns.mean()
        )
        print_row(declared, coupling, float(np.median(returns)), float(min(returns)), float(rule_return))


SECTIONS = {
    "classic": run_classic_benchmark,
    "holding": run_stability_benchmark,
    "rewritten": run_rewritten_benchmark,
    "lander": run_lander_benchmark,
    "dictionaries": run_dictionaries_benchmark,
    "noise": run_noise_benchmark,
    "other_tasks": run_other_tasks_benchmark,
    "continuous": run_continuous_benchmark,
    "components": run_components_benchmark,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
