"""What each layer's rounding adds to the error of the outputs, from one backward pass for all of them.

The backend runs the layers side by side on exact inputs, which gives each one's own error. The gradient of
the outputs along a random direction says how much of that reaches them. The estimate is Hutchinson's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intarsia.contracts.judge import Judge
from intarsia.graph import operators, spelled_attention
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, with_names
from intarsia.graph.reference import repeatable
from intarsia.graph.sizes import evaluate
from intarsia.hardware.memory import available_bytes
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.executable import Choice, Compile

_GIVEN = "given "
# The pass holds all the activations, the layers' gradients, and their rounded results.
_MOST_BYTES, _SHARE_OF_MEMORY = 2**31, 0.25


class NoGradientError(Exception):
    """The gradient can't say what the layers add."""


def fits_memory(graph: Graph, case: Case) -> bool:
    made = (name for node in graph.nodes if node.kind not in operators.VIEWS for name in node.outputs)
    nbytes = sum(evaluate(graph.types[name].nbytes, case.sizes) for name in made if name in graph.types)
    return nbytes <= min(_MOST_BYTES, _SHARE_OF_MEMORY * (available_bytes() or _MOST_BYTES))


class Sensitivities:
    """`squares` has each layer's squared error under each choice, summed over the cases that were added."""

    def __init__(self, graph: Graph, layers: Sequence[Node], choices: Sequence[Choice], judge: Judge) -> None:
        self._graph, self._judge, self._apart = graph, judge, _side_by_side(graph, layers)
        self._random = torch.Generator().manual_seed(0)
        self.squares = {choice: dict.fromkeys(layers, 0.0) for choice in choices}

    def add(self, case: Case, compile: Compile) -> None:
        graph, apart = self._graph, self._apart
        given = [name.removeprefix(_GIVEN) for name in apart.inputs]
        values, gradients = _backward(graph, given, apart.outputs, self._judge, case, self._random)
        inputs = [values[name] for name in given]
        for choice, squares in self.squares.items():
            precisions = {node.name: choice.precision for node in apart.nodes}
            results = compile(choice.backend, apart, precisions)(inputs, case.sizes)
            for name, rounded in zip(apart.outputs, results, strict=True):
                if (gradient := gradients[name]) is not None:
                    node, effects = graph.makers[name], (rounded - values[name]).mul_(gradient)
                    squares[node] += _variance(effects, _channel_axis(node, graph))


def _side_by_side(graph: Graph, layers: Sequence[Node]) -> Graph:
    """The layers alone. Each reads inputs of the graph, even what another of them computes."""
    nodes, types = [], dict(graph.types)
    for layer in layers:
        members = _members(layer, graph)
        own = {name for node in members for name in node.outputs}
        given = {
            n: _GIVEN + n for node in members for n in node.inputs if n not in own and n not in graph.weights
        }
        types |= {new: graph.types[old] for old, new in given.items()}
        names = {name: given.get(name, name) for node in members for name in node.inputs}
        nodes += [replace(node, arguments=with_names(node.arguments, names.__getitem__)) for node in members]
    results = tuple(name for layer in layers for name in layer.outputs)
    return replace(graph, nodes=tuple(nodes), outputs=results, types=types).region(nodes)


def _members(layer: Node, graph: Graph) -> list[Node]:
    """Attention that is spelled out is rounded as a whole."""
    if (found := spelled_attention.ending_at(layer, graph)) is None:
        return [layer]
    operands = (found.query, found.key, found.value, *(change.operand for change in found.changes))
    outside = {operand.name for operand in operands if operand}
    inside = [node for node in graph.ancestors(layer.outputs) if outside.isdisjoint(node.outputs)]
    return replace(graph, nodes=tuple(inside)).ancestors(layer.outputs)


def _backward(
    graph: Graph,
    given: Sequence[str],
    results: Sequence[str],
    judge: Judge,
    case: Case,
    random: torch.Generator,
) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor | None]]:
    """These values, and the gradient at each of the `results` that the outputs depend on."""
    kept, makers = (*given, *results), {graph.makers[name] for name in results}
    nodes = (
        replace(node, function=partial(_tracked, node.op)) if node in makers else node for node in graph.nodes
    )
    run = Interpreter(replace(graph, nodes=tuple(nodes), outputs=(*graph.outputs, *kept)))
    try:
        with repeatable(), torch.enable_grad():
            found = run([x.clone() for x in case.inputs], case.sizes)
        outputs, values = (
            found[: len(case.expected)],
            dict(zip(kept, found[len(graph.outputs) :], strict=True)),
        )
        moved = {n: y for n, y in enumerate(outputs) if y.requires_grad and y.numel()}
        directions = [_direction(judge, n, y.detach(), random) for n, y in moved.items()]
        wanted = [values[name] for name in results]
        gradients = torch.autograd.grad(list(moved.values()), wanted, directions, allow_unused=True)
    except RuntimeError as error:
        raise NoGradientError("an operator has no gradient") from error
    if all(gradient is None for gradient in gradients):
        raise NoGradientError("no gradient reaches the layers")
    return {name: x.detach() for name, x in values.items()}, dict(zip(results, gradients, strict=True))


def _tracked(op: str, **arguments: Any) -> Any:
    result = operators.resolve(op)(**arguments)
    for each in result if isinstance(result, tuple | list) else [result]:
        each.requires_grad_()
    return result


def _direction(judge: Judge, index: int, output: Tensor, random: torch.Generator) -> Tensor:
    """The mean square of its product with a change of the output is the square of that change's error."""
    direction = torch.randn(output.shape, generator=random, dtype=output.dtype, device=output.device)
    if judge.is_centred(index, output):
        direction -= direction.mean(-1, keepdim=True)
    return direction.div_((judge.scale(index, output) or 1) * output.numel() ** 0.5)


def _channel_axis(layer: Node, graph: Graph) -> int:
    is_convolution = layer.kind in operators.CONVOLUTIONS
    return 1 - len(graph.types[layer["weight"].name].shape) if is_convolution else -1


def _variance(effects: Tensor, axis: int) -> float:
    """Of their sum. Those of a row share its inputs' rounding, and those of a channel share its weights'."""
    effects = torch.atleast_2d(effects).movedim(axis, -1)
    sums = effects.sum(-1), effects.sum(tuple(range(effects.dim() - 1))), effects
    by_row, by_channel, alone = (float(torch.linalg.vector_norm(each)) ** 2 for each in sums)
    if not by_row + by_channel + alone < float("inf"):
        raise NoGradientError("a gradient is not finite")
    # The first is unbiased, but with few rows it may be far too low.
    return max(by_row + by_channel - alone, (by_row + by_channel) / 2)
