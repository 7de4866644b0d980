"""Calling an executable as its module was called."""

import contextlib
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import nn

from intarsia.backends.base import Compiled
from intarsia.errors import InputError, IntarsiaError, NotCoveredError, summarize, warn_of_fallback
from intarsia.graph.assumptions import Watch
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import leaves
from intarsia.graph.reference import attribute
from intarsia.graph.signature import Call
from intarsia.graph.structure import unflatten
from intarsia.hardware.accelerators import fp32_products
from intarsia.runtime.buckets import Bucketed
from intarsia.runtime.executable import Executable
from intarsia.runtime.padding import PaddingSkipper, shows_padding
from intarsia.runtime.plan import is_whole

_SHAPES_KEPT = 4096
_KIND = operator.attrgetter("__class__", "shape", "dtype", "device", "layout")


class Tally:
    """Counts the calls of all the entry points of one module, and warns of its first fallback."""

    def __init__(self) -> None:
        self.counts = {"optimized_calls": 0, "fallbacks": 0}
        self._lock = threading.Lock()

    def count(self, name: str) -> int:
        with self._lock:
            self.counts[name] += 1
            return self.counts[name]

    def fall_back(self, reason: str) -> None:
        if self.count("fallbacks") == 1:
            warn_of_fallback(
                f"This call runs on plain PyTorch, because {reason}. "
                "Later fallbacks are only counted, in `stats`."
            )


def settled(call: Callable[[], Any], future: "Future[Any] | None" = None) -> "Future[Any]":
    """The future, or a new one, with the call's result or its error."""
    future = future or Future()
    try:
        result = call()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)
    return future


class BaseEntryPoint(ABC):
    """`original` takes the calls that the graph doesn't cover. If there is one, it also holds the state.

    With a `watch`, it is a submodule, which the Python around it may change between calls.
    """

    def __init__(
        self, entry: Entry, original: nn.Module | None, tally: Tally, watch: Watch | None = None
    ) -> None:
        self.entry, self._original, self._tally, self._watch = entry, original, tally, watch
        self._own_state = {name: tensor.clone() for name, tensor in entry.state.items() if original is None}
        self._skipper: PaddingSkipper | None = None
        self._runs_original = False
        self._known_sizes: dict[object, dict[str, int]] = {}
        self._device_type = entry.graph.device.type
        self._reads_strides = any(node.kind.startswith("aten.as_strided") for node in entry.graph.nodes)

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        if self._original is None:
            return self._own_state
        return {name: attribute(self._original, name) for name in self.entry.state}

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def skip_padding(self, caller_ignores_it: bool) -> None:
        """An output for each token has values at the padding too, which only the caller can waive."""

    def prefer_original(self) -> None:
        """The model as it is won the race. The pieces then run only to skip padding."""
        self._runs_original = self._original is not None

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        return settled(partial(self, *args, **kwargs))

    @property
    def room(self) -> int:
        """How many calls are worth submitting ahead."""
        return 1

    @property
    def counts(self) -> dict[str, int]:
        """What it adds to the module's `stats`."""
        return {}

    def close(self) -> None:  # noqa: B027
        """End its workers, if it has any."""

    def _skip_padding_of(self, compute: Compiled, caller_ignores_it: bool) -> None:
        # Finding the padding would wait for an accelerator.
        if (
            self.entry.padding_mask is not None
            and self.entry.graph.device.type == "cpu"
            and not self._skipper
        ):
            skipper = PaddingSkipper(self.entry, compute)
            if caller_ignores_it or not any(skipper.outputs_by_token):
                self._skipper = skipper

    def _skips_padding(self, tensors: Sequence[torch.Tensor]) -> bool:
        return bool(self._skipper and self._skipper.groups(tensors))

    def _admit(self, call: Call) -> tuple[list[torch.Tensor], dict[str, int]]:
        tensors = self.entry.signature.flatten(call)
        kinds = tuple(map(_KIND, tensors))
        if (sizes := self._known_sizes.get(kinds)) is None:
            if len(self._known_sizes) >= _SHAPES_KEPT:
                self._known_sizes.clear()
            sizes = self._known_sizes[kinds] = self.entry.sizes_for(tensors)
        self._check_circumstances(tensors)
        return tensors, sizes

    def _result_from(self, outputs: Sequence[torch.Tensor]) -> Any:
        entry = self.entry
        results = map(_as_the_model_gives, outputs, entry.result_dtypes, entry.result_orders)
        return unflatten(entry.result, results)

    def _check_circumstances(self, tensors: Sequence[torch.Tensor]) -> None:
        if torch.is_autocast_enabled(self._device_type):
            raise NotCoveredError("autocast is on, and the plan has precisions of its own")
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise NotCoveredError("it is being traced, and a tracer can't see into other runtimes")
        if self._reads_strides and not all(tensor.is_contiguous() for tensor in tensors):
            raise NotCoveredError("the model uses as_strided, and an input is not contiguous")
        if self._watch and (change := self._watch.change()):
            name = type(self._original).__name__
            raise NotCoveredError(f"a {name} has changed its {change} since it was optimized")
        # In the graph, a write to one input never shows in another.
        for written in (tensors[index] for index in self.entry.writes if index < len(tensors)):
            address = written.untyped_storage().data_ptr()
            if written.numel() and sum(t.untyped_storage().data_ptr() == address for t in tensors) > 1:
                raise NotCoveredError("an input that the model writes to shares memory with another")

    def _fall_back(self, call: Call, reason: str) -> Any:
        if self._original is None:
            device = self.entry.graph.device
            fix = (
                "Optimize again with such inputs among the samples or in dynamic_shapes, "
                "or pass the model to intarsia.load(path, model=model)."
            )
            if any(isinstance(x, torch.Tensor) and x.device != device for x in leaves(call)):
                fix = f"Move the inputs to {device}, or the artifact with intarsia.load(path, device=...)."
            raise NotCoveredError(f"This artifact can't take the call: {reason}. {fix}") from None
        args, kwargs = self.entry.signature.unname(call)
        try:
            result = self._original._call_impl(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"The call can't be run: {reason}, and the original model fails on it with {summarize(error)}"
            ) from error
        self._tally.fall_back(reason)
        return result


