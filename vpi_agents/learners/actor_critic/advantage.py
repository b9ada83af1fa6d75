"""The advantage of one action over another: a one-step model's prediction, plus a regression on what that misses."""

from dataclasses import dataclass

import numpy as np

from .. import hyperparameters
from ..features.regression import TINY, InteractionRegression, select_interactions
from ..trajectories import compute_discounted_cumsum
from .context import Critic, FitContext


class CounterfactualTransitions:
    """Each transition of `context`, had it taken the policy's action, whose features are `policy_features` (n, b).

    feature_deltas: (n, b) those minus the features of the action taken.
    reward_deltas: (n,) the predicted change of the reward.
    shifted_indices: (r,) the transitions whose next state would differ.
    next_features: (r, m) the atoms there.
    trace_coefficients: (n,) gamma * lambda, decayed by the distance between the two actions, much as in Retrace.
    """

    def __init__(self, context: FitContext, policy_features: np.ndarray) -> None:
        self._trajectories = context.trajectories
        self.feature_deltas = policy_features - context.action_features
        outcome_deltas = (self.feature_deltas[:, None] @ context.effect_model.coefficients)[:, 0]
        self.reward_deltas = outcome_deltas[:, 0]
        self.shifted_indices = np.flatnonzero(outcome_deltas[:, 1:].any(axis=1))
        state_deltas = outcome_deltas[self.shifted_indices, 1:]
        blocks = context.effect_model.iterate_next_features(context.atoms, self.shifted_indices, state_deltas)
        self.next_features = np.concatenate([context.features[:0], *blocks])

        actions = context.batch.actions
        linear_count = actions.n_components if actions.is_continuous else actions.n_heads
        squared_distances = np.sum(self.feature_deltas[:, :linear_count] ** 2, axis=1) / actions.n_components
        cuts = np.exp(-hyperparameters.TRACE_CUT_RATE * squared_distances)
        self.trace_coefficients = context.settings.trace_decay * self._trajectories.continuation_discounts * cuts

    def compute_model_advantages(self, critic: Critic) -> np.ndarray:
        """Return (n,) the change of the reward plus the discounted change of the next state's value under `critic`."""
        value_deltas = np.zeros(self._trajectories.transition_count)
        observed_values = critic.linear_values[self._trajectories.next_state_indices[self.shifted_indices]]
        value_deltas[self.shifted_indices] = self.next_features @ critic.weights - observed_values
        return self.reward_deltas + self._trajectories.discounts * value_deltas


@dataclass(frozen=True, eq=False)
class Advantage:
    """`model_weight` times the model's advantage, plus `residual_effects` (n, b) for a unit of each action feature.

    shrinkage_factor: the fraction of it that the critic's targets use, against maximization bias.
    """

    model_weight: float
    residual_effects: np.ndarray
    shrinkage_factor: float

    def compute_raw(self, counterfactuals: CounterfactualTransitions, critic: Critic) -> np.ndarray:
        """Return Q(s, pi(s)) - Q(s, a) (n,) under `critic`, for the policy of `counterfactuals`."""
        residual_advantages = np.einsum("nb,nb->n", self.residual_effects, counterfactuals.feature_deltas)
        return self.model_weight * counterfactuals.compute_model_advantages(critic) + residual_advantages

    def compute_corrected_td_errors(
        self, context: FitContext, counterfactuals: CounterfactualTransitions, critic: Critic
    ) -> np.ndarray:
        """Return the TD errors (n,) of `critic`, corrected to the policy's actions by the shrunk advantage.

        context: the batch, the atoms and the regressions of this fit.
        counterfactuals: the transitions under the policy's actions.
        """
        shrunk_advantages = self.shrinkage_factor * self.compute_raw(counterfactuals, critic)
        return context.trajectories.compute_td_errors(critic.values) + shrunk_advantages


def select_residual_features(
    context: FitContext, counterfactuals: CounterfactualTransitions, critic: Critic, term_count: int
) -> InteractionRegression:
    """Return about `term_count` products of an atom and an action feature, for the TD errors that the model leaves.

    context: the batch, the atoms and the regressions of this fit.
    counterfactuals: the transitions under the policy's actions.
    critic: gives the TD errors.
    """
    residuals = _fit_model_weight(context, counterfactuals, critic)[2]
    return select_interactions(
        context.critic_regression.features,
        context.action_residuals,
        _compute_lambda_td_errors(context, residuals)[:, None],
        context.batch.weights.astype(np.float32),
        term_count,
        context.settings.action_ridge * context.unique_state_fraction,
    )


