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
    active = [rental for rental in rented if rental.state != "draining"]
    for rental in sorted(active, key=lambda rental: rental.state != "ready"):
        is_wanted = wanted[rental.replica.identity] > 0 and not rental.is_outdated
        (kept if is_wanted else surplus).append(rental)
        wanted[rental.replica.identity] -= is_wanted
    lacking = [replica.replace(count=1) for replica in plan for _ in range(wanted[replica.identity])]
    return lacking, kept, surplus


@dataclass(frozen=True)
class Room:
    stock: Stock
    max_usd_per_hour: float | None

    def holds(self, replicas: Sequence[Replica], new: Replica | None = None) -> bool:
        """With `new`, only the stock of its own types matters."""
        together = [*replicas, new] if new else replicas
        places = [place for replica in together for place in replica.places]
        if sum(replica.usd_per_hour for replica in together) > (self.max_usd_per_hour or math.inf) + 1e-9:
            return False
        return self.stock.allows(place for place in places if not new or place[0] in new.instances)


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
    for replica in (replica for replica in lacking if replica.model not in paused):
        has_room = room.holds([*(rental.replica for rental in rented), *start], replica)
        (start if has_room else blocked).append(replica)
    unready = {replica.model for replica in lacking}
    unready |= {rental.replica.model for rental in kept if rental.state != "ready"}
    drain = [old for old in surplus if old.state == "starting" or old.replica.model not in unready]
    # Room is made for one replica at a time, and only once nothing else is on its way.
    if blocked and not start and not drain and all(rental.state == "ready" for rental in rented):
        drain = _to_make_room(blocked[0], rates, kept, surplus, room)
    return Moves(start, drain)


def _to_make_room(
    new: Replica, rates: Mapping[str, float], kept: Sequence[R], surplus: Sequence[R], room: Room
) -> list[R]:
    staying, going = [rental.replica for rental in kept], list[R]()
    if not room.holds(staying, new):
        return []
    for rental in sorted(surplus, key=lambda rental: -rental.replica.rate / rental.replica.usd_per_hour):
        if room.holds([*staying, rental.replica], new):
            staying.append(rental.replica)
        else:
            going.append(rental)

    def serve(replicas: Sequence[Replica], models: Iterable[str]) -> bool:
        return all(
            sum(replica.rate for replica in replicas if replica.model == name) >= rates.get(name, 0)
            for name in models
        )

    now = [rental.replica for rental in (*kept, *surplus)]
    is_needed = not (room.holds(now) and serve(now, [new.model])) or any(old.is_outdated for old in going)
    # Saving money is no reason to leave a model short while its replacement loads, or fails to.
    return going if is_needed or serve(staying, (rental.replica.model for rental in going)) else []
