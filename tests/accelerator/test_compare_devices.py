"""`intarsia compare` on the accelerator."""

import json

import pytest
from helpers import command, command_json

from intarsia.hardware.accelerators import device_key, model_of

MODELS = """
import torch
from torch import nn

class Greedy(nn.Linear):
    def forward(self, x):
        if len(x) == 2:
            torch.empty(2**40, device=x.device)
        return super().forward(x)

class Watched(nn.Linear):
    '''It fails if its last call was timed with no wait for the device.'''

    waits = None

    def forward(self, x):
        import stand_in

        waits, self.waits = self.waits, stand_in.counts().synchronizations
        assert x.device.type == stand_in.NAME and waits != self.waits
        return super().forward(x)

def greedy(): return Greedy(64, 64).eval(), (torch.randn(1, 64),)
def watched(): return Watched(64, 64).eval(), (torch.randn(1, 64),)
"""
CONV = "--blocks", "conv", "--depth", 2


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return lambda name: f"{tmp_path}/models.py:{name}"


def test_it_takes_the_accelerator_and_says_so(device, tmp_path):
    files = "-o", tmp_path / "r.json", "--report", tmp_path / "r.html"
    done = command("compare", *CONV, "--backends", "eager", "--batch", "1,4", "--budget", 4, *files)
    assert done.returncode == 0 and f"Comparing on {device}" in done.stderr, done.stderr
    data = json.loads((tmp_path / "r.json").read_text())
    (machine,) = data["machines"]
    assert machine["device"] == str(device) and machine["versions"]["device"] == device_key(device)
    assert model_of(device) in done.stdout and "on device" in done.stdout
    assert [cell["status"] for cell in data["cells"]] == ["ok"] * 4, data["cells"]
    assert all(cell["peak_device_memory_bytes"] > 2 * 64 * 64 * 9 for cell in data["cells"])


@pytest.mark.parametrize("is_named", [False, True])
def test_a_backend_for_the_cpu_runs_there_unless_the_device_is_named(device, is_named):
    flags = ["--device", device] if is_named else []
    data = command_json("compare", *CONV, "--backends", "native", "--no-plan", *flags)
    eager, native = data["cells"]
    assert data["machines"][0]["device"] == (str(device) if is_named else "cpu") and eager["status"] == "ok"
    assert native["status"] == ("unsupported" if is_named else "ok")
    assert (f"doesn't run on {device.type}" in native["detail"]) == is_named


def test_a_cell_that_runs_out_of_device_memory_is_dropped_alone(models):
    data = command_json("compare", models("greedy"), "--backends", "eager", "--no-plan", "--batch", "1,2,3")
    assert [cell["status"] for cell in data["cells"]] == ["ok", "out_of_memory", "ok"]


@pytest.mark.stand_in_only
def test_each_timed_call_waits_for_the_device(models):
    (cell,) = command_json("compare", models("watched"), "--backends", "eager", "--no-plan", "--batch", 1)[
        "cells"
    ]
    assert cell["status"] == "ok", cell["detail"]


@pytest.mark.gpu
def test_inductor_races_in_true_fp32():
    data = command_json("compare", *CONV, "--backends", "inductor", "--no-plan", "--tolerance", 1e-5)
    assert [cell["status"] for cell in data["cells"]] == ["ok", "ok"], data["cells"]
    assert all(cell["error"] < 1e-5 for cell in data["cells"])
