"""The schedules that are worth a look."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from intarsia.errors import CapacityError
from intarsia.pim import timing
from intarsia.pim.bounds import estimates, macs
from intarsia.pim.lowering import MOST_STEPS
from intarsia.pim.nest import Nest
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array, Schedule, Tiling, ceil_div

# Only nests of five or more long loops have more ways to be cut than this.
_MOST_CUTS = 400
# AttAcc cuts a matrix's last dimension over the four banks of a bank group.
_FIXED_COLUMN_CORES = 4


@dataclass(frozen=True)
class Drafts:
    """Many schedules. `features` has a row for each, and the bounds are in nanoseconds."""

    tilings: Sequence[Tiling]
    bound: Array
    computing_bound: Array
    features: Array

    def schedule(self, number: int) -> Schedule:
        for tiling in self.tilings:
            if number < tiling.groups.shape[1]:
                return tiling.schedule(number)
            number -= tiling.groups.shape[1]
        raise IndexError(number)


def all_drafts(nest: Nest, target: Target, within_ns: float = math.inf, most: int | None = None) -> Drafts:
    """Those whose multiply-adds alone take at most `within_ns`; of them, the `most` with the fewest."""
    extents, rank = [nest.extents[name] for name in nest.variables], len(nest.variables)
    groups = _fixed_groups(nest, target)[:, None] if nest.local else _cuts(extents, target.system.groups)
    cores = _cuts(extents, target.group.cores)
    groups, cores = groups.repeat(cores.shape[1], axis=1), np.tile(cores, groups.shape[1])
    tilings = []
    for lane in [name for name in nest.variables if nest.extents[name] > 1] or nest.variables[:1]:
        every = Tiling(nest, target, lane, groups, cores, np.ones((rank, 1), int))
        steps = macs(every)
        macs_ns = steps * timing.issue_cycles(every) * target.dram.ns_per_cycle
        kept = np.flatnonzero((macs_ns <= within_ns) & (steps <= MOST_STEPS))
        if most:
            # With room for those that turn out wasteful.
            kept = kept[np.argsort(macs_ns[kept], kind="stable")[: 8 * most]]
        quick = _only(every, kept)
        tilings.append(_with_blocks(_only(quick, np.flatnonzero(~_is_wasteful(quick))[:most])))
    return _gathered(tilings)


def fixed_layouts(nest: Nest, target: Target) -> Drafts:
    """AttAcc's rule, with each way to block it: heads over groups, and a head's matrix over the cores."""
    *_, last = matrix = _matrix(nest)
    rows = [name for name in matrix[:-1] if name not in _heads(nest)]
    across = _FIXED_COLUMN_CORES if target.group.cores % _FIXED_COLUMN_CORES == 0 else 1
    counts = {rows[-1]: target.group.cores // across, last: across} if rows else {last: target.group.cores}
    groups, tilings = _fixed_groups(nest, target)[:, None], []
    # Without an adder tree, lanes that are summed would leave the core one by one.
    for lane in [last, *rows[-1:]] if last in nest.summed and not target.core.adder_tree else [last]:
        steps = {**nest.extents, lane: ceil_div(nest.extents[lane], target.core.lanes)}
        cores = np.array([[min(counts.get(name, 1), steps[name])] for name in nest.variables])
        tiling = Tiling(nest, target, lane, groups, cores, np.ones_like(cores))
        tilings.append(_with_blocks(_only(tiling, np.flatnonzero(macs(tiling) <= MOST_STEPS))))
    return _gathered(tilings)


def no_room_error(nest: Nest, target: Target) -> CapacityError:
    return CapacityError(
        f"No schedule of {nest} fits {target.name}: a core has {target.columns_per_core:,} columns, and may "
        f"take {MOST_STEPS:,} steps. Make the shape smaller."
    )


def _matrix(nest: Nest) -> list[str]:
    largest = max((term.banked for term in nest.terms), key=lambda access: len(access.variables))
    return list(largest.variables or nest.variables)


def _heads(nest: Nest) -> list[str]:
    """The variables that every tensor has, so that their values have no data in common."""
    accesses = (nest.output, *nest.reads)
    return [name for name in _matrix(nest)[:-1] if all(name in access.variables for access in accesses)]


def _fixed_groups(nest: Nest, target: Target) -> Array:
    """With only one head, a layout that left the other groups idle would be too easy to beat."""
    names = [name for name in _heads(nest) if nest.local or nest.extents[name] > 1]
    rows = [name for name in _matrix(nest) if name not in nest.summed and nest.extents[name] > 1]
    names = names or [max(rows or _matrix(nest), key=nest.extents.__getitem__)]
    counts, left = {}, target.system.groups
    for name in sorted(names, key=lambda name: -nest.extents[name]):
        counts[name] = _tightest(nest.extents[name], left)
        left //= counts[name]
    return np.array([counts.get(name, 1) for name in nest.variables])


def _tightest(extent: Any, parts: Any) -> Any:
    """The least number, up to `parts`, that divides `extent` into the same rounded quotient."""
    return ceil_div(extent, ceil_div(extent, parts))


def _cuts(extents: Sequence[int], units: int) -> Array:
    """Ways to cut the variables over at most so many units, with a column for each way."""
    divisors = {part for part in range(1, units + 1) if units % part == 0}
    few = range(1, min(units + 1, 8))
    counts = {*divisors, *few, *(units // part for part in few), *(2**n for n in range(units.bit_length()))}

    @functools.cache
    def ways(axis: int, left: int) -> list[tuple[int, ...]]:
        if axis == len(extents):
            return [()]
        useful = sorted({_tightest(extents[axis], count) for count in (*counts, left) if count <= left})
        cuts = [(count, *rest) for count in useful for rest in ways(axis + 1, left // count)]
        if len(cuts) > _MOST_CUTS:
            cuts.sort(key=lambda way: math.prod(map(ceil_div, extents[axis:], way)))
            # Mostly the best balanced ones, and a sample of the rest.
            cuts = cuts[: _MOST_CUTS * 3 // 4] + cuts[:: -ceil_div(len(cuts), _MOST_CUTS // 4)]
        return cuts

    return np.array(ways(0, units)).T


def _is_wasteful(tiling: Tiling) -> Array:
    """Whether half as many cores or groups would take the same steps, and so move less."""
    fewer_cores = replace(tiling, cores=ceil_div(tiling.cores, 2))
    is_wasteful = (tiling.cores > 1) & (fewer_cores.steps == tiling.steps)
    if not tiling.nest.local:
        fewer_groups = replace(tiling, groups=ceil_div(tiling.groups, 2))
        is_wasteful |= (tiling.groups > 1) & (fewer_groups.steps == tiling.steps)
    return is_wasteful.any(axis=0)


def _only(tiling: Tiling, kept: Array) -> Tiling:
    return replace(tiling, groups=tiling.groups[:, kept], cores=tiling.cores[:, kept])


def _with_blocks(tiling: Tiling) -> Tiling:
    """Each schedule once for each order in which its variables may claim the registers."""
    nest = tiling.nest
    outputs = [name for name in nest.variables if name not in nest.summed][::-1]
    unshared = [name for name in outputs if all(name not in term.held.variables for term in nest.terms)]
    batch = [name for name in outputs if name not in nest.terms[0].banked.variables]
    orders = [[*unshared, *nest.summed, *outputs], [*unshared, *outputs], [*batch, *outputs]]
    by_order = [_blocks(tiling, list(dict.fromkeys([*order, *nest.variables]))) for order in orders]
    kept = []
    for number, option in enumerate(by_order):
        differs = [(option != earlier).any(axis=0) for earlier in by_order[:number]]
        kept.append(np.flatnonzero(np.all(differs or [option[0] > 0], axis=0)))
    blocks = np.hstack([option[:, which] for option, which in zip(by_order, kept, strict=True)])
    which = np.concatenate(kept)
    return replace(tiling, groups=tiling.groups[:, which], cores=tiling.cores[:, which], blocks=blocks)


def _blocks(tiling: Tiling, order: Sequence[str]) -> Array:
    users = [tiling.nest.output, *(term.held for term in tiling.nest.terms)]
    rooms: list[Any] = [tiling.room(access) for access in users]
    blocks = np.ones_like(tiling.steps)
    for name in order:
        axis = tiling.nest.variables.index(name)
        sharing = [n for n, user in enumerate(users) if name in user.variables]
        largest = functools.reduce(np.minimum, (rooms[number] for number in sharing), tiling.steps[axis])
        blocks[axis] = _tightest(tiling.steps[axis], largest)
        for number in sharing:
            rooms[number] = rooms[number] // blocks[axis]
    return blocks


def _gathered(tilings: Sequence[Tiling]) -> Drafts:
    rows = np.vstack([estimates(tiling) for tiling in tilings])
    return Drafts(tilings, rows[:, 0], rows[:, 1], rows[:, 2:])
