"""Convolution and pooling in one to three dimensions. A window is two axes that overlap in memory."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from intarsia.graph.sizes import Size, call, product
from intarsia.native.codegen.nest_builder import NestBuilder, nests_of
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import Number, Value
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.pointwise import FLOAT


@dataclass(frozen=True)
class _Slide:
    size: Size
    outputs: Size
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the input."""
        return (
            (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.padding - self.size
        )


def _slides(c: Context, value: Value, taps: Any, rank: int) -> list[_Slide]:
    def each(setting: Any) -> list[Any]:
        values = list(setting) if isinstance(setting, list | tuple) else [setting]
        return values * rank if len(values) == 1 else values

    taps, dilation, padding = each(taps), each(c["dilation"] or 1), c["padding"]
    if isinstance(padding, str):
        padding = [(padding == "same") * step * (n - 1) // 2 for step, n in zip(dilation, taps, strict=True)]
    settings = (taps, each(c["stride"] or taps), each(padding), dilation)
    require(all(isinstance(n, int) for own in settings for n in own), "its window must have a fixed size")
    return [_Slide(*own) for own in zip(value.shape[-rank:], c.result.shape[-rank:], *settings, strict=True)]


def _windows(b: NestBuilder, value: Value, slides: list[_Slide], fill: float, may_overhang: bool) -> Value:
    """With the taps as further axes at the end."""
    after = [call("max", own.overhang, 0) if may_overhang else own.padding for own in slides]
    value = b.padded(value, [own.padding for own in slides], after, fill)
    first = len(value.shape) - len(slides)
    for axis, own in reversed(list(enumerate(slides, first))):
        value = spread_axis(value, axis, 0, (own.outputs, own.stride), (own.taps, own.dilation))
    return _taps_last(value, first)


def _taps_last(value: Value, first: int) -> Value:
    rank = len(value.shape)
    return value.arrange([*range(first), *range(first, rank, 2), *range(first + 1, rank, 2)])


def _contract(b: NestBuilder, windows: Value, filters: Value, into: Value) -> None:
    """[batch, group, in, *outputs, *taps] by [group, out, in, *taps] gives [batch, group, out, *outputs]."""
    rank = len(filters.shape) - 3
    places, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    pairs = b.formula(
        "{0} * {1}",
        windows.arrange([0, 1, None, *places, 2, *taps]),
        filters.arrange([0, 1, *[None] * rank, 2, *places]),
    )
    b.fold(
        "sum", pairs, range(3 + rank, 4 + 2 * rank), into.arrange([*range(3 + rank), *[None] * (1 + rank)])
    )


def _convolve(c: Context) -> Value:
    b, value, weight, groups = nests_of(c), c.floats("input"), c.builder.settle(c["weight"]), c["groups"]
    rank = len(weight.shape) - 2
    slides = _slides(c, value, weight.shape[2:], rank)
    batch, (channels, *places) = product(value.shape[: -rank - 1]), c.result.shape[-rank - 1 :]
    value = b.reshape(value, (batch, groups, value.shape[-rank - 1] // groups, *value.shape[-rank:]))
    filters = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    result = b.new((batch, groups, channels // groups, *places))[1]
    if c["transposed"] or "transpose" in c.node.kind:
        _spread(b, value, filters.arrange([0, 2, 1, *range(3, 3 + rank)]), slides, result)
    else:
        _contract(b, _windows(b, value, slides, 0, c["padding"] == "same"), filters, result)
    if c["bias"]:
        result = b.formula(
            "{0} + {1}", result, b.reshape(c["bias"], (groups, channels // groups, *[1] * rank))
        )
    return b.reshape(result, c.result.shape)


def _spread(b: NestBuilder, value: Value, filters: Value, slides: list[_Slide], result: Value) -> None:
    """A transposed convolution. Outputs a stride apart use the same taps, and are an ordinary one."""
    before = [max(((own.taps - 1) * own.dilation - own.padding) // own.stride, 0) for own in slides]
    after = [call("max", (own.outputs - 1 + own.padding) // own.stride + 1 - own.size, 0) for own in slides]
    value = b.padded(value, before, after, 0)
    for phases in itertools.product(*(range(own.stride) for own in slides)):
        windows, used, into = value, filters, result
        for number, (own, phase) in reversed(list(enumerate(zip(slides, phases, strict=True)))):
            axis, count = 3 + number, (own.outputs - phase + own.stride - 1) // own.stride
            taps = [n for n in range(own.taps) if (phase + own.padding - n * own.dilation) % own.stride == 0]
            step, last = own.stride // math.gcd(own.stride, own.dilation), max(taps, default=0)
            start = before[number] + (phase + own.padding - last * own.dilation) // own.stride
            windows = spread_axis(
                windows, axis, start, (count, 1), (len(taps), step * own.dilation // own.stride)
            )
            used, into = (
                used.narrow(axis, last, len(taps), -step),
                into.narrow(axis, phase, count, own.stride),
            )
        if 0 in used.shape:
            b.write(Value(into.shape, Number(0.0, FLOAT)), into)
        else:
            _contract(b, _taps_last(windows, 3), used, into)


def _pool(c: Context) -> Value:
    b, value = nests_of(c), c.floats("self")
    rank = int(c.node.kind.removesuffix("_with_indices")[-2])
    slides = _slides(c, value, c["kernel_size"], rank)

    def fold(image: Value, fill: float) -> Value:
        windows, kept = _windows(b, image, slides, fill, c["ceil_mode"]), range(len(image.shape))
        return b.fold("max" if fill else "sum", windows, range(len(kept), len(windows.shape))).arrange(kept)

    if "max" in c.node.kind:
        return fold(value, -math.inf)
    is_padded = any(own.padding for own in slides)
    count = c["divisor_override"] or math.prod(own.taps for own in slides)
    if not c["divisor_override"] and (c["ceil_mode"] or (is_padded and not c["count_include_pad"])):
        require(not (is_padded and c["count_include_pad"]), "it has no padded average with ceil_mode")
        count = fold(Value(value.shape[-rank:], Number(1.0, FLOAT)), 0)
    return b.formula("{0} / {1}", fold(value, 0), count)


RULES = named(
    {
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution": _convolve,
        "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices": _pool,
        "avg_pool1d avg_pool2d avg_pool3d": _pool,
    }
)
