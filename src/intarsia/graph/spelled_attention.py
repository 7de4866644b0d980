"""Finding attention that a model spells out: a product, changes to its scores, a softmax and a product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from intarsia.graph.ir import Graph, Node, Ref
from intarsia.graph.sizes import Size

_FACTORS = {
    "aten.matmul": ("self", "other"),
    "aten.bmm": ("self", "mat2"),
    "aten.baddbmm": ("batch1", "batch2"),
}
_SECOND_PRODUCTS = ("aten.matmul", "aten.bmm")
# Ordinary scores are lost in rounding beside a number below this.
_ABSORBING = -1e30


class Change(NamedTuple):
    """One step from the first product to the softmax, on scores of this `shape`.

    A `scale` multiplies by the number. An `add` adds the operand times the number. A `fill` puts the
    number where the operand is true, and a `keep` where it is false.
    """

    kind: Literal["scale", "add", "fill", "keep"]
    operand: Ref | None
    number: float
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class SpelledAttention:
    """The `key` is transposed, as the product takes it."""

    query: Ref
    key: Ref
    value: Ref | None = None
    changes: tuple[Change, ...] = ()

    @property
    def scale(self) -> float:
        return math.prod(change.number for change in self.changes if change.kind == "scale")

    @property
    def filled_below(self) -> float | None:
        """The changes turn a score of zero into a mask, which replaces a score if it is under this.

        Elsewhere it adds to the scaled score. None if no number tells the two apart.
        """
        kinds, highest = {change.kind for change in self.changes}, -math.inf
        if kinds <= {"scale", "add"}:
            return -math.inf
        for kind, _, number, _ in self.changes:
            if kind != "add":
                highest = highest * number if kind == "scale" else max(highest, number)
        if highest < 2 * _ABSORBING:
            return _ABSORBING
        return None if highest > -1 or "add" in kinds else highest / 2


def find(graph: Graph) -> dict[str, SpelledAttention]:
    """By the name of the second product's node."""
    finder = _Finder(graph)
    found = {node.name: finder.attention(node) for node in graph.nodes if node.kind in _SECOND_PRODUCTS}
    return {name: attention for name, attention in found.items() if attention}


def ending_at(node: Node, graph: Graph) -> SpelledAttention | None:
    return _Finder(graph).attention(node) if node.kind in _SECOND_PRODUCTS else None


