"""Plans that mix backends or precisions: measured by the piece, solved, and entered in the field."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from intarsia.graph.sizes import evaluate
from intarsia.placement.pieces import costs, segments, solver
from intarsia.placement.pieces.costs import QUICK_S
from intarsia.placement.search.field import Covering, LocalField
from intarsia.placement.search.layer_mixes import SLACK, VITAL_GAIN, LayerMixer
from intarsia.runtime.executable import Choice, Cover
from intarsia.timing import Deadline

# A backend this much slower than the best at full precision is unlikely to win any piece.
_HOPELESS = 2.0
# When time is up, the pieces of a vital mix are measured for this share of the budget.
_OVERTIME = 0.1
# What is left of the budget after each mix that errs too much, beyond the share by which it does.
_TIGHTENINGS = (0.9, 0.8, 0.6, 0.0)
# So many of the segments that each take over this share of the budget are measured product by product.
_MOST_DIVIDED, _TOUCHY = 2, 0.6


@dataclass(frozen=True, eq=False)
class _Piece:
    nodes: slice
    times: Mapping[Choice, float]
    errors: Mapping[Choice, float]

    @property
    def least_error(self) -> float:
        """Of the choices that round."""
        return min(filter(None, self.errors.values()), default=0.0)


def try_mixes(field: LocalField, within: str | None) -> None:
    """Measure the pieces, solve, and enter the solution: for one backend's precisions, or across backends."""
    if within and field.support.backends[within].times_nodes and LayerMixer(field, within).enter_best(field):
        return
    parts = segments.cut(field.graph)
    choices = _promising(field, parts, within)
    if len(parts) < 2 or len(choices) < 2:
        return
    times_of_wholes = [field.whole[choice].relative for choice in choices]
    is_vital = within is not None and VITAL_GAIN * min(times_of_wholes) < field.leaders[0].relative
    # What measuring leaves must be enough to try its result.
    guess = field.compile_guess(field.whole[choices[0]].cover)
    measuring_s = -field.shortfall_s(guess)
    if is_vital := is_vital and field.has_overtime(guess + field.checking_s):
        measuring_s = max(measuring_s, _OVERTIME * field.budget_s)
    elif measuring_s <= field.checking_s:
        _list_as_skipped(field, within, guess + field.checking_s)
        return
    deadline = Deadline(measuring_s)
    times = costs.segment_times(field.support, parts, choices, field.evidence.example, deadline)
    if within:
        times = [
            found or _guess_times(field, part, choices) for found, part in zip(times, parts, strict=True)
        ]
    errors = {choice: _errors_of(field, choice, parts, deadline) for choice in choices}
    budget = min(field.evidence.allowed_error(s) for c in choices if (s := field.whole[c].score))
    pieces = [_Piece(part, times[n], {c: errors[c][n] for c in choices}) for n, part in enumerate(parts)]
    if within and field.support.backends[within].mixes_precisions:
        touchy = sorted((p for p in pieces if p.least_error > _TOUCHY * budget), key=lambda p: -p.least_error)
        divided = {piece: _divide(field, piece, deadline) for piece in touchy[:_MOST_DIVIDED]}
        pieces = [smaller for piece in pieces for smaller in divided.get(piece, [piece])]
    hand_overs = costs.hand_over_costs(field.support, sorted({choice.backend for choice in choices}))
    exact = min((c for c in choices if field.whole[c].is_exact), key=lambda c: field.whole[c].relative)
    options = []
    for piece in pieces:
        net = {c: max(0.0, ms - hand_overs[c.backend][0]) for c, ms in (piece.times or {exact: 0.0}).items()}
        options.append([solver.Option(*choice, ms, piece.errors[choice]) for choice, ms in net.items()])

    def hand_over_ms(previous: str | None, following: str) -> float:
        call, switch = hand_overs[following]
        return call + (switch + hand_overs[previous][1] if previous else 0)

    def attempt(path: solver.Path) -> Covering | None:
        cover: Cover = ()
        for piece, option in zip(pieces, path.options, strict=True):
            choice = Choice(option.backend, option.precision)
            cover += field.support.cover(choice, field.graph.nodes[piece.nodes])
        if not _is_new(field, cover):
            return None
        compile_s = field.compile_guess(cover)
        if not (field.affords(compile_s) or (is_vital and field.has_overtime(compile_s))):
            _list_as_skipped(field, within, compile_s)
            return None
        return field.enter(field.examine_mix(cover))

    tighten(field, budget, lambda budget: solver.solve(options, hand_over_ms, budget, SLACK), attempt)


