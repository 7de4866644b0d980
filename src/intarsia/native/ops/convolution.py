"""Convolution: tuned kernels in one and two dimensions, and nests for all kinds."""

import itertools
import math
from dataclasses import replace

import torch

from intarsia.graph.ir import Envelope
from intarsia.graph.precisions import FP32, INT16_WINOGRAD
from intarsia.graph.sizes import call, product
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder, Stored
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Blocking, Pointer, Weights
from intarsia.native.ir.values import (
    FLOAT,
    Buffer,
    Number,
    Value,
    dense,
)
from intarsia.native.ops.context import Context, constant, named, require, tuned
from intarsia.native.ops.products import multiply_staged, padded_bias, stage_fields
from intarsia.native.ops.windows import (
    WEIGHTED,
    Slide,
    Window,
    as_image,
    as_result,
    padded,
    pixel_rows,
    slides_of,
    sliding,
    taps_last,
    within_channels,
)

# With fewer input channels, a whole window is multiplied at once, and not a tap at a time.
_LEAST_CHANNELS = 16
# So few channels are raw pixels or sound. Faint detail in a bright, smooth area would not survive rounding.
_RAW_CHANNELS = 4
# By precision, the channels and the output pixels from which Winograd's transforms pay for themselves.
_WINOGRAD_FROM = {FP32: (64, 100), INT16_WINOGRAD: (64, 40)}


def _patches(builder: Builder, image: Value, window: Window) -> Stored:
    found = builder.stored(image)
    out, result = builder.new((window.outputs, image.shape[1] * window.taps))
    strides = dict(zip(("batch", "channel", "row", "column"), found.strides, strict=True))
    builder.call(
        "patches",
        [out],
        w=window.struct,
        channels=image.shape[1],
        image=found.pointer,
        out=Pointer(out),
        **strides,
    )
    return builder.stored(result)


