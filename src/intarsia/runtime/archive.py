"""The artifact's container: a plain zip file, sealed with a checksum of all its bytes."""

import contextlib
import hashlib
import json
import mmap
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from intarsia import files
from intarsia.errors import ArtifactError, IntarsiaError, summarize
from intarsia.runtime.plan import Plan

FORMAT = "intarsia"
VERSION = 2
_MANIFEST = "manifest.json"
# The zip comment, and so the file's last bytes: this, then the SHA-256 of all that comes before the digits.
_SEAL = b"intarsia sha256 "
_DIGITS = 64
_ALIGNMENT = 64
# A member's own header ends with the lengths of its name and its extra fields, which follow.
_HEADER = struct.Struct("<26xHH")
# The extra field that Android pads with, and the length of the one for sizes over 4 GB.
_PADDING, _ZIP64_BYTES = 0xD935, 20
Content = bytes | Iterable[bytes | memoryview]


def write(path: Path, manifest: dict[str, Any], members: Iterable[tuple[str, Content]]) -> None:
    """A member that comes in parts is aligned, so that it can be mapped."""
    with files.atomic_path(path) as scratch:
        with scratch.open("wb") as output, zipfile.ZipFile(output, "w") as archive:
            text = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, separators=(",", ":"))
            archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
            for name, content in members:
                if isinstance(content, bytes):
                    archive.writestr(zipfile.ZipInfo(name), content)
                    continue
                with archive.open(_aligned(name, output.tell()), "w", force_zip64=True) as member:
                    member.writelines(content)
            archive.comment = _SEAL + b"0" * _DIGITS
        with scratch.open("rb+") as file:
            file.write(_checksum(file))


def _aligned(name: str, place: int) -> zipfile.ZipInfo:
    info, field = zipfile.ZipInfo(name), struct.Struct("<HHH")
    padding = -(place + _HEADER.size + len(name.encode()) + field.size + _ZIP64_BYTES) % _ALIGNMENT
    info.extra = field.pack(_PADDING, 2 + padding, _ALIGNMENT) + bytes(padding)
    return info


class Mapped(mmap.mmap):
    """An artifact's bytes. They outlast its name, but not a write to the file itself."""

    path: Path
    checksum: bytes

    def confirm_unchanged(self) -> None:
        digest, end = hashlib.sha256(), len(self) - _DIGITS
        for start in range(0, end if self.size() == len(self) else 0, 2**22):
            digest.update(self[start : min(start + 2**22, end)])
            self.madvise(mmap.MADV_DONTNEED, start, 2**22)
        if digest.hexdigest().encode() != self.checksum:
            raise ArtifactError(
                f"{self.path} was overwritten after it was loaded, and the original weights were only there. "
                "Save with compact=True, or load a copy of the earlier file."
            )


class Archive:
    """An opened artifact whose checksum and version have been checked."""

    def __init__(self, zipped: zipfile.ZipFile, manifest: dict[str, Any]) -> None:
        self._zipped, self.manifest = zipped, manifest

    @property
    def plan(self) -> Plan:
        import pydantic

        return pydantic.TypeAdapter(Plan).validate_python(self.manifest["plan"])

    def members(self, folder: str) -> Iterator[tuple[str, IO[bytes]]]:
        for name in self._zipped.namelist():
            if name.startswith(f"{folder}/"):
                with _open(self._zipped, name) as member:
                    yield name.removeprefix(f"{folder}/"), member

    def mapped(self, folder: str) -> Iterator[tuple[Mapped, int, int]]:
        """Where each member starts, and its length."""
        assert self._zipped.fp is not None
        whole = Mapped(self._zipped.fp.fileno(), 0, access=mmap.ACCESS_READ)
        whole.path, whole.checksum = Path(self._zipped.fp.name), whole[-_DIGITS:]
        for name, _ in self.members(folder):
            info = self._zipped.getinfo(f"{folder}/{name}")
            lengths = _HEADER.unpack_from(whole, info.header_offset)
            yield whole, info.header_offset + _HEADER.size + sum(lengths), info.file_size


@contextlib.contextmanager
def read(path: Path) -> Iterator[Archive]:
    """Whatever turns out to be malformed while the block reads the file is an `ArtifactError`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ArtifactError(f"Can't open {path}: {error.strerror}. Check the path.") from error
    with file:
        if file.read(2) != b"PK":
            raise ArtifactError(f"{path} is not an Intarsia artifact. `intarsia optimize` writes those.")
        try:
            zipped = zipfile.ZipFile(file)
            if _MANIFEST not in zipped.namelist() and not zipped.comment.startswith(_SEAL):
                raise ArtifactError(f"{path} is not an Intarsia artifact. `intarsia optimize` writes those.")
            manifest = json.loads(_open(zipped, _MANIFEST).read())
            # A later version may be sealed in another way, so this comes first.
            if manifest["version"] > VERSION:
                raise ArtifactError(
                    f"{path} has format version {manifest['version']}, which is newer than version {VERSION} "
                    "that this Intarsia reads. Upgrade Intarsia."
                )
            intact = _checksum(file) == file.read()
        except IntarsiaError:
            raise
        except Exception as error:
            raise _damaged(path, f"it is truncated or corrupt: {summarize(error)}") from error
        if not intact:
            raise _damaged(path, "its checksum shows that it was altered after it was saved")
        try:
            yield Archive(zipped, manifest)
        except IntarsiaError:
            raise
        except Exception as error:
            raise _damaged(path, f"its contents are malformed: {summarize(error)}") from error


def stated_checksum(path: Path) -> str:
    """What the file says of itself, unchecked. Nothing if it is no artifact."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(-len(_SEAL) - _DIGITS, 2)
                return file.read().decode(errors="replace") if file.read(len(_SEAL)) == _SEAL else ""
    return ""


def _damaged(path: Path, cause: str) -> ArtifactError:
    return ArtifactError(f"{path} is damaged ({cause}). Copy it again, or optimize the model again.")


def _open(zipped: zipfile.ZipFile, name: str) -> IO[bytes]:
    # Nothing is compressed, so a small file can't unpack into a huge one.
    if zipped.getinfo(name).compress_type != zipfile.ZIP_STORED and name != _MANIFEST:
        raise ValueError(f"{name} is compressed")
    if zipped.getinfo(name).file_size > 4 * files.MAX_TEXT_BYTES and name == _MANIFEST:
        raise ValueError("its manifest is too large")
    return zipped.open(name)


def _checksum(file: IO[bytes]) -> bytes:
    """The digest of all but the seal's digits. Leaves the file's position at those."""
    remaining = file.seek(0, 2) - _DIGITS
    file.seek(0)
    digest = hashlib.sha256()
    while remaining > 0 and (chunk := file.read(min(remaining, 2**20))):
        digest.update(chunk)
        remaining -= len(chunk)
    return digest.hexdigest().encode()
