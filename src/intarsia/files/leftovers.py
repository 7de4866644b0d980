"""Names for half-written files, by which a later run can clear away what a killed one left."""

import contextlib
import functools
import os
import re
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path


def scratch_beside(path: Path) -> Path:
    _sweep(path.parent.absolute())
    return path.with_name(f"{_prefix()}{os.getpid()}-{uuid.uuid4().hex[:12]}{path.suffix}")


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    (folder := scratch_beside(parent / "folder")).mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _prefix() -> str:
    """A folder may be shared with other hosts and containers, whose process ids mean nothing here."""
    namespace = Path("/proc/self/ns/pid")
    place = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return f".unfinished-{zlib.crc32(place.encode()):08x}-"


# Once for a folder, since the cache's hold thousands of files.
@functools.cache
def _sweep(folder: Path) -> None:
    for path in folder.glob(f"{_prefix()}*"):
        writer = re.match(r"([0-9]{1,9})-", path.name.removeprefix(_prefix()))
        if writer and _has_ended(int(writer[1])):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
