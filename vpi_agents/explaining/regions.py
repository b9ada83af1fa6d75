"""Partitions states into a few axis-aligned regions with a regression tree."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..dictionaries.leaves import Leaf, RankEncoder
from .labels import LabelFormatter

MIN_IMPURITY_DECREASE = 2e-4  # in mean squared error, for a split to justify one more printed rule


@dataclass(frozen=True)
class Condition:
    """Tests that a feature is one of `category_codes` or, if there are none, that low < feature <= high."""

    feature_index: int
    low: float = -math.inf
    high: float = math.inf
    category_codes: tuple[int, ...] = ()

    def matches_states(self, states: np.ndarray) -> np.ndarray:
        """Return (n,) whether each of `states` (n, d) satisfies the condition."""
        values = states[:, self.feature_index]
        if self.category_codes:
            return np.isin(values, self.category_codes)
        return (values > self.low) & (values <= self.high)

    def format_text(self, formatter: LabelFormatter) -> str:
        """Return the condition as text, with the names and labels of `formatter`."""
        name = formatter.names[self.feature_index]
        if labels := [formatter.format_value(self.feature_index, code) for code in self.category_codes]:
            return f"{name} is {' or '.join(labels)}"
        if self.low == -math.inf:
            return f"{name} <= {self.high:.12g}"
        return f"{name} > {self.low:.12g}" if self.high == math.inf else f"{self.low:.12g} < {name} <= {self.high:.12g}"


class Region(NamedTuple):
    """A conjunction of `conditions`, and its `text`. With no conditions, it contains every state."""

    conditions: tuple[Condition, ...] = ()
    text: str = ""

    def contains_states(self, states: np.ndarray) -> np.ndarray:
        """Return (n,) whether each of `states` (n, d) lies in the region."""
        return np.all(
            [np.ones(len(states), bool), *(condition.matches_states(states) for condition in self.conditions)], axis=0
        )


class StatePartitioner:
    """Fits trees on the features `feature_indices` of `states` (n, d). Features with labels are one-hot encoded."""

    def __init__(self, states: np.ndarray, feature_indices: np.ndarray, formatter: LabelFormatter) -> None:
        self._states = states
        self._formatter = formatter
        # For each column of the tree's input: a feature index, and a category code or None for the feature's own value.
        self._columns: list[tuple[int, int | None]] = [
            (index, code)
            for index in feature_indices.tolist()
            for code in range(len(formatter.get_category_labels(index))) or [None]
        ]
        values = [states[:, index] if code is None else states[:, index] == code for index, code in self._columns]
        self._rank_encoder = RankEncoder(np.column_stack(values).astype(float))

    def fit_regions(
        self,
        targets: np.ndarray,
        weights: np.ndarray | None,
        max_regions: int,
        get_label: Callable[[np.ndarray], Hashable],
    ) -> list[Region]:
        """Return at most `max_regions` non-empty regions with a low variance of `targets` (n, k), the largest first.

        weights: (n,) sample weights, or None for equal weights.
        get_label: maps a leaf's mean target (k,) to its label. Sibling nodes with equal labels are merged.
        """
        from sklearn.tree import DecisionTreeRegressor  # slow to import

        if max_regions < 2:
            return [Region()]
        regressor = DecisionTreeRegressor(
            max_leaf_nodes=max_regions, min_samples_leaf=3, min_impurity_decrease=MIN_IMPURITY_DECREASE, random_state=0
        )
        tree = regressor.fit(self._rank_encoder.ranks, targets, weights).tree_
        node_labels = {}  # of the nodes whose leaves all have the same label
        for node in reversed(range(tree.node_count)):
            left, right = tree.children_left[node], tree.children_right[node]
            if left < 0:
                node_labels[node] = get_label(tree.value[node, :, 0])
            elif left in node_labels and node_labels[left] == node_labels.get(right):
                node_labels[node] = node_labels[left]
        regions = [self._build_region(leaf) for leaf in self._rank_encoder.iterate_leaves(tree, node_labels)]
        state_counts = {region: region.contains_states(self._states).sum() for region in regions}
        return sorted(filter(state_counts.get, regions), key=lambda region: -state_counts[region])

    def _build_region(self, leaf: Leaf) -> Region:
        """Merge the splits on the path to `leaf` into one condition a feature, with thresholds rounded as printed."""
        conditions: dict[int, Condition] = {}
        for split, is_above in leaf.path.items():
            index, split_code = self._columns[split.column]
            all_codes = tuple(range(len(self._formatter.get_category_labels(index))))
            condition = conditions.get(index, Condition(index, category_codes=all_codes))
            if split_code is None:
                bound = self._formatter.round_value(index, split.threshold)
                conditions[index] = replace(condition, low=bound) if is_above else replace(condition, high=bound)
            else:
                conditions[index] = replace(
                    condition,
                    category_codes=tuple(code for code in condition.category_codes if (code == split_code) == is_above),
                )
        return Region(
            tuple(conditions.values()),
            " and ".join(condition.format_text(self._formatter) for condition in conditions.values()),
        )
