"""Operators that move no data: they only change where a formula reads."""

from collections.abc import Callable

from intarsia.graph.sizes import Expr, Size, call
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import Read, Shape, Value, may_fail
from intarsia.native.ops.context import Context, Rule, named, require


def _reshape(c: Context) -> Value:
    require(c["dtype"] is None, "it doesn't read the bits of one dtype as another")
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


def _movedim(c: Context) -> Value:
    rank = len(c.result.shape)
    ends = ([c[name]] if isinstance(c[name], int) else c[name] for name in ("destination", "source"))
    moved = {to % rank: source % rank for to, source in zip(*ends, strict=True) if rank}
    others = (axis for axis in range(rank) if axis not in moved.values())
    return c["self"].arrange([moved[axis] if axis in moved else next(others) for axis in range(rank)])


def whole(builder: Builder, value: Value) -> Value:
    """The operand of a slice, with its checks made: a bad index or divisor is an error wherever it lies."""
    return builder.copy(value) if may_fail(value.term) else value


def sliced(c: Context, value: Value, shape: Shape) -> Value:
    axis = c.axis("dim", len(value.shape))
    size, start, length = value.shape[axis], c["start"] or 0, shape[axis]
    require(isinstance(start, int | Expr), "it needs a number to start at")
    if not isinstance(start, int):
        # A symbolic start may count from either end: this adds the size exactly when it is negative.
        start = start - size * call("max", call("min", start, 0), -1)
        start = call("max", start, 0)
    elif start < 0:
        start = call("max", size + start, 0)
    # A step past the end is never taken, and could overflow as a stride.
    return value.narrow(
        axis, 0 if length in (0, size) else start, length, 1 if length in (0, 1) else c["step"] or 1
    )


def one_of(c: Context, value: Value, shape: Shape) -> Value:
    axis, index = c.axis("dim", len(value.shape)), c["index"]
    start = index if isinstance(index, int) and index >= 0 else call("mod", index, value.shape[axis])
    return value.narrow(axis, start, 1).arrange([other for other in range(len(value.shape)) if other != axis])


def _part(view: Callable[[Context, Value, Shape], Value]) -> Rule:
    return lambda c: view(c, whole(c.builder, c["self"]), c.result.shape)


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


def _unfold(c: Context) -> Value:
    value = c.builder.settle(c["self"])
    if not value.shape:
        return value.broadcast(c.result.shape)
    axis, rank = c.axis("dimension", len(value.shape)), len(c.result.shape)
    windows = spread_axis(value, axis, 0, (c.result.shape[axis], c["step"]), (c["size"], 1))
    return windows.arrange([*(other for other in range(rank) if other != axis + 1), axis + 1])


def diagonal(c: Context, value: Value, shape: Shape) -> Value:
    offset = c["offset"]
    require(isinstance(offset, int), "its offset must be fixed")
    rows, columns = (c.axis(name, len(value.shape)) for name in ("dim1", "dim2"))

    def move(read: Read) -> Read:
        others = (stride for axis, stride in enumerate(read.strides) if axis not in (rows, columns))
        start = abs(offset) * read.strides[columns if offset > 0 else rows]
        return Read(read.buffer, read.offset + start, (*others, read.strides[rows] + read.strides[columns]))

    return value.restride(shape, move)


RULES = named(
    {
        "alias clone": lambda c: c["self"],
        "reshape view flatten unflatten squeeze unsqueeze": _reshape,
        "expand expand_as broadcast_to": _expand,
        "permute": _permute,
        "transpose t": _transpose,
        "movedim": _movedim,
        "slice narrow": _part(sliced),
        "select": _part(one_of),
        "split split_with_sizes chunk unbind": _split,
        "unfold": _unfold,
        "diagonal": _part(diagonal),
    }
)
