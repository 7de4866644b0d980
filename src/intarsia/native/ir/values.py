"""Tensors while a region is lowered: formulas over strided reads, computed only when they must be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from intarsia.graph.sizes import Size, product, quotient

Shape: TypeAlias = tuple[Size, ...]
FLOAT, DOUBLE, BOOL = torch.float32, torch.float64, torch.bool
INTEGERS = {
    torch.int64: "i64",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
}
C_TYPES = {FLOAT: "float", DOUBLE: "double", BOOL: "uint8_t", **INTEGERS}
EVOLVE_DTYPES = (FLOAT, torch.int64, torch.int32, BOOL)


class UnsupportedError(Exception):
    """The generator has no kernel for a node. The text says why."""


class TooSlowError(UnsupportedError):
    """It could compute the node, but PyTorch is faster."""


@dataclass(eq=False)
class Buffer:
    """Memory: in the arena, unless it holds a `constant` or the region names it as an input or output."""

    dtype: torch.dtype
    numel: Size
    constant: torch.Tensor | None = None


@dataclass(frozen=True)
class Read:
    """The element at `offset + sum(index * strides)`. With no buffer, that number itself."""

    buffer: Buffer | None
    offset: Size
    strides: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype if self.buffer else torch.int64


@dataclass(frozen=True)
class Number:
    value: Size | float
    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    """A C expression, in which `{0}`, `{1}` and so on are the operands. It reports errors to `&bad`."""

    template: str
    operands: tuple["Term", ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Lookup:
    """A read that is moved along further dimensions, each a size and a stride, by computed indices."""

    table: Read
    operands: tuple["Term", ...]
    dimensions: tuple[tuple[Size, Size], ...]
    wraps: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype


Term: TypeAlias = Read | Number | Apply | Lookup


@dataclass(frozen=True)
class Value:
    shape: Shape
    term: Term

    @property
    def dtype(self) -> torch.dtype:
        return self.term.dtype

    @property
    def is_cheap(self) -> bool:
        """Whether reading it twice costs no more than reading a stored copy twice."""
        return isinstance(self.term, Read | Number)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.term, Read) and self.term.buffer is not None

    def to(self, dtype: torch.dtype) -> "Value":
        return Value(self.shape, cast(self.term, dtype))

    def restride(self, shape: Sequence[Size], move: Callable[[Read], Read]) -> "Value":
        return Value(tuple(shape), map_reads(self.term, move))

    def arrange(self, axes: Sequence[int | None]) -> "Value":
        """Keep these dimensions, in this order. None stands for a new one of size 1."""
        return self.restride(
            [1 if axis is None else self.shape[axis] for axis in axes],
            lambda read: replace(
                read, strides=tuple(0 if axis is None else read.strides[axis] for axis in axes)
            ),
        )

    def broadcast(self, shape: Shape) -> "Value":
        padded = self.arrange([None] * (len(shape) - len(self.shape)) + list(range(len(self.shape))))

        def spread(read: Read) -> Read:
            pairs = zip(padded.shape, shape, read.strides, strict=True)
            return replace(
                read, strides=tuple(0 if old == 1 != new else stride for old, new, stride in pairs)
            )

        return padded.restride(shape, spread)

    def narrow(self, axis: int, start: Size, length: Size, step: Size = 1) -> "Value":
        def move(read: Read) -> Read:
            strides = with_item(read.strides, axis, read.strides[axis] * step)
            return Read(read.buffer, read.offset + start * read.strides[axis], strides)

        return self.restride(with_item(self.shape, axis, length), move)

    def merge(self, axis: int) -> "Value | None":
        """With this axis and the one before it as one, if every read allows."""
        shape = self.shape
        if any(read.strides[axis - 1] != read.strides[axis] * shape[axis] for read in reads(self.term)):
            return None
        term = self.arrange([other for other in range(len(shape)) if other != axis - 1]).term
        return Value((*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :]), term)

    def reshape(self, shape: Shape) -> "Value | None":
        """None if some read can't follow without a copy."""
        strides = {}
        for read in reads(self.term):
            if (found := reshaped_strides(self.shape, read.strides, shape)) is None:
                return None
            strides[read] = found
        return self.restride(shape, lambda read: replace(read, strides=strides[read]))


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    if term.dtype.is_floating_point and dtype in INTEGERS and dtype.itemsize < 4:
        # Through a wider integer it wraps, as in PyTorch. C leaves the direct cast undefined.
        term = cast(term, torch.int32 if term.dtype == FLOAT else torch.int64)
    return Apply("{0} != 0" if dtype == BOOL else f"({C_TYPES[dtype]}){{0}}", (term,), dtype)


def dense(buffer: Buffer, shape: Shape) -> Value:
    return Value(shape, Read(buffer, 0, dense_strides(shape)))


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return all(
        size == 1 or got == want for size, got, want in zip(shape, strides, dense_strides(shape), strict=True)
    )


def with_item(items: Shape, index: int, item: Size) -> Shape:
    return (*items[:index], item, *items[index + 1 :])


def terms(term: Term) -> Iterator[Term]:
    yield term
    for operand in getattr(term, "operands", ()):
        yield from terms(operand)


def may_fail(term: Term) -> bool:
    """Whether computing it can find a bad index or a zero divisor."""
    return any(isinstance(t, Lookup) or (isinstance(t, Apply) and "&bad" in t.template) for t in terms(term))


def broadcast_shape(values: Sequence[Value]) -> Shape:
    rank = max((len(value.shape) for value in values), default=0)
    columns = zip(*((1,) * (rank - len(value.shape)) + value.shape for value in values), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def reads(term: Term) -> list[Read]:
    return [t.table if isinstance(t, Lookup) else t for t in terms(term) if isinstance(t, Read | Lookup)]


def map_reads(term: Term, move: Callable[[Read], Read]) -> Term:
    match term:
        case Read():
            return move(term)
        case Number():
            return term
    operands = tuple(map_reads(operand, move) for operand in term.operands)
    if isinstance(term, Lookup):
        return replace(term, table=move(term.table), operands=operands)
    return replace(term, operands=operands)


def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Strides that walk the same elements in the same order in the shape `wanted`, if there are any."""
    if is_dense(shape, strides):
        return dense_strides(wanted)
    # Runs of dimensions that are evenly spaced in memory, innermost first.
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    found: list[Size] = []
    for size in reversed(wanted):
        if size == 1:
            found.append(0)
            continue
        if not runs or (left := quotient(runs[0][0], size)) is None:
            return None
        found.append(runs[0][1])
        runs[:1] = [] if left == 1 else [(left, runs[0][1] * size)]
    return None if runs else tuple(reversed(found))