def tighten(
    field: LocalField,
    budget: float,
    solve: Callable[[float], solver.Path | None],
    attempt: Callable[[solver.Path], Covering | None],
) -> Covering | None:
    """The first mix that isn't too inexact. Where errors don't add up as measured, it asks for less."""
    for tightening in _TIGHTENINGS:
        if (path := solve(budget)) is None or (mix := attempt(path)) is None:
            return None
        if mix.score is None or not mix.outcome:
            return mix
        allowed_share = field.evidence.allowed_error(mix.score) / mix.score.error
        budget = min(budget, path.squared_error**0.5) * tightening * allowed_share
    return None


def try_overlays(field: LocalField) -> None:
    """Give a backend that can't be cut up all of its regions, and the rest to each of the two best plans."""
    for name, backend in field.support.backends.items():
        whole = field.whole.get(Choice(name))
        if backend.runs_single_nodes or whole is None or whole.outcome:
            continue
        others = [rival for rival in field.leaders if rival is not whole]
        for number, other in enumerate(others[:2]):
            pairs = zip(whole.cover, other.cover, strict=True)
            cover = tuple(ours if ours.backend == name else theirs for ours, theirs in pairs)
            guess = field.compile_guess(cover)
            if _is_new(field, cover) and (field.affords(guess) or (not number and guess < QUICK_S)):
                field.enter(field.examine(f"{name} + {other.name}", cover))


def _list_as_skipped(field: LocalField, within: str | None, compile_s: float) -> None:
    field.list_as_skipped(f"a mix of {within}'s precisions" if within else "a mix of backends", compile_s)


def _is_new(field: LocalField, cover: Cover) -> bool:
    return all(cover != rival.cover for rival in field.contenders)


def _guess_times(field: LocalField, part: slice, choices: Sequence[Choice]) -> dict[Choice, float]:
    """A segment that time didn't reach takes its share, by FLOPs, of each choice's time for the whole."""
    graph, sizes, leader = field.graph, field.evidence.example.sizes, field.leaders[0]
    flops = [evaluate(graph.flops(node), sizes) for node in graph.nodes]
    assert leader.latency is not None
    original_ms = leader.latency.median / leader.relative * sum(flops[part]) / max(sum(flops), 1)
    return {choice: field.whole[choice].relative * original_ms for choice in choices}


def _divide(field: LocalField, piece: _Piece, deadline: Deadline) -> list[_Piece]:
    """One or two products often cause most of a segment's error. It stays whole if time runs out."""
    parts = segments.divide(field.graph, piece.nodes)
    if len(parts) < 2 or deadline.left_s <= 0:
        return [piece]
    times = costs.segment_times(field.support, parts, list(piece.errors), field.evidence.example, deadline)
    errors = {choice: [0.0] * len(parts) for choice in piece.errors}
    for choice, total in piece.errors.items():
        if total:
            errors[choice] = field.errors_by_piece(field.whole[choice], parts, deadline, total)
    if deadline.left_s <= 0 or any(measured.keys() != piece.errors.keys() for measured in times):
        return [piece]
    return [_Piece(part, times[n], {c: errors[c][n] for c in errors}) for n, part in enumerate(parts)]


def _promising(field: LocalField, parts: Sequence[slice], within: str | None) -> list[Choice]:
    """The choices whose pieces are worth measuring, as far as time allows."""
    ran = {choice: c for choice, c in field.whole.items() if c.latency and not (c.is_exact and c.outcome)}
    ran = {choice: c for choice, c in ran.items() if field.support.backends[choice.backend].runs_single_nodes}
    if not (exact := [contender.relative for contender in ran.values() if contender.is_exact]):
        return []
    if within:
        offered, best = [c for c in ran if c.backend == within], min(c.relative for c in field.eligible)
        tempts = any(ran[choice].outcome and ran[choice].relative < best for choice in offered)
        return offered if tempts and Choice(within) in ran else []
    firsts = [parts[alike[0]] for alike in costs.distinct(field.graph, parts).values()]
    samples = [field.graph.region(field.graph.nodes[part]) for part in firsts]
    chosen: list[Choice] = []
    compile_s = 0.0
    for choice in sorted(ran, key=lambda choice: (not ran[choice].is_exact, ran[choice].relative)):
        guess = sum(map(field.support.backends[choice.backend].compile_seconds, samples))
        useful = ran[choice].relative < _HOPELESS * min(exact) and (chosen or ran[choice].is_exact)
        if useful and field.affords(2 * (compile_s + guess)):
            chosen.append(choice)
            compile_s += guess
    return chosen if len({choice.backend for choice in chosen}) > 1 else []


def _errors_of(
    field: LocalField, choice: Choice, parts: Sequence[slice], deadline: Deadline
) -> Sequence[float]:
    whole = field.whole[choice]
    if whole.is_exact or not whole.outcome:
        # If the whole model fits the budget at this precision, any part of it should.
        return [0.0] * len(parts)
    if not whole.piece_errors:
        whole.piece_errors = field.errors_by_piece(whole, parts, deadline)
    return whole.piece_errors
