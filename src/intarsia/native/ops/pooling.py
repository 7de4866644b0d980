"""Pooling over windows, and down to a given size."""

import math

from intarsia.graph.sizes import quotient
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import (
    FLOAT,
    Number,
    UnsupportedError,
    Value,
)
from intarsia.native.ops.context import Context, named, require, tuned
from intarsia.native.ops.reductions import mean_of, sum_over
from intarsia.native.ops.windows import (
    LARGEST,
    MEAN,
    as_image,
    as_result,
    per_axis,
    slides_of,
    sliding,
    within_channels,
)


def _taps(c: Context) -> list[int]:
    return per_axis(c["kernel_size"], int(c.node.kind.removesuffix("_with_indices")[-2]))


def _pool(c: Context) -> Value:
    image, window = as_image(c, c.floats("self"), _taps(c))
    kind, divisor = LARGEST, 0
    if "avg" in c.node.kind:
        counts_padding = c["count_include_pad"] and (window.y.padding or window.x.padding)
        require(not (counts_padding and c["ceil_mode"]), "it has no padded average with ceil_mode")
        kind, divisor = MEAN, c["divisor_override"] or (window.taps if counts_padding else 0)
    return as_result(
        c, within_channels(c.builder, image, window, kind=kind, divisor=divisor, weights=0), window
    )


def _pool_nests(c: Context) -> Value:
    b, value = c.builder, c.floats("self")
    slides = slides_of(c, value, _taps(c))

    def fold(image: Value, fill: float) -> Value:
        windows, kept = sliding(b, image, slides, fill, c["ceil_mode"]), range(len(image.shape))
        return b.fold("max" if fill else "sum", windows, range(len(kept), len(windows.shape))).arrange(kept)

    if "max" in c.node.kind:
        return fold(value, -math.inf)
    is_padded = any(slide.padding for slide in slides)
    count = c["divisor_override"] or math.prod(slide.taps for slide in slides)
    if not c["divisor_override"] and (c["ceil_mode"] or (is_padded and not c["count_include_pad"])):
        require(not (is_padded and c["count_include_pad"]), "it has no padded average with ceil_mode")
        count = fold(Value(value.shape[-len(slides) :], Number(1.0, FLOAT)), 0)
    return b.formula("{0} / {1}", fold(value, 0), count)


def _pool_globally(c: Context) -> Value:
    return sum_over(c, c.floats("self"), list(range(-len(c["output_size"]), 0)))


def _pool_adaptively(c: Context) -> Value:
    b, value = c.builder, c.floats("self")
    first = len(value.shape) - len(c["output_size"])
    for axis in reversed(range(first, len(value.shape))):
        count = c.result.shape[axis]
        if (taps := quotient(value.shape[axis], count)) is None:
            raise UnsupportedError("its windows must be of one size")
        value = spread_axis(value, axis, 0, (count, taps), (taps, 1))
    axes = range(first + 1, len(value.shape), 2)
    pooled = b.fold("max", value, axes) if "max" in c.node.kind else mean_of(b, value, axes)
    return b.reshape(pooled, c.result.shape)


_AVERAGE = tuned(_pool_globally, _pool_adaptively, lambda c: all(size == 1 for size in c["output_size"]))
RULES = named(
    {
        "max_pool1d max_pool2d max_pool2d_with_indices avg_pool1d avg_pool2d": tuned(_pool, _pool_nests),
        "max_pool3d max_pool3d_with_indices avg_pool3d": _pool_nests,
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _AVERAGE,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": _AVERAGE,
        "adaptive_max_pool2d adaptive_max_pool3d": _pool_adaptively,
    }
)
