"""The weights file: tensors' bytes, each from the start of a cache line. The library knows their places."""

import ctypes
import hashlib
import mmap
from typing import BinaryIO

import numpy as np
import torch

from intarsia.graph.residence import release
from intarsia.native import toolchain
from intarsia.native.memory import CACHE_LINE
from intarsia.native.targets import TARGETS
from intarsia.standalone.project import package_text

# Linux caches a file in blocks as large as its writes, and a lookup of one row maps a whole block.
_WRITE_BYTES = 2**20


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    reaches = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(reaches) if tensor.numel() else 0


class WeightsFile:
    """Equal bytes are stored once, so graphs and instruction sets share whatever they can."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[bytes, int] = {}

    def add(self, tensor: torch.Tensor, is_read_whole: bool = False) -> int:
        """Where its first element lies. Its strides hold there too."""
        memory = tensor.detach().as_strided([span_of(tensor)], [1]).view(torch.uint8).numpy().data
        if (key := hashlib.sha256(memory).digest()) not in self._places:
            self._places[key] = self._file.tell()
            step = max(len(memory) if is_read_whole else 0, _WRITE_BYTES)
            for start in range(0, len(memory), step):
                self._file.write(memory[start : start + step])
            self._file.write(bytes(-len(memory) % CACHE_LINE))
        release(tensor)
        return self._places[key]

    def finish(self) -> tuple[int, int]:
        """The file's size and its checksum."""
        # An empty file can't be mapped.
        self._file.write(bytes(0 if self._file.tell() else CACHE_LINE))
        self._file.flush()
        checksum = toolchain.build(package_text("c/checksum.c"), TARGETS["portable"]).file_checksum
        checksum.argtypes, checksum.restype = (ctypes.c_void_p, ctypes.c_uint64), ctypes.c_uint64
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return len(mapped), checksum(np.frombuffer(mapped, np.uint8).ctypes.data, len(mapped))
