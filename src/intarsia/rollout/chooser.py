"""Mode `auto`. Every way gives the same results, so they race on the run's own steps and none is wasted."""

import statistics
from collections.abc import Generator, Sequence
from dataclasses import dataclass

SERIAL = 0
"""In the place of a count of groups."""
_WARM_UP_STEPS, _TURN_STEPS, _PROBE_STEPS, _ROUNDS = 2, 10, 4, 3
# Steps between races. Giving up overlap for a turn costs more than a probe of a harmful one does.
_SERIAL_PAUSE, _OVERLAP_PAUSE = 250, 2500
_LEAST_CEILING, _LEAST_GAIN = 1.1, 1.03
# Handing work to a thread and back takes about this long.
_HAND_OVER_S = 3e-4


@dataclass
class Tally:
    steps: int = 0
    seconds: float = 0
    simulating_s: float = 0
    rendering_s: float = 0

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps

    @property
    def ceiling(self) -> float:
        """The most that overlap could gain. The rest of the time is the policy's and the caller's."""
        rest = self.seconds - self.simulating_s - self.rendering_s
        return self.seconds / (max(self.simulating_s, self.rendering_s, rest) + _HAND_OVER_S * self.steps)


class Chooser:
    """The next `steps_left` are to run in so many `groups`. `chosen` is the best that is known."""

    def __init__(self, ways: Sequence[int]) -> None:
        self._ways, self.chosen, self.reason = ways, ways[0], "the run was too short to try overlap"
        self._turns, self._turn = self._plan(), Tally()
        self.groups, self.steps_left = next(self._turns)

    def record(self, tally: Tally) -> None:
        self._turn.add(tally)
        self.steps_left -= tally.steps
        if self.steps_left <= 0:
            self.groups, self.steps_left = self._turns.send(self._turn)
            self._turn = Tally()

    def _plan(self) -> Generator[tuple[int, int], Tally, None]:
        while len(self._ways) == 1:
            self.reason = ""
            yield self.chosen, 2**62
        yield SERIAL, _WARM_UP_STEPS
        while True:
            yield from self._race()
            yield self.chosen, _SERIAL_PAUSE if self.chosen == SERIAL else _OVERLAP_PAUSE

    def _race(self) -> Generator[tuple[int, int], Tally, None]:
        gains: dict[int, list[float]] = {groups: [] for groups in self._ways[1:]}
        for _ in range(_ROUNDS):
            serial = yield SERIAL, _TURN_STEPS
            if serial.ceiling < _LEAST_CEILING:
                self.chosen, self.reason = SERIAL, "one side is too short for overlap to pay"
                return
            for groups in list(gains):
                trial = yield groups, _PROBE_STEPS
                if trial.step_s < serial.step_s:
                    trial.add((yield groups, _TURN_STEPS - _PROBE_STEPS))
                gains[groups].append(serial.step_s / trial.step_s)
                if max(gains[groups]) < 1 / _LEAST_GAIN:
                    # More groups would only add to the cost.
                    gains = {fewer: found for fewer, found in gains.items() if fewer < groups}
                    break
            medians = {groups: statistics.median(found) for groups, found in gains.items()}
            self.chosen = max(medians, key=medians.__getitem__, default=SERIAL)
            if (gain := medians.get(self.chosen, 0)) < _LEAST_GAIN:
                self.chosen, self.reason = SERIAL, "overlap was tried, and was no faster"
            else:
                self.reason = f"overlap was {gain:.2f} times as fast in a trial"
            if not gains or gain > 1.25:
                return
