"""Finding the sizes inside the declared ranges that no graph takes yet."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from intarsia.graph.dimensions import Axis, Dimension
from intarsia.graph.entry import Entry, solve_shapes
from intarsia.graph.sizes import Range, evaluate, solve

Shapes = list[list[Any]]
Point = tuple[int, ...]
"""A value for each of the declared sizes."""

# Conditions are evaluated at every size up to these counts, and beyond them around each limit that they name.
_MOST_POINTS = 2**20
_OPEN_END_POINTS = 2**14
# A model that fails next to the example's size may still run at such a step from it.
_STEPS = (2, 3, 4, 8, 16, 32, 64)
_NEAREST = 3


@dataclass(frozen=True)
class DeclaredSize:
    """Each of its axes has `scale` times this size, plus `offset`."""

    name: str
    span: Range
    axes: Mapping[Axis, tuple[int, int]]


class Box:
    """Every combination of the declared sizes, with all other dimensions as in the example."""

    def __init__(self, example: Shapes, dimensions: Mapping[Axis, Dimension], entry: Entry) -> None:
        self._example = example
        found: dict[object, DeclaredSize] = {}
        for (index, axis), dimension in dimensions.items():
            if not dimension.declared:
                continue
            name, scale, offset = dimension.root or (dimension.name, 1, 0)
            # Dimensions with no name of their own are one size only if export found them equal.
            key = name if dimension.tied or dimension.root else (name, entry.input_types[index].shape[axis])
            low, high = math.ceil((dimension.low - offset) / scale), None
            if dimension.high is not None:
                high = (dimension.high - offset) // scale
            span = Range(low, high, (example[index][axis] - offset) // scale)
            size = found.get(key, DeclaredSize(name, span, {}))
            highs = [end for end in (high, size.span.high) if end is not None]
            span = replace(span, low=max(low, size.span.low), high=min(highs, default=None))
            found[key] = DeclaredSize(name, span, {**size.axes, (index, axis): (scale, offset)})
        self.sizes = list(found.values())
        self.typical = tuple(size.span.typical for size in self.sizes)

    def shapes(self, point: Sequence[Any], like: Shapes | None = None) -> Shapes:
        shapes = [list(shape) for shape in like or self._example]
        for size, value in zip(self.sizes, point, strict=True):
            for (index, axis), (scale, offset) in size.axes.items():
                shapes[index][axis] = scale * value + offset
        return shapes

    def describe(self, point: Point) -> str:
        return ", ".join(f"{size.name} {value}" for size, value in zip(self.sizes, point, strict=True))

    def gaps(self, entries: Sequence[Entry]) -> Iterator[list[Point]]:
        """Some points from each set that breaks the same conditions. Those near the example come first."""
        pair = np.ix_(*(np.array([value, value + 1]) for value in self.typical))
        shapes = {np.shape(holds) for entry in entries for holds in self._conditions(entry, pair)}
        coupled = {n for shape in shapes if shape.count(2) > 1 for n in range(len(shape)) if shape[n] == 2}
        quota = round(_MOST_POINTS ** (1 / (len(coupled) or 1)))
        values = [self._values(n, entries, quota if n in coupled else 0) for n in range(len(self.sizes))]
        grid, shape = np.ix_(*values), tuple(map(len, values))
        conditions = [self._conditions(entry, grid) for entry in entries]
        covered = reduce(np.logical_or, (reduce(np.logical_and, holds) for holds in conditions))
        missing = np.nonzero(~np.broadcast_to(covered, shape))
        points = np.stack([axis[indices] for axis, indices in zip(values, missing, strict=True)], 1)
        yield from _picks(points, np.broadcast_to(_kinds(conditions), shape)[missing], self.typical)

    def _values(self, number: int, entries: Sequence[Entry], quota: int) -> np.ndarray:
        """A few values of one size for each way in which the conditions treat it, and `quota` others."""
        size = self.sizes[number]
        low, high = size.span.low, size.span.high
        last = low + _OPEN_END_POINTS if high is None else min(high, low + _MOST_POINTS)
        marks = (size.span.typical, high or low, *_limits(size, entries))
        near = {mark + step for mark in marks for step in range(-2, 3)}
        usable = [value for value in near if value in size.span and value < 2**62]
        values = np.union1d(np.arange(low, last + 1), usable).astype(np.int64)
        if len(values) <= quota:
            return values
        line = [values if n == number else value for n, value in enumerate(self.typical)]
        kinds = np.broadcast_to(_kinds([self._conditions(entry, line) for entry in entries]), values.shape)
        picked = [value for kind in _picks(values[:, None], kinds, [size.span.typical]) for (value,) in kind]
        spread = np.linspace(0, len(values) - 1, quota // 2).astype(int)
        return np.unique(np.concatenate([picked, values[: quota // 2], values[spread]]))

    def _conditions(self, entry: Entry, point: Sequence[Any]) -> list[Any]:
        """What `Entry.sizes_for` asks of the shapes, for arrays of sizes at once."""
        shapes = self.shapes(point)
        typed = zip(entry.input_types, shapes, strict=True)
        pairs = [pair for kind, shape in typed for pair in zip(kind.shape, shape, strict=True)]
        sizes = solve_shapes(entry.input_types, shapes)
        with np.errstate(divide="ignore"):
            conditions = [evaluate(size, sizes) == got for size, got in pairs]
            conditions += [guard.holds(sizes) for guard in entry.guards]
        for name, value in sizes.items():
            span = entry.graph.ranges[name]
            conditions += [value >= span.low, span.high is None or value <= span.high]
        return conditions


def _limits(size: DeclaredSize, entries: Sequence[Entry]) -> Iterator[int]:
    """The values at which a graph's range ends, or one of its linear guards turns."""
    for entry in entries:
        turns = [solve(guard.left - guard.right, 0) for guard in entry.guards]
        for (index, axis), (scale, offset) in size.axes.items():
            if solved := solve(length := entry.input_types[index].shape[axis], 0):
                name, span = solved[0], entry.graph.ranges[solved[0]]
                ends = [span.low, span.high or span.low]
                ends += [turn[1] for turn in turns if turn and turn[0] == name]
                yield from ((evaluate(length, {name: end}) - offset) // scale for end in ends)


def _kinds(conditions: Sequence[Sequence[Any]]) -> np.ndarray:
    """A number that is equal for the points that meet the same conditions."""
    flat = sorted((holds for listed in conditions for holds in listed), key=np.size)
    weights = np.random.default_rng(0).integers(2**48, size=len(flat))
    return reduce(np.add, (holds * weight for holds, weight in zip(flat, weights, strict=True)))


def _picks(points: np.ndarray, kinds: np.ndarray, typical: Sequence[int]) -> Iterator[list[Point]]:
    """For each kind: the nearest to `typical`, the nearest at each step, the smallest and the largest."""
    offsets = points - np.array(typical)
    # A graph for a size of 1 often takes no other, so those come last.
    order = np.lexsort((np.abs(offsets).sum(1), ((points == 1) & (offsets != 0)).sum(1)))
    points, offsets, kinds = points[order], offsets[order], kinds[order]
    for first in np.sort(np.unique(kinds, return_index=True)[1]):
        (members,) = np.nonzero(kinds == kinds[first])
        stepped = [members[(offsets[members] % step == 0).all(1)][:1] for step in _STEPS]
        totals = points[members].sum(1)
        chosen = np.concatenate([members[:_NEAREST], *stepped, members[[totals.argmin(), totals.argmax()]]])
        yield list(dict.fromkeys(tuple(point) for point in points[chosen].tolist()))
