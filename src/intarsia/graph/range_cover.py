"""As many graphs as it takes to cover the declared ranges, at every size where the model itself runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from intarsia import progress
from intarsia.errors import CaptureError, InputError, NotCoveredError, summarize
from intarsia.graph.capture import Capture, Trace, confirm, retrace, trace
from intarsia.graph.dimensions import Axis, Dimension, resize
from intarsia.graph.entry import Entry
from intarsia.graph.gaps import Box, Point, Shapes
from intarsia.graph.ranges import expense
from intarsia.graph.reference import Tensors, try_call
from intarsia.graph.signature import Call, Signature

MOST_GRAPHS = 32
_MOST_RESIZED = 6
# So many graphs that each take one value of a size show that all others will too.
_MOST_FIXED = 3
# As multiples of what a test of a range may cost.
_FIRST_TRY, _FURTHER_TRIES = 10, 0.2


def cover_ranges(
    model: nn.Module, signature: Signature, calls: Sequence[Call], dynamic_shapes: Any, bounded: bool = False
) -> list[Capture]:
    """The example's graph is first. Raises `CaptureError` as `capture` does, and `InputError` for a gap."""
    traced = trace(model, signature, calls, dynamic_shapes, bounded)
    if not any(dimension.declared for dimension in traced.dimensions.values()):
        return [confirm(traced)]
    return _Coverer(model, traced).run()


def cover_samples(
    model: nn.Module, signature: Signature, calls: Sequence[Call], dynamic_shapes: Any, bounded: bool = False
) -> list[Capture]:
    """As `cover_ranges`, but a further graph is made only for a sample that none takes."""
    traced = trace(model, signature, calls, dynamic_shapes, bounded)
    captures, strays = [_confirm_for_some(traced)], traced.samples
    while strays := [sample for sample in strays if not _takes(captures[-1].entry, sample)]:
        if len(captures) == _MOST_FIXED:
            raise CaptureError(f"its samples take more than {_MOST_FIXED} graphs")
        progress.say(f"Capturing another graph, for the shape {list(strays[0][0].shape)}")
        captures.append(_confirm_for_some(retrace(model, traced.reference, strays, traced.dimensions)))
    return captures


