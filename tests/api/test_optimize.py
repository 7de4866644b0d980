"""`intarsia.optimize`: its promises about the model, the error and the search."""

import copy
import inspect
import json
import logging

import pytest
import torch
from clocks import Priced
from helpers import (
    Function,
    assert_same,
    mlp,
    nodes_on,
    optimize,
    precisions,
    python,
    relative_error,
    reloaded,
)
from torch import nn

import intarsia
from intarsia import backends
from intarsia.backends.eager import Eager
from intarsia.placement.pieces.segments import is_heavy
from intarsia.placement.search import field
from intarsia.timing import Deadline


@pytest.fixture
def install(monkeypatch):
    """Add backends to the table, as an entry point would."""
    extra, find, known = {}, backends.find, backends.known()
    monkeypatch.setattr(backends, "known", lambda: [*known, *extra])
    monkeypatch.setattr(backends, "find", lambda name: extra[name]() if name in extra else find(name))
    return extra.update


def stack(layers=6, width=256):
    blocks = [
        Function(lambda m, x: x + m.layer(x).tanh(), layer=nn.Linear(width, width)) for _ in range(layers)
    ]
    return nn.Sequential(*blocks).eval()


def rows(count, width=256):
    return [(torch.randn(16, width),) for _ in range(count)]


def test_every_backend_is_raced_and_the_plan_is_json():
    model, x = mlp(), torch.randn(4, 16)
    fast = intarsia.optimize(model, (x,), budget_s=400)
    plan = json.loads(json.dumps(fast.plan.to_dict(), allow_nan=False))
    assert set(plan["baselines_ms"]) == set(backends.names())
    assert plan["error"] <= plan["tolerance"] == 1e-3
    assert plan["latency_ms"] > 0
    assert all(
        {"entry", "nodes", "backend", "precision", "device"} <= piece.keys() for piece in plan["pieces"]
    )
    assert all(name in str(fast.plan) for name in (*backends.names(), "wider margin"))
    assert_same(fast(x), model(x))


@pytest.mark.parametrize("large", [False, True])
def test_the_model_is_untouched_and_the_result_is_a_snapshot(monkeypatch, large):
    if large:
        monkeypatch.setattr(field, "LARGE_BYTES", 0)
    model, x = nn.Sequential(mlp(16, 20_000), nn.LayerNorm(16)).eval(), torch.randn(4, 16)
    before, generator, expected = copy.deepcopy(model.state_dict()), torch.get_rng_state(), model(x)
    fast = optimize(model, (x,))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(fast(x), expected)


def test_the_result_is_an_inference_module_with_the_models_signature():
    class Scaled(nn.Module):
        def forward(self, x, scale=2.0, *, shift=None):
            return x * scale if shift is None else x * scale + shift

    x = torch.randn(3)
    fast = optimize(Scaled().eval(), (x,), {"shift": x})
    assert isinstance(fast, nn.Module)
    assert inspect.signature(fast.forward) == inspect.signature(Scaled().forward)
    assert_same(fast(shift=-x, x=x, scale=2.0), x)
    assert fast.eval() is fast.to("cpu") is fast
    for misuse in (fast.train, fast.half):
        with pytest.raises(intarsia.IntarsiaError):
            misuse()


def test_int16_is_used_within_the_tolerance_and_never_at_1e_5():
    model, (example, unseen, *samples) = stack(), rows(6)
    fast = optimize(model, example, samples=samples)
    assert precisions(fast) == {"int16"}
    assert fast.plan.to_dict()["held_out_samples"] == 2
    assert 1e-5 < relative_error(fast(*unseen), model(*unseen)) < 1e-3
    exact = optimize(model, example, samples=samples, tolerance=1e-5)
    assert precisions(exact) == {"fp32"}
    assert relative_error(exact(*unseen), model(*unseen)) < 1e-5


def test_a_mix_that_the_budget_left_out_is_listed_and_a_larger_budget_finds_it(monkeypatch):
    model, (example, *samples) = stack(), rows(5)
    clock = Priced(lambda node, choice: (10 if choice.precision == "fp32" else 9) * is_heavy(node))
    options = {"samples": samples, "clock": clock}
    options["tolerance"] = 0.9 * optimize(model, example, **options).plan.error
    with monkeypatch.context() as patch:
        patch.setattr("intarsia.placement.job.Deadline", lambda _: Deadline(0))
        hurried = optimize(model, example, budget_s=10, **options)
    assert precisions(hurried) == {"fp32"}
    assert any("mix" in trial.name and "not tried" in trial.outcome for trial in hurried.plan.trials)
    assert precisions(optimize(model, example, budget_s=600, **options)) == {"fp32", "int16"}


