"""The final: everything races end to end, and the fastest that can be made safe and confirmed wins."""

from intarsia import progress
from intarsia.contracts.faults import Faults
from intarsia.contracts.judge import ROUNDING, Score
from intarsia.errors import InputError, ToleranceError, summarize
from intarsia.placement.search.contenders import (
    REFERENCE,
    Contender,
    inherit_times,
    race_at_ends,
    race_on_example,
    run_off,
)
from intarsia.placement.search.field import LARGE_BYTES, OUT_OF_TIME, QUICK_S, Field
from intarsia.runtime.executable import EAGER, Cover, obey, probe
from intarsia.runtime.plan import CHOSEN, RUNNER_UP

_FINALISTS_AT_ENDS = 3
# A contender this much slower on the example is not raced at the ends of the ranges.
_FAR_BEHIND = 2.0
_CLOSE = 1.5
_MOST_ON_A_DEVICE = 4
_ROOM_FOR_TWO_BYTES = 3 * LARGE_BYTES


def decide(field: Field) -> Contender:
    """The best contender that is made of pieces. The original's outcome says if it beat that one."""
    winner = _best_of_pieces(field)
    original, evidence = field.original, field.evidence
    if original.outcome:
        return winner
    are_at_ends = original.at_ends and winner.at_ends
    if original.rank > winner.rank if are_at_ends else original.relative > winner.relative:
        original.outcome = REFERENCE
        return winner
    if objection := original.model.objection():
        original.outcome = f"ruled out: {objection}"
        return winner
    original.score = Score(original.model.error_on(evidence.cases))
    if evidence.accuracy.allows(original.score.error):
        original.outcome, winner.outcome = CHOSEN, RUNNER_UP
    else:
        original.outcome = "too inexact"
    return winner


def _best_of_pieces(field: Field) -> Contender:
    graph, evidence = field.graph, field.evidence
    if field.large and graph.device.type == "cpu" and graph.weight_bytes < _ROOM_FOR_TWO_BYTES:
        _recompile_close_leaders(field)
    if graph.device.type != "cpu":
        _free_stragglers(field)
    if running := [contender for contender in field.contenders if contender.executable]:
        progress.say(f"Racing {len(running)} contenders end to end")
        race_on_example(running, field.original, graph, evidence.example, field.race_s)
        raced = [contender for contender in field.eligible if contender.executable]
        best = sorted(raced, key=lambda contender: contender.relative)[:_FINALISTS_AT_ENDS]
        if best and not field.original.outcome:
            best.append(field.original)
        if len(near := [c for c in best if c.relative < _CLOSE * best[0].relative]) > 1:
            run_off(near, graph, evidence.example, field.race_s / 2)
        if best and evidence.range_ends and not field.large:
            close = [contender for contender in best if contender.relative < _FAR_BEHIND * best[0].relative]
            race_at_ends(close, graph, evidence.range_ends, field.race_s)
    for contender in field.contenders:
        contender.is_favourite = contender.name == field.favourite
    while leader := min(field.eligible, key=lambda contender: contender.rank, default=None):
        if leader.faults is None:
            _make_safe(field, leader)
        elif _confirm(field, leader):
            return leader
    # Eager is the last resort even when the caller excluded it: a wrong answer never ships.
    last = field.enter(field.examine("eager (last resort)", field.support.cover(EAGER), {}))
    if last.score is not None and _confirm(field, last):
        return last
    if last.score is not None and last.score.error > ROUNDING and last.worst_case in evidence.hard:
        raise ToleranceError(
            f"On padded rows or flat pictures, the exported graph is off by {last.score.error:.1e}. The "
            "model takes another path there than when exported, so optimize the submodules below that branch."
        )
    raise ToleranceError(
        f"Nothing stays within the tolerance {evidence.accuracy}, not even the graph on PyTorch's own "
        f"operators ({last.outcome}). Raise the tolerance."
    )


def _free_stragglers(field: Field) -> None:
    """Each holds weights and working memory on the device. Their first race is enough to rank them."""
    leaders = sorted(field.eligible, key=lambda contender: contender.relative)[:_MOST_ON_A_DEVICE]
    for contender in field.contenders:
        if contender not in leaders:
            contender.executable = None


def _recompile_close_leaders(field: Field) -> None:
    """A large model's contenders have only raced apart, which can't settle a small difference."""
    leaders = sorted(field.eligible, key=lambda contender: contender.relative)[:2]
    if len(leaders) == 2 and leaders[1].relative < _CLOSE * leaders[0].relative:
        for contender in leaders:
            if field.compile_guess(contender.cover) < max(field.deadline.left_s / 4, QUICK_S):
                contender.executable = contender.build(field.graph)


def _make_safe(field: Field, leader: Contender) -> None:
    """Probe the leader's operators, and put a guarded version in its place if they break a contract."""
    needs_s = field.compile_guess(leader.cover) * field.slowness
    if needs_s > max(field.deadline.left_s, 1) and len(field.eligible) > 1:
        leader.outcome = f"{OUT_OF_TIME}: no budget was left to probe its operators"
        return
    found = probe(field.graph, leader.cover)
    if not found:
        leader.faults = {}
        return
    progress.say(f"Guarding {leader.name} against the contracts that it breaks")
    cover, faults = obey(field.graph, leader.cover, found)
    safe = field.examine(leader.name, cover, faults)
    if safe.failure:
        # The backend can't run the guards themselves.
        cover = tuple(
            EAGER if node.name in found else choice
            for node, choice in zip(field.graph.nodes, cover, strict=True)
        )
        safe = field.examine(leader.name, cover, {})
    record_moves(field, leader.cover, safe.cover, found)
    field.contenders.remove(leader)
    if leader.executable and safe.executable:
        safe.guard_cost = (
            inherit_times(safe, leader, field.graph, field.evidence.example, field.race_s / 2) - 1
        )
        field.contenders.append(safe)
    else:
        field.enter(safe)


def record_moves(field: Field, before: Cover, after: Cover, found: Faults) -> None:
    for node, was, now in zip(field.graph.nodes, before, after, strict=True):
        if was != now:
            field.support.refuse(
                was.backend, [node], str(min(found[node.name], key=lambda fault: (fault.is_guardable, fault)))
            )


def _confirm(field: Field, contender: Contender) -> bool:
    evidence = field.evidence
    assert contender.score is not None
    if evidence.held_out:
        progress.say(f"Confirming {contender.name} on {len(evidence.held_out)} held-out samples")
    executable = contender.executable or contender.build(field.graph)
    try:
        score = evidence.confirm(executable, contender.score)
    except InputError:
        raise
    except Exception as error:
        contender.outcome = f"failed on a held-out sample: {summarize(error)}"
        return False
    if not evidence.accuracy.allows(score.error):
        contender.outcome = f"too inexact on a held-out sample: {score.error:.1e}"
        return False
    contender.executable, contender.confirmed, contender.outcome = executable, score, CHOSEN
    return True
