"""The policy of a fit, as weights on its atoms. It takes small steps, since one advantage estimate is noisy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...actions.continuous import INTERPOLATION_NODES
from .. import hyperparameters
from ..features.regression import TINY, RidgeRegression
from ..settings import FitSettings
from .action_effects import compute_action_features, compute_continuous_features
from .advantage import AdvantageEvaluator
from .context import Critic, FitContext, WarmStart

MIN_NOISE = 0.01  # in half-ranges: steps and finite differences scaled by a smaller `exploration_noise` would vanish


@dataclass(frozen=True, eq=False)
class Actor(ABC):
    """`weights` (m, o) give o outputs in each state.

    exploration_scale: the epsilon, or the standard deviation in half-ranges, whose cost is within the budget.
    """

    context: FitContext
    weights: np.ndarray
    exploration_scale: float = 0.0

    @abstractmethod
    def compute_policy_features(self) -> np.ndarray:
        """Return the action features (n, b) of its action in each transition's state."""

    @abstractmethod
    def update(self, evaluator: AdvantageEvaluator) -> Actor:
        """Return the actor after one step toward the actions to which `evaluator` gives a larger advantage."""

    @abstractmethod
    def compute_head_weights(self) -> np.ndarray:
        """Return the weights (m, heads) of advantages whose greedy action is this policy's."""

    @cached_property
    def outputs(self) -> np.ndarray:
        """(n, o) the actor's outputs in each transition's state."""
        return self.context.actor_regression.features @ self.weights

    def compute_head_values(self) -> np.ndarray:
        """Return the advantages (heads, n) of `compute_head_weights` in each transition's state."""
        return (self.context.actor_regression.features @ self.compute_head_weights().astype(np.float32)).T

    def _compute_reward_scale(self, critic: Critic) -> float:
        """Return the unit of the exploration budget."""
        return float((1 - self.context.trajectories.gamma) * critic.values.std())

    def _get_regression(self, indices: np.ndarray) -> RidgeRegression:
        regression = self.context.actor_regression
        if len(indices) == self.context.trajectories.transition_count:
            return regression
        return RidgeRegression(regression.features[indices], regression.weights[indices], regression.ridge)


