"""What is fixed during one fit: the warm start, the selected atoms, their regressions and the action effects."""

from dataclasses import dataclass

import numpy as np

from ...actions import ActionSet
from ...dictionaries import Atoms, Dictionary, Sample
from ...dictionaries.base import ConcatenatedAtoms, to_dense
from ...dictionaries.polynomial import DegreeScales, PolynomialAtoms, SigmoidAtoms
from ...policy.q_function import QFunction
from .. import hyperparameters
from ..batch import Batch
from ..features.regression import RidgeRegression, build_atoms, build_design_matrix, select_atoms
from ..settings import FitSettings
from ..tabular import find_distinct_states
from ..trajectories import TrajectoryBatch, ValueRange, compute_discounted_cumsum, compute_value_range
from .action_effects import ActionEffectModel, build_head_features, compute_action_features, fit_action_effects


@dataclass(frozen=True, eq=False)
class WarmStart:
    """The previous critic and actor, at the n transitions of a batch.

    value_range: the bounds at which values are truncated.
    values, td_errors: (n,) the previous critic's state values and TD errors.
    lambda_td_errors: (n,) the (gamma * lambda)-discounted sums of `td_errors`, as in GAE.
    actor_outputs: (n, o) as `Actor.outputs`.
    curvatures, exploration_scale: as in `ContinuousActor`.
    """

    value_range: ValueRange
    values: np.ndarray
    td_errors: np.ndarray
    lambda_td_errors: np.ndarray
    actor_outputs: np.ndarray
    curvatures: np.ndarray | float = 0.0
    exploration_scale: float = 0.0


def compute_warm_start(previous_q: QFunction | None, batch: Batch, trace_decay: float) -> WarmStart:
    """Return `previous_q` evaluated on `batch`, or without one the Monte Carlo returns and an indifferent actor.

    trace_decay: lambda, for the sums of TD errors.
    """
    trajectories = batch.trajectories
    count = trajectories.transition_count
    actions = batch.actions
    value_range = _compute_truncation_range(batch)
    if previous_q is None:
        rewards = trajectories.data.rewards[~trajectories.data.terminated]
        bootstrap_value = rewards.mean() / (1 - trajectories.gamma) if len(rewards) else 0.0
        returns = trajectories.compute_monte_carlo_returns(bootstrap_value)
        outputs = np.zeros((count, actions.n_components if actions.is_continuous else actions.n_heads))
        return WarmStart(value_range, returns, returns - returns.mean(), np.zeros(count), outputs)

    scores = previous_q.compute_linear_scores(trajectories.states, np.float32)
    values = actions.compute_max_values(scores, batch.allowed).clip(*value_range)
    td_errors = trajectories.compute_td_errors(values)
    critic = (
        value_range,
        values[:count],
        td_errors,
        compute_discounted_cumsum(trace_decay * trajectories.continuation_discounts, td_errors),
    )
    scores = previous_q.bounds.to_value_gaps(scores[:, :count])
    if actions.is_continuous:
        return WarmStart(*critic, *_fit_quadratic_maxima(actions, scores), previous_q.exploration_scale)
    return WarmStart(*critic, actions.remove_head_means(scores.T) / actions.n_components)


def _compute_truncation_range(batch: Batch) -> ValueRange:
    """Return the range of the values. Online it ends near the best return, since a loose bound lets errors compound.

    For that return, a truncated episode continues at the mean reward of the best episode.
    """
    trajectories = batch.trajectories
    data = trajectories.data
    value_range = compute_value_range(data, trajectories.gamma)
    if batch.is_offline or data.terminated.all():
        return value_range
    episode_ids = np.cumsum(np.r_[False, ~data.has_successor[:-1]])[~data.terminated]
    episode_ids = np.unique(episode_ids, return_inverse=True)[1]
    mean_rewards = np.bincount(episode_ids, data.rewards[~data.terminated]) / np.bincount(episode_ids)
    returns = trajectories.compute_monte_carlo_returns(mean_rewards.max() / (1 - trajectories.gamma))
    return ValueRange.from_bounds(value_range.low, min(value_range.high, returns.max() + np.ptp(returns)))


