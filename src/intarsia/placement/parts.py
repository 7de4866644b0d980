"""Models that don't export whole: the largest submodules that do are optimized, and the rest stays Python."""

import timeit
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from intarsia import progress
from intarsia.errors import CaptureError, InputError
from intarsia.graph.assumptions import Settings
from intarsia.graph.capture import Capture, capture
from intarsia.graph.copies import borrow
from intarsia.graph.dimensions import find_dimensions, resize
from intarsia.graph.ir import leaves
from intarsia.graph.reach import preserved
from intarsia.graph.reference import cloned, run_model, try_call
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import flatten
from intarsia.placement.contest.task import Goal
from intarsia.placement.job import Job
from intarsia.placement.verification.evidence import spread
from intarsia.timing import Deadline

MOST_CALLS = 8
# With an open range, the submodules are shown an input this many times the example's size.
_OPEN_END_FACTOR = 4
_CHEAP_GUARD_ITEMS = 20_000
# The share of its time that a graph may save a submodule.
_LIKELY_SAVING = 0.5


def capture_parts(job: Job, goal: Goal) -> tuple[dict[str, Capture], list[str]]:
    """Each submodule's samples are the calls that it gets when the model runs."""
    model, dynamic_shapes, calls = job.model, job.dynamic_shapes, spread(job.calls, MOST_CALLS)
    calls += [resized for call in calls for resized in _range_ends(model, call, dynamic_shapes)]
    deadline = Deadline(goal.deadline.left_s / 2)
    captures: dict[str, Capture] = {}
    notes: list[str] = []
    level = list(_children(model, ""))
    while level:
        seen = _observe(model, level, calls)
        below: list[str] = []
        for path in level:
            module = model.get_submodule(path)
            if not seen[path]:
                # A container is never called itself, and a branch that no sample takes stays in Python.
                below += _children(module, path)
            elif deadline.left_s <= 0 and captures:
                notes.append(f"{path} stays in Python, because the budget ran out.")
            else:
                progress.say(f"Capturing {path}")
                try:
                    captures[path] = _capture_part(module, _with_extremes(seen[path]), job, goal)
                except (CaptureError, InputError) as error:
                    notes.append(f"{path} stays in Python, because {error}.")
                    below += _children(module, path)
        level = below
    return captures, notes


def _capture_part(module: nn.Module, samples: Sequence[Call], job: Job, goal: Goal) -> Capture:
    shapes = _free_dimensions(samples) if job.dynamic_shapes else None
    _confirm_worth_guarding(module, samples[0])
    # Its hooks may write to the model around it.
    with preserved(module):
        part = capture(module, Signature.of(module), samples, shapes, goal.needs_bounded_sizes)
    with preserved(module):
        part.reference.confirm_self_contained(part.samples[0])
    assumes = Settings(module, part.entry.state).portable(job.conventions.provenance)
    return replace(part, entry=replace(part.entry, assumes=assumes))


def _confirm_worth_guarding(module: nn.Module, call: Call) -> None:
    """A part checks what it reaches before each call, which can take longer than a faster graph saves."""
    if (settings := Settings(module, ())).size <= _CHEAP_GUARD_ITEMS:
        return
    with preserved(copy := borrow(module)):
        run = partial(run_model, copy, Signature.of(module), cloned(call))
        guard_s, run_s = (min(timeit.repeat(f, number=1, repeat=3)) for f in (settings.are_current, run))
    if guard_s > _LIKELY_SAVING * run_s:
        raise CaptureError(
            f"checking the Python data that it can read takes {guard_s * 1e3:.1f} ms a call, "
            f"and running it takes {run_s * 1e3:.1f} ms"
        )


def _children(module: nn.Module, path: str) -> Iterator[str]:
    """Those with weights. The others are too cheap to gain from a call of their own."""
    for name, child in module.named_children():
        if next(child.parameters(), None) is not None:
            yield f"{path}.{name}".lstrip(".")


def _observe(model: nn.Module, paths: Sequence[str], calls: Sequence[Call]) -> dict[str, list[Call]]:
    seen: dict[str, list[Call]] = {path: [] for path in paths}
    for call in calls:
        copy = borrow(model)
        for path in paths:
            module = copy.get_submodule(path)

            def record(module: nn.Module, args: Any, kwargs: Any, path: str = path) -> None:
                seen[path].append(cloned(Signature.of(module).name(args, kwargs)))

            module.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
        run_model(copy, Signature.of(model), cloned(call))
    return seen


def _with_extremes(calls: Sequence[Call]) -> list[Call]:
    """Some of the calls, with the smallest and the largest, which set the ranges."""
    if len(calls) <= 2 * MOST_CALLS:
        return list(calls)
    by_size = sorted(calls, key=lambda c: sum(x.numel() for x in leaves(c) if isinstance(x, torch.Tensor)))
    return [*spread(calls, 2 * MOST_CALLS), by_size[0], by_size[-1]]


def _free_dimensions(calls: Sequence[Call]) -> dict[str, Any]:
    """The dimensions that vary between the calls, with no limit of their own."""
    shapes = {}
    for name, value in calls[0].items():
        tensors = [call.get(name) for call in calls]
        if all(isinstance(tensor, torch.Tensor) and tensor.dim() == value.dim() for tensor in tensors):
            sizes = zip(*(tensor.shape for tensor in tensors if tensor is not None), strict=True)
            varying = [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]
            shapes[name] = dict.fromkeys(varying, torch.export.Dim.AUTO)
    return shapes


def _range_ends(model: nn.Module, example: Call, dynamic_shapes: Mapping[str, Any] | None) -> Iterator[Call]:
    """The example at another size of each declared dimension, which shows what varies further in."""
    tensors: list[torch.Tensor] = []
    bare = Signature.of(model)
    try:
        trees = {name: flatten(value, tensors) for name, value in example.items()}
        signature = Signature(bare.parameters, bare.defaults, trees)
    except CaptureError:
        return
    dimensions = find_dimensions(signature, [tensors], dynamic_shapes)
    for dimension in dict.fromkeys(dimensions.values()):
        shapes = [list(tensor.shape) for tensor in tensors]
        for index, axis in (key for key, other in dimensions.items() if other == dimension):
            size = shapes[index][axis]
            larger = min(_OPEN_END_FACTOR * size, dimension.high or _OPEN_END_FACTOR * size)
            shapes[index][axis] = larger if larger != size else max(dimension.low, size // 2)
        call = signature.unflatten(list(map(resize, tensors, shapes)))
        try:
            try_call(model, signature, call)
        except InputError:
            continue  # The model takes no other size of this dimension.
        yield call
