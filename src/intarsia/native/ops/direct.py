"""Convolution and products in fp32 that read their input in place: see `c/direct.c`."""

import math

import numpy as np
import torch
from torch.nn import functional

from intarsia.graph.sizes import Size, product
from intarsia.native import abi
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Fields, Pointer
from intarsia.native.ir.values import Shape, Value
from intarsia.native.memory import round_up
from intarsia.native.ops.windows import image_from, padded

# With no more channels than this on one side, and so many rows, rounding takes longer than it saves.
THIN, _MANY_ROWS = 32, 1024
_POINTS = (0, 1, -1, 2, -2, 0.5)


def is_thin(builder: NestBuilder, rows: Size, depth: int, columns: int) -> bool:
    return min(depth, columns) <= THIN and builder.typical(rows) >= _MANY_ROWS


def multiply_directly(
    builder: NestBuilder,
    windows: Value,
    filters: torch.Tensor | Value,
    bias: Pointer,
    by_winograd: bool = False,
) -> Value:
    """[group, four axes of places, four of taps] by [group, column, depth] gives [place, group * column]."""
    x, (groups, columns, depth) = builder.stored(windows), filters.shape
    axes: list[Argument] = []
    for length, stride in zip(x.shape[1:], x.strides[1:], strict=True):
        axes += abi.struct("Axis", length=length, stride=stride)
    transformed: Fields = {"transformed": 0, "spreading": 0}
    if by_winograd and isinstance(filters, torch.Tensor):
        transformed = _transformed(builder, filters, x.shape[5:])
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
        **transformed,
    )
    builder.steps[-1].thread_bytes = 8 * builder.typical(depth)
    return result


def suits_winograd(builder: NestBuilder, windows: Value) -> bool:
    """Whether `convolve_lines` has room for these windows, and they are tall enough to repay it."""
    x = builder.stored(windows)
    (groups, *_, channels, planes, lines, taps), (*_, down, along, _, _, line, tap) = x.shape, x.strides
    has_room = (groups, planes, tap) == (1, 1, 1) and channels in range(1, 5) and taps in range(1, 9)
    return has_room and lines in range(5, 9) and down == 2 * line and along in (1, 2)


def _transformed(builder: NestBuilder, filters: torch.Tensor, window: Shape) -> Fields:
    """Toom and Cook's matrices for the points of `direct.c`, applied to even lines and odd ones."""
    (channels, _, lines, taps), columns = map(builder.typical, window), filters.shape[1]
    others = [[other for other in _POINTS if other != point] for point in _POINTS]
    spreading = [*([*np.poly(roots)[::-1], 0] for roots in others), [*np.poly(_POINTS)[::-1]]]
    weighing = [
        [point**n / math.prod(point - other for other in roots) for n in range(4)]
        for point, roots in zip(_POINTS, others, strict=True)
    ]
    phases = functional.pad(filters.double().view(columns, channels, lines, taps), (0, 0, 0, 8 - lines))
    matrix = phases.new_tensor([*weighing, [0, 0, 0, 1]])
    by_place = torch.einsum("pn,ocnhx->opchx", matrix, phases.unflatten(2, (4, 2))).float()
    return {
        "transformed": _panels(builder, by_place.reshape(1, columns, -1)),
        "spreading": builder.constant(filters.new_tensor(spreading)),
    }


def _panels(builder: NestBuilder, filters: torch.Tensor | Value) -> Pointer:
    groups, columns, depth = map(builder.typical, filters.shape)
    width = min(builder.target.panel, round_up(columns, builder.target.lanes))
    shape, spare = (groups, -(-columns // width), width, depth), -columns % width
    if isinstance(filters, torch.Tensor):
        return builder.constant(functional.pad(filters, (0, 0, 0, spare)).reshape(shape).transpose(2, 3))
    whole = builder.reshape(padded(builder, filters, [0, 0], [spare, 0], 0), shape)
    return builder.stored(builder.copy(whole.arrange([0, 1, 3, 2]))).pointer
