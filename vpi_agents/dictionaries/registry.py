"""Looks up the built-in dictionaries by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .base import Dictionary, Union
from .fourier import Fourier
from .rbf import RBF
from .tiles import Indicators, Tiles
from .wavelets import Wavelets

DICTIONARY_CLASSES: dict[str, Any] = {
    "rbf": RBF,
    "tiles": Tiles,
    "wavelets": Wavelets,
    "fourier": Fourier,
    "indicators": Indicators,
}
POLICY_NAMES = {"RbfPolicy": "rbf", "TilePolicy": "tiles", "WaveletPolicy": "wavelets"}


def make_dictionary(policy: str | Dictionary, settings: Mapping[str, Any] | None = None) -> Dictionary:
    """Return the dictionary for `policy`, with `settings` applied.

    policy: a `Dictionary`, or a name such as "RbfPolicy" or "rbf+tiles".
    settings: values of fields by name. Each built-in member takes those that it has.
    """
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in (settings or {}).items()}
    members: Any = policy.get_members() if isinstance(policy, Dictionary) else _parse_policy_name(policy)
    member_fields = [set(vars(member)) if type(member) in DICTIONARY_CLASSES.values() else set() for member in members]
    known_keys = sorted(set().union(*member_fields))
    if unknown_keys := sorted(set(settings) - set(known_keys)):
        raise ValueError(
            f"The dictionary has no setting {unknown_keys[0]!r}: remove it. It takes {', '.join(known_keys) or 'none'}."
        )
    overrides = [{key: settings[key] for key in settings.keys() & keys} for keys in member_fields]
    members = [
        replace(member, **changes) if changes else member for member, changes in zip(members, overrides, strict=True)
    ]
    return members[0] if len(members) == 1 else Union(tuple(members))


def _parse_policy_name(policy: str) -> list[Dictionary]:
    """Return a dictionary with default settings for each "+"-separated name in `policy`."""
    names = [POLICY_NAMES.get(name.strip(), name.strip().lower()) for name in str(policy).split("+")]
    if not set(names) <= set(DICTIONARY_CLASSES):
        raise ValueError(
            f'Unknown policy {policy!r}: these agents have dictionaries, not networks. Use "RbfPolicy", '
            f'"TilePolicy", "WaveletPolicy", a sum of {", ".join(DICTIONARY_CLASSES)} such as rbf+tiles, or a '
            "Dictionary."
        )
    return [DICTIONARY_CLASSES[name]() for name in names]


def get_dictionary_name(dictionary: Dictionary) -> str:
    """Return the name of `dictionary`, such as "rbf+tiles"."""
    return "+".join(type(member).__name__.lower() for member in dictionary.get_members())
