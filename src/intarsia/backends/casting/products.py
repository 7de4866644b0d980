"""Products on tensor cores that take and give fp32. A weight has a row for each output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FP16_PEAK = 2.0**14
_PEAKS = {torch.int8: 127, torch.float8_e4m3fn: torch.finfo(torch.float8_e4m3fn).max}
# CUDA's product of integers needs more rows than this.
_FEW_ROWS = 16
_TINY = 1e-30
_ALIGNMENT = 8
_BF16_BITS = -(1 << 16)


def aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """With rows of zeros added. The quickest kernels can't write an odd width, such as a vocabulary's."""
    return functional.pad(weight.to(dtype), (0, 0, 0, -len(weight) % _ALIGNMENT)).contiguous()


def into_fp32(
    x: Tensor, weight: Tensor, width: int, bias: Tensor | None, scale: Tensor | float = 1.0
) -> Tensor:
    """Half operands, whose sums are never rounded and so can't overflow."""
    result = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
    result = result.reshape(*x.shape[:-1], len(weight))
    if width != len(weight):
        result = result[..., :width]
    if isinstance(scale, Tensor) or scale != 1:
        result = result * scale
    return result if bias is None else result + bias


def in_scaled_fp16(x: Tensor, weight: Tensor, width: int, bias: Tensor | None, scale: float) -> Tensor:
    """For rows of any size: each is brought into fp16's range, on the device."""
    steps = _peaks(x) / _FP16_PEAK
    return into_fp32((x / steps).half(), weight, width, bias, steps * scale)


def three_parts_of(weight: Tensor) -> Tensor:
    high = weight.bfloat16()
    return aligned(torch.cat([high, high, (weight.float() - high).bfloat16()], 1), torch.bfloat16)


def in_three_parts(x: Tensor, weight: Tensor, width: int, bias: Tensor | None) -> Tensor:
    """With each operand as a sum of two bf16, three of the four products give 16 bits and fp32's range."""
    return into_fp32(torch.cat([part.bfloat16() for part in _split(x)], -1), weight, width, bias)


def thrice(function: Callable[..., Tensor], first: str, second: str, /, **arguments: Any) -> Tensor:
    """The same for any bilinear function. The parts stay fp32, which TF32 multiplies."""
    high, low, finite = _split(arguments[first])
    other_high, other_low, other_finite = _split(arguments[second])
    unbiased = dict(arguments)
    if "bias" in arguments:
        unbiased["bias"] = None
    elif "self" in arguments and first != "self":
        unbiased["beta"] = 0
    return (
        function(**unbiased | {first: low, second: other_finite})
        + function(**unbiased | {first: finite, second: other_low})
        + function(**arguments | {first: high, second: other_high})
    )


def rounded_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows in int8 or fp8, and each one's scale. That of a row which isn't finite isn't either."""
    steps = x.float().abs().amax(-1, keepdim=True).clamp_min(_TINY) / _PEAKS[dtype]
    return ((x / steps).round() if dtype == torch.int8 else x / steps).to(dtype), steps


def in_8_bits(x: Tensor, weight: Tensor, weight_steps: Tensor, bias: Tensor | None) -> Tensor:
    """Its result is bf16."""
    rows, steps = rounded_rows(x.reshape(-1, x.shape[-1]), weight.dtype)
    if weight.dtype == torch.int8:
        sums = torch._int_mm(functional.pad(rows, (0, 0, 0, _FEW_ROWS)), weight.T)[:-_FEW_ROWS]
        result = (sums * steps * weight_steps.T).bfloat16()
    else:
        result = torch._scaled_mm(rows, weight.T, steps, weight_steps.T, out_dtype=torch.bfloat16)
    result = result.reshape(*x.shape[:-1], len(weight))
    return result if bias is None else result + bias


def _peaks(x: Tensor) -> Tensor:
    """Of the finite values, so that an infinity stays one."""
    return x.abs().nan_to_num(0, 0).amax(-1, keepdim=True).clamp_min(_TINY)


def _split(x: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The leading 8 bits, the rest, and the leading bits again with 0 for what is not finite.

    By masking, since a compiler may drop a cast that another undoes.
    """
    high, is_finite = (x.view(torch.int32) & _BF16_BITS).view(torch.float32), x.isfinite()
    return high, torch.where(is_finite, x - high, 0), torch.where(is_finite, high, 0)
