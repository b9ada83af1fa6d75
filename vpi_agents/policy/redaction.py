"""Removes the labels of unused categorical features from the model file. They are saved with the transitions instead.

A redacted feature has None for each label, so that its category codes keep their meaning, and it accepts any label.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .q_function import QFunction
from .serialization import PolicyRecord, serialize_value


def redact_unused_labels(record: PolicyRecord) -> PolicyRecord:
    """Return `record` without the labels of the features that its Q-function never reads."""
    categories = record.vocabulary.categories
    if record.q is None or not categories:
        return record
    used_names = {record.feature_names[column] for column in _find_used_columns(record.q, len(record.feature_names))}
    redacted: dict[str, list[Any]] = {
        name: [None] * len(labels) for name, labels in categories.items() if name not in used_names
    }
    report = record.fit_report
    if report:
        prefixes = tuple(f"{name} has new categories" for name in redacted)
        report = replace(report, moved=tuple(line for line in report.moved if not line.startswith(prefixes)))
    return replace(
        record, vocabulary=replace(record.vocabulary, categories={**categories, **redacted}), fit_report=report
    )


def _find_used_columns(q: QFunction, feature_count: int) -> set[int]:
    """Return the indices, below `feature_count`, of the features that can change any output of the policy."""
    used_columns = set(_iterate_columns(serialize_value(replace(q, behaviour=None)), feature_count))
    if behaviour := q.behaviour:  # it clips each feature to its range, which may be a single category
        is_varying = behaviour.low < behaviour.high
        used_columns |= {
            column for column in _iterate_columns(serialize_value(behaviour), feature_count) if is_varying[column]
        }
    if q.history_features:
        used_columns |= set(q.history_features.source_indices.tolist())
    return used_columns & set(range(feature_count))


def _iterate_columns(node: Any, feature_count: int) -> Iterator[int]:
    """Yield the features that the serialized `node` reads: the `columns` of built-in atoms, and all for a user's."""
    if isinstance(node, dict) and ("$class" in node or node.get("$type") == "FeatureAtoms"):
        yield from range(feature_count)
    elif isinstance(node, dict):
        yield from np.ravel(node.get("columns", [])).tolist()
        yield from _iterate_columns(list(node.values()), feature_count)
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _iterate_columns(child, feature_count)
