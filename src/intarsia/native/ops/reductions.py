"""Normalization, softmax and sums."""

import torch

from intarsia.graph.sizes import product
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import Apply, Value
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.pointwise import FLOAT, apply, cast


def _along_rows(builder: Builder, kernel: str, value: Value, width_axes: int, *more: Argument) -> Value:
    """Call a kernel that starts with the `Rows` struct."""
    matrix = builder.rows(value, width_axes)
    out, result = builder.new(value.shape, value.dtype)
    builder.call(kernel, [matrix.pointer, matrix.strides[0], *matrix.shape, Pointer(out), *more], [out])
    return result


def _along_axis(c: Context, kernel: str, value: Value, *more: Argument) -> Value:
    rank = len(value.shape)
    axis = c.axis("dim", rank)
    swap = [rank - 1 if other == axis else axis if other == rank - 1 else other for other in range(rank)]
    return _along_rows(c.builder, kernel, value.arrange(swap), 1, *more).arrange(swap)


def _layer_norm(c: Context) -> Value:
    value, axes = c.floats("input"), len(c["normalized_shape"])
    affine: list[Argument] = []
    for factor in (c["weight"], c["bias"]):
        fits = factor is None or (factor.shape == value.shape[-axes:] and factor.dtype == FLOAT)
        require(fits and 0 < axes <= len(value.shape), "its weights don't match its input")
        affine.append(0 if factor is None else c.builder.rows(factor, axes).pointer)
    epsilon = torch.finfo(FLOAT).eps if c["eps"] is None else float(c["eps"])
    centred, widens = c.node.kind != "aten.rms_norm", not c["spelled_out"]
    return _along_rows(c.builder, "normalize", value, axes, int(centred), int(widens), epsilon, *affine)


def _group_norm(c: Context) -> Value:
    value, groups = c.floats("input"), c["num_groups"]
    batches, channels, *rest = value.shape
    grouped = c.builder.reshape(value, (batches, groups, channels // groups, *rest))
    normal = _along_rows(c.builder, "normalize", grouped, 1 + len(rest), 1, 1, float(c["eps"]), 0, 0)
    gain, bias = (
        default if c[name] is None else c[name].arrange([0, *[None] * len(rest)])
        for name, default in (("weight", 1), ("bias", 0))
    )
    return apply(c, "{0} * {1} + {2}", c.builder.reshape(normal, value.shape), gain, bias)


def _softmax(c: Context) -> Value:
    return _along_axis(c, "softmax", c.floats("self"), int("log" in c.node.kind))


def _running_sum(c: Context) -> Value:
    require(c.result.dtype == torch.int64, "it has running sums only of integers")
    return _along_axis(c, "running_sum", Value(c["self"].shape, cast(c["self"].term, torch.int64)))


def _sum_over(c: Context, value: Value, dims: list[int] | None) -> Value:
    rank = len(value.shape)
    require(rank and c.result.dtype == FLOAT, f"it has no kernel for this operator on {c.result.dtype}")
    summed = sorted({axis % rank for axis in dims or range(rank)})
    kept, order = [axis for axis in range(rank) if axis not in summed], c.builder.memory_order(value)
    # Dimensions that lie inside the summed ones in memory, such as an image's channels, can stay there.
    innermost = max(map(order.index, summed))
    split = max((n + 1 for n, axis in enumerate(kept) if order.index(axis) < innermost), default=0)
    before, after = kept[:split], kept[split:]
    sizes = [product(value.shape[axis] for axis in axes) for axes in (before, summed, after)]
    flat = c.builder.rows(value.arrange([*before, *summed, *after]), rank)
    out, result = c.builder.new((sizes[0], sizes[2]))
    c.builder.call("sum", [flat.pointer, *sizes, Pointer(out)], [out])
    result = c.builder.reshape(result, c.result.shape)
    return (
        result
        if c.node.kind in ("aten.sum", "aten.linalg_vector_norm")
        else apply(c, "{0} / {1}", result, sizes[1])
    )


def _vector_norm(c: Context) -> Value:
    value = c.floats("self")
    require(c["ord"] == 2, "it has only the L2 norm")
    squares = Value(value.shape, Apply("{0} * {0}", (value.term,), FLOAT))
    return apply(c, "sqrtf({0})", _sum_over(c, squares, c["dim"]))


def _global_pool(c: Context) -> Value:
    require(all(size == 1 for size in c["output_size"]), "it pools only down to one value")
    return _sum_over(c, c.floats("self"), list(range(-len(c["output_size"]), 0)))


RULES = named(
    {
        "layer_norm native_layer_norm rms_norm": _layer_norm,
        "group_norm": _group_norm,
        "softmax _softmax log_softmax _log_softmax": _softmax,
        "cumsum": _running_sum,
        "sum mean": lambda c: _sum_over(c, c.floats("self"), c["dim"]),
        "linalg_vector_norm": _vector_norm,
        "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d": _global_pool,
    }
)
