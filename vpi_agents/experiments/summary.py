"""Medians, confidence intervals and normalized returns over the seeds of each task and entrant."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from .race import BenchmarkRun

MIN_BOOTSTRAP_SEEDS = 5


class MeanEstimate(NamedTuple):
    """A mean and the bounds of its 95% confidence interval, which are NaN below MIN_BOOTSTRAP_SEEDS seeds."""

    mean: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True, eq=False)
class Summary:
    """The results of one entrant on one task. An unsolved or failed seed counts as infinite in the medians.

    task, entrant: their names.
    results: the content of result.json for each seed.
    """

    task: str
    entrant: str
    is_baseline: bool
    is_trainable: bool
    results: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def completed_results(self) -> dict[int, dict[str, Any]]:
        """The results of the runs that did not fail, by seed."""
        return {seed: result for seed, result in self.results.items() if "error" not in result}

    @property
    def is_untuned(self) -> bool:
        """Whether this is a baseline that ran with the Zoo's default hyperparameters."""
        return any(result["settings"].get("tuned") is False for result in self.completed_results.values())

    @property
    def label(self) -> str:
        """The entrant's name in tables and legends."""
        return f"{self.entrant} (untuned)" if self.is_untuned else self.entrant

    @property
    def threshold(self) -> float | None:
        """The mean return that counts as solved; None if the task has none or every run failed."""
        return next((result["threshold"] for result in self.completed_results.values()), None)

    @property
    def solved_count(self) -> int:
        """The number of seeds that solved the task at some evaluation."""
        return sum(result["steps_to_solve"] is not None for result in self.completed_results.values())

    @property
    def final_solved_count(self) -> int:
        """The number of seeds whose final policy reaches the threshold."""
        return 0 if self.threshold is None else int(np.sum(self.final_returns >= self.threshold))

    @property
    def steps_to_solve(self) -> float:
        """The median number of environment steps until the task was solved."""
        return self.compute_median("steps_to_solve")

    @property
    def seconds_to_solve(self) -> float:
        """The median number of CPU seconds until the task was solved."""
        return self.compute_median("seconds_to_solve")

    def compute_median(self, key: str) -> float:
        """Return the median over seeds of the result `key`. A missing value counts as infinite."""
        values = [result.get(key) for result in self.results.values()]
        return float(np.median([math.inf if value is None else value for value in values]))

    @property
    def final_returns(self) -> np.ndarray:
        """The final return (seeds,) of each completed run."""
        return np.array([result["final_return"] for result in self.completed_results.values()], float)

    @property
    def mean_return(self) -> float:
        """The mean of `final_returns`, or NaN if every run failed."""
        return float(self.final_returns.mean()) if self.completed_results else math.nan

    @property
    def final_return(self) -> MeanEstimate:
        """The mean final return over seeds, with a percentile bootstrap interval."""
        if len(self.completed_results) < MIN_BOOTSTRAP_SEEDS:
            return MeanEstimate(self.mean_return)
        low, high = bootstrap([self.final_returns], np.mean, method="percentile", rng=0).confidence_interval
        return MeanEstimate(self.mean_return, float(low), float(high))


def summarize_runs(run_results: Iterable[tuple[BenchmarkRun, dict[str, Any]]]) -> list[Summary]:
    """Group the (run, result) pairs of `run_results` into one `Summary` for each task and entrant."""
    summaries: dict[tuple[str, str], Summary] = {}
    for run, result in run_results:
        key = run.task.name, run.entrant.name
        summary = summaries.setdefault(key, Summary(*key, run.entrant.is_baseline, run.entrant.is_trainable))
        summary.results[run.seed] = result
    return list(summaries.values())


def group_by_task(summaries: Sequence[Summary]) -> dict[str, list[Summary]]:
    """Return `summaries` grouped by task name, in order of first appearance."""
    return {summary.task: [other for other in summaries if other.task == summary.task] for summary in summaries}


def compute_normalized_returns(summaries: Sequence[Summary]) -> pd.DataFrame:
    """Return a row of `task`, `entrant`, `seed` and `score` for each completed run in `summaries`.

    `score` is the min-max normalized final return. It is 1 at the task's highest mean final return, and 0 at its
    lowest mean return, whether final or at the first evaluation.
    """
    rows = []
    for task, task_summaries in group_by_task([summary for summary in summaries if summary.completed_results]).items():
        final_means = [summary.mean_return for summary in task_summaries]
        initial_means = [
            np.mean([result["evaluations"][0]["mean_return"] for result in summary.completed_results.values()])
            for summary in task_summaries
            if summary.is_trainable
        ]
        low, high = min([*final_means, *initial_means]), max(final_means)
        for summary in task_summaries:
            for seed, final_return in zip(summary.completed_results, summary.final_returns, strict=True):
                rows.append((task, summary.entrant, seed, (final_return - low) / (high - low) if high > low else 1.0))
    return pd.DataFrame(rows, columns=["task", "entrant", "seed", "score"])
