"""Sums, extremes, moments and scans."""

import math
from collections.abc import Callable, Sequence

import torch

from intarsia.graph.sizes import Size, product
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import Fold, positions
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import BOOL, FLOAT, Value
from intarsia.native.ops.context import Context, Rule, named, require, tuned
from intarsia.native.ops.lookups import gathered, with_dimensions
from intarsia.native.ops.pointwise import RULES as POINTWISE
from intarsia.native.ops.pointwise import apply, as_result

Reduce = Callable[[Context, NestBuilder, Value, Sequence[int]], Value | list[Value]]
# Positions up to this are exact in fp32, in which they vectorize.
_EXACT_POSITIONS = 2**22


def along_rows(builder: Builder, kernel: str, value: Value, width_axes: int, **more: Argument) -> Value:
    """Call a kernel that starts with the `Rows` struct."""
    matrix = builder.rows(value, width_axes)
    out, result = builder.new(value.shape, value.dtype)
    rows, width = matrix.shape
    r = abi.struct(
        "Rows", x=matrix.pointer, x_row=matrix.strides[0], rows=rows, width=width, out=Pointer(out)
    )
    builder.call(kernel, [out], r=r, **more)
    return result


def last_swapped_with(axis: int, rank: int) -> list[int]:
    return [rank - 1 if other == axis else axis if other == rank - 1 else other for other in range(rank)]


def along_axis(c: Context, kernel: str, value: Value, **more: Argument) -> Value:
    swap = last_swapped_with(c.axis("dim", len(value.shape)), len(value.shape))
    return along_rows(c.builder, kernel, value.arrange(swap), 1, **more).arrange(swap)


def sum_over(c: Context, value: Value, dims: list[int] | None) -> Value:
    """By the tuned kernel. It is the mean, unless the node is a sum or a norm."""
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
    c.builder.call(
        "sum", [out], x=flat.pointer, outer=sizes[0], count=sizes[1], inner=sizes[2], out=Pointer(out)
    )
    result = c.builder.reshape(result, c.result.shape)
    return (
        result
        if c.node.kind in ("aten.sum", "aten.linalg_vector_norm")
        else apply(c, "{0} / {1}", result, sizes[1])
    )


def _is_of_floats(c: Context) -> bool:
    return c["self"].dtype == c.result.dtype == FLOAT and bool(c["self"].shape)


def _sum(c: Context) -> Value:
    return sum_over(c, c["self"], c["dim"])


def _euclidean_norm(c: Context) -> Value:
    return apply(c, "sqrtf({0})", sum_over(c, c.builder.formula("{0} * {0}", c["self"]), c["dim"]))


def count_of(value: Value, axes: Sequence[int]) -> Size:
    return product(value.shape[axis] for axis in axes)


def mean_of(b: NestBuilder, value: Value, axes: Sequence[int]) -> Value:
    return b.formula("{0} / {1}", b.fold("sum", value, axes), count_of(value, axes))


def moments(b: NestBuilder, value: Value, axes: Sequence[int], correction: float = 0) -> tuple[Value, Value]:
    """The variance and the mean, in two passes, since one would lose the variance of values far from zero."""
    mean = b.settle(mean_of(b, value, axes))
    squares = b.fold("sum", b.formula("({0} - {1}) * ({0} - {1})", value, mean), axes)
    return b.formula("{0} / ({1} > {2} ? {1} - {2} : 0)", squares, count_of(value, axes), correction), mean


def _over_dims(reduce: Reduce) -> Rule:
    def lower(c: Context) -> list[Value]:
        b, value, dims = c.builder, c["self"], c["dim"]
        rank = len(value.shape)
        # An empty list means every dimension, but for `any` and `all`.
        if dims is None or (dims == [] and c.node.kind not in ("aten.any", "aten.all")):
            dims = range(rank)
        dims = [dims] if isinstance(dims, int) else dims
        results = reduce(c, b, value, sorted({dim % rank for dim in dims if rank}))
        results = results if isinstance(results, list) else [results]
        require(product(results[0].shape) == c.result.numel, "it needs dimensions to reduce")
        pairs = zip(results, c.node.outputs, strict=False)
        return [b.reshape(result, c.region.types[name].shape) for result, name in pairs]

    return lower