def _winograd(c: Context, x: Stored, window: Window, weights: Weights, bias: torch.Tensor | None) -> Value:
    builder, (columns, _, channels) = c.builder, weights.matrix.shape
    wide = (replace(s, outputs=(s.outputs + 1) // 2, taps=4, stride=2) for s in (window.y, window.x))
    tiles = Window(window.batches, *wide)
    count = tiles.outputs
    tiling = abi.struct(
        "Tiling",
        x=x.pointer,
        pixels=x.shape[0],
        x_row=x.strides[0],
        channels=channels,
        tiles=count,
        sources=tiles.sources(builder),
    )
    # A transformed row is a sum of four pixels, whose differences may be of any shape.
    envelope = Envelope(16 * c.envelope("weight").squares)
    fields, staged = stage_fields(builder, weights, envelope, count, None)
    stage = abi.struct("Stage", **fields)
    builder.call("winograd_in", staged, tiling=tiling, stage=stage)
    # The odd gap keeps the 16 products of a tile out of each other's cache sets.
    group = count * columns + builder.target.lanes
    products = Buffer(FLOAT, 16 * group)
    zeros = padded_bias(builder, None, 16 * columns, 16)
    builder.call(
        "linear",
        [products],
        input=stage,
        rows=count,
        taps=1,
        sources=0,
        columns=columns,
        weights=weights,
        bias=zeros,
        out=Pointer(products),
        out_row=columns,
        out_group=group,
        epilogue=0,
    )
    out, result = builder.new((window.outputs, columns))
    step = builder.call(
        "winograd_out",
        [out],
        tiling=tiling,
        height=window.y.outputs,
        width=window.x.outputs,
        columns=columns,
        products=Pointer(products),
        products_group=group,
        weights=weights,
        bias=padded_bias(builder, bias, columns),
        out=Pointer(out),
        epilogue=0,
    )
    builder.offer_epilogue(step, out, columns)
    return result


def _winograd_wins(c: Context, window: Window, matrix: torch.Tensor) -> bool:
    if c.precision not in _WINOGRAD_FROM or c["groups"] != 1:
        return False
    channels, pixels = _WINOGRAD_FROM[c.precision]
    plain = all((s.taps, s.stride, s.dilation) == (3, 1, 1) for s in (window.y, window.x))
    large = c.builder.typical(product((window.y.outputs, window.x.outputs))) >= pixels
    return plain and large and min(matrix.shape[0], matrix.shape[2]) >= channels


def _is_transposed(c: Context) -> bool:
    return c["transposed"] or "transpose" in c.node.kind


def _has_kernel(c: Context) -> bool:
    is_constant = all(c[name] is None or constant(c[name]) is not None for name in ("weight", "bias"))
    return is_constant and len(c["weight"].shape) <= 4 and not _is_transposed(c)


def _convolve(c: Context) -> Value:
    """Fusion may have added a batch norm's `gain` and `shift` to the node."""
    builder, groups, gain = c.builder, c["groups"], c["gain"]
    weight, bias = constant(c.floats("weight")), constant(c["bias"])
    assert weight is not None
    image, window = as_image(c, c.floats("input"), list(weight.shape[2:]))
    columns, depth = weight.shape[:2]
    require(
        weight.numel() and image.shape[1] == depth * groups and columns % groups == 0,
        "its input doesn't match its weights",
    )
    if gain is not None:
        bias = c["shift"] + (0 if bias is None else bias * gain)
    matrix = weight.flatten(2).transpose(1, 2)
    if depth == 1 and columns == groups > 1:
        factors = matrix[..., 0].T * (1 if gain is None else gain)
        table = torch.cat([factors, (torch.zeros_like(factors[0]) if bias is None else bias)[None]])
        result = within_channels(
            builder, image, window, kind=WEIGHTED, divisor=0, weights=builder.constant(table)
        )
    elif depth < _LEAST_CHANNELS and window.taps > 1:
        precision = FP32 if groups == 1 and depth <= _RAW_CHANNELS else c.precision
        blocking = Blocking.of(depth * window.taps, precision, builder.target, groups)
        weights = Weights(weight.flatten(1)[:, None], blocking, gain)
        x, envelope = _patches(builder, image, window), c.envelope("weight")
        envelope = envelope._replace(squares=window.taps * envelope.squares)
        result = multiply_staged(builder, x, weights, envelope, bias, window.outputs)
    else:
        x, winograd = pixel_rows(builder, image), _winograd_wins(c, window, matrix)
        blocking = Blocking.of(depth, c.precision, builder.target, 16 if winograd else groups)
        weights = Weights(matrix, blocking, gain, c.balance("weight"), winograd)
        if winograd:
            result = _winograd(c, x, window, weights, bias)
        else:
            in_order = all((s.taps, s.stride, s.padding) == (1, 1, 0) for s in (window.y, window.x))
            sources = 0 if in_order and x.shape[0] == window.outputs else window.sources(builder)
            result = multiply_staged(builder, x, weights, c.envelope("weight"), bias, window.outputs, sources)
    return as_result(c, result, window)


def _contract(b: NestBuilder, windows: Value, filters: Value, into: Value) -> None:
    """[batch, group, in, *outputs, *taps] by [group, out, in, *taps] gives [batch, group, out, *outputs]."""
    rank = len(filters.shape) - 3
    places, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    pairs = b.formula(
        "{0} * {1}",
        windows.arrange([0, 1, None, *places, 2, *taps]),
        filters.arrange([0, 1, *[None] * rank, 2, *places]),
    )
    b.limit_plain_work(product(pairs.shape))
    b.fold(
        "sum", pairs, range(3 + rank, 4 + 2 * rank), into.arrange([*range(3 + rank), *[None] * (1 + rank)])
    )


def _convolve_nests(c: Context) -> Value:
    b, value, weight, groups = c.builder, c.floats("input"), c.builder.settle(c.floats("weight")), c["groups"]
    rank = len(weight.shape) - 2
    slides = slides_of(c, value, weight.shape[2:])
    batch, (channels, *places) = product(value.shape[: -rank - 1]), c.result.shape[-rank - 1 :]
    value = b.reshape(value, (batch, groups, value.shape[-rank - 1] // groups, *value.shape[-rank:]))
    filters = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    result = b.new((batch, groups, channels // groups, *places))[1]
    if _is_transposed(c):
        _spread(b, value, filters.arrange([0, 2, 1, *range(3, 3 + rank)]), slides, result)
    else:
        _contract(b, sliding(b, value, slides, 0, c["padding"] == "same"), filters, result)
    per_channel = (groups, channels // groups, *[1] * rank)
    if c["bias"]:
        result = b.formula("{0} + {1}", result, b.reshape(c["bias"], per_channel))
    if c["gain"] is not None:
        folded = (dense(b.constant(c[name]).buffer, per_channel) for name in ("gain", "shift"))
        result = b.formula("{0} * {1} + {2}", result, *folded)
    return b.reshape(result, c.result.shape)


def _spread(b: NestBuilder, value: Value, filters: Value, slides: list[Slide], result: Value) -> None:
    """A transposed convolution. Outputs a stride apart use the same taps, and are an ordinary one."""
    before = [max(((slide.taps - 1) * slide.dilation - slide.padding) // slide.stride, 0) for slide in slides]
    after = [
        call("max", (slide.outputs - 1 + slide.padding) // slide.stride + 1 - slide.size, 0)
        for slide in slides
    ]
    value = padded(b, value, before, after, 0)
    for phases in itertools.product(*(range(slide.stride) for slide in slides)):
        windows, used, into = value, filters, result
        for number, (slide, phase) in reversed(list(enumerate(zip(slides, phases, strict=True)))):
            axis, count = 3 + number, (slide.outputs - phase + slide.stride - 1) // slide.stride
            taps = [
                n
                for n in range(slide.taps)
                if (phase + slide.padding - n * slide.dilation) % slide.stride == 0
            ]
            step, last = slide.stride // math.gcd(slide.stride, slide.dilation), max(taps, default=0)
            start = before[number] + (phase + slide.padding - last * slide.dilation) // slide.stride
            windows = spread_axis(
                windows, axis, start, (count, 1), (len(taps), step * slide.dilation // slide.stride)
            )
            used, into = (
                used.narrow(axis, last, len(taps), -step),
                into.narrow(axis, phase, count, slide.stride),
            )
        if 0 in used.shape:
            b.write(Value(into.shape, Number(0.0, FLOAT)), into)
        else:
            _contract(b, taps_last(windows, 3), used, into)


RULES = named(
    {
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution": tuned(
            _convolve, _convolve_nests, _has_kernel
        )
    }
)
