"""Measuring the links between a crew's devices, and finding which devices share cores."""

import itertools
import statistics
import time

from intarsia import progress
from intarsia.distributed.crew import Crew
from intarsia.hardware.links import Link
from intarsia.placement.split.problem import HOST

_SMALL_REPEATS = 12
_FIRST_BYTES = 2**16
_MOST_BYTES = 2**22
_LONG_ENOUGH_MS = 40


def measure_links(crew: Crew) -> dict[tuple[int, int], Link]:
    """Each direction apart, and one at a time. Pairs between the same two hosts share one measurement."""
    progress.say("Measuring the links")
    by_hosts: dict[object, Link] = {}
    links = {}
    for ends in itertools.permutations(range(HOST, len(crew.sites)), 2):
        hosts = tuple(None if end == HOST else crew.sites[end].address for end in ends)
        kinds = tuple("cpu" if end == HOST else crew.sites[end].torch_device for end in ends)
        if (hosts, kinds) not in by_hosts:
            by_hosts[hosts, kinds] = _measure(crew, *ends, medium=str(hosts) if hosts[0] != hosts[1] else "")
        links[ends] = by_hosts[hosts, kinds]
    return links


def shared_cores(crew: Crew) -> list[frozenset[int]]:
    users: dict[object, set[int]] = {}
    for device in range(len(crew.sites)):
        for unit in crew.facts(device)["units"]:
            users.setdefault((crew.facts(device)["machine"], unit), set()).add(device)
    return sorted({frozenset(group) for group in users.values() if len(group) > 1}, key=sorted)


def _measure(crew: Crew, start: int, end: int, medium: str) -> Link:
    def busy_ms() -> float:
        ends = start, end
        return sum(time.process_time() * 1e3 if one == HOST else crew.ask(one, "busy_ms") for one in ends)

    def echo(nbytes: int, repeats: int) -> tuple[float, float]:
        """A round trip's time, and the processor time that it takes at both ends together."""
        before = busy_ms()
        if start == HOST:
            times = crew.board.echo(end, nbytes, repeats)
        else:
            times = crew.ask(start, "echo", peer=end, nbytes=nbytes, repeats=repeats)
        return statistics.median(times[1:]), (busy_ms() - before) / repeats

    echo(1, 2)
    small_ms, small_busy_ms = echo(1, _SMALL_REPEATS)
    # Back to back, so that a shaper's allowance for bursts is used up.
    nbytes = _FIRST_BYTES
    while (large := echo(nbytes, 4))[0] < small_ms + _LONG_ENOUGH_MS and nbytes < _MOST_BYTES:
        nbytes *= 4
    sending_ms = max(large[0] - small_ms, 0.1 * large[0])
    handling_ms_per_byte = min(max(large[1] - small_busy_ms, 0), sending_ms) / 2 / nbytes
    handling_ms = min(small_busy_ms, 2 * small_ms) / 4
    return Link(small_ms / 2, nbytes / sending_ms, handling_ms, handling_ms_per_byte, medium)
