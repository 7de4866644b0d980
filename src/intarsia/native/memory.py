"""Memory for kernels."""

import mmap

import torch

_HUGE_PAGE = 2 * 2**20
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


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
