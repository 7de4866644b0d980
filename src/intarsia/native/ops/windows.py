"""What convolution and pooling share: a window's geometry, for the tuned kernels and for nests.

The kernels' results are channels-last, and stay so through a region. In a nest, a window is two axes that
overlap in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from intarsia.graph.operators import CONVOLUTIONS, aten
from intarsia.graph.sizes import Size, call
from intarsia.native import abi
from intarsia.native.codegen.bands import is_source
from intarsia.native.codegen.builder import Builder, Stored
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Argument, Pointer, Step
from intarsia.native.ir.values import Buffer, Number, Shape, Value
from intarsia.native.ops.context import Context, require
from intarsia.native.ops.copies import with_borders

WEIGHTED, MIXED, LARGEST, MEAN = (abi.CONSTANTS[kind] for kind in ("WEIGHTED", "MIXED", "LARGEST", "MEAN"))
_ACTIVATIONS = aten("relu relu6 hardtanh clamp leaky_relu hardswish silu gelu elu mish")
# So many stay in the cache beside a band.
_FEW_WEIGHTS = 2**16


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
    z: Slide
    y: Slide
    x: Slide

    @classmethod
    def over(cls, image: Value, slides: Sequence[Slide]) -> "Window":
        return cls(image.shape[0], *[Slide(), Slide(), *slides][-3:])

    @property
    def slides(self) -> list[Slide]:
        return [self.z, self.y, self.x]

    @property
    def taps(self) -> int:
        return self.z.taps * self.y.taps * self.x.taps

    @property
    def inputs(self) -> Size:
        return self.batches * self.z.size * self.y.size * self.x.size

    @property
    def outputs(self) -> Size:
        return self.batches * self.z.outputs * self.y.outputs * self.x.outputs

    @property
    def reversed(self) -> "Window":
        """With its inputs and outputs swapped, as a transposed convolution has them."""
        return Window(self.batches, *(replace(s, size=s.outputs, outputs=s.size) for s in self.slides))

    @property
    def struct(self) -> list[Argument]:
        z, y, x = (abi.struct("Slide", **vars(slide)) for slide in self.slides)
        return abi.struct("Window", batches=self.batches, z=z, y=y, x=x)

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
    return slides_between(c, value.shape[-rank:], c.result.shape[-rank:], taps)


def slides_between(c: Context, sizes: Shape, outputs: Shape, taps: Sequence[Any]) -> list[Slide]:
    rank = len(taps)
    dilation, padding = per_axis(c["dilation"] or 1, rank), c["padding"]
    require(all(isinstance(count, int) for count in taps), "its window must have a fixed size")
    if isinstance(padding, str):
        padding = [
            step * (n - 1) // 2 if padding == "same" else 0 for step, n in zip(dilation, taps, strict=True)
        ]
    stride, padding = per_axis(c["stride"] or taps, rank), per_axis(padding, rank)
    for least, numbers in ((1, (*taps, *stride, *dilation)), (0, padding)):
        is_sound = all(isinstance(n, int) and least <= n < 2**30 for n in numbers)
        require(is_sound, "its window must have a fixed size")
    return [Slide(*fields) for fields in zip(sizes, outputs, taps, stride, padding, dilation, strict=True)]


def as_volume(value: Value, rank: int) -> Value:
    """An image with this many dimensions, in a batch or alone, as [batch, channel, z, y, x]."""
    require(0 < rank <= 3 and len(value.shape) - rank in (1, 2), "its window doesn't match its input")
    axes: list[int | None] = [None, *range(len(value.shape))][-rank - 2 :]
    return value.arrange([*axes[:2], *[None] * (3 - rank), *axes[2:]])


def as_image(c: Context, value: Value, taps: Sequence[int]) -> tuple[Value, Window]:
    """The input as a volume, and the node's window over it."""
    image = as_volume(value, len(taps))
    return image, Window.over(image, slides_of(c, value, taps))


def channels_last(image: Value) -> Value:
    return image.arrange([0, *range(2, len(image.shape)), 1])


def is_channels_last(builder: Builder, image: Value) -> bool:
    return isinstance(image.shape[1], int) and builder.memory_order(image)[-1] == 1 and image.shape[1] > 1


def pixel_rows(builder: Builder, image: Value) -> Stored:
    require(image.shape[1] != 0, "it needs an image with channels")
    return builder.rows(channels_last(image))


def pixels_struct(x: Stored, channels: Size | None = None) -> list[Argument]:
    """The `Pixels` of `abi.h`."""
    return abi.struct("Pixels", x=x.pointer, x_row=x.strides[0], channels=channels or x.shape[1])


