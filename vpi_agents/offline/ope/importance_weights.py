"""Importance weights of logged transitions for a target policy, from propensities or nearest-neighbour matching.

Shapes: n transitions, N states (those of `TrajectoryBatch`), c action components.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ...actions.base import ACTION_MATCH_TOLERANCE
from ...data.deduplication import factorize_rows
from ...policy.q_function import QFunction
from .cross_fitting import CrossFitDataset

MATCHING_NEIGHBOR_COUNT = 8
# Between two unordered actions. The states' standard deviation is 1, and so is half of an action's range.
MISMATCH_DISTANCE = 1e3
# Of one standard deviation of the behaviour's action noise in one-step data, where the gain lies within that noise.
ACTION_NOISE_DISTANCE = 3.0
STOCHASTIC_DRAW_COUNT = 16
OCCUPANCY_TOLERANCE = 3e-3  # the discounted probability mass of a step at which the Neumann series is truncated


class ActionDistribution(NamedTuple):
    """A policy in N states: in each, one of k encoded `actions` (k, N, ...), with `probabilities` (k, N)."""

    actions: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_draws(cls, draws: ArrayLike) -> ActionDistribution:
        """Return the uniform distribution on `draws` (k, N, ...) of encoded actions. With k = 1 it is deterministic."""
        actions = np.asarray(draws)
        return cls(actions, np.full(actions.shape[:2], 1 / len(actions)))

    def compute_expectation(self, outcomes: ArrayLike) -> np.ndarray:
        """Return the expectation (n,) of `outcomes` (k, n), one for each action in each of the first n states."""
        by_action = np.asarray(outcomes)
        return np.sum(self.probabilities[:, : by_action.shape[1]] * by_action, axis=0)


def count_draws(q: QFunction | None) -> int:
    """Return how many actions to draw in each state, to approximate the distribution of the policy of `q`."""
    return STOCHASTIC_DRAW_COUNT if q and q.is_stochastic else 1


class MatchingWeights(NamedTuple):
    """A matrix (N, n) of each state's weights on its matched transitions, factored through g groups of duplicates.

    group_weights: (N, g) each state's weight on each group.
    member_weights: (g, n) each group's weight on each of its transitions.
    exact_match_probabilities: (N,) the probability that a transition has exactly this state and the policy's action.
    """

    group_weights: sparse.csr_array
    member_weights: sparse.csr_array
    exact_match_probabilities: np.ndarray

    def aggregate_matches(self, transition_values: np.ndarray) -> np.ndarray:
        """Return the weighted mean (N, ...) of `transition_values` (n, ...) over each state's matches."""
        return self.group_weights @ (self.member_weights @ transition_values)

    def allocate_to_transitions(self, state_masses: np.ndarray) -> np.ndarray:
        """Return the mass (n,) that each transition receives from `state_masses` (N,): the transposed operator."""
        return state_masses @ self.group_weights @ self.member_weights


