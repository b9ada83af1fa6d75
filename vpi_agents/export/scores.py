"""A Q-function, its history features and its out-of-distribution detector as ONNX operators.

Each function appends nodes to `graph`, and takes and returns tensors by name. States are rows, so scores are
(n, heads).
"""

import numpy as np

from ..dictionaries import Atoms
from ..dictionaries.base import AtomSubset, ConcatenatedAtoms
from ..dictionaries.leaves import LeafAtoms
from ..dictionaries.polynomial import SIGMOID_SCALE, PolynomialAtoms, SigmoidAtoms
from ..dictionaries.rbf import MAX_KERNEL_EXPONENT, RadialAtoms
from ..dictionaries.scaling import FeatureScaler, ProjectedFeatureScaler
from ..dictionaries.tiles import MAX_CELL_INDEX, CellAtoms, StateAtoms, TilingGrid
from ..policy.action_constraints import ActionSupport
from ..policy.history import HistoryFeatures
from ..policy.links import Sigmoid, Truncation
from ..policy.out_of_distribution import OutOfDistributionDetector
from ..policy.q_function import QFunction
from .graph import Graph

UNSUPPORTED_MESSAGE = (
    "ONNX export covers RBF, tiles and indicators, not {}: deploy with vpi_agents.Policy.load instead."
)


def emit_scores(graph: Graph, q: QFunction, states: str) -> str:
    """Return the scores (n, heads) of `q` at `states` (n, d), with unsupported actions ranked last."""
    features = emit_atoms(graph, q.atoms, states)
    learned_atom_values: list[str] = []

    def emit_linear_combination(weights: np.ndarray, learned_atom_weights: np.ndarray) -> str:
        learned_terms = [
            graph("Mul", values, weight)
            for weight, values in zip(learned_atom_weights, learned_atom_values, strict=False)
        ]
        return graph("Sum", graph("MatMul", features, weights.T), q.bounds.offset, *learned_terms)

    for atom in q.learned_atoms:
        values = graph.clip(
            emit_linear_combination(atom.weights, atom.learned_atom_weights), q.bounds.min_score, q.bounds.high
        )
        if isinstance(atom.link, Sigmoid):
            values = graph("Tanh", graph("Div", graph("Sub", values, atom.link.centre), atom.link.width))
        elif not isinstance(atom.link, Truncation):
            raise ValueError(UNSUPPORTED_MESSAGE.format("custom link functions"))
        learned_atom_values.append(graph("Sub", values, atom.shift))
    scores = emit_linear_combination(q.weights, q.learned_atom_weights)
    if q.action_support is None:
        return scores
    min_scores = graph("Min", graph("ReduceMin", scores, axes=[1]), q.bounds.min_score)
    is_supported = _emit_support_mask(graph, q.action_support, states)
    return graph("Where", is_supported, scores, graph("Sub", min_scores, q.bounds.unsupported_action_penalty))


def emit_history_features(
    graph: Graph, history: HistoryFeatures, observations: str, feature_count: int
) -> tuple[str, str]:
    """Return the window of previous steps, and `observations` (n, `feature_count`) with the features of `history`.

    The window is the graph's input `state`, reset where its input `episode_start` is true.
    """
    current_step = graph("Pad", observations, [0, 0, 0, len(history.padding_action)])
    initial_step = graph("Add", current_step, np.r_[np.zeros(feature_count), history.padding_action])
    window = graph("Where", graph("Unsqueeze", "episode_start", [1]), initial_step, "state")
    if not history:
        return window, observations
    signed_weights = (history.weights.T * np.where(history.source_indices < feature_count, -1, 1))[:, None]
    weighted_steps = graph("Mul", graph("Gather", window, history.source_indices, axis=2), signed_weights)
    features = graph(
        "Add",
        graph("Gather", current_step, history.source_indices, axis=1),
        graph("ReduceSum", weighted_steps, [0], keepdims=0),
    )
    return window, graph("Concat", observations, features, axis=1)


def emit_outlier_flags(graph: Graph, detector: OutOfDistributionDetector, observations: str) -> str:
    """Return whether (n,) each of `observations` (n, d) is outside the range of `detector` or far from its centres."""
    squared_distances = _emit_squared_distances(graph, detector.scaler, detector.quadratic_form, observations)
    is_far = graph(
        "Greater", graph("ReduceMin", squared_distances, axes=[1], keepdims=0), detector.squared_distance_threshold
    )
    range_excess = graph("Max", graph("Sub", detector.low, observations), graph("Sub", observations, detector.high))
    return graph("Or", is_far, graph("Greater", graph("ReduceMax", range_excess, axes=[1], keepdims=0), 0.0))


def _emit_support_mask(graph: Graph, support: ActionSupport, states: str) -> str:
    """Return which heads (n, heads) have support in the region of each of `states` (n, d)."""
    # Maps standardized points, whose last coordinate is 1, to scores that decrease with the distance from each centre.
    similarity_weights = np.vstack(
        [(support.centres * support.scaler.feature_weights).T, -0.5 * (support.centres**2).sum(axis=1)]
    )
    similarities = graph("MatMul", _emit_standardized_points(graph, support.scaler, states), similarity_weights)
    return graph("Gather", support.allowed.T, graph("ArgMax", similarities, axis=1, keepdims=0))


