"""The compiler that comes with the install: the clang, linkers and C libraries in the `ziglang` package.

A target is named as zig names it, such as `x86_64-linux-gnu.2.17`, `aarch64-macos.11.0` or `wasm32-wasi`.
"""

import contextlib
import functools
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from importlib import util
from pathlib import Path

import filelock

from intarsia import files
from intarsia.errors import BackendError
from intarsia.files import eviction
from intarsia.files.leftovers import scratch_folder

_CLANG_SYSTEMS = {"freestanding": "none", "wasi": "wasip1"}


def binary() -> Path:
    package = util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BackendError("the C compiler that comes with Intarsia is missing. Run: pip install ziglang")
    return Path(package.origin).with_name("zig")


@functools.cache
def version() -> str:
    return f"zig {run([binary(), 'version']).strip()}"


@functools.cache
def clang(triple: str) -> tuple[str, ...]:
    """The command that compiles for any processor of this target, with its headers and none of the system's.

    It is not `zig cc`, which keeps each object, lowers -O3 to -O2, and has flags of its own for processors.
    """
    processor, system, *abi = (part.partition(".")[0] for part in triple.split("-"))
    oldest = triple.partition(".")[2]
    folders = ["include", *(f"libc/include/{name}" for name in _headers(processor, system))]
    flags = [f"-isystem{binary().parent / 'lib' / folder}" for folder in folders]
    if system == "freestanding":
        flags.append("-ffreestanding")
    elif system == "macos":
        flags.append(f"-mmacos-version-min={oldest}")
    elif system == "windows":
        flags += ["-D_UCRT", "-D_WIN32_WINNT=0x0a00", "-D__CRT__NO_INLINE"]
    elif system == "linux":
        flags.append(f"-D__GLIBC_MINOR__={oldest.removeprefix('2.')}")
    if processor == "aarch64":
        # Those would call zig's helpers, which aren't linked.
        flags.append("-mno-outline-atomics")
    target = "-".join([processor, "unknown", _CLANG_SYSTEMS.get(system, system), *abi])
    return (str(binary()), "clang", "--no-default-config", f"--target={target}", "-nostdinc", *flags)


def link(objects: Sequence[Path], triple: str, path: Path, flags: Sequence[str]) -> None:
    # zig takes seconds to build its helpers for arithmetic, of which 64-bit processors need none.
    helpers = ["-rtlib=none"] if triple.startswith(("x86_64", "aarch64")) else []
    command = [binary(), "cc", "-target", triple, "-O2", "-s", *helpers, *objects, *flags, "-o", path]
    with _caches(triple) as settings:
        run(command, settings=settings)


def run(command: Sequence[str | Path], source: str = "", settings: Mapping[str, str] | None = None) -> str:
    """What a compiler or one of its tools prints. All that it complained of is a note on the error."""
    environment = {**os.environ, **(settings or {})}
    done = subprocess.run(command, input=source, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
        error = BackendError(f"the C compiler {command[0]} exited with status {done.returncode}: {errors[0]}")
        error.add_note(done.stderr)
        raise error
    return done.stdout


def _headers(processor: str, system: str) -> tuple[str, ...]:
    """The folders of the C library. `zig libc` would name them, but first takes a minute to build itself."""
    family = processor.removesuffix("_64")
    return {
        "linux": (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"),
        "macos": ("any-darwin-any",),
        "windows": ("any-windows-any",),
        "wasi": ("wasm-wasi-musl", "generic-musl"),
        "freestanding": (),
    }[system]


@contextlib.contextmanager
def _caches(triple: str) -> Iterator[dict[str, str]]:
    """What zig builds once for a target is one entry of Intarsia's cache. All else is thrown away."""
    folder = files.cache_folder("zig")
    entry = folder / files.digest(version(), triple)
    with filelock.FileLock(eviction.lock_of(entry)), scratch_folder(folder) as scratch:
        is_new = not entry.exists()
        entry.mkdir(exist_ok=True)
        eviction.mark_used(entry)
        shared = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(entry)
        yield {"ZIG_GLOBAL_CACHE_DIR": shared, "ZIG_LOCAL_CACHE_DIR": str(scratch)}
        if is_new:
            eviction.count_write(entry)
