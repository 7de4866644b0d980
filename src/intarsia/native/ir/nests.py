"""A loop nest: for each kept index, fold a body over the other indices, and store a formula of the total."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from intarsia.graph.sizes import Size, evaluate, product
from intarsia.native.ir.values import Apply, Buffer, Read, Shape, Term, Value, reads

Fold = Literal["sum", "product", "max", "min"]
Typical = Callable[[Size], int]


def total(dtype: torch.dtype) -> Term:
    """Stands for the fold's value in a nest's result."""
    return Apply("total", (), dtype)


@dataclass(frozen=True, eq=False)
class Nest:
    """The first `kept` axes of `shape` index the results. With no `body`, there are no others.

    A scan stores the total so far at each step of its one folded axis. With a `span`, which is two terms,
    the first folded axis runs only from one to the other.

    A scatter has no total. It stores its body at the body's first operand, which is a lookup in `place`.
    """

    shape: Shape
    kept: int
    place: Read
    result: Term
    body: Term | None = None
    fold: Fold = "sum"
    is_scan: bool = False
    span: tuple[Term, ...] = ()
    node: str = ""
    is_scatter: bool = False

    @property
    def buffer(self) -> Buffer:
        assert self.place.buffer is not None
        return self.place.buffer

    @property
    def whole(self) -> Value:
        """All its terms as one value, so that they move together."""
        terms = (self.place, self.result, *([self.body] if self.body else []), *self.span)
        return Value(self.shape, Apply("", terms, self.place.dtype))

    @property
    def sources(self) -> list[Read]:
        return [read for read in reads(self.whole.term)[1:] if read.buffer]

    @property
    def buffers(self) -> list[Buffer]:
        """The one that it writes comes first."""
        return list(dict.fromkeys(read.buffer for read in reads(self.whole.term) if read.buffer))

    @property
    def work(self) -> Size:
        if self.span:
            return self.shape[self.kept] * self.shape[self.kept - 1]
        return product(self.shape)

    def moved(self, whole: Value, kept: int) -> "Nest":
        assert isinstance(whole.term, Apply)
        place, result, *rest = whole.term.operands
        assert isinstance(place, Read)
        body = rest.pop(0) if self.body else None
        return replace(
            self, shape=whole.shape, kept=kept, place=place, result=result, body=body, span=(*rest,)
        )

    def merged(self) -> "Nest":
        """With as few axes as its reads allow. At least one is kept, and a scan or a span keeps its own."""
        whole, is_fixed = self.whole, self.is_scan or bool(self.span)
        kept = [axis for axis in range(self.kept) if self.shape[axis] != 1]
        folded = [axis for axis in range(self.kept, len(self.shape)) if self.shape[axis] != 1 or is_fixed]
        whole, count = whole.arrange([*kept, *([] if kept else [None]), *folded]), len(kept) or 1
        for axis in reversed(range(1, len(whole.shape))):
            if axis != count and (joined := whole.merge(axis)):
                whole, count = joined, count - (axis < count)
        return self.moved(whole, count)


@dataclass(frozen=True)
class Loops:
    """`kinds` gives the operator of each node that asked for a nest."""

    nests: Sequence[Nest]
    arguments: Sequence[Buffer]
    outputs: Sequence[Buffer]
    sizes: Mapping[str, int]
    kinds: Mapping[str, str]

    def typical(self, size: Size) -> int:
        return evaluate(size, self.sizes)


def spread_axis(value: Value, axis: int, start: Size, *parts: tuple[Size, Size]) -> Value:
    """With several axes in the place of one, each a size and a step along the old one. They may overlap."""

    def move(read: Read) -> Read:
        stride = read.strides[axis]
        strides = (*read.strides[:axis], *(stride * step for _, step in parts), *read.strides[axis + 1 :])
        return Read(read.buffer, read.offset + start * stride, strides)

    return value.restride((*value.shape[:axis], *(size for size, _ in parts), *value.shape[axis + 1 :]), move)


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index along the axis."""
    return Value(shape, Read(None, 0, tuple(int(other == axis) for other in range(len(shape)))))


def varies(term: Term, axis: int | None) -> bool:
    return axis is not None and any(read.strides[axis] != 0 for read in reads(term))
