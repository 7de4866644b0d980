"""The commands that a group receives. All groups receive the same ones, each with its own data."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from intarsia.pim.tiling import Array, Tiling


class Op(enum.IntEnum):
    PLACE = 0  # From the host to a column of the banks, once, before any run.
    WRITE = 1  # The same, in each run.
    LOAD = 2  # To an input register.
    MAC = 3  # Adds a column times an input register to an accumulator.
    STORE = 4  # From an accumulator, which is cleared, to a column.
    DRAIN = 5  # From an accumulator, which is cleared, out of the core.
    READ = 6  # From a column to the host.
    SOFTMAX = 7  # Over the scores in the group's buffer.


WHOLE = -1
"""In the place of a lane: all of them."""

_FIELDS = ("op", "address", "register", "lane", "accumulator", "into", "term", "vector", "count")
COMMAND = np.dtype([(name, np.int64) for name in _FIELDS])
"""A MAC multiplies by one `lane` of the register, and its adder tree sums `into` one lane of the accumulator.

A transfer moves `count` bursts, which are the cores' copies of one `vector` of a `term`'s operand or of the
output. A softmax covers `count` values.
"""


def table(op: Op, length: int, **fields: Array | int) -> Array:
    rows = np.zeros(length, COMMAND)
    rows["op"] = op
    for name, values in fields.items():
        rows[name] = values
    return rows


def joined(tables: Iterable[Array]) -> Array:
    # NumPy would copy the fields one at a time.
    return np.concatenate([rows.view(np.int64) for rows in tables]).view(COMMAND)


@dataclass(frozen=True, eq=False)
class Program:
    tiling: Tiling
    commands: Array

    def counts(self) -> dict[str, int]:
        by_op = np.bincount(self.commands["op"], minlength=len(Op))
        return {op.name: int(by_op[op]) for op in Op if by_op[op]}

    def trace(self) -> Iterator[str]:
        """A line for each command."""
        nest, target = self.tiling.nest, self.tiling.target
        yield f"# {nest}"
        yield f"# To each of {self.tiling.groups.prod()} groups, for {self.tiling.cores.prod()} of its cores"
        relu = " relu" if nest.relu else ""
        for op, address, register, lane, accumulator, into, term, vector, count in self.commands.tolist():
            column = "row={} col={}".format(*divmod(address, target.dram.columns))
            held, sums = _operand("in", register, lane), _operand("acc", accumulator, into)
            result = f"{nest.output.tensor}#{vector} bursts={count}"
            match op:
                case Op.PLACE | Op.WRITE:
                    operands = f"{column} {nest.terms[term].banked.tensor}#{vector} bursts={count}"
                case Op.LOAD:
                    operands = f"in{register} {nest.terms[term].held.tensor}#{vector} bursts={count}"
                case Op.MAC:
                    operands = f"{sums} {column} {held}"
                case Op.STORE:
                    operands = f"{column} acc{accumulator}{relu}"
                case Op.DRAIN:
                    operands = f"acc{accumulator} {result}{relu}"
                case Op.READ:
                    operands = f"{column} {result}"
                case _:
                    operands = f"values={count}"
            yield f"{Op(op).name} {operands}"


def _operand(kind: str, number: int, lane: int) -> str:
    return f"{kind}{number}" if lane == WHOLE else f"{kind}{number}.{lane}"
