"""Narrow weights: matrices in 4 to 16 bits, in one layout that files and all processors' kernels share.

A matrix is int32 of the shape [expert, strip, row, 32 columns], with its columns and its depth padded to
multiples of 64. The depth is cut into blocks of at most 256. Each block is a row of fp32 steps, and then its
words. Inputs are multiplied by a `balance` for each channel, and the weights have been divided by that.

- Up to 8 bits, inputs and weights are rotated by Hadamard's matrix, 64 channels at a time. A weight is its
  code, less half the largest code, times the step. Of each eight words of four codes, the first `bits` are
  stored, and the others are spread over those bytes' spare top bits.
- 12 bits are a bf16 without the top four bits of its exponent, times the step, which is a power of two. So
  they hold a bf16 weight exactly, unless it is under 2^-15 of its block's largest. Every fourth pair is
  spread over the spare bits of the three before it. The step's low half is a bf16 that scales them to int16.
- 16 bits are pairs of integers, times the step.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

STRIP, ROTATED, BLOCK = 32, 64, 256
LINEAR = "intarsia.narrow_linear"


class Width(NamedTuple):
    """The bits of a product's weights, and the fewest that its inputs are rounded to."""

    weight_bits: int
    input_bits: int

    def __str__(self) -> str:
        return f"w{self.weight_bits}a{self.input_bits}"

    @property
    def rotates(self) -> bool:
        return self.weight_bits <= 8


WIDTHS = (
    *(Width(weight_bits, input_bits) for weight_bits in range(4, 9) for input_bits in (8, 16)),
    *(Width(12, 16), Width(12, 32), Width(16, 16)),
)


def padded(size: int) -> int:
    return -(-size // ROTATED) * ROTATED


def block_sizes(depth: int) -> list[int]:
    turns = padded(depth) // ROTATED
    size = -(-turns // -(-turns * ROTATED // BLOCK)) * ROTATED
    return [min(size, padded(depth) - start) for start in range(0, padded(depth), size)]


def packed_shape(stack: Sequence[int], bits: int) -> tuple[int, int, int, int]:
    experts, columns, depth = stack
    return experts, padded(columns) // STRIP, len(block_sizes(depth)) + padded(depth) * bits // 32, STRIP


def to_padded_depth(x: Tensor) -> Tensor:
    return x if x.shape[-1] % ROTATED == 0 else functional.pad(x, (0, padded(x.shape[-1]) - x.shape[-1]))


def rotated(x: Tensor) -> Tensor:
    """Along the last dimension. It is its own inverse."""
    return (x.unflatten(-1, (-1, ROTATED)) @ _hadamard().to(x)).flatten(-2)


@functools.cache
def _hadamard() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    return functools.reduce(torch.kron, [pair] * 6) / 8


def unpacked(weights: Tensor, depth: int, bits: int) -> Tensor:
    """[expert, column, depth], both padded, and still balanced and rotated."""
    sizes, blocks = block_sizes(depth), []
    rows = weights.mT.flatten(1, 2).split([1 + size * bits // 32 for size in sizes], -1)
    for block in rows:
        steps, words = block[..., :1].contiguous(), block[..., 1:].contiguous()
        if bits == 12:
            steps, values = steps & -65536, _twelve_bits(words)
        else:
            values = words.view(torch.int16) if bits == 16 else _codes(words, bits) - (2**bits - 1) / 2
        blocks.append(values * steps.view(torch.float32))
    return torch.cat(blocks, -1)


def _codes(words: Tensor, bits: int) -> Tensor:
    stored = words.view(torch.uint8).unflatten(-1, (-1, bits, 4)).int()
    shifts = (8 - bits) * torch.arange(bits, device=words.device)[:, None]
    spilled = ((stored >> bits) << shifts).sum(-2, dtype=torch.int32)
    rows = [*stored.unbind(-2), *(spilled >> row * bits for row in range(8 - bits))]
    return (torch.stack(rows, -2) & (2**bits - 1)).flatten(-3)


def _twelve_bits(words: Tensor) -> Tensor:
    stored = words.view(torch.int16).unflatten(-1, (-1, 3, 2)).int().unbind(-2)
    first, second, third = (half >> 11 & 15 for half in stored)
    fourth = first << 7 | second << 3 | third & 7 | third >> 3 << 15
    return ((torch.stack([*stored, fourth], -2) & 0x87FF | 0x3800) << 16).view(torch.float32).flatten(-3)


def _linear(
    x: Tensor,
    weights: Tensor,
    balance: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    columns: int,
    weight_bits: int,
    input_bits: int,
) -> Tensor:
    """For where `native` doesn't run. It leaves the inputs in fp32."""
    stack = unpacked(weights, x.shape[-1], weight_bits)[:, :columns]
    x = to_padded_depth(x) * balance
    x = rotated(x) if Width(weight_bits, input_bits).rotates else x
    if ends is None:
        return functional.linear(x, stack[0], bias)
    *groups, rest = x.tensor_split(ends.tolist())
    return torch.cat([*map(functional.linear, groups, stack), x.new_zeros(len(rest), columns)])


torch.library.define(
    "intarsia::narrow_linear",
    "(Tensor input, Tensor weights, Tensor balance, Tensor? bias, Tensor? ends, int columns, "
    "int weight_bits, int input_bits) -> Tensor",
)
torch.library.impl("intarsia::narrow_linear", "default", _linear)
