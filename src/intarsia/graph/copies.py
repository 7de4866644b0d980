"""Copies of the user's model, which itself is never changed."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError, summarize
from intarsia.graph.closures import rebind_functions
from intarsia.graph.fingerprints import address
from intarsia.graph.reach import Reach

HALF = (torch.float16, torch.bfloat16)
_WRITTEN = "_intarsia_written"
Convert = Callable[[torch.Tensor], torch.Tensor]


def snapshot(model: nn.Module, device: torch.device | None = None) -> nn.Module:
    """A copy with weights of its own, which are on this device or where they were."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device or tensor.device, copy=True)

    return copy_model(model, copied, copied)


def borrow(model: nn.Module) -> nn.Module:
    """A copy that shares the parameters, but whose state a call may change."""
    return copy_model(model, lambda tensor: tensor, torch.clone)


def mark_written(model: nn.Module, names: Iterable[str]) -> None:
    """Calls write to these parameters, as merging an adapter does, so no further copy may share them."""
    tensors = named_tensors(model)
    for name in names:
        setattr(tensors[name], _WRITTEN, True)


def is_written(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, _WRITTEN)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Half-precision values as fp32, and anything else as it is."""
    return tensor.float() if tensor.dtype in HALF else tensor


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors exactly when they are tied."""
    return (tensor.device, address(tensor), tensor.dtype, tensor.shape, tensor.stride())


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, under every name that they have."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (module._parameters | module._buffers | vars(module)).items()
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    }


def copy_model(model: nn.Module, parameters: Convert, others: Convert) -> nn.Module:
    """A deep copy whose tensors come from these functions. Tied tensors stay tied."""
    converted: dict[tuple[Any, ...], torch.Tensor] = {}
    memo: dict[int, Any] = {}
    tensors = list(named_tensors(model).values())
    if any(tensor.requires_grad for tensor in tensors):
        # `deepcopy` refuses an output that a hook has kept, with its place in the autograd graph.
        kept = (value for value in Reach(model).values.values() if isinstance(value, torch.Tensor))
        memo = {id(tensor): others(tensor.detach()) for tensor in kept if not tensor.is_leaf}
    buffers = {(storage_of(t), identity(t)) for t in tensors if not isinstance(t, nn.Parameter)}
    views = Counter(storage for storage, _ in buffers)
    for tensor in tensors:
        is_parameter = isinstance(tensor, nn.Parameter)
        if not is_parameter and views[storage_of(tensor)] > 1 and tensor.is_leaf and tensor.dtype not in HALF:
            continue  # `deepcopy` keeps overlapping buffers overlapping.
        if (key := identity(tensor)) not in converted:
            value = (parameters if is_parameter else others)(tensor.detach())
            converted[key] = value.clone() if is_written(tensor) else value
        value = nn.Parameter(converted[key], requires_grad=False) if is_parameter else converted[key]
        if is_written(tensor):
            setattr(value, _WRITTEN, True)
        memo.setdefault(id(tensor), value)
    try:
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"The model can't be copied ({summarize(error)}), and Intarsia works on a copy so that yours "
            "stays as it is. Remove the attribute that can't be copied, or define __deepcopy__."
        ) from error
    rebind_functions(memo)
    return copied
