"""The graph: a pure function of tensors, as a list of ATen operator calls."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from intarsia.graph import narrow, operators
from intarsia.graph.sizes import Expr, Range, Size, evaluate, product, symbols_in


@dataclass(frozen=True)
class Ref:
    """An argument that is an input, a weight, or another node's output."""

    name: str


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    shape: tuple[Size, ...]

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    def shape_at(self, sizes: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. `arguments` go by their names in the operator's schema.

    A backend's pass may set `function`, which then takes them in the operator's place. It is never stored.
    """

    name: str
    op: str
    arguments: Mapping[str, Any]
    outputs: tuple[str, ...]
    module: str = ""
    function: Callable[..., Any] | None = None

    @property
    def kind(self) -> str:
        """The operator without its overload, such as `aten.add`."""
        return ".".join(self.op.split(".")[:2])

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(item.name for item in leaves(self.arguments) if isinstance(item, Ref)))

    @property
    def is_pure(self) -> bool:
        """Whether equal arguments are known to give equal results."""
        return self.kind not in operators.RANDOM and not operators.is_custom(self.op)

    def __getitem__(self, name: str) -> Any:
        """The argument of this name, or its default. None if the operator has no such argument."""
        return self.arguments[name] if name in self.arguments else operators.defaults(self.op).get(name)


class Envelope(NamedTuple):
    """The rows that may be rounded: the largest sum of `squares`, and `share` of it in one value."""

    squares: float = math.inf
    share: float = math.inf


class Bound(NamedTuple):
    """No finite value is larger than `peak`, and no row along the last dimension longer than `norm`."""

    peak: float = math.inf
    norm: float = math.inf


class Origin(NamedTuple):
    """The model's own tensor that a rounded weight was made from. It may be [depth, column]."""

    name: str
    tensor: torch.Tensor
    is_transposed: bool = False

    @property
    def stack(self) -> torch.Tensor:
        """[expert, column, depth]"""
        matrix = self.tensor.mT if self.is_transposed else self.tensor
        return matrix if matrix.dim() == 3 else matrix[None]


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole model, or a region of one.

    A value is missing from `types` when it is a Python number, or when its shape depends on data.
    A weight of the type fp32 may be stored in a half dtype that holds it exactly.
    `balances`, `envelopes` and `bounds` are for backends that round: see the modules of those names.
    `rounded` lists the outputs that the caller rounds to a half dtype, and which may come in that already.
    `origins` has the weights that `graph.narrowing` replaced, by the names of those that took their place.
    `threads` are the most that pay at the typical sizes, if that is known. A larger call may use more.
    """

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, TensorType]
    weights: Mapping[str, torch.Tensor] = field(repr=False)
    ranges: Mapping[str, Range]
    device: torch.device
    balances: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)
    envelopes: Mapping[str, Envelope] = field(default_factory=dict, repr=False)
    bounds: Mapping[str, Bound] = field(default_factory=dict, repr=False)
    rounded: Mapping[str, torch.dtype] = field(default_factory=dict)
    origins: Mapping[str, Origin] = field(default_factory=dict, repr=False)
    threads: int | None = None

    @property
    def typical_sizes(self) -> dict[str, int]:
        return {name: span.typical for name, span in self.ranges.items()}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @cached_property
    def readers(self) -> Mapping[str, Sequence[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.inputs:
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def makers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    def is_typed(self, node: Node) -> bool:
        return all(name in self.types for name in (*node.inputs, *node.outputs))

    def dtypes(self, node: Node) -> set[torch.dtype]:
        """Of all that it reads or makes. It must be typed."""
        return {self.types[name].dtype for name in (*node.inputs, *node.outputs)}

    def region(self, nodes: Sequence[Node]) -> "Graph":
        """These nodes as a graph of their own, whose outputs are the values needed elsewhere."""
        inside = set(nodes)
        made = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name not in made)
        types = {name: self.types[name] for name in (*read, *made) if name in self.types}
        sizes = [size for kind in types.values() for size in kind.shape]
        sizes += [item for node in nodes for item in leaves(node.arguments) if isinstance(item, Expr)]
        used = set().union(*map(symbols_in, set(sizes)))
        read_elsewhere = {name for name in made if not inside.issuperset(self.readers.get(name, ()))}
        return replace(
            self,
            inputs=tuple(name for name in read if name not in self.weights),
            nodes=tuple(nodes),
            outputs=tuple(name for name in made if name in self.outputs or name in read_elsewhere),
            types=types,
            weights={name: self.weights[name] for name in read if name in self.weights},
            ranges={name: span for name, span in self.ranges.items() if name in used},
        )

    def ancestors(self, values: Sequence[str]) -> list[Node]:
        """The nodes that these values depend on, in order."""
        needed, found = set(values), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def largest_bytes(self, sizes: Mapping[str, Any]) -> int:
        """Of the values whose shapes vary."""
        return max((evaluate(nbytes, sizes) for nbytes in self._varying_bytes), default=0)

    @cached_property
    def _varying_bytes(self) -> set[Size]:
        return {kind.nbytes for kind in self.types.values() if not isinstance(kind.nbytes, int)}

    def bytes_moved(self, node: Node) -> Size:
        """The bytes that the node reads and writes when it runs alone."""
        if node.kind in operators.VIEWS:
            return 0
        names = [name for name in (*node.inputs, *node.outputs) if name in self.types]
        if node.kind in operators.LOOKUPS:
            # Only the rows that are asked for are read.
            return 2 * sum(self.types[name].nbytes for name in node.outputs if name in names)
        return sum(self.types[name].nbytes for name in names)

    def flops(self, node: Node) -> Size:
        """Two for each multiply-add of a product, and one for each result of anything else."""
        if node.kind in operators.VIEWS or not self.is_typed(node):
            return 0
        results: Size = sum(self.types[name].numel for name in node.outputs)

        def shape(argument: str) -> tuple[Size, ...]:
            return self.types[node[argument].name].shape

        if node.kind in operators.PRODUCTS:
            return 2 * results * shape(operators.PRODUCTS[node.kind])[-1]
        if node.kind == narrow.LINEAR:
            return 2 * results * shape("input")[-1]
        if node.kind in operators.CONVOLUTIONS:
            transposed = node["transposed"] or "transpose" in node.kind
            return 2 * (product(shape("input")) if transposed else results) * product(shape("weight")[1:])
        if node.kind == "aten.scaled_dot_product_attention":
            return 2 * shape("key")[-2] * (product(shape("query")) + results)
        if node.kind == operators.EXPERTS:
            return 2 * results * shape("self")[-1]
        if node.kind in operators.RECURRENT and node["input"]:
            return 2 * product(shape("input")[:-1]) * sum(self.types[w.name].numel for w in node["params"])
        return results


def leaves(argument: Any) -> Iterator[Any]:
    """Everything in an argument that is not a list or a mapping."""
    if isinstance(argument, Mapping):
        argument = list(argument.values())
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def with_names(argument: Any, rename: Callable[[str], str]) -> Any:
    """The argument, reading other values."""
    return map_leaves(lambda item: Ref(rename(item.name)) if isinstance(item, Ref) else item, argument)


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, Mapping):
        return {key: map_leaves(function, item) for key, item in argument.items()}
    if isinstance(argument, list | tuple):
        return [map_leaves(function, item) for item in argument]
    return function(argument)
