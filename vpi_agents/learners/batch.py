"""The transitions of one fit on atoms, and the actions that its policy may take in their states."""

from dataclasses import dataclass

import numpy as np

from ..actions import ActionSet
from ..data import Transitions
from ..data.transitions import SUBSAMPLE_BLOCK_SIZE
from ..dictionaries import Sample
from ..policy.action_constraints import ActionMaskModel, ActionSupport
from .action_constraints import estimate_global_support, estimate_local_support, fit_mask_model, get_allowed_actions
from .settings import FitSettings
from .trajectories import TrajectoryBatch

TRANSITIONS_PER_RARE_OUTCOME = 1000  # of `max_rows`, for each rare outcome of one kind that a subsample must keep


@dataclass(frozen=True, eq=False)
class Batch:
    """The n transitions and N states of one fit.

    weights: (n,) importance weights that undo the subsampling of the transitions.

    is_offline: whether they are logged data, whose policy keeps to the actions that the data supports.
    allowed: (heads, N) at the states of `trajectories`, or None for all actions.
    """

    trajectories: TrajectoryBatch
    actions: ActionSet
    weights: np.ndarray
    is_offline: bool
    mask_model: ActionMaskModel | None
    action_support: ActionSupport | None
    allowed: np.ndarray | None

    @property
    def has_unpredictable_masks(self) -> bool:
        """Whether some action is masked, although the state predicts no mask."""
        masks = self.trajectories.data.masks
        return masks is not None and self.mask_model is None and not masks.all()

    def select_greedy_actions(self, scores: np.ndarray) -> np.ndarray:
        """Return the best allowed actions, encoded, from `scores` (heads, k) at the first k states."""
        return self.actions.select_greedy(scores, None if self.allowed is None else self.allowed[:, : scores.shape[1]])

    def compute_greedy_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the score (k,) of the best allowed action, from `scores` (heads, k) at the first k states."""
        if self.allowed is None:
            return self.actions.compute_max_values(scores)
        return self.actions.compute_values(scores, self.select_greedy_actions(scores))


def make_batch(
    data: Transitions, actions: ActionSet, settings: FitSettings, sample: Sample, is_offline: bool = False
) -> Batch:
    """Return a batch of at most `settings.max_rows` of the encoded `data`, whose states `sample` describes.

    actions: the action set that encoded `data`.
    is_offline: whether to restrict each state to its locally supported actions, and to subsample without regard to
        recency.
    """
    weights = np.ones(len(data))
    if len(data) > settings.max_rows:
        data, weights = subsample_transitions(data, settings.max_rows, prefer_recent=not is_offline)
    trajectories = TrajectoryBatch(data, settings.gamma)
    mask_model = fit_mask_model(data)
    allowed = get_allowed_actions(trajectories, actions, mask_model)
    estimate_support = estimate_local_support if is_offline else estimate_global_support
    action_support = None if actions.is_continuous else estimate_support(sample, data, actions)
    if action_support:
        allowed = actions.combine_masks(allowed, action_support.predict_mask(trajectories.states))
    return Batch(trajectories, actions, weights, is_offline, mask_model, action_support, allowed)


def subsample_transitions(data: Transitions, max_count: int, prefer_recent: bool) -> tuple[Transitions, np.ndarray]:
    """Return at most `max_count` of `data`, and their regression weights. With `prefer_recent`, half are the latest.

    A uniform draw could miss the few steps that reach a goal, so each rare outcome is kept with the steps before it.
    These are weighted by the sampling probability of the others, so that a rare outcome does not look common.
    """
    is_required = np.zeros(len(data), bool)
    for index in _find_rare_outcomes(data, max_count // TRANSITIONS_PER_RARE_OUTCOME):
        is_required[max(index + 1 - SUBSAMPLE_BLOCK_SIZE, 0) : index + 1] = True
    recent_count = max_count // 2 if prefer_recent else 0
    older_count = len(data) - recent_count
    is_required = is_required[:older_count]
    draw_count = max_count - recent_count - int(is_required.sum())
    drawn_indices = data.take_range(stop=older_count).sample_block_indices(draw_count, prioritize_ends=False)
    older_indices = np.union1d(drawn_indices, np.flatnonzero(is_required))
    older_weights = np.where(is_required[older_indices], len(drawn_indices) / older_count, 1.0)
    return data.take(np.r_[older_indices, older_count : len(data)]), np.r_[older_weights, np.ones(recent_count)]


def _find_rare_outcomes(data: Transitions, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` highest and lowest rewards, without ties, and of as few terminations."""
    low, high = np.partition(data.rewards, [max_count, -1 - max_count])[[max_count, -1 - max_count]]
    is_rare_termination = data.terminated if data.terminated.sum() <= max_count else False
    return np.flatnonzero((data.rewards < low) | (data.rewards > high) | is_rare_termination)
