"""What a new controller takes over from the state that an earlier one left."""

from intarsia import files
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving.launcher import Launcher, launch_digest
from intarsia.fleet.serving.members import Member
from intarsia.fleet.serving.store import Store


def adopt(scenario: Scenario, store: Store, launcher: Launcher) -> list[Member]:
    """At today's prices. One whose command or weights have changed serves until it is replaced."""
    members = []
    for record in store.records():
        if offers := scenario.offers_of(record.replica):
            record.replica = record.replica.replace(usd_per_hour=sum(offer.usd_per_hour for offer in offers))
        members.append(Member(record, not offers or record.launch != launch_digest(launcher, record.replica)))
    return members


def demand_digest(scenario: Scenario) -> str:
    return files.digest([(demand.name, demand.requests_per_s) for demand in scenario.demands])


def last_rates(scenario: Scenario, store: Store) -> dict[str, float] | None:
    """What the running replicas were planned for, unless the fleet file now asks for something else."""
    digest, rates = store.get("rates", (None, None))
    return rates if store.records() and digest == demand_digest(scenario) else None
