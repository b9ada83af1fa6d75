"""A comparison's statistics as DataFrames of strings, with a row for each entrant."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .summary import Summary, compute_normalized_returns, group_by_task

# The columns in display order, each with its sentence in the legend.
COLUMN_DESCRIPTIONS = {
    "Final return": "Final return is the mean over seeds.",
    "95% interval": "Its interval is a percentile bootstrap.",
    "Total steps": "Steps and CPU seconds are medians, in which an unsolved or failed seed counts as infinite.",
    "Total CPU s": "",
    "Solved": "",
    "Final solved": "Final solved: the final policy reaches the threshold.",
    "Steps to solve": "",
    "CPU s to solve": "",
    "Steps ratio": "A ratio is the best baseline's cost divided by this entrant's, so above 1 is better.",
    "CPU ratio": "",
    "Best other": "To match: until two consecutive evaluations reach the final return of the best other entrant.",
    "Steps to match": "",
    "CPU s to match": "",
}
NORMALIZATION_NOTE = "Final returns, scaled so that 1 is each task's highest, and 0 its lowest initial or final return."


def build_task_table(task_summaries: Sequence[Summary]) -> pd.DataFrame:
    """Return the results table of `task_summaries`, which share one task. Empty columns are omitted."""
    table = pd.DataFrame(
        [_format_row(summary, task_summaries) for summary in task_summaries],
        index=[summary.label for summary in task_summaries],
        columns=list(COLUMN_DESCRIPTIONS),
    )
    return table.dropna(axis="columns", how="all").fillna("-")


def build_overall_table(summaries: Sequence[Summary]) -> pd.DataFrame:
    """Return the mean normalized returns of `summaries`, with a column for each task and one for their mean."""
    table = compute_normalized_returns(summaries).pivot_table("score", "entrant", "task", sort=False)
    table = table.reindex(columns=list(group_by_task(summaries))).rename_axis(index=None, columns=None).astype(float)
    table.insert(0, "Mean", table.mean(axis="columns"), allow_duplicates=True)
    return table.map(lambda score: "-" if math.isnan(score) else f"{score:.2f}")


def format_legend(summaries: Sequence[Summary]) -> str:
    """Return the descriptions of the columns that appear in the task tables of `summaries`."""
    used_columns = {column for group in group_by_task(summaries).values() for column in build_task_table(group)}
    return " ".join(text for column, text in COLUMN_DESCRIPTIONS.items() if text and column in used_columns)


def format_task_notes(task_summaries: Sequence[Summary]) -> str:
    """Return notes on the threshold, untuned baselines, action masks and truncated episodes of `task_summaries`."""
    threshold = next((summary.threshold for summary in task_summaries if summary.completed_results), None)
    notes = [] if threshold is None else [f"Solved at {threshold:g}."]
    if any(summary.is_untuned for summary in task_summaries):
        notes.append("Untuned: RL Zoo has no hyperparameters for this task, so its defaults were used.")
    results = [(summary.entrant, result) for summary in task_summaries for result in summary.completed_results.values()]
    used_masks = {name: result.get("saw_masks") for name, result in results}
    if {True, False} <= set(used_masks.values()):
        notes.append(f"Only these used the action masks: {', '.join(name for name in used_masks if used_masks[name])}.")
    if truncated_count := sum(result["episodes_cut"] for _, result in results):
        notes.append(f"{truncated_count:,} evaluation episodes were truncated by the episode cap.")
    return " ".join(notes)


def _format_row(summary: Summary, task_summaries: Sequence[Summary]) -> dict[str, str]:
    if not summary.completed_results:
        return {"Final return": "failed"}
    mean, low, high = summary.final_return
    cells = {"Final return": f"{mean:.4g}"}
    if not math.isnan(low):
        cells["95% interval"] = f"{low:.4g} to {high:.4g}"
    if summary.threshold is not None:
        cells["Final solved"] = f"{summary.final_solved_count}/{len(summary.results)}"
    if not summary.is_trainable:
        return cells

    cells |= _format_cost(
        summary.compute_median("steps"), summary.compute_median("cpu_seconds"), "Total steps", "Total CPU s", "failed"
    )
    if summary.threshold is not None:
        cells["Solved"] = f"{summary.solved_count}/{len(summary.results)}"
        cells |= _format_cost(
            summary.steps_to_solve, summary.seconds_to_solve, "Steps to solve", "CPU s to solve", "unsolved"
        )
        for column, key in (("Steps ratio", "steps_to_solve"), ("CPU ratio", "seconds_to_solve")):
            baseline_cost = min(
                (other.compute_median(key) for other in task_summaries if other.is_baseline), default=math.inf
            )
            ratio = baseline_cost / max(summary.compute_median(key), 1e-9)
            if 0 < ratio < math.inf:
                cells[column] = f"{ratio:,.1f}x" if ratio >= 1 else f"{ratio:.2f}x"

    others = [other for other in task_summaries if other is not summary and other.completed_results]
    best_other = max(others, key=lambda other: other.mean_return, default=None)
    if best_other and (summary.threshold is None or not best_other.is_trainable):
        costs = [_find_cost_to_reach(best_other.mean_return, result) for result in summary.results.values()]
        steps, seconds = np.median(costs, axis=0)
        cells["Best other"] = best_other.entrant
        cells |= _format_cost(steps, seconds, "Steps to match", "CPU s to match", "never")
    return cells


def _format_cost(
    steps: float, seconds: float, steps_column: str, seconds_column: str, infinite_text: str
) -> dict[str, str]:
    return {
        steps_column: f"{steps:,.0f}" if math.isfinite(steps) else infinite_text,
        seconds_column: f"{seconds:.3g}" if math.isfinite(seconds) else infinite_text,
    }


def _find_cost_to_reach(target_return: float, result: dict[str, Any]) -> tuple[float, float]:
    """Return the steps and CPU seconds at which a run reaches `target_return`.

    One evaluation is noisy, so the next evaluation, or else the final return, must reach it too.
    """
    if "error" not in result:
        points = [*result["evaluations"], result | {"mean_return": result["final_return"]}]
        for point, next_point in zip(points, [*points[1:], points[-1]], strict=True):
            if min(point["mean_return"], next_point["mean_return"]) >= target_return:
                return point["steps"], point["cpu_seconds"]
    return math.inf, math.inf
