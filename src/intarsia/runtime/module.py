"""The module that `optimize` and `load` return."""

import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from intarsia import files
from intarsia.errors import InputError, NotCoveredError
from intarsia.generate.cache import Stepper
from intarsia.graph.signature import Signature
from intarsia.runtime import writer
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint, Tally, settled
from intarsia.runtime.identity import Identity
from intarsia.runtime.padding import ignoring_padding
from intarsia.runtime.plan import DECODE, PREFILL, WHOLE, Plan


class OptimizedModule(nn.Module):
    """An inference-only module with the signature and the output structure of the model it came from."""

    def __init__(
        self,
        plan: Plan,
        identity: Identity,
        entry_points: Mapping[str, BaseEntryPoint],
        model: nn.Module | None,
        tally: Tally,
    ) -> None:
        super().__init__()
        self.training = False
        self.plan, self._identity, self._entry_points, self._tally = plan, identity, entry_points, tally
        # Kept out of the module tree, where `to` or `load_state_dict` would reach it.
        self.__dict__["_model"] = model
        if WHOLE in entry_points:
            self._run: Callable[..., Any] = entry_points[WHOLE]
            signature = entry_points[WHOLE].entry.signature
            if plan.runs_original and isinstance(self._run, EntryPoint):
                self._run.prefer_original()
        else:
            assert model is not None
            for name, entry_point in entry_points.items():
                # The slot that `nn.Module.compile` fills: the submodule keeps its class and attributes.
                model.get_submodule(name.removesuffix(f".{WHOLE}"))._compiled_call_impl = entry_point
            self._run, signature = self._run_in_python, Signature.of(model)
        self.forward = _with_signature(self._call, signature.for_inspection())

    @classmethod
    def standing_in_for(cls, identity: Identity) -> "type[OptimizedModule]":
        """transformers decides by a model's class name whether it suits a task."""
        return type(identity.class_name, (cls,), {}) if identity.config_json else cls

    @property
    def stats(self) -> dict[str, int]:
        """How many calls ran optimized code, and how many fell back to the original model."""
        whole = self._entry_points.get(WHOLE)
        return self._tally.counts | (whole.counts if whole else {})

    @property
    def device(self) -> torch.device:
        return self._identity.device

    @property
    def dtype(self) -> torch.dtype:
        return self._identity.dtype

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `intarsia.load` and `intarsia run` read."""
        identity = self._identity
        if identity.generation_json:
            identity = replace(identity, generation_json=self.generation_config.to_json_string())
        writer.save(files.as_path(path), self.plan, identity, self._entry_points, self._model)

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Start a call. It blocks while the queue is full, and without `devices` until the call is done."""
        own, as_tuple = self._identity.without_neutral_options(kwargs)
        if WHOLE not in self._entry_points:
            return settled(functools.partial(self._call, *args, **kwargs))
        future = self._entry_points[WHOLE].submit(*args, **own)
        if not as_tuple:
            return future
        converted: Future[Any] = Future()
        converted.set_running_or_notify_cancel()
        future.add_done_callback(lambda done: settled(lambda: done.result().to_tuple(), converted))
        return converted

    def map(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """The results in order. Each input is a tuple of positional arguments, or a dict of keywords."""
        if isinstance(inputs, str | Mapping | torch.Tensor) or not isinstance(inputs, Iterable):
            raise InputError(
                f"map takes tuples of arguments, such as [(x,), (y,)], not a {type(inputs).__name__}."
            )
        return self._stream(inputs)

    def close(self) -> None:
        """Finish the calls that were submitted, and end the workers."""
        for entry_point in self._entry_points.values():
            entry_point.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. A causal language model runs on its plans for `prefill` and `decode`."""
        if not self._identity.generation_json:
            raise InputError(f"A {self._identity.class_name} doesn't generate text. Call the module itself.")
        from intarsia.hf.generator import Generator, check_covered, without_own_cache

        try:
            if DECODE not in self._entry_points:
                raise NotCoveredError("generation was not optimized for this model")
            check_covered(args, kwargs, self.generation_config, self._identity.generation_json)
        except NotCoveredError as error:
            if self._model is None:
                raise NotCoveredError(
                    f"This artifact can't generate: {error}. Use intarsia.load(path, model=model)."
                ) from None
            self._tally.fall_back(str(error))
            generator, kwargs = self._model, without_own_cache(kwargs)
        else:
            generator = Generator(
                self._identity, Stepper.over(self._entry_points[PREFILL], self._entry_points[DECODE])
            )
        generator.generation_config = self.generation_config
        return generator.generate(*args, **kwargs)

    def compute_transition_scores(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in transformers, for the result of `generate`."""
        from transformers import GenerationMixin

        return GenerationMixin.compute_transition_scores(self, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise InputError("An optimized module is for inference only. Train the original model.")
        return self

    def extra_repr(self) -> str:
        used = dict.fromkeys(f"{piece.backend} {piece.precision}" for piece in self.plan.pieces)
        return f"optimized by Intarsia: {', '.join(used) or 'left in Python'}"

    def __getattr__(self, name: str) -> Any:
        if (identity := self.__dict__.get("_identity")) is not None and name in identity.attribute_names:
            return identity.attribute(name)
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if any(point.entry.state for point in self._entry_points.values()) or WHOLE not in self._entry_points:
            raise InputError("This module may hold state. Copy it with save() and intarsia.load().")
        return self

    def __reduce__(self) -> Any:
        raise InputError("An optimized module can't be pickled. Use its save() and intarsia.load().")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            raise InputError(
                f"This module was optimized for {self.dtype} on {self.device}, not {moved.dtype} "
                f"on {moved.device}. Convert the original model, then optimize it again. "
                "intarsia.load(path, device=...) moves a saved one."
            )
        return self

    def _allow_skipping(self) -> Callable[[], AbstractContextManager[None]]:
        """What a holder enters for the calls in which nobody reads the outputs for padded positions."""
        if isinstance(whole := self._entry_points.get(WHOLE), EntryPoint):
            whole.skip_padding(caller_ignores_it=True)
        return ignoring_padding

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """A pipeline asks for this."""
        from transformers import GenerationMixin

        return GenerationMixin._prepare_generation_config(self, *args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        kwargs, as_tuple = self._identity.without_neutral_options(kwargs)
        result = self._run(*args, **kwargs)
        return result.to_tuple() if as_tuple else result

    def _stream(self, inputs: Iterable[Any]) -> Iterator[Any]:
        whole, pending = self._entry_points.get(WHOLE), deque[Future[Any]]()
        futures = (
            self.submit(**item) if isinstance(item, Mapping) else self.submit(*_as_arguments(item))
            for item in inputs
        )
        while True:
            try:
                pending.append(next(futures))
            except StopIteration:
                break
            except Exception:
                # What was started before the failure still comes first.
                yield from (future.result() for future in pending)
                raise
            while pending and (pending[0].done() or len(pending) >= (whole.room if whole else 1)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _run_in_python(self, *args: Any, **kwargs: Any) -> Any:
        if not self._entry_points:
            self._tally.count("fallbacks")
        with torch.no_grad():
            return self._model(*args, **kwargs)


def _as_arguments(item: Any) -> Iterable[Any]:
    return item if isinstance(item, tuple | list) else (item,)


def _with_signature(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    wrapper = functools.partial(function)
    wrapper.__dict__.update(__signature__=signature, __name__="forward")
    return wrapper
