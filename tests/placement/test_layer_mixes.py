"""Each layer gets a precision of its own, from its time and from what its rounding adds to the error."""

import math

import pytest
import torch
from clocks import PRECISION_MS, Priced
from helpers import Function, assert_same, optimize, precisions, relative_error, reloaded
from torch import nn

from intarsia.graph.capture import capture
from intarsia.graph.signature import Signature
from intarsia.placement.pieces.segments import is_heavy
from intarsia.placement.pieces.sensitivity import Sensitivities
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.executable import Choice, Executable, compile_region

GAINS = (0.1, 1.0, 0.1, 0.1)


def branches(last=lambda y: y):
    """No cut parts its layers, and the second makes most of the result."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(128, 128) for _ in GAINS)
    return Function(
        lambda m, x: last(sum(gain * layer(x) for gain, layer in zip(GAINS, m.layers, strict=True))),
        layers=layers,
    )


def by_layer(fast):
    chosen = {node: piece.precision for piece in fast.plan.pieces for node in piece.nodes}
    return [precision for node, precision in chosen.items() if node.startswith("linear")]


@pytest.fixture
def calls():
    random = torch.Generator().manual_seed(1)
    return [(torch.randn(32, 128, generator=random),) for _ in range(4)]


def test_one_backward_pass_gives_the_error_of_rounding_each_layer_alone(calls):
    model, coarse = branches(), Choice("native", "int8")
    signature = Signature.of(model)
    captured = capture(model, signature, [signature.name(calls[0], {})], None)
    graph, evidence = captured.entry.graph, Evidence(captured, Accuracy(1e-2))
    layers = list(filter(is_heavy, graph.nodes))
    found = Sensitivities(graph, layers, [coarse], evidence.judge)
    found.add(evidence.example, compile_region)
    for layer in layers[:2]:
        run = Executable(graph, tuple(coarse if node is layer else Choice("eager") for node in graph.nodes))
        measured = relative_error(run(calls[0], {})[0], model(*calls[0]))
        assert math.sqrt(found.squares[coarse][layer]) == pytest.approx(measured, rel=0.3)


def test_a_looser_tolerance_gives_no_slower_plan_and_the_touchy_layer_goes_last(calls, tmp_path):
    model, (first, unseen, *samples) = branches(), calls
    plans = {t: optimize(model, first, samples=samples, tolerance=t) for t in (1e-3, 4e-3, 5e-2)}
    assert [by_layer(fast) for fast in plans.values()] == [
        ["int16"] * 4,
        ["int8", "int16", "int8", "int8"],
        ["int8"] * 4,
    ]
    assert relative_error(plans[4e-3](*unseen), model(*unseen)) < 4e-3
    assert_same(reloaded(plans[4e-3], tmp_path)(*unseen), plans[4e-3](*unseen), 0)


def test_a_layer_keeps_the_finer_precision_that_is_quicker_for_it(calls):
    def node_ms(node, choice):
        is_odd = (node.name, choice.precision) == ("linear_1", "int8")
        return is_heavy(node) * (5 if is_odd else PRECISION_MS[choice.precision])

    fast = optimize(branches(), calls[0], samples=calls[1:], tolerance=5e-2, clock=Priced(node_ms))
    assert by_layer(fast) == ["int8", "int16", "int8", "int8"]


def test_a_plan_that_fails_on_a_held_out_sample_gives_way_to_a_mix(calls):
    # The shift hides the error, unless the scale is large.
    model = Function(lambda m, x, scale: m.inner(x) * scale + 8, inner=branches())
    first, held_out = (*calls[0], torch.tensor(1.0)), (*calls[1], torch.tensor(100.0))
    fast = optimize(model, first, samples=[held_out], tolerance=4e-3)
    outcomes = {trial.name: trial.outcome for trial in fast.plan.trials}
    assert "held-out" in outcomes["native int8"]
    assert precisions(fast) == {"int8", "int16"}
    assert relative_error(fast(*held_out), model(*held_out)) < 4e-3


def test_pieces_are_measured_apart_where_an_operator_has_no_gradient(calls):
    model = branches(lambda y: y + (y + 500) // 1000)
    model = nn.Sequential(nn.Linear(128, 128), model).eval()
    whole = optimize(model, calls[0], samples=calls[1:], tolerance=5e-2).plan.error
    assert "int8" in precisions(optimize(model, calls[0], samples=calls[1:], tolerance=1.2 * whole))
