"""The loop that keeps a fleet true: follow the replicas, plan again when there is cause, and move."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import get_args

from intarsia.errors import InputError
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving import recovery
from intarsia.fleet.serving.launcher import Launcher, LaunchError
from intarsia.fleet.serving.limits import Limits
from intarsia.fleet.serving.members import Members, keepable
from intarsia.fleet.serving.meter import Meter
from intarsia.fleet.serving.metrics import FleetMetrics
from intarsia.fleet.serving.replanner import Question, Replanner, Target
from intarsia.fleet.serving.router import Router
from intarsia.fleet.serving.store import RecordState, Store
from intarsia.fleet.transition import next_moves

# However many requests fail, the launcher is asked no more often than this.
_LEAST_TICK_S = 0.05
_MOST_STOPPING_S = 120
_PLANNER_RETRY_S = 5


class Controller:
    def __init__(
        self,
        scenario: Scenario,
        store: Store,
        launcher: Launcher,
        replanner: Replanner,
        warn: Callable[[str], None],
    ) -> None:
        self.settings = settings = scenario.settings.serve
        self._store, self._replanner, self._warn = store, replanner, warn
        self._woken, names = asyncio.Event(), [demand.name for demand in scenario.demands]
        self.routers = {name: Router(settings.max_waiting, self._woken.set) for name in names}
        self.meters, self.metrics = {name: Meter(settings.replan_s) for name in names}, FleetMetrics()
        self._limits = limits = Limits(scenario, store)
        self._demand, self._rates = recovery.demand_digest(scenario), recovery.last_rates(scenario, store)
        adopted = recovery.adopt(scenario, store, launcher)
        self._members = Members(adopted, settings, store, launcher, limits, self.routers, self._want_plan)
        self._target: Target | None = None
        self._planning: asyncio.Task[None] | None = None
        self._cause: str | None = "the controller restarted" if adopted else "this is the first plan"
        self._reason, self._plan_after, self._replan_at = "", 0.0, math.inf
        self.is_stopping = False
        self._trouble: dict[str, str | None] = {}
        self._notes: set[str] = set()

    async def run(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            self._woken.clear()
            await self._tick()
            await asyncio.sleep(_LEAST_TICK_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), self.settings.check_s)

    async def stop_replicas(self) -> None:
        deadline = time.monotonic() + _MOST_STOPPING_S
        for member in self._members.all:
            if member.state != "draining":
                self._members.drain(member, "the controller was stopped")
        while self._members.all or self._members.strays:
            await self._members.follow()
            self._report()
            if time.monotonic() > deadline:
                raise LaunchError(
                    "Some replicas haven't stopped. Start `fleet serve` again to go on with them."
                )
            await asyncio.sleep(_LEAST_TICK_S)

    async def close(self) -> None:
        if self._planning:
            self._planning.cancel()
        await self._members.let_go()

    def _want_plan(self, cause: str) -> None:
        self._cause = cause

    async def _tick(self) -> None:
        if change := self._limits.refresh():
            self._want_plan(change)
        try:
            await self._members.follow()
        except LaunchError as error:
            self._trouble["launcher"] = f"Nothing is started or stopped for now. {error}."
        else:
            self._trouble["launcher"] = None
            if self._planning is None or self._planning.done():
                await self._plan_or_move()
        self._report()

    async def _plan_or_move(self) -> None:
        """A plan that was made for other stock, or before a failure, is not acted on."""
        if self._planning:
            self._planning.result()
        if self._target and not self._cause:
            await self._move(self._target)
        is_due = self._cause or time.monotonic() > self._replan_at
        if is_due and time.monotonic() > self._plan_after:
            cause, self._cause = self._cause, None
            self._planning = asyncio.create_task(self._plan(cause))

    async def _plan(self, cause: str | None) -> None:
        rates = self._rates and {name: self._rate_for(name, rate) for name, rate in self._rates.items()}
        lengths = {name: seen for name, meter in self.meters.items() if (seen := meter.lengths())}
        question = Question(self._limits.room, rates, lengths, keepable(self._members.all))
        try:
            target = await self._replanner.ask(question)
        except InputError as error:
            self._trouble["planner"] = f"The earlier plan still holds, since {error}."
            if self._target is None:
                raise
            self._cause, self._plan_after = self._cause or cause, time.monotonic() + _PLANNER_RETRY_S
            return
        self._trouble["planner"], self._target = None, target
        demand = ", ".join(
            f"{meter.requests_per_s():.3g} requests a second for {name}"
            for name, meter in self.meters.items()
        )
        self._reason = cause or f"the demand is now {demand}"
        self._rates, self._replan_at = dict(target.rates), time.monotonic() + self.settings.replan_s
        self._store.set("rates", (self._demand, self._rates))
        for replica in target.replicas:
            self._members.rerate(replica)
        self._woken.set()

    def _rate_for(self, model: str, planned: float) -> float:
        """Less than a whole interval can raise the rate, but not lower it."""
        measured = self.meters[model].requests_per_s() * self.settings.headroom
        return measured if self.meters[model].has_full_window else max(measured, planned)

    async def _move(self, target: Target) -> None:
        members = self._members
        moves = next_moves(target.replicas, target.rates, members.all, self._limits.room, members.paused)
        for member in moves.drain:
            members.drain(member, self._reason)
        # A stray's cost is unknown, so it must be gone first.
        for replica in () if members.strays else moves.start:
            if replica.model not in members.paused:
                await members.start(replica, self._reason)

    def _report(self) -> None:
        members, target, now = self._members.all, self._target, time.time()
        usd_per_hour = sum(member.replica.usd_per_hour for member in members)
        before = self._store.get("status", {})
        missing = target.missing if target else {}
        notes = list(filter(None, (*self._trouble.values(), self._limits.complaint)))
        notes += [*(target.notes if target else ()), *self._members.notes, *self._limits.notes]
        for note in set(notes) - self._notes:
            self._warn(note)
        self._notes = set(notes)
        ready = [member.replica for member in members if member.state == "ready"]
        models = {
            name: {
                "requests_per_s": meter.requests_per_s(),
                "planned_per_s": target.rates[name] if target else None,
                "ready_per_s": sum(replica.rate for replica in ready if replica.model == name),
                "missing_per_s": missing.get(name, 0),
                "waiting": self.routers[name].waiting,
            }
            for name, meter in self.meters.items()
        }
        status = {
            "time": now,
            "stopping": self.is_stopping,
            "demand": models,
            "usd_per_hour": usd_per_hour,
            "max_usd_per_hour": self._limits.cap,
            # Replicas cost money while the controller is down, too.
            "spent_usd": before.get("spent_usd", 0)
            + before.get("usd_per_hour", 0) * (now - before.get("time", now)) / 3600,
            "engines": {
                member.record.id: [member.engine.url, member.engine.in_flight, member.engine.is_healthy]
                for member in members
                if member.engine
            },
            "notes": notes,
        }
        self._store.set("status", status)
        self.metrics.usd_per_hour.set(usd_per_hour)
        counts = Counter((member.replica.model, member.record.state) for member in members)
        for name in self.meters:
            for state in get_args(RecordState):
                self.metrics.replicas.labels(name, state).set(counts[name, state])
