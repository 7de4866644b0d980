"""Products with narrow weights and attention over pages, against float64."""

import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from aarch64 import EmulatedProgram, needs_qemu
from generation_graphs import Attention, Product, packed, restored
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.errors import IndexRangeError
from intarsia.graph import narrow, paged
from intarsia.graph.ir import TensorType
from intarsia.graph.narrow import WIDTHS
from intarsia.native import program, toolchain
from intarsia.native.host_target import host_target
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.narrow_weights import Feedback
from intarsia.native.targets import TARGETS, runnable_targets

# One for each width of vector, since each takes some seconds to build.
NAMES = dict.fromkeys([runnable_targets()[0].name, "avx2", "portable"])
targets = pytest.mark.parametrize("name", [name for name in NAMES if TARGETS[name] in runnable_targets()])
widths = pytest.mark.parametrize("width", WIDTHS, ids=str)
cache_bits = pytest.mark.parametrize("bits", paged.CACHE_BITS)
PRODUCT_ERRORS, ATTENTION_ERRORS = {8: 1.7e-2, 16: 2.5e-4, 32: 1e-6}, {8: 2.5e-2, 16: 1e-4, 32: 2e-6}
BEST, ARM = next(iter(NAMES)), TARGETS["neon_dot"]
# Of the other kernels, which take long to build, these graphs need no more.
COPYING = ("vector.h", "team.h", "map.c")
seeds, thread_counts = st.integers(0, 2**16), st.integers(1, 2)


def run(graph, inputs, name=BEST, threads=2):
    if name == ARM.name != BEST:
        return EmulatedProgram(graph, {}, ARM, (*COPYING, *toolchain.GENERATION_FILES))(inputs, {})[0]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    target = host_target() if name == BEST else TARGETS[name]
    only_these = mock.patch.object(
        toolchain, "library", partial(toolchain.build, toolchain.c_source(*COPYING))
    )
    try:
        with only_these, mock.patch.object(program, "PARALLEL_WORK", 0):
            return program.Program(graph, {}, target)(inputs, {})[0]
    finally:
        torch.set_num_threads(before)


def usual_error(width):
    """Up to 8 bits, each block's sum is rounded down to a whole code."""
    return PRODUCT_ERRORS[width.input_bits] + width.rotates * 1e-2 / 2**width.weight_bits


def check_product(product, x, ends=None, **where):
    """Row by row, against the size that a row's result has when nothing cancels."""
    actual, expected = run(*product.graph(x, ends), **where), product.expected(x, ends)
    sound = expected.isfinite().all(1)
    assert not actual[~sound].isfinite().any()
    balance = product.balance[: x.shape[1]].double()
    scale = (x * balance).norm(dim=1) * (product.matrices / balance).square().mean((1, 2)).max().sqrt()
    limit = usual_error(product.width) * scale * (1 + 3 / product.shape[1] ** 0.5)
    error = (actual - expected).square().mean(1).sqrt()
    assert not (error / (limit + 1e-6 * expected.abs().amax(1)))[sound].gt(1).any(), error / limit
    assert actual[sound].isfinite().all()


def check_attention(case, **where):
    actual, expected = run(*case.graph(), **where), case.expected()
    assert relative_error(actual, expected) < ATTENTION_ERRORS[case.bits]
    assert (actual - expected).abs().max() < 5 * ATTENTION_ERRORS[case.bits]


@targets
@widths
@settings(max_examples=8)
@given(
    rows=st.integers(1, 17) | st.integers(18, 300),
    depth=st.integers(1, 600),
    columns=st.integers(1, 140),
    has_bias=st.booleans(),
    threads=thread_counts,
)
def test_a_product(name, width, rows, depth, columns, has_bias, threads):
    torch.manual_seed(rows + depth)
    x = torch.randn(rows, depth) * torch.randn(rows, 1).mul(4).exp()
    x[2::7] = 0
    for row, special in zip(range(3, rows, 4), (math.nan, math.inf, -math.inf), strict=False):
        x[row, row * 37 % depth] = special
    check_product(Product(width, torch.randn(1, columns, depth), has_bias), x, name=name, threads=threads)


