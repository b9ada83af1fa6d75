"""The two interfaces: `Atoms` are basis functions of the state, and a `Dictionary` builds them from data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .scaling import FeatureScaler, ProjectedFeatureScaler, RobustMoments

Matrix = Any  # an ndarray or a SciPy CSR array
MAX_DICTIONARY_ATOMS = 200_000
MAX_SPARSE_DENSITY = 0.1  # fraction of nonzero entries below which sparse products are faster
CHUNK_ENTRY_COUNT = 2**17
MIN_CHUNK_SIZE = 256


@dataclass(frozen=True, eq=False)
class Sample:
    """The data from which a dictionary builds its atoms.

    states: (n, d) raw states, a few thousand at most, in random order.
    residuals: (n,) the magnitude of the last fit's Bellman error at each state.
    category_counts: (d,) each feature's number of categories, or 0 for a continuous feature.
    inputs: the scaler that standardizes and weights the relevant features.
    all_states: (transitions, d) every state of the fit.
    moments: each feature's centre and scale.
    projected_scaler: the scaler of a learned Mahalanobis metric, if the fit has one.
    """

    states: np.ndarray
    residuals: np.ndarray
    category_counts: np.ndarray
    inputs: FeatureScaler
    all_states: np.ndarray
    moments: RobustMoments
    projected_scaler: ProjectedFeatureScaler | None = None

    @property
    def metric_scaler(self) -> FeatureScaler:
        """The scaler for atoms that need not be axis-aligned."""
        return self.projected_scaler or self.inputs

    def scale_atom_count(self, base_count: int) -> int:
        """Return `base_count` times sqrt(len(all_states) / 2000), with that factor capped at 4."""
        growth_factor = min((len(self.all_states) / 2000) ** 0.5, 4.0)
        return max(1, round(base_count * growth_factor))

    def draw_indices(self, count: int, prioritized_fraction: float, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` indices of `states` with `rng`, with replacement.

        About `prioritized_fraction` of them are drawn in proportion to the squared residuals, and the others uniformly.
        """
        priorities = self.residuals**2
        probabilities = (
            (1 - prioritized_fraction) / len(priorities)
            + prioritized_fraction * priorities / (priorities.sum() or 1.0)
            + 1e-300
        )
        return rng.choice(len(priorities), count, p=probabilities / probabilities.sum())


class Atoms(ABC):
    """m functions of the state, each with a peak of about 1. A dataclass of arrays and numbers can be saved."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        """Evaluate the atoms (n, m) at raw `states` (n, d). `dtype` is the precision that the caller needs."""

    def select(self, indices: np.ndarray) -> Atoms:
        """Return the atoms at the sorted `indices`. Override this to avoid evaluating the others."""
        return AtomSubset(self, indices)

    def describe(self, index: int, names: Sequence[str]) -> str:
        """Return a description of atom `index` in raw units, given the `names` of the d features."""
        return f"{type(self).__name__} {index}"


@dataclass(frozen=True, eq=False)
class ScaledAtoms(Atoms):
    """Atoms of the standardized coordinates of `scaler`, which `ConcatenatedAtoms` then computes only once."""

    scaler: FeatureScaler

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        return self.evaluate_points(self.scaler.standardize_states(states).astype(dtype, copy=False))

    @abstractmethod
    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the atoms (n, m) at standardized `points` (n, k + 1), in the precision of `points`."""


class Dictionary(ABC):
    """Builds new atoms at each fit. Dictionaries can be added, and the learner selects atoms from their union."""

    is_builtin: ClassVar[bool] = False

    @abstractmethod
    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        """Return atoms that are adapted to `sample`, with all random numbers drawn from `rng`."""

    def __add__(self, other: Dictionary) -> Union:
        if not isinstance(other, Dictionary):
            return NotImplemented
        return Union((*self.get_members(), *other.get_members()))

    def get_members(self) -> tuple[Dictionary, ...]:
        """Return the members of a `Union`, or else this dictionary alone."""
        return (self,)


class BuiltinDictionary(Dictionary):
    """A dictionary that accepts any features. The learner adds linear atoms to it, and indicators for categories."""

    is_builtin: ClassVar[bool] = True


