"""Convolution with 3x3 taps by Winograd's transforms, and where they pay: see `c/winograd.c`."""

from collections.abc import Callable
from dataclasses import replace

import torch

from intarsia.graph.ir import Envelope
from intarsia.graph.precisions import FP32, INT16_COARSE, INT16_WINOGRAD
from intarsia.graph.sizes import product
from intarsia.native import abi
from intarsia.native.codegen.builder import Stored
from intarsia.native.ir.steps import FP32_WINOGRAD, Blocking, Pointer, Weights
from intarsia.native.ir.values import FLOAT, Buffer, Value
from intarsia.native.memory import CACHE_LINE, round_up
from intarsia.native.ops.context import Context
from intarsia.native.ops.products import padded_bias, stage_fields
from intarsia.native.ops.windows import Window, image_from, pixels_struct
from intarsia.native.targets import MOST_PLANES

Convolve = Callable[[Context, Stored, Window, torch.Tensor, torch.Tensor | None], Value]
# By precision: for strips, a tile's side and the least channels; for stages, the least pixels.
_STRIPS = {FP32: (2, 32), FP32_WINOGRAD: (4, 16), INT16_WINOGRAD: (4, 16), INT16_COARSE: (4, 16)}
_STAGES = {FP32: 100, FP32_WINOGRAD: 100, INT16_WINOGRAD: 40, INT16_COARSE: 40}
_STRIPS_PIXELS, _STAGES_CHANNELS, _ROUNDED_CHANNELS = 500, 64, 32
# Transformed weights beyond this size come from memory. A strip is then longer, as one of small tiles is.
_CACHED_BYTES = 2**22
_STRIP, _LONG_STRIP, _CHUNK = 32, 48, 64


def kernel_for(c: Context, window: Window, depth: int, columns: int) -> Convolve | None:
    """The one that suits an ungrouped convolution, if any does."""
    z, *plane = window.slides
    if c.builder.target.saves_memory:
        return None
    if c.precision not in _STRIPS or any((s.taps, s.stride, s.dilation) != (3, 1, 1) for s in plane):
        return None
    side, least_channels = _STRIPS[c.precision]
    pixels = c.builder.typical(product(slide.outputs for slide in window.slides))
    fills_tiles = all(c.builder.typical(slide.outputs) >= 2 * side - 1 for slide in plane)
    if pixels >= _STRIPS_PIXELS and depth >= least_channels and fills_tiles and z.taps <= MOST_PLANES:
        return _in_strips
    is_flat = (z.size, z.outputs, z.taps, z.padding) == (1, 1, 1, 0)
    is_large = pixels >= _STAGES[c.precision] and min(depth, columns) >= _STAGES_CHANNELS
    return _in_stages if is_flat and is_large else None


def _in_strips(
    c: Context, x: Stored, window: Window, matrix: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    side = _STRIPS[c.precision][0]
    builder, target, (columns, _, depth) = c.builder, c.builder.target, matrix.shape
    rounds = c.precision == INT16_COARSE and depth >= _ROUNDED_CHANNELS
    blocking = Blocking.of(
        depth, c.precision if rounds else FP32, replace(target, crosses=False), (side + 2) ** 2
    )
    balance = c.balance("weight") if rounds else None
    strip = target.rows + (_STRIP if side == 4 and 4 * matrix.nbytes <= _CACHED_BYTES else _LONG_STRIP)
    chunk = round_up(min(columns, _CHUNK), target.panel)
    result = image_from(
        builder,
        "winograd_strips",
        (window.outputs, columns),
        w=window.struct,
        input=pixels_struct(x),
        blocking=abi.struct("Blocking", **vars(blocking)),
        side=side,
        columns=columns,
        strip=strip,
        chunk=chunk,
        balance=0 if balance is None else builder.constant(balance),
        squares=c.envelope("weight").squares,
        weights=Weights(matrix, blocking, c["gain"], balance, winograd=side),
        bias=padded_bias(builder, bias, columns),
    )
    tile_values = window.z.taps * blocking.blocks * (blocking.input_words + 2) + chunk
    builder.steps[-1].thread_bytes = blocking.groups * (4 * strip * tile_values + 4 * CACHE_LINE)
    return result


def _in_stages(
    c: Context, x: Stored, window: Window, matrix: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    """With tiles of 2x2, in the node's precision."""
    builder, (columns, _, channels) = c.builder, matrix.shape
    blocking = Blocking.of(channels, c.precision, builder.target, 16)
    weights = Weights(matrix, blocking, c["gain"], c.balance("weight"), winograd=2)
    wide = (replace(s, outputs=(s.outputs + 1) // 2, taps=4, stride=2) for s in (window.y, window.x))
    tiles = Window(window.batches, window.z, *wide)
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
        next=0,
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
    return image_from(
        builder,
        "winograd_out",
        (window.outputs, columns),
        tiling=tiling,
        height=window.y.outputs,
        width=window.x.outputs,
        columns=columns,
        products=Pointer(products),
        products_group=group,
        weights=weights,
        bias=padded_bias(builder, bias, columns),
    )
