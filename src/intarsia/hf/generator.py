"""`generate` on the plan's steps: on the engine's loop, or else on transformers' own."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from intarsia.errors import NotCoveredError, warn_of_fallback
from intarsia.generate.cache import RowCache
from intarsia.generate.decoder import Context
from intarsia.generate.rows import PagedCache
from intarsia.generate.stepper import DenseCache, DenseDecoder, positions
from intarsia.hf.causal import cache_keyword, rope_switch
from intarsia.hf.engine_loop import EngineLoop
from intarsia.hf.rotary import stretches
from intarsia.runtime.module import OptimizedModule

_CACHE = cache_keyword(GenerationMixin.prepare_inputs_for_generation)
CACHE_FIELD = next(f.name for f in fields(CausalLMOutputWithPast) if f.name in ("cache", "past_key_values"))
_CACHES = ("cache", "past_key_values")
_FOR_THE_LOOP = ("tokenizer", "assistant_tokenizer", "trust_remote_code", "logits_to_keep")
# Caches that a model may come with, and that differ only in how they lay out the same keys and values.
_SAME_VALUES = ("static", "hybrid", "hybrid_chunked", "sliding_window")
# transformers' limit for new tokens, if no setting gives one.
_USUAL_NEW_TOKENS = 20


def without_own_cache(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For the original model, which can do without it: the ids hold the whole text."""
    return {name: value for name, value in kwargs.items() if not isinstance(value, RowCache)}


