"""The optimized module of a transformers model, which that library takes for one of its own."""

import functools
import inspect
import json
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from intarsia.errors import NotCoveredError
from intarsia.generate.drafts import Drafter, Ngrams, SmallerModel
from intarsia.generate.engine import Engine
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.stepper import DenseDecoder
from intarsia.hf.causal import is_whisper, rope_switch
from intarsia.hf.towers import TOWERS
from intarsia.runtime.entrypoint import EntryPoint, settled
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule, with_signature
from intarsia.runtime.plan import DECODE, PREFILL

if TYPE_CHECKING:
    from intarsia.hf.generator import Generator

# Options of a call that default to the config's value.
_OPTIONS = ("return_dict", "use_cache", "output_attentions", "output_hidden_states")
# What pipelines read from a model, besides its config.
_PLAIN_ATTRIBUTES = (
    "name_or_path",
    "main_input_name",
    "input_modalities",
    "output_modalities",
    "base_model_prefix",
)
_with_engines: "weakref.WeakSet[PretrainedModule]" = weakref.WeakSet()


def _forget_engines() -> None:
    """A thread of the parent may have been in a step, which a child would wait for without end."""
    for module in _with_engines:
        vars(module).pop("_engine", None)


os.register_at_fork(after_in_child=_forget_engines)


def with_settings(identity: Identity, model: Any) -> Identity:
    """With what a `PretrainedModule` needs of the model."""
    generates = model.can_generate() and model.generation_config is not None
    return replace(
        identity,
        config_json=model.config.to_json_string(use_diff=False),
        live_config=model.config,
        options={name: getattr(model.config, name, name == "return_dict") for name in _OPTIONS},
        attributes={name: getattr(model, name) for name in _PLAIN_ATTRIBUTES if hasattr(model, name)},
        generation_json=model.generation_config.to_json_string() if generates else "",
    )


def without_neutral_options(identity: Identity, kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The keywords that change what is computed, and whether the caller wants the result as a tuple."""
    options = identity.options
    if options.keys().isdisjoint(kwargs):
        return kwargs, False
    as_tuple = kwargs.get("return_dict") is False and options["return_dict"]
    neutral = {name for name, value in options.items() if kwargs.get(name) in (None, value)}
    if as_tuple:
        neutral.add("return_dict")
    return {name: value for name, value in kwargs.items() if name not in neutral}, as_tuple


class PretrainedModule(OptimizedModule):
    @functools.cached_property
    def config(self) -> Any:
        if self._identity.live_config is not None:
            return self._identity.live_config
        import transformers

        data, known = json.loads(self._identity.config_json), transformers.CONFIG_MAPPING
        kind = known[data["model_type"]] if data.get("model_type") in known else transformers.PreTrainedConfig
        config = kind.from_dict(data)
        config.name_or_path = self._identity.attributes.get("name_or_path", "")
        return config

    @functools.cached_property
    def generation_config(self) -> Any:
        if not self._identity.generation_json:
            raise AttributeError("generation_config")
        import transformers

        return transformers.GenerationConfig.from_dict(json.loads(self._identity.generation_json))

    def can_generate(self) -> bool:
        return bool(self._identity.generation_json)

    @functools.cached_property
    def _engine(self) -> Engine:
        """Raises `NotCoveredError` unless the plan generates."""
        points, steps = self._entry_points, self.plan.generation
        if steps is None:
            raise NotCoveredError("generation was not optimized for this model")
        _with_engines.add(self)
        if DECODE in points:
            return Engine(DenseDecoder(points[PREFILL], points[DECODE], rope_switch(self.config)))
        compiled = {name: (p.entry, p.executable) for name, p in points.items() if isinstance(p, EntryPoint)}
        return Engine(PagedDecoder(compiled, steps.most_tokens, steps.rope_switch))

    def _saved_identity(self) -> Identity:
        if not self._identity.generation_json:
            return self._identity
        return replace(self._identity, generation_json=self.generation_config.to_json_string())

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        kwargs, as_tuple = without_neutral_options(self._identity, kwargs)
        future = super().submit(*args, **kwargs)
        if not as_tuple:
            return future
        converted: Future[Any] = Future()
        converted.set_running_or_notify_cancel()
        future.add_done_callback(lambda done: settled(lambda: done.result().to_tuple(), converted))
        return converted

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, on the plan's steps."""
        if not self._identity.generation_json:
            return super().generate(*args, **kwargs)
        from intarsia.hf.generator import without_optimized_assistant, without_own_cache

        try:
            generator = self._generator()
            generator.check_covered(given := generator.by_name(args, kwargs))
        except NotCoveredError as error:
            if self._model is None:
                raise NotCoveredError(
                    f"This artifact can't generate: {str(error).rstrip('.')}. "
                    "Use intarsia.load(path, model=model)."
                ) from None
            self._tally.fall_back(str(error).rstrip("."))
            self._model.generation_config = self.generation_config
            return self._model.generate(*args, **without_own_cache(without_optimized_assistant(kwargs)))
        return generator.run(given)

    def _generator(self) -> "Generator":
        from intarsia.hf.generator import Generator

        if not self.config.is_encoder_decoder:
            return Generator(self)
        from intarsia.hf.source_generators import SourceGenerator, WhisperGenerator

        return WhisperGenerator(self) if is_whisper(self.config) else SourceGenerator(self)

    def _drafter(self, assistant: Any) -> Callable[[], Drafter] | None:
        """Nothing if the engine can't run the assistant, or it has other tokens."""
        if assistant is None:
            return Ngrams
        ours = self.plan.generation
        theirs = assistant.plan.generation if isinstance(assistant, PretrainedModule) else None
        if (
            not (ours and theirs and theirs.weight_bytes and ours.weight_bytes)
            or assistant.config.is_encoder_decoder
        ):
            return None
        if assistant._engine.decoder.vocabulary != self._engine.decoder.vocabulary:
            return None
        return functools.partial(
            SmallerModel, assistant._engine.decoder, theirs.weight_bytes / ours.weight_bytes
        )

    def compute_transition_scores(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in transformers, for the result of `generate`."""
        from transformers import GenerationMixin

        return GenerationMixin.compute_transition_scores(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _PLAIN_ATTRIBUTES and name in self._identity.attributes:
            return self._identity.attributes[name]
        if name == "detect_language" and is_whisper(self.config) and self.can_generate():
            return getattr(self._generator() if self.plan.generation else self._model, name)
        if name in TOWERS.values() and name in self._entry_points:
            point = self._entry_points[name]
            call = functools.partial(self._with_options, point)
            return with_signature(call, point.entry.signature.for_inspection())
        if name in TOWERS.values() and hasattr(self._model, name):
            method = getattr(self._model, name)
            return with_signature(functools.partial(self._in_python, method), inspect.signature(method))
        return super().__getattr__(name)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """A pipeline asks for this."""
        from transformers import GenerationMixin

        return GenerationMixin._prepare_generation_config(self, *args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_options(self._run, *args, **kwargs)

    def _with_options(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kwargs, as_tuple = without_neutral_options(self._identity, kwargs)
        result = run(*args, **kwargs)
        return result.to_tuple() if as_tuple else result

    @torch.no_grad()
    def _in_python(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.plan.needs_model:
            self._tally.fall_back(f"{method.__name__} was not optimized")
        return method(*args, **kwargs)
