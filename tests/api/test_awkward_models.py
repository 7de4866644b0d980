"""Models that converters get wrong, forced onto each backend, live and after save and load."""

import collections
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    BACKENDS,
    Function,
    assert_same,
    graph_of,
    mlp,
    nodes_on,
    optimize,
    python,
    reloaded,
    tiny_bert,
)
from torch import nn
from torch.export import Dim

import intarsia
from intarsia import backends

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
# For what happens around a backend. ExecuTorch takes the longest by far to lower a graph.
on_quick_backends = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "executorch"])
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str


@torch.library.custom_op("intarsia_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)


@pytest.fixture
def both(backend, tmp_path, monkeypatch):
    """Gives a live and a loaded module, and afterwards checks that the backend ran a linear layer in each."""
    kind, ran, modules = type(backends.find(backend)), [], []
    compile_region = kind.compile

    def spying(self, region, precisions):
        compiled = compile_region(self, region, precisions)

        def run(inputs, sizes):
            ran.extend(node.kind for node in region.nodes)
            return compiled(inputs, sizes)

        return run

    monkeypatch.setattr(kind, "compile", spying)

    def make(model, args, kwargs=None, **options):
        fast = optimize(model, args, kwargs, on=backend, **options)
        modules.extend([fast, reloaded(fast, tmp_path, model=model if fast.plan.needs_model else None)])
        assert not [node for node in nodes_on(fast, "eager") if "linear" in node and backend != "eager"]
        for module in modules:
            ran.clear()
            yield module
            assert "aten.linear" in ran
            assert module.stats["optimized_calls"] > 0 == module.stats["fallbacks"]

    return make


@on_quick_backends
def test_nested_outputs_keep_their_structure(both):
    def forward(m, x):
        y = m.layer(x)
        return {"y": y, "nothing": None, "nested": (y + 1, [Pair(x, 3), y], "text"), "weight": m.layer.bias}

    model, x = Function(forward, layer=nn.Linear(4, 4)), torch.randn(2, 4)
    for fast in both(model, (x,)):
        result = fast(x)
        assert_same(result, model(x))
        # Writing to one result changes neither another result nor the module.
        result["weight"].zero_()
        result["y"].zero_()
        assert_same(result["nested"], model(x)["nested"])
        assert_same(fast(x), model(x))


@on_quick_backends
def test_a_hugging_face_output_class_on_padded_batches_of_any_size(both):
    model, ids = tiny_bert(layers=1), torch.randint(0, 100, (3, 21))
    mask = (torch.arange(21) < torch.tensor([[21], [9], [2]])).long()
    shapes = {"input_ids": {0: Dim("batch", max=8), 1: Dim("length", max=64)}}
    for fast in both(model, (), {"input_ids": ids[:1, :8]}, dynamic_shapes=shapes):
        assert_same(fast(ids, attention_mask=mask), model(ids, attention_mask=mask))
        assert_same(fast(ids[:1, :1]), model(ids[:1, :1]))
        assert_same(fast(input_ids=ids, return_dict=False), model(ids, return_dict=False))


@on_quick_backends
def test_a_branch_on_data_is_right_both_ways(both):
    model = Function(lambda m, x: m.layer(x * x if x.sum() > 0 else x), layer=nn.Linear(4, 4))
    x = torch.rand(2, 4) + 1
    for fast in both(model, (x,)):
        assert_same((fast(x), fast(-x)), (model(x), model(-x)))


@on_each_backend
def test_a_dynamic_batch_captured_at_size_one(both):
    model = mlp()
    for fast in both(model, (torch.randn(1, 16),), dynamic_shapes=({0: Dim("batch")},)):
        for x in (torch.randn(3, 16), torch.randn(1, 16)):
            assert_same(fast(x), model(x))


@pytest.mark.parametrize("rows", [(2, 1), (1, 2)])
def test_samples_of_one_and_two_rows_share_a_graph(rows):
    model, (example, sample) = mlp(), (torch.randn(count, 16) for count in rows)
    fast = optimize(model, (example,), samples=[(sample,)])
    assert not fast.plan.needs_model and list(fast.plan.ranges.values()) == [[1, 2]]
    assert_same((fast(example), fast(sample)), (model(example), model(sample)))


@on_each_backend
def test_any_memory_layout_gives_the_same_values(both):
    model = Function(
        lambda m, x: m.layer(m.conv(x).flatten(1) + x.reshape(1, -1)),
        conv=nn.Conv2d(3, 3, 1),
        layer=nn.Linear(12, 2),
    )
    x = torch.randn(1, 3, 2, 2)
    for fast in both(model, (x,)):
        for other in (
            x.contiguous(memory_format=torch.channels_last),
            x.mT,
            x[..., :1].expand(1, 3, 2, 2),
            torch.randn(1, 3, 4, 4)[..., 1::2, ::2],
        ):
            assert_same(fast(other), model(other))


@on_each_backend
def test_a_write_to_the_input_reaches_the_caller(both):
    model, example = Function(lambda m, x: m.layer(x.relu_()), layer=nn.Linear(4, 4)), torch.randn(3, 4)
    for fast in both(model, (example,)):
        assert example.min() < 0
        ours, theirs = example.T.clone().T, example.clone()
        assert_same(fast(ours), model(theirs))
        assert torch.equal(ours, theirs)


@on_each_backend
def test_a_buffer_that_each_call_updates(both):
    def forward(m, x):
        m.total.mul_(0.5).add_(m.layer(x))
        return m.total * 1

    model, x = Function(forward, layer=nn.Linear(4, 4)), torch.randn(4)
    model.register_buffer("total", torch.ones(4))
    for fast in both(model, (x,)):
        reference = copy.deepcopy(model).requires_grad_(False)
        assert_same([fast(x * n) for n in range(5)], [reference(x * n) for n in range(5)])
    assert torch.equal(model.total, torch.ones(4))


@on_quick_backends
def test_an_stft_between_two_linear_layers(both):
    def forward(m, x):
        return m.last(torch.stft(m.first(x), 16, window=torch.hann_window(16), return_complex=True).abs())

    model, x = Function(forward, first=nn.Linear(8, 64), last=nn.Linear(17, 3)), torch.randn(2, 8)
    for fast in both(model, (x,)):
        assert_same(fast(x), model(x))


@on_quick_backends
def test_a_custom_operator_runs_eagerly(both):
    model, x = (
        Function(lambda m, x: m.b(cube(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4)),
        torch.randn(2, 4),
    )
    for fast in both(model, (x,)):
        assert "cube" in nodes_on(fast, "eager")
        assert_same(fast(x), model(x))


@on_quick_backends
def test_tied_weights_are_stored_once(both, tmp_path):
    model = nn.Sequential(nn.Embedding(2000, 32), nn.Linear(32, 2000, bias=False)).eval()
    model[1].weight, ids = model[0].weight, torch.tensor([[5, 1999]])
    for fast in both(model, (ids,)):
        assert_same(fast(ids), model(ids))
    assert (tmp_path / "model.intarsia").stat().st_size < 1.1 * model[0].weight.nbytes


@on_each_backend
def test_results_survive_later_calls_from_any_thread(both):
    model, inputs = mlp(64, 256), [torch.randn(1 + n % 30, 64) for n in range(120)]
    for fast in both(model, (inputs[7],), dynamic_shapes=({0: Dim("batch", max=32)},)):
        with ThreadPoolExecutor(4) as pool:
            assert_same(list(pool.map(fast, inputs)), [model(x) for x in inputs])
        assert fast.stats["optimized_calls"] == len(inputs)


@on_quick_backends
def test_a_shape_that_depends_on_data(both):
    model, x = (
        Function(lambda m, x: (y := m.layer(x))[y > 0] * x.argmax().item(), layer=nn.Linear(4, 9)),
        torch.randn(3, 4),
    )
    for fast in both(model, (x,)):
        assert_same((fast(x), fast(-x)), (model(x), model(-x)))


def test_load_names_a_custom_operator_that_is_not_registered(tmp_path):
    optimize(Function(lambda m, x: cube(x + 1)), (torch.ones(2),)).save(tmp_path / "m.intarsia")
    done = python("-c", "import intarsia, sys; intarsia.load(sys.argv[1])", tmp_path / "m.intarsia")
    assert "ArtifactError: The operator intarsia_tests::cube" in done.stderr


def test_dataclasses_and_named_results_come_back_as_they_were(tmp_path):
    model, x = (
        Function(lambda m, x: (Box(x + 1, "a"), x.max(0), collections.OrderedDict(b=x * 2))),
        torch.randn(3, 2),
    )
    fast = optimize(model, (x,))
    for module in (fast, reloaded(fast, tmp_path)):
        box, best, ordered = module(x)
        assert (type(box), box.label, type(ordered)) == (Box, "a", collections.OrderedDict)
        assert_same((box.value, best.values, best.indices), (x + 1, *x.max(0)))


def test_state_kept_in_python_is_not_frozen_into_a_graph():
    def forward(m, x):
        m.calls += 1
        return m.layer(x) * (1 if m.calls < 4 else -1)

    model, x = Function(forward, layer=nn.Linear(4, 4), calls=0), torch.randn(2, 4)
    fast = optimize(model, (x,))
    assert_same([fast(x) for _ in range(5)], [model(x) for _ in range(5)])
    assert nodes_on(fast, "native")


def test_a_saved_module_carries_on_from_its_state(tmp_path):
    def forward(m, x):
        m.count = m.count + 1
        return x * m.count

    model, x = Function(forward), torch.ones(1)
    model.register_buffer("count", torch.zeros(1))
    fast = optimize(model, (x,))
    with pytest.warns(intarsia.FallbackWarning):
        assert [fast(x).item(), fast(torch.ones(2))[0].item(), fast(x).item()] == [1, 2, 3]
    assert reloaded(fast, tmp_path)(x).item() == 4


def test_random_numbers_follow_pytorchs_generator():
    model, x = (
        Function(lambda m, x: m.layer(x) + torch.randn_like(x) - torch.randn_like(x), layer=nn.Linear(4, 4)),
        torch.ones(4),
    )
    fast = optimize(model, (x,))
    results = [(torch.manual_seed(5), module(x), module(x))[1:] for module in (fast, model)]
    assert_same(*results)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.LSTM(8, 8, batch_first=True), (2, 5, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (
            lambda: nn.Sequential(
                nn.Conv2d(3, 4, 3),
                nn.BatchNorm2d(4),
                nn.ReLU(True),
                nn.MaxPool2d(2),
                nn.Upsample(scale_factor=2),
                nn.InstanceNorm2d(4),
            ),
            (2, 3, 8, 8),
        ),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), (2, 8)),
        (
            lambda: Function(
                lambda m, x: torch.einsum("bij,bkj->bik", x, x).cumsum(1).double().sqrt().nan_to_num()
            ),
            (2, 5, 8),
        ),
    ],
)
def test_pytorchs_own_layers_are_captured_whole(tmp_path, layer, shape):
    model, x = layer().eval(), torch.randn(shape)
    fast = intarsia.optimize(model, (x,), backends=["native", "eager"], budget_s=3)
    assert_same(reloaded(fast, tmp_path)(x), model(x))


