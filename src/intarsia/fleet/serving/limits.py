"""The stock and the cap as they are now: the fleet file's, less what launches found missing."""

import time
from collections.abc import Mapping

from intarsia.errors import InputError
from intarsia.files.settings import read_settings
from intarsia.fleet.inputs import spec
from intarsia.fleet.inputs.scenario import Scenario
from intarsia.fleet.inputs.stock import Place, Stock, parse_stock
from intarsia.fleet.serving.store import Store


class Limits:
    def __init__(self, scenario: Scenario, store: Store) -> None:
        self._scenario, self._store = scenario, store
        self._stock, self.max_usd_per_hour = scenario.stock, scenario.settings.max_usd_per_hour
        self._read = self._seen = self._signature()
        self.complaint: str | None = None

    @property
    def stock(self) -> Stock:
        return self._stock.lowered(
            {(name, region): count for name, region, count, _ in self._store.get("shortages", [])}
        )

    @property
    def notes(self) -> list[str]:
        shortages = self._store.get("shortages", [])
        return [
            f"For now, {region} has no room for more than {count} of {name}."
            for name, region, count, _ in shortages
        ]

    def lower(self, limits: Mapping[Place, int]) -> None:
        """For a while, since capacity comes back."""
        until = time.time() + self._scenario.settings.serve.shortage_s
        kept = [
            shortage for shortage in self._store.get("shortages", []) if tuple(shortage[:2]) not in limits
        ]
        self._store.set("shortages", [*kept, *([*place, count, until] for place, count in limits.items())])

    def refresh(self) -> str | None:
        """What has changed, if anything has."""
        shortages = self._store.get("shortages", [])
        if over := [shortage for shortage in shortages if shortage[-1] < time.time()]:
            self._store.set("shortages", [shortage for shortage in shortages if shortage not in over])
            return f"{over[0][0]} may be in stock again"
        # A file that is half written could lack its cap, so it must first stay as it is for one look.
        previous, self._seen = self._seen, self._signature()
        if self._seen != previous or self._seen == self._read:
            return None
        self._read, path, before = self._seen, self._scenario.path, (self._stock, self.max_usd_per_hour)
        try:
            settings = read_settings(path, spec.Fleet)
            self._stock = parse_stock(settings.available, self._scenario.priced, str(path))
        except InputError as error:
            self.complaint = f"The earlier stock and cap still hold. {error}"
            return None
        self.max_usd_per_hour, live = settings.max_usd_per_hour, {"available", "max_usd_per_hour"}
        is_same = settings.model_dump(exclude=live) == self._scenario.settings.model_dump(exclude=live)
        self.complaint = (
            None if is_same else f"Only the stock and the cap in {path.name} change without a restart."
        )
        return (
            None
            if (self._stock, self.max_usd_per_hour) == before
            else f"the stock or the cap in {path.name} changed"
        )

    def _signature(self) -> tuple[int, int] | None:
        try:
            facts = self._scenario.path.stat()
        except OSError:
            return None
        return facts.st_mtime_ns, facts.st_size