@targets
@settings(max_examples=25)
@given(
    width=st.sampled_from(WIDTHS),
    groups=st.lists(st.sampled_from([0, 0, 1, 3, 16, 17, 270]), min_size=2, max_size=5).filter(any),
    threads=thread_counts,
)
def test_experts_with_empty_groups_and_rows_that_belong_to_none(name, width, groups, threads):
    torch.manual_seed(sum(groups))
    product, ends = Product(width, torch.randn(len(groups) - 1, 70, 67)), torch.tensor(groups[:-1]).cumsum(0)
    check_product(product, torch.randn(sum(groups), 67), ends.int(), name=name, threads=threads)


@targets
@widths
def test_the_largest_sums_do_not_overflow(name, width):
    """Inputs that equal a column, and so with all products of one sign, before and after the rotation."""
    signs = torch.cat([torch.ones(1, 256), torch.eye(1, 256), torch.randn(4, 256).sign()])
    x = torch.cat([signs, -signs, narrow.rotated(signs), -narrow.rotated(signs)])
    product = Product(width, x[None], is_balanced=False)
    for rows in (x, x[:12], x[12:]):
        error = relative_error(run(*product.graph(rows), name), product.expected(rows))
        assert error < usual_error(width)


@targets
@pytest.mark.parametrize("width", [width for width in WIDTHS if width.rotates], ids=str)
def test_a_rows_result_does_not_depend_on_the_other_rows(name, width):
    product, x = Product(width, torch.randn(1, 75, 330), has_bias=True), torch.randn(101, 330)
    together = run(*product.graph(x), name)
    for rows in (slice(1), slice(40, 43), slice(85, 101)):
        assert torch.equal(run(*product.graph(x[rows]), name, threads=1), together[rows])


@pytest.mark.parametrize("ends", [[3, 2], [-1, 4], [2, 6], [2**31 - 1, 5]])
def test_ends_that_are_out_of_order_are_an_error(ends):
    product = Product(WIDTHS[0], torch.randn(2, 5, 9))
    with pytest.raises(IndexRangeError):
        run(*product.graph(torch.randn(5, 9), torch.tensor(ends).int()))


@pytest.mark.parametrize("depth", [65, 2**26])
def test_a_depth_that_the_weights_do_not_have_is_refused(depth):
    graph, inputs = Product(WIDTHS[0], torch.randn(1, 5, 9)).graph(torch.randn(2, 9))
    types = {**graph.types, "x": TensorType(torch.float32, (2, depth))}
    with pytest.raises(UnsupportedError, match="its balance must be"):
        run(replace(graph, types=types), inputs)


@widths
def test_the_operator_in_pytorch_agrees(width):
    product, x, ends = Product(width, torch.randn(2, 37, 70)), torch.randn(6, 70), torch.tensor([1, 5]).int()
    actual = torch.ops.intarsia.narrow_linear(x, product.words, product.balance, None, ends, 37, *width)
    assert relative_error(actual, product.expected(x, ends)) < 1e-6


@pytest.mark.parametrize(
    ("bits", "limit"), [(4, 0.13), (5, 0.07), (6, 0.035), (7, 0.018), (8, 0.009), (12, 2e-3), (16, 1.2e-4)]
)
def test_packing_keeps_columns_of_any_size(bits, limit):
    stack, balance = torch.randn(2, 45, 601), torch.rand(640) + 0.75
    sizes = torch.logspace(-20, 20, 45)[:, None]
    stack[1, 7] = 0
    found = restored(packed(stack * sizes, balance, bits), balance, bits, stack.shape) / sizes
    assert limit / 2 < relative_error(found, stack) < limit
    assert not found[1, 7].any()


def test_twelve_bits_hold_bf16():
    stack = (torch.randn(1, 70, 321) * torch.randn(70, 1).mul(5).exp()).bfloat16().float()
    balance = torch.randint(-3, 4, [384]).exp2()
    found, peaks = restored(packed(stack, balance, 12), balance, 12, stack.shape), stack.abs().amax(2, True)
    differs = found != stack
    assert differs.float().mean() < 0.005
    assert (stack.abs() < peaks * 2**-9)[differs].all() and ((found - stack).abs() <= peaks * 2**-9).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_feedback_beats_rounding_to_the_nearest(bits):
    """On other inputs than it saw, and over two blocks."""
    stack, balance = torch.randn(1, 40, 320), torch.ones(320)
    seen, unseen = (torch.randn(2000, 40) @ torch.randn(40, 320) + torch.randn(2000, 320)).chunk(2)
    covariance = narrow.rotated(seen).double().T.cov()
    factor = torch.linalg.cholesky(covariance.inverse(), upper=True).float()
    feedback = [Feedback((factor / factor.diagonal()[:, None]).contiguous(), factor.diagonal() ** -2)]
    nearest, helped = (
        relative_error(unseen.double() @ restored(words, balance, bits, stack.shape).mT, unseen @ stack.mT)
        for words in (packed(stack, balance, bits), packed(stack, balance, bits, feedback))
    )
    assert helped < 0.6 * nearest


