"""Interpolation: resizing an image, and sampling it at given points."""

from collections.abc import Sequence

import torch

from intarsia.graph.sizes import Size, call, product
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import FLOAT, Buffer, Shape, Value, with_item
from intarsia.native.ops.context import Context, Rule, named, require, tuned
from intarsia.native.ops.copies import RULES as COPIES
from intarsia.native.ops.windows import as_volume, channels_last, is_channels_last

_TAPS = {"NEAREST": 1, "LINEAR": 2, "CUBIC": 4}
# Up to this height plus width, PyTorch finds the nearest pixels with a kernel that `snaps`.
_SMALL_PICTURE = 128


def _blend(
    builder: Builder, method: str, size: Size, outputs: Size, align_corners: bool, scale: float, snaps: Size
) -> list[Argument]:
    """The `Blend` of `abi.h`, with its tables filled."""
    if (key := (method, size, outputs, align_corners, scale, snaps)) not in builder.shared:
        step = call("floordiv", size, call("max", outputs - 1, 1)) + 1
        taps = _TAPS.get(method) or {"AREA": 1, "SMOOTH_LINEAR": 2, "SMOOTH_CUBIC": 4}[method] * step + 1
        tables = [Buffer(dtype, outputs * taps) for dtype in (torch.int32, FLOAT)]
        sources, weights = map(Pointer, tables)
        builder.shared[key] = abi.struct(
            "Blend", size=size, outputs=outputs, taps=taps, sources=sources, weights=weights
        )
        builder.call(
            "blend_weights",
            tables,
            blend=builder.shared[key],
            method=abi.CONSTANTS[method],
            align_corners=int(align_corners),
            snaps=snaps,
            scale=scale,
        )
    return builder.shared[key]


def resized(
    builder: Builder,
    image: Value,
    sizes: Shape,
    method: str,
    align_corners: bool = False,
    scales: Sequence[float] = (),
) -> Value:
    """To these sizes along the last axes, one at a time. The image keeps its layout."""
    rank, first = len(image.shape), len(image.shape) - len(sizes)
    require(first >= 0 and len(scales) in (0, len(sizes)), "its sizes don't match its input")
    is_last = first == 2 and is_channels_last(builder, image)
    value, offset = (channels_last(image), 1) if is_last else (image, first)
    work = list(zip(range(offset, rank), sizes, scales or [0.0] * len(sizes), strict=False))
    snaps = _SMALL_PICTURE + 1 - sum(sizes) if method == "NEAREST" and len(sizes) == 2 else 0

    def turn(axis: int, outputs: Size) -> int:
        """A pass along an inner axis is the slowest, so it goes where the image is smallest."""
        return axis - rank if builder.typical(outputs) < builder.typical(value.shape[axis]) else rank - axis

    for axis, outputs, scale in sorted(work, key=lambda item: turn(*item[:2])):
        if outputs == value.shape[axis] and scale in (0, 1):
            continue
        shape, x = value.shape, builder.rows(value, rank)
        out, value = builder.new(with_item(shape, axis, outputs))
        step = builder.call(
            "resize",
            [out],
            blend=_blend(builder, method, shape[axis], outputs, align_corners, scale, snaps),
            x=x.pointer,
            outer=product(shape[:axis]),
            inner=product(shape[axis + 1 :]),
            columns=shape[-1],
            out=Pointer(out),
            epilogue=0,
        )
        if is_last:
            builder.offer_epilogue(step, out, builder.typical(shape[-1]))
    return value.arrange([0, rank - 1, *range(1, rank - 1)]) if is_last else value


def _resizing(method: str) -> Rule:
    def lower(c: Context) -> Value:
        require(c.builder.has_kernels, "it has no loops for this operator")
        image, sizes = c.floats("input" if c["input"] else "self"), c.result.shape[2:]
        names = ["scales"] if len(sizes) == 1 else [f"scales_{axis}" for axis in "dhw"[3 - len(sizes) :]]
        scales = [scale or 0 for scale in c["scale_factors"] or [c[name] for name in names]]
        require(all(isinstance(scale, int | float) for scale in scales), "its scales must be fixed")
        return resized(c.builder, image, sizes, method, bool(c["align_corners"]), [*map(float, scales)])

    return lower


def _sample_grid(c: Context) -> Value:
    builder, grid = c.builder, c.floats("grid")
    require(builder.has_kernels, "it has no loops for this operator")
    (batches, *points, rank), methods = grid.shape, ("LINEAR", "NEAREST", "CUBIC")
    image = channels_last(as_volume(builder.settle(c.floats("input")), len(points)))
    require(rank == len(points) > 1 and batches == image.shape[0], "its grid doesn't match its input")
    require({c["interpolation_mode"], c["padding_mode"]} <= {0, 1, 2}, "it has no such mode")
    x, channels = builder.stored(image), image.shape[-1]
    if x.strides[-1] != 1 and channels != 1:
        x = builder.stored(builder.copy(image))
    axes = [
        abi.struct("Axis", length=length, stride=stride)
        for length, stride in zip(x.shape, x.strides, strict=True)
    ]
    places, (out, result) = builder.rows(grid), builder.new((batches, *points, channels))
    builder.call(
        "sample_grid",
        [out],
        x=x.pointer,
        batches=axes[0],
        axes=[*axes[1], *axes[2], *axes[3]],
        grid=places.pointer,
        grid_row=places.strides[0],
        channels=channels,
        points=product(points),
        rank=rank,
        method=abi.CONSTANTS[methods[c["interpolation_mode"]]],
        outside=c["padding_mode"],
        align_corners=int(bool(c["align_corners"])),
        out=Pointer(out),
    )
    return result.arrange([0, len(points) + 1, *range(1, len(points) + 1)])


RULES = named(
    {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": tuned(
            _resizing("NEAREST"), COPIES["aten.upsample_nearest2d"], lambda c: c.result.dtype == FLOAT
        ),
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _resizing("LINEAR"),
        "upsample_bicubic2d": _resizing("CUBIC"),
        "_upsample_bilinear2d_aa": _resizing("SMOOTH_LINEAR"),
        "_upsample_bicubic2d_aa": _resizing("SMOOTH_CUBIC"),
        "grid_sampler grid_sampler_2d grid_sampler_3d": _sample_grid,
    }
)
