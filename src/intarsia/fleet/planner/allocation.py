"""How many of each template to rent in each region, as one integer program.

It works on numbers alone, after Coral (arXiv 2605.04357).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from intarsia.milp import Program, Solution
from intarsia.timing import Deadline

_GAP = 0.004
_FIRST_COLUMNS = 300
_MOST_COLUMNS = 2500


class Supply(NamedTuple):
    """An instance type in a region. Those of one `pool` are alike but for their price and stock."""

    pool: Hashable
    usd_per_hour: float
    limits: tuple[Hashable, ...] = ()


class Column(NamedTuple):
    """A replica with a node from each of `pools`. One that is running names its `supplies` instead."""

    model: int
    phase: str
    rate: float
    pools: tuple[Hashable, ...] = ()
    supplies: tuple[int, ...] = ()
    running: int = 0


@dataclass(frozen=True)
class Market:
    """A new replica also costs `startup_share` of its price.

    With `uniform`, each phase of a model gets one column.
    """

    supplies: Sequence[Supply]
    columns: Sequence[Column]
    demand: Sequence[float]
    stock: Mapping[Any, int] = field(default_factory=dict)
    startup_share: float = 0.0
    max_usd_per_hour: float | None = None
    uniform: bool = False


@dataclass(frozen=True)
class Allocation:
    """`rented` counts the new replicas' nodes.

    Nothing serves as much for under `bound`, start-up included.
    """

    counts: Mapping[int, int]
    rented: Mapping[int, int]
    served: Sequence[float]
    usd_per_hour: float
    startup_usd_per_hour: float
    bound: float

    @property
    def cost(self) -> float:
        return self.usd_per_hour + self.startup_usd_per_hour


def allocate(market: Market, seconds: float) -> Allocation:
    """The cheapest way to serve the demand, or else as many requests as can be."""
    deadline, useful = Deadline(seconds), _undominated(market)
    phases = {(market.columns[index].model, market.columns[index].phase) for index in useful}
    demand = [
        rate if (model, "both") in phases or {(model, "prefill"), (model, "decode")} <= phases else 0.0
        for model, rate in enumerate(market.demand)
    ]
    market = replace(market, demand=demand)
    if cheapest := _search(market, useful, False, deadline, None):
        return cheapest
    most = _search(market, useful, True, Deadline(max(deadline.left_s, seconds / 2) / 2), {})
    if most is None:
        return Allocation({}, {}, [0.0] * len(demand), 0, 0, 0)
    market = replace(market, demand=most.served)
    as_much = _search(market, useful, False, Deadline(max(deadline.left_s, seconds / 4)), most.counts)
    return as_much or replace(most, bound=0)


def _undominated(market: Market) -> list[int]:
    """Without columns that can't be rented, or that a cheaper one with endless stock is as fast as."""
    cheapest: dict[Hashable, float] = defaultdict(lambda: math.inf)
    endless: dict[Hashable, float] = defaultdict(lambda: math.inf)
    room: dict[Hashable, float] = defaultdict(float)
    for supply in market.supplies:
        room[supply.pool] += (most := min((market.stock[limit] for limit in supply.limits), default=math.inf))
        if most > 0:
            cheapest[supply.pool] = min(cheapest[supply.pool], supply.usd_per_hour)
        if most == math.inf:
            endless[supply.pool] = min(endless[supply.pool], supply.usd_per_hour)
    kept, best = [], defaultdict[object, float](lambda: math.inf)

    def rank(index: int) -> tuple[float, float]:
        column = market.columns[index]
        return -min(column.rate, market.demand[column.model]), sum(cheapest[pool] for pool in column.pools)

    for (minus_rate, usd), index in sorted((rank(index), index) for index in range(len(market.columns))):
        column = market.columns[index]
        job = column.model, column.phase
        in_stock = all(column.pools.count(pool) <= room[pool] for pool in column.pools)
        if minus_rate and (column.running or (in_stock and usd < best[job])):
            kept.append(index)
            if not column.running:
                best[job] = min(best[job], sum(endless[pool] for pool in column.pools))
    return kept


def _search(
    market: Market,
    columns: Sequence[int],
    for_most: bool,
    deadline: Deadline,
    start: Mapping[int, int] | None,
) -> Allocation | None:
    """A column can be in a better plan only if its reduced cost is less than the gap to the relaxation."""
    whole = _Model(market, columns, for_most)
    if (relaxed := whole.program.solve(relaxed=True)) is None:
        return None
    reduced = {
        index: 0 if market.columns[index].running else relaxed.reduced_costs[variable]
        for index, variable in whole.counts.items()
    }
    ranked = sorted(columns, key=reduced.__getitem__)
    best: tuple[Solution, _Model] | None = None
    bound, count = relaxed.cost, _FIRST_COLUMNS
    # One-node replicas are what a plan is rounded off with.
    small = [index for index in columns if len(market.columns[index].pools) == 1]
    for share in (0.3, 1):
        is_all = count >= len(ranked)
        model = _Model(market, sorted({*ranked[:count], *small, *(start or ())}), for_most)
        known = None
        if start is not None:
            known = {variable: start.get(index, 0) for index, variable in model.counts.items()}
        solution = model.program.solve(max(deadline.left_s, 0.2) * (1 if is_all else share), _GAP, known)
        if solution:
            left_out = math.inf if is_all else relaxed.cost + reduced[ranked[count]]
            bound = max(bound, min(solution.bound, left_out))
            if best is None or solution.cost < best[0].cost:
                best, start = (solution, model), model.read(solution, 0).counts
        if is_all or (best and best[0].cost - bound <= _GAP * abs(best[0].cost)):
            break
        gap = best[0].cost - relaxed.cost if best else math.inf
        count = min(sum(cost < gap for cost in reduced.values()), _MOST_COLUMNS)
    return best[1].read(best[0], bound) if best else None


