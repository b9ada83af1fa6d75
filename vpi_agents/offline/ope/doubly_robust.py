"""The cross-fitted, doubly robust estimate of a target policy's gain over a baseline policy.

1. LSTD(lambda) fits the behaviour policy's state values, which give each transition a TD error.
2. A ridge regression, the outcome model, predicts that TD error for any action: it estimates the advantage.
3. Matching or inverse propensity weighting gives the target policy's discounted occupancy, and from that a
   marginalized importance weight for each transition.
4. By the performance difference lemma, the gain is the occupancy-weighted sum of the predicted advantages (the direct
   method), plus the importance-weighted residuals of the outcome model. It is consistent if either part is correct.
5. The influence function, summed within episodes, gives the standard error for a Bernstein-style interval.

Steps 1 and 2 are cross-fitted: each fold uses the models of the other.
Shapes: n transitions, N states (those of `TrajectoryBatch`), k standardized state coordinates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from ...learners.action_constraints import fit_mask_model, get_allowed_actions
from ...learners.trajectories import compute_discounted_cumsum, compute_value_range
from ...policy.fit_report import Estimate
from ...policy.q_function import QFunction
from ..behavior_cloning import BehaviorClone
from .cross_fitting import FOLDS, CrossFitDataset
from .importance_weights import (
    ActionDistribution,
    MatchingWeights,
    NearestNeighborMatcher,
    compute_propensity_weights,
    count_draws,
    solve_matched_chain,
)

LSTD_TRACE_DECAY = 0.5
LSTD_RIDGES = (0.01, 10.0)  # the low ridge resolves the cost of a rare state, and the high ridge gives smooth values
DELAYED_EFFECT_TRACE_DECAYS = (0.5, 0.8, 0.95, 1.0)  # for sums of the residuals that follow a transition
LOG_INVERSE_DELTA = -np.log(0.05)  # in Bernstein's bound, for each end of a 90% interval
Z_MULTIPLIER = np.sqrt(2 * LOG_INVERSE_DELTA)  # the number of standard errors in that bound
SUPPORT_QUANTILE = 0.01  # the fraction of the logged states beyond each end of a coordinate's support


class BernsteinEstimate(NamedTuple):
    """An estimate with a Bernstein-style 90% interval: a variance term, plus a range term on each side.

    standard_error: of `value`, clustered by `episode_count` episodes.
    max_negative_term, max_positive_term: the largest amounts that one transition subtracts from `value`, and adds.
    """

    value: float
    standard_error: float
    episode_count: int
    max_negative_term: float
    max_positive_term: float

    @classmethod
    def from_influence(
        cls, value: float, episode_influence: np.ndarray, transition_terms: np.ndarray
    ) -> BernsteinEstimate:
        """Return `value` with the variance of `episode_influence` (episodes,), and the range of `transition_terms`."""
        episode_count = len(episode_influence)
        return cls(
            value=float(value),
            standard_error=float(episode_count * np.sqrt(episode_influence.var() / max(episode_count - 1, 1))),
            episode_count=episode_count,
            max_negative_term=-transition_terms.min(initial=0),
            max_positive_term=transition_terms.max(initial=0),
        )

    def clip_interval(self, min_value: float, max_value: float) -> Estimate:
        """Return the value and its interval, of at least 90% confidence, clipped to `min_value` and `max_value`."""
        return Estimate(*np.clip([self.value, self.low, self.high], min_value, max_value).tolist())

    @property
    def sampling_margin(self) -> float:
        """The variance term of the bound. It uses Student's t quantile, since the variance is estimated."""
        if self.episode_count < len(FOLDS):
            return np.inf
        return float(stats.t.isf(stats.norm.sf(Z_MULTIPLIER), self.episode_count - 1) * self.standard_error)

    @property
    def low(self) -> float:
        """The lower confidence bound."""
        return self.value - self.sampling_margin - LOG_INVERSE_DELTA * self.max_negative_term

    @property
    def high(self) -> float:
        """The upper confidence bound."""
        return self.value + self.sampling_margin + LOG_INVERSE_DELTA * self.max_positive_term


class ChainSolution(NamedTuple):
    """The doubly robust evaluation of one policy, on the Markov chain that its `matches` define.

    occupancy: (N,) the discounted number of visits to each state in an episode.
    state_values: (N,) the policy's values.
    value: their mean over the start distribution.
    importance_weights: (n,) the occupancy that each transition receives as a match.
    residuals: (n,) the TD errors minus the outcome model's predictions.
    influence: (n,) the influence function: the contribution of each transition's noise to `value`.
    """

    matches: MatchingWeights
    occupancy: np.ndarray
    state_values: np.ndarray
    value: float
    importance_weights: np.ndarray
    residuals: np.ndarray
    influence: np.ndarray


