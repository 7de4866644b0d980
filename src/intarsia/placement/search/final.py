"""The final in this process: the leaders race end to end, and the best also at the ends of the ranges."""

from collections.abc import Sequence
from dataclasses import astuple

from intarsia import progress
from intarsia.placement.contest.contender import Original
from intarsia.placement.pieces.costs import QUICK_S
from intarsia.placement.search.field import LARGE_BYTES, Covering, LocalField
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.plan import CHOSEN, RUNNER_UP
from intarsia.timing import Estimate

_FINALISTS_AT_ENDS = 3
# A contender this much slower on the example races no more.
_FAR_BEHIND = 2.0
_CLOSE, _CLOSE_AMONG_KIN = 1.5, 1.25
# Entry points that run alike share their packed weights, which is worth this much time.
_FAVOUR = 1.1
_MOST_ON_A_DEVICE = 4
_ROOM_FOR_TWO_BYTES = 3 * LARGE_BYTES


def decide(field: LocalField) -> Covering:
    """The best contender that is made of pieces. The original's outcome says if it beat that one."""
    if field.graph.device.type != "cpu":
        _free_stragglers(field)
    elif field.large and field.graph.weight_bytes < _ROOM_FOR_TWO_BYTES:
        _recompile_close_leaders(field)
    running = _within_reach(field)
    if running and _has_time(field, [field.original, *running], [field.evidence.example]):
        progress.say(f"Racing {len(running) + 1} contenders end to end")
        leader, before = running[0], running[0].relative
        field.race_on_example([field.original, *running], field.race_s)
        for contender in field.contenders:
            if contender not in running:
                # It keeps its distance from the leader, against which it was measured.
                contender.relative *= leader.relative / before
        best = sorted(running, key=lambda contender: contender.relative)[:_FINALISTS_AT_ENDS]
        _race_finalists(field, best if field.original.outcome else [*best, field.original])
    for contender in field.contenders:
        if contender.name == field.favourite:
            contender.handicap = 1 / _FAVOUR
    winner = field.winner()
    winner.outcome = RUNNER_UP if field.original_wins() else CHOSEN
    return winner


def _within_reach(field: LocalField) -> list[Covering]:
    """The fastest first. Their first race is enough to rank the others."""
    ready = [contender for contender in field.leaders if contender.executable]
    return [contender for contender in ready if contender.relative < _FAR_BEHIND * ready[0].relative]


def _has_time(field: LocalField, racers: Sequence[Covering | Original], cases: Sequence[Case]) -> bool:
    """For the shortest races, which take a call of each to warm up, and the least rounds."""
    round_s = field.model_s(cases) * sum(min(racer.relative, 1) for racer in racers)
    return (1 + field.least_rounds) * round_s <= max(field.unclaimed_s, QUICK_S)


def _race_finalists(field: LocalField, finalists: Sequence[Covering | Original]) -> None:
    first, ends = finalists[0], field.evidence.range_ends
    assert first.latency is not None
    if len(near := [finalist for finalist in finalists if finalist.relative < _CLOSE * first.relative]) > 1:
        # A run-off, since beside slow contenders they got too few rounds to be told apart.
        result = field.race(near, field.evidence.example, field.race_s / 2)
        for finalist in near[1:]:
            ratio = result.speedup(first.name, over=finalist.name)
            finalist.relative = first.relative * ratio.median
            finalist.latency = Estimate(*(first.latency.median * share for share in astuple(ratio)))
    close = [
        finalist for finalist in finalists if finalist.relative < _reach(finalist, first) * first.relative
    ]
    if field.large or not (len(close) > 1 or field.reports_ends) or not _has_time(field, close, ends):
        return
    for case in ends:
        result = field.race(close, case, field.race_s / len(ends))
        for finalist in close:
            finalist.at_ends.append(1 / result.speedup(finalist.name, over=first.name).median)
            finalist.ends_ms.append(result.latency_ms(finalist.name).median)


def _reach(finalist: Covering | Original, first: Covering | Original) -> float:
    """How far behind it may be on the example. Plans on the same backends change alike with the size."""
    ours, theirs = (
        {c.backend for c in x.cover} if isinstance(x, Covering) else None for x in (finalist, first)
    )
    return _CLOSE_AMONG_KIN if ours == theirs else _FAR_BEHIND


def _free_stragglers(field: LocalField) -> None:
    """Each holds weights and working memory on the device. Their first race is enough to rank them."""
    leaders = field.leaders[:_MOST_ON_A_DEVICE]
    for contender in field.contenders:
        if contender not in leaders:
            contender.executable = None


def _recompile_close_leaders(field: LocalField) -> None:
    """A large model's contenders have only raced apart, which can't settle a small difference."""
    leaders = field.leaders[:2]
    if len(leaders) == 2 and leaders[1].relative < _CLOSE * leaders[0].relative:
        for contender in leaders:
            if field.compile_guess(contender.cover) < max(field.deadline.left_s / 4, QUICK_S):
                field.prepare(contender)
