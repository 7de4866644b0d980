"""Convolution and products in fp32 that read their input in place: see `c/direct.c`."""

import torch
from torch.nn import functional

from intarsia.graph.sizes import Size, product
from intarsia.native import abi
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import Value
from intarsia.native.ops.windows import image_from, padded

# With no more channels than this on one side, and so many rows, rounding takes longer than it saves.
THIN, _MANY_ROWS = 32, 1024


def is_thin(builder: NestBuilder, rows: Size, depth: int, columns: int) -> bool:
    return min(depth, columns) <= THIN and builder.typical(rows) >= _MANY_ROWS


def multiply_directly(
    builder: NestBuilder, windows: Value, filters: torch.Tensor | Value, bias: Pointer
) -> Value:
    """[group, four axes of places, four of taps] by [group, column, depth] gives [place, group * column]."""
    x, (groups, columns, depth) = builder.stored(windows), filters.shape
    axes: list[Argument] = []
    for length, stride in zip(x.shape[1:], x.strides[1:], strict=True):
        axes += abi.struct("Axis", length=length, stride=stride)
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
    )
    builder.steps[-1].thread_bytes = 8 * builder.typical(depth)
    return result


def _panels(builder: NestBuilder, filters: torch.Tensor | Value) -> Pointer:
    (groups, columns, depth), width = map(builder.typical, filters.shape), builder.target.panel
    shape, spare = (groups, -(-columns // width), width, depth), -columns % width
    if isinstance(filters, torch.Tensor):
        return builder.constant(functional.pad(filters, (0, 0, 0, spare)).reshape(shape).transpose(2, 3))
    whole = builder.reshape(padded(builder, filters, [0, 0], [spare, 0], 0), shape)
    return builder.stored(builder.copy(whole.arrange([0, 1, 3, 2]))).pointer
