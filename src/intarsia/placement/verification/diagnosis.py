"""Finding the node that makes a backend fail or answer wrongly."""

from collections.abc import Sequence
from dataclasses import replace

from intarsia.contracts.judge import ROUNDING, Judge
from intarsia.errors import summarize
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node
from intarsia.graph.reference import Tensors, repeatable
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.executable import Cover, Executable


def inputs_of(region: Graph, graph: Graph, case: Case) -> Tensors:
    """What the region is given when the graph runs this case."""
    feeding = replace(graph, nodes=tuple(graph.ancestors(region.inputs)), outputs=region.inputs)
    with repeatable(graph.device):
        return Interpreter(feeding)(case.inputs, case.sizes)


def find_culprit(
    graph: Graph, cover: Cover, backend: str, case: Case, symptom: str
) -> tuple[list[Node], str] | None:
    """The nodes to keep from the backend and why, or None if no part of the graph fails by itself."""
    choices = dict(zip(graph.nodes, cover, strict=True))

    def fault(nodes: Sequence[Node]) -> str | None:
        if all(choices[node].backend != backend for node in nodes):
            return None
        region = graph.region(nodes)
        inputs = inputs_of(region, graph, case)
        try:
            with repeatable(graph.device):
                actual = Executable(region, tuple(choices[node] for node in nodes))(inputs, case.sizes)
        except Exception as error:
            return f"it fails on this operator ({summarize(error)})"
        with repeatable(graph.device):
            expected = Interpreter(region)(inputs, case.sizes)
        typed = [index for index, name in enumerate(region.outputs) if name in graph.types]
        expected, actual = [expected[index] for index in typed], [actual[index] for index in typed]
        wrong_by = Judge([expected]).score(expected, actual).error
        return f"its result differs from PyTorch's (error {wrong_by:.1e})" if wrong_by > ROUNDING else None

    # An error message often names the operator, which saves the search.
    named = {node.op: node for node in graph.nodes if f"{node.kind}." in symptom.replace("::", ".") + "."}
    for node in named.values():
        if reason := fault([node]):
            return _alike(node, graph), reason
    nodes: Sequence[Node] = graph.nodes
    reason = None
    while len(nodes) > 1:
        middle = len(nodes) // 2
        for half in (nodes[:middle], nodes[middle:]):
            if found := fault(half):
                nodes, reason = half, found
                break
        else:
            # Each half works alone, so a break between them is enough.
            return ([nodes[middle]], f"with its neighbours, {reason}") if reason else None
    reason = reason or fault(nodes)
    return (_alike(nodes[0], graph), reason) if reason else None


def _alike(culprit: Node, graph: Graph) -> list[Node]:
    def kind(node: Node) -> tuple[object, ...]:
        return node.op, [graph.types[name].dtype for name in node.inputs if name in graph.types]

    return [node for node in graph.nodes if kind(node) == kind(culprit)]
