"""Putting an export in its folder, whole or not at all, and never over a file that is somebody's own."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from intarsia import files
from intarsia.errors import InputError
from intarsia.files.leftovers import scratch_folder

MANIFEST = "model.json"
FORMAT = "intarsia-standalone"
# What a user may have edited. Other files are replaced even if they are damaged.
_EDITABLE = (".c", ".h", ".inc", ".txt", ".cmake", ".py", ".mjs", ".html", ".json")


def listing(folder: Path) -> dict[str, str]:
    """The folder's files for its manifest, with a digest of each that can be edited."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _digest(path) for path in paths}


def check_destination(folder: Path, name: str, paths: Iterable[str] = ()) -> list[Path]:
    """Raises unless an export with these files can go there. Gives the files of the one that it replaces."""
    if not (existing := files.nearest_existing(folder)).is_dir():
        raise InputError(f"Can't export to {folder}: {existing} is a file. Name a folder.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"Can't export to {folder}: the folder {existing} is read-only. Choose another.")
    earlier = _earlier_export(folder)
    if earlier.get("name", name) != name:
        raise InputError(f"{folder} holds the model {earlier['name']!r}. Give {name!r} a folder of its own.")
    written = earlier.get("files", {}) | ({MANIFEST: ""} if earlier else {})
    for path in (*written, MANIFEST, *paths):
        file = folder / path
        if not os.path.lexists(file) and files.nearest_existing(file).is_dir():
            continue
        if not file.is_file() or written.get(path) != _digest(file):
            how = "was changed after the last export" if path in written else "is in the way"
            raise InputError(
                f"Can't export to {folder}: {path} there {how}. Move it, or name another folder."
            )
    return [folder / path for path in written]


@contextlib.contextmanager
def staged(folder: Path, name: str) -> Iterator[Path]:
    """Yield an empty folder, whose files go to `folder` only if the block succeeds."""
    check_destination(folder, name)
    try:
        with scratch_folder(files.nearest_existing(folder)) as scratch:
            (new := scratch / "export").mkdir()
            yield new
            _install(new, folder, name)
    except OSError as error:
        raise files.disk_error(f"Can't export to {folder}", error) from error


def _install(new: Path, folder: Path, name: str) -> None:
    # The manifest names the library, and that its weights, so a reader never takes a mix for a whole.
    paths = sorted(listing(new), key=lambda path: path == MANIFEST)
    replaced = check_destination(folder, name, paths)
    files.sync(*(new / path for path in paths))
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        new.rename(folder)
        return
    for path in paths:
        (folder / path).parent.mkdir(exist_ok=True)
        (new / path).replace(folder / path)
    for stale in set(replaced) - {folder / path for path in paths}:
        stale.unlink(missing_ok=True)


def _earlier_export(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_inside = all(
            (folder / path).resolve().is_relative_to(folder.resolve()) for path in dict(manifest["files"])
        )
        return manifest if manifest["format"] == FORMAT and is_inside else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _digest(path: Path) -> str:
    is_editable = path.suffix in _EDITABLE and path.name != MANIFEST
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if is_editable else ""
