"""Flat fp32 arrays that lie in memory or on disk, behind one pair of calls."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from intarsia import files
from intarsia.errors import InputError
from intarsia.training.tensors import as_bytes, forget

PAGE = 1024
"""In elements. Direct I/O moves whole pages."""
LINE = 16
"""Matrix kernels want rows that start on a cache line."""


def aligned(count: int, to: int = PAGE) -> int:
    return -(-count // to) * to


def allocate(count: int, pinned: bool = False) -> torch.Tensor:
    """Zeros that start on a page, take memory only once written, and give it back when freed."""
    if pinned:
        block = torch.zeros(count + PAGE, pin_memory=True)
        return block[-block.data_ptr() // 4 % PAGE :][:count]
    pages = mmap.mmap(-1, 4 * max(count, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)[:count]


def stored_at(flat: torch.Tensor, offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return flat[offset:].view(dtype)[: shape.numel()].view(shape)


class InMemory:
    """`read` gives values in place, and `room` is where to prepare some, so that none is copied twice."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values

    def read(self, start: int, count: int, buffer: torch.Tensor) -> torch.Tensor:
        return self._values[start : start + count]

    room = read

    def write(self, start: int, values: torch.Tensor) -> None:
        if values.data_ptr() != (place := self._values[start : start + len(values)]).data_ptr():
            place.copy_(values)


class OnDisk:
    """The same, through `buffer`."""

    def __init__(self, file: "_File", offset: int) -> None:
        self._file, self._offset = file, offset

    def read(self, start: int, count: int, buffer: torch.Tensor) -> torch.Tensor:
        self._file.move(buffer[:count], self._offset + start, writes=False)
        return buffer[:count]

    def room(self, start: int, count: int, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[:count]

    def write(self, start: int, values: torch.Tensor) -> None:
        self._file.move(values, self._offset + start, writes=True)


Array = InMemory | OnDisk


class Disk:
    """A folder for scratch files. They have no names, so even a kill leaves none behind.

    So they need only the folder's file system, and not the folder itself.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.existing = files.nearest_existing(folder)
        with self.failing(), tempfile.TemporaryFile(dir=self.existing) as file:
            self.is_direct = _go_direct(file.fileno())

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.existing).free

    @property
    def is_memory(self) -> bool:
        with contextlib.suppress(OSError):
            device = self.existing.stat().st_dev
            number = f"{os.major(device)}:{os.minor(device)}"
            mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
            kinds = {mount[mount.index("-") + 1] for mount in mounts if mount[2] == number}
            return bool(kinds & {"tmpfs", "ramfs"})
        return False

    def arrays(self, sizes: Sequence[int]) -> list[Array]:
        """Zeros, whose space is claimed now, so that the disk can't fill up under them."""
        with self.failing():
            file = _File(self, sum(sizes))
        return [OnDisk(file, sum(sizes[:index])) for index in range(len(sizes))]

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOTDIR:
                raise InputError(f"Can't offload to {self.folder}: it is not a folder.") from error
            raise files.disk_error(
                f"Can't offload to {self.folder}", error, " Choose another folder."
            ) from error


class _File:
    def __init__(self, disk: Disk, count: int) -> None:
        self._disk = disk
        file = tempfile.TemporaryFile(dir=disk.existing, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, 4 * max(count, PAGE))
        file.truncate(4 * max(count, PAGE))
        if disk.is_direct:
            _set_direct(self._descriptor)

    def move(self, values: torch.Tensor, start: int, writes: bool) -> None:
        left, offset = as_bytes(values), 4 * start
        with self._disk.failing():
            while left:
                if not (moved := (os.pwritev if writes else os.preadv)(self._descriptor, [left], offset)):
                    raise OSError(errno.EIO, "a scratch file was cut short")
                left, offset = left[moved:], offset + moved
            if not self._disk.is_direct:
                # This also starts the write-back of dirty pages, which a later call can then drop.
                forget(self._descriptor)


def _set_direct(descriptor: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)


def _go_direct(descriptor: int) -> bool:
    try:
        _set_direct(descriptor)
        os.pwritev(descriptor, [as_bytes(allocate(PAGE))], 0)
    except (AttributeError, OSError):
        return False
    return True
