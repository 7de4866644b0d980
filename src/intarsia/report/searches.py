"""The page for a search for kernels."""

import itertools
from collections.abc import Iterator

from intarsia.evolve.job import Outcome
from intarsia.evolve.tree import Kernel
from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.units import format_ms

_DEEPEST_INDENT = 12


def page(problem: str, outcome: Outcome) -> Page:
    verdict, figures = outcome.verdict, []
    if verdict.speedup and verdict.latency_ms:
        figures.append((f"as fast as {verdict.baseline}", f"{verdict.speedup:.2f}x"))
        times = {"the winner": verdict.latency_ms, **verdict.baselines_ms}
        figures += [(f"for {name}", format_ms(ms)) for name, ms in times.items()]
    profile = [(name, format_ms(ms * _scale(outcome))) for name, ms in outcome.profile[:12]]
    tree = kit.Table(("Kernel", "Time", "Rewrite"), list(_rows(outcome)), [1])
    lead = f"Each kernel stands below the one that it came from. The search stopped since {outcome.stopped}."
    sections = [
        kit.Section("", [kit.Figures([*figures, ("kernels were tried", f"{len(outcome.kernels):,}")])]),
        _progress(outcome),
        kit.Section("Where the winner's time goes", [kit.Table(("Loop nest", "Time"), profile, [1])]),
        kit.Section("The search tree", [tree], lead),
        kit.Section("Notes", [kit.Sentences(verdict.notes)]),
    ]
    return Page(f"Kernels for {problem}", str(verdict).partition("\n")[0], sections)


def _progress(outcome: Outcome) -> kit.Section:
    timed = [kernel for kernel in outcome.kernels if kernel.ms and not kernel.fault]
    best = itertools.accumulate(((kernel.ms or 0) * _scale(outcome) for kernel in timed), min)
    # Each time holds until the next kernel.
    x = [kernel.at_s for kernel in timed for _ in range(2)][1:]
    series = kit.Series("best so far", x, [ms for ms in best for _ in range(2)][:-1])
    plots = [kit.Plot("", "seconds of search", "ms", [series], is_curve=True)] if timed else []
    lead = (
        "Each kernel was raced against the best before it, and the ratios are chained to the winner's time."
    )
    return kit.Section("The best time so far", [kit.Plots(plots)], lead)


def _scale(outcome: Outcome) -> float:
    """The search's times are chained from one short race, and the winner's was measured far longer."""
    final, chained = outcome.verdict.latency_ms, outcome.winner.ms if outcome.winner else None
    return final / chained if final and chained else 1


def _rows(outcome: Outcome) -> Iterator[tuple[str, kit.Value, kit.Value]]:
    def children(parent: int | None, depth: int) -> list[tuple[Kernel, int]]:
        return [(kernel, depth) for kernel in reversed(outcome.kernels) if kernel.parent == parent]

    waiting = children(None, 0)
    while waiting:
        kernel, depth = waiting.pop()
        waiting += children(kernel.id, depth + 1)
        is_winner = kernel is outcome.winner
        branch = "\N{EM SPACE}" * min(depth - 1, _DEEPEST_INDENT) + "└\N{NO-BREAK SPACE}" if depth else ""
        time = "failed" if kernel.fault else format_ms(kernel.ms * _scale(outcome)) if kernel.ms else "works"
        shade = kit.BAD if kernel.fault else kit.GOOD if is_winner else ""
        rewrite = kit.Value(kernel.change, note=kernel.fault.partition("\n")[0])
        yield f"{branch}{kernel.id}", kit.Value(time, shade, "winner" if is_winner else ""), rewrite
