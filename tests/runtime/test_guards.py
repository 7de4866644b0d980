"""An optimized model follows PyTorch on hard inputs, whichever backend runs it."""

import logging
import math

import pytest
import torch
from helpers import BACKENDS, Function, nodes_on, optimize, reloaded, tiny_bert
from torch import nn
from torch.nn import functional as F

import intarsia
from intarsia.backends.eager import Eager
from intarsia.backends.native import Native

on_each_backend = pytest.mark.parametrize("backend", BACKENDS[1:])


def check(model, example, backend, folder, *hard_inputs, rtol=2e-3):
    fast = optimize(model, example, on=backend)
    assert any("linear" in node for node in nodes_on(fast, backend))
    for module in (fast, reloaded(fast, folder)):
        for inputs in (example, *hard_inputs):
            torch.testing.assert_close(module(*inputs), model(*inputs), equal_nan=True, rtol=rtol, atol=rtol)
    return fast


def with_value(x, value):
    return x.index_put(
        (torch.tensor(0),) * (x.dim() - 1) + (torch.tensor(x.shape[-1] - 1),), torch.tensor(value)
    )


@on_each_backend
def test_nan_and_inf_in_the_input_are_passed_on(backend, tmp_path):
    def forward(m, x):
        pooled = F.max_pool1d(x.relu(), 2)
        return (
            m.layer(x).relu(),
            pooled,
            x.amax(-1),
            x.clamp(-1, 1),
            torch.maximum(x, -x),
            x.softmax(-1),
            x.tanh(),
        )

    x = torch.randn(3, 8)
    hard = [(with_value(x, value),) for value in (math.nan, math.inf, -math.inf)]
    check(Function(forward, layer=nn.Linear(8, 8)), (x,), backend, tmp_path, *hard)


@on_each_backend
def test_nan_made_inside_the_model_is_passed_on(backend, tmp_path):
    model = Function(lambda m, x, y: m.layer(x.log() + y / y.abs()).relu().amax(-1), layer=nn.Linear(8, 8))
    x = torch.rand(3, 8) + 1
    check(model, (x, x + 1), backend, tmp_path, (with_value(x, -1.0), x), (x, with_value(x, 0.0)))


@on_each_backend
def test_integers_and_float64_stay_whole(backend, tmp_path):
    def forward(m, x, counts, wide):
        return (
            m.layer(x),
            counts.sum(-1),
            counts * counts + 1,
            counts // 7,
            (counts != 0).float(),
            (wide + 1e-12) - wide,
        )

    model, x, wide = (
        Function(forward, layer=nn.Linear(8, 8)),
        torch.randn(3, 8),
        torch.ones(2, dtype=torch.float64),
    )
    counts = torch.tensor([[5_000_000_000, 3_000_000_000, -70_001, 2**32]])
    fast = optimize(model, (x, torch.tensor([[1, 2, 3, 4]]), wide), on=backend)
    assert "linear" in nodes_on(fast, backend)
    for module in (fast, reloaded(fast, tmp_path)):
        torch.testing.assert_close(
            module(x, counts, wide)[1:], model(x, counts, wide)[1:], rtol=0, atol=1e-20
        )


@on_each_backend
def test_a_token_id_out_of_range_raises(backend, tmp_path):
    model, ids = tiny_bert(layers=1), torch.tensor([[1, 2, 3]])
    fast = optimize(model, (ids,), on=backend)
    for module in (fast, reloaded(fast, tmp_path)):
        for bad in (100, -1, 2**32 + 1):
            with pytest.raises(IndexError):
                module(torch.tensor([[1, bad, 3]]))
        torch.testing.assert_close(module(ids, 0 * ids)[0], model(ids, 0 * ids)[0], rtol=0, atol=2e-3)


