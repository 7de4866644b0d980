"""What `freestanding` has of its own: weights as constant data, and sizes that a compiler can see."""

import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from intarsia.files.leftovers import scratch_folder
from intarsia.native import toolchain, zig
from intarsia.standalone import checks
from intarsia.standalone.description import Port
from intarsia.standalone.project import Project, package_text
from intarsia.standalone.stack import deepest_call

# For memcpy, libm and the compiler's arithmetic, which the user's toolchain supplies.
_LIBRARY_STACK_BYTES = 1024
_STACK = """
// The most stack that a function of the prebuilt library takes. Another compiler's will differ.
#define {}_STACK_BYTES {}
"""
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "complex64": "float _Complex"}


class _Tensor(NamedTuple):
    """A port at its usual shape, as lines of C."""

    macro: str
    array: str
    initializer: str


def files(project: Project) -> dict[str, str]:
    # The runtime calls a kernel, and that a formula, so the units' depths add up.
    assemblies = (_compile(project, project.source_of(unit), "-S", "-o", "-") for unit in project.units)
    stack = _STACK.format(project.name.upper(), _LIBRARY_STACK_BYTES + sum(map(deepest_call, assemblies)))
    board = {path: _template(path) for path in ("qemu/mps2.c", "qemu/mps2.cmake")}
    return c_files(project, ["-Os"], stack) | board


def link(project: Project, objects: Sequence[Path], path: Path) -> None:
    """The weights and the checks lie beside `path`. Their objects are too large to be worth caching."""
    with scratch_folder(path.parent) as scratch:
        for unit, compiled in zip(project.units, objects, strict=True):
            shutil.copyfile(compiled, scratch / f"{Path(unit).stem}.o")
        for unit, source in _constants(project).items():
            _compile(project, source, "-I", path.parent, "-c", "-o", scratch / f"{Path(unit).stem}.o")
        members = sorted(scratch.glob("*.o"))
        for member in members:
            _hide_stack_note(member)
        toolchain.archive(members, path)


def c_files(project: Project, flags: Sequence[str], stack: str = "") -> dict[str, str]:
    """For any platform with no system. The `flags` are for the user's own build."""
    name, forward, constants = project.name, project.portable.methods[0], _constants(project)
    inputs = [_tensor(project, port, f"input_{index}") for index, port in enumerate(forward.inputs)]
    outputs = [_tensor(project, port, f"output_{index}") for index, port in enumerate(forward.outputs)]
    filled = partial(
        _template,
        name=name,
        NAME=name.upper(),
        stack=stack,
        counts="\n".join(tensor.macro for tensor in inputs + outputs),
        arrays="\n".join(tensor.array for tensor in inputs + outputs),
        inputs="\n".join(tensor.initializer for tensor in inputs),
        outputs="\n".join(tensor.initializer for tensor in outputs),
        sources="\n  ".join(["", *project.units, *constants]),
        flags=" ".join([toolchain.FLAGS, "-ffunction-sections", "-fdata-sections", *flags]),
        **{field: str(nbytes) for field, nbytes in vars(project.needs()).items()},
    )
    programs = {path: filled(path) for path in ("main.c", "self_test.c", "CMakeLists.txt")}
    return {**constants, **programs, f"{name}_static.h": filled("static.h")}


def _tensor(project: Project, port: Port, array: str) -> _Tensor:
    shape = list(port.kind.shape_at(project.portable.methods[0].variants[0].graph.typical_sizes))
    count, sizes = f"{project.name}_{array}_COUNT".upper(), list(map(str, shape))
    label = re.sub(r"[^\w.]", "_", port.name, flags=re.ASCII)
    c_type = _C_TYPES.get(port.dtype, f"{port.dtype}_t")
    described = f"INTARSIA_{port.dtype.upper()}, {len(shape)}, {{{', '.join(sizes) or 0}}}"
    return _Tensor(
        f"#define {count} ({' * '.join(sizes) or 1})  // {label}: {port.dtype}{shape}",
        f"static {c_type} {array}[{count}];  // {label}",
        f"    {{{'NULL' if port.state is not None else array}, sizeof {array}, {described}}},",
    )


def _constants(project: Project) -> dict[str, str]:
    return {
        f"src/{kind}.c": _template("constant.c", symbol=f"{project.name}_{kind}", file=file, id=project.id)
        for kind, file in (("weights", f"{project.name}.weights"), ("checks", checks.FILE))
    }


def _hide_stack_note(compiled: Path) -> None:
    """GNU ld warns if only some objects have this empty section, and newlib's have none."""
    before, note, after = compiled.read_bytes().rpartition(b".note.GNU-stack")
    compiled.write_bytes(before + note.replace(b"note", b"none") + after)


def _template(path: str, /, **values: str) -> str:
    return package_text(f"templates/static/{path}", **values)


def _compile(project: Project, source: str, *options: str | Path) -> str:
    command = [*zig.clang(project.platform.triple), *toolchain.FLAGS.split(), *project.platform.flags]
    return zig.run([*command, *options, "-x", "c", "-"], source)
