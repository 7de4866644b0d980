"""The builders that rules write to. One makes a program's steps, and the other nests alone, for `evolve`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from intarsia.graph.sizes import Expr, Range, Size, call, evaluate, product
from intarsia.native.codegen import nest_steps
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import Fold, Nest, spread_axis, total
from intarsia.native.ir.values import (
    C_TYPES,
    EVOLVE_DTYPES,
    FLOAT,
    Apply,
    Lookup,
    Number,
    Read,
    Shape,
    Term,
    TooSlowError,
    UnsupportedError,
    Value,
    broadcast_shape,
    cast,
    map_reads,
    reads,
)
from intarsia.native.targets import Target

# A long fold with few results goes in chunks, so that the threads can share it.
_CHUNK, _FEW_RESULTS = 2**14, 8
# So does a very long one, or rounding errors would add up.
_VERY_LONG = 2**20
# In multiply-adds: what a hand-over to PyTorch and back costs, and what a step costs however small it is.
_HAND_OVER, _STEP = 2**20, 2**14
_LARGE_COPY = 2**17


class NestBuilder(Builder):
    """Each nest becomes a step under the default schedule, between those of the tuned kernels."""

    has_kernels = True
    dtypes: Collection[torch.dtype] = C_TYPES

    def __init__(self, target: Target, ranges: Mapping[str, Range]) -> None:
        super().__init__(target, {name: span.typical for name, span in ranges.items()})
        self._largest = {name: span.high or span.typical for name, span in ranges.items()}
        self._plain_work = Counter[str]()

    def limit_plain_work(self, work: Size) -> None:
        """Count work that PyTorch's kernel does faster, and refuse the node once it pays to hand over."""
        self._plain_work[self.node] += max(evaluate(work, self._largest), _STEP)
        if self.has_kernels and self._plain_work[self.node] > _HAND_OVER:
            raise TooSlowError(
                "it has only plain loops for this, and at this size PyTorch's kernel is faster"
            )

    def write(self, value: Value, destination: Value) -> None:
        backwards = any(self.typical(stride) < 0 for read in reads(value.term) for stride in read.strides)
        if self.has_kernels and not backwards and not self._is_large_transpose(value, destination):
            super().write(value, destination)
            return
        order = self.memory_order(destination := Value(value.shape, destination.term))
        value, destination = value.arrange(order), destination.arrange(order)
        self._add(Nest(value.shape, len(order), reads(destination.term)[0], value.term, node=self.node))

    def _is_large_transpose(self, value: Value, destination: Value) -> bool:
        """A nest turns whole squares in registers, where a plain loop moves one value at a time."""
        if not value.is_stored or value.dtype != FLOAT or self.typical(product(value.shape)) < _LARGE_COPY:
            return False
        inner = {self.memory_order(Value(value.shape, end.term))[-1] for end in (value, destination)}
        return len(inner) == 2 and all(
            self.typical(value.shape[axis]) >= 2 * self.target.lanes for axis in inner
        )

    def overwrite(self, value: Value, destination: Value) -> None:
        """As `write`, over what an earlier step has stored there."""
        self.write(value, destination)
        if self.has_kernels:
            self.steps[-1].updates = True

    def scatter(self, places: Value, template: str, value: Value) -> None:
        """Store the template, over what a lookup finds and the value, where it was found.

        The table must be a copy that nothing has read yet. Updates of one place happen in order.
        """
        if not self.has_kernels:
            raise UnsupportedError("it has no schedules for a scatter")
        assert isinstance(places.term, Lookup)
        steps = [self.typical(stride) for stride in places.term.table.strides]
        order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
        operands = places.term, self._term(value.to(places.dtype), places.shape)
        body = Value(places.shape, Apply(template, operands, places.dtype)).arrange(order)
        # Along an axis that moves the table itself, no two updates meet.
        kept, place = sum(step != 0 for step in steps), reads(body.term)[0]
        self._add(
            Nest(body.shape, kept, place, total(body.dtype), body.term, node=self.node, is_scatter=True)
        )
        self.steps[-1].updates = True

    def formula(self, template: str, *operands: Any, dtype: torch.dtype = FLOAT) -> Value:
        """Over values, which broadcast, and over numbers and sizes, which count as fp32."""
        shape = broadcast_shape([operand for operand in operands if isinstance(operand, Value)])
        return Value(shape, Apply(template, tuple(self._term(item, shape) for item in operands), dtype))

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
        body, place, *ends = (part.broadcast(value.shape).arrange(order) for part in (value, into, *span))
        nest = Nest(
            body.shape,
            len(order) - len(axes),
            reads(place.term)[0],
            total(value.dtype),
            body.term,
            fold,
            span=tuple(end.term for end in ends),
            node=self.node,
        )
        results, depth = (self.typical(product(sizes)) for sizes in (shape, body.shape[nest.kept :]))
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

    def _after_chunks(self, nest: Nest) -> Nest:
        """Fold whole chunks and the rest of the first folded axis, and give the nest that joins them."""
        assert nest.body is not None
        axis, body = nest.kept, Value(nest.shape, nest.body)
        size = max(_CHUNK // self.typical(product(nest.shape[axis + 1 :])), 1)
        count, rest = nest.shape[axis] // size, call("mod", nest.shape[axis], size)
        parts = self.new((*nest.shape[:axis], count + (rest != 0)), body.dtype)[1]
        pieces = [(0, count, size)] if rest == 0 else [(0, count, size), (count, 1, rest)]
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
        nest = nest.merged()
        self._touch_either_way(nest.whole)
        if not (nest.is_scan or nest.is_scatter):
            # The results are stored even if there is nothing to fold.
            once = Value(nest.shape, Apply("", (nest.place, nest.result, *nest.span), FLOAT))
            self._touch_either_way(once.arrange(range(nest.kept)))
        self.call("map", [nest.buffer], **nest_steps.arguments(nest, self.typical, self.target.lanes))

    def _touch_either_way(self, value: Value) -> None:
        """A footprint runs forwards, so that of a read which runs backwards starts at its far end."""

        def forwards(read: Read) -> Read:
            offset, strides = read.offset, list(read.strides)
            for axis, stride in enumerate(read.strides):
                if self.typical(stride) < 0:
                    offset, strides[axis] = offset + (value.shape[axis] - 1) * stride, -stride
            return Read(read.buffer, offset, tuple(strides))

        self._touch(Value(value.shape, map_reads(value.term, forwards)))


class LoopsBuilder(NestBuilder):
    """All work becomes nests, which are left for a search to schedule."""

    has_kernels = False
    dtypes = EVOLVE_DTYPES

    def __init__(self, target: Target, ranges: Mapping[str, Range]) -> None:
        super().__init__(target, ranges)
        self.nests: list[Nest] = []

    def _add(self, nest: Nest) -> None:
        self._writers[nest.buffer] = len(self.nests)
        self.nests.append(nest)
