"""The platforms that a library can be exported for. Each is one row of data."""

import platform as this_system
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from string import Template

from intarsia.errors import InputError, suggest
from intarsia.native import toolchain
from intarsia.native.host_target import host_target
from intarsia.native.targets import TARGETS, Target
from intarsia.standalone.description import Portable


@dataclass(frozen=True)
class InstructionSet:
    """A model that multiplies no integers of the bits that it is `only_for` uses the next set's kernels."""

    target: Target
    only_for: tuple[int, ...] = ()


@dataclass(frozen=True)
class Project:
    """What a platform's own files may need to know. `units` holds the flags of each C file, by its path."""

    name: str
    portable: Portable
    platform: "Platform"
    units: Mapping[str, Sequence[str]]


def package_text(path: str, /, **values: str) -> str:
    """A file of this package, with the values in the place of `${name}` and the like."""
    text = resources.files("intarsia.standalone").joinpath(path).read_text(encoding="utf-8")
    return Template(text).safe_substitute(values) if values else text


def usual_files(project: Project) -> dict[str, str]:
    file_flags = (
        f'set_source_files_properties({path} PROPERTIES COMPILE_FLAGS "{" ".join(flags)}")'
        for path, flags in project.units.items()
        if flags
    )
    return {
        "model.py": package_text("model.py"),
        "main.c": package_text("templates/main.c", name=project.name),
        "self_test.c": package_text("templates/self_test.c", name=project.name),
        "CMakeLists.txt": package_text(
            "templates/CMakeLists.txt",
            name=project.name,
            sources="\n  ".join(["", *project.units]),
            flags=toolchain.FLAGS,
            file_flags="\n".join(file_flags),
        ),
    }


def link_shared(platform: "Platform", objects: Sequence[Path], path: Path) -> None:
    flags = (flag.format(library=path.name) for flag in platform.link_flags)
    toolchain.link(objects, platform.triple, path, "-shared", *flags)


@dataclass(frozen=True)
class Platform:
    """`sets` come best first. `runtime_files` lie in `c` here or in `native`, and define `c/system.h`.

    `flags` are for each C file, `link_flags` for the library, and `program_flags` for linking the self-test.
    With no `program`, that is not built. `files` gives the folder's other files, by their paths.
    """

    name: str
    triple: str
    sets: tuple[InstructionSet, ...]
    runtime_files: tuple[str, ...]
    library: str = "lib{name}.so"
    program: str = "{stem}"
    flags: tuple[str, ...] = ("-fPIC",)
    # The pool's threads outlive a dlclose.
    link_flags: tuple[str, ...] = ("-Wl,-soname,{library}", "-Wl,-z,nodelete", "-lm", "-lpthread")
    program_flags: tuple[str, ...] = ("-Wl,-rpath,$ORIGIN",)
    link: Callable[["Platform", Sequence[Path], Path], None] = link_shared
    files: Callable[[Project], Mapping[str, str]] = usual_files

    @property
    def runs_here(self) -> bool:
        return self.name == _name_of_this_machine()


_X86_SETS = (
    InstructionSet(TARGETS["avx512_amx"], only_for=(8,)),
    InstructionSet(TARGETS["avx512_vnni"], only_for=(16, 8)),
    InstructionSet(TARGETS["avx512"]),
    InstructionSet(TARGETS["avx2_vnni"], only_for=(16, 8)),
    InstructionSet(TARGETS["avx2"]),
)
_POSIX = ("pool.c", "hosted.c", "system_posix.c")

PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("x86_64-linux", "x86_64-linux-gnu.2.17", _X86_SETS, (*_POSIX, "processor_x86.c")),
    )
}


def find_platform(name: str | None) -> Platform:
    """By default, this machine's."""
    if name is None and (name := _name_of_this_machine()) not in PLATFORMS:
        raise InputError(f"This machine, {name}, is not a target. Name one of {', '.join(PLATFORMS)}.")
    if not isinstance(name, str) or name not in PLATFORMS:
        raise InputError(f"There is no target {name!r}. {suggest(str(name), PLATFORMS)}")
    return PLATFORMS[name]


def this_machine() -> Platform:
    """With only the instruction set that this process uses."""
    return replace(find_platform(None), sets=(InstructionSet(TARGETS[host_target().name]),))


def _name_of_this_machine() -> str:
    machine, system = this_system.machine().lower(), this_system.system().lower()
    usual = {"amd64": "x86_64", "arm64": "aarch64", "darwin": "macos"}
    return f"{usual.get(machine, machine)}-{usual.get(system, system)}"
