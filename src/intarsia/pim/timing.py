"""The time of a program's commands, from the DRAM's parameters.

A group issues its commands in order, with three overlaps. Transfers to and from registers go on while the
banks change rows, a second input buffer fills while the first is used, and the softmax has a unit of its own.
"""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from intarsia.pim.commands import Op, Program
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array, Tiling, ceil_div


@dataclass(frozen=True)
class Time:
    """In nanoseconds. `placing` is spent once, on the resident tensors, and is no part of the total."""

    rearranging_in: float
    computing: float
    rearranging_out: float
    placing: float

    @property
    def total(self) -> float:
        return self.rearranging_in + self.computing + self.rearranging_out

    @staticmethod
    def sum(times: Iterable["Time"]) -> "Time":
        return Time(*map(sum, zip(*map(astuple, times), strict=True)))


def time_of(program: Program) -> Time:
    tiling, commands = program.tiling, program.commands
    nest, target, op = tiling.nest, tiling.target, commands["op"]
    in_banks, transfers, exposed = _core_cycles(program)
    is_held_locally = np.array([term.held.tensor in nest.local for term in nest.terms])[commands["term"]]
    is_local = ((op == Op.LOAD) & is_held_locally) | ((op == Op.DRAIN) & (nest.output.tensor in nest.local))

    def rearranging(of_banks: Op, of_registers: Op | None, tensors: Iterable[str], latency: int) -> float:
        columns, registers = commands[op == of_banks], (op == of_registers) & ~is_local
        if not (bursts := columns["count"].sum() + commands["count"][registers].sum()):
            return 0
        cycles = _column_cycles(columns, tiling) + latency
        busy, waited = cycles + transfers[registers].sum(), cycles + exposed[registers].sum()
        return float(host_ns(tiling, bursts, busy, waited, nest.elements(tensors)))

    return Time(
        rearranging(Op.WRITE, Op.LOAD, nest.sent, target.dram.write_latency),
        float(in_banks + exposed[is_local].sum() + _softmax_wait(program, in_banks))
        * target.dram.ns_per_cycle,
        rearranging(Op.READ, Op.DRAIN, [nest.output.tensor], target.dram.read_latency),
        rearranging(Op.PLACE, None, nest.resident, target.dram.write_latency),
    )


def host_ns(tiling: Tiling, bursts: Any, busy: Any, waited: Any, elements: int) -> Any:
    """The faster way to move `bursts` to or from each group, whose bus they keep `busy` for so many cycles.

    A plain copy serves one group after another. A staged one passes the tensors' `elements` through on-chip
    memory, a round at a time, and then serves all groups at once.
    """
    system, dram, groups = tiling.target.system, tiling.target.dram, tiling.groups.prod(axis=0)
    nbytes = groups * dram.burst_bytes * (1.0 * bursts)
    streaming = nbytes / system.host_gb_per_s
    plain = np.maximum((waited + (groups - 1) * busy) * dram.ns_per_cycle, streaming)
    if not system.staging_kib:
        return plain
    rounds = np.ceil(nbytes / (1024 * system.staging_kib))
    staging = elements * dram.burst_bytes / tiling.target.core.lanes / system.host_gb_per_s
    staged = staging + rounds * system.staging_ns + np.maximum(waited * dram.ns_per_cycle, streaming)
    return np.minimum(plain, staged)


def issue_cycles(tiling: Tiling) -> Any:
    """For one command in all the cores: a broadcast, or one for each core if that is faster."""
    dram, group = tiling.target.dram, tiling.target.group
    singly = np.maximum(ceil_div(tiling.cores.prod(axis=0), group.buses) * dram.t_ccd_short, dram.t_ccd_long)
    return np.minimum(singly, dram.t_ccd_all_banks) if group.broadcast else singly


def bus_cycles(bursts: Any, target: Target) -> Any:
    return ceil_div(bursts, target.group.buses) * target.dram.burst


def _core_cycles(program: Program) -> tuple[float, Array, Array]:
    """The banks' cycles; each command's cycles on the bus; and those of them that no change of row hides."""
    commands, target = program.commands, program.tiling.target
    op, dram, issue = commands["op"], target.dram, issue_cycles(program.tiling)
    is_in_bank = (op == Op.MAC) | (op == Op.STORE)
    row, is_store = commands["address"][is_in_bank] // dram.columns, op[is_in_bank] == Op.STORE

    written = dram.write_latency + dram.burst
    turning = np.where(is_store & ~np.append(is_store[1:], True), max(written + dram.t_wtr - issue, 0), 0)
    ends = np.flatnonzero(np.diff(row, append=-1))
    turning[ends] = 0
    open_for = np.diff(np.cumsum(issue + turning)[ends], prepend=0)
    # The last command of a row is followed by its precharge, rather than by another.
    closing = np.maximum(np.where(is_store[ends], written + dram.t_wr, dram.t_rtp) - issue, 0)
    changing = np.maximum(closing + dram.t_rp + dram.t_rcd, dram.t_rc - open_for)

    transfers = np.where((op == Op.LOAD) | (op == Op.DRAIN), bus_cycles(commands["count"], target), 0)
    gap = np.cumsum(is_in_bank)
    exposed = transfers.astype(float)
    if target.core.double_buffered:
        is_load = op == Op.LOAD
        loading = np.unique(gap[is_load])
        computing = np.diff(loading, prepend=0) * issue
        exposed[is_load] = _beyond(transfers[is_load], gap[is_load], loading, computing)
    return float(open_for.sum() + changing.sum()), transfers, _beyond(exposed, gap, ends + 1, changing)


def _beyond(cycles: Array, gap: Array, gaps: Array, free: Array) -> Array:
    """What is left of each transfer, if those in each of `gaps` between bank commands have `free` cycles."""
    wanted = np.bincount(gap, cycles, gaps.max() + 1)
    left = np.ones(len(wanted))
    left[gaps] = np.maximum(1 - free / np.maximum(wanted[gaps], 1e-9), 0)
    return cycles * left[gap]


def _softmax_wait(program: Program, in_banks: float) -> float:
    """How long the softmax unit works on after the banks are done."""
    op = program.commands["op"]
    if not len(places := np.flatnonzero(op == Op.SOFTMAX)):
        return 0
    cycles = ceil_div(program.commands["count"][places], program.tiling.target.group.softmax_per_cycle)
    done = np.cumsum(op == Op.MAC)
    return float((cycles[::-1].cumsum()[::-1] - in_banks * (1 - done[places] / done[-1])).max())


def _column_cycles(columns: Array, tiling: Tiling) -> float:
    """The host's reads or writes of the banks, at the pace of the bus, the activations or one bank."""
    if not len(columns):
        return 0
    target, dram = tiling.target, tiling.target.dram
    row = columns["address"] // dram.columns
    starts = np.flatnonzero(np.diff(row, prepend=-1))
    activations = np.maximum.reduceat(columns["count"], starts).sum()
    recovery = dram.t_rtp if columns["op"][0] == Op.READ else dram.write_latency + dram.burst + dram.t_wr
    in_one_bank = (np.diff(starts, append=len(row)) - 1) * dram.t_ccd_long + recovery + dram.t_rp + dram.t_rcd
    return max(
        dram.t_rcd + bus_cycles(columns["count"], target).sum(),
        activations * dram.t_faw / 4 / target.group.buses,
        np.maximum(in_one_bank, dram.t_rc).sum(),
    )
