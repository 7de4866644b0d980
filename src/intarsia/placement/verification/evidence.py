"""The inputs that a plan is judged on, with the model's own answers to them."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from intarsia.backends.base import Compiled
from intarsia.contracts.judge import Judge, Score
from intarsia.errors import InputError, summarize
from intarsia.graph.capture import Capture
from intarsia.graph.copies import widen
from intarsia.graph.entry import solve_sizes
from intarsia.graph.reference import Tensors, repeatable
from intarsia.graph.residence import release
from intarsia.graph.scratch import Scratch
from intarsia.graph.structure import Tree, unflatten
from intarsia.placement.verification.accuracy import USUAL_ERROR, Accuracy, Metric
from intarsia.placement.verification.hard_inputs import find_mask, hard_variants, without_padding
from intarsia.runtime.padding import have_tokens

# A large error lets logits change their order, so the share of rows that pick another class has a limit.
_MOST_DISAGREEMENT = 0.035
# A few samples miss the worst inputs. So this many standard deviations above their mean error must fit too.
_DEVIATIONS, _FEWEST_FOR_DEVIATION = 4, 4
# Each sample costs a run of every contender, and its reference output stays in memory.
_MOST_CHOOSING = 8
_MOST_HELD_OUT = 24
_TYPICAL = 5


@dataclass(frozen=True, eq=False)
class Case:
    inputs: Tensors
    sizes: dict[str, int]
    answer: Callable[[], Tensors]

    @cached_property
    def expected(self) -> Tensors:
        return self.answer()


class Evidence:
    """Plans are chosen on the `real` cases, their hard variants and the ends of the ranges.

    The real ones are the example and half the samples. The other half is `held_out`, to confirm.
    With a `scratch`, the answers are kept there.
    """

    def __init__(self, capture: Capture, accuracy: Accuracy, scratch: Scratch | None = None) -> None:
        self._scratch = scratch
        self._capture, self._answering_s, entry, case = capture, 0.0, capture.entry, self._case
        self.example, *samples = map(case, capture.samples)
        self.range_ends = list(map(case, capture.range_ends))
        self.held_out = spread(samples[::2], _MOST_HELD_OUT)
        self.real = [self.example, *spread(samples[1::2], _MOST_CHOOSING)]
        self.hard = [variant for variant in map(case, hard_variants(capture)) if _has_an_answer(variant)]
        self.accuracy, self._device = accuracy, entry.graph.device
        typical = [case.expected for case in self.real[:_TYPICAL]]
        self.judge = make_judge(typical, entry.result, accuracy.metric)

    @property
    def choosing(self) -> list[Case]:
        return [*self.real, *self.hard, *self.range_ends]

    @property
    def cases(self) -> list[Case]:
        return [*self.choosing, *self.held_out]

    @property
    def limit(self) -> float:
        return self.accuracy.limit(bool(self.held_out))

    def unpadded(self) -> "Evidence | None":
        """The same with the padded variants cut to their tokens, if they alone have padding."""
        if (found := find_mask(self._capture)) is None or self._capture.entry.state:
            return None
        mask, real = found
        padded = [case for case in self.cases if (case.inputs[mask] != real).any()]
        if not padded or not set(padded) <= set(self.hard):
            return None
        cut = (without_padding(self._capture.entry, case.inputs, mask, real) for case in padded)
        narrower = copy.copy(self)
        narrower.hard = [case for case in self.hard if case not in padded]
        narrower.hard += filter(_has_an_answer, map(self._case, filter(None, cut)))
        return narrower

    def holds_at_tokens(self, run: Compiled) -> bool:
        """Whether it suits a caller who reads no output at the padding, if the model can have such."""
        entry = self._capture.entry
        if entry.padding_mask is None:
            return True
        by_token = have_tokens(entry, entry.graph.outputs)
        for case in self.hard:
            kept = case.inputs[entry.padding_mask][0] != 0
            with repeatable(self._device):
                both = case.expected, run(case.inputs, case.sizes)
            seen = ([y[:, kept] if cut else y for y, cut in zip(ys, by_token, strict=True)] for ys in both)
            if not self.accuracy.allows(self.judge.score(*seen).error):
                return False
        return True

    def answer_all(self) -> float:
        """Get the model's answers to the cases that plans are chosen on, and return the seconds per pass."""
        for case in self.choosing:
            assert case.expected is not None
        return self._answering_s

    def scores(self, run: Compiled, cases: Sequence[Case]) -> list[Score]:
        scores = []
        for case in cases:
            # The model goes first, since it refuses an input that would stop an accelerator.
            expected = case.expected
            with repeatable(self._device):
                actual = run(case.inputs, case.sizes)
            if self._device.type != "cpu":
                # A half model's results may come rounded already.
                pairs = zip(expected, actual, strict=True)
                actual = [y if y.dtype == x.dtype else widen(y) for x, y in pairs]
            score = self.judge.score(expected, actual)
            for answer in expected:
                release(answer, whole_file=True)
            # Made cases repeat their tokens, which makes the next one too easy to agree on.
            is_real = case in self.real or case in self.held_out
            scores.append(replace(score, sampled=(score.error,)) if is_real else Score(score.error))
        return scores

    def verify(self, run: Compiled) -> tuple[Score, bool]:
        """The score on all cases, and whether it holds."""
        chosen = Score.worst(self.scores(run, self.choosing))
        score = Score.worst([chosen, *self.scores(run, self.held_out)])
        return score, chosen.error <= self.allowed_error(chosen) and self.accuracy.allows(score.error)

    def allowed_error(self, score: Score) -> float:
        """The limit, or less if such errors vary widely or change too many classes."""
        if self.accuracy.metric or self.accuracy.is_own_error or not math.isfinite(score.error):
            return self.limit
        return min(self.limit, self._allowed_by_spread(score), _allowed_by_agreement(score))

    def objection(self, score: Score) -> str:
        """Why a plan with this score on the choosing cases can't be chosen, or nothing."""
        if score.error > self.limit:
            return f"the limit is {self.limit:.1e}"
        if score.error <= self.allowed_error(score):
            return ""
        if score.error > _allowed_by_agreement(score):
            return f"its top-1 agreement is {score.top1_agreement:.1%}"
        return f"its error varies from {min(score.sampled):.1e} to {max(score.sampled):.1e} between samples"

    def _case(self, tensors: Tensors) -> Case:
        def answer() -> Tensors:
            started = time.monotonic()
            outputs = self._capture.reference.outputs(tensors)
            self._answering_s += time.monotonic() - started
            return list(map(self._scratch.copy, outputs)) if self._scratch else outputs

        entry = self._capture.entry
        return Case([*tensors, *entry.state.values()], solve_sizes(entry.input_types, tensors), answer)

    def _allowed_by_spread(self, score: Score) -> float:
        if len(score.sampled) < _FEWEST_FOR_DEVIATION:
            return math.inf
        # An input that is unusually easy says nothing about the hard ones.
        errors = [max(error, statistics.median(score.sampled)) for error in score.sampled]
        reach = statistics.fmean(errors) + _DEVIATIONS * statistics.stdev(errors)
        return score.error * self.accuracy.headroom(reach) if reach else math.inf


def _allowed_by_agreement(score: Score) -> float:
    """One changed class may be a near tie."""
    changed = (score.rows - score.agreeing - 1) / (score.rows or 1)
    if changed <= _MOST_DISAGREEMENT:
        return math.inf
    return max(score.error * _MOST_DISAGREEMENT / changed, USUAL_ERROR)


def _has_an_answer(case: Case) -> bool:
    try:
        return case.expected is not None
    except InputError:
        return False


def make_judge(typical: Sequence[Tensors], result: Tree, metric: Metric | None) -> Judge:
    logits = [index for index, name in enumerate(result.names()) if name.endswith("logits")]
    if metric is None:
        return Judge(typical, logits)

    def measure(expected: Sequence[Any], actual: Sequence[Any]) -> float:
        structures = [unflatten(result, (x.clone() for x in tensors)) for tensors in (expected, actual)]
        try:
            return float(metric(*structures))
        except Exception as error:
            raise InputError(
                f"metric(reference, result) must return one number, but failed with {summarize(error)}"
            ) from error

    return Judge(typical, logits, measure)


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """At most so many items, taken evenly."""
    return list(items[:: math.ceil(len(items) / most) or 1])
