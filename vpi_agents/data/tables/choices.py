"""Infers whether a table's actions are integer codes, labels, discrete levels or continuous, and reads their masks."""

from typing import Any

import numpy as np
from gymnasium import spaces

from ..schema import encode_labels, infer_action_space
from .cells import ParsedColumns
from .options import normalize_name

MAX_ACTION_LEVELS = 12  # up to this many distinct numbers, with five rows or more for each on average, are discrete
MAX_CODE_RANGE = 100  # integers over a wider range are not codes


def encode_actions(
    actions: ParsedColumns, mask: ParsedColumns | None, action_names: Any
) -> tuple[np.ndarray, spaces.Space, list]:
    """Return the encoded actions (n, c), their inferred space, and the labels of each component or None.

    actions: the c action columns.
    mask: the mask columns, if any. They imply discrete actions, and also cover the codes that were never taken.
    action_names: the order of the labels of a single component, or None for alphabetical order.
    """
    is_scalar = len(actions.names) == 1
    mask_width = len(mask.names) if mask and is_scalar else 0
    components: list[tuple] = []  # (codes, first code, code count, labels)
    for name, labels, values in zip(actions.names, actions.labels, actions.values.T, strict=True):
        levels, level_indices = np.unique(values, return_inverse=True)
        codes, min_code, code_range = values.astype(np.int64), int(levels[0]), int(np.ptp(levels)) + 1
        is_integer = (codes == values).all()
        if labels:
            ordered = list(action_names) if is_scalar and action_names is not None else labels
            components.append((encode_labels(labels, ordered, "The action")[codes], 0, len(ordered), ordered))
        elif is_integer and code_range <= mask_width:
            components.append((codes, max(min(min_code, 0), min_code + code_range - mask_width), mask_width, None))
        elif is_integer and code_range <= min(2 * len(levels), MAX_CODE_RANGE):
            components.append((codes, min_code, code_range, None))
        elif mask or len(levels) <= min(MAX_ACTION_LEVELS, len(values) // 5):
            components.append(
                (level_indices, 0, len(levels), [int(level) if level % 1 == 0 else level for level in levels.tolist()])
            )
        elif any(actions.labels):
            raise ValueError(
                f"The action mixes labels with the continuous column {name!r}, which has {len(levels):,} distinct "
                f"values: round it to at most {MAX_ACTION_LEVELS} levels."
            )
        else:
            return actions.values, infer_action_space(actions.values, is_continuous=True), actions.labels
    columns, starts, counts, component_labels = zip(*components, strict=True)
    space = (
        spaces.Discrete(counts[0], start=starts[0]) if is_scalar else spaces.MultiDiscrete([*counts], start=[*starts])
    )
    return np.column_stack(columns), space, list(component_labels)


def align_masks(mask: ParsedColumns, component_labels: list, action_names: Any) -> np.ndarray:
    """Return the boolean `mask` (n, heads), with its columns in the order of the action codes.

    component_labels: from `encode_actions`. Text labels have no inherent order, so unless `action_names` gives one,
    each must be the suffix of exactly one mask column's name.
    """
    labels = component_labels[0]
    if len(component_labels) > 1 or not labels or not isinstance(labels[0], str) or action_names is not None:
        return mask.values > 0
    names = [f"_{normalize_name(name)}" for name in mask.names]
    matching_indices = [
        [index for index, name in enumerate(names) if name.endswith(f"_{normalize_name(label)}")] for label in labels
    ]
    if any(len(indices) != 1 for indices in matching_indices):
        raise ValueError(
            f"The actions are the labels {labels}, so the order of the mask is ambiguous: pass them in the mask's "
            f"order as action_names, or give each a column such as mask_{labels[0]}."
        )
    return mask.values[:, np.ravel(matching_indices)] > 0
