"""Building C with the system compiler, once for each source text."""

import ctypes
import functools
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from intarsia import files
from intarsia.errors import BackendError
from intarsia.native import zig
from intarsia.native.targets import Target

# No -ffast-math: NaN, Inf and signed zeros must behave as they do in PyTorch.
FLAGS = "-std=gnu11 -O3 -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=fast"
LIBRARY_FILES = (
    *("vector.h", "team.h", "map.c", "staging.c", "tiles.c", "arch/amx.c", "linear.c", "windows.c"),
    *("direct.c", "resizing.c", "moments.c", "winograd.c"),
    *("matmul.c", "attention.c", "rows.c", "decoding.c", "selftest.c"),
    *("experts.c", "recurrent.c", "bags.c", "fourier.c", "sorting.c"),
)


def compiler() -> list[str]:
    """The command that compiles C: `$CC`, or else the first usual one on the PATH."""
    wanted = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    for command, *options in map(shlex.split, wanted):
        if path := shutil.which(command):
            return [path, *options]
    raise BackendError(
        f"no C compiler was found (tried {', '.join(wanted)}). Install gcc or clang, or set CC to one"
    )


def compiler_version() -> str:
    return _version(tuple(compiler()))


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


def build(source: str, target: Target) -> ctypes.CDLL:
    return load(compile_library(source, target))


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"the compiled kernels can't be loaded ({error})") from error


def compile_library(source: str, target: Target, *flags: str) -> Path:
    """This runs none of the code. All that the compiler said is a note on the error."""
    command = (
        *compiler(),
        *FLAGS.split(),
        "-shared",
        "-fPIC",
        "-fno-semantic-interposition",
        *target.flags.split(),
        *flags,
    )
    return _compile(target.defines + source, command)


def compile_object(source: str, triple: str, *flags: str) -> Path:
    """For one of zig's targets, whatever `CC` says. The flags are clang's, and come after `FLAGS`."""
    command = (*zig.clang(triple), *FLAGS.split(), "-ffunction-sections", "-fdata-sections", *flags)

    def compile_to(path: Path) -> None:
        zig.run([*command, "-c", "-x", "c", "-", "-o", path], source)

    return files.cached_file("kernels", f"{files.digest(source, command, zig.version())}.o", compile_to)


def link(objects: Sequence[Path], triple: str, path: Path, *flags: str) -> None:
    """A program, or with `-shared` a library. The flags are those of `zig cc`."""
    zig.link(objects, triple, path, flags)


def archive(objects: Sequence[Path], path: Path) -> None:
    """A static library."""
    zig.run([zig.binary(), "ar", "rcs", path, *objects])


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    return zig.run([*command, "--version"]).partition("\n")[0]


def _compile(source: str, command: tuple[str, ...]) -> Path:
    def compile_to(path: Path) -> None:
        zig.run([*command, "-x", "c", "-", "-o", str(path), "-lm", "-lpthread"], source)

    name = files.digest(source, command, compiler_version(), os.uname().machine)
    return files.cached_file("kernels", f"{name}.so", compile_to)
