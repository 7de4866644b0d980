"""The fastest way through a chain of segments within an error budget. It works on numbers alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# The frontier is thinned to one path per this share of the budget, which bounds the work.
_RESOLUTION = 2000
# `allot` counts squared errors in so many parts of the budget.
_PARTS = 2**14


@dataclass(frozen=True)
class Option:
    """One way to run one segment."""

    backend: str
    precision: str
    ms: float
    error: float = 0.0


@dataclass(frozen=True)
class Path:
    options: tuple[Option, ...]
    ms: float
    squared_error: float


def solve(
    segments: Sequence[Sequence[Option]],
    hand_over_ms: Callable[[str | None, str], float],
    budget: float,
    slack: float = 0,
) -> Path | None:
    """The quickest choice of one option a segment, or None if none stays within the budget.

    Rounding errors of different segments are independent, so their squares add. A change of backend
    costs `hand_over_ms(previous, next)`, where the first segment has no previous one. With `slack`, it is the
    most exact choice that takes at most that share longer.
    """
    limit = budget**2
    frontiers: dict[str | None, list[Path]] = {None: [Path((), 0.0, 0.0)]}
    for options in segments:
        reached: dict[str | None, list[Path]] = {}
        for option in options:
            for previous, paths in frontiers.items():
                ms = option.ms + (hand_over_ms(previous, option.backend) if previous != option.backend else 0)
                reached.setdefault(option.backend, []).extend(
                    Path((*path.options, option), path.ms + ms, squared)
                    for path in paths
                    if (squared := path.squared_error + option.error**2) <= limit
                )
        frontiers = {backend: _frontier(paths, limit / _RESOLUTION) for backend, paths in reached.items()}
    found = [path for paths in frontiers.values() for path in paths]
    longest_ms = (1 + slack) * min((path.ms for path in found), default=0)
    close = [path for path in found if path.ms <= longest_ms]
    return min(close, key=lambda path: path.squared_error, default=None)


def allot(segments: Sequence[Sequence[Option]], budget: float, slack: float = 0) -> Path | None:
    """As `solve` where no hand-over costs anything. That is a knapsack, and quick for many segments."""

    def parts_of(option: Option) -> int:
        return math.ceil(_PARTS * (option.error / budget) ** 2) if option.error else 0

    fitting = [[option for option in options if option.error <= budget] for options in segments]
    if not all(fitting):
        return None
    # The least time of the segments so far, within each number of parts.
    least_ms, picks = np.zeros(_PARTS + 1), []
    for options in fitting:
        reached = np.full((len(options), _PARTS + 1), math.inf)
        for row, option in zip(reached, options, strict=True):
            row[parts_of(option) :] = least_ms[: _PARTS + 1 - parts_of(option)] + option.ms
        least_ms = reached.min(0)
        picks.append(reached.argmin(0).astype(np.uint8))
    if least_ms[-1] == math.inf:
        return None
    left, chosen = int(np.argmax(least_ms <= (1 + slack) * least_ms[-1])), list[Option]()
    for options, pick in zip(fitting[::-1], picks[::-1], strict=True):
        chosen.insert(0, options[pick[left]])
        left -= parts_of(chosen[0])
    return Path(tuple(chosen), sum(each.ms for each in chosen), sum(each.error**2 for each in chosen))


def _frontier(paths: list[Path], step: float) -> list[Path]:
    """The paths that no other beats in both time and error. The most exact one always stays."""
    kept: list[Path] = []
    for path in sorted(paths, key=lambda path: (path.squared_error, path.ms)):
        if not kept or path.ms < kept[-1].ms:
            if len(kept) > _RESOLUTION and path.squared_error - kept[-2].squared_error < step:
                kept.pop()
            kept.append(path)
    return kept
