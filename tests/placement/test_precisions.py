"""A looser tolerance buys coarser arithmetic, from any backend, and the commands show the trade."""

import pytest
import torch
from helpers import (
    assert_same,
    command,
    command_json,
    graph_of,
    in_process,
    mlp,
    optimize,
    precisions,
    relative_error,
    reloaded,
    tiny_bert,
)

from intarsia import backends
from intarsia.graph.capture import capture
from intarsia.graph.signature import Signature
from intarsia.placement.pieces.costs import segment_errors
from intarsia.placement.pieces.segments import cut
from intarsia.placement.pieces.support import Support
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.executable import Choice, Executable, obey, probe
from intarsia.timing import Deadline

MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
    return model.eval(), (torch.randn(64, 512),)
"""


@pytest.mark.parametrize(
    "choice", [Choice("native", "int8"), Choice("onnxruntime", "int8"), Choice("openvino", "bf16")], ids=str
)
def test_a_reduced_precision_really_rounds_and_passes_nan_on(choice):
    model, x = mlp(128, 256), torch.randn(8, 128)
    graph = graph_of(model, x)
    if choice.precision not in backends.find(choice.backend).precisions(graph.nodes[0], graph):
        pytest.skip(f"this processor has no {choice.precision}")
    cover = (choice,) * len(graph.nodes)
    run = Executable(graph, *obey(graph, cover, probe(graph, cover)))
    assert 1e-3 < relative_error(run([x], {})[0], model(x)) < 5e-2
    x[2, 5] = torch.nan
    assert torch.equal(run([x], {})[0].isnan(), model(x).isnan())


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_rounding_is_not_mistaken_for_a_broken_contract(precision):
    graph = graph_of(tiny_bert(), torch.randint(0, 100, (1, 60)), torch.ones(1, 60).long())
    assert probe(graph, (Choice("native", precision),) * len(graph.nodes)) == {}


def test_winograd_in_int16_is_tried_only_where_it_applies_and_is_no_broken_contract(tmp_path):
    layers = [torch.nn.Conv2d(64, 64, size, padding="same") for size in (3, 1)]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]).eval()
    first, *samples = [(torch.randn(1, 64, 20, 20),) for _ in range(4)]
    fast = optimize(model, first, samples=samples)
    errors = {trial.name: trial.error for trial in fast.plan.trials}
    assert errors["native"] < errors["native int16"] < errors["native int16-winograd"] < 1e-3
    assert precisions(fast) == {"int16-winograd"}
    assert errors["native int16"] < relative_error(fast(*first), model(*first)) < 1e-3
    assert_same(reloaded(fast, tmp_path)(*first), fast(*first), 0)
    graph = graph_of(model, *first)
    assert probe(graph, (Choice("native", "int16-winograd"),) * len(graph.nodes)) == {}
    pointwise = optimize(layers[1].eval(), first)
    assert "native int16-winograd" not in {trial.name for trial in pointwise.plan.trials}


def test_a_segment_with_no_3x3_convolution_is_charged_its_error_in_int16_winograd():
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, size) for size in (3, 1))).eval()
    captured = capture(model, Signature.of(model), [{"input": torch.randn(1, 64, 20, 20)}], None)
    graph, evidence = captured.entry.graph, Evidence(captured, Accuracy(1e-3))
    support = Support(graph, captured.entry, {"native": backends.find("native")}, False)
    cover = support.cover(Choice("native", "int16-winograd"))
    errors = segment_errors(graph, evidence, cut(graph), cover, evidence.example, 1, Deadline(60))
    assert len(errors) == 2
    assert min(errors) > 0.1


def test_balances_are_saved_with_the_plan(tmp_path):
    model, scale = mlp(256, 1024), torch.ones(256).index_fill(0, torch.tensor([3]), 200)
    model[0].weight.data /= scale
    first, *samples = [(torch.randn(64, 256) * scale,) for _ in range(4)]
    fast = optimize(model, first, samples=samples, tolerance=5e-2)
    errors = {trial.name: trial.error for trial in fast.plan.trials}
    assert errors["native"] < errors["native int16"] < errors["native int8"] < 4e-2
    assert precisions(fast) == {"int8"}
    assert errors["native int16"] < relative_error(fast(*first), model(*first)) < 4e-2
    assert_same(reloaded(fast, tmp_path)(*first), fast(*first), 0)


def test_sweep_and_profile(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    artifact = tmp_path / "m.intarsia"
    plan = command_json(
        "optimize", f"{tmp_path}/model.py:build", "-o", artifact, "--backends", "native", "--sweep"
    )
    assert [row["tolerance"] for row in plan["sweep"]] == [1e-5, 1e-4, 1e-3, 1e-2, 5e-2]
    assert all(0 < row["error"] <= row["tolerance"] for row in plan["sweep"])
    assert plan["sweep"][0]["shares"] == {"native fp32": 1}
    text = command("show", artifact, "--profile").stdout
    assert "Error against speed" in text and "made-up values" in text
    rows = in_process("show", artifact, "--profile")["profile"]
    assert [row["modules"][0] for row in rows] == ["0", "2"]
    assert sum(row["error"] ** 2 for row in rows) ** 0.5 == pytest.approx(plan["error"], rel=0.5)
