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
    verdict, timed = outcome.verdict, [kernel for kernel in outcome.kernels if kernel.ms and not kernel.fault]
    scale = _scale(outcome)
    figures = [("kernels were tried", f"{len(outcome.kernels):,}")]
    if verdict.speedup and verdict.latency_ms:
        figures[:0] = [
            (f"as fast as {verdict.baseline}", f"{verdict.speedup:.2f}x"),
            ("for the winner", format_ms(verdict.latency_ms)),
            *((f"for {name}", format_ms(ms)) for name, ms in verdict.baselines_ms.items()),
        ]
    sections = [kit.Section("", [kit.Figures(figures)])]
    if timed:
        best = list(itertools.accumulate((kernel.ms or 0 for kernel in timed), min))
        best = [ms * scale for ms in best]
        # Each time holds until the next kernel.
        x = [kernel.at_s for kernel in timed for _ in range(2)][1:]
        series = [kit.Series("best so far", x, [ms for ms in best for _ in range(2)][:-1])]
        plots = kit.Plots(
            [kit.Plot("", "seconds of search", "ms", series, is_curve=True)], kit.colours(["best so far"])
        )
        lead = (
            "Each kernel was raced against the best before it, and the ratios are chained to the "
            "winner's time."
        )
        sections.append(kit.Section("The best time so far", [plots], lead))
    if outcome.profile:
        rows = [(name, format_ms(ms * scale)) for name, ms in outcome.profile[:12]]
        sections.append(
            kit.Section("Where the winner's time goes", [kit.Table(("Loop nest", "Time"), rows, [1])])
        )
    if outcome.kernels:
        table = kit.Table(("Kernel", "Time", "Rewrite"), list(_rows(outcome)), [1])
        lead = (
            f"Each kernel stands below the one that it came from. The search stopped since {outcome.stopped}."
        )
        sections.append(kit.Section("The search tree", [table], lead))
    if verdict.notes:
        sections.append(kit.Section("Notes", [kit.Sentences(verdict.notes)]))
    return Page(f"Kernels for {problem}", str(verdict).partition("\n")[0], sections)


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
        name = (
            "\N{EM SPACE}" * min(depth - 1, _DEEPEST_INDENT)
            + ("└\N{NO-BREAK SPACE}" if depth else "")
            + str(kernel.id)
        )
        time = "failed" if kernel.fault else format_ms(kernel.ms * _scale(outcome)) if kernel.ms else "works"
        shade = kit.BAD if kernel.fault else kit.GOOD if is_winner else ""
        yield (
            name,
            kit.Value(time, shade, "winner" if is_winner else ""),
            kit.Value(kernel.change, note=kernel.fault.partition("\n")[0]),
        )
