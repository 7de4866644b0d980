"""The replicas that exist, and each one's way from starting to gone.

Recovery from a crash is the same path.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import aiohttp

from intarsia import progress
from intarsia.fleet.deployment.commands import slug
from intarsia.fleet.inputs import spec
from intarsia.fleet.plan import Replica
from intarsia.fleet.serving.launcher import Launcher, LaunchError, Sighting, launch_digest
from intarsia.fleet.serving.limits import Limits
from intarsia.fleet.serving.router import Engine, Router
from intarsia.fleet.serving.store import Record, RecordState, Store
from intarsia.fleet.transition import State
from intarsia.units import printable

_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MOST_BACKOFF_S = 300
_SLOTS_PER_SEQUENCE = 1.25


@dataclass(eq=False)
class Member:
    record: Record
    is_outdated: bool = False
    engine: Engine | None = None
    checking: "asyncio.Task[None] | None" = None
    healthy_at: float = field(default_factory=time.monotonic)

    @property
    def replica(self) -> Replica:
        return self.record.replica

    @property
    def state(self) -> State:
        """One that isn't answering can't take over from another."""
        if self.record.state in ("draining", "stopping"):
            return "draining"
        if self.record.state == "starting":
            return "starting"
        return "ready" if self.engine and self.engine.is_healthy else "ailing"


def keepable(members: Iterable[Member]) -> list[Replica]:
    """Those that a new plan may keep."""
    return [member.replica for member in members if member.state != "draining" and not member.is_outdated]


class Members:
    """`on_failure` is told why the plan must be made again."""

    def __init__(
        self,
        adopted: list[Member],
        settings: spec.Serve,
        store: Store,
        launcher: Launcher,
        limits: Limits,
        routers: Mapping[str, Router],
        on_failure: Callable[[str], None],
    ) -> None:
        self._settings, self._store, self._launcher, self._limits = settings, store, launcher, limits
        self._routers, self._on_failure = routers, on_failure
        self.all = adopted
        self.strays = 0
        self._failures: dict[str, tuple[int, str | None]] = {}
        self._paused_until: dict[str, float] = {}

    @property
    def paused(self) -> list[str]:
        """The models whose launches keep failing, and are tried ever less often."""
        return [model for model, until in self._paused_until.items() if time.monotonic() < until]

    @property
    def notes(self) -> list[str]:
        return [f"Launches of {model} are failing: {why}" for model, (_, why) in self._failures.items()]

    async def start(self, replica: Replica, reason: str) -> None:
        id, launcher = f"{slug(replica.model)}-{secrets.token_hex(4)}", self._launcher
        launch, name = launch_digest(launcher, replica), launcher.engine_name(replica.model)
        member = Member(Record(id, replica, "starting", time.time(), launch, name))
        self._enter(member, "starting", f"Starting {id} on {replica.describe_instances()}", reason)
        self.all.append(member)
        try:
            await asyncio.to_thread(launcher.start, id, replica)
        except LaunchError as error:
            await self._fail(member, Sighting(failure=str(error)))

    def drain(self, member: Member, reason: str) -> None:
        if member.engine:
            member.engine.is_open = False
        self._enter(member, "draining", f"Draining {member.record.id}", reason)

    def rerate(self, replica: Replica) -> None:
        for member in self.all:
            if member.replica.identity == replica.identity and member.replica.rate != replica.rate:
                member.record.replica = member.replica.replace(rate=replica.rate)
                self._store.save(member.record)
                if member.engine:
                    member.engine.rate = replica.rate

    async def follow(self) -> None:
        """Raises `LaunchError` if the launcher can't be asked. The engines are checked even then."""
        try:
            sightings = await asyncio.to_thread(self._launcher.observe)
            strays = sightings.keys() - {member.record.id for member in self.all}
            for id in strays:
                if not self.strays:
                    self._log(f"Stopping {id}", "it has this fleet's label, and no record")
                await asyncio.to_thread(self._launcher.stop, id)
            self.strays = len(strays)
            for member in list(self.all):
                await self._advance(member, sightings.get(member.record.id))
        finally:
            for member in self.all:
                if member.engine and (member.checking is None or member.checking.done()):
                    member.checking = asyncio.create_task(self._check(member, member.engine))

    async def let_go(self) -> None:
        for member in self.all:
            await self._detach(member)

    async def _advance(self, member: Member, sighting: Sighting | None) -> None:
        record, settings = member.record, self._settings
        is_busy = member.engine and member.engine.in_flight
        is_overdue = time.time() - record.since > settings.drain_timeout_s
        most_silence_s = settings.ready_timeout_s if record.state == "starting" else settings.unhealthy_s
        if record.state == "draining" and (not is_busy or is_overdue):
            change = f"Stopping {record.id}" if is_busy else ""
            self._enter(member, "stopping", change, "its requests outlasted drain_timeout_s")
        elif record.state != "stopping":
            if sighting is None or sighting.failure:
                await self._fail(member, sighting or Sighting(failure="it is gone"))
            elif time.monotonic() - member.healthy_at > most_silence_s:
                await self._fail(member, Sighting(failure="it doesn't pass its health check"))
            elif record.state != "draining" and sighting.url != (member.engine and member.engine.url):
                await self._attach(member, sighting)
        if record.state == "stopping":
            await self._detach(member)
            if sighting is None:
                self._store.forget(record)
                self.all.remove(member)
            else:
                await asyncio.to_thread(self._launcher.stop, record.id)

    async def _fail(self, member: Member, sighting: Sighting) -> None:
        record, model = member.record, member.replica.model
        reason, was_starting = f"{record.id} failed: {sighting.failure}", record.state == "starting"
        if was_starting and sighting.lacking:
            holders = [other for other in self.all if other.record.state != "stopping"]
            held = Counter(place for holder in holders for place in holder.replica.places)
            places = [member.replica.places[node] for node in sighting.lacking]
            self._limits.lower({place: held[place] - 1 for place in places})
            reason = f"there is no capacity for {places[0][0]} in {places[0][1]}: {sighting.failure}"
        elif was_starting:
            count = self._failures.get(model, (0, None))[0] + 1
            self._failures[model] = count, sighting.failure
            self._paused_until[model] = time.monotonic() + min(2.0 ** min(count, 9), _MOST_BACKOFF_S)
        self._enter(member, "stopping", f"Removing {record.id}", reason)
        await self._detach(member)
        self._on_failure(reason)

    async def _attach(self, member: Member, sighting: Sighting) -> None:
        await self._detach(member)
        if sighting.url and (replica := member.replica).model in self._routers:
            planned = round(_SLOTS_PER_SEQUENCE * replica.max_sequences * replica.copies)
            record, rate = member.record, max(replica.rate, 1e-6)
            slots = self._settings.max_running or planned
            member.engine = Engine(record.id, sighting.url, record.name, rate, slots, key=sighting.key)
            self._routers[replica.model].engines.append(member.engine)

    async def _detach(self, member: Member) -> None:
        engine, member.engine = member.engine, None
        if member.checking:
            member.checking.cancel()
        if engine:
            self._routers[member.replica.model].engines.remove(engine)
            await engine.close()

    async def _check(self, member: Member, engine: Engine) -> None:
        try:
            async with engine.ask(self._settings.health_path, timeout=_CHECK_TIMEOUT) as answer:
                await answer.read()
                engine.is_healthy = answer.status == 200
        except (aiohttp.ClientError, TimeoutError):
            engine.is_healthy = False
        if engine.is_healthy:
            member.healthy_at = time.monotonic()
            if member.record.state == "starting":
                self._failures.pop(member.replica.model, None)
                self._enter(member, "ready", "", "")
                progress.say(f"{member.record.id} is ready")
            self._routers[member.replica.model].admit()

    def _enter(self, member: Member, state: RecordState, change: str, reason: str) -> None:
        member.record.state, member.record.since = state, time.time()
        self._store.save(member.record)
        if change:
            self._log(change, reason)

    def _log(self, change: str, reason: str) -> None:
        self._store.log(change, reason)
        progress.say(printable(f"{change}, since {reason}"))
