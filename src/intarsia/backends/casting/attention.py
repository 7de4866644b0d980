"""Attention with a mask, in the forms that the fused kernels take."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_SWALLOWING = -(2.0**27)
_MASKING_KERNELS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)


def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **options: Any) -> Tensor:
    """A mask that is broadcast along the keys would get the unfused kernels."""
    dense = attn_mask if attn_mask.stride(-1) == 1 else attn_mask.contiguous()
    return torch.ops.aten.scaled_dot_product_attention.default(query, key, value, dense, **options)


def attend_in_half(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    clears_rows: bool,
    closed_below: float,
    **options: Any,
) -> Tensor:
    """A row with no key to attend to gives zeros, as in fp32: by the kernel, or else by `clears_rows`."""
    if attn_mask.is_floating_point():
        top = attn_mask.amax(-1, keepdim=True)
        is_open = ~(top <= closed_below)
        # In fp32 a mask this low swallows the scores, so such a row attends evenly.
        query = torch.where(top > _SWALLOWING, query, 0)
        bias = torch.where(is_open, attn_mask - top, -torch.inf)
    else:
        is_open, bias = attn_mask.any(-1, keepdim=True), torch.where(attn_mask, 0, -torch.inf)
    result = attend(query, key, value, bias.to(query.dtype), **options)
    if not clears_rows:
        return result
    cleared = torch.where(is_open, result, 0)
    # In the order that the next layer reads, which saves a pass.
    return cleared.transpose(1, 2).contiguous().transpose(1, 2) if cleared.dim() == 4 else cleared


@functools.cache
def closed_below(device: torch.device) -> float:
    """Up to this, a mask hides a key from the device's fp32 kernel. CUDA's scales it by log2(e), to -inf."""
    lowest = torch.finfo(torch.float32).min
    x, mask = (torch.full((1, 1, 64, 64), fill, dtype=torch.float32, device=device) for fill in (1, lowest))
    return -math.inf if attend(x, x, x, mask).any() else lowest * math.log(2)


@functools.cache
def gives_zeros(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether each of the device's kernels gives zeros for a row with no key to attend to."""
    x, closed = (torch.full((1, 1, 64, 64), fill, dtype=dtype, device=device) for fill in (1, -torch.inf))
    closed[..., 1:, :] = 0
    if device.type != "cuda":
        return not attend(x, x, x, closed)[..., 0, :].any()
    arguments = torch.backends.cuda.SDPAParams(x, x, x, closed, 0.0, False, False)
    usable = (
        torch.backends.cuda.can_use_cudnn_attention(arguments),
        torch.backends.cuda.can_use_efficient_attention(arguments),
        True,
    )
    for kernel, can_use in zip(_MASKING_KERNELS, usable, strict=True):
        with sdpa_kernel(kernel):
            if can_use and attend(x, x, x, closed)[..., 0, :].any():
                return False
    return True
