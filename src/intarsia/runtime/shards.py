"""Tensors in the format of safetensors, whose library holds a shard in memory and maps only whole files."""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from intarsia.graph.residence import parts_of

_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.bool: "BOOL"},
    **{torch.float8_e5m2: "F8_E5M2", torch.float8_e5m2fnuz: "F8_E5M2FNUZ", torch.complex64: "C64"},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")
_BYTES_AT_ONCE = 2**22


class Stored(NamedTuple):
    """A tensor, and the dtype to store it in."""

    tensor: Tensor
    dtype: torch.dtype


def encode(tensors: Mapping[str, Stored]) -> Iterator[bytes | memoryview]:
    # With the widest first, each starts at a multiple of its own width.
    ordered = sorted(tensors.items(), key=lambda pair: (-pair[1].dtype.itemsize, pair[0]))
    header, end = {}, 0
    for key, (tensor, dtype) in ordered:
        start, end = end, end + tensor.numel() * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    yield _LENGTH.pack(len(text)) + text
    for _, (tensor, dtype) in ordered:
        for part in in_parts(tensor):
            plain = torch.empty(part.numel(), dtype=dtype, device="cpu")
            plain.view(part.shape).copy_(part)
            yield plain.view(torch.uint8).numpy().data


def decode(shard: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of these bytes, or copies where they aren't aligned."""
    (length,) = _LENGTH.unpack(shard[: _LENGTH.size].numpy().tobytes())
    header = json.loads(shard.narrow(0, _LENGTH.size, length).numpy().tobytes())
    header.pop("__metadata__", None)
    for key, found in header.items():
        dtype, (start, end) = _DTYPES[found["dtype"]], found["data_offsets"]
        if not 0 <= start <= end:
            raise ValueError(f"the tensor {key} lies outside its shard")
        values = shard[_LENGTH.size + length :].narrow(0, start, end - start)
        if values.data_ptr() % dtype.itemsize or values.storage_offset() % dtype.itemsize:
            values = values.clone()
        yield key, values.view(dtype).view(found["shape"])


def in_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Its values in order, a few megabytes at a time."""
    if tensor.numel():
        rows = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
        yield from parts_of(rows, max(_BYTES_AT_ONCE // rows[0].nbytes, 1))
