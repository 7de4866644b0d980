"""The rarer operators: updates, order, integers, errors and decompositions."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Function, graph_of, nodes_on, optimize, python
from torch.export import Dim
from torch.nn import functional as F

from intarsia.backends.native import Native
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.sizes import Range, symbol
from intarsia.native.host_target import host_target
from intarsia.native.ops.composites import COMPOSITES
from intarsia.native.program import Program

aten = torch.ops.aten
# As docs/native.md lists them.
REFUSED = {
    *("rand", "randn", "randperm", "native_dropout", "nonzero", "_local_scalar_dense"),
    *("index", "upsample_bilinear2d", "_embedding_bag"),
}


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


CASES = {
    "updates": lambda x, i: (
        x.scatter(2, i[..., None], 2.5),
        x.scatter_add(2, i[..., None].expand(-1, -1, 3), x),
        x.mT.scatter_reduce(1, i[:, None], x.mT, "amax", include_self=False),
        x.scatter_reduce(2, i[..., None].expand(-1, -1, 3), x, "mean"),
        x.new_zeros(10, 12).index_add(0, i.flatten(), x.flatten(0, 1), alpha=2),
        x.new_ones(10, 10).index_put((i, i.flip(1) - 10), x[..., 0], accumulate=True),
        assigned(x, (slice(None), slice(1, None), slice(2, 9, 3)), 1.0),
        assigned(x, (slice(None), -1), x[:, 0]),
        assigned(x, i > 4, x[0, 0]),
        x.masked_scatter((i > 4)[..., None], -x),
        x.masked_scatter((i[:, :1] > 9)[..., None], x[0, 0, :5]),
        x.view(*i.shape, 3, 4)[i[:, :1] * 0, :, i[:1] % 3],
    ),
    "layout": lambda x, i: (
        F.pad(x, (-2, 3, 1, -1), value=2),
        F.pad(x, (0, 0, 0, x.shape[1] % 4)),
        F.pad(x, (5, -9), "reflect"),
        F.pad(x, (-3, 2), "replicate"),
        F.pad(x, (-3, 2), "circular"),
        F.pixel_unshuffle(x.view(*i.shape, 2, 6), 2),
        x.as_strided((x.shape[0], 3, 4), (x.stride(0), 2, 1), 1),
        x[0, :3].as_strided((2, 5, 3), (0, 7, 2), 1),
        torch.cat([x[..., 0], i], 1),
        x.repeat_interleave(i.new_full([12], 2), 2, output_size=24),
        x.round(decimals=1),
        torch.eye(x.shape[1], 4),
        *i.cummin(1),
    ),
    "decompositions": lambda x, i: (
        F.unfold(x.view(*i.shape, 3, 4), 2, padding=1, dilation=(1, 2)),
        torch.logit(x.sigmoid()),
        torch.sinc(x),
        torch.isin(i, i[0, :1]),
        torch.bucketize(x, torch.arange(5.0) - 2),
        torch.searchsorted(x.sort().values, x, right=True),
        *x.median(2),
        x.double().softmax(1).cumsum(2),
        i @ i.mT,
        torch.cdist(x, x, 1),
        F.bilinear(x[0], -x[0], x[0, :3, :, None] * x[0, 0], x[0, 0, :3]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_give_pytorchs_result_at_any_size(name):
    def inputs(batch, length):
        return [torch.randn(batch, length, 12), torch.randint(0, 10, (batch, length))]

    model = Function(lambda _, x, i: CASES[name](x, i))
    shapes = {name: {0: Dim("batch"), 1: Dim("length", min=3)} for name in "01"}
    program = Program(graph_of(model, *inputs(4, 7), dynamic_shapes=shapes), {}, host_target())
    for batch, length in ((4, 7), (1, 3), (5, 431)):
        given = inputs(batch, length)
        actual = program(given, {"batch": batch, "length": length})
        torch.testing.assert_close(actual, list(model(*given)), rtol=1e-4, atol=1e-4)


def graph_of_calls(inputs, calls):
    """Each call is an overload and its arguments by name. Gives PyTorch's results too. It saves an export."""
    names = {id(x): f"x{number}" for number, x in enumerate(inputs)}
    nodes, values = [], dict(zip(names.values(), inputs, strict=True))
    for number, (op, arguments) in enumerate(calls):
        results = op(**arguments)
        made = {
            f"y{number}.{n}": y for n, y in enumerate(results if isinstance(results, tuple) else [results])
        }
        given = {key: Ref(names[id(x)]) if torch.is_tensor(x) else x for key, x in arguments.items()}
        nodes.append(Node(str(number), str(op), given, tuple(made)))
        values |= made
    types = {name: TensorType(x.dtype, tuple(x.shape)) for name, x in values.items()}
    outputs = tuple(name for node in nodes for name in node.outputs)
    graph = Graph(tuple(names.values()), tuple(nodes), outputs, types, {}, {}, torch.device("cpu"))
    return graph, [values[name] for name in outputs]


