"""The compiler that comes with the install: the clang, linkers and C libraries in the `ziglang` package.

A target is named as zig names it, such as `x86_64-linux-gnu.2.17`, `aarch64-macos.11.0` or `wasm32-wasi`.
"""

import contextlib
import functools
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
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


def this_machine() -> str:
    """With the oldest system that PyTorch runs on."""
    processor = platform.machine().replace("arm64", "aarch64")
    return f"{processor}-{'macos.11.0' if sys.platform == 'darwin' else 'linux-gnu.2.28'}"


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
    if processor == "x86_64":
        # clang would use them for a mere stride, where they take up to four times as long as plain loads.
        flags += ["-mno-gather", "-mno-scatter"]
    if processor == "aarch64":
        # Those would call zig's helpers, which aren't linked.
        flags.append("-mno-outline-atomics")
    target = "-".join([processor, "unknown", _CLANG_SYSTEMS.get(system, system), *abi])
    return (str(binary()), "clang", "--no-default-config", f"--target={target}", "-nostdinc", *flags)


def compile(command: Sequence[str], source: str, path: Path) -> None:
    """An object file. Headers that the environment names would be this machine's."""
    run([*command, "-c", "-x", "c", "-", "-o", path], source, {"CPATH": "", "C_INCLUDE_PATH": ""})


def link(objects: Sequence[Path], triple: str, path: Path, flags: Sequence[str]) -> None:
    if "windows" in triple:
        _link_for_windows(objects, triple, path, is_library="-shared" in flags)
        return
    # zig takes seconds to build its helpers for arithmetic, of which 64-bit processors need none.
    helpers = ["-rtlib=none"] if triple.startswith(("x86_64", "aarch64")) else []
    command: list[str | Path] = [
        binary(),
        "cc",
        "-target",
        triple,
        "-O2",
        *helpers,
        *objects,
        *flags,
        "-o",
        path,
    ]
    # What zig builds once for a target is one entry of Intarsia's cache. All else is thrown away.
    entry = files.cache_folder("zig") / files.digest(version(), triple)
    with filelock.FileLock(eviction.lock_of(entry)), scratch_folder(entry.parent) as scratch:
        kept = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(entry)
        settings = {"ZIG_GLOBAL_CACHE_DIR": kept, "ZIG_LOCAL_CACHE_DIR": str(scratch)}
        if entry.exists():
            eviction.mark_used(entry)
            with contextlib.suppress(BackendError):
                run(command, settings=settings)
                return
            # It may be damaged. Any other fault shows again.
            shutil.rmtree(entry, ignore_errors=True)
        run(command, settings=settings)
        eviction.count_write(entry)


def run(command: Sequence[str | Path], source: str = "", settings: Mapping[str, str] | None = None) -> str:
    """What a compiler or one of its tools prints. All that it complained of is a note on the error."""
    environment = {**os.environ, **(settings or {})}
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, env=environment, check=False
        )
    except OSError as failure:
        raise BackendError(f"the C compiler {command[0]} can't be started ({failure.strerror})") from failure
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
        error = BackendError(f"the C compiler {command[0]} exited with status {done.returncode}: {errors[0]}")
        error.add_note(done.stderr)
        raise error
    return done.stdout


def _link_for_windows(objects: Sequence[Path], triple: str, path: Path, is_library: bool) -> None:
    """`windows.c` stands in for MinGW's runtime. A library gets its import library beside it."""
    mingw = binary().parent / "lib" / "libc" / "mingw"
    runtime = (Path(__file__).parent / "c" / "clang" / "windows.c").read_text()
    with scratch_folder(files.cache_folder("zig")) as scratch:
        parts = [scratch / "runtime.o"]
        compile(
            [*clang(triple), "-O2", "-fno-builtin", *([] if is_library else ["-DPROGRAM"])], runtime, parts[0]
        )
        for name in ("kernel32", "ucrtbase"):
            listing = mingw / "lib-common" / f"{name}.def.in"
            exports = run([*clang(triple), "-E", "-P", f"-I{mingw / 'def-include'}", "-x", "c", listing])
            # MinGW marks a function as data where it prefers one of its own.
            (scratch / "exports.def").write_text(exports.replace(" DATA", ""))
            parts.append(scratch / f"{name}.lib")
            run([binary(), "dlltool", "-m", "i386:x86-64", "-d", scratch / "exports.def", "-l", parts[-1]])
        library = ["-dll", "-noentry", f"-implib:{path.with_suffix('.lib')}"]
        kind = library if is_library else ["-entry:mainCRTStartup", "-subsystem:console"]
        options = "-lldmingw", "-auto-import:no", "-nodefaultlib", "-opt:ref", "-Brepro"
        run([binary(), "lld-link", *options, *kind, *objects, *parts, f"-out:{path}"])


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
