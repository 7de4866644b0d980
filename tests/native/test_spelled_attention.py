"""Attention that a model spells out runs in the attention kernel, and keeps the meaning of its steps."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import Function, graph_of, optimize, relative_error
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from intarsia.graph.envelopes import envelopes
from intarsia.native.host_target import host_target
from intarsia.native.lowering import lower
from intarsia.native.program import Program

LOWEST = torch.finfo(torch.float32).min


def spellings(m, q, k, v, bias, hidden):
    """Each has a query of its own, since capture would merge equal products."""
    heads, length = q.shape[1:3]
    flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))
    regrouped = (flat_q @ (flat_k.mT / 4)).view(-1, heads, length, length)
    return (
        (q @ k.mT / 4 + bias + hidden * LOWEST).softmax(-1) @ v,
        (bias + (q + 1) @ k.mT * m.scale).masked_fill(hidden, -math.inf).softmax(3) @ v,
        (((q - 1) @ k.mT).masked_fill(hidden, -1e4) / 8).softmax(-1) @ v,
        torch.where(~hidden, (q / 3) @ k.mT, LOWEST).softmax(-1) @ v,
        torch.bmm((regrouped + bias).masked_fill(hidden, LOWEST).softmax(-1).flatten(0, 1), flat_v),
        torch.baddbmm(bias[0], flat_q, flat_k.mT, beta=0.5, alpha=0.25).softmax(-1) @ flat_v,
    )


def look_alikes(m, q, k, v, bias, hidden):
    shown = (q @ k.mT).softmax(-1)
    return (
        shown,
        shown @ v,
        ((q + 1) @ k.mT).softmax(-2) @ v,
        ((q + 2) @ k.mT + bias).masked_fill(hidden, -30).softmax(-1) @ v,
        ((q + 3) @ k.mT).masked_fill(hidden, 0).softmax(-1) @ v,
        ((q - 1) @ k.mT * bias).softmax(-1) @ v,
        ((q - 2) @ k.mT).softmax(-1) @ v[:1],
    )


def inputs(batch, length):
    """One query sees no key at all."""
    hidden = torch.rand(batch, 1, length, length) < 0.3
    hidden[0, 0, 1] = True
    return [*torch.randn(3, batch, 3, length, 16), torch.randn(3, length, length), hidden]


def captured(function):
    model, length = Function(function, scale=torch.tensor(0.2)), Dim("length")
    shapes = {name: {0: Dim("batch"), 2: length} for name in "012"}
    shapes |= {"3": {1: length, 2: length}, "4": {0: Dim("batch"), 2: length, 3: length}}
    return model, graph_of(model, *inputs(2, 11), dynamic_shapes=shapes)


def attentions_in(graph):
    return [step.kernel.name for step in lower(graph, {}, host_target()).steps].count("attention")


@pytest.fixture(scope="module")
def spelled():
    return captured(spellings)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("int16", 5e-3)])
def test_each_spelling_gives_pytorchs_result(spelled, precision, limit):
    model, graph = spelled
    assert attentions_in(graph) == 6
    program = Program(graph, {node.name: precision for node in graph.nodes}, host_target())
    for batch, length in ((1, 3), (2, 131)):
        given = inputs(batch, length)
        given[1][-1, 2, 2, 0] = math.nan
        actual = program(given, {"batch": batch, "length": length})
        torch.testing.assert_close(actual, list(model(*given)), rtol=limit, atol=limit, equal_nan=True)


def test_a_bias_that_is_the_same_everywhere_still_counts():
    def drowned(m, q, k, v, bias, hidden):
        return (q @ k.mT + torch.full_like(bias, LOWEST)).softmax(-1) @ v

    (model, graph), given = captured(drowned), inputs(2, 20)
    assert attentions_in(graph) == 1
    (actual,) = Program(graph, {}, host_target())(given, {"batch": 2, "length": 20})
    torch.testing.assert_close(actual, model(*given))


def test_keys_unlike_the_verified_ones_are_not_rounded(spelled):
    model, graph = spelled
    sizes, given = {"batch": 2, "length": 60}, inputs(2, 60)
    graph = replace(graph, envelopes=envelopes(graph, [(given, sizes)]))
    program = Program(graph, {node.name: "int16" for node in graph.nodes}, host_target())
    assert 1e-5 < relative_error(program(given, sizes)[0], model(*given)[0]) < 1e-3
    given[1] *= 3
    assert relative_error(program(given, sizes)[0], model(*given)[0]) < 1e-5


def test_attention_ahead_of_an_integer_result_is_not_rounded():
    def chosen(m, x):
        return m.other(x), ((x @ x.mT).softmax(-1) @ x).argmax(-1)

    fast = optimize(Function(chosen, other=nn.Linear(8, 8)), (torch.randn(1, 50, 8),))
    precisions = {
        node: piece["precision"] for piece in fast.plan.to_dict()["pieces"] for node in piece["nodes"]
    }
    assert (precisions["linear"], precisions["matmul_1"]) == ("int16", "fp32")


def test_what_only_looks_like_attention_is_left_as_it_is():
    (model, graph), given = captured(look_alikes), inputs(2, 20)
    assert attentions_in(graph) == 0
    actual = Program(graph, {}, host_target())(given, {"batch": 2, "length": 20})
    torch.testing.assert_close(actual, list(model(*given)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-6), ("int16", 3e-4)])
def test_a_sliding_window_and_a_matrix_for_each_head(precision, limit):
    def windowed(m, q, k, v):
        distances = torch.arange(300)[:, None] - torch.arange(300)
        window = F.scaled_dot_product_attention(q, k, v, attn_mask=distances.abs() <= 21)
        return window, q @ m.positions, torch.bmm(k[0], m.positions[0, 0].expand(3, -1, -1))

    model, given = (
        Function(windowed, positions=torch.randn(1, 3, 16, 50)),
        list(torch.randn(3, 2, 3, 300, 16)),
    )
    graph = graph_of(model, *given)
    assert "matmul" not in [step.kernel.name for step in lower(graph, {}, host_target()).steps]
    actual = Program(graph, {node.name: precision for node in graph.nodes}, host_target())(given, {})
    assert max(map(relative_error, actual, model.double()(*(x.double() for x in given)))) < limit


def test_a_bias_that_is_cut_to_one_row_by_the_length_broadcasts():
    """As MPT cuts its ALiBi."""
    model = Function(lambda m, x: x + m.slopes[: torch.sym_min(1, x.shape[0])], slopes=torch.randn(40, 4))
    graph, x = graph_of(model, torch.randn(5, 4), dynamic_shapes={"0": {0: Dim("length")}}), torch.randn(9, 4)
    torch.testing.assert_close(Program(graph, {}, host_target())([x], {"length": 9})[0], model(x))


def test_a_span_of_positions_in_a_tensor_stays_a_size():
    """As the first DeBERTa has it."""

    def relative(m, x):
        span = torch.tensor(min(x.shape[0], 8))
        distances = torch.arange(x.shape[0])[:, None] - torch.arange(x.shape[0])
        return (x @ m.positions[8 - span : 8 + span, :].T).gather(
            1, (distances + span).clamp(0, span * 2 - 1)
        )

    model = Function(relative, positions=torch.randn(16, 4))
    graph = graph_of(model, torch.randn(5, 4), dynamic_shapes={"0": {0: Dim("length", max=20)}})
    program = Program(graph, {}, host_target())
    for x in (torch.randn(3, 4), torch.randn(13, 4)):
        torch.testing.assert_close(program([x], {"length": len(x)})[0], model(x))
