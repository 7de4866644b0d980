"""A precision for each layer, on a backend that times its own nodes."""

import math
import statistics
from collections.abc import Mapping, Sequence

from intarsia import progress
from intarsia.errors import BackendError
from intarsia.placement.pieces import sensitivity, solver
from intarsia.placement.pieces.layers import find_layers, layer_times
from intarsia.placement.search.field import Covering, LocalField
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.executable import Choice, Cover, Executable
from intarsia.timing import Deadline

SLACK = 0.02
"""A mix spends this share of its time on margin, for inputs that are harder than the samples."""
VITAL_GAIN = 1.15
"""A precision that is this much faster than the leader, but too inexact, is mixed even when time is up."""
# A mix is tried if it promises at most this share of the time of the best that holds.
_WORTHWHILE = 0.98
# What each next mix aims at, as a share of the error that the last one shows room for.
_AIMS = (0.97, 0.9, 0.75, 0.5, 0.0)
# After a plan fails on a held-out sample, the next may have this share of its error.
_RETREAT = 0.7
# Gradients miss what only changes a comparison, so every layer is charged this share of the mean square.
_LEAST_CHARGE = 1e-4
_TIMING_S, _ESTIMATING_S = 0.4, 0.5


class LayerMixer:
    """It holds no field, which holds it, so that the contenders' memory is freed at once."""

    def __init__(self, field: LocalField, backend: str) -> None:
        self._backend, self._layers = backend, find_layers(field.support, backend)
        self._times: dict[Choice, list[float]] = {}
        self._errors: dict[Choice, list[float]] = {}
        self._sensitivities: sensitivity.Sensitivities | None = None

    def enter_best(self, field: LocalField) -> bool:
        """False if gradients can't stand for the error, so that pieces must be measured one by one."""
        wholes = self._wholes(field)
        if field.evidence.accuracy.metric or not sensitivity.fits_memory(field.graph, field.evidence.example):
            return False
        rounding = [whole for choice, whole in wholes.items() if choice.rounds]
        leading = min((contender.relative for contender in field.eligible), default=math.inf)
        tempting = min((whole.relative for whole in rounding if whole.outcome), default=math.inf)
        if len(self._layers) < 2 or not rounding:
            return True
        field.retreat = self._retreat
        if tempting >= leading and sum(not whole.outcome for whole in rounding) < 2:
            return True
        # The backward pass takes about as long as the model does for four calls.
        cost_s = field.compile_guess(rounding[0].cover) + field.model_s([field.evidence.example] * 4)
        is_vital = VITAL_GAIN * tempting < leading and field.has_overtime(cost_s + self._trial_s(field))
        if not (is_vital or field.affords(cost_s)):
            field.list_as_skipped(f"a mix of {self._backend}'s precisions", cost_s)
            return True
        budget = min(field.evidence.allowed_error(whole.score) for whole in rounding if whole.score)
        try:
            self._search(field, budget)
        except (sensitivity.NoGradientError, BackendError) as error:
            progress.say(f"Each piece's error must be measured apart, because {error}")
            field.retreat = None
            return False
        return True

    def _retreat(self, field: LocalField, failed: Covering) -> None:
        """The next fastest may be far slower than a plan that errs a little less."""
        if {choice.backend for choice in failed.cover if choice.rounds} != {self._backend}:
            return
        if not field.has_overtime(2 * self._trial_s(field)):
            field.list_as_skipped(f"{failed.name}, with more margin", field.compile_guess(failed.cover))
            return
        try:
            self._measure_errors(field)
            mix = self._search(field, _RETREAT * self._estimate(field, failed), may_loosen=False)
        except (sensitivity.NoGradientError, BackendError) as error:
            progress.say(f"No finer mix is tried, because {error}")
            field.retreat = None
            return
        if mix:
            mix.at_ends = failed.at_ends

    def _search(self, field: LocalField, budget: float, may_loosen: bool = True) -> Covering | None:
        """Estimates are rough, so each mix is run, and shows how much the next may spend."""
        times, best, failed = self._measured_times(field), None, None
        passing = [choice for choice, whole in self._wholes(field).items() if not whole.outcome]
        most_ms = _WORTHWHILE * min(sum(times[choice]) for choice in (Choice(self._backend), *passing))
        if sum(min(option.ms for option in options) for options in self._options()) >= most_ms:
            return None
        self._measure_errors(field)
        for aim in _AIMS:
            path = solver.allot(self._options(), budget, SLACK)
            if path is None or path.ms >= most_ms:
                break
            cover = self._cover(field, path)
            if known := next((rival for rival in field.contenders if rival.cover == cover), None):
                if not known.outcome:
                    break
                budget = aim * self._estimate(field, known)
                continue
            mix = field.examine_mix(cover)
            if mix.outcome:
                mix.executable = None
            if (score := field.enter(mix).score) is None:
                break
            has_time = field.affords(field.compile_guess(mix.cover))
            if mix.outcome:
                failed = mix
                if has_time:
                    self._add_cases(field, [mix.worst_case], 0)
            else:
                best, most_ms = mix, _WORTHWHILE * path.ms
            if best and not (may_loosen and has_time):
                break
            if not (has_time or field.has_overtime(self._trial_s(field))):
                field.list_as_skipped(f"a finer mix than {mix.name}", field.compile_guess(mix.cover))
                break
            budget = (
                aim * self._estimate(field, mix) * field.evidence.allowed_error(score) / (score.error or 1)
            )
            if best and failed:
                budget = math.sqrt(self._estimate(field, best) * self._estimate(field, failed))
        return best

    def _trial_s(self, field: LocalField) -> float:
        """To compile and check one mix."""
        share = min([1.0, *(contender.relative for contender in field.eligible)])
        return field.support.backends[self._backend].compile_seconds(field.graph) + share * field.checking_s

    def _wholes(self, field: LocalField) -> dict[Choice, Covering]:
        return {
            choice: whole
            for choice, whole in field.whole.items()
            if choice.backend == self._backend and whole.score and math.isfinite(whole.score.error)
        }

    def _measured_times(self, field: LocalField) -> Mapping[Choice, list[float]]:
        if self._times:
            return self._times
        wholes = self._wholes(field)
        progress.say(f"Timing {len(self._layers)} layers on {', '.join(map(str, wholes))}")
        for group in [[choice] for choice in wholes] if field.large else [list(wholes)]:
            runs = {c: Executable(field.graph, wholes[c].cover, None, field.compile) for c in group}
            seconds = min(_TIMING_S, field.race_s / 2) * len(group) / len(wholes)
            self._times |= layer_times(field.graph, self._layers, runs, field.evidence.example, seconds)
            del runs  # A large model has room for only one.
        # Full precision may not have been run, since it couldn't win.
        slowest = map(max, zip(*self._times.values(), strict=True))
        self._times.setdefault(Choice(self._backend), [2 * ms for ms in slowest])
        return self._times

    def _measure_errors(self, field: LocalField) -> None:
        if self._sensitivities:
            return
        wholes = {choice: whole for choice, whole in self._wholes(field).items() if choice.rounds}
        progress.say(f"Estimating the error that each of {len(self._layers)} layers adds")
        evidence, nodes = field.evidence, [layer.node for layer in self._layers]
        self._sensitivities = sensitivity.Sensitivities(field.graph, nodes, list(wholes), evidence.judge)
        coarsest = max(wholes.values(), key=lambda whole: whole.score.error if whole.score else 0)
        cases = [coarsest.worst_case, evidence.example, *evidence.hard, *evidence.real]
        self._add_cases(field, cases, min(max(_ESTIMATING_S, field.checking_s), field.spare_s / 4))

    def _add_cases(self, field: LocalField, cases: Sequence[Case | None], seconds: float) -> None:
        """The first, and more while time lasts. A precision's errors then add up to that of its whole."""
        assert self._sensitivities is not None
        deadline, wholes = Deadline(seconds), self._wholes(field)
        for case in dict.fromkeys(cases):
            if case and sensitivity.fits_memory(field.graph, case):
                self._sensitivities.add(case, field.compile)
                if deadline.left_s <= 0:
                    break
        for choice, by_layer in self._sensitivities.squares.items():
            least, score = _LEAST_CHARGE * statistics.fmean(by_layer.values()) or 1.0, wholes[choice].score
            assert score is not None
            squares = [square + least for square in by_layer.values()]
            unit = score.error / math.sqrt(sum(squares))
            self._errors[choice] = [unit * math.sqrt(square) for square in squares]

    def _estimate(self, field: LocalField, contender: Covering) -> float:
        choices = dict(zip(field.graph.nodes, contender.cover, strict=True))
        return math.hypot(*(self._error(n, choices[layer.node]) for n, layer in enumerate(self._layers)))

    def _error(self, layer: int, choice: Choice) -> float:
        return self._errors[choice][layer] if choice in self._errors else 0.0

    def _options(self) -> list[list[solver.Option]]:
        return [
            [
                solver.Option(*choice, self._times[choice][n], self._error(n, choice))
                for choice in layer.choices
                if choice in self._times
            ]
            for n, layer in enumerate(self._layers)
        ]

    def _cover(self, field: LocalField, path: solver.Path) -> Cover:
        return tuple(
            field.support.nearest(Choice(option.backend, option.precision), node)
            for layer, option in zip(self._layers, path.options, strict=True)
            for node in field.graph.nodes[layer.span]
        )
