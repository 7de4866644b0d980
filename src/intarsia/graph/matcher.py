"""Finding where a graph computes the same as a small one, at its typical sizes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.graph.sizes import Expr, evaluate

_Pairing = tuple[dict[str, str], dict[str, str]]
"""The graph's names for the pattern's values, and for its nodes."""


@dataclass(frozen=True)
class Match:
    """`values` gives the graph's name for each of the pattern's."""

    nodes: Sequence[Node]
    values: Mapping[str, str]


def at_typical_sizes(graph: Graph) -> Graph:
    sizes = graph.typical_sizes

    def fixed(item: Any) -> Any:
        return evaluate(item, sizes) if isinstance(item, Expr) else item

    return replace(
        graph,
        nodes=tuple(replace(node, arguments=map_leaves(fixed, node.arguments)) for node in graph.nodes),
        types={name: TensorType(kind.dtype, kind.shape_at(sizes)) for name, kind in graph.types.items()},
        ranges={},
    )


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._fixed = graph, at_typical_sizes(graph)

    def matches(self, pattern: Graph, taken: Collection[str]) -> Iterator[Match]:
        """The pattern has fixed sizes. Nodes whose names are `taken`, which may grow, are left out."""
        last, *others = [n for n in reversed(pattern.nodes) if pattern.readers.keys().isdisjoint(n.outputs)]

        def extensions(sink: Node, known: _Pairing) -> Iterator[_Pairing]:
            candidates = (node for node in self._fixed.nodes if node.op == sink.op)
            return filter(None, (self._unify(pattern, sink, node, known, taken) for node in candidates))

        found: _Pairing | None
        for found in extensions(last, ({}, {})):
            for sink in others:
                found = found and next(extensions(sink, found), None)
            if found:
                values, names = found[0], set(found[1].values())
                nodes = [node for node in self._graph.nodes if node.name in names]
                region = self._graph.region(nodes)
                # One call must do: nothing else may need its inner values, or lie between two of its nodes.
                is_closed = {values[name] for name in pattern.outputs}.issuperset(region.outputs)
                is_closed &= {*region.inputs, *region.weights}.issuperset(map(values.get, pattern.inputs))
                if is_closed and names.isdisjoint(node.name for node in self._graph.ancestors(region.inputs)):
                    yield Match(nodes, values)

    def _unify(
        self, pattern: Graph, sink: Node, candidate: Node, known: _Pairing, taken: Collection[str]
    ) -> _Pairing | None:
        """Walk back from both, and extend what is known, unless they disagree."""
        values, nodes = map(dict, known)
        waiting: list[tuple[Node, Node | None]] = [(sink, candidate)]
        while waiting:
            ours, theirs = waiting.pop()
            if theirs is None or theirs.name in taken or nodes.get(ours.name, theirs.name) != theirs.name:
                return None
            if ours.name in nodes:
                continue
            if theirs.name in nodes.values() or _form(ours) != _form(theirs):
                return None
            nodes[ours.name] = theirs.name
            for name, other in zip(_names(ours), _names(theirs), strict=True):
                has_same_type = pattern.types.get(name) == self._fixed.types.get(other)
                if values.setdefault(name, other) != other or not has_same_type:
                    return None
                if name in pattern.makers and name not in ours.outputs:
                    waiting.append((pattern.makers[name], self._fixed.makers.get(other)))
        return values, nodes


def _arguments(node: Node) -> list[tuple[str, Any]]:
    return sorted({**operators.defaults(node.op), **node.arguments}.items())


def _form(node: Node) -> str:
    constants = map_leaves(lambda item: ... if isinstance(item, Ref) else item, _arguments(node))
    return repr((node.op, len(node.outputs), constants))


def _names(node: Node) -> list[str]:
    return [*(item.name for item in leaves(_arguments(node)) if isinstance(item, Ref)), *node.outputs]


def _needs(group: Sequence[Node]) -> set[str]:
    return {name for node in group for name in node.inputs}.difference(*(node.outputs for node in group))


def gather(graph: Graph, groups: Sequence[Sequence[Node]]) -> Graph:
    """The same graph, in an order that keeps each group's nodes together."""
    group_of = {node: group for group in groups for node in group}
    waiting = [group_of.get(node, [node]) for node in graph.nodes if group_of.get(node, [node])[-1] is node]
    ready, order = {*graph.inputs, *graph.weights}, list[Node]()
    while waiting:
        if (group := next((g for g in waiting if ready >= _needs(g)), None)) is None:
            return graph  # Two groups wait for each other.
        waiting.remove(group)
        order += group
        ready.update(name for node in group for name in node.outputs)
    return replace(graph, nodes=tuple(order))
