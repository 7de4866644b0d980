"""A half matrix that acts as its fp32 copy, of which products and lookups make only a few rows at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from intarsia.graph import operators
from intarsia.graph.copies import HALF, widen
from intarsia.graph.onednn import times_transposed
from intarsia.graph.residence import parts_of, release

_CHUNK = 2**21
_LEAST_VALUES = 2**14
# An expanded matrix would be widened once for each of its repeats.
_VIEWS = (operators.VIEWS | {"aten.detach", "aten.view"}) - operators.aten("broadcast_to expand expand_as")
_aten = torch.ops.aten


def lazily_widened(tensor: Tensor) -> Tensor:
    """As `widen`."""
    is_large = tensor.dtype in HALF and tensor.is_cpu and tensor.dim() > 1 and tensor.numel() >= _LEAST_VALUES
    return _Lazy(tensor.detach()) if is_large else widen(tensor)


def computed(value: Any) -> Any:
    """A plain tensor in the place of a lazy one."""
    if not isinstance(value, _Lazy):
        return value
    wide = value.stored.float()
    release(value.stored)
    return wide


def linear(rows: Tensor, matrix: Tensor) -> Tensor:
    """In fp32, with a matrix of [column, depth] in any dtype."""
    result, at_once = rows.new_empty(len(rows), len(matrix)), max(_CHUNK // matrix.shape[1], 1)
    pairs = zip(parts_of(matrix, at_once), result.split(at_once, 1), strict=True)
    for part, columns in pairs if len(rows) else ():
        columns.copy_(times_transposed(rows, part.float()))
    return result


class _Lazy(Tensor):
    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "_Lazy":
        lazy = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            stored.stride(),
            stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        lazy.stored = stored
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        match args:
            case _Lazy(stored=stored), *rest if _is_view(func):
                return tree_map_only(Tensor, _Lazy, func(stored, *rest, **kwargs))
            case _Lazy(stored=table), *rest if func is _aten.embedding.default:
                found = func(table, *rest, **kwargs).float()
                release(table)
                return found
            case rows, _Lazy(stored=matrix) if func is _aten.mm.default and _is_fp32(rows):
                return linear(computed(rows), matrix.T)
            case bias, rows, _Lazy(stored=matrix) if (
                func is _aten.addmm.default and _is_fp32(rows) and not kwargs
            ):
                return linear(computed(rows), matrix.T).add_(computed(bias))
            case rows, _Lazy(stored=stack), ends if _is_by_expert(func, rows, stack) and not kwargs:
                *groups, rest = computed(rows).tensor_split(ends.tolist())
                found = [linear(*pair) for pair in zip(groups, stack.mT, strict=True)]
                return torch.cat([*found, rest.new_zeros(len(rest), stack.shape[2])])
        args, kwargs = tree_map_only(_Lazy, computed, (args, kwargs))
        return func(*args, **kwargs)


def _is_view(func: Any) -> bool:
    return str(func.overloadpacket) in _VIEWS and func is not _aten.view.dtype


def _is_fp32(rows: Tensor) -> bool:
    return rows.dtype == torch.float32


def _is_by_expert(func: Any, rows: Any, stack: Tensor) -> bool:
    return func is _aten._grouped_mm.default and _is_fp32(rows) and (rows.dim(), stack.dim()) == (2, 3)
