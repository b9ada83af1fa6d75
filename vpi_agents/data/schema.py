"""The metadata of a dataset: spaces, feature names, category labels, and the imputation of missing values."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

Label = str | float
# Where letter case is significant: in unit symbols (10 mW, MWh), and in codes of one or two letters (Aa).
CASE_SENSITIVE_PATTERN = re.compile(
    r"(?<=\d) ?[^\W\d_]{1,3}\b|\b(?:m[A-Z]|[mM][A-Z][a-z]{1,2})\b|^(?!(?i:on|no|up|go|ok|in)$)[^\W\d_]{1,2}$"
)
MAX_FEATURE_COUNT = 20_000
MIN_MISSING_FRACTION = 0.05  # a feature that is missing this often always gets an indicator
MISSINGNESS_Z_THRESHOLD = 4  # standard errors between the rows where a feature is missing and the others


@dataclass(frozen=True)
class Imputer:
    """Imputes missing values, both in a fit and whenever the policy acts.

    fill_values: one for each of d features.
    indicator_indices: the k features that get a missing-value indicator as an additional feature.
    """

    fill_values: list[float]
    indicator_indices: list[int]

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return states (n, d + k) for `features` (n, d), in which missing values are NaN."""
        is_missing = np.isnan(features)
        return np.hstack([np.where(is_missing, self.fill_values, features), is_missing[:, self.indicator_indices]])


