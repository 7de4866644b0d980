"""`freestanding`: a LeNet-5 on an emulated Cortex-M4. With `-s`, it prints what that takes."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import optimize, relative_error
from torch import nn

import intarsia

TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm", "cmake")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {', '.join(TOOLS)}")

QEMU = ("qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-semihosting", "-kernel")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def lenet():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)),
    ).eval()


@pytest.fixture(scope="module")
def folder(lenet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenet")
    library = intarsia.export(optimize(lenet, (torch.randn(1, 1, 28, 28),)), folder, "freestanding")
    assert library.precisions == ["fp32"]
    assert library.weights_bytes < 1.02 * sum(weight.nbytes for weight in lenet.parameters())
    return folder


def test_the_prebuilt_library_gives_pytorchs_answers_within_what_it_states(lenet, folder, tmp_path):
    image, firmware = torch.randn(1, 1, 28, 28), tmp_path / "firmware.elf"
    values = ", ".join(value.hex() for value in image.flatten().tolist())
    (tmp_path / "image.h").write_text(f"static const float IMAGE[] = {{{values}}};\n")
    board = " ".join(re.findall(r'FLAGS_INIT "(.*)"', (folder / "qemu/mps2.cmake").read_text())).split()
    sources = (Path(__file__).with_name("firmware.c"), folder / "qemu/mps2.c", folder / "libmodel.a")
    options = ("-Os", "-Wl,--fatal-warnings", "-I", folder, "-I", tmp_path)
    run("arm-none-eabi-gcc", *board, *options, *sources, "-lm", "-o", firmware)

    *words, too_little, no_memory, no_file = run(*QEMU, firmware).splitlines()
    needed, stated_memory, stack, stated_stack, *bits = (int(word, 16) for word in words)
    assert relative_error(torch.from_numpy(np.uint32(bits).view(np.float32)), lenet(image)[0]) < 1e-5
    assert needed == stated_memory
    assert stack <= stated_stack <= 8192
    assert "too little" in too_little and "can't be allocated" in no_memory and "has no files" in no_file

    sizes = {
        name: int(n) for name, n in re.findall(r"(\.\w+) +(\d+)", run("arm-none-eabi-size", "-A", firmware))
    }
    weights = (folder / "model.weights").stat().st_size
    tables = sizes[".rodata"] - weights - image.nbytes
    print(f"\ncode {sizes['.text']}, tables {tables}, weights {weights}")
    print(f"memory {needed}, stack {stack} of the stated {stated_stack}")
    assert sizes[".text"] + tables <= 64_000


def test_the_library_has_no_variables_and_calls_only_for_arithmetic(folder):
    symbols = re.findall(r"(?m)^\w* +(\w) (\S+)$", run("arm-none-eabi-nm", folder / "libmodel.a"))
    defined = {name for kind, name in symbols if kind != "U"}
    outside = {name for _, name in symbols} - defined
    assert {"model_run", "model_weights"} <= defined
    assert {name for name in outside if not name.startswith("__aeabi_")} <= {"sqrt", "memcpy", "memset"}
    assert not [name for kind, name in symbols if kind in "bBdDcC"]


def test_the_source_builds_with_gcc_and_passes_its_self_test(lenet, folder, tmp_path):
    run("cmake", "-S", folder, "-B", tmp_path, f"-DCMAKE_TOOLCHAIN_FILE={folder / 'qemu/mps2.cmake'}")
    run("cmake", "--build", tmp_path)
    assert "passed: error" in run("ctest", "--test-dir", tmp_path, "-V")
    _, *shown = run(*QEMU, tmp_path / "example").split()
    expected = lenet(torch.zeros(1, 1, 28, 28))[0, :4]
    assert list(map(float, shown)) == pytest.approx(expected.tolist(), rel=1e-4)
