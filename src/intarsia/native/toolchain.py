"""Building C, once for each source text: for this process, or for another machine."""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from intarsia import files
from intarsia.errors import BackendError
from intarsia.files.leftovers import scratch_folder
from intarsia.native import zig
from intarsia.native.targets import TARGETS, Target

# No -ffast-math: NaN, Inf and signed zeros must behave as they do in PyTorch.
FLAGS = "-std=gnu11 -O3 -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=fast"
_LIBRARIES = ("-lm", "-lpthread")
LIBRARY_FILES = (
    *("vector.h", "team.h", "map.c", "staging.c", "tiles.c", "arch/amx.c", "arch/crossed_tiles.c"),
    *("sparse.c", "linear.c", "windows.c"),
    *("direct.c", "bands.c", "resizing.c", "moments.c", "winograd.c"),
    *("matmul.c", "attention.c", "rows.c", "decoding.c", "selftest.c"),
    *("experts.c", "recurrent.c", "bags.c", "fourier.c", "sorting.c"),
)
HOST_FILES = ("openmp.c", "program.c")
GENERATION_FILES = ("narrow.c", "pages.c", "sampling.c", "beams.c", "narrow_packing.c")


def compiler(openmp: bool = False) -> list[str]:
    """The command that compiles C for this process."""
    return _system_compiler(openmp) or list(zig.clang(zig.this_machine()))


def compiler_version(openmp: bool = False) -> str:
    return _version(tuple(command)) if (command := _system_compiler(openmp)) else zig.version()


@functools.cache
def generator_digest() -> str:
    """Changes with any of the generator's own source."""
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return files.digest([source.read_text() for source in sources])[:8]


@functools.cache
def c_source(*names: str) -> str:
    """These files as one text, with those that they include in quotes.

    A file stands only once, unless a conditional may hide it.
    """
    folder, seen = resources.files("intarsia.native") / "c", set()

    def expand(name: str, is_conditional: bool = False) -> str:
        if name in seen:
            return ""
        if not is_conditional:
            seen.add(name)
        lines, depth = [f'#line 1 "{name}"\n'], 0
        for number, line in enumerate((folder / name).read_text().splitlines(keepends=True), 1):
            depth += line.startswith("#if") - line.startswith("#endif")
            if included := re.fullmatch(r'#include "(.+)"\n', line):
                lines += [expand(included[1], is_conditional or depth > 0), f'#line {number + 1} "{name}"\n']
            else:
                lines.append(line)
        return "".join(lines)

    return "".join(map(expand, names))


def library(target: Target) -> ctypes.CDLL:
    """The kernels that every region shares."""
    return build(c_source(*LIBRARY_FILES), target)


@functools.cache
def generation_library(target: Target) -> ctypes.CDLL:
    """Those that only a model that generates needs."""
    return build(c_source(*GENERATION_FILES), target)


def host_library() -> ctypes.CDLL:
    """What binds and runs programs, on any instruction set."""
    return build(c_source(*HOST_FILES), TARGETS["portable"])


def build(source: str, target: Target) -> ctypes.CDLL:
    return load(compile_library(source, target))


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"the compiled kernels can't be loaded ({error})") from error


def compile_library(source: str, target: Target, *flags: str, openmp: Path | None = None) -> Path:
    """This runs none of the code. All that the compiler said is a note on the error.

    With `openmp`, which is that runtime's library, the source may hold its directives.
    """
    flags = ("-fPIC", *target.flags.split(), *flags, *(["-fopenmp"] if openmp else []))
    source, command = target.defines + source, (*compiler(bool(openmp)), *FLAGS.split(), *flags)

    def compile_to(path: Path) -> None:
        if _system_compiler(bool(openmp)):
            linking = "-shared", "-fno-semantic-interposition", "-o", str(path), *_LIBRARIES
            zig.run([*command, "-x", "c", "-", *linking], source)
        else:
            _build_with_zig(command, source, path, openmp)

    name = files.digest(source, command, compiler_version(bool(openmp)), platform.machine(), openmp)
    return files.cached_file("kernels", f"{name}.so", compile_to)


def compile_object(source: str, triple: str, *flags: str) -> Path:
    """For one of zig's targets, whatever `CC` says. The flags are clang's, and come after `FLAGS`."""
    command = (*zig.clang(triple), *FLAGS.split(), "-ffunction-sections", "-fdata-sections", *flags)

    def compile_to(path: Path) -> None:
        zig.compile(command, source, path)

    return files.cached_file("kernels", f"{files.digest(source, command, zig.version())}.o", compile_to)


def link(objects: Sequence[Path], triple: str, path: Path, *flags: str) -> None:
    """A program, or with `-shared` a library. The flags are those of `zig cc`, and Windows takes no other."""
    zig.link(objects, triple, path, ("-s", *flags))


def archive(objects: Sequence[Path], path: Path) -> None:
    """A static library."""
    zig.run([zig.binary(), "ar", "rcs", path, *objects])


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    return zig.run([*command, "--version"]).partition("\n")[0]


def _system_compiler(openmp: bool) -> list[str] | None:
    """The one that `$CC` names. Otherwise gcc is used only for OpenMP, of which zig has a part."""
    if named := shlex.split(os.environ.get("CC", "")):
        if not (path := shutil.which(named[0])):
            raise BackendError(f"no C compiler was found as CC={named[0]}. Unset CC to use Intarsia's own")
        return [path, *named[1:]]
    # On macOS that is a name for clang.
    gcc = shutil.which("gcc") if openmp and sys.platform == "linux" else None
    return [gcc] if gcc else None


def _build_with_zig(command: Sequence[str], source: str, path: Path, openmp: Path | None) -> None:
    triple, parts = zig.this_machine(), []
    if openmp:
        command = [*command, f"-isystem{Path(__file__).parent / 'c' / 'clang'}"]
        parts = [
            compile_object(c_source("clang/directives.c"), triple, "-fPIC", "-fvisibility=hidden"),
            openmp,
        ]
    # Another library's function of the same name must not stand in, and a missing one fails here.
    binding = [] if "macos" in triple else ["-Wl,-Bsymbolic", "-Wl,--no-undefined"]
    with scratch_folder(path.parent) as folder:
        zig.compile(command, source, compiled := folder / "kernels.o")
        zig.link([compiled, *parts], triple, path, ["-shared", *binding, *_LIBRARIES])
