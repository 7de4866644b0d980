"""Checking indices on the host, for inputs that are only being tried out.

On a GPU an index out of range is a device-side assert, after which the process can't use that GPU again.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_A_DIMENSION = (
    "gather index_add index_copy index_reduce index_select scatter scatter_add scatter_reduce"
)


def checked_indices(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Within this block, what would stop the device raises, as it does on a CPU."""
    return contextlib.nullcontext() if device.type == "cpu" else _IndexChecks()


class _IndexChecks(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and func.namespace == "aten":
            names = (argument.name for argument in func._schema.arguments)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            kind = func.overloadpacket.__name__.strip("_")
            if kind == "assert_async" and not given["self"]:
                raise RuntimeError(given.get("assert_msg", "An assertion about a tensor failed"))
            for index, low, size in _indices(kind, given):
                if index.numel() and not low <= int(index.min()) <= int(index.max()) < size:
                    raise IndexError(f"an index of {kind} is out of range for a size of {size}")
        return func(*args, **(kwargs or {}))


def _indices(kind: str, given: Mapping[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with its lowest value and the size that it must stay under."""
    if kind.startswith("embedding") and "weight" in given:
        yield given["indices"], 0, len(given["weight"])
    elif kind in _ALONG_A_DIMENSION.split() and isinstance(given["dim"], int):
        yield given["index"], 0, (given["self"].shape or (1,))[given["dim"]]
    elif kind in ("take", "put"):
        yield given["index"], -given["self"].numel(), given["self"].numel()
    elif kind in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = given["self"].shape[min(1, given["self"].dim() - 1)]
        yield given["target"][given["target"] != given["ignore_index"]], 0, classes
    elif kind in ("index", "unsafe_index", "index_put", "index_put_impl"):
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -given["self"].shape[axis], given["self"].shape[axis]
            axis += index.dim() if is_mask else 1
