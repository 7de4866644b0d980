"""Objects that hold a model and feed it: a `SentenceTransformer`, or a transformers pipeline."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from intarsia.errors import InputError, summarize
from intarsia.hf.causal import is_causal_lm
from intarsia.hf.models import is_transformers_model
from intarsia.hf.processor import Processor, modality_of
from intarsia.runtime.pickling import Deferred


@dataclass(frozen=True)
class Host:
    owner: Any
    model: nn.Module
    feed: Callable[[Any, Any], object]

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
        else:
            owner.device = fast.device  # A pipeline moves its inputs there.
        return owner

    def record(self, model: nn.Module, items: Sequence[Any]) -> list[dict[str, Any]]:
        """The keywords that the owner calls its model with for each item. `model` is a copy to run."""
        calls: list[dict[str, Any]] = []
        forward = model.forward

        def recording(*args: Any, **kwargs: Any) -> Any:
            calls.append(dict(zip([model.main_input_name], args, strict=False)) | kwargs)  # type: ignore[arg-type]
            return forward(*args, **kwargs)

        recording.__wrapped__ = forward  # type: ignore[attr-defined]
        model.forward = recording
        owner = self.holding(model)
        for item in items:
            try:
                self.feed(owner, item)
            except Exception as error:
                name = type(self.owner).__name__
                raise InputError(
                    f"The {name} fails on the sample {str(item)[:60]!r}: {summarize(error)}"
                ) from error
        return calls

    def processor(self) -> Processor | None:
        if isinstance(self.owner, nn.Sequential):
            processor = Processor.for_encoder(self.owner)
            processor.check_against(self.owner)
            return processor
        tokenizer, modality = getattr(self.owner, "tokenizer", None), modality_of(self.model)
        attribute = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}.get(
            modality, ""
        )
        if (encoder := getattr(self.owner, attribute, None)) is None:
            return None
        return Processor.for_model(self.model, encoder, tokenizer)


def find_host(owner: object) -> Host | None:
    pipelines, library = (
        sys.modules.get("transformers.pipelines.base"),
        sys.modules.get("sentence_transformers"),
    )
    if pipelines and isinstance(owner, pipelines.Pipeline):
        if getattr(owner, "_pipeline_calls_generate", False) and owner.model.can_generate():
            if not is_causal_lm(owner.model):
                raise InputError(
                    f"This {owner.task} pipeline generates, and not with a causal language model."
                )
            return Host(owner, owner.model, _feed_prompt)
        return Host(owner, owner.model, lambda pipeline, item: pipeline(item))
    if library and isinstance(owner, library.SentenceTransformer):
        if (model := next(filter(is_transformers_model, owner.modules()), None)) is None:
            raise InputError("This SentenceTransformer holds no transformers model to optimize.")
        return Host(owner, model, lambda encoder, item: encoder.encode(item, show_progress_bar=False))
    return None


def _feed_prompt(pipeline: Any, prompt: str) -> object:
    inputs = pipeline.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    return pipeline.model(**inputs.to(pipeline.model.device))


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
    from intarsia.hf.sentences import only_pools, output_value

    @functools.wraps(encode)
    def skipping(*args: Any, **kwargs: Any) -> Any:
        if output_value(args, kwargs) != "sentence_embedding" or not only_pools(args[0]):
            return encode(*args, **kwargs)
        with ignoring_padding():
            return encode(*args, **kwargs)

    return skipping
