import warnings

import pytest
import torch
from helpers import Function, assert_same, mlp, optimize, reloaded, tiny_bert
from torch import nn
from torch.export import Dim

import intarsia
from intarsia import backends


def ranges(fast):
    return list(fast.plan.to_dict()["ranges"].values())


def collection(x):
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: Dim("batch", max=9)}
    return shapes


@pytest.mark.parametrize(
    "shapes",
    [
        lambda x: {"input": {0: Dim("batch", max=9)}},
        lambda x: ([Dim("batch", min=1, max=9), Dim.STATIC],),
        lambda x: [(Dim.DYNAMIC(max=9), None)],
        lambda x: {"input": {0: Dim.AUTO(max=9), 1: Dim.AUTO}},
        collection,
    ],
)
def test_it_takes_what_export_takes(shapes):
    model, x = mlp(), torch.randn(4, 16)
    fast = optimize(model, (x,), dynamic_shapes=shapes(x))
    assert ranges(fast) == [[1, 9]]
    for rows in (1, 9):
        assert_same(fast(y := torch.randn(rows, 16)), model(y))


def test_derived_dimensions_and_nested_inputs(tmp_path):
    class Joined(nn.Module):
        def forward(self, parts):
            return torch.cat([parts["half"]] * 2) + parts["whole"]

    def call(rows):
        return {"half": torch.randn(rows, 2), "whole": torch.randn(2 * rows, 2)}

    n = Dim("n", max=20)
    fast = reloaded(
        optimize(
            Joined().eval(), (call(3),), dynamic_shapes={"parts": {"half": {0: n}, "whole": {0: 2 * n}}}
        ),
        tmp_path,
    )
    assert_same(fast(given := call(7)), Joined()(given))
    with pytest.raises(intarsia.IntarsiaError, match=r"parts\['whole'\] is 5"):
        fast({"half": torch.randn(2, 2), "whole": torch.randn(5, 2)})


def test_ranges_are_inferred_from_samples():
    model = mlp()
    fast = optimize(
        model, (torch.randn(2, 5, 16),), samples=[(torch.randn(2, 12, 16),), {"input": torch.randn(2, 3, 16)}]
    )
    assert ranges(fast) == [[3, 12]]
    assert_same(fast(x := torch.randn(2, 7, 16)), model(x))


def test_outside_the_range_a_live_module_warns_once_and_a_loaded_one_raises(tmp_path):
    model, x = mlp(), torch.randn(9, 16)
    fast = optimize(model, (x[:4],), dynamic_shapes=({0: Dim("batch", min=2, max=8)},))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same([fast(x), fast(x[:1]), fast(x[:8])], [model(x), model(x[:1]), model(x[:8])])
    assert [(warning.category, warning.filename) for warning in caught] == [
        (intarsia.FallbackWarning, __file__)
    ]
    assert fast.stats == {"optimized_calls": 1, "fallbacks": 2}
    with pytest.raises(
        intarsia.IntarsiaError, match=r"dimension 0 of input \(batch\) is 9, outside the range 2 to 8"
    ):
        reloaded(fast, tmp_path)(x)
    with pytest.warns(intarsia.FallbackWarning):
        assert_same(reloaded(fast, tmp_path, model=model)(x), model(x))


@pytest.mark.parametrize(
    "wrong", [[1.0, 2.0], "text", torch.ones(4, 16).numpy(), torch.ones(4, 16).long(), torch.ones(4, 3)]
)
def test_an_input_of_the_wrong_type_gets_a_clear_message(tmp_path, wrong):
    fast = optimize(mlp(), (torch.ones(4, 16),))
    for module in (fast, reloaded(fast, tmp_path)):
        with pytest.raises(intarsia.IntarsiaError, match=r"input (is|has)"):
            module(wrong)


def test_another_value_of_a_plain_argument_is_not_answered_with_the_captured_one():
    fast = optimize(Function(lambda m, x, scale: x * scale), (torch.ones(2), 2))
    with pytest.warns(intarsia.FallbackWarning, match="is 3, but was 2"):
        assert fast(torch.ones(2), 3).tolist() == [3, 3]


def test_a_range_is_narrowed_to_what_the_model_allows():
    shapes = {"input_ids": {1: Dim("length", max=1000)}}
    fast = optimize(tiny_bert(), (torch.ones(1, 8, dtype=torch.long),), dynamic_shapes=shapes)
    assert ranges(fast) == [[1, 64]]
    assert "narrowed from 1 to 1000 to 1 to 64" in str(fast.plan)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x * 2 if x.shape[0] > 10 else x + 1,
        lambda m, x: x * 2 if x.shape[0] == 1 else x + 1,
        lambda m, x: x * 2 if x.shape[0] % 3 else x + 1,
        lambda m, x: x * 2 if x.shape[0] == 9 else x + 1,
        lambda m, x: x[:, None].squeeze() + 1,
        lambda m, x: x[-4:] * 2 + x[:8].sum(),
        lambda m, x: x / x.shape[0] ** 0.5 + 1,
    ],
)
@pytest.mark.filterwarnings("ignore::intarsia.FallbackWarning")
def test_code_that_depends_on_a_size_is_right_at_every_size(forward):
    model = Function(forward)
    fast = optimize(model, (torch.randn(6, 2),), dynamic_shapes=(({0: Dim("n", max=20)},),))
    for rows in range(1, 22):
        assert_same(fast(x := torch.randn(rows, 2)), model(x))
    assert fast.stats["optimized_calls"] > 1


@pytest.mark.parametrize("backend", ["native", "inductor"])
def test_no_shape_in_the_range_compiles_anything(monkeypatch, backend):
    model = mlp()
    fast = optimize(model, (torch.randn(4, 16),), on=backend, dynamic_shapes=({0: Dim("batch", max=300)},))
    monkeypatch.setattr("subprocess.Popen", None)
    monkeypatch.setattr(type(backends.find(backend)), "compile", None)
    for rows in (1, 2, 17, 300):
        assert_same(fast(x := torch.randn(rows, 16)), model(x))


def test_both_ends_are_timed():
    fast = optimize(mlp(), (torch.randn(4, 16),), dynamic_shapes=({0: Dim("batch", max=50)},))
    assert list(fast.plan.to_dict()["range_latency_ms"]) == ["batch 1", "batch 50"]