class _Model:
    def __init__(self, market: Market, columns: Sequence[int], for_most: bool) -> None:
        self._market, self.program = market, Program()
        program, weight = self.program, 0 if for_most else 1
        self._cheapest: dict[Hashable, float] = {}
        for supply in market.supplies:
            self._cheapest[supply.pool] = min(self._cheapest.get(supply.pool, math.inf), supply.usd_per_hour)
        pools: dict[Hashable, dict[int, float]] = defaultdict(dict)
        limits: dict[Hashable, dict[int, float]] = defaultdict(dict)
        rent: dict[int, float] = {}
        supplied: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
        self.counts: dict[int, int] = {}
        for index in columns:
            column = market.columns[index]
            demand = market.demand[column.model]
            usd = sum(market.supplies[supply].usd_per_hour for supply in column.supplies)
            most = min(math.ceil(demand / column.rate), column.running or math.inf)
            cost = weight * (usd + self._startup(column))
            self.counts[index] = count = program.variable(cost, most, integer=True)
            rent[count] = usd
            for phase in ("prefill", "decode") if column.phase == "both" else (column.phase,):
                # More than the demand is no use, and saying so tightens the relaxation.
                supplied[column.model, phase][count] = min(column.rate / demand, 1) if demand else 0
            for pool, nodes in Counter(column.pools).items():
                pools[pool][count] = nodes
            taken = Counter(limit for supply in column.supplies for limit in market.supplies[supply].limits)
            for limit, nodes in taken.items():
                limits[limit][count] = nodes
        self._rented = {}
        for index, supply in enumerate(market.supplies):
            if supply.pool in pools:
                self._rented[index] = rented = program.variable(weight * supply.usd_per_hour, integer=True)
                pools[supply.pool][rented], rent[rented] = -1, supply.usd_per_hour
                for limit in supply.limits:
                    limits[limit][rented] = 1
        for terms in pools.values():
            program.require(terms, 0, 0)
        for limit, terms in limits.items():
            program.require(terms, high=market.stock[limit])
        if market.max_usd_per_hour is not None:
            program.require(rent, high=market.max_usd_per_hour)
        for model, demand in enumerate(market.demand):
            share = program.variable(-demand if for_most else 0, high=1)
            program.require({share: 1}, low=float(demand > 0 and not for_most))
            is_split = supplied[model, "prefill"] != supplied[model, "decode"]
            for phase in ("prefill", "decode") if is_split else ("decode",):
                program.require({**supplied[model, phase], share: -1}, low=0)
        if market.uniform:
            self._allow_one_column_each()

    def _allow_one_column_each(self) -> None:
        chosen: dict[object, dict[int, float]] = defaultdict(dict)
        for index, count in self.counts.items():
            column, is_used = self._market.columns[index], self.program.variable(high=1, integer=True)
            chosen[column.model, column.phase][is_used] = 1
            most = math.ceil(self._market.demand[column.model] / column.rate)
            self.program.require({count: 1, is_used: -most}, high=0)
        for terms in chosen.values():
            self.program.require(terms, high=1)

    def _startup(self, column: Column) -> float:
        return self._market.startup_share * sum(self._cheapest[pool] for pool in column.pools)

    def read(self, solution: Solution, bound: float) -> Allocation:
        market, values = self._market, np.rint(solution.values).astype(int).tolist()
        counts, rented = (
            {index: values[variable] for index, variable in variables.items() if values[variable]}
            for variables in (self.counts, self._rented)
        )
        rates: dict[tuple[int, str], float] = defaultdict(float)
        nodes = Counter(rented)
        for index, count in counts.items():
            column = market.columns[index]
            rates[column.model, column.phase] += count * column.rate
            nodes.update(column.supplies * count)
        served = []
        for model, wanted in enumerate(market.demand):
            total = rates[model, "both"] + min(rates[model, "prefill"], rates[model, "decode"])
            # HiGHS may fall short by its tolerance.
            served.append(wanted if total > wanted * (1 - 1e-5) else total)
        rent = sum(count * market.supplies[index].usd_per_hour for index, count in nodes.items())
        startup = sum(count * self._startup(market.columns[index]) for index, count in counts.items())
        return Allocation(counts, rented, served, rent, startup, bound)
