"""How a nest is cut into the blocks that Triton's programs work on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from intarsia.graph.sizes import Size, product
from intarsia.native.codegen.tuning import Tuning
from intarsia.native.ir.nests import Nest, Typical, varies
from intarsia.native.ir.values import Apply, Lookup, reads, terms

_BLOCK, _MOST_BLOCK, _WARP, _PER_WARP = 2**10, 2**14, 32, 2**8
# About what keeps a large GPU's multiprocessors busy.
_ENOUGH_PROGRAMS = 256
_LEAST_TILE, _USUAL_TILE, _MOST_TILE = 16, 64, 128
_COLUMN_SCALES = (1, 0.5, 2, 0.25)
_LEAST_PRODUCT_SIDE = 4


@dataclass(frozen=True)
class Blocks:
    """A program takes `rows` of the `row_axes`, and sweeps the fold `depth` steps at a time.

    In a matrix product it also takes `columns` of the `column_axes`, at one index of the `batch_axes`.
    """

    row_axes: Sequence[int]
    rows: int
    depth: int
    warps: int
    column_axes: Sequence[int] = ()
    columns: int = 1
    batch_axes: Sequence[int] = ()


def extent(nest: Nest, axes: Sequence[int]) -> Size:
    return product([nest.shape[axis] for axis in axes])


def power_of_two(about: float, least: int = 1, most: float = math.inf) -> int:
    return 2 ** math.ceil(math.log2(max(min(about, most), least)))


def cut(nest: Nest, tuning: Tuning, typical: Typical) -> Blocks:
    return _product(nest, tuning, typical) or _sweep(nest, tuning, typical)


def _sweep(nest: Nest, tuning: Tuning, typical: Typical) -> Blocks:
    count, length = typical(product(nest.shape[: nest.kept])), typical(product(nest.shape[nest.kept :]))
    steps = [abs(typical(read.strides[-1])) for read in reads(nest.body)] if nest.body else []
    # Neighbouring threads should read neighbouring addresses, whether those lie along the fold or across.
    least_rows = 1 if steps and max(steps) <= 1 and not nest.span else _WARP
    block = _BLOCK * (4 if length > _BLOCK and count < least_rows * _ENOUGH_PROGRAMS else 1)
    depth = power_of_two(block / least_rows * tuning.depth, most=min(length, _MOST_BLOCK // least_rows))
    rows = max(min(block / depth, count / _ENOUGH_PROGRAMS), least_rows) * tuning.block
    rows = power_of_two(rows, most=min(count, _MOST_BLOCK // depth))
    return Blocks(range(nest.kept), rows, depth, power_of_two(rows * depth / _PER_WARP, most=16))


def _product(nest: Nest, tuning: Tuning, typical: Typical) -> Blocks | None:
    """For a sum of products whose two factors each have kept axes to themselves, as a convolution's do."""
    body = nest.body
    if not (isinstance(body, Apply) and body.template == "{0} * {1}" and body.dtype == torch.float32):
        return None
    looks_up = any(isinstance(term, Lookup) for term in terms(nest.whole.term))
    if nest.fold != "sum" or nest.is_scan or nest.span or looks_up:
        return None
    row_axes, column_axes = (
        [axis for axis in range(nest.kept) if varies(factor, axis) and not varies(other, axis)]
        for factor, other in (body.operands, body.operands[::-1])
    )
    batch_axes = [axis for axis in range(nest.kept) if axis not in (*row_axes, *column_axes)]
    height, width, batch, length = (
        typical(extent(nest, axes))
        for axes in (row_axes, column_axes, batch_axes, range(nest.kept, len(nest.shape)))
    )
    if min(height, width, length) < _LEAST_PRODUCT_SIDE:
        return None
    fills_the_card = batch * height * width >= _ENOUGH_PROGRAMS / 2 * _USUAL_TILE**2
    side = _USUAL_TILE if fills_the_card else _USUAL_TILE // 2
    rows = power_of_two(side * tuning.block, _LEAST_TILE, min(height, _MOST_TILE))
    columns = power_of_two(side * _COLUMN_SCALES[tuning.tile], _LEAST_TILE, min(width, _MOST_TILE))
    depth = power_of_two(_LEAST_TILE * tuning.depth, _LEAST_TILE, min(length, _USUAL_TILE))
    warps = 8 if rows * columns > _USUAL_TILE**2 else 4
    return Blocks(row_axes, rows, depth, warps, column_axes, columns, batch_axes)
