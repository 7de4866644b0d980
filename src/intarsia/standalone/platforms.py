"""The platforms that a library can be exported for. Each is one row of data."""

from dataclasses import replace

from intarsia.errors import InputError, suggest
from intarsia.native.host_target import host_target
from intarsia.native.targets import MICROCONTROLLER, TARGETS, WASM_SIMD
from intarsia.standalone import freestanding, webassembly
from intarsia.standalone.project import InstructionSet, Platform, name_of_this_machine

_X86_SETS = (
    InstructionSet(TARGETS["avx512_amx"], only_for=(8,)),
    InstructionSet(TARGETS["avx512_zen"], only_for=(16,)),
    InstructionSet(TARGETS["avx512_vnni"], only_for=(16, 8)),
    InstructionSet(TARGETS["avx512"]),
    InstructionSet(TARGETS["avx2_vnni"], only_for=(16, 8)),
    InstructionSet(TARGETS["avx2"]),
)
_ARM_SETS = (
    InstructionSet(TARGETS["neon_i8mm"], only_for=(16, 8)),
    InstructionSet(TARGETS["neon_dot"]),
    InstructionSet(TARGETS["neon"]),
)
_POSIX = ("pool.c", "hosted.c", "system_posix.c")
# Enums are short in arm-none-eabi-gcc, whose linker would warn of others.
_CORTEX_M4 = ("-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-fshort-enums", "-Os")

PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("x86_64-linux", "x86_64-linux-gnu.2.17", _X86_SETS, (*_POSIX, "processor_x86.c")),
        Platform("aarch64-linux", "aarch64-linux-gnu.2.17", _ARM_SETS, (*_POSIX, "processor_arm.c")),
        Platform(
            "aarch64-macos",
            "aarch64-macos.11.0",
            # Every Apple processor has these, and SMMLA would need a second copy of the int8 weights.
            (InstructionSet(TARGETS["neon_dot"]),),
            (*_POSIX, "processor_arm.c"),
            library="lib{name}.dylib",
            link_flags=("-Wl,-install_name,@rpath/{library}", "-Wl,-dead_strip"),
            program_flags=("-Wl,-rpath,@executable_path",),
        ),
        Platform(
            "x86_64-windows",
            "x86_64-windows-gnu",
            # Asking for the matrix unit is written only for Linux.
            _X86_SETS[1:],
            ("pool.c", "hosted.c", "system_windows.c", "processor_x86.c"),
            library="{name}.dll",
            program="{stem}.exe",
            flags=(),
            link_flags=(),
            program_flags=(),
        ),
        Platform(
            "wasm32",
            "wasm32-wasi",
            (InstructionSet(WASM_SIMD),),
            ("system_none.c",),
            library="{name}.wasm",
            program="",
            flags=(),
            link=webassembly.link,
            files=webassembly.files,
            packs=False,
        ),
        Platform(
            "freestanding",
            "thumb-freestanding-eabihf",
            (InstructionSet(MICROCONTROLLER),),
            ("system_none.c",),
            library="lib{name}.a",
            program="",
            flags=_CORTEX_M4,
            link=freestanding.link,
            files=freestanding.files,
            generates=False,
            packs=False,
        ),
    )
}


def find_platform(name: str | None) -> Platform:
    """By default, this machine's."""
    if name is None and (name := name_of_this_machine()) not in PLATFORMS:
        raise InputError(f"This machine, {name}, is not a target. Name one of {', '.join(PLATFORMS)}.")
    if not isinstance(name, str) or name not in PLATFORMS:
        raise InputError(f"There is no target {name!r}. {suggest(str(name), PLATFORMS)}")
    return PLATFORMS[name]


def this_machine() -> Platform:
    """With only the instruction set that this process uses."""
    return replace(find_platform(None), sets=(InstructionSet(TARGETS[host_target().name]),))
