"""What a contract is checked on: a backend, or a plain function."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts.generators import constant, generate
from intarsia.contracts.operations import DTYPES, OPERATIONS, Operation
from intarsia.contracts.signatures import Kernel
from intarsia.errors import BackendError, summarize
from intarsia.graph.capture import trace
from intarsia.graph.entry import solve_sizes
from intarsia.graph.ir import Graph
from intarsia.graph.quiet import quietly
from intarsia.graph.signature import Signature
from intarsia.hardware.accelerators import fp32_products

Shape = tuple[int, int]
# One compile serves every shape up to these. A backend may reserve memory for the largest.
_USUAL_LIMITS = (64, 2**17)
_TRACED_SHAPE = (3, 8)


class Subject(ABC):
    @abstractmethod
    def kernels(self, op: str, dtype: str, shape: Shape) -> Mapping[str, Kernel]:
        """Its kernel at each precision that it offers. Raises `BackendError` if it has none."""

    @abstractmethod
    def stage(self, op: str, dtype: str, shape: Shape, precision: str) -> Kernel:
        """The kernel for one stage of a fused operation."""

    def operand_error(self, precision: str) -> float:
        """The relative error with which that precision may round a product's operands."""
        return 0

    def refusal(self, variation: str | None) -> str:
        """Why a protocol's `vary` clause would show nothing about it, if so."""
        return ""

    def has_lost_device(self) -> bool:
        """Whether an error has left this process unable to run it again."""
        return False


@dataclass(frozen=True)
class Functions(Subject):
    """`make(op)` gives a function with the operation's own arguments."""

    make: Callable[[str], Kernel]

    def kernels(self, op: str, dtype: str, shape: Shape) -> Mapping[str, Kernel]:
        return {FULL_PRECISION: self.make(op)}

    def stage(self, op: str, dtype: str, shape: Shape, precision: str) -> Kernel:
        return OPERATIONS[op].function


@dataclass(frozen=True)
class OnDevice(Subject):
    """Only the kernels run on the accelerator. Inputs, references and verdicts stay on the CPU."""

    subject: Subject
    device: torch.device

    def kernels(self, op: str, dtype: str, shape: Shape) -> Mapping[str, Kernel]:
        kernels = self.subject.kernels(op, dtype, shape)
        return {precision: self._moving(kernel) for precision, kernel in kernels.items()}

    def stage(self, op: str, dtype: str, shape: Shape, precision: str) -> Kernel:
        return self._moving(self.subject.stage(op, dtype, shape, precision))

    def operand_error(self, precision: str) -> float:
        return self.subject.operand_error(precision)

    def refusal(self, variation: str | None) -> str:
        if variation == "threads":
            return "the number of threads doesn't schedule an accelerator's kernels"
        return "collectives are overlapped only on the CPU" if variation == "arrival" else ""

    def has_lost_device(self) -> bool:
        try:
            torch.zeros(1, device=self.device).cpu()
        except RuntimeError:
            return True
        return False

    def _moving(self, kernel: Kernel) -> Kernel:
        def run(*inputs: Tensor) -> Tensor:
            result = kernel(*(x.to(self.device) for x in inputs))
            # An error in a kernel shows only at a wait.
            torch.accelerator.synchronize(self.device)
            return result.cpu() if isinstance(result, Tensor) else result

        return run


class BackendSubject(Subject):
    """Each operation is captured and compiled as `optimize` would, but with no guards."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self._name, self._device = name, torch.device(device)
        self._compiled: dict[Any, Mapping[str, Kernel] | BackendError] = {}

    def operand_error(self, precision: str) -> float:
        return backends.find(self._name).operand_error(precision)

    def stage(self, op: str, dtype: str, shape: Shape, precision: str) -> Kernel:
        kernels = self.kernels(op, dtype, shape)
        return kernels[precision if precision in kernels else FULL_PRECISION]

    def kernels(self, op: str, dtype: str, shape: Shape) -> Mapping[str, Kernel]:
        operation = OPERATIONS[op]
        # Weights fix their own size, and a layer norm's width is one of its arguments.
        is_fixed = "layer_norm" in op or any(operand.is_constant for operand in operation.operands)
        is_usual = all(size <= limit for size, limit in zip(shape, _USUAL_LIMITS, strict=True))
        width, limits = shape[1] if is_fixed else None, _USUAL_LIMITS if is_usual else shape
        key = op, dtype, limits, width, torch.get_num_threads()
        if key not in self._compiled:
            try:
                with quietly(), fp32_products(self._device):
                    self._compiled[key] = self._compile(operation, DTYPES[dtype], width, limits)
            except Exception as error:
                self._compiled[key] = BackendError(summarize(error))
        if isinstance(found := self._compiled[key], BackendError):
            raise found
        return found

    def _compile(
        self, operation: Operation, dtype: torch.dtype, width: int | None, limits: Shape
    ) -> Mapping[str, Kernel]:
        backend, graph = backends.find(self._name), _graph_of(operation, dtype, width, limits, self._device)
        for node in graph.nodes:
            if reason := backend.refusal(node, graph):
                raise BackendError(reason)
        given = [index for index, operand in enumerate(operation.operands) if not operand.is_constant]
        types = [graph.types[name] for name in graph.inputs]

        def kernel(precision: str) -> Kernel:
            compiled = backend.compile(graph, {node.name: precision for node in graph.nodes})

            def run(*inputs: Tensor) -> Tensor:
                tensors = [inputs[index] for index in given]
                with fp32_products(self._device):
                    return compiled(tensors, solve_sizes(types, tensors))[0]

            return run

        offered = (precision for node in graph.nodes for precision in backend.precisions(node, graph))
        bounded = (precision for precision in offered if math.isfinite(backend.operand_error(precision)))
        is_kept = all(FULL_PRECISION in backend.precisions(node, graph) for node in graph.nodes)
        precisions = [FULL_PRECISION, *bounded] if is_kept else bounded
        return {precision: kernel(precision) for precision in dict.fromkeys(precisions)}


def _graph_of(
    operation: Operation, dtype: torch.dtype, width: int | None, limits: Shape, device: torch.device
) -> Graph:
    shape = (_TRACED_SHAPE[0], width or _TRACED_SHAPE[1])
    module = _Module(operation, dtype, shape).to(device)
    example = [x.to(device) for x in generate(operation, dtype, "normal", shape, 0)]
    free = {"rows": torch.export.Dim("rows", max=max(limits[0], shape[0]))}
    if not width:
        free["n"] = torch.export.Dim("n", max=max(limits[1], shape[1]))
    given = [pair for pair in zip(operation.operands, example, strict=True) if not pair[0].is_constant]
    shapes = {str(i): [free.get(str(size)) for size in operand.shape] for i, (operand, _) in enumerate(given)}
    signature = Signature.of(module)
    return trace(module, signature, [signature.name([x for _, x in given], {})], shapes).reference.entry.graph


class _Module(nn.Module):
    def __init__(self, operation: Operation, dtype: torch.dtype, shape: Shape) -> None:
        super().__init__()
        self.function, self.operands = operation.function, operation.operands
        self.constants = nn.ParameterList(constant(o, dtype, shape) for o in self.operands if o.is_constant)

    def forward(self, *inputs: Tensor) -> Tensor:
        constants, given = iter(self.constants), iter(inputs)
        operands = [next(constants if operand.is_constant else given) for operand in self.operands]
        return self.function(*operands)
