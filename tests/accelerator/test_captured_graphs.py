from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Function, graph_of, mlp

from intarsia.runtime import captured
from intarsia.runtime.buckets import bucket_of
from intarsia.runtime.captured import Captured, capture_refusal


class Doubling:
    def __init__(self):
        self.calls = 0

    def __call__(self, inputs, sizes):
        self.calls += 1
        return [inputs[0] * 2]


def call(replaying, x):
    return replaying([x], {"length": len(x)})[0]


def test_a_replay_runs_no_python_and_leaves_earlier_results_alone(device):
    replaying = Captured(function := Doubling(), device)
    inputs = [torch.randn(length, device=device) for length in (3, 5) * 5]
    results = [call(replaying, x) for x in inputs[:4]]
    calls = function.calls
    results += [call(replaying, x) for x in inputs[4:]]
    assert function.calls == calls
    assert all(torch.equal(y, 2 * x) for x, y in zip(inputs, results, strict=True))


def test_threads_on_streams_of_their_own_get_their_own_answers(device):
    replaying = Captured(Doubling(), device)

    def work(number):
        with torch.Stream(device):
            x = torch.full((2**16,), float(number), device=device)
            results = [call(replaying, x) for _ in range(20)]
            return all(bool((y == 2 * number).all()) for y in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_only_so_many_shapes_are_kept(device, monkeypatch):
    monkeypatch.setattr(captured, "_MOST_SHAPES", 2)
    replaying = Captured(Doubling(), device)
    for length in (1, 1, 2, 2, 3, 3, 4, 5, 1, 1, 1):
        assert call(replaying, torch.ones(length, device=device)).sum() == 2 * length
        assert len(replaying._recordings) <= 2


def test_a_graph_made_in_inference_mode_replays_outside_it(device):
    replaying, x = Captured(Doubling(), device), torch.ones(3, device=device)
    with torch.inference_mode():
        for _ in range(3):
            call(replaying, x)
    assert call(replaying, x + 1).sum() == 12


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x[x > 0].sum(), lambda m, x: x + torch.rand_like(x), lambda m, x: x * x.sum().item()],
)
def test_what_needs_the_host_is_not_captured(device, function):
    x = torch.randn(4, 16, device=device)
    assert capture_refusal(graph_of(Function(function), x))
    assert capture_refusal(graph_of(mlp().to(device), x)) is None


def test_buckets_are_few_and_waste_little():
    assert len({bucket_of(length) for length in range(1, 8193)}) < 64
    assert all(length <= bucket_of(length) <= max(length + 15, length * 1.125) for length in range(1, 8193))
