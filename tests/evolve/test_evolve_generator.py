"""Generated kernels against float64, under random schedules and at shapes that they weren't captured at."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from evolving import BAGS, captured, example, generated, problem, search
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.evolve import NotCoveredError
from intarsia.evolve.runner import tensors_in
from intarsia.native.codegen.triton_formulas import to_triton
from intarsia.native.codegen.tuning import OPTIONS, likeness

TUNINGS = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in OPTIONS.items()})
FAMILIES = """op_matmul op_conv_transpose op_avg_pool3d op_argmax chain_masked_cumsum chain_cross_entropy
chain_attention chain_conv_instance_norm chain_linear_group_norm net_inverted_bottleneck net_lstm"""


@pytest.mark.parametrize("name", [*FAMILIES.split(), "bags"])
@settings(max_examples=3)
@given(data=st.data())
def test_every_schedule_gives_the_same_answer(name, data):
    task, cases = captured(BAGS if name == "bags" else example(name, length=3 if "lstm" in name else 19))
    schedule = {likeness(nest, task.loops): data.draw(TUNINGS) for nest in task.loops.nests}
    shape = data.draw(st.integers(0, len(cases.shapes) - 1)) if len(task.sizes) == len(cases.groups) else 0
    model = generated(task, schedule)
    for case in cases.at(shape, every_kind=False):
        assert case.answer.fault(tensors_in(model(*case.inputs))) == ""
        # With a large offset, or large scores that nearly tie, PyTorch's own float32 is further than this
        # from the truth.
        if case.kind != "offset" and (case.kind, name) != ("large", "chain_attention"):
            got, wanted = model(*case.inputs), task.reference(case.inputs)[0]
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_kernel_refuses_what_it_was_not_made_for():
    script = problem("(x * s, {'sum': x.sum(1)})", inputs="torch.rand(8, 96).half(), 2.5", arguments="x, s")
    model, x = generated(captured(script)[0], {}), torch.randn(96, 5).half().t()
    torch.testing.assert_close(model(x, 2.5), (x * 2.5, {"sum": x.sum(1)}))
    for arguments in ((x, 3.0), (x[0], 2.5), (x[:0], 2.5)):
        with pytest.raises(NotCoveredError):
            model(*arguments)
    bags, offsets = generated(captured(BAGS)[0], {}), torch.tensor([0, 4, 4, 11, 29])
    for arguments in ((torch.full([30], 50), offsets), (torch.zeros(30, dtype=torch.int64), offsets * 2)):
        with pytest.raises(IndexError):
            bags(*arguments)


@pytest.mark.parametrize("flags", [["--evolve"], []], ids=["kernel", "program"])
def test_pytorchs_own_samples_pass(flags):
    script = Path(__file__).parents[2] / "benchmarks" / "opinfo.py"
    names = ["clamp.Tensor", "var.correction", "conv_transpose1d", "layer_norm"]
    done = subprocess.run(
        [sys.executable, script, "--samples", "3", "--only-floats", "--json", *flags, *names],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["samples"] == {"passed": 12, "refused": 0, "wrong": 0}


@pytest.mark.parametrize(
    "script",
    [
        example("op_layer_norm"),
        example("op_cumsum"),
        example("chain_linear_logsumexp"),
        example("op_max_pool", size=5),
        BAGS,
        example("op_conv2d", size=7),
        example("op_batched_matmul"),
    ],
    ids=["norm", "scan", "product", "pool", "bags", "convolution", "batch"],
)
def test_a_triton_kernel_passes_the_judge(script, nursery, tmp_path):
    pytest.importorskip("triton")
    outcome = search(script, nursery, tmp_path, target="triton")
    assert outcome.verdict.correct, outcome.verdict.reason
    assert outcome.verdict.speedup is None
    assert "@triton.jit" in (tmp_path / "kernel.py").read_text()


@pytest.mark.parametrize("gpu", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=["nvidia", "amd"])
def test_triton_kernels_compile_for_a_gpu(gpu, tmp_path, monkeypatch):
    """The interpreter takes code that the compiler refuses."""
    triton = pytest.importorskip("triton")
    target, compiled = triton.backends.compiler.GPUTarget(*gpu), []
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "__getitem__",
        lambda kernel, grid: lambda *args, **kw: compiled.append(kernel.warmup(*args, grid=grid, **kw)),
    )
    for number, script in enumerate((BAGS, example("chain_linear_gelu"), example("chain_masked_cumsum"))):
        task, cases = captured(script)
        generated(task, {}, "triton", tmp_path / f"solution{number}.py")(*cases.given.inputs)
    assert len(compiled) >= 3 and all(kernel.kernel.startswith(b"\x7fELF") for kernel in compiled)
    assert any("tt.dot" in kernel.asm["ttir"] for kernel in compiled)


def test_a_formula_keeps_its_precedence_in_triton():
    assert to_triton("{0} + {1} % {2}") == "({0} + ({1} % {2}))"
    assert to_triton("{0} > 1 || {0} != {0} ? -{0} * 2.5f : {1} < 0 ? 0 : (float){2}") == (
        "tl.where((({0} > 1) | ({0} != {0})), (({0} * -1) * 2.5), tl.where(({1} < 0), 0, "
        "tl.cast({2}, tl.float32)))"
    )
