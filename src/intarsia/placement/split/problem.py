"""The placement problem, in numbers alone, and what an assignment of it costs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from intarsia.hardware.links import Link

HOST = -1
"""The caller, which has the inputs and wants the outputs."""
Objective: TypeAlias = Literal["latency", "throughput"]
Assignment: TypeAlias = tuple[int, ...]
"""A device for each operator."""


@dataclass(frozen=True)
class Operator:
    """`ms` has a time for each device, and is infinite where it can't run."""

    ms: tuple[float, ...]
    weights: tuple[str, ...] = ()
    working_bytes: int = 0


@dataclass(frozen=True)
class Value:
    """A tensor, or with no bytes a mere order between operators. An input has no maker."""

    maker: int | None
    readers: tuple[int, ...]
    nbytes: int
    is_returned: bool = False


@dataclass(frozen=True)
class Problem:
    """Operators come after those that they depend on.

    Each of `shared` lists devices that take turns, since they have a core in common. With a `source`, the
    inputs reach the other devices only through that one.
    """

    devices: Sequence[str]
    operators: Sequence[Operator]
    values: Sequence[Value]
    links: Mapping[tuple[int, int], Link]
    weight_bytes: Mapping[str, int] = field(default_factory=dict)
    memory_bytes: Mapping[int, int] = field(default_factory=dict)
    shared: Sequence[frozenset[int]] = ()
    source: int = HOST

    def resources_of(self, device: int) -> list[str]:
        shared = [f"shared cores {number}" for number, group in enumerate(self.shared) if device in group]
        return shared or ([] if device == HOST else [self.devices[device]])

    def transfer_loads(self, start: int, end: int, nbytes: int) -> Iterator[tuple[str, float]]:
        """The time that one transfer takes from each resource."""
        link = self.links[start, end]
        yield link.medium or f"link {start} to {end}", link.transfer_ms(nbytes)
        for resource in (*self.resources_of(start), *self.resources_of(end)):
            yield resource, link.handling_for(nbytes)

    def transfers(self, assignment: Assignment) -> Iterator[tuple[int, int, int]]:
        """From where to where, and how many bytes. A value goes once to each device that reads it."""
        for value in self.values:
            start = self.source if value.maker is None else assignment[value.maker]
            ends = {assignment[reader] for reader in value.readers}
            if value.maker is None and start != HOST:
                yield HOST, start, value.nbytes
            if value.is_returned and value.maker is not None:
                ends.add(HOST)
            yield from ((start, end, value.nbytes) for end in ends - {start})

    def bytes_on(self, device: int, assignment: Assignment) -> int:
        """Its weights, and the activations of its largest operator."""
        placed = [op for op, chosen in zip(self.operators, assignment, strict=True) if chosen == device]
        weights = {name for op in placed for name in op.weights}
        return self.bytes_of(weights) + max((op.working_bytes for op in placed), default=0)

    def bytes_of(self, weights: Iterable[str]) -> int:
        return sum(self.weight_bytes[name] for name in weights)

    def cost(self, assignment: Assignment) -> "Cost":
        """Infinite if an operator can't run where it is put, or if a device's memory is exceeded."""
        loads: dict[str, float] = defaultdict(float)
        busy_ms = [0.0] * len(self.devices)
        for operator, device in zip(self.operators, assignment, strict=True):
            busy_ms[device] += operator.ms[device]
        for device, ms in enumerate(busy_ms):
            if device in self.memory_bytes and self.bytes_on(device, assignment) > self.memory_bytes[device]:
                return Cost(math.inf, {self.devices[device]: math.inf})
            for resource in self.resources_of(device):
                loads[resource] += ms
        latency_ms = sum(busy_ms)
        for start, end, nbytes in self.transfers(assignment):
            latency_ms += self.links[start, end].transfer_ms(nbytes)
            for resource, ms in self.transfer_loads(start, end, nbytes):
                loads[resource] += ms
        return Cost(latency_ms, dict(loads))

    def corrected(self, assignment: Assignment, stage_ms: Sequence[float]) -> "Problem":
        """With each stage's operators scaled to its real time, and a device's others by its average.

        A first time beyond those of the stages is that of passing on the inputs.
        """
        ms, groups = [list(operator.ms) for operator in self.operators], self.stages(assignment)
        timed = list(zip(groups, stage_ms[len(stage_ms) - len(groups) :], strict=True))
        for device in set(assignment):
            here = [(group, took) for group, took in timed if assignment[group[0]] == device]
            expected = [sum(ms[index][device] for index in group) for group, _ in here]
            factors = [sum(took for _, took in here) / sum(expected)] * len(ms)
            for (group, took), expected_ms in zip(here, expected, strict=True):
                for index in group:
                    factors[index] = took / expected_ms
            for row, factor in zip(ms, factors, strict=True):
                row[device] *= factor
        pairs = zip(self.operators, ms, strict=True)
        return replace(self, operators=[replace(operator, ms=tuple(row)) for operator, row in pairs])

    def all_on(self, device: int) -> Assignment:
        return (device,) * len(self.operators)

    def stages(self, assignment: Assignment) -> list[list[int]]:
        """Few groups of operators, each on one device, in an order in which they can run."""
        needs: list[set[int]] = [set() for _ in self.operators]
        for value in self.values:
            for reader in value.readers:
                needs[reader] |= {value.maker} - {None, reader}  # type: ignore[arg-type]
        waiting, stages = list(range(len(assignment))), []
        done: set[int] = set()
        while waiting:
            stage = []
            for index in waiting:
                if assignment[index] == assignment[waiting[0]] and needs[index] <= done:
                    stage.append(index)
                    done.add(index)
            stages.append(stage)
            waiting = [index for index in waiting if index not in done]
        return stages


@dataclass(frozen=True)
class Cost:
    """One request's time alone, with nothing overlapped, and the time that it takes from each resource."""

    latency_ms: float
    loads_ms: Mapping[str, float]

    @property
    def interval_ms(self) -> float:
        """The time between results when the pipeline is full."""
        return max(self.loads_ms.values())

    def under(self, objective: Objective) -> float:
        return self.latency_ms if objective == "latency" else self.interval_ms


def replicas(problem: Problem) -> list[int]:
    """The devices that can each hold the whole model and work at once, the fastest first."""
    costs = [problem.cost(problem.all_on(device)) for device in range(len(problem.devices))]
    intervals = {device: cost.interval_ms for device, cost in enumerate(costs)}
    able = sorted((d for d in intervals if math.isfinite(intervals[d])), key=intervals.__getitem__)
    teams = []
    # A large set of cores is the fastest alone, but its parts may be faster together.
    for first in able:
        team = [first]
        for device in able:
            if all(set(problem.resources_of(device)).isdisjoint(problem.resources_of(d)) for d in team):
                team.append(device)
        teams.append(sorted(team, key=intervals.__getitem__))
    return min(teams, key=lambda team: joint_interval_ms([costs[d] for d in team]), default=[])


def joint_interval_ms(routes: Sequence[Cost]) -> float:
    """The time between results when each route in turn takes all the requests that it has room for."""
    used: dict[str, float] = defaultdict(float)
    total = 0.0
    for route in routes:
        rate = min((1 - used[resource]) / ms for resource, ms in route.loads_ms.items() if ms > 0)
        for resource, ms in route.loads_ms.items():
            used[resource] += rate * ms
        total += rate
    return 1 / total
