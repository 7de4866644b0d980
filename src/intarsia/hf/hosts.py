"""Objects that hold a model and feed it: a model of sentence-transformers, or a pipeline."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError, summarize
from intarsia.hf import diffusion
from intarsia.hf.causal import decoder_start, is_causal_lm, is_whisper
from intarsia.hf.models import is_transformers_model
from intarsia.hf.pickling import Deferred
from intarsia.hf.processor import Processor, modality_of
from intarsia.hf.towers import TOWERS, has_towers
from intarsia.inputs import builtin

_TAKING_PAIRS = ("text-classification", "sentiment-analysis")


@dataclass(frozen=True)
class Host:
    """`takes` names the kinds of input that the owner is fed: text, pairs, image, audio or tensors."""

    owner: Any
    model: nn.Module
    feed: Callable[[Any, Any], object]
    takes: tuple[str, ...]

    def inputs_in(self, given: Any) -> list[Any]:
        """From one input or from several. A tuple of one argument stands for that argument."""
        if "pairs" in self.takes:
            return _pairs_in(given)
        items = list(given) if _is_collection(given) else [given]
        items = [x[0] if isinstance(x, tuple) and len(x) == 1 else x for x in items if x is not None]
        return [part for item in items for part in (item if isinstance(item, list) else [item])]

    def holding(self, model: nn.Module) -> Any:
        """A copy of the owner with another model inside."""
        if isinstance(self.owner, nn.Module):
            return copy.deepcopy(self.owner, {id(self.model): model})
        owner = copy.copy(self.owner)
        owner.model = model
        return owner

    def around(self, fast: Any) -> Any:
        """A copy of the owner that runs an optimized module, and offers its `plan`, `stats` and `save`."""
        owner = self.holding(fast)
        owner.__class__ = _class_around(type(owner), fast)
        if isinstance(owner, nn.Module):
            owner.eval()
        elif "device" in vars(owner):
            owner.device = fast.device  # A pipeline moves its inputs there.
        return owner

    def record(self, model: nn.Module, items: Sequence[Any]) -> list[dict[str, Any]]:
        """The keywords that the owner calls its model with for each item. `model` is a copy to run."""
        calls = _recorded(model, "forward")
        alone = [_recorded(model, method) for method in TOWERS.values()] if len(self.takes) > 1 else []
        owner = self.holding(model)
        for item in items:
            try:
                self.feed(owner, item)
            except Exception as error:
                name = type(self.owner).__name__
                raise InputError(
                    f"The {name} fails on the sample {str(item)[:60]!r}: {summarize(error)}"
                ) from error
        if not (calls := calls or [text | picture for text, picture in _side_by_side(*alone or ([], []))]):
            name = type(self.owner).__name__
            raise InputError(
                f"The {name} never calls its model on these samples. Give some for which it does."
            )
        return calls

    def processor(self) -> Processor | None:
        if isinstance(self.owner, nn.Sequential):
            processor = Processor.for_encoder(self.owner)
            processor.check_against(self.owner)
            return processor
        tokenizer, modality = getattr(self.owner, "tokenizer", None), modality_of(self.model)
        if has_towers(self.model) and tokenizer and (pictures := self.owner.image_processor):
            return Processor.for_towers(self.model, tokenizer, pictures)
        attribute = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}.get(
            modality, ""
        )
        if (encoder := getattr(self.owner, attribute, None)) is None:
            return None
        return Processor.for_model(self.model, encoder, tokenizer)


class DiffusionHost(Host):
    """Its model holds all of the pipeline's."""

    def holding(self, model: Any) -> Any:
        return diffusion.pipeline_with(self.owner, model._model)


def find_host(owner: Any, options: Mapping[str, Any] | None = None) -> Host | None:
    """A transformers pipeline is called with the `options` beside each input."""
    if diffusion.is_diffusion_pipeline(owner):
        return DiffusionHost(owner, diffusion.models_of(owner), lambda pipeline, x: pipeline(x), ("text",))
    pipelines, library = (
        sys.modules.get("transformers.pipelines.base"),
        sys.modules.get("sentence_transformers"),
    )
    if pipelines and isinstance(owner, pipelines.Pipeline):
        if getattr(owner, "_pipeline_calls_generate", False) and owner.model.can_generate():
            if owner.model.config.is_encoder_decoder:
                feed = functools.partial(_feed_source, options or {})
                return Host(owner, owner.model, feed, (modality_of(owner.model),))
            if not is_causal_lm(owner.model):
                raise InputError(
                    f"This {owner.task} pipeline generates, but with neither a causal language model nor an "
                    "encoder-decoder."
                )
            return Host(owner, owner.model, _feed_prompt, ("text",))
        is_zero_shot = (owner.task or "").startswith("zero-shot")
        options = (
            {"candidate_labels": list(builtin.LABELS)} | dict(options or {}) if is_zero_shot else options
        )
        takes = "image" if is_zero_shot and owner.image_processor else modality_of(owner.model)
        return Host(owner, owner.model, functools.partial(_feed_pipeline, options or {}), (takes,))
    if library and isinstance(
        owner, (library.SentenceTransformer, library.SparseEncoder, library.CrossEncoder)
    ):
        if (model := next(filter(is_transformers_model, owner.modules()), None)) is None:
            raise InputError(f"This {type(owner).__name__} holds no transformers model to optimize.")
        if isinstance(owner, library.CrossEncoder):
            return Host(
                owner, model, lambda ranker, x: ranker.predict(x, show_progress_bar=False), ("pairs",)
            )
        kinds = tuple(TOWERS) if has_towers(model) else (modality_of(model),)
        return Host(owner, model, lambda encoder, x: encoder.encode(x, show_progress_bar=False), kinds)
    return None


