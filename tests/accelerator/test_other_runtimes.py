"""ONNX Runtime's CUDA provider and TensorRT, and the stream that they run on."""

import contextlib

import pytest
import stand_in
import torch
from helpers import assert_same, graph_of, mlp, nodes_on, optimize, relative_error, tiny_bert

from intarsia import backends
from intarsia.backends.streams import OwnStream
from intarsia.errors import BackendError
from intarsia.graph.entry import solve_sizes
from intarsia.runtime.executable import compile_region


@pytest.fixture(params=["onnxruntime", "tensorrt"])
def name(request, device):
    try:
        if not backends.find(request.param).runs_on(device):
            pytest.skip(backends.remedy(request.param, device, f"it doesn't run on {device}"))
    except BackendError as error:
        pytest.skip(str(error))
    return request.param


def compiled(name, precision, model, x):
    graph = graph_of(model, x, dynamic_shapes={"input": {0: torch.export.Dim("rows", min=1, max=256)}})
    run = compile_region(name, graph, {node.name: precision for node in graph.nodes})
    return lambda x: run([x], solve_sizes([graph.types[graph.inputs[0]]], [x]))[0]


@pytest.mark.stand_in_only
@pytest.mark.parametrize("missing", [None, "before", "after"])
def test_a_turn_waits_on_the_device_in_both_directions(device, monkeypatch, missing):
    queue, x = OwnStream(device), torch.ones(8, device=device)
    y = torch.empty_like(x)
    wait = torch.Stream.wait_stream

    class Careless(torch.Stream):
        def wait_stream(self, other):
            if missing != ("before" if self is queue.stream else "after"):
                wait(self, other)

    queue.stream, caller = Careless(device), Careless(0, 0, queue.stream.device_type)
    monkeypatch.setattr(torch.get_device_module(device), "current_stream", lambda device: caller)
    before = stand_in.counts()
    with pytest.raises(RuntimeError, match="a wait is missing") if missing else contextlib.nullcontext():
        x.add_(1)
        with queue.turn():
            y.copy_(x)
        y.add_(1)
        assert (stand_in.counts() - before).synchronizations == 0
        assert y.tolist() == [3] * 8


@pytest.mark.gpu
def test_fp32_is_true_fp32_and_tf32_is_near(device, name):
    model, x = mlp(512, 1024).to(device), torch.randn(128, 512, device=device)
    exact, quick = (compiled(name, precision, model, x) for precision in ("fp32", "tf32"))
    for rows in (x, x[:1], x[3:40]):
        expected = mlp(512, 1024).double().to(device)
        expected.load_state_dict(model.state_dict())
        assert relative_error(exact(rows), expected(rows.double())) < 1e-5
        assert relative_error(quick(rows), expected(rows.double())) < 3e-3


@pytest.mark.gpu
def test_a_call_follows_the_callers_stream_and_doesnt_wait_for_it(device, name):
    model, x = mlp().to(device), torch.randn(4, 16, device=device)
    run, expected = compiled(name, "fp32", model, x), model(x + 1)
    with torch.cuda.stream(side := torch.cuda.Stream(device)):
        side.wait_stream(torch.cuda.default_stream(device))
        first = run(x + 0)
        kept = first * 1
        side.synchronize()
        torch.cuda._sleep(2**31)
        result = run(x + 1) * 1
        assert not side.query()
        assert_same(result, expected)
        assert torch.equal(first, kept)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_encoder_is_placed_on_it(device, name, dtype):
    model, ids = tiny_bert(layers=1).to(device, dtype), torch.randint(100, (2, 12), device=device)
    fast = optimize(model, (ids,), on=name)
    assert nodes_on(fast, name)
    assert_same(fast(ids)[0], model(ids)[0], 3e-3 if dtype == torch.float32 else 3e-2)
