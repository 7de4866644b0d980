"""What ONNX Runtime's CUDA provider and TensorRT need, as far as the CPU can show it."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_same, command, graph_of, mlp
from torch import nn

from intarsia import backends
from intarsia.backends import onnxruntime_cuda
from intarsia.backends.base import import_runtime
from intarsia.backends.onnxruntime import to_onnx
from intarsia.backends.streams import aligned
from intarsia.backends.tensorrt import TensorRt, export_for_engine
from intarsia.errors import BackendError
from intarsia.graph.entry import solve_sizes
from intarsia.graph.interpreter import Interpreter

CUDA = torch.device("cuda:0")
runtime = import_runtime("onnxruntime")
cpu_build_only = pytest.mark.skipif(
    onnxruntime_cuda.PROVIDER in runtime.get_available_providers(), reason="onnxruntime-gpu is installed"
)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, keep):
        y = self.layers(x).reshape(2 * x.shape[0], 8)
        return y, y.sum(), y[:, :0] + 1, keep & (x[:, 0] > 0), torch.arange(x.shape[0]) + 2**40


def arguments(rows):
    return [torch.randn(rows, 16), torch.rand(rows) > 0.3]


def awkward(**limits):
    rows = {0: torch.export.Dim("rows", **limits)}
    return graph_of(Awkward().eval(), *arguments(4), dynamic_shapes={"x": rows, "keep": rows})


def saved(graph, folder):
    model, path = to_onnx(graph), folder / "model.onnx"
    import_runtime("onnx_ir").save(model, path)
    return model, path


def on_cpu(graph, folder):
    model, path = saved(graph, folder)
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Later passes rewrite nodes for the CPU alone.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"]), model


def check_binding(graph, session, inputs):
    sizes = solve_sizes([graph.types[name] for name in graph.inputs], inputs)
    binding, _kept_alive, outputs = onnxruntime_cuda.binder(session, graph)(inputs, sizes)
    session.run_with_iobinding(binding)
    assert_same(outputs, Interpreter(graph)(inputs, sizes), 1e-5)


def test_a_binding_reads_and_writes_pytorchs_memory_in_any_shape_and_layout(tmp_path):
    graph = awkward(max=16)
    session, _ = on_cpu(graph, tmp_path)
    for rows in (1, 4, 9):
        x, keep = arguments(rows)
        for view in (x, x.T.contiguous().T, torch.randn(16 * rows + 1)[1:].view(rows, 16)):
            check_binding(graph, session, [view, keep])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_that_are_stored_in_half_convert(tmp_path, dtype):
    graph = graph_of(mlp(), x := torch.randn(4, 16))
    graph = replace(graph, weights={name: weight.to(dtype) for name, weight in graph.weights.items()})
    check_binding(graph, on_cpu(graph, tmp_path)[0], [x])


def test_only_a_view_that_starts_off_the_boundary_is_copied():
    x = torch.randn(200)
    assert aligned(x[64:]).data_ptr() == x[64:].data_ptr()
    assert aligned(x[1:]).storage_offset() == 0 and torch.equal(aligned(x[1:]), x[1:])


def test_the_host_may_compute_sizes_and_nothing_else(tmp_path):
    with pytest.raises(BackendError, match=r"would leave .*Gemm.* to the CPU") as refusal:
        onnxruntime_cuda.nodes_on_host(*on_cpu(awkward(max=16), tmp_path))
    assert "Shape" not in str(refusal.value) and "Range" not in str(refusal.value)

    class Counting(nn.Module):
        def forward(self, x):
            return torch.arange(2 * x.shape[0])

    graph = graph_of(Counting(), torch.ones(4), dynamic_shapes={"x": {0: torch.export.Dim("rows")}})
    assert "Range" in {node.op_type for node in onnxruntime_cuda.nodes_on_host(*on_cpu(graph, tmp_path))}


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_doesnt_load_is_an_error(tmp_path):
    _, path = saved(graph_of(mlp(), torch.randn(4, 16)), tmp_path)
    with pytest.raises(BackendError, match="CUDA provider didn't load"):
        onnxruntime_cuda.open_session(path, runtime.SessionOptions(), 0, 1, tf32=False)


@cpu_build_only
def test_the_cpu_build_stays_off_the_gpu_and_says_what_to_install():
    assert "onnxruntime" not in backends.names(CUDA)
    assert "pip install onnxruntime-gpu" in backends.remedy("onnxruntime", CUDA, "")
    assert backends.remedy("native", CUDA, "Move it.") == "Move it."


def test_tensorrt_is_listed_only_beside_an_nvidia_gpu(monkeypatch):
    assert "tensorrt" not in backends.names()
    done = command("check", "--backend", "tensorrt")
    assert done.returncode == 2 and "tensorrt" in done.stderr and "no backend" not in done.stderr
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "tensorrt" in backends.names(CUDA) and "tensorrt" not in backends.names(torch.device("cpu"))


def test_tensorrt_refuses_open_ranges_and_float64():
    def reasons(graph):
        return {TensorRt().refusal(node, replace(graph, device=CUDA)) for node in graph.nodes}

    assert reasons(awkward(max=16)) == {None}
    assert "a range has no end" in reasons(awkward()).pop()
    assert reasons(graph_of(mlp().double(), torch.randn(4, 16).double())) == {"it has no float64"}


def test_an_engines_shapes_span_the_whole_range_even_for_a_multiple_of_a_size():
    def rows_of(region):
        *_, last = export_for_engine(region).program.graph.find_nodes(op="placeholder")
        rows = last.meta["val"].shape[0].node
        span = rows.shape_env.bound_sympy(rows.expr)
        return span.lower, span.upper

    graph = awkward(max=16)
    assert rows_of(graph.region(graph.nodes[:1])) == (1, 16)
    assert rows_of(graph.region([node for node in graph.nodes if node.kind == "aten.sum"])) == (2, 32)
