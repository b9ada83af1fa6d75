"""The default algorithm of both agents. docs/vpi.md describes it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...dictionaries import Dictionary
from ...policy.q_function import QFunction, ValueBounds
from ...sparse import SolverError
from .. import hyperparameters
from ..base import Algorithm, Fit
from ..batch import Batch
from ..features.metric import sample_by_td_error, update_metric
from ..features.representation import StateRepresentation, apply_relevance
from ..settings import FitSettings
from ..trajectories import compute_discounted_cumsum
from .actors import Actor, initialize_actor
from .advantage import Advantage, AdvantageEvaluator, CounterfactualTransitions, fit_advantage, select_residual_features
from .context import Critic, FitContext, WarmStart, build_context, compute_warm_start

PolicyEvaluation = Callable[[FitContext, CounterfactualTransitions, Advantage, Critic], Critic]


@dataclass(frozen=True)
class ActorCritic(Algorithm):
    """Approximate policy iteration on atoms that pursuit selects, with a one-step model of the actions' effects.

    It extends Value Pursuit Iteration (A. Farahmand and D. Precup, "Value Pursuit Iteration", NeurIPS 2012). There an
    earlier iterate becomes an atom; here the critic, through the model, becomes a regressor of the advantage.

    evaluate_policy: moves a critic toward the value of the actor's policy.
    """

    dictionary: Dictionary
    settings: FitSettings
    evaluate_policy: PolicyEvaluation

    uses_tie_breaking = True

    def fit(
        self,
        draw_batch: Callable[[], Batch],
        representation: StateRepresentation,
        previous_q: QFunction | None,
        rng: np.random.Generator,
    ) -> Fit:
        batch = draw_batch()
        warm_start = compute_warm_start(previous_q, batch, self.settings.trace_decay)

        # Place atoms where the TD errors are large, in a metric that follows the gradients of the previous Q.
        relevance = representation.relevance
        states = batch.trajectories.data.observations
        sample = apply_relevance(
            sample_by_td_error(representation.sample, states, warm_start.lambda_td_errors, rng), relevance
        )
        if previous_q and self.settings.learn_relevance:
            sample, relevance = update_metric(sample, relevance, previous_q)
        context = build_context(batch, warm_start, sample, self.dictionary, self.settings, rng)

        try:
            residual_term_count = sample.scale_atom_count(hyperparameters.AUXILIARY_TERM_COUNT)
            actor, critic, advantage, counterfactuals = self.run_policy_iteration(
                context, warm_start, residual_term_count, rng
            )
        except SolverError:
            return Fit.from_rejection(previous_q)

        # Each head is the critic plus its advantage over the greedy action, so that the best head is the value. The
        # critic includes only the shrunk advantage of the greedy action, and a Q-value includes all of it.
        raw_advantages = advantage.compute_raw(counterfactuals, critic)
        shrunk_advantages = advantage.shrinkage_factor * raw_advantages
        corrections = raw_advantages - shrunk_advantages - batch.compute_greedy_scores(actor.compute_head_values())
        value_weights = critic.weights + context.critic_regression.fit(corrections)
        td_errors = batch.trajectories.compute_td_errors(critic.values) + shrunk_advantages
        q = QFunction(
            atoms=context.atoms,
            weights=actor.compute_head_weights().T + value_weights,
            bounds=ValueBounds(*context.value_range, critic.offset),
            relevance=relevance,
            bellman_error=float(np.sqrt(np.mean(td_errors**2))),
            feature_moments=representation.sample.moments,
            transition_count=len(representation.sample.all_states),
            action_support=batch.action_support,
            action_mask_model=batch.mask_model,
            projected_scaler=sample.projected_scaler,
            exploration_scale=actor.exploration_scale,
        )
        if not np.isfinite(q.weights).all():
            return Fit.from_rejection(previous_q)
        return Fit.from_q(
            q,
            atoms_chosen=len(q.atoms),
            atoms_available=context.candidate_count,
            nonzero_weights=int(np.count_nonzero(critic.weights)),
            learned_atom_weight=advantage.model_weight,
        )

    def run_policy_iteration(
        self, context: FitContext, warm_start: WarmStart, residual_term_count: int, rng: np.random.Generator
    ) -> tuple[Actor, Critic, Advantage, CounterfactualTransitions]:
        """Return the last iterates of policy iteration from `warm_start`. Raise `SolverError` if the critic diverges.

        residual_term_count: the number of terms in the regression on the advantage that the model misses.
        context: the batch, the atoms and the regressions of this fit.
        rng: draws the actor's minibatches.
        """
        critic = context.fit_critic(warm_start.values)
        actor = initialize_actor(context, warm_start)
        counterfactuals = CounterfactualTransitions(context, actor.compute_policy_features())
        residual_regression = select_residual_features(context, counterfactuals, critic, residual_term_count)
        advantage = fit_advantage(context, residual_regression, counterfactuals, critic)
        minibatches = [_draw_minibatch(context, rng) for _ in range(self.settings.iterations)]
        for iteration, indices in enumerate(minibatches):
            if iteration:
                counterfactuals = CounterfactualTransitions(context, actor.compute_policy_features())
            critic = self.evaluate_policy(context, counterfactuals, advantage, critic)
            if not np.isfinite(critic.weights).all():
                raise SolverError(f"The critic's weights are not finite in iteration {iteration}.")
            advantage = fit_advantage(context, residual_regression, counterfactuals, critic)
            actor = actor.update(AdvantageEvaluator(context, counterfactuals, advantage, critic, indices))
        return actor, critic, advantage, counterfactuals


def evaluate_policy_by_regression(
    context: FitContext, counterfactuals: CounterfactualTransitions, advantage: Advantage, critic: Critic
) -> Critic:
    """Return `critic` refitted to lambda-returns in which `advantage` corrects each step to the policy's action.

    context: the batch, the atoms and the regressions of this fit.
    counterfactuals: the transitions under the policy's actions.
    """
    for _ in range(hyperparameters.CRITIC_SWEEP_COUNT):
        td_errors = advantage.compute_corrected_td_errors(context, counterfactuals, critic)
        lambda_td_errors = compute_discounted_cumsum(counterfactuals.trace_coefficients, td_errors)
        critic = context.fit_critic(critic.values[: len(td_errors)] + lambda_td_errors)
    return critic


def _draw_minibatch(context: FitContext, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the transitions in which one update of the actor evaluates other actions."""
    transition_count, action_feature_count = context.action_features.shape
    size = max(hyperparameters.ACTOR_EVALUATION_BUDGET // action_feature_count, hyperparameters.EVALUATION_STATE_COUNT)
    if transition_count <= size:
        return np.arange(transition_count)
    return np.sort(rng.choice(transition_count, size, replace=False))