def _emit_standardized_points(graph: Graph, scaler: FeatureScaler, states: str) -> str:
    """Return the points (n, k + 1) of `FeatureScaler.standardize_states`."""
    columns, category_codes, centre, inverse_scale, low, high = scaler.padded_parameters
    values = graph("Gather", states, columns, axis=1)
    if scaler.has_categories:
        one_hot = _emit_zero_indicator(graph, graph("Abs", graph("Sub", values, np.nan_to_num(category_codes))))
        values = graph("Where", np.isnan(category_codes), values, one_hot)
    points = graph.clip(graph("Mul", graph("Sub", values, centre), inverse_scale), low, high)
    return graph("MatMul", points, scaler.padded_projection) if isinstance(scaler, ProjectedFeatureScaler) else points


def _emit_squared_distances(graph: Graph, scaler: FeatureScaler, quadratic_form: np.ndarray, states: str) -> str:
    """Return [points, points^2] @ `quadratic_form` (n, m), for the standardized points of `states` (n, d)."""
    points = _emit_standardized_points(graph, scaler, states)
    return graph("MatMul", graph("Concat", points, graph("Mul", points, points), axis=1), quadratic_form)


def _emit_zero_indicator(graph: Graph, distances: str) -> str:
    """Return 1.0 where the non-negative, integer-valued `distances` are 0, and otherwise 0.0."""
    return graph.cast_to_double(graph("Less", distances, 0.5))


def emit_atoms(graph: Graph, atoms: Atoms, states: str) -> str:
    """Return the values (n, m) of `atoms` at `states` (n, d). Raise ValueError for an unsupported type of atoms."""
    match atoms:
        case ConcatenatedAtoms():
            return graph("Concat", *(emit_atoms(graph, member, states) for member in atoms.members), axis=1)
        case PolynomialAtoms():
            points = _emit_standardized_points(graph, atoms.scaler, states)
            factors = (
                graph("Gather", points, indices, axis=1) for indices in (atoms.first_indices, atoms.second_indices)
            )
            return graph("Mul", graph("Mul", *factors), atoms.scales)
        case SigmoidAtoms():
            distances = graph("MatMul", _emit_standardized_points(graph, atoms.scaler, states), atoms.normals)
            divisors = graph("Sqrt", graph("Add", graph("Mul", distances, distances), 1.0))
            return graph("Mul", graph("Div", distances, divisors), SIGMOID_SCALE)
        case RadialAtoms():
            squared_radii = graph("Abs", _emit_squared_distances(graph, atoms.scaler, atoms.quadratic_form, states))
            if atoms.kernel == "gaussian":
                return graph("Exp", graph("Div", squared_radii, -6.0))
            radii = graph("Min", graph("Sqrt", squared_radii), MAX_KERNEL_EXPONENT)
            return graph("Div", graph("Add", radii, 1.0), graph("Exp", radii))
        case LeafAtoms() if not len(atoms.columns):  # a tree with no split
            return graph("Expand", np.ones((1, len(atoms))), graph("Shape", graph("Gather", states, [0], axis=1)))
        case LeafAtoms():
            outcomes = graph("Greater", graph("Gather", states, atoms.columns, axis=1), atoms.thresholds)
            pass_counts = graph("MatMul", graph.cast_to_double(outcomes), atoms.required_outcomes.astype(float))
            return graph.cast_to_double(graph("Greater", pass_counts, atoms.required_pass_counts.astype(float) - 0.5))
        case StateAtoms():
            cells = graph.clip(_emit_cells(graph, atoms.grid, 0, states), -MAX_CELL_INDEX, MAX_CELL_INDEX)
            integer_cells = graph("Cast", cells, to=graph.onnx.TensorProto.INT64)
            keys = graph("MatMul", integer_cells, atoms.grid.hash_multipliers[:, None])
            return graph.cast_to_double(graph("Equal", keys, atoms.keys))
        case CellAtoms():
            differences = graph(
                "Sub", _emit_cells(graph, atoms.grid, atoms.tiling_indices, states), atoms.cells.astype(float)
            )
            distances = graph("ReduceMax", graph("Abs", differences), axes=[2], keepdims=0)
            return graph("Mul", _emit_zero_indicator(graph, distances), atoms.scale)
    raise ValueError(
        UNSUPPORTED_MESSAGE.format(type(atoms.parent if isinstance(atoms, AtomSubset) else atoms).__name__)
    )


def _emit_cells(graph: Graph, grid: TilingGrid, tiling_indices: int | np.ndarray, states: str) -> str:
    """Return the cell coordinates of `states` (n, d) as floats: (n, g) in one tiling, or (n, t, g) in t tilings."""
    values = graph("Gather", states, grid.columns[tiling_indices], axis=1)
    return graph(
        "Floor", graph("Add", graph("Mul", values, grid.inverse_widths[tiling_indices]), grid.offsets[tiling_indices])
    )
