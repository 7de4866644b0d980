"""Operators that read a table at computed indices, each of which is checked."""

import math
from dataclasses import replace
from typing import Any

import torch

from intarsia.graph.sizes import quotient
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import (
    Lookup,
    Number,
    Read,
    Value,
    cast,
)
from intarsia.native.ops.context import Context, named, require

_SUM, _MEAN, _MAX = range(3)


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


def _embedding_bag(c: Context) -> Value:
    b, table, mode = c.builder, c.builder.stored(c.floats("weight")), c["mode"]
    (bags, width), (count,) = c.result.shape, c["indices"].shape
    b.limit_plain_work(count * width)
    rows, span = _bags(b, c["offsets"], bags, count, c["include_last_offset"])

    def by_bag(flat: Value) -> Value:
        return spread_axis(flat, 0, 0, *rows).broadcast((bags, width, rows[2][0]))

    indices = by_bag(c["indices"])
    entry = Read(table.buffer, table.offset, (0, table.strides[1], 0))
    found = Value(indices.shape, Lookup(entry, (indices.term,), ((table.shape[0], table.strides[0]),), False))
    if c["per_sample_weights"]:
        found = b.formula("{0} * {1}", found, by_bag(c["per_sample_weights"]))
    sizes = b.formula("{1} - {0}", *span) if span else rows[2][0]
    if c["padding_idx"] >= 0:
        counts = b.formula("{0} != {1}", indices, Value((), Number(c["padding_idx"], torch.int64)))
        found = b.formula("{0} ? {1} : {2}", counts, found, -math.inf if mode == _MAX else 0)
        sizes = b.fold("sum", counts.narrow(1, 0, 1), [2], span=span)
    result = b.fold("max" if mode == _MAX else "sum", found, [2], span=span)
    if mode != _SUM:
        result = b.formula("{1} > 0 ? {0} / {1} : 0" if mode == _MEAN else "{1} > 0 ? {0} : 0", result, sizes)
    return result.arrange([0, 1])


def _bags(b: NestBuilder, offsets: Value, bags: Any, count: Any, has_end: bool) -> tuple[Any, list[Value]]:
    """How the flat indices spread over bags, columns and members, and the ends of unequal bags."""
    step = offsets.term
    if (
        isinstance(step, Read)
        and not step.buffer
        and step.offset == 0
        and quotient(count, bags) == step.strides[0]
    ):
        return [(bags, step.strides[0]), (1, 0), (step.strides[0], 1)], []
    offsets = Value(offsets.shape, cast(offsets.term, torch.int64))
    if not has_end:
        whole = b.new((bags + 1,), torch.int64)[1]
        b.write(offsets, whole.narrow(0, 0, bags))
        b.write(Value((1,), Number(count, torch.int64)), whole.narrow(0, bags, 1))
        offsets = whole
    ends = [offsets.narrow(0, start, bags).arrange([0, None, None]) for start in (0, 1)]
    return [(bags, 0), (1, 0), (count, 1)], ends


RULES = named(
    {
        "embedding": lambda c: _look_up(c, c["weight"], 0, [c["indices"]], wraps=False),
        "index": _index,
        "index_select": _index_select,
        "gather": _gather,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    }
)
