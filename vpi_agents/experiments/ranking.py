"""Ranks the entrants of a comparison. One is ranked first only if its advantage over all others is significant."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import ttest_ind_from_stats

from .summary import Summary, compute_normalized_returns, group_by_task

MIN_T_TEST_SEEDS = 3  # two seeds often have equal scores, and then the sample variance is 0
RANKING_SIGNIFICANCE_LEVEL = 0.05


def describe_ranking(summaries: Sequence[Summary]) -> str:
    """Return a sentence on which entrant of `summaries` ranks first, and by what margin.

    An entrant with a failed run is not ranked, since its completed runs are a biased sample.
    """
    complete = [summary for summary in summaries if len(summary.completed_results) == len(summary.results)]
    failed_names = dict.fromkeys(summary.entrant for summary in summaries if summary not in complete)
    task_count = len(group_by_task(summaries))
    sentence = _describe_task_ranking(complete) if task_count == 1 else _describe_overall_ranking(complete, task_count)
    return f"{sentence} Not ranked, because of failed runs: {', '.join(failed_names)}." if failed_names else sentence


def _describe_task_ranking(summaries: list[Summary]) -> str:
    """Rank by steps to solve. Rank by final return if no entrant solves the task or a fixed policy scores higher."""
    if not summaries:
        return "No entrant finished every run."
    by_return = sorted(summaries, key=lambda summary: -summary.mean_return)
    if len(summaries) == 1:
        only = summaries[0]
        return f"On {only.task}, {only.entrant} ran alone, and ended with a return of {only.mean_return:.4g}."
    by_steps = sorted(
        (summary for summary in by_return if summary.is_trainable),
        key=lambda summary: (summary.steps_to_solve, summary.seconds_to_solve),
    )
    best_fixed_return = max(
        (summary.mean_return for summary in summaries if not summary.is_trainable), default=-math.inf
    )
    if len(by_steps) > 1 and math.isfinite(by_steps[0].steps_to_solve) and by_steps[0].mean_return >= best_fixed_return:
        return _describe_steps_ranking(by_steps)
    return _describe_return_ranking(by_return)


def _describe_steps_ranking(ranked: list[Summary]) -> str:
    """Compare the first entrant with the best one of the other group, baselines or batch agents, if there is one."""
    first, *others = ranked
    # Step counts vary multiplicatively, so they are tested as logarithms. An unsolved seed ranks below all solved ones.
    unsolved_steps = 2 * max(result["steps"] for summary in ranked for result in summary.results.values())
    negative_log_steps = {
        summary.entrant: -np.log([result["steps_to_solve"] or unsolved_steps for result in summary.results.values()])
        for summary in ranked
    }
    reference = next((other for other in others if other.is_baseline != first.is_baseline), others[0])
    cost = f"in {first.steps_to_solve:,.0f} steps and {first.seconds_to_solve:.3g} CPU seconds"
    contrast = f"while {reference.entrant} did not solve it"
    if math.isfinite(reference.steps_to_solve):
        steps_ratio = reference.steps_to_solve / first.steps_to_solve
        cpu_ratio = reference.seconds_to_solve / max(first.seconds_to_solve, 1e-9)
        contrast = (
            f"while {reference.entrant} needed {steps_ratio:,.1f} times the steps and {cpu_ratio:,.1f} times the CPU"
        )
    if caveat := _check_significance(negative_log_steps):
        return f"On {first.task}, {caveat}: {first.entrant} solved it {cost}, {contrast}."
    return f"On {first.task}, {first.entrant} ranks first: it solved the task {cost}, {contrast}."


def _describe_return_ranking(ranked: list[Summary]) -> str:
    first, second = ranked[:2]
    margin = first.mean_return - second.mean_return
    if not margin:
        return f"On {first.task}, {first.entrant} and {second.entrant} tied, with a return of {first.mean_return:.4g}."
    return _format_ranking(
        scope=f"On {first.task}",
        scores={summary.entrant: summary.final_returns for summary in ranked},
        statistics=f"a return of {first.mean_return:.4g}, {margin:.3g} more than {second.entrant}",
    )


def _describe_overall_ranking(summaries: list[Summary], task_count: int) -> str:
    """Rank the entrants that completed all `task_count` tasks by mean normalized return."""
    scores = {
        entrant: runs.groupby("seed")["score"].mean().to_numpy()
        for entrant, runs in compute_normalized_returns(summaries).groupby("entrant", sort=False)
        if runs["task"].nunique() == task_count
    }
    if not scores:
        return f"No entrant finished all {task_count} tasks, so each task has its own ranking below."
    first, *others = ranked_names = sorted(scores, key=lambda name: -scores[name].mean())
    statistics = f"a normalised return of {scores[first].mean():.2f}"
    if not others:
        return f"Only {first} finished all {task_count} tasks, with {statistics}."
    return _format_ranking(
        scope=f"Over {task_count} tasks",
        scores={name: scores[name] for name in ranked_names},
        statistics=f"{statistics}, against {scores[others[0]].mean():.2f} for {others[0]}",
    )


def _format_ranking(scope: str, scores: Mapping[str, np.ndarray], statistics: str) -> str:
    """Return a sentence on the first entrant of `scores`, whose result `statistics` describes."""
    first = next(iter(scores))
    if caveat := _check_significance(scores):
        return f"{scope}, {caveat}: {first} had {statistics}."
    return f"{scope}, {first} ranks first with {statistics}."


def _check_significance(scores: Mapping[str, np.ndarray]) -> str | None:
    """Return why the first entrant of `scores`, each (seeds,), is not significantly better than all others, or None."""
    first, *others = scores
    if len(scores[first]) < MIN_T_TEST_SEEDS:
        return f"a significance test needs at least {MIN_T_TEST_SEEDS} seeds"
    tied_names = [name for name in others if not _is_significantly_greater(scores[first], scores[name])]
    return f"there is no significant difference between {' and '.join([first, *tied_names])}" if tied_names else None


def _is_significantly_greater(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    """Apply Welch's two-sided t-test."""
    moments = [value for sample in (scores, other_scores) for value in (sample.mean(), sample.std(ddof=1), len(sample))]
    return bool(
        scores.mean() > other_scores.mean()
        and ttest_ind_from_stats(*moments, equal_var=False).pvalue < RANKING_SIGNIFICANCE_LEVEL
    )
