"""Exported libraries from C and C++: built from their source, side by side, and misused."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Function, optimize, precisions, relative_error
from torch import nn
from torch.export import Dim

from intarsia.api.standalone import export_module
from intarsia.native import zig
from intarsia.standalone.platforms import this_machine

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is missing")
# The last option of a kind wins, and with -O3 the sanitized kernels take a minute to compile.
PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(two C)
add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(--param=asan-instrumentation-with-call-threshold=0)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(tagger)
add_subdirectory(halver)
target_compile_options(tagger PRIVATE -Og)
target_compile_options(halver PRIVATE -O0)
add_executable(misuse misuse.c)
target_link_libraries(misuse PRIVATE tagger halver)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{done.stdout[-2000:]}{done.stderr[:3000]}"
    return done.stdout


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(100, 70), nn.Linear(70, 130), nn.GELU(), nn.Linear(130, 9)).eval()


@pytest.fixture(scope="module")
def project(tmp_path_factory, tagger):
    folder, shapes = tmp_path_factory.mktemp("project"), [{0: Dim("batch"), 1: Dim("length", max=64)}]
    fast = optimize(tagger, (torch.randint(100, (2, 50)),), dynamic_shapes=shapes)
    assert "int16" in precisions(fast)
    export_module(fast, folder / "tagger", this_machine(), "tagger")
    halver = nn.Sequential(Function(lambda _, x: x / 2)).eval()
    fast = optimize(halver, (torch.randn(5),), dynamic_shapes=[{0: Dim("n")}])
    export_module(fast, folder / "halver", this_machine(), "halver")
    return folder


def test_no_misuse_crashes_or_strays(project, tagger):
    (project / "CMakeLists.txt").write_text(PROJECT)
    shutil.copy(Path(__file__).with_name("misuse.c"), project)
    run("cmake", "-B", "build", "-DCMAKE_C_COMPILER=gcc", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    assert run("build/misuse", "tagger/tagger.weights", "halver/halver.weights", cwd=project) == "done\n"
    expected = tagger(torch.arange(4 * 61).view(4, 61) * 7 % 100)
    answer = torch.from_numpy(np.fromfile(project / "answer", np.float32)).view_as(expected)
    assert relative_error(answer, expected) < 1e-3


def test_a_folder_builds_its_example_and_self_test_with_clang(project, tmp_path):
    machine = run("gcc", "-dumpmachine", cwd=tmp_path).strip()
    command = f'"{zig.binary()}" clang --target={machine} -isystem "{zig.binary().parent}/lib/include"'
    (clang := tmp_path / "clang").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    clang.chmod(0o755)
    settings = "-DBUILD_SHARED_LIBS=ON", f"-DCMAKE_C_COMPILER={clang}"
    assert "Clang" in run("cmake", "-S", project / "halver", "-B", tmp_path, *settings, cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    assert "100% tests passed" in run("ctest", cwd=tmp_path)
    assert run("./example", cwd=tmp_path) == "output [5] 0 0 0 0\n"


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="musl-gcc is missing")
def test_the_source_builds_for_musl(project, tmp_path):
    folder = project / "halver"
    run("musl-gcc", "-march=native", "main.c", *folder.glob("src/*.c"), "-o", tmp_path / "main", cwd=folder)
    assert run(tmp_path / "main", cwd=folder) == "output [5] 0 0 0 0\n"


def test_the_example_is_cpp_too_and_links_beside_another_model(project, tmp_path):
    source = '#include "halver/halver.h"\n#include "tagger/main.c"\nauto other = halver_describe();\n'
    (program := tmp_path / "main.cpp").write_text(source)
    libraries = [f"-L{name} -l{name} -Wl,-rpath,{project / name}".split() for name in ("tagger", "halver")]
    flags = ["-I.", "-Wall", "-Werror", "-pedantic", *libraries[0], *libraries[1]]
    run("g++", program, *flags, "-o", tmp_path / "main", cwd=project)
    assert run(tmp_path / "main", cwd=project / "tagger").startswith("output [2, 50, 9] ")
