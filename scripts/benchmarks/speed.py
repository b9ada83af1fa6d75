"""Time and memory, compared with the fastest alternative. Arguments select sections."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from _shared import CLASSIC_ENV_IDS, measure_wall_time, print_header, print_row
from _suite_tasks import SUITE
from scipy.optimize import linprog
from sklearn.linear_model import orthogonal_mp
from stable_baselines3 import DQN, PPO
from threadpoolctl import threadpool_limits

from vpi_agents import VPI, Transitions, estimate_value
from vpi_agents.agents import AGENTS
from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.baselines import wrap_for_sb3
from vpi_agents.export import export_onnx
from vpi_agents.sparse import dantzig_selector, omp
from vpi_envs import GridActions, NoisyInputs, RandomCategories

SIZE_KEYWORDS = {"rbf": "n_centres", "tiles": "n_tiles", "wavelets": "n_atoms"}


def make_regression_problem(row_count, column_count):
    rng = np.random.default_rng(row_count + column_count)
    X = rng.normal(size=(row_count, column_count))
    X /= np.linalg.norm(X, axis=0)
    return X, X[:, :10] @ rng.uniform(1, 2, 10) + 0.05 * rng.normal(size=row_count)


def measure_min_cpu_time(function, number=1, repeat=7):
    return min(timeit.repeat(function, time.process_time, number=number, repeat=repeat)) / number


def run_predict_benchmark():
    print_header("One observation, µs", "DQN", "VPI", "ODDS-TD")
    for env_id in CLASSIC_ENV_IDS:
        models = [
            DQN("MlpPolicy", env_id),
            *(agent("rbf", env_id, seed=0).learn(5000).policy for agent in AGENTS.values()),
        ]
        observation = gym.make(env_id).reset(seed=0)[0]
        print_row(
            env_id,
            *(
                1e6
                * measure_min_cpu_time(
                    lambda model=model, observation=observation: model.predict(observation, deterministic=True), 500
                )
                for model in models
            ),
        )


def run_pursuit_benchmark():
    print_header("OMP: rows, columns, atoms", "Ours, ms", "scikit-learn, ms")
    for row_count, column_count, atom_count in ((50, 100, 5), (500, 2000, 50), (10_000, 500, 200), (2000, 10_000, 100)):
        X, y = make_regression_problem(row_count, column_count)
        peer_calls = [
            lambda X=X, y=y, atom_count=atom_count, precompute=precompute: orthogonal_mp(
                X, y, n_nonzero_coefs=atom_count, precompute=precompute
            )
            for precompute in {False, row_count > column_count}
        ]
        own_seconds = measure_min_cpu_time(lambda X=X, y=y, atom_count=atom_count: omp(X, y, atom_count).coef, repeat=3)
        print_row(
            f"{row_count:,}, {column_count:,}, {atom_count}",
            1e3 * own_seconds,
            1e3 * min(measure_min_cpu_time(peer, repeat=3) for peer in peer_calls),
        )


def run_dantzig_benchmark():
    print_header("Dantzig: columns", "Non-zero weights", "Ours, ms", "linprog, ms", "Ratio")
    for column_count in (200, 500, 1000):
        X, y = make_regression_problem(2 * column_count, column_count)
        for bound in (0.2, 0.01):
            coef = dantzig_selector(X, y, bound).coef
            own_seconds = measure_min_cpu_time(lambda X=X, y=y, bound=bound: dantzig_selector(X, y, bound), repeat=3)
            start_time = time.process_time()
            gram, target = X.T @ X, y @ X
            signed_gram = np.c_[gram, -gram]
            solution = linprog(
                np.ones(2 * column_count), np.r_[signed_gram, -signed_gram], bound + np.r_[target, -target]
            )
            peer_seconds = time.process_time() - start_time
            assert abs(np.abs(coef).sum() / solution.fun - 1) < 1e-6
            print_row(
                column_count,
                np.count_nonzero(coef),
                f"{1e3 * own_seconds:,.1f}",
                f"{1e3 * peer_seconds:,.0f}",
                f"{peer_seconds / own_seconds:,.0f}",
            )


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_with_peak_memory, function, *arguments).result()


def _run_with_peak_memory(function, *arguments):
    """Return the results of `function(*arguments)`, followed by the peak MB of the whole process."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        results = function(*arguments)
    with open("/proc/self/status") as status:
        return *results, next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1000


def _measure_long_run(algo, policy, timesteps):
    model, start_time = algo(policy, "CartPole-v1", seed=0), time.process_time()
    steps_per_second = model.learn(timesteps).num_timesteps / (time.process_time() - start_time)
    episodes = Evaluator(lambda: gym.make("CartPole-v1")).run_episodes(model, range(100))
    return f"{steps_per_second:,.0f}", episodes.returns.mean()


