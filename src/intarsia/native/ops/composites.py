"""Decompositions that PyTorch lacks, written in terms of operators that have rules."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """For the dtypes that have no kernel."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2, dtype=left.dtype)


def _summed_products(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


def _pairwise_distances(rows: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(rows.shape[0], rows.shape[0], 1, device=rows.device)
    return aten._cdist_forward(rows, rows, p, None)[first, second]


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def _is_in(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found


def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """The lower of two middle values, or else the first NaN."""
    ordered, positions = x.sort(dim=dim, stable=True)
    size = x.shape[dim] if x.dim() else 1
    gaps = x.isnan().sum(dim, keepdim=True)
    place = torch.where(gaps > 0, size - gaps, (size - 1) // 2)
    found = [part.gather(dim, place) for part in (ordered, positions)]
    return found if keepdim else [part.squeeze(dim) for part in found]


def _median_of_all(x: Tensor) -> Tensor:
    return _median(x.flatten(), 0)[0]


def _search_sorted(
    table: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """By bisection, in as many rounds as the table's length has bits."""
    x = x if isinstance(x, Tensor) else torch.full((), x, device=table.device)
    table = table if sorter is None else table.gather(-1, sorter)
    table, length = table.to(torch.result_type(table, x)), int(table.shape[-1])
    start = torch.zeros_like(x, dtype=torch.int64)
    end = start + length
    for _ in range(length.bit_length()):
        middle = (start + end) >> 1
        inside = middle.clamp(max=length - 1)
        found = table.take(inside) if table.dim() == 1 else table.gather(-1, inside)
        is_past = ~(found > x if right or side == "right" else found >= x) & (start < end)
        start, end = torch.where(is_past, middle + 1, start), torch.where(is_past, end, middle)
    return start.int() if out_int32 else start


def _cosine_window(*weights: float) -> Callable[..., Tensor]:
    def window(length: int, periodic: bool = True, *, dtype: Any = None, **_: Any) -> Tensor:
        steps = torch.arange(length, dtype=dtype or torch.float32, device="cpu")
        angles = steps * (2 * math.pi) / (length if periodic else length - 1)
        terms = (weight * (-1) ** n * (n * angles).cos() for n, weight in enumerate(weights))
        return sum(terms, torch.zeros_like(angles)).masked_fill(torch.full_like(steps, length) == 1, 1)

    return window


COMPOSITES: dict[str, Callable[..., Any]] = {
    "aten.mm.default": _matrix_product,
    "aten.bmm.default": _matrix_product,
    "aten.addbmm.default": _summed_products,
    "aten._pdist_forward.default": _pairwise_distances,
    "aten.put.default": _put,
    "aten.isin.Tensor_Tensor": _is_in,
    "aten.median.dim": _median,
    "aten.median.default": _median_of_all,
    "aten.searchsorted.Tensor": _search_sorted,
    "aten.searchsorted.Scalar": _search_sorted,
    "aten.hamming_window.default": _cosine_window(0.54, 0.46),
    "aten.hamming_window.periodic": _cosine_window(0.54, 0.46),
    "aten.hann_window.default": _cosine_window(0.5, 0.5),
    "aten.hann_window.periodic": _cosine_window(0.5, 0.5),
    "aten.blackman_window.default": _cosine_window(0.42, 0.5, 0.08),
    "aten.blackman_window.periodic": _cosine_window(0.42, 0.5, 0.08),
}
