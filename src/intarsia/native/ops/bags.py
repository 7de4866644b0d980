"""Embedding bags."""

import math
from typing import Any

import torch

from intarsia.graph.sizes import quotient
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Pointer
from intarsia.native.ir.values import Lookup, Number, Read, Value, cast
from intarsia.native.ops.context import Context, named, require, tuned

_SUM, _MEAN, _MAX = range(3)


def _bags(c: Context) -> Value:
    builder, weight, factors = c.builder, c.floats("weight"), c["per_sample_weights"]
    indices, offsets = (Value(x.shape, cast(x.term, torch.int64)) for x in (c["indices"], c["offsets"]))
    ranks = [len(value.shape) for value in (weight, indices, offsets)]
    require(ranks == [2, 1, 1] and c["mode"] in (_SUM, _MEAN, _MAX), "its arguments don't make bags")
    require(not factors or factors.shape == indices.shape, "its weights don't match its indices")
    table, bags = builder.rows(weight), offsets.shape[0] - bool(c["include_last_offset"])
    out, result = builder.new((bags, weight.shape[1]))
    builder.call(
        "bags",
        [out],
        table=table.pointer,
        factors=builder.rows(c.floats("per_sample_weights")).pointer if factors else 0,
        indices=builder.rows(indices).pointer,
        offsets=builder.rows(offsets).pointer,
        table_rows=table.shape[0],
        table_row=table.strides[0],
        width=table.shape[1],
        count=indices.shape[0],
        offset_count=offsets.shape[0],
        bags=bags,
        mode=c["mode"],
        padding=c["padding_idx"],
        out=Pointer(out),
    )
    return result


def _bags_nests(c: Context) -> Value:
    b, table, mode = c.builder, c.builder.stored(c.floats("weight")), c["mode"]
    (bags, width), (count,) = c.result.shape, c["indices"].shape
    rows, span = _members(b, c["offsets"], bags, count, c["include_last_offset"])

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


def _members(b: NestBuilder, offsets: Value, bags: Any, count: Any, has_end: bool) -> tuple[Any, list[Value]]:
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


RULES = named({"_embedding_bag _embedding_bag_forward_only": tuned(_bags, _bags_nests)})
