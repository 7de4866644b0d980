"""Each operator that the native backend claims, captured with dynamic sizes, against PyTorch."""

from dataclasses import replace

import pytest
import torch
from helpers import Function, graph_of, relative_error, tiny_bert, tiny_lm
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from intarsia.backends.native import Native
from intarsia.graph.balances import balances
from intarsia.graph.interpreter import Interpreter
from intarsia.native import abi
from intarsia.native.host_target import host_target
from intarsia.native.lowering import lower
from intarsia.native.program import Program

CASES = {
    "lerp to its very end": lambda m, x, i: (torch.lerp(x * 1e9, x, 1.0), torch.lerp(x, -x, x.sigmoid())),
    "arithmetic": lambda m, x, i: (
        x + 1,
        2 - x,
        x * x[:, :1],
        x / 3,
        torch.add(x, x, alpha=2),
        -x.abs(),
        x**2,
        x.abs() ** 1.7,
    ),
    "integers": lambda m, x, i: (
        i * 3_000_000_000 + 1,
        i / 2,
        (i - 5) % 3,
        (i.int() - 5) % 4,
        i - i[:1],
        (i & 1) | 4,
        ~i,
        i.int() * 2,
        i.cumsum(1),
        i.float(),
    ),
    "comparisons": lambda m, x, i: (
        x > 0,
        i == 3,
        i < 2.5,
        (x[..., 0] <= i) ^ (i != 1),
        ~(x > 0),
        torch.logical_and(x[..., 0], i),
    ),
    "choices": lambda m, x, i: (
        torch.where(x > 0, x, 0.5),
        x.masked_fill(i[..., None] > 4, -torch.inf),
        x.clamp(-0.3, 0.4),
        torch.maximum(x, -x[:1]),
    ),
    "activations": lambda m, x, i: (
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x),
        F.relu6(x * 9),
        F.hardsigmoid(x * 4),
        F.hardtanh(x),
        x.sin(),
        x.floor(),
    ),
    "views": lambda m, x, i: (
        x.transpose(0, 1),
        x.permute(2, 0, 1).reshape(12, -1),
        x[:, 1:],
        x[:, -1],
        x[..., 1::3],
        x[:, -2:],
        x.narrow(2, -5, 3),
        x.flatten(1),
        x[:, None].expand(-1, 3, -1, -1),
    ),
    "views of formulas": lambda m, x, i: (
        (x + m.w[0]).transpose(1, 2).flatten(1),
        (x * i[..., None]).view(-1, 4, 3)[:, 2],
    ),
    "pieces": lambda m, x, i: (
        *x.split(5, -1),
        *x.chunk(2, -1),
        x.unbind(2)[3],
        torch.cat([x, x * 2], 1),
        torch.stack([x, -x], -1),
        torch.cat([x[..., 6:], -x[..., :6]], -1),
    ),
    "lookups": lambda m, x, i: (
        F.embedding(i, m.w),
        m.w[i - 5],
        m.w[i, i],
        x.gather(2, i[..., None]),
        m.w.index_select(1, i[0]),
        x[:, :, i[0]],
    ),
    "factories": lambda m, x, i: (
        torch.arange(x.shape[1]) + i,
        torch.arange(3, x.shape[1] + 9, 2),
        x.new_ones(x.shape[0]),
        torch.full_like(i, 7),
        x * x.shape[1],
        x.tril(1),
        x.triu(),
    ),
    "reductions": lambda m, x, i: (
        x.sum(1),
        x.mean((0, 2), keepdim=True),
        x.sum(),
        x.norm(dim=-1),
        x.softmax(1),
        x.log_softmax(-1),
    ),
    "normalization": lambda m, x, i: (
        F.layer_norm(x, [12], m.w[0], m.w[1]),
        F.rms_norm(x, [12]),
        m.group(x.mT),
        m.batch(x.mT),
        F.adaptive_avg_pool1d(x.mT, 1),
    ),
    "products": lambda m, x, i: (
        x @ m.w.T,
        x @ x.mT,
        x @ m.w[0],
        torch.addmm(m.w[0], x[0], m.w, beta=0.5),
        torch.baddbmm(x[..., :1], x, x.mT),
        F.linear(x.mT.mT[:, 1:], m.w[:5], x[0, 0, :5]),
    ),
    "gated layers": lambda m, x, i: F.linear(F.silu(F.linear(x, m.w)) * F.linear(x, m.w.T), m.w) + x,
    "reused product": lambda m, x, i: ((y := F.linear(x, m.w)).relu(), y, y.sum(-1), F.linear(x, m.w.T) > 0),
    "attention": lambda m, x, i: F.scaled_dot_product_attention(
        *[x.unflatten(-1, (3, 4)).transpose(1, 2)] * 3, attn_mask=i[:, None, None] > 2
    ),
    "rarer formulas": lambda m, x, i: (
        F.elu(x),
        F.softplus(x),
        F.mish(x),
        F.glu(x),
        F.prelu(x.mT, m.w[0]),
        x.expm1(),
        x.atan2(x[:1]),
        x.round(),
        x.log().isnan(),
    ),
    "extremes": lambda m, x, i: (
        *x.max(1),
        x.min(-1).values,
        x.argmax(-1),
        i.argmin(1),
        x.amax((0, 2)),
        x.max(),
        (x > 2).any(1),
        (i > 0).all(),
    ),
    "folds and scans": lambda m, x, i: (
        *torch.var_mean(x, 1),
        x.std(),
        x.logsumexp(-1),
        x.norm(1, 0),
        x.prod(-1),
        i.sum(1),
        x.cumsum(1),
        x.cummax(2).values,
        x[:, 0, 0] @ x[:, 1, 1],
        torch.dot(x.flatten(), x.flatten()),
        F.instance_norm(x.mT),
    ),
    "copies": lambda m, x, i: (
        x.flip(1) @ m.w,
        x.flip(0, 2),
        x.roll(2, 1),
        F.pad(x.mT, (1, 2), "reflect"),
        F.pad(x, (2, 1, 1, 2), "circular"),
        F.pad(x, (3, 1, 2, 0), "reflect"),
        F.pad(x, (0, 2, 1, 1), "replicate"),
        x.unfold(2, 4, 2),
        x.movedim(0, 2),
        F.interpolate(x[:, None], scale_factor=2),
        F.pixel_shuffle(x.mT[..., None], 2),
    ),
    "windows in nests": lambda m, x, i: (
        F.conv_transpose1d(x.mT, m.w.view(12, 4, 3), stride=2),
        m.batch(torch.convolution(x.mT, m.w.view(12, 12, 1), m.w[0], [1], [0], [1], True, [0], 1)),
        F.conv1d(x.mT, x[0, :2, :, None].expand(2, 12, 3), padding=1),
        F.conv3d(x.view(*x.shape[:2], 3, 4)[:, None], m.w[:9, :6].reshape(2, 1, 3, 3, 3), padding=1),
        F.max_pool3d(x.view(*x.shape[:2], 3, 4), 3, 1, 1),
        F.adaptive_avg_pool1d(x, 4),
    ),
    "bags": lambda m, x, i: (
        F.embedding_bag(i, m.w),
        F.embedding_bag(i.flatten(), m.w, (i[0, :3] & 1).cumsum(0) - (i[0, :1] & 1), mode="max"),
    ),
}


