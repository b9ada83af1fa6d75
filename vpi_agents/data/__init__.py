"""Transitions, the replay buffer, the flattening of observations, and the file format."""

from .archive import FileFormatError
from .buffer import ReplayBuffer
from .spaces import ObservationCoder
from .transitions import Transitions

__all__ = ["FileFormatError", "ObservationCoder", "ReplayBuffer", "Transitions"]