class OffPolicyEstimate(NamedTuple):
    """A target policy's `value`, its `gain` over the baseline, and the statistics that the diagnostics test.

    gain_with_delayed_effects: the gain including the effects that the next state does not explain, or None if those
        are not significant.
    effective_sample_size: Kish's, of the importance weights in excess of the baseline's.
    drift: (k,) how far the policy's mean state would lie beyond the support of the data, in standard deviations.
    mean_shifts: (k,) the policy's mean state minus the behaviour's, in the same units.
    matching_bias: the part of the gain that may come from replacing states by their neighbours.
    agreement: the policy's mean probability of the logged action.
    deviation_rate: the fraction of the policy's steps that deviate from the behaviour's modal action.
    unsupported_rate: the fraction of its steps whose action has no support in the data.
    """

    value: BernsteinEstimate
    gain: BernsteinEstimate
    gain_with_delayed_effects: BernsteinEstimate | None
    effective_sample_size: float
    drift: np.ndarray
    mean_shifts: np.ndarray
    matching_bias: float
    agreement: float
    deviation_rate: float
    unsupported_rate: float


class DoublyRobustEstimator:
    """Evaluates target policies from their actions in the N states of `dataset`.

    clone: the model of the behaviour policy.
    deployed_policy: the baseline from which gains are measured. With None, the baseline is the behaviour policy.

    Attributes:
    action_masks: (heads, N) the valid actions according to the transitions' masks, or None.
    modal_actions: (N, ...) the behaviour's most likely actions.
    value_range: the lowest and highest return that the logged rewards permit.
    standardized_states: (N, k).
    logged_value: the behaviour's mean Monte Carlo return, bootstrapped where episodes are truncated.
    baseline_value: the value of `deployed_policy` if there is one, and otherwise `logged_value`.
    """

    def __init__(
        self, dataset: CrossFitDataset, clone: BehaviorClone, deployed_policy: QFunction | None = None
    ) -> None:
        trajectories = dataset.trajectories
        action_set = dataset.config.actions
        self.dataset = dataset
        self.clone = clone
        self.action_masks = get_allowed_actions(trajectories, action_set, fit_mask_model(dataset.transitions))
        self.modal_actions = clone.predict_mode(trajectories.states, self.action_masks)
        self.value_range = compute_value_range(dataset.transitions, trajectories.gamma)
        self.standardized_states = dataset.representation.sample.inputs.standardize_states(trajectories.states)[:, :-1]
        self._log_prob_gaps = clone.compute_log_prob_gaps(trajectories.states, self.action_masks)
        self._start_distribution = _compute_start_distribution(dataset)
        self._low_ridge_values, self._high_ridge_values = _fit_behavior_values(dataset).clip(*self.value_range)

        # One-step data with one discrete action uses inverse propensity weighting. All other data uses matching.
        propensities = _read_propensities(dataset)
        ones = np.ones(trajectories.transition_count)
        self._matcher = None
        if dataset.is_one_step and action_set.is_single_discrete:
            self._propensities = np.where(
                np.isnan(propensities), clone.estimate_propensities(dataset.transitions), propensities
            )
            behavior_matches = compute_propensity_weights(
                dataset, ones, ActionDistribution.from_draws([dataset.transitions.actions])
            )
        else:
            # A Box's propensities mix probabilities with densities, and its matches have similar actions in any case.
            uses_propensities = not action_set.is_continuous and not np.isnan(propensities).any()
            self._matcher = NearestNeighborMatcher(
                dataset, propensities if uses_propensities else ones, self.modal_actions
            )
            behavior_matches = NearestNeighborMatcher(dataset, ones, modal_actions=None).match_policy(
                ActionDistribution.from_draws([self.modal_actions])  # this matcher ignores the actions
            )
        self._behavior = self._solve_doubly_robust(behavior_matches, self._low_ridge_values, policy=None)
        self.logged_value = self._compute_logged_value()

        self._baseline = (
            self._solve_policy(self.predict_actions([deployed_policy])) if deployed_policy else self._behavior
        )
        self._baseline_matching_bias = self._estimate_matching_bias(self._baseline) if deployed_policy else 0.0
        self.baseline_value = self.logged_value + float(self._baseline.value - self._behavior.value)

    def predict_actions(self, policies: list[QFunction]) -> ActionDistribution:
        """Return the actions of `policies` in the N states: either one policy for all, or one for each fold."""
        action_set = self.dataset.config.actions
        rng = np.random.default_rng(0)
        draws = np.repeat(self.modal_actions[None], count_draws(policies[0]), axis=0)
        for fold, q in enumerate(policies):
            is_in_fold = self.dataset.folds % len(policies) == fold
            masks = None if self.action_masks is None else self.action_masks[:, is_in_fold]
            # The policy does not read the controller-state features that may follow its own.
            states = self.dataset.trajectories.states[is_in_fold, : len(q.feature_moments.centre)]
            for draw in draws:
                draw[is_in_fold] = action_set.select_greedy(
                    q.compute_preferences(states, action_set, masks, rng), masks
                )
        return ActionDistribution.from_draws(draws)

    def evaluate_policy(self, policy: ActionDistribution) -> OffPolicyEstimate:
        """Return the estimate for `policy`. It is valid only if no fold's actions were fitted on its own rewards."""
        target = self._solve_policy(policy)
        excess_weights = np.maximum(target.importance_weights - self._baseline.importance_weights, 0)

        def build_estimate(value: float, influence: np.ndarray) -> BernsteinEstimate:
            return BernsteinEstimate.from_influence(
                value, self.dataset.sum_by_episode(influence), transition_terms=excess_weights * target.residuals
            )

        gain_influence = target.influence - self._baseline.influence
        gain = build_estimate(target.value - self._baseline.value, gain_influence)

        # A delayed cost must exceed its own sampling error. A delayed benefit must exceed the gain's as well.
        terms_by_decay = self._compute_delayed_effects(target)
        delayed_effects = [build_estimate(terms.sum(), terms) for terms in terms_by_decay]
        has_delayed_effects = not all(
            -Z_MULTIPLIER * effect.standard_error
            <= effect.value
            <= Z_MULTIPLIER * (effect.standard_error + gain.standard_error)
            for effect in delayed_effects
        )
        delayed_terms = terms_by_decay[-1] * has_delayed_effects

        state_distribution = target.occupancy / target.occupancy.sum()
        behavior_distribution = self._behavior.occupancy / self._behavior.occupancy.sum()
        is_modal = [self.dataset.config.actions.are_close(self.modal_actions, actions) for actions in policy.actions]
        support_probabilities = target.matches.exact_match_probabilities
        if not (self.dataset.representation.tabular and self._matcher):  # tabular states have no neighbours
            is_supported = [self.clone.is_supported(self._log_prob_gaps, actions) for actions in policy.actions]
            support_probabilities = np.maximum(
                support_probabilities, policy.compute_expectation(np.logical_or(is_modal, is_supported))
            )
        return OffPolicyEstimate(
            value=build_estimate(
                self.baseline_value + gain.value + delayed_terms.sum(), target.influence + delayed_terms
            ),
            gain=gain,
            gain_with_delayed_effects=(
                build_estimate(gain.value + delayed_terms.sum(), gain_influence + delayed_terms)
                if has_delayed_effects
                else None
            ),
            effective_sample_size=float(excess_weights.sum() ** 2 / (excess_weights @ excess_weights or 1.0)),
            drift=self._estimate_drift(target),
            mean_shifts=(state_distribution - behavior_distribution) @ self.standardized_states,
            matching_bias=self._estimate_matching_bias(target) - self._baseline_matching_bias,
            agreement=self._compute_agreement(policy),
            deviation_rate=float(1 - state_distribution @ policy.compute_expectation(is_modal)),
            unsupported_rate=float(state_distribution @ (1 - support_probabilities)),
        )

    def compute_gain_interval(self, estimate: OffPolicyEstimate) -> Estimate:
        """Return the gain of `estimate`, clipped so that the policy's value lies in `value_range`.

        `baseline_value` is itself an estimate, so the interval may exceed that range by its sampling margin.
        """
        baseline = BernsteinEstimate.from_influence(
            self.baseline_value, self.dataset.sum_by_episode(self._baseline.influence), transition_terms=np.zeros(0)
        )
        margin = min(baseline.sampling_margin, np.ptp(self.value_range))
        min_gain, max_gain = np.array(self.value_range) - baseline.value
        gain = (estimate.gain_with_delayed_effects or estimate.gain).clip_interval(min_gain - margin, max_gain + margin)
        return replace(gain, value=float(np.clip(gain.value, min_gain, max_gain)))

    def _solve_policy(self, policy: ActionDistribution) -> ChainSolution:
        """Return the doubly robust evaluation of the target `policy`."""
        matches = (
            self._matcher.match_policy(policy)
            if self._matcher
            else compute_propensity_weights(self.dataset, self._propensities, policy)
        )
        # The low-ridge detail is specific to the behaviour, so it is shrunk as the policy's agreement falls.
        value_detail = self._low_ridge_values - self._high_ridge_values
        initial_values = self._high_ridge_values + self._compute_agreement(policy) * value_detail
        return self._solve_doubly_robust(matches, initial_values, policy)

    def _solve_doubly_robust(
        self, matches: MatchingWeights, initial_values: np.ndarray, policy: ActionDistribution | None
    ) -> ChainSolution:
        """Correct `initial_values` (N,) to the values of `policy`, or of the behaviour if `policy` is None."""
        dataset = self.dataset
        trajectories = dataset.trajectories

        # The direct method: the outcome model predicts the advantage of the policy's action in each state.
        td_errors = trajectories.compute_td_errors(initial_values)
        coefficients = dataset.outcome_model.fit_coefficients(td_errors[:, None])[:, :, 0]
        residuals = td_errors - dataset.predict_outcome(coefficients, dataset.transitions.actions)
        advantages = (
            matches.aggregate_matches(td_errors - residuals)
            if policy is None
            else policy.compute_expectation([dataset.predict_outcome(coefficients, draw) for draw in policy.actions])
        )

        # The doubly robust correction adds the matches' residuals. The discounted sum is the error of `initial_values`.
        occupancy, value_corrections = solve_matched_chain(
            dataset, matches, self._start_distribution, rewards=advantages + matches.aggregate_matches(residuals)
        )
        state_values = initial_values + value_corrections
        importance_weights = matches.allocate_to_transitions(occupancy)

        # The influence function has terms for the noise in a transition's reward and in its next state...
        next_corrections = trajectories.discounts * value_corrections[trajectories.next_state_indices]
        expected_next_corrections = matches.aggregate_matches(next_corrections)
        transition_influence = importance_weights * (residuals + next_corrections) - matches.allocate_to_transitions(
            occupancy * expected_next_corrections
        )
        # ...and for the noise in its episode's start state, relative to the mean of the fold.
        start_values = initial_values + advantages + expected_next_corrections
        fold_means = np.bincount(dataset.folds, self._start_distribution * start_values) * len(np.unique(dataset.folds))
        start_influence = self._start_distribution * (start_values - fold_means[dataset.folds])
        return ChainSolution(
            matches=matches,
            occupancy=occupancy,
            state_values=state_values,
            value=self._start_distribution @ state_values,
            importance_weights=importance_weights,
            residuals=residuals,
            influence=transition_influence + start_influence[: trajectories.transition_count],
        )

    def _compute_logged_value(self) -> float:
        """Return the mean Monte Carlo return of the episodes, with the behaviour's value after a truncation."""
        trajectories = self.dataset.trajectories
        next_values = self._behavior.state_values.clip(*self.value_range)[trajectories.next_state_indices]
        returns = trajectories.compute_monte_carlo_returns(next_values)
        is_start = (
            self.dataset.is_start
            if self.dataset.is_start.any()
            else self._start_distribution[: trajectories.transition_count] > 0
        )
        return float(np.clip(returns[is_start].mean(), *self.value_range))

    def _compute_agreement(self, policy: ActionDistribution) -> float:
        """Return the mean probability of the logged action under `policy`."""
        logged = self.dataset.transitions.actions
        is_logged = [
            self.dataset.config.actions.are_close(actions[: len(logged)], logged) for actions in policy.actions
        ]
        return float(policy.compute_expectation(is_logged).mean())

    def _estimate_matching_bias(self, solution: ChainSolution) -> float:
        """Return how much more the low-ridge than the high-ridge values differ between states and their matches."""
        value_detail = self._low_ridge_values - self._high_ridge_values
        matched_detail = solution.matches.aggregate_matches(value_detail[: self.dataset.trajectories.transition_count])
        return float(solution.occupancy @ (value_detail - matched_detail))

    def _compute_delayed_effects(self, target: ChainSolution) -> list[np.ndarray]:
        """Return terms (n,) for each trace decay, whose sum has expectation 0 if the state is Markov.

        A term is the (gamma * lambda)-discounted sum of the residuals after a transition, times the excess weight that
        the target policy gives to the transition's action.
        """
        excess_weights = target.importance_weights - self._baseline.matches.allocate_to_transitions(target.occupancy)
        next_residuals = np.r_[target.residuals[1:], 0.0]
        traces = [decay * self.dataset.trajectories.continuation_discounts for decay in DELAYED_EFFECT_TRACE_DECAYS]
        return [excess_weights * compute_discounted_cumsum(trace, trace * next_residuals) for trace in traces]

    def _estimate_drift(self, solution: ChainSolution) -> np.ndarray:
        """Return how far (k,) the policy's mean state would lie beyond the support of the data.

        The matched chain discards the offset between a state and its matches at each step. In the real system that
        offset persists, so it is accumulated here under an AR(1) model of each coordinate.
        """
        trajectories = self.dataset.trajectories
        states = self.standardized_states
        logged_states = states[: trajectories.transition_count]
        centered = logged_states - logged_states.mean(axis=0)
        sum_of_squares = np.sum(centered**2, axis=0) + np.finfo(float).eps
        discounted_lag_products = trajectories.discounts @ (centered * states[trajectories.next_state_indices])
        autocorrelation = (discounted_lag_products / sum_of_squares).clip(0, trajectories.gamma)

        offsets = states - solution.matches.aggregate_matches(logged_states)
        drifted_states = states + offsets * autocorrelation / (1 - autocorrelation)  # a geometric series
        mean_state = solution.occupancy @ drifted_states / solution.occupancy.sum()
        return mean_state - mean_state.clip(
            *np.quantile(logged_states, [SUPPORT_QUANTILE, 1 - SUPPORT_QUANTILE], axis=0)
        )


