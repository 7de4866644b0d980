"""OpenVINO's CPU device, held to fp32 unless bf16 is asked for."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from intarsia.backends.base import FULL_PRECISION, Backend, Compiled, has_weights_to_round, import_runtime
from intarsia.backends.exported import export_region, input_types
from intarsia.errors import BackendError
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import BF16, named


class OpenVino(Backend):
    mixes_precisions = False
    multiplies_on_cores = True

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        rounds = has_weights_to_round(node, graph, (*operators.PRODUCTS, *operators.CONVOLUTIONS))
        return (FULL_PRECISION, BF16.name) if rounds and _has_bf16() else (FULL_PRECISION,)

    def operand_error(self, precision: str) -> float:
        # In bf16 it also rounds whichever results it sees fit to.
        return math.inf if named(precision).rounds else 0

    def version(self) -> str:
        return import_runtime("openvino", extra="openvino").__version__

    def compile_seconds(self, region: Graph) -> float:
        return 0.5 + 0.015 * len(region.nodes) + region.weight_bytes / 5e8

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        runtime = import_runtime("openvino", extra="openvino")
        exported = export_region(region)
        shapes = [[n if isinstance(n, int) else -1 for n in kind.shape] for kind in input_types(region)]
        model = runtime.convert_model(exported.program)
        if len(model.inputs) != len(shapes) or len(model.outputs) != len(region.outputs):
            raise BackendError("its converter changed the number of inputs or outputs")
        model.reshape({index: runtime.PartialShape(shape) for index, shape in enumerate(shapes)})
        in_bf16 = BF16 in map(named, precisions.values()) and _has_bf16()
        wanted = runtime.Type.bf16 if in_bf16 else runtime.Type.f32
        settings = {
            # Left alone, it picks bf16 wherever the processor has that.
            "INFERENCE_PRECISION_HINT": wanted,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,
        }
        compiled = _core().compile_model(model, "CPU", settings)
        if (precision := compiled.get_property("INFERENCE_PRECISION_HINT")) != wanted:
            raise BackendError(f"it chose {precision} although {wanted} was asked for")
        dtypes, arguments = [region.types[name].dtype for name in region.outputs], exported.arguments
        idle_requests: list[Any] = []

        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
            try:
                request = idle_requests.pop()
            except IndexError:
                request = compiled.create_infer_request()
            outputs = request.infer([x.numpy() for x in arguments(inputs, sizes)], share_inputs=True)
            idle_requests.append(request)
            return [torch.from_numpy(outputs[index]).to(dtype) for index, dtype in enumerate(dtypes)]

        return run


@functools.cache
def _has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@functools.cache
def _core() -> Any:
    return import_runtime("openvino").Core()