@pytest.mark.parametrize("is_time_up", [False, True])
def test_a_tolerance_in_between_gives_a_mix_of_precisions(is_time_up, monkeypatch):
    model, (example, unseen, *samples) = stack(), rows(6)
    tolerance = 0.9 * optimize(model, example, samples=samples).plan.error
    if is_time_up:
        # As after a capture that took the whole budget.
        monkeypatch.setattr("intarsia.placement.job.Deadline", lambda _: Deadline(0))
        monkeypatch.setattr("intarsia.placement.search.mixes._OVERTIME", 0)
        monkeypatch.setattr("intarsia.files.recall", lambda *_: None)
        tolerance *= 0.99
    fast = optimize(model, example, samples=samples, tolerance=tolerance, budget_s=600)
    assert precisions(fast) == {"fp32", "int16"}
    assert relative_error(fast(*unseen), model(*unseen)) < tolerance


def test_each_piece_goes_to_the_backend_that_is_fastest_at_it(install):
    def node_ms(node, choice):
        return 5 * (
            (choice.backend, node.kind) in {("convolver", "aten.linear"), ("multiplier", "aten.conv1d")}
        )

    install(convolver=Eager, multiplier=Eager)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    x = torch.randn(1, 4, 8)
    fast = optimize(model, (x,), backends=["convolver", "multiplier"], clock=Priced(node_ms), budget_s=600)
    assert (nodes_on(fast, "convolver"), nodes_on(fast, "multiplier")) == (
        ["conv1d", "conv1d_1"],
        ["linear", "linear_1"],
    )
    assert_same(fast(x), model(x))


def test_a_held_out_sample_can_overrule_the_choice(monkeypatch):
    # As on a runtime that rounds every row.
    monkeypatch.setattr("intarsia.placement.planner.envelopes", lambda *_: {})
    layer = nn.Linear(256, 256, bias=False).eval()
    layer.weight.data[:, 0] = 0
    example, usual, hard = rows(3)
    hard[0][:, 0] = 1e4
    fast = optimize(layer, example, samples=[hard, usual])
    assert precisions(fast) == {"fp32"}
    assert "held-out" in str(fast.plan)


def test_what_feeds_an_integer_output_stays_at_full_precision():
    model = Function(lambda m, x: (m.a(x).argmax(-1), m.b(x)), a=nn.Linear(256, 9), b=nn.Linear(256, 9))
    pieces = optimize(model, rows(1)[0]).plan.to_dict()["pieces"]
    by_node = {node: piece["precision"] for piece in pieces for node in piece["nodes"]}
    assert (by_node["linear"], by_node["linear_1"]) == ("fp32", "int16")


def test_a_metric_replaces_the_measure():
    model = Function(lambda m, x: {"y": m.layer(x)}, layer=nn.Linear(256, 256))

    def largest_difference(reference, result):
        return 1000 * (reference["y"] - result["y"]).abs().max()

    # int8 scores about 20.
    strict, loose = (optimize(model, rows(1)[0], metric=largest_difference, tolerance=t) for t in (0.05, 5))
    assert (precisions(strict), precisions(loose)) == ({"fp32"}, {"int16"})
    assert 0.05 < loose.plan.error < 5


@pytest.mark.parametrize("fault", ["crashes", "lies"])
def test_only_the_node_that_a_backend_gets_wrong_goes_to_eager(install, fault):
    class Faulty(Eager):
        def version(self):
            return fault

        def compile(self, region, precisions):
            compiled = super().compile(region, precisions)
            if all(node.kind != "aten.gelu" for node in region.nodes):
                return compiled
            if fault == "crashes":
                raise RuntimeError("internal error 17")
            return lambda inputs, sizes: [output + 1 for output in compiled(inputs, sizes)]

    install(faulty=Faulty)
    model, x = mlp(), torch.randn(4, 16)
    fast = optimize(model, (x,), on="faulty")
    assert (nodes_on(fast, "eager"), nodes_on(fast, "faulty")) == (["gelu"], ["linear", "linear_1"])
    assert ("internal error 17" if fault == "crashes" else "differs from PyTorch's") in str(fast.plan)
    assert_same(fast(x), model(x))


