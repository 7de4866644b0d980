"""`intarsia fleet simulate`: a whole fleet over time, as stock changes and the plan is made again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from intarsia import progress
from intarsia.errors import InputError
from intarsia.files.tables import read_table
from intarsia.fleet.inputs.stock import Stock, parse_stock
from intarsia.fleet.inputs.traces import Trace, random_trace
from intarsia.fleet.plan import FleetPlan, Replica
from intarsia.fleet.planner.replicas import Planner
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.simulator.engines import Engine, Speed
from intarsia.fleet.simulator.replay import Pool, speed_of
from intarsia.fleet.transition import Room, State, next_moves

_TICK_S = 5
_USUAL_SECONDS = 600
MOST_REQUESTS = 3_000_000


class StockChange(NamedTuple):
    time_s: float
    stock: Stock


@dataclass(eq=False)
class _Rental:
    replica: Replica
    engines: Sequence[Engine]
    ready_s: float
    state: State = "starting"
    is_outdated: bool = False


@dataclass
class Simulation:
    planner: Planner
    plan: FleetPlan
    traces: Mapping[str, Trace]
    _rentals: list[_Rental] = field(default_factory=list)
    _speeds: dict[str, Speed] = field(default_factory=dict)
    _events: list[dict[str, Any]] = field(default_factory=list)

    def run(self, changes: Sequence[StockChange] = (), replan_s: float | None = None) -> dict[str, Any]:
        """The plan's replicas are ready at the start.

        Without `replan_s`, a lost one comes back only with its stock.
        """
        planner, scenario = self.planner, self.planner.scenario
        self._pools = {name: Pool(rater.service, self.traces[name]) for name, rater in planner.raters.items()}
        self._rates = {name: rate * self._headroom(name) for name, rate in self.plan.demand.items()}
        target: Sequence[Replica] = list(map(self._checked, self.plan.replicas))
        stock, usd = scenario.stock, 0.0
        end_s = max(float(trace.arrivals_s.max(initial=0)) for trace in self.traces.values()) or 1
        replans = set(np.arange(replan_s, end_s, replan_s).tolist()) if replan_s else set()
        ticks = np.arange(0, end_s, max(_TICK_S, end_s / 20_000)).tolist()
        times = sorted({*ticks, *replans, *(change.time_s for change in changes if change.time_s < end_s)})
        for now, following in zip(times, [*times[1:], end_s], strict=True):
            for change in (change for change in changes if change.time_s == now):
                stock = Stock({**stock.limits, **change.stock.limits})
            lost = self._lose_what_is_over(stock, now)
            if replan_s and now and (lost or now in replans):
                target = self._replan(stock, now, replan_s)
            self._move(target, stock, now)
            usd += sum(rental.replica.usd_per_hour for rental in self._rentals) * (following - now) / 3600
            for pool in self._pools.values():
                pool.advance(1e3 * following)
        for pool in self._pools.values():
            pool.advance(math.inf)
        models = {name: _summary(pool.figures(), end_s) for name, pool in self._pools.items()}
        requests = sum(summary["requests"] for summary in models.values())
        in_time = sum(summary["in_time"] for summary in models.values())
        return {
            "figures": "simulated",
            "seconds": end_s,
            "requests": requests,
            "attainment": in_time / (requests or 1),
            "goodput_per_s": in_time / end_s,
            "usd": usd,
            "usd_per_hour": usd * 3600 / end_s,
            "models": models,
            "events": self._events,
        }

    def _headroom(self, model: str) -> float:
        return self.plan.headroom.get(model, 1)

    def _checked(self, replica: Replica) -> Replica:
        if (rerated := self.planner.rerated(replica)) is None:
            stray = f"{replica.describe_instances()} for {replica.model}"
            raise InputError(f"The plan's {stray} is not in this fleet. Plan again.")
        return rerated

    def _lose_what_is_over(self, stock: Stock, now: float) -> bool:
        staying, before = list[_Rental](), list(self._rentals)
        for rental in before:
            if stock.allows([place for other in (*staying, rental) for place in other.replica.places]):
                staying.append(rental)
            else:
                self._stop(rental, now, "lost")
        return len(staying) < len(before)

    def _replan(self, stock: Stock, now: float, window_s: float) -> Sequence[Replica]:
        """For the rates of the last interval, with the first plan's headroom."""
        start, self._rates = max(now - window_s, 0), {}
        for name, trace in self.traces.items():
            seen = len(trace.between(start, now).arrivals_s) / (now - start)
            rate = seen if now - start >= min(window_s, 60) else self.plan.demand.get(name, 0)
            # A model that was quiet keeps a replica, or its next requests would wait for one to start.
            self._rates[name] = max(rate * self._headroom(name), 1e-3 if len(trace.arrivals_s) else 0)
        progress.say(f"Planning again at {now:.0f} s")
        running = [rental.replica for rental in self._rentals if rental.state != "draining"]
        return self.planner.cheapest(list(self._rates.values()), stock, running, 2).replicas

    def _move(self, target: Sequence[Replica], stock: Stock, now: float) -> None:
        settings = self.planner.scenario.settings
        moves = next_moves(target, self._rates, self._rentals, Room(stock, settings.max_usd_per_hour))
        for replica in moves.start:
            if replica.identity not in self._speeds:
                self._speeds[replica.identity] = speed_of(self.planner, replica)
            engines = [Engine(self._speeds[replica.identity]) for _ in range(replica.copies)]
            self._rentals.append(_Rental(replica, engines, now and now + 60 * settings.startup_minutes))
            self._log(now, "started", replica)
        for rental in list(self._rentals):
            pool = self._pools[rental.replica.model]
            if rental in moves.drain:
                rental.state = "draining"
                for engine in rental.engines:
                    pool.close(engine)
            if rental.state == "starting" and rental.ready_s <= now:
                rental.state = "ready"
                for engine in rental.engines:
                    pool.open(engine, rental.replica.phase, 1e3 * now)
            if rental.state == "draining" and not any(engine.requests for engine in rental.engines):
                self._stop(rental, now, "drained")

    def _stop(self, rental: _Rental, now: float, why: str) -> None:
        self._rentals.remove(rental)
        for engine in rental.engines:
            self._pools[rental.replica.model].remove(engine, 1e3 * now)
        self._log(now, why, rental.replica)

    def _log(self, now: float, what: str, replica: Replica) -> None:
        if now:
            event = {"time_s": now, "event": what, "model": replica.model, "instances": replica.instances}
            self._events.append(event)