def validate_sizes(dictionary: Any, *field_names: str) -> None:
    """Raise ValueError unless the fields `field_names` of `dictionary` are in (0, MAX_DICTIONARY_ATOMS]."""
    integer_fields = {field.name for field in fields(dictionary) if field.type is int}
    for name in field_names:
        values = np.atleast_1d(getattr(dictionary, name))
        has_valid_type = values.size and values.dtype.kind in ("iu" if name in integer_fields else "iuf")
        if not has_valid_type or not ((values > 0) & (values <= MAX_DICTIONARY_ATOMS)).all():
            raise ValueError(
                f"{type(dictionary).__name__} got {name}={getattr(dictionary, name)!r}: "
                f"use {'an integer' if name in integer_fields else 'numbers'} above 0 and up to "
                f"{MAX_DICTIONARY_ATOMS:,}."
            )


def to_dense(matrix: Matrix) -> np.ndarray:
    """Return the dense or sparse `matrix` as an ndarray."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


@dataclass(frozen=True)
class Union(Dictionary):
    """The sum of dictionaries, which builds the atoms of all `members`."""

    members: tuple[Dictionary, ...]

    def build(self, sample: Sample, rng: np.random.Generator) -> Atoms:
        return ConcatenatedAtoms(tuple(member.build(sample, rng) for member in self.members))

    def get_members(self) -> tuple[Dictionary, ...]:
        return self.members


@dataclass(frozen=True, eq=False)
class ConcatenatedAtoms(Atoms):
    """The atoms of all `members`, concatenated in order."""

    members: tuple[Atoms, ...]

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        if scaled_members := self._members_with_common_scaler:
            points = scaled_members[0].scaler.standardize_states(states).astype(dtype, copy=False)
            return np.concatenate([member.evaluate_points(points) for member in scaled_members], axis=1)
        blocks = [member(states, dtype) for member in self.members]
        stored_count = sum(block.size for block in blocks)  # a sparse array's size counts its stored entries
        if stored_count < MAX_SPARSE_DENSITY * len(states) * sum(block.shape[1] for block in blocks):
            return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        return np.concatenate([to_dense(block) for block in blocks], axis=1)

    @cached_property
    def _members_with_common_scaler(self) -> list[ScaledAtoms]:
        """All members if they standardize states identically, and otherwise an empty list."""
        scaled_members = [member for member in self.members if isinstance(member, ScaledAtoms)]
        has_common_scaler = len(scaled_members) == len(self.members) and all(
            member.scaler.is_equivalent(scaled_members[0].scaler) for member in scaled_members
        )
        return scaled_members if has_common_scaler else []

    def select(self, indices: np.ndarray) -> Atoms:
        selections = []
        for member in self.members:
            if len(member_indices := indices[(indices >= 0) & (indices < len(member))]):
                selections.append(member.select(member_indices))
            indices = indices - len(member)
        return selections[0] if len(selections) == 1 else ConcatenatedAtoms(tuple(selections))

    def describe(self, index: int, names: Sequence[str]) -> str:
        for member in self.members:
            if index < len(member):
                break
            index -= len(member)
        return member.describe(index, names)


@dataclass(frozen=True, eq=False)
class AtomSubset(Atoms):
    """The atoms of `parent` at `indices`. It evaluates all atoms of `parent`."""

    parent: Atoms
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __call__(self, states: np.ndarray, dtype: DTypeLike = np.float64) -> Matrix:
        return self.parent(states, dtype)[:, self.indices]

    def describe(self, index: int, names: Sequence[str]) -> str:
        return self.parent.describe(int(self.indices[index]), names)


def compute_chunk_size(atom_count: int) -> int:
    """Return the number of states at which to evaluate `atom_count` atoms at a time."""
    return max(CHUNK_ENTRY_COUNT // atom_count, MIN_CHUNK_SIZE)


def apply_in_chunks(function: Callable[[np.ndarray], np.ndarray], states: np.ndarray, atom_count: int) -> np.ndarray:
    """Return `function(states)`, which has a column for each of `states` (n, d), in chunks sized for `atom_count`."""
    if len(states) <= MIN_CHUNK_SIZE:
        return function(states)
    chunk_size = compute_chunk_size(atom_count)
    return np.hstack([function(states[start : start + chunk_size]) for start in range(0, len(states), chunk_size)])
