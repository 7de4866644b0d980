"""The C that binds and runs programs, with the threads that it has in this process."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from intarsia.errors import BackendError
from intarsia.native import toolchain

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_proc_bind")


@functools.cache
def host() -> ctypes.CDLL:
    """There is one for all instruction sets, so that a process has one pool."""
    library = toolchain.host_library()
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.bind_program.argtypes = (pointer, pointer, number, pointer)
    library.run_program.argtypes = (pointer, pointer, pointer, pointer, pointer, pointer, number, pointer)
    library.pytorch_threads.argtypes = (number,)
    library.bind_program.restype = library.run_program.restype = library.pytorch_threads.restype = number
    pytorch = ctypes.CDLL(torch._C.__file__)
    if all(hasattr(pytorch, name) for name in _OPENMP):
        library.use_openmp(*(getattr(pytorch, name) for name in _OPENMP))
    return library


@functools.cache
def openmp_library() -> Path:
    """The runtime that PyTorch has loaded."""
    pytorch = ctypes.CDLL(torch._C.__file__)
    # A `Dl_info` starts with the file's name.
    found = (ctypes.c_char_p * 4)()
    if not hasattr(pytorch, _OPENMP[0]) or not ctypes.CDLL(None).dladdr(getattr(pytorch, _OPENMP[0]), found):
        raise BackendError("this build of PyTorch has no OpenMP, which evolved kernels run on")
    return Path(os.fsdecode(found[0] or b""))


def address(library: ctypes.CDLL, function: str) -> int:
    return ctypes.cast(getattr(library, function), ctypes.c_void_p).value or 0
