"""Planning from datasheets, and the split predictor."""

import os
import random

import pytest
import torch
from helpers import command, command_json, graph_of, in_process
from torch import nn

import intarsia
from intarsia.graph.interpreter import Interpreter
from intarsia.hardware.catalog import load_catalog
from intarsia.hardware.links import Link
from intarsia.placement.job import Job
from intarsia.placement.split.cnn import Cnn
from intarsia.placement.split.networks import random_network
from intarsia.placement.split.predictor import fit, judge_cut
from intarsia.placement.what_if import find_sheets, what_if

MODEL = """
import torch
def model():
    layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(4)]
    return torch.nn.Sequential(*layers).eval(), (torch.ones(2048, 1024),)
"""


def test_the_command_estimates_each_device_and_the_mix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODEL)
    (tmp_path / "own.yaml").write_text("devices:\n- {Name: l40s, usd_per_hour: 2, host_gb_per_s: 1e9}\n")
    arguments = [
        "optimize",
        "m.py:model",
        "--what-if",
        "--devices",
        "A100-80GB,L40S",
        "--catalog",
        "own.yaml",
    ]
    plan = in_process(*arguments, "--report", "plan.html")
    layouts = {layout["name"]: layout for layout in plan["spread"]["layouts"]}
    assert plan["figures"] == "estimated" and plan["error"] is None
    per_s = 1 / (4 * (2 * 2048 * 1024**2 / (0.6 * 91.6e12) + 5e-6) + 1e-5)
    assert layouts["L40S alone"]["predicted_per_s"] == pytest.approx(per_s)
    assert layouts["L40S alone"]["requests_per_usd"] == pytest.approx(3600 * per_s / 2)
    assert layouts["replicas"]["usd_per_hour"] == pytest.approx(5.431)
    assert plan["throughput_per_s"] > per_s
    assert "estimated" in (tmp_path / "plan.html").read_text() and not list(tmp_path.glob("*.intarsia"))
    said = command(*arguments[:4], "L41S", "--tolerance", "0.1").stderr
    assert "Did you mean 'L40S'" in said and "have no effect" in said


def test_a_model_too_large_for_one_device_is_split():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).eval()
    job, sheets = Job(model, [{"input": torch.ones(1, 512)}]), find_sheets("T4,t4", load_catalog())
    plan = what_if(job, sheets, "latency", "3MB", None)
    assert [(piece.device[:2], len(piece.nodes)) for piece in plan.pieces] == [("T4", 2)] * 2
    with pytest.raises(intarsia.IntarsiaError, match="doesn't fit"):
        what_if(job, sheets, "latency", "2MB", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devices: [{name: X, memory_gib: 1}]", "memory_gb_per_s is missing"),
        ("devices: [{name: L4, memory_gb: 1}]", "Did you mean 'memory_gib'"),
        ("devices: [{name: L4, usd_per_hour: 0}]", "greater than 0"),
        ("devices: []\ndevices: []", "given twice"),
        ("devices: " + "[" * 50 + "]" * 50, "limit"),
        ("a: &a [1, *a]", "limit"),
        ("devices:\n\t- name: L4", "not tabs"),
    ],
)
def test_a_bad_catalog_is_refused(text, message, tmp_path):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(intarsia.IntarsiaError, match=message):
        load_catalog([tmp_path / "own.yaml"])


def test_generated_networks_have_their_declared_shapes():
    for seed in range(20):
        graph = random_network(random.Random(seed))
        shapes = {}
        Interpreter(graph).watch(
            [torch.empty(graph.types["input"].shape, device="meta")], {}, shapes.__setitem__
        )
        assert all(
            value.shape == graph.types[name].shape for name, value in shapes.items() if "." not in name
        )


def test_a_skip_connection_counts_among_the_bytes_that_cross():
    class Block(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x

    cnn = Cnn(
        graph_of(Block(nn.Conv2d(4, 2, 1), nn.ReLU(), nn.Conv2d(2, 4, 1)).eval(), torch.ones(1, 4, 5, 5))
    )
    assert cnn.crossing_bytes.tolist() == [400, 600, 400]
    assert cnn.cut_costs(torch.tensor([[1.0, 2], [4, 8]]), Link(1, 100), "latency").tolist() == [15, 16, 5]


def test_the_predictor_learns_what_flops_alone_miss():
    def simulated_ms(cnn):
        moved = torch.tensor([float(sum(map(layer.bytes_moved, layer.nodes))) for layer in cnn.layers])
        return torch.stack([cnn.flops / 1e8 + moved / 1e6, cnn.flops / 2e8 + moved / 2e7], 1) + 0.01

    networks, link = [Cnn(random_network(random.Random(seed))) for seed in range(30)], Link(0.1, 1e7)
    model = fit([(cnn, simulated_ms(cnn)) for cnn in networks[:20]])
    regrets = torch.tensor(
        [
            [judge_cut(cut, cnn.cut_costs(simulated_ms(cnn), link, "throughput"))[0] for cut in cuts]
            for cnn in networks[20:]
            for by_flops in [cnn.cut_costs(cnn.flops[:, None].expand(-1, 2) / 1e8, link, "throughput")]
            for cuts in [(model.ranked_cuts(cnn, link, "throughput")[0], int(by_flops.argmin()))]
        ]
    ).mean(0)
    assert regrets[0] < 0.05 < regrets[1]


def test_a_trained_predictor_shortlists_for_optimize():
    devices = ["cpu", f"cores:{min(os.sched_getaffinity(0))}"]
    trained = command_json(
        "predictor", "--devices", ",".join(devices), "--backends", "eager", "--budget", "1"
    )
    assert trained["layers"] > 20 and 0 <= trained["layer_accuracy"] <= 1
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3) for _ in range(4))).eval()
    with intarsia.optimize(
        model, (torch.ones(1, 8, 32, 32),), devices=devices, backends=["eager"], budget_s=5
    ) as fast:
        assert "predictor shortlisted" in str(fast.plan)
