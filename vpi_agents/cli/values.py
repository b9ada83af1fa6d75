"""Parses the values of command-line options."""

import argparse
import ast
import math
from collections.abc import Container
from contextlib import suppress
from typing import Any

MAX_CLI_SEED = 2**31 - 1


def parse_positive_integer(text: str) -> int:
    """Parse `text` as an integer of at least 1. Forms such as 1e5 and 100_000 are accepted."""
    return _parse_integer(text, 1, math.inf)


def parse_seed(text: str) -> int:
    """Parse `text` as an integer from 0 to MAX_CLI_SEED."""
    return _parse_integer(text, 0, MAX_CLI_SEED)


def _parse_integer(text: str, minimum: int, maximum: float) -> int:
    with suppress(ValueError):
        if (number := float(text)).is_integer() and minimum <= number <= maximum:
            return int(number)
    raise argparse.ArgumentTypeError(
        f"{text} is not an integer from {minimum} {f'to {maximum}' if math.isfinite(maximum) else 'up'}"
    )


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse `text` as NAME=VALUE, and return both parts.

    VALUE is a Python literal, true or false, a string, or a comma-separated list of strings.
    """
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name.strip().replace("-", "_"), _parse_value(value.strip())


def parse_observation(texts: list[str], feature_names: list[str]) -> list[str]:
    """Return a string for each of `feature_names`, from `texts` that are either all positional or all NAME=VALUE.

    The policy's observation encoder converts the strings to numbers.
    """
    values = texts
    if all("=" in text for text in texts):
        value_by_name = dict(text.rsplit("=", 1) for text in texts)
        values = [value_by_name[name] for name in feature_names if name in value_by_name]
    if len(values) != len(feature_names):
        raise ValueError(
            f"--observation is {' '.join(texts)}, but it needs one value for each of {', '.join(feature_names[:20])}."
        )
    return values


def parse_variant(text: str, algorithms: Container[str]) -> tuple[str, dict[str, Any]]:
    """Parse `text` as ALGO:NAME=VALUE:NAME=VALUE, and return the algorithm and its settings.

    Text that has no settings and does not start with one of `algorithms` is a path or a `module:function`, and is
    returned unchanged with empty settings.
    """
    algo, *settings = text.split(":")
    if algo not in algorithms and "=" not in "".join(settings):
        return text, {}
    try:
        return algo, dict(map(parse_setting, settings))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"In --algo {text}, {error}, as in vpi:policy=tiles.") from error


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        if "," in text or "[" in text:
            return [item.strip() for item in text.strip("[]").split(",")]
        return text
