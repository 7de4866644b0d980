"""Sums, extremes, moments and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from intarsia.graph.sizes import Size, product
from intarsia.native.codegen.nest_builder import NestBuilder, nests_of, positions
from intarsia.native.ir.nests import Fold
from intarsia.native.ir.values import Value
from intarsia.native.ops import pointwise
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.pointwise import BOOL, FLOAT, cast

Reduce = Callable[[Context, NestBuilder, Value, Sequence[int]], Value | list[Value]]
# Positions up to this are exact in fp32, in which they vectorize.
_EXACT_POSITIONS = 2**22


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
        b, value, dims = nests_of(c), c["self"], c["dim"]
        rank = len(value.shape)
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        results = reduce(c, b, value, sorted({dim % rank for dim in dims if rank}))
        pairs = zip(results if isinstance(results, list) else [results], c.node.outputs, strict=False)
        return [b.reshape(own, c.region.types[name].shape) for own, name in pairs]

    return lower


def _as(value: Value, dtype: torch.dtype) -> Value:
    return Value(value.shape, cast(value.term, dtype))


def _folding(fold: Fold) -> Reduce:
    return lambda c, b, value, axes: b.fold(fold, _as(value, c.result.dtype), axes)


def _truth(fold: Fold) -> Reduce:
    return lambda c, b, value, axes: b.formula(
        "{0} > 0", b.fold(fold, _as(_as(value, BOOL), FLOAT), axes), dtype=c.result.dtype
    )


def _extreme(fold: Fold) -> Reduce:
    """The value, and the first position that has it. A nest that nothing reads is dropped later."""

    def reduce(c: Context, b: NestBuilder, value: Value, axes: Sequence[int]) -> list[Value]:
        value = b.settle(value)
        if len(axes) != 1:
            value, axes = b.reshape(value, (product(value.shape),)), [0]
        best, size = b.settle(b.fold(fold, value, axes)), value.shape[axes[0]]
        dtype, narrow = (FLOAT, "(int32_t)") if b.typical(size) < _EXACT_POSITIONS else (torch.int64, "")
        template = f"({{0}} == {{1}}) | ({{0}} != {{0}}) ? {narrow}{{2}} : 2147483647"
        where = b.formula(template, value, best, positions(value.shape, axes[0]), dtype=dtype)
        return [best, _as(b.fold("min", where, axes), torch.int64)][c.node.kind.startswith("aten.arg") :]

    return reduce


def _extreme_or_pairwise(fold: Fold) -> Rule:
    def lower(c: Context) -> Value | list[Value]:
        rule = pointwise.RULES[c.node.kind] if c["other"] is not None else _over_dims(_extreme(fold))
        return rule(c)

    return lower


def _variance(c: Context, b: NestBuilder, _: Value, axes: Sequence[int]) -> list[Value]:
    correction = c["unbiased"] if c["correction"] is None else c["correction"]
    variance, mean = moments(b, b.settle(c.floats("self")), axes, 1 if correction is None else correction)
    return [b.formula("sqrtf({0})", variance) if "std" in c.node.kind else variance, mean]


def _norm(c: Context, b: NestBuilder, _: Value, axes: Sequence[int]) -> Value:
    value, order = c.floats("self"), c["ord"]
    if math.isinf(order):
        return b.fold("max" if order > 0 else "min", b.formula("fabsf({0})", value), axes)
    known = {0: ("{0} != 0", "{0}"), 1: ("fabsf({0})", "{0}"), 2: ("{0} * {0}", "sqrtf({0})")}
    inner, outer = known.get(order, ("powf(fabsf({0}), {1})", "powf({0}, 1 / {1})"))
    power = [order] * (order not in known)
    return b.formula(outer, b.fold("sum", b.formula(inner, value, *power), axes), *power)


def _log_sum_exp(c: Context, b: NestBuilder, _: Value, axes: Sequence[int]) -> Value:
    value = b.settle(c.floats("self"))
    top = b.settle(b.formula("fabsf({0}) == INFINITY ? 0 : {0}", b.fold("max", value, axes)))
    return b.formula(
        "logarithm({0}) + {1}", b.fold("sum", b.formula("exponential({0} - {1})", value, top), axes), top
    )


def _scanning(fold: Fold) -> Rule:
    def lower(c: Context) -> Value:
        require(len(c.node.outputs) == 1 or c.node.outputs[1] not in c.region.readers, "it scans no indices")
        value = _as(c["self"], c.result.dtype)
        return nests_of(c).scan(fold, value, c.axis("dim", len(value.shape))) if value.shape else value

    return lower


def _pool_adaptively(c: Context) -> Value:
    """Only where the windows are all alike."""
    b, value, fold = nests_of(c), c.floats("self"), "max" if "max" in c.node.kind else "sum"
    first = len(value.shape) - len(c["output_size"])
    pairs: list[tuple[Any, Any]] = list(zip(value.shape[first:], c.result.shape[first:], strict=True))
    require(
        all(
            count == 1 or (isinstance(size, int) and count != 0 and size % count == 0)
            for size, count in pairs
        ),
        "its windows must be of one size",
    )
    windows = b.reshape(
        value, (*value.shape[:first], *(n for size, count in pairs for n in (count, size // count)))
    )
    axes = range(first + 1, len(windows.shape), 2)
    return b.reshape(
        b.fold("max", windows, axes) if fold == "max" else mean_of(b, windows, axes), c.result.shape
    )


RULES = named(
    {
        "sum": _over_dims(_folding("sum")),
        "prod": _over_dims(_folding("product")),
        "amax": _over_dims(_folding("max")),
        "amin": _over_dims(_folding("min")),
        "mean": _over_dims(lambda c, b, _, axes: mean_of(b, c.floats("self"), axes)),
        "nansum": _over_dims(
            lambda c, b, _, axes: b.fold("sum", b.formula("{0} != {0} ? 0 : {0}", c.floats("self")), axes)
        ),
        "count_nonzero": _over_dims(
            lambda c, b, x, axes: b.fold("sum", _as(_as(x, BOOL), torch.int64), axes)
        ),
        "aminmax": _over_dims(lambda c, b, x, axes: [b.fold("min", x, axes), b.fold("max", x, axes)]),
        "any": _over_dims(_truth("max")),
        "all": _over_dims(_truth("min")),
        "max": _extreme_or_pairwise("max"),
        "min": _extreme_or_pairwise("min"),
        "argmax": _over_dims(_extreme("max")),
        "argmin": _over_dims(_extreme("min")),
        "var std var_mean std_mean": _over_dims(_variance),
        "linalg_vector_norm": _over_dims(_norm),
        "logsumexp": _over_dims(_log_sum_exp),
        "cumsum": _scanning("sum"),
        "cumprod": _scanning("product"),
        "cummax": _scanning("max"),
        "cummin": _scanning("min"),
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _pool_adaptively,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": _pool_adaptively,
    }
)
