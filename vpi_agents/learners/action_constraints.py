"""Estimates where an action is unavailable: where the data does not support it, and where the env masks it."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from ..actions import ActionSet
from ..data import Transitions
from ..dictionaries import Sample
from ..dictionaries.centres import select_covering_centres
from ..dictionaries.leaves import LeafAtoms, RankEncoder
from ..policy.action_constraints import ActionMaskModel, ActionSupport
from .trajectories import TrajectoryBatch

TRANSITIONS_PER_REGION = 40
MAX_REGION_COUNT = 400
MAX_SUPPORT_NEIGHBOR_COUNT = 400
MAX_SUPPORT_POOL_SIZE = 20_000
MAX_MASK_LEAF_COUNT = 32
MAX_MASK_TREE_ENTRIES = 4 * 10**6  # transitions times features times trees
MIN_MASK_TRAINING_COUNT = 500
# A split must remove this fraction of a tree's impurity. Masks that the state does not predict then give no rules.
MIN_IMPURITY_DECREASE = 0.01


def estimate_local_support(sample: Sample, data: Transitions, actions: ActionSet) -> ActionSupport:
    """Return the actions that `data` takes in each Voronoi region of centres that cover the states of `sample`."""
    region_count = int(np.clip(len(data) // TRANSITIONS_PER_REGION, 1, MAX_REGION_COUNT))
    centres = np.unique(select_covering_centres(sample.inputs, sample.states, region_count), axis=0)
    support = ActionSupport(sample.inputs, centres, np.zeros(0))
    heads = actions.get_head_indices(data.actions)
    counts = np.zeros((actions.n_heads, len(centres)))
    np.add.at(counts, (heads, support.assign_regions(data.observations)[:, None]), 1)

    # A few repeats of one action prove nothing, so sparse regions also count their nearest transitions.
    pool = slice(None, None, len(data) // MAX_SUPPORT_POOL_SIZE + 1)
    points = sample.inputs.transform_states(data.observations[pool])
    neighbor_count = min(MAX_SUPPORT_NEIGHBOR_COUNT, len(points) // 20 + 1)
    sparse_regions = np.flatnonzero(counts.sum(axis=0) < neighbor_count * actions.n_components)
    nearest = KDTree(points).query(centres[sparse_regions], neighbor_count)[1]
    nearest = nearest.reshape(len(sparse_regions), neighbor_count)
    np.add.at(counts, (heads[pool][nearest], sparse_regions[:, None, None]), 1)
    return replace(support, allowed=counts > 0)


def estimate_global_support(sample: Sample, data: Transitions, actions: ActionSet) -> ActionSupport | None:
    """Return one region, in the coordinates of `sample`, with the actions that `data` takes. None if it takes all."""
    is_taken = np.bincount(actions.get_head_indices(data.actions).ravel(), minlength=actions.n_heads) > 0
    return (
        None if is_taken.all() else ActionSupport(sample.inputs, np.zeros((1, len(sample.inputs))), is_taken[:, None])
    )


def fit_mask_model(data: Transitions) -> ActionMaskModel | None:
    """Return decision trees that predict the masks of the encoded `data`, or None if they would mask nothing."""
    if data.masks is None or data.masks.all():
        return None
    from sklearn.tree import DecisionTreeClassifier  # importing it takes longer than most fits

    count = max(MAX_MASK_TREE_ENTRIES // (data.observations.shape[1] * data.masks.shape[1]), MIN_MASK_TRAINING_COUNT)
    indices = np.random.default_rng(0).permutation(len(data))[:count]
    rank_encoder = RankEncoder(data.observations[indices])
    patterns, pattern_of_head = np.unique(~data.masks[indices].T, axis=0, return_inverse=True)
    regions = []
    masked_heads = []
    for pattern_index, is_masked in enumerate(patterns):
        impurity = 2 * is_masked.var()
        classifier = DecisionTreeClassifier(
            max_leaf_nodes=MAX_MASK_LEAF_COUNT, min_impurity_decrease=MIN_IMPURITY_DECREASE * impurity, random_state=0
        ).fit(rank_encoder.ranks, is_masked)
        for leaf in rank_encoder.iterate_leaves(classifier.tree_):
            if classifier.classes_[classifier.tree_.value[leaf.node, 0].argmax()]:
                regions.append(leaf)
                masked_heads.append(pattern_of_head == pattern_index)
    return ActionMaskModel(LeafAtoms.from_leaves(regions), np.array(masked_heads)) if regions else None


def get_allowed_actions(
    trajectories: TrajectoryBatch, actions: ActionSet, mask_model: ActionMaskModel | None
) -> np.ndarray | None:
    """Return the allowed `actions` (heads, N) at the states of `trajectories`, or None if they have no masks.

    The state after a truncation has no stored mask, so it gets that of `mask_model`, or else that of the step before.
    """
    masks = trajectories.data.masks
    if masks is None:
        return None
    if mask_model:
        bootstrap_masks = mask_model.predict_nonempty_mask(
            trajectories.states[trajectories.transition_count :], actions
        )
    else:
        bootstrap_masks = masks[trajectories.next_state_indices >= trajectories.transition_count].T
    return np.hstack([masks.T, bootstrap_masks])