def as_result(c: Context, pixels: Value, window: Window) -> Value:
    shape = (window.batches, *(slide.outputs for slide in window.slides), pixels.shape[1])
    return c.builder.reshape(c.builder.reshape(pixels, shape).arrange([0, 4, 1, 2, 3]), c.result.shape)


def image_from(builder: Builder, kernel: str, shape: tuple[Size, Size], **fields: Any) -> Value:
    """Call a kernel that writes [pixels, channels], and that takes an epilogue and perhaps a `next`."""
    out, result = builder.new(shape)
    can_round = abi.fields(abi.KERNELS[kernel])[0].name == "next"
    fields |= {"next": 0} if can_round else {}
    step = builder.call(kernel, [out], out=Pointer(out), epilogue=0, **fields)
    if can_round:
        builder.offer_rounding(step, out, shape[1])
    if isinstance(shape[1], int):
        builder.offer_epilogue(step, out, shape[1])
    return result


def within_channels(c: Context, image: Value, window: Window, **how: Argument) -> Value:
    builder, shape, x = c.builder, (window.outputs, image.shape[1]), pixel_rows(c.builder, image)
    result = image_from(builder, "channel_windows", shape, w=window.struct, input=pixels_struct(x), **how)
    *earlier, step = builder.steps
    step.thread_bytes = 4 * builder.typical(image.shape[1])
    is_tall = window.z == Slide() and window.y != Slide() and not builder.target.saves_memory
    if is_tall and earlier and x.buffer in earlier[-1].writes and _can_make_bands(c, earlier[-1], x):
        step.source = earlier[-1]
    return result


def _can_make_bands(c: Context, step: Step, x: Stored) -> bool:
    """Whether the step is a convolution with few weights, which only this node reads, after activations."""
    region, name = c.region, (c.node["input"] or c.node["self"]).name
    while name in region.makers and name not in region.outputs and len(region.readers[name]) == 1:
        maker = region.makers[name]
        if maker.name == step.node and maker.kind in CONVOLUTIONS:
            weight = region.types[maker["weight"].name]
            lines_up = is_source(step) and x.strides[0] == x.shape[1] == weight.shape[0]
            return lines_up and c.builder.typical(weight.numel) <= _FEW_WEIGHTS
        if maker.kind not in _ACTIVATIONS or len(maker.inputs) > 1:
            break
        (name,) = maker.inputs
    return False


def overlap_add(builder: Builder, columns: Value, window: Window) -> Value:
    """From [window, tap, channel], each window is added to the pixels that it covers."""
    x, channels = builder.rows(columns, 2), columns.shape[2]
    return image_from(
        builder, "overlap_add", (window.inputs, channels), w=window.struct, input=pixels_struct(x, channels)
    )


def windows_in_place(builder: Builder, image: Value, window: Window, may_overhang: bool) -> Value:
    """[batch, channel, z, y, x, *taps], over a copy of the volume with zeros around it, if it needs any."""
    grown = [
        Slide(
            s.size,
            s.padding + s.size + (call("max", s.overhang, 0) if may_overhang else s.padding),
            padding=s.padding,
        )
        for s in window.slides
    ]
    if any(s.size != s.outputs for s in grown):
        is_last, (batches, channels) = is_channels_last(builder, image), image.shape[:2]
        x, sizes = builder.rows(channels_last(image) if is_last else image, 5), [s.outputs for s in grown]
        out, image = builder.new((batches, *sizes, channels) if is_last else (batches, channels, *sizes))
        outer, inner = (batches, channels) if is_last else (batches * channels, 1)
        builder.call(
            "zero_border", [out], w=Window(outer, *grown).struct, x=x.pointer, inner=inner, out=Pointer(out)
        )
        image = image.arrange([0, 4, 1, 2, 3]) if is_last else image
    return _spread_taps(builder.settle(image), window.slides)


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
    return _spread_taps(padded(b, value, [slide.padding for slide in slides], after, fill), slides)


def _spread_taps(value: Value, slides: list[Slide]) -> Value:
    first = len(value.shape) - len(slides)
    for axis, slide in reversed(list(enumerate(slides, first))):
        value = spread_axis(value, axis, 0, (slide.outputs, slide.stride), (slide.taps, slide.dilation))
    return taps_last(value, first)


def taps_last(value: Value, first: int) -> Value:
    rank = len(value.shape)
    return value.arrange([*range(first), *range(first, rank, 2), *range(first + 1, rank, 2)])
