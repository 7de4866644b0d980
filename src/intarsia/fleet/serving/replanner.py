"""Planning again, in a process of its own, so that the solver never holds up a request."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from intarsia.errors import InputError
from intarsia.fleet.inputs import spec
from intarsia.fleet.inputs.demand import Lengths
from intarsia.fleet.plan import Replica
from intarsia.fleet.planner.replicas import Planner
from intarsia.fleet.scenario import Scenario, read_scenario
from intarsia.fleet.sizing import make_plan, why_unservable
from intarsia.fleet.transition import Room
from intarsia.processes.child import Child, Death, Fresh

_SOLVING_S = 4
_TIMEOUT_S = 600
# Templates take seconds to make, so lengths must move by this factor first.
_WORTH_RATING_ANEW = 1.2
# A model that is quiet keeps a replica, or its next request would wait for one to start.
_LEAST_RATE = 1e-4


@dataclass(frozen=True)
class Question:
    """With no `rates`, the demand is the fleet file's."""

    room: Room
    rates: Mapping[str, float] | None
    lengths: Mapping[str, Lengths]
    running: Sequence[Replica]


@dataclass(frozen=True)
class Target:
    """`rates` are what it was planned for, headroom included."""

    replicas: Sequence[Replica]
    rates: Mapping[str, float]
    missing: Mapping[str, float]
    notes: Sequence[str]


_QUESTION, _TARGET = TypeAdapter(Question), TypeAdapter(Target)


def planner_for(scenario: Scenario, most_nodes: int | None) -> Planner:
    settings = scenario.settings.model_copy(update={"max_nodes": most_nodes or scenario.settings.max_nodes})
    return Planner(replace(scenario, settings=settings))


def answer(planner: Planner, question: Question) -> Target:
    followed = [_follow_lengths(planner, model, lengths) for model, lengths in question.lengths.items()]
    notes, room = list(filter(None, followed)), question.room
    settings = planner.scenario.settings.model_copy(update={"max_usd_per_hour": room.max_usd_per_hour})
    planner.scenario = replace(planner.scenario, settings=settings, stock=room.stock)
    if (given := question.rates) is None:
        first = make_plan(planner, question.running, baselines=False)
        given = {name: rate * first.headroom[name] for name, rate in first.demand.items()}
    rates = {name: max(given[name], _LEAST_RATE) for name in planner.raters}
    outcome = planner.cheapest(list(rates.values()), room.stock, question.running, _SOLVING_S)
    served = dict(zip(rates, outcome.allocation.served, strict=True))
    missing = {name: rate - served[name] for name, rate in rates.items() if served[name] < rate}
    for name in missing:
        why = "the stock or the cap is too low"
        if not planner.can_serve(name):
            why = why_unservable(planner.scenario.demand_for(name), planner)
        notes.append(f"{name} is short of its demand: {why}.")
    return Target(outcome.replicas, rates, missing, notes)


def _follow_lengths(planner: Planner, model: str, lengths: Lengths) -> str | None:
    service = planner.raters[model].service
    names = "input", "output", "long_input"
    ratios = [getattr(lengths, name) / getattr(service.lengths, name) for name in names]
    if min(ratios) > 1 / _WORTH_RATING_ANEW and max(ratios) < _WORTH_RATING_ANEW:
        return None
    planner.rate_anew(model, replace(service, lengths=lengths))
    if planner.can_serve(model):
        return None
    planner.rate_anew(model, service)
    return (
        f"No layout meets {model}'s targets at the measured lengths, so it is planned for the earlier ones."
    )


class Replanner:
    def __init__(self, scenario: Scenario, most_nodes: int | None) -> None:
        # The file may change, and a planner that is started again must still plan for this fleet.
        given = [str(scenario.path.absolute()), scenario.settings.model_dump_json(), most_nodes]
        self._start, self._is_closed = Fresh(f"{__name__}:_handler", given), False
        self._child: Child | None = None
        # A child ends with the thread that made it, so that thread must last.
        self._thread = ThreadPoolExecutor(1)

    async def ask(self, question: Question) -> Target:
        """Raises `InputError` if there is no answer."""
        reply = self._thread.submit(self._ask, _QUESTION.dump_python(question, mode="json"))
        return _TARGET.validate_python(await asyncio.wrap_future(reply))

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.close()

    def _ask(self, request: Any) -> Any:
        child = self._child = self._child or Child(self._start)
        reply = Death("crash", "it was stopped") if self._is_closed else child.ask(request, _TIMEOUT_S)
        if isinstance(reply, Death):
            self._child = None
            child.close()
            raise InputError(f"the planner's process failed: {reply.detail}")
        return reply


def _handler(path: str, settings: str, most_nodes: int | None) -> Callable[[Any], Any]:
    planner = planner_for(read_scenario(Path(path), spec.Fleet.model_validate_json(settings)), most_nodes)

    def handle(request: Any) -> Any:
        return _TARGET.dump_python(answer(planner, _QUESTION.validate_python(request)), mode="json")

    return handle
