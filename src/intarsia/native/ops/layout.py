"""Operators that move no data, and those that only gather it."""

from dataclasses import replace

import torch

from intarsia.graph.sizes import Size, call
from intarsia.native.ir.values import Lookup, Read, Value, terms
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.pointwise import operand


def _reshape(c: Context) -> Value:
    return c.builder.reshape(c["self"], c.result.shape)


def _expand(c: Context) -> Value:
    value = c["self"]
    return (value if value.is_cheap else c.builder.store(value)).broadcast(c.result.shape)


def _permute(c: Context) -> Value:
    return c["self"].arrange([axis % len(c.result.shape) for axis in c["dims"]])


def _transpose(c: Context) -> Value:
    axes = list(range(rank := len(c.result.shape)))
    if rank > 1:
        first, second = (0, 1) if c.node.kind == "aten.t" else (c.axis("dim0", rank), c.axis("dim1", rank))
        axes[first], axes[second] = second, first
    return c["self"].arrange(axes)


def _whole(c: Context) -> Value:
    """The operand of a slice. Its lookups are made first, since a bad index is an error wherever it lies."""
    value = c["self"]
    return c.builder.copy(value) if any(isinstance(term, Lookup) for term in terms(value.term)) else value


def _slice(c: Context) -> Value:
    value = _whole(c)
    axis = c.axis("dim", len(value.shape))
    size, start, length = value.shape[axis], c["start"] or 0, c.result.shape[axis]
    if not isinstance(start, int):
        # A symbolic start may count from either end: this adds the size exactly when it is negative.
        start = start - size * call("max", call("min", start, 0), -1)
        start = call("max", start, 0)
    elif start < 0:
        start = call("max", size + start, 0)
    return value.narrow(axis, 0 if length == size else start, length, c["step"] or 1)


def _select(c: Context) -> Value:
    value = _whole(c)
    axis, index = c.axis("dim", len(value.shape)), c["index"]
    start = index if isinstance(index, int) and index >= 0 else call("mod", index, value.shape[axis])
    return c.builder.reshape(value.narrow(axis, start, 1), c.result.shape)


def _split(c: Context) -> list[Value]:
    value = c["self"] if c["self"].is_cheap else c.builder.store(c["self"])
    axis = c.axis("dim", len(value.shape))
    parts: list[Value] = []
    start: Size = 0
    for name in c.node.outputs:
        shape = c.region.types[name].shape
        length = 1 if c.node.kind == "aten.unbind" else shape[axis]
        parts.append(c.builder.reshape(value.narrow(axis, start, length), shape))
        start = start + length
    return parts


def _concatenate(c: Context) -> Value:
    rank = len(c.result.shape)
    axis = c.axis("dim", rank)
    parts = [part for part in c["tensors"] if part.shape != (0,) or c.node.kind == "aten.stack"]
    require(all(part.dtype == c.result.dtype for part in parts), "it joins only tensors of one dtype")
    if c.node.kind == "aten.stack" or not parts:
        _, joined = c.builder.new(c.result.shape, c.result.dtype)
    else:
        joined = c.builder.new_like(parts[-1], c.result.shape)
    start: Size = 0
    for part in parts:
        if c.node.kind == "aten.stack":
            part = part.arrange([*range(axis), None, *range(axis, rank - 1)])
        c.builder.write(part, joined.narrow(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return joined


def _pad(c: Context) -> Value:
    value, amounts = c["self"], c["pad"]
    require(c["mode"] in (None, "constant"), "it pads only with a constant")
    require(
        all(isinstance(amount, int) and amount >= 0 for amount in amounts), "it pads only by fixed amounts"
    )
    inner = c.builder.new_like(value, c.result.shape)
    padded, fill = inner, Value(c.result.shape, operand(c, c["value"] or 0, c.result.dtype))
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = len(value.shape) - 1 - number
        for start, length in ((0, before), (before + value.shape[axis], after)):
            if length:
                border = inner.narrow(axis, start, length)
                c.builder.write(Value(border.shape, fill.term), border)
        inner = inner.narrow(axis, before, value.shape[axis])
    c.builder.write(value, inner)
    return padded


def _repeat(c: Context) -> Value:
    counts, value = c["repeats"], c.builder.settle(c["self"])
    shape = (1,) * (len(counts) - len(value.shape)) + value.shape
    spaced = value.broadcast(shape).arrange([item for axis in range(len(shape)) for item in (None, axis)])
    tiled = spaced.broadcast(tuple(size for pair in zip(counts, shape, strict=True) for size in pair))
    return c.builder.reshape(tiled, c.result.shape)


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
        "reshape flatten unflatten squeeze unsqueeze": _reshape,
        "expand expand_as broadcast_to": _expand,
        "permute": _permute,
        "transpose t": _transpose,
        "slice narrow": _slice,
        "select": _select,
        "split split_with_sizes chunk unbind": _split,
        "cat stack": _concatenate,
        "pad constant_pad_nd": _pad,
        "repeat": _repeat,
        "embedding": lambda c: _look_up(c, c["weight"], 0, [c["indices"]], wraps=False),
        "index": _index,
        "index_select": _index_select,
        "gather": _gather,
    }
)
