"""An action set for each type of action space."""

import math

from gymnasium import spaces

from .base import ActionSet
from .continuous import ContinuousActions
from .discrete import CategoricalSpace, DiscreteActions, FactoredActions

__all__ = ["ActionSet", "ContinuousActions", "DiscreteActions", "FactoredActions", "make_action_set"]


def make_action_set(space: spaces.Space) -> ActionSet:
    """Return the `ActionSet` for `space`. Raise ValueError if the space is unsupported."""
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    if isinstance(space, CategoricalSpace):
        return DiscreteActions(space) if math.prod(space.shape or ()) == 1 else FactoredActions(space)
    raise ValueError(
        f"action_space is {space}, which is unsupported: convert it to a Box, a Discrete, a MultiDiscrete or a "
        "MultiBinary in an ActionWrapper."
    )
