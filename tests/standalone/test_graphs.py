"""What an entry point may have besides one plain graph, in an exported library."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, optimize, relative_error
from torch import nn
from torch.export import Dim

from intarsia.api.standalone import export_module
from intarsia.errors import NotCoveredError
from intarsia.graph.sizes import Guard, call, symbol
from intarsia.runtime.executable import Choice
from intarsia.standalone import folder
from intarsia.standalone.description import describe
from intarsia.standalone.model import Model, ModelError, Status
from intarsia.standalone.platforms import this_machine


def exported(fast, path, **options):
    export_module(fast, path, this_machine(), "model", **options)
    return Model(folder=path)


def written(entries, path):
    """From each entry's name, the entry and one precision for all of it."""
    covers = {
        name: (entry, (Choice("native", precision),) * len(entry.graph.nodes))
        for name, (entry, precision) in entries.items()
    }
    result = folder.write(describe(covers, 1e-3), path, this_machine())
    return Model(folder=path), result


def entry_of(model, *inputs, **options):
    return optimize(model, inputs, **options)._entry_points["forward"].entry


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0, 3.0], dtype=torch.float16))
        self.register_buffer("table", torch.arange(4))

    def forward(self, features, wanted, counts, wave):
        x = features['a "??/\\n*/é']
        self.total += x.sum(0)
        counts += 1
        y = torch.where(wanted, x, self.total)
        return {
            "y": y,
            "again": y,
            "x": x,
            "table": self.table,
            "ratio": 12 // counts,
            "wave": wave * 2,
            "no": None,
        }


def test_state_writes_aliases_constants_and_odd_types(tmp_path):
    def inputs(seed):
        x = torch.arange(seed, seed + 6).view(2, 3).half()
        return (
            {'a "??/\\n*/é': x},
            x > seed + 2,
            torch.tensor([seed + 1, 3], dtype=torch.int32),
            torch.tensor([1 + 2j]),
        )

    original = Odd().eval()
    model = exported(optimize(original, inputs(0)), tmp_path)
    assert model.inputs == ['features.a "??/\\\\n*/é', "wanted", "counts", "wave"]
    for seed in range(3):
        features, wanted, counts, wave = inputs(seed)
        found = model(*(x.numpy() for x in (*features.values(), wanted, counts, wave)))
        assert counts[0] == seed + 1
        expected = original(features, wanted, counts, wave) | {
            "new_counts": counts,
            "new_total": original.total,
        }
        del expected["no"]
        assert found.keys() == expected.keys() and found["y"].dtype == np.float32
        assert all(np.array_equal(found[name], value) for name, value in expected.items())
    arrays = np.zeros((2, 3)), [[0] * 3] * 2, [-1, 1], [0]
    with pytest.raises(ModelError) as raised:
        model(*arrays)
    assert raised.value.code == Status.ZERO_DIVISOR
    assert model(*arrays[:2], [1, 1], [0], total=[7, 8, 9])["y"].tolist() == [[7, 8, 9]] * 2


def test_sizes_choose_the_graph(tmp_path):
    original = Function(lambda _, x: x * 2 if len(x) > 6 else x.sum(0, keepdim=True))
    fast = optimize(original, (torch.ones(10, 3),), dynamic_shapes=[({0: Dim("n", min=2, max=20)},)])
    assert len(fast._entry_points) > 1
    model = exported(fast, tmp_path)
    for rows in range(2, 21):
        x = torch.randn(rows, 3)
        assert relative_error(torch.from_numpy(model(x)["output"]), original(x)) < 1e-6
    with pytest.raises(ModelError, match="but is 21"):
        model(np.ones((21, 3)))


