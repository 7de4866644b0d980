"""Memory for kernels."""

import contextlib
import mmap
import sys

import torch

_HUGE_PAGE = 2 * 2**20
_LINUX_NO_RESERVE = 0x4000
CACHE_LINE = 64


def allocate(nbytes: int) -> torch.Tensor:
    """Zeroed bytes. Large blocks go on huge pages, since a pass over the weights would thrash the TLB."""
    if nbytes < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, round_up(nbytes, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return torch.frombuffer(memory, dtype=torch.uint8)[:nbytes]  # This kernel has no huge pages.
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE :][:nbytes]


def reserve(most_bytes: int, least_bytes: int) -> torch.Tensor:
    """Zeroed bytes that take memory only once they are written: as many as the address space has room for."""
    # Unless it is left out of Linux's accounts, a large one would make a fork fail.
    flags = mmap.MAP_PRIVATE | (_LINUX_NO_RESERVE if sys.platform == "linux" else 0)
    while True:
        try:
            memory = mmap.mmap(-1, max(most_bytes, least_bytes), flags=flags)
            break
        except OSError:
            if most_bytes <= least_bytes:
                raise MemoryError(f"There is no room for {least_bytes:,} bytes") from None
            most_bytes //= 4
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
