"""Action selection and action masks as ONNX operators.

Each function appends nodes to `graph`, and takes and returns tensors by name. `actions` is the policy's action set.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..actions import ActionSet, ContinuousActions
from ..actions.discrete import CategoricalActions
from ..policy.action_constraints import ActionMaskModel
from ..policy.behavior_policy import HASH_MULTIPLIER, BehaviourPolicy
from .graph import Graph
from .scores import emit_atoms


class GreedyAction(NamedTuple):
    """The tensors of a greedy action.

    action: (n, components) in the env's units.
    score: (n, 1) the maximum score.
    emit_action_score: maps other scores (n, heads) to the score (n, 1) of this action.
    """

    action: str
    score: str
    emit_action_score: Callable[[str], str]


def emit_predicted_masks(
    graph: Graph, actions: ActionSet, mask_model: ActionMaskModel | None, states: str, scores: str
) -> str:
    """Return the action masks (n, heads) that `mask_model` predicts at `states` (n, d), in the shape of `scores`.

    With no model, and in a component where it would allow no action, every action is allowed.
    """
    if mask_model is None:
        return graph("Expand", np.ones(1, bool), graph("Shape", scores))
    invalid_counts = graph(
        "MatMul", emit_atoms(graph, mask_model.regions, states), mask_model.invalid_action_mask.astype(float)
    )
    is_allowed = graph("Less", invalid_counts, 0.5)
    same_component = np.equal.outer(actions.head_component_indices, actions.head_component_indices).astype(float)
    allowed_counts = graph("MatMul", graph.cast_to_double(is_allowed), same_component)
    return graph("Or", is_allowed, graph("Less", allowed_counts, 0.5))


def emit_regularized_scores(
    graph: Graph,
    behaviour: BehaviourPolicy,
    actions: ActionSet,
    states: str,
    scores: str,
    emit_greedy: Callable[[str], GreedyAction],
) -> str:
    """Return `scores` (n, heads), penalized for each head's distance from the mode of `behaviour` at `states` (n, d).

    For a behaviour clone, and outside the data's range, return the behaviour policy's own scores.
    emit_greedy: maps scores to their greedy action.
    """
    features = emit_atoms(graph, behaviour.atoms, graph.clip(states, behaviour.low, behaviour.high))
    logits = graph("MatMul", features, behaviour.weights.T)
    if behaviour.is_stochastic:
        return _emit_sampled_scores(graph, behaviour, actions, states, logits)
    if behaviour.margin == math.inf:
        return logits
    components = actions.head_component_indices
    modes = graph("Gather", emit_greedy(logits).action, components, axis=1)
    if isinstance(actions, ContinuousActions):
        normalized_modes = graph(
            "Div", graph("Sub", modes, actions.midpoint[components]), actions.half_range[components]
        )
    else:
        assert isinstance(actions, CategoricalActions)
        normalized_modes = graph.cast_to_double(graph("Sub", modes, actions.first_codes[components]))
    differences = graph("Sub", normalized_modes, actions.normalized_head_actions.astype(float))
    if actions.is_continuous or behaviour.is_ordinal:
        distances = graph("Div", graph("Mul", differences, differences), actions.head_distance_scales**2)
    else:
        distances = graph("Min", graph("Abs", differences), 1.0)
    is_out_of_range = graph("Or", graph("Less", states, behaviour.low), graph("Greater", states, behaviour.high))
    violation_counts = graph(
        "MatMul", graph.cast_to_double(is_out_of_range), behaviour.range_checked_features[:, None].astype(float)
    )
    penalized_scores = graph("Sub", scores, graph("Mul", distances, behaviour.margin))
    return graph("Where", graph("Greater", violation_counts, 0.5), logits, penalized_scores)


def _emit_sampled_scores(graph: Graph, behaviour: BehaviourPolicy, actions: ActionSet, states: str, logits: str) -> str:
    """Return scores (n, heads) whose maximum is a sample of `behaviour`, drawn with a sine hash of `states` (n, d)."""
    phases = graph("MatMul", graph("Sub", states, behaviour.low), behaviour.hash_projection)
    hashes = graph("Mul", graph("Sin", phases), HASH_MULTIPLIER)
    uniform_samples = graph("Sub", hashes, graph("Floor", hashes))
    component_samples = graph("Gather", uniform_samples, actions.head_component_indices, axis=1)
    if actions.is_continuous:
        quantile_count = behaviour.noise_model.shape[1]
        indices = graph("Cast", graph("Mul", component_samples, float(quantile_count)), to=graph.onnx.TensorProto.INT64)
        noise = graph(
            "Gather",
            behaviour.noise_model.ravel(),
            graph("Add", indices, quantile_count * actions.head_component_indices),
        )
        return graph("Add", logits, graph("Mul", noise, 2 * actions.normalized_head_actions))
    # The Gumbel-max trick, with uniform logits in the components that take a random action.
    head_samples = graph(
        "Add",
        graph("Gather", uniform_samples, actions.n_heads + np.arange(actions.n_heads), axis=1),
        np.finfo(float).tiny,
    )
    is_random = graph("Less", component_samples, behaviour.noise_model[actions.head_component_indices])
    return graph("Sub", graph("Where", is_random, 0.0, logits), graph("Log", graph("Neg", graph("Log", head_samples))))


def emit_discrete_greedy(graph: Graph, actions: CategoricalActions, scores: str, masks: str) -> GreedyAction:
    """Return the action that maximizes `scores` (n, heads) in each component, among those in `masks` (n, heads)."""
    component_scores = graph("Gather", graph("Where", masks, scores, -np.inf), actions.padded_head_indices, axis=1)
    max_scores = graph("ReduceMax", component_scores, axes=[2], keepdims=0)
    # A graph cannot raise an error. An index out of range makes the runtime raise one that names the node.
    unchecked_indices = graph(
        "Where",
        graph("Equal", max_scores, -np.inf),
        actions.n_heads,
        graph("ArgMax", component_scores, axis=2, keepdims=0),
    )
    indices = graph(
        "Gather",
        np.arange(actions.n_heads),
        unchecked_indices,
        name=f"action_masks allows no action {len(graph.nodes)}",
    )

    def emit_action_score(other_scores: str) -> str:
        head_indices = graph("Add", indices, actions.head_offsets)
        return graph("ReduceMean", graph("GatherElements", other_scores, head_indices, axis=1), axes=[1])

    return GreedyAction(
        graph("Add", indices, actions.first_codes), graph("ReduceMean", max_scores, axes=[1]), emit_action_score
    )


def emit_continuous_greedy(graph: Graph, actions: ContinuousActions, scores: str) -> GreedyAction:
    """Return the action that maximizes the interpolated `scores` (n, heads) on the grid of each component."""
    component_count, grid_size, node_count = actions.grid_weights.shape
    component_scores = graph("Reshape", scores, [0, component_count, node_count, 1])
    relative_scores = graph("Sub", component_scores, graph("Gather", component_scores, [0], axis=2))
    grid_indices = graph("Flatten", graph("ArgMax", graph("MatMul", actions.grid_weights, relative_scores), axis=2))
    flat_indices = graph("Add", grid_indices, grid_size * np.arange(component_count))
    max_scores = graph(
        "ReduceMax", graph("MatMul", actions.coarse_grid_weights, component_scores), axes=[2, 3], keepdims=0
    )

    def emit_action_score(other_scores: str) -> str:
        weights = graph("Gather", actions.grid_weights.reshape(-1, node_count) / component_count, flat_indices)
        return graph("ReduceSum", graph("Mul", graph("Flatten", weights), other_scores), [1])

    return GreedyAction(
        graph("Gather", actions.grid.ravel(), flat_indices),
        graph("ReduceMean", max_scores, axes=[1]),
        emit_action_score,
    )
