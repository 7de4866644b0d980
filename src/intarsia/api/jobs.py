"""Jobs from what users give: a module and a call, a command's model, or a host."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from intarsia.api.arguments import check_model, name_calls, name_shapes
from intarsia.api.predictions import inputs_for
from intarsia.errors import InputError
from intarsia.graph.copies import borrow
from intarsia.graph.reach import preserved
from intarsia.graph.signature import Call, Signature
from intarsia.hf.conventions import TRANSFORMERS, usual_shapes
from intarsia.hf.hosts import Host
from intarsia.hf.models import is_transformers_model
from intarsia.hf.processor import modality_of
from intarsia.hf.sources import Source
from intarsia.inputs import builtin
from intarsia.inputs.items import Item
from intarsia.placement.job import Job
from intarsia.placement.verification.evidence import spread

_MOST_SAMPLES = 48


def job_from_call(model: nn.Module, args: Any, kwargs: Any, samples: Any, dynamic_shapes: Any) -> Job:
    check_model(model)
    calls = name_calls(model, args, kwargs, samples)
    return Job(model, calls, name_shapes(model, calls[0], dynamic_shapes), conventions=TRANSFORMERS)


def job_from_source(source: Source, items: Sequence[Item]) -> Job:
    """The job behind a command. Batch and length are dynamic wherever the model allows."""
    model, processor, notes = source.model, source.processor, []
    check_model(model)
    if processor and not items:
        items = builtin.samples(processor.modality)
        notes.append(_built_in_note(len(items), processor.modality))
    items = spread(items, _MOST_SAMPLES)
    samples = [inputs_for([item], processor, Signature.of(model)) for item in items]
    if source.example:
        calls = name_calls(model, *source.example, samples)
    elif samples:
        calls = _typical_first(name_calls(model, samples[0], None, samples[1:]))
    else:
        raise InputError("The model has no tokenizer or processor. Give it tensor files with --samples.")
    calls = [_cast_like(call, calls[0] if source.example else {}, model) for call in calls]
    files = processor.to_files() if processor else {}
    return Job(model, calls, _usual_shapes(model, calls[0]), True, files, notes, conventions=TRANSFORMERS)


def job_from_host(host: Host, items: Sequence[Any], dynamic_shapes: Any) -> Job:
    notes = []
    if not items:
        if modality_of(host.model) not in ("text", "image"):
            raise InputError(f"Give the {type(host.owner).__name__} some of its inputs as samples.")
        items = [item.content for item in builtin.samples(modality_of(host.model))]
        notes.append(_built_in_note(len(items), modality_of(host.model)))
    model = host.model
    with preserved(model):
        (recorder := borrow(model)).eval()
        recorded = host.record(recorder, spread(items, _MOST_SAMPLES))
    calls = _typical_first(name_calls(model, recorded[0], None, recorded[1:]))
    try:
        files = processor.to_files() if (processor := host.processor()) else {}
    except InputError as error:
        files = {}
        notes.append(f"`intarsia run` will take only tensors for this model: {error}")
    shapes = (
        name_shapes(model, calls[0], dynamic_shapes) if dynamic_shapes else _usual_shapes(model, calls[0])
    )
    return Job(model, calls, shapes, not dynamic_shapes, files, notes, conventions=TRANSFORMERS)


def _built_in_note(count: int, modality: str) -> str:
    made = "" if modality == "text" else "synthetic "
    return (
        f"No samples were given, so the error was measured on {count} built-in {made}{modality} samples. "
        "Your own inputs are better evidence."
    )


def _typical_first(calls: list[Call]) -> list[Call]:
    """Make the example, which the speed is tuned for, a call of middling size."""
    sizes = [
        sum(value.numel() for value in call.values() if isinstance(value, torch.Tensor)) for call in calls
    ]
    typical = sizes.index(statistics.median_high(sizes))
    return [calls[typical], *calls[:typical], *calls[typical + 1 :]]


def _cast_like(call: Call, example: Call, model: nn.Module) -> Call:
    """Files and processors give fp32 or fp64, whatever the model's own dtype."""
    usual = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    return {
        name: value.to(getattr(example.get(name), "dtype", usual))
        if isinstance(value, torch.Tensor) and value.is_floating_point()
        else value
        for name, value in call.items()
    }


def _usual_shapes(model: nn.Module, example: Call) -> dict[str, Any]:
    tensors = {
        name: value for name, value in example.items() if isinstance(value, torch.Tensor) and value.dim()
    }
    if is_transformers_model(model):
        return usual_shapes(model, tensors)
    # Export fixes whichever of these the model needs fixed.
    return {
        name: dict.fromkeys(
            range(2 if x.dim() == 3 or (x.dim() == 2 and not x.is_floating_point()) else 1), Dim.AUTO
        )
        for name, x in tensors.items()
    }
