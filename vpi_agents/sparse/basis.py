"""The arrays that hold the state of the simplex method, which simplex.py describes."""

from typing import NamedTuple

import numpy as np


class BasicVariables(NamedTuple):
    """The basic variables. All fields are (p,).

    signs: the sign of a coefficient, or 0 for a residual.
    rates: the change of each value per unit decrease of the bound.
    """

    ids: np.ndarray
    signs: np.ndarray
    values: np.ndarray
    rates: np.ndarray


class NonbasicVariables(NamedTuple):
    """The nonbasic variables. All fields are (m,). A coefficient has sign 0, and a residual has cost 0."""

    ids: np.ndarray
    signs: np.ndarray
    costs: np.ndarray
    reduced_costs: np.ndarray


class PendingUpdates(NamedTuple):
    """Rank-one updates that are not yet applied: the current tableau is the stored one plus `columns.T @ rows`."""

    columns: np.ndarray  # (steps, p)
    rows: np.ndarray  # (steps, m)
