"""The next safe moves from the replicas that there are to those of a plan.

Simulation and serving share them.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from intarsia.fleet.inputs.stock import Stock
from intarsia.fleet.plan import Replica

State: TypeAlias = Literal["starting", "ready", "ailing", "draining"]


class Rented(Protocol):
    """One replica, which costs money and takes stock in every state."""

    @property
    def replica(self) -> Replica: ...

    @property
    def state(self) -> State: ...

    @property
    def is_outdated(self) -> bool:
        """Whether it was launched in a way that the fleet no longer asks for."""


R = TypeVar("R", bound=Rented)


@dataclass(frozen=True)
class Moves(Generic[R]):
    start: Sequence[Replica]
    drain: Sequence[R]


def difference(plan: Sequence[Replica], rented: Sequence[R]) -> tuple[list[Replica], list[R], list[R]]:
    """What the plan still lacks, one replica an item, and which of the rented ones it keeps and doesn't."""
    wanted = Counter({replica.identity: replica.count for replica in plan})
    kept, surplus = list[R](), list[R]()
    for own in sorted(
        (own for own in rented if own.state != "draining"), key=lambda own: own.state != "ready"
    ):
        is_wanted = wanted[own.replica.identity] > 0 and not own.is_outdated
        (kept if is_wanted else surplus).append(own)
        wanted[own.replica.identity] -= is_wanted
    return (
        [own.model_copy(update={"count": 1}) for own in plan for _ in range(wanted[own.identity])],
        kept,
        surplus,
    )


@dataclass(frozen=True)
class Room:
    stock: Stock
    max_usd_per_hour: float | None

    def holds(self, replicas: Sequence[Replica], new: Replica | None = None) -> bool:
        """With `new`, only the stock of its own types matters."""
        together = [*replicas, new] if new else replicas
        places = [place for own in together for place in own.places if not new or place[0] in new.instances]
        within_cap = sum(own.usd_per_hour for own in together) <= (self.max_usd_per_hour or math.inf) + 1e-9
        return within_cap and self.stock.allows(places)


def next_moves(
    plan: Sequence[Replica],
    rates: Mapping[str, float],
    rented: Sequence[R],
    room: Room,
    paused: Collection[str] = (),
) -> Moves[R]:
    """Start before draining, unless there is no room for both. Nothing is started for a `paused` model."""
    lacking, kept, surplus = difference(plan, rented)
    start, blocked = list[Replica](), list[Replica]()
    for one in (own for own in lacking if own.model not in paused):
        (start if room.holds([*(own.replica for own in rented), *start], one) else blocked).append(one)
    unready = {own.model for own in lacking} | {own.replica.model for own in kept if own.state != "ready"}
    drain = [own for own in surplus if own.state == "starting" or own.replica.model not in unready]
    # Room is made for one replica at a time, and only once nothing else is on its way.
    if blocked and not start and not drain and all(own.state == "ready" for own in rented):
        drain = _to_make_room(blocked[0], rates, kept, surplus, room)
    return Moves(start, drain)


def _to_make_room(
    new: Replica, rates: Mapping[str, float], kept: Sequence[R], surplus: Sequence[R], room: Room
) -> list[R]:
    staying, going = [own.replica for own in kept], list[R]()
    if not room.holds(staying, new):
        return []
    for own in sorted(surplus, key=lambda own: -own.replica.rate / own.replica.usd_per_hour):
        if room.holds([*staying, own.replica], new):
            staying.append(own.replica)
        else:
            going.append(own)

    def serve(replicas: Sequence[Replica], models: Iterable[str]) -> bool:
        return all(
            sum(own.rate for own in replicas if own.model == name) >= rates.get(name, 0) for name in models
        )

    now = [own.replica for own in (*kept, *surplus)]
    is_needed = not room.holds(now) or not serve(now, [new.model]) or any(own.is_outdated for own in going)
    # Saving money is no reason to leave a model short while its replacement loads, or fails to.
    return going if is_needed or serve(staying, (own.replica.model for own in going)) else []
