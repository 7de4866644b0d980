"""How much memory this process takes, and how much is left. These read Linux's figures."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def peak_bytes() -> int | None:
    """This process's largest resident size since `reset_peak`."""
    return _kilobytes("/proc/self/status", "VmHWM")


def resident_bytes() -> int | None:
    return _kilobytes("/proc/self/status", "VmRSS")


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def trim() -> None:
    """Return freed memory to the system, which glibc would otherwise keep."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def keeping_the_heap() -> Iterator[None]:
    """Stop glibc from returning memory that a loop is about to fault in again, page by page.

    Its thresholds can't be read, so they end at the values to which it raises them by itself.
    """
    configure = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    configure(_MMAP_THRESHOLD, 2**25)
    configure(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        configure(_TRIM_THRESHOLD, 2**26)


def available_bytes() -> int | None:
    """Within the machine, and within the container's limit."""
    available = _kilobytes("/proc/meminfo", "MemAvailable")
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = int(Path("/sys/fs/cgroup/memory.stat").read_text().split()[1])
        return min(limit - used, available or limit)
    return available


def free_bytes(device: "torch.device") -> int | None:
    """What other processes leave of the device. None if it doesn't say."""
    if device.type == "cpu":
        return available_bytes()
    import torch

    try:
        return torch.accelerator.get_memory_info(device)[0]
    except NotImplementedError:
        return None


def die_first_if_memory_runs_out() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _kilobytes(path: str, key: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"{key}:\s*(\d+) kB", Path(path).read_text()):
            return 1024 * int(match[1])
    return None
