"""Checks of the assumptions of an off-policy estimate. A failed check gives its reason, and the data to collect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from ...policy.fit_report import CLONE
from ...policy.q_function import QFunction
from .cross_fitting import FOLDS, CrossFitDataset
from .doubly_robust import DoublyRobustEstimator, OffPolicyEstimate

# A policy is covered if its unsupported rate is at most the first, plus the second times its deviation rate.
MAX_UNSUPPORTED_RATE = 0.01
MAX_UNSUPPORTED_DEVIATION_RATE = 0.15
MIN_RELATIVE_GAIN = 1e-4  # of the range of possible values; less may be rounding error
MAX_DRIFT = 0.5  # beyond the support of the data, in standard deviations of a feature
MIN_MEAN_SHIFT = 1.0  # in standard deviations; a policy that moves a feature this far may leave the support
BOUNDARY_STATE_COUNT = 32
BOUNDARY_OFFSETS = np.linspace(0.5, 3.0, BOUNDARY_STATE_COUNT)  # in standard deviations beyond the support
MIN_ACTION_EFFECT = 0.25  # on the feature's step, as a fraction of the root mean squared step

CHANGE_POINT_SEGMENT_COUNT = 4  # equal segments of the episodes; each boundary between two is tested
CHANGE_POINT_FEATURE_COUNT = 8  # features whose next values are tested, in addition to the reward
CHANGE_POINT_ERROR_RATE = 0.01  # familywise
MIN_CHANGE_SIZE = 0.05  # in standard deviations of the outcome

EXPLORATION_REMEDY = "a log in which about 10% of the actions are chosen at random"
SAMPLE_SIZE_REMEDY = "more transitions, some with actions chosen at random"


class FailedCheck(NamedTuple):
    """The `reason` why an estimate shows no gain, as a sentence, and the `remedy`, as a noun phrase."""

    reason: str
    remedy: str

    @property
    def advice(self) -> str:
        """The remedy as a sentence."""
        return f"What would help: {self.remedy}."


DELAYED_EFFECTS = FailedCheck(
    "Actions have delayed effects: they change later rewards in a way that the next observation does not show.",
    "features that show the pending effects, such as the last few actions and observations",
)
NO_HELD_OUT_DATA = FailedCheck(
    "The log is one short episode, so there are no held-out transitions to evaluate a policy on.", SAMPLE_SIZE_REMEDY
)
UNSUPPORTED_BASELINE = FailedCheck(
    "The new transitions do not cover the running policy, so its value and any gain over it cannot be estimated.",
    "a log of that policy, from Policy.explore; or a new model, whose baseline is the logged behaviour",
)
DETERMINISTIC_BEHAVIOR = FailedCheck(
    "The logged behaviour is almost deterministic given the observation, so the effect of other actions cannot be "
    "estimated.",
    EXPLORATION_REMEDY,
)
INTERNAL_STATE = FailedCheck(
    "The controller has internal state: its past actions and observations predict its actions, so they are not "
    "random, and the effect of other actions cannot be estimated.",
    f"{EXPLORATION_REMEDY}, with a column for the controller's state, such as its integrator or timer",
)
REJECTED_FIT = FailedCheck("The fit of the Q-function diverged, and was rejected.", "a lower gamma, or a higher ridge")


@dataclass(frozen=True)
class CandidateEvaluation:
    """A candidate policy's `estimate`, whether it passes `check_support`, and the check that it failed, if any."""

    name: str
    estimate: OffPolicyEstimate
    is_covered: bool
    failed_check: FailedCheck | None


@dataclass(frozen=True)
class CandidateValidator:
    """Evaluates candidate policies with `estimator`, and checks the assumptions of each estimate.

    change_point: a change of the task within the dataset, or None.
    feature_names: of the states, for messages.
    has_internal_state: whether the estimator's states end with an estimate of the controller's state.
    """

    estimator: DoublyRobustEstimator
    change_point: ChangePoint | None
    feature_names: Sequence[str]
    has_internal_state: bool

    def evaluate_candidate(self, name: str, policies: list[QFunction]) -> CandidateEvaluation:
        """Evaluate the candidate `name`, whose `policies` are either one for all states or one for each fold."""
        estimator = self.estimator
        dataset = estimator.dataset
        estimate = estimator.evaluate_policy(estimator.predict_actions(policies))
        support_failure = check_support(estimate, dataset, self.feature_names)
        failure = support_failure or check_gain_significance(
            estimate, MIN_RELATIVE_GAIN * np.ptp(estimator.value_range)
        )
        if not failure and len(policies) == 1:
            failure = check_recovery(policies[0], estimate, estimator, self.feature_names)

        # A defect of the dataset takes precedence, since it is the cause of any failure above.
        if self.change_point:
            failure = self.change_point.to_failed_check()
        elif not estimator.clone.is_stochastic and self.has_internal_state:
            failure = INTERNAL_STATE
        elif not estimator.clone.is_stochastic and (failure or name == CLONE):  # a clone differs only by its errors
            failure = DETERMINISTIC_BEHAVIOR
        elif not np.ptp(dataset.transitions.rewards) and not np.ptp(dataset.trajectories.discounts):
            failure = FailedCheck(
                f"Every reward is {dataset.transitions.rewards[0]:.4g}, so all policies have the same value.",
                "transitions whose rewards differ",
            )
        return CandidateEvaluation(name, estimate, is_covered=not support_failure, failed_check=failure)


