"""Validation of numeric arguments, and a base class for frozen groups of validated settings."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any


def make_setting(
    default: Any, low: float = 0, high: float = math.inf, *, choices: tuple[str, ...] = (), doc: str | None = None
) -> Any:
    """Return a dataclass field of a `Settings` class, with the value `default`.

    low, high: the inclusive bounds of an int or float field.
    choices: the valid values of a str field.
    doc: the meaning of the setting, which `help()` of the agents and docs/settings.md show.
    """
    return field(default=default, doc=doc, metadata={"low": low, "high": high, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """Validates each field against its type and its `make_setting` constraints, and converts numbers to that type."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if item.type is bool and value not in (True, False):
                raise ValueError(f"{item.name} is {value!r}: use true or false.")
            if item.type is str and value not in item.metadata["choices"]:
                raise ValueError(f"{item.name} is {value!r}: use one of {', '.join(item.metadata['choices'])}.")
            for number_type in (int, float):
                if item.type is number_type or (item.type == number_type | None and value is not None):
                    number = validate_number(item.name, value, number_type, item.metadata["low"], item.metadata["high"])
                    object.__setattr__(self, item.name, number)

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the names of the settings, in declaration order."""
        return [item.name for item in fields(cls)]

    def as_dict(self) -> dict[str, Any]:
        """Return the value of each setting by name, without copying the values."""
        return {name: getattr(self, name) for name in self.get_names()}


def validate_number(name: str, value: Any, number_type: Any, low: float, high: float) -> Any:
    """Return `value` converted to `number_type`, which is int or float.

    Raises a `ValueError` that names the parameter `name` unless `value` is finite and in the interval [`low`, `high`].
    """
    try:
        parsed = float(value) if isinstance(value, str | Real) else math.nan  # YAML parses 1e-3 as a string
    except ValueError:
        parsed = math.nan
    if not (math.isfinite(parsed) and low <= parsed <= high and number_type(parsed) == parsed):
        type_name = "an integer" if number_type is int else "a number"
        upper_bound = f"to {high:,.10g}" if math.isfinite(high) else "up"
        raise ValueError(f"{name} is {value!r}: use {type_name} from {low:g} {upper_bound}.")
    return number_type(parsed)
