"""Packing matrices as `graph.narrow` describes them."""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional

from intarsia.graph import narrow
from intarsia.graph.scratch import release
from intarsia.native import toolchain
from intarsia.native.host_target import host_target
from intarsia.native.memory import allocate

# Weights are read this many at a time, so that few of the originals are in memory at once.
_CHUNK = 2**19


def empty(experts: int, columns: int, depth: int, bits: int) -> Tensor:
    shape = torch.Size(narrow.packed_shape(experts, columns, depth, bits))
    return allocate(4 * shape.numel()).view(torch.int32).view(shape)


def pack_wide(stack: Tensor, balance: Tensor, bits: int, packed: Tensor | None = None) -> Tensor:
    """[expert, column, depth] in 12 or 16 bits, each weight rounded to the nearest. `packed` holds zeros."""
    experts, columns, depth = stack.shape
    packed = empty(experts, columns, depth, bits) if packed is None else packed
    at_once, inverse = narrow.padded(_CHUNK // depth + 1), 1 / balance
    for expert in range(experts):
        for first in range(0, columns, at_once):
            values = narrow.to_padded_depth(stack[expert, first : first + at_once]) * inverse
            _pack(values, None, bits, packed[expert, first // narrow.STRIP :])
        release(stack)
    return packed


def pack_codes(codes: Tensor, steps: Tensor, bits: int, strips: Tensor) -> None:
    """Codes of [column, padded depth] with steps of [block, column], into one expert's zeroed strips."""
    _pack(codes.float(), functional.pad(steps, (0, -len(codes) % narrow.STRIP)).contiguous(), bits, strips)


def _pack(values: Tensor, steps: Tensor | None, bits: int, strips: Tensor) -> None:
    if missing := -len(values) % narrow.STRIP:
        values = functional.pad(values, (0, 0, 0, missing))
    values = values.contiguous()
    columns, depth = values.shape
    assert strips.shape[0] * narrow.STRIP >= columns
    assert strips.shape[1:] == narrow.packed_shape(1, columns, depth, bits)[2:]
    words = values.data_ptr(), 0 if steps is None else steps.data_ptr(), columns, depth, bits, strips.data_ptr()
    toolchain.generation_library(host_target()).pack_narrow(*map(ctypes.c_int64, words))