def check_support(
    estimate: OffPolicyEstimate, dataset: CrossFitDataset, feature_names: Sequence[str]
) -> FailedCheck | None:
    """Return a failed check if the policy of `estimate` takes actions or reaches states that `dataset` lacks.

    feature_names: the names of the state features, for the message.
    """
    max_rate = MAX_UNSUPPORTED_RATE + MAX_UNSUPPORTED_DEVIATION_RATE * estimate.deviation_rate
    if estimate.unsupported_rate > max_rate:
        return FailedCheck(
            f"The overlap is too low: in {estimate.unsupported_rate:.1%} of its decisions (limit {max_rate:.1%}), the "
            "policy takes an action that the log almost never has for similar observations.",
            EXPLORATION_REMEDY,
        )
    coordinate = np.abs(estimate.drift).argmax()
    if abs(estimate.drift[coordinate]) > MAX_DRIFT:
        column = dataset.representation.sample.inputs.columns[coordinate]
        name = feature_names[column] if column < len(feature_names) else "the controller's internal state"
        return _describe_drift(name, estimate.drift[coordinate])
    return None


def check_recovery(
    q: QFunction, estimate: OffPolicyEstimate, estimator: DoublyRobustEstimator, feature_names: Sequence[str]
) -> FailedCheck | None:
    """Return a failed check if the policy of `q` shifts a feature toward the data's boundary, and further beyond it.

    `estimate` uses only the logged states, so it misses a rare exit from which the policy never returns.
    estimator: the one that produced `estimate`.
    feature_names: the names of the state features, for the message.
    """
    dataset = estimator.dataset
    trajectories, action_set, scaler = (
        dataset.trajectories,
        dataset.config.actions,
        dataset.representation.sample.inputs,
    )
    feature_count = len(q.feature_moments.centre)
    is_continuous_feature = np.isnan(scaler.category_codes) & (scaler.columns < feature_count)
    for coordinate in np.flatnonzero(is_continuous_feature & (np.abs(estimate.mean_shifts) > MIN_MEAN_SHIFT)):
        # Query the policy in the most extreme logged states, with this feature moved beyond its logged range.
        column, direction = scaler.columns[coordinate], np.sign(estimate.mean_shifts[coordinate])
        signed_values = direction * estimator.standardized_states[:, coordinate]
        boundary_indices = np.argsort(-signed_values[: trajectories.transition_count])[:BOUNDARY_STATE_COUNT]
        states = trajectories.states[boundary_indices, :feature_count].astype(float)
        states[:, column] = states[0, column] + direction * scaler.scale[coordinate] * BOUNDARY_OFFSETS[: len(states)]
        masks = None if estimator.action_masks is None else estimator.action_masks[:, boundary_indices]
        policy_actions = dataset.transitions.actions.copy()
        policy_actions[boundary_indices] = action_set.select_greedy(
            q.compute_preferences(states, action_set, masks), masks
        )

        # Predict the feature's outward step at the boundary, under those actions and under the logged ones.
        steps = signed_values[trajectories.next_state_indices] - signed_values[: trajectories.transition_count]
        coefficients = dataset.outcome_model.fit_coefficients(steps[:, None])[:, :, 0]
        policy_step = dataset.predict_outcome(coefficients, policy_actions)[boundary_indices].mean()
        logged_step = dataset.predict_outcome(coefficients, dataset.transitions.actions)[boundary_indices].mean()
        if policy_step > max(logged_step + MIN_ACTION_EFFECT * np.sqrt(np.mean(steps**2)), 0):
            return _describe_drift(feature_names[column], direction)
    return None


def _describe_drift(feature_name: str, direction: float) -> FailedCheck:
    comparison = "higher" if direction > 0 else "lower"
    return FailedCheck(
        f"The policy would leave the logged states: it drives {feature_name} {comparison} than the log covers.",
        f"a log that reaches {comparison} values of {feature_name}, if that is safe",
    )


