"""Builds the `FitReport` of an offline fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..actions import ActionSet
from ..data import Transitions
from ..dictionaries.scaling import RobustMoments
from ..learners import OfflineFit, hyperparameters
from ..learners.features.representation import LearnerConfig
from ..policy.fit_report import KEPT, NO_POLICY, RUNNING, CandidateSummary, Estimate, FitReport
from ..policy.q_function import QFunction
from .ope.cross_fitting import CrossFitDataset
from .ope.diagnostics import CandidateEvaluation
from .ope.doubly_robust import DoublyRobustEstimator

MIN_REPORTED_MEAN_SHIFT = 0.25  # in standard deviations
REPORT_SAMPLE_SIZE = 2000
ZERO_GAIN = Estimate(0.0, 0.0, 0.0)
# Saved reports may start with this text, and `report_no_new_rows` matches it.
NO_NEW_ROWS = "The data has no new rows: the model holds them all already, so nothing has changed."


class Decision(NamedTuple):
    """The result of the safe-improvement test. `verdict`, `reason` and `advice` are those of `FitReport`.

    q: the policy to deploy.
    evaluations: of that policy, starting with the held-out one if there is one. A withheld `q` has none.
    """

    verdict: str
    reason: str
    advice: str
    q: QFunction
    evaluations: list[CandidateEvaluation]


def build_report(
    decision: Decision,
    candidate_evaluations: list[CandidateEvaluation],
    estimator: DoublyRobustEstimator,
    fold_fits: list[OfflineFit],
    full_fit: OfflineFit,
    transitions: Transitions,
) -> FitReport:
    """Return the report of `decision`.

    A fit on one fold tends to be worse than `full_fit`, whose in-sample estimate is biased upward. The gain's interval
    therefore spans the intervals of both.

    candidate_evaluations: the held-out evaluations of all candidates, from `estimator`.
    fold_fits: for each fold, the fit on the other.
    full_fit: the fit on all of `transitions`.
    """
    dataset = estimator.dataset
    # Without a policy the logged controller stays in use, and its gain is 0.
    gain, chosen, agreement, overlap = ZERO_GAIN, NO_POLICY, 1.0, 1.0
    if decision.evaluations:
        gains = [estimator.compute_gain_interval(evaluation.estimate) for evaluation in decision.evaluations]
        gain = Estimate(gains[0].value, min(each.low for each in gains), max(each.high for each in gains))
        final = decision.evaluations[-1]
        chosen, agreement, overlap = final.name, final.estimate.agreement, 1 - final.estimate.unsupported_rate
    return FitReport(
        verdict=decision.verdict,
        reason=decision.reason,
        advice=decision.advice,
        gamma=dataset.trajectories.gamma,
        logged_value=estimator.logged_value,
        estimated_value=estimator.baseline_value + gain.value,
        highest_value=estimator.value_range.high,
        gain=gain,
        agreement=agreement,
        overlap=overlap,
        chosen=chosen,
        contenders=tuple(
            CandidateSummary(
                evaluation.name,
                estimator.compute_gain_interval(evaluation.estimate),
                1 - evaluation.estimate.unsupported_rate,
                evaluation.is_covered,
            )
            for evaluation in candidate_evaluations
        ),
        rows=len(transitions),
        rounds=full_fit.round_count,
        converged=full_fit.converged,
        held_out_bellman_error=_compute_bellman_error(dataset, [fit.q for fit in fold_fits]) if fold_fits else np.nan,
        action_shares=_compute_action_fractions(transitions, dataset.config.actions),
        action_coverage=_compute_action_coverage(decision.q, transitions),
        is_one_step=dataset.is_one_step,
    )


def report_no_new_rows(
    last_report: FitReport | None, q: QFunction, stored: Transitions, config: LearnerConfig, allow_unproved: bool
) -> FitReport:
    """Return the report of a `fit` that changes nothing, since all its rows are in `stored` and `q` is from those.

    last_report: of the fit that produced `q`, or None if `q` was learned online under `config`.
    allow_unproved: the argument of this `fit`.
    """
    if last_report is None:
        last_report = FitReport(
            verdict=KEPT,
            reason="",
            advice="",
            gamma=config.settings.gamma,
            logged_value=np.nan,
            estimated_value=np.nan,
            highest_value=q.bounds.high,
            gain=ZERO_GAIN,
            agreement=np.nan,
            overlap=np.nan,
            chosen=RUNNING,
            contenders=(),
            rows=len(stored),
            rounds=0,
            converged=False,
            held_out_bellman_error=np.nan,
            action_shares=_compute_action_fractions(stored, config.actions),
            action_coverage=_compute_action_coverage(q, stored),
            is_one_step=bool(stored.terminated.all()),
        )
    if q.is_withheld or allow_unproved:  # the last verdict is still valid
        return replace(last_report, reason=f"{NO_NEW_ROWS} {last_report.reason.removeprefix(NO_NEW_ROWS).strip()}")
    return replace(
        last_report,
        verdict=KEPT,
        reason=f"{NO_NEW_ROWS} The running policy is kept.",
        advice="What would help: transitions that were logged since the last fit.",
        gain=ZERO_GAIN,
        chosen=RUNNING,
        contenders=(),
        running_value=last_report.estimated_value,
        moved=(),
    )


def _compute_action_fractions(transitions: Transitions, action_set: ActionSet) -> np.ndarray:
    """Return the fraction (heads,) of the transitions that take each action."""
    heads = action_set.get_head_indices(transitions.actions).ravel()
    return np.bincount(heads, minlength=action_set.n_heads) / len(transitions)


def _compute_bellman_error(dataset: CrossFitDataset, fold_q_functions: list[QFunction]) -> float:
    """Return the root mean squared Bellman error of each fold's Q-function on that fold, which is held out from it."""
    action_set, trajectories = dataset.config.actions, dataset.trajectories
    errors = []
    for fold, q in enumerate(fold_q_functions):
        indices = np.flatnonzero(dataset.folds[: trajectories.transition_count] == fold)
        indices = indices[:: len(indices) // REPORT_SAMPLE_SIZE + 1]
        states = trajectories.states[
            np.r_[indices, trajectories.next_state_indices[indices]], : len(q.feature_moments.centre)
        ]
        scores = q.compute_scores(states)
        max_scores, next_max_scores = np.split(
            action_set.compute_max_values(scores, q.predict_action_mask(states, action_set)), 2
        )
        actions = dataset.transitions.actions[indices]
        values = q.bounds.to_q_values(action_set.compute_values(scores, actions), max_scores)
        targets = dataset.transitions.rewards[indices] + trajectories.discounts[indices] * q.bounds.to_state_values(
            next_max_scores
        )
        # The value of an unsupported action is a penalty, not an estimate.
        is_supported = np.isclose(action_set.compute_values(q.is_supported(scores), actions), 1)
        errors.append((targets - values)[is_supported if is_supported.any() else slice(None)])
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def _compute_action_coverage(q: QFunction, transitions: Transitions) -> np.ndarray:
    """Return the fraction (heads,) of the logged states in which `q` does not mask each action as unsupported."""
    states = transitions.observations[:: len(transitions) // REPORT_SAMPLE_SIZE + 1]
    if q.tabular_pair_count:
        return (q.compute_scores(states) != q.bounds.offset).mean(axis=1)
    return q.action_support.predict_mask(states).mean(axis=1) if q.action_support else np.ones(len(q.weights))


def describe_distribution_shifts(
    q: QFunction, transitions: Transitions, category_counts: np.ndarray, feature_names: Sequence[str]
) -> tuple[str, ...]:
    """Return a line for the reward and for each continuous feature whose mean or standard deviation has shifted.

    q: the deployed policy, which stores the moments of its training data.
    transitions: the new data.
    category_counts: (d,) for each of `feature_names`, and 0 for a continuous feature.
    """
    columns = np.flatnonzero(category_counts == 0)
    values = np.c_[transitions.rewards, transitions.observations[:, columns]]
    new = RobustMoments.from_states(values[:: len(transitions) // hyperparameters.SAMPLE_SIZE + 1])
    old_rewards = (
        q.ood_detector.reward_moments if q.ood_detector else RobustMoments(np.full(1, np.nan), np.full(1, np.nan))
    )
    old = RobustMoments(
        np.r_[old_rewards.centre, q.feature_moments.centre[columns]],
        np.r_[old_rewards.scale, q.feature_moments.scale[columns]],
    )
    has_shifted = (
        (np.abs(new.centre - old.centre) > MIN_REPORTED_MEAN_SHIFT * old.scale)
        | (new.scale > 2 * old.scale)
        | (2 * new.scale < old.scale)
    )
    names = ["the reward", *(feature_names[column] for column in columns.tolist())]
    return tuple(
        f"{names[index]} has moved from {old.centre[index]:.3g} ± {old.scale[index]:.2g} "
        f"to {new.centre[index]:.3g} ± {new.scale[index]:.2g}"
        for index in np.flatnonzero(
            has_shifted & ~(np.isclose(new.centre, old.centre) & np.isclose(new.scale, old.scale))
        )
    )
