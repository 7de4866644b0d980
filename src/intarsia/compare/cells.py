"""What a comparison measures, and when two of its figures count as different. Plain data, with no torch."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, PositiveInt

from intarsia.timing import Estimate

BASELINE, PLAN = "eager", "intarsia"
Status = Literal["ok", "inexact", "unsupported", "failed", "crash", "timeout", "out_of_memory"]
Times = Annotated[list[Annotated[FiniteFloat, Field(gt=1e-9, lt=1e12)]], Field(min_length=1, max_length=100)]
LEAST_ROUNDS = 6
"""With fewer, no interval of a median reaches 95%."""
# Two processes that run the same code differ by a few percent for life, which more rounds never average out.
PAIRED_MARGIN = 1.1
# Between races, the machine's own speed drifts too.
UNPAIRED_MARGIN = 1.5


@dataclass(frozen=True)
class Block:
    kind: str
    depth: PositiveInt
    width: PositiveInt

    def __str__(self) -> str:
        return f"{self.kind} x{self.depth}, width {self.width}"


@dataclass(frozen=True)
class Machine:
    name: str
    processor: str
    threads: int
    memory_bytes: int
    system: str
    versions: dict[str, str]
    device: str = "cpu"
    device_memory_bytes: int | None = None


@dataclass
class Cell:
    """One backend on one model at one batch size. `rounds_ms` has its times in each race that it ran in."""

    model: str
    backend: str
    batch: PositiveInt
    machine: str
    status: Status = "ok"
    detail: str = ""
    block: Block | None = None
    inputs: str = ""
    error: FiniteFloat | None = None
    compile_s: FiniteFloat | None = None
    peak_memory_bytes: int | None = None
    compile_memory_bytes: int | None = None
    cpu_percent: FiniteFloat | None = None
    rounds_ms: dict[str, Times] = field(default_factory=dict)
    peak_device_memory_bytes: int | None = None

    @property
    def latency(self) -> Estimate | None:
        times = [time for rounds in self.rounds_ms.values() for time in rounds]
        return Estimate.of(times) if times else None

    @property
    def competes(self) -> bool:
        """A wrong answer wins nothing."""
        return self.status == "ok" and bool(self.rounds_ms)


@dataclass(frozen=True)
class Speedup(Estimate):
    margin: float

    @property
    def is_faster(self) -> bool:
        return self.low > self.margin


def speedup(cell: Cell, over: Cell) -> Speedup:
    """Round by round where the two raced together, and else from the ends of their intervals."""
    ratios = [
        theirs / ours
        for race, times in cell.rounds_ms.items()
        for ours, theirs in zip(times, over.rounds_ms.get(race, ()), strict=False)
    ]
    if len(ratios) >= LEAST_ROUNDS:
        return Speedup(**vars(Estimate.of(ratios)), margin=PAIRED_MARGIN)
    latency, other = cell.latency, over.latency
    assert latency is not None and other is not None
    low, high = other.low / latency.high, other.high / latency.low
    return Speedup(other.median / latency.median, low, high, UNPAIRED_MARGIN)
