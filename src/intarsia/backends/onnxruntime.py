"""ONNX Runtime's CPU provider in fp32 and dynamic int8, and its CUDA provider in fp32 and TF32."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from intarsia import files
from intarsia.backends.base import FULL_PRECISION, Backend, Compiled, has_weights_to_round, import_runtime
from intarsia.backends.casting.offers import offered
from intarsia.backends.eager import Eager
from intarsia.backends.exported import argument_maker, export_region, weight_name
from intarsia.backends.onnxruntime_cuda import PROVIDER, compile_for_cuda
from intarsia.files.leftovers import scratch_folder
from intarsia.graph import operators
from intarsia.graph.codec import structure_digest
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import FP32, INT8, TF32, named


class OnnxRuntime(Backend):
    device_types = ("cpu", "cuda")
    mixes_precisions = False
    multiplies_on_cores = True

    @classmethod
    def runs_on(cls, device: torch.device) -> bool:
        return super().runs_on(device) and not cls.missing_for(device)

    @classmethod
    def missing_for(cls, device: torch.device) -> str:
        if device.type != "cuda" or PROVIDER in import_runtime("onnxruntime").get_available_providers():
            return ""
        return (
            "The installed onnxruntime has no CUDA provider. For an NVIDIA GPU, run: "
            "pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        if graph.device.type != "cpu":
            return [precision.name for precision in offered(node, graph) if precision in (FP32, TF32)]
        rounds = has_weights_to_round(node, graph, operators.PRODUCTS)
        return (FULL_PRECISION, INT8.name) if rounds else (FULL_PRECISION,)

    def operand_error(self, precision: str) -> float:
        if named(precision) == TF32:
            return Eager().operand_error(precision)
        # One scale serves a whole input, so a small row beside a large one can lose everything.
        return math.inf if named(precision).rounds else 0

    def version(self) -> str:
        return import_runtime("onnxruntime").__version__

    def compile_seconds(self, region: Graph) -> float:
        return 1.5 + 0.03 * len(region.nodes) + region.weight_bytes / 2e8

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        options, asked = quiet_options(), set(map(named, precisions.values()))
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would go on spinning while the next piece needs their cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # From a file with external weights: it would keep a model given as bytes for life.
        with scratch_folder(files.cache_folder("scratch")) as folder:
            path, model = Path(folder, "region.onnx"), to_onnx(region)
            if INT8 in asked:
                quantize(model, path, external_data=True)
            else:
                import_runtime("onnx_ir").save(model, path, external_data="region.data")
            if region.device.type != "cpu":
                return compile_for_cuda(region, model, path, options, TF32 in asked)
            run, arguments = open_on_cpu(path, options), argument_maker(region)
        return lambda inputs, sizes: run(arguments(inputs, sizes))


def quiet_options() -> Any:
    options = import_runtime("onnxruntime").SessionOptions()
    options.log_severity_level = 4
    return options


def open_on_cpu(path: Path, options: Any) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    session = import_runtime("onnxruntime").InferenceSession(str(path), options, ["CPUExecutionProvider"])
    session.disable_fallback()
    names = [given.name for given in session.get_inputs()]

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        feeds = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feeds)]

    return run


def convert(region: Graph, **options: Any) -> Any:
    program = export_region(region).program
    return torch.onnx.export(program, dynamo=True, optimize=False, verbose=False, **options)


def to_onnx(region: Graph) -> Any:
    """The region as ONNX. Conversion is slow, so it is cached, with the weights left out as inputs."""
    ir = import_runtime("onnx_ir")
    widened = {name: x.to(region.types[name].dtype) for name, x in region.weights.items()}
    region = replace(region, weights=widened)

    def write(path: Path) -> None:
        model = convert(region).model
        for name in map(weight_name, range(len(region.weights))):
            if (value := model.graph.initializers.pop(name, None)) is not None:
                value.const_value = None
                model.graph.inputs.append(value)
        ir.save(model, path)

    versions = (version("intarsia"), torch.__version__, import_runtime("onnxscript").__version__)
    key = files.digest(structure_digest(region), versions)
    model = ir.load(files.cached_file("onnx", f"{key}.onnx", write))
    weights = {weight_name(index): weight for index, weight in enumerate(region.weights.values())}
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.Tensor(weights[value.name].cpu().contiguous().numpy(), name=value.name)
        model.graph.register_initializer(value)
    return simplify(model)


def quantize(model: Any, path: Path, external_data: bool) -> None:
    """Write the model with int8 weights, whose inputs are rounded at run time."""
    ir = import_runtime("onnx_ir")
    # Transposed weights must become constants, however large they are.
    import_runtime("onnxscript.optimizer").fold_constants(
        model, should_fold=lambda node: node.op_type == "Transpose" or None
    )
    proto = ir.to_proto(simplify(model))
    # The exporter's notes on shapes disagree in form with those that the quantizer infers.
    proto.graph.ClearField("value_info")
    import_runtime("onnxruntime.quantization").quantize_dynamic(
        proto,
        path,
        ["MatMul", "Gemm"],
        per_channel=True,
        reduce_range=True,
        use_external_data_format=external_data,
    )


def simplify(model: Any) -> Any:
    """Not onnxscript's whole optimizer, whose rewrites take `x + 1e-12` for `x`."""
    optimizer = import_runtime("onnxscript.optimizer")
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(model)
    return model
