"""The artifact's container: a plain zip file, sealed with a checksum of all its bytes."""

import contextlib
import hashlib
import json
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


def write(path: Path, manifest: dict[str, Any], members: Iterable[tuple[str, bytes]]) -> None:
    with files.atomic_path(path) as scratch:
        with zipfile.ZipFile(scratch, "w") as archive:
            text = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, separators=(",", ":"))
            archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
            for name, content in members:
                archive.writestr(zipfile.ZipInfo(name), content)
            archive.comment = _SEAL + b"0" * _DIGITS
        with scratch.open("rb+") as file:
            file.write(_checksum(file))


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
