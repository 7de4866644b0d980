"""From a graph to the solver's operators and values, and from its answer back to stages."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from intarsia.distributed.deployer import weight_keys
from intarsia.distributed.wiring import returned_values, state_updates
from intarsia.graph import operators
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node
from intarsia.graph.sizes import evaluate
from intarsia.placement.pieces.description import module_span, pieces_of
from intarsia.placement.pieces.segments import is_heavy
from intarsia.placement.split.problem import HOST, Assignment, Operator, Problem, Value
from intarsia.runtime.executable import Choice
from intarsia.runtime.layout import Route, Stage
from intarsia.runtime.plan import WHOLE


@dataclass(frozen=True)
class Operators:
    """Each is one node, or a run of nodes that must not be parted. `entry`'s constants are folded."""

    entry: Entry

    @property
    def graph(self) -> Graph:
        return self.entry.graph

    @cached_property
    def cuts(self) -> list[int]:
        """Where each operator starts among the nodes, and then where the last one ends."""
        joined = {cut for first, last in _inseparable(self.entry) for cut in range(first + 1, last + 1)}
        return [cut for cut in range(len(self.graph.nodes) + 1) if cut not in joined]

    @cached_property
    def nodes(self) -> list[Sequence[Node]]:
        return [self.graph.nodes[start:end] for start, end in itertools.pairwise(self.cuts)]

    def index_at(self, position: int) -> int:
        return bisect.bisect_right(self.cuts, position) - 1

    def nbytes(self, name: str) -> int:
        """At the example's sizes, and in the dtype that the graph computes in."""
        kind = self.graph.types.get(name)
        return evaluate(kind.nbytes, self.graph.typical_sizes) if kind else 0

    @cached_property
    def weight_bytes(self) -> dict[str, int]:
        """The state counts too, since it stays where it is used."""
        return {name: self.nbytes(name) for name in self._resident.values()}

    @cached_property
    def values(self) -> list[Value]:
        graph, returned = self.graph, set(returned_values(self.entry))
        index_of = {node: index for index, nodes in enumerate(self.nodes) for node in nodes}
        makers: dict[str, int | None] = dict.fromkeys(graph.inputs[: len(self.entry.input_dtypes)])
        makers |= {name: index for node, index in index_of.items() for name in node.outputs}
        values = []
        for name, maker in makers.items():
            readers = tuple(sorted({index_of[node] for node in graph.readers.get(name, ())} - {maker}))
            if readers or name in returned:
                values.append(Value(maker, readers, self.nbytes(name), name in returned))
        return values

    def timed(self, ms: Sequence[Sequence[float]]) -> list[Operator]:
        """`ms[device][operator]` is its time there."""
        pairs = zip(zip(*ms, strict=True), self.needs, strict=True)
        return [Operator(times, *needs) for times, needs in pairs]

    @cached_property
    def needs(self) -> list[tuple[tuple[str, ...], int]]:
        """Each operator's weights, and the bytes that its largest node reads and writes besides."""
        resident, needs = self._resident, []
        for nodes in self.nodes:
            weights = dict.fromkeys(resident[n] for node in nodes for n in node.inputs if n in resident)
            moved = ([n for n in (*node.inputs, *node.outputs) if n not in resident] for node in nodes)
            needs.append((tuple(weights), max(sum(map(self.nbytes, names)) for names in moved)))
        return needs

    def bytes_of(self, group: Sequence[int]) -> int:
        """What these operators need on one device."""
        weights = {name for index in group for name in self.needs[index][0]}
        return sum(self.weight_bytes[name] for name in weights) + max(self.needs[index][1] for index in group)

    def route(
        self, problem: Problem, assignment: Assignment, choices: Sequence[Mapping[Node, Choice]]
    ) -> Route:
        """`choices` says for each device what runs a node there."""
        stages = []
        if problem.source != HOST and set(assignment) != {problem.source}:
            stages.append(Stage(problem.devices[problem.source], []))
        for group in problem.stages(assignment):
            device, nodes = assignment[group[0]], [node for index in group for node in self.nodes[index]]
            chosen = {node: choices[device][node] for node in nodes}
            weights = {name for index in group for name in problem.operators[index].weights}
            name, ms = problem.devices[device], sum(problem.operators[index].ms[device] for index in group)
            pieces = [piece for piece, _ in pieces_of(WHOLE, self.graph, chosen, name)]
            stages.append(Stage(name, pieces, module_span(nodes), ms, problem.bytes_of(weights)))
        cost = problem.cost(assignment)
        return Route(stages, cost.latency_ms, cost.interval_ms)

    @cached_property
    def _resident(self) -> dict[str, str]:
        return weight_keys(self.graph) | {name: name for name in state_updates(self.entry)}


def _inseparable(entry: Entry) -> Iterator[tuple[int, int]]:
    """The first and last positions of runs of nodes that stay on one device."""
    graph = entry.graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    made_at = {name: index for node, index in position.items() for name in node.outputs}

    def read_at(name: str) -> list[int]:
        return [position[node] for node in graph.readers.get(name, ())]

    for node, index in position.items():
        for name in node.outputs:
            if name not in graph.types:
                # A Python number, or a tensor whose size can't be known, and so can't be charged.
                yield index, max(read_at(name), default=index)
        if node.kind.startswith("aten.as_strided"):
            yield 0, index  # A transfer would change the layout that it reads.
        if index and _is_epilogue(node, graph.nodes[index - 1], graph):
            yield index - 1, index
    updates = state_updates(entry)
    for name, new in updates.items():
        # The next call reads what this one writes, so the state lives in one stage.
        if new != name and new in updates:
            yield 0, len(graph.nodes) - 1
        if touched := read_at(name) + ([made_at[new]] if new in made_at else []):
            yield min(touched), max(touched)


def _is_epilogue(node: Node, previous: Node, graph: Graph) -> bool:
    """A light step on the previous result alone, which backends fuse. A cut before it would save no bytes."""
    given = [name for name in node.inputs if name not in graph.weights]
    if is_heavy(node) or node.kind in operators.LOOKUPS or len(given) != 1:
        return False
    if given[0] not in previous.outputs or len(graph.readers[given[0]]) > 1:
        return False
    kinds = [graph.types.get(name) for name in (given[0], *node.outputs[:1])]
    return all(kinds) and len({kind and kind.nbytes for kind in kinds}) == 1
