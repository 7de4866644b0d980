"""Finding the processes of a leased command. An adapter that it started is not one: servers share it."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

LEASE_VARIABLE = "INTARSIA_LEASE_ID"
ADAPTER_ARGUMENT = "intarsia-adapter"


def descendants() -> set[int]:
    return _with_offspring({os.getpid()}, _children()) - {os.getpid()}


def started_under(lease_id: str) -> set[int]:
    """Those that still have the lease in their environment, as far as this user may see."""
    mark, found = f"{LEASE_VARIABLE}={lease_id}".encode(), set()
    for pid in _all():
        with contextlib.suppress(OSError):
            if mark in _read(pid, "environ").split(b"\0"):
                found.add(pid)
    return found - _with_offspring(set(filter(_is_adapter, found)), _children()) - {os.getpid()}


def _with_offspring(parents: set[int], children: dict[int, list[int]]) -> set[int]:
    found = list(parents)
    for pid in found:
        found.extend(child for child in children.pop(pid, ()) if not _is_adapter(child))
    return set(found)


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in _all():
        with contextlib.suppress(OSError, IndexError):
            children[int(_read(pid, "stat").rpartition(b")")[2].split()[1])].append(pid)
    return children


def _is_adapter(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _read(pid, "cmdline").endswith(f"\0{ADAPTER_ARGUMENT}\0".encode())
    return False


def _all() -> Iterator[int]:
    return (int(process.name) for process in Path("/proc").glob("[0-9]*"))


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
