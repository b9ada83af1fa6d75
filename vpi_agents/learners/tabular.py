"""Tabular values, for states that recur.

With one indicator for each visited state and action, nothing is left to select, and VPI and ODDS-TD have the same
fixed point: the optimal values of the empirical MDP. Policy iteration finds it in a few sparse solves.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..actions import ActionSet
from ..data import Transitions
from ..data.deduplication import factorize_rows
from ..dictionaries import Dictionary, Indicators
from ..dictionaries.scaling import FeatureRelevance, RobustMoments
from ..dictionaries.tiles import CellAtoms, StateAtoms, build_category_atoms, has_few_combinations
from ..policy.q_function import QFunction, ValueBounds
from . import hyperparameters
from .features.ordinality import detect_ordinal_features
from .trajectories import compute_value_range

MAX_POLICY_IMPROVEMENTS = 200  # a corridor can take one for each of its states
UNTRIED_ACTION_PENALTY = 1e-3  # as a fraction of the value range below its lower end, so that it loses every tie


class StateMaskPairs(NamedTuple):
    """The u distinct pairs of a state and a mask. Each has its own greedy action.

    state_indices: (u,) the state of each pair.
    allowed: (actions, u) the mask of each pair, or None if there are no masks.
    next_indices: (n,) the pair after each transition, or -1 if it was never visited.
    """

    state_indices: np.ndarray
    allowed: np.ndarray | None
    next_indices: np.ndarray


class EmpiricalMDP:
    """The MDP of `data` over its m distinct states, which differ in the features `columns`.

    category_counts: (d,) of each feature, or 0 for a continuous one.
    state_indices: (n,) of each transition, from 0 to m - 1.
    counts: (actions, m) the visits of each pair.
    """

    def __init__(self, data: Transitions, columns: np.ndarray, category_counts: np.ndarray, actions: ActionSet) -> None:
        self.data = data
        self.columns = columns
        self._actions = actions
        distinct_states, state_ids = find_distinct_states(data.observations, columns)
        build_atoms = build_category_atoms if category_counts[columns].all() else StateAtoms.from_states
        self.atoms: CellAtoms | StateAtoms = build_atoms(distinct_states, columns)
        self.state_count = len(self.atoms)
        self.state_indices = self.atoms.find_atom_indices(distinct_states)[state_ids, 0]
        self._pair_indices = data.actions * self.state_count + self.state_indices
        pair_counts = np.bincount(self._pair_indices, minlength=actions.n_heads * self.state_count)
        self.counts = pair_counts.reshape(-1, self.state_count)

    @property
    def visit_counts(self) -> np.ndarray:
        """(n,) how often each transition's action was taken in its state."""
        return self.counts.ravel()[self._pair_indices]

    def solve(self, rewards: np.ndarray, gamma: float, default_value: float) -> tuple[np.ndarray, float]:
        """Return the optimal Q-values (actions, m) for `rewards` (n,), and their root mean squared Bellman error.

        default_value: of an untried action, and of a state from which no transition starts.
        gamma: the discount factor.
        """
        pairs = self._state_mask_pairs
        is_nonterminal = ~self.data.terminated
        has_known_next = is_nonterminal & (pairs.next_indices >= 0)
        probabilities = 1 / self.visit_counts
        # Values are relative to `default_value`, so untried actions are 0 and have no equation.
        shifted_rewards = rewards + np.where(is_nonterminal, gamma * default_value, 0.0) - default_value
        mean_rewards = np.bincount(self._pair_indices, probabilities * shifted_rewards, self.counts.size)
        pair_count = len(pairs.state_indices)
        entry_indices = self._pair_indices[has_known_next], pairs.next_indices[has_known_next]
        transition_matrix = sparse.csr_array(
            (gamma * probabilities[has_known_next], entry_indices), (self.counts.size, pair_count)
        )

        policy = self._actions.select_greedy(
            mean_rewards.reshape(-1, self.state_count)[:, pairs.state_indices], pairs.allowed
        )
        for _ in range(MAX_POLICY_IMPROVEMENTS):
            on_policy = policy * self.state_count + pairs.state_indices
            system = sparse.eye_array(pair_count, format="csr") - transition_matrix[on_policy]
            state_values = spsolve(system, mean_rewards[on_policy])
            q_values = (mean_rewards + transition_matrix @ state_values).reshape(-1, self.state_count)
            # An action changes only for a gain beyond rounding, so that ties cannot cycle.
            pair_q_values = q_values[:, pairs.state_indices]
            gains = self._actions.compute_max_values(pair_q_values, pairs.allowed) - state_values
            is_improvable = gains > 1e-10 * np.abs(state_values).max()
            if not is_improvable.any():
                break
            policy = np.where(is_improvable, self._actions.select_greedy(pair_q_values, pairs.allowed), policy)
        next_values = np.where(has_known_next, gamma * state_values[pairs.next_indices], 0.0)
        errors = shifted_rewards + next_values - q_values.ravel()[self._pair_indices]
        return q_values + default_value, float(np.sqrt(np.mean(errors**2)))

    @cached_property
    def _state_mask_pairs(self) -> StateMaskPairs:
        masks = self.data.masks
        ids = (
            self.state_indices
            if masks is None
            else factorize_rows(np.c_[self.state_indices, np.packbits(masks, axis=1)])
        )
        _, first_indices, ids = np.unique(ids, return_index=True, return_inverse=True)
        next_indices = np.roll(ids, -1)
        # The state after a truncation has no stored mask, so it takes those of its visits in rotation.
        final_indices = np.flatnonzero(~self.data.has_successor)
        final_states = self.atoms.find_atom_indices(self.data.next_observations[final_indices])[:, 0]
        state_visit_counts = self.counts.sum(axis=0)
        offsets = np.cumsum(state_visit_counts) - state_visit_counts
        visits = offsets[final_states] + final_indices % state_visit_counts[final_states]
        visit_ids = ids[np.argsort(self.state_indices, kind="stable")[visits]]
        next_indices[final_indices] = np.where(final_states >= 0, visit_ids, -1)
        allowed = None if masks is None else masks[first_indices].T
        return StateMaskPairs(self.state_indices[first_indices], allowed, next_indices)


