"""The report of an offline fit, as an HTML page with plots."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..data import Transitions
from ..explaining import Explanation
from ..explaining.labels import LabelFormatter
from ..policy.fit_report import FitReport
from ..policy.history import append_history_features
from ..policy.policy import Policy
from .pages import NO_MATHTEXT_RC_PARAMS, PLOT_COLORS, render_element, render_figure, render_table, write_page

CANDIDATE_LABELS = {"clone": "Cloned policy", "regularised": "Regularised policy", "greedy": "Greedy policy"}
MAX_PLOTTED_ACTIONS = 40
FIT_METHOD_TEXT = """Every value is an off-policy estimate from the dataset. A fitted policy is evaluated only on
held-out transitions, and is then refitted on all transitions. A gain counts only if the dataset passes tests of the
estimator's assumptions. Unobserved confounders are not accounted for."""


def write_fit_page(path: Path, policy: Policy, transitions: Transitions, read_report: str) -> None:
    """Write the fit report of `policy` to `path`.

    transitions: the encoded transitions that `policy` was fitted on.
    read_report: how the table was parsed, or "" if the source was not a table.
    """
    report = policy.fit_report
    assert report is not None
    explanation = None if policy.get_fitted_q().is_withheld else Explanation(policy, transitions)
    formatter = LabelFormatter(
        policy, append_history_features(transitions, policy.actions, policy.history_features).observations
    )
    with mpl.rc_context(NO_MATHTEXT_RC_PARAMS):
        figure = Figure(figsize=(11, 3.2), layout="constrained")
        gain_axes, action_axes = figure.subplots(1, 2)
        _draw_gains(gain_axes, report)
        _draw_action_frequencies(action_axes, report, formatter, explanation)
        body = [
            render_element("p", f"Verdict: {report.verdict}. {report.reason}", "lead"),
            render_element("p", report.advice),
            render_table(pd.DataFrame({"Estimate": report.format_metrics()})),
            render_element("p", report.describe_values(), "note"),
            render_figure(figure, "The gain of each candidate policy, and the frequency of each action"),
        ]
    if report.moved:
        body += [
            render_element("h2", "Since the running policy was fitted"),
            *(render_element("p", line) for line in report.moved),
        ]
    if explanation:
        body += [
            render_element("h2", "The policy"),
            render_element("pre", str(explanation.rules)),
            render_element("pre", str(explanation.departures or "")),
            render_figure(explanation.figure(), "The value and the action over the two most important features"),
        ]
    body += [
        render_element("h2", "The dataset"),
        render_element("p", f"Features: {', '.join(policy.coder.feature_names)}"),
    ]
    if read_report:
        body.append(render_element("pre", read_report))
    write_page(
        path, "A policy from logged data", [*body, render_element("h2", "Method"), render_element("p", FIT_METHOD_TEXT)]
    )


def _draw_gains(axes: Axes, report: FitReport) -> None:
    labels = []
    for index, candidate in enumerate(report.contenders):
        is_chosen = candidate.name == report.chosen
        labels.append(CANDIDATE_LABELS[candidate.name] + ("\n(returned)" if is_chosen else ""))
        if candidate.is_covered:
            color = PLOT_COLORS[0] if is_chosen else "#888888"
            max_gain = report.highest_value - report.estimated_value + report.gain.value
            axes.plot(
                [candidate.gain.low, min(candidate.gain.high, max_gain)], [index, index], color=color, linewidth=3
            )
            axes.plot(candidate.gain.value, index, "o", color=color, markersize=9)
        else:
            axes.text(
                0.5,
                index,
                "not covered by the dataset",
                ha="center",
                va="center",
                backgroundcolor="white",
                transform=axes.get_yaxis_transform(),
            )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(title=f"Gain over {report.baseline}, with 90% intervals", ylim=(max(len(labels), 1) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_action_frequencies(
    axes: Axes, report: FitReport, formatter: LabelFormatter, explanation: Explanation | None
) -> None:
    """Plot the action frequencies of the dataset, and of the policy unless `explanation` is None."""
    frequencies = {"logged": report.action_shares}
    if explanation:
        policy, states = explanation.policy, explanation.states
        heads = policy.actions.get_head_indices(policy.select_actions(states, policy.get_action_mask(states))).ravel()
        frequencies["this policy"] = np.bincount(heads, minlength=policy.actions.n_heads) / len(states)
    plotted_heads = np.sort(np.argsort(-np.sum(list(frequencies.values()), axis=0))[:MAX_PLOTTED_ACTIONS])
    tick_positions = np.arange(len(plotted_heads))
    for label, offset, color in zip(frequencies, (-0.2, 0.2), ("#888888", PLOT_COLORS[0]), strict=False):
        axes.bar(tick_positions + offset, frequencies[label][plotted_heads], 0.4, color=color, label=label)
    tick_labels = [formatter.format_head(head) for head in plotted_heads]
    axes.set_xticks(tick_positions, tick_labels, rotation=90 if len("".join(tick_labels)) > 50 else 0)
    axes.set_title("Frequency of each action, on the logged states")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.spines[["top", "right"]].set_visible(False)
