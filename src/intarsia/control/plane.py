"""A control plane at work: the store, the adapters of a CONFIG, and a watch on their telemetry."""

import contextlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from intarsia.control import machine
from intarsia.control.adapters.link import Link
from intarsia.control.config import Config, Entry, Principal
from intarsia.control.contract import Contract
from intarsia.control.refusals import RefusalError
from intarsia.control.state import lifecycle
from intarsia.control.state.store import Store
from intarsia.errors import InputError
from intarsia.files.settings import read_settings, validate

_WATCH_S = 2


class Plane:
    def __init__(self, store: Store, config: Config) -> None:
        self.store, self.config = store, config
        self.ids = [entry.id for entry in config.resources]
        adapted = [entry for entry in config.resources if entry.adapter]
        self.links = {entry.id: Link(store.resource_folder(entry.id), entry) for entry in adapted}
        self._closing = threading.Event()
        self.workers = ThreadPoolExecutor(2 * len(self.ids))
        self._watches: list[threading.Thread] = []
        self._calls, self._idle = 0, threading.Condition()

    def start(self) -> None:
        contracts = list(self.workers.map(self._enrol, self.config.resources))
        for name, contract in zip(self.ids, contracts, strict=True):
            if contract.safety and name in self.links:
                period_s = min(_WATCH_S, contract.safety.max_telemetry_age_s / 3)
                # A daemon, so that a program that never closes its client can still end.
                self._watches.append(threading.Thread(target=self._watch, args=(name, period_s), daemon=True))
                self._watches[-1].start()

    def close(self) -> None:
        """Runs under way are waited for, so that their outcomes are known."""
        self._closing.set()
        with self._idle:
            self._idle.wait_for(lambda: not self._calls)
        self.workers.shutdown()
        for watch in self._watches:
            watch.join()
        for link in self.links.values():
            link.close()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with self._idle:
            if self._closing.is_set():
                raise RefusalError("UNAVAILABLE", "The control plane has been closed.")
            self._calls += 1
        try:
            yield
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def check_access(self, principal: Principal, resource_id: str) -> None:
        """A device of this machine becomes a resource when it is first named."""
        if resource_id not in self.ids and not machine.is_device(resource_id):
            raise lifecycle.not_found(resource_id, list(filter(principal.may_use, self.ids)))
        principal.check_use(resource_id)
        if resource_id not in self.ids:
            contract = machine.find(resource_id).contract
            with self.store.transaction(durable=False):
                lifecycle.register(self.store, resource_id, contract)

    def _enrol(self, entry: Entry) -> Contract:
        link = self.links.get(entry.id)
        contract, token = contract_of(entry, link)
        if objections := list(contract.objections()):
            raise InputError(f"The contract of {entry.id} is inadmissible: {'; '.join(objections)}.")
        with self.store.transaction():
            lifecycle.register(self.store, entry.id, contract, link.digest if link else None, token)
        if link:
            self._observe(entry.id, link.STARTING_S)
        return contract

    def _watch(self, resource_id: str, period_s: float) -> None:
        while not self._closing.wait(period_s):
            # If the state can't be written, the telemetry in it ages, and says so itself.
            with contextlib.suppress(RefusalError):
                self._observe(resource_id, Link.ANSWER_S)

    def _observe(self, resource_id: str, timeout_s: float) -> None:
        reading = json.dumps(self.links[resource_id].telemetry(timeout_s))
        with self.store.transaction(durable=False):
            lifecycle.load(self.store, resource_id)
            self.store.execute("UPDATE resources SET telemetry = ? WHERE id = ?", (reading, resource_id))


@contextlib.contextmanager
def running(config: Config, folder: Path) -> Iterator[Plane]:
    with contextlib.closing(Store(folder)) as store, contextlib.closing(Plane(store, config)) as plane:
        plane.start()
        yield plane


def contract_of(entry: Entry, link: Link | None) -> tuple[Contract, int]:
    """With the highest token that its device has seen. A file takes the place of the adapter's own."""
    given = read_settings(entry.contract, Contract) if entry.contract else None
    if link is None:
        if given and given.operations:
            raise InputError(f"{entry.contract} lists operations, but {entry.id} has no adapter to run them.")
        return given or machine.find(entry.id).contract, 0
    described = link.describe()
    declared = validate(described["contract"], Contract, f"The contract of the adapter {entry.adapter}")
    if given and given.evidence > declared.evidence:
        raise InputError(
            f"{entry.contract} claims evidence {given.evidence}, but its adapter is {declared.evidence}."
        )
    if given and (unknown := given.operations.keys() - declared.operations):
        raise InputError(
            f"{entry.contract} lists {min(unknown)!r}, which the adapter of {entry.id} can't do."
        )
    return given or declared, described["token"]
