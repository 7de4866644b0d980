"""The other runtimes, each through its own public API, at fixed shapes and in each promising setting."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workloads import Inputs, Workload  # isort: skip
import torch
from torch.utils._pytree import tree_leaves

Runner = Callable[[Inputs], Callable[[], Any]]
"""Given inputs, a call with nothing left to prepare. It returns the model's outputs in order."""
# What ONNX Runtime's transformer optimizer calls each family.
_FUSIONS = {"bert": "bert", "gpt2": "gpt2", "dinov2": "vit", "whisper": "bart"}


def tensors_in(result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        return tensors_in(self.model(**dict(zip(self.names, tensors, strict=True))))


def called(model: Any) -> Runner:
    return lambda inputs: lambda: model(**inputs).to_tuple()


def eager(work: Workload) -> Runner:
    return called(work.model)


def inductor(work: Workload, dynamic: bool, **settings: bool) -> Runner:
    # Freezing must be on while Dynamo traces, too.
    torch._inductor.config.freezing = True
    return called(torch.compile(work.model, dynamic=dynamic, options=settings))


def onnxruntime(work: Workload, fused: bool = False, int8: bool = False) -> Runner:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    example, config = work.samples[0], work.model.config
    if fused and config.model_type not in _FUSIONS:
        raise ValueError("its optimizer has no fusions for this family")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        module, tensors = Positional(work.model, list(example)), tuple(example.values())
        torch.onnx.export(module, tensors, path, input_names=list(example), verbose=False)
        if fused:
            family = _FUSIONS[config.model_type]
            optimized = optimize_model(
                path, family, config.num_attention_heads, config.hidden_size, opt_level=0
            )
            optimized.save_model_to_file(path := str(Path(folder, "fused.onnx")))
        if int8:
            model = onnx.load(path)
            model.graph.ClearField("value_info")
            quantize_dynamic(model, path := str(Path(folder, "int8.onnx")), per_channel=True)
        return on_onnxruntime(path)


def on_onnxruntime(path: str) -> Runner:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: partial(session.run, None, {name: inputs[name].numpy() for name in names})


def openvino(work: Workload, precision: str | None) -> Runner:
    import openvino

    tensors = tuple(work.samples[0].values())
    converted = openvino.convert_model(
        Positional(work.model, list(work.samples[0])),
        example_input=tensors,
        input=[t.shape for t in tensors],
    )
    for given, name in zip(converted.inputs, work.samples[0], strict=True):
        given.get_tensor().set_names({name})
    return on_openvino(converted, precision)


def on_openvino(model: Any, precision: str | None = "f32") -> Runner:
    """`model` is one of OpenVINO's, or the path of an ONNX file."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()
    ports = [given.get_names() for given in compiled.inputs]

    def call(arrays: list[Any]) -> Any:
        return request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return lambda inputs: partial(call, [inputs[min(names & inputs.keys())].numpy() for names in ports])


PEERS: dict[str, Callable[[Workload], Runner]] = {
    "openvino f32": partial(openvino, precision="f32"),
    # bf16, where the processor has it.
    "openvino default": partial(openvino, precision=None),
    "onnxruntime": onnxruntime,
    "onnxruntime fused": partial(onnxruntime, fused=True),
    "onnxruntime int8": partial(onnxruntime, int8=True),
    "inductor": partial(inductor, dynamic=False),
    # For fixed shapes it multiplies with MKL, which is slow on AMD. For dynamic ones it uses oneDNN.
    "inductor dynamic": partial(inductor, dynamic=True, cpp_wrapper=True),
    "inductor autotuned": partial(inductor, dynamic=False, max_autotune=True, cpp_wrapper=True),
    "eager": eager,
}
