"""Decompositions that PyTorch lacks, written in terms of operators that have rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from intarsia.graph.strided import as_views
from intarsia.native.ops.windows import per_axis

aten = torch.ops.aten


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """For the dtypes that have no kernel."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2, dtype=left.dtype)


def _summed_products(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: int = 0) -> Tensor:
    pairs = zip(reversed(before), reversed(after), strict=True)
    return functional.pad(x, [amount for pair in pairs for amount in pair], value=fill)


def _windows(x: Tensor, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """Over the last axes, with the taps as further ones."""
    for count, step, gap in zip(taps, stride, dilation, strict=True):
        x = x.unfold(-len(taps), (count - 1) * gap + 1, step)[..., ::gap]
    return x


def _integer_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if x.is_floating_point():
        return NotImplemented
    rank, taps, filters = x.dim() - 2, weight.shape[2:], weight.unflatten(0, (groups, -1))
    stride, before, dilation, extra = (per_axis(s, rank) for s in (stride, padding, dilation, output_padding))
    after = before
    if transposed:
        # It is an ordinary one, with mirrored filters, over an input that has zeros between its values.
        for axis, step in enumerate(stride, 2):
            spaced = functional.pad(x.unsqueeze(-1), (0, step - 1)).movedim(-1, axis + 1)
            x = spaced.flatten(axis, axis + 1)
        before = [
            (count - 1) * gap - border for count, gap, border in zip(taps, dilation, before, strict=True)
        ]
        after = [border + more - (step - 1) for border, more, step in zip(before, extra, stride, strict=True)]
        filters, stride = filters.transpose(1, 2).flip(list(range(-rank, 0))), [1] * rank
    windows = _windows(_padded(x, before, after), taps, stride, dilation).unflatten(1, (groups, 1, -1))
    pairs = windows * filters.unflatten(2, (-1, *[1] * rank))
    result = pairs.sum([3, *range(-rank, 0)], dtype=x.dtype).flatten(1, 2)
    return result if bias is None else result + bias.view(-1, *[1] * rank)


def _integer_average(rank: int) -> Callable[..., Tensor]:
    def average(
        x: Tensor,
        taps: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        if x.is_floating_point():
            return NotImplemented
        taps, stride, padding = (per_axis(setting, rank) for setting in (taps, stride or taps, padding))
        overhang = []
        for size, count, step, border in zip(x.shape[-rank:], taps, stride, padding, strict=True):
            last = (size + 2 * border - count + (step - 1) * ceil_mode) // step * step
            # A window must start before the padding at the end.
            overhang.append(last - step * (last >= size + border) + count - size - 2 * border)

        def sums(image: Tensor, fill: int) -> Tensor:
            image = _padded(_padded(image, padding, padding, fill), [0] * rank, overhang)
            return _windows(image, taps, stride, [1] * rank).sum(list(range(-rank, 0)))

        counts = divisor or sums(x.new_ones(x.shape[-rank:]), counts_padding)
        return sums(x, 0).div(counts, rounding_mode="trunc")

    return average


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


def _bucketize(x: Tensor | float, boundaries: Tensor, **settings: Any) -> Tensor:
    return _search_sorted(boundaries, x, **settings)


def _bilinear(left: Tensor, weight: Tensor, right: Tensor, *axes: Any) -> Tensor:
    """`_trilinear`, as `nn.Bilinear` calls it."""
    if [list(group) for group in axes[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    halves = left @ weight.transpose(0, 1).flatten(1)
    return (halves.unflatten(1, (weight.shape[0], weight.shape[2])) * right[:, None]).sum(2)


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
    "aten.convolution.default": _integer_convolution,
    **{f"aten.avg_pool{rank}d.default": _integer_average(rank) for rank in (1, 2, 3)},
    "aten._pdist_forward.default": _pairwise_distances,
    "aten.as_strided.default": as_views,
    "aten._trilinear.default": _bilinear,
    "aten.bucketize.Tensor": _bucketize,
    "aten.bucketize.Scalar": _bucketize,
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
