"""One model on the accelerator and the processor, and the channels between GPUs."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import relative_error, tiny_bert
from torch import nn

import intarsia
from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployer
from intarsia.distributed.pipeline import Pipeline
from intarsia.graph.capture import capture
from intarsia.graph.signature import Signature
from intarsia.hardware.accelerators import device_key
from intarsia.hardware.links import Link
from intarsia.hardware.sites import Site
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import HOST, Problem
from intarsia.runtime.executable import EAGER

CORES = f"cores:{min(os.sched_getaffinity(0))}"


def convolutions():
    """Wide enough for cuDNN to take TF32 if it may."""
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Tanh()) for _ in range(4))
    return nn.Sequential(*layers).eval()


@torch.no_grad()
def exact(model, x):
    return copy.deepcopy(model).cpu().double()(x.cpu().double() if x.is_floating_point() else x.cpu())


def split(model, x, device, **options):
    usual = {"objective": "throughput", "backends": ["eager"], "budget_s": 8, "timeout_s": 60}
    return intarsia.optimize(model, (x,), devices=[str(device), CORES], **usual | options)


@contextlib.contextmanager
def connected(*names):
    with contextlib.closing(Crew([Site.parse(name) for name in names], 60)) as crew:
        crew.connect()
        yield crew


def run_in_turns(crew, model, *inputs):
    """The graph's first output, with each operator on the next of the crew's devices.

    Constants are not folded, so a worker makes some tensors itself, which meet those that it is sent.
    """
    signature, names = Signature.of(model), [str(index) for index in range(len(crew.sites))]
    entry = capture(model, signature, [signature.name(inputs, {})], None).entry
    operators, ends = Operators(entry), range(HOST, len(names))
    count, links = len(operators.nodes), {(start, end): Link(1, 1e6) for start in ends for end in ends}
    timed = operators.timed([[1] * count] * len(names))
    problem = Problem(names, timed, operators.values, links, operators.weight_bytes)
    choices = [dict.fromkeys(entry.graph.nodes, EAGER)] * len(names)
    route = operators.route(problem, tuple(index % len(names) for index in range(count)), choices)
    pipeline = Pipeline(crew, entry)
    pipeline.use({"": [Deployer(crew, entry, names).deploy(route)]})
    return pipeline(inputs, {})[0]


@pytest.mark.parametrize("is_on_device", [False, True], ids=["model on the cpu", "model on the device"])
def test_a_split_is_true_fp32_and_survives_saving(device, is_on_device, tmp_path):
    home = device if is_on_device else torch.device("cpu")
    model, inputs = convolutions().to(home), [torch.randn(2, 64, 8, 8).to(home) for _ in range(12)]
    with split(model, inputs[0], device, memory="550KB", tolerance=1e-5) as fast:
        assert {piece.device for piece in fast.plan.pieces} == {str(device), CORES}
        results = list(fast.map((x,) for x in inputs))
        fast.save(tmp_path / "split.intarsia")
    with intarsia.load(tmp_path / "split.intarsia") as loaded, torch.Stream(device):
        results += [loaded(x * 1) for x in inputs]
        assert loaded.stats == {"optimized_calls": len(inputs), "fallbacks": 0}
        torch.accelerator.synchronize(device)
    for result, x in zip(results, inputs * 2, strict=True):
        assert result.device == home and relative_error(result.cpu(), exact(model, x)) < 1e-5


def test_a_token_out_of_range_fails_alone(device):
    model, tokens = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16)).eval(), torch.tensor([1, 2, 3])
    with intarsia.optimize(model, (tokens,), devices=[str(device)], backends=["eager"], budget_s=4) as fast:
        with pytest.raises(IndexError):
            fast(tokens + 100)
        assert relative_error(fast(tokens), exact(model, tokens)) < 1e-3


def test_every_value_of_an_encoder_may_cross(device):
    model, tokens = tiny_bert(), torch.randint(100, (2, 9))
    with connected(device, CORES) as crew:
        assert relative_error(run_in_turns(crew, model, tokens), exact(model, tokens)[0]) < 1e-5
        assert crew.facts(0)["key"] == device_key(device)
        assert 0 < crew.facts(0)["memory_bytes"] <= torch.accelerator.get_memory_info(device)[1]


@pytest.mark.stand_in_only
@pytest.mark.parametrize(
    ("file", "needed", "symptom"),
    [
        ("stages.py", "finish_queued_work(stage.region.device)", "a wait is missing"),
        (
            "switchboard.py",
            "tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}",
            "same device",
        ),
    ],
    ids=["wait", "transfer"],
)
def test_the_stand_in_notices_what_is_taken_out(device, file, needed, symptom, tmp_path, monkeypatch):
    # Workers are started from a changed copy of the package.
    shutil.copytree(Path(intarsia.__file__).parent, tmp_path / "intarsia")
    path = tmp_path / "intarsia/distributed" / file
    assert needed in path.read_text()
    path.write_text(path.read_text().replace(needed, "pass"))
    monkeypatch.setattr("intarsia.processes._PACKAGE", str(tmp_path / "intarsia/__init__.py"))
    with connected(device) as crew, pytest.raises(intarsia.IntarsiaError, match=symptom):
        run_in_turns(crew, tiny_bert(), torch.randint(100, (2, 9)))


def assert_tensors_cross(crew):
    """More than a buffer's worth, and a graph whose every value crosses."""
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(1024, 1024), nn.Linear(1024, 8)), torch.randn(9001, 1024)
    assert relative_error(run_in_turns(crew, model.eval(), x), exact(model, x)) < 1e-5
    model, tokens = tiny_bert(layers=1), torch.randint(100, (2, 9))
    assert relative_error(run_in_turns(crew, model, tokens), exact(model, tokens)[0]) < 1e-5


def two_gpus():
    """With one card, two processes on it."""
    return "cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"


@pytest.mark.gpu
def test_gpus_of_one_host_copy_from_each_others_memory():
    with connected(*two_gpus()) as crew:
        first, second = (torch.device(name).index for name in two_gpus())
        can_copy = torch.version.cuda and (
            first == second or torch.cuda.can_device_access_peer(first, second)
        )
        assert bool(crew.notes) != bool(can_copy), crew.notes
        assert_tensors_cross(crew)


@pytest.mark.gpu
def test_gpus_of_two_hosts_use_nccl(tmp_path):
    command = [sys.executable, "-m", "intarsia", "worker", "--port", "0", "--trusted-network", "--json"]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}
    with contextlib.ExitStack() as stack:
        names = []
        for host, gpu in zip("ab", two_gpus(), strict=True):
            # NCCL refuses two ranks on one card, unless it takes them for two hosts.
            settings = {"NCCL_HOSTID": host, "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / host)}
            daemon = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | loopback | settings)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
            names.append(f"{gpu}@{json.loads(daemon.stdout.readline())['address']}")
        crew = stack.enter_context(connected(*names))
        # Long enough for the groups' monitors to poll the store.
        time.sleep(2)
        assert_tensors_cross(crew)
    assert all("Init COMPLETE" in (tmp_path / host).read_text() for host in "ab")
