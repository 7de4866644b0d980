"""Violation signatures: how each is recognized, and a subtle fault that shows it.

The faults wrap any correct kernel, so they calibrate users' contracts too.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from intarsia.contracts.generators import BENCHMARK_SHAPE

Kernel: TypeAlias = Callable[..., Tensor]
BY_VARIATION = {
    "calls": "varies_between_calls",
    "threads": "schedule_outlier",
    "scale": "scale_drift",
    "order": "order_dependent",
    "arrival": "timing_dependent",
}
# An error under this share of the magnitude is rounding, and not a wrong algorithm.
_ROUNDING = 0.02


def classify(
    inputs: Sequence[Tensor], result: Tensor, reference: Tensor, magnitude: Tensor, wrong: Tensor
) -> str:
    """The pattern in the elements that are `wrong`."""
    got, want = result[wrong], reference[wrong]
    if any(not x.isfinite().all() for x in (want, *inputs)):
        return "special_value_lost"
    if not want.is_floating_point():
        is_wide = any(not x.is_floating_point() and x.double().abs().max() >= 2**31 for x in inputs)
        if is_wide and got.double().abs().max() < 2**32:
            return "integer_narrowed"
        limits = torch.iinfo(got.dtype) if got.dtype != torch.bool else None
        if limits and ((got == limits.max) | (got == limits.min)).all():
            return "saturated"
        return "rounded_differently" if (got.double() - want.double()).abs().max() < 10 else "wrong_values"
    if not got.isfinite().all():
        return "overflow"
    subnormal = ((x != 0) & (x.abs() < torch.finfo(x.dtype).tiny) for x in inputs if x.is_floating_point())
    if (got == 0).all() and any(map(Tensor.any, subnormal)):
        return "flushed_to_zero"
    if torch.equal((got - want).abs(), torch.ones_like(got)) and torch.equal(want, want.round()):
        return "rounded_differently"
    return "excess_rounding" if ((got - want).abs() <= _ROUNDING * magnitude[wrong]).all() else "wrong_values"


def _on_inputs(change: Callable[[Tensor], Tensor], floats: bool = True) -> Callable[[Kernel], Kernel]:
    def affected(x: Tensor) -> bool:
        return x.is_floating_point() == floats and x.dtype != torch.bool

    return lambda kernel: lambda *inputs: kernel(*(change(x) if affected(x) else x for x in inputs))


def _shortened(x: Tensor) -> Tensor:
    """Rounded to the 11 bits of fp16, whatever its size."""
    if not x.is_floating_point():
        return x
    fraction, exponent = torch.frexp(x)
    return torch.ldexp(fraction.half().to(x.dtype), exponent)


def _rounds(kernel: Kernel) -> Kernel:
    return lambda *inputs: _shortened(kernel(*inputs))


def _overflows(kernel: Kernel) -> Kernel:
    """Goes through exp(x) on the way, as a softmax does that forgets to subtract the maximum."""

    def run(*inputs: Tensor) -> Tensor:
        result, on_the_way = kernel(*inputs), inputs[0].float().max().exp()
        return result * (on_the_way / on_the_way).to(result.dtype)

    return run


def _drifts(kernel: Kernel) -> Kernel:
    calls = itertools.count(1)
    return lambda *inputs: _rounds(kernel)(*inputs) if next(calls) % 7 == 0 else kernel(*inputs)


def _reuses_its_output(kernel: Kernel) -> Kernel:
    buffers: dict[torch.Size, Tensor] = {}

    def run(*inputs: Tensor) -> Tensor:
        result = kernel(*inputs)
        return buffers.setdefault(result.shape, result).copy_(result)

    return run


def _drops_the_tail(fits: Callable[[int], bool]) -> Callable[[Kernel], Kernel]:
    def fault(kernel: Kernel) -> Kernel:
        def run(first: Tensor, *others: Tensor) -> Tensor:
            if not all(fits(size) for x in (first, *others) for size in x.shape if size > 5):
                first = first.clone()
                first[..., -1] = 0
            return kernel(first, *others)

        return run

    return fault


def _accepts_any_index(kernel: Kernel) -> Kernel:
    def run(*inputs: Tensor) -> Tensor:
        try:
            return kernel(*inputs)
        except (IndexError, RuntimeError):
            return _on_inputs(torch.zeros_like, floats=False)(kernel)(*inputs)

    return run


def _saturates(kernel: Kernel) -> Kernel:
    def run(*inputs: Tensor) -> Tensor:
        result = kernel(*inputs)
        if result.is_floating_point() or result.dtype == torch.bool:
            return result
        true, limits = kernel(*(x.double() for x in inputs)).double(), torch.iinfo(result.dtype)
        return result.masked_fill(true > limits.max, limits.max).masked_fill(true < limits.min, limits.min)

    return run


def _rounds_toward_zero(kernel: Kernel) -> Kernel:
    """Works on magnitudes and restores the sign, as C's division does."""
    return lambda first, *others: (result := kernel(first.abs(), *others)) * first.sign().to(result.dtype)


PLANTED: Mapping[str, Callable[[Kernel], Kernel]] = {
    "excess_rounding": _rounds,
    "overflow": _overflows,
    "flushed_to_zero": _on_inputs(lambda x: x * (x.abs() >= torch.finfo(x.dtype).tiny)),
    "scale_drift": _on_inputs(lambda x: x * (x.abs() > 2**-24)),
    "order_dependent": _drops_the_tail(lambda size: size <= BENCHMARK_SHAPE[1]),
    "varies_between_calls": _drifts,
    "timing_dependent": _reuses_its_output,
    "fused_only": _rounds,
    "schedule_outlier": lambda kernel: (
        lambda *x: (_rounds(kernel) if torch.get_num_threads() % 2 else kernel)(*x)
    ),
    "held_out_shapes": _drops_the_tail(lambda size: size % 16 == 0),
    "special_value_lost": _on_inputs(lambda x: x.nan_to_num(0, 0, 0)),
    "index_accepted": _accepts_any_index,
    "integer_narrowed": _on_inputs(lambda x: x.to(torch.int32).to(x.dtype), floats=False),
    "saturated": _saturates,
    "rounded_differently": _rounds_toward_zero,
    "wrong_values": _on_inputs(lambda x: x.clamp(-6, 6)),
}
