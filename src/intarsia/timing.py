"""The one stopwatch: warm-up, interleaved rounds, and a median with its interval.

A shared machine's speed drifts by the minute, so contenders take turns and are compared round by round.
"""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

LEAST_ROUNDS = 3
_MAX_ROUNDS = 15
_LONG_CALL_S = 0.05
# Two contenders are told apart by a few rounds that all show a wide gap, or by more that show any.
_FEW_ROUNDS, _WIDE_GAP, _MORE_ROUNDS = 4, 1.1, 6
_TIE = 1.01


@dataclass(frozen=True)
class Estimate:
    """A median and its 95% interval. Under six values, the interval is their whole span."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        ordered, count = sorted(values), len(values)
        # The count of values below the true median is binomial, whatever their distribution.
        outside = 0
        while sum(math.comb(count, below) for below in range(outside + 2)) / 2**count <= 0.025:
            outside += 1
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


@dataclass(frozen=True)
class Race:
    """Each contender's time for one call, in each round."""

    rounds_ms: Mapping[str, Sequence[float]]

    def latency_ms(self, name: str) -> Estimate:
        return Estimate.of(self.rounds_ms[name])

    def speedup(self, name: str, over: str) -> Estimate:
        pairs = zip(self.rounds_ms[over], self.rounds_ms[name], strict=True)
        return Estimate.of([theirs / ours for theirs, ours in pairs])

    def has_clear_leaders(self) -> bool:
        """Whether more rounds would hardly change who comes first and second."""
        order = sorted(self.rounds_ms, key=lambda name: statistics.median(self.rounds_ms[name]))
        rounds = len(self.rounds_ms[order[0]])
        least = 1 if rounds >= _MORE_ROUNDS else _WIDE_GAP
        gaps = (self.speedup(ahead, over=behind) for ahead, behind in itertools.pairwise(order[:3]))
        return rounds >= _FEW_ROUNDS and all(gap.low > least or gap.high < _TIE * gap.low for gap in gaps)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()


@dataclass(frozen=True)
class SelfTimed:
    """A contender in other processes. `turn` takes a whole turn, and returns the milliseconds of one call."""

    turn: Callable[[], float]

    def __call__(self) -> None:
        """Each turn warms itself up."""


class Clock:
    """What a race reads its times from. Stored times are kept apart by the clock's `name`."""

    name = "wall"

    def turn_ms(self, contender: str, call: Callable[[], object], seconds: float) -> float:
        return call.turn() if isinstance(call, SelfTimed) else take_turn(call, seconds)

    def parts_ms(self, call: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
        """Of a call that times its own parts."""
        return call()


_WALL = Clock()
_CLOCK = ContextVar("clock", default=_WALL)


def clock() -> Clock:
    return _CLOCK.get()


@contextlib.contextmanager
def timed_by(supplied: Clock) -> Iterator[None]:
    """Races in this block use this clock. Deadlines keep to the wall."""
    token = _CLOCK.set(supplied)
    try:
        yield
    finally:
        _CLOCK.reset(token)


def finished(call: Callable[[], object], device: "torch.device") -> Callable[[], object]:
    """The call, made to wait for an accelerator's queue, so that it can be timed."""
    if device.type == "cpu":
        return call
    import torch

    def call_and_wait() -> None:
        call()
        torch.accelerator.synchronize(device)

    return call_and_wait


def race(
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    least_rounds: int = LEAST_ROUNDS,
    is_over: Callable[[Race], bool] | None = None,
) -> Race:
    """Race functions for about `seconds` or until it `is_over`, after one call of each to warm up."""
    deadline = Deadline(seconds)
    for call in calls.values():
        call()
    turn_s = min(seconds / (_MAX_ROUNDS * len(calls)), 0.03)
    turns = {name: partial(clock().turn_ms, name, call, turn_s) for name, call in calls.items()}
    return alternate(turns, _MAX_ROUNDS, deadline, least_rounds, is_over)


def alternate(
    turns: Mapping[str, Callable[[], float]],
    rounds: int,
    deadline: Deadline | None = None,
    least_rounds: int = LEAST_ROUNDS,
    is_over: Callable[[Race], bool] | None = None,
) -> Race:
    """Let contenders take turns. A turn returns milliseconds, and may run in another process."""
    names = list(turns)
    rounds_ms: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        if deadline is not None and deadline.left_s <= 0 and number >= least_rounds:
            break
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rounds_ms[name].append(turns[name]())
        if is_over and is_over(Race(rounds_ms)):
            break
    return Race(rounds_ms)


def take_turn(call: Callable[[], object], seconds: float) -> float:
    """Call repeatedly for `seconds`, wait for the threads to stop, and return the median in ms."""
    times = [_time(call)]
    # The first call wakes threads and refills caches, which only a long call can ignore.
    if times[0] < _LONG_CALL_S:
        times = [_time(call)]
    spent = times[0]
    while spent < seconds:
        times.append(_time(call))
        spent += times[-1]
    _wait_until_idle()
    return statistics.median(times) * 1e3


def quickest_ms(call: Callable[[], object], seconds: float) -> float:
    """What the machine can do at best, by the wall clock."""
    deadline, times = Deadline(seconds), list[float]()
    while len(times) <= LEAST_ROUNDS or deadline.left_s > 0:
        times.append(_time(call))
    _wait_until_idle()
    return min(times) * 1e3


def time_parts(
    calls: Mapping[str, Callable[[], Mapping[str, float]]], seconds: float
) -> dict[str, dict[str, float]]:
    """For calls that time their own parts, each part's least ms. They take turns of two calls."""
    deadline, least = Deadline(seconds), {name: dict[str, float]() for name in calls}
    for _ in range(_MAX_ROUNDS):
        for name, call in calls.items():
            for part, ms in (*clock().parts_ms(call).items(), *clock().parts_ms(call).items()):
                least[name][part] = min(ms, least[name].get(part, ms))
        if deadline.left_s <= 0:
            break
    return least


def time_in_sequence(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Each call's times in ms when they run one after another, and so find the caches as in a whole run."""
    deadline = Deadline(seconds)
    passes: list[list[float]] = []
    while len(passes) <= LEAST_ROUNDS or deadline.left_s > 0:
        passes.append([_time(call) * 1e3 for call in calls])
    return [list(times) for times in zip(*passes[1:], strict=True)]


def _time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _wait_until_idle(limit_s: float = 0.25, window_s: float = 0.005) -> None:
    """Idle thread pools spin for a while, and would take cores from the next contender."""
    deadline = Deadline(limit_s)
    while deadline.left_s > 0:
        used = time.process_time()
        # Linux charges other threads' time at each scheduler tick, so the window must span one.
        time.sleep(window_s)
        if time.process_time() - used < window_s / 4:
            return