def _fit_quadratic_maxima(actions: ActionSet, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maxima (n, c) and mean curvatures (c,) of quadratics through the ends and middle of a Box's scores."""
    left, middle, right = scores.reshape(actions.n_components, -1, scores.shape[1])[:, ::2].swapaxes(0, 1)
    min_curvatures = np.abs(right - left) / (4 * hyperparameters.MAX_ACTOR_OUTPUT)
    curvatures = np.maximum(middle - (left + right) / 2, min_curvatures)
    maxima = np.divide(right - left, 4 * curvatures, out=np.zeros_like(curvatures), where=curvatures > 0)
    return maxima.T, curvatures.mean(axis=1) / actions.n_components


@dataclass(frozen=True, eq=False)
class Critic:
    """A state-value function: `offset` plus `weights` (m,) on the atoms. Away from the data it tends to `offset`.

    linear_values: (N,) the atoms' part at the states of the fit.
    values: (N,) `offset` plus `linear_values`, truncated to the value range.
    """

    weights: np.ndarray
    offset: float
    linear_values: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class FitContext:
    """The quantities that are fixed during one fit, on n transitions and N states.

    atoms: the m atoms that pursuit selected among `candidate_count`.
    features: (N, m) their values.
    intercept_weights: (m,) the weights whose linear combination of the atoms is 1 everywhere.
    head_features: (heads, b) the action features of each discrete head.
    action_features: (n, b) those of the transitions' actions.
    action_residuals: (n, b) `action_features` residualized on the state.
    critic_regression, actor_regression: ridge regressions on `features`, with different ridges.
    unique_state_fraction: the fraction of the states that are distinct. Where they recur, less regularization is
        needed.
    """

    batch: Batch
    settings: FitSettings
    value_range: ValueRange
    atoms: Atoms
    candidate_count: int
    features: np.ndarray
    intercept_weights: np.ndarray
    head_features: np.ndarray
    action_features: np.ndarray
    action_residuals: np.ndarray
    critic_regression: RidgeRegression
    actor_regression: RidgeRegression
    unique_state_fraction: float
    effect_model: ActionEffectModel

    @property
    def trajectories(self) -> TrajectoryBatch:
        """The transitions of `batch`, in trajectory order."""
        return self.batch.trajectories

    def build_critic(self, weights: np.ndarray, offset: float) -> Critic:
        """Return the critic with `weights` (m,) and `offset`, evaluated at the states of the fit."""
        linear_values = self.features @ weights
        return Critic(weights, offset, linear_values, (linear_values + np.float64(offset)).clip(*self.value_range))

    def fit_critic(self, targets: np.ndarray) -> Critic:
        """Return a regression on `targets` (n,). Its offset is low, or unseen states would attract the policy."""
        targets = targets.clip(*self.value_range)
        rank = int(hyperparameters.DEFAULT_VALUE_QUANTILE * len(targets))
        offset = float(np.partition(targets, rank)[rank])
        return self.build_critic(self.critic_regression.fit(targets - offset), offset)


def build_context(
    batch: Batch,
    warm_start: WarmStart,
    sample: Sample,
    dictionary: Dictionary,
    settings: FitSettings,
    rng: np.random.Generator,
) -> FitContext:
    """Return the context of a fit on `batch`, with atoms of `dictionary` on `sample` that suit `warm_start`.

    settings: the ridge, the atom budget and the stopping penalty of pursuit.
    rng: draws the atoms.
    """
    trajectories = batch.trajectories
    count = trajectories.transition_count
    head_features = build_head_features(batch.actions, trajectories.data, sample)
    action_features = compute_action_features(batch.actions, head_features, trajectories.data.actions)
    # Online, later transitions weigh more, since they lie where the policy now goes.
    recency = np.ones(count) if batch.is_offline else np.arange(1, count + 1)
    weights = (batch.weights * recency / recency.mean()).astype(np.float32)

    # One set of atoms serves the critic, the actor, and the covariance of the actions with the TD errors.
    lambda_returns = (warm_start.values + warm_start.lambda_td_errors).clip(*warm_start.value_range)
    centred_errors = warm_start.td_errors - warm_start.td_errors.mean()
    action_errors = (action_features - action_features.mean(axis=0)) * centred_errors[:, None]
    targets = [lambda_returns[:, None] - lambda_returns.mean(), warm_start.actor_outputs, action_errors]
    candidates = _build_candidate_atoms(dictionary, sample, settings.trend, rng)
    features = build_design_matrix(candidates, trajectories.states, np.float32)
    max_count = sample.scale_atom_count(settings.max_atoms)
    order, gram = select_atoms(features[:count], weights, targets, settings.ridge, max_count, settings.penalty)
    selected = np.union1d(order, [len(candidates) - 1])
    features = features.take(selected, axis=1) if isinstance(features, np.ndarray) else to_dense(features[:, selected])
    gram = None if gram is None else gram[np.ix_(selected, selected)]
    critic_regression = RidgeRegression(features[:count], weights, settings.ridge, gram)

    actor_ridge = hyperparameters.ACTOR_RIDGE_RATIO * settings.ridge
    action_residuals = critic_regression.compute_residuals(action_features)
    leading_indices = selected.searchsorted(order[: sample.scale_atom_count(hyperparameters.EFFECT_ATOM_COUNT)])
    leading_atom_values = features[:count].take(leading_indices, axis=1)
    distinct_states = find_distinct_states(sample.all_states, np.unique(sample.inputs.columns))[0]
    return FitContext(
        batch=batch,
        settings=settings,
        value_range=warm_start.value_range,
        atoms=candidates.select(selected),
        candidate_count=len(candidates),
        features=features,
        intercept_weights=(selected == selected[-1]) / hyperparameters.LINEAR_SCALE,
        head_features=head_features,
        action_features=action_features,
        action_residuals=action_residuals,
        critic_regression=critic_regression,
        actor_regression=RidgeRegression(features[:count], weights, actor_ridge, critic_regression.gram),
        unique_state_fraction=len(distinct_states) / len(sample.all_states),
        effect_model=fit_action_effects(batch, sample, critic_regression, action_residuals, leading_atom_values),
    )


def _build_candidate_atoms(
    dictionary: Dictionary, sample: Sample, has_trend: bool, rng: np.random.Generator
) -> ConcatenatedAtoms:
    """Return the atoms of `dictionary`, with polynomial and sigmoid ones if `has_trend`, and last a constant."""
    trend = DegreeScales(0.0, hyperparameters.LINEAR_SCALE, hyperparameters.QUADRATIC_SCALE) if has_trend else None
    members = list(build_atoms(dictionary, sample, trend, rng).members)
    if has_trend and any(part.is_builtin for part in dictionary.get_members()):
        sigmoid_count = sample.scale_atom_count(hyperparameters.AUXILIARY_TERM_COUNT)
        members.append(SigmoidAtoms.from_states(sample.metric_scaler, sample.states, sigmoid_count, rng))
    return ConcatenatedAtoms(
        (
            *members,
            PolynomialAtoms.from_scaler(sample.metric_scaler, DegreeScales(hyperparameters.LINEAR_SCALE, 0.0, 0.0)),
        )
    )