def run_long_run_benchmark():
    print_header("CartPole", "Steps a CPU second", "Final return", "Peak MB")
    print_row("VPI, 1,000,000 steps", *run_in_subprocess(_measure_long_run, VPI, "rbf", 1_000_000))
    print_row("default PPO, 30,000 steps", *run_in_subprocess(_measure_long_run, PPO, "MlpPolicy", 30_000))


def generate_dataset(row_count, feature_count, action_count):
    """Return episodes of 50 steps, in which actions shift every feature.

    The reward is minus the L1 norm of the first two features.
    """
    rng = np.random.default_rng(0)
    action_effects = 0.3 * rng.normal(size=(action_count, feature_count))
    actions = rng.integers(action_count, size=(row_count // 50, 50))
    initial_states = rng.normal(size=(row_count // 50, 1, feature_count))
    states = np.concatenate([initial_states, action_effects[actions]], axis=1).cumsum(axis=1).astype("f")
    observations, next_observations = (
        states[:, :-1].reshape(row_count, feature_count),
        states[:, 1:].reshape(row_count, feature_count),
    )
    rewards = -np.abs(next_observations[:, :2]).sum(axis=1)
    truncated = np.arange(row_count) % 50 == 49
    return Transitions(observations, actions.ravel(), rewards, next_observations, np.zeros(row_count), truncated)


def make_agent(algo, policy, feature_count, action_count, **settings):
    spaces = {
        "observation_space": gym.spaces.Box(-np.inf, np.inf, (feature_count,)),
        "action_space": gym.spaces.Discrete(action_count),
    }
    return AGENTS[algo](policy, None, gamma=0.9, seed=0, **spaces, **settings)


def _time_offline_fit(algo, row_count):
    model = make_agent(algo, "rbf", 8, 3)
    data = generate_dataset(row_count, 8, 3)
    start_time = time.process_time()
    model.fit(data)
    return (time.process_time() - start_time,)


def run_large_fit_benchmark():
    print_header("`fit`, 8 inputs", "CPU s", "Peak MB")
    for algo in AGENTS:
        for row_count in (100_000, 1_000_000):
            print_row(f"{algo}, {row_count:,} transitions", *run_in_subprocess(_time_offline_fit, algo, row_count))


def measure_refit(algo, policy, row_count=3000, feature_count=10, action_count=3, atom_count=200):
    """Return the CPU seconds and peak bytes of a second fit, which includes the update of relevance."""
    learner = make_agent(
        algo, policy, feature_count, action_count, **{SIZE_KEYWORDS[policy]: atom_count}
    ).trainer.learner
    data = generate_dataset(row_count, feature_count, action_count)
    q = learner.fit(data).q
    cpu_cost = measure_min_cpu_time(lambda: learner.fit(data, q), repeat=3)
    tracemalloc.start()
    learner.fit(data, q)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([cpu_cost, peak_bytes])


def run_scaling_benchmark():
    print_header(
        "Growth of one fit: time, memory",
        "Rows 3,000 to 30,000",
        "Inputs 10 to 100",
        "Actions 3 to 30",
        "Atoms 200 to 2,000",
    )
    for algo in AGENTS:
        for policy in SIZE_KEYWORDS:
            size_overrides = {"row_count": 30_000}, {"feature_count": 100}, {"action_count": 30}, {"atom_count": 2000}
            ratios = np.array([measure_refit(algo, policy, **override) for override in size_overrides]) / measure_refit(
                algo, policy
            )
            print_row(f"{algo}, {policy}", *(f"{cpu_cost:.1f}x, {memory:.1f}x" for cpu_cost, memory in ratios))


def run_components_benchmark():
    print_header("One fit of 10,000 rows", "CPU s")
    cases = {"One choice of 21": gym.spaces.Discrete(21)}
    cases |= {f"{count} switches of 3 levels": gym.spaces.MultiDiscrete([3] * count) for count in (7, 70)}
    cases |= {f"{count} continuous components": gym.spaces.Box(0, 2, (count,)) for count in (7, 70)}
    for name, space in cases.items():
        space.seed(0)
        data = replace(generate_dataset(10_000, 10, 3), actions=np.array([space.sample() for _ in range(10_000)]))
        model = VPI("rbf", None, observation_space=data.infer_observation_space(), action_space=space)
        fit = partial(model.trainer.learner.fit, data.encode(model.policy.coder, model.policy.actions))
        print_row(name, measure_min_cpu_time(partial(fit, fit().q), repeat=3))


def _time_training(make_env):
    model, start_time = VPI("rbf", make_env(), seed=0), time.process_time()
    model.learn(5000)
    return (time.process_time() - start_time,)


def _make_wrapped_env(wrapper, env_id, count):
    return wrapper(gym.make(env_id), count)


def run_large_spaces_benchmark():
    print_header("5,000 steps", "CPU s", "Peak MB")
    cases = {
        "CartPole with 20,000 inputs": (NoisyInputs, "CartPole-v1", 19_996),
        "CartPole with 1,000 categorical inputs": (RandomCategories, "CartPole-v1", 1000),
        "Pendulum with 1,024 actions": (GridActions, "Pendulum-v1", 1024),
    }
    for name, case in cases.items():
        print_row(name, *run_in_subprocess(_time_training, partial(_make_wrapped_env, *case)))


def run_per_step_benchmark():
    """PPO's cost per step is the same in every rollout, so two rollouts represent a whole run."""
    print_header("CPU ms a step", "VPI, over the budget", "Default PPO", "Ratio")
    for name, case in SUITE.items():
        env = wrap_for_sb3(case.task.make())
        ppo = PPO("MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy", env)
        own_seconds = (
            measure_min_cpu_time(partial(VPI("rbf", case.task.make(), seed=0).learn, case.budget), repeat=1)
            / case.budget
        )
        peer_seconds = measure_min_cpu_time(partial(ppo.learn, 2 * ppo.n_steps), repeat=1) / (2 * ppo.n_steps)
        print_row(name, 1e3 * own_seconds, 1e3 * peer_seconds, f"{own_seconds / peer_seconds:.2f}")


def generate_table(row_count):
    data = generate_dataset(row_count, 8, 3)
    table = pd.DataFrame(data.observations.round(4), columns=list("bcdefghi"))
    return table.assign(
        episode=np.arange(row_count) // 50, action=np.take(["up", "down", "stay"], data.actions), reward=data.rewards
    )


def _read_and_fit(path):
    start_time = time.process_time()
    data = Transitions.from_table(path, verbose=False)
    read_seconds = time.process_time() - start_time
    VPI("rbf", None, gamma=0.9, seed=0).fit(data)
    return read_seconds, time.process_time() - start_time - read_seconds


def run_tables_benchmark():
    print_header("A CSV file of 11 columns", "pandas.read_csv, CPU s", "from_table", "fit", "Peak MB")
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (10_000, 1_000_000):
            generate_table(row_count).to_csv(path := f"{directory}/log.csv", index=False)
            print_row(
                f"{row_count:,} rows",
                measure_min_cpu_time(partial(pd.read_csv, path), repeat=1),
                *run_in_subprocess(_read_and_fit, path),
            )


def run_calls_benchmark():
    print_header("MountainCar, CPU ms", "After 2,000 steps", "After 50,000")
    models = [VPI("rbf", "MountainCar-v0", seed=0).learn(timesteps) for timesteps in (2000, 50_000)]
    with tempfile.TemporaryDirectory() as directory:
        jobs = {
            "save": lambda model: model.save(f"{directory}/{id(model)}"),
            "load": lambda model: VPI.load(f"{directory}/{id(model)}"),
            "explain, as text": lambda model: str(model.explain()),
            "explain, with an env": lambda model: str(model.explain(env="MountainCar-v0")),
            "explain one decision": lambda model: model.explain([-0.5, 0.0]),
            "estimate_value on its rows": lambda model: estimate_value(model, model.experience()),
            "export_onnx": lambda model: export_onnx(model.policy, f"{directory}/policy.onnx"),
        }
        for name, job in jobs.items():
            print_row(name, *(f"{1e3 * measure_min_cpu_time(partial(job, model), repeat=2):,.0f}" for model in models))


def run_commands_benchmark():
    print_header("Command", "Wall seconds")
    with tempfile.TemporaryDirectory() as directory:
        generate_table(10_000).to_csv(f"{directory}/log.csv", index=False)
        run = "logs/CartPole-v1_vpi_1"
        for command in (
            "--help",
            "train --env CartPole-v1 --steps 1500",
            "train --env CartPole-v1 --steps 1500 --algo odds-td",
            "train --env CartPole-v1 --steps 50000",
            f"evaluate {run}",
            f"explain {run}",
            f"export {run} policy.onnx",
            "fit log.csv",
            "compare --env CartPole-v1 --algo vpi random --steps 1500 --jobs 1",
        ):
            arguments = [sys.executable, "-m", "vpi_agents", *command.split()]
            print_row(
                f"`vpi {command}`",
                measure_wall_time(
                    partial(subprocess.run, arguments, cwd=directory, check=True, capture_output=True), 1
                ),
            )


SECTIONS = {
    "predict": run_predict_benchmark,
    "per_step": run_per_step_benchmark,
    "long_run": run_long_run_benchmark,
    "wide": run_large_spaces_benchmark,
    "large_fit": run_large_fit_benchmark,
    "tables": run_tables_benchmark,
    "growth": run_scaling_benchmark,
    "components": run_components_benchmark,
    "calls": run_calls_benchmark,
    "commands": run_commands_benchmark,
    "pursuit": run_pursuit_benchmark,
    "dantzig": run_dantzig_benchmark,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    threadpool_limits(1)
    for name, run_section in SECTIONS.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            run_section()
