"""Whole ways to run a graph: compiled, checked against the evidence, and raced."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import torch

from intarsia.contracts.faults import Faults
from intarsia.contracts.judge import Score
from intarsia.errors import InputError, summarize
from intarsia.graph.ir import Graph
from intarsia.placement.verification.evidence import Case, Evidence
from intarsia.placement.verification.user_model import UserModel
from intarsia.runtime.executable import Compile, Cover, Executable, compile_region
from intarsia.timing import Estimate, finished, race

ORIGINAL = "original model"
REFERENCE = "the reference"
CAPTURED = ", captured"
"""Ends the name of a contender that runs from a captured graph, such as a CUDA graph."""
OUT_OF_MEMORY = "failed: the device ran out of memory"
# Entry points that run alike share their packed weights, which is worth this much time.
_FAVOUR = 1.1


@dataclass(eq=False)
class Contender:
    """`outcome` is empty for as long as it may still win."""

    name: str
    cover: Cover = ()
    outcome: str = ""
    executable: Executable | None = None
    # None until the backend has been probed, which only finalists are.
    faults: Faults | None = None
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
    guard_cost: float | None = None
    piece_errors: list[float] = field(default_factory=list)
    is_favourite: bool = False

    @property
    def is_captured(self) -> bool:
        return self.name.endswith(CAPTURED)

    def build(self, graph: Graph, compile: Compile = compile_region) -> Executable:
        executable = Executable(graph, self.cover, self.faults, compile)
        return executable.captured() if self.is_captured else executable

    def call_on(self, case: Case) -> Callable[[], object]:
        assert self.executable is not None
        return partial(self.executable, case.inputs, case.sizes)

    @property
    def is_exact(self) -> bool:
        return not any(choice.rounds for choice in self.cover)

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better. The example counts as much as all the ends of the ranges together."""
        time = self.relative * statistics.geometric_mean(self.at_ends or [1])
        return not self.at_ends, time / _FAVOUR if self.is_favourite else time


class Original(Contender):
    """The user's model as it is, which every other contender's time is relative to."""

    def __init__(self, model: UserModel, competes: bool) -> None:
        super().__init__(ORIGINAL, outcome="" if competes else REFERENCE, relative=1.0)
        self.model = model

    def call_on(self, case: Case) -> Callable[[], object]:
        return self.model.call_on(case)


def examine(
    name: str,
    graph: Graph,
    cover: Cover,
    evidence: Evidence,
    compile: Compile,
    faults: Faults | None = None,
    plain: Executable | None = None,
) -> Contender:
    """Compile a cover, or capture it as `plain` runs it, and run it on the cases that plans are chosen on."""
    contender = Contender(name, cover, faults=faults, worst_case=evidence.example)
    scores = []
    try:
        contender.executable = plain.captured() if plain else contender.build(graph, compile)
        if contender.is_captured:
            # A shape's first call is not captured.
            for case in evidence.choosing:
                contender.executable(case.inputs, case.sizes)
        for contender.worst_case in evidence.choosing:
            scores += evidence.scores(contender.executable, [contender.worst_case])
    except InputError:
        raise
    except Exception as error:
        contender.executable, contender.failure = None, f"{error} {error.__cause__}"
        contender.outcome = f"failed: {summarize(error)}"
        if any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
            # No operator is at fault.
            contender.failure, contender.outcome = "", OUT_OF_MEMORY
        return contender
    contender.score = Score.worst(scores)
    contender.worst_case = max(zip(scores, evidence.choosing, strict=True), key=lambda pair: pair[0].error)[1]
    if objection := evidence.objection(contender.score):
        contender.outcome = f"too inexact: {objection}"
    return contender


def race_on_example(
    contenders: Sequence[Contender], original: Original, graph: Graph, case: Case, seconds: float
) -> None:
    result = race(_calls([original, *contenders], graph, case), seconds)
    for contender in (original, *contenders):
        contender.latency = result.latency_ms(contender.name)
        contender.relative = 1 / result.speedup(contender.name, over=ORIGINAL).median


def run_off(contenders: Sequence[Contender], graph: Graph, case: Case, seconds: float) -> None:
    """Race the leaders alone. Beside slow contenders they got too few rounds to be told apart."""
    first, result = contenders[0], race(_calls(contenders, graph, case), seconds)
    assert first.latency is not None
    for contender in contenders[1:]:
        ratio = result.speedup(first.name, over=contender.name)
        contender.relative = first.relative * ratio.median
        contender.latency = Estimate(*(first.latency.median * share for share in astuple(ratio)))


def inherit_times(heir: Contender, source: Contender, graph: Graph, case: Case, seconds: float) -> float:
    """Scale the source's times by how the heir compares with it, and return that ratio."""
    assert source.latency is not None
    calls = {label: _calls([c], graph, case)[c.name] for label, c in (("heir", heir), ("source", source))}
    ratio = race(calls, seconds).speedup("source", over="heir").median
    heir.latency = Estimate(*(ms * ratio for ms in astuple(source.latency)))
    heir.relative, heir.at_ends = source.relative * ratio, source.at_ends
    heir.ends_ms = source.ends_ms
    return ratio


def race_at_ends(contenders: Sequence[Contender], graph: Graph, ends: Sequence[Case], seconds: float) -> None:
    first = contenders[0]
    for case in ends:
        result = race(_calls(contenders, graph, case), seconds / len(ends))
        for contender in contenders:
            contender.at_ends.append(1 / result.speedup(contender.name, over=first.name).median)
            contender.ends_ms.append(result.latency_ms(contender.name).median)


def _calls(contenders: Sequence[Contender], graph: Graph, case: Case) -> Mapping[str, Callable[[], object]]:
    return {contender.name: finished(contender.call_on(case), graph.device) for contender in contenders}
