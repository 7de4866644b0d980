"""Entering each backend and precision in the field, the most promising first."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from intarsia import progress
from intarsia.backends.casting import CastingBackend
from intarsia.contracts.faults import Faults
from intarsia.contracts.judge import ROUNDING
from intarsia.placement.pieces.costs import QUICK_S
from intarsia.placement.search.bounds import Bounds
from intarsia.placement.search.field import Covering, LocalField
from intarsia.placement.search.ladder import Rung, climb
from intarsia.placement.search.mixes import try_mixes, try_overlays
from intarsia.placement.search.threads import try_fewer_threads
from intarsia.placement.verification.diagnosis import find_culprit
from intarsia.runtime.executable import EAGER, Choice, Cover, obey, probe

# A compiler gets so many of the covers that pass, unless their products cost this much more than the first's.
_MOST_COMPILED, _FAR_COSTLIER = 2, 2.5
_AS_IN_8_BITS = 0.8
_MOST_CULPRITS = 12
_TOO_COARSE = "ruled out: {} is too coarse for the tolerance"


def enter_candidates(field: LocalField, tries_all: bool) -> None:
    """Unless it `tries_all`, backends that are estimated to lose on the CPU are only listed."""
    guesses = {name: backend.compile_seconds(field.graph) for name, backend in field.support.backends.items()}
    waiting = sorted(guesses, key=guesses.__getitem__)
    if waiting[:1] == [EAGER.backend] and len(waiting) > 1 and guesses[waiting[1]] < QUICK_S:
        # The first backend is tried however little time is left, and eager gains nothing over the model.
        waiting[:2] = waiting[1::-1]
    if field.graph.device.type != "cpu":
        casting = [name for name in waiting if isinstance(field.support.backends[name], CastingBackend)]
        _try_ladder(field, {name: guesses[name] for name in casting})
        for name in waiting:
            if name not in casting:
                _try_backend(field, name, guesses[name])
        return
    bounds = Bounds(field, applies=not tries_all)
    for name in waiting:
        if estimate := bounds.against_backend(name, guesses[name]):
            field.enter(Covering(name, estimate))
            continue
        _try_backend(field, name, guesses[name])
        # A mix of its precisions is likelier to win than the next backend, so it doesn't wait.
        try_mixes(field, within=name)
    if estimate := bounds.against_mixing():
        field.enter(Covering("a mix of backends", estimate))
    else:
        try_mixes(field, within=None)
    try_overlays(field)
    try_fewer_threads(field)


def _try_ladder(field: LocalField, guesses: Mapping[str, float]) -> None:
    if not guesses:
        return
    offered = field.support.choices(next(iter(guesses)))
    coarse = [choice for choice in offered if field.evidence.accuracy.rules_out(choice.precision)]
    for choice in coarse:
        field.enter(Covering(str(choice), outcome=_TOO_COARSE.format(choice.precision)))
    rungs = climb(field, [choice for choice in offered if choice not in coarse])
    passing = [rung for rung in rungs if rung.passes]
    for rung in rungs:
        if EAGER.backend in guesses or not rung.passes:
            field.enter_with_twin(rung.contender)
        if EAGER.backend not in guesses or not rung.passes:
            rung.contender.executable = None
    for name, guess in guesses.items():
        if name == EAGER.backend:
            continue
        compiled: list[Rung] = []
        faults = None
        for rung in passing:
            contender, needed = Covering(rung.name_on(name)), not field.eligible
            if len(compiled) >= _MOST_COMPILED or (compiled and rung.cost > _FAR_COSTLIER * compiled[0].cost):
                contender.outcome = f"ruled out: {compiled[0].label} passes, and has quicker products"
            elif compiled and rung.cost < _AS_IN_8_BITS:
                # Rounding to 8 bits takes kernels of its own, so a wider type must get its turn.
                contender.outcome = f"ruled out: {compiled[0].label} passes, and is as narrow"
            elif needed or field.affords(guess):
                faults = _probe_ahead(field, name) if faults is None else faults
                cover = partial(rung.cover_on, name, field)
                contender = _try_whole(field, contender.name, name, cover, guess, needed, faults)
                if not contender.outcome:
                    compiled.append(rung)
            else:
                contender.outcome = field.out_of_time(guess)
            field.enter_with_twin(contender)


def _probe_ahead(field: LocalField, backend: str) -> Faults:
    """A cover that obeys the contracts from the start is compiled only once."""
    cover = field.support.cover(Choice(backend))
    found = probe(field.graph, cover)
    allowed, faults = obey(field.graph, cover, found)
    field.support.refuse_moved(cover, allowed, found)
    return faults


def _try_backend(field: LocalField, name: str, guess: float) -> None:
    evidence, support, is_first = field.evidence, field.support, not field.whole
    for choice in support.choices(name):
        needed, contender = not field.eligible, Covering(str(choice))
        if is_first:
            share = min([1.0, *(rival.relative for rival in field.eligible)])
            is_quick = guess < QUICK_S and field.has_overtime(guess + share * field.checking_s)
        else:
            is_quick = guess < QUICK_S and field.unclaimed_s > field.checking_s
        if evidence.accuracy.rules_out(choice.precision):
            contender.outcome = _TOO_COARSE.format(choice.precision)
        elif field.graph.nodes and all(chosen.backend != name for chosen in support.cover(choice)):
            contender.outcome = "it runs none of the nodes"
        elif needed or is_quick or field.affords(guess):
            contender = _try_whole(field, str(choice), name, partial(support.cover, choice), guess, needed)
        else:
            contender.outcome = field.out_of_time(guess)
        field.whole[choice] = field.enter_with_twin(contender)
        if contender.failure:
            return


def _try_whole(
    field: LocalField,
    name: str,
    backend: str,
    cover: Callable[[], Cover],
    guess: float,
    needed: bool,
    faults: Faults | None = None,
) -> Covering:
    """The backend on every node that it runs correctly. Those that it doesn't are found on the way."""
    progress.say(f"Compiling for {name}")
    for attempt in range(_MOST_CULPRITS):
        started = time.monotonic()
        contender = field.examine(name, cover(), faults)
        if attempt == 0 and guess > 2:
            took = time.monotonic() - started - field.checking_s
            field.slowness = max(field.slowness, min(3.0, took / guess))
        wrong = contender.score is not None and contender.score.error > max(ROUNDING, field.evidence.limit)
        faulty = backend != EAGER.backend and (contender.failure or (wrong and contender.is_exact))
        if not faulty or not (needed or field.affords(3 * guess)):
            break
        progress.say(f"{name} {'is wrong' if wrong else 'failed'}; looking for the node at fault")
        assert contender.worst_case is not None
        contender.executable = None
        if wrong and _refuse_narrowing(field, contender):
            continue
        found = find_culprit(field.graph, contender.cover, backend, contender.worst_case, contender.failure)
        if found is None:
            break
        field.support.refuse(backend, *found)
    return contender


def _refuse_narrowing(field: LocalField, contender: Covering) -> bool:
    """Narrowed float64 can spoil a result while each node alone looks right to the bisection."""
    faults, refused = probe(field.graph, contender.cover), False
    for node, choice in zip(field.graph.nodes, contender.cover, strict=True):
        if unguardable := [fault for fault in faults.get(node.name, ()) if not fault.is_guardable]:
            field.support.refuse(choice.backend, [node], str(min(unguardable)))
            refused = True
    return refused
