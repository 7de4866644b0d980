"""What a platform is, and what its own files and its linker are told about an export."""

import platform as this_system
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from intarsia.graph.precisions import named
from intarsia.native import toolchain
from intarsia.native.ir.steps import arithmetic_for
from intarsia.native.targets import Target
from intarsia.standalone.description import Portable

_GENERATE_EXAMPLE = """\
  add_executable(generate_example generate.c)
  target_compile_definitions(generate_example PRIVATE FOLDER="${{CMAKE_CURRENT_SOURCE_DIR}}")
  target_link_libraries(generate_example PRIVATE {})
"""


@dataclass(frozen=True)
class InstructionSet:
    """A model that multiplies no integers of the bits that it is `only_for` uses the next set's kernels."""

    target: Target
    only_for: tuple[int, ...] = ()


@dataclass(frozen=True)
class Needs:
    """In bytes. A call's memory is its tables, which hold pointers too, and then what its shapes need."""

    table_bytes: int
    table_pointers: int
    memory_bytes: int
    check_memory_bytes: int
    weights_bytes: int
    checks_bytes: int


@dataclass(frozen=True)
class Project:
    """What a platform's own files may need to know. `units` holds the flags of each C file, by its path."""

    name: str
    portable: Portable
    platform: "Platform"
    units: Mapping[str, Sequence[str]]
    id: str
    source_of: Callable[[str], str]
    needs: Callable[[], Needs]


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
    generates = bool(project.portable.generation)
    return {
        **({"generate.c": package_text("templates/generate.c", name=project.name)} if generates else {}),
        "model.py": package_text("model.py"),
        "main.c": package_text("templates/main.c", name=project.name),
        "self_test.c": package_text("templates/self_test.c", name=project.name),
        "CMakeLists.txt": package_text(
            "templates/CMakeLists.txt",
            name=project.name,
            sources="\n  ".join(["", *project.units]),
            flags=toolchain.FLAGS,
            file_flags="\n".join(file_flags),
            generate_example=_GENERATE_EXAMPLE.format(project.name) if generates else "",
        ),
    }


def link_shared(project: Project, objects: Sequence[Path], path: Path) -> None:
    platform = project.platform
    flags = (flag.format(library=path.name) for flag in platform.link_flags)
    toolchain.link(objects, platform.triple, path, "-shared", *flags)


@dataclass(frozen=True)
class Platform:
    """`sets` come best first. `runtime_files` lie in `c` here or in `native`, and define `c/system.h`.

    `flags` are for each C file, `link_flags` for the library, and `program_flags` for linking the self-test.
    With no `program`, that is not built. `files` gives the folder's other files, by their paths.
    One that `packs` spends a second program on padded batches.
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
    link: Callable[[Project, Sequence[Path], Path], None] = link_shared
    files: Callable[[Project], Mapping[str, str]] = usual_files
    generates: bool = True
    packs: bool = True

    @property
    def runs_here(self) -> bool:
        return self.name == name_of_this_machine()

    def precisions_for(self, portable: Portable) -> list[str]:
        """What the plan's become on the best instruction set."""
        return sorted({arithmetic_for(named(name), self.sets[0].target).name for name in portable.precisions})


def name_of_this_machine() -> str:
    machine, system = this_system.machine().lower(), this_system.system().lower()
    usual = {"amd64": "x86_64", "arm64": "aarch64", "darwin": "macos"}
    return f"{usual.get(machine, machine)}-{usual.get(system, system)}"
