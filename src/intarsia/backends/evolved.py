"""The kernels that `intarsia evolve` has verified, for regions that compute the same at the same shapes."""

import logging
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import torch

from intarsia.backends.base import Backend, Compiled
from intarsia.errors import BackendError
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node
from intarsia.graph.matcher import Match, Matcher, gather
from intarsia.native import library, toolchain
from intarsia.native.library import Evolved

_LOG = logging.getLogger("intarsia")


def find_matches(graph: Graph) -> list[tuple[Evolved, Match]]:
    found, taken = list[tuple[Evolved, Match]](), set[str]()
    if graph.device.type == "cpu" and (kernels := library.kernels()):
        matcher = Matcher(graph)
        for evolved in kernels:
            for match in matcher.matches(evolved.pattern, taken):
                constants = [(graph.weights.get(match.values[n]), x) for n, x in evolved.constants.items()]
                if all(theirs is None or torch.equal(theirs, ours) for theirs, ours in constants):
                    found.append((evolved, match))
                    taken.update(node.name for node in match.nodes)
    return found


class EvolvedKernels(Backend):
    checks_indices = True
    runs_single_nodes = False

    def __init__(self) -> None:
        self._covered: WeakKeyDictionary[Graph, set[Node]] = WeakKeyDictionary()

    def version(self) -> str:
        if not (version := library.version()):
            raise BackendError("`intarsia evolve` has written no kernel on this machine")
        return f"kernels {version}, {toolchain.compiler_version(openmp=True)}"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if graph not in self._covered:
            self._covered[graph] = {member for _, match in find_matches(graph) for member in match.nodes}
        return None if node in self._covered[graph] else "no evolved kernel computes this at this shape"

    def compile_seconds(self, region: Graph) -> float:
        return 0.1

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        matches = find_matches(region)
        if sum(len(match.nodes) for _, match in matches) < len(region.nodes):
            raise BackendError("no kernel that was evolved on this machine computes them")
        order = gather(region, [match.nodes for _, match in matches]).nodes
        steps, built_in = [], list[tuple[str, torch.Tensor]]()
        for evolved, match in sorted(matches, key=lambda pair: order.index(pair[1].nodes[0])):
            reads = [match.values[given] if isinstance(given, str) else given for given in evolved.arguments]
            steps.append((evolved.kernel, reads, [match.values[name] for name in evolved.pattern.outputs]))
            built_in += [(match.values[name], value) for name, value in evolved.constants.items()]
        # What a kernel has built in may be an input here, such as offsets that depend on the batch.
        expected = [(name, value) for name, value in built_in if name not in region.weights]
        verified, eager = region.typical_sizes, Interpreter(region)
        weights = {name: weight.contiguous() for name, weight in region.weights.items()}

        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
            values = dict(zip(region.inputs, inputs, strict=True), **weights)
            is_as_expected = (torch.equal(values[name], value) for name, value in expected)
            if verified.items() <= sizes.items() and all(is_as_expected):
                for kernel, reads, writes in steps:
                    given = [values[read] if isinstance(read, str) else read for read in reads]
                    values.update(zip(writes, kernel(*given), strict=True))
                return [values[name] for name in region.outputs]
            _LOG.info("No evolved kernel is verified at %s, so its piece ran eagerly", sizes)
            return eager(inputs, sizes)

        return run