def test_eager_wins_when_it_is_fastest_unless_it_is_excluded(install):
    install(sluggish=Eager)
    model, x, clock = mlp(), torch.randn(4, 16), Priced(lambda node, choice: choice.backend == "sluggish")
    both = optimize(model, (x,), backends=["eager", "sluggish"], clock=clock, budget_s=600)
    assert both.plan.baselines_ms["sluggish"] and not nodes_on(both, "sluggish")
    assert not nodes_on(optimize(model, (x,), on="sluggish", clock=clock), "eager")


@pytest.mark.parametrize("in_parts", [False, True])
def test_the_model_as_it_is_wins_if_nothing_is_faster_unless_eager_is_excluded(tmp_path, in_parts):
    model, (x,), quick = stack(2), rows(1)[0], Priced(original_ms=1)
    if in_parts:
        model = Function(lambda m, x: m.layers(x if x.sum() > 0 else -x), layers=model)
    for _ in ("searched", "recalled"):
        fast = optimize(model, (x,), backends=["eager", "native"], clock=quick)
        assert fast.plan.runs_original and "Nothing was faster" in str(fast.plan)
        assert fast.plan.latency_ms == fast.plan.baselines_ms["eager"] and "int16" in precisions(fast)
    assert torch.equal(fast(x), model(x))
    assert fast.stats == {"optimized_calls": 1, "fallbacks": 0}
    if in_parts:
        assert torch.equal(reloaded(fast, tmp_path, model=model)(x), model(x))
    else:
        other = copy.deepcopy(model)
        other.register_forward_hook(lambda module, args, y: 2 * y)
        assert 1e-5 < relative_error(reloaded(fast, tmp_path, model=other)(x), model(x)) < 1e-3
    for options in ({"clock": quick}, {"backends": ["eager", "native"]}):
        assert 1e-5 < relative_error(optimize(model, (x,), **options)(x), model(x)) < 1e-3


def through_an_attribute(m, x):
    m.hidden = m.layer(x)
    return m.hidden.relu() + m.hidden


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (through_an_attribute, "sets its attribute"),
        (lambda m, x: (m.layer(x), x.view(-1)), "view of its input"),
        (lambda m, x: (m.layer(x), m.layer.bias), "returns a weight"),
        (lambda m, x: (m.layer(x),) * 2, "one tensor twice"),
        (lambda m, x: m.layer(x), "hooks"),
    ],
)
def test_a_faster_model_does_not_win_if_its_calls_would_break_a_promise(function, cause):
    model = Function(function, layer=nn.Linear(16, 16))
    if cause == "hooks":
        model.layer.register_forward_hook(lambda module, args, y: 2 * y)
    plan = optimize(model, (torch.randn(2, 16),), on="eager", clock=Priced(original_ms=1)).plan
    assert not plan.runs_original and cause in plan.trials[0].outcome


def test_a_faster_model_that_is_too_inexact_itself_does_not_win():
    model, x = mlp(64, 256).bfloat16(), torch.randn(8, 64).bfloat16()
    plan = optimize(model, (x,), on="eager", clock=Priced(original_ms=1)).plan
    assert not plan.runs_original
    assert (plan.trials[0].name, plan.trials[0].outcome) == ("original model", "too inexact")


def test_the_model_as_it_is_races_at_the_ends_of_the_ranges_too():
    class SlowAtTheEnds(Priced):
        def turn_ms(self, contender, call, seconds):
            if contender != "original model":
                return 10
            return 9 if len(call.args[0]) == 6 else 100

    shapes = ({0: torch.export.Dim("batch", max=50)},)
    plan = optimize(
        mlp(), (torch.randn(6, 16),), on="eager", clock=SlowAtTheEnds(), dynamic_shapes=shapes
    ).plan
    assert plan.baselines_ms["eager"] < plan.latency_ms and not plan.runs_original


def test_a_tolerance_that_no_named_backend_meets_falls_back_aloud():
    model, (x,) = stack(2), rows(1)[0]
    with pytest.warns(intarsia.FallbackWarning, match="runs eagerly"):
        fast = optimize(model, (x,), tolerance=0)
    assert torch.equal(fast(x), model(x))


