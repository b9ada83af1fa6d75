"""Generates the parameter reference that `help()` shows for each agent."""

import inspect
import re
import textwrap
from annotationlib import Format
from dataclasses import fields

from ..validation import Settings
from .base import BatchAgent
from .configuration import LoopSettings

ARGUMENT_PATTERN = re.compile(r"^(\w+): (.*(?:\n {4}.*)*)", re.MULTILINE)  # `name: meaning`, with continuation lines


def add_parameter_docs[Agent: BatchAgent](agent_type: type[Agent]) -> type[Agent]:
    """Append every constructor argument and every setting to the docstring of `agent_type`, and return that class.

    An argument's meaning comes from the docstring of `BatchAgent`, and a setting's from the `doc` of its field.
    """
    parameters = inspect.signature(agent_type, annotation_format=Format.STRING).parameters
    sections = {
        "Arguments": [
            _format_entry(name, parameters[name].annotation, parameters[name].default, meaning)
            for name, meaning in ARGUMENT_PATTERN.findall(BatchAgent.__doc__ or "")
        ],
        "Loop settings": _format_settings(LoopSettings),
        "Learner settings": _format_settings(agent_type.learner_type.settings_type),
    }
    agent_type.__doc__ = (agent_type.__doc__ or "") + "".join(
        f"\n{title}\n{'-' * len(title)}\n{''.join(entries)}" for title, entries in sections.items()
    )
    return agent_type


def format_type(annotation: object) -> str:
    """Return the type `annotation` as it is written in source code."""
    return inspect.formatannotation(annotation).replace("collections.abc.", "")


def _format_settings(settings_type: type[Settings]) -> list[str]:
    return [
        _format_entry(item.name, format_type(item.type), item.default, item.doc or "") for item in fields(settings_type)
    ]


def _format_entry(name: str, type_name: str, default: object, meaning: str) -> str:
    default_text = "" if default is inspect.Parameter.empty else f", default={default!r}"
    body = textwrap.fill(" ".join(meaning.split()), width=100, break_on_hyphens=False)
    return f"{name} : {type_name}{default_text}\n{textwrap.indent(body, '    ')}\n"
