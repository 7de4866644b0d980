"""What a backend must be able to do."""

import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

import torch

from intarsia.errors import BackendError
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import FP32
from intarsia.graph.quiet import quietly

FULL_PRECISION = FP32.name
"""The label of a backend's arithmetic when it keeps each tensor's own dtype."""

Compiled: TypeAlias = Callable[[Sequence[torch.Tensor], Mapping[str, int]], Sequence[torch.Tensor]]
"""From a region's inputs and the values of its size symbols, to its outputs.

It must be safe to call from several threads, and must never write to an input or to an earlier result.
"""


class Backend(ABC):
    device_types: tuple[str, ...] = ("cpu",)
    checks_indices = False
    """Whether an index out of range raises `IndexError`. If not, a guard checks indices first."""
    checks_divisors = False
    """Whether an integer division by zero raises. If not, PyTorch divides by tensors."""
    asserts_indices = False
    """Whether on an accelerator such an index stops the device, as in PyTorch. If not, PyTorch looks up."""
    can_be_captured = False
    """Whether it only launches kernels on PyTorch's current stream, so that a CUDA graph can record it."""
    needs_bounded_sizes = False
    """Whether it plans memory for the largest shape, and so can't take a range with no end."""
    mixes_precisions = True
    """Whether one region may hold nodes of several precisions. If not, it is cut where they change."""
    runs_single_nodes = True
    """Whether it takes any part of a region too. If not, it is neither probed by the operator nor cut up."""
    multiplies_on_cores = False
    """Whether on the CPU its products run on this process's cores, whose speed then bounds its own."""
    limits_threads = False
    """Whether it keeps to a region's `threads`, so that the search can try fewer."""
    times_nodes = False
    """Whether `time_nodes` works. Each of its layers then gets a precision of its own."""
    needs_export = True
    """Whether its regions go through `torch.export` again, which can't carry all that a graph may hold."""

    @abstractmethod
    def version(self) -> str:
        """Changes whenever its speed or answers may. Raises if the backend can't run here."""

    @abstractmethod
    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        """`precisions` gives each node's precision, by the node's name."""

    def compile_packed(
        self, graph: Graph, precisions: Mapping[str, str], mask: int, compiled: Compiled
    ) -> Compiled | None:
        """What it has `compiled`, again for a batch whose padding it leaves out. None if it can't.

        No answer may depend on the padding, and each row of the input `mask` must be ones and then zeros.
        """
        return None

    def time_nodes(
        self, compiled: Compiled, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> Mapping[str, float]:
        """The milliseconds of each node in one call of what it has `compiled`, by the node's name."""
        return {}

    @classmethod
    def runs_on(cls, device: torch.device) -> bool:
        return device.type in cls.device_types

    def refusal(self, node: Node, graph: Graph) -> str | None:
        """Why it can't run the node, or None. A node that then fails to compile is found by bisection."""
        if not self.runs_on(graph.device):
            return f"it doesn't run on {graph.device.type} devices"
        if operators.is_custom(node.op):
            return "a custom operator runs only in PyTorch"
        if node.kind in operators.RANDOM:
            return "random numbers must come from PyTorch's generator"
        if node.kind in operators.ASSERTIONS or not graph.is_typed(node):
            return "it depends on the values in a tensor, not only on shapes"
        if node.kind.startswith("aten.as_strided"):
            return "it depends on PyTorch's memory layout"
        return _export_refusal(node, graph) if self.needs_export else None

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        """The precisions at which it can run a node that it doesn't refuse, the most exact first."""
        return (FULL_PRECISION,)

    def operand_error(self, precision: str) -> float:
        """The declared bound on a product's error from rounding its operands, relative to their norms.

        With no bound, which is `math.inf`, `check` leaves that precision out.
        """
        return 0

    def instruction_set(self) -> str:
        """What its code is generated for on this machine, if that is its own choice."""
        return ""

    def extends(self, instruction_set: str) -> bool:
        """Whether its own set has all that this one has, so that a plan made for this one loses nothing."""
        return False

    def simulated_ms(self, node: Node, graph: Graph, within_ms: float) -> float:
        """The node's time on the hardware that it simulates. It may be infinite if it is over `within_ms`."""
        return math.inf

    def compile_seconds(self, region: Graph) -> float:
        """A guess for two modern cores. It decides the order of trials, and which fit the budget."""
        return 1 + 0.01 * len(region.nodes)


def _export_refusal(node: Node, graph: Graph) -> str | None:
    if any(graph.types[name].dtype.is_complex for name in (*node.inputs, *node.outputs)):
        return "it has no complex numbers"
    if node.kind == operators.EXPERTS:
        return "it has no grouped products"
    is_recurrent = node.kind in operators.RECURRENT and node["input"]
    if is_recurrent and not isinstance(graph.types[node["input"].name].shape[node["batch_first"]], int):
        return "it takes a recurrent layer only at a fixed length"
    return None


def has_weights_to_round(node: Node, graph: Graph, kinds: Iterable[str]) -> bool:
    """Whether the node is of one of these kinds, with a constant fp32 matrix or filter."""
    weights = (graph.weights[name] for name in node.inputs if name in graph.weights)
    return node.kind in kinds and any(w.dtype == torch.float32 and w.dim() > 1 for w in weights)


def import_runtime(module: str, extra: str | None = None) -> ModuleType:
    # These runtimes report usage unless told not to before they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    try:
        with quietly():
            return importlib.import_module(module)
    except ImportError as error:
        package = f'".[{extra}]"' if extra else "."
        raise BackendError(
            f"{module} can't be imported ({error}). In Intarsia's folder, run: pip install {package}"
        ) from error
