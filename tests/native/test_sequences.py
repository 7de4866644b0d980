"""Recurrent layers, experts, embedding bags and Fourier transforms, against PyTorch in float64."""

import itertools
import math

import pytest
import torch
from helpers import Function, graph_of, nodes_on, optimize, relative_error, reloaded, tiny_lm
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import intarsia
from intarsia.backends.native import Native
from intarsia.backends.onnxruntime import OnnxRuntime
from intarsia.contracts.faults import find_faults
from intarsia.graph.ir import Graph, Node, Ref, TensorType, map_leaves
from intarsia.native.host_target import host_target
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets

# Sets of one width differ only in their integer products, which test_kernels.py tries on each.
BY_WIDTH = {target.lanes: target for target in reversed(runnable_targets())}
targets = pytest.mark.parametrize("target", list(BY_WIDTH.values()), ids=lambda target: target.name)
aten = torch.ops.aten


def widened(tensors):
    wide = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return tree_map_only(torch.Tensor, lambda x: x.to(wide.get(x.dtype, x.dtype)), tensors)


def natively(op, target, precision="fp32", constants=(), results=None, **arguments):
    """One operator's results. The graph is built directly, since exporting each case is slow."""
    inputs, weights = {}, {}

    def refer(item, store):
        if not isinstance(item, torch.Tensor):
            return item
        store[name := f"x{len(inputs) + len(weights)}"] = item
        return Ref(name)

    given = {
        name: map_leaves(lambda item, name=name: refer(item, weights if name in constants else inputs), value)
        for name, value in arguments.items()
    }
    outputs = {f"y{n}": y for n, y in enumerate(results or tree_leaves(op(**arguments)))}
    types = {name: TensorType(x.dtype, tuple(x.shape)) for name, x in (inputs | weights | outputs).items()}
    node = Node("node", str(op), given, tuple(outputs))
    graph = Graph(tuple(inputs), (node,), node.outputs, types, weights, {}, torch.device("cpu"))
    return Program(graph, {"node": precision}, target)(list(inputs.values()), {})


def recurrent_call(layer, steps, batch):
    x = torch.randn(
        (batch, steps, layer.input_size) if layer.batch_first else (steps, batch, layer.input_size)
    )
    rows = (layer.num_layers * (1 + layer.bidirectional), batch)
    state = torch.randn(*rows, layer.proj_size or layer.hidden_size).tanh()
    return getattr(aten, layer.mode.lower()).input, {
        "input": x,
        "hx": [state, torch.randn(*rows, layer.hidden_size)] if layer.mode == "LSTM" else state,
        "params": [weight.detach() for weight in layer.parameters()],
        "has_biases": layer.bias,
        "num_layers": layer.num_layers,
        "dropout": 0.0,
        "train": False,
        "bidirectional": layer.bidirectional,
        "batch_first": layer.batch_first,
    }


RECURRENT = [
    (nn.LSTM, (5, 7, 2), {"bidirectional": True}, 3),
    (nn.LSTM, (40, 150, 2), {"proj_size": 130, "batch_first": True}, 2),
    (nn.LSTM, (33, 290), {"bias": False}, 1),
    (nn.GRU, (40, 170, 2), {"batch_first": True}, 1),
    (nn.GRU, (3, 33, 2), {"bidirectional": True, "batch_first": True}, 131),
    (nn.RNN, (64, 270), {"bidirectional": True}, 5),
    (nn.RNN, (9, 20, 3), {"nonlinearity": "relu", "bias": False}, 26),
]


@targets
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("int16", 4e-4), ("int8", 3e-2)])
def test_recurrent_layers(target, precision, limit):
    torch.manual_seed(0)
    for kind, sizes, settings, batch in RECURRENT:
        op, call = recurrent_call(kind(*sizes, **settings), 9, batch)
        actual = natively(op, target, precision, ["params"], **call)
        assert max(map(relative_error, actual, op(**widened(call)))) < limit, (kind, sizes)


def test_a_recurrent_layers_answers_dont_depend_on_the_threads():
    threads, answers = torch.get_num_threads(), []
    calls = [recurrent_call(nn.LSTM(8, 300), 20, batch) for batch in (1, 29)]
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            answers.append([natively(op, host_target(), "int16", ["params"], **call) for op, call in calls])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(answers[1:], answers[:1] * 2, rtol=0, atol=0)


