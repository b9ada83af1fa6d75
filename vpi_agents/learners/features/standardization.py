"""Standardization of columns, for statistical tests."""

import numpy as np


def subtract_means(columns: np.ndarray) -> np.ndarray:
    """Return `columns` (n, k) with mean 0. A constant becomes exactly 0, which its rounded mean alone would miss."""
    shifted = columns.astype(float) - columns[0]
    return shifted - shifted.mean(axis=0)


def standardize(columns: np.ndarray, min_scale: float = 0.0) -> np.ndarray:
    """Return `columns` (n, k) with mean 0 and variance 1, or all 0 if their standard deviation is up to `min_scale`."""
    centred = subtract_means(columns)
    scales = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    return centred / np.where(scales > min_scale, scales, np.inf)