def traces_of(scenario: Scenario, seconds: float | None, others: Mapping[str, Trace]) -> dict[str, Trace]:
    """A model without one gets random arrivals, for as long as the longest trace."""
    wanted = [demand for demand in scenario.demands if demand.requests_per_s]
    given = {demand.name: demand.trace for demand in wanted if demand.trace} | dict(others)
    ends_s = [float(trace.arrivals_s[-1]) + 1e-6 for trace in given.values()]
    length_s = seconds or max(ends_s, default=_USUAL_SECONDS)
    if length_s * sum(demand.requests_per_s for demand in wanted if demand.name not in given) > MOST_REQUESTS:
        raise InputError(f"That is over {MOST_REQUESTS:,} requests, the limit. Give fewer --minutes.")
    traces = {}
    for seed, demand in enumerate(scenario.demands):
        name, rate, lengths = demand.name, demand.requests_per_s, demand.service.lengths
        if name in given:
            traces[name] = given[name].between(0, length_s)
        else:
            traces[name] = random_trace(rate, lengths.input, lengths.output, length_s, seed)
    return traces


def read_stock_changes(path: Path, scenario: Scenario) -> list[StockChange]:
    columns = {"time_s": ("time",), "instance_type": ("instance",), "available": ("stock",), "region": ()}
    changes = []
    for row in read_table(path, columns, list(columns)[:3]).rows:
        count, time_s = row.count("available"), row.number("time_s")
        if time_s is None or time_s < 0:
            raise row.error("time_s must be a number of seconds, at least 0")
        available = {row.text("instance_type"): {row.text("region"): count} if row.text("region") else count}
        stock = parse_stock(available, scenario.offers, f"{path}, line {row.line}")
        changes.append(StockChange(time_s, stock))
    return changes


def _summary(figures: Mapping[str, np.ndarray], seconds: float) -> dict[str, Any]:
    is_done, in_time = np.isfinite(figures["ttft_ms"]), int(figures["in_time"].sum())
    count, unserved = len(is_done), int((~is_done).sum())
    summary: dict[str, Any] = {"requests": count, "unserved": unserved, "in_time": in_time}
    summary |= {"attainment": in_time / (count or 1), "goodput_per_s": in_time / seconds}
    for name in ("ttft_ms", "tpot_ms"):
        ms = figures[name][is_done]
        summary[name] = {f"p{p}": float(np.percentile(ms, p)) if len(ms) else None for p in (50, 95, 99)}
    return summary