def test_a_rounded_recurrent_layer_keeps_a_nan_or_a_huge_state_to_its_own_row():
    op, call = recurrent_call(nn.GRU(40, 40), 6, 3)
    call["input"][3, 0, 5], call["hx"][0, 1, 0] = math.nan, 3000
    actual = natively(op, host_target(), "int16", ["params"], **call)
    torch.testing.assert_close(actual, op(**call), rtol=1e-3, atol=1e-3, equal_nan=True)


def test_a_declared_range_of_lengths_is_one_graph(tmp_path):
    def tag(m, x):
        words, (state, memory) = m.lstm(x)
        return m.gru(words)[0], state, memory

    lstm, gru = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), nn.GRU(16, 4, batch_first=True)
    model, shapes = (
        Function(tag, lstm=lstm, gru=gru),
        {"0": {0: Dim("batch", max=8), 1: Dim("length", max=300)}},
    )
    graph = graph_of(model, torch.randn(2, 5, 6), dynamic_shapes=shapes)
    assert {OnnxRuntime().refusal(node, graph) for node in graph.nodes if node.kind == "aten.gru"} == {
        "it takes a recurrent layer only at a fixed length"
    }
    fast = reloaded(optimize(model, (torch.randn(1, 5, 6),), dynamic_shapes=shapes), tmp_path)
    assert [piece.backend for piece in fast.plan.pieces] == ["native"]
    for x in (torch.randn(1, 1, 6), torch.randn(8, 300, 6), torch.randn(3, 2, 6)):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)


@targets
def test_each_expert_meets_only_its_own_rows(target):
    counts, x = [0, 1, 205, 0, 7], torch.randn(216, 300)
    ends = torch.tensor(counts).cumsum(0).int()
    for stack in (
        torch.randn(5, 300, 37),
        torch.randn(5, 37, 300).mT,
        torch.randn(5, 300, 37).bfloat16().float(),
    ):
        parts = [rows.double() @ w.double() for rows, w in zip(x[:213].split(counts), stack, strict=True)]
        expected = torch.cat([*parts, torch.zeros(3, 37)])
        call = {"constants": ["mat2"], "results": [expected.float()], "self": x, "mat2": stack}
        (actual,) = natively(aten._grouped_mm.default, target, **call, offs=ends)
        assert relative_error(actual, expected) < 1e-6
    for bad in (ends.flip(0), ends + 4, ends - 1):
        with pytest.raises(IndexError):
            natively(aten._grouped_mm.default, target, **call, offs=bad)


def test_histograms():
    x = torch.cat([torch.arange(-2.0, 70), torch.rand(500) * 59, torch.tensor([math.inf])])
    for bins, low, high in ((60, 0, 59), (7, -1.5, 3.25)):
        (counts,) = natively(aten.histc.default, host_target(), self=x, bins=bins, min=low, max=high)
        assert torch.equal(counts, x.histc(bins, low, high))


def test_a_mixture_of_experts_is_native_and_its_routing_is_never_rounded(tmp_path):
    model = tiny_lm("mixtral", num_local_experts=4, num_hidden_layers=1).model
    model.set_experts_implementation("eager")
    ids, shapes = torch.randint(3, 100, (2, 9)), {"input_ids": {1: Dim("length", max=64)}}
    fast = reloaded(optimize(model, (ids,), dynamic_shapes=shapes, tolerance=0.05), tmp_path)
    assert [(piece.backend, piece.precision) for piece in fast.plan.pieces] == [("native", "fp32")]
    ids = torch.randint(3, 100, (2, 40))
    assert relative_error(fast(ids).last_hidden_state, model(ids).last_hidden_state) < 1e-5
    fast.save(tmp_path / "experts.intarsia")
    with_model = intarsia.load(tmp_path / "experts.intarsia", model=model)
    assert with_model._model.config._experts_implementation == "grouped_mm"
    assert model.config._experts_implementation == "eager"


def test_putting_many_rows_back_in_order_is_not_taken_for_a_fault():
    def unsort(m, rows, order):
        return (
            rows.index_copy(0, order, rows),
            rows.index_put((order,), rows),
            rows.index_put((order, order), rows[:, 0]),
        )

    graph = graph_of(Function(unsort), torch.randn(512, 512), torch.randperm(512))
    assert not find_faults("native", graph, dict.fromkeys(graph.nodes, "fp32"))


