"""The envelope of each operand that may be rounded: how large and how lopsided its verified rows were.

Rounding errs in proportion to a row's size. So a row that is larger than any on which the error was measured,
or in which one value drowns the rest, is not rounded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from intarsia.graph import operators, spelled_attention
from intarsia.graph.balances import OPERANDS
from intarsia.graph.interpreter import Calls, Interpreter
from intarsia.graph.ir import Envelope, Graph, Node
from intarsia.graph.reference import repeatable

_ATTENDED = ("query", "key", "value")
_OPERANDS = OPERANDS | {"aten.bmm": ("self", "mat2", 1), "aten.baddbmm": ("batch1", "batch2", 1)}
# A row's norm may pass the largest that was seen by this factor. The error grows about as much.
_ROOM = 1.5
# Behind a first convolution, features swing with what a picture shows, and the outputs swing along.
# That doesn't hold for a linear layer ahead of attention, whose softmax magnifies errors.
_ROOM_FOR_FEATURES = 4.0
# The same for a row's largest value against the norm of the others.
_ROOM_FOR_PEAKS = 3.0
# A sentinel or a spike in the samples, this many times the usual norm, must not make room for all other rows.
_WILD = 4.0
_NORMALIZATIONS = operators.aten("layer_norm native_layer_norm rms_norm group_norm native_group_norm")


@dataclass(frozen=True)
class _Operand:
    """Its rows lie along `axis`, and are cut into `groups`. If it `is_raw`, it scales with the inputs."""

    key: str
    axis: int = -1
    groups: int = 1
    room: float = _ROOM
    is_raw: bool = False


def envelope_of(graph: Graph, node: Node, argument: str) -> Envelope:
    """For an operand by its name, or for what meets a product's weight. With none, any row is rounded."""
    return graph.envelopes.get(_key(node, argument), Envelope())


def envelopes(graph: Graph, calls: Calls) -> dict[str, Envelope]:
    """Those of the graph, widened to hold these calls. Rows are measured as its balances leave them."""
    operands: dict[str, list[_Operand]] = {}
    for name, operand in _operands(graph):
        operands.setdefault(name, []).append(operand)
    seen: dict[_Operand, list[torch.Tensor]] = {}

    def observe(name: str, value: torch.Tensor) -> None:
        for operand in operands.get(name, ()):
            seen.setdefault(operand, []).append(_measure(value, operand, graph.balances.get(operand.key)))

    interpreter = Interpreter(graph)
    for inputs, sizes in calls if operands else ():
        with repeatable(graph.device):
            interpreter.watch(inputs, sizes, observe)
    found = dict(graph.envelopes)
    for operand, rows in seen.items():
        envelope = _around(torch.cat(rows, 1), operand)
        found[operand.key] = Envelope(*map(max, envelope, found.get(operand.key, envelope)))
    return found


def _key(node: Node, argument: str) -> str:
    """A weight's name is the same in all the graphs of one model."""
    is_weight = argument not in _ATTENDED and node.kind not in operators.RECURRENT
    return node[argument].name if is_weight else f"{node.name}.{argument}"


def _operands(graph: Graph) -> Iterator[tuple[str, _Operand]]:
    spelled = spelled_attention.find(graph)
    attentions = [
        node
        for node in graph.nodes
        if node.kind == "aten.scaled_dot_product_attention" or node.name in spelled
    ]
    attended = set(graph.ancestors([node.outputs[0] for node in attentions]))
    features: set[str] = set()
    raw = {name for name in graph.inputs if graph.types[name].dtype.is_floating_point}
    for node in graph.nodes:
        is_convolution = node.kind in operators.CONVOLUTIONS
        if node in attentions:
            for argument in _ATTENDED:
                name = (
                    getattr(spelled[node.name], argument) if node.name in spelled else node[argument]
                ).name
                axis = -2 if argument == "key" and node.name in spelled else -1
                yield name, _Operand(_key(node, argument), axis, is_raw=name in raw)
        if node.kind in operators.RECURRENT and node["input"]:
            name = node["input"].name
            room = _ROOM_FOR_FEATURES if name in features else _ROOM
            yield name, _Operand(_key(node, "input"), room=room, is_raw=name in raw)
        elif node.kind in _OPERANDS:
            given, weight, _ = _OPERANDS[node.kind]
            if (matrix := graph.weights.get(node[weight].name)) is not None and matrix.dim() > 1:
                name, axis = node[given].name, 1 - matrix.dim() if is_convolution else -1
                swings = name in features and (is_convolution or node not in attended)
                room = _ROOM_FOR_FEATURES if swings else _ROOM
                yield name, _Operand(_key(node, weight), axis, node["groups"] or 1, room, name in raw)
        if is_convolution or features.intersection(node.inputs):
            features.update(node.outputs)
        if not is_convolution and node.kind not in _NORMALIZATIONS and raw.intersection(node.inputs):
            raw.update(node.outputs)


def _measure(value: torch.Tensor, operand: _Operand, balance: torch.Tensor | None) -> torch.Tensor:
    """[2, rows]: each row's sum of squares, and its largest square."""
    if not value.numel() or not value.is_floating_point():
        return torch.zeros(2, 0, device="cpu")
    rows = value.movedim(operand.axis, -1)
    squares = (rows if balance is None else rows * torch.exp2(-balance.float())).square()
    squares = squares.unflatten(-1, (operand.groups, -1))
    return torch.stack([squares.sum(-1), squares.amax(-1)]).flatten(1).to("cpu", torch.float32)


def _around(rows: torch.Tensor, operand: _Operand) -> Envelope:
    totals, peaks = rows[:, rows[0].isfinite() & (rows[0] > 0)].double()
    if not len(totals):
        return Envelope(0.0, 0.0)
    if operand.is_raw:
        # Sizes within about 1% count once, since padding may be most of the rows.
        usual = (totals.log() * 50).round().unique().median().div(50).exp()
        totals, peaks = (each[totals <= usual * _WILD**2] for each in (totals, peaks))
    share = float((peaks / totals).max())
    # The room multiplies the odds of the largest square against the rest. Near 1, rounding would decide.
    widened = share * _ROOM_FOR_PEAKS**2
    share = widened / (widened + 1 - share)
    return Envelope(float(totals.max()) * operand.room**2, share if share < 0.9999 else math.inf)
