"""The compiler that comes with the install, and gcc in its place."""

import contextlib
import ctypes
import math
import shutil
import sys

import pytest
import torch
from evolving import problem, search
from helpers import graph_of

from intarsia.errors import BackendError
from intarsia.evolve import job
from intarsia.evolve.judge import Rules
from intarsia.evolve.nursery import Nursery
from intarsia.evolve.problem import Script
from intarsia.native import host_target, toolchain
from intarsia.native.host import openmp_library
from intarsia.native.program import Program
from intarsia.native.targets import TARGETS, runnable_targets

PORTABLE = TARGETS["portable"]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture
def no_system_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)


def root_of(number):
    source = f"#include <math.h>\nint root(void) {{ volatile double x = {number}; return lround(cbrt(x)); }}"
    return toolchain.build(source, PORTABLE).root()


def test_zigs_cache_is_small_stays_so_and_is_repaired(no_system_compiler, monkeypatch, tmp_path):
    def kept():
        return {path: path.stat().st_size for path in tmp_path.glob("cache/*/zig/**/*") if path.is_file()}

    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ZIG_GLOBAL_CACHE_DIR", raising=False)
    assert root_of(8) == 2
    first = kept()
    assert 0 < sum(first.values()) < 2**21
    assert root_of(27) == 3 and kept() == first
    for path in first:
        if ".so" in path.name:
            path.write_bytes(b"\x7fELF" + bytes(100))
    assert root_of(64) == 4


def test_a_missing_function_is_named_before_anything_is_loaded(no_system_compiler):
    with pytest.raises(BackendError, match="undefined symbol: absent"):
        toolchain.compile_library("int absent(void); int f(void) { return absent(); }", PORTABLE)


class Exact(torch.nn.Module):
    def forward(self, x):
        return x.sin(), x.tan(), x.log(), x.exp2(), x.atan(), x.asinh(), x.pow(x), x.fmod(0.375), x.relu()


@pytest.mark.parametrize("name", ["", pytest.param("gcc", marks=needs_gcc)], ids=["zig", "gcc"])
def test_either_compiler_rounds_to_the_nearest_and_keeps_nan_and_inf(monkeypatch, name):
    monkeypatch.setenv("CC", name)
    assert ("gcc" if name else "zig") in toolchain.compiler_version()
    target = runnable_targets()[0].variants[0]
    assert host_target.self_test(target) == ""
    special = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-40, 3e38])
    x = torch.cat([special, torch.randn(4087) * 4])
    exact = [y.float() for y in Exact()(x.double())]
    for ours, theirs in zip(Program(graph_of(Exact(), x), {}, target)([x], {}), exact, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=2**-23, atol=0, equal_nan=True)
        assert (ours.nan_to_num() != theirs.nan_to_num()).sum() < len(x) / 100


# Each function counts the visits to `n` places, and returns n * (n - 1) / 2.
SCHEDULES = ("static", "static, 3", "dynamic", "nonmonotonic: dynamic, 5", "guided", "runtime")
DIRECTIVES = [
    *(
        f"""long last = -1;
        #pragma omp parallel for num_threads(3) schedule({schedule}) reduction(+: sum) lastprivate(last)
        for ({kind} i = 0; i < ({kind})n; i++) visits[i]++, sum += i, last = i;
        if (n && last != n - 1) sum = -1;"""
        for schedule, kind in zip(
            SCHEDULES * 2, ("int", "long", "unsigned", "unsigned long") * 3, strict=True
        )
    ),
    """#pragma omp parallel num_threads(3)
    {
        #pragma omp for schedule(dynamic) nowait
        for (long i = 0; i < n; i++) {
            #pragma omp parallel for if(0) schedule(guided)
            for (int j = 0; j < 4; j++) visits[i] += j == 3;
            #pragma omp critical
            sum += i;
        }
        #pragma omp barrier
        #pragma omp single
        sum += 5 * omp_get_num_threads();
        #pragma omp master
        sum -= 10;
        #pragma omp barrier
        #pragma omp sections reduction(+: sum)
        {
            sum -= 2;
            #pragma omp section
            sum -= 3;
        }
    }""",
]


def test_zig_runs_openmps_directives_on_pytorchs_threads(no_system_compiler):
    source = "#include <omp.h>\n" + "".join(
        f"long f{number}(int *visits, long n) {{\nlong sum = 0;\n{body}\nreturn sum; }}\n"
        for number, body in enumerate(DIRECTIVES)
    )
    library = toolchain.load(toolchain.compile_library(source, PORTABLE, "-O1", openmp=openmp_library()))
    for number in range(len(DIRECTIVES)):
        for n in (0, 1, 2, 3, 7, 1000):
            visits = (ctypes.c_int * (n + 8))()
            assert getattr(library, f"f{number}")(visits, ctypes.c_long(n)) == n * (n - 1) // 2, (number, n)
            assert list(visits) == [1] * n + [0] * 8


def test_evolve_needs_no_system_compiler(no_system_compiler, monkeypatch, tmp_path):
    # The tests' stand-in device would build itself with g++.
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not folder.endswith("plugin")])
    script = problem("(x * 2).softmax(-1).sin()", inputs="torch.rand(batch_size * 64, width)")
    with contextlib.closing(Nursery()) as nursery:
        outcome = search(script, nursery, tmp_path / "out")
        assert outcome.verdict.correct, outcome.verdict.reason
        # A solution from elsewhere is compiled where it is confined.
        winner = Script.read(tmp_path / "out" / "solution.py")
        verdict = job.grade(script, winner, {}, Rules(None, True, "cpu", False), nursery)
    assert verdict.correct, verdict.reason
    assert "#pragma omp" in winner.source or torch.get_num_threads() == 1
