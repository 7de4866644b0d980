"""A half model that computes in fp32. On an accelerator, or if asked, each weight stays half until read."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from intarsia.graph.copies import HALF, copy_model, identity, is_written, widen
from intarsia.graph.ir import Graph, with_names
from intarsia.graph.lazy_fp32 import lazily_widened
from intarsia.graph.residence import release_weights
from intarsia.graph.scratch import Scratch

_stays_half = ContextVar("weights stay half", default=False)
_widened: ContextVar[MutableMapping[object, torch.Tensor]] = ContextVar("widened weights")


@contextlib.contextmanager
def staying_half() -> Iterator[None]:
    """For captures on the CPU whose matrices will be rounded, and so are never needed whole in fp32."""
    token = _stays_half.set(True)
    try:
        yield
    finally:
        _stays_half.reset(token)


@contextlib.contextmanager
def widening_once() -> Iterator[None]:
    """Graphs that are folded in this block share their widened weights. No weight may change during it."""
    token = _widened.set(weakref.WeakValueDictionary())
    try:
        yield
    finally:
        _widened.reset(token)


def widened_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those on the CPU go to scratch files, since a backend will pack them."""
    known, found = _widened.get({}), {}
    with Scratch() as scratch:
        for name, half in weights.items():
            if (wide := known.get(identity(half))) is None:
                wide = known[identity(half)] = scratch.copy(half, torch.float32)
                # While it lives, no other weight can have its address.
                vars(wide)["_intarsia_half"] = half
            found[name] = wide
    return found


def is_staying_half(model: nn.Module) -> bool:
    """Whether `widened` made this model, or a part of it, in such a block."""
    hooked = (module for module in model.modules() if _start_widening in module._forward_pre_hooks.values())
    return any(weight.is_cpu for module in hooked for weight in module.parameters())


def widened(model: nn.Module) -> nn.Module:
    narrow = [weight for weight in model.parameters() if weight.dtype in HALF]
    on_cpu = any(weight.is_cpu for weight in narrow)
    if is_staying_half(model):
        return copy_model(model, lambda weight: weight, widen)
    # A write would go to the widened copy, and be lost.
    if not narrow or (on_cpu and not _stays_half.get()) or any(map(is_written, narrow)):
        return copy_model(model, widen, widen)
    release_weights(model)
    wide = copy_model(model, lambda weight: weight, widen)
    wide.register_forward_pre_hook(_start_widening, prepend=True)
    wide.register_forward_hook(_stop_widening, always_call=True)
    return wide


def absorb_widening(graph: Graph) -> Graph:
    """A weight that is only ever widened gets the type fp32, and keeps its own storage."""
    types, renamed = dict(graph.types), dict[str, str]()
    for name, weight in graph.weights.items():
        readers = graph.readers.get(name, ())
        is_widened = all(node.kind == "aten._to_copy" and node["dtype"] == torch.float32 for node in readers)
        if weight.dtype in HALF and is_widened and name not in graph.outputs:
            types[name] = replace(types[name], dtype=torch.float32)
            renamed |= {node.outputs[0]: name for node in readers}

    if not renamed:
        return graph

    def rename(name: str) -> str:
        return renamed.get(name, name)

    kept = (node for node in graph.nodes if renamed.keys().isdisjoint(node.outputs))
    return replace(
        graph,
        nodes=tuple(replace(node, arguments=with_names(node.arguments, rename)) for node in kept),
        outputs=tuple(map(rename, graph.outputs)),
        types={name: kind for name, kind in types.items() if name not in renamed},
    )


class _Widening(TorchFunctionMode):
    """Even a parameter's `dtype` is then fp32, so the model's code takes the paths of a widened model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        convert = widen if torch.compiler.is_exporting() else lazily_widened
        args, kwargs = tree_map_only(nn.Parameter, convert, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _start_widening(*_: object) -> None:
    _Widening().__enter__()


def _stop_widening(*_: object) -> None:
    _Widening().__exit__(None, None, None)
