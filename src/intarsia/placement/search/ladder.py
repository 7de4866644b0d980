"""The search among backends that share the casting pass, on an accelerator.

Their precisions form a ladder from quick to exact, and all of them round alike. So errors are measured on
eager, which compiles at once, and the slow compilers get only the covers that pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from intarsia.graph.precisions import named
from intarsia.graph.sizes import evaluate
from intarsia.placement.pieces import segments, solver
from intarsia.placement.search.field import Covering, LocalField
from intarsia.placement.search.mixes import tighten
from intarsia.runtime.executable import EAGER, Choice, Cover
from intarsia.timing import Deadline

# A mix must promise products that take at most this share of the time of the best single precision.
_WORTHWHILE = 0.9
# The exact side of a mix may use this share of the error budget.
_NEGLIGIBLE = 0.3


@dataclass(frozen=True)
class Rung:
    """A precision for each node, as eager ran it. `cost` is that of its products, beside fp16's."""

    label: str
    precisions: Sequence[str]
    cost: float
    contender: Covering

    @property
    def passes(self) -> bool:
        return not self.contender.outcome

    def name_on(self, backend: str) -> str:
        return str(Choice(backend, self.label))

    def cover_on(self, backend: str, field: LocalField) -> Cover:
        pairs = zip(field.graph.nodes, self.precisions, strict=True)
        return tuple(field.support.nearest(Choice(backend, precision), node) for node, precision in pairs)


def climb(field: LocalField, choices: Sequence[Choice]) -> list[Rung]:
    """Each of these choices' precisions as a whole, and mixes of them. The quickest comes first."""
    rungs = []
    for choice in choices:
        rungs.append(_rung(field, choice.precision, [each.precision for each in field.support.cover(choice)]))
    rungs += _mixes(field, rungs)
    return sorted(rungs, key=lambda rung: rung.cost)


def _rung(field: LocalField, label: str, precisions: Sequence[str]) -> Rung:
    flops = _flops(field)
    cost = sum(work * named(precision).cost for work, precision in zip(flops, precisions, strict=True))
    cover = tuple(Choice(EAGER.backend, precision) for precision in precisions)
    name = str(Choice(EAGER.backend, label))
    return Rung(label, precisions, cost / (sum(flops) or 1), field.examine(name, cover))


def _flops(field: LocalField) -> list[int]:
    graph, sizes = field.graph, field.evidence.example.sizes
    return [evaluate(graph.flops(node), sizes) if segments.is_heavy(node) else 0 for node in graph.nodes]


def _mixes(field: LocalField, rungs: Sequence[Rung]) -> Iterator[Rung]:
    """The quick precision that comes nearest to passing, wherever the error budget has room for it."""
    best = min((rung.cost for rung in rungs if rung.passes), default=0)
    scored = [(rung, score) for rung in rungs if (score := rung.contender.score)]
    failing = [pair for pair in scored if not pair[0].passes and pair[0].cost < _WORTHWHILE * best]
    if not failing or len(parts := segments.cut(field.graph)) < 2 or field.spare_s <= 0:
        return
    # Of those that err alike, such as TF32 and fp16, the quickest.
    least = min(score.error for _, score in failing)
    alike = [(rung, score) for rung, score in failing if score.error <= 1.5 * least]
    quick, score = min(alike, key=lambda pair: pair[0].cost)
    budget = field.evidence.allowed_error(score)
    fine = [rung for rung, found in scored if rung.passes and found.error <= _NEGLIGIBLE * budget]
    if fine:
        exact = min(fine, key=lambda rung: rung.cost)
        yield from _mixed(field, parts, quick, exact, budget, _WORTHWHILE * best)


def _mixed(
    field: LocalField, parts: Sequence[slice], quick: Rung, exact: Rung, budget: float, most_cost: float
) -> Iterator[Rung]:
    # Any product may change its precision at no cost here, so each is a piece of its own.
    parts = [smaller for part in parts for smaller in segments.divide(field.graph, part)]
    errors = field.errors_by_piece(quick.contender, parts, Deadline(field.spare_s / 4))
    flops, options = _flops(field), []
    for part, error in zip(parts, errors, strict=True):
        share = sum(flops[part]) / (sum(flops) or 1)
        rounded = solver.Option(EAGER.backend, quick.label, share * quick.cost, error)
        options.append([rounded, solver.Option(EAGER.backend, exact.label, share * exact.cost)])
    tried: list[Rung] = []

    def attempt(path: solver.Path) -> Covering | None:
        if path.ms > most_cost:
            return None
        precisions: list[str] = []
        for part, option in zip(parts, path.options, strict=True):
            precisions += (quick if option.precision == quick.label else exact).precisions[part]
        tried[:] = [_rung(field, f"{quick.label} + {exact.label}", precisions)]
        return tried[0].contender

    if tighten(field, budget, partial(solver.allot, options), attempt):
        yield from tried
