"""The field in this process: covers of the graph, and the time left to add more."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial

import torch

from intarsia import progress
from intarsia.backends.base import Compiled
from intarsia.contracts.faults import Faults
from intarsia.contracts.judge import Score
from intarsia.graph.ir import Graph
from intarsia.graph.sizes import evaluate
from intarsia.placement.contest.contender import OUT_OF_MEMORY, Contender, Original
from intarsia.placement.contest.field import Field
from intarsia.placement.contest.task import Task
from intarsia.placement.pieces import costs
from intarsia.placement.pieces.support import Support
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.executable import (
    EAGER,
    Choice,
    Cover,
    Executable,
    compile_region,
    eager_for,
    obey,
    probe,
)
from intarsia.runtime.plan import WHOLE
from intarsia.timing import Deadline, Estimate, finished, race
from intarsia.units import format_ms

LARGE_BYTES = 2**29
"""Above this many bytes of weights, only one contender is in memory at a time."""
OUT_OF_TIME = "not tried"
_CAPTURED = ", captured"
_LAST_RESORT = "eager (last resort)"
_COPIES_IN_A_SEARCH = 16
_CALLS_IN_A_SPOT_CHECK = 4
# As a share of the budget.
_OVERTIME = 0.05


def is_large(weight_bytes: int, device: torch.device) -> bool:
    if device.type == "cpu":
        return weight_bytes > LARGE_BYTES
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return _COPIES_IN_A_SEARCH * weight_bytes > torch.accelerator.get_memory_info(device)[0] + cached


@dataclass(eq=False)
class Covering(Contender):
    """A contender that runs a cover in this process."""

    cover: Cover = ()
    executable: Executable | None = None
    # None until the backend has been probed, which only finalists are.
    faults: Faults | None = None
    guard_cost: float | None = None
    # As `Graph.threads`.
    threads: int | None = None
    piece_errors: list[float] = field(default_factory=list)

    @property
    def is_captured(self) -> bool:
        """It runs from a captured graph, such as a CUDA graph."""
        return self.name.endswith(_CAPTURED)

    @property
    def is_exact(self) -> bool:
        return not any(choice.rounds for choice in self.cover)


class LocalField(Field[Covering]):
    def __init__(self, task: Task, support: Support) -> None:
        goal = task.goal
        super().__init__(task, original_competes=task.name == WHOLE and not goal.exclusive)
        self.support, self.favourite, self.captures = support, goal.favourite, goal.captures
        self.budget_s, self.whole = goal.budget_s, dict[Choice, Covering]()
        self.large = is_large(self.graph.weight_bytes, self.graph.device)
        self.ends_races_early, self.reports_ends = not self.large, task.name == WHOLE
        self.race_s = min(4.0, max(self.deadline.left_s / 25, 0.05), 0.5 + len(self.graph.nodes) / 40)
        # How long a trial takes apart from compiling, and how this machine compiles beside the guesses.
        self._flops = sum(map(self.graph.flops, self.graph.nodes))
        self._answering_s = self.evidence.answer_all()
        self.checking_s = self._answering_s + self.race_s / 10
        self.slowness = 1.0
        # With no budget left to keep, what gains much is still worth its time.
        self._starts_late = self.deadline.left_s <= 0
        self._compiled: dict[object, Compiled] = {}
        # It may enter a finer contender in the place of one that fails on a held-out sample.
        self.retreat: Callable[[LocalField, Covering], None] | None = None

    @property
    def leaders(self) -> list[Covering]:
        """Those that may still win, the fastest on the example first."""
        return sorted(self.eligible, key=lambda contender: contender.relative)

    @property
    def spare_s(self) -> float:
        """The time left after the final races, and after guarding and confirming the leader."""
        leader = next(iter(self.leaders), None)
        is_unprobed = leader is not None and leader.faults is None
        guarding_s = self.compile_guess(leader.cover) * self.slowness * 1.5 if leader and is_unprobed else 0
        share = min(1.0, leader.relative if leader else 1.0)
        return self.unclaimed_s - 2 * self.race_s - share * self.checking_s - guarding_s

    @property
    def unclaimed_s(self) -> float:
        """The time left after what can't be skipped: confirming the leader, and recording its spot check."""
        claimed_s = _CALLS_IN_A_SPOT_CHECK * self.model_s([self.evidence.example])
        leader = next(iter(self.leaders), None)
        if not (leader and leader.confirmed):
            # The model itself answers only for the first to be confirmed.
            passes = not any(contender.confirmed for contender in self.contenders)
            claimed_s += (passes + min(leader.relative if leader else 1, 1)) * self.model_s(
                self.evidence.held_out
            )
        return self.deadline.left_s - claimed_s

    def has_overtime(self, seconds: float) -> bool:
        """For work that is likely to gain much. It may take the final's time, and a little more."""
        return self._starts_late or seconds <= max(
            self.unclaimed_s + _OVERTIME * self.budget_s, 2 * costs.QUICK_S
        )

    def model_s(self, cases: Sequence[Case]) -> float:
        """An estimate of the model's own time for these cases."""
        wanted, timed = (
            sum(evaluate(self._flops, c.sizes) for c in cs) for cs in (cases, self.evidence.choosing)
        )
        return self._answering_s * wanted / (timed or 1)

    def shortfall_s(self, compile_s: float) -> float:
        return compile_s * self.slowness + self.checking_s - self.spare_s

    def affords(self, compile_s: float) -> bool:
        return self.shortfall_s(compile_s) <= 0

    def out_of_time(self, compile_s: float) -> str:
        return f"{OUT_OF_TIME}: the budget was {math.ceil(self.shortfall_s(compile_s))} s short"

    def compile_guess(self, cover: Cover) -> float:
        names = {choice.backend for choice in cover} - {EAGER.backend}
        return max((self.support.backends[name].compile_seconds(self.graph) for name in names), default=0.0)

    def prepare(self, contender: Covering) -> None:
        for rival in self.contenders:
            if self.large and rival.outcome:
                rival.executable = None
        graph = replace(self.graph, threads=contender.threads) if contender.threads else self.graph
        run = contender.executable or Executable(graph, contender.cover, contender.faults, self.compile)
        if contender.is_captured and not run.is_captured:
            run = run.captured()
            # A shape's first call is not captured.
            for case in self.evidence.choosing:
                run(case.inputs, case.sizes)
        contender.executable = run

    def score_on(self, contender: Covering, case: Case) -> Score:
        assert contender.executable is not None
        return self.evidence.scores(contender.executable, [case])[0]

    def call_on(self, contender: Covering, case: Case) -> Callable[[], object]:
        assert contender.executable is not None
        return finished(partial(contender.executable, case.inputs, case.sizes), self.graph.device)

    def check(self, contender: Covering, needs_margin: bool = True) -> Covering:
        for rival in self.contenders if self.large else ():
            rival.executable = None
        if super().check(contender, needs_margin).score is None:
            contender.executable = None
        return contender

    def examine(self, name: str, cover: Cover, faults: Faults | None = None) -> Covering:
        return self.check(Covering(name, cover=cover, faults=faults))

    def examine_mix(self, cover: Cover) -> Covering:
        used = " + ".join(dict.fromkeys(f"{choice.backend} {choice.precision}" for choice in cover))
        number = sum(other not in self.whole.values() for other in self.contenders) + 1
        return self.examine(f"mix {number} ({used})", cover)

    def list_as_skipped(self, name: str, compile_s: float) -> None:
        """A larger budget then searches again, and doesn't take this plan from the cache."""
        self.enter(Covering(name, outcome=self.out_of_time(compile_s)))

    def errors_by_piece(
        self, whole: Covering, parts: Sequence[slice], deadline: Deadline, total: float | None = None
    ) -> list[float]:
        """How its error, or a `total` of it, divides among these parts."""
        assert whole.worst_case is not None and whole.score is not None
        total = whole.score.error if total is None else total
        case = whole.worst_case
        return costs.segment_errors(self.graph, self.evidence, parts, whole.cover, case, total, deadline)

    def enter(self, contender: Covering) -> Covering:
        """Add a contender, with a first, short race."""
        self.contenders.append(contender)
        if contender.executable:
            try:
                self._race_newcomer(contender)
            except torch.OutOfMemoryError:
                contender.executable, contender.outcome = None, OUT_OF_MEMORY
        if contender.executable:
            assert contender.latency is not None and contender.score is not None
            latency, error = format_ms(contender.latency.median), contender.score.error
            progress.say(f"{contender.name}: {latency}, error {error:.1e}")
        else:
            progress.say(f"{contender.name}: {contender.outcome}")
        if self.large:
            contender.executable = None
        return contender

    def _race_newcomer(self, contender: Covering) -> None:
        """Against the leader, if that is at hand, which settles in a few rounds what matters most."""
        rivals = (rival for rival in self.leaders if rival.executable and rival.latency)
        rival: Covering | Original = next(rivals, self.original)
        relative = rival.relative
        self.race_on_example([rival, contender], self.race_s / (2 if self.large else 5))
        rival.relative, contender.relative = relative, relative * contender.relative

    def enter_with_twin(self, contender: Covering) -> Covering:
        """On an accelerator it also races from a captured graph, on the same compiled stages."""
        plain = contender.executable
        self.enter(contender)
        if plain is not None and not contender.outcome and self.graph.device.type != "cpu":
            name, refusal = contender.name + _CAPTURED, plain.capture_refusal()
            if refusal or not self.captures:
                self.enter(Covering(name, f"ruled out: {refusal or 'padding would change its answers'}"))
            else:
                twin = Covering(name, cover=contender.cover, executable=plain, faults=contender.faults)
                self.enter(self.check(twin))
        return contender

    def enter_safer(self) -> bool:
        """Eager is the last resort even when the caller excluded it: a wrong answer never ships."""
        if any(contender.name == _LAST_RESORT for contender in self.contenders):
            return False
        last = Covering(_LAST_RESORT, cover=self.support.cover(EAGER), faults={})
        self.enter(self.check(last, needs_margin=False))
        return True

    def is_safe(self, leader: Covering) -> bool:
        """Probe its operators, and put a guarded version in its place if they break a contract."""
        if leader.faults is not None:
            return True
        guess = self.compile_guess(leader.cover)
        has_quicker = any(self.compile_guess(rival.cover) < guess for rival in self.eligible)
        if has_quicker and guess * self.slowness > max(self.deadline.left_s, 1):
            leader.outcome = f"{OUT_OF_TIME}: no budget was left to probe its operators"
        elif found := probe(self.graph, leader.cover):
            self._replace_by_guarded(leader, found)
        else:
            leader.faults = {}
        return leader.faults is not None

    def _confirm(self, contender: Covering) -> bool:
        if not (holds := super()._confirm(contender)) and self.retreat:
            self.retreat(self, contender)
        return holds

    def _replace_by_guarded(self, leader: Covering, found: Faults) -> None:
        progress.say(f"Guarding {leader.name} against the contracts that it breaks")
        cover, faults = obey(self.graph, leader.cover, found)
        safe = self.check(Covering(leader.name, cover=cover, faults=faults, threads=leader.threads))
        if safe.failure:
            # The backend can't run the guards themselves.
            safe = self.examine(leader.name, eager_for(found, self.graph, cover), {})
        self.support.refuse_moved(leader.cover, safe.cover, found)
        self.contenders.remove(leader)
        self.whole = {choice: safe if whole is leader else whole for choice, whole in self.whole.items()}
        if not (leader.executable and safe.executable):
            self.enter(safe)
            return
        # It inherits the leader's times, scaled by how the two compare.
        assert leader.latency is not None
        example = self.evidence.example
        calls = {"heir": self.call_on(safe, example), "source": self.call_on(leader, example)}
        ratio = race(calls, self.race_s / 2).speedup("source", over="heir").median
        safe.latency = Estimate(*(ms * ratio for ms in astuple(leader.latency)))
        safe.relative, safe.guard_cost = leader.relative * ratio, ratio - 1
        safe.at_ends, safe.ends_ms = leader.at_ends, leader.ends_ms
        self.contenders.append(safe)

    def compile(self, backend: str, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        """Contenders share the stages that they have in common."""
        # Eager is quick to compile, and on an accelerator each precision holds a copy of the weights.
        if self.large or backend == EAGER.backend:
            return compile_region(backend, region, precisions)
        key = backend, tuple(precisions.items()), region.outputs, region.threads
        if key not in self._compiled:
            self._compiled[key] = compile_region(backend, region, precisions)
        return self._compiled[key]
