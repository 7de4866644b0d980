"""Convolution and products in fp32 that read their input in place: see `c/direct.c`."""

import torch
from torch.nn import functional

from intarsia.graph.ir import Envelope
from intarsia.graph.sizes import Size, product
from intarsia.native import abi
from intarsia.native.codegen.builder import Stored
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Blocking, Format, Pointer, Weights
from intarsia.native.ir.values import Value
from intarsia.native.memory import round_up
from intarsia.native.ops.windows import image_from, padded
from intarsia.native.targets import BLOCK_SIZE

# With no more channels than this on one side, and so many rows, rounding takes longer than it saves.
THIN, _MANY_ROWS = 32, 1024
# The most that `round_lines` has room for, and the least window for which it pays.
_STEM_LINES, _STEM_STRIDE, _STEM_WORDS = 32, 4, 32


def is_thin(builder: NestBuilder, rows: Size, depth: int, columns: int) -> bool:
    return min(depth, columns) <= THIN and builder.typical(rows) >= _MANY_ROWS


def multiply_directly(
    builder: NestBuilder,
    windows: Value,
    filters: torch.Tensor | Value,
    bias: Pointer,
    envelope: Envelope | None = None,
) -> Value:
    """[group, four axes of places, four of taps] by [group, column, depth] gives [place, group * column].

    Pixels within the envelope are rounded to int16, if the layer suits that.
    """
    x, (groups, columns, depth) = builder.stored(windows), filters.shape
    axes: list[Argument] = []
    for length, stride in zip(x.shape[1:], x.strides[1:], strict=True):
        axes += abi.struct("Axis", length=length, stride=stride)
    rounded = envelope and isinstance(filters, torch.Tensor) and _in_pairs_of_lines(builder, x, filters)
    result = image_from(
        builder,
        "direct",
        (product(x.shape[1:5]), groups * columns),
        x=x.pointer,
        places=axes[: len(axes) // 2],
        taps=axes[len(axes) // 2 :],
        groups=groups,
        x_group=x.strides[0],
        columns=columns,
        panels=_panels(builder, filters),
        bias=bias,
        rounded=rounded or 0,
        squares=envelope.squares if envelope else 0,
    )
    builder.steps[-1].thread_bytes = 8 * builder.typical(depth)
    return result


def _in_pairs_of_lines(builder: NestBuilder, x: Stored, filters: torch.Tensor) -> Weights | None:
    """The weights in the order of the words that `round_lines` makes."""
    target, (groups, columns, depth), taps = builder.target, filters.shape, builder.typical(x.shape[-1])
    lines, stride = depth // taps, x.strides[4]
    words = (lines + 1) // 2 * taps
    if groups > 1 or not target.is_x86:
        return None
    if x.strides[-1] != 1 or stride not in range(1, _STEM_STRIDE + 1) or stride >= taps:
        return None
    if lines > _STEM_LINES or not _STEM_WORDS <= words <= BLOCK_SIZE // 2:
        return None
    pairs = functional.pad(filters.view(columns, lines, taps), (0, 0, 0, lines % 2)).unflatten(1, (-1, 2))
    halves = functional.pad(pairs.permute(0, 2, 3, 1).flatten(2), (0, -words % target.lanes))
    # A word takes its halves from two vectors in a row.
    matrix = halves.unflatten(2, (-1, target.lanes)).transpose(1, 2).reshape(columns, 1, -1)
    return Weights(matrix, Blocking(Format.INT16, 1, matrix.shape[2], 1, matrix.shape[2]))


def _panels(builder: NestBuilder, filters: torch.Tensor | Value) -> Pointer:
    groups, columns, depth = map(builder.typical, filters.shape)
    width = min(builder.target.panel, round_up(columns, builder.target.lanes))
    shape, spare = (groups, -(-columns // width), width, depth), -columns % width
    if isinstance(filters, torch.Tensor):
        return builder.constant(functional.pad(filters, (0, 0, 0, spare)).reshape(shape).transpose(2, 3))
    whole = builder.reshape(padded(builder, filters, [0, 0], [spare, 0], 0), shape)
    return builder.stored(builder.copy(whole.arrange([0, 1, 3, 2]))).pointer
