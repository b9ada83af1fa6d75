"""The local explanation of a policy's action in one state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .labels import MAX_LISTED_ITEMS, LabelFormatter
from .rules import ACTION_TOLERANCE, DecisionList


@dataclass(frozen=True)
class Decision:
    """The explanation of one action.

    action: the action, as `predict` returns it.
    rule: the distilled rule that covers the state.
    values: the Q-values of the best few discrete actions, by label.
    changes: for each feature, the smallest change that alters the action.
    text: all of these, formatted for printing.
    """

    action: Any
    rule: str
    values: dict[str, float]
    changes: list[str]
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def explain_decision(
    rules: DecisionList, state: np.ndarray, action_mask: np.ndarray | None, feature_indices: np.ndarray
) -> Decision:
    """Explain the action in `state` (1, d) of the policy that `rules` approximate.

    action_mask: (heads, 1) the valid actions, or None if all are valid.
    feature_indices: the features to vary over their ranges in search of counterfactuals, the most important first.
    """
    formatter = rules.formatter
    policy = formatter.policy
    action = policy.select_actions(state, action_mask)
    state_text = formatter.format_state(state[0], feature_indices[:MAX_LISTED_ITEMS])
    lines = [f"At {state_text}, the policy chooses {formatter.format_action(action[0])}."]

    rule = rules[int(rules.find_rule_indices(state)[0])]
    follows_rule = policy.actions.are_close(action, rules.select_actions(state, action_mask), ACTION_TOLERANCE)[0]
    lines.append(f"That follows the rule '{rule}'." if follows_rule else f"That is an exception to the rule '{rule}'.")
    if behaviour := policy.get_fitted_q().behaviour:
        behaviour_action = behaviour.predict_mode(state, policy.actions, action_mask)[0]
        lines.append(f"The log's usual choice here is {formatter.format_action(behaviour_action)}.")

    values = {}
    if policy.actions.is_single_discrete:
        q_values = policy.compute_head_values(state)[:, 0]
        valid_heads = [head for head in np.argsort(-q_values).tolist() if action_mask is None or action_mask[head, 0]]
        values = {formatter.format_action(head): float(q_values[head]) for head in valid_heads[:MAX_LISTED_ITEMS]}
        lines += ["Estimated values", *(f"  {value:10.5g}  {label}" for label, value in values.items())]

    counterfactuals = [_find_counterfactual(formatter, state, action, index) for index in feature_indices.tolist()]
    changes = [text for _, text in sorted(filter(None, counterfactuals))[:MAX_LISTED_ITEMS]]
    lines.append("It would choose otherwise" if changes else "No one input would change that.")
    lines += [f"  {text}" for text in changes] + formatter.format_history_legend()
    return Decision(policy.decode_actions(action)[0], rule, values, changes, "\n".join(lines))


def _find_counterfactual(
    formatter: LabelFormatter, state: np.ndarray, action: np.ndarray, feature_index: int
) -> tuple[float, str] | None:
    """Find the smallest change of one feature that alters `action`, or None if there is none.

    Return its size, in standard deviations of the feature, and its description.
    """
    policy = formatter.policy
    grid = formatter.build_feature_grid(feature_index)
    perturbed_states = state.repeat(len(grid), axis=0).astype(float)
    perturbed_states[:, feature_index] = grid
    perturbed_actions = policy.select_actions(perturbed_states, policy.get_action_mask(perturbed_states))
    distances = np.abs(grid - state[0, feature_index]) / formatter.scales[feature_index]
    distances[policy.actions.are_close(perturbed_actions, action, ACTION_TOLERANCE)] = np.inf
    nearest_index = distances.argmin()
    if not 0 < distances[nearest_index] < np.inf:
        return None
    condition = f"if {formatter.names[feature_index]} were {formatter.format_value(feature_index, grid[nearest_index])}"
    return distances[nearest_index], f"{condition}: {formatter.format_action(perturbed_actions[nearest_index])}"