def test_what_does_not_fit_the_budget_is_skipped_and_listed():
    trials = intarsia.optimize(mlp(), (torch.randn(6, 16),), budget_s=2).plan.to_dict()["trials"]
    assert "not tried" in next(trial["outcome"] for trial in trials if trial["name"] == "inductor")


def test_a_second_run_takes_the_plan_from_the_cache(caplog):
    model, x = mlp(), torch.randn(5, 16)
    first = optimize(model, (x,))
    with caplog.at_level(logging.INFO, "intarsia"):
        second = optimize(model, (x,))
    assert "Racing" not in caplog.text
    assert (second.plan.pieces, second.plan.latency_ms) == (first.plan.pieces, first.plan.latency_ms)
    assert "cache" in str(second.plan)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_is_judged_against_its_weights_in_fp32(tmp_path, dtype):
    model, x = mlp(256, 1024).to(dtype), torch.randn(8, 256).to(dtype)
    fast = optimize(model, (x,), tolerance=1e-5)
    expected = copy.deepcopy(model).float()(x.float())
    assert fast.plan.eager_error == pytest.approx(relative_error(model(x), expected))
    for module in (fast, reloaded(fast, tmp_path)):
        assert_same(module(x), expected.to(dtype), 2e-4)
    assert (tmp_path / "model.intarsia").stat().st_size < 1.25 * sum(p.nbytes for p in model.parameters())


def test_it_works_inside_inference_mode():
    with torch.inference_mode():
        model, x = mlp(), torch.randn(4, 16)
        assert_same(optimize(model, (x,))(x), model(x))


X = torch.zeros(4, 16)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (mlp().train(), (X,), {}, r"training mode.*model\.eval\(\)"),
        (torch.jit.script(mlp()), (X,), {}, "TorchScript"),
        ("bert", (X,), {}, "must be a torch.nn.Module"),
        (mlp(), "text", {}, "must be a tuple"),
        (mlp(), (X.numpy(),), {}, "holds no tensor"),
        (mlp(), (X, X), {}, "takes 1 positional"),
        (mlp(), (torch.zeros(4, 3),), {}, "model itself fails"),
        (mlp(), (X,), {"samples": X}, "list of inputs"),
        (mlp(), (X,), {"samples": ["text"]}, r"samples\[0\]"),
        (mlp(), (X,), {"samples": [(X.double(),)]}, "model itself fails|dtype"),
        (mlp(), (X,), {"samples": [(torch.zeros(4, 3),)]}, "model itself fails"),
        (mlp(), (X,), {"tolerance": -1}, "at least 0"),
        (mlp(), (X,), {"tolerance": float("nan")}, "at least 0"),
        (mlp(), (X,), {"budget_s": 0}, "above 0"),
        (mlp(), (X,), {"backends": ["onnxruntim"]}, "Did you mean 'onnxruntime'"),
        (mlp(), (X,), {"backends": []}, "at least one"),
        (mlp(), (X,), {"metric": lambda a, b: a - b}, "must return one number"),
        (mlp(), (X,), {"dynamic_shapes": {"inptu": {}}}, "Did you mean 'input'"),
        (mlp(), (X,), {"dynamic_shapes": ({5: torch.export.Dim("n")},)}, "dimension 5"),
    ],
)
def test_bad_input_gets_a_clear_error(model, args, options, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        intarsia.optimize(model, args, **{"backends": ["eager"], "budget_s": 5, **options})


def test_importing_the_package_loads_and_changes_nothing():
    script = "import os, sys; e = dict(os.environ); import intarsia.cli\n"
    script += "print('torch' in sys.modules, e == os.environ)"
    assert python("-c", script).stdout.split() == ["False", "True"]


def test_a_range_reaches_the_smallest_sample_of_a_model_that_takes_indices():
    model = Function(lambda m, x, at: m.layer(x)[at], layer=nn.Linear(4, 4))
    example, small, large = ((torch.randn(n, 4), torch.tensor([0, n - 1])) for n in (20, 5, 100))
    fast = optimize(model, example, samples=[small, large], on="eager")
    assert list(fast.plan.ranges.values()) == [[5, 100]]
    assert_same(fast(*small), model(*small))