def _is_collection(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | Mapping)


def _pairs_in(given: Any) -> list[Any]:
    """However they are nested: one pair, a list of them, or that list as a call's only argument."""
    items = list(given) if _is_collection(given) else [given]
    if all(map(_is_collection, items)):
        return [pair for item in items for pair in _pairs_in(item)]
    if len(items) != 2 or any(map(_is_collection, items)):
        raise InputError(
            f"A CrossEncoder takes pairs, but got {str(given)[:80]!r}. Give samples=[(query, document), ...]."
        )
    return [tuple(items)]


def _recorded(model: Any, name: str) -> list[dict[str, Any]]:
    """A list that gets the keywords of each call of this method."""
    calls: list[dict[str, Any]] = []
    method = getattr(model, name)

    def recording(*args: Any, **kwargs: Any) -> Any:
        calls.append(dict(zip([model.main_input_name], args, strict=False)) | kwargs)
        return method(*args, **kwargs)

    recording.__wrapped__ = method  # type: ignore[attr-defined]
    setattr(model, name, recording)
    return calls


def _side_by_side(first: Sequence[Any], second: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The shorter is repeated."""
    count = max(len(first), len(second)) if first and second else 0
    return [(first[n % len(first)], second[n % len(second)]) for n in range(count)]


def _feed_pipeline(options: Mapping[str, Any], pipeline: Any, item: Any) -> object:
    if isinstance(item, tuple) and len(item) == 2 and pipeline.task in _TAKING_PAIRS:
        item = {"text": item[0], "text_pair": item[1]}
    return pipeline(item, **options)


def _feed_prompt(pipeline: Any, prompt: str) -> object:
    inputs = pipeline.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    return pipeline.model(**inputs.to(pipeline.model.device))


class _FedError(Exception):
    """Ends a pipeline's call."""


def _feed_source(options: Mapping[str, Any], pipeline: Any, item: Any) -> None:
    """A plain call on what the pipeline would have the model generate from."""
    model, name = pipeline.model, pipeline.model.main_input_name

    def generate(*args: Any, **kwargs: Any) -> None:
        source = args[0] if args else kwargs[name]
        if is_whisper(model.config):
            source = source[..., : pipeline.feature_extractor.nb_max_frames]
        start = torch.full((len(source), 1), decoder_start(model) or 0, device=source.device)
        model(**{name: source}, decoder_input_ids=start)
        raise _FedError

    model.generate = generate
    with contextlib.suppress(_FedError):
        # The pipeline takes a dict apart.
        pipeline(dict(item) if isinstance(item, dict) else item, **options)


def _class_around(base: type, fast: Any) -> type:
    def reduce(owner: Any, _protocol: int) -> Any:
        """The class has no name to be found by, so it is made again. The module carries its submodules."""
        inside = dict(fast._model.named_children()) if fast.plan.needs_model else {}
        state = owner.__getstate__() | {
            name: Deferred(getattr, Deferred(getattr, fast, "_model"), name)
            for name, part in inside.items()
            if vars(owner).get(name) is part
        }
        return _new_around, (base, fast), state

    def shallow_copy(owner: Any) -> Any:
        vars(other := object.__new__(type(owner))).update(vars(owner))
        return other

    offered = {"plan": fast.plan, "stats": property(lambda _: fast.stats), "save": fast.save}
    offered |= {"close": fast.close, "__enter__": lambda self: self, "__exit__": fast.__exit__}
    offered |= {"__reduce_ex__": reduce, "__copy__": shallow_copy, "__module__": base.__module__}
    if issubclass(base, nn.Sequential) and hasattr(base, "encode"):
        offered["encode"] = _skipping_padding(base.encode, fast._allow_skipping())
    return type(base.__name__, (base,), offered)


def _new_around(base: type, fast: Any) -> Any:
    return object.__new__(_class_around(base, fast))


def _skipping_padding(encode: Callable[..., Any], ignoring_padding: Callable[[], Any]) -> Callable[..., Any]:
    """`encode`, which skips the padding in those calls that show nobody a token's embedding."""
    from intarsia.hf.sentences import gives_one_vector, only_pools

    @functools.wraps(encode)
    def skipping(*args: Any, **kwargs: Any) -> Any:
        if not gives_one_vector(args, kwargs) or not only_pools(args[0]):
            return encode(*args, **kwargs)
        with ignoring_padding():
            return encode(*args, **kwargs)

    return skipping
