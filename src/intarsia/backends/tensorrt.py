"""TensorRT, through Torch-TensorRT. Its engines keep the graph's dtypes, which the casting pass sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental import _config as shape_settings

from intarsia import files
from intarsia.backends.base import Backend, Compiled, import_runtime
from intarsia.backends.casting.offers import offered
from intarsia.backends.casting.rewriter import cast, uses_tf32
from intarsia.backends.eager import Eager
from intarsia.backends.exported import ExportedRegion, export_region
from intarsia.backends.streams import OwnStream, aligned
from intarsia.errors import BackendError
from intarsia.files.leftovers import scratch_folder
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import BF16, FP16, FP32, TF32, named
from intarsia.hardware.accelerators import fp32_products


class TensorRt(Backend):
    device_types = ("cuda",)
    needs_bounded_sizes = True

    def version(self) -> str:
        return f"{_library().__version__} with TensorRT {import_runtime('tensorrt', 'tensorrt').__version__}"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if reason := super().refusal(node, graph):
            return reason
        if torch.float64 in graph.dtypes(node):
            return "it has no float64"
        if any(span.high is None for span in graph.ranges.values()):
            return "an engine is built for the largest shape, and a range has no end"
        return None

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        # The others, and fp16 for a model that may overflow it, take products that it can't convert.
        fits_fp16 = any(weight.dtype == torch.float16 for weight in graph.weights.values())
        usable = (FP32, TF32, FP16, BF16) if fits_fp16 else (FP32, TF32, BF16)
        return [precision.name for precision in offered(node, graph) if precision in usable]

    def operand_error(self, precision: str) -> float:
        return Eager().operand_error(precision)

    def compile_seconds(self, region: Graph) -> float:
        return 10 + 0.05 * len(region.nodes) + region.weight_bytes / 1e8

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        device, chosen = region.device, {n: named(precisions.get(n.name, FP32.name)) for n in region.nodes}
        exported = export_for_engine(cast(region, chosen))
        with torch.accelerator.device_index(device.index), fp32_products(device):
            engine = _build(exported.program, device, uses_tf32(chosen))
        arguments, queue = exported.arguments, OwnStream(device)

        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
            given = [aligned(x) for x in arguments(inputs, sizes)]
            with queue.turn():
                outputs = engine(*given)
            for output in outputs:
                output.record_stream(torch.accelerator.current_stream(device))
            return outputs

        return run


def export_for_engine(region: Graph) -> ExportedRegion:
    """An engine takes only the sizes that export found possible, and by default export leaves out 1."""
    with shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        exported = export_region(region)
    # This way it lets in 0, which an engine can't have.
    for node in exported.program.graph.find_nodes(op="placeholder"):
        for size in node.meta["val"].shape:
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                shapes = size.node.shape_env
                shapes.constrain_symbol_range(symbol, 1, shapes.var_to_range[symbol].upper)
    return exported


def _build(program: torch.export.ExportedProgram, device: torch.device, tf32: bool) -> Any:
    with scratch_folder(files.cache_folder("scratch")) as folder:
        engine = _library().dynamo.compile(
            program,
            arg_inputs=program.example_inputs[0],
            device=device,
            disable_tf32=not tf32,
            require_full_compilation=True,
            min_block_size=1,
            # By default all processes write one file in /tmp, and not atomically.
            timing_cache_path=str(Path(folder, "timings")),
        )
    # If it can convert none of the operators, it hands them back with only a warning.
    if left := {str(n.target) for n in engine.graph.nodes if isinstance(n.target, torch._ops.OpOverload)}:
        raise BackendError(f"Torch-TensorRT can't convert {', '.join(sorted(left))}")
    return engine


def _library() -> Any:
    return import_runtime("torch_tensorrt", "tensorrt")
