import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import Function, assert_same, mlp, tiny_bert
from torch import nn

import intarsia
from intarsia.api import dynamo
from intarsia.graph import fingerprints

OPTIONS = {"backends": ["native"], "budget_s": 3}


@pytest.fixture
def made(monkeypatch):
    """The optimized modules behind the compiled one."""
    modules = []
    monkeypatch.setattr(
        dynamo, "optimize", lambda *a, **k: modules.append(intarsia.optimize(*a, **k)) or modules[-1]
    )
    torch.compiler.reset()
    yield modules
    assert all(module.stats["optimized_calls"] > 0 == module.stats["fallbacks"] for module in modules)
    assert not any(module.plan.needs_model for module in modules)


def test_new_shapes_share_one_dynamic_graph(made):
    model = tiny_bert()
    compiled = torch.compile(model, backend="intarsia", options=OPTIONS)
    for length in (5, 9, 30, 12):
        ids = torch.randint(0, 100, (2, length))
        assert_same(compiled(ids), model(ids))
    assert [module.stats["optimized_calls"] for module in made] == [1, 3]


def test_graph_breaks_and_updated_buffers(made):
    def forward(m, x):
        m.calls.add_(1)
        y = m.first(x)
        return m.last(y * y if y.sum() > 0 else y) + m.calls

    model, x = Function(forward, first=nn.Linear(4, 4, bias=False), last=nn.Linear(4, 4)), torch.randn(2, 4)
    model.register_buffer("calls", torch.zeros(1))
    compiled = torch.compile(model, backend="intarsia", options=OPTIONS)
    with torch.no_grad():
        results = [compiled(x), compiled(-x), compiled(x)]
        model.calls.zero_()
        assert_same(results, [model(x), model(-x), model(x)])
    assert len(made) > 1


def test_each_module_and_each_update_gets_its_own_weights(made):
    x, models = torch.randn(4, 16), [mlp(), mlp()]
    for model in models:
        compiled = torch.compile(model, backend="intarsia", options=OPTIONS)
        assert_same(compiled(x), model(x))
    model.load_state_dict(mlp().state_dict())
    assert_same(compiled(x), model(x))


def test_backward_raises_instead_of_giving_no_gradient(made):
    result = torch.compile(mlp(), backend="intarsia", options=OPTIONS)(torch.randn(4, 16))
    with pytest.raises(intarsia.IntarsiaError, match="inference only"):
        result.sum().backward()


def test_weights_made_in_inference_mode_are_watched_too(made):
    with torch.inference_mode():
        model, x = mlp(), torch.randn(4, 16)
        compiled = torch.compile(model, backend="intarsia", options=OPTIONS)
        compiled(x)
        model.load_state_dict(mlp().state_dict())
        assert_same(compiled(x), model(x))


@pytest.mark.filterwarnings("ignore::intarsia.FallbackWarning")
def test_a_view_stays_a_view_across_graph_breaks():
    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        view, z = y.view(-1), y + 1
        torch._dynamo.graph_break()
        view.add_(10)
        return y + z

    with pytest.warns(intarsia.FallbackWarning, match="returns a view"):
        assert_same(
            torch.compile(function, backend="intarsia", options=OPTIONS)(x := torch.randn(2, 3)), function(x)
        )


def test_a_small_write_through_data_is_noticed(made):
    model, x = mlp(), torch.randn(4, 16)
    compiled = torch.compile(model, backend="intarsia", options={"backends": ["eager"], "budget_s": 0.5})
    alias = model[2].weight.data[5]
    with torch.no_grad():
        compiled(x)
        model[2].weight.data_ptr()
        compiled(x)
        assert len(made) == 1
        alias[7] += 1e-2
        assert_same(compiled(x), model(x), 1e-6)


def from_a_checkpoint(folder):
    safetensors.torch.save_file({"weight": torch.randn(8, 8)}, folder / "w.safetensors")
    return nn.Parameter(safetensors.torch.load_file(folder / "w.safetensors")["weight"])


@pytest.mark.parametrize("make", [lambda folder: nn.Parameter(torch.randn(8, 8)), from_a_checkpoint])
def test_a_weight_is_read_again_only_after_a_write(make, tmp_path, monkeypatch):
    weight, hashed, real = make(tmp_path), [], fingerprints._hash
    monkeypatch.setattr(fingerprints, "_hash", lambda storage: hashed.append(1) or real(storage))
    values, first = weight.detach().clone(), fingerprints.fingerprint(weight)
    assert torch.equal(weight, values) and fingerprints.fingerprint(weight) == first and len(hashed) == 1
    weight.data[3, 3] = weight.data[3, 3].nextafter(torch.tensor(9.0))
    assert fingerprints.fingerprint(weight) != first


@pytest.mark.parametrize("is_numpys", [True, False])
def test_a_write_through_numpy_is_noticed(is_numpys):
    weight = torch.from_numpy(array := np.ones(8, np.float32)) if is_numpys else torch.ones(8)
    fingerprints.fingerprint(weight)
    array = array if is_numpys else weight.numpy()
    first = fingerprints.fingerprint(weight)
    array[2] = 3
    assert fingerprints.fingerprint(weight) != first and weight[2] == 3
