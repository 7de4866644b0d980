"""How a model is called, and which calls a captured graph stands for."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from intarsia.errors import CaptureError, InputError, NotCoveredError, suggest
from intarsia.graph.structure import CONSTANT_TYPES, Tree, flatten, unflatten

Call = dict[str, Any]
"""A call's arguments by name. Those that `*args` collects are named by their position."""

USUAL_FILLS = {"attention_mask": 1, "token_type_ids": 0}
"""What leaving out a tokenizer's optional outputs usually means."""


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"]
    required: bool


@dataclass(frozen=True)
class Signature:
    """`arguments` are those that the graph was captured with.

    Passing a value from `defaults` is the same as passing nothing. A tensor named in `fills` may be left
    out, and is then filled with that number in the shape of the first input. With `any_order`, the
    order of keys in a dict or in `**kwargs` doesn't matter.
    """

    parameters: tuple[Parameter, ...]
    defaults: Mapping[str, Any]
    arguments: Mapping[str, Tree] = field(default_factory=dict)
    fills: Mapping[str, int] = field(default_factory=dict)
    any_order: bool = True

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Signature":
        found = inspect.signature(model.forward).parameters.values()
        parameters = tuple(
            Parameter(p.name, p.kind.name, p.default is p.empty and "VAR" not in p.kind.name)  # type: ignore[arg-type]
            for p in found
        )
        return cls(parameters, {p.name: p.default for p in found if isinstance(p.default, CONSTANT_TYPES)})

    @cached_property
    def labels(self) -> list[str]:
        """The name of each input tensor, in the graph's order."""
        return [path for name, tree in self.arguments.items() for path in tree.paths(name)]

    def accepts(self, keyword: str) -> bool:
        return any(p.name == keyword or p.kind == "VAR_KEYWORD" for p in self.parameters)

    def name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Name a call's arguments, as Python would."""
        names = self.positional_names
        if len(args) > len(names) and not any(p.kind == "VAR_POSITIONAL" for p in self.parameters):
            raise InputError(f"The model takes {len(names)} positional arguments, but got {len(args)}.")
        call = {names[index] if index < len(names) else str(index): arg for index, arg in enumerate(args)}
        for keyword, value in kwargs.items():
            if keyword in call:
                raise InputError(f"The argument {keyword!r} was given twice, by position and by name.")
            if keyword not in self.arguments and not self.accepts(keyword):
                known = (parameter.name for parameter in self.parameters)
                raise InputError(f"The model has no argument {keyword!r}. {suggest(keyword, known)}")
            call[keyword] = value
        if missing := [p.name for p in self.parameters if p.required and p.name not in call]:
            raise InputError(f"The model needs the argument {missing[0]!r}, which was not given.")
        return call

    def in_order(self, call: Call) -> list[tuple[str, Any]]:
        order = {parameter.name: index for index, parameter in enumerate(self.parameters)}
        return sorted(call.items(), key=lambda item: order.get(item[0], len(order)))

    def unname(self, call: Call) -> tuple[list[Any], Call]:
        """Positional and keyword arguments for the model. Hooks see the leading ones by position."""
        keywords, args = dict(call), []
        starred = [key for key in call if key.isdigit()]
        # A decorator may fill in an option by name.
        either_way = (p for p in self.parameters if p.kind == "POSITIONAL_OR_KEYWORD")
        options = set() if starred else {p.name for p in either_way if not p.required}
        for name in (*self.positional_names, *starred):
            if name not in keywords or (name in options and isinstance(keywords[name], bool | None)):
                break
            args.append(keywords.pop(name))
        return args, keywords

    def is_default(self, name: str, value: Any) -> bool:
        if value is None and all(parameter.name != name for parameter in self.parameters):
            return not name.isdigit()
        default = self.defaults.get(name)
        return name in self.defaults and type(value) is type(default) and value == default

    def flatten(self, call: Call) -> list[torch.Tensor]:
        """The graph's inputs for this call."""
        for name, value in call.items():
            if name not in self.arguments and not self.is_default(name, value):
                raise NotCoveredError(f"{name} is {_describe(value)}, but was left out when optimized")
        if not self.any_order:
            order = list(self.arguments)
            if [name for name, _ in self.in_order(call) if name in order] != order:
                raise NotCoveredError(f"the order of its keywords matters, and was {order} when optimized")
        tensors: list[torch.Tensor] = []
        for name, expected in self.arguments.items():
            if name not in call and name not in self.defaults:
                raise NotCoveredError(f"{name} is left out, but was given when optimized")
            value = call.get(name, self.defaults.get(name))
            if value is None and name in self.fills:
                value = torch.full_like(tensors[0], self.fills[name])
            may_reorder = self.any_order and expected.kind == "dict" and isinstance(value, Mapping)
            if may_reorder and set(value) == set(expected.keys):
                value = {key: value[key] for key in expected.keys}
            try:
                matches = flatten(value, tensors).matches(expected)
            except CaptureError:
                matches = False
            if not matches:
                wanted = _describe(unflatten(expected, iter(lambda: torch.empty(0), None)))
                raise NotCoveredError(f"{name} is {_describe(value)}, but was {wanted} when optimized")
        return tensors

    def is_flat(self, call: Call) -> bool:
        """Whether the call's values are just the graph's inputs, in order."""
        return list(call) == list(self.arguments) and all(type(x) is torch.Tensor for x in call.values())

    def unflatten(self, tensors: Sequence[torch.Tensor]) -> Call:
        remaining = iter(tensors)
        return {name: unflatten(tree, remaining) for name, tree in self.arguments.items()}

    def for_inspection(self) -> inspect.Signature:
        parameters = []
        for p in self.parameters:
            default = inspect.Parameter.empty if p.required or "VAR" in p.kind else self.defaults.get(p.name)
            parameters.append(inspect.Parameter(p.name, getattr(inspect.Parameter, p.kind), default=default))
        return inspect.Signature(parameters)

    @cached_property
    def positional_names(self) -> list[str]:
        return [p.name for p in self.parameters if p.kind.startswith("POSITIONAL")]


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    if isinstance(value, CONSTANT_TYPES):
        return repr(value)[:60]
    if isinstance(value, tuple | list):
        items = ", ".join(map(_describe, value[:4])) + (", ..." if len(value) > 4 else "")
        return f"a {type(value).__name__} ({items})"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return f"of type {type(value).__name__}"
