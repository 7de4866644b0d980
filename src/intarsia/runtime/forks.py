"""Keeping compiled code usable in a forked child, which inherits thread pools without their threads."""

import ctypes
import functools
import os
import weakref

import torch

_SOFT_PAUSE = 1
_compiled: "weakref.WeakSet[object]" = weakref.WeakSet()


def survive_forks(compiled: object) -> None:
    _watch_forks()
    _compiled.add(compiled)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_never_free)
    # OpenMP would wait for ever for its lost threads. After a pause, each process starts new ones.
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(pause, _SOFT_PAUSE))


def _never_free() -> None:
    """A runtime that is freed, even at exit, joins the threads that only the parent has."""
    for compiled in _compiled:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
