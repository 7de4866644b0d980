"""The Python state that a module's code reaches: attributes, containers, closures, globals and hooks."""

import contextlib
import contextvars
import functools
import inspect
import logging
import operator
import threading
import types
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from intarsia.graph.authorship import (
    CONSTRUCTORS,
    FRAMEWORKS,
    LIBRARIES,
    is_from_library,
    is_plain,
    is_users,
    library_names,
    package,
)
from intarsia.graph.mentions import computes_names, mentioned, operands, reads_in_bulk
from intarsia.graph.structure import CONSTANT_TYPES
from intarsia.graph.written import HOOKS, REGISTRIES, Written

ABSENT = object()
CONTAINERS = (dict, list, set, deque)
# A module's own fields that no forward pass depends on, or that only mirror its hooks.
_UNREAD = {*vars(nn.Module()), "_compiled_call_impl"} - {"training", *REGISTRIES, *HOOKS}
_RECORDS = (nn.Module, types.SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
# Python and PyTorch call these by themselves, as they do special methods.
_CALLED = ("forward", "train", "eval")
_METHODS = (types.FunctionType, staticmethod, classmethod)

Parts = Iterable[tuple[str, Any]]


@dataclass(frozen=True, eq=False)
class Variable:
    """A place outside any container, such as a closure's cell or a global."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


class Reach:
    """`values` has what `root` reaches, by paths such as `up.scaling['default']`, as it was when made.

    It leaves out the user's methods that no call can name, and with `named_only`, such data too.
    """

    def __init__(self, root: Any, named_only: bool = False) -> None:
        self.values: dict[str, Any] = {}
        self.parents: dict[str, str] = {}
        self._named_only = named_only
        self._containers: list[Any] = []
        self._objects: list[Any] = []
        self._variables: list[tuple[str, Variable, Any]] = []
        self._codes: set[types.CodeType] = set()
        self._names = set(_CALLED)
        self._reads_any_name = self._reads_any_data = False
        self._walk(root)
        self._filled = [container for container in self._containers if container]
        self.dicts = [container for container in self._filled if isinstance(container, dict)]
        self._lengths, self._items = list(map(len, self._containers)), list(self._all_items())
        self._types = list(map(type, self._objects))

    def is_intact(self) -> bool:
        """Whether each place still holds the very same object. The loops run in C, as each call asks this."""
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, self._all_items(), self._items))
            and list(map(type, self._objects)) == self._types
            and all(variable.read() is value for _, variable, value in self._variables)
        )

    @property
    def size(self) -> int:
        """How many items `is_intact` compares."""
        return len(self._items)

    def written(self, runs_root: bool = True) -> Written:
        return Written(self.values, self.parents, self._codes, runs_root)

    def restorer(self, written: Written) -> Callable[[], None]:
        """A function that gives each of these places back what it holds now."""
        owners = {id(vars(owner)): owner for owner in self._objects if hasattr(owner, "__dict__")}
        contents = [
            (container, _contents(container))
            for container in self._containers
            if id(container) not in owners and written.has(container)
        ]
        fields = [(owner, dict(vars(owner))) for owner in owners.values()]
        variables = [(place, value) for path, place, value in self._variables if written.has_variable(path)]

        def restore() -> None:
            for container, items in contents:
                now = _contents(container)
                if len(now) != len(items) or not all(map(operator.is_, now, items)):
                    _refill(container, items)
            for owner, before in fields:
                current = vars(owner)
                for name in before | current:
                    old = before.get(name, ABSENT)
                    if current.get(name, ABSENT) is not old and written.has_field(owner, name):
                        if old is ABSENT:
                            del current[name]
                        else:
                            current[name] = old
            for instance, kind in zip(self._objects, self._types, strict=True):
                if type(instance) is not kind and written.has_field(instance, "__class__"):
                    instance.__class__ = kind
            for variable, value in variables:
                if variable.write and variable.read() is not value:
                    variable.write(value)

        return restore

    def _all_items(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._filled), chain.from_iterable(map(dict.values, self.dicts)))

    def _walk(self, root: Any) -> None:
        hooks = [(f"<global{name}>", getattr(torch_modules, f"_global{name}")) for name in HOOKS]
        waiting, seen = deque(("", *start) for start in [("", root), *hooks]), set[int]()
        unnamed: list[tuple[str, str, Any]] = []
        while waiting:
            parent, step, value = waiting.popleft()
            path = (parent + step).lstrip(".")
            if isinstance(value, Variable):
                self._variables.append((path, value, value := value.read()))
            self.values[path], self.parents[path] = value, parent
            is_inherited = step.startswith((".__class__", ".__bases__"))
            if isinstance(value, type) and not is_inherited and is_users(value):
                self._names.update(CONSTRUCTORS)
            if not isinstance(value, CONSTANT_TYPES) and id(value) not in seen:
                seen.add(id(value))
                self._learn_names(value)
                for step, part in chain(self._parts(value, path.endswith(HOOKS)), self._attributes(value)):
                    (unnamed if self._needs_naming(value, step, part) else waiting).append((path, step, part))
            if not waiting:
                waiting += [place for place in unnamed if self._is_named(*place[1:])]
                unnamed = [place for place in unnamed if not self._is_named(*place[1:])]

    def _is_named(self, step: str, part: Any) -> bool:
        if (name := step[1:]) in self._names:
            return True
        if isinstance(part, Variable) and isinstance(part.read(), _METHODS):
            return self._reads_any_name and name not in CONSTRUCTORS
        return self._reads_any_name or self._reads_any_data

    def _needs_naming(self, owner: Any, step: str, part: Any) -> bool:
        if isinstance(owner, type):
            name = step[1:]
            return name in CONSTRUCTORS or (not name.startswith("__") and is_plain(owner))
        if not (self._named_only and is_record(owner) and is_plain(type(owner))):
            return False
        is_cheap = isinstance(part, (*CONSTANT_TYPES, nn.Module, torch.Tensor))
        return not is_cheap and step[1:] not in (*HOOKS, "__class__")

    def _learn_names(self, value: Any) -> None:
        # A library's functions aren't followed, and may read anything of what they are given.
        self._reads_any_data |= isinstance(value, types.ModuleType) or is_from_library(value)
        if isinstance(value, type):
            self._names |= library_names(value)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._reads_any_name = True
        elif isinstance(value, types.FunctionType):
            code, scope = value.__code__, value.__globals__
            self._names |= mentioned(code)
            if package(scope.get("__name__")) not in FRAMEWORKS:
                self._codes.add(code)
                self._reads_any_name |= computes_names(code)
                self._reads_any_data |= reads_in_bulk(code) or any(
                    is_from_library(scope.get(name)) for name in operands(code, "_GLOBAL")
                )

    def _parts(self, value: Any, are_hooks: bool) -> Parts:
        if isinstance(value, CONTAINERS):
            self._containers.append(value)
        match value:
            case dict() if not are_hooks:
                return [(f"[{label(key)}]", item) for key, item in list(value.items())]
            case dict() | list() | tuple() | deque():
                # A hook's key is a count of all the hooks in the process, so its position names it.
                items = value.values() if isinstance(value, dict) else value
                return [(f"[{index}]", item) for index, item in enumerate(list(items))]
            case set() | frozenset():
                return [(f"{{{label(item)}}}", item) for item in list(value)]
            case types.FunctionType():
                return _function_parts(value)
            case types.MethodType():
                return [(".__self__", value.__self__), (".__func__", value.__func__)]
            case types.BuiltinMethodType() | types.MethodWrapperType():
                return [(".__self__", value.__self__)]
            case functools.partial():
                return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
            case staticmethod() | classmethod():
                return [(".__func__", value.__func__)]
            case property():
                return [(".fget", value.fget), (".fset", value.fset)]
            case functools.cached_property() | functools.partialmethod() | functools.singledispatchmethod():
                return [(".func", value.func)]
            case functools._lru_cache_wrapper():
                return [(".__wrapped__", value.__wrapped__)]
            case weakref.ref():
                return [("()", value())]
            case contextvars.ContextVar():
                return [(".get()", Variable(functools.partial(value.get, ABSENT)))]
            case threading.local():
                return [(".__dict__", Variable(functools.partial(vars, value)))]
            case type() if is_users(value):
                return _class_parts(value)
        return []

    def _attributes(self, value: Any) -> Parts:
        if not is_record(value):
            return []
        self._objects.append(value)
        fields = getattr(value, "__dict__", {})
        self._containers.append(fields)
        if isinstance(value, nn.Module):
            self._containers += [fields[name] for name in REGISTRIES]
            named = chain(fields.items(), *(fields[name].items() for name in REGISTRIES))
            fields = {name: item for name, item in named if name not in _UNREAD and name not in REGISTRIES}
        kind: type = type(value)
        slots = {name: _attribute(value, name) for name in _slots(kind)}
        parts = [(f".{name}", item) for name, item in (fields | slots).items()]
        return [*parts, (".__class__", kind)]


@contextlib.contextmanager
def preserved(root: Any, runs_root: bool = True) -> Iterator[Reach]:
    """Undo what the block does to all that `root` reaches, short of writes to a parameter's memory.

    Without `runs_root`, the block runs only copies, whose code may still refer to what `root` reaches.
    """
    reach = Reach(root, named_only=True)
    written = reach.written(runs_root)
    restore = reach.restorer(written)
    distinct = {id(value): value for value in reach.values.values() if written.has(value)}.values()
    arrays = [(x, x.copy()) for x in distinct if type(x) is np.ndarray and x.flags.writeable]
    tensors = [
        (x, x.data, x.requires_grad, None if isinstance(x, nn.Parameter) else x.data.clone())
        for x in filter(is_plain_tensor, distinct)
    ]
    try:
        yield reach
    finally:
        restore()
        for array, values in arrays:
            array[...] = values
        for tensor, data, requires_grad, saved in tensors:
            with torch.inference_mode(tensor.is_inference()):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad = requires_grad
                if saved is not None and not ((data == saved) | (data.isnan() & saved.isnan())).all():
                    data.copy_(saved)


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def is_record(value: Any) -> bool:
    """Whether the value's attributes are followed."""
    kind: type = type(value)
    return _is_record_type(kind)


def label(key: Any) -> str:
    """A key's name in a path."""
    if isinstance(key, tuple):
        return f"({', '.join(map(label, key))})"
    is_literal = isinstance(key, (*CONSTANT_TYPES, Enum, torch.dtype, torch.device))
    return repr(key) if is_literal else f"<{type(key).__name__} {id(key)}>"


@functools.lru_cache(1024)
def _is_record_type(kind: type) -> bool:
    if issubclass(kind, (torch.Tensor, type, Enum, logging.Logger, types.ModuleType, threading.local)):
        return False
    is_hook = kind.__module__.startswith("torch.nn.utils.")
    return issubclass(kind, _RECORDS) or is_hook or package(kind.__module__) not in FRAMEWORKS


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = chain.from_iterable(vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _class_parts(kind: type) -> Parts:
    names = [
        name
        for name, member in list(vars(kind).items())
        if name == "__call__" or inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
    ]
    bases = [(f".__bases__[{index}]", base) for index, base in enumerate(kind.__bases__)]
    return [*((f".{name}", _entry(kind, name)) for name in names), *bases]


def _function_parts(function: types.FunctionType) -> Parts:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    parts: list[tuple[str, Any]] = [(f".{name}", _attribute(cell, "cell_contents")) for name, cell in cells]
    parts += [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
    scope = function.__globals__
    if package(scope.get("__name__")) in FRAMEWORKS:
        return parts
    code = function.__code__
    in_library = code.co_filename.startswith(LIBRARIES)
    for name in filter(scope.__contains__, operands(code, "_GLOBAL")):
        value = scope[name]
        if isinstance(value, types.ModuleType):
            if is_users(value):
                used = filter(vars(value).__contains__, operands(code, ("_ATTR", "_METHOD")))
                parts += [(f".<global {name}.{inner}>", _entry(value, inner)) for inner in used]
        # Following a library's own functions would lead through all of it.
        elif not (in_library and callable(value)):
            read = functools.partial(scope.get, name, ABSENT)
            parts.append((f".<global {name}>", Variable(read, functools.partial(scope.__setitem__, name))))
    return parts


def _entry(owner: Any, name: str) -> Variable:
    return Variable(functools.partial(vars(owner).get, name, ABSENT), functools.partial(setattr, owner, name))


def _attribute(owner: Any, name: str) -> Variable:
    def read() -> Any:
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # An empty slot, or an empty cell.
            return ABSENT

    def write(value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(owner, name)
        else:
            object.__setattr__(owner, name, value)

    return Variable(read, write)


def _contents(container: Any) -> list[Any]:
    return list(chain.from_iterable(list(container.items())) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(contents[::2], contents[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
