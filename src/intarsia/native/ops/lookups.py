"""Operators that read a table at computed indices, each of which is checked."""

from dataclasses import replace

import torch

from intarsia.native.ir.values import (
    Lookup,
    Read,
    Value,
)
from intarsia.native.ops.context import Context, named, require


def _look_up(c: Context, table: Value, first: int, indices: list[Value], wraps: bool) -> Value:
    """Index `table` along consecutive dimensions from `first`. The indices' dimensions take their place."""
    require(
        all(index.dtype in (torch.int64, torch.int32) for index in indices), "it indexes only with integers"
    )
    found, shape, end = c.builder.stored(table), c.result.shape, first + len(indices)
    after = len(table.shape) - end
    middle = shape[first : len(shape) - after]
    spread = [None] * first + list(range(len(middle))) + [None] * after
    strides = (*found.strides[:first], *[0] * len(middle), *found.strides[end:])
    operands = tuple(index.broadcast(middle).arrange(spread).broadcast(shape).term for index in indices)
    dimensions = tuple(zip(found.shape[first:end], found.strides[first:end], strict=True))
    return Value(shape, Lookup(Read(found.buffer, found.offset, strides), operands, dimensions, wraps))


def _index(c: Context) -> Value:
    axes = [axis for axis, index in enumerate(c["indices"]) if index is not None]
    require(axes and axes[-1] - axes[0] == len(axes) - 1, "it indexes only neighbouring dimensions")
    return _look_up(c, c["self"], axes[0], [c["indices"][axis] for axis in axes], wraps=True)


def _index_select(c: Context) -> Value:
    return _look_up(c, c["self"], c.axis("dim", len(c.result.shape)), [c["index"]], wraps=False)


def _gather(c: Context) -> Value:
    found = c.builder.stored(c["self"])
    axis = c.axis("dim", len(found.shape))
    require(len(c["index"].shape) == len(found.shape), "it needs an index of the tensor's rank")
    table = Read(found.buffer, found.offset, found.strides)
    table = replace(table, strides=(*found.strides[:axis], 0, *found.strides[axis + 1 :]))
    dimensions = ((found.shape[axis], found.strides[axis]),)
    return Value(c["index"].shape, Lookup(table, (c["index"].term,), dimensions, wraps=False))


RULES = named(
    {
        "embedding": lambda c: _look_up(c, c["weight"], 0, [c["indices"]], wraps=False),
        "index": _index,
        "index_select": _index_select,
        "gather": _gather,
    }
)
