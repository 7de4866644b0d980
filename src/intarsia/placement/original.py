"""The user's own model object, which every working copy and every plan must agree with."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from intarsia.errors import InputError, summarize
from intarsia.graph.copies import HALF, borrow, mark_written, named_tensors
from intarsia.graph.reach import Reach, is_plain_tensor, preserved
from intarsia.graph.reference import AGREEMENT, Tensors, agree, cloned, run_model
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import Tree, flatten
from intarsia.graph.variants import nearby, opposite
from intarsia.placement.conventions import Conventions
from intarsia.placement.job import Job
from intarsia.placement.verification.evidence import spread

_MOST_SAMPLES = 2
# Where weights lie in memory can decide which kernel rounds them.
_HALF_AGREEMENT = 5e-2
# Their state can't be put back, so a run uses up a copy.
_CONSUMABLE = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, Iterator)

Answer = tuple[Tensors, Tree]


@contextlib.contextmanager
def working_copy(job: Job, make: Callable[[nn.Module], nn.Module]) -> Iterator[nn.Module]:
    """A copy that gives the model's answers. The block's end undoes what its hooks did to the model."""
    with preserved(job.model, runs_root=False):
        model = make(job.model)
        model.eval()
        calls = [job.calls[0], *spread(job.calls[1:], _MOST_SAMPLES)]
        confirm_copy(job.model, model, calls, job.conventions)
        yield model


def confirm_copy(
    original: nn.Module, model: nn.Module, calls: Sequence[Call], conventions: Conventions
) -> None:
    """Raises `InputError` unless the two answer alike, on these calls and on some that are made up."""
    is_half = any(tensor.dtype in HALF for tensor in named_tensors(model).values())
    limit = _HALF_AGREEMENT if is_half else AGREEMENT
    for index, call in enumerate([*calls, made_up(calls[0], nearby), made_up(calls[0], opposite)]):
        written: set[str] = set()
        try:
            expected, _ = answer(original, call, conventions, written)
        except InputError:
            if index == 0:
                raise
            continue
        finally:
            mark_written(model, written)
        try:
            actual, _ = answer(borrow(model), call, conventions, as_optimized=True)
        except InputError as error:
            raise _unfaithful(f"fails with {summarize(error.__cause__ or error)}") from error
        if agree(expected, actual, limit):
            continue
        # A model that differs from itself is refused later, with that as the reason.
        if agree(expected, answer(original, call, conventions)[0], limit):
            raise _unfaithful("gives other answers")


def answer(
    model: nn.Module,
    call: Call,
    conventions: Conventions,
    written: set[str] | None = None,
    as_optimized: bool = False,
) -> Answer:
    """The tensors that the model returns, leaving no trace. `written` gets the weights that it wrote to."""
    signature, weights, tensors = Signature.of(model), named_tensors(model), Tensors()
    in_inference = any(tensor.is_inference() for tensor in weights.values())
    with preserved((model, call)) as reach, _Journal(list(reach.values.values())) as journal, _spared(reach):
        model.eval()
        conventions.prepare(model)
        try:
            with torch.inference_mode(in_inference):
                result = run_model(_Around(model) if as_optimized else model, signature, cloned(call))
            tree = flatten(result, tensors, opaque=True)
            return [tensor.detach().clone() for tensor in tensors], tree
        finally:
            if written is not None:
                written.update(name for name, tensor in weights.items() if id(tensor) in journal.written)


@contextlib.contextmanager
def _spared(reach: Reach) -> Iterator[None]:
    """Copies stand in for the generators and iterators that the model's code names."""
    swapped, reached, written = [], set(map(id, reach.values.values())), reach.written()
    for holder in reach.dicts:
        for key, value in list(holder.items()):
            if isinstance(value, _CONSUMABLE) and id(value) in reached and written.may_use_up(key, value):
                # A generator function's can't be copied, nor a `DataLoader`'s, each with an error of its own.
                with contextlib.suppress(Exception):
                    holder[key] = stand_in = copy.deepcopy(value)
                    swapped.append((holder, key, value, stand_in))
    try:
        yield
    finally:
        for holder, key, value, stand_in in swapped:
            if holder.get(key) is stand_in:
                holder[key] = value


def made_up(call: Call, vary: Callable[[Tensors], Tensors]) -> Call:
    """The call with other values in its tensors, wherever they are."""
    tensors: Tensors = []
    flatten(call, tensors, opaque=True)
    distinct = {id(tensor): tensor for tensor in tensors}
    varied = vary([tensor.detach() for tensor in distinct.values()])
    memo = dict(zip(distinct, varied, strict=True))
    return _pytree.tree_map(
        lambda leaf: copy.deepcopy(leaf, memo) if _is_dataclass(leaf) else memo.get(id(leaf), leaf), call
    )


def _is_dataclass(value: Any) -> bool:
    return hasattr(value, "__dataclass_fields__") and not isinstance(value, type)


def _unfaithful(symptom: str) -> InputError:
    return InputError(
        f"Intarsia works on a copy of the model, but the copy {symptom}. The usual cause is a hook or a "
        "patched forward that finds the model through a global variable, or a global hook that changes "
        "results. Let such code use `self`, its `module` argument or a closure, and register hooks on the "
        "modules themselves."
    )


class _Around(nn.Module):
    """An optimized module is one more module around the model, and global hooks run on it too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class _Journal(TorchDispatchMode):
    """Undoes writes to the parameters among `values`. Each is saved just before the first write."""

    supports_higher_order_operators = True

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self.written: set[int] = set()
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._unwritten: dict[torch.UntypedStorage, list[int]] = {}
        for value in values:
            if isinstance(value, nn.Parameter) and is_plain_tensor(value):
                self._unwritten.setdefault(value.untyped_storage(), []).append(id(value))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            arguments = func._schema.arguments
            given = dict(zip((argument.name for argument in arguments), args, strict=False)) | (kwargs or {})
            targets = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
            for tensor in filter(is_plain_tensor, _pytree.tree_leaves(targets)):
                if parameters := self._unwritten.pop(storage := tensor.untyped_storage(), None):
                    self.written.update(parameters)
                    self._saved.append((storage, storage.clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, saved in self._saved:
            storage.copy_(saved)
