"""A model that generates as functions of tensors, since a graph can't hold a cache object.

For `Prefill` and `Decode` the cache is one fp32 tensor, [keys and values of each layer, batch, head,
position, channel].
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from intarsia.errors import CaptureError
from intarsia.generate.stepper import CausalModel
from intarsia.hf.models import is_transformers_model, position_limit
from intarsia.hf.rotary import stretches
from intarsia.placement.conventions import TextModel


def is_causal_lm(model: Any) -> bool:
    return (
        is_transformers_model(model)
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def is_whisper(config: Any) -> bool:
    return config.model_type == "whisper" and config.is_encoder_decoder


def rope_switch(config: Any) -> int | None:
    """The length past which the Phi family changes its rotary frequencies, and so rebuilds its cache."""
    is_phi = config.model_type in ("phi3", "phimoe")
    return getattr(config, "original_max_position_embeddings", None) if is_phi else None


def text_model(model: Any) -> TextModel:
    """Raises `CaptureError` unless a step can stand in for the model's own generation."""
    settings, config = model.generation_config, model.config
    stops = _as_list(settings.eos_token_id)
    avoided = [token for token in _as_list(settings.pad_token_id) if token not in stops]
    if not config.is_encoder_decoder:
        limit = causal_model(model).most_tokens
        # A rotary embedding that stretches does so only past the limit, which a step never reaches.
        switch = limit if stretches(config) else rope_switch(config)
        return TextModel(WholeText(model), limit, switch, stops=stops, avoided=avoided)
    if not _has_usual_loop(model):
        raise CaptureError("it generates in a way of its own")
    if is_whisper(config):
        # It then writes its own prompt: the language that it hears, this task, and times or none.
        task = getattr(settings, "task_to_id", {}).get(getattr(settings, "task", None) or "transcribe")
        no_speech = (
            [settings.no_timestamps_token_id - 1] if hasattr(settings, "no_timestamps_token_id") else []
        )
        avoided += [token for token in (*_as_list(settings.suppress_tokens), *no_speech) if token != task]
    decoder = config.get_text_config(decoder=True)
    return TextModel(
        WholeText(model),
        getattr(decoder, "max_target_positions", None) or position_limit(decoder),
        source=model.main_input_name,
        most_source_tokens=position_limit(config),
        start=[decoder_start(model) or 0],
        stops=stops,
        avoided=avoided,
    )


def decoder_start(model: Any) -> int | None:
    """The token that the decoder of an encoder-decoder starts from."""
    if not getattr(model.config, "is_encoder_decoder", False):
        return None
    settings = getattr(model, "generation_config", None)
    places = [
        (settings, "decoder_start_token_id"),
        (model.config, "decoder_start_token_id"),
        (settings, "bos_token_id"),
    ]
    return next((token for place in places for token in _as_list(getattr(*place, None))), None)


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def causal_model(model: Any) -> CausalModel:
    """Raises `CaptureError` unless the steps can stand in for the model's own generation."""
    if model.config.is_encoder_decoder:
        raise CaptureError("only native runs the steps of an encoder-decoder, on one CPU")
    if not is_causal_lm(model):
        raise CaptureError("this is no causal language model")
    if not _has_usual_loop(model):
        raise CaptureError("it generates in a way of its own")
    return CausalModel(
        Prefill(model),
        Decode(model),
        lambda **inputs: _call_with_known_options(model, **inputs).logits,
        position_limit(model.config.get_text_config()),
    )


def _has_usual_loop(model: Any) -> bool:
    import transformers

    usual = (
        transformers.WhisperForConditionalGeneration
        if is_whisper(model.config)
        else transformers.GenerationMixin
    )
    hooks = ["generate"]
    if rope_switch(model.config) is None:
        hooks.append("prepare_inputs_for_generation")
    return all(getattr(getattr(model, name), "__func__", None) is getattr(usual, name) for name in hooks)


def cache_keyword(function: Callable[..., Any]) -> str:
    """transformers renamed it within version 5."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


def _call_with_known_options(model: nn.Module, **options: Any) -> Any:
    """A model with no `position_ids` reads them from the mask, and `logits_to_keep` only saves time."""
    known = inspect.signature(model.forward).parameters
    optional = {"position_ids", "logits_to_keep"}.difference(known)
    return model(**{name: value for name, value in options.items() if name not in optional}, return_dict=True)


class WholeText(nn.Module):
    """The logits of one sequence, with no cache and no padding."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids: Tensor, positions: Tensor, source: Tensor | None = None) -> Tensor:
        side = "" if source is None else "decoder_"
        inputs = {f"{side}input_ids": ids}
        if f"{side}position_ids" in inspect.signature(self.model.forward).parameters:
            # With no mask it would look for several texts in the positions, which is slow to export.
            mask = torch.ones(ids.shape, dtype=ids.dtype, device=ids.device)
            inputs |= {f"{side}position_ids": positions, f"{side}attention_mask": mask}
        if source is not None:
            inputs[self.model.main_input_name] = source
        return self.model(**inputs, use_cache=False, return_dict=True).logits


class _Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def run(self, past: Tensor | None, **inputs: Tensor) -> dict[str, Tensor]:
        """The last position's logits, and what the new tokens add to the cache."""
        from transformers import DynamicCache

        added: list[Tensor] = []

        class Flattened(DynamicCache):  # type: ignore[misc]
            def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
                added.extend((keys, values))
                if past is None:
                    return keys, values
                at = len(added) - 2
                return torch.cat([past[at].to(keys), keys], -2), torch.cat(
                    [past[at + 1].to(keys), values], -2
                )

        # The model asks its cache for lengths, so the layers must hold the past too.
        cache = Flattened()
        for layer in range(0 if past is None else len(past) // 2):
            assert past is not None
            keys, values = past[2 * layer], past[2 * layer + 1]
            DynamicCache.update(cache, keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        options = {cache_keyword(self.model.forward): cache, "use_cache": True, "logits_to_keep": 1}
        logits = _call_with_known_options(self.model, **inputs, **options).logits
        return {"logits": logits[:, -1].float(), "added": torch.stack(added).float()}


class Prefill(_Step):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> dict[str, Tensor]:
        return self.run(None, input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids)


class Decode(_Step):
    """One new token. The cache has room to spare, and `past_mask` covers the part of it that is filled."""

    def forward(
        self, input_ids: Tensor, past_mask: Tensor, position_ids: Tensor, cache: Tensor
    ) -> dict[str, Tensor]:
        torch._check(past_mask.shape[1] < cache.shape[3])
        mask = torch.cat([past_mask, torch.ones_like(input_ids)], 1)
        past = cache.narrow(3, 0, past_mask.shape[1])
        return self.run(past, input_ids=input_ids, attention_mask=mask, position_ids=position_ids)
