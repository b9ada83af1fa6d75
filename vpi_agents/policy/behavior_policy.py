"""A model of the behaviour policy of an offline dataset, and the regularisation of a new policy towards it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from ..actions import ActionSet
from ..actions.base import apply_mask
from ..dictionaries import Atoms
from ..dictionaries.base import apply_in_chunks

# frac(HASH_MULTIPLIER * sin(x)) is pseudo-random, and still has enough significant digits to be reproducible.
HASH_MULTIPLIER = 1000.0


@dataclass(frozen=True, eq=False)
class BehaviourPolicy:
    """A cloned behaviour policy, whose logits (unnormalised log-probabilities) are linear in `atoms`.

    weights: (heads, m) the coefficients of the m atoms.
    low, high: (d,) the range of the dataset's states. States are clipped to it before the logits are computed.
    range_checked_features: (d,) true for the features outside whose range the policy takes the modal action.
    is_ordinal: whether discrete actions are ordinal, so that a larger deviation needs a larger score gain.
    noise_model: for discrete actions, (c,) each component's probability of a uniformly random action. For a Box with
        `is_stochastic`, (c, q) equiprobable offsets from the modal action, in half-ranges.
    margin: the score gain that another action needs to replace the modal one. With infinity, none replaces it.
        With 0, this model is used only to explain the policy.
    is_stochastic: whether the policy samples its action from this model. Only models of format 4 do.
    """

    atoms: Atoms
    weights: np.ndarray
    low: np.ndarray
    high: np.ndarray
    range_checked_features: np.ndarray
    is_ordinal: bool
    noise_model: np.ndarray
    margin: float = math.inf
    is_stochastic: bool = False

    def compute_logits(self, states: np.ndarray) -> np.ndarray:
        """Return the logits (heads, n) of raw `states` (n, d)."""
        return apply_in_chunks(
            lambda chunk: (self.atoms(chunk.clip(self.low, self.high)) @ self.weights.T).T, states, len(self.atoms)
        )

    def predict_mode(self, states: np.ndarray, actions: ActionSet, allowed: np.ndarray | None) -> np.ndarray:
        """Return the most probable of the `allowed` (heads, n) `actions` in each of `states` (n, d), encoded."""
        return actions.select_greedy(self.compute_logits(states), allowed)

    def compute_regularised_scores(
        self, scores: np.ndarray, states: np.ndarray, actions: ActionSet, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Return `scores` (heads, n) minus `margin` times each head's distance from the modal `allowed` action.

        For those of `states` (n, d) with a range-checked feature out of range, return the logits instead.
        actions: the action set that defines the heads and their distances.
        """
        logits = self.compute_logits(states)
        is_out_of_range = ((states < self.low) | (states > self.high)) @ self.range_checked_features
        distances_from_mode = actions.compute_distances(actions.select_greedy(logits, allowed), self.is_ordinal)
        return np.where(is_out_of_range, logits, scores - self.margin * distances_from_mode)

    def sample_scores(
        self, states: np.ndarray, actions: ActionSet, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return perturbed logits (heads, n) whose greedy action is a sample from this policy in `states` (n, d).

        Discrete `actions` use the Gumbel-max trick. Without `rng`, a sine hash of the state replaces the random
        numbers, so each state has one fixed sample.
        """
        if rng:
            uniform_samples = rng.random((2 * actions.n_heads, len(states)))
        else:
            uniform_samples = (HASH_MULTIPLIER * np.sin((states - self.low) @ self.hash_projection)).T % 1
        components = actions.head_component_indices
        component_samples = uniform_samples[components]
        if actions.is_continuous:
            quantile_indices = (component_samples * self.noise_model.shape[1]).astype(int)
            offsets = np.take_along_axis(self.noise_model[components], quantile_indices, axis=1)
            return self.compute_logits(states) + 2 * actions.normalized_head_actions[:, None] * offsets
        gumbel_noise = -np.log(-np.log(uniform_samples[actions.n_heads :] + np.finfo(float).tiny))
        return (
            np.where(component_samples < self.noise_model[components, None], 0.0, self.compute_logits(states))
            + gumbel_noise
        )

    def compute_probabilities(
        self, states: np.ndarray, encoded: np.ndarray, actions: ActionSet, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Return the probability (n,) that `sample_scores` selects the `encoded` actions in `states` (n, d).

        allowed: (heads, n) the mask of valid `actions`, or None if all are valid.
        """
        logits = self.compute_logits(states)
        if actions.is_continuous:
            shifts = 2 * actions.normalized_head_actions * self.noise_model[actions.head_component_indices].T
            outcomes = [actions.normalize(actions.select_greedy(logits + shift[:, None])) for shift in shifts]
            return np.mean(np.equal(outcomes, actions.normalize(encoded)), axis=0).prod(axis=1)
        probabilities = np.ones(len(states))
        logits_by_component = np.split(apply_mask(logits, allowed), actions.head_offsets[1:])
        for component_logits, epsilon, action_indices in zip(
            logits_by_component, self.noise_model, actions.normalize(encoded).T, strict=True
        ):
            is_allowed = np.isfinite(component_logits)
            mixture = (1 - epsilon) * softmax(component_logits, axis=0) + epsilon * is_allowed / is_allowed.sum(axis=0)
            probabilities *= mixture[action_indices, np.arange(len(states))]
        return probabilities

    @cached_property
    def hash_projection(self) -> np.ndarray:
        """The fixed random projection (d, 2 * heads) of the sine hash in `sample_scores`."""
        directions = np.random.default_rng(0).normal(size=(len(self.low), 2 * len(self.weights)))
        return directions / (self.high - self.low)[:, None]