def _read_propensities(dataset: CrossFitDataset) -> np.ndarray:
    """Return the logged propensities (n,), with NaN where there is none."""
    transition_count = len(dataset.transitions)
    propensities = dataset.transitions.extras.get("propensity", np.full(transition_count, np.nan)).ravel()
    if len(propensities) != transition_count or (propensities <= 0).any():
        raise ValueError(
            f"extras['propensity'] has {len(propensities):,} values for {transition_count:,} transitions, of which "
            f"{np.sum(propensities <= 0):,} are 0 or negative. A propensity is the probability of the logged action: "
            "pass one number above 0 for each transition."
        )
    return propensities


def _compute_start_distribution(dataset: CrossFitDataset) -> np.ndarray:
    """Return start probabilities (N,) with equal mass in each fold.

    A fold with no true episode start uses the first states of its trajectory segments.
    """
    probabilities = np.zeros(len(dataset.folds))
    is_segment_start = np.diff(dataset.episode_ids, prepend=-1) != 0
    for fold in np.unique(dataset.folds):
        indices = np.flatnonzero(is_segment_start & (dataset.folds[: dataset.trajectories.transition_count] == fold))
        start_indices = indices[dataset.is_start[indices]] if dataset.is_start[indices].any() else indices
        probabilities[start_indices] = 1 / len(start_indices)
    return probabilities / probabilities.sum()


def _fit_behavior_values(dataset: CrossFitDataset) -> np.ndarray:
    """Return cross-fitted state values (2, N) for LSTD_RIDGES, by LSTD(lambda), which is stable on on-policy data."""
    trajectories = dataset.trajectories
    rewards = dataset.transitions.rewards
    intercept = rewards.mean() / (1 - trajectories.discounts.mean())  # the constant value whose TD errors sum to 0
    values = np.full((len(LSTD_RIDGES), len(dataset.folds)), intercept)
    if dataset.is_one_step:
        return values
    features = dataset.state_features.astype(float)
    td_features, lambda_rewards = trajectories.build_td_equations(
        features, rewards - (1 - trajectories.discounts) * intercept, LSTD_TRACE_DECAY
    )
    for fold in FOLDS:
        training_indices = np.flatnonzero(dataset.folds[: trajectories.transition_count] != fold)
        matrix = features[training_indices].T @ td_features[training_indices]
        right_hand_side = lambda_rewards[training_indices] @ features[training_indices]
        weights = [np.linalg.solve(matrix + ridge * np.eye(len(matrix)), right_hand_side) for ridge in LSTD_RIDGES]
        values[:, dataset.folds == fold] += weights @ features[dataset.folds == fold].T
    return values
