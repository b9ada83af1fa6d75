"""Indicator atoms of the leaves of a decision tree, each a conjunction of threshold tests."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .base import Atoms


class ThresholdTest(NamedTuple):
    """The test `state[column] > threshold`."""

    column: int
    threshold: float


class Leaf(NamedTuple):
    """A leaf of a decision tree.

    node: its index in scikit-learn's tree.
    path: the outcome of each test from the root to the leaf.
    """

    node: int
    path: dict[ThresholdTest, bool]


@dataclass(frozen=True, eq=False)
class LeafAtoms(Atoms):
    """Indicators of m leaves, over t tests. Test i is `state[columns[i]] > thresholds[i]`.

    required_outcomes: (t, m) 1 where a leaf requires a test to pass, -1 where it must fail, and otherwise 0.
    """

    columns: np.ndarray
    thresholds: np.ndarray
    required_outcomes: np.ndarray

    @classmethod
    def from_leaves(cls, leaves: Sequence[Leaf]) -> LeafAtoms:
        """Return one atom for each of `leaves`."""
        tests = list(dict.fromkeys(test for leaf in leaves for test in leaf.path))
        test_indices = {test: index for index, test in enumerate(tests)}
        required_outcomes = np.zeros((len(tests), len(leaves)), np.float32)
        for leaf_index, leaf in enumerate(leaves):
            for test, must_pass in leaf.path.items():
                required_outcomes[test_indices[test], leaf_index] = 1 if must_pass else -1
        columns, thresholds = np.reshape(tests, (-1, 2)).T
        return cls(columns.astype(np.int64), thresholds, required_outcomes)

    def __len__(self) -> int:
        return self.required_outcomes.shape[1]

    @cached_property
    def required_pass_counts(self) -> np.ndarray:
        """(m,) the number of tests that each leaf requires to pass."""
        return (self.required_outcomes > 0).sum(axis=0, dtype=np.float32)

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        outcomes = states.take(self.columns, axis=1) > self.thresholds
        return (outcomes.astype(np.float32) @ self.required_outcomes == self.required_pass_counts).astype(dtype)


class RankEncoder:
    """Encodes `states` (n, d) as `ranks` (n, d), since scikit-learn's trees cannot split nearly equal values."""

    def __init__(self, states: np.ndarray) -> None:
        self._unique_values, ranks = zip(*(np.unique(column, return_inverse=True) for column in states.T), strict=True)
        self.ranks = np.array(ranks, np.float32).T

    def iterate_leaves(self, tree: Any, pruned_nodes: Container[int] = ()) -> Iterator[Leaf]:
        """Yield the leaves of `tree` from left to right, with thresholds in raw units.

        tree: the `tree_` of a scikit-learn estimator that was fitted on `ranks`.
        pruned_nodes: the indices of internal nodes that count as leaves.
        """
        stack = [Leaf(0, {})]
        while stack:
            node, path = stack.pop()
            if tree.children_left[node] < 0 or node in pruned_nodes:
                yield Leaf(node, path)
            else:
                column = int(tree.feature[node])
                rank = int(tree.threshold[node])
                test = ThresholdTest(column, float(self._unique_values[column][rank : rank + 2].mean(dtype=float)))
                stack.append(Leaf(int(tree.children_right[node]), path | {test: True}))
                stack.append(Leaf(int(tree.children_left[node]), path | {test: False}))
