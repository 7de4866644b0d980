"""Convolution and pooling. Their results are channels-last, and stay so through a region."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from intarsia.graph.ir import Envelope
from intarsia.graph.sizes import Size, product
from intarsia.native.codegen.builder import Builder, Stored
from intarsia.native.ir.steps import WINOGRAD, Argument, Blocking, Pointer, Weights
from intarsia.native.ir.values import Buffer, Value
from intarsia.native.ops.context import Context, constant, named, require
from intarsia.native.ops.pointwise import FLOAT
from intarsia.native.ops.products import multiply_staged, padded_bias, stage_struct

# With fewer input channels, a whole window is multiplied at once, and not a tap at a time.
_LEAST_CHANNELS = 16
# So few channels are raw pixels or sound. Faint detail in a bright, smooth area would not survive rounding.
_RAW_CHANNELS = 4
# By precision, the channels and the output pixels from which Winograd's transforms pay for themselves.
_WINOGRAD_FROM = {"fp32": (64, 100), WINOGRAD: (64, 40)}
_WEIGHTED, _LARGEST, _MEAN = range(3)


@dataclass(frozen=True)
class _Slide:
    """One dimension of a window. The fields are those of the struct in `windows.c`."""

    size: Size = 1
    outputs: Size = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class _Window:
    batches: Size
    y: _Slide
    x: _Slide

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def outputs(self) -> Size:
        return self.batches * self.y.outputs * self.x.outputs

    @property
    def struct(self) -> list[Argument]:
        return [self.batches, *vars(self.y).values(), *vars(self.x).values()]

    def sources(self, builder: Builder) -> Pointer:
        """The table of the pixel that each tap reads for each output."""
        if self not in builder.shared:
            table = builder.shared[self] = Buffer(torch.int32, self.taps * self.outputs)
            builder.call("window_sources", [*self.struct, Pointer(table)], [table])
        return Pointer(builder.shared[self])


def _image(c: Context, value: Value, kernel: list[int], stride: Any) -> tuple[Value, _Window]:
    """The input as [batch, channel, y, x], and the node's window over it."""
    rank = len(kernel)
    require(
        rank in (1, 2) and len(value.shape) - rank in (1, 2), "it has windows only in one or two dimensions"
    )
    dilation, padding = _each(c["dilation"] or 1, rank), c["padding"]
    if isinstance(padding, str):
        padding = [
            (padding == "same") * step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True)
        ]
    settings = (kernel, _each(stride, rank), _each(padding, rank), dilation)
    require(
        all(isinstance(n, int) and n >= 0 for s in settings for n in s), "its window must have a fixed size"
    )
    slides = [
        _Slide(*fields) for fields in zip(value.shape[-rank:], c.result.shape[-rank:], *settings, strict=True)
    ]
    axes: list[int | None] = [None, *range(len(value.shape))][-rank - 2 :]
    image = value.arrange([*axes[:2], *[None] * (2 - rank), *axes[2:]])
    require(isinstance(image.shape[1], int) and image.shape[1], "its channels must be fixed in number")
    return image, _Window(image.shape[0], *[_Slide(), *slides][-2:])


def _each(setting: Any, rank: int) -> list[int]:
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    return values * rank if len(values) == 1 else values


def _pixels(builder: Builder, image: Value) -> Stored:
    return builder.rows(image.arrange([0, 2, 3, 1]))


def _as_result(c: Context, pixels: Value, window: _Window) -> Value:
    shape = (window.batches, window.y.outputs, window.x.outputs, pixels.shape[1])
    return c.builder.reshape(c.builder.reshape(pixels, shape).arrange([0, 3, 1, 2]), c.result.shape)


def _within_channels(builder: Builder, image: Value, window: _Window, *how: Argument) -> Value:
    x, channels = _pixels(builder, image), builder.typical(image.shape[1])
    out, result = builder.new((window.outputs, channels))
    arguments = [x.pointer, x.shape[0], x.strides[0], channels, window.outputs, window.taps]
    step = builder.call(
        "channel_windows", [*arguments, window.sources(builder), *how, Pointer(out), 0], [out]
    )
    builder.offer_epilogue(step, out, channels)
    return result


def _patches(builder: Builder, image: Value, window: _Window) -> Stored:
    found = builder.stored(image)
    out, result = builder.new((window.outputs, image.shape[1] * window.taps))
    builder.call(
        "patches", [*window.struct, image.shape[1], found.pointer, *found.strides, Pointer(out)], [out]
    )
    return builder.stored(result)


