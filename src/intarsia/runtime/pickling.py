"""What an optimized module's pickle holds: its artifact, and for a model in parts, the model's code."""

import copy
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from intarsia import files
from intarsia.files.leftovers import scratch_folder
from intarsia.graph.closures import rebind_functions
from intarsia.graph.copies import named_tensors
from intarsia.hardware import find_devices


class Deferred:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def artifact_bytes(save: Callable[[Path], None]) -> bytes:
    with scratch_folder(files.cache_folder("scratch")) as folder:
        save(path := folder / "pickled.intarsia")
        return path.read_bytes()


def without_weights(model: nn.Module) -> nn.Module:
    """A copy to pickle. It comes back with blank tensors, which share memory as the model's do."""
    storages: dict[object, Deferred] = {}
    memo: dict[int, Any] = {}
    for tensor in named_tensors(model).values():
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.element_size()
        whole = Deferred(_blank, count, tensor.dtype, str(tensor.device))
        whole = storages.setdefault((storage.data_ptr(), count, tensor.dtype), whole)
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        memo[id(tensor)] = Deferred(_view, whole, place, isinstance(tensor, nn.Parameter))
    copied = copy.deepcopy(model, memo)
    rebind_functions(memo)
    return copied


def restore(artifact: bytes, model: nn.Module | None) -> Any:
    """Pickles name this function. Loading lies in a layer above the module that they are made of."""
    return pkgutil.resolve_name("intarsia.api.pickles:unpickle")(artifact, model)


def _blank(count: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    is_here = device == "cpu" or any(found.name == device for found in find_devices())
    return torch.empty(count, dtype=dtype, device=device if is_here else "cpu")


def _view(whole: torch.Tensor, place: tuple[Any, ...], is_parameter: bool) -> torch.Tensor:
    tensor = whole.as_strided(*place)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
