"""The threads that read, update and write the optimizer's state, a piece each."""

import contextlib
import ctypes
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from intarsia.finetune.storage import allocate
from intarsia.hardware.devices import cpu
from intarsia.training.tensors import PIECE

T = TypeVar("T")
BUFFERS_EACH = 3


def count_movers() -> int:
    """Enough to keep a disk's queue filled, and memory's bandwidth used."""
    return min(max(cpu().cores or 1, 4), 12)


class Movers:
    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._pool = helper_threads(count_movers(), "mover")
        self._buffers: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        for _ in range(count_movers()):
            self._buffers.put(allocate(BUFFERS_EACH * PIECE).view(BUFFERS_EACH, PIECE))

    def map(self, work: Callable[[int, int, torch.Tensor], T], size: int) -> list[T]:
        """`work` gets a piece's start and count, and buffers of its own. It must not use the device."""

        def run(start: int) -> T:
            buffers = self._buffers.get()
            try:
                return work(start, min(PIECE, size - start), buffers)
            finally:
                self._buffers.put(buffers)

        futures = [self._pool.submit(run, start) for start in range(0, size, PIECE)]
        wait(futures)
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Device work beside the compute stream, which has ended when the block does."""
        with self._streams.stream(self._streams.Stream(self._device)):
            yield
            self.mark().synchronize()

    def stage(self, values: torch.Tensor, pinned: torch.Tensor | None, target: torch.Tensor) -> torch.Tensor:
        """Start a copy to the device. The cast comes first, which halves what crosses the bus."""
        if pinned is None or not values.is_cpu:
            return target.copy_(values)

        def cast(start: int, count: int, _: torch.Tensor) -> None:
            pinned[start : start + count].copy_(values[start : start + count])

        self.map(cast, len(values))
        return target.copy_(pinned, non_blocking=True)

    def mark(self) -> Any:
        """An event after all that this thread has asked of the device."""
        event = self._streams.Event()
        event.record(self._streams.current_stream(self._device))
        return event

    def close(self) -> None:
        self._pool.shutdown()


def helper_threads(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, f"intarsia-{name}", initializer=_work_alone)


def _work_alone() -> None:
    """Each thread would start an OpenMP team of its own. `torch.set_num_threads` would affect all."""
    # PyTorch sets a thread's count on its first use, which must not come later.
    torch.get_num_threads()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
