"""Atomic writes, text as people save it, and the cache."""

import errno
import hashlib
import io
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer.utils
import filelock
import platformdirs

from intarsia.errors import CapacityError, InputError, IntarsiaError
from intarsia.files import eviction
from intarsia.files.leftovers import scratch_beside
from intarsia.units import format_bytes

MAX_TEXT_BYTES = 64 * 2**20
UNFINISHED = ".unfinished"
MARKDOWN_FENCE = re.compile(r"\s*(`{3,}|~{3,})\w*[\s,;|]*")
_CACHE_VERSION = "v1"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_CHAOS = 0.2
_SAMPLE_BYTES = 2**20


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


def decode_lines(stream: IO[bytes], longest: int = -1) -> Iterator[str]:
    """The lines of a stream in UTF-8, UTF-16, UTF-32 or Windows-1252, with their ends made `\\n`.

    A line that is valid UTF-8 is read as that. Bytes that are no text are kept for `fault_in_text` to find.
    """
    raw = io.BufferedReader(stream)  # type: ignore[type-var]
    marked, _ = charset_normalizer.utils.identify_sig_or_bom(raw.peek())
    encoding = marked if marked in ("utf_16", "utf_32") else "utf_8_sig"
    with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
        # Nothing is known, and nothing has to be, until the first line that isn't ASCII.
        while (line := text.readline(longest)) and line.isascii():
            yield line
        ahead = [line, *text.readlines(_SAMPLE_BYTES)] if line else []
        is_windows = not marked and _is_windows_1252("".join(ahead))
        for line in itertools.chain(ahead, iter(lambda: text.readline(longest), "")):
            if is_windows and _SURROGATE.search(line):
                yield line.encode(errors="surrogateescape").decode("cp1252", "surrogateescape")
            else:
                yield line


def fault_in_text(text: str) -> str:
    if "\0" in text:
        return "this holds NUL bytes, so it is not text. Save it as UTF-8"
    return "this is not Unicode text. Save it as UTF-8" if _SURROGATE.search(text) else ""


def read_lines(path: Path) -> Iterator[str]:
    """As `decode_lines`, for a file that must be text throughout."""
    try:
        for number, line in enumerate(decode_lines(path.open("rb"), MAX_TEXT_BYTES), 1):
            if fault := fault_in_text(line):
                raise InputError(f"{path}, line {number}: {fault}.")
            yield line
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """All of `read_lines`, up to a limit."""
    text = io.StringIO()
    for line in read_lines(path):
        text.write(line)
        if text.tell() > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over {format_bytes(MAX_TEXT_BYTES)}, the limit for text. Split it.")
    return text.getvalue()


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
    with filelock.FileLock(eviction.lock_of(path)):
        if not _is_intact(path):
            with atomic_path(path) as scratch:
                build(scratch)
            with atomic_path(eviction.seal_of(path)) as scratch:
                scratch.write_bytes(_checksum(path))
            eviction.count_write(path)
    return path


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
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps({"digest": digest(value), "value": value}))


def _is_windows_1252(sample: str) -> bool:
    """`sample` was read as UTF-8. Among more code pages, a guess is often wrong."""
    invalid = len(_SURROGATE.findall(sample))
    valid = len(sample) - len(sample.encode("ascii", "ignore")) - invalid
    # A code page makes few valid sequences, and only by chance. With more, this is UTF-8 with damage.
    if invalid <= 10 * valid:
        return False
    raw = sample.encode(errors="surrogateescape")
    matches = charset_normalizer.from_bytes(
        raw, threshold=math.inf, cp_isolation=["cp1252"], preemptive_behaviour=False
    )
    return any(match.chaos < _MOST_CHAOS for match in matches)


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _is_intact(path: Path) -> bool:
    try:
        return eviction.seal_of(path).read_bytes() == _checksum(path)
    except OSError:
        return False
