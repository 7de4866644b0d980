"""Integers at which kernels go wrong: the ends of each type, and where fp32 and fp64 stop counting."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from intarsia.contracts.integers import is_integer, is_narrow, may_trap, truncates
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Ref, leaves

_POWERS = (7, 8, 15, 16, 24, 31, 32, 53)
_RANDOM_BITS = (2, 6, 11, 23, 30, 62)
_PAIRS = 256
_MOST_CONSTANTS = 16


class Edges:
    """Values for those of a region's inputs that are integers, or that it turns into integers.

    If it is `thorough`, small tensors get as many rounds as it takes to meet every edge.
    """

    def __init__(self, region: Graph, inputs: Mapping[str, Tensor], thorough: bool) -> None:
        casts = [node for node in region.nodes if truncates(node, region)]
        self._inputs = {name: x for name, x in inputs.items() if casts or not x.is_floating_point()}
        # PyTorch takes a float to a type under 32 bits through int32, and defines nothing beyond that.
        targets = [region.types[node.outputs[0]].dtype for node in casts]
        is_limited = any(dtype.itemsize < 4 or not dtype.is_signed for dtype in targets)
        self._float_limit = 2.0**30 - 64 if is_limited else math.inf
        divisions = [node for node in region.nodes if may_trap(node, region)]
        self._divides = bool(divisions)
        self._divisors = {node["other"].name for node in divisions if isinstance(node["other"], Ref)}
        self._random, constants = torch.Generator().manual_seed(0), _constants(region)
        self._edges = {name: edges_of(x.dtype, constants) for name, x in self._inputs.items()}
        counts = [x.numel() for x in self._inputs.values()]
        needed = [len(self._edges[name]) / x.numel() for name, x in self._inputs.items()]
        if len(counts) > 1:
            needed.append(_PAIRS / max(counts))
        turns = math.ceil(max(needed, default=1)) if thorough else 1
        self._draws: list[Callable[[str], Tensor]] = [
            *(partial(self._uniform, bits=bits) for bits in _RANDOM_BITS),
            # Rows of one value, or of close ones, make ties and show what a comparison can't tell apart.
            *(partial(self._near_end, end=end, spread=spread) for end in (0, 1) for spread in (1, 4)),
            self._high_bit,
            *(partial(self._in_turn, turn=turn) for turn in range(turns)),
        ]

    def __len__(self) -> int:
        return len(self._draws) if self._inputs else 1

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """The smallest values come first."""
        for draw in self._draws[: len(self)]:
            drawn = {name: draw(name) for name in self._inputs}
            for name in list(drawn)[1:]:
                drawn[name] = self._partly_near(drawn[name], next(iter(drawn.values())))
            yield {name: self._as_input(name, values) for name, values in drawn.items()}

    def _below(self, limit: int, count: int) -> Tensor:
        return torch.randint(limit, (count,), generator=self._random)

    def _uniform(self, name: str, bits: int) -> Tensor:
        values = self._below(2**bits, count := self._inputs[name].numel()) * (1 - 2 * self._below(2, count))
        # A product of many even numbers is zero in any type.
        return values | 1 if bits in _RANDOM_BITS[1::2] else values

    def _near_end(self, name: str, end: int, spread: int) -> Tensor:
        return self._edges[name][end] + (1 - 2 * end) * self._below(spread, self._inputs[name].numel())

    def _high_bit(self, name: str) -> Tensor:
        """It is zero in any narrower type."""
        return torch.full((self._inputs[name].numel(),), 2 ** (4 * self._inputs[name].dtype.itemsize))

    def _in_turn(self, name: str, turn: int) -> Tensor:
        """The first input goes through its edges in order. The others draw theirs, the ends most often."""
        edges, count = self._edges[name], self._inputs[name].numel()
        if name == next(iter(self._inputs)):
            return edges[(torch.arange(count) + turn * count) % len(edges)]
        places = self._below(len(edges), count)
        return edges[torch.where(self._below(2, count) == 0, places % 5, places)]

    def _partly_near(self, values: Tensor, first: Tensor) -> Tensor:
        near = first[torch.arange(len(values)) % len(first)] + self._below(3, len(values)) - 1
        return torch.where(self._below(4, len(values)) == 0, near, values)

    def _as_input(self, name: str, values: Tensor) -> Tensor:
        like = self._inputs[name]
        if like.is_floating_point():
            fractions = (self._below(7, len(values)) - 3) / 4
            values = (values.double() + fractions).clamp(-self._float_limit, self._float_limit)
        elif like.dtype == torch.bool:
            values = values & 1
        values = values.to(like.dtype)
        if self._divides and is_integer(like.dtype) and like.dtype.is_signed:
            values = values.clamp(min=torch.iinfo(like.dtype).min + 1)
        if name in self._divisors:
            values = torch.where(values == 0, torch.ones_like(values), values)
        return values.view(like.shape).to(like.device)


def _constants(region: Graph) -> list[int]:
    """The numbers that the region computes with."""
    arguments = [node.arguments for node in region.nodes if node.kind not in operators.VIEWS]
    numbers = [item for item in leaves(arguments) if type(item) in (int, float) and math.isfinite(item)]
    for weight in region.weights.values():
        if is_integer(weight.dtype):
            numbers += weight.flatten()[:_MOST_CONSTANTS].tolist()
    return list(dict.fromkeys(map(int, numbers)))[:_MOST_CONSTANTS]


def edges_of(dtype: torch.dtype, constants: Sequence[int] = ()) -> Tensor:
    """As int64, which wraps to the dtype. The least and the greatest come first, and then -1, 0 and 1."""
    if dtype == torch.bool:
        return torch.tensor([0, 1, 1, 0, 1])
    ends = torch.iinfo(dtype if is_narrow(dtype) else torch.int64)
    centres = [ends.min + 1, ends.max - 1, *(sign * 2**power for power in _POWERS for sign in (1, -1))]
    # What is made from a constant wraps, as the constant itself does.
    made = [number * factor + step for number in constants for factor in (1, -1, 3) for step in (-1, 0, 1)]
    near = [centre + step for centre in centres for step in (-1, 0, 1)]
    values = [ends.min, ends.max, -1, 0, 1, 2, -2, *made, *(number + 2**32 for number in constants)]
    values += [value for value in near if ends.min <= value <= ends.max]
    return torch.tensor(list(dict.fromkeys((value + 2**63) % 2**64 - 2**63 for value in values)))
