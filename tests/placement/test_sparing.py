"""What the search spares itself, and the threads that it spares the machine."""

import pytest
import torch
from clocks import Priced
from helpers import assert_same, mlp, nodes_on, optimize, reloaded

from intarsia import backends
from intarsia.backends.eager import Eager
from intarsia.native import program
from intarsia.placement.search import bounds

RIVALS = ("second", "third", "slowest_to_compile")


def search(monkeypatch, products_ms, rivals_ms, last_ms=100, leader=Eager, **options):
    """The leader takes 10 ms. Gives the module, and the rivals that were left out on an estimate."""
    kinds = {"leader": leader} | {
        name: type(name, (Eager,), {"compile_seconds": lambda *_, n=n: 10 + n})
        for n, name in enumerate(RIVALS)
    }
    times = dict(zip(kinds, (10, rivals_ms, rivals_ms, last_ms), strict=True))
    find = backends.find
    monkeypatch.setattr(backends, "known", lambda: list(kinds))
    monkeypatch.setattr(backends, "find", lambda name: kinds[name]() if name in kinds else find(name))
    monkeypatch.setattr(bounds.Bounds, "_products_ms", products_ms)
    monkeypatch.setattr(bounds, "_FEWEST_FLOPS", 0)
    monkeypatch.setattr("intarsia.files.recall", lambda *_: None)
    monkeypatch.setattr("intarsia.placement.search.field.probe", lambda *_: {})
    clock = Priced(lambda node, choice: times.get(choice.backend, 100))
    options = {"backends": None, "budget_s": 600, "clock": clock, **options}
    fast = optimize(torch.nn.Linear(4, 4).eval(), (torch.randn(2, 4),), **options)
    return fast, [trial.name for trial in fast.plan.trials if "not tried: estimated" in trial.outcome]


@pytest.mark.parametrize(
    ("products_ms", "rivals_ms", "options", "spared"),
    [
        (11, 20, {}, list(RIVALS)),
        (8, 20, {}, ["slowest_to_compile", "a mix of backends"]),
        (8, 12, {}, []),
        (3, 20, {}, []),
        (11, 20, {"backends": ["leader", *RIVALS]}, []),
        (11, 20, {"budget_s": 3600}, []),
    ],
)
def test_a_backend_is_left_out_only_if_it_cannot_catch_up(
    monkeypatch, products_ms, rivals_ms, options, spared
):
    fast, left_out = search(monkeypatch, products_ms, rivals_ms, last_ms=9, **options)
    assert left_out == spared
    assert nodes_on(fast, "leader" if spared else "slowest_to_compile")


def test_a_leader_that_a_held_out_sample_overrules_keeps_no_backend_out(monkeypatch):
    class WrongOnLargeInputs(Eager):
        def compile(self, region, precisions):
            compiled = super().compile(region, precisions)
            return lambda inputs, sizes: compiled([inputs[0].clamp(max=50)], sizes)

    samples = [(torch.full((2, 4), 100.0),), (torch.randn(2, 4),)]
    fast, left_out = search(monkeypatch, 11, 20, leader=WrongOnLargeInputs, samples=samples)
    assert not left_out and not nodes_on(fast, "leader")


def test_the_estimate_is_measured_and_the_plan_gives_its_ground(monkeypatch):
    monkeypatch.setattr(backends, "known", lambda: ["native", "inductor"])
    instant = Priced(lambda node, choice: 0)
    fast = optimize(mlp(256, 1024), (torch.randn(512, 256),), backends=None, clock=instant, budget_s=120)
    assert "its products' time at the best rate" in str(fast.plan)


@pytest.mark.parametrize(("times", "threads"), [({4: 10, 2: 7, 1: 9}, 2), ({4: 9.8, 2: 12}, None)])
def test_fewer_threads_are_kept_where_they_win_but_not_for_larger_calls(
    monkeypatch, tmp_path, times, threads
):
    class ByThreads(Priced):
        def turn_ms(self, contender, call, seconds):
            count = contender.partition(", ")[2].partition(" ")[0]
            return times[int(count)] if count else 10 if contender.startswith("native") else 100

    model, x, bound = mlp(128, 256), torch.randn(64, 128), []
    monkeypatch.setattr(program, "_Binding", lambda *f, kind=program._Binding: bound.append(f[1]) or kind(*f))
    options = {"dynamic_shapes": ({0: torch.export.Dim("n", max=1024)},), "tolerance": 1e-5, "budget_s": 600}
    (clock := ByThreads()).name = str(times)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    for _ in ("searched", "recalled"):
        fast = optimize(model, (x,), clock=clock, **options)
    for module in (fast, reloaded(fast, tmp_path)):
        assert [piece.threads for piece in module.plan.pieces] == [threads]
        for rows, expected in ((63, threads or 8), (1000, 8)):
            assert_same(module(y := torch.randn(rows, 128)), model(y))
            assert bound[-1] == expected
