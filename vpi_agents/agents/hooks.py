"""Observes calls of an object's methods through `sys.monitoring`, which modifies neither the object nor its class.

A wrapper cannot do this, since other code may hold a reference to the object inside it.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import CodeType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

ON_CALL = sys.monitoring.events.PY_START
ON_RETURN = sys.monitoring.events.PY_RETURN
TOOL_IDS = (4, 3, 5, 2, 1, 0)  # in order of preference; Python reserves neither 3 nor 4

Listener = Callable[[Mapping[str, Any], Any], None]

# By the id of the instance, the id of the code object and the event. Only its hooks keep each set alive.
_HOOKS: WeakValueDictionary[tuple[int, int, int], WeakSet[MethodHook]] = WeakValueDictionary()


class MethodHook:
    """While referenced, calls `listener(local_variables, return_value)` at each `event` of a method of `instance`.

    is_active: False if the method does not exist or is not written in Python.
    """

    def __init__(self, instance: Any, method_name: str, event: int, listener: Listener) -> None:
        self.listener = listener
        self._arguments = instance, method_name, event, listener
        method: Any = getattr(type(instance), method_name, None)
        code: Any = getattr(inspect.unwrap(method), "__code__", None)
        self.is_active = inspect.iscode(code)
        if self.is_active:
            self._hook_set = _HOOKS.setdefault((id(instance), id(code), event), WeakSet())
            self._hook_set.add(self)
            tool_id = _register_tool()
            sys.monitoring.set_local_events(tool_id, code, sys.monitoring.get_local_events(tool_id, code) | event)

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a deep copy of this hook observe the copy of the instance."""
        return type(self), self._arguments


@cache
def _register_tool() -> int:
    tool_id = next((tool_id for tool_id in TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), TOOL_IDS[0])
    sys.monitoring.use_tool_id(tool_id, "vpi_agents")
    for event in (ON_CALL, ON_RETURN):
        sys.monitoring.register_callback(tool_id, event, partial(_dispatch_event, event))
    return tool_id


def _dispatch_event(event: int, code: CodeType, _offset: int, return_value: Any = None) -> None:
    local_variables = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
    first_argument = local_variables.get(code.co_varnames[0])
    instance = first_argument if code.co_argcount else next(iter(first_argument or ()), None)  # a decorator's *args
    for hook in _HOOKS.get((id(instance), id(code), event), ()):
        hook.listener(local_variables, return_value)