def branching(seed):
    torch.manual_seed(seed)
    inner = Function(lambda m, x: m.a(x) if x.mean() > 0 else m.b(x), a=mlp(), b=mlp())
    return Function(
        lambda m, x: m.head(m.inner(x)) * m.gain, inner=inner, head=nn.Linear(16, 2), gain=torch.randn(2)
    )


def test_an_artifact_in_parts_needs_its_model_and_brings_its_own_weights(tmp_path):
    model, x = branching(1), torch.rand(3, 16)
    fast = optimize(model, (x,), samples=[(-x,)], dynamic_shapes=(({0: Dim("batch")},),))
    assert {piece.entry for piece in fast.plan.pieces} == {
        "inner.a.forward",
        "inner.b.forward",
        "head.forward",
    }
    with pytest.raises(intarsia.IntarsiaError, match=r"needs its model.*model=model"):
        reloaded(fast, tmp_path)
    with pytest.raises(intarsia.IntarsiaError, match="is not the Function that was saved"):
        reloaded(fast, tmp_path, model=mlp())
    other, wide = branching(2), torch.rand(50, 16)
    loaded, before = reloaded(fast, tmp_path, model=other), other(x)
    assert_same((loaded(wide), loaded(-x[:1])), (model(wide), model(-x[:1])))
    assert loaded.stats == {"optimized_calls": 4, "fallbacks": 0}
    assert torch.equal(other(x), before)


