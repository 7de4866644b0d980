"""An instruction set is used only after its self-test passes."""

import shutil
import subprocess

import pytest

import intarsia
from intarsia import files
from intarsia.native import host_target, toolchain
from intarsia.native.targets import TARGETS, runnable_targets

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.parametrize("target", runnable_targets()[0].variants, ids=lambda target: str(target.tiles))
def test_each_tile_passes_the_self_test(target):
    assert host_target.self_test(target) == ""


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)),
    reason=f"needs {ARM_COMPILER} and {ARM_EMULATOR}",
)
def test_the_portable_kernels_pass_on_emulated_aarch64(tmp_path):
    main = '#include <stdio.h>\nint main(void) { printf("[%s]", self_test()); }'
    source = TARGETS["portable"].defines + toolchain.c_source(*toolchain.LIBRARY_FILES) + main
    compile = [
        ARM_COMPILER,
        *toolchain.FLAGS.split(),
        "-static",
        "-x",
        "c",
        "-",
        "-o",
        tmp_path / "test",
        "-lm",
    ]
    subprocess.run(compile, input=source, text=True, check=True)
    assert subprocess.check_output([ARM_EMULATOR, tmp_path / "test"], text=True) == "[]"


@pytest.mark.skipif(len(runnable_targets()) < 2, reason="this processor has only the portable kernels")
def test_kernels_that_fail_their_self_test_are_passed_over(monkeypatch):
    sound, broken = runnable_targets()[-1].variants[0], runnable_targets()[-2].variants[0]
    source = toolchain.c_source(*toolchain.LIBRARY_FILES).replace("vpaddd", "vpsubd")
    monkeypatch.setattr(
        toolchain,
        "library",
        lambda t, real=toolchain.library: toolchain.build(source, t) if t == broken else real(t),
    )
    monkeypatch.setattr(files, "recall", lambda *key: None)
    with pytest.warns(intarsia.FallbackWarning, match="int16 product is wrong"):
        assert host_target._choose.__wrapped__((broken, sound), "cc") == {"int16": sound, "fp32": sound}
