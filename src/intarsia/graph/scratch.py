"""Copies of weights that live in scratch files, and take memory only while they are read."""

import mmap
import tempfile
from typing import IO

import torch

from intarsia import files
from intarsia.errors import IntarsiaError
from intarsia.graph.reach import is_plain_tensor
from intarsia.graph.residence import as_bytes, parts_of, release
from intarsia.hardware.memory import trim

_LEAST_BYTES = 2**16
# Each mapping holds a file descriptor, so tensors share them.
_FILE_BYTES = 2**28
_ALIGNMENT = 64
_BYTES_AT_ONCE = 2**19


class Scratch:
    """A backend that packs its own weights leaves these copies unread. They outlive the `with` block."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._mapping: mmap.mmap | None = None
        self._used = 0
        # One buffer for all conversions: a new one for each would fragment the heap, and never be given back.
        self._buffer = torch.empty(_BYTES_AT_ONCE, dtype=torch.uint8, device="cpu")

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def copy(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or tensor.dtype
        nbytes = tensor.numel() * dtype.itemsize
        if not tensor.is_cpu or nbytes < _LEAST_BYTES:
            return tensor.to(dtype, copy=True)
        try:
            file, mapping = self._room_for(nbytes)
            # Written and not stored through the mapping, where a full disk would end the process.
            file.seek(self._used)
            for part in parts_of(tensor.reshape(-1), _BYTES_AT_ONCE // dtype.itemsize):
                converted = self._buffer[: len(part) * dtype.itemsize]
                converted.view(dtype).copy_(part)
                file.write(converted.numpy().data)
            file.flush()
            release(tensor)
        except OSError as error:
            raise no_room(error) from error
        copy = as_bytes(mapping, self._used, nbytes).view(dtype)
        self._used += nbytes + -nbytes % _ALIGNMENT
        return copy.view(tensor.shape)

    def _room_for(self, nbytes: int) -> tuple[IO[bytes], mmap.mmap]:
        if self._file is None or self._mapping is None or self._used + nbytes > len(self._mapping):
            self.__exit__()
            self._file = tempfile.TemporaryFile(dir=files.cache_folder("scratch"))  # noqa: SIM115
            self._file.truncate(max(nbytes, _FILE_BYTES))
            self._mapping, self._used = mmap.mmap(self._file.fileno(), 0), 0
        return self._file, self._mapping


def move_to_scratch(model: torch.nn.Module) -> None:
    """Those of its weights that are in ordinary memory. The model itself is changed."""
    with Scratch() as scratch:
        for weight in model.parameters():
            if is_plain_tensor(weight) and weight.is_cpu and weight.untyped_storage().resizable():
                weight.data = scratch.copy(weight.data)
    trim()


def no_room(error: OSError) -> IntarsiaError:
    what = f"Can't keep a copy of the weights in {files.cache_root()}"
    return files.disk_error(what, error, " Free some space, or set INTARSIA_CACHE_DIR.")
