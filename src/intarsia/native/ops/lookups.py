"""Operators that read a table at computed indices, each of which is checked."""

import functools
from collections.abc import Sequence

import torch

from intarsia.graph.copies import HALF
from intarsia.graph.sizes import product
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.values import (
    BOOL,
    INTEGERS,
    Buffer,
    Lookup,
    Read,
    Value,
    broadcast_shape,
    dense,
    with_item,
)
from intarsia.native.ops.context import Context, constant, named, require
from intarsia.native.ops.pointwise import as_result

MASKS = (BOOL, torch.uint8)


def with_dimensions(value: Value) -> Value:
    """Where it indexes, PyTorch takes a tensor with no dimensions for one of size 1."""
    return value if value.shape else value.arrange([None])


def _look_up(b: Builder, table: Value, first: int, indices: Sequence[Value], wraps: bool) -> Value:
    """Index `table` along consecutive dimensions from `first`. The indices' dimensions take their place."""
    require(
        not any(index.dtype in MASKS for index in indices),
        "it needs the values of a mask to know what it selects",
    )
    require(all(index.dtype in INTEGERS for index in indices), "it indexes only with integers")
    found, middle, end = b.stored(table), broadcast_shape(indices), first + len(indices)
    shape = (*table.shape[:first], *middle, *table.shape[end:])
    spread = [None] * first + list(range(len(middle))) + [None] * (len(table.shape) - end)
    strides = (*found.strides[:first], *[0] * len(middle), *found.strides[end:])
    operands = tuple(index.broadcast(middle).arrange(spread).broadcast(shape).term for index in indices)
    dimensions = tuple(zip(found.shape[first:end], found.strides[first:end], strict=True))
    return Value(shape, Lookup(Read(found.buffer, found.offset, strides), operands, dimensions, wraps))


def indexed(b: Builder, table: Value, indices: Sequence[Value | None]) -> Value:
    """As `table[indices]`. Unless the indexed dimensions are neighbours, those of the indices come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and len(indices) <= len(table.shape), "it needs a dimension for each index")
    first = min(given)
    if max(given) - first >= len(given):
        first, table = (
            0,
            table.arrange([*given, *(axis for axis in range(len(table.shape)) if axis not in given)]),
        )
    return _look_up(b, table, first, list(given.values()), wraps=True)


def selected(b: Builder, table: Value, axis: int, index: Value) -> Value:
    """As `index_select`."""
    return _look_up(b, table, axis, [with_dimensions(index)], wraps=False)


def gathered(b: Builder, table: Value, axis: int, index: Value) -> Value:
    """As `gather`."""
    require(len(index.shape) == len(table.shape), "it needs an index of the tensor's rank")
    require(index.dtype in INTEGERS, "it indexes only with integers")
    found = b.stored(table)
    start = Read(found.buffer, found.offset, with_item(found.strides, axis, 0))
    return Value(
        index.shape, Lookup(start, (index.term,), ((found.shape[axis], found.strides[axis]),), False)
    )


def _in_result_shape(c: Context, found: Value) -> Value:
    """Sizes that guards make equal may have different names."""
    require(
        len(found.shape) == len(c.result.shape) or product(found.shape) == 1,
        "its indices don't match its result",
    )
    return Value(c.result.shape, found.arrange(range(len(c.result.shape))).term)


def _embedding(c: Context) -> Value:
    b, table = c.builder, constant(c["weight"])
    if table is None or table.dtype not in HALF:
        return _in_result_shape(c, _look_up(b, c["weight"], 0, [c["indices"]], wraps=False))
    # No kernel computes in a half dtype, so its bits pick their value from a table of them all.
    bits = _look_up(b, _as_value(table.contiguous().view(torch.int16)), 0, [c["indices"]], wraps=False)
    return _in_result_shape(
        c, _look_up(b, _as_value(_all_values(table.dtype)), 0, [b.store(bits)], wraps=True)
    )


@functools.cache
def _all_values(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(2**16, device="cpu").to(torch.int16).view(dtype).float()


def _as_value(tensor: torch.Tensor) -> Value:
    return dense(Buffer(tensor.dtype, tensor.numel(), tensor.view(-1)), tuple(tensor.shape))


def _index_select(c: Context) -> Value:
    table = with_dimensions(c["self"])
    return _in_result_shape(c, selected(c.builder, table, c.axis("dim", len(table.shape)), c["index"]))


def _gather(c: Context) -> Value:
    if 0 in c.result.shape:
        return as_result(c, 0)
    table, index = with_dimensions(c["self"]), with_dimensions(c["index"])
    return _in_result_shape(c, gathered(c.builder, table, c.axis("dim", len(table.shape)), index))


def _take(c: Context) -> Value:
    return indexed(c.builder, c.builder.reshape(c["self"], (product(c["self"].shape),)), [c["index"]])


RULES = named(
    {
        "embedding": _embedding,
        "index": lambda c: _in_result_shape(c, indexed(c.builder, c["self"], c["indices"])),
        "take": _take,
        "index_select": _index_select,
        "gather": _gather,
    }
)
