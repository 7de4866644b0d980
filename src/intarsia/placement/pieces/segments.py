"""Cutting a graph into the segments that placement chooses between."""

import itertools

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.graph.sizes import evaluate

_HEAVY = {
    *operators.PRODUCTS,
    *operators.CONVOLUTIONS,
    *operators.RECURRENT,
    operators.EXPERTS,
    "aten.scaled_dot_product_attention",
}
# A value that so many layers read, such as a mask or a rotary table, crosses every cut alike.
_WIDELY_READ = 5


def cut(graph: Graph) -> list[slice]:
    """Consecutive runs of nodes, each with at least one heavy node.

    Between two heavy nodes there is a cut if at some point only one activation is live, such as the
    residual stream between two blocks. Repeated blocks then give equal segments.
    """
    nodes, sizes = graph.nodes, graph.typical_sizes
    position = {node: index for index, node in enumerate(nodes)}
    heavy = [index for index, node in enumerate(nodes) if is_heavy(node)]
    # What only goes into an output, or is only a view of an input, crosses cuts for free. A cache is both.
    working = set(graph.ancestors([name for index in heavy for name in nodes[index].outputs]))
    given = set(graph.inputs)
    count, nbytes = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        if node.kind in operators.VIEWS and given.issuperset(node.inputs):
            given.update(node.outputs)
        for name in set(node.outputs) - given:
            kind = graph.types.get(name)
            readers = [reader for reader in graph.readers.get(name, ()) if reader in working or not kind]
            if readers and len(readers) < _WIDELY_READ and (kind is None or kind.dtype.is_floating_point):
                for boundary in range(index + 1, position[readers[-1]] + 1):
                    # A value of unknown shape can't be handed over at all.
                    count[boundary] += 1 if kind else 2
                    nbytes[boundary] += evaluate(kind.nbytes, sizes) if kind else 0
    cuts = [0]
    for before, after in itertools.pairwise(heavy):
        if narrow := [boundary for boundary in range(before + 1, after + 1) if count[boundary] <= 1]:
            cuts.append(min(narrow, key=lambda boundary: (nbytes[boundary], -boundary)))
    return [slice(start, end) for start, end in itertools.pairwise([*cuts, len(nodes)])]


def divide(graph: Graph, segment: slice) -> list[slice]:
    """A segment cut before each of its heavy nodes but the first."""
    heavy = [index for index in range(segment.start, segment.stop) if is_heavy(graph.nodes[index])]
    return [slice(start, end) for start, end in itertools.pairwise([segment.start, *heavy[1:], segment.stop])]


def is_heavy(node: Node) -> bool:
    return node.kind in _HEAVY
