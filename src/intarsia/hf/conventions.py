"""How transformers models are called, and what they are expected to have."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from intarsia.errors import InputError
from intarsia.generate.stepper import CausalModel
from intarsia.graph.reference import is_filled_with, run_model
from intarsia.graph.signature import USUAL_FILLS, Call, Signature
from intarsia.hf.causal import Decode, Prefill, causal_model, decoder_start, text_model
from intarsia.hf.diffusion import PROVENANCE
from intarsia.hf.models import (
    drop_cache,
    group_experts,
    is_transformers_model,
    position_limit,
    sharing_weights,
)
from intarsia.hf.module import PretrainedModule, with_settings, without_neutral_options
from intarsia.hf.rotary import stretch_without_branches
from intarsia.hf.towers import TOWERS, Tower, has_towers
from intarsia.placement.conventions import Conventions, Shapes, TextModel
from intarsia.runtime.entrypoint import BaseEntryPoint, Tally
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import DECODE, PREFILL, Plan

_SEQUENCES = ("input_ids", "input_values", "attention_mask", "token_type_ids", "position_ids")


class _Transformers(Conventions):
    """For any module, since a plain one may hold a transformers model."""

    provenance: tuple[str, ...] = (
        "name_or_path",
        "_commit_hash",
        "transformers_version",
        "_is_hf_initialized",
        *PROVENANCE,
    )
    # `save_pretrained` writes these into the model that it saves.
    provenance += ("config.dtype", "config.architectures")

    def prepare(self, model: Any) -> list[str]:
        group_experts(model)
        stretch_without_branches(model)
        had_cache = drop_cache(model)
        if not is_transformers_model(model):
            return super().prepare(model)
        if had_cache and model.can_generate():
            return ["A plain call runs with use_cache=False, so its output has no cache."]
        return []

    def describe(self, model: nn.Module, identity: Identity) -> Identity:
        if is_transformers_model(model):
            return with_settings(identity, model)
        return replace(identity, config_json=getattr(model, "exported_config_json", ""))

    def calls_to_capture(
        self, model: nn.Module, identity: Identity, calls: Sequence[Call], shapes: Shapes
    ) -> tuple[Sequence[Call], Shapes]:
        """A text model gets its mask and token types too, so that it takes whatever a tokenizer gives."""
        signature, calls = Signature.of(model), [without_neutral_options(identity, call)[0] for call in calls]
        has_ids = all(isinstance(call.get("input_ids"), torch.Tensor) for call in calls)
        if not is_transformers_model(model) or not has_ids:
            return calls, shapes
        for name, fill in USUAL_FILLS.items():
            lacking = next((call for call in calls if call.get(name) is None), None)
            if (
                name in signature.defaults
                and lacking
                and is_filled_with(model, signature, lacking, name, fill)
            ):
                calls = [
                    {**call, name: torch.full_like(call["input_ids"], fill)}
                    if call.get(name) is None
                    else call
                    for call in calls
                ]
                shapes = shapes and {name: shapes.get("input_ids"), **shapes}
        return calls, shapes

    def text_model(self, model: Any) -> TextModel | None:
        return text_model(model) if is_transformers_model(model) and model.can_generate() else None

    def causal_model(self, model: Any) -> CausalModel | None:
        return causal_model(model) if is_transformers_model(model) and model.can_generate() else None

    def other_methods(self, model: nn.Module, example: Call) -> Sequence[str]:
        return list(TOWERS.values()) if has_towers(model) and "pixel_values" in example else ()

    def original_for(self, name: str, model: nn.Module) -> nn.Module | None:
        if name in TOWERS.values():
            return Tower(model, name)
        if name in (PREFILL, DECODE):
            return Prefill(model) if name == PREFILL else Decode(model)
        return super().original_for(name, model)

    def module(
        self,
        plan: Plan,
        identity: Identity,
        entry_points: Mapping[str, BaseEntryPoint],
        model: nn.Module | None,
        tally: Tally,
    ) -> OptimizedModule:
        # transformers decides by a model's class name whether it suits a task.
        kind = type(identity.class_name, (PretrainedModule,), {}) if identity.config_json else OptimizedModule
        return kind(plan, identity, entry_points, model, tally)


TRANSFORMERS = _Transformers()


def with_decoder_start(model: Any, calls: Sequence[Call], shapes: Shapes) -> tuple[Sequence[Call], Shapes]:
    """What `generate` takes has nothing for the decoder, which most encoder-decoders need in a plain call."""
    start = decoder_start(model) if is_transformers_model(model) else None
    if start is None or "decoder_input_ids" in calls[0]:
        return calls, shapes
    name = model.main_input_name
    if not all(isinstance(call.get(name), torch.Tensor) for call in calls):
        return calls, shapes
    with contextlib.suppress(InputError), torch.no_grad():
        run_model(sharing_weights(model), Signature.of(model), calls[0])
        return calls, shapes
    calls = [
        {**call, "decoder_input_ids": torch.full((len(call[name]), 1), start, device=call[name].device)}
        for call in calls
    ]
    dims: Any = shapes and shapes.get(name)
    batch = dims.get(0) if isinstance(dims, Mapping) else dims and dims[0]
    return calls, shapes and {"decoder_input_ids": {0: batch} if batch else None, **shapes}


def usual_shapes(model: Any, tensors: Mapping[str, torch.Tensor], any_picture: bool) -> dict[str, Any]:
    """The dimensions of a transformers model's inputs that vary. With `any_picture`, height and width do."""
    batch = Dim("batch")
    length = Dim("length", max=position_limit(model.config) if "input_ids" in tensors else None)
    rows = Dim("pictures") if has_towers(model) else batch
    sequential = "input_ids" in tensors or "input_values" in tensors
    shapes = {
        name: {0: batch, 1: length} if name in _SEQUENCES and sequential else {0: rows} for name in tensors
    }
    height, width = Dim("height"), Dim("width")
    for name in ("pixel_values", "pixel_mask"):
        if any_picture and name in tensors:
            shapes[name] |= {tensors[name].dim() - 2: height, tensors[name].dim() - 1: width}
    if "decoder_input_ids" in shapes:
        shapes["decoder_input_ids"][1] = Dim(
            "decoder_length", max=getattr(model.config, "max_target_positions", None)
        )
    return shapes
