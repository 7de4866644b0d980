"""More operators that only rearrange."""

from intarsia.graph.sizes import call, quotient
from intarsia.native.codegen.nest_builder import nests_of
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import Read, Value
from intarsia.native.ops import layout
from intarsia.native.ops.context import Context, named, require


def _flip(c: Context) -> Value:
    value = c["self"]
    for axis in (dim % len(value.shape) for dim in c["dims"] if value.shape):
        value = value.narrow(axis, value.shape[axis] - 1, value.shape[axis], -1)
    return value


def _unfold(c: Context) -> Value:
    value = c.builder.settle(c["self"])
    axis, rank = c.axis("dimension", len(value.shape)), len(c.result.shape)
    windows = spread_axis(value, axis, 0, (c.result.shape[axis], c["step"]), (c["size"], 1))
    return windows.arrange([*(other for other in range(rank) if other != axis + 1), axis + 1])


def _diagonal(c: Context) -> Value:
    value, offset = c["self"], c["offset"]
    rows, columns = (c.axis(name, len(value.shape)) for name in ("dim1", "dim2"))

    def move(read: Read) -> Read:
        others = (stride for axis, stride in enumerate(read.strides) if axis not in (rows, columns))
        start = abs(offset) * read.strides[columns if offset > 0 else rows]
        return Read(read.buffer, read.offset + start, (*others, read.strides[rows] + read.strides[columns]))

    return value.restride(c.result.shape, move)


def _movedim(c: Context) -> Value:
    rank = len(c.result.shape)
    ends = ([c[name]] if isinstance(c[name], int) else c[name] for name in ("destination", "source"))
    moved = {to % rank: source % rank for to, source in zip(*ends, strict=True) if rank}
    others = (axis for axis in range(rank) if axis not in moved.values())
    return c["self"].arrange([moved[axis] if axis in moved else next(others) for axis in range(rank)])


def _roll(c: Context) -> Value:
    builder = c.builder
    value = c["self"] if c["dims"] else builder.reshape(c["self"], (c.result.numel,))
    for shift, dim in zip(c["shifts"], c["dims"] or [0], strict=True):
        require(value.shape and 0 not in value.shape, "it needs a tensor with elements here")
        source, axis = builder.settle(value), dim % len(value.shape)
        value, wrapped = builder.new(source.shape, source.dtype)[1], call("mod", shift, source.shape[axis])
        rest = source.shape[axis] - wrapped
        builder.write(source.narrow(axis, 0, rest), value.narrow(axis, wrapped, rest))
        builder.write(source.narrow(axis, rest, wrapped), value.narrow(axis, 0, wrapped))
    return builder.reshape(value, c.result.shape)


def _pad(c: Context) -> Value:
    mode = c["mode"] or {"aten.reflection": "reflect", "aten.replication": "replicate"}.get(c.node.kind[:-6])
    if mode in (None, "constant"):
        padded = layout.RULES["aten.pad"](c)
        assert isinstance(padded, Value)
        return padded
    builder, value, amounts = c.builder, c["self"], c["pad"] or c["padding"]
    require(all(isinstance(own, int) and own >= 0 for own in amounts), "it pads only by fixed amounts")
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        source, axis = builder.settle(value), len(value.shape) - 1 - number
        size = source.shape[axis]
        first, last, step = {
            "reflect": (before, size - 2, -1),
            "replicate": (0, size - 1, 0),
            "circular": (size - before, 0, 1),
        }[mode]
        value = builder.new((*source.shape[:axis], *c.result.shape[axis:]), source.dtype)[1]
        builder.write(source, value.narrow(axis, before, size))
        builder.write(source.narrow(axis, first, before, step), value.narrow(axis, 0, before))
        builder.write(source.narrow(axis, last, after, step), value.narrow(axis, before + size, after))
    return value


def _upsample(c: Context) -> Value:
    value = c.builder.settle(c["input"] or c["self"])
    for axis in reversed(range(2, len(value.shape))):
        factor = quotient(c.result.shape[axis], value.shape[axis])
        scales = c["scale_factors"] or ()
        require(factor and all(own == int(own) for own in scales), "it enlarges only by whole factors")
        value = spread_axis(value, axis, 0, (value.shape[axis], 1), (factor or 1, 0))
    return c.builder.reshape(value, c.result.shape)


def _shuffle(c: Context) -> Value:
    builder, factor = nests_of(c), c["upscale_factor"]
    *batch, _, height, width = c["self"].shape
    split = builder.reshape(c["self"], (*batch, c.result.shape[-3], factor, factor, height, width))
    order = [*range(len(batch) + 1), *(len(batch) + axis for axis in (3, 1, 4, 2))]
    return builder.reshape(split.arrange(order), c.result.shape)


RULES = named(
    {
        "flip": _flip,
        "unfold": _unfold,
        "diagonal": _diagonal,
        "movedim": _movedim,
        "roll": _roll,
        "pad reflection_pad1d reflection_pad2d reflection_pad3d": _pad,
        "replication_pad1d replication_pad2d replication_pad3d": _pad,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample,
        "pixel_shuffle": _shuffle,
    }
)
