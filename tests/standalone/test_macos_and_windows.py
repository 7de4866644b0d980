"""The builds for macOS and Windows link. Neither system is at hand, so their files are only read."""

import json
import re
import struct
import subprocess

import pytest
import torch
from helpers import mlp

import intarsia
from intarsia.native import toolchain
from intarsia.native.targets import TARGETS
from intarsia.standalone.platforms import PLATFORMS

MACOS, WINDOWS = PLATFORMS["aarch64-macos"], PLATFORMS["x86_64-windows"]
FUNCTIONS = {f"tiny_{name}" for name in ("describe", "open", "prepare", "run", "check", "close")}


@pytest.fixture(scope="module")
def fast():
    return intarsia.optimize(mlp(), (torch.randn(4, 16),), backends=["native"], tolerance=1e-5, budget_s=1)


def export(fast, folder, platform, library):
    """With the example too, which is linked against `library`."""
    with pytest.MonkeyPatch.context() as no_system_compiler:
        no_system_compiler.setenv("PATH", str(folder))
        intarsia.export(fast, folder, target=platform.name, name="tiny")
    example = toolchain.compile_object((folder / "main.c").read_text(), platform.triple, f"-I{folder}")
    program = folder / platform.program.format(stem="example")
    toolchain.link([example, folder / library], platform.triple, program, *platform.program_flags)
    return json.loads((folder / "model.json").read_text())


def load_commands(path):
    """Of a Mach-O file for Arm, by their kinds."""
    data, at, found = path.read_bytes(), 32, {}
    magic, processor, _, _, count = struct.unpack_from("<5I", data)
    assert (magic, processor) == (0xFEEDFACF, 0x0100000C)
    for _ in range(count):
        kind, size = struct.unpack_from("<2I", data, at)
        found.setdefault(kind, []).append(data[at : at + size])
        at += size
    return found


def names_in(commands):
    return {command[struct.unpack_from("<I", command, 8)[0] :].rstrip(b"\0").decode() for command in commands}


def test_the_build_for_macos_links_and_finds_its_library(fast, tmp_path):
    needs, is_named, signature, looks_in = 0xC, 0xD, 0x1D, 0x8000001C
    library = load_commands(tmp_path / export(fast, tmp_path, MACOS, "libtiny.dylib")["library"])
    assert names_in(library[needs]) == {"/usr/lib/libSystem.B.dylib"}
    assert names_in(library[is_named]) == {"@rpath/libtiny.dylib"} and signature in library
    for name in ("self_test", "example"):
        program = load_commands(tmp_path / name)
        assert "@rpath/libtiny.dylib" in names_in(program[needs]) and signature in program
        assert names_in(program[looks_in]) == {"@executable_path"}


def test_the_build_for_windows_links_and_needs_only_the_system(fast, tmp_path):
    def headers(name):
        return subprocess.run(["objdump", "-p", tmp_path / name], capture_output=True, text=True).stdout

    def needs(name):
        return {found.lower() for found in re.findall(r"DLL Name: (\S+)", headers(name))}

    assert export(fast, tmp_path, WINDOWS, "tiny.lib")["library"] == "tiny.dll"
    assert needs("tiny.dll") == {"kernel32.dll", "ucrtbase.dll"}
    assert set(re.findall(r"(?m)^\s+\[ *\d+\].* (\w+)$", headers("tiny.dll"))) - {"RVA"} == FUNCTIONS
    for name in ("self_test.exe", "example.exe"):
        assert needs(name) == {"tiny.dll", "kernel32.dll", "ucrtbase.dll"}


@pytest.mark.parametrize("platform", [MACOS, WINDOWS], ids=lambda platform: platform.name)
def test_all_of_libm_that_a_formula_may_call_links(platform, tmp_path):
    header = toolchain.c_source("libc.h")
    names = {name for name in re.findall(r"(?:UNARY|BINARY)\((\w+)\)", header) if name != "name"}
    assert {"erfc", "hypot"} <= names
    calls = "".join(
        f"x[{n}] = {name}{kind}({'x[0], x[1]' if f'BINARY({name})' in header else 'x[0]'});"
        for n, name in enumerate(sorted(names), 2)
        for kind in ("", "f")
    )
    source = f"{header}volatile double x[99]; int main(void) {{ {calls} }}"
    toolchain.link([toolchain.compile_object(source, platform.triple)], platform.triple, tmp_path / "program")
    assert (tmp_path / "program").stat().st_size


def test_the_host_that_optimize_builds_on_macos_links(tmp_path):
    source = TARGETS["portable"].defines + toolchain.c_source(*toolchain.HOST_FILES)
    toolchain.link(
        [toolchain.compile_object(source, MACOS.triple)], MACOS.triple, tmp_path / "h.so", "-shared"
    )
    assert b"_semaphore_wait" in (tmp_path / "h.so").read_bytes()
