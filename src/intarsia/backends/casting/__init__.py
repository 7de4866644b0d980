"""An accelerator's precisions, as a pass over the graph that any backend on PyTorch's operators can use."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import torch

from intarsia.backends.base import Backend, Compiled
from intarsia.backends.casting.offers import offered
from intarsia.backends.casting.rewriter import cast, uses_tf32
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import BF16, BF16X3, FP16, FP32, TF32, named
from intarsia.hardware.accelerators import fp32_products

# Each of two operands is rounded, and at times the result. Tensor cores may truncate TF32.
_OPERAND_ERRORS = {FP32: 0.0, BF16X3: 2**-13, TF32: 2**-9, FP16: 2**-9, BF16: 3 * 2**-8}


class CastingBackend(Backend):
    """All such backends round alike, so the error of one stands for that of the others."""

    can_be_captured = True

    @abstractmethod
    def compile_as_typed(self, region: Graph) -> Compiled:
        """Every node computes in the dtypes of its operands."""

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        return [precision.name for precision in offered(node, graph)]

    def operand_error(self, precision: str) -> float:
        return _OPERAND_ERRORS.get(named(precision), math.inf)

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        if (device := region.device).type == "cpu":
            return self.compile_as_typed(region)
        chosen = {node: named(precisions.get(node.name, FP32.name)) for node in region.nodes}
        tf32 = uses_tf32(chosen)
        with fp32_products(device, tf32):
            compiled = self.compile_as_typed(cast(region, chosen))

        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
            with fp32_products(device, tf32):
                return compiled(inputs, sizes)

        return run
