"""Safe policy improvement: deploy a candidate policy only if off-policy evaluation shows a gain over the baseline.

The baseline is the deployed policy, or the behaviour policy if the model has none.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data import Transitions
from ..learners import Learner
from ..learners.features.history_selection import get_memory_advice, select_history_features
from ..learners.features.regression import use_one_thread
from ..learners.features.representation import LearnerConfig, attach_ood_detector
from ..policy.fit_report import BETTER, CLONE, GREEDY, KEPT, REGULARISED, RUNNING, UNPROVED, FitReport
from ..policy.history import append_history_features
from ..policy.q_function import QFunction
from .behavior_cloning import BehaviorClone, build_verified_copy, clone_behavior
from .candidates import FULL_ROUND_COUNT, build_candidate_policies, fit_folds
from .ope.controller_state import append_controller_state
from .ope.cross_fitting import CrossFitDataset, split_into_folds
from .ope.diagnostics import (
    NO_HELD_OUT_DATA,
    REJECTED_FIT,
    UNSUPPORTED_BASELINE,
    CandidateEvaluation,
    CandidateValidator,
    ChangePoint,
    FailedCheck,
    find_change_point,
)
from .ope.doubly_robust import LOG_INVERSE_DELTA, DoublyRobustEstimator
from .reporting import Decision, build_report, describe_distribution_shifts

IMPROVEMENT_REASONS = {
    CLONE: "Always taking the behaviour's most likely action gives a significant gain over the baseline.",
    REGULARISED: "The policy takes the behaviour's most likely action, except where another has a clear advantage.",
    GREEDY: "The policy takes the best of the actions that the log supports for similar observations.",
}


class ImprovementRequest(NamedTuple):
    """The inputs of `improve_policy`.

    transitions: encoded, in episode order.
    stored_count: how many of the first transitions are from earlier calls.
    deployed_policy: the model's current policy, or None.
    selection_count: how many of the first transitions were used to select `deployed_policy`.
    feature_names: of the observations.
    allow_unproved: whether to deploy the best candidate even if it fails a check.
    """

    transitions: Transitions
    stored_count: int
    deployed_policy: QFunction | None
    selection_count: int
    feature_names: Sequence[str]
    allow_unproved: bool


class DataSplit(NamedTuple):
    """The transitions of one fit, by purpose.

    training: all that the Q-function is fitted on.
    evaluation_start: the index in `training` of the first transition that may evaluate a policy.
    dataset: the transitions from that index on, split into folds.
    change_point: a change of the task within `training`, or None.
    note: a sentence for the report if the stored transitions were excluded, and otherwise "".
    """

    training: Transitions
    evaluation_start: int
    dataset: CrossFitDataset
    change_point: ChangePoint | None
    note: str = ""


def improve_policy(
    learner: Learner, request: ImprovementRequest, rng: np.random.Generator
) -> tuple[QFunction, FitReport]:
    """Fit candidate policies with `learner` on the data of `request`, and return the one to deploy and its report.

    rng: the source of all random numbers.
    """
    transitions, stored_count, deployed_policy, _, feature_names, allow_unproved = request
    config = learner.config
    history = select_history_features(config, transitions, deployed_policy, rng)
    state_names = [*feature_names, *(history.format_names(feature_names) if history else ())]
    with use_one_thread():
        # 1. Choose the transitions to train on, and those to evaluate on.
        training, evaluation_start, dataset, change_point, note = _split_data(
            config, append_history_features(transitions, config.actions, history), request, state_names, rng
        )

        # 2. Clone the behaviour policy, and build the doubly robust estimator.
        clone = clone_behavior(
            training.take_range(start=evaluation_start), dataset.representation.sample, config.actions, rng
        )
        estimator = DoublyRobustEstimator(*append_controller_state(dataset, clone, rng), deployed_policy)
        validator = CandidateValidator(
            estimator, change_point, state_names, has_internal_state=estimator.dataset is not dataset
        )

        # 3. Cross-fit the candidates: each fold evaluates the policies that were fitted on the other.
        fold_fits = fit_folds(learner, dataset, training.take_range(stop=evaluation_start), rng)
        fold_candidates = [build_candidate_policies(fit.q, clone) for fit in fold_fits]
        evaluations = [
            validator.evaluate_candidate(name, [candidates[name] for candidates in fold_candidates])
            for name in (fold_candidates[0] if fold_candidates else ())
        ]

        # 4. Refit on all training transitions.
        full_fit = learner.fit_offline(training, dataset.representation, FULL_ROUND_COUNT, rng)
        training_without_history = transitions.take_range(start=len(transitions) - len(training))
        q = attach_ood_detector(full_fit.q, config, training_without_history, history)

        # 5. Deploy the best candidate that passes every check, or else retain the baseline.
        if any(fit.is_rejected for fit in [*fold_fits, full_fit]):
            full_fit = replace(full_fit, converged=False)
            decision: Decision | FailedCheck = REJECTED_FIT
        else:
            decision = _select_candidate(
                evaluations, build_candidate_policies(q, clone), deployed_policy, validator, allow_unproved
            )
        if isinstance(decision, FailedCheck):
            decision = _use_baseline(decision, deployed_policy, q, dataset, clone, validator, rng)
        report = build_report(decision, evaluations, estimator, fold_fits, full_fit, training)

    history_advice = get_memory_advice(config, training_without_history, q, feature_names)
    report = replace(
        report,
        reason=f"{report.reason} {note}".strip(),
        advice=f"{report.advice} {history_advice}".strip(),
        running_value=estimator.baseline_value if deployed_policy else None,
        moved=(
            describe_distribution_shifts(
                deployed_policy, transitions.take_range(start=stored_count), config.category_counts, feature_names
            )
            if deployed_policy and stored_count < len(transitions)
            else ()
        ),
    )
    return (decision.q if decision.q is deployed_policy else replace(decision.q, is_offline=True)), report


def _split_data(
    config: LearnerConfig,
    transitions: Transitions,
    request: ImprovementRequest,
    state_names: Sequence[str],
    rng: np.random.Generator,
) -> DataSplit:
    """Split `transitions`, which are those of `request` with any history features, for training and evaluation."""
    dataset = split_into_folds(config, transitions, rng)
    change_point = find_change_point(dataset, state_names, candidate_index=request.stored_count)
    if change_point and 0 < request.stored_count < len(transitions):
        new_transitions = transitions.take_range(start=request.stored_count)
        dataset = split_into_folds(config, new_transitions, rng)
        return DataSplit(
            new_transitions,
            evaluation_start=0,
            dataset=dataset,
            change_point=find_change_point(dataset, state_names),
            note=f"The new rows disagree with the {request.stored_count:,} stored transitions: for similar "
            f"observations and actions, {change_point.outcome_name} has changed. The fit and this verdict use only "
            "the new rows.",
        )
    # The transitions that selected the deployed policy would overestimate its value.
    evaluation_start = request.selection_count if request.deployed_policy else 0
    if evaluation_start:
        dataset = split_into_folds(config, transitions.take_range(start=evaluation_start), rng, dataset.representation)
    return DataSplit(transitions, evaluation_start, dataset, change_point)


def _select_candidate(
    evaluations: list[CandidateEvaluation],
    candidates: dict[str, QFunction],
    deployed_policy: QFunction | None,
    validator: CandidateValidator,
    allow_unproved: bool,
) -> Decision | FailedCheck:
    """Return the decision to deploy one of `candidates`, which are fitted on all data, or the reason to deploy none.

    evaluations: the held-out evaluations of the same candidates, as fitted on the folds.
    """
    if deployed_policy and not validator.evaluate_candidate(RUNNING, [deployed_policy]).is_covered:
        evaluations = [replace(held_out, failed_check=UNSUPPORTED_BASELINE) for held_out in evaluations]
    failures = [held_out for held_out in evaluations if held_out.failed_check]
    for held_out in _rank_passing_candidates(evaluations):
        # The in-sample evaluation of the refitted policy is biased upward, so it can reject but never accept.
        name = held_out.name
        in_sample = held_out if name == CLONE else validator.evaluate_candidate(name, [candidates[name]])
        if not in_sample.failed_check:
            loss_period = max(held_out.estimate.effective_sample_size / LOG_INVERSE_DELTA, 1)  # the rule of three
            return Decision(
                BETTER,
                reason=IMPROVEMENT_REASONS[name],
                advice=f"The log cannot rule out a large loss that follows fewer than 1 in {loss_period:,.0f} of the "
                "changed decisions.",
                q=candidates[name],
                evaluations=[held_out, in_sample],
            )
        failures.append(replace(in_sample, estimate=held_out.estimate))

    best = max(failures, key=lambda failure: (failure.name != CLONE, failure.estimate.gain.value), default=None)
    failed_check = best.failed_check if best and best.failed_check else NO_HELD_OUT_DATA
    if not allow_unproved:
        return failed_check
    name = best.name if best else GREEDY
    in_sample = validator.evaluate_candidate(name, [candidates[name]])
    reason = f"{failed_check.reason} The policy is returned because allow_unproved=True."
    return Decision(UNPROVED, reason, failed_check.advice, candidates[name], [best or in_sample, in_sample])


def _rank_passing_candidates(evaluations: list[CandidateEvaluation]) -> list[CandidateEvaluation]:
    """Return the `evaluations` that passed, by descending lower bound of the gain, with the clone last.

    A candidate whose upper bound is below the clone's estimated gain comes after the clone.
    """
    clone_gain = max((each.estimate.gain.value for each in evaluations if each.name == CLONE), default=-math.inf)
    return sorted(
        (each for each in evaluations if not each.failed_check),
        key=lambda each: (each.estimate.gain.high < clone_gain, each.name == CLONE, -each.estimate.gain.low),
    )


def _use_baseline(
    failed_check: FailedCheck,
    deployed_policy: QFunction | None,
    q: QFunction,
    dataset: CrossFitDataset,
    clone: BehaviorClone,
    validator: CandidateValidator,
    rng: np.random.Generator,
) -> Decision:
    """Keep `deployed_policy`. Without one, deploy a verified copy of the behaviour on `q`, or else withhold `q`."""
    if deployed_policy:
        q, outcome = deployed_policy, "The running policy is kept."
        evaluations = [validator.evaluate_candidate(RUNNING, [q])]
    elif not (validator.has_internal_state or clone.is_near_uniform) and (copy := build_verified_copy(dataset, rng)):
        q = replace(q, behaviour=copy)
        outcome = "The logged behaviour is kept: a copy reproduces its actions in held-out episodes."
        evaluations = [validator.evaluate_candidate(CLONE, [q])]
    else:
        q = replace(build_candidate_policies(q, clone).get(CLONE, q), is_withheld=True)
        outcome = (
            "Keep the controller that made the log. No copy was verified to reproduce its actions, so this model has "
            "no policy."
        )
        evaluations = []
    return Decision(KEPT, f"{failed_check.reason} {outcome}", failed_check.advice, q, evaluations)
