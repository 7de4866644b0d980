"""A strict stand-in for a GPU, which PyTorch knows as the accelerator `standin:0`.

Any process with this package's folder on PYTHONPATH gets it on importing torch, unless it has a real
accelerator. CONTRIBUTING.md says what it refuses. Its speed means nothing.
"""

import ctypes
from dataclasses import dataclass

NAME = "standin"
_library = None


@dataclass(frozen=True)
class Counts:
    """`synchronizations` are the host's waits: those asked for, `.item()`, blocking copies and the like."""

    to_device: int
    to_host: int
    bytes_to_device: int
    bytes_to_host: int
    synchronizations: int
    kernels: int

    def __sub__(self, earlier):
        return Counts(**{name: count - getattr(earlier, name) for name, count in vars(self).items()})


def enable():
    global _library
    import torch

    # `is_available` would start CUDA, which no fork of this process could then use.
    if _library is None and not torch.accelerator.device_count():
        from stand_in import backend

        _library = backend.register()


def is_active():
    return _library is not None


def counts():
    """Since the last reset. Subtract an earlier result to get what happened in between."""
    return Counts(*_library.counts()[: len(Counts.__dataclass_fields__)])


def limit_memory(free_bytes):
    """Leaves this much beyond what is now allocated. Asking for more raises torch.OutOfMemoryError."""
    _library.limit_memory(ctypes.c_int64(free_bytes))


def is_dead():
    """Whether an index out of range or a failed assertion has ended the device, as it would on CUDA."""
    return _library.is_dead()


def reset():
    """Revives the device, ends its work, lifts the limit and zeroes the counts. Each test starts so."""
    _library.reset()