class DiscreteActor(Actor):
    """Its outputs are a moving average of each choice's advantage, as in dual averaging."""

    def compute_policy_features(self) -> np.ndarray:
        context = self.context
        if not self.weights.any():  # with no preference yet, the critic evaluates the behavior policy
            return context.action_features
        greedy_actions = context.batch.select_greedy_actions(self.compute_head_values())
        return compute_action_features(context.batch.actions, context.head_features, greedy_actions)

    def update(self, evaluator: AdvantageEvaluator) -> DiscreteActor:
        actions = self.context.batch.actions
        indices = evaluator.indices
        head_outcomes = self.context.head_features @ evaluator.coefficients
        taken_heads = actions.get_head_indices(self.context.trajectories.data.actions[indices])[
            :, actions.head_component_indices
        ]
        outcome_deltas = head_outcomes - head_outcomes[np.arange(len(indices))[:, None], taken_heads]
        advantages = actions.remove_head_means(evaluator.compute_advantages(outcome_deltas))
        direction = self._get_regression(indices).fit(advantages - self.outputs[indices])
        step_size = hyperparameters.DISCRETE_STEP_SIZE if self.weights.any() else 1

        random_action_cost = (
            np.mean(actions.compute_max_values(advantages.T)[len(indices) // 2 :]) * actions.n_components
        )
        budget = hyperparameters.EPSILON_COST_RATIO * self._compute_reward_scale(evaluator.critic)
        epsilon = float(min(budget / max(random_action_cost, TINY), 1.0))
        return replace(self, weights=self.weights + step_size * direction, exploration_scale=epsilon)

    def compute_head_weights(self) -> np.ndarray:
        return self.context.batch.actions.n_components * self.weights.astype(float)


@dataclass(frozen=True, eq=False)
class ContinuousActor(Actor):
    """Its outputs are the action in half-ranges, and climb the advantage as in deterministic policy gradients.

    curvatures: (c,) how fast the advantage falls with the squared distance from that action.
    """

    curvatures: np.ndarray | float = 0.0

    def compute_policy_features(self) -> np.ndarray:
        return compute_continuous_features(self.outputs.clip(-1, 1))

    @property
    def _effective_noise(self) -> float:
        """Sets the step size and the finite differences. Without usable noise, the warm-up's data informs them."""
        is_negligible = self.context.settings.exploration_noise < MIN_NOISE
        return FitSettings.exploration_noise if is_negligible else max(self.exploration_scale, MIN_NOISE / 16)

    @property
    def _median_noise(self) -> float:
        """The median of the noise scales that exploration draws."""
        return self._effective_noise / np.sqrt(hyperparameters.NOISE_SCALE_RATIO)

    def update(self, evaluator: AdvantageEvaluator) -> ContinuousActor:
        regression = self._get_regression(evaluator.indices)
        outputs = self.outputs[evaluator.indices]
        actions = outputs.clip(-1, 1)
        gradients, curvatures = self._fit_quadratic_model(evaluator, actions)

        # The step grows with the square root of the gradient's norm. The data says little beyond the noise.
        trust_radius = np.sqrt(self._effective_noise)
        gradient_norms = np.sqrt(np.mean(gradients**2, axis=1, keepdims=True))
        median_norm = np.median(gradient_norms) + TINY
        normalizers = np.sqrt((gradient_norms + median_norm / 4) * median_norm)
        steps = (hyperparameters.CONTINUOUS_STEP_SIZE * trust_radius * gradients / normalizers).clip(-1, 1)

        # A line search, to half of the quadratic model's optimum, since that ignores how the components interact.
        fitted_steps = regression.features @ regression.fit(_clip_outputs(outputs + steps) - outputs)
        action_deltas = (outputs + fitted_steps).clip(-1, 1) - actions
        sample_weights = regression.weights[:, None] / normalizers
        linear_gain = np.sum(sample_weights * gradients * action_deltas)
        quadratic_loss = np.sum(sample_weights * curvatures * action_deltas**2)
        if quadratic_loss > 0:
            steps *= np.clip(linear_gain / (4 * quadratic_loss), 0, 1)

        retention_factor = 1 - hyperparameters.CONTINUOUS_WEIGHT_DECAY * trust_radius
        output_deltas = _clip_outputs(retention_factor * outputs + steps) - retention_factor * outputs
        return replace(
            self,
            weights=retention_factor * self.weights + regression.fit(output_deltas),
            curvatures=np.maximum(curvatures.mean(axis=0), np.abs(gradients).mean(axis=0) / 2),
            exploration_scale=self._update_noise(actions, gradients, curvatures, evaluator.critic),
        )

    def _fit_quadratic_model(self, evaluator: AdvantageEvaluator, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return gradients and curvatures (r, c): a move of x from `actions` gains gradient * x - curvature * x^2."""
        step = self._median_noise
        offsets = step * np.eye(actions.shape[1])
        candidate_features = compute_continuous_features(actions[:, None] + np.vstack([offsets, -offsets]))
        feature_deltas = candidate_features - self.context.action_features[evaluator.indices, None]
        advantages = evaluator.compute_advantages(feature_deltas @ evaluator.coefficients)
        above, below = np.split(advantages - evaluator.policy_advantages[:, None], 2, axis=1)
        return (above - below) / (2 * step), -(above + below) / (2 * step**2)

    def _update_noise(
        self, actions: np.ndarray, gradients: np.ndarray, curvatures: np.ndarray, critic: Critic
    ) -> float:
        """Return a noise scale whose cost, in the later half of the transitions, is closer to the budget."""
        step = self._median_noise
        deltas = (actions + np.array([step, -step])[:, None, None]).clip(-1, 1) - actions
        cost = np.mean((curvatures * deltas**2 - gradients * deltas)[:, len(actions) // 2 :].sum(axis=2))
        budget_ratio = (hyperparameters.NOISE_COST_RATIO * self._compute_reward_scale(critic) + TINY) / max(cost, TINY)
        scale = self.exploration_scale * np.clip(budget_ratio, 0.5, 2) ** hyperparameters.NOISE_ADAPTATION_RATE
        max_scale = self.context.settings.exploration_noise
        return float(np.clip(scale, max_scale / 16, max_scale))

    def compute_head_weights(self) -> np.ndarray:
        context = self.context
        curvatures = np.atleast_1d(self.curvatures)[:, None] + 1e-6 * (
            context.value_range.high - context.value_range.low
        )
        quadratics = (
            2 * self.weights[:, :, None] * INTERPOLATION_NODES
            - context.intercept_weights[:, None, None] * INTERPOLATION_NODES**2
        )
        return (context.batch.actions.n_components * curvatures * quadratics).reshape(len(quadratics), -1)


def _clip_outputs(outputs: np.ndarray) -> np.ndarray:
    return outputs.clip(-hyperparameters.MAX_ACTOR_OUTPUT, hyperparameters.MAX_ACTOR_OUTPUT)


def initialize_actor(context: FitContext, warm_start: WarmStart) -> Actor:
    """Return the actor of `warm_start`, regressed on the atoms of `context`."""
    weights = context.actor_regression.fit(warm_start.actor_outputs)
    if context.batch.actions.is_continuous:
        noise_scale = warm_start.exploration_scale or context.settings.exploration_noise
        return ContinuousActor(context, weights, noise_scale, warm_start.curvatures)
    return DiscreteActor(context, weights)
