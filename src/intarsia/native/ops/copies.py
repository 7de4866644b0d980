"""Operators that copy their operands into new places."""

import itertools
from collections.abc import Sequence

from intarsia.graph.sizes import Size, call, quotient
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import Shape, Term, Value
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.pointwise import operand
from intarsia.native.ops.views import whole

# A loop over so few values costs more than they do, so each of them gets a pass instead.
_SHORT_AXIS = 8


def _concatenate(c: Context) -> Value:
    rank = len(c.result.shape)
    axis = c.axis("dim", rank)
    parts = [part for part in c["tensors"] if part.shape != (0,) or c.node.kind == "aten.stack"]
    parts = [part.to(c.result.dtype) for part in parts]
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


def with_borders(
    builder: Builder, value: Value, shape: Shape, amounts: Sequence[tuple[Size, Size]], fill: Term
) -> Value:
    """`amounts` go before and after each axis, from the last one backwards. No place is written twice."""
    padded = inner = builder.new_like(value, shape)
    for number, (before, after) in enumerate(amounts):
        axis = len(value.shape) - 1 - number
        for start, length in ((0, before), (before + value.shape[axis], after)):
            if length:
                border = inner.narrow(axis, start, length)
                builder.write(Value(border.shape, fill), border)
        inner = inner.narrow(axis, before, value.shape[axis])
    builder.write(value, inner)
    return padded


def _is_plain(*amounts: Size) -> bool:
    return all(isinstance(amount, int) and amount >= 0 for amount in amounts)


def _cropped(value: Value, amounts: Sequence[tuple[Size, Size]]) -> tuple[Value, list[tuple[Size, Size]]]:
    """Without what negative amounts take away, and the amounts that are then left to add."""
    added = []
    for number, (before, after) in enumerate(amounts):
        axis = len(value.shape) - 1 - number
        start, end = (call("max", -amount, 0) for amount in (before, after))
        added.append((before + start, after + end))
        value = value.narrow(axis, start, value.shape[axis] - start - end)
    return value, added


def _edges(mode: str, size: Size, before: Size, after: Size) -> list[tuple[Size, Size, Size, Size]]:
    """An axis's inside and both edges: each one's start, length and step in the source, and its place."""
    start: Size = 0
    inside, left, right, total = size, before, after, before + size + after
    if not _is_plain(before, after):
        # An edge may mirror what the other end has cropped.
        left, right = (call("min", call("max", amount, 0), total) for amount in (before, after))
        start, inside = call("max", -before, 0), total - left - right
    past = total - right - before - size
    first, last, step = {
        "reflect": (before, size - 2 - past, -1),
        "replicate": (0, size - 1, 0),
        "circular": (size - before, past, 1),
    }[mode]
    return [(start, inside, 1, left), (first, left, step, 0), (last, right, step, total - right)]


def _pad(c: Context) -> Value:
    builder, value, given = c.builder, c["self"], c["pad"] or c["padding"] or []
    mode = c["mode"] or {"aten.reflection": "reflect", "aten.replication": "replicate"}.get(c.node.kind[:-6])
    amounts = list(zip(given[::2], given[1::2], strict=True))
    if mode in (None, "constant", "circular") and not _is_plain(*given):
        value, amounts = _cropped(whole(builder, value), amounts)
    if mode in (None, "constant"):
        return with_borders(builder, value, c.result.shape, amounts, operand(c, c["value"] or 0, value.dtype))
    source, parts_by_axis = builder.settle(value), []
    for number, (before, after) in enumerate(amounts):
        axis = len(source.shape) - 1 - number
        parts_by_axis.append(
            [(axis, *part) for part in _edges(mode, source.shape[axis], before, after) if part[1] != 0]
        )
    padded = builder.new_like(source, c.result.shape)
    # The inside, each edge and each corner come straight from the source, so it all takes one pass.
    for region in itertools.product(*parts_by_axis):
        piece, into = source, padded
        for axis, start, length, step, place in region:
            piece, into = piece.narrow(axis, start, length, step), into.narrow(axis, place, length)
        builder.write(piece, into)
    return padded


