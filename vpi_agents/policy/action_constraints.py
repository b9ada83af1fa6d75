"""Constraints on a policy's actions: the support of an offline dataset, and a model of the env's action masks."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import vq

from ..actions import ActionSet
from ..dictionaries.leaves import LeafAtoms
from ..dictionaries.scaling import FeatureScaler


@dataclass(frozen=True, eq=False)
class ActionSupport:
    """The actions that an offline dataset supports in each cell of a Voronoi partition of the states.

    scaler: maps raw states to the k weighted coordinates of `centres`.
    centres: (c, k) the centre of each region.
    allowed: (heads, c) true where a region supports an action.
    """

    scaler: FeatureScaler
    centres: np.ndarray
    allowed: np.ndarray

    def assign_regions(self, states: np.ndarray) -> np.ndarray:
        """Return the index (n,) of the nearest centre to each of the raw `states` (n, d)."""
        return vq(self.scaler.transform_states(states), self.centres, check_finite=False)[0]

    def predict_mask(self, states: np.ndarray) -> np.ndarray:
        """Return the mask (heads, n) of the supported actions in raw `states` (n, d)."""
        return self.allowed[:, self.assign_regions(states)]


@dataclass(frozen=True, eq=False)
class ActionMaskModel:
    """Decision trees that predict the env's action mask from the state.

    regions: the indicators of m tree leaves.
    invalid_action_mask: (m, heads) true for the heads that are invalid in each leaf.
    """

    regions: LeafAtoms
    invalid_action_mask: np.ndarray

    def predict_mask(self, states: np.ndarray) -> np.ndarray:
        """Return the predicted mask (heads, n) of the valid actions in raw `states` (n, d)."""
        return ~(self.regions(states, bool) @ self.invalid_action_mask).T

    def predict_nonempty_mask(self, states: np.ndarray, actions: ActionSet) -> np.ndarray:
        """Return `predict_mask(states)`, but unmask each component of `actions` whose heads would all be masked."""
        return actions.combine_masks(None, self.predict_mask(states))
