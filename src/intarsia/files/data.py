"""The data folder, for work that took long to make and must outlive the cache."""

import contextlib
import os
import shutil
from pathlib import Path

import platformdirs

from intarsia import files
from intarsia.errors import IntarsiaError
from intarsia.files.eviction import WORK_KINDS


def data_folder(kind: str) -> Path:
    """For writing."""
    try:
        (folder := _root() / kind).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        advice = " Set INTARSIA_DATA_DIR to a folder that you can write to."
        raise files.disk_error(f"Can't create the data folder {_root() / kind}", error, advice) from error
    return folder


def stored_files(kind: str) -> dict[str, Path]:
    """By name. Work that is found in the cache is moved out, or else read where it lies."""
    for work in WORK_KINDS:
        for path in _files_in(files.cache_path(work)):
            with contextlib.suppress(OSError, IntarsiaError):
                _move(path, data_folder(work) / path.name)
    return {path.name: path for path in (*_files_in(files.cache_path(kind)), *_files_in(_root() / kind))}


def _root() -> Path:
    given = os.environ.get("INTARSIA_DATA_DIR") or platformdirs.user_data_dir("intarsia")
    return Path(given).expanduser().absolute()


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _move(source: Path, target: Path) -> None:
    """The newer of two stays. The folders may be on different disks, so this copies and then deletes."""
    if source.parent.samefile(target.parent):
        return
    if not target.exists() or target.stat().st_mtime_ns < source.stat().st_mtime_ns:
        with files.atomic_path(target) as scratch:
            shutil.copy2(source, scratch)
        files.sync(target.parent)
    source.unlink()
