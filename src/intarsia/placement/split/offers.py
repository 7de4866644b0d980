"""Choosing each device's backend and precision for each segment, within the error budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts.judge import Score
from intarsia.errors import summarize
from intarsia.graph.ir import Node
from intarsia.placement.pieces import costs, solver
from intarsia.placement.pieces.support import Support, exact_nodes
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.survey import Survey, Timings
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.executable import EAGER, Choice, Executable
from intarsia.timing import Deadline

_HAND_OVER_MS = 0.15
# One runtime's whole graph is faster than its pieces add up to, so a change of backend must gain this share.
_HAND_OVER_SHARE = 0.01
_WORTH_ITS_ERROR = 0.97


@dataclass(frozen=True)
class Offer:
    """What one device would do with the whole graph: a choice for each node, and a time for each operator."""

    choices: Mapping[Node, Choice]
    ms: Sequence[float]


def ever_safer_offers(
    operators: Operators,
    survey: Survey,
    timings: Sequence[Timings],
    evidence: Evidence,
    deadline: Deadline,
    notes: list[str],
) -> Iterator[list[Offer]]:
    """An offer for each device. Each later round is for when the one before turned out too inexact."""
    errors: dict[Choice, Sequence[float]] = {}
    budget = evidence.limit
    for choice in _tempting(timings):
        try:
            errors[choice], allowed = _errors(operators, survey.segments, choice, evidence, deadline)
            budget = min(budget, allowed)
        except Exception as error:
            why = summarize(error)
            notes.append(f"{choice} is not used, since its error can't be measured on this host: {why}.")
    tried: list[list[Offer]] = []
    exact = exact_nodes(operators.graph, operators.entry)
    for share in (1, 0.5, 0):
        known = errors if share else {}
        offers = [_offer(operators, survey, timed, known, share * budget, exact) for timed in timings]
        if offers not in tried:
            tried.append(offers)
            yield offers
    if any(choice != EAGER for offer in tried[-1] for choice in offer.choices.values()):
        notes.append("Everything runs eagerly, since the other backends failed or gave wrong answers.")
        yield [Offer(dict.fromkeys(offer.choices, EAGER), offer.ms) for offer in tried[-1]]


def _tempting(timings: Sequence[Timings]) -> list[Choice]:
    """The reduced precisions that would make some device faster."""
    found: set[Choice] = set()
    for timed in timings:
        exact = [min((ms for c, ms in row.items() if not c.rounds), default=0) for row in timed.ms]
        for choice in {choice for row in timed.ms for choice in row if choice.rounds}:
            total = sum(min(row.get(choice, ms), ms) for row, ms in zip(timed.ms, exact, strict=True))
            if total < _WORTH_ITS_ERROR * sum(exact):
                found.add(choice)
    return sorted(found)


def _errors(
    operators: Operators, segments: Sequence[slice], choice: Choice, evidence: Evidence, deadline: Deadline
) -> tuple[list[float], float]:
    """What each segment adds to the error, and how much is allowed. The workers' weights are made up."""
    graph = operators.graph
    support = Support(graph, operators.entry, {choice.backend: backends.find(choice.backend)}, False)
    scores = evidence.scores(Executable(graph, cover := support.cover(choice)), evidence.choosing)
    score, errors = Score.worst(scores), [found.error for found in scores]
    worst = evidence.choosing[errors.index(max(errors))]
    allowed = evidence.allowed_error(score)
    # If the whole model fits the budget, an even share for each segment is exact enough.
    until = deadline if score.error > allowed else Deadline(0)
    return costs.segment_errors(graph, evidence, segments, cover, worst, 0.999 * score.error, until), allowed


def _offer(
    operators: Operators,
    survey: Survey,
    timings: Timings,
    errors: Mapping[Choice, Sequence[float]],
    budget: float,
    exact: set[Node],
) -> Offer:
    options = []
    for index, row in enumerate(timings.ms):
        may_round = not exact.issuperset(operators.graph.nodes[survey.segments[index]])
        usable = [choice for choice in row if not choice.rounds or (may_round and choice in errors)]
        options.append([solver.Option(*c, row[c], errors[c][index] if c in errors else 0) for c in usable])
    switch_ms = _HAND_OVER_MS + _HAND_OVER_SHARE * sum(min(row.values(), default=0) for row in timings.ms)
    runnable = [offered for offered in options if offered]
    path = solver.solve(runnable, lambda previous, _: switch_ms if previous else 0, budget)
    assert path is not None
    chosen, choices, ms = iter(path.options), {}, []
    for offered, segment, shares in zip(options, survey.segments, timings.shares, strict=True):
        option = next(chosen) if offered else solver.Option(*EAGER, math.inf)
        for node in operators.graph.nodes[segment]:
            choices[node] = Choice(option.backend, FULL_PRECISION if node in exact else option.precision)
        ms += [option.ms * share / sum(shares) for share in shares]
    return Offer(choices, ms)
