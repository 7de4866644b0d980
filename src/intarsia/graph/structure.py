"""The containers around a model's tensors: taken apart for the graph, and put back for the caller."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from intarsia.errors import CaptureError

Kind = Literal[
    "tensor", "number", "constant", "tuple", "list", "dict", "namedtuple", "dataclass", "model_output"
]
CONSTANT_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Tree:
    """A container's layout. Tensors and numbers that depend on the input are its leaves."""

    kind: Kind
    children: tuple["Tree", ...] = ()
    keys: tuple[Any, ...] = ()
    constant: Any = None
    container: Any = field(default=None, compare=False)

    def matches(self, other: "Tree") -> bool:
        """Stricter than equality, for which 2, 2.0 and True would be one."""
        same = self == other and type(self.constant) is type(other.constant)
        return same and all(map(Tree.matches, self.children, other.children))

    def paths(self, name: str) -> list[str]:
        """How a person would name each leaf, such as `features['left']`."""
        if self.kind in ("tensor", "number"):
            return [name]
        steps = zip(self.keys or range(len(self.children)), self.children, strict=True)
        return [path for key, child in steps for path in child.paths(f"{name}[{key!r}]")]

    def names(self) -> list[str]:
        """A plain name for each leaf of a result, such as `logits` or `hidden_states.0`."""
        dotted = (".".join(re.findall(r"\['?(.*?)'?\]", path)) for path in self.paths(""))
        return [name if name and not name[0].isdigit() else f"output.{name}".rstrip(".") for name in dotted]


_TENSOR = Tree("tensor")


def flatten(value: Any, tensors: list[torch.Tensor], opaque: bool = False) -> Tree:
    """Append the value's tensors to `tensors`, and return its layout.

    An object of an unknown type is an error, unless `opaque` lets it stand as a constant.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    if isinstance(value, CONSTANT_TYPES):
        return Tree("constant", constant=value)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        tensors.append(_number(value))
        return Tree("number")
    try:
        kind, keys, items = _open(value)
    except CaptureError:
        if not opaque:
            raise
        return Tree("constant", constant=value)
    children = tuple(flatten(item, tensors, opaque) for item in items)
    return Tree(kind, children, keys, container=type(value))


def leaves_like(tree: Tree, value: Any) -> list[torch.Tensor]:
    """The leaves of a real result, which must have the layout that tracing found."""
    if tree.kind == "number" and isinstance(value, int | float):
        return [_number(value)]
    if tree.kind == "tensor" and isinstance(value, torch.Tensor):
        return [value]
    if tree.kind == "constant" and repr(value) == repr(tree.constant):
        return []
    if tree.container is not None and not isinstance(value, (torch.Tensor, *CONSTANT_TYPES)):
        kind, keys, items = _open(value)
        if (kind, keys, len(items)) == (tree.kind, tree.keys, len(tree.children)):
            return [leaf for pair in zip(tree.children, items, strict=True) for leaf in leaves_like(*pair)]
    raise CaptureError("the structure of its result depends on the input")


def unflatten(tree: Tree, tensors: Iterator[torch.Tensor]) -> Any:
    match tree.kind:
        case "tensor":
            return next(tensors)
        case "number":
            return next(tensors).item()
        case "constant":
            return tree.constant
    items = [unflatten(child, tensors) for child in tree.children]
    match tree.kind:
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "namedtuple":
            written_in_python = hasattr(tree.container, "_fields")
            return tuple.__new__(tree.container, items) if written_in_python else tree.container(items)
    named = dict(zip(tree.keys, items, strict=True))
    match tree.kind:
        case "dict":
            return collections.OrderedDict(named) if tree.container is collections.OrderedDict else named
        case "model_output":
            return tree.container(**named)
    # The fields are final already: the constructor would run `__post_init__` on them a second time.
    instance = object.__new__(tree.container)
    for name, item in named.items():
        object.__setattr__(instance, name, item)
    return instance


def is_model_output(container: Any) -> bool:
    """The result classes of model libraries: dicts that callers also read by attribute and by position."""
    return (
        isinstance(container, type)
        and issubclass(container, collections.OrderedDict)
        and all(hasattr(container, name) for name in ("to_tuple", "__post_init__"))
    )


def _number(value: Any) -> torch.Tensor:
    is_whole = isinstance(value, int | torch.SymInt)
    return torch.scalar_tensor(value, dtype=torch.int64 if is_whole else torch.float64)


def _open(value: Any) -> tuple[Kind, tuple[Any, ...], list[Any]]:
    if isinstance(value, Mapping) and all(isinstance(key, CONSTANT_TYPES) for key in value):
        kind: Kind = "model_output" if is_model_output(type(value)) else "dict"
        return kind, tuple(value), list(value.values())
    if isinstance(value, tuple):
        # Named tuples have this, and so do the results of `torch.max` and its kin.
        fields = getattr(value, "__match_args__", ())
        return "namedtuple" if fields else "tuple", tuple(fields), list(value)
    if isinstance(value, list):
        return "list", (), value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(item.name for item in dataclasses.fields(value))
        return "dataclass", names, [getattr(value, name) for name in names]
    raise CaptureError(
        f"a value of type {type(value).__module__}.{type(value).__qualname__} can't pass through a graph, "
        "which takes tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses"
    )