def _winograd(c: Context, x: Stored, window: _Window, weights: Weights, bias: torch.Tensor | None) -> Value:
    builder, (columns, _, channels) = c.builder, weights.matrix.shape
    wide = (replace(s, outputs=(s.outputs + 1) // 2, taps=4, stride=2) for s in (window.y, window.x))
    tiles = _Window(window.batches, *wide)
    count = tiles.outputs
    tiling = [x.pointer, x.shape[0], x.strides[0], channels, count, tiles.sources(builder)]
    # A transformed row is a sum of four pixels, whose differences may be of any shape.
    envelope = Envelope(16 * c.envelope("weight").squares)
    stage, staged = stage_struct(builder, weights, envelope, count, None)
    builder.call("winograd_in", [*tiling, *stage], staged)
    # The odd gap keeps the 16 products of a tile out of each other's cache sets.
    group = count * columns + builder.target.lanes
    products = Buffer(FLOAT, 16 * group)
    zeros = padded_bias(builder, None, 16 * columns, 16)
    builder.call(
        "linear",
        [*stage, count, 1, 0, columns, weights, zeros, Pointer(products), columns, group, 0],
        [products],
    )
    out, result = builder.new((window.outputs, columns))
    arguments = [*tiling, window.y.outputs, window.x.outputs, columns, Pointer(products), group, weights]
    step = builder.call(
        "winograd_out", [*arguments, padded_bias(builder, bias, columns), Pointer(out), 0], [out]
    )
    builder.offer_epilogue(step, out, columns)
    return result


def _winograd_wins(c: Context, window: _Window, matrix: torch.Tensor) -> bool:
    if c.precision not in _WINOGRAD_FROM or c["groups"] != 1:
        return False
    channels, pixels = _WINOGRAD_FROM[c.precision]
    plain = all((s.taps, s.stride, s.dilation) == (3, 1, 1) for s in (window.y, window.x))
    large = c.builder.typical(product((window.y.outputs, window.x.outputs))) >= pixels
    return plain and large and min(matrix.shape[0], matrix.shape[2]) >= channels


def _convolve(c: Context) -> Value:
    """Fusion may have added a batch norm's `gain` and `shift` to the node."""
    builder, groups, gain = c.builder, c["groups"], c["gain"]
    weight, bias = constant(c.floats("weight")), constant(c["bias"])
    require(not c["transposed"], "it has no transposed convolution")
    require(
        weight is not None and (bias is None) == (c["bias"] is None),
        "it convolves only with constant weights",
    )
    assert weight is not None
    image, window = _image(c, c.floats("input"), list(weight.shape[2:]), c["stride"])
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
        result = _within_channels(builder, image, window, _WEIGHTED, 0, builder.constant(table))
    elif depth < _LEAST_CHANNELS and window.taps > 1:
        precision = "fp32" if groups == 1 and depth <= _RAW_CHANNELS else c.precision
        blocking = Blocking.of(depth * window.taps, precision, builder.target, groups)
        weights = Weights(weight.flatten(1)[:, None], blocking, gain)
        x, envelope = _patches(builder, image, window), c.envelope("weight")
        envelope = envelope._replace(squares=window.taps * envelope.squares)
        result = multiply_staged(builder, x, weights, envelope, bias, window.outputs)
    else:
        x, winograd = _pixels(builder, image), _winograd_wins(c, window, matrix)
        blocking = Blocking.of(depth, c.precision, builder.target, 16 if winograd else groups)
        weights = Weights(matrix, blocking, gain, c.balance("weight"), winograd)
        if winograd:
            result = _winograd(c, x, window, weights, bias)
        else:
            in_order = all((s.taps, s.stride, s.padding) == (1, 1, 0) for s in (window.y, window.x))
            sources = 0 if in_order and x.shape[0] == window.outputs else window.sources(builder)
            result = multiply_staged(builder, x, weights, c.envelope("weight"), bias, window.outputs, sources)
    return _as_result(c, result, window)


def _pool(c: Context) -> Value:
    kernel = _each(c["kernel_size"], 1 if "1d" in c.node.kind else 2)
    image, window = _image(c, c.floats("self"), kernel, c["stride"] or kernel)
    kind, divisor = _LARGEST, 0
    if "avg" in c.node.kind:
        counts_padding = c["count_include_pad"] and (window.y.padding or window.x.padding)
        require(not (counts_padding and c["ceil_mode"]), "it has no padded average with ceil_mode")
        kind, divisor = _MEAN, c["divisor_override"] or (window.taps if counts_padding else 0)
    return _as_result(c, _within_channels(c.builder, image, window, kind, divisor, 0), window)


RULES = named(
    {
        "conv1d conv2d convolution": _convolve,
        "max_pool1d max_pool2d max_pool2d_with_indices avg_pool1d avg_pool2d": _pool,
    }
)
