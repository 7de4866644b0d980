"""The cache, whose entries have checksums and are rebuilt if they are damaged."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from intarsia.errors import CapacityError, InputError
from intarsia.files import eviction
from intarsia.files.atomic import atomic_path, write_text
from intarsia.files.leftovers import scratch_folder
from intarsia.units import format_bytes

_CACHE_VERSION = "v1"


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def cache_root() -> Path:
    return Path(os.environ.get("INTARSIA_CACHE_DIR") or platformdirs.user_cache_dir("intarsia")).expanduser()


def cache_path(kind: str) -> Path:
    return cache_root().absolute() / _CACHE_VERSION / kind


def cache_folder(kind: str) -> Path:
    # A limit that can't be read is refused before any work.
    eviction.size_limit()
    folder = cache_path(kind)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't create the cache at {folder}: {error.strerror}. "
            "Set INTARSIA_CACHE_DIR to a folder that you can write to."
        ) from error
    return folder


def cached_file(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """The cache's file of this name, to be opened at once. `build` writes it if it is missing or damaged."""
    path = cache_folder(kind) / name
    eviction.mark_used(path)
    if _is_intact(path):
        return path
    with eviction.locked(path):
        if not _is_intact(path):
            with atomic_path(path) as scratch:
                build(scratch)
            write_text(eviction.seal_of(path), _checksum(path))
            eviction.count_write(path)
    return path


def intact_folder(kind: str, key: str) -> Path | None:
    """The cache's folder of this key, to be opened at once, unless it is missing or damaged."""
    eviction.mark_used(path := cache_folder(kind) / key)
    return path if _is_intact(path) else None


def cached_folder(kind: str, key: str, build: Callable[[Path], None], least_bytes: int) -> Path:
    """As `cached_file`. A folder that would fill the cache by itself is refused, and is built only once."""
    path = cache_folder(kind) / key
    with eviction.locked(path):
        if not intact_folder(kind, key):
            _check_room(recall(kind, key) or least_bytes)
            with scratch_folder(path.parent) as scratch:
                build(built := scratch / key)
                remember(kind, key, size := eviction.size_of(built))
                _check_room(size)
                seal = _checksum(built)
                with contextlib.suppress(FileNotFoundError):
                    path.rename(scratch / "damaged")
                built.rename(path)
            eviction.mark_used(path)
            write_text(eviction.seal_of(path), seal)
            eviction.count_write(path)
    return path


def checksum_of(*paths: str | Path) -> str:
    """Of these files' contents. It shows damage at the speed of memory, and no forgery."""
    state = xxhash.xxh3_128()
    for path in paths:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            while chunk := file.read(2**17):
                state.update(chunk)
        state.update(state.digest())
    return state.hexdigest()


def recall(kind: str, key: str) -> Any:
    """What `remember` stored under this key, or None if that is missing or damaged."""
    eviction.mark_used(path := cache_folder(kind) / f"{key}.json")
    return read_entry(path)


def remember(kind: str, key: str, value: Any) -> None:
    write_entry(path := cache_folder(kind) / f"{key}.json", value)
    eviction.count_write(path)


def read_entry(path: Path) -> Any:
    """What `write_entry` stored, or None if that is missing or damaged."""
    try:
        entry = json.loads(path.read_bytes())
        return entry["value"] if entry["digest"] == digest(entry["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_entry(path: Path, value: Any) -> None:
    write_text(path, json.dumps({"digest": digest(value), "value": value}))


def _check_room(size: int) -> None:
    if size > eviction.room():
        raise CapacityError(
            f"{format_bytes(size)} don't fit in a cache of {format_bytes(eviction.size_limit())}. "
            "Raise INTARSIA_CACHE_SIZE."
        )


def _checksum(path: Path) -> str:
    if path.is_dir():
        parts = sorted(path.iterdir())
        return digest([part.name for part in parts], checksum_of(*parts))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_intact(path: Path) -> bool:
    try:
        return eviction.seal_of(path).read_bytes() == _checksum(path).encode()
    except OSError:
        return False
