"""The learners' settings and presets. `help()` of the agents and docs/settings.md show the `doc` of each field."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..dictionaries.features import get_function_name
from ..policy.links import UserLink
from ..validation import Settings, make_setting

LINK_NAMES = ("sigmoid", "residual")

# Disables the extensions that neither paper has.
_NO_EXTENSIONS = {"trace_decay": 0.0, "learn_relevance": False, "trend": False}
# Fitted Q-iteration, as in the VPI paper.
_FITTED_Q_ITERATION = _NO_EXTENSIONS | {"effects": False, "iterations": 30, "max_atoms": 110}


@dataclass(frozen=True)
class FitSettings(Settings):
    """The settings that both learners have. `presets` maps the name of each preset to the settings that it changes."""

    gamma: float = make_setting(0.99, 0, 1, doc="Discount factor. 1 is rejected, since values would be unbounded.")
    iterations: int = make_setting(3, 1, 10_000, doc="Policy improvement steps in one fit.")
    trace_decay: float = make_setting(0.85, 0, 1, doc="The lambda of the lambda-returns along stored episodes.")
    learned_atoms: bool = make_setting(
        True, doc="Use the model-based advantage. If False, the dictionary's atoms fit the whole advantage."
    )
    learn_relevance: bool = make_setting(True, doc="Screen the observation features, and weight them by relevance.")
    trend: bool = make_setting(True, doc="Add linear, quadratic and sigmoid atoms to the built-in dictionaries.")
    memory: bool = make_setting(
        False, doc="Add history features: lags and moving averages of observations and actions."
    )
    ridge: float = make_setting(0.03, doc="Ridge coefficient of the value function's regression.")
    action_ridge: float = make_setting(
        9.0, doc="Ridge coefficient of the residual advantage, which the model-based advantage leaves unexplained."
    )
    penalty: float = make_setting(
        0.05, doc="Pursuit stops when no atom removes the fraction `penalty` * ln(n) / n of the residual error."
    )
    max_atoms: int = make_setting(
        240, 1, 5000, doc="Maximum number of atoms that one pursuit selects at 2,000 transitions."
    )
    max_rows: int = make_setting(
        20_000,
        1,
        doc="Maximum number of transitions in one fit. Beyond it, contiguous blocks are sampled; online, half are the "
        "most recent. Rare outcomes are always included, and a tabular fit uses all transitions.",
    )
    exploration_noise: float = make_setting(
        0.8,
        0,
        10,
        doc="Maximum standard deviation of the action noise that replaces epsilon-greedy exploration for a Box, as a "
        "fraction of half the action range. At 0, only the first `learning_starts` steps and the exploration policy "
        "explore.",
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma == 1:
            raise ValueError("gamma is 1, so values have no bound to be truncated at: use less, such as 0.999.")


@dataclass(frozen=True)
class VPISettings(FitSettings):
    """The settings of `VPILearner`."""

    effects: bool = make_setting(
        True,
        doc="Fit a model of the action effects. False, as in both presets, runs the paper's algorithm, which "
        "`selection` and `links` require.",
    )
    selection: str = make_setting(
        "penalty",
        choices=("penalty", "validation", "all"),
        doc="Model selection along the pursuit path: `penalty` (error + `penalty` * minimum error * atoms * ln(n) / "
        "n), `validation` (on a held-out fifth of the transitions) or `all` (keep every atom).",
    )
    links: tuple[str | Callable, ...] = make_setting(
        (), doc="Link functions: any of `sigmoid`, `residual` and your own functions of Q-values."
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": _FITTED_Q_ITERATION | {"action_ridge": 0.0, "penalty": 1.0, "links": LINK_NAMES},
        "fqi": _FITTED_Q_ITERATION | {"action_ridge": 0.01, "selection": "all", "learned_atoms": False},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        links: list[Any] = (
            [self.links] if isinstance(self.links, str) or callable(self.links) else list(self.links or ())
        )
        for index, link in enumerate(links):
            if callable(link) and not isinstance(link, UserLink):
                links[index] = UserLink(link, get_function_name(link))
            elif not callable(link) and link not in LINK_NAMES:
                raise ValueError(
                    f"Unknown link {link!r} in links: use {', '.join(LINK_NAMES)} or a function of Q-values."
                )
        object.__setattr__(self, "links", tuple(links))
        if self.effects and (links or self.selection != "penalty"):
            name = "links" if links else "selection"
            raise ValueError(
                f"{name}={getattr(self, name)!r} belongs to the paper's algorithm, but effects=True: "
                f'add preset="paper", or omit {name}.'
            )


@dataclass(frozen=True)
class ODDSSettings(FitSettings):
    """The settings of `ODDSLearner`."""

    damping: float = make_setting(
        0.25, doc="Weight of the proximal term that ties each TD solution to the current values."
    )
    denoiser: str = make_setting(
        "span",
        choices=("span", "paper", "none"),
        doc="The denoising matrix: `span` (in the span of the features), `paper` (from A alone) or `none` (DS-TD).",
    )
    radius: float = make_setting(1.0, 1e-6, doc="Maximum column norm of the denoising matrix.")
    instrument_ridge: float = make_setting(1e-6, doc="Relative ridge coefficient of the projection onto the features.")
    bound_factor: float = make_setting(
        0.01,
        doc="The Dantzig selector's bound is the first on its path below `bound_factor` times the root mean square of "
        "the residual.",
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": _NO_EXTENSIONS | {"denoiser": "paper"},
        "ds-td": {"denoiser": "none"},
    }
