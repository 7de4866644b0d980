"""The stock and the cap as they are now: the fleet file's, less what launches found missing."""

import time
from collections.abc import Mapping
from typing import Any

from intarsia.errors import InputError
from intarsia.files.settings import read_settings
from intarsia.fleet.inputs import spec
from intarsia.fleet.inputs.stock import Place, parse_stock
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving.store import Store
from intarsia.fleet.transition import Room


class Limits:
    def __init__(self, scenario: Scenario, store: Store) -> None:
        self._scenario, self._store = scenario, store
        self._stock, self.cap = scenario.stock, scenario.settings.max_usd_per_hour
        self._read = self._seen = self._signature()
        self.complaint: str | None = None

    @property
    def room(self) -> Room:
        short = {(name, region): count for name, region, count, _ in self._shortages}
        return Room(self._stock.lowered(short), self.cap)

    @property
    def notes(self) -> list[str]:
        return [
            f"For now, {region} has no room for more than {count} of {name}."
            for name, region, count, _ in self._shortages
        ]

    @property
    def _shortages(self) -> list[Any]:
        """An instance type, a region, the most that can be had there, and until when."""
        return self._store.get("shortages", [])

    def lower(self, limits: Mapping[Place, int]) -> None:
        """For a while, since capacity comes back."""
        until = time.time() + self._scenario.settings.serve.shortage_s
        kept = [shortage for shortage in self._shortages if tuple(shortage[:2]) not in limits]
        self._store.set("shortages", [*kept, *([*place, count, until] for place, count in limits.items())])

    def refresh(self) -> str | None:
        """What has changed, if anything has."""
        shortages = self._shortages
        if over := [shortage for shortage in shortages if shortage[-1] < time.time()]:
            self._store.set("shortages", [shortage for shortage in shortages if shortage not in over])
            return f"{over[0][0]} may be in stock again"
        # A file that is half written could lack its cap, so it must first stay as it is for one look.
        previous, self._seen = self._seen, self._signature()
        if self._seen != previous or self._seen == self._read:
            return None
        self._read, path, before = self._seen, self._scenario.path, (self._stock, self.cap)
        try:
            settings = read_settings(path, spec.Fleet)
            self._stock = parse_stock(settings.available, self._scenario.priced, str(path))
        except InputError as error:
            self.complaint = f"The earlier stock and cap still hold. {error}"
            return None
        self.cap, live = settings.max_usd_per_hour, {"available", "max_usd_per_hour"}
        is_same = settings.model_dump(exclude=live) == self._scenario.settings.model_dump(exclude=live)
        unheeded = f"Only the stock and the cap in {path.name} change without a restart."
        self.complaint = None if is_same else unheeded
        return None if (self._stock, self.cap) == before else f"the stock or the cap in {path.name} changed"

    def _signature(self) -> tuple[int, int] | None:
        try:
            facts = self._scenario.path.stat()
        except OSError:
            return None
        return facts.st_mtime_ns, facts.st_size
