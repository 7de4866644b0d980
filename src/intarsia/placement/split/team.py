"""The devices to place a model on, and the user's wishes for each."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from intarsia.backends import FALLBACK
from intarsia.errors import InputError, require_linux, suggest
from intarsia.graph.entry import Entry
from intarsia.hardware import find_devices
from intarsia.hardware.sites import Site, parse_sites
from intarsia.placement.split.problem import HOST, Objective
from intarsia.units import parse_bytes

TIMEOUT_S = 15.0
_OBJECTIVES: dict[str, tuple[Objective, ...]] = {
    "latency": ("latency",),
    "throughput": ("throughput",),
    "adaptive": ("throughput", "latency"),
}
_MOST_CORE_SETS = 4
T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Devices go by their index. One that is missing from `backends` or `memory_bytes` has no such limit."""

    sites: Sequence[Site]
    objective: str
    backends: Mapping[int, Sequence[str]]
    memory_bytes: Mapping[int, int]
    source: int
    timeout_s: float

    @property
    def names(self) -> list[str]:
        return list(map(str, self.sites))

    def objectives_for(self, entry: Entry) -> tuple[Objective, ...]:
        """State lives in the stages of one layout, so there can be no second to switch to."""
        return objectives(self.objective)[: 1 if entry.state else None]

    def admits_the_original(self, device: torch.device, nbytes: int) -> bool:
        """Whether the caller may run its model itself, on all of `device`, and keep to these wishes."""
        return any(
            (site.address, site.torch_device) == (None, str(device))
            and (not site.cores or os.sched_getaffinity(0).issubset(site.cores))
            and self.source in (HOST, index)
            and FALLBACK in self.backends.get(index, [FALLBACK])
            and nbytes <= self.memory_bytes.get(index, nbytes)
            for index, site in enumerate(self.sites)
        )


def objectives(name: object) -> tuple[Objective, ...]:
    """What a plan for this objective must be good at."""
    if not isinstance(name, str) or name not in _OBJECTIVES:
        raise InputError(f"There is no objective {name!r}. {suggest(str(name), _OBJECTIVES)}")
    return _OBJECTIVES[name]


def make_team(
    devices: Any, objective: str, backends: Any, memory: Any, source: Any, timeout_s: Any = TIMEOUT_S
) -> Team | None:
    """None if the model is to run in the caller's own process."""
    objectives(objective)
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not 1 <= timeout_s < math.inf:
        raise InputError(f"The time-out must be a number of seconds, at least 1, not {timeout_s!r}.")
    if devices is None and objective == "latency":
        if memory is not None or source is not None or isinstance(backends, Mapping):
            raise InputError("A memory limit, a source and backends by device all need devices. Name them.")
        return None
    require_linux("A plan over several devices", "its workers hold cores and share memory")
    sites = parse_sites(_at_hand() if devices is None else devices)
    names = list(map(str, sites))

    def index_of(name: object) -> int:
        if (site := str(Site.parse(name))) not in names:
            raise InputError(f"{site} is not among the devices. {suggest(site, names)}")
        return names.index(site)

    named = by_device(backends, len(sites), index_of, _backend_names)
    limits = by_device(memory, len(sites), index_of, memory_limit)
    origin = HOST if source is None else index_of(source)
    return Team(sites, objective, named, limits, origin, float(timeout_s))


def by_device(
    given: Any, count: int, index_of: Callable[[Any], int], read: Callable[[Any], T]
) -> dict[int, T]:
    """From one setting for all devices, or a mapping in which None stands for the rest."""
    given = given if isinstance(given, Mapping) else {None: given}
    rest = dict.fromkeys(range(count), read(given[None])) if given.get(None) is not None else {}
    return rest | {index_of(name): read(value) for name, value in given.items() if name is not None}


def memory_limit(size: object) -> int:
    if not (limit := parse_bytes(size)):
        raise InputError(f"{size!r} is not an amount of memory. Write it like 512MiB or 2GB.")
    return limit


def _backend_names(given: Any) -> list[str]:
    names = given.replace("+", ",").split(",") if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not names:
        raise InputError(f"backends must name at least one backend for a device, not {given!r}.")
    return [str(name).strip() for name in names]


def _at_hand() -> list[str]:
    """The accelerators, and the cores in a few equal sets."""
    cores = sorted(os.sched_getaffinity(0))
    size = math.ceil(len(cores) / _MOST_CORE_SETS)
    groups = [cores[start : start + size] for start in range(0, len(cores), size)]
    sets = ["cores:" + "+".join(map(str, group)) for group in groups]
    return [device.name for device in find_devices()[1:]] + sets
