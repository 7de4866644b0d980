"""`generate` on transformers' own loop, for all that the engine's doesn't do."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from intarsia.errors import NotCoveredError
from intarsia.generate.cache import RowCache
from intarsia.generate.stepper import positions
from intarsia.hf.causal import cache_keyword, rope_switch

_CACHE = cache_keyword(GenerationMixin.prepare_inputs_for_generation)
_CACHE_FIELD = next(f.name for f in fields(CausalLMOutputWithPast) if f.name in ("cache", "past_key_values"))
_INPUTS = ("inputs", "input_ids", "attention_mask", "position_ids")
_CACHES = ("cache", "past_key_values")
_FOR_THE_LOOP = ("tokenizer", "assistant_tokenizer", "trust_remote_code", "logits_to_keep")
# Settings that ask for the model's inner values, or say how its layers are to be run.
_NEED_THE_MODEL = (
    *("output_attentions", "output_hidden_states", "prefill_chunk_size", "cache_config", "max_cache_len"),
    *("compile_config", "continuous_batching_config", "assistant_early_exit", "use_mtp", "dola_layers"),
)
# Caches that a model may come with, and that differ only in how they lay out the same keys and values.
_SAME_VALUES = ("static", "hybrid", "hybrid_chunked", "sliding_window")
_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]


def by_name(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_POSITIONAL, args, strict=False)) | kwargs


def check_covered(given: dict[str, Any], defaults: Any, saved_json: str) -> None:
    """Before the loop starts, while the original model can still take the whole call.

    `defaults` is the module's generation config now, and `saved_json` the one that came with the model.
    """
    passed = vars(given.get("generation_config") or defaults)
    settings = vars(defaults) | {name: value for name, value in passed.items() if value is not None} | given
    extras = [name for name in _NEED_THE_MODEL if settings.get(name)]
    known = {*_INPUTS, *_CACHES, *_POSITIONAL, *_FOR_THE_LOOP, *vars(defaults), *passed}
    if callable(loop := given.get("custom_generate")):
        known |= inspect.signature(loop).parameters.keys()
    extras += [name for name, value in given.items() if name not in known and value is not None]
    if extras:
        raise NotCoveredError(f"generate was given {extras[0]}, which the plan's steps don't take")
    kind = settings.get("cache_implementation")
    came_with_model = (
        kind == json.loads(saved_json).get("cache_implementation") and "cache_implementation" not in given
    )
    if kind not in (None, "dynamic") and not (came_with_model and kind in _SAME_VALUES):
        raise NotCoveredError(f"cache_implementation is {kind!r}, and the plan has only 'dynamic'")
    for name in _CACHES:
        if not isinstance(given.get(name), RowCache | None):
            raise NotCoveredError(
                f"{name} is a {type(given[name]).__name__}, and not one that generate returned"
            )


def without_own_cache(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For the original model, which can do without it: the ids hold the whole text."""
    return {name: value for name, value in kwargs.items() if not isinstance(value, RowCache)}


class Generator(nn.Module, GenerationMixin):  # type: ignore[misc]
    main_input_name = "input_ids"
    input_modalities = output_modalities = ("text",)
    _is_stateful = False

    def __init__(
        self,
        config: Any,
        device: torch.device,
        dtype: torch.dtype,
        new_cache: Callable[[], RowCache],
        count_step: Callable[[], object],
    ) -> None:
        super().__init__()
        self.config, self.device, self.dtype = config, device, dtype
        self._new_cache, self._count_step = new_cache, count_step
        self.eval()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 0,
        cache: RowCache | None = None,
        past_key_values: RowCache | None = None,
        use_cache: bool = True,
        **unused: Any,
    ) -> Any:
        ids, cache = input_ids.long(), cache or past_key_values or self._new_cache()
        if attention_mask is None:
            attention_mask = ids.new_ones(len(ids), cache.get_seq_length() + ids.shape[1])
        mask = attention_mask.long()
        position_ids = positions(mask) if position_ids is None else position_ids
        position_ids = position_ids[:, -ids.shape[1] :].long().expand_as(ids)
        with torch.no_grad():
            logits = cache.step(ids, mask, position_ids, min(logits_to_keep or ids.shape[1], ids.shape[1]))
        self._count_step()
        return CausalLMOutputWithPast(logits=logits, **{_CACHE_FIELD: cache if use_cache else None})

    # The loop reads this signature at each step.
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> Any:
        cache, switch = kwargs.get(_CACHE), rope_switch(self.config)
        if cache and switch and cache.get_seq_length() <= switch < input_ids.shape[1]:
            kwargs |= {_CACHE: self._new_cache(), "next_sequence_length": None}
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def run(self, given: dict[str, Any], defaults: Any) -> Any:
        """`generate`, with a cache of ours in the place of any that the settings name."""
        self.generation_config, passed = _with_no_cache_kind(defaults), given.get("generation_config")
        given = {name: value for name, value in given.items() if name != "cache_implementation"}
        if passed is not None:
            given["generation_config"] = _with_no_cache_kind(passed)
        settings = (given.get("use_cache"), passed and passed.use_cache, defaults.use_cache, True)
        if next(each for each in settings if each is not None) and not any(map(given.get, _CACHES)):
            given = {name: value for name, value in given.items() if name not in _CACHES} | {
                _CACHE: self._new_cache()
            }
        return GenerationMixin.generate(self, **given)

    @classmethod
    def is_remote_code(cls) -> bool:
        return False


def _with_no_cache_kind(settings: Any) -> Any:
    settings = copy.copy(settings)
    settings.cache_implementation = None
    return settings
