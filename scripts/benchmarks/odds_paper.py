"""The experiments of the ODDS paper: sparse recovery, the corrupted chain and mountain car.

All methods use the same features, and each is reported at the hyperparameter with the lowest true error. Writes
docs/images/odds.png.
"""

import gymnasium as gym
import numpy as np
from _shared import IMAGE_DIRECTORY, print_header, print_row
from matplotlib.figure import Figure
from sklearn.linear_model import lars_path
from threadpoolctl import threadpool_limits

from vpi_agents import Transitions, evaluate_values
from vpi_agents.sparse import dantzig_selector, odds, omp
from vpi_envs import CorruptedChain

SAMPLE_COUNTS, BOUND_GRID = (400, 1000, 4000), np.geomspace(1e-3, 3, 8)
TD_METHODS = {"ODDS-TD": {}, "ODDS-TD, paper": {"preset": "paper"}, "DS-TD": {"method": "ds-td"}}
PATH_SOLVERS = {
    "DS": lambda X, y: dantzig_selector(X, y, 0.005, path=True).path,
    "ODDS, radius 3": lambda X, y: odds(X, y, 0.005, 3.0, path=True).path,
    "ODDS, radius 1": lambda X, y: odds(X, y, 0.005, 1.0, path=True).path,
    "ODDS, radius 0.3": lambda X, y: odds(X, y, 0.0015, 0.3, path=True).path,
    "ODDS, radius 0.1": lambda X, y: odds(X, y, 0.0005, 0.1, path=True).path,
    "DS, 3 stages": lambda X, y: np.array(
        [dantzig_selector(X, y, bound, stages=3).coef for bound in np.geomspace(0.01, 0.3, 8)]
    ),
    "LASSO": lambda X, y: lars_path(X, y, method="lasso", alpha_min=0.005 / len(y))[2].T,
    "OMP": lambda X, y: omp(X, y, 40).path,
}


