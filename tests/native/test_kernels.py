"""The native kernels against float64, on every instruction set that this processor has."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from helpers import Function, distinct_targets, graph_of, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from intarsia.errors import BackendError
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.sizes import Range, symbol
from intarsia.native.program import Program
from intarsia.native.targets import TARGETS, runnable_targets

targets = pytest.mark.parametrize("target", distinct_targets(), ids=lambda target: target.name)
all_targets = pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
precisions = pytest.mark.parametrize("precision", ["fp32", "int16", "int8"])
seeds = st.integers(0, 2**31)
SPECIALS = (math.nan, math.inf, -math.inf)
# Rounding moves a block of 256 by at most 8 steps, and its norm is at least 32,760 steps, or 89 in int8.
UNITS = {"fp32": 130 * 2**-24, "int16": 2 * 8 / 32_760, "int8": 2 * 8 / 89}
TYPICAL_ERRORS = {"fp32": 1e-6, "int16": 3e-4, "int16-winograd": 3e-4, "int8": 2e-2}
ATTENTION_ERRORS = {"fp32": 1e-5, "int16": 1e-3, "int8-attention": 0.1}


def run(op, inputs, shape, target, weights=None, precision="fp32", **constants):
    """One operator as a native program. The graph is built directly, since exporting each case is slow."""
    weights = {name: weight for name, weight in (weights or {}).items() if weight is not None}
    tensors = {**inputs, **weights}
    node = Node("node", f"aten.{op}", {**{name: Ref(name) for name in tensors}, **constants}, ("out",))
    types = {name: TensorType(t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    types["out"] = TensorType(torch.float32, tuple(shape))
    graph = Graph(tuple(inputs), (node,), ("out",), types, weights, {}, torch.device("cpu"))
    return Program(graph, {"node": precision}, target)(list(inputs.values()), {})[0]


@st.composite
def matrices(draw, rows, columns, scales=(1.0, 1e30, 1e-30)):
    generator = torch.Generator().manual_seed(draw(seeds))
    x = torch.randn(rows, columns, generator=generator)
    row, column = st.integers(0, rows - 1), st.integers(0, columns - 1)
    if draw(st.booleans()):
        x[:, draw(column)] *= 1000
    for _ in range(draw(st.integers(0, 2))):
        x[draw(row)] = draw(st.sampled_from([0.0, 1.0, -1.0]))
    x *= draw(st.sampled_from(scales))
    for _ in range(draw(st.sampled_from([0, 0, 1, 3]))):
        x[draw(row), draw(column)] = draw(st.sampled_from(SPECIALS))
    return x


def assert_within(actual, expected, bound):
    """NaN and Inf in the same places, and the rest within the bound."""
    finite = expected.float().isfinite()
    torch.testing.assert_close(actual[~finite], expected.float()[~finite], equal_nan=True)
    excess = ((actual - expected).abs() - bound)[finite]
    assert not excess.isnan().any()
    assert not excess.numel() or excess.max() <= 1e-44


@all_targets
@precisions
@settings(max_examples=80)
@given(st.data(), st.integers(1, 150), st.integers(1, 700), st.integers(1, 110), st.booleans())
def test_linear(target, precision, data, rows, depth, columns, has_bias):
    x = data.draw(matrices(rows, depth))
    peak = float(x.nan_to_num(0, 0, 0).abs().max())
    weight = data.draw(
        matrices(
            columns,
            depth,
            (1.0, 1e-30) if peak > 1e20 else (1.0, 1e30) if peak < 1e-20 else (1.0, 1e-30, 1e25),
        )
    )
    bias = torch.linspace(-1, 1, columns) if has_bias else torch.zeros(columns)
    weights = {"weight": weight, "bias": bias if has_bias else None}
    actual = run("linear.default", {"input": x}, (rows, columns), target, weights, precision)
    expected = (x.double()[:, None] * weight.double()).sum(-1) + bias
    # A crossed block has half the values and half the range.
    unit = UNITS[precision] * (2**0.5 if target.crosses and precision == "int16" else 1)
    assert_within(
        actual,
        expected,
        unit * x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1) + 1e-6 * bias.abs(),
    )


@targets
@pytest.mark.parametrize("depth", [1, 2, 3, 255, 256, 257, 4096])
def test_int16_cannot_overflow_when_rows_are_parallel(target, depth):
    rows = torch.cat(
        [torch.ones(1, depth), -torch.ones(1, depth), torch.eye(1, depth), torch.randn(5, depth).sign()]
    )
    actual = run("linear.default", {"input": rows}, (8, 8), target, {"weight": rows}, "int16")
    torch.testing.assert_close(actual, rows @ rows.T, rtol=5e-4, atol=1e-4 * depth)


@targets
def test_int16_is_as_accurate_as_documented_and_really_rounds(target):
    x, weight = torch.randn(64, 768), torch.randn(96, 768)
    actual = run("linear.default", {"input": x}, (64, 96), target, {"weight": weight}, "int16")
    expected = x.double() @ weight.double().T
    assert 5e-5 < (actual - expected).norm() / expected.norm() < 1.6e-4


@targets
def test_int8_cannot_saturate_and_really_rounds(target):
    x = torch.cat([torch.randn(62, 768), torch.arange(768.0).sign().expand(2, -1)])
    weight = torch.cat([torch.randn(94, 768), torch.ones(1, 768), -torch.ones(1, 768)])
    actual = run("linear.default", {"input": x}, (64, 96), target, {"weight": weight}, "int8")
    assert 4e-3 < relative_error(actual[:62, :94], x[:62] @ weight[:94].T) < 1.5e-2
    torch.testing.assert_close(actual[62:, 94:], x[62:] @ weight[94:].T, rtol=1e-2, atol=0)


@targets
@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16, 32, 100])
@pytest.mark.parametrize("level", [0.0, -0.5, 40.0])
def test_int8_cannot_overflow_when_a_few_neighbours_hold_a_whole_row(target, width, level):
    bump = (torch.arange(256) < width).float()
    rows = torch.stack([sign * bump.roll(shift) for sign in (1, -1) for shift in (0, 5, 16, 250)])
    actual = run("linear.default", {"input": rows + level}, (8, 8), target, {"weight": rows}, "int8")
    torch.testing.assert_close(actual, (rows + level) @ rows.T, rtol=0.02, atol=0.03 * width)


@targets
def test_a_mean_in_the_inputs_adds_little_error_in_int8(target):
    torch.manual_seed(0)
    x, weight = torch.randn(64, 768), torch.randn(96, 768)
    centred, shifted = (
        (run("linear.default", {"input": own}, (64, 96), target, {"weight": weight}, "int8") - own @ weight.T)
        for own in (x, x + 5)
    )
    assert shifted.norm() < 1.2 * centred.norm()


@targets
def test_equal_weights_that_round_alike_keep_their_nearest_bytes(target):
    # Whether the scale comes from the largest value or the largest pair, the others lie at 0.4 of a step.
    weight = torch.full((1, 256), 0.4).index_fill(1, torch.tensor([0]), 127)
    actual = run("linear.default", {"input": torch.eye(256)}, (256, 1), target, {"weight": weight}, "int8")
    assert (actual.T - weight).abs().max() < 0.5


@pytest.mark.skipif(TARGETS["avx512_amx"] not in runnable_targets(), reason="this processor has no AMX")
@settings(max_examples=40)
@given(st.data(), st.integers(16, 230), st.integers(65, 700), st.integers(1, 150), st.integers(0, 1))
def test_amx_gives_the_same_bits_as_the_vector_unit(data, rows, depth, columns, tile):
    x, weight = data.draw(matrices(rows, depth)), torch.randn(columns, depth)
    on_amx, on_vectors = (
        run("linear.default", {"input": x}, (rows, columns), target, {"weight": weight}, "int8")
        for target in (TARGETS["avx512_amx"].variants[tile], TARGETS["avx512_vnni"])
    )
    torch.testing.assert_close(on_amx, on_vectors, rtol=0, atol=0, equal_nan=True)


@targets
@settings(max_examples=30)
@given(seeds, st.integers(1, 20), st.integers(1, 400), st.integers(1, 110), st.booleans())
def test_weights_that_bf16_holds_lose_nothing(target, seed, rows, depth, columns, one_is_wider):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth).bfloat16().float()
    weight[-1, -1] += 1e-3 * one_is_wider
    actual = run("linear.default", {"input": x}, (rows, columns), target, {"weight": weight})
    assert_within(actual, x.double() @ weight.double().T, 1e-6 * x.abs() @ weight.abs().T)


@targets
@precisions
@settings(max_examples=50)
@given(
    st.data(), seeds, st.sampled_from([1, 2]), st.sampled_from([(1, 3), (1, 40), (3, 17), (20, 1), (2, 4)])
)
def test_convolution(target, precision, data, seed, rank, grouping):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    torch.manual_seed(seed)
    groups, depth = grouping
    columns = groups * data.draw(st.sampled_from([1, 2, 35]))
    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2), "groups": groups}
    x = torch.randn(data.draw(st.integers(1, 2)), groups * depth, *each(9, 20))
    weights = {"weight": torch.randn(columns, depth, *each(1, 5)), "bias": torch.randn(columns)}
    x.view(-1)[seed % x.numel()] = data.draw(st.sampled_from([0, 0, *SPECIALS]))
    wide = [tensor.double() for tensor in (x, *weights.values())]
    expected = getattr(F, f"conv{rank}d")(*wide, **options)
    actual = run(f"conv{rank}d.default", {"input": x}, expected.shape, target, weights, precision, **options)
    assert_within(actual, expected, 10 * TYPICAL_ERRORS[precision] * weights["weight"][0].numel() ** 0.5)


@targets
@pytest.mark.parametrize("precision", TYPICAL_ERRORS)
@settings(max_examples=8)
@given(seeds, st.integers(18, 25), st.integers(18, 25), st.integers(0, 1), st.sampled_from([0, *SPECIALS]))
def test_a_convolution_large_enough_for_winograd(target, precision, seed, height, width, padding, special):
    torch.manual_seed(seed)
    x, weight = torch.randn(2, 130, height, width), torch.randn(133, 130, 3, 3)
    x.view(-1)[seed % x.numel()] = special
    expected = F.conv2d(x.double(), weight.double(), padding=padding)
    actual = run(
        "conv2d.default",
        {"input": x},
        expected.shape,
        target,
        {"weight": weight},
        precision,
        padding=[padding] * 2,
    )
    assert_within(actual, expected, 10 * TYPICAL_ERRORS[precision] * weight[0].numel() ** 0.5)


@targets
@settings(max_examples=50)
@given(
    st.data(),
    st.sampled_from(["max", "avg"]),
    st.integers(1, 90),
    st.integers(2, 4),
    st.integers(1, 3),
    st.booleans(),
)
def test_pooling(target, data, kind, channels, taps, stride, ceil_mode):
    x = data.draw(matrices(channels, 11 * 8, [1.0])).view(1, channels, 11, 8)
    options = {
        "kernel_size": [taps] * 2,
        "stride": [stride] * 2,
        "padding": [data.draw(st.integers(0, 1))] * 2,
    }
    options |= {"ceil_mode": ceil_mode} | ({"count_include_pad": not ceil_mode} if kind == "avg" else {})
    expected = getattr(F, f"{kind}_pool2d")(x.double(), **options)
    actual = run(f"{kind}_pool2d.default", {"self": x}, expected.shape, target, **options)
    assert_within(actual, expected, 1e-6 * x.nan_to_num(0, 0, 0).abs().max())


@targets
@pytest.mark.parametrize("precision", ATTENTION_ERRORS)
@settings(max_examples=60)
@given(
    seeds,
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)),
    st.tuples(
        st.integers(1, 8) | st.integers(9, 47) | st.integers(48, 140),
        st.integers(1, 300),
        st.integers(1, 70),
        st.integers(1, 70),
    ),
    st.sampled_from(["none", "causal", "bool", "padding", "float", "nan"]),
    st.sampled_from([1.0, 30.0]),
)
def test_attention(target, precision, seed, batching, lengths, masking, sharpness):
    torch.manual_seed(seed)
    (batch, key_heads, group), (queries, keys, size, value_size) = batching, lengths
    inputs = {
        "query": torch.randn(batch, key_heads * group, queries, size) * sharpness,
        "key": torch.randn(batch, key_heads, keys, size),
        "value": torch.randn(batch, key_heads, keys, value_size),
    }
    if masking == "bool":
        inputs["attn_mask"] = (torch.rand(queries, keys) < 0.5) & (torch.arange(queries) > 0)[:, None]
    elif masking == "padding":
        inputs["attn_mask"] = torch.rand(batch, 1, 1, keys) < 0.3
    elif masking == "float":
        inputs["attn_mask"] = torch.randn(1, key_heads * group, queries, keys)
    elif masking == "nan":
        inputs["query"][0, 0, -1, 0] = inputs["value"][-1, -1, 0, 0] = math.nan
    options = {"is_causal": masking == "causal", "enable_gqa": True}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wide = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
        expected = F.scaled_dot_product_attention(**wide, **options)
    actual = run(
        "scaled_dot_product_attention.default", inputs, expected.shape, target, None, precision, **options
    )
    assert_within(actual, expected, ATTENTION_ERRORS[precision] * sharpness)


@all_targets
@pytest.mark.parametrize("precision", ATTENTION_ERRORS)
@pytest.mark.parametrize("scale", [0.01, -0.01, 1e6])
def test_attention_cannot_overflow_when_rows_line_up(target, precision, scale):
    """Rows of signs have the largest products for their scales, and so have single pairs of neighbours."""
    torch.manual_seed(0)
    rows = torch.randn(1, 3, 130, 256).sign()
    rows[:, 1, :, 2:] = 0
    rows[:, 2] = 1
    inputs = dict.fromkeys(("query", "key", "value"), rows)
    expected = F.scaled_dot_product_attention(*[rows.double()] * 3, scale=scale)
    actual = run(
        "scaled_dot_product_attention.default", inputs, rows.shape, target, None, precision, scale=scale
    )
    assert_within(actual, expected, ATTENTION_ERRORS[precision])


@targets
@pytest.mark.parametrize("precision", ATTENTION_ERRORS)
def test_attention_gives_many_threads_work_and_the_same_bits(target, precision):
    graph, given = three_attentions()
    program = Program(graph, {node.name: precision for node in graph.nodes}, target)
    (few, expected), (many, actual) = (program.count_tasks(given, {}, threads) for threads in (1, 64))
    assert max(many) >= 2 * math.ceil(150 / target.lanes) > max(few)
    assert all(map(torch.equal, actual, expected))


@functools.cache
def three_attentions():
    def attend(m, x, mask):
        return [
            F.scaled_dot_product_attention(*x, **how)
            for how in ({}, {"is_causal": True}, {"attn_mask": mask})
        ]

    torch.manual_seed(0)
    given = [torch.randn(3, 1, 2, 150, 24), (torch.arange(150)[:, None] - torch.arange(150)).abs() < 40]
    return graph_of(Function(attend), *given), given


@targets
@settings(max_examples=40)
@given(seeds, st.integers(1, 3), st.integers(1, 140), st.integers(1, 300), st.integers(1, 100))
def test_batched_product(target, seed, batch, rows, depth, columns):
    torch.manual_seed(seed)
    a, b = torch.randn(2, batch, rows, depth), torch.randn(batch, depth, columns)
    expected = a.double() @ b.double()
    assert_within(
        run("matmul.default", {"self": a, "other": b}, expected.shape, target), expected, 1e-6 * depth + 1e-6
    )


@targets
@settings(max_examples=60)
@given(st.data(), st.integers(1, 9), st.integers(2, 1500), st.sampled_from([0.0, 1e4]), st.booleans())
def test_normalization(target, data, rows, width, offset, centred):
    x, weight = data.draw(matrices(rows, width)) + offset, torch.linspace(0.5, 2, width)
    name, function = ("layer_norm", F.layer_norm) if centred else ("rms_norm", F.rms_norm)
    actual = run(
        f"{name}.default",
        {"input": x},
        x.shape,
        target,
        {"weight": weight},
        normalized_shape=[width],
        eps=1e-12,
    )
    wide = x.double() - (x.double().mean(-1, keepdim=True) if centred else 0)
    expected = wide * (wide.square().mean(-1, keepdim=True) + 1e-12).rsqrt() * weight
    assert torch.equal(expected.isnan(), function(x.double(), [width], eps=1e-12).isnan())
    assert_within(actual, expected, 1e-5 * (1 + expected.abs()))


@targets
@settings(max_examples=60)
@given(
    st.data(),
    st.integers(1, 40),
    st.integers(1, 300),
    st.sampled_from([0, 1]),
    st.sampled_from(["softmax", "log_softmax"]),
)
def test_softmax(target, data, rows, width, dim, name):
    x = data.draw(matrices(rows, width))
    expected = getattr(torch, name)(x.double(), dim)
    assert_within(
        run(f"{name}.int", {"self": x}, x.shape, target, dim=dim), expected, 1e-6 * (1 + expected.abs())
    )


@targets
@settings(max_examples=40)
@given(st.data(), st.integers(1, 70), st.integers(1, 2500), st.sampled_from([[0], [1], [0, 1]]))
def test_sum(target, data, rows, width, dims):
    x = data.draw(matrices(rows, width))
    expected = x.double().sum(dims)
    assert_within(
        run("sum.dim_IntList", {"self": x}, expected.shape, target, dim=dims),
        expected,
        3e-6 * x.double().abs().sum(dims),
    )


@targets
@pytest.mark.parametrize(
    "name", ["exp", "tanh", "sigmoid", "erf", "gelu", "silu", "relu", "rsqrt", "hardswish"]
)
def test_scalar_functions(target, name):
    magnitudes = torch.cat(
        [torch.linspace(0, 12, 20_001), torch.logspace(-38, 38, 2001), torch.linspace(80, 110, 301)]
    )
    x = torch.cat([magnitudes, -magnitudes, torch.tensor(SPECIALS)])
    x = x[~(x.abs() > 1e37)] if name == "hardswish" else x
    expected = getattr(torch.ops.aten, name)(x.double())
    if name == "gelu":
        expected = x.double() * torch.special.ndtr(x.double())
    # The tail of a GELU is 1 + erf(x) in PyTorch too, which is exact only beside 1.
    floor = 2e-7 * x.abs().clamp(max=10) if name in ("gelu", "hardswish") else 1e-36
    assert_within(
        run(f"{name}.default", {"self": x}, x.shape, target), expected, 4e-7 * expected.abs() + floor
    )


@functools.cache
def sized_linear():
    types = {name: TensorType(torch.float32, (symbol("rows"), 24)) for name in ("x", "y")}
    types["w"] = TensorType(torch.float32, (24, 24))
    node = Node("linear", "aten.linear.default", {"input": Ref("x"), "weight": Ref("w")}, ("y",))
    return Graph(
        ("x",), (node,), ("y",), types, {"w": torch.eye(24)}, {"rows": Range(0, None, 8)}, torch.device("cpu")
    )


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_size_on_any_number_of_threads(threads):
    program, before = Program(sized_linear(), {}, runnable_targets()[0]), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for rows in (0, 1, 7, 129, 20_001):
            x = torch.randn(rows, 24)
            assert torch.equal(program([x], {"rows": rows})[0], x)
    finally:
        torch.set_num_threads(before)


def test_an_input_of_another_shape_is_refused():
    with pytest.raises(BackendError, match="were given"):
        Program(sized_linear(), {}, runnable_targets()[0])([torch.zeros(2, 24)], {"rows": 3})


def test_a_graph_that_lies_about_a_shape_cannot_read_out_of_bounds():
    graph = graph_of(Function(lambda m, x: x[2:6] * 2), torch.randn(8))
    lie = {name: TensorType(torch.float32, (4000,)) for node in graph.nodes for name in node.outputs}
    program = Program(replace(graph, types={**graph.types, **lie}), {}, runnable_targets()[0])
    with pytest.raises(BackendError, match="reaches outside"):
        program([torch.randn(8)], {})