def find_distinct_states(states: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one of `states` (n, d) for each combination of values in `columns`, and each state's index (n,) there."""
    _, first_indices, state_ids = np.unique(factorize_rows(states[:, columns]), return_index=True, return_inverse=True)
    return states[first_indices], state_ids


def find_volatile_features(data: Transitions) -> np.ndarray:
    """Return (d,) whether each of several features of `data` changes in over VOLATILE_FRACTION of the steps."""
    states = data.observations[: hyperparameters.SAMPLE_SIZE]
    change_counts = (states[1:] != states[:-1]).sum(axis=0)
    return (change_counts > hyperparameters.VOLATILE_FRACTION * len(states)) & (len(change_counts) > 1)


def _find_varying_columns(data: Transitions, is_used: np.ndarray) -> np.ndarray:
    """Return the indices of the varying features among `is_used` (d,), or else the first index."""
    columns = np.flatnonzero(is_used & (data.observations != data.observations[0]).any(axis=0))
    return columns if len(columns) else np.zeros(1, int)


def try_tabulate(
    data: Transitions, is_used: np.ndarray, category_counts: np.ndarray, actions: ActionSet, dictionary: Dictionary
) -> EmpiricalMDP | None:
    """Return the MDP of `data` on the features `is_used` (d,), or None if the atoms of `dictionary` suit it better.

    category_counts: (d,) each feature's number of categories, or 0 for a continuous feature.
    actions: the action set. Only a single discrete component can be tabular.
    """
    if not actions.is_single_discrete or not all(part.is_builtin for part in dictionary.get_members()):
        return None
    columns = _find_varying_columns(data, is_used)
    if _has_static_covariates(data, columns[category_counts[columns] == 0]):
        return None
    if not has_few_combinations(category_counts[columns]):
        visit_counts = np.bincount(find_distinct_states(data.observations, columns)[1])
        if np.sum(visit_counts == 1) > hyperparameters.MAX_UNSEEN_STATE_PROBABILITY * len(data):  # Good-Turing
            return None
    mdp = EmpiricalMDP(data, columns, category_counts, actions)
    is_undersampled = (
        np.mean(mdp.counts >= 2) < hyperparameters.MIN_VISITED_PAIR_FRACTION and dictionary != Indicators()
    )
    if is_undersampled and detect_ordinal_features(data.subsample(hyperparameters.SAMPLE_SIZE), columns).any():
        return None
    return mdp


def _has_static_covariates(data: Transitions, continuous_columns: np.ndarray) -> bool:
    """Return whether one of `continuous_columns` is measured once an episode, as a person's weight is.

    Such states recur, but tabular values would disclose each person's, and would not generalize to the next person.
    Evenly spaced values are codes, not measurements.
    """
    changes_in_episode = (data.observations != data.next_observations)[~data.terminated].any(axis=0)
    static_columns = continuous_columns[~changes_in_episode[continuous_columns]]
    gaps_by_column = (np.diff(np.unique(data.observations[:, column])) for column in static_columns)
    return not all(np.allclose(gaps / gaps[:1], 1) for gaps in gaps_by_column)


def solve_tabular_q(mdp: EmpiricalMDP, gamma: float, relevance: FeatureRelevance, moments: RobustMoments) -> QFunction:
    """Return the optimal Q-function of `mdp` at `gamma`, in which an untried action has the lowest value.

    relevance, moments: the feature statistics to store in the result.
    """
    low, high = compute_value_range(mdp.data, gamma)
    bounds = ValueBounds(low, high, low - UNTRIED_ACTION_PENALTY * (high - low))
    q_values, bellman_error = mdp.solve(mdp.data.rewards, gamma, default_value=bounds.offset)
    return QFunction(
        atoms=mdp.atoms,
        weights=q_values - bounds.offset,
        bounds=bounds,
        relevance=relevance,
        bellman_error=bellman_error,
        feature_moments=moments,
        transition_count=len(mdp.data),
        tabular_pair_count=int(np.count_nonzero(mdp.counts)),
    )


def solve_count_based_q(
    data: Transitions, category_counts: np.ndarray, actions: ActionSet, task_q: QFunction
) -> QFunction:
    """Return the optimistic Q-function of the reward 1 / sqrt(visit count), on the features of the tabular `task_q`.

    data, category_counts, actions: as for `EmpiricalMDP`.
    """
    mdp = EmpiricalMDP(data, _find_varying_columns(data, task_q.relevance.is_eligible), category_counts, actions)
    gamma = hyperparameters.EXPLORATION_GAMMA
    max_value = 1 / (1 - gamma)
    q_values, bellman_error = mdp.solve(1 / np.sqrt(mdp.visit_counts), gamma, default_value=max_value)
    bounds = ValueBounds(0.0, max_value, max_value)
    return replace(task_q, atoms=mdp.atoms, weights=q_values - max_value, bounds=bounds, bellman_error=bellman_error)
