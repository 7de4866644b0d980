"""A region as a `torch.export` program, which is what other compilers take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from intarsia.graph.entry import solve_sizes
from intarsia.graph.interpreter import Interpreter, Sizes
from intarsia.graph.ir import Graph, TensorType
from intarsia.graph.sizes import Size, evaluate, solve, symbol, symbols_in

Arguments = Callable[[Sequence[torch.Tensor], Mapping[str, int]], list[torch.Tensor]]


@dataclass(frozen=True)
class ExportedRegion:
    """`arguments(inputs, sizes)` turns a region's inputs into the program's."""

    program: torch.export.ExportedProgram
    arguments: Arguments


def export_region(region: Graph) -> ExportedRegion:
    """The program takes the region's inputs, and returns its outputs as a tuple."""
    return ExportedRegion(export_like(region, _RegionModule(region)), argument_maker(region))


def export_like(region: Graph, module: nn.Module) -> torch.export.ExportedProgram:
    """Export a module that takes the region's inputs, over the region's ranges."""
    types = input_types(region)
    # Export would freeze a dimension of size 1.
    sizes = {name: max(span.typical, min(3, span.high or 3)) for name, span in region.ranges.items()}
    example = _blanks(types, sizes, region.device)

    def free(size: Size) -> Any:
        high = {name: span.high for name, span in region.ranges.items()}
        bounded = all(high[name] for name in symbols_in(size))
        return torch.export.Dim.AUTO(max=evaluate(size, high)) if bounded else torch.export.Dim.AUTO

    shapes = torch.export.ShapesCollection()
    for kind, tensor in zip(types, example, strict=True):
        shapes[tensor] = {axis: free(n) for axis, n in enumerate(kind.shape) if not isinstance(n, int)}
    dynamic = shapes.dynamic_shapes(module, example)
    with torch.no_grad():
        return torch.export.export(module, example, dynamic_shapes=dynamic, strict=False)


def input_types(region: Graph) -> list[TensorType]:
    """The region's inputs, then a blank tensor to carry each size that none of them shows."""
    types = [region.types[name] for name in region.inputs]
    shown = {solved[0] for kind in types for size in kind.shape if (solved := solve(size, 0))}
    types += [TensorType(torch.float32, (symbol(name),)) for name in region.ranges if name not in shown]
    return types or [TensorType(torch.float32, (1,))]


def argument_maker(region: Graph) -> Arguments:
    carriers = input_types(region)[len(region.inputs) :]
    # Other runtimes ignore strides, and would misread any other layout.
    return lambda inputs, sizes: [*map(dense, inputs), *_blanks(carriers, sizes, region.device)]


def _blanks(types: Sequence[TensorType], sizes: Sizes, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.zeros(kind.shape_at(sizes), dtype=kind.dtype, device=device) for kind in types)


def weight_name(index: int) -> str:
    return f"weight_{index}"


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_neg().contiguous()


class _RegionModule(nn.Module):
    def __init__(self, region: Graph) -> None:
        super().__init__()
        self.names = list(region.weights)
        for index, weight in enumerate(region.weights.values()):
            self.register_parameter(weight_name(index), nn.Parameter(weight, requires_grad=False))
        types, interpreter = input_types(region), Interpreter(region)

        def run(tensors: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]) -> list[Any]:
            sizes = solve_sizes(types, tensors)
            for name, span in region.ranges.items():
                torch._check(sizes[name] >= span.low)
                if span.high is not None:
                    torch._check(sizes[name] <= span.high)
            for kind, tensor in zip(types, tensors, strict=True):
                for size, got in zip(kind.shape, tensor.shape, strict=True):
                    torch._check(got == evaluate(size, sizes))
            return interpreter(tensors[: len(region.inputs)], sizes, weights)

        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        weights = {name: getattr(self, weight_name(index)) for index, name in enumerate(self.names)}
        return tuple(self.run(tensors, weights))
