"""Other runtimes' file formats, each with a writer and a way to run what was written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import torch

from intarsia.backends import executorch
from intarsia.backends.exported import export_like, export_region, input_types
from intarsia.backends.onnxruntime import convert, open_on_cpu, quantize, quiet_options, simplify
from intarsia.errors import BackendError
from intarsia.graph.ir import Graph

Tensors: TypeAlias = Sequence[torch.Tensor]
_PROTOBUF_LIMIT = 2**31 - 2**24


@dataclass(frozen=True)
class Request:
    """`int8_samples` are inputs to calibrate on, or None to keep full precision."""

    graph: Graph
    input_names: Sequence[str]
    output_names: Sequence[str]
    int8_samples: Sequence[Tensors] | None


@dataclass(frozen=True)
class Format:
    runtime: str
    needs_bounded_sizes: bool
    write: Callable[[Request, Path], None]
    load: Callable[[Path], Callable[[Tensors], Tensors]]


def _write_pte(request: Request, path: Path) -> None:
    executorch.check_bounds(request.graph)
    program = export_region(request.graph).program
    if request.int8_samples is not None:
        program = export_like(request.graph, executorch.quantize(program, request.int8_samples))
    path.write_bytes(executorch.to_pte(program))


def _write_onnx(request: Request, path: Path) -> None:
    graph = request.graph
    if graph.weight_bytes > _PROTOBUF_LIMIT:
        raise BackendError("its weights pass 2 GiB, which is the most that one ONNX file holds")
    converted = convert(graph, input_names=list(request.input_names), output_names=list(request.output_names))
    simplify(converted.model)
    names = {
        str(dimension): str(size)
        for value, kind in zip(converted.model.graph.inputs, input_types(graph), strict=True)
        for dimension, size in zip(value.shape or (), kind.shape, strict=True)
        if not isinstance(size, int)
    }
    converted.rename_axes(names)
    if request.int8_samples is not None:
        quantize(converted.model, path, external_data=False)
    else:
        converted.save(path, external_data=False)


FORMATS = {
    ".pte": Format("executorch", True, _write_pte, lambda path: executorch.load_pte(path.read_bytes())),
    ".onnx": Format("onnxruntime", False, _write_onnx, lambda path: open_on_cpu(path, quiet_options())),
}
