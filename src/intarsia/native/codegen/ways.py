"""The ways to vectorize a nest, ranked by a rough count of cycles. The search measures the first few."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from intarsia.graph.sizes import Size, call, product, symbol
from intarsia.native.codegen.tuning import Tuning
from intarsia.native.ir.nests import Nest, Typical, spread_axis, total, varies
from intarsia.native.ir.values import FLOAT, Apply, Buffer, Read, Value, dense, map_reads, reads

COLUMN = symbol("column")
_MOST_PACKED = 2**26
# Rows this far apart defeat the prefetcher, and share the same few sets of the cache.
_FAR = 256


@dataclass(frozen=True)
class Way:
    """A `tile` keeps `height` rows of `width` vectors of totals in registers. Its `columns` are a kept axis,
    or else the last folded one. A `stream` keeps its totals in memory, and a `map` or a `scatter` has none.

    The `packed` operands are first copied into panels, one for each tile's columns.
    """

    kind: Literal["tile", "stream", "map", "scatter"]
    columns: int
    rows: int | None = None
    height: int = 1
    width: int = 1
    packed: tuple[Read, ...] = ()


def choose(
    nest: Nest, tuning: Tuning, typical: Typical, lanes: int, may_pack: bool = True
) -> tuple[Nest, Way]:
    last = nest.kept - 1
    if nest.is_scatter:
        return nest, Way("scatter", last)
    if nest.body is None:
        across = [axis for axis in range(last) if all(read.strides[axis] == 1 for read in nest.sources)]
        is_large = across and min(typical(nest.shape[across[0]]), typical(nest.shape[last])) >= 8
        turns = is_large and nest.sources and nest.place.strides[last] == 1 and nest.place.dtype == FLOAT
        if not turns or tuning.vectorize % 2:
            return nest, Way("map", last)
        # The greatest of one value is that value, so a tile can transpose.
        turning = replace(nest, body=nest.result, result=total(FLOAT), fold="max")
        return turning, Way("tile", across[0], last, 1, 4)
    ranked = sorted(_costed(nest, typical, lanes), key=lambda pair: pair[0])
    families: dict[object, list[Way]] = {}
    for _, way in ranked:
        if may_pack or not way.packed:
            families.setdefault((way.kind, way.columns, way.rows, way.packed), []).append(way)
    family = list(families.values())[tuning.vectorize % len(families)]
    return nest, family[tuning.tile % len(family)]


def _costed(nest: Nest, typical: Typical, lanes: int) -> Iterator[tuple[float, Way]]:
    assert nest.body is not None
    sizes, operands = [max(typical(size), 1) for size in nest.shape], list(dict.fromkeys(reads(nest.body)))
    depth, kept = math.prod(sizes[nest.kept :]), range(nest.kept)
    free = [axis for axis in kept if not any(varies(end, axis) for end in nest.span)]
    for axis in kept if not nest.span else free:
        is_dense = all(read.strides[axis] in (0, 1) for read in operands) and sizes[axis] >= 4 * lanes
        yield depth * (1.5 / lanes if is_dense else 3) * (len(operands) + 1) / 2 + 0.2, Way("stream", axis)
    if nest.span and not free:
        yield depth, Way("stream", nest.kept - 1)
    if nest.is_scan or nest.fold == "min" or nest.body.dtype != FLOAT:
        return
    along_fold = [len(sizes) - 1] if len(sizes) > nest.kept and not nest.span else []
    for columns, rows in itertools.product([*free, *along_fold], [*free, None]):
        if rows == columns or (rows is None and set(free) - {columns}):
            continue
        for packed in _packings(nest, columns, rows, sizes):
            for height, width in _tiles(sizes[columns], 1 if rows is None else sizes[rows], lanes):
                way = Way("tile", columns, rows, height, width, packed)
                yield _cycles(nest, way, sizes, typical, lanes), way


def _packings(nest: Nest, columns: int, rows: int | None, sizes: list[int]) -> Iterator[tuple[Read, ...]]:
    yield ()
    body = nest.body
    if isinstance(body, Apply) and body.template == "{0} * {1}" and columns < nest.kept and rows is not None:
        varying = [factor for factor in body.operands if varies(factor, columns)]
        read = varying[0] if len(varying) == 1 else None
        if not isinstance(read, Read) or not read.buffer or varies(read, rows):
            return
        if _elements(read, sizes) <= _MOST_PACKED:
            yield (read,)


def _elements(read: Read, sizes: list[int]) -> int:
    return math.prod(size for size, stride in zip(sizes, read.strides, strict=True) if stride != 0)


def _tiles(columns: int, rows: int, lanes: int) -> Iterator[tuple[int, int]]:
    registers = 32 if lanes == 16 else 16
    for height, width in itertools.product((1, 2, 3, 4, 5, 6, 7, 8, 12, 14), (1, 2, 3, 4, 8)):
        if height <= rows and (width - 1) * lanes < columns and (height + 1) * width <= registers - 2:
            yield height, width


def _cycles(nest: Nest, way: Way, sizes: list[int], typical: Typical, lanes: int) -> float:
    """For one result."""
    assert nest.body is not None
    depth, columns, rows = math.prod(sizes[nest.kept :]), way.columns, way.rows
    operands, vectors = list(dict.fromkeys(reads(nest.body))), -(-sizes[columns] // lanes)
    is_product = len(operands) > 1 and isinstance(nest.body, Apply) and nest.body.template == "{0} * {1}"

    def step(height: int, width: int) -> float:
        loads = 0.0
        for read in operands:
            stride, inner = abs(typical(read.strides[columns])), abs(typical(read.strides[-1]))
            each = {0: 0.5, 1: 0.6, 2: 2.5}.get(stride, lanes) if read not in way.packed else 0.5
            if stride == 1 and read not in way.packed:
                each *= (1.7 if inner % lanes and columns < nest.kept else 1) * (3 if inner >= _FAR else 1)
            loads += each * (height if varies(read, rows) else 1) * (width if stride else 1)
        # A sum takes four cycles before the next can use it. Other folds gain nothing from many registers.
        return max(4, height * width * (0.5 if is_product else 1), loads) + 0.15 * loads + 0.02 * height

    row_count = 1 if rows is None else sizes[rows]
    heights = [(row_count // way.height, way.height), (1, row_count % way.height)]
    widths = [(vectors // way.width, way.width), (1, vectors % way.width)]
    sweep = sum(a * b * step(h, w) for (a, h), (b, w) in itertools.product(heights, widths) if h and w)
    cycles = depth * sweep / (row_count * sizes[columns])
    if not is_product:
        cycles *= 1 + 0.03 * max(way.height * way.width - 4, 0) + 0.05 * way.height
    if columns >= nest.kept:
        cycles += 5 + way.width
    stores = [typical(nest.place.strides[axis]) if axis is not None else 0 for axis in (columns, rows)]
    turning = 0.25 * lanes * -(-row_count // lanes) / row_count
    cycles += 0.1 if stores[0] == 1 else turning if stores[1] == 1 else 1.5
    packing = sum(_elements(read, sizes) for read in way.packed)
    return cycles + 0.7 * packing / math.prod(sizes[: nest.kept])


def with_panels(nest: Nest, way: Way, lanes: int) -> tuple[list[Nest], Nest]:
    """The nests that pack the way's operand, and the nest that then reads the panels."""
    if not way.packed:
        return [], nest
    (read,), axis, width = way.packed, way.columns, way.width * lanes
    others = [other for other, stride in enumerate(read.strides) if other != axis and stride != 0]
    outer, inner = [a for a in others if a < nest.kept], [a for a in others if a >= nest.kept]
    source, extent = Value(nest.shape, read).arrange([*outer, axis, *inner]), nest.shape[axis]
    at = len(outer)
    shape = (*source.shape[:at], (extent + width - 1) // width, *source.shape[at + 1 :], width)
    panels = dense(Buffer(FLOAT, product(shape)), shape)
    packers = []
    for first, count, size in ((0, extent // width, width), (extent // width, 1, call("mod", extent, width))):
        part = spread_axis(source, at, first * width, (count, width), (size, 1))
        part = part.arrange([*range(at + 1), *range(at + 2, len(shape)), at + 1])
        (place,) = reads(panels.narrow(at, first, count).term)
        if 0 not in part.shape:
            packers.append(Nest(part.shape, len(shape), place, part.term, node=nest.node))
    (whole,) = reads(panels.term)
    strides: dict[int, Size] = dict(zip([*outer, axis, *inner], whole.strides, strict=False)) | {axis: 1}
    # A tile starts at a multiple of the width, so this moves it to the start of its panel.
    jump = COLUMN * (product(shape[at + 1 : -1]) - 1)
    packed = Read(whole.buffer, jump, tuple(strides.get(other, 0) for other in range(len(nest.shape))))
    assert nest.body is not None
    return packers, replace(nest, body=map_reads(nest.body, lambda other: packed if other == read else other))
