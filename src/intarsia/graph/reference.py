"""The model's own answers, laid out like its graph's."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from intarsia.errors import CaptureError, InputError, summarize
from intarsia.graph.assumptions import Settings
from intarsia.graph.copies import borrow, named_tensors, storage_of
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.index_checks import checked_indices
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.reach import preserved
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import CONSTANT_TYPES, flatten, leaves_like
from intarsia.graph.variants import nearby
from intarsia.hardware.accelerators import fp32_products

Tensors = list[torch.Tensor]
# The graph calls the model's own operators, so only the choice among their kernels can differ.
AGREEMENT = 1e-4
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Reference:
    """A model beside its graph. Each answer comes from a fresh copy, so that no call affects the next."""

    model: nn.Module
    entry: Entry
    is_exact: bool = True

    def outputs(self, tensors: Tensors, model: nn.Module | None = None) -> Tensors:
        """All that the graph must give: the results, then each input or buffer that the call wrote."""
        model, signature = borrow(self.model) if model is None else model, self.entry.signature
        inputs = [tensor.clone() for tensor in tensors]
        result = run_model(model, signature, signature.unflatten(inputs), self.is_exact)
        inputs += [attribute(model, name).detach() for name in self.entry.state]
        outputs = (*leaves_like(self.entry.result, result), *(inputs[index] for index in self.entry.writes))
        return [output.clone() for output in outputs]

    def interpret(self, tensors: Tensors, state: Sequence[torch.Tensor] | None = None) -> Tensors:
        inputs = [*tensors, *(self.entry.state.values() if state is None else state)]
        with repeatable(self.entry.graph.device), checked_indices(self.entry.graph.device):
            return Interpreter(self.entry.graph)(inputs, solve_sizes(self.entry.input_types, tensors))

    def matches_graph(self, tensors: Tensors) -> bool:
        try:
            return agree(self.outputs(tensors), self.interpret(tensors))
        except (InputError, CaptureError, RuntimeError, IndexError, ValueError):
            return False

    def confirm_repeatable(self, example: Tensors) -> None:
        """Export misses what a call keeps in Python for the next one, so look at several calls in a row."""
        model, state, attributes = borrow(self.model), list(self.entry.state.values()), []
        different = nearby(example)
        for given in (example, example, different):
            try:
                expected = self.outputs(given, model)
            except InputError:
                if given is different:
                    break  # The model is particular about its inputs.
                raise
            try:
                actual = self.interpret(given, state)
            except (RuntimeError, IndexError, ValueError) as error:
                raise CaptureError(f"its exported graph fails with {summarize(error)}") from error
            if not agree(expected, actual):
                raise CaptureError("its exported graph doesn't give its answers over several calls in a row")
            updates = dict(zip(self.entry.writes, actual[len(self.entry.result_dtypes) :], strict=True))
            state = [updates.get(index, old) for index, old in enumerate(state, len(example))]
            attributes.append(self._attributes(model))
        if changed := [name for name, value in attributes[1].items() if attributes[0].get(name) != value]:
            raise CaptureError(f"each call changes its attribute {changed[0]}, which a graph can't follow")

    def confirm_self_contained(self, example: Tensors) -> None:
        """A submodule's caller may read what the call left in an attribute, or write through a view."""
        model, signature, inputs = borrow(self.model), self.entry.signature, [t.clone() for t in example]
        before = Settings(model, self.entry.state)
        results = leaves_like(self.entry.result, run_model(model, signature, signature.unflatten(inputs)))
        changed = before.difference(Settings(model, self.entry.state))
        with contextlib.suppress(InputError):  # The model is particular about its inputs.
            run_model(model, signature, signature.unflatten(nearby(example)))
        if changed := changed or before.difference(Settings(model, self.entry.state)):
            raise CaptureError(f"a call sets its attribute {changed}")
        written = {index for index in self.entry.writes if index < len(inputs)}
        given = {storage_of(x) for index, x in enumerate(inputs) if x.numel() and index not in written}
        returned = [storage_of(x) for x in {id(result): result for result in results}.values() if x.numel()]
        if not given.isdisjoint(returned) or len(set(returned)) < len(returned):
            raise CaptureError("it returns a view of its input, or of another result")

    def _attributes(self, model: nn.Module) -> dict[str, str]:
        """A summary of all that the model could keep between calls, its parameters and state aside."""
        found = {
            f"{path}.{name}".lstrip("."): _summary(value)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, (*CONSTANT_TYPES, list, dict))
        }
        return found | {
            name: f"{tensor.shape} {tensor.sum().item()}"
            for name, tensor in named_tensors(model).items()
            if not isinstance(tensor, nn.Parameter) and name not in self.entry.state
        }


