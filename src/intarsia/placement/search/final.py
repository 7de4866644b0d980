"""The final in this process: everything races end to end, and the best also at the ends of the ranges."""

from collections.abc import Sequence
from dataclasses import astuple

from intarsia import progress
from intarsia.placement.contest.contender import Original
from intarsia.placement.pieces.costs import QUICK_S
from intarsia.placement.search.field import LARGE_BYTES, Covering, LocalField
from intarsia.runtime.plan import CHOSEN, RUNNER_UP
from intarsia.timing import Estimate

_FINALISTS_AT_ENDS = 3
# A contender this much slower on the example is not raced at the ends of the ranges.
_FAR_BEHIND = 2.0
_CLOSE = 1.5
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
    if running := [contender for contender in field.contenders if contender.executable]:
        progress.say(f"Racing {len(running)} contenders end to end")
        field.race_on_example([field.original, *running], field.race_s)
        if best := [contender for contender in field.leaders if contender.executable][:_FINALISTS_AT_ENDS]:
            _race_finalists(field, best if field.original.outcome else [*best, field.original])
    for contender in field.contenders:
        if contender.name == field.favourite:
            contender.handicap = 1 / _FAVOUR
    winner = field.winner()
    winner.outcome = RUNNER_UP if field.original_wins() else CHOSEN
    return winner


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
    close = [finalist for finalist in finalists if finalist.relative < _FAR_BEHIND * first.relative]
    for case in () if field.large else ends:
        result = field.race(close, case, field.race_s / len(ends))
        for finalist in close:
            finalist.at_ends.append(1 / result.speedup(finalist.name, over=first.name).median)
            finalist.ends_ms.append(result.latency_ms(finalist.name).median)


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