def measure_recovery_error(design, method, seed, row_count=100, column_count=300):
    """Return the relative error in 10 coefficients of magnitude 1 to 2, with unit-norm columns and noise of 0.05."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    if design == "neighbours 0.8":
        X = X @ np.linalg.cholesky(0.8 ** np.abs(np.subtract.outer(range(column_count), range(column_count)))).T
    elif design == "5 factors":
        X += rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, column_count))
    X /= np.linalg.norm(X, axis=0)
    true_coefficients = np.zeros(column_count)
    true_coefficients[rng.choice(column_count, 10, replace=False)] = rng.uniform(1, 2, 10) * rng.choice([-1, 1], 10)
    path = PATH_SOLVERS[method](X, X @ true_coefficients + 0.05 * rng.normal(size=row_count))
    return np.linalg.norm(path - true_coefficients, axis=1).min() / np.linalg.norm(true_coefficients)


class MountainCar:
    """The policy that accelerates along the velocity, observed as a constant, 64 Gaussians and 100 noise features."""

    gamma = 0.95

    def __init__(self):
        self.env, rng = gym.make("MountainCar-v0").unwrapped, np.random.default_rng(10**6)
        states = self.sample_states(500, rng)
        self.test_features = self.compute_features(states, rng)
        self.true_values = np.array([self.compute_true_value(state) for state in states])

    def sample_states(self, sample_count, rng):
        return rng.uniform([-1.2, -0.07], [0.5, 0.07], (sample_count, 2))

    def step(self, state):
        self.env.state = state
        next_state, _, terminated, _, _ = self.env.step(2 * int(state[1] >= 0))
        return next_state, terminated

    def compute_true_value(self, state):
        for length in range(1, 500):  # noqa: B007
            state, terminated = self.step(state)
            if terminated:
                break
        return -(1 - self.gamma**length) / (1 - self.gamma)

    def compute_features(self, states, rng):
        grid_coordinates, centres = (states - [-1.2, -0.07]) / [1.7, 0.14] * 7, np.indices((8, 8)).reshape(2, -1).T
        gaussians = np.exp(-((grid_coordinates[:, None] - centres) ** 2).sum(axis=2))
        return np.c_[np.ones(len(states)), gaussians, rng.normal(size=(len(states), 100))]

    def sample(self, sample_count, seed):
        rng = np.random.default_rng(seed)
        states = self.sample_states(sample_count, rng)
        next_states, terminated = map(np.array, zip(*map(self.step, states), strict=True))
        return {
            "observations": self.compute_features(states, rng),
            "actions": np.zeros(sample_count),
            "rewards": -np.ones(sample_count),
            "next_observations": self.compute_features(next_states, rng),
            "terminated": terminated,
        }

    def value_error(self, value_function):
        return np.sqrt(np.mean((value_function(self.test_features) - self.true_values) ** 2))


def fit_lstd(data, gamma, ridge):
    features = data.observations
    discounted_next_features = gamma * ~data.terminated[:, None] * data.next_observations
    weights = np.linalg.solve(
        features.T @ (features - discounted_next_features) + ridge * np.diag((features**2).sum(axis=0)),
        data.rewards @ features,
    )
    return lambda observations: observations @ weights


def measure_value_errors(task, gamma, sample_count, seed_count):
    """Return each method's mean error at the best of 8 hyperparameters, and ODDS-TD's at its automatic bound."""
    datasets = [Transitions(**task.sample(sample_count, seed)) for seed in range(seed_count)]

    def compute_mean_error(fit, *arguments, **keywords):
        return float(np.mean([task.value_error(fit(data, *arguments, **keywords)) for data in datasets]))

    errors = {
        name: min(compute_mean_error(evaluate_values, None, gamma, bound=bound, **options) for bound in BOUND_GRID)
        for name, options in TD_METHODS.items()
    }
    errors["LSTD"] = min(compute_mean_error(fit_lstd, gamma, ridge) for ridge in np.geomspace(1e-7, 0.1, 8))
    return errors | {"ODDS-TD, automatic bound": compute_mean_error(evaluate_values, None, gamma)}


if __name__ == "__main__":
    threadpool_limits(1)
    figure = Figure(figsize=(13, 4), layout="constrained")
    recovery_axes, *value_axes = figure.subplots(1, 3)
    designs = ("independent", "neighbours 0.8", "5 factors")
    print_header("Relative error", *designs)
    for index, method in enumerate(PATH_SOLVERS):
        errors = [
            float(np.mean([measure_recovery_error(design, method, seed) for seed in range(20)])) for design in designs
        ]
        print_row(method, *errors)
        recovery_axes.bar(np.arange(3) + (index - 3.5) / 10, errors, 0.1, label=method)
    recovery_axes.set(title="Sparse recovery", ylabel="relative error", xticks=range(3), xticklabels=designs)
    recovery_axes.legend(fontsize=8)
    tasks = ("Corrupted chain", CorruptedChain(), 0.9, 10), ("Mountain car", MountainCar(), MountainCar.gamma, 5)
    for axes, (name, task, gamma, seed_count) in zip(value_axes, tasks, strict=True):
        print_header(name, *(f"{sample_count:,} samples" for sample_count in SAMPLE_COUNTS))
        columns = [measure_value_errors(task, gamma, sample_count, seed_count) for sample_count in SAMPLE_COUNTS]
        for method in columns[0]:
            print_row(method, *(errors := [column[method] for column in columns]))
            axes.plot(SAMPLE_COUNTS, errors, "o-", label=method)
        axes.set(title=name, xscale="log", ylim=0, xlabel="samples", ylabel="value error")
        axes.set_xticks(SAMPLE_COUNTS, map(str, SAMPLE_COUNTS))
        axes.minorticks_off()
        axes.legend(fontsize=8)
    figure.savefig(IMAGE_DIRECTORY / "odds.png", dpi=100)
