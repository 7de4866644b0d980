"""The layers that a backend may round one by one, and the time that each takes within a whole run."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from intarsia.graph.ir import Graph, Node
from intarsia.placement.pieces.costs import distinct
from intarsia.placement.pieces.support import Support
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.executable import Choice, Executable
from intarsia.timing import time_parts


@dataclass(frozen=True, eq=False)
class Layer:
    """A `node` with several `choices`. Its `span` of the graph reaches to the next such node."""

    node: Node
    span: slice
    choices: Sequence[Choice]


def find_layers(support: Support, backend: str) -> list[Layer]:
    nodes = support.graph.nodes
    offers = {n: found for n, node in enumerate(nodes) if len(found := support.choices(backend, [node])) > 1}
    spans = itertools.pairwise([0, *list(offers)[1:], len(nodes)])
    return [Layer(nodes[n], slice(*span), offers[n]) for n, span in zip(offers, spans, strict=False)]


def layer_times(
    graph: Graph, layers: Sequence[Layer], runs: Mapping[Choice, Executable], case: Case, seconds: float
) -> dict[Choice, list[float]]:
    """In ms. Layers of one structure share their median, so that noise doesn't choose among them."""
    calls = {str(choice): partial(run.time_nodes, case.inputs, case.sizes) for choice, run in runs.items()}
    measured, alike = time_parts(calls, seconds), distinct(graph, [layer.span for layer in layers])
    times = {}
    for choice in runs:
        by_node = measured[str(choice)]
        own = [sum(by_node.get(node.name, 0.0) for node in graph.nodes[layer.span]) for layer in layers]
        shared = {n: statistics.median(own[m] for m in group) for group in alike.values() for n in group}
        times[choice] = [shared[n] for n in range(len(layers))]
    return times
