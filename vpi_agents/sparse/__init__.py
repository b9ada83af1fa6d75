"""Solvers for sparse linear regression on NumPy arrays: orthogonal matching pursuit and the Dantzig selector."""

from .dantzig import dantzig_selector, denoising_matrix, odds
from .homotopy import DantzigResult, InfeasibleBoundError, SolverError
from .pursuit import OMPResult, omp

__all__ = [
    "DantzigResult",
    "InfeasibleBoundError",
    "OMPResult",
    "SolverError",
    "dantzig_selector",
    "denoising_matrix",
    "odds",
    "omp",
]
