"""Opening an artifact for `run`: through its build in the cache if it can have one, or by loading it."""

import contextlib
import importlib.metadata
import os
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from intarsia import files, progress
from intarsia.api.cached_runner import CachedRunner, Origin
from intarsia.api.runner import Runner
from intarsia.errors import ArtifactError, BackendError, FallbackWarning, IntarsiaError, warn_of_fallback
from intarsia.hardware import cpu
from intarsia.native import toolchain
from intarsia.runtime import archive

if TYPE_CHECKING:
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.runtime.module import OptimizedModule

_KIND = "builds"
# A build was checked against these, and the load that it stands for ran through them.
_LIBRARIES = ("torch", "transformers", "sentence-transformers", "tokenizers")


def open_runner(path: Path, device: str | None, devices: str | None) -> Runner:
    checksum = archive.stated_checksum(path) if devices is None and device in (None, "cpu") else ""
    key = checksum and _key(checksum)
    if key and (cached := _find(path, checksum, key)):
        for is_about_path, text in cached.origin.warnings:
            warn_of_fallback(f"{path}{text}" if is_about_path else text)
        return cached
    loaded, said = _load(path, device, devices)
    for message in said:
        warn_of_fallback(message)
    # The first run gives the very digits that the next will.
    return (key and _build(loaded, said, path, checksum, key)) or loaded


def prepare(module: "OptimizedModule", path: Path) -> None:
    """Make the build of a module that was just saved there, so that even its first run starts at once."""
    from intarsia.api.cached_builds import is_native_text
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.native.targets import instruction_sets

    plan = module.plan
    if plan.needs_model or plan.spread or not is_native_text(runner := ModuleRunner(module)):
        return
    # With any but the best instruction set, a load has a warning for the build to keep.
    if all(piece.instruction_set == instruction_sets()[0].name for piece in plan.pieces):
        checksum = archive.stated_checksum(path)
        _build(runner, [], path, checksum, _key(checksum))


def _key(checksum: str) -> str:
    """Changes with all that could change what loading the artifact does. Nothing if there is no compiler."""
    try:
        compiler = toolchain.compiler(), toolchain.compiler_version()
    except BackendError:
        return ""
    sources = sorted(
        f"{folder}/{name}"
        for folder, _, names in os.walk(Path(__file__).parents[1])
        for name in names
        if name.endswith((".py", ".c", ".h"))
    )
    machine = cpu().model, sorted(cpu().features), os.environ.get("INTARSIA_ISA", ""), compiler
    versions = list(map(importlib.metadata.version, _LIBRARIES))
    return files.digest(checksum, machine, files.checksum_of(*sources), versions)


def _find(path: Path, checksum: str, key: str) -> CachedRunner | None:
    """Nothing if the artifact or its build is damaged or has just gone. Loading it then tells which."""
    if folder := files.intact_folder(_KIND, key):
        with contextlib.suppress(OSError, ValueError):
            runner = CachedRunner(folder, partial(_load_again, path, checksum))
            return runner if runner.origin.content == files.checksum_of(path) else None
    return None


def _build(
    loaded: "ModuleRunner", said: list[str], path: Path, checksum: str, key: str
) -> CachedRunner | None:
    from intarsia.api.cached_builds import is_native_text, write_build

    if not is_native_text(loaded):
        return None
    relative = [(True, x.removeprefix(str(path))) if x.startswith(f"{path} ") else (False, x) for x in said]
    try:
        build = partial(write_build, loaded, Origin(files.checksum_of(path), relative))
        least_bytes = path.stat().st_size // 2
        _check_unchanged(path, checksum)
        return CachedRunner(
            files.cached_folder(_KIND, key, build, least_bytes), partial(_load_again, path, checksum)
        )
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
    _check_unchanged(path, checksum)
    return runner


def _check_unchanged(path: Path, checksum: str) -> None:
    if archive.stated_checksum(path) != checksum:
        raise ArtifactError(f"{path} was replaced during the run. Run it again.")
