"""Aligns a user's dataset with a policy: feature names, category labels and the imputation of missing values."""

import copy
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from ..data import ObservationCoder, Transitions
from ..data.schema import Vocabulary, make_label_key
from ..policy.policy import Policy


def align_policy_schema(policy: Policy, transitions: Transitions) -> Policy:
    """Return `policy`, or a copy with the feature names, new categories and imputation that `transitions` needs."""
    policy = _extend_categories(_assign_feature_names(policy, transitions), transitions)
    if policy.coder.imputer or not transitions.has_missing_values:
        return policy
    imputer = transitions.fit_imputer(policy.coder)
    aligned = copy.copy(policy)
    aligned.vocabulary = replace(policy.vocabulary, imputer=imputer)
    aligned.coder = ObservationCoder(
        policy.observation_space, policy.coder.feature_names, policy.vocabulary.categories, imputer
    )
    return aligned


def encode_dataset(policy: Policy, transitions: Transitions) -> Transitions:
    """Return a user's `transitions` with observations and actions in the encoding of `policy`."""
    if not len(transitions):
        raise ValueError("There are no transitions in data: pass at least one.")
    schema = transitions.layout
    vocabulary = schema.vocabulary if schema else Vocabulary()
    labeled_names = [
        name
        for name in vocabulary.categories
        if name in policy.coder.feature_names or not policy.coder.has_custom_names
    ]
    if labeled_names and not policy.vocabulary.categories:
        raise ValueError(
            f"Feature {labeled_names[0]} has category labels, but the model's features are numbers: encode the labels "
            "as numbers, or create the model with no env and no spaces, so that it takes them from the table."
        )
    if schema and schema.feature_names and (vocabulary.actions or policy.vocabulary.returns_labels):
        transitions = replace(
            transitions, actions=policy.encode_action_labels(vocabulary.decode_action_labels(transitions.actions))
        )
    encoded = transitions.encode(policy.coder, policy.actions)
    encoded.check_categories(policy.coder)
    return encoded


def _assign_feature_names(policy: Policy, transitions: Transitions) -> Policy:
    """Return `policy`, or if its features have no names, a copy with the column names of `transitions`."""
    names = transitions.get_feature_names()
    if not names or policy.coder.has_custom_names or isinstance(policy.observation_space, spaces.Dict):
        return policy
    if len(names) != policy.coder.feature_count:
        raise ValueError(
            f"The model has {policy.coder.feature_count} inputs, but the data has {len(names)} "
            f"({', '.join(names[:20])}): name the observation's columns with observation=, in the env's order."
        )
    named = copy.copy(policy)
    named.coder = ObservationCoder(policy.observation_space, names, imputer=policy.coder.imputer)
    return named


def _extend_categories(policy: Policy, transitions: Transitions) -> Policy:
    """Return `policy`, or a new one with the new labels of `transitions` appended, so that known codes are stable."""
    data_categories = transitions.layout.vocabulary.categories if transitions.layout else {}
    categories = {}
    for name, known_labels in policy.vocabulary.categories.items():
        known_keys = set(map(make_label_key, known_labels))
        categories[name] = [
            *known_labels,
            *(label for label in data_categories.get(name, ()) if make_label_key(label) not in known_keys),
        ]
    if categories == policy.vocabulary.categories:
        return policy
    space = policy.observation_space
    max_codes = np.array([len(categories.get(name, ())) - 1 for name in policy.coder.feature_names])
    space = (
        spaces.Box(space.low, np.where(max_codes < 0, space.high, max_codes), dtype=np.float64)
        if isinstance(space, spaces.Box)
        else spaces.Discrete(max_codes[0] + 1)
    )
    return Policy(
        space, policy.action_space, policy.coder.feature_names, replace(policy.vocabulary, categories=categories)
    )
