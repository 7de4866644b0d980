"""Weights that a checkpoint lacks, for which transformers makes up random values."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from intarsia.errors import InputError
from intarsia.hf.models import sharing_weights

_SHOWN = 3


def never_loaded(model: Any) -> list[str]:
    """The `missing_keys` of a model that another library loaded. transformers marks each tensor it reads."""
    optional = model._keys_to_ignore_on_load_missing or ()
    return [
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not getattr(tensor, "_is_hf_initialized", False) and not any(re.search(p, name) for p in optional)
    ]


def remove_missing(
    model: Any, missing: Iterable[str], source: str, call: Callable[[Any], object], needs_pooler: bool = False
) -> None:
    """Take out the made-up weights, or refuse the model if it needs one. `call` runs a copy of the model."""
    state = model.state_dict(keep_vars=True)
    # Buffers of integers are positions and counters, which the model fills in by rule.
    lacking = sorted(name for name in missing if name in state and state[name].is_floating_point())
    if (
        any(name.startswith("pooler.") for name in lacking)
        and not needs_pooler
        and _has_optional_pooler(model)
    ):
        model.pooler = None
        lacking = [name for name in lacking if not name.startswith("pooler.")]
    if needed := _needed(model, {name: state[name] for name in lacking}, call):
        more = f" and {len(needed) - _SHOWN} more" if len(needed) > _SHOWN else ""
        raise InputError(
            f"{source} has no weights for {', '.join(needed[:_SHOWN])}{more}, so this {type(model).__name__} "
            "would answer at random. Save the whole model again, or correct `architectures` in config.json."
        )
    for name in lacking:
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, None)


def _has_optional_pooler(model: Any) -> bool:
    return "add_pooling_layer" in inspect.signature(type(model).__init__).parameters


def _needed(model: Any, weights: Mapping[str, torch.Tensor], call: Callable[[Any], object]) -> list[str]:
    """Those that a call reads, or that it can't rule out."""
    # Which experts run depends on the input.
    if not weights or any("expert" in name for name in weights):
        return list(weights)
    trial = sharing_weights(model)
    try:
        with torch.no_grad(), _Reads() as reads:
            call(trial)
    except Exception:
        return list(weights)
    return [
        name for name, weight in weights.items() if weight.untyped_storage().data_ptr() in reads.addresses
    ]


class _Reads(TorchDispatchMode):
    """Notes where the tensors lie that operators take."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        self.addresses.update(x.untyped_storage().data_ptr() for x in tensors if x.layout == torch.strided)
        return func(*args, **(kwargs or {}))
