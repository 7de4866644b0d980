"""Writing files whole or not at all, and saying early where that can't be done."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from intarsia.errors import CapacityError, InputError, IntarsiaError
from intarsia.files.leftovers import scratch_beside

UNFINISHED = ".unfinished"


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Expected a file's path, not {type(given).__name__}.")
    return Path(given)


def nearest_existing(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())


def check_writable(path: Path) -> None:
    """Fail before long work, rather than after it."""
    if path.is_dir():
        raise InputError(f"Can't write {path}: it is a folder. Name a file inside it.")
    if not path.parent.is_dir():
        raise InputError(f"Can't write {path}: the folder {path.parent} doesn't exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Can't write {path}: the folder {path.parent} is read-only. Choose another.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` only if the block succeeds."""
    check_writable(path)
    scratch = scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        raise disk_error(f"Can't write {path}", error) from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def atomic_files(folder: Path, last: str, replacing: Callable[[str], bool]) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` only if the block succeeds.

    Readers need the file `last`, so they never take a mix of old and new files for a whole.
    """
    scratch = folder / UNFINISHED
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
        sync(*(written := sorted(scratch.iterdir(), key=lambda path: path.name == last)))
        for old in [folder / last, *(path for path in folder.iterdir() if replacing(path.name))]:
            old.unlink(missing_ok=True)
        for path in written:
            path.replace(folder / path.name)
        sync(folder)
    except OSError as error:
        raise disk_error(f"Can't write in {folder}", error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def disk_error(what: str, error: OSError, advice: str = "") -> IntarsiaError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (CapacityError if is_full else InputError)(f"{what}: {error.strerror or error}.{advice}")
