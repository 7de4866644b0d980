"""PyTorch's own operators, one at a time."""

import torch

from intarsia.backends.base import Compiled
from intarsia.backends.casting import CastingBackend
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node


class Eager(CastingBackend):
    multiplies_on_cores = True

    @classmethod
    def runs_on(cls, device: torch.device) -> bool:
        return True

    def version(self) -> str:
        return str(torch.__version__)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return None

    def compile_seconds(self, region: Graph) -> float:
        return 0

    def compile_as_typed(self, region: Graph) -> Compiled:
        return Interpreter(region)
