from dataclasses import replace

import pytest
import torch
from helpers import Function, graph_of, mlp, relative_error, tiny_bert, tiny_lm
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from intarsia import backends
from intarsia.backends.casting import attention
from intarsia.backends.casting.offers import offered
from intarsia.backends.casting.simplifications import simplified
from intarsia.graph.bounds import find_bounds
from intarsia.graph.envelopes import envelopes
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.reference import repeatable
from intarsia.hardware.accelerators import choose_device

BACKENDS = ["eager", pytest.param("inductor", marks=pytest.mark.gpu)]
ERRORS = {"fp32": 5e-6, "bf16x3": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2, "int8": 0.05, "fp8": 0.15}


def run_in(precision, model, *inputs, on="eager", verified=None, shapes=None):
    """The first output in that precision, and in float64."""
    device = choose_device(None)
    with torch.no_grad():
        expected = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
        inputs = [x.to(device) for x in inputs]
        graph = simplified(graph_of(model.float().to(device), *inputs, dynamic_shapes=shapes))
        sizes = graph.typical_sizes
        if all(precision != own.name for node in graph.nodes for own in offered(node, graph)):
            pytest.skip(f"the device has no {precision}")
        graph = replace(
            graph, envelopes=envelopes(graph, [([x.to(device) for x in verified or inputs], sizes)])
        )
        compiled = backends.find(on).compile(graph, {node.name: precision for node in graph.nodes})
        return compiled(inputs, sizes)[0].cpu(), expected if torch.is_tensor(expected) else expected[0]


def convolutions():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 16, 13)).eval(), torch.randn(4, 8, 8, 8)


MODELS = {
    "mlp": lambda: (mlp(64, 128), torch.randn(16, 64)),
    "convolutions": convolutions,
    "encoder": lambda: (tiny_bert(), torch.randint(5, 100, (2, 16)), torch.ones(2, 16).long().tril(12)),
    "decoder": lambda: (tiny_lm(use_cache=False, num_hidden_layers=1), torch.randint(5, 100, (2, 16))),
}


@pytest.mark.parametrize("on", BACKENDS)
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("name", MODELS)
def test_each_precision_is_as_exact_as_it_should_be(name, precision, on):
    actual, expected = run_in(precision, *MODELS[name](), on=on)
    assert actual.dtype == torch.float32
    assert relative_error(actual, expected) < ERRORS[precision] * (2 if name == "decoder" else 1)


@pytest.mark.parametrize("on", BACKENDS)
def test_bf16_leaves_the_rotary_angles_of_a_long_text_exact(on):
    model, ids = (
        tiny_lm(use_cache=False, num_hidden_layers=1, max_position_embeddings=1024),
        torch.randint(5, 100, (1, 900)),
    )
    shapes = {"input_ids": {1: torch.export.Dim("length", max=1024)}}
    assert relative_error(*run_in("bf16", model, ids, on=on, shapes=shapes)) < 2 * ERRORS["bf16"]


@pytest.mark.parametrize(
    ("mask", "left"),
    [
        (torch.ones(8, 8), None),
        (torch.ones(8, 8).tril(), "causal"),
        (torch.ones(8, 8).triu(), "mask"),
        (torch.eye(8)[:1], "mask"),
    ],
)
def test_a_constant_mask_is_dropped_only_if_the_kernel_needs_none(mask, left):
    def attend(m, x):
        return functional.scaled_dot_product_attention(x, x, x, (m.mask > 0).expand(x.shape[0], 1, 8, 8))

    model, x, shapes = (
        Function(attend, mask=mask),
        torch.randn(3, 2, 8, 16),
        {"0": {0: torch.export.Dim("n")}},
    )
    node = simplified(graph_of(model, x, dynamic_shapes=shapes)).nodes[-1]
    assert ("mask" if node["attn_mask"] else "causal" if node["is_causal"] else None) == left
    assert relative_error(*run_in("bf16", model, x, shapes=shapes)) < ERRORS["bf16"]


