"""Dictionaries: families of basis functions (atoms) of the state."""

from .base import Atoms, Dictionary, Sample, Union
from .features import Features
from .fourier import Fourier
from .rbf import RBF
from .tiles import Indicators, Tiles
from .wavelets import Wavelets

__all__ = ["RBF", "Atoms", "Dictionary", "Features", "Fourier", "Indicators", "Sample", "Tiles", "Union", "Wavelets"]
