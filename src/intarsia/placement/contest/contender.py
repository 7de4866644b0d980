"""A whole way to run a graph, and what has been found out about it."""

import math
import statistics
from dataclasses import dataclass, field

from intarsia.contracts.judge import Score
from intarsia.placement.verification.evidence import Case
from intarsia.timing import Estimate

ORIGINAL = "original model"
REFERENCE = "the reference"
OUT_OF_MEMORY = "failed: the device ran out of memory"


@dataclass(eq=False)
class Contender:
    """`outcome` is empty for as long as it may still win."""

    name: str
    outcome: str = ""
    score: Score | None = None
    # With the held-out samples too, which only a leader gets.
    confirmed: Score | None = None
    worst_case: Case | None = None
    failure: str = ""
    latency: Estimate | None = None
    # Times as shares of a rival's in the same rounds, which cancels the machine's drift.
    relative: float = math.inf
    at_ends: list[float] = field(default_factory=list)
    ends_ms: list[float] = field(default_factory=list)
    # Its time counts so many times over.
    handicap: float = 1.0

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better. The example counts as much as all the ends of the ranges together."""
        time = self.relative * statistics.geometric_mean(self.at_ends or [1])
        return not self.at_ends, time * self.handicap

    def is_slower_than(self, rival: "Contender") -> bool:
        return self.rank > rival.rank if self.at_ends and rival.at_ends else self.relative > rival.relative


class Original(Contender):
    """The user's model as it is."""