def before_repeat(graph: Graph, heads: Ref) -> Ref | None:
    """Keys or values of four dimensions, from before each head was repeated for the queries that share it."""
    chain = [heads]
    for kind in ("aten.reshape", "aten.expand", "aten.unsqueeze"):
        node = graph.makers.get(chain[-1].name)
        if not node or node.kind != kind or node["self"].name not in graph.types:
            return None
        chain.append(node["self"])
    repeated, expanded, spaced, plain = (graph.types[value.name].shape for value in chain)
    if len(plain) != 4:
        return None
    batches, count, *rest = plain
    copies = expanded[2]
    shapes = (batches, count * copies, *rest), (batches, count, copies, *rest), (batches, count, 1, *rest)
    return chain[-1] if (repeated, expanded, spaced) == shapes else None


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers = {name: node for node in graph.nodes for name in node.outputs}

    def attention(self, product: Node) -> SpelledAttention | None:
        weights, value = (product[name] for name in _FACTORS[product.kind])
        softmax = self.maker(weights)
        while softmax and self.regroups(softmax):
            softmax = self.maker(softmax["self"])
        if (
            not softmax
            or softmax.kind not in ("aten.softmax", "aten._softmax")
            or value.name not in self.graph.types
        ):
            return None
        shape = self.shape(weights)
        if softmax["dim"] not in (-1, len(self.shape(softmax["self"])) - 1) or len(shape) < 3:
            return None
        if self.shape(value)[:-1] != (*shape[:-2], shape[-1]):
            return None
        found = (replace(scores, value=value) for scores in self.scores(softmax["self"]))
        return next((attention for attention in found if attention.filled_below is not None), None)

    def scores(self, value: Any) -> Iterator[SpelledAttention]:
        """Each way to see the value as a product and some changes."""
        if not (node := self.maker(value)):
            return
        shape = self.shape(value)
        if node.kind in _FACTORS:
            query, key = (node[name] for name in _FACTORS[node.kind])
            fits = self.shape(query)[:-1] == shape[:-1] and self.shape(key)[:-2] == shape[:-2]
            if fits and len(self.shape(key)) == len(shape) > 2:
                yield from self.product(node, SpelledAttention(query, key), shape)
        elif self.regroups(node):
            yield from self.scores(node["self"])
        for source, change in self.changes(node, shape):
            if isinstance(source, Ref) and self.shape(source) == shape:
                yield from (replace(s, changes=(*s.changes, change)) for s in self.scores(source))

    def product(
        self, node: Node, plain: SpelledAttention, shape: tuple[Size, ...]
    ) -> Iterator[SpelledAttention]:
        if node.kind != "aten.baddbmm":
            yield plain
        elif (alpha := self.factor(node["alpha"])) and (beta := self.number(node["beta"])) is not None:
            # With beta at zero, PyTorch doesn't read the addend.
            added = [Change("add", node["self"], beta, shape)] if beta else []
            yield replace(plain, changes=(Change("scale", None, alpha, shape), *added))

    def changes(self, node: Node, shape: tuple[Size, ...]) -> Iterator[tuple[Any, Change]]:
        """Each operand that may hold the scores, and what the node then does to them."""
        both_ways = (node["self"], node["other"]), (node["other"], node["self"])
        if node.kind == "aten.div" and not node["rounding_mode"] and (factor := self.factor(node["other"])):
            yield node["self"], Change("scale", None, 1 / factor, shape)
        elif node.kind == "aten.masked_fill" and (number := self.number(node["value"])) is not None:
            yield node["self"], Change("fill", node["mask"], number, shape)
        for place, (source, other) in enumerate(both_ways):
            if node.kind == "aten.mul" and (factor := self.factor(other)):
                yield source, Change("scale", None, factor, shape)
            elif node.kind == "aten.add" and node["alpha"] == 1 and self.is_float(other):
                yield source, Change("add", other, 1.0, shape)
            elif node.kind == "aten.where" and (number := self.number(other)) is not None:
                yield source, Change("fill" if place else "keep", node["condition"], number, shape)

    def maker(self, value: Any) -> Node | None:
        """The node that gives this fp32 value, if only one other needs it."""
        if (
            not self.is_float(value)
            or value.name in self.graph.outputs
            or len(self.graph.readers[value.name]) > 1
        ):
            return None
        node = self.makers.get(value.name)
        is_plain = node and node.op.startswith("aten.") and self.graph.types.keys() >= set(node.inputs)
        return node if is_plain else None

    def regroups(self, node: Node) -> bool:
        """Whether it only splits or joins the dimensions of the batch."""
        is_reshape = node.kind in ("aten.reshape", "aten.flatten", "aten.unflatten")
        return is_reshape and self.shape(node["self"])[-2:] == self.shape(Ref(node.outputs[0]))[-2:]

    def shape(self, value: Ref) -> tuple[Size, ...]:
        return self.graph.types[value.name].shape

    def is_float(self, value: Any) -> bool:
        kind = self.graph.types.get(value.name) if isinstance(value, Ref) else None
        return kind is not None and kind.dtype == torch.float32

    def number(self, value: Any) -> float | None:
        if (
            isinstance(value, Ref)
            and value.name in self.graph.weights
            and self.graph.types[value.name].numel == 1
        ):
            value = self.graph.weights[value.name].item()
        return float(value) if isinstance(value, int | float) and not math.isnan(value) else None

    def factor(self, value: Any) -> float | None:
        """A number that can't turn a mask into anything else."""
        number = self.number(value)
        return number if number is not None and 1e-6 < number < 1e6 else None
