"""An entry point: a graph, and all that is needed to call it as the model was called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from intarsia.errors import NotCoveredError
from intarsia.graph.ir import Graph, TensorType
from intarsia.graph.signature import Signature
from intarsia.graph.sizes import Guard, evaluate, solve, symbol
from intarsia.graph.structure import Tree


@dataclass(frozen=True, eq=False)
class SpotCheck:
    """Made-up calls at these sizes, and some values of the graph's answers. See `runtime.spot_checks`.

    `inputs` holds, for each call, the values that repeat through each of the graph's inputs.
    """

    sizes: Mapping[str, int]
    inputs: Sequence[Sequence[torch.Tensor]]
    answers: Sequence[torch.Tensor]
    limit: float
    machine: str = ""


@dataclass(frozen=True, eq=False)
class Entry:
    """The graph's inputs are the call's tensors, then `state`: the buffers that calls update.

    Its outputs are the tensors of `result`, then a new value for each input that `writes` lists by
    index. The dtypes are the caller's, since the graph of a half-precision model works in fp32.
    `result_orders` gives the order in memory of each result's dimensions, or nothing if that is the usual.
    `assumes` describes all that a submodule reaches, which the Python around it could change.
    `padding_mask` is the index of an input that marks each row's tokens, if no answer for a row or for one of
    its tokens depends on other rows, or on the padding after it.
    With `unpadded`, it takes only calls in which the input of that index holds nothing but that value, or
    whose padding nobody reads.
    """

    graph: Graph
    signature: Signature
    result: Tree
    input_dtypes: tuple[torch.dtype, ...]
    result_dtypes: tuple[torch.dtype, ...]
    result_orders: tuple[tuple[int, ...], ...]
    guards: tuple[Guard, ...]
    state: Mapping[str, torch.Tensor]
    writes: tuple[int, ...]
    assumes: Mapping[str, Any] = field(default_factory=dict)
    padding_mask: int | None = None
    unpadded: tuple[int, int] | None = None
    spot_check: SpotCheck | None = None

    @property
    def input_types(self) -> list[TensorType]:
        return [self.graph.types[name] for name in self.graph.inputs[: len(self.input_dtypes)]]

    def as_given(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's inputs in the caller's dtypes."""
        return [tensor.to(dtype) for tensor, dtype in zip(tensors, self.input_dtypes, strict=True)]

    def sizes_for(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        """The value of each symbol in this call. Raises unless the graph stands for these tensors."""
        labelled = zip(self.signature.labels, tensors, self.input_types, strict=True)
        for (label, tensor, kind), dtype in zip(labelled, self.input_dtypes, strict=True):
            for what, got, wanted in (
                ("dtype", tensor.dtype, dtype),
                ("device", tensor.device, self.graph.device),
                ("layout", tensor.layout, torch.strided),
                ("rank", tensor.dim(), len(kind.shape)),
            ):
                if got != wanted:
                    raise NotCoveredError(
                        f"{label} has {what} {got}, but the model was optimized for {wanted}"
                    )
        return self.sizes_at([tensor.shape for tensor in tensors])

    def sizes_at(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """As `sizes_for`, from the shapes alone."""
        types = self.input_types
        sizes = solve_shapes(types, shapes)
        for label, shape, kind in zip(self.signature.labels, shapes, types, strict=True):
            for axis, (got, size) in enumerate(zip(shape, kind.shape, strict=True)):
                name, _ = solve(size, got) or ("", 0)
                if name and sizes[name] not in (span := self.graph.ranges[name]):
                    meaning = name if size == symbol(name) else f"{size}, with {name} = {sizes[name]}"
                    raise NotCoveredError(
                        f"dimension {axis} of {label} ({meaning}) is {got}, outside the range {span}"
                    )
                if got != (wanted := evaluate(size, sizes)):
                    why = (
                        "the only size optimized" if isinstance(size, int) else f"{size} in the other inputs"
                    )
                    raise NotCoveredError(
                        f"dimension {axis} of {label} is {got}, but must be {wanted}: {why}"
                    )
        for guard in self.guards:
            if not guard.holds(sizes):
                raise NotCoveredError(f"the sizes {sizes} break the condition {guard}")
        return sizes


def solve_sizes(types: Sequence[TensorType], tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return solve_shapes(types, [tensor.shape for tensor in tensors])


def solve_shapes(types: Sequence[TensorType], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Each symbol's value, read from the first dimension that gives it."""
    sizes: dict[str, Any] = {}
    for kind, shape in zip(types, shapes, strict=True):
        for size, got in zip(kind.shape, shape, strict=True):
            if solved := solve(size, got):
                sizes.setdefault(*solved)
    return sizes
