"""Opening an artifact for `run`: through its build in the cache if it can have one, or by loading it."""

import contextlib
import importlib.metadata
import os
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from intarsia import files, progress
from intarsia.api.cached_runner import CachedRunner
from intarsia.api.runner import Runner
from intarsia.errors import ArtifactError, BackendError, FallbackWarning, IntarsiaError, warn_of_fallback
from intarsia.hardware import cpu
from intarsia.native import toolchain
from intarsia.runtime import archive

if TYPE_CHECKING:
    from intarsia.api.module_runner import ModuleRunner

_KIND = "builds"
# A build was checked against these, and the load that it stands for ran through them.
_LIBRARIES = ("torch", "transformers", "sentence-transformers", "tokenizers")

_Warning = tuple[bool, str]
"""Whether it follows the artifact's path, and its text."""


def open_runner(path: Path, device: str | None, devices: str | None) -> Runner:
    checksum = archive.stated_checksum(path) if devices is None and device in (None, "cpu") else ""
    key = checksum and _key(checksum)
    if key and (cached := _find(path, checksum, key)):
        for is_about_path, text in cached.load_warnings:
            warn_of_fallback(f"{path}{text}" if is_about_path else text)
        return cached
    loaded, said = _load(path, device, devices)
    for message in said:
        warn_of_fallback(message)
    about = [(text.startswith(f"{path} "), text) for text in said]
    load_warnings = [(is_so, text.removeprefix(str(path)) if is_so else text) for is_so, text in about]
    # The first run gives the very digits that the next will.
    return (key and _build(loaded, load_warnings, path, checksum, key)) or loaded


def _key(checksum: str) -> str:
    """Changes with all that could change what loading the artifact does. Nothing if that compiles nothing."""
    try:
        compiler = toolchain.compiler(), toolchain.compiler_version()
    except BackendError:
        return ""
    package = Path(__file__).parents[1]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".c", ".h"))
    machine = cpu().model, sorted(cpu().features), os.environ.get("INTARSIA_ISA", ""), compiler
    versions = list(map(importlib.metadata.version, _LIBRARIES))
    return files.digest(checksum, machine, files.checksum_of(sources), versions)


def _find(path: Path, checksum: str, key: str) -> CachedRunner | None:
    if (folder := files.intact_folder(_KIND, key)) is None:
        return None
    with archive.read(path) as opened:
        if opened.checksum != checksum:
            return None
    # It may have been deleted this instant. Any lasting fault shows again after the load.
    with contextlib.suppress(OSError, ValueError):
        return CachedRunner(folder, partial(_load_again, path, checksum))
    return None


def _build(
    loaded: "ModuleRunner", load_warnings: list[_Warning], path: Path, checksum: str, key: str
) -> CachedRunner | None:
    from intarsia.api.cached_builds import is_native_text, write_build

    if not is_native_text(loaded) or archive.stated_checksum(path) != checksum:
        return None
    try:
        build = partial(write_build, loaded, load_warnings)
        folder = files.cached_folder(_KIND, key, build, least_bytes=path.stat().st_size // 2)
        return CachedRunner(folder, partial(_load_again, path, checksum))
    except (IntarsiaError, OSError, ValueError) as error:
        progress.say(f"It has no build to start from at once: {error}")
        return None


def _load(path: Path, device: str | None, devices: str | None) -> tuple["ModuleRunner", list[str]]:
    """With the warnings that it would have given."""
    from intarsia.api.loader import load
    from intarsia.api.module_runner import ModuleRunner

    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        runner = ModuleRunner(load(path, device=device, devices=devices))
    return runner, [str(each.message) for each in caught if each.category is FallbackWarning]


def _load_again(path: Path, checksum: str) -> Runner:
    progress.say(f"Loading {path}, for an input that its build doesn't take")
    runner, _ = _load(path, None, None)
    if archive.stated_checksum(path) != checksum:
        raise ArtifactError(f"{path} was replaced during the run. Run it again.")
    return runner
