"""Pooling over windows, and down to a given size."""

import math

import torch

from intarsia.graph.sizes import quotient
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Pointer
from intarsia.native.ir.values import (
    FLOAT,
    Number,
    UnsupportedError,
    Value,
)
from intarsia.native.ops.context import Context, named, require, tuned
from intarsia.native.ops.reductions import mean_of, sum_over
from intarsia.native.ops.resizing import resized
from intarsia.native.ops.windows import (
    LARGEST,
    MEAN,
    Slide,
    Window,
    as_image,
    as_result,
    as_volume,
    per_axis,
    pixel_rows,
    pixels_struct,
    slides_of,
    sliding,
    within_channels,
)


def _taps(c: Context) -> list[int]:
    return per_axis(c["kernel_size"], int(c.node.kind.removesuffix("_with_indices")[-2]))


def _suits_a_kernel(c: Context) -> bool:
    return c.is_used(1) or isinstance(as_volume(c["self"], len(_taps(c))).shape[1], int)


def _pool(c: Context) -> Value | list[Value]:
    image, window = as_image(c, c.floats("self"), _taps(c))
    if c.is_used(1):
        return _largest_places(c, image, window, adaptive=False)
    how = {"divisor": c["divisor_override"] or 0, "counts_padding": int(bool(c["count_include_pad"]))}
    kind = MEAN if "avg" in c.node.kind else LARGEST
    return as_result(c, within_channels(c, image, window, kind=kind, group=1, weights=0, **how), window)


def _largest_places(c: Context, image: Value, window: Window, adaptive: bool) -> list[Value]:
    x = pixel_rows(c.builder, image)
    buffers, results = zip(
        *(c.builder.new((window.outputs, x.shape[1]), dtype) for dtype in (FLOAT, torch.int64)), strict=True
    )
    out, places = map(Pointer, buffers)
    c.builder.call(
        "largest_places",
        buffers,
        w=window.struct,
        input=pixels_struct(x),
        adaptive=int(adaptive),
        out=out,
        places=places,
    )
    return [as_result(c, result, window) for result in results]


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


def _average_adaptively(c: Context) -> Value:
    rank = len(c["output_size"])
    if all(size == 1 for size in c["output_size"]):
        return sum_over(c, c.floats("self"), list(range(-rank, 0)))
    return resized(c.builder, c.floats("self"), c.result.shape[-rank:], "AREA")


def _largest_adaptively(c: Context) -> list[Value]:
    rank = len(c["output_size"])
    image = as_volume(c.floats("self"), rank)
    slides = [Slide(*sizes) for sizes in zip(image.shape[-rank:], c.result.shape[-rank:], strict=True)]
    return _largest_places(c, image, Window.over(image, slides), adaptive=True)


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


_POOL = tuned(_pool, _pool_nests, _suits_a_kernel)
_AVERAGE = tuned(_average_adaptively, _pool_adaptively)
RULES = named(
    {
        "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d": _POOL,
        "max_pool2d_with_indices max_pool3d_with_indices": _POOL,
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _AVERAGE,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": _AVERAGE,
        "adaptive_max_pool2d adaptive_max_pool3d": tuned(_largest_adaptively, _pool_adaptively),
    }
)
