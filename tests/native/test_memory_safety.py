"""The native kernels under AddressSanitizer."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import python

# They come last, to overrule -O3. With that and inlined checks, the kernels take minutes to compile.
SANITIZING = "-fsanitize=address -O1 --param asan-instrumentation-with-call-threshold=0"


def library(name):
    found = subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True, check=True)
    if not Path(path := found.stdout.strip()).is_absolute():
        pytest.skip(f"gcc has no {name}")
    return path


def sanitized(*arguments):
    return python(
        *arguments,
        CC=f"sh -c 'exec gcc \"$@\" {SANITIZING}' gcc",
        # The sanitizer can wrap C++'s exceptions only if their library is there from the start.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )


def test_the_sanitizer_sees_a_kernel_overrun_a_tensor():
    script = """
import ctypes, torch
from intarsia.native import targets, toolchain
kernel = toolchain.build("void past(float *x) { x[5] = 1; }", targets.TARGETS["portable"]).past
kernel(ctypes.c_void_p((x := torch.zeros(5)).data_ptr()))
"""
    assert "heap-buffer-overflow" in sanitized("-c", script).stderr


def test_no_altered_graph_takes_a_kernel_out_of_bounds():
    done = sanitized(Path(__file__).parents[1] / "altered_graphs.py", 300)
    case, _, report = done.stderr.partition("=====")
    assert done.returncode == 0, f"{case[-2000:]}{report[:2000]}"
    outcomes = json.loads(done.stdout)
    assert outcomes["ran"] > 50 and outcomes["refused"] > 50
