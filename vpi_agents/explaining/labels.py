"""Formats a policy's features and actions in the user's names, labels and units."""

import math
from typing import Any

import numpy as np

from ..actions import ContinuousActions
from ..actions.discrete import CategoricalActions
from ..data.schema import format_list
from ..dictionaries.scaling import FeatureNames, format_code, format_rounded
from ..policy.policy import Policy

MAX_LISTED_ITEMS = 6  # in each list of an explanation
MAX_FEATURE_GRID_SIZE = 100


class LabelFormatter:
    """Formats the features and actions of `policy`.

    states: (n, d), which determine each feature's range, its significant digits and whether it is an integer.
    """

    def __init__(self, policy: Policy, states: np.ndarray) -> None:
        self.policy = policy
        self.names = FeatureNames(policy.state_names, policy.vocabulary.categories)
        self.scales = np.where(np.ptp(states, axis=0) > 0, states.std(axis=0, dtype=float), 1.0)
        self._states = states
        self._is_integer = (states % 1 == 0).all(axis=0)

    def get_category_labels(self, feature_index: int) -> list[Any]:
        """Return the labels of feature `feature_index` by category code, or [] if it has none."""
        return self.policy.vocabulary.categories.get(self.names[feature_index], [])

    def round_value(self, feature_index: int, value: float) -> float:
        """Round `value` to the printed precision of feature `feature_index`. An integer feature rounds down."""
        if self._is_integer[feature_index]:
            return math.floor(value)
        return float(format_rounded(value, self.scales[feature_index]))

    def build_feature_grid(self, feature_index: int) -> np.ndarray:
        """Return sorted values at which to evaluate feature `feature_index`.

        These are its observed values if they are few or categorical, and otherwise a rounded grid over its range.
        """
        values = np.unique(self._states[:, feature_index])
        if len(values) <= MAX_FEATURE_GRID_SIZE or self.policy.state_category_counts[feature_index]:
            return values
        grid = np.linspace(values[0], values[-1], MAX_FEATURE_GRID_SIZE)
        return np.unique([self.round_value(feature_index, value) for value in grid])

    def format_value(self, feature_index: int, value: float) -> str:
        """Format `value` of feature `feature_index` as a category label, an integer or a rounded number."""
        if self.get_category_labels(feature_index) or (self._is_integer[feature_index] and value % 1 == 0):
            return format_code(self.names, feature_index, value)
        return format_rounded(value, self.scales[feature_index])

    def format_state(self, state: np.ndarray, feature_indices: np.ndarray) -> str:
        """Format the features `feature_indices` of `state` (d,) as `name = value` pairs."""
        return ", ".join(f"{self.names[index]} = {self.format_value(index, state[index])}" for index in feature_indices)

    def format_history_legend(self) -> list[str]:
        """Return a line that maps codes to labels for each labelled feature or action that history features read."""
        policy = self.policy
        lines = []
        for source_index in np.unique(
            policy.history_features.source_indices if policy.history_features else []
        ).tolist():
            component = source_index - policy.coder.feature_count
            if component < 0:
                name, labels, first_code = self.names[source_index], self.get_category_labels(source_index), 0
            elif policy.vocabulary.actions and isinstance(policy.actions, CategoricalActions):
                name = f"action[{component}]" if policy.actions.n_components > 1 else "action"
                labels, first_code = policy.vocabulary.actions[component] or [], policy.actions.first_codes[component]
            else:
                continue
            if entries := [f"{code} = {label}" for code, label in enumerate(labels, first_code)]:
                lines.append(f"Terms of the past count {name} as {format_list(entries)}.")
        return lines

    def format_action(self, encoded_action: Any) -> str:
        """Format `encoded_action` by its labels, or else by its values in the action space."""
        texts = [self._format_component(component, value) for component, value in enumerate(np.ravel(encoded_action))]
        if len(texts) > 1:
            return f"action [{', '.join(texts)}]"
        return texts[0] if self.policy.vocabulary.actions else f"action {texts[0]}"

    def format_head(self, head: int) -> str:
        """Format the discrete action, or the value of a continuous component, that has the head index `head`."""
        action_set = self.policy.actions
        component = int(action_set.head_component_indices[head])
        value = action_set.normalized_head_actions[head]
        if isinstance(action_set, ContinuousActions):
            value = action_set.midpoint[component] + action_set.half_range[component] * value
        text = self._format_component(component, value)
        return f"[{component}] {text}" if action_set.n_components > 1 else text

    def _format_component(self, component: int, value: Any) -> str:
        action_set = self.policy.actions
        if isinstance(action_set, ContinuousActions):
            return (
                f"{value:.0f}" if action_set.is_countable else format_rounded(value, action_set.half_range[component])
            )
        assert isinstance(action_set, CategoricalActions)
        labels = self.policy.vocabulary.actions[component] if self.policy.vocabulary.actions else None
        return str(labels[value] if labels else action_set.first_codes[component] + value)
