"""The report of an offline fit: its decision, and the off-policy estimates that support it."""

import textwrap
from dataclasses import dataclass

import numpy as np

# The values of `FitReport.verdict`.
BETTER = "better"
KEPT = "kept"
UNPROVED = "unproved"

# The values of `FitReport.chosen`.
RUNNING = "running"
NO_POLICY = "none"
CLONE = "clone"
REGULARISED = "regularised"
GREEDY = "greedy"


@dataclass(frozen=True)
class Estimate:
    """A point estimate `value`, and the bounds `low` and `high` of its 90% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} (90% interval {self.low:.4g} to {self.high:.4g})"


@dataclass(frozen=True)
class CandidateSummary:
    """The off-policy evaluation of the candidate policy `name`.

    gain: its value minus the baseline's.
    overlap: the fraction of its decisions that the dataset supports.
    is_covered: whether the dataset's support suffices to evaluate it.
    """

    name: str
    gain: Estimate
    overlap: float
    is_covered: bool


@dataclass(frozen=True, eq=False)
class FitReport:
    """The result of `fit`. docs/offline.md explains each field.

    Values are discounted returns from the dataset's initial states.
    """

    verdict: str
    reason: str
    advice: str
    gamma: float
    logged_value: float
    estimated_value: float
    highest_value: float
    gain: Estimate
    agreement: float
    overlap: float
    chosen: str
    contenders: tuple[CandidateSummary, ...]
    rows: int
    rounds: int
    converged: bool
    held_out_bellman_error: float
    action_shares: np.ndarray
    action_coverage: np.ndarray
    is_one_step: bool
    account: str = ""
    running_value: float | None = None
    moved: tuple[str, ...] = ()

    @property
    def baseline(self) -> str:
        """The name of the policy relative to which `gain` is measured."""
        return "the logged behaviour" if self.running_value is None else "the running policy"

    def format_metrics(self) -> dict[str, str]:
        """Return the formatted value of each metric that was estimated, by its label."""
        if np.isnan(self.logged_value):  # nothing was estimated, because no transition was new
            return {}
        if self.chosen == NO_POLICY:
            return {"Value of the logged behaviour": f"{self.logged_value:.4g}"}
        deployed = {} if self.running_value is None else {"Value of the running policy": f"{self.running_value:.4g}"}
        return {
            "Value of the logged behaviour": f"{self.logged_value:.4g}",
            **deployed,
            "Value of this policy": f"{self.estimated_value:.4g}",
            "Gain": str(self.gain),
            "Agreement": f"{self.agreement:.1%} of the logged actions",
            "Overlap": f"the log covers {self.overlap:.1%} of its decisions",
        }

    def describe_values(self) -> str:
        """Return a sentence that defines the reported values and gives the sample size."""
        if self.is_one_step:
            return f"Values are mean rewards of {self.rows:,} separate decisions."
        return f"Values are returns from the start states of {self.rows:,} transitions, discounted by {self.gamma:g}."

    def __str__(self) -> str:
        paragraphs = [f"Verdict: {self.verdict}. {self.reason}", self.advice]
        lines = [textwrap.fill(paragraph, 100) for paragraph in paragraphs if paragraph]
        lines += [f"  {label + ':':31}{metric}" for label, metric in self.format_metrics().items()]
        if self.moved:
            lines += ["Since the running policy was fitted:", *(f"  {line}" for line in self.moved)]
        read_summary = [textwrap.fill(f"The log had {self.account}.", 100)] if self.account else []
        return "\n".join([*lines, self.describe_values(), *read_summary])
