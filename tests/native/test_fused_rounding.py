"""What runs between two products: rounding for the next, and an activation as rough as the last."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from helpers import Function, graph_of, relative_error
from torch import nn
from torch.nn import functional as F

from intarsia.graph.envelopes import envelopes
from intarsia.native.codegen.builder import Builder
from intarsia.native.host import host
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets


@functools.cache
def verified(kind, rows):
    torch.manual_seed(0)
    if kind == "linear":
        layers = nn.LayerNorm(300), nn.Linear(300, 1000), nn.ReLU(), nn.Linear(1000, 70), nn.Linear(70, 9)
        x = torch.randn(rows, 300)
    else:
        layers = nn.Conv1d(64, 500, 1), nn.ReLU(), nn.Conv1d(500, 40, 3, padding=1)
        x = torch.randn(1, 64, rows)
    graph = graph_of(model := nn.Sequential(*layers).eval(), x)
    return model, x, replace(graph, envelopes=envelopes(graph, [((x,), {})]))


@pytest.mark.parametrize("precision", ["fp32", "int16", "int8"])
@pytest.mark.parametrize(("kind", "rows"), [("linear", 15), ("linear", 211), ("convolution", 211)])
def test_rounding_early_changes_no_bit(monkeypatch, precision, kind, rows):
    model, x, graph = verified(kind, rows)
    # The first layer takes any row, so that only a later one finds the large row to be outside.
    graph = replace(graph, envelopes=dict(list(graph.envelopes.items())[1:]))
    x = x.clone()
    by_row = x if kind == "linear" else x[0].T
    by_row[3] *= 50
    by_row[9, 5] = math.nan
    build = functools.partial(Program, graph, {n.name: precision for n in graph.nodes}, runnable_targets()[0])
    fused = build()
    monkeypatch.setattr(Builder, "offer_rounding", lambda *_: None)
    (expected,) = build()([x], {})
    assert [step.kernel.name for step in fused._steps].count("stage") == (kind != "linear")
    assert torch.equal(expected.isnan(), model(x).isnan())
    assert relative_error(expected.nan_to_num(), model(x).nan_to_num()) < 3e-2
    monkeypatch.setattr(host(), "pytorch_threads", lambda threads: threads)
    for threads in (1, 2, 5, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.testing.assert_close(fused([x], {})[0], expected, rtol=0, atol=0, equal_nan=True)


def spelled_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize("gelu", [F.gelu, spelled_gelu])
def test_gelu_is_only_as_rough_as_the_product_before_it(gelu):
    # With no weights, the product gives its bias exactly.
    values = torch.cat([torch.linspace(-8, 8, 4001), torch.tensor([1e-20, 1e30, -1e30, math.nan])])
    layer, x = nn.Linear(8, len(values)), torch.ones(2, 8)
    layer.weight.data.zero_()
    layer.bias.data = values
    graph = graph_of(Function(lambda m, x: gelu(m.layer(x)), layer=layer), x)
    expected = gelu(values.double()).expand(2, -1)
    for precision, least, most in (("fp32", 0, 1e-6), ("int16", 2e-6, 1.2e-5), ("int8", 1e-4, 3e-4)):
        if precision == "fp32" or int(precision[3:]) in runnable_targets()[0].integer_bits:
            (actual,) = Program(graph, {n.name: precision for n in graph.nodes}, runnable_targets()[0])(
                [x], {}
            )
            assert torch.equal(actual.isnan(), expected.isnan())
            assert least <= (actual - expected).nan_to_num().abs().max() <= most
