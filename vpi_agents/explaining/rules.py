"""Distills a policy into a short decision list of if-then rules.

A regression tree imitates the policy, with states weighted by their action gap. Given an env, the rules are rolled
out, the policy labels the states that they visit, and the tree is refitted on all states so far. This is VIPER
(Bastani, Pu and Solar-Lezama, 2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from ..evaluation import Evaluator
from .labels import LabelFormatter
from .regions import Region, StatePartitioner

ACTION_TOLERANCE = 0.1  # continuous actions agree if they differ by at most this fraction of their range
MAX_TREE_TARGETS = 32
VIPER_ITERATIONS = 8
VALIDATION_SEEDS = range(3 * 10**9, 3 * 10**9 + 20)  # of the episodes that select among the iterations
TEST_SEEDS = range(4 * 10**9, 4 * 10**9 + 50)  # of the episodes whose returns are reported


class RuleReturns(NamedTuple):
    """The mean returns of the `rules` and of the `policy` on the same seeds, and the number of `episodes`."""

    rules: float
    policy: float
    episodes: int


@dataclass(frozen=True, eq=False)
class DecisionList(Sequence[str]):
    """A sequence of k rules, as text, that can act through `predict`. The first rule that matches a state applies.

    regions: the condition of each rule. The last one matches every state.
    action_scores: (heads, k). Each rule takes the valid action with the highest score.
    state_fractions: (k,) the fraction of the visited states to which each rule applies.
    agreement: the fraction of held-out visited states in which the rules take the policy's action.
    earnings: the returns of the rules and the policy, or None without an env.
    """

    regions: Sequence[Region]
    action_scores: np.ndarray = field(repr=False)
    formatter: LabelFormatter = field(repr=False)
    state_fractions: Sequence[float] = ()
    agreement: float = np.nan
    earnings: RuleReturns | None = None

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]  # slices are not supported
        action = self.formatter.format_action(
            self.formatter.policy.actions.select_greedy(self.action_scores[:, [index]])[0]
        )
        if condition := self.regions[index].text:
            return f"if {condition}: {action}"
        return f"otherwise: {action}" if len(self) > 1 else f"always: {action}"

    def __str__(self) -> str:
        tolerance = " to within a tenth of the range" if self.formatter.policy.actions.is_continuous else ""
        lines = [
            f"The policy in {len(self)} rule(s), which agree with it{tolerance} in {self.agreement:.0%} of states",
            *(f"  {fraction:6.1%}  {text}" for fraction, text in zip(self.state_fractions, self, strict=True)),
            *self.formatter.format_history_legend(),
        ]
        if returns := self.earnings:
            lines.append(
                f"Over {returns.episodes} episodes the rules earn {returns.rules:.4g}, "
                f"and the policy {returns.policy:.4g}."
            )
        return "\n".join(lines)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return the rules' action and the next recurrent state. The parameters are those of `Policy.predict`.

        If `action_masks` excludes a rule's action, it takes the policy's next most frequent action in its region.
        """
        policy = self.formatter.policy
        policy_input = policy.build_input(*policy.encode(observation), state, episode_start, action_masks)
        return policy.format_prediction(policy_input, self.select_actions(policy_input.states, policy_input.allowed))

    def find_rule_indices(self, states: np.ndarray) -> np.ndarray:
        """Return (n,) the index of the first rule that matches each of `states` (n, d)."""
        return np.argmax([region.contains_states(states) for region in self.regions], axis=0)

    def select_actions(self, states: np.ndarray, action_mask: np.ndarray | None) -> np.ndarray:
        """Return the encoded action in each of `states` (n, d), among those that `action_mask` (heads, n) allows."""
        return self.formatter.policy.actions.select_greedy(
            self.action_scores[:, self.find_rule_indices(states)], action_mask
        )