@on_each_backend
def test_an_index_made_inside_the_model_is_checked_too(backend):
    model = Function(
        lambda m, x: m.table(m.layer(x).argmax(-1) * 2), table=nn.Embedding(5, 3), layer=nn.Linear(4, 4)
    )
    model.layer.weight.data = 100 * torch.eye(4)
    fast = optimize(model, (torch.eye(4)[:3],), on=backend)
    torch.testing.assert_close(fast(torch.eye(4)[[2, 2, 0]]), model(torch.eye(4)[[2, 2, 0]]))
    with pytest.raises(IndexError):
        fast(torch.eye(4)[1:])


@on_each_backend
@pytest.mark.parametrize("boolean", [True, False])
def test_a_fully_masked_row_is_as_in_pytorch(backend, tmp_path, boolean):
    model = Function(
        lambda m, x, mask: F.scaled_dot_product_attention(m.layer(x), x, x, mask), layer=nn.Linear(8, 8)
    )
    x, masks = torch.randn(1, 2, 4, 8), [torch.ones(4, 4).tril(diagonal) for diagonal in (0, -1)]
    usual, hard = (mask.bool() if boolean else mask.log() for mask in masks)
    check(model, (x, usual), backend, tmp_path, (x, hard))


@on_each_backend
def test_large_inputs_do_not_overflow(backend, tmp_path):
    model = Function(
        lambda m, x: (m.layer(x / 100), F.logsigmoid(x), torch.logaddexp(x, x), F.softplus(x)),
        layer=nn.Linear(8, 8),
    )
    x = torch.randn(3, 8)
    check(model, (x,), backend, tmp_path, (x.sign() * 110,))


def test_positions_past_their_table_raise():
    model = Function(lambda m, x: x + m.table(torch.arange(x.shape[0])), table=nn.Embedding(100, 2))
    fast = optimize(model, (torch.randn(4, 2),), on="openvino", dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(fast(x := torch.randn(100, 2)), model(x))
    with pytest.raises(IndexError):
        fast(torch.randn(101, 2))


def test_the_plan_says_why_and_ordinary_inputs_trip_no_guard(caplog):
    model = Function(lambda m, x, n: (m.layer(x).relu(), n * n), layer=nn.Linear(8, 8))
    fast = optimize(model, example := (torch.randn(3, 8), torch.tensor([3])), on="openvino")
    plan = fast.plan.to_dict()
    assert [(r["operator"], "C-INT" in r["reason"]) for r in plan["refusals"]] == [("aten.mul", True)]
    assert ("aten.relu", True) in [(g["operator"], "C-EXC-01" in g["reason"]) for g in plan["guards"]]
    with caplog.at_level(logging.INFO, "intarsia"):
        fast(*example)
        assert "guard tripped" not in caplog.text
        fast(example[0] * math.nan, example[1])
        assert "guard tripped" in caplog.text


def test_native_needs_no_guards_on_a_transformer():
    assert optimize(tiny_bert(), (torch.tensor([[1, 2, 3]]),)).plan.guards == []


def test_load_probes_again_only_when_the_backend_has_changed(tmp_path, monkeypatch, caplog):
    model, x = Function(lambda m, x: m.layer(x).relu(), layer=nn.Linear(8, 8)), torch.randn(3, 8)
    optimize(model, (x,)).save(tmp_path / "m.intarsia")
    with caplog.at_level(logging.INFO, "intarsia"):
        intarsia.load(tmp_path / "m.intarsia")
        assert "Probing" not in caplog.text

        def loses_nan(self, region, precisions):
            compiled = Eager().compile(region, precisions)
            return lambda inputs, sizes: [output.nan_to_num() for output in compiled(inputs, sizes)]

        monkeypatch.setattr(Native, "version", lambda self: "a release with a new bug")
        monkeypatch.setattr(Native, "compile", loses_nan)
        loaded = intarsia.load(tmp_path / "m.intarsia")
        assert "Probing" in caplog.text
    assert loaded(with_value(x, math.nan))[0].isnan().all()
