"""Turning a module into an entry point, and checking that its graph gives the module's answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from intarsia.errors import CaptureError, IntarsiaError, NotCoveredError, summarize
from intarsia.graph.cleanup import tidy
from intarsia.graph.copies import borrow, copy_model, identity, named_tensors, widen
from intarsia.graph.dimensions import Axis, Dimension, close_ranges, find_dimensions, resize
from intarsia.graph.entry import Entry
from intarsia.graph.half_weights import absorb_widening, widened
from intarsia.graph.placeholders import Placeholders
from intarsia.graph.quiet import quietly
from intarsia.graph.ranges import confirm_ranges
from intarsia.graph.reach import preserved
from intarsia.graph.reference import Reference, Tensors, give_the_same, is_filled_with, try_call
from intarsia.graph.signature import USUAL_FILLS, Call, Signature
from intarsia.graph.size_tensors import SizeTensors
from intarsia.graph.structure import Tree, flatten, leaves_like
from intarsia.graph.substitutes import PoolingOfAnyLength, free_sizes, imitate_nested_tensors


@dataclass(frozen=True)
class Capture:
    """An entry point with its evidence. Tensors are as the graph takes them, the example first."""

    entry: Entry
    reference: Reference
    samples: Sequence[Tensors]
    range_ends: Sequence[Tensors]
    notes: Sequence[str]
    pads_on_the_left: bool = False


@dataclass(frozen=True)
class Trace:
    """An entry point that has not yet been compared with its model."""

    reference: Reference
    samples: Sequence[Tensors]
    dimensions: Mapping[Axis, Dimension]


def capture(
    model: nn.Module, signature: Signature, calls: Sequence[Call], dynamic_shapes: Any, bounded: bool = False
) -> Capture:
    """Raises `CaptureError` if no graph stands for the model. `calls[0]` is the example.

    With `bounded`, a range with no end of its own is given one.
    """
    return confirm(trace(model, signature, calls, dynamic_shapes, bounded))


def confirm(traced: Trace) -> Capture:
    """Compare the graph with its model, and narrow its ranges to where they agree."""
    traced.reference.confirm_repeatable(traced.samples[0])
    entry, range_ends, notes = confirm_ranges(traced.reference, traced.samples, traced.dimensions)
    return Capture(entry, replace(traced.reference, entry=entry), traced.samples, range_ends, notes)


def trace(
    model: nn.Module, signature: Signature, calls: Sequence[Call], dynamic_shapes: Any, bounded: bool = False
) -> Trace:
    example: list[torch.Tensor] = []
    given = {
        name: value for name, value in signature.in_order(calls[0]) if not signature.is_default(name, value)
    }
    signature = replace(signature, arguments={name: flatten(value, example) for name, value in given.items()})
    if not example:
        raise CaptureError("it takes no tensors")
    if any(tensor.is_nested for tensor in example):
        raise CaptureError("it takes a nested tensor")
    answer = try_call(model, signature, calls[0])
    signature = replace(
        signature,
        fills=_find_fills(model, signature, example),
        any_order=_ignores_order(model, signature, calls[0]),
    )
    try:
        as_given = [signature.flatten(call) for call in calls]
    except NotCoveredError as error:
        raise CaptureError(f"the samples call it in different ways ({error})") from error
    samples = [[widen(tensor.detach()).contiguous() for tensor in sample] for sample in as_given]
    dimensions = find_dimensions(signature, samples, dynamic_shapes)
    dimensions = close_ranges(dimensions, samples) if bounded else dimensions
    return _export(widened(model), signature, example, answer, samples, dimensions)


def retrace(
    model: nn.Module, first: Reference, samples: Sequence[Tensors], dimensions: Mapping[Axis, Dimension]
) -> Trace:
    """The model that `first` came from, at the sizes of another example. The graphs share their weights."""
    signature, example = first.entry.signature, first.entry.as_given(samples[0])
    answer = try_call(model, signature, signature.unflatten(example))
    return _export(first.model, signature, example, answer, samples, dimensions)


def with_fp32_weights(captures: Sequence[Capture], model: nn.Module) -> list[Capture]:
    """Captures of this model that were made `staying_half`, as they would have been without."""
    wide, half = copy_model(model, widen, widen), captures[0].reference.model
    by_name = named_tensors(wide)
    copies = {identity(tensor): by_name[name].detach() for name, tensor in named_tensors(half).items()}

    def converted(capture: Capture) -> Capture:
        graph = capture.entry.graph
        weights = {name: copies.get(identity(weight), weight) for name, weight in graph.weights.items()}
        weights = {name: weight.to(graph.types[name].dtype) for name, weight in weights.items()}
        entry = replace(capture.entry, graph=replace(graph, weights=weights))
        return replace(capture, entry=entry, reference=replace(capture.reference, model=wide, entry=entry))

    return list(map(converted, captures))


def _export(
    wide: nn.Module,
    signature: Signature,
    example: Tensors,
    answer: Any,
    samples: Sequence[Tensors],
    dimensions: Mapping[Axis, Dimension],
) -> Trace:
    # It imports sympy, whose 30 MB a module that is only loaded never needs.
    from intarsia.graph.translate import translate

    traced = _Flat(borrow(wide), signature, dimensions)
    imitate_nested_tensors(traced.model)
    try:
        with quietly(), preserved(traced.model):
            program = traced.export(_widen_ones(samples[0], dimensions))
            translation = translate(program, dimensions, example[0].device)
    except IntarsiaError:
        raise
    except Exception as error:
        raise CaptureError(f"torch.export failed with {summarize(error)}") from error
    entry = Entry(
        graph=tidy(absorb_widening(translation.graph)),
        signature=signature,
        result=traced.layout(),
        input_dtypes=tuple(tensor.dtype for tensor in example),
        result_dtypes=tuple(tensor.dtype for tensor in leaves_like(traced.layout(), answer)),
        result_orders=tuple(map(_dimension_order, leaves_like(traced.layout(), answer))),
        guards=translation.guards,
        state=translation.state,
        writes=translation.writes,
    )
    return Trace(Reference(wide, entry), samples, dimensions)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, which is all that export has to understand."""

    def __init__(self, model: nn.Module, signature: Signature, dimensions: Mapping[Axis, Dimension]) -> None:
        super().__init__()
        self.model, self.signature, self.dimensions = model, signature, dimensions
        layouts: list[Tree] = []
        # Export undoes what a call does to attributes, but can't see into a function.
        self.record: Callable[[Tree], None] = layouts.append
        self.layout: Callable[[], Tree] = lambda: layouts[-1]

    def export(self, example: Tensors) -> torch.export.ExportedProgram:
        shapes: list[dict[int, Any]] = [{} for _ in example]
        for index, axis in self.dimensions:
            shapes[index][axis] = torch.export.Dim.AUTO
        with torch.no_grad():
            return torch.export.export(self, (example,), dynamic_shapes=(shapes,), strict=False)

    def forward(self, tensors: Tensors) -> Tensors:
        tied: dict[str, Any] = {}
        for (index, axis), dimension in self.dimensions.items():
            size = tensors[index].shape[axis]
            if dimension.tied:
                torch._check(size == tied.setdefault(dimension.name, size))
            torch._check(size >= dimension.low)
            # Export never offers 1, so it would take the range from 1 to 2 for the fixed size 2.
            if dimension.high is not None:
                torch._check(size <= (3 if (dimension.low, dimension.high) == (1, 2) else dimension.high))
        args, kwargs = self.signature.unname(self.signature.unflatten(tensors))
        results: Tensors = []
        buffers = [(module, *named) for module in self.model.modules() for named in module._buffers.items()]
        with PoolingOfAnyLength(), Placeholders(), SizeTensors(), free_sizes(self.model):
            self.record(flatten(self.model(*args, **kwargs), results))
        replaced = [(module, name, old) for module, name, old in buffers if module._buffers[name] is not old]
        if replaced:
            results = [result.clone() for result in results]
            _assign_in_place(replaced)
        return results


