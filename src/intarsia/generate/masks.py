"""Reading a window, and a bias by distance, from the mask that a model makes for a whole text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from intarsia.errors import CaptureError
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, leaves
from intarsia.graph.spelled_attention import Change

# A score under this stands for minus infinity.
_HIDING = -9999
_LEAST_PROBED, _MOST_PROBED, _PAST_A_WINDOW = 512, 16_500, 8


@dataclass(frozen=True, eq=False)
class Reach:
    """A token sees the last `window` tokens, or with 0 all. `bias` is added by [head, distance]."""

    window: int = 0
    bias: Tensor | None = None


class Masks:
    """Of a graph over one whole text, whose length is the symbol `tokens`. Layers often share a mask."""

    def __init__(self, graph: Graph, positions: str, most_tokens: int | None) -> None:
        self._graph, self._positions, self._most_tokens = graph, positions, most_tokens or math.inf
        self._known: dict[object, Reach] = {}

    def hides_nothing(self, changes: Sequence[Change]) -> bool:
        added = self._added(changes, self._graph.typical_sizes["tokens"])
        return bool((added if added.dtype == torch.bool else added == 0).all())

    def reach(self, changes: Sequence[Change], heads: int) -> Reach:
        """Raises `CaptureError` unless the mask is causal, and depends only on the distance of two tokens."""
        if (key := (*changes, heads)) not in self._known:
            self._known[key] = self._find_reach(changes, heads)
        return self._known[key]

    def _find_reach(self, changes: Sequence[Change], heads: int) -> Reach:
        length = self._length_to_probe(changes)
        added = self._added(changes, length)
        added = added.expand(*added.shape[:-2], length, length).reshape(-1, length, length)
        seen = added if added.dtype == torch.bool else added > _HIDING
        window = int(seen[0, -1].sum())
        if not window or not (seen == torch.ones_like(seen[0]).tril_().triu_(1 - window)).all():
            raise CaptureError("its mask is neither causal nor a sliding window")
        reach = Reach(window if window < length else 0)
        if added.dtype == torch.bool or not added.masked_fill(~seen, 0).any():
            return reach
        bias = added[:, -1, -window:].flip(-1)
        by_distance = all((added.diagonal(-d, 1, 2) == bias[:, d, None]).all() for d in range(window))
        settles = (
            reach.window or length == self._most_tokens or (bias[:, length // 2 :] == bias[:, -1:]).all()
        )
        if not (by_distance and settles):
            raise CaptureError("what it adds to its attention scores is no table by distance")
        return replace(reach, bias=bias.expand(heads, -1).contiguous())

    def _length_to_probe(self, changes: Sequence[Change]) -> int:
        """Past any number in the making of the mask, since that may be its window."""
        graph = self._graph
        nodes = graph.ancestors([change.operand.name for change in changes if change.operand])
        numbers = [abs(item) for node in nodes for item in leaves(node.arguments) if type(item) is int]
        numbers += [size - 1 for table in graph.region(nodes).weights.values() for size in table.shape]
        window = max((number for number in numbers if number < min(self._most_tokens, 2**31)), default=0)
        if window > _MOST_PROBED:
            raise CaptureError(f"its mask may have a window of {window:,} tokens, which is too wide to check")
        return int(min(max(window + _PAST_A_WINDOW, _LEAST_PROBED), self._most_tokens))

    def _added(self, changes: Sequence[Change], length: int) -> Tensor:
        """What the changes make of scores of zero. A lone mask of bool stays that, to save memory."""
        graph, names = self._graph, tuple(change.operand.name for change in changes if change.operand)
        region = replace(graph.region(graph.ancestors(names)), outputs=names)
        if not set(region.inputs) <= {self._positions} or not graph.types.keys() >= set(names):
            raise CaptureError("its mask depends on more than the places of its tokens")
        inputs = [torch.arange(length, device="cpu")[None] for _ in region.inputs]
        sizes = graph.typical_sizes | {"tokens": length}
        operands = dict(zip(names, Interpreter(region)(inputs, sizes, graph.weights), strict=True))
        added = torch.zeros((), dtype=torch.float32, device="cpu")
        for kind, ref, number, _ in changes:
            if ref is None:
                added = added * number
            elif kind == "add":
                added = added + number * operands[ref.name]
            elif kind == "keep" and len(changes) == 1 and number < _HIDING:
                return operands[ref.name]
            else:
                added = torch.where(operands[ref.name] == (kind == "fill"), number, added)
        return added