@targets
def test_embedding_bags(target):
    table, indices = torch.randn(9, 37), torch.randint(0, 9, (50,))
    offsets = torch.tensor([0, 0, 1, 4, 4, 30, 50])
    for mode, has_end, padding, dtype in itertools.product(
        range(3), (False, True), (-1, 2), (torch.int64, torch.int32)
    ):
        call = {"weight": table, "indices": indices.to(dtype), "offsets": offsets.to(dtype), "mode": mode}
        call |= {"include_last_offset": has_end, "padding_idx": padding}
        call |= {"per_sample_weights": torch.randn(50)} if mode == 0 and has_end else {}
        expected = aten._embedding_bag.default(**widened(call))[0].float()
        (actual,) = natively(aten._embedding_bag.default, target, results=[expected], **call)
        torch.testing.assert_close(actual, expected)


@targets
def test_fourier_transforms_of_any_length(target):
    for length in (1, 2, 3, 8, 30, 61, 67, 134, 400, 1024, 1031):
        real, both = torch.randn(19, length), torch.randn(19, length, dtype=torch.complex64)
        for op, x in (
            (aten.fft_rfft, real),
            (aten.fft_fft, both),
            (aten.fft_ifft, real),
            (aten.fft_irfft, both),
        ):
            (actual,) = natively(op.default, target, self=x, n=length)
            expected = op(widened(x), length)
            assert (actual - expected).norm() < 1e-6 * expected.norm(), (op, length)


def test_a_quiet_row_is_not_drowned_by_its_neighbours():
    x = torch.randn(4, 64) * torch.tensor([[1e-12], [1e12], [math.nan], [1]])
    (actual,) = natively(aten.fft_rfft.default, host_target(), self=x)
    for row in (0, 1, 3):
        assert relative_error(actual[row].abs(), torch.fft.rfft(x[row]).abs()) < 1e-6


def test_a_spectrogram_is_planned_as_one_piece_with_no_guard():
    def features(m, x):
        spectrum = torch.stft(x, 16, 5, 12, m.window, return_complex=True)
        return m.bands((spectrum[:, 1:] * spectrum[:, :-1].conj()).abs().mT)

    model, x = Function(features, window=torch.hann_window(12), bands=nn.Linear(8, 3)), torch.randn(2, 90)
    fast = optimize(model, (x,))
    assert not nodes_on(fast, "eager") and not fast.plan.guards
    assert relative_error(fast(x), model(x)) < 1e-3


def sound(m, x):
    spectrum = torch.stft(x, 16, 5, 12, m.window, return_complex=True)
    turned = torch.view_as_complex(x[:, :6].reshape(-1, 3, 2).clone()) * torch.polar(
        m.window[:3], m.window[3:6]
    )
    cube = x[:, :24].reshape(-1, 4, 6)
    return (
        spectrum,
        spectrum.abs() ** 2,
        spectrum[:, 1:-1, 2:3].angle(),
        torch.istft((spectrum * spectrum.abs().sigmoid())[:, :7], 12, 5, window=m.window, length=60),
        torch.istft(spectrum[0], 16, 5, 12, m.window, normalized=True),
        torch.view_as_real(
            torch.stft(x[0], 8, center=False, normalized=True, onesided=False, return_complex=True)
        ),
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho").conj(), x.shape[1], norm="forward"),
        torch.fft.fftn(x).real,
        torch.fft.irfft2(torch.fft.rfft2(cube, s=(5, 4)) / (2 + turned[:, None]), s=(3, 7)),
        torch.cat([turned, turned.exp() - 1], 1).sum(1).imag,
    )


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
def test_spectra_and_complex_arithmetic_at_any_length():
    model = Function(sound, window=torch.hamming_window(12))
    shapes = {"0": {0: Dim.AUTO, 1: Dim.AUTO(min=30)}}
    graph = graph_of(model, torch.randn(3, 40), dynamic_shapes=shapes)
    assert not {Native().refusal(node, graph) for node in graph.nodes} - {None}
    program = Program(graph, {}, host_target())
    for shape in ((3, 40), (2, 211)):
        x = torch.randn(shape)
        actual = program([x], dict(zip(graph.ranges, shape, strict=True)))
        torch.testing.assert_close(actual, list(model(x)), rtol=1e-4, atol=1e-4)
