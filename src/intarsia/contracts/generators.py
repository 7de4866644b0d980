"""The seeded inputs that a contract's protocol can ask for."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from intarsia.contracts.operations import Operand, Operation

Shape = tuple[int, ...]
# From a shape, a dtype, a source of randomness and the sample's number, to values in float64 or int64.
Fill = Callable[[Shape, torch.dtype, torch.Generator, int], Tensor]
BENCHMARK_SHAPE = (4, 64)


def _normal(shape: Shape, dtype: torch.dtype, random: torch.Generator, sample: int) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64, generator=random)
    return torch.randint(1, 10, shape, generator=random)


def _integers(low: int, high: int, step: float = 1) -> Fill:
    return lambda shape, dtype, random, sample: torch.randint(low, high + 1, shape, generator=random) * step


def _scaled(scale: float, offset: float = 0) -> Fill:
    return lambda shape, dtype, random, sample: _normal(shape, torch.float64, random, sample) * scale + offset


def _subnormal(shape: Shape, dtype: torch.dtype, random: torch.Generator, sample: int) -> Tensor:
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps if dtype.is_floating_point else 1
    return torch.randint(1000, 100_000, shape, generator=random).double() * smallest


def _wide(shape: Shape, dtype: torch.dtype, random: torch.Generator, sample: int) -> Tensor:
    """5e9 and 3e9 first, then values that need more bits than fp64 has."""
    if sample == 0:
        count = math.prod(shape)
        return torch.tensor([5_000_000_000, 3_000_000_000]).repeat(count)[:count].view(shape)
    return torch.randint(-(2**55), 2**55, shape, generator=random)


def _extreme(shape: Shape, dtype: torch.dtype, random: torch.Generator, sample: int) -> Tensor:
    limits = torch.iinfo(torch.int64 if dtype.is_floating_point else dtype)
    inward = torch.randint(1, 9, shape, generator=random)
    return limits.max - inward if sample % 2 == 0 else limits.min + inward


def _planted(value: float) -> Fill:
    """Ordinary values with one special. It starts at the end of the first row, and moves with the sample."""

    def fill(shape: Shape, dtype: torch.dtype, random: torch.Generator, sample: int) -> Tensor:
        values = (_normal(shape, torch.float64, random, sample) * 8).round() / 4 + 0.125
        values.view(-1)[(shape[-1] - 1 + sample * (shape[-1] // 2)) % values.numel()] = value
        return values

    return fill


FILLS: Mapping[str, Fill] = {
    "normal": _normal,
    "positive": lambda shape, dtype, random, _: 1 + torch.rand(shape, dtype=torch.float64, generator=random),
    # Small integers, whose sums and products need no rounding in any order.
    "exact": _integers(0, 7),
    "signed": _integers(-99, 99),
    "halves": _integers(-9, 9, 0.5),
    "large": _scaled(300),
    "offset": _scaled(1, 1e4),
    "subnormal": _subnormal,
    "wide": _wide,
    "extreme": _extreme,
    "nan": _planted(math.nan),
    "inf": _planted(math.inf),
    "negative_inf": _planted(-math.inf),
}
_SPECIAL = ("nan", "inf", "negative_inf", "subnormal")
# These change the mask or the indices, and leave the data ordinary.
_BAD_INDICES: Mapping[str, Callable[[int], int]] = {
    "index_past_end": lambda size: size,
    "index_negative": lambda size: -1,
    "index_far": lambda size: 2**32,
}
GENERATORS = (*FILLS, "masked_row", *_BAD_INDICES)


def generate(
    operation: Operation, dtype: torch.dtype, generator: str, shape: tuple[int, int], sample: int
) -> list[Tensor]:
    """The operation's inputs. A special value goes into one operand at a time."""
    random, inputs = torch.Generator().manual_seed(sample), []
    data = [index for index, operand in enumerate(operation.operands) if operand.role == "data"]
    for index, operand in enumerate(operation.operands):
        size = operand_shape(operand, shape)
        if operand.role == "data":
            turn, chosen = divmod(sample, len(data)) if generator in _SPECIAL else (sample, data.index(index))
            fill = FILLS.get(generator, _normal) if index == data[chosen] else _normal
            inputs.append(fill(size, dtype, random, turn).to(dtype))
        elif operand.role == "index":
            inputs.append(torch.randint(0, shape[1], size, generator=random))
            if generator in _BAD_INDICES:
                inputs[-1].view(-1)[-1] = _BAD_INDICES[generator](shape[1])
        elif operand.role == "mask":
            inputs.append(torch.rand(size, generator=random) < 0.7)
            inputs[-1][..., 0] = True
            inputs[-1][..., -1, :] &= generator != "masked_row"
        elif operand.role == "divisor":
            has_negatives = generator == "signed" and dtype.is_signed
            signs = 1 - 2 * torch.randint(0, 2 if has_negatives else 1, size, generator=random)
            inputs.append((torch.randint(2, 9, size, generator=random) * signs).to(dtype))
        else:
            inputs.append(constant(operand, dtype, shape))
    return inputs


def constant(operand: Operand, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
    """Weights are compiled in, so they depend on the shape alone. Eighths keep exact inputs exact."""
    random, size = torch.Generator().manual_seed(1), operand_shape(operand, shape)
    signs = 1 - 2 * torch.randint(0, 2, size, generator=random)
    return (torch.randint(1, 9, size, generator=random) * signs / 8).to(dtype)


def operand_shape(operand: Operand, shape: tuple[int, int]) -> Shape:
    rows, n = shape
    return tuple({"rows": rows, "n": n}[size] if isinstance(size, str) else size for size in operand.shape)
