"""Argument validation that the solvers share."""

import numpy as np
from numpy.typing import ArrayLike


def validate_matrix(values: ArrayLike, name: str = "X") -> np.ndarray:
    """Return `values` as a non-empty, finite float matrix, or raise a ValueError that refers to it as `name`."""
    matrix = np.asarray(values, dtype=float)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"{name} has shape {matrix.shape}: pass a matrix of shape (samples, atoms).")
    if not np.isfinite(matrix.sum()):
        row, column = np.unravel_index(np.isfinite(matrix).argmin(), matrix.shape)
        raise ValueError(f"{name}[{row}, {column}] is {matrix[row, column]}: drop that row or make it finite.")
    return matrix


def validate_regression_data(X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` (n, m) and `y` (n,) as finite float arrays, or raise ValueError."""
    matrix = validate_matrix(X)
    target = np.asarray(y, dtype=float)
    if target.shape != matrix.shape[:1]:
        raise ValueError(f"y has shape {target.shape}: pass one value for each of the {len(matrix)} rows of X.")
    validate_matrix(target[:, None], "y")
    return matrix, target
