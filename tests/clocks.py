"""Clocks for the races of `optimize`, so that a test gets its plan whatever the machine does."""

import functools
from unittest import mock

from intarsia.placement.contest.contender import ORIGINAL
from intarsia.placement.pieces.segments import is_heavy
from intarsia.runtime.executable import Executable
from intarsia.timing import Clock

PRECISION_MS = {"fp32": 8, "int16": 4, "int16-winograd": 3, "int8": 2, "int8-attention": 1.8}
SLOW_MS = 1e9


def coarser_is_faster(node, choice):
    return PRECISION_MS.get(choice.precision, 5) if is_heavy(node) else 0


class Priced(Clock):
    """A call takes the sum of `node_ms(node, choice)` over the nodes that it runs."""

    def __init__(self, node_ms=coarser_is_faster, original_ms=SLOW_MS):
        self.name = f"{node_ms.__qualname__}, {original_ms}"
        self._node_ms, self._original_ms = node_ms, original_ms
        self._price = functools.lru_cache(64)(self._run_and_price)

    def turn_ms(self, contender, call, seconds):
        if contender == ORIGINAL:
            return self._original_ms
        # What runs no graph, such as a race between tiles, is timed as usual.
        return self._price(call) or super().turn_ms(contender, call, seconds)

    def parts_ms(self, call):
        executable = call.func.__self__
        pairs = zip(executable._graph.nodes, executable.cover, strict=True)
        return {node.name: self._node_ms(node, choice) for node, choice in pairs}

    def _run_and_price(self, call):
        prices, run = [], Executable.__call__

        def priced(executable, inputs, sizes):
            prices.append(0.01 + sum(map(self._node_ms, executable._graph.nodes, executable.cover)))
            return run(executable, inputs, sizes)

        with mock.patch.object(Executable, "__call__", priced):
            call()
        return sum(prices)


class Preferring(Clock):
    """The contender of this name wins if it passes."""

    def __init__(self, winner):
        self.name = winner

    def turn_ms(self, contender, call, seconds):
        return {ORIGINAL: SLOW_MS, self.name: 1.0}.get(contender, 100.0)