def _assign_in_place(replaced: Sequence[tuple[nn.Module, str, Any]]) -> None:
    """Export drops an assignment to a submodule's buffer without a word, but follows a write to it."""
    values = []
    for module, name, old in replaced:
        new = module._buffers[name]
        if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CaptureError(f"a call gives its buffer {name} a new shape or dtype")
        values.append(new.clone())
    for (module, name, old), value in zip(replaced, values, strict=True):
        old.copy_(value)
        module._buffers[name] = old


def _widen_ones(example: Tensors, dimensions: Mapping[Axis, Dimension]) -> Tensors:
    """Export freezes a dimension of size 1, so trace with a larger one."""
    shapes = [list(tensor.shape) for tensor in example]
    for (index, axis), dimension in dimensions.items():
        if shapes[index][axis] == 1:
            shapes[index][axis] = min(3, dimension.high or 3)
    # Cloned, since export treats one tensor given twice as one input.
    return [resize(tensor, shape).clone() for tensor, shape in zip(example, shapes, strict=True)]


def _find_fills(model: nn.Module, signature: Signature, example: Tensors) -> dict[str, int]:
    call, first = signature.unflatten(example), example[0]
    return {
        name: fill
        for name, fill in USUAL_FILLS.items()
        if signature.defaults.get(name, ...) is None
        and isinstance(given := call.get(name), torch.Tensor)
        and given is not first
        and (given.shape, given.dtype) == (first.shape, first.dtype)
        and is_filled_with(model, signature, call, name, fill)
    }


def _ignores_order(model: nn.Module, signature: Signature, call: Call) -> bool:
    """Whether the order of keys in a dict or in `**kwargs` leaves the answer as it is."""
    collected = [
        name for name in call if not name.isdigit() and all(p.name != name for p in signature.parameters)
    ]
    if len(collected) < 2 and not any(isinstance(value, Mapping) for value in call.values()):
        return True
    backwards = {
        name: dict(reversed(list(v.items()))) if isinstance(v, Mapping) else v for name, v in call.items()
    }
    backwards |= {name: backwards.pop(name) for name in reversed(collected)}
    return give_the_same(model, signature, call, backwards)


def _dimension_order(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_contiguous() else tuple(tensor.dim_order())
