"""Writes a comparison's results to the terminal, to CSV, and to an HTML page."""

import math
import platform
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .curves import render_learning_curves
from .pages import render_element, render_table, write_page
from .ranking import describe_ranking
from .results_table import NORMALIZATION_NOTE, build_overall_table, build_task_table, format_legend, format_task_notes
from .run_directories import write_text
from .summary import Summary, group_by_task

COMPARISON_METHOD_TEXT = """Lines are medians over seeds, and bands are interquartile ranges; a run that has ended keeps
its last return. A horizontal line is a fixed policy. The greedy policy is evaluated on 20 episodes at 250 steps, and
whenever the step count has grown by 20%. Solved means that it reaches the threshold on those episodes and on new ones,
100 unless the task sets another number. CPU time is on one thread, and excludes evaluation and imports. Baselines use
RL Baselines3 Zoo's hyperparameters."""
CSV_COLUMNS = ["task", "algorithm", "untuned", "seed", "steps", "cpu_seconds", "mean_return", "std_return", "solved"]


def print_results(summaries: Sequence[Summary], failures: Sequence[str]) -> None:
    """Print the ranking and the tables of `summaries`, followed by the messages in `failures`."""
    print(describe_ranking(summaries))
    summaries_by_task = group_by_task(summaries)
    if len(summaries_by_task) > 1:
        _print_table("All tasks", build_overall_table(summaries), NORMALIZATION_NOTE)
    for task, task_summaries in summaries_by_task.items():
        _print_table(task, build_task_table(task_summaries), format_task_notes(task_summaries))
    print(format_legend(summaries), *(f"Failed: {failure}" for failure in failures), sep="\n")


def _print_table(title: str, table: pd.DataFrame, note: str) -> None:
    """Print `table` transposed, since there are fewer entrants than statistics."""
    print(f"\n{title}", table.T.to_string(line_width=shutil.get_terminal_size().columns), note, sep="\n")


def write_report(
    path: Path, summaries: Sequence[Summary], failures: Sequence[str], manifest: Mapping[str, Any]
) -> None:
    """Write the HTML report of `summaries` and `failures` to `path`. `manifest` is the content of comparison.json."""
    body = [
        render_element("p", describe_ranking(summaries), "lead"),
        *(render_element("p", f"Failed: {failure}", "failed") for failure in failures),
    ]
    summaries_by_task = group_by_task(summaries)
    if len(summaries_by_task) > 1:
        body += [render_table(build_overall_table(summaries)), render_element("p", NORMALIZATION_NOTE, "note")]
    for task, task_summaries in summaries_by_task.items():
        body.append(render_element("h2", task))
        if len(summaries_by_task) > 1:
            body.append(render_element("p", describe_ranking(task_summaries)))
        body += [
            render_table(build_task_table(task_summaries)),
            render_element("p", format_task_notes(task_summaries), "note"),
            render_learning_curves(task_summaries),
        ]
    options = ", ".join(f"{name} {value}" for name, value in manifest["rules"].items() if value)
    versions = ", ".join(f"{name} {version}" for name, version in manifest["versions"].items())
    body += [
        render_element("h2", "Method"),
        render_element("p", format_legend(summaries)),
        render_element("p", COMPARISON_METHOD_TEXT),
        render_element("p", f"{options}. {versions}, Python {platform.python_version()}.", "note"),
    ]
    write_page(path, "Comparison", body)


def write_csv(path: Path, summaries: Sequence[Summary]) -> None:
    """Write to `path` a row for every evaluation in `summaries`. A fixed policy has one row, at step 0."""
    rows = []
    for summary in summaries:
        for seed, result in summary.completed_results.items():
            run_cells = {
                "task": summary.task,
                "algorithm": summary.entrant,
                "untuned": summary.is_untuned,
                "seed": seed,
            }
            fixed_policy_point = {"steps": 0, "cpu_seconds": 0, "mean_return": result["final_return"]}
            for point in result["evaluations"] or [fixed_policy_point]:
                rows.append(run_cells | point | {"solved": point["steps"] >= (result["steps_to_solve"] or math.inf)})
    # Prevent CSV injection: a spreadsheet would evaluate a name that starts like a formula.
    evaluations = pd.DataFrame(rows, columns=CSV_COLUMNS).replace(r"^(\s*[=+\-@])", r"'\1", regex=True)
    write_text(path, evaluations.to_csv(index=False))
