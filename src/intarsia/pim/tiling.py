"""A schedule, and the tiles that follow from it.

Each variable is cut over groups, then over cores. A core takes its tile in steps, and its steps in blocks
that fit its registers. One variable also runs along the lanes, so each of its steps covers several values.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from intarsia.pim.nest import Access, Nest
from intarsia.pim.target import Target

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Schedule:
    """Each sequence has a number for each of the nest's variables."""

    lane: str
    groups: Sequence[int]
    cores: Sequence[int]
    blocks: Sequence[int]


def ceil_div(total: Any, parts: Any) -> Any:
    return -(-total // parts)


@dataclass(frozen=True, eq=False)
class Tiling:
    """The arrays' first axis is the variables. With a second one, it stands for many schedules at once."""

    nest: Nest
    target: Target
    lane: str
    groups: Array
    cores: Array
    blocks: Array

    @classmethod
    def of(cls, nest: Nest, target: Target, schedule: Schedule) -> "Tiling":
        numbers = map(np.array, (schedule.groups, schedule.cores, schedule.blocks))
        return cls(nest, target, schedule.lane, *numbers)

    def schedule(self, number: int) -> Schedule:
        numbers = (self.groups, self.cores, self.blocks)
        return Schedule(self.lane, *(tuple(map(int, array[:, number])) for array in numbers))

    @cached_property
    def widths(self) -> Array:
        lanes = self.target.core.lanes
        return self._column([lanes if name == self.lane else 1 for name in self.nest.variables])

    @cached_property
    def steps(self) -> Array:
        """Tiles are padded to one size, so that one command can drive all cores."""
        extents = self._column([self.nest.extents[name] for name in self.nest.variables])
        # Floats divide several times faster than integers, and are exact at these sizes.
        return np.ceil(extents / (self.groups * self.cores * self.widths)).astype(int)

    @cached_property
    def block_counts(self) -> Array:
        return ceil_div(self.steps, self.blocks)

    def axes(self, variables: Collection[str]) -> list[int]:
        return [axis for axis, name in enumerate(self.nest.variables) if name in variables]

    def product(self, numbers: Array, variables: Collection[str]) -> Any:
        return numbers[self.axes(variables)].prod(axis=0)

    def is_packed(self, access: Access) -> bool:
        """Whether each of its steps takes one lane of a register, rather than a whole one."""
        if access is self.nest.output:
            return self.lane in self.nest.summed and self.target.core.adder_tree
        return self.lane not in access.variables

    def room(self, access: Access) -> int:
        """How many of its steps fit in the registers. Terms share them equally."""
        core, terms = self.target.core, len(self.nest.terms)
        if access is self.nest.output:
            return core.accumulators * (core.lanes if self.is_packed(access) else 1)
        registers = core.input_registers // terms
        return min(core.scalars // terms, registers * core.lanes) if self.is_packed(access) else registers

    def registers(self, access: Access) -> Any:
        """Those that one of its blocks takes."""
        slots = self.product(self.blocks, access.variables)
        return ceil_div(slots, self.target.core.lanes) if self.is_packed(access) else slots

    def bursts_in(self, access: Access) -> Any:
        """To give each core one vector of it. Cores that want the same one share a broadcast."""
        distinct = access.variables if self.target.group.broadcast else self.nest.variables
        return self.product(self.cores, distinct)

    @property
    def adds_across(self) -> int:
        return self.target.group.adds_across if self.target.core.results == "registers" else 1

    @property
    def bursts_out(self) -> Any:
        """To take one vector of results from each core."""
        partial_sums = ceil_div(self.product(self.cores, self.nest.summed), self.adds_across)
        return self.product(self.cores, self.nest.output.variables) * partial_sums

    def _column(self, values: list[int]) -> Array:
        return np.array(values).reshape(-1, *[1] * (self.groups.ndim - 1))