def check_calls(inputs, calls, rtol=0.0, atol=0.0):
    graph, expected = graph_of_calls(inputs, calls)
    makers = (node for node in graph.nodes for _ in node.outputs)
    for node, got, wanted in zip(
        makers, Program(graph, {}, host_target())(inputs, {}), expected, strict=True
    ):
        limits = {"rtol": rtol, "atol": atol} if wanted.is_floating_point() else {}
        torch.testing.assert_close(
            got, wanted, equal_nan=True, msg=lambda text, n=node: f"{n}: {text}", **limits
        )


@pytest.mark.parametrize("width", [1, 5, 40, 300, 5000])
def test_ties_and_nan_are_ordered_as_in_pytorch(width):
    levels = torch.tensor([-math.inf, -1, -0.0, 0, 1e-40, 3, math.inf, math.nan])
    # The last row defeats a pivot that is the median of three.
    rows = [levels[torch.randint(count, [width])] for count in (1, 3, 7, 8)]
    x = torch.stack([*rows, torch.randn(width), (torch.arange(width) - width / 2).abs()])
    ranks = [(aten.sort.stable, {"stable": a, "descending": b}) for a in (False, True) for b in (False, True)]
    ranks += [
        (aten.topk.default, {"k": k, "largest": largest, "sorted": is_sorted})
        for k in {1, width // 64, width // 3, width}
        for largest, is_sorted in ((True, True), (False, True), (True, False))
    ]
    ranks += [(aten.max.dim, {"dim": 1}), (aten.min.dim, {"dim": 1})]
    check_calls([x], [(op, {"self": x, **settings}) for op, settings in ranks])


def test_long_vectors_of_integers_are_ordered_as_in_pytorch():
    vectors = [torch.randint(-50, 50, [length]) for length in (2**15 - 1, 2**15)]
    check_calls(
        vectors,
        [(aten.argsort.default, {"self": x, "descending": flag}) for x in vectors for flag in (False, True)],
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_integers_wrap_and_round_as_in_pytorch(dtype):
    ends = torch.iinfo(dtype)
    edges = [
        n for n in (ends.min, ends.min + 1, -7, -2, -1, 0, 1, 2, 7, 8, 63, 64, ends.max) if n >= ends.min
    ]
    pairs = torch.tensor(list(itertools.product(edges, edges)), dtype=dtype)
    # PyTorch's own division of the least integer by -1 ends the process.
    x, y = pairs[(pairs[:, 0] != ends.min) | (pairs[:, 1] != -1)].T.contiguous()
    divisor = y + (y == 0)
    calls = [
        (op.Tensor, {"self": x, "other": y})
        for op in (aten.add, aten.mul, aten.bitwise_left_shift, aten.bitwise_right_shift)
    ]
    for other, overload in ((divisor, "Tensor"), (7, "Scalar")):
        given = {"self": x, "other": other}
        calls += [(getattr(op, overload), given) for op in (aten.fmod, aten.remainder)]
        calls += [
            (getattr(aten.div, f"{overload}_mode"), given | {"rounding_mode": m}) for m in ("trunc", "floor")
        ]
    calls += [(op.default, {"self": x}) for op in (aten.abs, aten.sign, aten.neg, aten.sort, aten.sum)]
    calls += [
        (op.Scalar, {"self": x, "other": 300})
        for op in (aten.sub, aten.lt, aten.eq, aten.remainder, aten.floor_divide)
    ]
    check_calls([x, y, divisor], [*calls, (aten.pow.Tensor_Tensor, {"self": x, "exponent": y})])


def test_functions_of_libm_are_within_a_rounding_everywhere():
    specials = torch.tensor([0, -0.0, 1, -1, 0.5, 2, -2, 3, -3, 1e-42, math.inf, -math.inf, math.nan])
    every_size = torch.randint(-(2**31), 2**31, [20_000], dtype=torch.int32).view(torch.float32)
    x, y = (
        torch.cat([column, every_size.roll(shift), torch.randn(20_000) * 2])
        for shift, column in enumerate(torch.cartesian_prod(specials, specials).T)
    )
    unary = "sin cos tan asin acos atan sinh cosh asinh acosh atanh exp2 log log2 log10 log1p"
    calls = [(getattr(aten, name).default, {"self": x}) for name in unary.split()]
    calls += [
        (op, {"self": x, "other": y}) for op in (aten.atan2.default, aten.hypot.default, aten.fmod.Tensor)
    ]
    calls += [(aten.pow.Tensor_Tensor, {"self": x, "exponent": y})]
    results = Program(graph_of_calls([x, y], calls)[0], {}, host_target())([x, y], {})
    for (op, arguments), got in zip(calls, results, strict=True):
        exact = op(*(given.double() for given in arguments.values())).float()
        torch.testing.assert_close(
            got, exact, rtol=2e-7, atol=2e-45, equal_nan=True, msg=lambda t, op=op: f"{op}: {t}"
        )


def test_factories_give_pytorchs_result():
    calls = [(aten.linspace.default, {"start": -1, "end": 2.5, "steps": steps}) for steps in (1, 2, 7, 8)] + [
        (aten.arange.start_step, {"start": 0.1, "end": 5, "step": 0.3}),
        (aten.triu_indices.default, {"row": 5, "col": 4, "offset": -1}),
        (aten.hann_window.periodic, {"window_length": 9, "periodic": False}),
        (aten.hamming_window.default, {"window_length": 1}),
        (aten.blackman_window.default, {"window_length": 8}),
    ]
    check_calls([], calls, atol=1e-6)


def test_bad_indices_counts_and_divisors_raise():
    x, good = torch.randn(4, 3), torch.tensor([1, 1, 1, 1])
    functions = [
        lambda i: x.scatter(1, i[:, None], 1.0),
        lambda i: x.index_add(0, i, x),
        lambda i: x.index_put((i, good), x[:, 0]),
        lambda i: x.repeat_interleave(i, 0, output_size=4),
        lambda i: x[:, 0].masked_scatter(i != 1, x[0, :0]),
        lambda i: x[:, 0].index_put((i == 1,), x[:, 1]),
        lambda i: (good // (i == 1).long())[:1],
    ]
    model = Function(lambda _, *given: [function(i) for function, i in zip(functions, given, strict=True)])
    given = [good.clone() for _ in functions]
    program = Program(graph_of(model, *given), {}, host_target())
    for place, bad in itertools.product(range(len(functions)), (4, -5, 2**40, -(2**63))):
        is_division = place == len(functions) - 1
        with pytest.raises(RuntimeError if is_division else IndexError, match=r"by zero|out of range"):
            program([*given[:place], torch.tensor([1, 1, 1, bad]), *given[place + 1 :]], {})
    torch.testing.assert_close(program(given, {}), model(*given))


def test_a_decomposition_that_would_round_integers_is_refused():
    x = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8)
    settings = {"input": x, "output_size": [6, 6], "align_corners": True, "scale_factors": None}
    graph, _ = graph_of_calls([x], [(aten.upsample_bilinear2d.vec, settings)])
    assert "uint8" in Native().refusal(graph.nodes[0], graph)


def test_a_plan_divides_by_a_tensor_natively():
    model, x = Function(lambda _, x, y: x % y + x.div(y, rounding_mode="floor")), torch.tensor([7, -7, 2**40])
    fast = optimize(model, (x, torch.tensor([2, 2, -3])))
    assert not nodes_on(fast, "eager")
    assert torch.equal(fast(x, -x.flip(0)), model(x, -x.flip(0)))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, x - 7)


@pytest.mark.parametrize(
    ("definition", "holds"),
    [
        (lambda x: x.diagonal().sum(), True),
        (lambda x: x.diagonal().sum() if x.shape[0] < 9 else x.sum(), False),
        (lambda x: x.diagonal().sum() * (x.shape[0] - 1) / (x.shape[0] - 1), False),
        (lambda x: x.diagonal().sum() * n / n if (n := x.shape[0] % 3) != 0 else x.diagonal().sum(), False),
        (lambda x: x.diagonal().clone().mul_(2).sum() / 2, True),
        (lambda x: ((y := x.clone()).diagonal().mul_(2), y.diagonal().sum() / 2)[1], False),
    ],
    ids=["plain", "only while small", "not at size 1", "not at size 3", "in place", "through a view"],
)
def test_a_decomposition_is_used_only_if_it_holds_at_every_size(definition, holds, monkeypatch):
    monkeypatch.setitem(COMPOSITES, "aten.trace.default", definition)
    monkeypatch.setattr("intarsia.native.decomposition._known", {})
    x = torch.randn(20, 20)
    graph, expected = graph_of_calls([x], [(aten.trace.default, {"self": x})])
    square = TensorType(torch.float32, (symbol("n"), symbol("n")))
    graph = replace(graph, types={**graph.types, "x0": square}, ranges={"n": Range(1, None, 4)})
    assert Native().refusal(graph.nodes[0], graph) == (
        None if holds else "it has no kernel for this operator"
    )
    if holds:
        torch.testing.assert_close(Program(graph, {}, host_target())([x], {"n": 20}), expected)


def test_backward_operators_are_captured_as_forward_ones():
    def gradients(_, x, w):
        pooled, places = aten.max_pool2d_with_indices(x, [2], [1])
        window = ([3, 2], [2, 1], [1, 1], True, False, None)
        settings = ([2, 1], [1, 0], [1, 2], False, [0, 0], 2)
        convolved = aten.convolution(x, w, None, *settings)
        return (
            aten.max_pool2d_with_indices_backward(pooled, x, [2], [1], [0], [1], False, places),
            aten.avg_pool2d_backward(aten.avg_pool2d(x, *window), x, *window),
            aten._adaptive_avg_pool2d_backward(x[..., :4, :3], x),
            *aten.convolution_backward(convolved, x, w, None, *settings, [True, True, False])[:2],
        )

    model, given = Function(gradients), [torch.randn(2, 4, 6, 7), torch.randn(6, 2, 3, 2)]
    actual = Program(graph_of(model, *given), {}, host_target())(given, {})
    torch.testing.assert_close(actual, list(model(*given)), rtol=1e-4, atol=1e-4)


def test_a_seeded_share_of_the_core_set_passes_pytorchs_samples():
    script = Path(__file__).parents[2] / "benchmarks" / "opinfo.py"
    report = json.loads(python(script, "--share", 0.1, "--samples", 2, "--json").stdout)
    verdicts = {name: row["verdict"] for name, row in report["by_operator"].items()}
    assert len(verdicts) > 15 and "wrong" not in verdicts.values()
    assert {name.partition(".")[0] for name, verdict in verdicts.items() if verdict != "passed"} <= REFUSED