def test_a_model_with_nothing_to_capture_still_runs_and_says_so(tmp_path):
    model, x = Function(lambda m, x: x * x if x.sum() > 0 else x), torch.full([3], 2.0)
    fast = optimize(model, (x,))
    assert "doesn't export whole" in str(fast.plan)
    for module in (fast, reloaded(fast, tmp_path, model=model)):
        assert_same((module(x), module(-x)), (x * x, -x))
        assert module.stats == {"optimized_calls": 0, "fallbacks": 2}


def test_a_half_precision_model_in_parts_is_judged_in_fp32():
    def branching(m, x):
        y = m.first(x)
        return m.second(y) if y.abs().sum() > 0 else y

    model, x = Function(branching, first=mlp(), second=mlp()).bfloat16(), torch.randn(4, 16).bfloat16()
    fast = optimize(model, (x,))
    assert fast.plan.needs_model and nodes_on(fast, "native") and fast.plan.error < 1e-3
    assert_same(fast(x), model(x), 3e-2)
    assert fast.stats == {"optimized_calls": 2, "fallbacks": 0}


@on_each_backend
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_a_cached_compile_is_not_used_for_other_weights(backend):
    x = torch.randn(2, 4)
    for model in (nn.Linear(4, 4).eval(), nn.Linear(4, 4).eval()):
        graph = graph_of(model, x)
        compiled = backends.find(backend).compile(graph, {node.name: "fp32" for node in graph.nodes})
        assert_same(compiled([x], {})[0], model(x))
