"""Balancing channels between a product's input and its weights, so that both round well.

One scale serves a block of channels, so a channel that is always large, as trained models have, costs
its neighbours their precision. Dividing that channel by 2^e and multiplying its weights by 2^e keeps the
result. The rounding error is least when each channel is as large in the input as in the weights. The idea is
SmoothQuant's (arXiv 2211.10438).
"""

import torch

from intarsia.graph import operators
from intarsia.graph.interpreter import Calls, Interpreter
from intarsia.graph.ir import Graph, Node
from intarsia.graph.narrow import ROTATED
from intarsia.graph.reference import repeatable

# The input, the weight, and the weight's dimension that holds the input's channels.
OPERANDS = {
    "aten.linear": ("input", "weight", 1),
    "aten.addmm": ("mat1", "mat2", 0),
    "aten.mm": ("self", "mat2", 0),
    "aten.matmul": ("self", "other", 0),
    **dict.fromkeys(operators.CONVOLUTIONS, ("input", "weight", 1)),
}
# A channel that was quiet in the samples may not always be, so none counts as far below the usual.
_FLOOR = 0.25
_MOST_EXPONENT, _STEP = 5, 0.25
_MOST_ROWS = 1024


def balances(graph: Graph, calls: Calls) -> dict[str, torch.Tensor]:
    """For a weight's name, the exponent `e` of each input channel. Weights with one input get equal ones."""
    # For each input, the weights that it meets, and their axes.
    readers: dict[str, dict[str, int]] = {}
    axes: set[tuple[str, int]] = set()
    for node in filter(lambda node: _is_balanceable(node, graph), graph.nodes):
        given, weight, axis = OPERANDS[node.kind]
        readers.setdefault(node[given].name, {})[node[weight].name] = axis
        axes.add((node[weight].name, axis))
    energies: dict[str, torch.Tensor] = {}

    def observe(name: str, value: torch.Tensor) -> None:
        if name in readers and value.numel():
            spatial = graph.weights[next(iter(readers[name]))].dim() - 2
            energies[name] = energies.get(name, 0) + _energy(value, -1 - spatial, each_row_alike=True)

    interpreter = Interpreter(graph)
    for inputs, sizes in calls if readers else ():
        with repeatable():
            interpreter.watch(inputs, sizes, observe)
    found: dict[str, torch.Tensor] = {}
    for name, energy in energies.items():
        weights = readers[name]
        in_weights = torch.stack([_energy(graph.weights[w], axis) for w, axis in weights.items()]).mean(0)
        ideal = (_relative(energy) / _relative(in_weights)).log2() / 4
        exponents = ideal.nan_to_num(0, 0, 0).clamp(-_MOST_EXPONENT, _MOST_EXPONENT)
        found = dict.fromkeys(weights, (exponents / _STEP).round().float() * _STEP) | found
    # A weight that is multiplied along both of its axes has no one balance.
    return {name: exponents for name, exponents in found.items() if not {(name, 0), (name, 1)} <= axes}


def may_rotate(exponents: torch.Tensor | None, depth: int) -> bool:
    """Whether a linear layer with this balance is rotated in int8.

    Older artifacts have integer exponents, and their plans were verified with no rotation.
    """
    if exponents is None or not exponents.is_floating_point():
        return False
    return exponents.shape == (depth,) and depth % ROTATED == 0


def _is_balanceable(node: Node, graph: Graph) -> bool:
    is_transposed = node["transposed"] or "transpose" in node.kind
    if node.kind not in OPERANDS or is_transposed or node["groups"] not in (None, 1):
        return False
    weight = graph.weights.get(node[OPERANDS[node.kind][1]].name)
    if weight is None or weight.dtype != torch.float32 or not weight.numel():
        return False
    return weight.dim() == 2 or node.kind in operators.CONVOLUTIONS


def _energy(tensor: torch.Tensor, axis: int, each_row_alike: bool = False) -> torch.Tensor:
    """The mean square of each channel, as a share of all of them."""
    rows = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
    squares = rows[:: len(rows) // _MOST_ROWS + 1].square()
    if each_row_alike:
        squares = squares / squares.sum(1, keepdim=True)
    energy = squares.nan_to_num(0, 0, 0).sum(0)
    return (energy / energy.sum()).nan_to_num(0)


def _relative(energy: torch.Tensor) -> torch.Tensor:
    usual = energy.median().clamp(min=energy.mean() / 1000)
    return (energy / usual).clamp(min=_FLOOR)
