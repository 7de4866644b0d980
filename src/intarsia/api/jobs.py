"""Jobs from what users give: a module and a call, a command's model, or a host."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from intarsia.api.arguments import check_model, name_calls, name_shapes
from intarsia.api.calls import inputs_for
from intarsia.errors import InputError
from intarsia.graph.copies import borrow
from intarsia.graph.reach import preserved
from intarsia.graph.signature import Call, Signature
from intarsia.hf.conventions import TRANSFORMERS, usual_shapes, with_decoder_start
from intarsia.hf.hosts import Host
from intarsia.hf.models import is_transformers_model
from intarsia.hf.processor import Processor
from intarsia.hf.samples import built_in_note, samples_for
from intarsia.hf.sources import Source
from intarsia.inputs import builtin
from intarsia.inputs.items import Item
from intarsia.placement.job import Job
from intarsia.placement.verification.evidence import spread

_MOST_SAMPLES = 48


def job_from_call(model: nn.Module, args: Any, kwargs: Any, samples: Any, dynamic_shapes: Any) -> Job:
    check_model(model)
    calls = name_calls(model, args, kwargs, samples)
    shapes = name_shapes(model, calls[0], dynamic_shapes)
    return Job(model, *with_decoder_start(model, calls, shapes), conventions=TRANSFORMERS)


def job_from_source(source: Source, items: Sequence[Item]) -> Job:
    """The job behind a command. Batch and length are dynamic wherever the model allows."""
    model, processor = source.model, source.processor
    check_model(model)
    kinds = dict.fromkeys(item.modality for item in items)
    items = [
        item for kind in kinds for item in spread([x for x in items if x.modality == kind], _MOST_SAMPLES)
    ]
    items, notes = samples_for(processor, items) if processor else (items, [])
    samples = [inputs_for([item], processor, Signature.of(model)) for item in items]
    if source.is_onnx:
        from intarsia.api.onnx_jobs import job_from_onnx

        calls = _typical_first(name_calls(model, samples[0], None, samples[1:])) if samples else []
        job = job_from_onnx(model, [_cast_like(call, {}, model) for call in calls])
        return replace(
            job, processor_files=processor.to_files() if processor else {}, notes=[*job.notes, *notes]
        )
    if source.example:
        calls = name_calls(model, *source.example, samples)
    elif samples:
        calls = _typical_first(name_calls(model, samples[0], None, samples[1:]))
    else:
        raise InputError("The model has no tokenizer or processor. Give it tensor files with --samples.")
    calls = [_cast_like(call, calls[0] if source.example else {}, model) for call in calls]
    return _with_usual_shapes(model, calls, processor, notes)


def job_from_host(host: Host, items: Sequence[Any], dynamic_shapes: Any) -> Job:
    model, notes = host.model, []
    try:
        processor = host.processor()
    except InputError as error:
        processor = None
        notes.append(f"`intarsia run` will take only tensors for this model: {error}")
    given, items = items, spread(items, _MOST_SAMPLES)
    any_picture = processor is not None and processor.keeps_proportions and not dynamic_shapes
    for kind in _lacking(host, items):
        made = builtin.pairs() if kind == "pairs" else builtin.samples(kind)  # type: ignore[arg-type]
        items += [item.content for item in (builtin.in_all_proportions(made) if any_picture else made)]
        notes.append(built_in_note(len(made), made[0].modality))
    if given and any_picture:
        items += [item.content for item in builtin.in_all_proportions(builtin.samples("image")[:1])]
    with preserved(model):
        (recorder := borrow(model)).eval()
        recorded = host.record(recorder, items)
    calls = _typical_first(name_calls(model, recorded[0], None, recorded[1:]))
    job = _with_usual_shapes(model, calls, processor, notes)
    if not dynamic_shapes:
        return job
    return replace(job, dynamic_shapes=name_shapes(model, calls[0], dynamic_shapes), shapes_are_guessed=False)


def _lacking(host: Host, items: Sequence[Any]) -> list[str]:
    """The kinds of input for which built-in samples must stand in."""
    if len(host.takes) > 1:
        given = {"text" if isinstance(item, str) else "image" for item in items}
        return [kind for kind in host.takes if kind not in given]
    if not items and host.takes[0] not in ("text", "pairs", "image"):
        raise InputError(f"Give the {type(host.owner).__name__} some of its inputs as samples.")
    return [] if items else list(host.takes)


def _with_usual_shapes(
    model: nn.Module, calls: Sequence[Call], processor: Processor | None, notes: Sequence[str]
) -> Job:
    any_picture = processor is not None and processor.keeps_proportions
    calls, _ = with_decoder_start(model, calls, None)
    return Job(
        model,
        calls,
        _usual_shapes(model, calls[0], any_picture),
        shapes_are_guessed=True,
        processor_files=processor.to_files() if processor else {},
        notes=notes,
        # A language model may be a reranker.
        generates=processor is None or processor.embedder is None,
        covers_samples=any_picture,
        conventions=TRANSFORMERS,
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


def _usual_shapes(model: nn.Module, example: Call, any_picture: bool) -> dict[str, Any]:
    tensors = {
        name: value for name, value in example.items() if isinstance(value, torch.Tensor) and value.dim()
    }
    if is_transformers_model(model):
        return usual_shapes(model, tensors, any_picture)
    # Export fixes whichever of these the model needs fixed.
    return {
        name: dict.fromkeys(
            range(2 if x.dim() == 3 or (x.dim() == 2 and not x.is_floating_point()) else 1), Dim.AUTO
        )
        for name, x in tensors.items()
    }
