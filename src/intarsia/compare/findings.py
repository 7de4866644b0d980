"""What the cells show. A claim is made only where the intervals support it."""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from intarsia.compare.cells import BASELINE, Cell, speedup
from intarsia.units import format_ms

Row = dict[str, Any]
Key = TypeVar("Key", bound=Hashable)


def grouped(cells: Iterable[Cell], key: Callable[[Cell], Key]) -> dict[Key, list[Cell]]:
    groups: dict[Key, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def figures(cell: Cell, cells: Sequence[Cell]) -> Row:
    """The cell's speed, and how that scales from the smallest batch of the comparison."""
    latency, row = cell.latency, dict.fromkeys(FIGURES)
    if latency is None:
        return row
    kin = [c for c in cells if (c.machine, c.model) == (cell.machine, cell.model)]
    timed, base = {(c.backend, c.batch): c for c in kin if c.latency}, min(c.batch for c in kin)
    row |= {
        "latency_ms": latency.median,
        "interval_ms": [latency.low, latency.high],
        "throughput": 1e3 * cell.batch / latency.median,
    }
    if first := timed.get((cell.backend, base)):
        assert first.latency is not None
        efficiency = first.latency.median / latency.median
        row |= {"relative_throughput": efficiency * cell.batch / base, "scaling_efficiency": efficiency}
    if eager := timed.get((BASELINE, cell.batch)):
        gain = speedup(cell, eager)
        differs = gain.is_faster or speedup(eager, cell).is_faster
        row |= {
            "speedup": gain.median,
            "speedup_interval": [gain.low, gain.high],
            "differs_from_eager": differs,
        }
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
    for (machine, model, batch), group in grouped(
        _competing(cells), lambda c: (c.machine, c.model, c.batch)
    ).items():
        best = min(group, key=lambda cell: max(speedup(other, cell).median for other in group))
        rivals = sorted(
            (cell for cell in group if cell is not best), key=lambda cell: speedup(best, cell).median
        )
        tied = [cell.backend for cell in rivals if not speedup(best, cell).is_faster]
        assert best.latency is not None
        text, time = f"On {model} at batch {batch}, ", format_ms(best.latency.median)
        if not rivals:
            text += f"only {best.backend} gave a result within the tolerance, in {time}."
        elif tied:
            times = [
                f"{c.backend} ({format_ms(c.latency.median)})"
                for c in (best, *rivals)
                if c.latency and c.backend in (best.backend, *tied)
            ]
            text += f"there is no clear winner among {_listed(times)}."
        else:
            lead = speedup(best, rivals[0])
            text += f"{best.backend} is fastest at {time}: {_times(lead)} as fast as {rivals[0].backend}."
        yield {
            "machine": machine,
            "model": model,
            "batch": batch,
            "backend": best.backend if rivals and not tied else None,
            "leaders": [best.backend, *tied],
            "faster": [
                [a.backend, b.backend] for a, b in itertools.permutations(group, 2) if speedup(a, b).is_faster
            ],
            "text": text,
        }


def reversals(cells: Sequence[Cell]) -> Iterator[Row]:
    """Each pair of models whose order under eager is the opposite of that under a compiler."""
    for (machine, batch), group in grouped(_competing(cells), lambda c: (c.machine, c.batch)).items():
        by_backend = {
            name: {c.model: c for c in members}
            for name, members in grouped(group, lambda c: c.backend).items()
        }
        eager = by_backend.pop(BASELINE, {})
        for first, second in itertools.permutations(eager, 2):
            before = speedup(eager[first], eager[second])
            for backend, compiled in by_backend.items():
                if (
                    before.is_faster
                    and {first, second} <= compiled.keys()
                    and (after := speedup(compiled[second], compiled[first])).is_faster
                ):
                    yield {
                        "machine": machine,
                        "batch": batch,
                        "backend": backend,
                        "models": [first, second],
                        "faster_in_eager": first,
                        "faster_compiled": second,
                        "eager_ratio": before.median,
                        "compiled_ratio": after.median,
                        "text": f"At batch {batch}, {first} is {_times(before)} as fast as {second} "
                        "in eager, "
                        f"but with {backend} the order reverses: {second} is "
                        f"{_times(after)} as fast.",
                    }


def depth_gains(cells: Sequence[Cell]) -> Iterator[Row]:
    """Each compiler's speed-up over eager along the depths of one block."""
    eager = {(c.machine, c.model, c.batch): c for c in _competing(cells) if c.backend == BASELINE}
    stacks = (
        c
        for c in _competing(cells)
        if c.block and c.backend != BASELINE and (c.machine, c.model, c.batch) in eager
    )
    for (machine, kind, width, batch, backend), group in grouped(
        stacks, lambda c: (c.machine, c.block and c.block.kind, c.block and c.block.width, c.batch, c.backend)
    ).items():
        gains = {c.block.depth: speedup(c, eager[c.machine, c.model, c.batch]) for c in group if c.block}
        if len(depths := sorted(gains)) < 2:
            continue
        first, last = gains[depths[0]], gains[depths[-1]]
        margin = max(first.margin, last.margin)
        trend = (
            "grows"
            if last.low > margin * first.high
            else "shrinks"
            if first.low > margin * last.high
            else None
        )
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


def _times(ratio: Any) -> str:
    return f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f}) times"


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"