@dataclass(frozen=True)
class Vocabulary:
    """Category labels. Each list is ordered by code. A number, such as a power level, can be a label too.

    categories: the labels of each categorical feature, by its name.
    actions: for each component of the action, its labels or None. It is empty if no component has labels.
    returns_labels: whether the labels are the actions themselves, and not only display names for an env's codes.
    imputer: imputes missing values, if the table had any.
    """

    categories: Mapping[str, list[Label]] = field(default_factory=dict)
    actions: Sequence[list[Label] | None] = ()
    returns_labels: bool = False
    imputer: Imputer | None = None

    @classmethod
    def from_action_names(cls, action_names: Sequence[Any] | None) -> Vocabulary:
        """Return a vocabulary for `action_names`: a list of names, one such list for each component, or None."""
        if action_names is None:
            return cls()
        is_nested = all(isinstance(names, list | tuple) for names in action_names)
        return cls(actions=[[str(name) for name in names] for names in (action_names if is_nested else [action_names])])

    def decode_feature_labels(self, states: np.ndarray, feature_names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the columns of `states` (n, d) by `feature_names`, with codes replaced by labels. NaN is preserved."""
        columns = dict(zip(feature_names, states.reshape(len(states), -1).T, strict=True))
        for name, labels in self.categories.items():
            columns[name] = np.array([*labels, np.nan], object)[np.nan_to_num(columns[name], nan=-1).astype(int)]
        return columns

    def decode_action_labels(self, actions: np.ndarray) -> np.ndarray:
        """Return `actions` (n,) or (n, c) with zero-based codes replaced by labels, in components that have labels."""
        if not self.actions:
            return actions
        decoded = actions.reshape(len(actions), -1).astype(object)
        for component, labels in enumerate(self.actions):
            if labels:
                decoded[:, component] = np.array(labels, object)[decoded[:, component].astype(int)]
        return decoded.reshape(actions.shape)


class DatasetSchema(NamedTuple):
    """The spaces, feature names and category labels of a dataset."""

    observation_space: spaces.Space
    action_space: spaces.Space
    feature_names: list[str] | None = None
    vocabulary: Vocabulary = Vocabulary()

    def attach_imputer(self, imputer: Imputer) -> DatasetSchema:
        """Return a table's schema with `imputer`, and an additional feature for each missing-value indicator."""
        space, feature_names = self.observation_space, self.feature_names or []
        if imputer.indicator_indices:
            assert isinstance(space, spaces.Box)
            ones = np.ones(len(imputer.indicator_indices))
            space = spaces.Box(np.r_[space.low, 0 * ones], np.r_[space.high, ones], dtype=np.float64)
        indicator_names = [f"{feature_names[index]} is empty" for index in imputer.indicator_indices]
        return DatasetSchema(
            space, self.action_space, feature_names + indicator_names, replace(self.vocabulary, imputer=imputer)
        )


def infer_action_space(actions: np.ndarray, is_continuous: bool = False) -> spaces.Space:
    """Return a space for `actions` (n, ...): discrete for integers, and otherwise a Box over the logged range.

    is_continuous: return a Box even if all values are integers.
    """
    if is_continuous or (actions != np.round(actions)).any():
        columns = actions[:, None] if actions.ndim == 1 else actions
        return spaces.Box(columns.min(axis=0), columns.max(axis=0), dtype=np.result_type(actions, np.float32).type)
    codes = np.clip(actions.astype(float), -(2**31), 2**31).astype(np.int64)
    start = np.minimum(codes.min(axis=0), 0)
    counts = codes.max(axis=0) - start + 1
    return spaces.Discrete(counts, start=start) if actions.ndim == 1 else spaces.MultiDiscrete(counts, start=start)


def compute_fill_values(features: np.ndarray, is_categorical: np.ndarray) -> list[float]:
    """Return the value to impute in each column of `features` (n, d): the mode where `is_categorical` (d,).

    Other columns get the mean, rounded for integers. Unlike a median, it discloses no individual row's value.
    """
    fill_values = []
    for column, has_codes in zip(features.T, is_categorical, strict=True):
        observed = column[~np.isnan(column)]
        if not len(observed):
            fill_values.append(0.0)
        elif has_codes:
            codes, counts = np.unique(observed, return_counts=True)
            fill_values.append(float(codes[counts.argmax()]))
        else:
            fill_values.append(float(observed.mean() if (observed % 1).any() else observed.mean().round()))
    return fill_values


def find_informative_missingness(features: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> list[int]:
    """Return the indices of the columns of `features` (n, d) that need a missing-value indicator.

    These are often missing, or a z-test shows that the rows where they are missing differ in `actions` (n, ...),
    `rewards` (n,) or the covariance of the two.
    """
    centered = np.column_stack([actions, rewards]).astype(float)
    centered -= centered.mean(axis=0)
    outcomes = np.column_stack([centered, centered[:, :-1] * centered[:, -1:]])
    outcomes -= outcomes.mean(axis=0)
    indices = []
    for index, is_missing in enumerate(np.isnan(features).T):
        standard_errors = np.sqrt(is_missing.sum()) * outcomes.std(axis=0)
        is_significant = np.abs(outcomes[is_missing].sum(axis=0)) > MISSINGNESS_Z_THRESHOLD * standard_errors
        if is_missing.mean() >= MIN_MISSING_FRACTION or is_significant.any():
            indices.append(index)
    return indices


def encode_labels(values: Any, labels: Sequence[Label], subject: str, is_lenient: bool = False) -> np.ndarray:
    """Return the index in `labels` of each of `values` (...), matched exactly or else by `make_label_key`.

    subject: the name of `values` in error messages.
    is_lenient: also accept a looser spelling, such as ny for NY or m³ for m3, if it matches exactly one of `labels`.
    """
    value_array = np.asarray(values, object)
    code_by_value = {label: index for index, label in enumerate(labels)}
    for value in set(value_array.flat) - code_by_value.keys():
        for make_key in (make_label_key, _make_lenient_key) if is_lenient else (make_label_key,):
            key = make_key(value)
            if len(matches := [index for index, label in enumerate(labels) if make_key(label) == key]) == 1:
                code_by_value[value] = matches[0]
                break
        else:
            raise ValueError(f"{subject} has {value!r}, which is unknown: use one of {format_list(labels)}.")
    return np.array([code_by_value[value] for value in value_array.flat], np.int64).reshape(value_array.shape)


@lru_cache(maxsize=2**16, typed=True)
def make_label_key(label: Any) -> Any:
    """Return a key for `label` that ignores whitespace, character width, a final period and insignificant case."""
    if not isinstance(label, str):
        return label
    text = re.sub(r"(?<=\w)\.$", "", " ".join(normalize_text(label).split()))
    return "\t".join([text.lower(), *CASE_SENSITIVE_PATTERN.findall(text)])


def _make_lenient_key(label: Any) -> str:
    """Return a key that keeps only the distinctions that follow a digit and so change a quantity: 10², 10 mW."""
    text = re.sub(r"(?<!\d)\D", lambda match: unicodedata.normalize("NFKC", match[0]), str(label))
    return make_label_key(text) if re.search(r"\d", text) else make_label_key(text.casefold())


def normalize_text(text: str) -> str:
    """Return `text` with ASCII spaces and digits and standard-width characters. Superscripts and fractions remain."""
    return text if text.isascii() else unicodedata.normalize("NFC", "".join(map(_normalize_character, text)))


def _normalize_character(character: str) -> str:
    if character.isspace() or unicodedata.east_asian_width(character) in ("F", "H"):
        return unicodedata.normalize("NFKC", character)
    return str(unicodedata.decimal(character, character))


def make_missing_column_error(name: str) -> ValueError:
    """Return the error for an observation that lacks the column `name`."""
    return ValueError(f"The observation has no column {name!r}: it needs all of the feature_names.")


def format_list(items: Sequence[Any], max_count: int = 20) -> str:
    """Return the first `max_count` of `items` separated by commas, with an ellipsis if there are more."""
    return ", ".join(map(str, items[:max_count])) + (", ..." if len(items) > max_count else "")
