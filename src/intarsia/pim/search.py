"""Choosing one nest's schedule, and those of the two ways that it is compared with."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np

from intarsia import files
from intarsia.errors import InputError
from intarsia.pim import predictor
from intarsia.pim.commands import Program
from intarsia.pim.drafts import Drafts, all_drafts, fixed_layouts, no_room_error
from intarsia.pim.lowering import lower
from intarsia.pim.nest import Nest
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array, Schedule, Tiling
from intarsia.pim.timing import Time, time_of
from intarsia.pim.value_check import check

SHORTLIST = 6
_FIRST_LOOK = 2000


@dataclass(frozen=True)
class Tuned:
    """`compute_only` is the schedule that computes fastest, whatever its rearrangements cost."""

    schedule: Schedule
    time: Time
    fixed: Time | None
    compute_only: Time
    drafts: int
    timed: int


class Search:
    def __init__(self, nest: Nest, target: Target) -> None:
        if nest.relu and not target.core.relu:
            raise InputError(f"The cores of {target.name} have no relu. Those of hbm-pim have.")
        if len(nest.terms) > (room := min(target.core.input_registers, target.core.scalars)):
            raise InputError(
                f"{nest} has {len(nest.terms)} terms, and {target.name} has registers for {room}."
            )
        self._nest, self._target = nest, target
        self.times: dict[Schedule, Time] = {}
        fixed = fixed_layouts(nest, target)
        fitting = self._timed(fixed, np.flatnonzero(fixed.bound < math.inf))
        self.fixed = min(fitting, key=lambda time: time.total, default=None)
        # A good time from a few drafts rules out most of the rest before they are built.
        for most in (_FIRST_LOOK, None):
            known = min((time.total for time in self.times.values()), default=math.inf)
            self.drafts = all_drafts(nest, target, known, most)
            if np.isfinite(self.drafts.bound).any():
                self._timed(self.drafts, [int(self.drafts.bound.argmin())])
        if not self.times:
            raise no_room_error(nest, target)

    def best(self) -> Schedule:
        return min(self.times, key=lambda schedule: self.times[schedule].total)

    def ranked(self) -> Array:
        """The drafts that their bounds don't rule out, in the predictor's order."""
        hopeful = np.flatnonzero(self.drafts.bound <= self.times[self.best()].total)
        if len(hopeful) < 2:
            return hopeful
        return hopeful[np.argsort(predictor.predict(self.drafts, hopeful, self._target), kind="stable")]

    def time_shortlist(self) -> None:
        self._timed(self.drafts, self.ranked()[:SHORTLIST])

    def time_all(self) -> None:
        """All that could win. The bounds are true ones, so this finds the best draft."""
        least = self.times[self.best()].total
        for number in np.argsort(self.drafts.bound):
            if self.drafts.bound[number] >= least:
                break
            least = min(least, self.time(number).total)

    def time_fastest_computing(self, most: int) -> None:
        """Among drafts that compute equally fast, the one that moves the least comes first."""
        order = np.lexsort((self.drafts.bound, self.drafts.computing_bound))[:most]
        self._timed(self.drafts, order[np.isfinite(self.drafts.bound[order])])

    def time(self, number: int) -> Time:
        return self._timed(self.drafts, [number])[0]

    def _timed(self, drafts: Drafts, numbers: Iterable[int]) -> list[Time]:
        schedules = [drafts.schedule(number) for number in numbers]
        for schedule in schedules:
            if schedule not in self.times:
                self.times[schedule] = time_of(lower(Tiling.of(self._nest, self._target, schedule)))
        return [self.times[schedule] for schedule in schedules]


def tune(nest: Nest, target: Target, exhaustive: bool) -> Tuned:
    """The winner is the best of all that were timed, so it never loses to the two that it is set beside."""
    if stored := files.recall("pim", key := _key(nest, target, exhaustive)):
        times = {name: stored[name] and Time(**stored[name]) for name in ("time", "fixed", "compute_only")}
        return Tuned(**{**stored, **times, "schedule": Schedule(**stored["schedule"])})
    search = Search(nest, target)
    if exhaustive:
        search.time_all()
    else:
        search.time_shortlist()
    search.time_fastest_computing(SHORTLIST * (10 if exhaustive else 1))
    winner = search.best()
    computer = min(search.times.values(), key=lambda time: (round(time.computing, 6), time.total))
    drafts = int(np.isfinite(search.drafts.bound).sum())
    tuned = Tuned(winner, search.times[winner], search.fixed, computer, drafts, len(search.times))
    files.remember("pim", key, asdict(tuned))
    return tuned


def checked_program(nest: Nest, target: Target, schedule: Schedule, every_group: bool) -> tuple[Program, int]:
    """With the number of groups whose values were checked."""
    program = lower(Tiling.of(nest, target, schedule))
    if not (groups := files.recall("pim", key := _key(nest, target, asdict(schedule), every_group))):
        files.remember("pim", key, groups := check(program, every_group))
    return program, groups


def _key(nest: Nest, target: Target, *more: object) -> str:
    facts = str(nest), dict(nest.extents), sorted(nest.resident), sorted(nest.local)
    return files.digest(predictor.MODEL_VERSION, facts, target.model_dump(), *more)
