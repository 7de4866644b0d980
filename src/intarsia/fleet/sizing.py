"""`intarsia fleet plan`: size for each trace's bursts, solve, set the baselines beside it, and explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from intarsia import progress
from intarsia.fleet.inputs.demand import Demand
from intarsia.fleet.inputs.stock import Stock
from intarsia.fleet.inputs.traces import Trace
from intarsia.fleet.plan import FleetPlan, Replica
from intarsia.fleet.planner.replicas import BASELINES, Outcome, Planner
from intarsia.fleet.planner.templates import MOST_STAGES
from intarsia.fleet.simulator.replay import attainment_on
from intarsia.units import format_bytes

ATTAINMENT = 0.95
_SOLVING_S = 4.0
_FIRST_SOLVING_S = 15.0
_MOST_SIZINGS = 7
_CLOSE_ENOUGH = 1.08
_BURST_S = 10


def make_plan(
    planner: Planner, current: Sequence[Replica] | None = None, baselines: bool = True
) -> FleetPlan:
    scenario, names = planner.scenario, list(planner.raters)
    outcome, headroom, attainment = _size_for_traces(planner, current)
    rates = [demand.requests_per_s * headroom[demand.name] for demand in scenario.demands]
    rivals = {name: planner.baseline(name, rates, scenario.stock, 0.7) for name in BASELINES if baselines}
    allocation = outcome.allocation
    bound = allocation.bound
    if current is not None:
        progress.say("Bounding the rent alone")
        bound = planner.cheapest(allocation.served, scenario.stock, None, _SOLVING_S / 2).allocation.bound

    def served_by(outcome: Outcome) -> dict[str, float]:
        triples = zip(scenario.demands, outcome.allocation.served, rates, strict=True)
        return {
            demand.name: demand.requests_per_s if got >= rate * (1 - 1e-9) else got / headroom[demand.name]
            for demand, got, rate in triples
        }

    demand, served = {demand.name: demand.requests_per_s for demand in scenario.demands}, served_by(outcome)
    plan = FleetPlan(
        usd_per_hour=round(allocation.usd_per_hour, 8),
        lower_bound_usd_per_hour=round(max(min(bound, allocation.usd_per_hour), 0), 8),
        gap=max(1 - allocation.bound / allocation.cost, 0) if allocation.cost else 0,
        startup_usd_per_hour=allocation.startup_usd_per_hour,
        replicas=list(outcome.replicas),
        demand=demand,
        served=served,
        missing={name: demand[name] - served[name] for name in names if served[name] < demand[name]},
        headroom=headroom,
        simulated_attainment={
            name: share * (1 - scenario.demand_for(name).refused_share) for name, share in attainment.items()
        },
        baselines={
            name: round(rival.allocation.usd_per_hour, 8) if served_by(rival) == demand else None
            for name, rival in rivals.items()
        },
        baselines_served={name: served_by(rival) for name, rival in rivals.items()},
        layouts="all" if planner.limits.mixed_nodes else "stock",
        fleet_file=str(scenario.path.absolute()),
    )
    notes = [*_shortfalls(plan, planner), *scenario.notes, *_caveats(plan, planner, current)]
    return plan.model_copy(update={"notes": notes})


def burstiness(trace: Trace) -> float:
    """How many times the mean load a request typically finds around it, at a busy moment."""
    times = trace.arrivals_s
    nearby = np.searchsorted(times, times + _BURST_S / 2) - np.searchsorted(times, times - _BURST_S / 2)
    usual = _BURST_S * trace.requests_per_s
    # A replica's rate already allows for random arrivals.
    return max(float(np.percentile(nearby, 90)) / (usual + 1.3 * usual**0.5 + 1), 1)


@dataclass
class _Sizing:
    """A search for the least headroom at which a model's trace is served in time."""

    demand: Demand
    headroom: float
    too_little: float = 0
    enough: float = math.inf

    def move(self, attained: float, granted: float, may_lower: bool) -> None:
        """`granted` is the headroom that the stock allowed."""
        if attained >= ATTAINMENT:
            self.enough = granted
        elif granted < self.headroom:
            return
        else:
            self.too_little = self.headroom
            self.enough = self.enough if self.enough > self.headroom else math.inf
        if self.enough == math.inf:
            self.headroom *= 1.4
        elif may_lower and self.enough > _CLOSE_ENOUGH * max(self.too_little, 1):
            self.headroom = math.sqrt(self.enough * max(self.too_little, self.enough / 2, 1))
        else:
            self.headroom = self.enough


class _Sized(NamedTuple):
    outcome: Outcome
    headroom: dict[str, float]
    attainment: dict[str, float]


