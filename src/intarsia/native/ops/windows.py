"""What convolution and pooling share: a window's geometry, for the tuned kernels and for nests.

The kernels' results are channels-last, and stay so through a region. In a nest, a window is two axes that
overlap in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from intarsia.graph.sizes import Size, call
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder, Stored
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import Buffer, Number, Value
from intarsia.native.ops.context import Context, require
from intarsia.native.ops.copies import with_borders

WEIGHTED, LARGEST, MEAN = (abi.CONSTANTS[kind] for kind in ("WEIGHTED", "LARGEST", "MEAN"))


@dataclass(frozen=True)
class Slide:
    """One dimension of a window. The fields are those of the struct in `abi.h`."""

    size: Size = 1
    outputs: Size = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the input."""
        return (
            (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.padding - self.size
        )


@dataclass(frozen=True)
class Window:
    batches: Size
    y: Slide
    x: Slide

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def outputs(self) -> Size:
        return self.batches * self.y.outputs * self.x.outputs

    @property
    def struct(self) -> list[Argument]:
        y, x = (abi.struct("Slide", **vars(slide)) for slide in (self.y, self.x))
        return abi.struct("Window", batches=self.batches, y=y, x=x)

    def sources(self, builder: Builder) -> Pointer:
        """The table of the pixel that each tap reads for each output."""
        if self not in builder.shared:
            table = builder.shared[self] = Buffer(torch.int32, self.taps * self.outputs)
            builder.call("window_sources", [table], w=self.struct, sources=Pointer(table))
        return Pointer(builder.shared[self])


def per_axis(setting: Any, rank: int) -> list[int]:
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    return values * rank if len(values) == 1 else values


def slides_of(c: Context, value: Value, taps: Sequence[Any]) -> list[Slide]:
    """The node's window over the last axes of the value."""
    rank = len(taps)
    require(rank and len(value.shape) - rank in (1, 2), "its window doesn't match its input")
    dilation, padding = per_axis(c["dilation"] or 1, rank), c["padding"]
    require(all(isinstance(count, int) for count in taps), "its window must have a fixed size")
    if isinstance(padding, str):
        padding = [
            step * (n - 1) // 2 if padding == "same" else 0 for step, n in zip(dilation, taps, strict=True)
        ]
    settings = (taps, per_axis(c["stride"] or taps, rank), per_axis(padding, rank), dilation)
    require(
        all(isinstance(n, int) and n >= 0 for s in settings for n in s), "its window must have a fixed size"
    )
    return [
        Slide(*fields) for fields in zip(value.shape[-rank:], c.result.shape[-rank:], *settings, strict=True)
    ]


def as_image(c: Context, value: Value, taps: Sequence[int]) -> tuple[Value, Window]:
    """The input as [batch, channel, y, x], and the node's window over it."""
    slides, rank = slides_of(c, value, taps), len(taps)
    require(rank <= 2, "its kernels have windows only in one or two dimensions")
    axes: list[int | None] = [None, *range(len(value.shape))][-rank - 2 :]
    image = value.arrange([*axes[:2], *[None] * (2 - rank), *axes[2:]])
    require(isinstance(image.shape[1], int) and image.shape[1], "its channels must be fixed in number")
    return image, Window(image.shape[0], *[Slide(), *slides][-2:])


def pixel_rows(builder: Builder, image: Value) -> Stored:
    return builder.rows(image.arrange([0, 2, 3, 1]))


def as_result(c: Context, pixels: Value, window: Window) -> Value:
    shape = (window.batches, window.y.outputs, window.x.outputs, pixels.shape[1])
    return c.builder.reshape(c.builder.reshape(pixels, shape).arrange([0, 3, 1, 2]), c.result.shape)


def within_channels(builder: Builder, image: Value, window: Window, **how: Argument) -> Value:
    x, channels = pixel_rows(builder, image), builder.typical(image.shape[1])
    out, result = builder.new((window.outputs, channels))
    step = builder.call(
        "channel_windows",
        [out],
        x=x.pointer,
        pixels=x.shape[0],
        x_row=x.strides[0],
        channels=channels,
        rows=window.outputs,
        taps=window.taps,
        sources=window.sources(builder),
        out=Pointer(out),
        epilogue=0,
        **how,
    )
    builder.offer_epilogue(step, out, channels)
    return result


def padded(b: NestBuilder, value: Value, before: Sequence[Size], after: Sequence[Size], fill: float) -> Value:
    """Along the last axes."""
    if all(amount == 0 for amount in (*before, *after)):
        return b.settle(value)
    first, number = len(value.shape) - len(before), Number(float(fill), value.dtype)
    shape = (*value.shape[:first], *map(sum, zip(before, value.shape[first:], after, strict=True)))
    # A program's steps that write the same buffer run at once, so there they must not overlap.
    if b.has_kernels:
        return with_borders(b, value, shape, list(zip(before, after, strict=True))[::-1], number)
    whole = inner = b.new(shape, value.dtype)[1]
    b.write(Value(shape, number), whole)
    for axis, start in enumerate(before, first):
        inner = inner.narrow(axis, start, value.shape[axis])
    b.write(value, inner)
    return whole


def sliding(b: NestBuilder, value: Value, slides: list[Slide], fill: float, may_overhang: bool) -> Value:
    """With the taps as further axes at the end."""
    after = [call("max", slide.overhang, 0) if may_overhang else slide.padding for slide in slides]
    value = padded(b, value, [slide.padding for slide in slides], after, fill)
    first = len(value.shape) - len(slides)
    for axis, slide in reversed(list(enumerate(slides, first))):
        value = spread_axis(value, axis, 0, (slide.outputs, slide.stride), (slide.taps, slide.dilation))
    return taps_last(value, first)


def taps_last(value: Value, first: int) -> Value:
    rank = len(value.shape)
    return value.arrange([*range(first), *range(first, rank, 2), *range(first + 1, rank, 2)])
