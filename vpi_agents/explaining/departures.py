"""The regions in which a policy that was fitted offline differs from the dataset's behaviour policy."""

from dataclasses import dataclass

import numpy as np

from .labels import MAX_LISTED_ITEMS, LabelFormatter
from .regions import StatePartitioner
from .rules import MAX_TREE_TARGETS

MAX_DEPARTURE_REGIONS = 16


@dataclass(frozen=True)
class Departures:
    """The differences between a policy and the behaviour policy.

    share: the fraction of the dataset's states in which their actions differ.
    lines: the largest regions of difference, each with both actions.
    """

    share: float
    lines: list[str]

    def __str__(self) -> str:
        if not self.share:
            return "The policy never departs from the log's usual action."
        suffix = "above all here:" if self.lines else "in no one region."
        return "\n".join([f"The policy departs from the log in {self.share:.0%} of its states, {suffix}", *self.lines])


def find_departures(
    states: np.ndarray, behaviour_actions: np.ndarray, feature_indices: np.ndarray, formatter: LabelFormatter
) -> Departures:
    """Find the regions of `states` (n, d) in which the policy of `formatter` mostly differs from the behaviour policy.

    behaviour_actions: the encoded mode of the behaviour policy in each state.
    feature_indices: the features that may define a region.
    """
    policy = formatter.policy
    action_set = policy.actions
    policy_actions = policy.select_actions(states, policy.get_action_mask(states))
    differs = ~action_set.are_close(policy_actions, behaviour_actions)
    policy_targets, behaviour_targets = np.split(
        action_set.build_regressors(np.r_[policy_actions, behaviour_actions], MAX_TREE_TARGETS).astype(float), 2
    )

    def find_central_action(encoded_actions: np.ndarray) -> np.ndarray:
        """Return the action with the smallest mean distance to `encoded_actions`."""
        return action_set.select_greedy(-action_set.compute_distances(encoded_actions).mean(axis=1, keepdims=True))

    descriptions = []
    for region in StatePartitioner(states, feature_indices, formatter).fit_regions(
        policy_targets - behaviour_targets, weights=None, max_regions=MAX_DEPARTURE_REGIONS, get_label=tuple
    ):
        is_inside = region.contains_states(states)
        is_departure = is_inside & differs
        if is_departure.sum() > is_inside.sum() / 2:
            old_action, new_action = (
                find_central_action(actions[is_departure]) for actions in (behaviour_actions, policy_actions)
            )
            if not action_set.are_close(old_action, new_action)[0]:
                condition = f"if {region.text}" if region.text else "everywhere"
                change = f"{formatter.format_action(new_action)} in place of {formatter.format_action(old_action)}"
                descriptions.append((is_departure.mean(), f"{condition}: {change}"))
    lines = [f"  {fraction:6.1%}  {text}" for fraction, text in sorted(descriptions, reverse=True)[:MAX_LISTED_ITEMS]]
    return Departures(float(differs.mean()), lines)