def _size_for_traces(planner: Planner, current: Sequence[Replica] | None) -> _Sized:
    """Of the plans that it tries, the cheapest among those that leave the fewest requests late."""
    demands, stock = planner.scenario.demands, planner.scenario.stock
    wanted = [demand for demand in demands if demand.requests_per_s]
    sizings = [_Sizing(demand, burstiness(demand.trace)) for demand in wanted if demand.trace]
    seconds = _SOLVING_S if sizings or current is not None else _FIRST_SOLVING_S
    replayed: dict[object, float] = {}
    tried: list[tuple[tuple[float, float], _Sized]] = []
    planner.candidates(("both",))
    for attempt in range(2 * _MOST_SIZINGS):
        progress.say("Allocating")
        asked = dict.fromkeys(planner.raters, 1.0)
        asked |= {sizing.demand.name: sizing.headroom for sizing in sizings}
        rates = [demand.requests_per_s * asked[demand.name] for demand in demands]
        sized = _Sized(outcome := planner.cheapest(rates, stock, current, seconds), dict(asked), {})
        lacking = dict(zip(asked, np.subtract(rates, outcome.allocation.served).tolist(), strict=True))
        for sizing in sizings:
            name, mean = sizing.demand.name, sizing.demand.requests_per_s
            key = name, *((replica.identity, replica.count) for replica in outcome.of(name))
            if key not in replayed:
                replayed[key] = share = attainment_on(planner, sizing.demand, outcome.of(name))
                progress.say(f"Sized for {asked[name]:.2f} times its rate, {share:.1%} of {name} is in time")
            attained, granted = replayed[key], asked[name] - lacking[name] / mean
            sized.attainment[name] = attained
            lacking[name] = mean * (1 - attained) if attained < ATTAINMENT else 0.0
            if attained >= ATTAINMENT:
                sized.headroom[name] = granted
            sizing.move(attained, granted, may_lower=attempt < _MOST_SIZINGS - 1)
        tried.append(((round(sum(lacking.values()), 9), round(outcome.allocation.cost, 9)), sized))
        if all(sizing.headroom == asked[sizing.demand.name] for sizing in sizings):
            break
    return min(reversed(tried), key=lambda ranked: ranked[0])[1]


def _shortfalls(plan: FleetPlan, planner: Planner) -> Iterator[str]:
    for demand in planner.scenario.demands:
        if demand.name not in plan.missing:
            if (attained := plan.simulated_attainment.get(demand.name, 1)) < ATTAINMENT:
                too_long = f" {demand.refused_share:.1%} of it is too long." if demand.refused_share else ""
                yield (
                    f"Only {attained:.1%} of {demand.name}'s trace is in time, however many replicas it "
                    f"gets.{too_long}"
                )
            continue
        missing, rate = plan.missing[demand.name], demand.requests_per_s
        lack = f"{demand.name} is short of {missing:.3g} of its {rate:.3g} requests a second"
        if not planner.can_serve(demand.name):
            yield f"{lack}: {why_unservable(demand, planner)}."
            continue
        rates = [missing * plan.headroom[name] if name == demand.name else 0.0 for name in planner.raters]
        more = planner.cheapest(rates, Stock(), None, 1)
        needs = ", ".join(f"{replica.count} x {replica.describe_instances()}" for replica in more.replicas)
        limits = ["the stock"] if planner.scenario.stock.limits else []
        if planner.scenario.settings.max_usd_per_hour:
            limits.append("max_usd_per_hour")
        text = f"{lack}, because {' or '.join(limits)} is too low."
        if list(more.allocation.served) == rates:
            text += f" It needs {needs} more, at ${more.allocation.cost:.2f} an hour."
        yield text


def why_unservable(demand: Demand, planner: Planner) -> str:
    service, nodes = demand.service, planner.limits.nodes
    able = [kind for kind in planner.kinds if planner.raters[demand.name].widths(kind)]
    if not able:
        return f"no instance can run it, since {planner.raters[demand.name].refusal(planner.kinds[0])}"
    if service.shape.weight_bytes > 0.85 * nodes * max(kind.gpus * kind.gpu.memory_bytes for kind in able):
        weights = format_bytes(service.shape.weight_bytes)
        return f"its {weights} of weights don't fit on {nodes} nodes. Raise max_nodes"
    return (
        f"no layout meets {service.ttft_ms:g} ms to the first token and {service.tpot_ms:g} ms for each other"
    )


def _caveats(plan: FleetPlan, planner: Planner, current: Sequence[Replica] | None) -> Iterator[str]:
    if strays := [replica for replica in current or () if planner.scenario.offers_of(replica) is None]:
        names = ", ".join(dict.fromkeys(replica.model for replica in strays))
        yield f"Some current replicas of {names} no longer match the models or the prices, and are dropped."
    if evidence := sorted({source for replica in plan.replicas for source in replica.rests_on}):
        yield f"The rates rest on these. {'. '.join(source[0].upper() + source[1:] for source in evidence)}."
    if any(len({gpu for stage in replica.stages for gpu in stage.gpus}) > 1 for replica in plan.replicas):
        yield "vLLM's users report that a pipeline may mix GPU types, but its makers don't promise it."
    if (split := plan.baselines.get(BASELINES[2])) and split < plan.usd_per_hour and plan.layouts == "stock":
        yield "Splitting prefill from decode is cheaper here. `--layouts all` plans with it."
    mixed = f", or {planner.limits.mixed_nodes} with mixed stages," if planner.limits.mixed_nodes else ""
    yield (
        f"The bound is over replicas of up to {planner.limits.nodes} nodes{mixed} and {MOST_STAGES} stages, "
        "in one region, with one model on a node."
    )
