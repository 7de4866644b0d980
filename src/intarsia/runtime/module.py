"""The module that `optimize` and `load` return."""

import functools
import inspect
import os
import pkgutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import nn

from intarsia import files
from intarsia.errors import InputError
from intarsia.graph.signature import Signature
from intarsia.runtime import writer
from intarsia.runtime.entrypoint import BaseEntryPoint, Tally, settled
from intarsia.runtime.identity import Identity
from intarsia.runtime.padding import ignoring_padding
from intarsia.runtime.plan import WHOLE, Plan


class OptimizedModule(nn.Module):
    """An inference-only module with the signature and the output structure of the model it came from."""

    _model: Any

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
        else:
            assert model is not None
            for name, entry_point in () if plan.runs_original else entry_points.items():
                # The slot that `nn.Module.compile` fills: the submodule keeps its class and attributes.
                model.get_submodule(name.removesuffix(f".{WHOLE}"))._compiled_call_impl = entry_point
            self._run, signature = self._run_in_python, Signature.of(model)
        self.forward = with_signature(self._call, signature.for_inspection())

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

    def save(self, path: str | os.PathLike[str], compact: bool = False) -> None:
        """Write the one file that `intarsia.load` and `intarsia run` read.

        With `compact`, it leaves out the originals of the weights that the plan has rounded.
        """
        writer.save(
            files.as_path(path), self.plan, self._saved_identity(), self._entry_points, self._model, compact
        )

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Start a call. It blocks while the queue is full, and without `devices` until the call is done."""
        if WHOLE not in self._entry_points:
            return self._call_now(*args, **kwargs)
        return self._entry_points[WHOLE].submit(*args, **kwargs)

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
        """Continue a text, if the model is one that does."""
        raise InputError(f"A {self._identity.class_name} doesn't generate text. Call the module itself.")

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise InputError("An optimized module is for inference only. Train the original model.")
        return self

    def extra_repr(self) -> str:
        used = dict.fromkeys(f"{piece.backend} {piece.precision}" for piece in self.plan.pieces)
        return f"optimized by Intarsia: {', '.join(used) or 'left in Python'}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if any(point.entry.state for point in self._entry_points.values()) or WHOLE not in self._entry_points:
            raise InputError("This module may hold state. Copy it with save() and intarsia.load().")
        return self

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __reduce__(self) -> Any:
        # By name, since what loads a module lies in a layer above it.
        return pkgutil.resolve_name("intarsia.api.pickles:reduce")(self)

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
        if whole := self._entry_points.get(WHOLE):
            whole.skip_padding(caller_ignores_it=True)
        return ignoring_padding

    def _saved_identity(self) -> Identity:
        return self._identity

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def _call_now(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        return settled(functools.partial(self._call, *args, **kwargs))

    def _stream(self, inputs: Iterable[Any]) -> Iterator[Any]:
        whole, pending = self._entry_points.get(WHOLE), deque[Future[Any]]()
        # With no room for a second call, each is a plain one.
        start = self.submit if whole and whole.room > 1 else self._call_now
        futures = (
            start(**item) if isinstance(item, Mapping) else start(*_as_arguments(item)) for item in inputs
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
        elif self.plan.runs_original:
            self._tally.count("optimized_calls")
        with torch.no_grad():
            return self._model(*args, **kwargs)


def _as_arguments(item: Any) -> Iterable[Any]:
    return item if isinstance(item, tuple | list) else (item,)


def with_signature(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    wrapper = functools.partial(function)
    wrapper.__dict__.update(__signature__=signature, __name__="forward")
    return wrapper
