"""Jobs for models that come with their own way of being fed: by a processor, or by a host."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from intarsia import progress
from intarsia.api.predictions import inputs_for
from intarsia.errors import CaptureError, InputError
from intarsia.graph.capture import Capture, capture
from intarsia.graph.copies import borrow
from intarsia.graph.ir import leaves
from intarsia.graph.reach import preserved
from intarsia.graph.reference import is_filled_with
from intarsia.graph.signature import USUAL_FILLS, Call, Signature
from intarsia.hf.hosts import Host
from intarsia.hf.processor import modality_of, position_limit
from intarsia.hf.sources import Source
from intarsia.inputs import builtin
from intarsia.inputs.items import Item
from intarsia.placement.job import Job, check_model, name_calls, name_shapes
from intarsia.placement.verification.evidence import spread
from intarsia.runtime.identity import Identity, drop_cache, is_transformers_model

_MOST_SAMPLES = 48
_SEQUENCES = ("input_ids", "input_values", "attention_mask", "token_type_ids", "position_ids")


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
    return Job(model, calls, _usual_shapes(model, calls[0]), True, files, notes)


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
    return Job(model, calls, shapes, not dynamic_shapes, files, notes)


def settle(job: Job) -> tuple[Job, Identity]:
    """The job as it is captured. Its model is changed, and so must be a copy."""
    model: Any = job.model
    notes = list(job.notes)
    if drop_cache(model) and is_transformers_model(model) and model.can_generate():
        notes.append("A plain call runs with use_cache=False, so its output has no cache.")
    if any(
        module._forward_hooks or module._forward_pre_hooks
        for module in model.modules()
        if not is_transformers_model(model)
    ):
        notes.append(
            "The model has hooks. What they compute is in the graph, but optimized calls don't run them."
        )
    example = [item for item in leaves(job.calls[0]) if isinstance(item, torch.Tensor)]
    identity = Identity.of(model, example, job.processor_files)
    calls = [identity.without_neutral_options(call)[0] for call in job.calls]
    return _with_optional_inputs(replace(job, calls=calls, notes=notes)), identity


def capture_whole(job: Job, bounded: bool) -> Capture:
    progress.say("Capturing the model with torch.export")
    signature = Signature.of(job.model)
    try:
        return capture(job.model, signature, job.calls, job.dynamic_shapes, bounded)
    except CaptureError as error:
        if not job.shapes_are_guessed:
            raise
        fixed = capture(job.model, signature, job.calls, None)
        return replace(
            fixed, notes=[f"Only the samples' shapes are covered, because with others {error}.", *fixed.notes]
        )


def _with_optional_inputs(job: Job) -> Job:
    """Capture a text model with its mask and token types too, so that it takes whatever a tokenizer gives."""
    signature, calls, shapes = Signature.of(job.model), job.calls, job.dynamic_shapes
    if not is_transformers_model(job.model) or not all(
        isinstance(c.get("input_ids"), torch.Tensor) for c in calls
    ):
        return job
    for name, fill in USUAL_FILLS.items():
        if name not in signature.defaults or all(call.get(name) is not None for call in calls):
            continue
        filled = [
            {**call, name: torch.full_like(call["input_ids"], fill)} if call.get(name) is None else call
            for call in calls
        ]
        probe = next(index for index, call in enumerate(calls) if call.get(name) is None)
        if is_filled_with(job.model, signature, calls[probe], name, fill):
            calls = filled
            shapes = shapes and {name: shapes.get("input_ids"), **shapes}
    return replace(job, calls=calls, dynamic_shapes=shapes)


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
    if not is_transformers_model(model):
        # Export fixes whichever of these the model needs fixed.
        return {
            name: dict.fromkeys(
                range(2 if x.dim() == 3 or (x.dim() == 2 and not x.is_floating_point()) else 1), Dim.AUTO
            )
            for name, x in tensors.items()
        }
    batch = Dim("batch")
    length = Dim("length", max=position_limit(model.config) if "input_ids" in tensors else None)
    sequential = "input_ids" in tensors or "input_values" in tensors
    shapes = {
        name: {0: batch, 1: length} if name in _SEQUENCES and sequential else {0: batch} for name in tensors
    }
    if "decoder_input_ids" in shapes:
        shapes["decoder_input_ids"][1] = Dim(
            "decoder_length", max=getattr(model.config, "max_target_positions", None)
        )
    return shapes
