"""Operators on memory, as plain views. A graph's values have no layout, since any backend may make them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def resized(x: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    """Where it grows, PyTorch leaves the new values unspecified."""
    in_memory = x.permute(_widest_first(x.stride()))
    if not in_memory.is_contiguous():
        return NotImplemented
    return functional.pad(in_memory.view(-1), (0, math.prod(size) - x.numel())).view(size)


def as_views(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """`as_strided`, unless the tensor has gaps or the result reaches the memory beside it."""
    in_memory = x.permute(_widest_first(x.stride()))
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    reach = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if (
        not in_memory.is_contiguous()
        or any(length == 0 for length in size)
        or not 0 <= start <= x.numel() - reach
    ):
        return NotImplemented
    flat = in_memory.view(-1)
    if not all(isinstance(number, int) for number in (*size, *stride)):
        # Export would fix the sizes that `unfold` takes.
        places = x.new_zeros((), dtype=torch.int64).add(start)
        for length, step in zip(size, stride, strict=True):
            places = places[..., None] + torch.arange(length, device=x.device) * step
        return flat[places]
    windows, order = flat.narrow(0, start, reach), _widest_first(stride)
    # Each axis steps over windows that are just long enough for the axes after it.
    for axis in order:
        reach = reach - (size[axis] - 1) * stride[axis]
        windows = windows.unfold(-1, reach, stride[axis]) if stride[axis] != 0 else windows.unsqueeze(-2)
    return windows.squeeze(-1).permute([order.index(axis) for axis in range(len(order))]).expand(size)


def _widest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: strides[axis], reverse=True)
