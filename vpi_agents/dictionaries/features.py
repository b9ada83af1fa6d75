"""A dictionary of user-defined features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .base import MAX_DICTIONARY_ATOMS, Atoms, Dictionary, Matrix, Sample, to_dense


class FeatureCountError(ValueError):
    """The function that was supplied is not the one that the model was fitted with."""


def get_function_name(function: Callable) -> str:
    """Return the name of `function`, or that of its class if it has none."""
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True)
class Features(Dictionary):
    """Atoms from `function`, which maps raw states (n, d) to features (n, m), dense or sparse, in any units.

    A saved model holds `name`, by default the function's own, and `load(custom_objects={name: function})` restores it.
    """

    function: Callable[[np.ndarray], Any]
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Features got function={self.function!r}: pass a callable that takes states (n, d).")
        object.__setattr__(self, "name", self.name or get_function_name(self.function))

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        values = _evaluate_features(self.function, self.name, sample.states[:1000])
        if values.shape[1] > MAX_DICTIONARY_ATOMS:
            raise ValueError(
                f"{self.name} returns {values.shape[1]:,} features: return at most {MAX_DICTIONARY_ATOMS:,}."
            )
        peaks = to_dense(abs(values).max(axis=0)).ravel().astype(float)
        # Rounded up to a power of two, since models are shared and the exact peak would reveal one state's value.
        rounded_peaks = np.exp2(np.ceil(np.log2(np.where(peaks > 0, peaks, 1.0))))
        return FeatureAtoms(self.function, self.name, len(peaks), 1 / rounded_peaks)


@dataclass(frozen=True, eq=False)
class FeatureAtoms(Atoms):
    """The `feature_count` outputs of `function`, multiplied by `scale_factors` (m,) to a peak of about 1."""

    function: Callable[[np.ndarray], Any]
    name: str
    feature_count: int
    scale_factors: np.ndarray

    def __len__(self) -> int:
        return self.feature_count

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        values = _evaluate_features(self.function, self.name, states)
        if values.shape[1] != self.feature_count:
            raise FeatureCountError(
                f"{self.name} returns {values.shape[1]} features, but the model was fitted on {self.feature_count}: "
                "supply the function that it was trained with."
            )
        scaled_values = (values * self.scale_factors).astype(dtype, copy=False)
        return scaled_values if isinstance(scaled_values, np.ndarray) else scaled_values.tocsr()

    def describe(self, index: int, names: Sequence[str]) -> str:
        return f"{self.name}[{index}] / {1 / self.scale_factors[index]:.3g}"


def _evaluate_features(function: Callable[[np.ndarray], Any], name: str, states: np.ndarray) -> Matrix:
    """Return `function(states)` as a finite matrix (n, m). Errors refer to the function as `name`."""
    values = function(states.astype(float))  # a copy, so that the function cannot alter stored data
    values = sparse.csr_array(values) if sparse.issparse(values) else np.asarray(values, dtype=float)
    if values.ndim not in (1, 2) or values.shape[0] != len(states):
        raise ValueError(
            f"{name} returned shape {values.shape} for states of shape {states.shape}: it must map a batch (n, d) "
            "to (n, m). Wrap a function of one state as lambda s: np.apply_along_axis(fn, 1, s)."
        )
    if not np.isfinite(values.sum()):
        raise ValueError(f"{name} returned NaN or infinity: make it finite on every state.")
    return values[:, None] if values.ndim == 1 else values
