"""The field of contenders: the check of each, the race, and the confirmation of the leader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch

from intarsia import progress
from intarsia.contracts.judge import ROUNDING, Score
from intarsia.errors import InputError, ToleranceError, WorkerError, summarize
from intarsia.placement.contest.contender import ORIGINAL, OUT_OF_MEMORY, REFERENCE, Contender, Original
from intarsia.placement.contest.task import Task
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.plan import CHOSEN, Plan
from intarsia.timing import LEAST_ROUNDS, Race, finished, race

C = TypeVar("C", bound=Contender)
# No contender is to blame for these.
_FATAL = InputError, WorkerError


class Field(ABC, Generic[C]):
    """A search says how its kind of contender runs, and what to fall back on."""

    least_rounds = LEAST_ROUNDS
    # Only where the order within a race is all that counts, and not its times.
    ends_races_early = False

    def __init__(self, task: Task, original_competes: bool) -> None:
        self.graph, self.evidence, self.deadline = task.graph, task.evidence, task.goal.deadline
        self.contenders: list[C] = []
        # It stands apart, since an artifact needs the best of the others too.
        self.original = Original(ORIGINAL, "" if original_competes else REFERENCE, relative=1.0)
        self._model = task.model

    @abstractmethod
    def prepare(self, contender: C) -> None:
        """Compile it, unless it is ready to run."""

    @abstractmethod
    def score_on(self, contender: C, case: Case) -> Score: ...

    @abstractmethod
    def call_on(self, contender: C, case: Case) -> Callable[[], object]:
        """What the race times."""

    @abstractmethod
    def enter_safer(self) -> bool:
        """Enter and race safer contenders, since none is left. False if there are no more."""

    def is_safe(self, leader: C) -> bool:
        """If it isn't, it must have left the running."""
        return True

    @property
    def eligible(self) -> list[C]:
        return [contender for contender in self.contenders if not contender.outcome]

    @property
    def last_rejected(self) -> C | None:
        """Of those that were checked."""
        return next((c for c in reversed(self.contenders) if c.worst_case and c.outcome), None)

    def check(self, contender: C, needs_margin: bool = True) -> C:
        """Compile it, and run it on the cases that plans are chosen on."""
        evidence, scores = self.evidence, dict[Case, Score]()
        contender.worst_case = evidence.example
        try:
            self.prepare(contender)
            for case in evidence.choosing:
                contender.worst_case = case
                scores[case] = self.score_on(contender, case)
        except _FATAL:
            raise
        except Exception as error:
            if any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
                # No operator is at fault, so there is no `failure` to trace.
                contender.outcome = OUT_OF_MEMORY
            else:
                contender.outcome = f"failed: {summarize(error)}"
                contender.failure = f"{error} {error.__cause__}"
            return contender
        contender.score = score = Score.worst(scores.values())
        contender.worst_case = max(scores, key=lambda case: scores[case].error)
        if (objection := evidence.objection(score)) and (needs_margin or not self._allows(score)):
            contender.outcome = f"too inexact: {objection}"
        return contender

    def race(self, contenders: Sequence[C | Original], case: Case, seconds: float) -> Race:
        calls = {}
        for contender in contenders:
            if isinstance(contender, Original):
                calls[contender.name] = finished(self._model.call_on(case), self.graph.device)
            else:
                calls[contender.name] = self.call_on(contender, case)
        is_over = Race.has_clear_leaders if self.ends_races_early else None
        return race(calls, seconds, self.least_rounds, is_over)

    def race_on_example(self, contenders: Sequence[C | Original], seconds: float) -> None:
        """Their times become relative to the first one's."""
        result = self.race(contenders, self.evidence.example, seconds)
        for contender in contenders:
            contender.latency = result.latency_ms(contender.name)
            contender.relative = 1 / result.speedup(contender.name, over=contenders[0].name).median

    def winner(self) -> C:
        """The fastest that is safe, and that the held-out samples confirm. The original is asked apart."""
        while True:
            leader = min(self.eligible, key=lambda contender: contender.rank, default=None)
            if leader is None:
                if not self.enter_safer():
                    raise self._nothing_holds()
            elif self.stands(leader):
                if self.original.is_slower_than(leader):
                    self.original.outcome = REFERENCE
                return leader

    def stands(self, leader: C) -> bool:
        """Whether it is safe, and the held-out samples confirm it. If not, it has left the running."""
        return self.is_safe(leader) and self._confirm(leader)

    def original_wins(self) -> bool:
        """Whether it was as fast as each winner, and keeps the promises of a plan."""
        original = self.original
        if original.outcome:
            return False
        if objection := self._model.objection():
            original.outcome = f"ruled out: {objection}"
            return False
        original.score = Score(self._model.error_on(self.evidence.cases))
        original.outcome = CHOSEN if self._allows(original.score) else "too inexact"
        return original.outcome == CHOSEN

    def plan(self, winners: Sequence[C], **found: Any) -> Plan:
        """What a search has `found`, with what stands behind its error."""
        evidence, runs_original = self.evidence, self.original.outcome == CHOSEN
        score = Score.worst(winner.confirmed for winner in winners if winner.confirmed)
        if runs_original and self.original.score:
            score = replace(score, error=max(score.error, self.original.score.error))
        return Plan(
            tolerance=evidence.accuracy.tolerance,
            error=score.error,
            top1_agreement=score.top1_agreement,
            samples=len(evidence.cases),
            held_out_samples=len(evidence.held_out),
            measured_at=sizes_of(evidence.example),
            runs_original=runs_original,
            **found,
        )

    def _allows(self, score: Score) -> bool:
        return self.evidence.accuracy.allows(score.error)

    def _confirm(self, contender: C) -> bool:
        """Run one that has passed its check on the held-out samples."""
        assert contender.score is not None
        if contender.confirmed:
            self.prepare(contender)
            return True
        if held_out := self.evidence.held_out:
            progress.say(f"Confirming {contender.name} on {len(held_out)} held-out samples")
        self.prepare(contender)
        try:
            score = Score.worst([contender.score, *(self.score_on(contender, case) for case in held_out)])
        except _FATAL:
            raise
        except Exception as error:
            contender.outcome = f"failed on a held-out sample: {summarize(error)}"
            return False
        if not self._allows(score):
            contender.outcome = f"too inexact on a held-out sample: {score.error:.1e}"
            return False
        contender.confirmed = score
        return True

    def _nothing_holds(self) -> ToleranceError:
        last = self.last_rejected
        assert last is not None
        if last.score and last.score.error > ROUNDING and last.worst_case in self.evidence.hard:
            return ToleranceError(
                f"On padded rows or flat pictures, the exported graph is off by {last.score.error:.1e}. The "
                "model takes another path there than when exported, so optimize the submodules below that "
                "branch."
            )
        return ToleranceError(
            f"Nothing stays within the tolerance {self.evidence.accuracy}, not even the graph on PyTorch's "
            f"own operators ({last.outcome}). Raise the tolerance."
        )


def sizes_of(case: Case) -> str:
    return ", ".join(f"{symbol} {size}" for symbol, size in case.sizes.items())