@pytest.mark.gpu
def test_a_result_of_over_two_billion_values_is_right_to_its_end(device):
    model, x = (
        nn.Sequential(nn.Linear(8, 2**17), nn.GELU()).eval().to(device),
        torch.randn(2**14 + 8, 8, device=device),
    )
    if torch.accelerator.get_memory_info(device)[0] < 2**35:
        pytest.skip("needs 32 GiB on the GPU")
    with torch.no_grad():
        graph = graph_of(model, x[:8], dynamic_shapes={"input": {0: torch.export.Dim("n", max=2**15)}})
        (result,) = backends.find("inductor").compile(graph, {})([x], {"n": len(x)})
        assert relative_error(result[-4:], model(x[-4:])) < 1e-5


@settings(max_examples=12)
@given(rows=st.integers(-20, 20), weights=st.integers(-7, 7), normalizes=st.booleans())
def test_fp16_neither_overflows_nor_underflows_at_any_scale(rows, weights, normalizes):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32, bias=False) for _ in range(2)]
    for layer in layers:
        layer.weight.data *= 10.0**weights
    model = nn.Sequential(*[nn.LayerNorm(32)] * normalizes, layers[0], nn.ReLU(), layers[1]).eval()
    x = torch.randn(6, 32) * 10.0 ** (abs(rows) / 2 if normalizes else rows)
    assert relative_error(*run_in("fp16", model, x)) < 2e-3


@settings(max_examples=10)
@given(scale=st.integers(-8, 12), squares=st.booleans())
def test_fp16_convolutions_take_pictures_of_any_brightness_in_one_batch(scale, squares):
    def forward(m, x):
        x = m.first(x).relu()
        x = x + m.second(functional.silu(x) * x.mean((2, 3), keepdim=True).sigmoid())
        return m.third(x * x if squares else x)

    torch.manual_seed(0)
    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("first", "second", "third")}
    model, usual = Function(forward, **layers), torch.randn(2, 16, 8, 8)
    x = usual * torch.tensor([1, 10.0**scale]).view(2, 1, 1, 1)
    for actual, expected in zip(*run_in("fp16", model, x, verified=[usual]), strict=True):
        assert 1e-5 < relative_error(actual, expected) < 2e-3


@pytest.mark.parametrize("precision", ["bf16x3", "fp16", "bf16", "int8", "fp8"])
def test_what_is_not_finite_stays_so_in_its_own_row(precision):
    x = torch.randn(4, 32)
    x[1, 3], x[2, 5] = torch.nan, torch.inf
    actual, expected = run_in(precision, nn.Linear(32, 32).eval(), x)
    assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("on", BACKENDS)
@pytest.mark.parametrize("closed", [False, -torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("trusts_the_kernel", [True, False])
def test_a_row_with_nothing_to_attend_to_is_as_in_fp32(closed, on, trusts_the_kernel, monkeypatch):
    if not trusts_the_kernel:
        monkeypatch.setattr(attention, "gives_zeros", lambda *_: False)
    mask = torch.rand(2, 1, 16, 16) < 0.7
    mask[0, 0, 3] = False
    mask = mask if closed is False else torch.zeros(mask.shape).masked_fill(~mask, closed)

    def attend(m, x, mask):
        x = m.norm(x)
        return functional.scaled_dot_product_attention(x, x, x, mask)

    model, x = Function(attend, norm=nn.LayerNorm(32)), torch.randn(2, 2, 16, 32)
    actual, _ = run_in("fp16", model, x, mask, on=on)
    assert relative_error(actual[0, :, 3] + 1, run_in("fp32", model.cpu(), x, mask)[0][0, :, 3] + 1) < 2e-2


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_no_value_passes_its_bound(name):
    model, *inputs = MODELS[name]()
    graph, seen = graph_of(model, *inputs), {}
    bounds = find_bounds(graph)
    with repeatable(graph.device):
        Interpreter(graph).watch(inputs, {}, seen.__setitem__)
    products = [node for node in graph.nodes if node.kind == "aten.linear"]
    assert all(node["input"].name in bounds for node in products)
    for value, bound in bounds.items():
        if value in seen:
            assert seen[value].abs().max() <= bound.peak * 1.0001
            assert torch.linalg.vector_norm(seen[value], dim=-1).max() <= bound.norm * 1.0001