def inputs(batch, length):
    return [torch.randn(batch, length, 12), torch.randint(0, 10, (batch, length))]


@pytest.mark.parametrize("name", CASES)
def test_operators_give_pytorchs_result(name):
    model = Function(CASES[name], w=torch.randn(12, 12), group=nn.GroupNorm(3, 12), batch=nn.BatchNorm1d(12))
    for tensor in (
        *model.group.parameters(),
        *model.batch.parameters(),
        model.batch.running_mean,
        model.batch.running_var,
    ):
        tensor.data.uniform_(0.5, 2)
    shapes = {name: {0: Dim("batch"), 1: Dim("length")} for name in "01"}
    graph = graph_of(model, *inputs(4, 7), dynamic_shapes=shapes)
    program = Program(graph, {}, host_target())
    for batch, length in ((4, 7), (1, 3), (5, 131)):
        given = inputs(batch, length)
        expected = model(*given)
        actual = program(given, {"batch": batch, "length": length})
        torch.testing.assert_close(
            actual, list(expected) if isinstance(expected, tuple) else [expected], rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_small_recurrent_layer_runs_at_any_batch(layer):
    model = Function(lambda m, x: m.layer(x)[0], layer=layer(5, 8, batch_first=True, bidirectional=True))
    graph = graph_of(model, torch.randn(2, 4, 5), dynamic_shapes={"0": {0: Dim("batch")}})
    x = torch.randn(700, 4, 5)
    torch.testing.assert_close(Program(graph, {}, host_target())([x], {"batch": 700})[0], model(x))


@pytest.mark.parametrize(
    "layer",
    [
        Function(lambda _, x: F.conv_transpose1d(x, x[0, :, :, None].expand(8, 8, 3))),
        Function(lambda _, x: x.erfc()),
    ],
    ids=["window", "libm"],
)
def test_work_that_pytorch_does_faster_is_refused_by_its_size(layer):
    def refusals(batch, **limit):
        shapes = {"0": {0: Dim("batch", **limit)}}
        x = torch.randn(batch, 8, 8)
        graph = graph_of(Function(lambda m, x: m.layer(x), layer=layer), x, dynamic_shapes=shapes)
        return {Native().refusal(node, graph) for node in graph.nodes} - {None}

    assert not refusals(2)
    heavy = {"it has only plain loops for this, and at this size PyTorch's kernel is faster"}
    assert refusals(2000) == refusals(2, max=2000) == heavy


def test_a_bag_out_of_range_raises():
    indices, offsets = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 3])
    program = Program(graph_of(nn.EmbeddingBag(5, 3).eval(), indices, offsets), {}, host_target())
    for given in ([indices + 1, offsets], [indices, offsets * 2]):
        with pytest.raises(IndexError):
            program(given, {})