class EntryPoint(BaseEntryPoint):
    """It computes in the caller's own thread."""

    def __init__(
        self,
        entry: Entry,
        executable: Executable,
        original: nn.Module | None,
        tally: Tally,
        watch: Watch | None = None,
    ) -> None:
        super().__init__(entry, original, tally, watch)
        self.executable = executable
        self._compute: Compiled = executable
        self._others: Sequence[EntryPoint] = ()
        if entry.padding_mask is not None and executable.is_captured:
            self._compute = Bucketed(entry, executable)
        self.skip_padding(caller_ignores_it=False)
        self._turns = threading.Lock() if entry.state else contextlib.nullcontext()
        # A small model takes less time than the checks of its call, so each form of call is checked once.
        self._checks_once = not (
            entry.state or entry.writes or entry.unpadded or watch or self._reads_strides
        )
        self._checked_forms: dict[object, dict[str, int]] = {}

    def share_calls_with(self, others: Sequence["EntryPoint"]) -> None:
        """The same model's graphs for other sizes, or for padding. They all update one state."""
        self._others = others
        for other in others:
            other._own_state = self._own_state

    def skip_padding(self, caller_ignores_it: bool) -> None:
        self._skip_padding_of(self.executable, caller_ignores_it)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        try:
            form = (*kwargs, *map(_KIND, values))
            sizes = self._checked_forms.get(form)
        except (AttributeError, TypeError, RuntimeError):
            form, sizes = (), None
        if sizes is None or self._runs_original or self._is_redirected():
            return self._check_and_run(args, kwargs, form)
        if not torch.is_grad_enabled():
            return self._run(values, sizes)
        with torch.no_grad():
            return self._run(values, sizes)

    def _is_redirected(self) -> bool:
        """Whether autocast or a tracer wants the call."""
        is_traced = torch._C._is_tracing() or torch.compiler.is_exporting()
        return is_traced or torch.is_autocast_enabled(self._device_type)

    def _check_and_run(self, args: Sequence[Any], kwargs: Mapping[str, Any], form: object) -> Any:
        call = self.entry.signature.name(args, kwargs)
        with torch.no_grad(), self._turns:
            try:
                tensors, sizes = self._admit(call)
            except NotCoveredError as error:
                return self._pass_on(call, str(error))
            if (
                self._checks_once
                and len(self._checked_forms) < _SHAPES_KEPT
                and self.entry.signature.is_flat(call)
            ):
                self._checked_forms[form] = sizes
            if self._runs_original and self._original is not None and not self._skips_padding(tensors):
                self._tally.count("optimized_calls")
                return self._original(*args, **kwargs)
            if shows_padding(self.entry, tensors):
                return self._pass_on(call, "it has padding")
            return self._run([*tensors, *self.state.values()], sizes)

    def _pass_on(self, call: Call, reason: str) -> Any:
        for other in self._others:
            try:
                tensors, sizes = other._admit(call)
            except NotCoveredError:
                continue
            return other._run([*tensors, *other.state.values()], sizes)
        if self._others:
            reason = f"none of its {len(self._others) + 1} graphs takes it, and for the first, {reason}"
        return self._fall_back(call, reason)

    def _run(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Any:
        entry = self.entry
        given = [widen(tensor).contiguous() for tensor in inputs]
        try:
            outputs = (self._skipper or self._compute)(given, sizes)
        except (IntarsiaError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # If the input is at fault, this raises what PyTorch would.
            with fp32_products(entry.graph.device):
                outputs = [output.clone() for output in Interpreter(entry.graph)(given, sizes)]
            self._tally.fall_back(f"a backend failed with {summarize(error)}")
        else:
            self._tally.count("optimized_calls")
        if entry.writes:
            for index, value in zip(entry.writes, outputs[len(entry.result_dtypes) :], strict=True):
                inputs[index].copy_(value)
        return self._result_from(outputs)


def join_graphs(entry_points: Mapping[str, BaseEntryPoint]) -> None:
    """Let the first of a whole model's graphs pass on the calls that another one takes."""
    whole = [point for name, point in entry_points.items() if is_whole(name)]
    graphs = [point for point in whole if isinstance(point, EntryPoint)]
    if graphs:
        graphs[0].share_calls_with(graphs[1:])


def _as_the_model_gives(result: torch.Tensor, dtype: torch.dtype, order: Sequence[int]) -> torch.Tensor:
    """Callers rely on the layout too, as when they call `view`."""
    result = result if result.dtype == dtype else result.to(dtype)
    if not order:
        return result.contiguous()
    return result.permute(*order).contiguous().permute(*map(order.index, range(len(order))))