def _repeat(c: Context) -> Value:
    counts, value = c["repeats"], c.builder.settle(c["self"])
    shape = (1,) * (len(counts) - len(value.shape)) + value.shape
    spaced = value.broadcast(shape).arrange([item for axis in range(len(shape)) for item in (None, axis)])
    tiled = spaced.broadcast(tuple(size for pair in zip(counts, shape, strict=True) for size in pair))
    return c.builder.reshape(tiled, c.result.shape)


def _flip(c: Context) -> Value:
    value = c["self"]
    for axis in (dim % len(value.shape) for dim in c["dims"] if value.shape):
        value = value.narrow(axis, value.shape[axis] - 1, value.shape[axis], -1)
    if not c.builder.has_kernels:
        return value
    # The tuned kernels read only forwards.
    c.builder.write(value, result := c.builder.new_like(c["self"], value.shape))
    return result


def _roll(c: Context) -> Value:
    builder = c.builder
    if 0 in c.result.shape or not c.result.shape:
        return c["self"]
    value = c["self"] if c["dims"] else builder.reshape(c["self"], (c.result.numel,))
    for shift, dim in zip(c["shifts"], c["dims"] or [0], strict=True):
        source, axis = builder.settle(value), dim % len(value.shape)
        value, wrapped = builder.new_like(source, source.shape), call("mod", shift, source.shape[axis])
        rest = source.shape[axis] - wrapped
        builder.write(source.narrow(axis, 0, rest), value.narrow(axis, wrapped, rest))
        builder.write(source.narrow(axis, rest, wrapped), value.narrow(axis, 0, wrapped))
    return builder.reshape(value, c.result.shape)


def _interleave(c: Context, source: Value, parts: Value, first: int) -> Value:
    """From `first` on, `parts` has two axes for each of the result's: the source's own, and a factor."""
    if not c.builder.has_kernels:
        return c.builder.reshape(parts, c.result.shape)
    result = into = c.builder.new_like(source, c.result.shape)
    for axis in range(first, len(parts.shape), 2):
        size, factor = parts.shape[axis : axis + 2]
        into = spread_axis(into, axis, 0, (size, factor), (factor, 1))
    last, factor = len(parts.shape) - 1, parts.shape[-1]
    if isinstance(factor, int) and factor <= _SHORT_AXIS:
        for phase in range(factor):
            c.builder.write(parts.narrow(last, phase, 1), into.narrow(last, phase, 1))
    else:
        c.builder.write(parts, into)
    return result


def _upsample(c: Context) -> Value:
    source = parts = c.builder.settle(c["input"] or c["self"])
    scales = c["scale_factors"] or [c[f"scales{axis}"] or 1 for axis in ("", "_d", "_h", "_w")]
    for axis in reversed(range(2, len(source.shape))):
        factor = quotient(c.result.shape[axis], source.shape[axis])
        require(factor and all(scale == int(scale) for scale in scales), "it enlarges only by whole factors")
        parts = spread_axis(parts, axis, 0, (source.shape[axis], 1), (factor or 1, 0))
    return _interleave(c, source, parts, 2)


def _shuffle(c: Context) -> Value:
    source, factor = c["self"], c["upscale_factor"]
    axis = len(source.shape) - 3
    split = spread_axis(
        source, axis, 0, (c.result.shape[axis], factor * factor), (factor, factor), (factor, 1)
    )
    order = [*range(axis + 1), *(axis + other for other in (3, 1, 4, 2))]
    return _interleave(c, source, split.arrange(order), axis + 1)


def _unshuffle(c: Context) -> Value:
    blocks, factor, axis = c["self"], c["downscale_factor"], len(c.result.shape) - 2
    for other in (axis + 1, axis):
        blocks = spread_axis(blocks, other, 0, (c.result.shape[other], factor), (factor, 1))
    result = c.builder.new_like(c["self"], c.result.shape)
    channels = blocks.shape[axis - 1], factor * factor
    into = spread_axis(result, axis - 1, 0, channels, (factor, factor), (factor, 1))
    c.builder.write(blocks.arrange([*range(axis), axis + 1, axis + 3, axis, axis + 2]), into)
    return result


RULES = named(
    {
        "cat stack": _concatenate,
        "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d": _pad,
        "replication_pad1d replication_pad2d replication_pad3d": _pad,
        "repeat": _repeat,
        "flip": _flip,
        "roll": _roll,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample,
        "pixel_shuffle": _shuffle,
        "pixel_unshuffle": _unshuffle,
    }
)
