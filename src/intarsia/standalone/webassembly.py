"""What `wasm32` has of its own: a module that imports nothing, and JavaScript in the place of `model.py`."""

from collections.abc import Sequence
from pathlib import Path

from intarsia import progress
from intarsia.errors import BackendError
from intarsia.native import toolchain, zig
from intarsia.native.program import GENERATED_HEADERS
from intarsia.native.targets import WASM_SIMD
from intarsia.standalone import freestanding
from intarsia.standalone.project import Project, package_text

_FUNCTIONS = ("describe", "open", "prepare", "run", "check", "close")
_OF_GENERATION = ("describe_generation", "generate", "prepare_session", "close_session")
_STACK_BYTES = 2**20


def files(project: Project) -> dict[str, str]:
    scripts = {
        name: package_text(f"templates/javascript/{name}")
        for name in ("model.mjs", "example.mjs", "self_test.mjs", "index.html")
    }
    return freestanding.c_files(project, WASM_SIMD.flags.split()) | scripts


def link(project: Project, objects: Sequence[Path], path: Path) -> None:
    """The stack comes first in memory, as zig puts it too, so it traps if it overflows."""
    names = (*_FUNCTIONS, *(_OF_GENERATION if project.portable.generation else ()))
    triple, exports = project.platform.triple, [f"--export={project.name}_{name}" for name in names]
    options = [*exports, "-z", f"stack-size={_STACK_BYTES}"]
    source = WASM_SIMD.defines + toolchain.c_source(*GENERATED_HEADERS) + package_text("c/wasm_helpers.c")
    helpers = toolchain.compile_object(source, triple, *WASM_SIMD.flags.split())
    linker = ["wasm-ld", "--no-entry", "--strip-all", "--stack-first", *options]
    try:
        zig.run([zig.binary(), *linker, *objects, helpers, "-o", path])
    except BackendError as error:
        if "undefined symbol" not in str(error):
            raise
        progress.say("Linking with libm, which takes half a minute to build the first time")
        toolchain.link(objects, triple, path, "-mexec-model=reactor", f"-Wl,{','.join(options)}")
    path.chmod(path.stat().st_mode & ~0o111)