def _summary(value: Any, depth: int = 4) -> str:
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return str([_summary(item, depth - 1) for item in items])
    return repr(value) if isinstance(value, CONSTANT_TYPES) else type(value).__name__


def try_call(model: nn.Module, signature: Signature, call: Call) -> Any:
    """What the model returns, with neither the model nor the call's tensors changed."""
    # Even a copy shares the globals and closures in which a call may leave something for the next.
    with preserved(copy := borrow(model)):
        return run_model(copy, signature, cloned(call))


def give_the_same(model: nn.Module, signature: Signature, first: Call, second: Call) -> bool:
    """Whether the model takes both calls, and answers them alike."""
    answers: tuple[Tensors, Tensors] = [], []
    try:
        for call, tensors in zip((first, second), answers, strict=True):
            flatten(try_call(model, signature, call), tensors, opaque=True)
    except InputError:
        return False
    return agree(*answers)


def is_filled_with(model: nn.Module, signature: Signature, call: Call, name: str, fill: int) -> bool:
    """Whether leaving out `name` is the same as passing `fill` in the shape of the call's first tensor.

    A model may derive a mask from padding, so ids that often stand for padding are tried too.
    """
    omitted = {key: value for key, value in signature.in_order(call) if key != name}
    key, first = next((key, value) for key, value in omitted.items() if isinstance(value, torch.Tensor))
    padding = getattr(getattr(model, "config", None), "pad_token_id", None)
    probe = first.clone(memory_format=torch.contiguous_format)
    for position, token in zip(range(1, probe.numel()), (0, 1, padding or 2), strict=False):
        probe.view(-1)[-position] = token
    without = omitted | {key: probe}
    return give_the_same(model, signature, without, without | {name: torch.full_like(first, fill)})


def cloned(call: Call) -> Call:
    return tree_map_only(torch.Tensor, torch.clone, call)


def run_model(model: nn.Module, signature: Signature, call: Call, is_exact: bool = True) -> Any:
    args, kwargs = signature.unname(call)
    device = device_of(model, call)
    try:
        with repeatable(device, is_exact), checked_indices(device), warnings.catch_warnings(action="ignore"):
            return model(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"The model itself fails on an input, with {summarize(error)}") from error


def device_of(model: nn.Module, call: Call) -> torch.device:
    """The accelerator that holds its weights or its inputs, or else the CPU."""
    tensors = itertools.chain(itertools.islice(model.parameters(), 1), tree_leaves(call))
    return next((x.device for x in tensors if isinstance(x, torch.Tensor) and not x.is_cpu), _CPU)


@contextlib.contextmanager
def repeatable(device: torch.device = _CPU, is_exact: bool = True) -> Iterator[None]:
    """Draw the same random numbers each time, leaving the user's generators alone. `is_exact` bars TF32."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    forked = torch.random.fork_rng(devices, device_type=device.type) if devices else torch.random.fork_rng([])
    with torch.no_grad(), forked, fp32_products(device) if is_exact else contextlib.nullcontext():
        torch.default_generator.manual_seed(0)
        if devices:
            seeded = torch.Generator(device).manual_seed(0)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
        yield


def attribute(model: nn.Module, path: str) -> torch.Tensor:
    parent, _, name = path.rpartition(".")
    return getattr(model.get_submodule(parent), name)


def agree(expected: Tensors, actual: Tensors, limit: float = AGREEMENT) -> bool:
    """Whether two lists of tensors differ by rounding at most."""
    if [(t.shape, t.dtype) for t in expected] != [(t.shape, t.dtype) for t in actual]:
        return False
    for want, got in zip(expected, actual, strict=True):
        inexact = want.is_floating_point() or want.is_complex()
        scale = float(want.abs().nan_to_num(0, 0, 0).max()) if inexact and want.numel() else 0
        if not torch.allclose(got, want, rtol=0, atol=limit * scale, equal_nan=True):
            return False
    return True
