"""What tracing takes for granted in silence. Each model must give PyTorch's answer, optimized or not."""

import copy

import pytest
import torch
from helpers import Function, assert_same, optimize, reloaded
from torch import nn
from torch.export import Dim

import intarsia
from intarsia.backends.native import Native

pytestmark = pytest.mark.filterwarnings("ignore::intarsia.FallbackWarning")


def remembers_the_last_input(m, x):
    y, m.kept = m.layer(x) + (0 if m.kept is None else x - m.kept), x.clone()
    return y


def remembers_the_first_input(m, x):
    m.kept = x.mean(0) if m.kept is None else m.kept
    return m.layer(x - m.kept)


def writes_through_a_view(m, x):
    m.whole.add_(1)
    return m.layer(x) * m.part.sum()


def sets_a_childs_attribute(m, x):
    m.child.scale = 1.0 if x.sum() > 0 else 5.0
    return m.child(x)


def reads_a_childs_attribute(m, x):
    y = m.stasher(x * x if x.sum() > 0 else x)
    return y + m.stasher.kept


def views_a_childs_result(m, x):
    return m.turner(x * x if x.sum() > 0 else x).view(-1)


def stash(m, x):
    m.kept = x * 2
    return m.layer(x)


@pytest.mark.parametrize(
    "forward",
    [
        remembers_the_last_input,
        remembers_the_first_input,
        writes_through_a_view,
        sets_a_childs_attribute,
        reads_a_childs_attribute,
        views_a_childs_result,
    ],
)
def test_a_sequence_of_calls(forward, tmp_path):
    model = Function(
        forward,
        layer=nn.Linear(4, 4),
        kept=None,
        child=Function(lambda m, x: m.layer(x) * m.scale, layer=nn.Linear(4, 4), scale=1.0),
        stasher=Function(stash, layer=nn.Linear(4, 4), kept=None),
        turner=Function(lambda m, x: m.layer(x).T.contiguous(), layer=nn.Linear(4, 4)),
    )
    model.register_buffer("whole", torch.ones(4))
    model.register_buffer("part", model.whole[:2])
    inputs = [torch.rand(3, 4) * sign for sign in (1, -1, 2, -3)]
    fast = optimize(model, (inputs[0],))
    for module in (fast, reloaded(fast, tmp_path, model=model)):
        reference = copy.deepcopy(model)
        assert_same([module(x) for x in inputs], [reference(x) for x in inputs])


def test_a_mask_that_the_model_derives_is_not_filled_with_ones():
    class Derived(nn.Module):
        def forward(self, ids, attention_mask=None):
            return (ids + 1) * (ids != 0 if attention_mask is None else attention_mask)

    ids, padded = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 2, 0, 0]])
    assert_same(optimize(Derived().eval(), (ids, torch.ones_like(ids)))(padded), Derived()(padded))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x * 2 if x.shape[0] <= x.shape[1] else x + 1,
        lambda m, x: x * 2 if x.numel() == 1 else x + 1,
    ],
)
def test_branches_on_two_sizes_at_once(forward):
    model = Function(forward)
    fast = optimize(model, (torch.randn(3, 5),), dynamic_shapes=({0: Dim("a", max=9), 1: Dim("b", max=9)},))
    for shape in ((1, 1), (2, 1), (1, 2), (4, 4), (5, 2)):
        assert_same(fast(x := torch.randn(shape)), model(x))


@pytest.mark.parametrize(
    ("forward", "fallbacks"),
    [(lambda m, d: torch.cat(list(d.values())), 1), (lambda m, d: d["a"] - d["b"], 0)],
)
def test_the_order_of_a_dict_counts_only_where_it_matters(forward, fallbacks):
    model, a, b = Function(forward), torch.randn(2), torch.randn(2)
    fast = optimize(model, ({"a": a, "b": b},))
    assert_same(fast({"b": b, "a": a}), model({"b": b, "a": a}))
    assert fast.stats["fallbacks"] == fallbacks


def test_plain_arguments_are_matched_exactly():
    class Options(nn.Module):
        def forward(self, x, scale, dims=(0,)):
            return (x if dims is None else x.sum(dims)) * scale

    model, x = Options().eval(), torch.ones(2, 3, dtype=torch.long)
    fast = optimize(model, (x, 2, None))
    assert_same([fast(x, 2), fast(x, 2.0, None)], [model(x, 2), model(x, 2.0, None)])


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_results_have_the_models_memory_layout(backend):
    model = Function(
        lambda m, x: ((x + 1).mT.contiguous(), (x * 2)[:1].expand(4, 2, 3).clone(), x.exp().permute(2, 0, 1))
    )
    x = torch.randn(4, 2, 3)
    assert [y.stride() for y in optimize(model, (x,), on=backend)(x)] == [y.stride() for y in model(x)]


def test_under_autocast_the_original_model_runs():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 4)).eval(), torch.randn(1, 2, 4)
    fast = optimize(model, (x,))
    with torch.autocast("cpu"):
        assert_same(fast(x), model(x))
        with pytest.raises(intarsia.IntarsiaError, match="outside autocast"):
            optimize(model, (x,))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "inductor"])
def test_an_integer_division_by_zero_raises_as_in_pytorch(backend):
    x = torch.tensor([7, 9], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        optimize(Function(lambda m, a, b: a % b), (x, x - 2), on=backend)(x, x * 0)


def test_a_backend_that_fails_during_a_call_falls_back_aloud(monkeypatch):
    compile_region, broken = Native.compile, []

    def fragile(self, region, precisions):
        compiled = compile_region(self, region, precisions)
        return lambda inputs, sizes: 1 / 0 if broken else compiled(inputs, sizes)

    monkeypatch.setattr(Native, "compile", fragile)
    fast = optimize(Function(lambda m, x: x * 3), (torch.ones(2),))
    broken.append(True)
    with pytest.warns(intarsia.FallbackWarning, match="a backend failed"):
        assert fast(torch.ones(2)).tolist() == [3, 3]
