"""The learning curves of a comparison, as plots for its report and as TensorBoard events."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from stable_baselines3.common.logger import TensorBoardOutputFormat

from ..agents.callbacks import format_code_block, write_hparams
from .pages import NO_MATHTEXT_RC_PARAMS, PLOT_COLORS, render_figure
from .race import BenchmarkRun
from .summary import Summary

OUTLIER_RETURN_RATIO = 10  # the y-axis excludes returns this far below the best curve, in units of that curve's scale


def render_learning_curves(task_summaries: Sequence[Summary]) -> str:
    """Return an HTML image of the returns of `task_summaries` against steps and against CPU time."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    steps_axes, cpu_axes = figure.subplots(1, 2, sharey=True)
    lines = draw_curves(steps_axes, task_summaries, "steps")
    draw_curves(cpu_axes, task_summaries, "cpu_seconds")
    if lines:
        with mpl.rc_context(NO_MATHTEXT_RC_PARAMS):
            figure.legend(
                lines, [line.get_label() for line in lines], loc="outside upper center", ncols=4, frameon=False
            )
    return render_figure(figure, "Return against steps and against CPU time")


def draw_curves(axes: Axes, task_summaries: Sequence[Summary], x_key: str) -> list[Any]:
    """Plot on `axes` the median and interquartile range of each entrant's return, and return the median lines.

    task_summaries: the entrants of one task.
    x_key: "steps" or "cpu_seconds".
    """
    lines = []
    quartile_curves = []
    for index, summary in enumerate(task_summaries):
        if not summary.completed_results:
            continue
        color = PLOT_COLORS[index % len(PLOT_COLORS)]
        if not summary.is_trainable:
            quartile_curves.append(np.full((3, 1), summary.mean_return))
            lines.append(axes.axhline(summary.mean_return, color=color, linestyle="-.", label=summary.label))
            continue
        grid, returns = _resample_returns(
            [result["evaluations"] for result in summary.completed_results.values()], x_key
        )
        lower, median, upper = np.quantile(returns, [0.25, 0.5, 0.75], axis=0)
        quartile_curves.append(np.array([lower, median, upper]))
        line_style = "--" if summary.is_baseline else "-"
        lines += axes.plot(
            grid, median, line_style, color=color, label=summary.label, marker="o", markevery=[-1], markersize=4
        )
        axes.fill_between(grid, lower, upper, color=color, alpha=0.15, linewidth=0)
        if summary.threshold is not None:
            axes.axhline(summary.threshold, color="#999999", linewidth=0.8, linestyle=":")
    if quartile_curves:
        _clip_outlying_returns(axes, lines, quartile_curves)
    if not any(summary.is_trainable and summary.completed_results for summary in task_summaries):
        axes.set_xlim(1, 10)
    axes.set(xscale="log", xlabel="environment steps" if x_key == "steps" else "CPU seconds", ylabel="mean return")
    x_min, x_max = axes.get_xlim()
    decade_count = np.log10(x_max / x_min)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if decade_count < 3 else (1,)))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    return lines


def _clip_outlying_returns(axes: Axes, lines: list[Any], quartile_curves: list[np.ndarray]) -> None:
    """Limit the y-axis so that very low returns do not flatten the other curves.

    quartile_curves: the quartiles (3, points) of each of `lines`. A fixed policy has one point, and is the reference
        curve only if no entrant is trainable.
    """
    best_medians = max(quartile_curves, key=lambda curve: (curve.shape[1] > 1, curve[1, -1]))[1]
    y_max = max(curve.max() for curve in quartile_curves)
    cutoff = best_medians[-1] - OUTLIER_RETURN_RATIO * max(abs(y_max), y_max - np.median(best_medians))
    if cutoff == best_medians[-1] or min(curve.min() for curve in quartile_curves) >= cutoff:
        return
    y_min = min(curve[curve >= cutoff].min(initial=y_max) for curve in quartile_curves)
    margin = mpl.rcParams["axes.ymargin"] * (y_max - y_min or y_max - cutoff)
    axes.set_ylim(y_min - margin, y_max + margin)
    for line, curve in zip(lines, quartile_curves, strict=True):
        if curve[1, -1] < cutoff:
            line.set_label(f"{line.get_label()} (below the axis, at {curve[1, -1]:,.5g})")


def _resample_returns(evaluations_by_run: list[list[dict[str, float]]], x_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a geometric grid (100,) from the runs' median first to median last x, and their returns (runs, 100)."""
    x_by_run = [[point[x_key] for point in evaluations] for evaluations in evaluations_by_run]
    returns_by_run = [[point["mean_return"] for point in evaluations] for evaluations in evaluations_by_run]
    first_x = np.median([x[0] for x in x_by_run])
    last_x = np.median([x[-1] for x in x_by_run])
    grid = np.geomspace(max(first_x, 1e-3), max(last_x, 1e-3), 100)
    return grid, np.array([np.interp(grid, x, returns) for x, returns in zip(x_by_run, returns_by_run, strict=True)])


def write_events(run_directory: Path, run: BenchmarkRun, result: dict[str, Any]) -> None:
    """Write the TensorBoard events of `run` and its `result` under `run_directory`, replacing any earlier ones."""
    is_untuned = result["settings"].get("tuned") is False
    for stale_path in run_directory.rglob("events.out.tfevents.*"):  # from an interrupted attempt
        stale_path.unlink()
    # TensorBoard names a run after its directory.
    _write_curves(run_directory / "untuned" if is_untuned else run_directory, run, result)

    # The HParams tab has a column for every setting and scalar of any of its runs. So its rows are separate runs,
    # which contain only the values that all entrants have.
    output = TensorBoardOutputFormat(str(run_directory / "result"))
    metrics = {f"result/{key}": result[key] for key in ("final_return", "steps", "cpu_seconds")}
    for tag, value in metrics.items():
        output.writer.add_scalar(tag, value, result["steps"])
    name = f"{run.entrant.name} (untuned)" if is_untuned else run.entrant.name
    write_hparams(output, {"algorithm": name, "task": run.task.name, "seed": str(run.seed)}, metrics)
    output.close()


def _write_curves(directory: Path, run: BenchmarkRun, result: dict[str, Any]) -> None:
    output = TensorBoardOutputFormat(str(directory))
    for tag, points in result["curves"].items():
        for step, value in points:
            output.writer.add_scalar(tag, value, step)
    for point in result["evaluations"]:
        output.writer.add_scalar("eval/mean_reward", point["mean_return"], point["steps"])
        output.writer.add_scalar("time/cpu_seconds", point["cpu_seconds"], point["steps"])
    for key in ("steps_to_solve", "seconds_to_solve"):
        if result[key] is not None:
            output.writer.add_scalar(f"result/{key}", result[key], result["steps"])
    if run.entrant.is_trainable:
        settings = "\n".join(f"{name}: {value}" for name, value in result["settings"].items())
        output.writer.add_text("settings", format_code_block(settings))
    else:
        for step in (0, run.config.timesteps or run.config.agent_budget):  # a horizontal line
            output.writer.add_scalar("eval/mean_reward", result["final_return"], step)
    output.close()