def kernels_of(graph):
    return [step.kernel.name for step in lower(graph, {}, host_target()).steps]


def test_a_residual_network_keeps_one_layout_and_folds_its_batch_norms():
    def block(m, x):
        x = F.max_pool2d(m.first_norm(m.first(x)).relu(), 3, 2, 1)
        return F.adaptive_avg_pool2d((x + m.norm(m.wide(F.relu6(m.depthwise(x))))).relu(), 1)

    layers = {
        "first": nn.Conv2d(3, 64, 7, 2, 3),
        "depthwise": nn.Conv2d(64, 64, 3, padding="same", groups=64),
    }
    norms = {"first_norm": nn.BatchNorm2d(64), "norm": nn.BatchNorm2d(64)}
    for tensor in (
        t for norm in norms.values() for t in (*norm.parameters(), norm.running_mean, norm.running_var)
    ):
        tensor.data.uniform_(0.5, 2)
    model = Function(block, **layers, **norms, wide=nn.Conv2d(64, 64, 3, padding=1))
    graph = graph_of(model, torch.randn(2, 3, 64, 64), dynamic_shapes={"0": {0: Dim("batch")}})
    x = torch.randn(3, 3, 64, 64)
    torch.testing.assert_close(Program(graph, {}, host_target())([x], {"batch": 3})[0], model(x))
    assert "winograd_in" in kernels_of(graph)
    assert kernels_of(graph).count("map") == 1, "only the mean's division is a pass of its own"


def test_rms_norm_rotary_embeddings_and_grouped_heads_have_kernels_of_their_own():
    model, ids = tiny_lm(use_cache=False), torch.randint(0, 100, (2, 60))
    graph = graph_of(model, ids)
    torch.testing.assert_close(Program(graph, {}, host_target())([ids], {})[0], model(ids).logits)
    assert kernels_of(graph).count("normalize") == 5
    assert "sum" not in kernels_of(graph)


def test_balancing_saves_the_channels_beside_an_outlier():
    scale = torch.ones(256).index_fill(0, torch.tensor([7]), 300)
    layer, x = nn.Linear(256, 64).eval(), torch.randn(32, 256) * scale
    layer.weight.data /= scale
    plain = graph_of(layer, x)
    errors = [
        relative_error(Program(graph, {graph.nodes[0].name: "int8"}, host_target())([x], {})[0], layer(x))
        for graph in (plain, replace(plain, balances=balances(plain, [([x], {})])))
    ]
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize("depth", [64, 320])
def test_rotation_spreads_outliers_that_wander_and_older_balances_get_none(depth):
    torch.manual_seed(0)
    layer, x = nn.Linear(depth, 40).eval(), torch.randn(19, depth) ** 5
    graph = graph_of(layer, x)
    (weight,), precisions = balances(graph, [([x], {})]), {graph.nodes[0].name: "int8"}
    plain, older, rotating = (
        Program(replace(graph, balances=found), precisions, host_target())
        for found in ({}, {weight: torch.zeros(depth, dtype=torch.int8)}, {weight: torch.zeros(depth)})
    )
    assert torch.equal(older([x], {})[0], plain([x], {})[0])
    errors = [relative_error(run([x], {})[0], layer(x)) for run in (plain, rotating)]
    assert errors[1] < min(0.9 * errors[0], 1.2e-2)
    x[3, 5], x[4, -1] = torch.inf, torch.nan
    torch.testing.assert_close(rotating([x], {})[0][3:5], layer(x)[3:5], equal_nan=True)


@pytest.mark.parametrize("bad", [-1, 100, 2**40])
def test_a_token_id_out_of_range_raises(bad):
    graph = graph_of(tiny_bert(), torch.tensor([[1, 2, 3]]))
    with pytest.raises(IndexError):
        Program(graph, {}, host_target())([torch.tensor([[1, bad, 3]])], {})


def test_activations_and_residuals_run_inside_their_linear_layers():
    def block(m, x):
        return x + m.down(F.gelu(m.up(x)))

    graph = graph_of(Function(block, up=nn.Linear(8, 32), down=nn.Linear(32, 8)), torch.randn(2, 5, 8))
    assert kernels_of(graph) == ["stage", "linear", "linear"]


def test_the_arena_does_not_grow_with_depth():
    def arena_bytes(layers):
        x = torch.randn(64, 32)
        graph = graph_of(nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers))).eval(), x)
        program = Program(graph, {}, host_target())
        torch.testing.assert_close(program([x], {}), Interpreter(graph)([x], {}))
        (binding,) = program._bindings.values()
        size = memoryview(program.image.code).cast("q")[
            abi.words("Program").index(("arena_bytes", "i64", None))
        ]
        return memoryview(binding.words).cast("q")[len(abi.words("Binding")) + size]

    assert arena_bytes(20) == arena_bytes(4)