def _folding(fold: Fold) -> Reduce:
    return lambda c, b, value, axes: b.fold(fold, value.to(c.result.dtype), axes)


def _mean(c: Context, b: NestBuilder, value: Value, axes: Sequence[int]) -> Value:
    require(c.result.dtype == FLOAT, f"it has no kernel for this operator on {c.result.dtype}")
    return mean_of(b, value.to(FLOAT), axes)


def _truth(fold: Fold) -> Reduce:
    return lambda c, b, value, axes: b.fold(fold, value.to(BOOL), axes).to(c.result.dtype)


def _first_in_rows(b: NestBuilder, fold: Fold, value: Value, axis: int) -> list[Value]:
    swap = last_swapped_with(axis, len(value.shape))
    matrix = b.rows(turned := value.arrange(swap))
    (out, first), (rows, width) = b.new((*turned.shape[:-1], 1), torch.int64), matrix.shape
    b.require_positive(width)
    fields = {"x_row": matrix.strides[0], "rows": rows, "width": width, "sign": 1 if fold == "max" else -1}
    b.call("first_largest", [out], x=matrix.pointer, out=Pointer(out), **fields)
    return [gathered(b, value, axis, first := first.arrange(swap)), first]


def _first_in_nests(b: NestBuilder, fold: Fold, value: Value, axis: int) -> list[Value]:
    best, size = b.settle(b.fold(fold, value, [axis])), value.shape[axis]
    # A program runs at any size in its range, however far from the typical one.
    is_short = b.typical(size) < _EXACT_POSITIONS and (isinstance(size, int) or not b.has_kernels)
    dtype, narrow, beyond = (FLOAT, "(int32_t)", 2**31 - 1) if is_short else (torch.int64, "", 2**63 - 1)
    template = f"({{0}} == {{1}}) | ({{0}} != {{0}}) ? {narrow}{{2}} : {beyond}"
    where = b.formula(template, value, best, positions(value.shape, axis), dtype=dtype)
    return [best, b.fold("min", where, [axis]).to(torch.int64)]


def _extreme(fold: Fold) -> Reduce:
    """The value, and the first position that has it."""

    def reduce(c: Context, b: NestBuilder, value: Value, axes: Sequence[int]) -> list[Value]:
        gives_both = not c.node.kind.startswith("aten.arg")
        if gives_both and not c.is_used(1):
            return [b.fold(fold, value, axes)]
        value = b.settle(value)
        if len(axes) != 1:
            value, axes = b.reshape(value, (product(value.shape),)), [0]
        in_rows = b.has_kernels and value.dtype == FLOAT and b.memory_order(value)[-1] == axes[0]
        found = (_first_in_rows if in_rows else _first_in_nests)(b, fold, value, axes[0])
        return found if gives_both else found[1:]

    return reduce


def _extreme_or_pairwise(fold: Fold) -> Rule:
    pairwise, over_dims = POINTWISE[f"aten.{fold}imum"], _over_dims(_extreme(fold))
    return lambda c: over_dims(c) if c["other"] is None else pairwise(c)


def _variance(c: Context, b: NestBuilder, _: Value, axes: Sequence[int]) -> list[Value]:
    correction = c["unbiased"] if c["correction"] is None else c["correction"]
    variance, mean = moments(b, b.settle(c.floats("self")), axes, 1 if correction is None else correction)
    return [b.formula("sqrtf({0})", variance) if "std" in c.node.kind else variance, mean]


