"""Detects columns that identify people, episodes or rows. They do not generalize, and may be personal data."""

import re

import numpy as np
import pandas as pd

from ..schema import make_label_key
from .cells import LOW_CARDINALITY, contains_json, contains_labels, is_missing, sample_text
from .options import DEFAULT_NAMES, normalize_name

PERSON_PATTERN = (
    "(user|customer|client|patient|player|member|employee|student|subject|person|visitor|driver|account|session)"
)
PERSON_ID_PATTERN = (
    rf"(.*_)?({PERSON_PATTERN}_?(id|name|no|nr|number|key)|(first|last|full|sur)_?name|phone_number|ssn)"
)
ID_PATTERN = rf"{PERSON_PATTERN}|name|(.*_)?(id|uuid|guid|email|phone)"
LOCATION_PATTERN = r"(site|device|room|store|shop|branch|zone|region|city|town|location|plant|machine)(_id|_name)?"
EMAIL_PATTERN = r"[^@\s]+@[^@\s]+\.[a-z]{2,}"
MIN_ID_COUNT = 5  # fewer distinct values are a category, unless the column name says otherwise
MAX_EPISODES_PER_ID = 10
MIN_ID_DIGITS = 8


def factorize_keys(cells: pd.Series) -> np.ndarray:
    """Return codes (n,) for `cells` (n,), equal for all spellings of a key. Missing values are forward-filled."""
    indices, spellings = pd.factorize(cells.mask(is_missing(cells)).ffill(), use_na_sentinel=False)
    return pd.factorize(spellings.map(make_label_key), use_na_sentinel=False)[0][indices]


def is_identifier(cells: pd.Series, is_start: np.ndarray) -> bool:
    """Return whether `cells` (n,), in episode order, identify episodes or rows. `is_start` (n,) marks episode starts.

    An identifier has many values, each confined to a few episodes. A category's values recur.
    """
    name = normalize_name(cells.name)
    is_fractional = cells.dtype.kind == "f" and (cells.dropna() != cells.dropna().round()).any()
    if is_fractional or cells.dtype == object or name in DEFAULT_NAMES["observation"].split() or contains_json(cells):
        return False
    text = sample_text(cells).str.removesuffix(".0")
    if text.str.fullmatch(EMAIL_PATTERN).mean() > 0.5:
        return True
    is_numeric = not contains_labels(cells)
    if is_numeric and text.str.fullmatch(r"\d+").mean() < 0.9:
        return False

    codes = factorize_keys(cells)
    value_count = codes.max() + 1
    run_count = np.sum(is_start | (np.diff(codes, prepend=-1) != 0))
    runs_per_value = run_count / value_count
    is_episode_constant = run_count <= 1.1 * is_start.sum()
    if value_count <= LOW_CARDINALITY and (not is_episode_constant or re.fullmatch(LOCATION_PATTERN, name)):
        return False
    if re.fullmatch(PERSON_ID_PATTERN, name):
        return True
    max_runs = min(value_count / 3, MAX_EPISODES_PER_ID)
    if re.fullmatch(ID_PATTERN, name):
        return runs_per_value <= max(max_runs, MAX_EPISODES_PER_ID / 2)
    if value_count < MIN_ID_COUNT or (value_count <= LOW_CARDINALITY and is_start.all()):
        return False
    if is_numeric:
        has_long_numbers = text.str.len().nunique() == 1 and len(text.iloc[0]) >= MIN_ID_DIGITS
        is_serial = is_episode_constant and not is_start.all() and _contains_serial_numbers(cells, runs_per_value)
        return runs_per_value <= max_runs and (is_serial or (has_long_numbers and is_episode_constant))
    return runs_per_value <= (max_runs if is_episode_constant else 2)


def _contains_serial_numbers(cells: pd.Series, runs_per_value: float) -> bool:
    """Detect consecutive integers that are used once each, are large, or count up from 0 or 1. This excludes ages."""
    numbers = pd.Series(pd.to_numeric(cells, errors="coerce").dropna().unique(), dtype=float)
    counts_up = numbers.min() <= 1 and numbers.is_monotonic_increasing
    is_consecutive = numbers.max() - numbers.min() + 1 == len(numbers) > 2 * MIN_ID_COUNT
    return is_consecutive and (runs_per_value == 1 or numbers.min() >= 10_000 or counts_up)
