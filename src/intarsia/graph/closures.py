"""Pointing a copy's functions at the copy.

`deepcopy` shares functions, so a hook or patched `forward` closing over a model would use the original.
"""

import functools
import operator
import types
import weakref
from collections.abc import Sequence
from typing import Any

from intarsia.graph.reach import is_record

_CALLABLES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
    functools.partial,
    weakref.ref,
)


def rebind_functions(memo: dict[int, Any]) -> None:
    """`memo` is that of a finished `deepcopy`."""
    rebinder = _Rebinder(memo)
    # Under its own id, the memo keeps the originals alive.
    for copied in [value for key, value in memo.items() if key != id(memo)]:
        for holder in (copied, getattr(copied, "__dict__", None) if is_record(copied) else None):
            if isinstance(holder, dict | list) and holder:
                for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                    if isinstance(item, (*_CALLABLES, tuple)) and (new := rebinder.rebound(item)) is not item:
                        holder[key] = new


class _Rebinder:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._done: dict[int, tuple[Any, Any]] = {}

    def rebound(self, value: Any) -> Any:
        """The value itself, unless it refers to something that was copied."""
        value = self._memo.get(id(value), value)
        if id(value) not in self._done:
            # A function may close over itself.
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._rebuilt(value)
        return self._done[id(value)][1]

    def _changed(self, parts: Sequence[Any]) -> list[Any] | None:
        new = list(map(self.rebound, parts))
        return None if all(map(operator.is_, new, parts)) else new

    def _rebuilt(self, value: Any) -> Any:
        match value:
            case types.FunctionType():
                if parts := self._changed([value.__defaults__, value.__closure__, value.__kwdefaults__]):
                    code, scope = value.__code__, value.__globals__
                    function = types.FunctionType(code, scope, value.__name__, *parts[:2])
                    function.__kwdefaults__, function.__qualname__ = parts[2], value.__qualname__
                    vars(function).update(vars(value))
                    return function
            case types.CellType() if value != types.CellType():
                if parts := self._changed([value.cell_contents]):
                    return types.CellType(*parts)
            case types.MethodType():
                if parts := self._changed([value.__func__, value.__self__]):
                    return types.MethodType(*parts)
            case types.BuiltinMethodType() | types.MethodWrapperType() if id(value.__self__) in self._memo:
                return getattr(self._memo[id(value.__self__)], value.__name__)
            case functools.partial():
                if parts := self._changed([value.func, value.args, value.keywords]):
                    partial = type(value)(parts[0], *parts[1], **parts[2])
                    vars(partial).update(vars(value))
                    return partial
            case weakref.ref() if type(value) is weakref.ref and id(value()) in self._memo:
                return weakref.ref(self._memo[id(value())])
            case _ if type(value) in (tuple, list, set) and id(value) not in self._copies:
                if parts := self._changed(list(value)):
                    return type(value)(parts)
            case dict() if type(value) is dict and id(value) not in self._copies:
                if parts := self._changed([*value, *value.values()]):
                    return dict(zip(parts[: len(value)], parts[len(value) :], strict=True))
        return value

    @functools.cached_property
    def _copies(self) -> set[int]:
        """The copy's own lists and dicts, which are changed in place."""
        return {id(value) for value in self._memo.values() if isinstance(value, list | dict)}
