"""The best uneven pipeline over a set of nodes, exactly, by dynamic programming."""

import functools
import itertools
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import InputError, suggest

# Each pair of a set of nodes and one of its subsets is visited, for each split of the layers.
_MOST_WORK = 2e10
Counts = tuple[int, ...]
Array = NDArray[np.float64]


class Assignment(NamedTuple):
    """Each of its nodes holds the same layers, and takes a share of the requests."""

    layers: int
    nodes: tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    """If the nodes can't hold the model, the rate is 0 and there are no stages."""

    rate: float
    stages: list[Assignment]


def best_layout(layers: int, nodes: Iterable[Hashable], rates: Mapping[Any, Any]) -> Layout:
    """Give the layers to stages, and the nodes to those, so that the slowest stage is as fast as can be.

    Args:
        layers: How many the model has.
        nodes: A type for each node. Some may be left out.
        rates: `rates[type][layers_held]` is one node's throughput. A count that is missing doesn't fit.
    """
    return layout_with(layers, nodes, rates, stages=None)


def layout_with(
    layers: int, nodes: Iterable[Hashable], rates: Mapping[Any, Any], stages: int | None
) -> Layout:
    """With so many stages, if that is given."""
    if isinstance(layers, bool) or not isinstance(layers, numbers.Integral) or not 0 < int(layers) <= 4096:
        raise InputError(f"layers must be a whole number from 1 to 4096, not {layers!r}.")
    if isinstance(nodes, str | Mapping) or not isinstance(nodes, Iterable) or not isinstance(rates, Mapping):
        raise InputError("nodes must list a type for each node, and rates must be a dict by type.")
    stock = Counter(nodes)
    if not stock:
        return Layout(0.0, [])
    by_kind = {kind: _rates_of(kind, rates, layers) for kind in stock}
    table = np.array(list(by_kind.values()))
    table = table[:, : max(table.any(axis=0).nonzero()[0].max(initial=0), 1) + 1]
    if math.prod((n + 1) * (n + 2) // 2 for n in stock.values()) * layers * table.shape[1] > _MOST_WORK:
        raise InputError(
            f"{stock.total()} nodes of {len(stock)} types are too many to lay out exactly. Use fewer."
        )
    search = _Search(int(layers), table)
    counts, left, assignments = tuple(stock.values()), int(layers), []
    if not (rate := float(search.best(counts, stages)[left])):
        return Layout(0.0, [])
    while left:
        group, held = search.last_stage(counts, stages, left)
        members = [kind for kind, count in zip(stock, group, strict=True) for _ in range(count)]
        assignments.append(Assignment(held, tuple(kind for kind in members if by_kind[kind][held] > 0)))
        counts, left = _without(counts, group), left - held
        stages = stages and stages - 1
    return Layout(rate, assignments)


class _Search:
    def __init__(self, layers: int, table: Array) -> None:
        self._layers, self._table = layers, table
        self.best = functools.cache(self._best)

    def _best(self, counts: Counts, stages: int | None) -> Array:
        """The highest rate at which these nodes carry each number of layers. No layers set no limit."""
        best = np.zeros(self._layers + 1)
        if any(counts) and stages != 0:
            _, rests, group_rates = self._choices(counts, stages)
            for held in range(1, group_rates.shape[1]):
                with_stage = np.minimum(rests[:, :-held], group_rates[:, held, None]).max(axis=0)
                np.maximum(best[held:], with_stage, out=best[held:])
        best[0] = 0 if stages else math.inf
        return best

    def last_stage(self, counts: Counts, stages: int | None, layers: int) -> tuple[Counts, int]:
        """Among equals, the one with the fewest nodes and then the most layers."""
        groups, rests, group_rates = self._choices(counts, stages)
        held = np.arange(min(group_rates.shape[1] - 1, layers), 0, -1)
        rates = np.minimum(rests[:, layers - held], group_rates[:, held])
        group, column = np.unravel_index(rates.argmax(), rates.shape)
        return groups[group], int(held[column])

    def _choices(self, counts: Counts, stages: int | None) -> tuple[list[Counts], Array, Array]:
        """Each group that could be a stage, the best of the other nodes, and the group's own rates."""
        groups = sorted(itertools.product(*(range(count + 1) for count in counts)), key=sum)[1:]
        # The smallest sets come first, which keeps the recursion shallow.
        rests = [self.best(_without(counts, group), stages and stages - 1) for group in reversed(groups)]
        return groups, np.array(rests[::-1]), np.array(groups) @ self._table


def _without(counts: Counts, group: Counts) -> Counts:
    return tuple(count - taken for count, taken in zip(counts, group, strict=True))


def _rates_of(kind: Hashable, rates: Mapping[Any, Any], layers: int) -> Array:
    if kind not in rates:
        raise InputError(
            f"rates has nothing for the node type {kind!r}. {suggest(str(kind), map(str, rates))}"
        )
    given, row = rates[kind], np.zeros(layers + 1)
    try:
        # JSON makes text of the keys.
        for held, rate in given.items() if isinstance(given, Mapping) else enumerate(given):
            if not 0 <= (rate or 0) < math.inf or int(held) < 0:
                raise ValueError
            if 0 < int(held) <= layers:
                row[int(held)] = rate or 0
    except (TypeError, ValueError):
        raise InputError(
            f"rates[{kind!r}] must map counts of layers to finite rates of at least 0."
        ) from None
    return row


def best_rates(layers: int, stages: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """The rate that `layout_with` finds once the stages' nodes are fixed, for many pipelines at once.

    The last axis of each stage gives its rates with 1, 2, ... layers, and must never rise. Each stage takes
    one layer, and every other layer then goes to the stage that stays fastest with it.
    """
    slowest_first = np.minimum.reduce([rates[..., 0] for rates in stages])
    others, wanted = np.concatenate([rates[..., 1:] for rates in stages], axis=-1), layers - len(stages)
    if not 0 < wanted <= others.shape[-1]:
        return slowest_first * (wanted == 0)
    return np.minimum(slowest_first, np.partition(others, -wanted, axis=-1)[..., -wanted])
