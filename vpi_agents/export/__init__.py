"""Writes a policy as an ONNX graph. docs/deploying.md lists its inputs and outputs."""

import os
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from ..actions import ContinuousActions
from ..actions.discrete import CategoricalActions
from ..data.archive import write_atomically
from ..data.schema import Imputer
from ..extras import make_missing_extra_error
from ..policy.history import HISTORY_WINDOW
from ..policy.policy import Policy
from .actions import emit_continuous_greedy, emit_discrete_greedy, emit_predicted_masks, emit_regularized_scores
from .graph import Graph
from .scores import emit_history_features, emit_outlier_flags, emit_scores

__all__ = ["export_onnx"]

OPSET = 17
IR_VERSION = 8


def _emit_imputation(graph: Graph, observations: str, imputer: Imputer) -> str:
    """Return `observations` (n, d) with NaNs imputed, followed by the missing-value indicators of `imputer`."""
    is_missing = graph("IsNaN", observations)
    imputed = graph("Where", is_missing, np.array(imputer.fill_values, float), observations)
    if not imputer.indicator_indices:
        return imputed
    return graph(
        "Concat", imputed, graph("Gather", graph.cast_to_double(is_missing), imputer.indicator_indices, axis=1), axis=1
    )


def export_onnx(policy: Policy, path: str | os.PathLike) -> None:
    """Write `policy` to the ONNX file `path`.

    The graph takes raw observations, flattened in the order of `policy.coder.given_names`. Raises ValueError for
    wavelets, Fourier atoms and user-defined functions.
    """
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise make_missing_extra_error("ONNX is an extra", "onnx") from error
    q = policy.get_deployed_q()
    graph = Graph(onnx)
    helper = onnx.helper
    actions = policy.actions

    def make_batch_type(dtype: DTypeLike, *shape: int) -> Any:
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", *shape])

    input_types = {"observation": make_batch_type(policy.coder.dtype, len(policy.coder.given_names))}
    observations = graph.cast_to_double("observation")
    if policy.coder.imputer:
        observations = _emit_imputation(graph, observations, policy.coder.imputer)
    states = observations
    if q.history_features is not None:
        input_types["state"] = helper.make_tensor_type_proto(
            onnx.TensorProto.DOUBLE, [HISTORY_WINDOW, "n", policy.coder.feature_count + actions.n_components]
        )
        input_types["episode_start"] = make_batch_type(bool)
        window, states = emit_history_features(graph, q.history_features, observations, policy.coder.feature_count)

    scores = emit_scores(graph, q, states)
    if isinstance(actions, ContinuousActions):
        emit_greedy = partial(emit_continuous_greedy, graph, actions)
    else:
        assert isinstance(actions, CategoricalActions)
        input_types["action_masks"] = helper.make_optional_type_proto(make_batch_type(bool, actions.n_heads))
        predicted_masks = emit_predicted_masks(graph, actions, q.action_mask_model, states, scores)
        emit_greedy = partial(
            emit_discrete_greedy, graph, actions, masks=graph.get_optional_input("action_masks", predicted_masks)
        )
    selected = greedy = emit_greedy(scores)
    if q.behaviour and q.behaviour.margin:
        selected = emit_greedy(emit_regularized_scores(graph, q.behaviour, actions, states, scores, emit_greedy))

    action_shape = policy.action_space.shape or ()
    action_dtype = np.dtype(np.int64 if isinstance(policy.action_space, spaces.Discrete) else policy.action_space.dtype)
    output_types = {"action": make_batch_type(action_dtype, *action_shape)}
    graph(
        "Cast",
        graph("Reshape", selected.action, [-1, *action_shape]),
        to=output_types["action"].tensor_type.elem_type,
        output="action",
    )
    state_values = graph.clip(greedy.score, q.bounds.low, q.bounds.high)
    reported_scores = scores if actions.is_single_discrete else selected.emit_action_score(scores)
    action_gaps = graph("Mul", graph("Sub", greedy.score, reported_scores), q.bounds.to_value_gaps(1.0))
    if actions.is_single_discrete:
        output_types["q_values"] = make_batch_type(float, actions.n_heads)
        graph("Sub", state_values, action_gaps, output="q_values")
    else:
        output_types["value"] = make_batch_type(float)
        graph("Reshape", graph("Sub", state_values, action_gaps), [-1], output="value")

    if q.ood_detector:
        output_types["unfamiliar"] = make_batch_type(bool)
        graph("Identity", emit_outlier_flags(graph, q.ood_detector, observations), output="unfamiliar")
    if q.history_features is not None:
        output_types["next_state"] = input_types["state"]
        step = graph("Unsqueeze", graph("Concat", observations, graph.cast_to_double(selected.action), axis=1), [0])
        graph("Concat", step, graph("Slice", window, [0], [-1], [0]), axis=0, output="next_state")

    graph_proto = helper.make_graph(
        graph.nodes,
        "policy",
        inputs=[helper.make_value_info(*item) for item in input_types.items()],
        outputs=[helper.make_value_info(*item) for item in output_types.items()],
        initializer=graph.constants,
    )
    model = helper.make_model(graph_proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(model)
    with write_atomically(path) as stream:
        stream.write(model.SerializeToString())
