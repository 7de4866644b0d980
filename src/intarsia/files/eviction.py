"""Keeping the cache under its size limit, while other processes use it."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from intarsia.errors import InputError
from intarsia.units import parse_bytes

WORK_KINDS = ("evolved", "predictors")
"""These belong in the data folder, and are in a cache only until they have been moved."""
_DEFAULT_LIMIT = "5GiB"
# Scratch is named otherwise, and so are the files of whoever shares the folder.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?")
_BLOCK = 4096
# The cache is measured each time this share of its limit has been written.
_SLACK = 1 / 16
# Whoever is handed an entry's path has this long to open it.
_OPENING_S = 60


class _Entry(NamedTuple):
    used_ns: int
    size: int
    path: Path


def size_limit() -> int:
    given = os.environ.get("INTARSIA_CACHE_SIZE") or _DEFAULT_LIMIT
    if (limit := parse_bytes(given)) is None:
        raise InputError(f"INTARSIA_CACHE_SIZE is {given!r}, and must be a size such as 5GiB or 500MB.")
    return limit


def room() -> float:
    """What the entries are trimmed to."""
    return size_limit() * (1 - _SLACK)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def count_write(path: Path) -> None:
    """Count a new entry against the limit, and evict others if it is time to."""
    limit, root = size_limit(), path.parents[1]
    # It has a byte for each block written. Appending is atomic, so all processes share it without a lock.
    tally = root / f"written-{limit}"
    with contextlib.suppress(OSError):
        is_first = not tally.exists()
        with tally.open("ab") as file:
            file.write(bytes(size_of(path) // _BLOCK))
        if is_first or tally.stat().st_size * _BLOCK > limit * _SLACK:
            tally.write_bytes(b"")
            _trim(root, room())


def seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def locked(path: Path, waits: bool = True) -> contextlib.AbstractContextManager[object]:
    import filelock  # It is slow to import, and a warm cache needs no lock.

    return filelock.FileLock(lock_of(path), blocking=waits)


def _trim(root: Path, limit: float) -> None:
    entries = []
    for path in root.glob("*/*"):
        if path.parent.name not in WORK_KINDS and path.suffix != ".lock" and _ENTRY.fullmatch(path.name):
            with contextlib.suppress(OSError):
                entries.append(_Entry(path.stat().st_mtime_ns, size_of(path), path))
    excess = sum(entry.size for entry in entries) - limit
    for entry in sorted(entries):
        if excess <= 0:
            break
        # A lock's timeout is an OSError too.
        with contextlib.suppress(OSError):
            if _evict(entry):
                excess -= entry.size


def _evict(entry: _Entry) -> bool:
    path, seal, lock = entry.path, seal_of(entry.path), lock_of(entry.path)
    if not lock.exists() and not seal.exists() and path.is_file():
        path.unlink()
        return True
    if time.time_ns() - entry.used_ns < _OPENING_S * 10**9:
        return False
    with locked(path, waits=False):
        # A reader marks the entry and then reads its seal. In the opposite order, one of us sees the other.
        seal.unlink(missing_ok=True)
        if path.stat().st_mtime_ns != entry.used_ns:
            return False
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
        lock.unlink(missing_ok=True)
    return True


def size_of(path: Path) -> int:
    """In whole blocks, with its seal."""
    parts = path.rglob("*") if path.is_dir() else filter(Path.exists, (path, seal_of(path)))
    return sum(-(-part.stat().st_size // _BLOCK) * _BLOCK for part in parts)
