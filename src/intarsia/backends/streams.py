"""Running another library's kernels on PyTorch's memory, in order with PyTorch's own."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_ALIGNMENT = 256


class OwnStream:
    """A runtime's scratch memory serves one call at a time, so all its calls go through one stream."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._device, self._lock = torch.get_device_module(device), device, threading.Lock()
        self.stream = self._module.Stream(device)

    @contextlib.contextmanager
    def turn(self, after_last: bool = False) -> Iterator[None]:
        """Work in this block follows the caller's earlier work, and precedes its later work.

        The host doesn't wait, except with `after_last` for the turn before.
        """
        caller = self._module.current_stream(self._device)
        with self._lock:
            if after_last:
                self.stream.synchronize()
            self.stream.wait_stream(caller)
            try:
                with self._module.stream(self.stream):
                    yield
            finally:
                caller.wait_stream(self.stream)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Their kernels load whole vectors, and a view may start anywhere."""
    return tensor.clone() if tensor.storage_offset() * tensor.itemsize % _ALIGNMENT else tensor
