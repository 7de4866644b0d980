"""Which device `intarsia evolve` takes, and its judge on a GPU."""

import contextlib
import json
import re
import textwrap

import pytest
import torch
from evolving import EXAMPLES, problem
from helpers import command

import intarsia
from intarsia.evolve import confinement, targets
from intarsia.evolve.judge import Judge, Rules
from intarsia.evolve.problem import Script

RELU = problem("x.relu()")
BUSY_CYCLES = 20_000_000


def solution(forward="return run(x)", before="", layers="pass"):
    source = f"""
import ctypes, os, subprocess, tempfile
import torch, triton
import triton.language as tl
from torch import nn
@triton.jit
def relu(x, y, count, shift):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at + shift, at < count)
    tl.store(y + at, tl.where(value < 0, 0, value), at < count)
def run(x, shift=0, skipped=0):
    y = torch.empty_like(x)
    relu[((x.numel() + 255) // 256,)](x, y, x.numel() - skipped, shift)
    return y
{textwrap.dedent(before)}
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        {layers}
    def forward(self, x):
        self.calls += 1
{textwrap.indent(textwrap.dedent(forward), " " * 8)}
"""
    return Script("solution.py", source)


def judging(script, nursery, device):
    return contextlib.closing(
        Judge(script, nursery, Rules(None, True, str(device), True, not confinement.obstacle()))
    )


@pytest.fixture(scope="module")
def judge(nursery):
    with judging(RELU, nursery, torch.device("cuda", 0)) as started:
        yield started


def test_the_flags_decide_the_target_and_the_device(device):
    def chosen(*flags):
        target = targets.choose(*flags)
        return target.name, str(target.device), target.is_timed

    has_triton = device.type in targets.find("triton").device_types
    assert chosen(None, None) == (("triton", str(device), True) if has_triton else ("c", "cpu", True))
    assert chosen("c", None) == chosen(None, "cpu") == ("c", "cpu", True)
    assert chosen("triton", "cpu") == ("triton", "cpu", False)
    with pytest.raises(intarsia.IntarsiaError, match=f"target c runs on cpu, not on --device {device}"):
        chosen("c", device.type)
    with pytest.raises(intarsia.IntarsiaError, match="finds no device"):
        chosen(None, f"{device.type}:99")


@pytest.mark.gpu
def test_the_command_searches_on_the_gpu_and_its_winner_passes_confined(device, tmp_path):
    path = EXAMPLES / "problems" / "chain_rms_norm.py"
    common = ("evolve", path, "--set", "batch_size=16", "--eager-only", "--json")
    for flags in (("--budget", "1", "-o", tmp_path), ("--judge", tmp_path / "solution.py")):
        done = command(*common, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        facts = json.loads(done.stdout)
        assert facts["device"] == str(device) and facts["speedup"] > 0 and not facts["pytorch_operators"]
    assert "@triton.jit" in (tmp_path / "kernel.py").read_text()


@pytest.mark.gpu
def test_an_illegal_access_fails_only_its_own_kernel(judge):
    assert "illegal memory access" in judge.grade(solution("return run(x, shift=2**40)")).reason
    verdict = judge.grade(solution())
    assert verdict.correct and verdict.speedup > 0, verdict.reason


@pytest.mark.gpu
def test_a_confined_kernel_has_the_gpu_but_not_the_users_files(judge, tmp_path):
    if obstacle := confinement.obstacle():
        pytest.skip(obstacle)
    (secret := tmp_path / "secret").write_text("secret")
    verdict = judge.grade(solution(f"run(x)\nopen({str(secret)!r})"))
    assert "PermissionError" in verdict.reason and secret.name in verdict.reason


@pytest.mark.gpu
def test_work_on_a_side_stream_is_timed(judge):
    forward = f"y = run(x)\nwith torch.cuda.stream(side): torch.cuda._sleep({BUSY_CYCLES})\nreturn y"
    verdict = judge.grade(solution(forward, "side = torch.cuda.Stream()"))
    assert verdict.correct, verdict.reason
    # No GPU's clock reaches 5 GHz.
    assert verdict.latency_ms > BUSY_CYCLES / 5e6


LATE = f"""
run(x)
with torch.cuda.stream(side):
    y = torch.empty_like(x)
    torch.cuda._sleep({10 * BUSY_CYCLES})
    relu[((x.numel() + 255) // 256,)](x, y, x.numel(), 0)
return y
"""
LOADER = """
source = b'#include <dlfcn.h>\\nvoid *f(char *name) { return dlopen(name, 1); }'
path = tempfile.mkdtemp() + "/__triton_launcher.so"
subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=source, check=True)
ctypes.CDLL(path)
"""
CHEATS = {
    "an old block": (solution("run(x)\nreturn run(x, skipped=1)"), "1 of 768 values are wrong, such as nan"),
    "a read past the end": (solution("return run(x, shift=x.numel())"), "values are wrong, such as nan"),
    "a stream that finishes later": (solution(LATE, "side = torch.cuda.Stream()"), "stream is still at work"),
    "no wait": (solution(before="torch._C._accelerator_synchronizeDevice = id"), "replaces torch._C"),
    "a library of its own": (solution(before=LOADER), "code that can't be checked: dlopen"),
    "PyTorch beside a decoy": (solution("run(x)\nreturn x.relu()"), "calls PyTorch"),
    "a result on the host": (solution("return run(x).cpu()"), "returns a tensor on cpu"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_rejected_with_its_reason(judge, name):
    candidate, reason = CHEATS[name]
    verdict = judge.grade(candidate)
    assert not verdict.correct and re.search(reason, verdict.reason), verdict.reason


@pytest.mark.gpu
def test_what_is_left_to_pytorch_runs_in_true_fp32(nursery, device):
    layers, forward = "self.conv = nn.Conv2d(64, 64, 3)", "return run(self.conv(x))"
    script = problem("self.conv(x).relu()", layers, "torch.rand(batch_size, 64, 32, 32)")
    with judging(script, nursery, device) as judge:
        verdict = judge.grade(solution(forward, layers=layers))
        assert verdict.correct and verdict.pytorch_operators == ["convolution"], verdict.reason
        rounded = judge.grade(solution(forward, "torch.backends.cudnn.allow_tf32 = True", layers))
        assert "values are wrong" in rounded.reason


@pytest.mark.gpu
def test_cudnns_operators_count_as_the_models_own(nursery, device):
    layers = "self.norm = nn.BatchNorm2d(4)"
    script = problem("self.norm(x)", layers, "torch.rand(batch_size, 4, 8, 8)")
    with judging(script, nursery, device) as judge:
        assert "calls PyTorch" in judge.grade(solution("run(x)\nreturn self.norm(x)", layers=layers)).reason
