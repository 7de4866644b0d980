"""From a list of kernel launches to the dependency graph that the placement solver takes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from intarsia.errors import InputError, suggest
from intarsia.files.settings import Settings, read_document, validate
from intarsia.hardware.links import Link
from intarsia.placement.ptx.analysis import Accesses
from intarsia.placement.split.problem import HOST, Operator, Problem, Value


class Launch(Settings):
    """An argument is a buffer's name, a list of names for a structure, or anything else for a plain value."""

    kernel: str
    args: list[object]
    ms: dict[str, PositiveFloat] = Field(default_factory=dict)


class LinkSpeed(Settings):
    latency_ms: PositiveFloat = 0.02
    gb_per_s: PositiveFloat = 25


class Launches(Settings):
    """`buffers` has sizes in bytes."""

    launches: list[Launch]
    buffers: dict[str, NonNegativeInt] = Field(default_factory=dict)
    link: LinkSpeed = LinkSpeed()


@dataclass(frozen=True)
class Edge:
    """The launch at `end` waits for the one at `start`. `buffer` is empty for an indirect kernel's edges."""

    start: int
    end: int
    buffer: str
    kind: Literal["read after write", "write after write", "write after read", "indirect"]
    bytes: int


def read_launches(path: Path) -> Launches:
    data = read_document(path)
    return validate({"launches": data} if isinstance(data, list) else data, Launches, str(path))


def dependencies(launches: Launches, kernels: Mapping[str, Accesses]) -> list[Edge]:
    edges: list[Edge] = []
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    barrier = 0
    for index, launch in enumerate(launches.launches):
        reads, writes = _buffers(index, launch, kernels)
        for name in sorted(reads | writes):
            if name in writer:
                # A kernel may write only a part of a buffer, so the rest must be there too.
                kind: Literal["read after write", "write after write"]
                kind = "read after write" if name in reads else "write after write"
                edges.append(Edge(writer[name], index, name, kind, launches.buffers.get(name, 0)))
            if name in writes:
                for reader in readers.pop(name, []):
                    edges.append(Edge(reader, index, name, "write after read", 0))
                writer[name] = index
            else:
                readers.setdefault(name, []).append(index)
        if kernels[launch.kernel].indirect:
            edges += [Edge(earlier, index, "", "indirect", 0) for earlier in range(barrier, index)]
            barrier = index
        elif index and kernels[launches.launches[barrier].kernel].indirect:
            edges.append(Edge(barrier, index, "", "indirect", 0))
    return edges


def as_problem(launches: Launches, edges: Sequence[Edge]) -> Problem | None:
    """None unless the launches have times."""
    if not (devices := sorted({device for launch in launches.launches for device in launch.ms})):
        return None
    if untimed := [index for index, launch in enumerate(launches.launches) if not launch.ms]:
        raise InputError(
            f"Launch {untimed[0]} has no ms. To place the launches, give each a time on some device."
        )
    # An indirect kernel may reach any buffer, so nothing that it is ordered with can leave its device.
    total_ms = sum(max(launch.ms.values()) for launch in launches.launches)
    unbounded = int(1e6 * launches.link.gb_per_s * total_ms * 10)
    readers: dict[tuple[int, str, int], list[int]] = {}
    for edge in edges:
        nbytes = unbounded if edge.kind == "indirect" else edge.bytes
        readers.setdefault((edge.start, edge.buffer, nbytes), []).append(edge.end)
    link = Link(launches.link.latency_ms, launches.link.gb_per_s * 1e6)
    operators = [Operator(tuple(each.ms.get(d, math.inf) for d in devices)) for each in launches.launches]
    values = [Value(maker, tuple(indices), nbytes) for (maker, _, nbytes), indices in readers.items()]
    links = dict.fromkeys(itertools.permutations(range(HOST, len(devices)), 2), link)
    return Problem(devices, operators, values, links)


def _buffers(index: int, launch: Launch, kernels: Mapping[str, Accesses]) -> tuple[set[str], set[str]]:
    if (kernel := kernels.get(launch.kernel)) is None:
        raise InputError(
            f"Launch {index} names no kernel of the PTX: {launch.kernel!r}. {suggest(launch.kernel, kernels)}"
        )
    if len(launch.args) != kernel.parameters:
        raise InputError(
            f"Launch {index} gives {launch.kernel} {len(launch.args)} arguments, and it has "
            f"{kernel.parameters}. Write null or a number for each that is no buffer."
        )

    def named(indices: Sequence[int]) -> set[str]:
        given = (argument if isinstance(argument := launch.args[at], list) else [argument] for at in indices)
        return {name for names in given for name in names if isinstance(name, str)}

    reads, writes = named(kernel.reads), named(kernel.writes)
    return reads.union(kernel.variables_read), writes.union(kernel.variables_written)
