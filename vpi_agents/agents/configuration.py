"""The training loop's settings, and the `Configuration` that holds all settings of an agent."""

import difflib
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..dictionaries import Dictionary
from ..dictionaries.registry import DICTIONARY_CLASSES, get_dictionary_name, make_dictionary
from ..learners import Learner
from ..learners.settings import FitSettings
from ..validation import Settings, make_setting

# SB3's arguments for training a neural network, which these agents reject.
NETWORK_KEYWORDS = frozenset(
    [
        "learning_rate",
        "batch_size",
        "net_arch",
        "tau",
        "target_update_interval",
        "train_freq",
        "gradient_steps",
        "max_grad_norm",
        "exploration_fraction",
        "optimize_memory_usage",
        "replay_buffer_class",
        "replay_buffer_kwargs",
        "n_steps",
        "n_epochs",
        "gae_lambda",
        "clip_range",
        "clip_range_vf",
        "ent_coef",
        "vf_coef",
        "normalize_advantage",
        "target_kl",
        "use_sde",
        "sde_sample_freq",
        "activation_fn",
        "optimizer_class",
        "optimizer_kwargs",
        "features_extractor_class",
        "features_extractor_kwargs",
        "ortho_init",
        "target_entropy",
        "policy_delay",
        "action_noise",
    ]
)
DICTIONARY_KEYWORDS = frozenset(
    field.name for dictionary_type in DICTIONARY_CLASSES.values() for field in fields(dictionary_type)
)


@dataclass(frozen=True)
class LoopSettings(Settings):
    """The settings of data collection and of the fit schedule."""

    buffer_size: int = make_setting(
        1_000_000, 1, doc="Capacity of the replay buffer, in transitions. Memory is allocated as they arrive."
    )
    learning_starts: int = make_setting(249, doc="Warm-up steps with random actions before the first fit.")
    fit_growth: float = make_setting(
        0.1,
        0,
        100,
        doc="Steps between fits, as a fraction of the transitions that a fit uses. The minimum interval is 80 steps.",
    )
    exploration_initial_eps: float = make_setting(
        0.12, 0, 1, doc="Initial epsilon: the probability of starting a repeated random action."
    )
    exploration_final_eps: float = make_setting(0.02, 0, 1, doc="The value toward which epsilon decays.")
    exploration_fade: int = make_setting(
        1000, 1, doc="Steps at the initial epsilon, after which it decays as 1 / steps."
    )
    max_repeat: int = make_setting(
        3, 1, doc="Maximum duration of a repeated random action after the warm-up, in steps."
    )
    use_masking: bool = make_setting(True, doc="Read the env's action masks.")


@dataclass(frozen=True)
class Configuration:
    """All settings of an agent: those of the training loop, of the learner and of the dictionary."""

    learner_type: type[Learner]
    preset: str | None
    loop: LoopSettings
    learner: FitSettings
    dictionary: Dictionary

    @classmethod
    def from_keywords(
        cls,
        learner_type: type[Learner],
        policy: str | Dictionary,
        preset: str | None,
        keywords: Mapping[str, Any],
        policy_kwargs: Mapping[str, Any],
    ) -> Configuration:
        """Return the configuration for a `learner_type` from the arguments of `BatchAgent`.

        policy, policy_kwargs: the dictionary or its name, and its settings.
        keywords: settings by name, which override those of `preset`.
        """
        _reject_network_keywords({*keywords, *policy_kwargs})
        presets = learner_type.settings_type.presets
        if preset is not None and preset not in presets:
            raise ValueError(f"Unknown preset {preset!r}: use {' or '.join(presets)}, or omit it.")
        learner_settings = learner_type.settings_type(**presets.get(preset or "", {}))
        dictionary = make_dictionary(policy, policy_kwargs)
        return cls(learner_type, preset, LoopSettings(), learner_settings, dictionary).replace_settings(keywords)

    def replace_settings(self, keywords: Mapping[str, Any]) -> Configuration:
        """Return a validated copy in which each setting named in `keywords` has its new value."""
        _reject_network_keywords(set(keywords))
        valid_names = [*self.get_settings(), *sorted(DICTIONARY_KEYWORDS)]
        for name in keywords:
            if name not in valid_names:
                matches = difflib.get_close_matches(name, [*valid_names, "preset"], n=1)
                hint = f"did you mean {matches[0]}?" if matches else f"use one of {', '.join(valid_names)}."
                raise ValueError(f"Unknown setting {name!r}: {hint}")

        updated = replace(
            self,
            loop=replace(self.loop, **_select_keywords(keywords, self.loop.get_names())),
            learner=replace(self.learner, **_select_keywords(keywords, self.learner.get_names())),
            dictionary=make_dictionary(self.dictionary, _select_keywords(keywords, DICTIONARY_KEYWORDS)),
        )
        if updated.learner.memory and not all(part.is_builtin for part in updated.dictionary.get_members()):
            raise ValueError(
                "memory=True adds history features, which a custom dictionary does not accept: "
                "use a built-in one, or set memory=False."
            )
        updated.get_user_functions()  # raises on a name collision, which must be reported before training
        return updated

    def get_settings(self) -> dict[str, Any]:
        """Return every setting of the loop and of the learner, by name."""
        return self.loop.as_dict() | self.learner.as_dict()

    def describe(self) -> dict[str, Any]:
        """Return the dictionary's name, the preset and every setting. A dictionary's keys start with its class name."""
        description = {"policy": get_dictionary_name(self.dictionary), "preset": self.preset, **self.get_settings()}
        for part in self.dictionary.get_members():
            description |= {f"{type(part).__name__.lower()}.{key}": value for key, value in vars(part).items()}
        return description

    def get_user_functions(self) -> dict[str, Any]:
        """Return the user's feature and link functions, by the names that they have in a model file."""
        owners: tuple[Any, ...] = (*self.dictionary.get_members(), *self.get_settings().get("links", ()))
        functions: dict[str, Any] = {}
        for owner in owners:
            if hasattr(owner, "function") and functions.setdefault(owner.name, owner.function) != owner.function:
                raise ValueError(f"Two different functions are both called {owner.name!r}: give each its own name.")
        return functions


def _select_keywords(keywords: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names}


def _reject_network_keywords(names: set[str]) -> None:
    if rejected := sorted(NETWORK_KEYWORDS & names):
        raise ValueError(f"Remove {', '.join(rejected)}: these agents fit in batches, and have no network to train.")
