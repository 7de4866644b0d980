"""Rounding and packing matrices as `graph.narrow` describes them."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from intarsia.graph import narrow
from intarsia.graph.residence import parts_of
from intarsia.native import toolchain
from intarsia.native.host_target import host_target
from intarsia.native.memory import allocate, round_up

# Weights are read this many at a time, so that few of the originals are in memory at once.
_CHUNK = 2**20


class Feedback(NamedTuple):
    """For a run of whole blocks of channels, how later weights make up for the error of each earlier one.

    The row of `shares` for a channel has 1 at its own place. What is left of its error then `costs` so much.
    """

    shares: Tensor
    costs: Tensor


def in_one_block(shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Zeroed matrices, side by side on huge pages, for a step to stream through."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    parts = allocate(4 * sum(sizes)).view(torch.int32).split(sizes) if sizes else ()
    return [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]


def pack_nearest(stack: Tensor, balance: Tensor, bits: int, packed: Tensor) -> None:
    """[expert, column, depth] in 12 or 16 bits. `packed` starts as zeros."""
    for values, strips in _chunks(stack, balance, bits, packed):
        _call("pack_narrow", values, 0, *values.shape, bits, strips)


def pack_with_feedback(
    stack: Tensor, balance: Tensor, bits: int, feedback: Sequence[Feedback], packed: Tensor
) -> None:
    """The same in up to 8 bits. This is GPTQ (arXiv 2210.17323)."""
    sizes = narrow.block_sizes(stack.shape[2])
    for values, strips in _chunks(stack, balance, bits, packed):
        channels = narrow.rotated(values).T.contiguous()
        codes, steps = torch.empty_like(channels), channels.new_empty(len(sizes), len(values))
        blocks, start = iter(enumerate(sizes)), 0
        for shares, costs in feedback:
            run, run_codes, done = channels[start : start + len(costs)], codes[start:], 0
            while done < len(costs):
                block, size = next(blocks)
                own, later = slice(done, done + size), slice(done + size, None)
                within = shares[own, own].T.contiguous()
                _call(
                    "round_block",
                    run[own],
                    len(values),
                    size,
                    within,
                    costs[own],
                    bits,
                    run_codes[own],
                    steps[block],
                )
                run[later].addmm_(shares[own, later].T, run[own], alpha=-1)
                done += size
            start += len(costs)
        _call("pack_narrow", codes.T.contiguous(), steps, *values.shape, bits, strips)


def _chunks(stack: Tensor, balance: Tensor, bits: int, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Whole strips of balanced weights in fp32, and where they go."""
    experts, columns, depth = stack.shape
    if packed.shape != narrow.packed_shape(stack.shape, bits) or balance.dtype != torch.float32:
        raise ValueError(f"a matrix of the shape {list(stack.shape)} doesn't match its narrow weights")
    at_once, inverse = narrow.padded(_CHUNK // depth + 1), 1 / balance
    # One for all the chunks, since a new one for each would fragment the heap.
    buffer = inverse.new_zeros(min(at_once, narrow.padded(columns)), narrow.padded(depth))
    for expert in range(experts):
        for first, part in zip(range(0, columns, at_once), parts_of(stack[expert], at_once), strict=True):
            values = buffer[: round_up(len(part), narrow.STRIP)]
            values[: len(part), :depth], values[len(part) :] = part, 0
            yield values.mul_(inverse), packed[expert, first // narrow.STRIP :]


def _call(function: str, *arguments: Tensor | int) -> None:
    assert all(x.is_contiguous() and x.itemsize == 4 for x in arguments if isinstance(x, Tensor))
    words = (ctypes.c_int64(x.data_ptr() if isinstance(x, Tensor) else x) for x in arguments)
    getattr(toolchain.generation_library(host_target()), function)(*words)
