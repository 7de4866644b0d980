"""What the cells show. A claim is made only where the intervals support it."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from intarsia.compare.cells import BASELINE, Cell, Speedup, speedup
from intarsia.grouping import grouped
from intarsia.units import format_ms

Row = dict[str, Any]


def figures(cell: Cell, cells: Sequence[Cell]) -> Row:
    """The cell's speed, and how that scales from the smallest batch of the comparison."""
    latency, row = cell.latency, dict.fromkeys(FIGURES)
    if latency is None:
        return row
    kin = [c for c in cells if (c.machine, c.model) == (cell.machine, cell.model)]
    timed, base = {(c.backend, c.batch): c for c in kin if c.latency}, min(c.batch for c in kin)
    row["latency_ms"], row["interval_ms"] = latency.median, [latency.low, latency.high]
    row["throughput"] = 1e3 * cell.batch / latency.median
    if first := timed.get((cell.backend, base)):
        assert first.latency is not None
        efficiency = first.latency.median / latency.median
        row |= {"relative_throughput": efficiency * cell.batch / base, "scaling_efficiency": efficiency}
    if eager := timed.get((BASELINE, cell.batch)):
        gain = speedup(cell, eager)
        row["speedup"], row["speedup_interval"] = gain.median, [gain.low, gain.high]
        row["differs_from_eager"] = gain.is_faster or speedup(eager, cell).is_faster
        if first and (first_eager := timed.get((BASELINE, base))):
            # Equal to the ratio of the two efficiencies, but from paired rounds, which cancel drift.
            row["scaling_resilience"] = gain.median / speedup(first, first_eager).median
    return row


FIGURES = (
    *("latency_ms", "interval_ms", "throughput", "speedup", "speedup_interval", "differs_from_eager"),
    *("relative_throughput", "scaling_efficiency", "scaling_resilience"),
)


def winners(cells: Sequence[Cell]) -> Iterator[Row]:
    """`backend` is None unless one beats every other. `faster` lists each pair that is told apart."""
    races = grouped(_competing(cells), lambda cell: (cell.machine, cell.model, cell.batch))
    for (machine, model, batch), group in races.items():
        best = min(group, key=lambda cell: max(speedup(other, cell).median for other in group))
        rivals = sorted((c for c in group if c is not best), key=lambda cell: speedup(best, cell).median)
        tied = [cell.backend for cell in rivals if not speedup(best, cell).is_faster]
        assert best.latency is not None
        text, time = f"On {model} at batch {batch}, ", format_ms(best.latency.median)
        if not rivals:
            text += f"only {best.backend} gave a result within the tolerance, in {time}."
        elif tied:
            leaders = [cell for cell in (best, *rivals) if cell.backend in (best.backend, *tied)]
            times = [f"{c.backend} ({format_ms(c.latency.median)})" for c in leaders if c.latency]
            text += f"there is no clear winner among {', '.join(times[:-1])} and {times[-1]}."
        else:
            lead = speedup(best, rivals[0])
            text += f"{best.backend} is fastest at {time}: {_times(lead)} as fast as {rivals[0].backend}."
        pairs = itertools.permutations(group, 2)
        yield {
            "machine": machine,
            "model": model,
            "batch": batch,
            "backend": best.backend if rivals and not tied else None,
            "leaders": [best.backend, *tied],
            "faster": [[a.backend, b.backend] for a, b in pairs if speedup(a, b).is_faster],
            "text": text,
        }


def reversals(cells: Sequence[Cell]) -> Iterator[Row]:
    """Each pair of models whose order under eager is the opposite of that under a compiler."""
    for (machine, batch), group in grouped(_competing(cells), lambda c: (c.machine, c.batch)).items():
        timed = {(cell.backend, cell.model): cell for cell in group}
        compilers = dict.fromkeys(cell.backend for cell in group if cell.backend != BASELINE)
        for first, second in itertools.permutations((m for name, m in timed if name == BASELINE), 2):
            before = speedup(timed[BASELINE, first], timed[BASELINE, second])
            for backend in compilers if before.is_faster else ():
                ahead, behind = timed.get((backend, second)), timed.get((backend, first))
                if ahead and behind and (after := speedup(ahead, behind)).is_faster:
                    yield {
                        "machine": machine,
                        "batch": batch,
                        "backend": backend,
                        "models": [first, second],
                        "faster_in_eager": first,
                        "faster_compiled": second,
                        "eager_ratio": before.median,
                        "compiled_ratio": after.median,
                        "text": f"At batch {batch}, {first} is {_times(before)} as fast as {second} in "
                        f"eager, but with {backend} the order reverses: {second} is {_times(after)} as fast.",
                    }


def depth_gains(cells: Sequence[Cell]) -> Iterator[Row]:
    """Each compiler's speed-up over eager along the depths of one block."""
    eager = {(c.machine, c.model, c.batch): c for c in _competing(cells) if c.backend == BASELINE}
    stacks: dict[tuple[str, str, int, int, str], dict[int, Speedup]] = {}
    for cell in _competing(cells):
        baseline = eager.get((cell.machine, cell.model, cell.batch))
        if cell.block and baseline and cell.backend != BASELINE:
            stack = cell.machine, cell.block.kind, cell.block.width, cell.batch, cell.backend
            stacks.setdefault(stack, {})[cell.block.depth] = speedup(cell, baseline)
    for (machine, kind, width, batch, backend), gains in stacks.items():
        if len(depths := sorted(gains)) < 2:
            continue
        first, last = gains[depths[0]], gains[depths[-1]]
        margin = max(first.margin, last.margin)
        grows, shrinks = last.low > margin * first.high, first.low > margin * last.high
        trend = "grows" if grows else "shrinks" if shrinks else None
        medians = [gains[depth].median for depth in depths]
        yield {
            "machine": machine,
            "block": kind,
            "width": width,
            "batch": batch,
            "backend": backend,
            "depths": depths,
            "speedups": medians,
            "intervals": [[gains[depth].low, gains[depth].high] for depth in depths],
            "slope_per_doubling": statistics.linear_regression(list(map(math.log2, depths)), medians).slope,
            "trend": trend,
            "text": f"On {kind} blocks of width {width} at batch {batch}, the gain of {backend} "
            f"{trend + ' with depth' if trend else 'shows no clear trend'}: {first.median:.2f}x at depth "
            f"{depths[0]}, and {last.median:.2f}x at {depths[-1]}.",
        }


def _competing(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.competes]


def _times(ratio: Speedup) -> str:
    return f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f}) times"
