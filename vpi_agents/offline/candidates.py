"""The candidate policies of an offline fit.

The clone takes the behaviour's modal action. The greedy policy takes the best action that the data supports, and the
regularised policy deviates from the modal action only for a clear advantage. Those two share one Q-function.
"""

import math
from dataclasses import replace

import numpy as np

from ..data import Transitions
from ..learners import Learner, OfflineFit
from ..policy.fit_report import CLONE, GREEDY, REGULARISED
from ..policy.q_function import QFunction
from .behavior_cloning import BehaviorClone
from .ope.cross_fitting import FOLDS, CrossFitDataset

FOLD_ROUND_COUNT = 2
FULL_ROUND_COUNT = 6
DEVIATION_MARGIN_RATIO = 0.5  # of the Bellman error: the advantage at which the regularised policy deviates


def fit_folds(
    learner: Learner, dataset: CrossFitDataset, shared_transitions: Transitions, rng: np.random.Generator
) -> list[OfflineFit]:
    """Return, for each fold of `dataset`, a fit by `learner` on the other fold and on `shared_transitions`.

    The list is empty if a fold is, which happens if the dataset is one short episode.
    rng: the source of all random numbers.
    """
    training_indices = [
        np.flatnonzero(dataset.folds[: dataset.trajectories.transition_count] != fold) for fold in FOLDS
    ]
    if not all(map(len, training_indices)):
        return []
    training_sets = [
        Transitions.concatenate([shared_transitions, dataset.transitions.take(indices)]) for indices in training_indices
    ]
    return [learner.fit_offline(training, dataset.representation, FOLD_ROUND_COUNT, rng) for training in training_sets]


def build_candidate_policies(q: QFunction, clone: BehaviorClone) -> dict[str, QFunction]:
    """Return the candidates from `q` and `clone` by name. A near-uniform behaviour has no mode to regularise toward."""
    if clone.is_near_uniform:
        return {GREEDY: q}
    is_pinned = clone.model.low == clone.model.high
    behavior = replace(clone.model, range_checked_features=q.relevance.passed_screening & ~is_pinned)
    margins = {CLONE: math.inf, REGULARISED: DEVIATION_MARGIN_RATIO * q.bellman_error, GREEDY: 0.0}
    return {name: replace(q, behaviour=replace(behavior, margin=margin)) for name, margin in margins.items()}