class NearestNeighborMatcher:
    """Matches each state to the nearest transitions of its fold, which estimates a density ratio without densities.

    dataset: the transitions to match to.
    propensities: (n,). The matched transitions are weighted by inverse propensity.
    modal_actions: (N, ...) the behaviour's most likely actions. With None, matching ignores actions, so the matches
        represent the behaviour policy.
    """

    def __init__(self, dataset: CrossFitDataset, propensities: np.ndarray, modal_actions: np.ndarray | None) -> None:
        self._action_set = action_set = dataset.config.actions
        states = dataset.trajectories.states
        tabular = dataset.representation.tabular
        self._neighbor_count = 1 if tabular else MATCHING_NEIGHBOR_COUNT
        points = (
            tabular.atoms.find_atom_indices(states)
            if tabular
            else dataset.representation.sample.inputs.transform_states(states)
        )
        fold_offsets = dataset.folds * MISMATCH_DISTANCE * (action_set.n_heads + np.ptp(points))
        self._state_points = np.c_[points, fold_offsets]  # no match crosses the folds

        is_ordered = action_set.is_continuous or (not tabular and dataset.head_features.shape[1] > action_set.n_heads)
        action_scale = 1.0 if action_set.is_continuous else 2 / np.maximum(action_set.head_counts - 1, 1)
        # Only with one unordered discrete component can a match be required to have the same action.
        if action_set.is_single_discrete and not is_ordered:
            action_scale = MISMATCH_DISTANCE
        self._action_scale = action_scale * (modal_actions is not None)
        logged_actions = action_set.normalize(dataset.transitions.actions)
        self._action_points = logged_actions * self._action_scale
        self._deviation_scale = 1.0
        if modal_actions is not None and action_set.is_continuous and dataset.is_one_step:
            noise_std = np.std(logged_actions - action_set.normalize(modal_actions), axis=0)
            self._deviation_scale = ACTION_NOISE_DISTANCE / np.maximum(noise_std, ACTION_MATCH_TOLERANCE)

        group_ids = factorize_rows(np.c_[self._state_points[: len(logged_actions)], self._action_points])
        _, self._representatives, self._group_sizes = np.unique(group_ids, return_index=True, return_counts=True)
        self._group_masses = np.bincount(group_ids, 1 / propensities)
        self._member_weights = sparse.csr_array(
            (1 / propensities / self._group_masses[group_ids], (group_ids, np.arange(len(group_ids))))
        )

    def match_policy(self, policy: ActionDistribution) -> MatchingWeights:
        """Return each state's weights on the transitions that are nearest to it and to the actions of `policy`."""
        shape = (len(self._state_points), len(self._group_sizes))
        group_weights = sparse.csr_array(shape)
        exact_match_probabilities = np.zeros(len(self._state_points))
        for actions, probabilities in zip(policy.actions, policy.probabilities, strict=True):
            distances, groups = self._find_nearest_groups(self._action_set.normalize(actions) * self._action_scale)
            sizes = self._group_sizes[groups]
            nearer_transition_counts = sizes.cumsum(axis=1) - sizes
            masses = np.where(nearer_transition_counts < self._neighbor_count, self._group_masses[groups], 0)
            weights = masses * (probabilities / masses.sum(axis=1))[:, None]
            group_weights += sparse.csr_array(
                (weights.ravel(), (np.indices(groups.shape)[0].ravel(), groups.ravel())), shape
            )
            exact_match_probabilities += probabilities * (distances[:, 0] == 0)
        return MatchingWeights(group_weights, self._member_weights, exact_match_probabilities)

    def _find_nearest_groups(self, policy_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and group indices, (N, k) each, for the policy's scaled actions `policy_points` (N, c).

        The distance includes a transition's deviation from the policy's action in the transition's own state, so that
        the matches preserve the policy's feedback.
        """
        from sklearn.neighbors import NearestNeighbors  # slow to load

        indices = self._representatives
        deviations = self._deviation_scale * (self._action_points[indices] - policy_points[indices])
        search = NearestNeighbors(n_neighbors=min(self._neighbor_count, len(indices)))
        search.fit(np.c_[self._state_points[indices], self._action_points[indices], deviations])
        return search.kneighbors(np.c_[self._state_points, policy_points, np.zeros_like(policy_points)])


def compute_propensity_weights(
    dataset: CrossFitDataset, propensities: np.ndarray, policy: ActionDistribution
) -> MatchingWeights:
    """Return self-normalized inverse propensity weights for a one-step `dataset`.

    Each state matches only its own transition, weighted by the probability of its action under `policy` over its
    entry in `propensities` (n,).
    """
    probabilities = policy.compute_expectation(policy.actions[:, : len(propensities)] == dataset.transitions.actions)
    ratios = probabilities / propensities
    ratios /= ratios.mean() or 1.0
    return MatchingWeights(
        group_weights=sparse.eye_array(len(dataset.folds), len(propensities), format="csr"),
        member_weights=sparse.diags_array(ratios).tocsr(),
        exact_match_probabilities=probabilities,
    )


def solve_matched_chain(
    dataset: CrossFitDataset, matches: MatchingWeights, start_distribution: np.ndarray, rewards: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the Markov chain in which each state of `dataset` moves to the next states of its `matches`.

    Return the discounted occupancy (N,) from `start_distribution` (N,), and the discounted sum (N,) of `rewards` (N,)
    from each state. Both are Neumann series over the groups. The chain stays within the data, so they converge.
    """
    trajectories = dataset.trajectories
    transition_to_state = sparse.csr_array(
        (trajectories.discounts, (np.arange(trajectories.transition_count), trajectories.next_state_indices)),
        (trajectories.transition_count, len(rewards)),
    )
    group_to_state = matches.member_weights @ transition_to_state
    group_to_group = (group_to_state @ matches.group_weights).astype(np.float32)
    # The loop is bound by memory bandwidth, so it uses 32-bit values and indices.
    group_to_group.indices, group_to_group.indptr = sparse.safely_cast_index_arrays(group_to_group)
    transposed = group_to_group.T.tocsr()

    occupancy, returns = start_distribution @ matches.group_weights, group_to_state @ rewards
    occupancy_term, return_term = occupancy.astype(np.float32), returns.astype(np.float32)
    while occupancy_term.sum() > OCCUPANCY_TOLERANCE:
        occupancy_term, return_term = transposed @ occupancy_term, group_to_group @ return_term
        occupancy += occupancy_term
        returns += return_term
    return start_distribution + occupancy @ group_to_state, rewards + matches.group_weights @ returns
