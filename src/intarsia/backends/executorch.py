"""ExecuTorch, with XNNPACK for the operators that it has and portable kernels for the rest."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType

import torch

from intarsia import files
from intarsia.backends.base import Backend, Compiled, import_runtime
from intarsia.backends.exported import argument_maker, dense, export_region
from intarsia.errors import BackendError
from intarsia.graph.codec import structure_digest
from intarsia.graph.ir import Graph

# It reserves memory for the largest shape when it loads.
_MOST_TENSOR_BYTES = 2**30
# Lowering takes seconds, but a program holds its weights, and large ones would fill the cache.
_MOST_CACHED_BYTES = 2**26
Method = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class ExecuTorch(Backend):
    needs_bounded_sizes = multiplies_on_cores = True

    def version(self) -> str:
        # Importing it takes seconds, which only a compile is worth.
        try:
            return version("executorch")
        except PackageNotFoundError:
            return _import("executorch.exir").__name__

    def compile_seconds(self, region: Graph) -> float:
        return 4 + 0.15 * len(region.nodes) + region.weight_bytes / 5e7

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        check_bounds(region)
        method, arguments = load_pte(self._lowered(region)), argument_maker(region)
        return lambda inputs, sizes: method(arguments(inputs, sizes))

    def _lowered(self, region: Graph) -> bytes:
        def lower() -> bytes:
            return to_pte(export_region(region).program)

        def write(path: Path) -> None:
            path.write_bytes(lower())

        if region.weight_bytes > _MOST_CACHED_BYTES:
            return lower()
        weights = [_content(weight) for weight in region.weights.values()]
        versions = version("intarsia"), torch.__version__, self.version()
        key = files.digest(structure_digest(region), weights, *versions)
        return files.cached_file("executorch", f"{key}.pte", write).read_bytes()


def _content(weight: torch.Tensor) -> str:
    return hashlib.sha256(dense(weight).flatten().view(torch.uint8).numpy().data).hexdigest()


def check_bounds(region: Graph) -> None:
    if unbounded := [name for name, span in region.ranges.items() if span.high is None]:
        raise BackendError(f"it plans memory for the largest shape, but {unbounded[0]} has no upper limit")
    largest = {name: span.high for name, span in region.ranges.items()}
    if region.largest_bytes(largest) > _MOST_TENSOR_BYTES:
        raise BackendError(f"it plans memory for the largest shape, {largest}, where a tensor passes 1 GiB")


def to_pte(program: torch.export.ExportedProgram) -> bytes:
    exir = _import("executorch.exir")
    partitioning = _import("executorch.backends.xnnpack.partition.xnnpack_partitioner")
    # Choosing among PyTorch's own convolution kernels would limit the batch to under 16.
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
        lowered = exir.to_edge_transform_and_lower(
            program,
            partitioner=[partitioning.XnnpackPartitioner()],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        )
        return lowered.to_executorch().buffer


def quantize(
    program: torch.export.ExportedProgram, samples: Sequence[Sequence[torch.Tensor]]
) -> torch.nn.Module:
    """Weights in int8, with a scale for each channel.

    Linear layers quantize their inputs as they run. Convolutions take their scales from the samples.
    """
    quantizers = _import("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    flow, quantizer = _import("torchao.quantization.pt2e.quantize_pt2e"), quantizers.XNNPACKQuantizer()
    # It would turn every number into a float tensor, even one that is added to an index.
    quantizer.transform_for_annotation = lambda module: module
    for operator, dynamic in ((torch.ops.aten.linear.default, True), (torch.ops.aten.conv2d.default, False)):
        settings = quantizers.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
        quantizer.set_operator_type(operator, settings)
    observed = flow.prepare_pt2e(program.module(check_guards=False), quantizer)
    for sample in samples:
        observed(*sample)
    return flow.convert_pt2e(observed)


def load_pte(pte: bytes) -> Method:
    """The program's `forward`, on the real ExecuTorch runtime."""
    program = _import("executorch.runtime").Runtime.get().load_program(pte)
    method, one_at_a_time = program.load_method("forward"), threading.Lock()

    def run(inputs: Sequence[torch.Tensor], keep_alive: object = (program, pte)) -> list[torch.Tensor]:
        # It insists on the strides that it exported with, even along dimensions of size 1.
        flat = [tensor.flatten().view(tensor.shape) for tensor in inputs]
        with one_at_a_time:
            return list(method.execute(flat))

    return run


def _import(module: str) -> ModuleType:
    return import_runtime(module, extra="executorch")