def check_gain_significance(estimate: OffPolicyEstimate, min_gain: float) -> FailedCheck | None:
    """Return the first check that fails to show a gain above `min_gain` in `estimate`, or None if all pass."""
    gain = estimate.gain
    if estimate.gain_with_delayed_effects and min(gain.low, estimate.gain_with_delayed_effects.low) <= min_gain:
        return DELAYED_EFFECTS
    if gain.value - gain.sampling_margin <= min_gain:
        return FailedCheck(
            f"The best candidate's gain is not significant: {gain.value:.4g} ± {gain.sampling_margin:.4g}, and its "
            f"lower bound must exceed {min_gain:.4g}.",
            SAMPLE_SIZE_REMEDY,
        )
    if gain.low <= min_gain:
        return FailedCheck(
            f"A few losses as large as the worst in the log could cancel the gain of {gain.value:.4g}: with them, its "
            f"lower bound is {gain.low:.4g}.",
            "more transitions with the other actions, to estimate the frequency of such losses",
        )
    if gain.low - estimate.matching_bias <= min_gain:
        return FailedCheck(
            "The logged states are too sparse for nearest-neighbour matching: its estimated bias of "
            f"{estimate.matching_bias:.4g} cancels the gain's lower bound of {gain.low:.4g}.",
            "several times as many transitions",
        )
    return None


class ChangePoint(NamedTuple):
    """A change of the reward or of the dynamics within a dataset.

    transition_index: of the first transition after the change, in the full dataset.
    outcome_name: what changed, as a noun phrase.
    """

    transition_index: int
    outcome_name: str

    def to_failed_check(self) -> FailedCheck:
        """Return the failure of the assumption that the task is stationary."""
        return FailedCheck(
            f"The task is not stationary: for similar observations and actions, {self.outcome_name} differs before "
            f"and after about row {self.transition_index:,}.",
            "only the rows since the change, or a feature that distinguishes the two periods",
        )


def find_change_point(
    dataset: CrossFitDataset, feature_names: Sequence[str], candidate_index: int = 0
) -> ChangePoint | None:
    """Return the most significant change point in `dataset`, or None if none is significant.

    One regression is fitted to all transitions, so a change leaves residuals of opposite signs on its two sides. Their
    pattern is learned on one fold and tested on the other, by a two-sample t-test on episodes with Bonferroni's
    correction.

    feature_names: of the states, for the result's `outcome_name`.
    candidate_index: an index in the full dataset at which a change is likely, to test besides the fixed boundaries.
    """
    scaler = dataset.representation.sample.inputs
    top_indices = scaler.get_top_indices(CHANGE_POINT_FEATURE_COUNT)
    residuals = dataset.compute_outcome_residuals(top_indices)

    # A boundary is the id of the first episode after a possible change.
    lengths = np.bincount(dataset.episode_ids)
    episode_count = len(lengths)
    candidate = int(np.cumsum(lengths).searchsorted(np.sum(dataset.source_indices < candidate_index), "right"))
    fixed = {index * episode_count // CHANGE_POINT_SEGMENT_COUNT for index in range(CHANGE_POINT_SEGMENT_COUNT)}
    boundaries = sorted(each for each in {candidate, *fixed} if len(FOLDS) <= each <= episode_count - len(FOLDS))
    if not boundaries:
        return None
    is_after = dataset.episode_ids[:, None] >= boundaries
    contrasts = residuals[:, None] * (is_after - is_after.mean(axis=0))[:, :, None]  # (n, boundaries, outcomes)
    patterns = dataset.outcome_model.predict_out_of_fold(contrasts.reshape(len(residuals), -1)).reshape(contrasts.shape)
    patterns /= np.sqrt(np.mean(patterns**2, axis=0)) + np.finfo(np.float32).tiny
    projections = dataset.sum_by_episode(patterns * residuals[:, None]) / lengths.mean()

    t_scores = np.zeros(contrasts.shape[1:])
    for index, boundary in enumerate(boundaries):
        before, after = np.split(projections[:, index], [boundary])
        difference = after.mean(axis=0) - before.mean(axis=0)
        pooled_variance = (len(before) * before.var(axis=0) + len(after) * after.var(axis=0)) / (episode_count - 2)
        # The folds test each other's patterns, which doubles the variance.
        standard_error = np.sqrt(len(FOLDS) * pooled_variance * (1 / len(before) + 1 / len(after)))
        t_scores[index] = np.where(difference > MIN_CHANGE_SIZE, difference / (standard_error + np.finfo(float).eps), 0)
    if t_scores.max() < stats.t.isf(CHANGE_POINT_ERROR_RATE / t_scores.size, episode_count - 2):
        return None
    boundary_index, outcome_index = divmod(int(t_scores.argmax()), t_scores.shape[1])
    return ChangePoint(
        transition_index=int(dataset.source_indices[dataset.episode_ids.searchsorted(boundaries[boundary_index])]),
        outcome_name=(
            f"the next value of {feature_names[scaler.columns[top_indices[outcome_index - 1]]]}"
            if outcome_index
            else "the reward"
        ),
    )