class _Coverer:
    def __init__(self, model: nn.Module, traced: Trace) -> None:
        self.model, self.traced = model, traced
        self.box = Box(_shapes(traced.samples[0]), traced.dimensions, traced.reference.entry)
        self.captures: list[Capture] = []
        self.failures: dict[Point, str] = {}
        self.too_large: Point | None = None

    def run(self) -> list[Capture]:
        self._add(self.traced)
        samples = self.traced.samples
        strays = [sample for sample in samples if not _takes(self.captures[0].entry, sample)]
        if not all(_takes(self.captures[0].entry, self._resized(s, self.box.typical)) for s in strays):
            raise CaptureError("no one graph covers all the samples")
        while point := self._next_gap():
            self._check_room(point)
            progress.say(f"Capturing another graph, for {self.box.describe(point)}")
            example, *resized = (self._resized(sample, point) for sample in samples[: 1 + _MOST_RESIZED])
            usable = [sample for sample in resized if not self._failure(sample)]
            self._add(self._retrace([example, *usable, *strays], self.traced.dimensions))
        # Evidence may lie off the sizes that were searched, where an undeclared dimension differs.
        if not all(any(_takes(capture.entry, s) for capture in self.captures) for s in strays):
            raise CaptureError("no graph covers one of the samples")
        first, *others = self.captures
        return [replace(first, notes=self._notes()), *others]

    def _add(self, traced: Trace) -> None:
        example = traced.samples[0]
        try:
            capture = _confirm_for_some(traced)
        except CaptureError:
            # Export saw a larger size in the place of each 1.
            dimensions = traced.dimensions.items()
            larger = {(i, a): d for (i, a), d in dimensions if not d.declared or example[i].shape[a] > 1}
            if len(larger) == len(traced.dimensions):
                raise
            capture = _confirm_for_some(self._retrace(traced.samples, larger))
        if self.captures and capture.entry.state.keys() != self.captures[0].entry.state.keys():
            raise CaptureError("the buffers that a call updates depend on the sizes")
        self.captures.append(capture)

    def _retrace(self, samples: Sequence[Tensors], dimensions: Mapping[Axis, Dimension]) -> Trace:
        return retrace(self.model, self.traced.reference, samples, dimensions)

    def _resized(self, sample: Tensors, point: Point) -> Tensors:
        return list(map(resize, sample, self.box.shapes(point, _shapes(sample))))

    def _next_gap(self) -> Point | None:
        """Sizes at which the model runs, and which no graph takes."""
        self.too_large = None
        for nearest, *others in self.box.gaps([capture.entry for capture in self.captures]):
            if self._expense(nearest) > _FIRST_TRY:
                self._give_up_on(nearest)
                continue
            for point in (nearest, *(point for point in others if self._expense(point) <= _FURTHER_TRIES)):
                if point not in self.failures:
                    if not (failure := self._failure(self._resized(self.traced.samples[0], point))):
                        return point
                    self.failures[point] = failure
        return None

    def _expense(self, point: Point) -> float:
        return expense(self.traced.reference.entry, self.box.shapes(point))

    def _failure(self, sample: Tensors) -> str | None:
        signature = self.traced.reference.entry.signature
        try:
            try_call(self.traced.reference.model, signature, signature.unflatten(sample))
        except InputError as error:
            return summarize(error.__cause__ or error)
        return None

    def _give_up_on(self, point: Point) -> None:
        """A range with no end is covered as far as a call can be tried."""
        pairs = zip(self.box.sizes, point, strict=True)
        if not any(size.span.high is None and value > size.span.typical for size, value in pairs):
            raise self._uncovered(point, "a call of that size is too large to check")
        self.too_large = self.too_large or point

    def _check_room(self, point: Point) -> None:
        for size in self.box.sizes:
            index, axis = next(iter(size.axes))
            lengths = {capture.entry.input_types[index].shape[axis] for capture in self.captures}
            fixed = [length for length in lengths if isinstance(length, int) and length > 1]
            is_wide = size.span.high is None or size.span.high - size.span.low >= MOST_GRAPHS
            if is_wide and len(fixed) >= _MOST_FIXED:
                raise self._uncovered(
                    point,
                    f"each graph takes only one size of {size.name}. Export fixes a size that the model "
                    "reads with len(x), where x.shape[0] stays free, or that it loops over in Python",
                )
        if len(self.captures) == MOST_GRAPHS:
            raise self._uncovered(point, f"it would take more than {MOST_GRAPHS} graphs")

    def _uncovered(self, point: Point, cause: str) -> InputError:
        objection = _objection(self.captures[0].entry, self.box.shapes(point))
        return InputError(
            f"dynamic_shapes can't be covered: the model needs another graph for {self.box.describe(point)} "
            f"({objection}), and {cause}. Declare a narrower range, a multiple such as 8 * Dim('n'), or "
            "Dim.AUTO for whatever one graph allows."
        )

    def _notes(self) -> list[str]:
        notes = list(self.captures[0].notes)
        if len(self.captures) > 1:
            notes = [note for note in notes if " was tested up to " in note]
            ranges = ", ".join(f"{size.name} {size.span}" for size in self.box.sizes)
            notes.append(
                f"The ranges ({ranges}) take {len(self.captures)} graphs, since what the model computes "
                "depends on the sizes. The times are those of the example's graph."
            )
        for point, failure in list(self.failures.items())[:1]:
            notes.append(
                f"Sizes at which the model itself fails are left out, such as {self.box.describe(point)} "
                f"({failure})."
            )
        if self.too_large:
            notes.append(f"Sizes from about {self.box.describe(self.too_large)} are too large to cover.")
        return notes


def _confirm_for_some(traced: Trace) -> Capture:
    """The graph with those samples that it stands for, which must include the example."""
    reference, (example, *others) = traced.reference, traced.samples
    if not _takes(reference.entry, example):
        raise CaptureError("its exported graph doesn't take the sizes that it was exported for")
    others = [sample for sample in others if _takes(reference.entry, sample)]
    verdicts: dict[frozenset[Axis], bool] = {frozenset(): True}
    kept = []
    for sample in others:
        # At size 1 the model may take a branch that export never saw.
        ones = frozenset((i, a) for i, a in traced.dimensions if sample[i].shape[a] == 1)
        if ones not in verdicts:
            verdicts[ones] = reference.matches_graph(sample)
        if verdicts[ones]:
            kept.append(sample)
    capture = confirm(replace(traced, samples=[example, *kept]))
    if not _takes(capture.entry, example):
        raise CaptureError(
            "its exported graph doesn't give its answers at the sizes that it was exported for"
        )
    return replace(capture, samples=[sample for sample in capture.samples if _takes(capture.entry, sample)])


def _shapes(sample: Tensors) -> Shapes:
    return [list(tensor.shape) for tensor in sample]


def _takes(entry: Entry, sample: Tensors) -> bool:
    return _objection(entry, _shapes(sample)) is None


def _objection(entry: Entry, shapes: Shapes) -> str | None:
    try:
        entry.sizes_at(shapes)
    except NotCoveredError as error:
        return str(error)
    return None
