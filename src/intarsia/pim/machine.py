"""The functional simulator: groups of cores that carry out commands in fp16, and know nothing of loops."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from intarsia.errors import CapacityError
from intarsia.pim.commands import WHOLE, Op
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array

Supply = Callable[[int, int, int], tuple[Array, Array]]
"""From a command's op, term and vector, to its bursts by group, and the burst that each core takes."""


class Machine:
    """Values are indexed by group, core and lane. What was never written is NaN, so that its use shows."""

    def __init__(self, target: Target, groups: int, cores: int, dtype: DTypeLike = np.float16) -> None:
        self._target, self._shape, self._dtype = target, (groups, cores, target.core.lanes), dtype
        _require(groups, target.system.groups, "groups")
        _require(cores, target.group.cores, "cores in a group")

    def run(self, commands: Array, supply: Supply, outlets: Array, relu: bool) -> dict[int, Array]:
        """The bursts of each vector that comes out. Cores with the same outlet have their results added."""
        self._admit(commands, outlets, relu)
        blank, zeros = np.full(self._shape, np.nan, self._dtype), np.zeros(self._shape, self._dtype)
        banks: dict[int, Array] = {}
        inputs: dict[int, Array] = {}
        accumulators: dict[int, Array] = {}
        results: dict[int, Array] = {}
        by_outlet = np.argsort(outlets, kind="stable")
        starts = np.flatnonzero(np.diff(outlets[by_outlet], prepend=-1))

        def collect(values: Array, count: int) -> Array:
            _require(len(starts), count, "bursts for one transfer")
            return np.add.reduceat(values[:, by_outlet], starts, axis=1)

        def take(accumulator: int) -> Array:
            sums = accumulators.pop(accumulator, zeros)
            return np.maximum(sums, 0) if relu else sums

        with np.errstate(all="ignore"):
            for op, address, register, lane, accumulator, into, term, vector, count in commands.tolist():
                match op:
                    case Op.MAC:
                        held, column = inputs.get(register, blank), banks.get(address, blank)
                        products = column * (held if lane == WHOLE else held[..., lane, None])
                        if (sums := accumulators.get(accumulator)) is None:
                            sums = accumulators[accumulator] = zeros.copy()
                        if into == WHOLE:
                            sums += products
                        else:
                            sums[..., into] += _adder_tree(products)
                    case Op.PLACE | Op.WRITE:
                        banks[address] = _delivered(*supply(op, term, vector), count)
                    case Op.LOAD:
                        inputs[register] = _delivered(*supply(op, term, vector), count)
                    case Op.STORE:
                        banks[address] = take(accumulator)
                    case Op.DRAIN:
                        results[vector] = collect(take(accumulator), count)
                    case Op.READ:
                        results[vector] = collect(banks.get(address, blank), count)
        return results

    def _admit(self, commands: Array, outlets: Array, relu: bool) -> None:
        core, group, op = self._target.core, self._target.group, commands["op"]
        macs = commands[op == Op.MAC]
        scalars = macs[macs["lane"] != WHOLE]
        _require(commands["address"].max() + 1, self._target.columns_per_core, "columns in a core's banks")
        _require(commands["register"].max() + 1, core.input_registers, "input registers")
        _require(commands["accumulator"].max() + 1, core.accumulators, "accumulators")
        _require(len(np.unique(scalars["register"] * core.lanes + scalars["lane"])), core.scalars, "scalars")
        _require((macs["into"] != WHOLE).any(), core.adder_tree, "adder trees")
        _require(relu, core.relu, "relu units")
        _require((op == Op.DRAIN).any(), core.results == "registers", "paths from accumulators to the bus")
        _require((op == Op.SOFTMAX).any(), group.softmax_per_cycle, "softmax units")
        adders = group.adds_across if core.results == "registers" else 1
        _require(np.bincount(outlets).max(), adders, "cores whose results are added on the way out")


def _require(needed: float, available: float, what: str) -> None:
    if needed > available:
        raise CapacityError(f"The program needs {needed:.0f} {what}, and the target has {available:.0f}.")


def _adder_tree(values: Array) -> Array:
    if values.dtype != np.float16:
        return values @ np.ones(values.shape[-1], values.dtype)
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


def _delivered(bursts: Array, ports: Array, count: int) -> Array:
    # This ties values to time: nothing moves that the timing model doesn't charge for.
    _require(bursts.shape[1], count, "bursts for one transfer")
    return bursts[:, ports]