def fit_advantage(
    context: FitContext, regression: InteractionRegression, counterfactuals: CounterfactualTransitions, critic: Critic
) -> Advantage:
    """Return the advantage that fits the TD errors of `critic`, with its residual part on the terms of `regression`.

    context: the batch, the atoms and the regressions of this fit.
    counterfactuals: the transitions under the policy's actions.
    """
    model_weight, td_errors, residuals = _fit_model_weight(context, counterfactuals, critic)
    targets = _compute_lambda_td_errors(context, residuals)
    if context.batch.is_offline:  # held-out data tests a gain there, and shrinkage would remove a rare reward
        residual_effects = regression.fit_effects(targets[:, None])[:, :, 0]
    else:
        residual_effects = fit_residual_advantage(regression, context.action_residuals, targets)
    residuals -= np.einsum("nb,nb->n", residual_effects, context.action_residuals)
    weights = context.critic_regression.weights
    unexplained_fraction = min(float(np.abs(residuals) @ weights / (np.abs(td_errors) @ weights + TINY)), 1.0)
    return Advantage(model_weight, residual_effects, 1 - hyperparameters.MAX_SHRINKAGE * unexplained_fraction)


def _fit_model_weight(
    context: FitContext, counterfactuals: CounterfactualTransitions, critic: Critic
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the model's weight in [0, 1], the residualized TD errors (n,) that set it, and what it leaves of them."""
    trajectories = context.trajectories
    targets = np.c_[trajectories.compute_td_errors(critic.values), -counterfactuals.compute_model_advantages(critic)]
    td_errors, predictions = context.critic_regression.compute_residuals(targets).T
    # The predictions are relative to the policy's action, so that must depend on the state alone.
    weight = float(context.settings.learned_atoms and not context.batch.has_unpredictable_masks)
    if weight and predictions.any():
        # The largest predictions are the least reliable, so the instrument keeps little more than their sign.
        sample_weights = context.critic_regression.weights * ~trajectories.data.terminated
        instrument = sample_weights * predictions / (np.abs(predictions) + np.abs(predictions).mean())
        weight = float(np.clip(instrument @ td_errors / (instrument @ predictions + TINY), 0, 1))
    return weight, td_errors, td_errors - weight * predictions


def _compute_lambda_td_errors(context: FitContext, td_errors: np.ndarray) -> np.ndarray:
    trace_decay = hyperparameters.RESIDUAL_TRACE_DECAY * context.unique_state_fraction
    return compute_discounted_cumsum(trace_decay * context.trajectories.continuation_discounts, td_errors)


def fit_residual_advantage(
    regression: InteractionRegression, action_residuals: np.ndarray, td_errors: np.ndarray
) -> np.ndarray:
    """Fit `regression` to `td_errors` (n,), and return the shrunk coefficients (n, b) of `action_residuals`.

    The shrinkage factor is max(1 - noise_energy / fitted_energy, 0). `noise_energy` comes from refitting with the sign
    of `td_errors` flipped in alternate blocks of SIGN_FLIP_BLOCK_SIZE transitions, which cancels true effects.
    """
    signs = np.where(np.arange(len(td_errors)) // hyperparameters.SIGN_FLIP_BLOCK_SIZE % 2, 1, -1)
    effects = regression.fit_effects(np.c_[td_errors, signs * td_errors])
    fitted_energy, noise_energy = np.sum(np.einsum("nbt,nb->nt", effects, action_residuals) ** 2, axis=0, dtype=float)
    return max(1 - noise_energy / (fitted_energy + TINY), 0.0) * effects[:, :, 0]


class AdvantageEvaluator:
    """Evaluates `advantage` for o candidate actions in each of the r transitions `indices`.

    coefficients: (r, b, 1 + k) as in `ActionEffectModel`, with the residual advantage added to the reward's.
    policy_advantages: (r,) of the policy's own actions.
    """

    def __init__(
        self,
        context: FitContext,
        counterfactuals: CounterfactualTransitions,
        advantage: Advantage,
        critic: Critic,
        indices: np.ndarray,
    ) -> None:
        self._context = context
        self._model_weight = advantage.model_weight
        self.critic = critic
        self.indices = indices
        self.policy_advantages = advantage.compute_raw(counterfactuals, critic)[indices]
        self.coefficients = context.effect_model.coefficients[indices]
        self.coefficients[:, :, 0] *= advantage.model_weight
        self.coefficients[:, :, 0] += advantage.residual_effects[indices]

    def compute_advantages(self, outcome_deltas: np.ndarray) -> np.ndarray:
        """Return the advantages (r, o) over the actions taken.

        outcome_deltas: (r, o, 1 + k) each candidate's change of the action features, times `coefficients`.
        """
        context = self._context
        advantages = outcome_deltas[:, :, 0].astype(float)
        rows, candidates = np.nonzero(outcome_deltas[:, :, 1:].any(axis=2))
        if len(rows) and self._model_weight:
            indices = self.indices[rows]
            state_deltas = outcome_deltas[rows, candidates, 1:]
            blocks = context.effect_model.iterate_next_features(context.atoms, indices, state_deltas)
            next_values = np.concatenate([block @ self.critic.weights for block in blocks])
            value_deltas = next_values - self.critic.linear_values[context.trajectories.next_state_indices[indices]]
            advantages[rows, candidates] += self._model_weight * context.trajectories.discounts[indices] * value_deltas
        return advantages
