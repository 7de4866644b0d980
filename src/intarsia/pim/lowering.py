"""From a tiling to commands. Data is laid out in the order in which the loops first use it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from intarsia.errors import CapacityError
from intarsia.pim.commands import WHOLE, Op, Program, joined, table
from intarsia.pim.nest import Access
from intarsia.pim.tiling import Array, Tiling

MOST_STEPS = 2**20


def lower(tiling: Tiling) -> Program:
    nest, target = tiling.nest, tiling.target
    if (steps := len(nest.terms) * tiling.steps.astype(float).prod()) > MOST_STEPS:
        raise CapacityError(f"Each core would take {steps:,.0f} steps, and the limit is {MOST_STEPS:,}.")
    loops = _Loops(tiling)
    parts = [*loops.loads(), loops.macs(), loops.results()]
    if nest.output.tensor in nest.local:
        parts.append(loops.softmaxes())
    order = np.argsort(np.concatenate([position for position, _ in parts]), kind="stable")
    body = joined(rows for _, rows in parts).take(order)
    writes, reads = _lay_out(body, tiling)
    if len(writes) + len(reads) > target.columns_per_core:
        raise CapacityError(
            f"Each core would hold {len(writes) + len(reads):,} columns, and has {target.columns_per_core:,}."
        )
    return Program(tiling, joined([writes, body, reads]))


class _Loops:
    """Every step of one core, in order: by block, then by term, then within the block."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._nest = tiling, tiling.nest
        rank, banked = len(self._nest.variables), tiling.axes(self._nest.terms[0].banked.variables)
        # Steps that read the same column follow each other.
        inner = sorted(range(rank), key=lambda axis: axis not in banked)
        shape = (*tiling.block_counts, len(self._nest.terms), *tiling.blocks[inner])
        grid = np.indices(shape, np.int32).reshape(len(shape), -1)
        block, within = grid[:rank], grid[rank + 1 :][np.argsort(inner)]
        step = block * tiling.blocks[:, None] + within
        real = np.flatnonzero((step < tiling.steps[:, None]).all(axis=0))
        self._block, self._within, self._step = block[:, real], within[:, real], step[:, real]
        self._term = grid[rank, real]

    def macs(self) -> tuple[Array, Array]:
        """Each command comes with its position among the steps, as in `loads` and `results`."""
        rows = table(Op.MAC, len(self._term), term=self._term)
        rows["accumulator"], rows["into"] = self._slots(self._nest.output)
        for number, term in enumerate(self._nest.terms):
            in_term, (register, lane) = self._term == number, self._slots(term.held)
            np.copyto(rows["register"], register + number * self._registers_per_term, where=in_term)
            np.copyto(rows["lane"], lane, where=in_term)
            vector = self._number(self._step, self._tiling.steps, term.banked)
            np.copyto(rows["vector"], vector, where=in_term)
        return np.arange(len(rows)), rows

    def loads(self) -> Sequence[tuple[Array, Array]]:
        loads = []
        for number, term in enumerate(self._nest.terms):
            steps = np.flatnonzero(self._term == number)
            block = self._number(self._block, self._tiling.block_counts, term.held)[steps]
            changes = np.flatnonzero(np.diff(block, prepend=-1))
            register, vector, position = self._per_register(term.held, block[changes], steps[changes])
            rows = table(Op.LOAD, len(vector), term=number, vector=vector)
            rows["register"] = register + number * self._registers_per_term
            rows["count"] = self._tiling.bursts_in(term.held)
            loads.append((position, rows))
        return loads

    def results(self) -> tuple[Array, Array]:
        block = self._number(self._block, self._tiling.block_counts, self._nest.output)
        ends = np.flatnonzero(np.diff(block, append=-1))
        accumulator, vector, position = self._per_register(self._nest.output, block[ends], ends)
        op = Op.STORE if self._tiling.target.core.results == "banks" else Op.DRAIN
        count = self._tiling.bursts_out
        return position, table(op, len(vector), accumulator=accumulator, vector=vector, count=count)

    def softmaxes(self) -> tuple[Array, Array]:
        """One for each block of queries, as soon as all of its scores are out."""
        tiling, (*queries, tokens) = self._tiling, self._nest.output.variables
        ends = np.flatnonzero(np.diff(self._block[tiling.axes(queries)], append=-1).any(axis=0))
        steps = tiling.product(tiling.blocks, queries) * tiling.product(tiling.steps, [tokens])
        scores = steps * tiling.product(tiling.widths * tiling.cores, self._nest.output.variables)
        return ends, table(Op.SOFTMAX, len(ends), count=scores)

    @cached_property
    def _registers_per_term(self) -> int:
        return self._tiling.target.core.input_registers // len(self._nest.terms)

    def _number(self, coordinates: Array, sizes: Array, access: Access) -> Array:
        number = np.zeros(len(self._term), np.int64)
        for axis in self._tiling.axes(access.variables):
            number = number * sizes[axis] + coordinates[axis]
        return number

    def _slots(self, access: Access) -> tuple[Array, Array | int]:
        slot = self._number(self._within, self._tiling.blocks, access)
        lanes = self._tiling.target.core.lanes
        return divmod(slot, lanes) if self._tiling.is_packed(access) else (slot, WHOLE)

    def _per_register(self, access: Access, blocks: Array, positions: Array) -> tuple[Array, Array, Array]:
        count = int(self._tiling.registers(access))
        register = np.tile(np.arange(count), len(blocks))
        return register, blocks.repeat(count) * count + register, positions.repeat(count)


def _lay_out(body: Array, tiling: Tiling) -> tuple[Array, Array]:
    """Give addresses to the commands in `body`, and return the host's writes before it and reads after it."""
    terms = tiling.nest.terms
    touching = np.flatnonzero((body["op"] == Op.MAC) | (body["op"] == Op.STORE))
    owner = np.where(body["op"][touching] == Op.MAC, body["term"][touching], len(terms))
    column_ids = body["vector"][touching] * (len(terms) + 1) + owner
    _, first, which = np.unique(column_ids, return_index=True, return_inverse=True)
    by_first_use = np.argsort(first)
    body["address"][touching] = np.argsort(by_first_use)[which]
    columns = body[touching[first[by_first_use]]]
    writes, reads = columns[columns["op"] == Op.MAC], columns[columns["op"] == Op.STORE]
    ops = [Op.PLACE if term.banked.tensor in tiling.nest.resident else Op.WRITE for term in terms]
    writes["op"], reads["op"] = np.take(ops, writes["term"]), Op.READ
    writes["count"] = np.take([tiling.bursts_in(term.banked) for term in terms], writes["term"])
    return writes[np.argsort(writes["op"], kind="stable")], reads