def without_optimized_assistant(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For transformers' loop, which can't run one. The distribution of the text is the same without."""
    if not isinstance(kwargs.get("assistant_model"), OptimizedModule):
        return kwargs
    warn_of_fallback(
        "assistant_model is not used. An optimized one drafts only for a step over pages with the same "
        "tokens, and not with settings that need transformers' loop."
    )
    return kwargs | {"assistant_model": None}


class Generator(nn.Module, GenerationMixin):  # type: ignore[misc]
    """Stands in for a causal model during one call. Raises `NotCoveredError` unless the plan generates."""

    main_input_name = "input_ids"
    input_modalities = output_modalities = ("text",)
    inputs: tuple[str, ...] = ("inputs", "input_ids", "attention_mask", "position_ids")
    # Settings that ask for the model's inner values, or say how its layers are to be run.
    uncovered: tuple[str, ...] = (
        *("output_attentions", "output_hidden_states", "prefill_chunk_size", "cache_config", "max_cache_len"),
        *("compile_config", "continuous_batching_config", "assistant_early_exit", "use_mtp", "dola_layers"),
    )
    mask_name = "attention_mask"
    counts_padding = False
    """Whether padding takes up positions."""
    _is_stateful = False

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.config, self.device, self.dtype = module.config, module.device, module.dtype
        self.generation_config = _with_no_cache_kind(module.generation_config)
        self._defaults, self._saved_json = module.generation_config, module._identity.generation_json
        self._engine, self._drafter_for = module._engine, module._drafter
        # The entry points of a dense cache count their own calls.
        count = functools.partial(module._tally.count, "optimized_calls")
        self._count_step = count if self._engine.decoder.is_paged else lambda: None
        self.eval()

    @classmethod
    def by_name(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(_parameters(cls.generate), args, strict=False)) | kwargs

    def check_covered(self, given: dict[str, Any]) -> None:
        """Before the loop starts, while the original model can still take the whole call."""
        defaults = vars(self._defaults)
        passed = vars(given.get("generation_config") or self._defaults)
        settings = defaults | {name: value for name, value in passed.items() if value is not None} | given
        extras = [name for name in self.uncovered if settings.get(name)]
        known = {self.main_input_name, *self.inputs, *_CACHES, *_FOR_THE_LOOP, *defaults, *passed}
        known.update(_parameters(GenerationMixin.generate), _parameters(type(self).generate))
        if callable(loop := given.get("custom_generate")):
            known |= inspect.signature(loop).parameters.keys()
        extras += [name for name, value in given.items() if name not in known and value is not None]
        if extras:
            raise NotCoveredError(f"generate was given {extras[0]}, which the plan's steps don't take")
        _check_cache(given, settings.get("cache_implementation"), self._saved_json)
        if (
            stretches(self.config)
            and _most_tokens(settings) > (limit := self._engine.decoder.most_tokens) + 1
        ):
            raise NotCoveredError(f"the text may pass {limit:,} tokens, where its rotary embedding stretches")
        if self._engine.decoder.is_paged and not self.config.is_encoder_decoder:
            _check_prompts(settings, self._engine.decoder.most_tokens)

    def run(self, given: dict[str, Any]) -> Any:
        """`generate`, with a cache of ours in the place of any that the settings name."""
        given = {name: value for name, value in given.items() if name != "cache_implementation"}
        if given.get("generation_config") is not None:
            given["generation_config"] = _with_no_cache_kind(given["generation_config"])
        return self.generate(**given)

    @functools.wraps(GenerationMixin.generate)
    def generate(self, inputs: Tensor | None = None, **given: Any) -> Any:
        generate = functools.partial(self._through_transformers, inputs)
        drafter = self._engine.decoder.is_paged and self._drafter_for(given.get("assistant_model"))
        result = EngineLoop(self._engine, drafter, self._count_step).run(generate, given) if drafter else None
        return generate(without_optimized_assistant(given)) if result is None else result

    def _through_transformers(self, inputs: Tensor | None, given: dict[str, Any]) -> Any:
        passed = given.get("generation_config")
        settings = (given.get("use_cache"), passed and passed.use_cache, self._defaults.use_cache, True)
        if next(each for each in settings if each is not None) and not any(map(given.get, _CACHES)):
            given = {name: value for name, value in given.items() if name not in _CACHES}
            given[_CACHE] = self._new_cache()
        return GenerationMixin.generate(self, inputs, **given)

    def _new_cache(self) -> RowCache:
        decoder = self._engine.decoder
        return DenseCache(decoder.stepper) if isinstance(decoder, DenseDecoder) else PagedCache(decoder)

    def sources_in(self, model_kwargs: dict[str, Any]) -> list[Context]:
        """What each row's encoder gave, if there is one."""
        return []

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
        return CausalLMOutputWithPast(logits=logits, **{CACHE_FIELD: cache if use_cache else None})

    # The loop reads this signature at each step.
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> Any:
        cache, switch = kwargs.get(_CACHE), rope_switch(self.config)
        if cache and switch and cache.get_seq_length() <= switch < input_ids.shape[1]:
            kwargs |= {_CACHE: self._new_cache(), "next_sequence_length": None}
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    @classmethod
    def is_remote_code(cls) -> bool:
        return False


def _with_no_cache_kind(settings: Any) -> Any:
    settings = copy.copy(settings)
    settings.cache_implementation = None
    return settings


@functools.cache
def _parameters(generate: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(generate).parameters)[1:]


def _check_cache(given: dict[str, Any], kind: str | None, saved_json: str) -> None:
    """`saved_json` is the generation config that came with the model."""
    came_with_model = (
        kind in _SAME_VALUES
        and kind == json.loads(saved_json).get("cache_implementation")
        and "cache_implementation" not in given
    )
    if kind not in (None, "dynamic") and not came_with_model:
        raise NotCoveredError(f"cache_implementation is {kind!r}, and the plan has only 'dynamic'")
    for name in _CACHES:
        if not isinstance(given.get(name), RowCache | None):
            raise NotCoveredError(
                f"{name} is a {type(given[name]).__name__}, and not one that generate returned"
            )


def _prompts(settings: dict[str, Any]) -> Tensor | None:
    return next((settings[name] for name in ("inputs", "input_ids") if settings.get(name) is not None), None)


def _token_list(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens, device="cpu").flatten().tolist()


def _check_prompts(settings: dict[str, Any], limit: int | None) -> None:
    """The model itself takes rows that a cache in pages doesn't."""
    ids, mask = _prompts(settings), settings.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel():
        return
    if mask is None:
        # As transformers makes one.
        padding, stops = (_token_list(settings.get(name)) for name in ("pad_token_id", "eos_token_id"))
        mask = ids != padding[0] if padding and padding[0] not in stops else torch.ones_like(ids)
    if mask.shape != ids.shape:
        return
    if not mask[:, -1].all():
        raise NotCoveredError("a row ends in padding, and the plan's steps take that only on the left")
    if limit and (longest := int(mask.count_nonzero(1).max())) > limit:
        raise NotCoveredError(f"a prompt has {longest:,} tokens, and the model takes {limit:,}")


def _most_tokens(settings: dict[str, Any]) -> int:
    width = 1 if (ids := _prompts(settings)) is None else ids.shape[-1]
    if settings.get("max_new_tokens") is None and settings.get("max_length"):
        return settings["max_length"]
    return width + (settings.get("max_new_tokens") or _USUAL_NEW_TOKENS)
