"""Collecting a graph's loop nests."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from intarsia.graph.sizes import Expr, Size, call, product
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import Fold, Nest, spread_axis, total
from intarsia.native.ir.values import Apply, Number, Read, Shape, Term, Value, reads
from intarsia.native.ops.context import Context
from intarsia.native.ops.pointwise import FLOAT, cast
from intarsia.native.targets import Target

# A long fold with few results goes in chunks, so that the threads can share it.
_CHUNK, _FEW_RESULTS = 2**14, 8
# So does a very long one, or rounding errors would add up.
_VERY_LONG = 2**20


class NestBuilder(Builder):
    def __init__(self, target: Target, typical_sizes: Mapping[str, int]) -> None:
        super().__init__(target, typical_sizes)
        self.nests: list[Nest] = []

    def write(self, value: Value, destination: Value) -> None:
        order = self.memory_order(destination := Value(value.shape, destination.term))
        value, destination = value.arrange(order), destination.arrange(order)
        self._add(Nest(value.shape, len(order), reads(destination.term)[0], value.term, node=self.node))

    def formula(self, template: str, *operands: Any, dtype: torch.dtype = FLOAT) -> Value:
        """Over values, which broadcast, and over numbers and sizes, which count as fp32."""
        shapes = [own.shape for own in operands if isinstance(own, Value)]
        rank = max(map(len, shapes), default=0)
        columns = zip(*((1,) * (rank - len(own)) + own for own in shapes), strict=True)
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)
        return Value(shape, Apply(template, tuple(self._term(own, shape) for own in operands), dtype))

    def fold(
        self,
        fold: Fold,
        value: Value,
        axes: Sequence[int],
        into: Value | None = None,
        span: Sequence[Value] = (),
    ) -> Value:
        """The result has size 1 along `axes`. With `into`, which has that shape, it is stored there."""
        if value.dtype == FLOAT and fold == "min":
            return self.formula("-{0}", self.fold("max", self.formula("-{0}", value), axes))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
        into = into or self.new(shape, value.dtype)[1]
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        body, place, *ends = (own.broadcast(value.shape).arrange(order) for own in (value, into, *span))
        nest = Nest(
            body.shape,
            len(order) - len(axes),
            reads(place.term)[0],
            total(value.dtype),
            body.term,
            fold,
            span=tuple(own.term for own in ends),
            node=self.node,
        )
        results, depth = (self.typical(product(own)) for own in (shape, body.shape[nest.kept :]))
        if not span and depth > (4 * _CHUNK if results < _FEW_RESULTS else _VERY_LONG):
            nest = self._after_chunks(nest.merged())
        self._add(nest)
        return into

    def scan(self, fold: Fold, value: Value, axis: int) -> Value:
        result = self.new(value.shape, value.dtype)[1]
        order = [*(other for other in range(len(value.shape)) if other != axis), axis]
        body, (place,) = value.arrange(order), reads(result.arrange(order).term)
        self._add(
            Nest(body.shape, len(order) - 1, place, total(value.dtype), body.term, fold, True, (), self.node)
        )
        return result

    def padded(self, value: Value, before: Sequence[Size], after: Sequence[Size], fill: float) -> Value:
        """Along the last axes."""
        if not any(amount != 0 for amount in (*before, *after)):
            return self.settle(value)
        first = len(value.shape) - len(before)
        sizes = (sum(own) for own in zip(before, value.shape[first:], after, strict=True))
        whole = inner = self.new((*value.shape[:first], *sizes), value.dtype)[1]
        self.write(Value(whole.shape, Number(fill, value.dtype)), whole)
        for axis, start in enumerate(before, first):
            inner = inner.narrow(axis, start, value.shape[axis])
        self.write(value, inner)
        return whole

    def _after_chunks(self, nest: Nest) -> Nest:
        """Fold whole chunks and the rest of the first folded axis, and give the nest that joins them."""
        assert nest.body is not None
        axis, body = nest.kept, Value(nest.shape, nest.body)
        size = max(_CHUNK // self.typical(product(nest.shape[axis + 1 :])), 1)
        count, rest = nest.shape[axis] // size, call("mod", nest.shape[axis], size)
        parts = self.new((*nest.shape[:axis], count + (rest != 0)), body.dtype)[1]
        pieces = [(0, count, size), (count, 1, rest)][: 1 + (rest != 0)]
        for first, chunks, length in pieces:
            piece = spread_axis(body, axis, first * size, (chunks, size), (length, 1))
            into = parts.narrow(axis, first, chunks).arrange(
                [*range(axis + 1), *[None] * (len(nest.shape) - axis)]
            )
            (place,) = reads(into.term)
            self._add(Nest(piece.shape, axis + 1, place, nest.result, piece.term, nest.fold, node=self.node))
        place = Read(nest.place.buffer, nest.place.offset, (*nest.place.strides[:axis], 0))
        return Nest(parts.shape, axis, place, nest.result, parts.term, nest.fold, node=self.node)

    def _term(self, operand: Any, shape: Shape) -> Term:
        if isinstance(operand, Expr):
            return cast(Number(operand, torch.int64), FLOAT)
        if not isinstance(operand, Value):
            return Number(float(operand), FLOAT)
        # A formula would be computed again for each copy that broadcasting makes.
        if not operand.is_cheap and product(operand.shape) != product(shape):
            operand = self.store(operand)
        return operand.broadcast(shape).term

    def _add(self, nest: Nest) -> None:
        self._writers[nest.buffer] = len(self.nests)
        self.nests.append(nest)


def nests_of(c: Context) -> NestBuilder:
    assert isinstance(c.builder, NestBuilder)
    return c.builder


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index along the axis."""
    return Value(shape, Read(None, 0, tuple(int(other == axis) for other in range(len(shape)))))
