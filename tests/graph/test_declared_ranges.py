"""A declared range is covered whole, by as many graphs as it takes, or `optimize` says why not."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from helpers import Function, assert_same, optimize, reloaded
from torch import nn
from torch.export import Dim

import intarsia


def assert_covers(model, example, shapes, others, folder, on="eager", **options):
    fast = optimize(model, (torch.randn(example),), on=on, dynamic_shapes=(shapes,), budget_s=0.5, **options)
    loaded = reloaded(fast, folder)
    for shape in others:
        x = torch.randn(shape)
        assert_same([fast(x), loaded(x)], [model(x)] * 2)
    assert fast.stats["fallbacks"] == 0
    return fast


def graphs(fast):
    return len({trial.entry for trial in fast.plan.trials})


def test_padded_pooling_that_rounds_up(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2, 2, 1, ceil_mode=True)).eval()
    shapes = {2: Dim("h", min=8, max=20), 3: Dim("w", min=8, max=20)}
    every = itertools.product([1], [3], range(8, 21), range(8, 21))
    fast = assert_covers(model, (1, 3, 12, 12), shapes, every, tmp_path, on="native")
    assert fast.plan.ranges == {"h": [8, 20], "w": [8, 20]}


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda m, x: x * 2 if x.shape[0] > 10 else x + 1, 2),
        (lambda m, x: x * 2 if x.shape[0] == 1 else x + 1, 2),
        (lambda m, x: x * 2 if x.shape[0] % 3 else x + 1, 2),
        (lambda m, x: x * 2 if x.shape[0] == 9 else x + 1, 2),
        (lambda m, x: (x, x + 1) if x.shape[0] % 2 else x.view(2, -1) + 1, 4),
        (lambda m, x: x + 1, 1),
    ],
)
def test_branches_on_one_size(forward, count, tmp_path):
    every = [(rows, 2) for rows in range(1, 21)]
    samples = [(torch.randn(rows, 2),) for rows in (1, 9, 15)]
    fast = assert_covers(Function(forward), (6, 2), {0: Dim("n", max=20)}, every, tmp_path, samples=samples)
    assert (graphs(fast), fast.plan.ranges) == (count, {"n": [1, 20]})


def test_a_branch_on_an_example_of_size_one(tmp_path):
    model = Function(lambda m, x: x * 2 if x.shape[0] == 1 else x + 1)
    assert_covers(model, (1,), {0: Dim.DYNAMIC(max=5)}, [(rows,) for rows in range(1, 6)], tmp_path)


def test_a_branch_on_two_sizes(tmp_path):
    model = Function(lambda m, x: x * 2 if x.shape[0] > x.shape[1] else x + 1)
    every = itertools.product(range(1, 13), repeat=2)
    assert_covers(model, (9, 8), {0: Dim("a", max=12), 1: Dim("b", max=12)}, every, tmp_path)


def test_a_far_branch_in_a_range_with_no_end(tmp_path):
    model = Function(lambda m, x: x * 2 if x.shape[0] > 50_000 else x + 1)
    assert_covers(model, (4,), {0: Dim("n")}, [(1,), (50_000,), (50_001,), (90_000,)], tmp_path)


def test_a_declared_multiple_needs_no_graph_for_other_sizes(tmp_path):
    model = Function(lambda m, x: x * 2 if x.shape[0] % 4 else x + 1)
    assert graphs(assert_covers(model, (8,), {0: 4 * Dim("n", max=9)}, [(4,), (36,)], tmp_path)) == 1


def test_sizes_that_the_model_refuses_are_left_out(tmp_path):
    model = Function(lambda m, x: x.view(-1, 8) * (2 if x.shape[0] % 16 else 3))
    fast = assert_covers(model, (32,), {0: Dim("n", max=99)}, [(n,) for n in range(8, 99, 8)], tmp_path)
    assert any("the model itself fails" in note for note in fast.plan.notes)


def test_a_size_that_export_fixes_gets_a_graph_each_or_a_reason(tmp_path):
    model = Function(lambda m, x: x / len(x))
    assert_covers(model, (2,), {0: Dim("n", max=4)}, [(1,), (2,), (3,), (4,)], tmp_path)
    with pytest.raises(intarsia.IntarsiaError, match=r"can't be covered.*only one size of n.*len\(x\)"):
        optimize(model, (torch.randn(2),), dynamic_shapes=({0: Dim("n", max=500)},))


def test_too_many_graphs_are_refused(monkeypatch):
    monkeypatch.setattr("intarsia.graph.range_cover.MOST_GRAPHS", 2)
    model = Function(lambda m, x: x + sum(bool(x.shape[0] > limit) for limit in (4, 8)))
    with pytest.raises(intarsia.IntarsiaError, match=r"another graph for n 9 .* more than 2 graphs"):
        optimize(model, (torch.randn(3),), dynamic_shapes=({0: Dim("n", max=20)},))


def test_a_split_refuses_a_range_that_takes_two_graphs():
    model = Function(lambda m, x: x * 2 if x.shape[0] > 4 else x + 1)
    with pytest.raises(intarsia.IntarsiaError, match=r"spread as one graph.*\(5,\) need another"):
        intarsia.optimize(
            model, (torch.randn(3),), dynamic_shapes=({0: Dim("n", max=9)},), devices=["cores:0"]
        )


def test_a_range_that_was_only_guessed_is_narrowed_and_says_so():
    model, x = Function(lambda m, x: x * 2 if x.shape[0] % 2 else x + 1), torch.randn(9)
    fast = optimize(model, (x[:4],), samples=[(x[:8],)], on="eager")
    assert graphs(fast) == 1 and any("must also meet" in note for note in fast.plan.notes)


def test_all_graphs_update_one_state_and_store_each_weight_once(tmp_path):
    def forward(m, x):
        m.calls.add_(1)
        return (m.odd if x.shape[0] % 2 else m.even)(m.first(x)) * m.calls

    def make():
        model = Function(forward, first=nn.Linear(256, 256), odd=nn.Linear(256, 2), even=nn.Linear(256, 2))
        model.register_buffer("calls", torch.zeros(1))
        return model

    model, inputs = make(), [torch.randn(rows, 256) for rows in (2, 3, 4, 5, 11)]
    fast = optimize(model, (inputs[0],), on="eager", dynamic_shapes=({0: Dim("n", max=8)},), budget_s=0.5)
    for module in (reloaded(fast, tmp_path), fast):
        reference = copy.deepcopy(model)
        assert_same(list(map(module, inputs[:4])), list(map(reference, inputs[:4])))
    assert (tmp_path / "model.intarsia").stat().st_size < 1.2 * model.first.weight.nbytes
    with pytest.raises(intarsia.IntarsiaError, match=r"none of its . graphs.*outside the range"):
        reloaded(fast, tmp_path)(inputs[4])
    with pytest.warns(intarsia.FallbackWarning):
        assert_same(reloaded(fast, tmp_path, model=make())(inputs[4]), reference(inputs[4]))


def test_a_file_of_format_version_2_still_opens():
    loaded = intarsia.load(Path(__file__).parents[1] / "data" / "version_2.intarsia")
    for rows in range(1, 9):
        x = torch.randn(rows, 2)
        assert_same(loaded(x), x @ torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * (2 if rows % 2 else -1), 1e-6)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool1d(2), nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True)], ids=["plain", "ceil"]
)
def test_max_pooling_in_one_dimension(pool, tmp_path):
    model, lengths = nn.Sequential(nn.Conv1d(2, 4, 3), pool).eval(), (16, 17, 33, 512)
    assert_covers(model, (1, 2, 64), {2: Dim("n", min=16, max=512)}, [(1, 2, n) for n in lengths], tmp_path)
