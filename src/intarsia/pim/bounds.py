"""Lower bounds on the times of many schedules at once, from counts alone, without lowering any."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.pim import timing
from intarsia.pim.nest import ONE, Access
from intarsia.pim.tiling import Array, Tiling

FEATURES = 16


@dataclass
class _Traffic:
    """One way between the host and a group, by schedule. All but `bursts` are cycles on the bus."""

    bursts: Any = 0
    banks: Any = 0
    registers: Any = 0
    hidden: Any = 0

    def ns(self, tiling: Tiling, latency: int, elements: int) -> Any:
        dram = tiling.target.dram
        columns = np.where(self.banks, np.maximum(self.banks + dram.t_rcd, dram.t_rc), 0)
        busy = columns + self.registers + latency
        moving = timing.host_ns(tiling, self.bursts, busy, busy - self.hidden, elements)
        return np.where(self.bursts, moving, 0)


def macs(tiling: Tiling) -> Array:
    return len(tiling.nest.terms) * tiling.steps.astype(float).prod(axis=0)


def estimates(tiling: Tiling) -> Array:
    """By schedule: bounds on its whole time and on its computing, and then the predictor's features."""
    nest, target, dram = tiling.nest, tiling.target, tiling.target.dram
    zero, issue = np.zeros(tiling.steps.shape[1]), timing.issue_cycles(tiling)
    output_blocks = tiling.product(tiling.block_counts, nest.output.variables)
    results = output_blocks * tiling.registers(nest.output)
    stores = results * (target.core.results == "banks")
    issuing = (macs(tiling) + stores) * issue

    entering, leaving, staying = _Traffic(), _Traffic(), _Traffic()
    columns, first_loads, reloads = stores + zero, zero, zero
    for term in nest.terms:
        vectors, bursts = tiling.product(tiling.steps, term.banked.variables), tiling.bursts_in(term.banked)
        columns = columns + vectors
        if term.banked.tensor not in nest.resident:
            entering.bursts += vectors * bursts
            entering.banks += vectors * timing.bus_cycles(bursts, target)
        way = staying if term.held.tensor in nest.local else entering
        loads, bursts = _reloads(tiling, term.held), tiling.bursts_in(term.held)
        each = tiling.registers(term.held) * timing.bus_cycles(bursts, target)
        way.bursts += loads * tiling.registers(term.held) * bursts
        way.registers += loads * each
        # Only the very first load has no work to hide behind.
        hideable = loads * each - each * (term is nest.terms[0])
        way.hidden += np.minimum(hideable, issuing) * target.core.double_buffered
        first_loads, reloads = first_loads + loads * each - hideable, reloads + loads * (term.held != ONE)
    way = staying if nest.output.tensor in nest.local else leaving
    way.bursts += results * tiling.bursts_out
    cycles = results * timing.bus_cycles(tiling.bursts_out, target)
    if target.core.results == "banks":
        way.banks += cycles
    else:
        way.registers += cycles

    rows = np.ceil(columns / dram.columns)
    changing = rows * (dram.t_rp + dram.t_rcd + np.maximum(min(dram.t_rtp, dram.t_wr) - issue, 0))
    local = staying.registers - staying.hidden
    remote = entering.registers - entering.hidden + leaving.registers
    entering_ns = entering.ns(tiling, dram.write_latency, nest.elements(nest.sent))
    leaving_ns = leaving.ns(tiling, dram.read_latency, nest.elements([nest.output.tensor]))
    ns = dram.ns_per_cycle
    # Changes of row and transfers to registers may hide each other, so only the longer of the two counts.
    computing = (issuing + np.maximum(changing, local)) * ns
    unhidden = np.maximum(changing - (local + remote - first_loads), 0)
    bound = (issuing + local + unhidden) * ns + entering_ns + leaving_ns

    batch = [name for name in nest.variables if name not in nest.terms[0].banked.variables]
    passes = np.where(rows > 1, tiling.product(tiling.block_counts, batch), 1)
    # What costs time that the bound leaves out, or that it takes to be hidden.
    counts = [1, rows, rows * passes, output_blocks, output_blocks * passes, reloads, stores, results]
    overlaps = [changing - unhidden, entering.hidden + staying.hidden, rows * tiling.bursts_out, issuing]
    features = [cost / bound for cost in (*counts, *overlaps, entering.banks, cycles, local, remote)]
    fits = columns <= target.columns_per_core
    return np.stack([np.where(fits, bound, np.inf), np.where(fits, computing, np.inf), *features], axis=1)


def _reloads(tiling: Tiling, held: Access) -> Array:
    """Its registers change whenever a loop of its own moves on, or one outside such a loop."""
    count, is_outside = np.ones(tiling.steps.shape[1], int), False
    for name, blocks in reversed(list(zip(tiling.nest.variables, tiling.block_counts, strict=True))):
        is_outside = is_outside | ((blocks > 1) & (name in held.variables))
        count *= np.where(is_outside, blocks, 1)
    return count
