"""An instruction set is used only after its self-test passes."""

import pytest

import intarsia
from intarsia import files
from intarsia.native import host_target, toolchain
from intarsia.native.targets import runnable_targets


@pytest.mark.parametrize("target", runnable_targets()[0].variants, ids=lambda target: str(target.tiles))
def test_each_tile_passes_the_self_test(target):
    assert host_target.self_test(target) == ""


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
