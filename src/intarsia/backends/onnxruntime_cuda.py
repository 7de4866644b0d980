"""A session on ONNX Runtime's CUDA provider, which reads and writes PyTorch's own tensors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from intarsia.backends.base import Compiled, import_runtime
from intarsia.backends.exported import argument_maker
from intarsia.backends.streams import OwnStream, aligned
from intarsia.errors import BackendError
from intarsia.graph.ir import Graph

PROVIDER = "CUDAExecutionProvider"
_Bound = tuple[Any, object, list[torch.Tensor]]
"""A call's binding, the tensors that must outlive the call, and the blank outputs."""


def compile_for_cuda(region: Graph, model: Any, path: Path, options: Any, tf32: bool) -> Compiled:
    """`path` holds the `model`, which is the region as ONNX."""
    device, queue = region.device, OwnStream(region.device)
    with torch.accelerator.device_index(device.index):
        session = open_session(path, options, queue.stream.device.index, queue.stream.cuda_stream, tf32)
    # Sizes that it computes on the host sit in buffers that the last call may still be copying from.
    uses_host = bool(nodes_on_host(session, model))
    bind, settings = binder(session, region), import_runtime("onnxruntime").RunOptions()
    settings.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        binding, _kept_alive, outputs = bind(inputs, sizes)
        with queue.turn(after_last=uses_host):
            session.run_with_iobinding(binding, settings)
        return outputs

    return run


def open_session(path: Path, options: Any, index: int, stream: int, tf32: bool) -> Any:
    runtime = import_runtime("onnxruntime")
    settings = {
        "device_id": index,
        "user_compute_stream": stream,
        "use_tf32": int(tf32),
        # By default it times every algorithm at each new shape, and doubles its memory when it runs short.
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    }
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = runtime.InferenceSession(str(path), options, [(PROVIDER, settings)], enable_fallback=0)
    # When the provider's libraries don't load, it only logs that, and takes the CPU.
    if PROVIDER not in session.get_providers():
        raise BackendError(
            "ONNX Runtime's CUDA provider didn't load. It needs NVIDIA's driver, cuDNN, and a build of "
            f"onnxruntime-gpu for PyTorch's CUDA ({torch.version.cuda})"
        )
    return session


def nodes_on_host(session: Any, model: Any) -> list[Any]:
    """Raises unless they only compute sizes. Its own switch against the CPU would refuse those too."""
    from_data, on_data, size_kinds = set(model.graph.inputs), set(), set()
    for node in model.graph:
        if node.op_type in ("Shape", "Size") or from_data.isdisjoint(node.inputs):
            size_kinds.add(node.op_type)
        else:
            from_data.update(node.outputs)
            on_data.add(node.name)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
    nodes = [node for part in parts for node in part.get_nodes()]
    # Nodes that it has fused have new names.
    if kinds := {node.op_type for node in nodes if node.name in on_data or node.op_type not in size_kinds}:
        raise BackendError(f"its CUDA provider would leave {', '.join(sorted(kinds))} to the CPU")
    return nodes


def binder(session: Any, region: Graph) -> Callable[[Sequence[torch.Tensor], Mapping[str, int]], _Bound]:
    device, arguments = region.device, argument_maker(region)
    element_type = import_runtime("onnx_ir.tensor_adapters").from_torch_dtype
    input_names = [value.name for value in session.get_inputs()]
    output_names = [value.name for value in session.get_outputs()]
    types = [region.types[name] for name in region.outputs]
    # An empty tensor has no address, and it insists on one.
    spare = torch.empty(1, device=device)

    def describe(x: torch.Tensor) -> tuple[Any, ...]:
        address = x.data_ptr() or spare.data_ptr()
        return device.type, x.device.index or 0, int(element_type(x.dtype)), list(x.shape), address

    def bind(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> _Bound:
        binding, given = session.io_binding(), [aligned(x) for x in arguments(inputs, sizes)]
        outputs = [torch.empty(kind.shape_at(sizes), dtype=kind.dtype, device=device) for kind in types]
        for name, tensor in zip(input_names, given, strict=True):
            binding.bind_input(name, *describe(tensor))
        for name, tensor in zip(output_names, outputs, strict=True):
            binding.bind_output(name, *describe(tensor))
        return binding, given, outputs

    return bind
