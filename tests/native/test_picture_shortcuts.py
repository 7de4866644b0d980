"""What spares a picture model work: skipped zeros, layers made in bands, narrow groups, and coarse int16."""

import functools
import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import graph_of, relative_error
from torch import nn

from intarsia.graph.envelopes import envelopes
from intarsia.native.host import host
from intarsia.native.lowering import lower, reduced_precisions
from intarsia.native.ops import convolution
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets

BY_WIDTH = {target.lanes: target for target in reversed(runnable_targets())}
targets = pytest.mark.parametrize("target", list(BY_WIDTH.values()), ids=lambda target: target.name)
LAYERS = {
    "behind a ReLU": lambda: ((2, 300, 9, 7), nn.ReLU(), nn.Conv2d(300, 70, 3, 2, 1)),
    "expanded": lambda: (
        (2, 40, 47, 45),
        nn.Conv2d(40, 70, 1),
        nn.ReLU(),
        nn.Conv2d(70, 70, 5, padding=6, dilation=(2, 1), groups=70),
        nn.Conv2d(70, 40, 1),
    ),
    "stem": lambda: ((2, 3, 75, 131), nn.Conv2d(3, 70, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
    "large tiles": lambda: ((1, 70, 25, 23), nn.Conv2d(70, 130, 3, padding=1), nn.Conv2d(130, 40, 1)),
    "narrow groups": lambda: (
        (2, 40, 9, 21),
        nn.Conv2d(40, 40, 3, padding=2, dilation=2, groups=10),
        nn.Conv2d(40, 40, 3, 2, 1, groups=5),
    ),
}


@functools.cache
def verified(kind):
    torch.manual_seed(0)
    shape, *layers = LAYERS[kind]()
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(shape)
    graph = graph_of(model, x)
    return deepcopy(model).double(), x, replace(graph, envelopes=envelopes(graph, [([x], {})]))


def built(graph, precision, target):
    program = Program(graph, {node.name: precision for node in graph.nodes}, target)
    return lambda x: program([x], {})[0]


def on_threads(monkeypatch, threads):
    monkeypatch.setattr(host(), "pytorch_threads", lambda threads: threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@targets
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-6), ("int16-coarse", 1.5e-3)])
@pytest.mark.parametrize("kind", LAYERS)
def test_answers_hold_with_special_values_on_any_threads(monkeypatch, target, precision, limit, kind):
    model, x, graph = verified(kind)
    x, run = x.clone(), built(graph, precision, target)
    x[0, 1, 0, 2], x[-1, 2, -1, -2] = math.nan, math.inf
    on_threads(monkeypatch, 1)
    actual, expected = run(x), model(x.double())
    assert torch.equal(actual.isnan(), expected.isnan())
    assert relative_error(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)) < limit
    for threads in (2, 64):
        on_threads(monkeypatch, threads)
        assert_same_bits(run(x), actual)


@pytest.mark.parametrize("kind", ["expanded", "stem"])
def test_a_product_and_its_windows_run_in_bands(kind):
    steps = lower(verified(kind)[2], {}, runnable_targets()[0]).steps
    assert [step.kernel.name for step in steps].count("bands") == 2


@targets
@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_skipping_zeros_changes_no_bit(monkeypatch, target, precision):
    _, x, graph = verified("behind a ReLU")
    x, sparse = x - 1.5, built(graph, precision, target)
    monkeypatch.setattr(convolution, "has_zeros", lambda *_: False)
    assert_same_bits(sparse(x), built(graph, precision, target)(x))


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_a_zero_times_an_infinite_weight_is_nan(precision):
    _, x, graph = verified("behind a ReLU")
    name = graph.nodes[-1]["weight"].name
    weight = graph.weights[name].clone()
    weight[3, 5, 1, 1] = math.inf
    run = built(replace(graph, weights={**graph.weights, name: weight}), precision, runnable_targets()[0])
    assert run(-x.abs()).isnan().all((0, 2, 3)).nonzero().tolist() == [[3]]


@targets
def test_a_first_layer_is_nearly_exact_by_winograd(target):
    model, x, graph = verified("stem")
    assert [each.name for each in reduced_precisions(graph.nodes[0], graph, target)] == ["int16-winograd"]
    run = built(graph, "int16-winograd", target)
    assert not torch.equal(run(x), built(graph, "fp32", target)(x))
    assert relative_error(run(x), model(x.double())) < 5e-6


def test_coarse_rounding_leaves_pixels_outside_the_envelope_alone():
    (model, x, graph), target = verified("large tiles"), BY_WIDTH[4]
    run = built(graph, "int16-coarse", target)
    assert "int16-coarse" in {each.name for each in reduced_precisions(graph.nodes[0], graph, target)}
    assert relative_error(run(x), model(x.double())) > 1e-4
    assert relative_error(run(100 * x), model(100 * x.double())) < 1e-5