def distill_policy(
    states: np.ndarray,
    feature_indices: np.ndarray,
    formatter: LabelFormatter,
    max_rules: int,
    evaluator: Evaluator | None,
) -> DecisionList:
    """Return at most `max_rules` rules that approximate the policy of `formatter`.

    states: (n, d) in random order. The last fifth is held out to measure agreement.
    feature_indices: the features that the rules may test.
    evaluator: runs the episodes that refine and evaluate the rules, or None to fit them once on `states`.
    """
    policy = formatter.policy
    train_states, test_states = np.split(states, [len(states) * 4 // 5]) if len(states) > 1 else (states, states)
    if evaluator is None:
        rules = _fit_rules(train_states, feature_indices, formatter, max_rules)
    else:
        rules = _run_viper(train_states, feature_indices, formatter, max_rules, evaluator)
        rule_return, policy_return = (
            float(evaluator.run_episodes(agent, TEST_SEEDS).returns.mean()) for agent in (rules, policy)
        )
        rules = replace(rules, earnings=RuleReturns(rule_return, policy_return, len(TEST_SEEDS)))
    action_mask = policy.get_action_mask(test_states)
    agrees = policy.actions.are_close(
        policy.select_actions(test_states, action_mask),
        rules.select_actions(test_states, action_mask),
        ACTION_TOLERANCE,
    )
    state_fractions = np.bincount(rules.find_rule_indices(states), minlength=len(rules)) / len(states)
    return replace(rules, state_fractions=state_fractions.tolist(), agreement=float(agrees.mean()))


def _run_viper(
    states: np.ndarray, feature_indices: np.ndarray, formatter: LabelFormatter, max_rules: int, evaluator: Evaluator
) -> DecisionList:
    """Alternate fitting and rollouts. Return the rules with the highest mean return, and the fewest in a tie."""
    mean_returns = {}
    max_new_states = len(states) // 2 + 1
    for _ in range(VIPER_ITERATIONS):
        recorder = _StateRecorder(_fit_rules(states, feature_indices, formatter, max_rules))
        mean_returns[recorder.rules] = evaluator.run_episodes(recorder, VALIDATION_SEEDS).returns.mean()
        visited_states = np.concatenate(recorder.state_batches)
        states = np.r_[states, visited_states[:: len(visited_states) // max_new_states + 1]]
    return max(mean_returns, key=lambda rules: (mean_returns[rules], -len(rules)))


def _fit_rules(
    states: np.ndarray, feature_indices: np.ndarray, formatter: LabelFormatter, max_rules: int
) -> DecisionList:
    """Fit a tree to the policy's actions in `states` (n, d), with fewer leaves until it gives at most `max_rules`."""
    policy = formatter.policy
    action_set = policy.actions
    action_mask = policy.get_action_mask(states)
    preferences = policy.get_fitted_q().compute_preferences(states, action_set, action_mask)
    policy_actions = action_set.select_greedy(preferences, action_mask)
    state_weights = _compute_action_gap_weights(
        action_set.compute_values(preferences, policy_actions) - preferences, action_mask
    )
    action_scores = -action_set.compute_distances(policy_actions)
    partitioner = StatePartitioner(states, feature_indices, formatter)
    targets = action_set.build_regressors(policy_actions, MAX_TREE_TARGETS).astype(float)
    get_label = (lambda mean: mean.argmax()) if action_set.is_single_discrete else (lambda mean: tuple(mean.round(1)))

    max_leaves = 2 * max_rules  # merging makes fewer rules than leaves
    while True:
        regions = partitioner.fit_regions(targets, state_weights, max_leaves, get_label)
        weights = np.array([region.contains_states(states) * state_weights for region in regions]).T  # (n, regions)
        # The regions with the most frequent action are merged into the final, default rule.
        labels = np.array(
            [formatter.format_action(action) for action in action_set.select_greedy(action_scores @ weights)]
        )
        is_default = labels == mode(labels)
        weights = np.c_[weights[:, ~is_default], weights[:, is_default].sum(axis=1)]
        if weights.shape[1] <= max_rules:
            return DecisionList([*compress(regions, ~is_default), Region()], action_scores @ weights, formatter)
        max_leaves -= weights.shape[1] - max_rules


def _compute_action_gap_weights(action_gaps: np.ndarray, action_mask: np.ndarray | None) -> np.ndarray:
    """Return (n,) weights with a mean of about 1, in proportion to each state's largest gap among valid actions.

    action_gaps: (heads, n) the value of the policy's action minus that of each head.
    """
    max_gaps = np.max(action_gaps, axis=0, initial=0, where=True if action_mask is None else action_mask)
    # The penalty on an action that the dataset does not support would otherwise dominate the weights.
    max_gaps = np.minimum(max_gaps, np.quantile(max_gaps, 0.9))
    return max_gaps / (max_gaps.mean() or 1.0) + 1e-3


@dataclass
class _StateRecorder:
    """Acts by `rules`, and appends the states of each call to `state_batches`."""

    rules: DecisionList
    state_batches: list[np.ndarray] = field(default_factory=list)

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any = None
    ) -> tuple[Any, Any]:
        """Record the encoded states of `observation`, and return the result of `DecisionList.predict`."""
        policy = self.rules.formatter.policy
        policy_input = policy.build_input(*policy.encode(observation), state, episode_start, action_masks)
        self.state_batches.append(policy_input.states.copy())
        return policy.format_prediction(
            policy_input, self.rules.select_actions(policy_input.states, policy_input.allowed)
        )