def _norm_of(b: NestBuilder, value: Value, axes: Sequence[int], order: float) -> Value:
    if math.isinf(order):
        return b.fold("max" if order > 0 else "min", b.formula("fabsf({0})", value), axes)
    known = {0.0: ("{0} != 0", "{0}"), 1: ("fabsf({0})", "{0}"), 2: ("{0} * {0}", "sqrtf({0})")}
    inner, outer = known.get(order, ("wide_pow(fabsf({0}), {1})", "wide_pow({0}, 1 / {1})"))
    power = [] if order in known else [order]
    return b.formula(outer, b.fold("sum", b.formula(inner, value, *power), axes), *power)


def _distances(c: Context) -> Value:
    b, (left, right) = c.builder, (c.builder.settle(c.floats(name)) for name in ("x1", "x2"))
    left = left.arrange([*range(len(left.shape) - 1), None, len(left.shape) - 1])
    right = right.arrange([*range(len(right.shape) - 2), None, len(right.shape) - 2, len(right.shape) - 1])
    gaps = b.formula("{0} - {1}", left, right)
    if gaps.shape[-1] == 0:
        return as_result(c, 0)
    return b.reshape(_norm_of(b, gaps, [len(gaps.shape) - 1], c["p"]), c.result.shape)


def _log_sum_exp(c: Context, b: NestBuilder, _: Value, axes: Sequence[int]) -> Value:
    value = b.settle(c.floats("self"))
    top = b.settle(b.formula("fabsf({0}) == INFINITY ? 0 : {0}", b.fold("max", value, axes)))
    return b.formula(
        "logarithm({0}) + {1}", b.fold("sum", b.formula("exponential({0} - {1})", value, top), axes), top
    )


def _scanning(fold: Fold) -> Rule:
    def lower(c: Context) -> list[Value]:
        b, value = c.builder, with_dimensions(c["self"].to(c.result.dtype))
        axis = c.axis("dim", len(value.shape))
        results = [b.scan(fold, value, axis)]
        if c.is_used(1):
            # The position is the last at which the extreme was reached.
            template, here = "({0} == {1}) | ({0} != {0}) ? {2} : 0", positions(value.shape, axis)
            results.append(b.scan("max", b.formula(template, value, *results, here, dtype=torch.int64), axis))
        return [b.reshape(result, c.result.shape) for result in results]

    return lower


RULES = named(
    {
        "sum": tuned(_sum, _over_dims(_folding("sum")), _is_of_floats),
        "prod": _over_dims(_folding("product")),
        "amax": _over_dims(_folding("max")),
        "amin": _over_dims(_folding("min")),
        "mean": tuned(_sum, _over_dims(_mean), _is_of_floats),
        "nansum": _over_dims(
            lambda c, b, _, axes: b.fold("sum", b.formula("{0} != {0} ? 0 : {0}", c.floats("self")), axes)
        ),
        "count_nonzero": _over_dims(lambda c, b, x, axes: b.fold("sum", x.to(BOOL).to(torch.int64), axes)),
        "aminmax": _over_dims(lambda c, b, x, axes: [b.fold("min", x, axes), b.fold("max", x, axes)]),
        "any": _over_dims(_truth("max")),
        "all": _over_dims(_truth("min")),
        "max": _extreme_or_pairwise("max"),
        "min": _extreme_or_pairwise("min"),
        "argmax": _over_dims(_extreme("max")),
        "argmin": _over_dims(_extreme("min")),
        "var std var_mean std_mean": _over_dims(_variance),
        "linalg_vector_norm": tuned(
            _euclidean_norm,
            _over_dims(lambda c, b, _, axes: _norm_of(b, c.floats("self"), axes, c["ord"])),
            lambda c: _is_of_floats(c) and c["ord"] == 2,
        ),
        "_cdist_forward": _distances,
        "logsumexp": _over_dims(_log_sum_exp),
        "cumsum": _scanning("sum"),
        "cumprod": _scanning("product"),
        "cummax": _scanning("max"),
        "cummin": _scanning("min"),
    }
)
