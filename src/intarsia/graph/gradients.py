"""The core set's backward operators, as forward ones.

A graph doesn't hold them: some of their kernels trust their indices, and some of their results may be None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    known = [aten.embedding_dense_backward, aten.native_group_norm_backward, aten.native_layer_norm_backward]
    return {
        **get_decompositions(known),
        aten._adaptive_avg_pool2d_backward.default: _adaptive_average,
        aten.avg_pool2d_backward.default: _average,
        aten.convolution_backward.default: _convolution,
        aten.max_pool2d_with_indices_backward.default: _largest,
    }


def _each(setting: Sequence[int], count: int) -> list[int]:
    return list(setting) * (count // len(setting))


def _spread(gradient: Tensor, x: Tensor, windows: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Each gradient is added to all of its window, whose starts and ends are given for both axes."""
    rows, columns = (
        ((starts[:, None] <= (places := torch.arange(size, device=x.device))) & (places < ends[:, None])).to(
            x.dtype
        )
        for (starts, ends), size in zip(windows, x.shape[-2:], strict=True)
    )
    return rows.T @ gradient @ columns


def _areas(windows: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    heights, widths = (ends - starts for starts, ends in windows)
    return heights[:, None] * widths


def _adaptive_average(gradient: Tensor, x: Tensor) -> Tensor:
    windows = []
    for count, size in zip(gradient.shape[-2:], x.shape[-2:], strict=True):
        scaled = torch.arange(count, device=x.device) * size
        windows.append((scaled // count, (scaled + size + count - 1) // count))
    return _spread(gradient / _areas(windows), x, windows)


def _average(
    gradient: Tensor,
    x: Tensor,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    windows, settings = [], (_each(setting, 2) for setting in (taps, stride or taps, padding))
    for count, size, length, step, border in zip(gradient.shape[-2:], x.shape[-2:], *settings, strict=True):
        starts, counted = torch.arange(count, device=x.device) * step - border, border * counts_padding
        windows.append((starts.clamp(min=-counted), (starts + length).clamp(max=size + counted)))
    return _spread(gradient / (divisor or _areas(windows)), x, windows)


def _largest(gradient: Tensor, x: Tensor, *window_and_indices: Any) -> Tensor:
    planes, indices = torch.zeros_like(x).flatten(-2), window_and_indices[-1]
    return planes.scatter_add(-1, indices.flatten(-2), gradient.flatten(-2)).reshape(x.shape)


def _convolution(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank, taps = x.dim() - 2, weight.shape[2:]
    stride, padding, dilation = (_each(setting, rank) for setting in (stride, padding, dilation))
    none = [0] * rank

    def cut_to(result: Tensor, sizes: Sequence[int], starts: Sequence[int]) -> Tensor:
        pairs = zip(result.shape[2:], sizes, starts, strict=True)
        amounts = [(-start, size + start - length) for length, size, start in pairs]
        return functional.pad(result, [amount for pair in reversed(amounts) for amount in pair])

    def of_input() -> Tensor:
        inner, outer = (padding, none) if transposed else (none, padding)
        whole = aten.convolution(
            gradient, weight, None, stride, inner, dilation, not transposed, none, groups
        )
        return cut_to(whole, x.shape[2:], outer)

    def of_weight() -> Tensor:
        """A convolution over the batch, in which stride and dilation trade places."""
        image, filters = (gradient, x) if transposed else (x, gradient)
        image = image.unflatten(1, (groups, -1)).movedim((2, 1), (0, 1)).flatten(1, 2)
        whole = aten.convolution(
            image, filters.transpose(0, 1), None, dilation, padding, stride, False, none, groups
        )
        return cut_to(whole, taps, none).transpose(0, 1)

    def of_bias() -> Tensor:
        return gradient.sum([0, *range(2, gradient.dim())])

    parts = zip((of_input, of_weight, of_bias), wanted, strict=True)
    return tuple(part() if is_wanted else None for part, is_wanted in parts)
