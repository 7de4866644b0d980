"""Finding and ending all that this process has started, even what has left its session. For Linux."""

import contextlib
import ctypes
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from intarsia import processes

# The last word on the command line of a process that serves others too. It is spared, with its offspring.
SHARED = "intarsia-adapter"
_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def reap() -> dict[int, int]:
    """The exit status of each child that has ended, adopted or not. No `Process` learns of it."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def stop_all(grace_s: float) -> None:
    deadline, asked = time.monotonic() + grace_s, set[int]()
    while left := _with_offspring({os.getpid()}, _children()) - {os.getpid()}:
        is_overdue = time.monotonic() > deadline
        for pid in left if is_overdue else left - asked:
            with contextlib.suppress(PermissionError):
                processes.stop(pid, is_overdue)
        asked |= left
        time.sleep(0.01)
        reap()


def with_variable(name: str, value: str) -> set[int]:
    """The other processes that have inherited this in their environment, as far as this user may see."""
    mark, found = f"{name}={value}".encode(), set()
    for pid in _all():
        with contextlib.suppress(OSError):
            if mark in _read(pid, "environ").split(b"\0"):
                found.add(pid)
    return found - _with_offspring(set(filter(_is_shared, found)), _children()) - {os.getpid()}


def _with_offspring(parents: set[int], children: dict[int, list[int]]) -> set[int]:
    found = list(parents)
    for pid in found:
        found.extend(child for child in children.pop(pid, ()) if not _is_shared(child))
    return set(found)


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in _all():
        with contextlib.suppress(OSError, IndexError):
            children[int(_read(pid, "stat").rpartition(b")")[2].split()[1])].append(pid)
    return children


def _is_shared(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _read(pid, "cmdline").endswith(f"\0{SHARED}\0".encode())
    return False


def _all() -> Iterator[int]:
    return (int(process.name) for process in Path("/proc").glob("[0-9]*"))


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
