"""ODDS-TD: policy evaluation by a Dantzig selector on the TD equations. docs/odds-td.md says which parts are ours."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from ..actions import DiscreteActions
from ..data import ObservationCoder, Transitions
from ..dictionaries import Atoms, Dictionary, Features
from ..dictionaries.base import to_dense
from ..dictionaries.polynomial import DegreeScales
from ..dictionaries.registry import make_dictionary
from ..sparse import DantzigResult, dantzig_selector, odds
from ..sparse.dantzig import make_noise_bound_rule
from ..sparse.homotopy import BoundRule
from .actor_critic.advantage import Advantage, CounterfactualTransitions
from .actor_critic.context import Critic, FitContext
from .features.regression import build_atoms, build_design_matrix, compute_cholesky_factor
from .features.representation import draw_sample
from .settings import ODDSSettings
from .tabular import try_tabulate
from .trajectories import TrajectoryBatch, compute_discounted_cumsum

EVALUATION_BOUND_FACTOR = 0.25
MAX_LP_ATOMS = 5_000
EVALUATION_DEGREE_SCALES = DegreeScales(constant=4.0, linear=4.0, quadratic=0.2)
DENOISER_BY_METHOD = {("odds-td", None): "span", ("odds-td", "paper"): "paper", ("ds-td", None): "none"}


@dataclass(frozen=True)
class DenoisedDantzigTD:
    """ODDS-TD, of B. Liu, L. Zhang and J. Liu, "Dantzig Selector with an Approximately Optimal Denoising Matrix and its
    Application to Reinforcement Learning", UAI 2016.

    With A = Phi - gamma Phi' and b = r, it minimizes |theta|_1 subject to |Q'(A theta - b)|_inf <= bound.
    `settings.denoiser` selects Q, whose columns have a norm of about 1, so that a bound means the same for all:

    "paper": ODDS on (A, b). Its Q depends on the sampled next states, which biases it at any sample size.
    "span": ODDS on the equations projected onto the features. Q stays in their span, so it is consistent.
    "none": DS-TD, whose Q is Phi itself.
    """

    settings: ODDSSettings

    def solve(
        self, gram: np.ndarray, moments: np.ndarray, bound: float | BoundRule, ridges: ArrayLike = 0.0
    ) -> DantzigResult:
        """Return theta (k,) at `bound`, from `gram` (k, k), which is Phi'Phi plus `ridges` (k,), and `moments`."""
        # 1. The TD equations Z'A theta = Z'b, with a ridge as in regularized LSTD. For "paper", Z is A itself.
        system, right_side = moments[:, :-1], moments[:, -1]
        if self.settings.denoiser == "paper":
            gram, instrument_ridge = system, 0.0
        else:
            system = system + np.diag(np.broadcast_to(ridges, len(right_side)))
            instrument_ridge = self.settings.instrument_ridge

        # 2. Whitening the instruments gives a k by k regression problem with the same solutions.
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
        factor = compute_cholesky_factor(gram + np.diag((instrument_ridge + 1e-12) * norms**2))
        X, y = (solve_triangular(factor, side, lower=True, check_finite=False) for side in (system, right_side))

        # 3. ODDS optimizes the denoising matrix, and then solves the Dantzig selector with it.
        if self.settings.denoiser != "none":
            return odds(X, y, bound, self.settings.radius)

        # DS-TD has the same equations and L1 weights: factor @ X is Phi'A again.
        def apply_rule_to_whitened(coefficients: np.ndarray) -> np.ndarray:
            """Correlated features hide large errors from Phi'(A theta - b), so the rule tests X theta - y."""
            assert callable(bound)
            return np.where(np.abs(coefficients @ X.T - y).max(axis=1) <= bound(coefficients), np.inf, 0.0)

        ds_bound = apply_rule_to_whitened if callable(bound) else bound
        return dantzig_selector(X, y, ds_bound, factor.T / norms, np.linalg.norm(X, axis=0))

    def compute_moments(
        self, features: np.ndarray, system: np.ndarray, returns: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return Z'[A b] (k, k + 1), from `features` Phi (n, k), `system` A (n, k), `returns` b and `weights` (n,).

        Q lies in the span of the instruments Z, which are A for "paper" and otherwise Phi.
        """
        instruments = system if self.settings.denoiser == "paper" else features
        if (weights != 1).any():
            instruments = instruments * weights[:, None]
        return np.c_[instruments.T @ system, returns @ instruments]

    def evaluate_policy(
        self, context: FitContext, counterfactuals: CounterfactualTransitions, advantage: Advantage, critic: Critic
    ) -> Critic:
        """Return the solution, near `critic`, of the equations of lambda-returns that `advantage` corrects.

        context: the batch, the atoms and the regressions of this fit.
        counterfactuals: the transitions under the policy's actions.
        """
        regression = context.critic_regression
        shifted = counterfactuals.shifted_indices
        model_fraction = advantage.shrinkage_factor * advantage.model_weight
        next_features = context.features[context.trajectories.next_state_indices]
        next_features[shifted] += model_fraction * (counterfactuals.next_features - next_features[shifted])
        next_features *= context.trajectories.discounts[:, None].astype(np.float32)
        system = compute_discounted_cumsum(
            counterfactuals.trace_coefficients, regression.features - next_features
        ).astype(np.float32)

        # b comes from the present TD errors, which truncation keeps small. Off-policy equations can be nearly singular,
        # so `damping` adds a proximal term toward the present values.
        td_errors = advantage.compute_corrected_td_errors(context, counterfactuals, critic)
        lambda_td_errors = compute_discounted_cumsum(counterfactuals.trace_coefficients, td_errors)
        system += np.float32(self.settings.damping) * regression.features
        returns = (system @ critic.weights + lambda_td_errors).astype(np.float32)
        moments = self.compute_moments(regression.features, system, returns, regression.weights).astype(float)

        bound = self.settings.bound_factor * np.sqrt(np.cov(lambda_td_errors, aweights=regression.weights, ddof=0))
        gram = regression.gram + np.diag(regression.ridges)
        result = self.solve(gram, moments, lambda path: np.full(len(path), bound), regression.ridges)
        return context.build_critic(result.coef.astype(np.float32), critic.offset)


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """V = `atoms` @ `coef`, solved at `bound`. Call it on one observation or a batch."""

    coder: ObservationCoder
    atoms: Atoms
    coef: np.ndarray
    bound: float

    def __call__(self, observation: Any) -> Any:
        states, is_batch = self.coder.encode(observation)
        values = self.atoms(states) @ self.coef
        return values if is_batch else float(values[0])

    @property
    def n_atoms(self) -> int:
        """The number of nonzero coefficients."""
        return int(np.count_nonzero(self.coef))


def evaluate_values(
    data: Transitions,
    dictionary: Dictionary | str | None = None,
    gamma: float = 0.99,
    *,
    method: str = "odds-td",
    preset: str | None = None,
    bound: float | None = None,
    trace_decay: float = 0.0,
    radius: float = 1.0,
    observation_space: spaces.Space | None = None,
    seed: int | None = 0,
) -> ValueFunction:
    """Return the value function, at the discount `gamma`, of the policy that produced `data`.

    dictionary: by default the observation's own features are the atoms.
    method: "odds-td" or "ds-td".
    preset: "paper" builds the denoiser from A alone. That is our best reading of the paper, and it is biased.
    bound: by default the first on the path within 0.25 * sqrt(2 ln m) * rms(A theta - b).
    trace_decay: lambda, for multi-step equations along consecutive transitions.
    radius: the largest norm of a column of the denoising matrix.
    observation_space: needed where features are categorical; otherwise all are continuous.
    seed: of the placement of atoms.
    """
    if (method, preset) not in DENOISER_BY_METHOD:
        raise ValueError(
            f"method={method!r} with preset={preset!r} is unknown: use 'odds-td', alone or with 'paper', or 'ds-td'."
        )
    denoiser = DENOISER_BY_METHOD[method, preset]
    settings = ODDSSettings(gamma=gamma, trace_decay=trace_decay, radius=radius, denoiser=denoiser)
    if not len(data):
        raise ValueError("data has no transitions: pass at least one.")
    coder = ObservationCoder(observation_space or data.infer_observation_space(), data.get_feature_names())
    rng = np.random.default_rng(seed)
    one_action = DiscreteActions.from_count(1)
    data = replace(data, actions=np.zeros(len(data))).encode(coder, one_action)
    data.check_categories(coder)
    dictionary = Features(np.asarray, "inputs") if dictionary is None else make_dictionary(dictionary)
    mdp = try_tabulate(data, np.ones(coder.feature_count, bool), coder.category_counts, one_action, dictionary)
    atoms = (
        mdp.atoms
        if mdp
        else build_atoms(dictionary, draw_sample(data, coder.category_counts, rng), EVALUATION_DEGREE_SCALES, rng)
    )
    if len(atoms) > MAX_LP_ATOMS:
        raise ValueError(f"dictionary has {len(atoms):,} atoms: the LP takes at most {MAX_LP_ATOMS:,}, so use fewer.")

    trajectories = TrajectoryBatch(data, settings.gamma)
    all_features = to_dense(build_design_matrix(atoms, trajectories.states, np.float64))
    features = all_features[: len(data)]
    system, returns = trajectories.build_td_equations(all_features, data.rewards, settings.trace_decay)
    algorithm = DenoisedDantzigTD(settings)
    moments = algorithm.compute_moments(features, system, returns, np.ones(len(data)))
    bound_rule = make_noise_bound_rule(system, returns, EVALUATION_BOUND_FACTOR) if bound is None else bound
    result = algorithm.solve(features.T @ features, moments, bound_rule)
    return ValueFunction(coder, atoms, result.coef, result.bound)
