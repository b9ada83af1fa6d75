"""What every fit does: select a representation of the states, and then solve a table or call one algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ..actions import ActionSet, DiscreteActions
from ..data import Transitions
from ..dictionaries import Dictionary
from ..dictionaries.leaves import Leaf, LeafAtoms
from ..policy.q_function import QFunction, ValueBounds
from . import hyperparameters
from .batch import Batch, make_batch
from .features.regression import use_one_thread
from .features.representation import (
    LearnerConfig,
    StateRepresentation,
    apply_relevance,
    draw_sample,
    select_representation,
)
from .intrinsic_reward import add_tie_breaking_bonus, compute_novelty
from .settings import FitSettings
from .tabular import EmpiricalMDP, solve_count_based_q, solve_tabular_q

MIN_ROUND_COUNT = 3  # of an offline fit that bootstraps, before it can count as converged
CONVERGENCE_STATE_COUNT = 2000  # at which an offline fit's values are compared between rounds
CONVERGENCE_TOLERANCE = 0.01  # the change of their mean in the last round, as a fraction of their magnitude


@dataclass(frozen=True, eq=False)
class Fit:
    """`q` is the previous Q-function unless the fit was `accepted`. `statistics` are logged under train/."""

    q: QFunction | None
    accepted: bool
    statistics: dict[str, float]

    @classmethod
    def from_q(cls, q: QFunction, **statistics: float) -> Fit:
        """Return an accepted fit of `q`, with its Bellman error added to `statistics`."""
        return cls(q, True, {"bellman_error": q.bellman_error, "fit_rejected": 0, **statistics})

    @classmethod
    def from_rejection(cls, previous_q: QFunction | None) -> Fit:
        """Return the result of a fit that diverged, which keeps `previous_q`."""
        return cls(previous_q, False, {"fit_rejected": 1})


@dataclass(frozen=True, eq=False)
class OfflineFit:
    """The result of `Learner.fit_offline`.

    converged: whether the values converged within `round_count` rounds.
    is_rejected: whether the learner diverged in the last round. `q` is then 0 everywhere.
    """

    q: QFunction
    round_count: int
    converged: bool
    is_rejected: bool = False


class Algorithm(ABC):
    """Fits a Q-function that is linear in atoms.

    uses_tie_breaking: whether it gets an intrinsic bonus while all rewards are equal.
    can_resample: whether each of its iterations can use a fresh batch.
    """

    uses_tie_breaking: ClassVar[bool] = False
    can_resample: ClassVar[bool] = False

    @abstractmethod
    def fit(
        self,
        draw_batch: Callable[[], Batch],
        representation: StateRepresentation,
        previous_q: QFunction | None,
        rng: np.random.Generator,
    ) -> Fit:
        """Return a fit that starts from `previous_q`, with atoms on `representation`.

        draw_batch: returns the transitions. It returns the same object each time, unless they are resampled.
        rng: the source of all random numbers.
        """


class Learner[SettingsT: FitSettings](ABC):
    """Turns encoded transitions into a Q-function.

    dictionary: builds the atoms.
    levels: (d,) each feature's number of categories, or 0 for a continuous one.
    n_actions: the number of discrete actions, or an `ActionSet`.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[FitSettings]]

    def __init__(
        self, dictionary: Dictionary, levels: np.ndarray, n_actions: int | ActionSet, settings: SettingsT
    ) -> None:
        actions = n_actions if isinstance(n_actions, ActionSet) else DiscreteActions.from_count(n_actions)
        self.settings = settings
        self.config = LearnerConfig(dictionary, levels, actions, settings)
        self.algorithm = self.create_algorithm()

    @abstractmethod
    def create_algorithm(self) -> Algorithm:
        """Return the algorithm that `self.settings` select."""

    def fit(
        self,
        data: Transitions | Callable[[], Transitions],
        previous: QFunction | None = None,
        rng: np.random.Generator | None = None,
    ) -> Fit:
        """Return a fit that improves on the Q-function `previous`.

        data: encoded transitions. VPI's presets also take a function that draws fresh ones for each iteration.
        rng: the source of all random numbers. By default it is unseeded.
        """
        rng = rng or np.random.default_rng()
        with use_one_thread():
            if callable(data):
                return self._fit_with_resampling(data, previous, rng)
            representation = select_representation(self.config, data, previous, rng)
            if representation.tabular:
                q = solve_tabular_q(
                    representation.tabular, self.settings.gamma, representation.relevance, representation.sample.moments
                )
                return Fit.from_q(q, atoms_chosen=q.tabular_pair_count, atoms_available=q.tabular_pair_count)
            if self.algorithm.uses_tie_breaking:
                data = add_tie_breaking_bonus(data, representation.sample)
            batch = make_batch(data, self.config.actions, self.settings, representation.sample)
            return self.algorithm.fit(lambda: batch, representation, previous, rng)

    def fit_offline(
        self, data: Transitions, representation: StateRepresentation, round_count: int, rng: np.random.Generator
    ) -> OfflineFit:
        """Return a fit on logged `data`, repeated until it converges or for `round_count` rounds.

        Each round starts from the last, and the first has no warm start. The actor moves slowly, so it would keep the
        errors of a fit on fewer transitions.
        representation: the selected features, and whether the values are tabular.
        rng: the source of all random numbers.
        """
        config = self.config.extend_to(data)
        sample = replace(representation.sample, all_states=data.observations)
        relevance = representation.relevance
        if representation.tabular:
            mdp = EmpiricalMDP(data, representation.tabular.columns, config.category_counts, config.actions)
            return OfflineFit(solve_tabular_q(mdp, config.settings.gamma, relevance, sample.moments), 1, True)

        batch = make_batch(data, config.actions, config.settings, sample, is_offline=True)
        q_by_round: list[QFunction] = []
        converged = False
        while len(q_by_round) < round_count and not converged:
            previous_q = q_by_round[-1] if q_by_round else None
            fit = self.algorithm.fit(lambda: batch, StateRepresentation(sample, relevance, None), previous_q, rng)
            if not fit.accepted or fit.q is None:
                return OfflineFit(_build_zero_q(batch, representation), len(q_by_round) + 1, False, is_rejected=True)
            q_by_round.append(fit.q)
            relevance = fit.q.relevance
            is_one_step = not batch.trajectories.discounts.any()
            converged = is_one_step or (
                len(q_by_round) >= MIN_ROUND_COUNT and self._has_converged(q_by_round[-2:], data)
            )
        return OfflineFit(q_by_round[-1], len(q_by_round), converged)

    def fit_exploration_policy(
        self, data: Transitions, previous_q: QFunction | None, task_q: QFunction, rng: np.random.Generator
    ) -> Fit:
        """Return a fit on `data` with novelty as the reward, from `previous_q`, on the features that `task_q` uses.

        rng: the source of all random numbers.
        """
        category_counts = self.config.extend_to(data).category_counts
        with use_one_thread():
            if task_q.tabular_pair_count:
                return Fit.from_q(solve_count_based_q(data, category_counts, self.config.actions, task_q))
            data = data.subsample(hyperparameters.SAMPLE_SIZE)
            sample = apply_relevance(draw_sample(data, category_counts, rng), task_q.relevance)
            data = replace(data, rewards=compute_novelty(data, sample))
            settings = replace(self.settings, gamma=hyperparameters.EXPLORATION_GAMMA)
            batch = make_batch(data, self.config.actions, settings, sample)
            warm_start = None if previous_q and previous_q.tabular_pair_count else previous_q
            return self.algorithm.fit(
                lambda: batch, StateRepresentation(sample, task_q.relevance, None), warm_start, rng
            )

    def _fit_with_resampling(
        self, draw_transitions: Callable[[], Transitions], previous_q: QFunction | None, rng: np.random.Generator
    ) -> Fit:
        if not self.algorithm.can_resample:
            raise ValueError(
                f'data={draw_transitions!r} is a function, but only VPI\'s presets "paper" and "fqi" draw fresh '
                "transitions: pass the transitions themselves."
            )
        unused = [draw_transitions()]  # the first draw also selects the representation
        representation = select_representation(self.config, unused[0], previous_q, rng, allow_tabular=False)

        def draw_batch() -> Batch:
            data = unused.pop() if unused else draw_transitions()
            return make_batch(data, self.config.actions, self.settings, representation.sample)

        return self.algorithm.fit(draw_batch, representation, previous_q, rng)

    def _has_converged(self, last_two_qs: list[QFunction], data: Transitions) -> bool:
        actions = self.config.actions
        states = data.observations[:: len(data) // CONVERGENCE_STATE_COUNT + 1]
        previous_values, values = (
            q.bounds.to_state_values(
                actions.compute_max_values(q.compute_scores(states), q.predict_action_mask(states, actions))
            )
            for q in last_two_qs
        )
        # Where nothing terminates, a constant in every reward is irrelevant.
        origin = 0.0 if data.terminated.any() else data.rewards.min() / (1 - self.settings.gamma)
        return bool(abs(np.mean(values - previous_values)) <= CONVERGENCE_TOLERANCE * np.abs(values - origin).mean())


def _build_zero_q(batch: Batch, representation: StateRepresentation) -> QFunction:
    return QFunction(
        atoms=LeafAtoms.from_leaves([Leaf(0, {})]),
        weights=np.zeros((batch.actions.n_heads, 1)),
        bounds=ValueBounds(-1.0, 1.0, offset=0.0),
        relevance=representation.relevance,
        bellman_error=0.0,
        feature_moments=representation.sample.moments,
        transition_count=batch.trajectories.transition_count,
        action_mask_model=batch.mask_model,
    )
