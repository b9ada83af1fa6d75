"""Sparse batch reinforcement learning for Gymnasium, with the Stable-Baselines3 interface.

Names resolve on first use, so that importing the package loads neither torch nor SB3.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents import ODDSTD, VPI, ExplainCallback
    from .data import Transitions
    from .experiments.comparison import compare
    from .learners.odds_td import evaluate_values
    from .offline.ope.api import NotCoveredError, estimate_value
    from .policy.policy import Policy

__version__ = "0.5.0"
__all__ = [
    "ODDSTD",
    "VPI",
    "ExplainCallback",
    "NotCoveredError",
    "Policy",
    "Transitions",
    "compare",
    "estimate_value",
    "evaluate_values",
]

_MODULE_BY_NAME = {
    "ODDSTD": "agents",
    "VPI": "agents",
    "ExplainCallback": "agents",
    "Policy": "policy.policy",
    "Transitions": "data",
    "compare": "experiments.comparison",
    "NotCoveredError": "offline.ope.api",
    "estimate_value": "offline.ope.api",
    "evaluate_values": "learners.odds_td",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
