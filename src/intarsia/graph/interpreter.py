"""Running a graph on PyTorch's own operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, leaves
from intarsia.graph.sizes import Expr, evaluate

Values = dict[str, Any]
Sizes = Mapping[str, Any]


class Interpreter:
    """Calls each node in turn, and lets go of each value after its last reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        expiries = last_uses([(*node.inputs, *node.outputs) for node in graph.nodes], keep=graph.outputs)
        self._steps = list(zip(map(_prepare, graph.nodes), expiries, strict=True))

    def __call__(
        self, inputs: Sequence[Any], sizes: Sizes, weights: Mapping[str, torch.Tensor] | None = None
    ) -> list[Any]:
        values: Values = dict(self._graph.weights if weights is None else weights)
        values.update(zip(self._graph.inputs, inputs, strict=True))
        for step, expired in self._steps:
            step(values, sizes)
            for name in expired:
                del values[name]
        return [values[name] for name in self._graph.outputs]

    def watch(self, inputs: Sequence[Any], sizes: Sizes, observe: Callable[[str, Any], None]) -> None:
        """Run the graph, and show each value to `observe` once it is no longer needed."""
        values: Values = {**self._graph.weights, **dict(zip(self._graph.inputs, inputs, strict=True))}
        for step, expired in self._steps:
            step(values, sizes)
            for name in expired:
                observe(name, values.pop(name))
        for name in dict.fromkeys(self._graph.outputs):
            observe(name, values[name])


def last_uses(steps: Sequence[Iterable[str]], keep: Iterable[str]) -> list[list[str]]:
    """For each step, the names that no later step mentions."""
    last = {name: index for index, names in enumerate(steps) for name in names}
    kept = set(keep)
    expired: list[list[str]] = [[] for _ in steps]
    for name, index in last.items():
        if name not in kept:
            expired[index].append(name)
    return expired


def fold_constants(graph: Graph) -> Graph:
    """Compute once what depends on weights alone, such as a weight norm, and treat it as a weight."""
    values, remaining = dict(graph.weights), []
    for node in graph.nodes:
        if _is_constant(node, graph, values):
            _prepare(node)(values, {})
        else:
            remaining.append(node)
    needed = {name for node in remaining for name in node.inputs}.union(graph.outputs)
    weights = {name: value for name, value in values.items() if name in needed}
    return replace(graph, nodes=tuple(remaining), weights=weights)


def _is_constant(node: Node, graph: Graph, constants: Values) -> bool:
    return (
        node.kind not in operators.RANDOM | operators.ASSERTIONS
        and not operators.is_custom(node.op)
        and all(name in constants for name in node.inputs)
        and all(name in graph.types for name in node.outputs)
        and not any(isinstance(item, Expr) for item in leaves(node.arguments))
    )


def _prepare(node: Node) -> Callable[[Values, Sizes], None]:
    function = operators.resolve(node.op)
    varying = [(key, read) for key, argument in node.arguments.items() if (read := _reader(argument))]

    def step(values: Values, sizes: Sizes) -> None:
        arguments = dict(node.arguments)
        for key, read in varying:
            arguments[key] = read(values, sizes)
        result = function(**arguments)
        if isinstance(result, tuple | list):
            values.update(zip(node.outputs, result, strict=True))
        elif node.outputs:
            values[node.outputs[0]] = result

    return step


def _reader(argument: Any) -> Callable[[Values, Sizes], Any] | None:
    """How to get the argument's value during a call, or None if it never changes."""
    if isinstance(argument, Ref):
        return lambda values, sizes: values[argument.name]
    if isinstance(argument, Expr):
        return lambda values, sizes: evaluate(argument, sizes)
    if isinstance(argument, list | tuple):
        items = [(item, _reader(item)) for item in argument]
        if any(read for _, read in items):
            return lambda values, sizes: [read(values, sizes) if read else item for item, read in items]
    return None
