"""Convolution, pooling, resizing, sampling and normalization of pictures, against PyTorch in float64."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import Function, graph_of, relative_error
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from intarsia.graph import operators
from intarsia.graph.envelopes import envelopes
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.native.host_target import host_target
from intarsia.native.lowering import lower
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets

# Sets of one width differ only in their integer products, which test_kernels.py tries on each.
BY_WIDTH = {target.lanes: target for target in reversed(runnable_targets())}
targets = pytest.mark.parametrize("target", list(BY_WIDTH.values()), ids=lambda target: target.name)
ranks, flags = st.integers(1, 3), st.booleans()
specials = st.sampled_from([0, 0, math.nan, math.inf, -math.inf])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def each(data, rank, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))


def picture(data, channels, sizes, special=0):
    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    x = torch.randn(data.draw(st.integers(1, 2)), channels, *sizes)
    x.view(-1)[torch.randint(x.numel(), ())] += special
    return x


def check(op, target, image, constants=(), precision="fp32", last=True, error=1e-5, wide=True, **arguments):
    """One operator on the argument `image`, which lies channels-`last` or first. Returns its kernels."""
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    widened = {name: x.double() if wide else x for name, x in tensors.items()}
    try:
        expected = operators.resolve(f"aten.{op}")(**arguments | widened)
    except RuntimeError:
        assume(False)
    expected = [
        x.float() if x.is_floating_point() else x
        for x in (expected if isinstance(expected, tuple) else [expected])
    ]
    given = {name: x for name, x in tensors.items() if name not in constants and name != image}
    given["laid"] = tensors[image].movedim(1, -1).contiguous() if last else tensors[image]
    results = {f"result{number}": x for number, x in enumerate(expected)}
    nodes = (
        Node(
            "lay",
            "aten.movedim.int",
            {"self": Ref("laid"), "source": -1 if last else 1, "destination": 1},
            (image,),
        ),
        Node("node", f"aten.{op}", arguments | {name: Ref(name) for name in tensors}, tuple(results)),
    )
    types = {name: TensorType(x.dtype, tuple(x.shape)) for name, x in (tensors | given | results).items()}
    weights = {name: tensors[name] for name in constants}
    graph = Graph(tuple(given), nodes, tuple(results), types, weights, {}, torch.device("cpu"))
    actual = Program(graph, {"node": precision}, target)(list(given.values()), {})
    torch.testing.assert_close(actual, expected, rtol=error, atol=error, equal_nan=True)
    return {step.kernel.name for step in lower(graph, {"node": precision}, target).steps}


@targets
@settings(max_examples=40)
@given(st.data(), ranks, flags, st.sampled_from([(1, 3), (1, 9), (1, 40), (3, 17), (11, 1)]), specials)
def test_convolution_of_every_kind(target, data, rank, transposed, grouping, special):
    (groups, depth), width = grouping, data.draw(st.sampled_from([1, 2, 21, 70]))
    taps, stride = each(data, rank, 1, 4), each(data, rank, 1, 3)
    weight = torch.randn(*((groups * depth, width) if transposed else (groups * width, depth)), *taps)
    precision = data.draw(st.sampled_from(["fp32", "int16"]))
    check(
        "convolution.default",
        target,
        "input",
        ["weight", "bias"]
        if transposed
        else data.draw(st.sampled_from([["weight", "bias"], ["weight"], []])),
        precision,
        error=1e-5 if precision == "fp32" else 2e-3,
        input=picture(data, groups * depth, each(data, rank, 4, 9), special),
        weight=weight / (depth * math.prod(taps)) ** 0.5,
        bias=torch.randn(groups * width),
        stride=stride,
        padding=each(data, rank, 0, 2),
        dilation=each(data, rank, 1, 2),
        transposed=transposed,
        output_padding=[data.draw(st.integers(0, step - 1)) * transposed for step in stride],
        groups=groups,
    )


@targets
@settings(max_examples=60)
@given(st.data(), st.sampled_from([3, 5, 7, 9, 13]), st.integers(1, 2), st.integers(1, 3), specials)
def test_depthwise_convolution_with_large_and_dilated_kernels(target, data, taps, stride, dilation, special):
    channels = data.draw(st.sampled_from([3, 32, 43, 600]))
    kernels = check(
        "conv2d.default",
        target,
        "input",
        ["weight", "bias"],
        input=picture(
            data, channels, [data.draw(st.integers(1, 14)), data.draw(st.integers(1, 50))], special
        ),
        weight=torch.randn(channels, 1, taps, taps) / taps,
        bias=torch.randn(channels),
        stride=[stride] * 2,
        padding=[data.draw(st.sampled_from([0, taps // 2 * dilation, taps * dilation]))] * 2,
        dilation=[dilation] * 2,
        groups=channels,
    )
    assert "channel_windows" in kernels


@targets
@settings(max_examples=20)
@given(st.data(), st.sampled_from([(16, 3), (37, 70), (130, 20), (20, 300)]), flags, specials)
def test_winograds_strips_are_nearly_exact(target, data, widths, is_volume, special):
    (depth, columns), planes = widths, [3] * is_volume
    precision = "fp32" if depth >= 32 and data.draw(flags) else "int16-winograd"
    kernels = check(
        f"conv{2 + is_volume}d.default",
        target,
        "input",
        ["weight", "bias"],
        precision,
        error=1e-5 if precision == "fp32" else 4e-5,
        input=picture(data, depth, [*planes, *each(data, 2, 25, 31)], special),
        weight=torch.randn(columns, depth, *planes, 3, 3) / (9 * depth * math.prod(planes)) ** 0.5,
        bias=torch.randn(columns),
        padding=each(data, 2 + is_volume, 0, 2),
    )
    assert "winograd_strips" in kernels


@targets
@settings(max_examples=80)
@given(st.data(), st.integers(2, 3), st.sampled_from(["avg", "max", "places"]), flags, specials)
def test_pooling_over_windows(target, data, rank, kind, ceil_mode, special):
    taps = each(data, rank, 1, 7)
    options = {"kernel_size": taps, "stride": each(data, rank, 1, 3), "ceil_mode": ceil_mode}
    options["padding"] = [data.draw(st.integers(0, count // 2)) for count in taps]
    if kind == "avg":
        options |= {
            "count_include_pad": data.draw(flags),
            "divisor_override": data.draw(st.sampled_from([None, 5])),
        }
    else:
        options["dilation"] = each(data, rank, 1, 2)
    name = f"max_pool{rank}d_with_indices" if kind == "places" else f"{kind}_pool{rank}d"
    x = picture(data, data.draw(st.sampled_from([2, 19])), each(data, rank, 5, 13), special)
    check(f"{name}.default", target, "self", self=(2 * x).round(), **options)


@targets
@settings(max_examples=30)
@given(st.data(), st.integers(2, 3), st.sampled_from(["avg", "max"]), flags, specials)
def test_pooling_to_any_size(target, data, rank, kind, last, special):
    x, sizes = picture(data, 11, each(data, rank, 2, 12), special), each(data, rank, 2, 9)
    check(f"adaptive_{kind}_pool{rank}d.default", target, "self", last=last, self=x, output_size=sizes)


RESIZINGS = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_trilinear3d": 3,
    **{
        name.format(kind): 2
        for name in ("upsample_{}2d", "_upsample_{}2d_aa")
        for kind in ("bilinear", "bicubic")
    },
}


@targets
@settings(max_examples=150)
@given(st.data(), st.sampled_from(list(RESIZINGS)), flags, flags, flags)
def test_resizing(target, data, name, align_corners, by_factors, last):
    rank = RESIZINGS[name]
    x = picture(data, data.draw(st.sampled_from([3, 43])), each(data, rank, 4, 17))
    factors = [data.draw(st.sampled_from([0.3, 0.5, 1.0, 1.7, 2.0, 3.0])) for _ in range(rank)]
    options = {
        "output_size": None if by_factors else each(data, rank, 2, 30),
        "scale_factors": factors if by_factors else None,
    }
    options |= {} if "nearest" in name else {"align_corners": align_corners}
    if name.endswith("_aa"):
        # In the other layout, PyTorch fills a result that is one pixel wide with its first row.
        x = x.contiguous(memory_format=torch.channels_last)
    # Which pixel is nearest depends on how positions round, and they are in fp32.
    check(
        f"{name}.vec", target, "input", last=last, wide="nearest" not in name, error=2e-5, input=x, **options
    )


@pytest.mark.parametrize("sizes", [(9,), (9, 14), (9, 54), (9, 55), (9, 114), (9, 115), (9, 9, 9)])
@pytest.mark.parametrize("factor", [1.05, 2.05])
def test_nearest_pixels_where_a_factor_is_rounded_away(sizes, factor):
    options = {"output_size": None, "scale_factors": [factor] * len(sizes), "last": False, "wide": False}
    x = torch.randn(1, 2, *sizes)
    check(f"upsample_nearest{len(sizes)}d.vec", host_target(), "input", error=0, input=x, **options)


@targets
@settings(max_examples=60)
@given(st.data(), st.integers(2, 3), st.integers(0, 2), st.integers(0, 2), flags, flags)
def test_sampling_at_points(target, data, rank, method, outside, align_corners, last):
    x = picture(data, data.draw(st.sampled_from([1, 19])), each(data, rank, 1, 7))
    grid = 1.5 * torch.randn(len(x), *each(data, rank, 1, 5), rank)
    modes = {"interpolation_mode": method, "padding_mode": outside, "align_corners": align_corners}
    check("grid_sampler.default", target, "input", last=last, error=3e-5, input=x, grid=grid, **modes)


def test_a_large_picture_returns_to_channels_first_bit_for_bit():
    x = torch.randn(2, 67, 59, 19)
    x[0, 0, 0, :4] = torch.tensor([math.nan, math.inf, -math.inf, -0.0])
    graph = graph_of(Function(lambda _, x: x.movedim(3, 1)), x)
    (turned,) = Program(graph, {}, host_target())([x], {})
    torch.testing.assert_close(turned, x.movedim(3, 1), rtol=0, atol=0, equal_nan=True)
    assert turned[0, 3, 0, 0].signbit()


@pytest.mark.parametrize("outside", [0, 1])
def test_sampling_far_outside_and_at_nan(outside):
    grid = torch.tensor([1e30, -1e30, math.nan, math.inf, -math.inf, 0.3])
    grid, x = torch.cartesian_prod(grid, grid)[None, None], torch.randn(1, 9, 4, 5)
    modes = {"interpolation_mode": 0, "padding_mode": outside, "align_corners": False}
    check("grid_sampler.default", host_target(), "input", wide=False, input=x, grid=grid, **modes)


@targets
@settings(max_examples=20)
@given(st.data(), st.sampled_from([1, 4, 20]), st.sampled_from([(1, 0), (1, 1e3), (1e30, 0)]), specials)
def test_group_norm_of_channels_last(target, data, groups, spread, special):
    x = picture(data, 20, each(data, 2, 2, 19), special) * spread[0] + spread[1]
    affine = {"weight": torch.randn(20), "bias": torch.randn(20)}
    error = 1e-5 + 3e-7 * spread[1]
    assert "channel_sums" in check(
        "group_norm.default", target, "input", affine, error=error, input=x, num_groups=groups, **affine
    )


def decoder(m, x):
    low = F.silu(m.norm(m.first(F.pad(x, (0, 1, 2, 1)))))
    high = m.up(F.silu(m.group(m.thin(low)))).relu()
    merged = m.wide(high + F.interpolate(low, high.shape[2:], mode="bilinear")).relu()
    blocks = F.unfold(x, 3, 2, 1, 2)
    return (
        m.each(F.pad(merged, (1, 2))),
        F.interpolate(merged, scale_factor=1.5),
        F.interpolate(x, (9, 50), mode="bicubic", antialias=True),
        F.adaptive_avg_pool2d(merged, (3, 5)),
        F.instance_norm(low[:1], weight=m.group.weight),
        F.grid_sample(merged, x[:, :2].movedim(1, -1), align_corners=True),
        F.fold(blocks[..., :16], (9, 9), 3, 2, 1, 2),
    )


def test_a_decoder_runs_at_any_height_with_its_padding_and_norms_fused():
    layers = {
        "first": nn.Conv2d(3, 24, 3, 2),
        "thin": nn.Conv2d(24, 24, 1),
        "wide": nn.Conv2d(24, 40, 3, padding=1),
    }
    layers |= {"up": nn.ConvTranspose2d(24, 24, 4, 2, 1), "each": nn.Conv2d(40, 40, 5, 2, 1, groups=40)}
    model = Function(decoder, **layers, norm=nn.BatchNorm2d(24), group=nn.GroupNorm(4, 24))
    for tensor in (*model.norm.parameters(), *model.group.parameters(), model.norm.running_var):
        tensor.data.uniform_(0.5, 2)
    graph = graph_of(model, torch.randn(2, 3, 64, 66), dynamic_shapes={"0": dict.fromkeys((0, 2), Dim.AUTO)})
    program = Program(
        graph,
        {node.name: "int16-winograd" if node.module == "wide" else "fp32" for node in graph.nodes},
        host_target(),
    )
    for shape in ((2, 3, 64, 66), (1, 3, 17, 66), (3, 3, 101, 66)):
        x, names = torch.randn(shape), graph.types[graph.inputs[0]].shape
        actual = program([x], {str(name): size for name, size in zip(names, shape, strict=True)})
        torch.testing.assert_close(actual, list(model(x)), rtol=1e-4, atol=1e-4)
    kinds = {node.name: node.kind for node in graph.nodes}
    assert "aten.pad" not in {kinds[step.node] for step in lower(graph, {}, host_target()).steps}


@pytest.mark.parametrize(
    "layer", [nn.ConvTranspose2d(40, 9, 3, 2), nn.Conv3d(40, 9, 2)], ids=["transposed", "3D"]
)
def test_rows_outside_their_envelope_are_not_rounded(layer):
    x = torch.randn(1, 40, *[5] * len(layer.stride))
    layer.eval().weight.data.select(0 if layer.transposed else 1, 7).zero_()
    graph = graph_of(layer, x)
    program = Program(
        replace(graph, envelopes=envelopes(graph, [([x], {})])), {graph.nodes[0].name: "int16"}, host_target()
    )
    assert 1e-5 < relative_error(program([x], {})[0], layer(x)) < 4e-4
    x[:, 7] += 1e4
    assert relative_error(program([x], {})[0], layer(x)) < 1e-5
