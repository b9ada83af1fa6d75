"""Reads a table with one step per row. An ambiguity that can change the result is resolved by the data, or raises."""

from .options import TableOptions
from .reading import read_inputs, read_table

__all__ = ["TableOptions", "read_inputs", "read_table"]