@st.composite
def attentions(draw, bits):
    counts, earlier = (
        st.integers(1, 4) | st.integers(5, 70),
        st.sampled_from([0, 1, 63, 64, 190, 255, 256, 530]),
    )
    runs = [(n, n + past) for n, past in draw(st.lists(st.tuples(counts, earlier), min_size=1, max_size=3))]
    sizes = st.sampled_from([16, 1, 7, 33, 64, 80, 129, 256])
    heads = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 7])), draw(sizes), draw(sizes)
    torch.manual_seed(draw(seeds))
    if draw(st.integers(0, 3)) == 3:
        return Attention(bits, [(n, max(length - n, 1)) for n, length in runs], *heads, causal=False)
    reach = draw(st.sampled_from([0, 0, 1, 9, 64, 300])), draw(st.sampled_from([0, 0, 1, 40]))
    return Attention(bits, runs, *heads, *reach)


@targets
@cache_bits
@settings(max_examples=20)
@given(data=st.data(), threads=thread_counts)
def test_attention(name, bits, data, threads):
    case = data.draw(attentions(bits))
    check_attention(case, name=name, threads=threads)
    other_layers = case.cache[:, : paged.PAGE], case.cache[:, -paged.PAGE :]
    assert all((words == -1).all() for words in (case.cache[case.spare_pages], *other_layers))


@cache_bits
@pytest.mark.parametrize("window", [0, 270])
def test_a_tokens_attention_does_not_depend_on_the_rest_of_the_step(bits, window):
    case = Attention(bits, [(30, 40), (21, 600)], heads_per_key=3, window=window, distances=50)
    together = run(*case.graph())
    case.runs, case.queries = [(1, 40), (1, 600)], [query[:, -1:] for query in case.queries]
    for threads in (1, 2):
        assert torch.equal(run(*case.graph(), threads=threads), together[:, :, [29, 50]])


@cache_bits
def test_nan_stays_in_its_sequence(bits):
    case = Attention(bits, [(2, 70), (3, 9), (1, 300)])
    case.keys[0][0, 5, 3] = case.values[2][1, 260, 0] = math.nan
    actual, expected = run(*case.graph()), case.expected()
    assert torch.equal(actual.isnan().any(-1), expected.isnan().any(-1))
    assert relative_error(actual[:, :, 2:5], expected[:, :, 2:5]) < ATTENTION_ERRORS[bits]


@pytest.mark.parametrize("table", ["earlier runs", "new runs", "runs"])
@pytest.mark.parametrize(
    ("column", "values"),
    [(0, [0, -1, 1, 200, 2**31 - 1]), (1, [0, -1, 2, 129, 2**31 - 1]), (3, [-1, 5, 2**31 - 1, -(2**31)])],
    ids=["count", "length", "page"],
)
def test_bad_runs_are_an_error_and_touch_nothing_outside_the_cache(table, column, values):
    for value in values:
        case = Attention(16, [(2, 5), (3, 100)])
        around = case.cache.repeat(3, 1)
        case.cache = around[5:10]
        graph, inputs = case.graph()
        inputs[graph.inputs.index(table)][1, column] = value
        with pytest.raises(IndexRangeError):
            run(graph, inputs)
        assert (around[:5] == -1).all() and (around[10:] == -1).all()


@needs_qemu
def test_on_a_neoverse():
    """There, an access past the end of any tensor is a crash."""
    for number, width in enumerate(WIDTHS):
        product = Product(width, torch.randn(1, 71, 301), has_bias=True)
        for rows in (1 + number % 5, 19 + number):
            check_product(product, torch.randn(rows, 301), name=ARM.name)
    for bits in paged.CACHE_BITS:
        check_attention(Attention(bits, [(2, 270), (1, 1)], 2, 3, 33, 7, 100, 9), name=ARM.name)
        check_attention(Attention(bits, [(19, 70)], 1, 1, 64, 80, causal=False), name=ARM.name)