def test_c_takes_just_the_shapes_that_python_does(tmp_path):
    a, b = Dim("a", max=9), Dim("b", max=7)
    shapes = [({0: a, 1: b}, {0: 2 * a + 1})]
    entry = entry_of(
        Function(lambda _, x, y: (x + 1, y + 1)), torch.ones(4, 3), torch.ones(9), dynamic_shapes=shapes
    )
    a, b = map(symbol, "ab")
    guards = (
        Guard(call("mod", a, 2), "==", 0),
        Guard(a, ">", b - 3),
        Guard(a * b, "!=", 30),
        Guard(b, "<=", 6),
    )
    entry = replace(entry, guards=(*entry.guards, *guards))
    model, outcomes = written({"forward": (entry, "fp32")}, tmp_path)[0], []
    for rows, columns, length in itertools.product(range(12), range(9), range(22)):
        try:
            entry.sizes_at([(rows, columns), (length,)])
        except NotCoveredError:
            with pytest.raises(ModelError) as raised:
                model(np.ones((rows, columns)), np.ones(length))
            outcomes.append(raised.value.code)
        else:
            assert model(np.ones((rows, columns)), np.ones(length))["output.1"].tolist() == [2] * length
            outcomes.append(Status.OK)
    assert set(outcomes) == {Status.OK, Status.BAD_SHAPE} and outcomes.count(Status.OK) > 20


def test_padding_chooses_the_graph_and_other_methods_have_their_own(tmp_path):
    original = Function(lambda self, x, mask: self.layer(x) * (mask[..., None] + 1), layer=nn.Linear(300, 70))
    x, mask = torch.randn(2, 9, 300), torch.ones(2, 9, dtype=torch.int64)
    entry, tower = entry_of(original, x, mask), entry_of(Function(lambda _, x: x + 1), torch.ones(3))
    entries = {
        "forward": (replace(entry, unpadded=(1, 1), padding_mask=1), "int16"),
        "decode": (tower, "fp32"),
        "get_text_features": (tower, "fp32"),
        "forward#2": (entry, "fp32"),
    }
    model, result = written(entries, tmp_path)
    assert model.methods == ["forward", "get_text_features"]
    assert model.run({"input.0": [1, 2, 3]}, "get_text_features")["output"].tolist() == [2, 3, 4]
    assert {bool(check.inputs[1].all()) for check in result.checks if check.method == 0} == {True, False}

    def error(x, mask, **options):
        found = model.run(dict(zip(model.inputs, (x, mask), strict=True)), **options)["output"]
        return relative_error(torch.from_numpy(found), original(x, mask))

    padded = torch.tensor([[1] * 9, [1] * 8 + [0]])
    assert error(x, padded) < 1e-6 < 1e-5 < min(error(x, mask), error(x, padded, ignores_padding=True)) < 1e-3
    # Rows outside the envelope are computed from the second graph's weights, which stand for the originals.
    assert error(100 * x, mask) < 1e-6
    # There is room for the layouts of int16, Zen's among them, but not for a copy of the originals.
    assert result.weights.stat().st_size < 1.9 * 4 * 300 * 128 * 1.1


def test_a_tighter_tolerance_takes_the_rounding_out(tmp_path):
    original, x = nn.Linear(300, 70).eval(), torch.randn(9, 300)
    fast = optimize(original, (x,))
    assert fast.plan.error > 1e-5
    found = exported(fast, tmp_path, tolerance=1e-5)(x)["output"]
    assert relative_error(torch.from_numpy(found), original(x)) < 1e-6


def test_what_would_go_to_pytorch_is_an_error_instead(tmp_path):
    """PyTorch gives zeros for a query of NaN in so short a sequence, and so its attention gets a guard."""

    def forward(_, x, labels):
        return F.scaled_dot_product_attention(x, x + 1, x + 2) * F.one_hot(labels, 8)

    original, x, labels = Function(forward), torch.randn(2, 2, 5, 8), torch.tensor([1, 0, 7, 3, 3])
    fast = optimize(original, (x, labels))
    assert fast.plan.guards
    model = exported(fast, tmp_path)
    assert relative_error(torch.from_numpy(model(x, labels)["output"]), original(x, labels)) < 1e-5
    for arrays, words in (
        ((x, labels + 1), "smaller than num_classes"),
        ((x / 0, labels), "NaN or Inf reaches"),
    ):
        with pytest.raises(ModelError, match=words) as raised:
            model(*arrays)
        assert raised.value.code == Status.BAD_VALUE
