"""Testing a graph at the ends of its size ranges, and narrowing them to where it is right."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from intarsia.errors import CaptureError, NotCoveredError
from intarsia.graph.dimensions import Axis, Dimension, open_end, resize
from intarsia.graph.entry import Entry, solve_shapes, solve_sizes
from intarsia.graph.reference import Reference, Tensors
from intarsia.graph.sizes import Guard, Range, evaluate, solve, symbol

# A range may be open, or end where one call takes minutes. The test then stops at these limits.
_MOST_FLOPS = 1e11
_OPEN_END_FLOPS = 2e10
_MOST_BYTES = 2**28
_MOST_STEPS = 64


def confirm_ranges(
    reference: Reference, samples: Sequence[Tensors], dimensions: Mapping[Axis, Dimension]
) -> tuple[Entry, list[Tensors], list[str]]:
    """The entry with ranges that hold, inputs at their ends, and a note on each limit found."""
    entry = reference.entry
    try:
        seen = [entry.sizes_for(entry.as_given(sample)) for sample in samples]
    except NotCoveredError as error:
        raise CaptureError(f"no one graph covers all the samples ({error})") from error
    ranges = {name: replace(span, typical=seen[0][name]) for name, span in entry.graph.ranges.items()}
    ends: list[Tensors] = []
    notes: list[str] = []
    for dimension, names in _groups(entry, dimensions).items():
        if not names:
            notes.append(
                f"{dimension.name} is fixed: the model, or torch.export, allows only one size of it."
            )
            continue
        prober = _Prober(reference, samples, seen, names)
        span = ranges[names[0]]
        low = lowest = prober.furthest(span.low)
        if dimension.declared and lowest == prober.permitted(span.low):
            # Only a guard stopped the test, and beside other sizes it may let smaller ones through.
            low = min(lowest, max(span.low, 2))
        goal = prober.affordable(span)
        tested = prober.furthest(goal)
        high = span.high if tested == prober.permitted(goal) else tested
        for name in names:
            ranges[name] = replace(ranges[name], low=low, high=high)
        ends += [prober.inputs(size) for size in dict.fromkeys((lowest, tested)) if size != span.typical]
        if (low, high) != (dimension.low, dimension.high):
            asked = Range(dimension.low, dimension.high, span.typical)
            notes.append(
                f"{names[0]} was narrowed from {asked} to {ranges[names[0]]}, which its graph allows."
            )
        tried = [prober.sizes(size) for size in range(low, tested + 1)[:_MOST_STEPS]]
        if broken := [guard for guard in entry.guards if not all(map(guard.holds, tried))]:
            notes.append(f"Inside its range, {names[0]} must also meet the condition {broken[0]}.")
        if tested != high:
            notes.append(f"{names[0]} was tested up to {tested}.")
    guards = entry.guards + _guard_the_corner(reference, samples[0], ranges)
    entry = replace(entry, graph=replace(entry.graph, ranges=ranges), guards=guards)
    # At size 1 the model may take a branch that export never saw.
    by_ones = {tuple(name for name in sizes if sizes[name] == 1): index for index, sizes in enumerate(seen)}
    for ones, index in by_ones.items():
        if ones and not reference.matches_graph(samples[index]):
            raise CaptureError(f"its exported graph doesn't give its answers at the sizes {seen[index]}")
    return entry, ends, notes


def expense(entry: Entry, shapes: Sequence[Sequence[int]]) -> float:
    """What a call with these shapes costs, as a multiple of the most that the test of a range may."""
    graph, sizes = entry.graph, solve_shapes(entry.input_types, shapes)
    typed = zip(shapes, entry.input_types, strict=True)
    nbytes = max(graph.largest_bytes(sizes), *(math.prod(s) * kind.dtype.itemsize for s, kind in typed))
    return max(nbytes / _MOST_BYTES, evaluate(sum(map(graph.flops, graph.nodes)), sizes) / _MOST_FLOPS)


def _guard_the_corner(reference: Reference, example: Tensors, ranges: dict[str, Range]) -> tuple[Guard, ...]:
    """Several sizes of 1 at once can take a branch that none takes alone."""
    ones = [name for name, span in ranges.items() if span.low == 1]
    sizes = {name: 1 if name in ones else span.typical for name, span in ranges.items()}
    if len(ones) < 2 or not all(guard.holds(sizes) for guard in reference.entry.guards):
        return ()
    corner = list(map(resize, example, (kind.shape_at(sizes) for kind in reference.entry.input_types)))
    return () if reference.matches_graph(corner) else (Guard(sum(map(symbol, ones)) - len(ones), ">", 0),)


def _groups(entry: Entry, dimensions: Mapping[Axis, Dimension]) -> dict[Dimension, list[str]]:
    """The symbols that vary together. A dimension that export fixed has none."""
    groups: dict[Dimension, list[str]] = {}
    taken: set[str] = set()
    for (index, axis), dimension in dimensions.items():
        solved = solve(entry.input_types[index].shape[axis], 0)
        if solved is None or solved[0] not in taken:
            names = groups.setdefault(dimension, [])
            names += [solved[0]] if solved else []
            taken.update(names)
    return groups


class _Prober:
    """Varies one group of symbols, with the others as in the example."""

    def __init__(
        self,
        reference: Reference,
        samples: Sequence[Tensors],
        seen: Sequence[Mapping[str, int]],
        names: Sequence[str],
    ) -> None:
        self.reference, self.entry, self.example, self.names = reference, reference.entry, samples[0], names
        self.smallest = samples[min(range(len(seen)), key=lambda index: seen[index][names[0]])]
        self.typical = seen[0][names[0]]
        self.largest_seen = max(sizes[names[0]] for sizes in seen)
        self.base = solve_sizes(self.entry.input_types, self.example)

    def sizes(self, size: int) -> dict[str, int]:
        return {**self.base, **dict.fromkeys(self.names, size)}

    def inputs(self, size: int) -> Tensors:
        # The example's indices may point past the end of a smaller input.
        pairs = zip(
            self.smallest if size < self.typical else self.example, self.entry.input_types, strict=True
        )
        return [resize(tensor, kind.shape_at(self.sizes(size))) for tensor, kind in pairs]

    def permitted(self, size: int) -> int:
        """The nearest size on the way to the example's that meets the guards."""
        step = 1 if size < self.typical else -1
        for candidate in range(size, self.typical, step)[:_MOST_STEPS]:
            if all(guard.holds(self.sizes(candidate)) for guard in self.entry.guards):
                return candidate
        return self.typical

    def affordable(self, span: Range) -> int:
        graph = self.entry.graph
        flops, most_flops = sum(map(graph.flops, graph.nodes)), _MOST_FLOPS if span.high else _OPEN_END_FLOPS

        def fits(size: int) -> bool:
            sizes = self.sizes(size)
            return graph.largest_bytes(sizes) <= _MOST_BYTES and evaluate(flops, sizes) <= most_flops

        wanted = span.high or open_end(self.largest_seen)
        return _bisect(min(max(self.largest_seen, 2), wanted), wanted, fits)

    def furthest(self, goal: int) -> int:
        """The size nearest to `goal` at which the graph still gives the model's answer."""

        def right(size: int) -> bool:
            size = self.permitted(size)
            return size == self.typical or self.reference.matches_graph(self.inputs(size))

        return self.permitted(_bisect(self.typical, goal, right))


def _bisect(good: int, goal: int, holds: Callable[[int], bool]) -> int:
    """The value nearest to `goal` that `holds`, given that `good` does."""
    if holds(goal):
        return goal
    # The limit is most often just short of the goal: size 2 for 1, or a few reserved positions.
    step = 1 if goal < good else -1
    for near in range(goal + step, good, step)[:2]:
        if holds(near):
            return near
        goal = near
    while abs(goal - good) > 1:
        middle = (good + goal) // 2
        good, goal = (middle, goal) if holds(middle) else (good, middle)
    return good
