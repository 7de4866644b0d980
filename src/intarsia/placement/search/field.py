"""The contenders so far, and the time left to add more."""

from collections.abc import Mapping

import torch

from intarsia import progress
from intarsia.backends.base import Compiled
from intarsia.contracts.faults import Faults
from intarsia.graph.ir import Graph
from intarsia.placement.pieces.support import Support
from intarsia.placement.search.contenders import (
    CAPTURED,
    OUT_OF_MEMORY,
    Contender,
    Original,
    examine,
    race_on_example,
)
from intarsia.placement.task import Task
from intarsia.runtime.executable import EAGER, Choice, Cover, compile_region
from intarsia.runtime.plan import WHOLE
from intarsia.units import format_ms

LARGE_BYTES = 2**29
"""Above this many bytes of weights, only one contender is in memory at a time."""
QUICK_S = 1.5
"""A trial that compiles this quickly is worth the time set aside for the final."""
OUT_OF_TIME = "not tried"
_COPIES_IN_A_SEARCH = 16


def is_large(weight_bytes: int, device: torch.device) -> bool:
    if device.type == "cpu":
        return weight_bytes > LARGE_BYTES
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return _COPIES_IN_A_SEARCH * weight_bytes > torch.accelerator.get_memory_info(device)[0] + cached


class Field:
    def __init__(self, task: Task, support: Support) -> None:
        goal, evidence, deadline = task.goal, task.evidence, task.goal.deadline
        self.support, self.graph, self.evidence = support, support.graph, evidence
        self.deadline, self.favourite, self.captures = deadline, goal.favourite, goal.captures
        # It stands apart, since an artifact needs the best of the others too.
        self.original = Original(task.model, competes=task.name == WHOLE and not goal.exclusive)
        self.contenders: list[Contender] = []
        self.whole: dict[Choice, Contender] = {}
        self.large = is_large(self.graph.weight_bytes, self.graph.device)
        self.race_s = min(4.0, max(deadline.left_s / 25, 0.05), 0.5 + len(self.graph.nodes) / 40)
        # How long a trial takes apart from compiling, and how this machine compiles beside the guesses.
        self.checking_s = evidence.answer_all() + self.race_s / 4
        self.slowness = 1.0
        self._compiled: dict[object, Compiled] = {}

    @property
    def eligible(self) -> list[Contender]:
        return [contender for contender in self.contenders if not contender.outcome]

    @property
    def spare_s(self) -> float:
        """The time left after the final races, and after guarding and confirming the leader."""
        leader = min(self.eligible, key=lambda contender: contender.relative, default=None)
        is_unprobed = leader is not None and leader.faults is None
        guarding_s = self.compile_guess(leader.cover) * self.slowness * 1.5 if leader and is_unprobed else 0
        checking_s = self.checking_s * min(1.0, leader.relative if leader else 1.0)
        return self.deadline.left_s - 3 * self.race_s - 2 * checking_s - guarding_s

    def shortfall_s(self, compile_s: float) -> float:
        return compile_s * self.slowness + self.checking_s - self.spare_s

    def affords(self, compile_s: float) -> bool:
        return self.shortfall_s(compile_s) <= 0

    def compile_guess(self, cover: Cover) -> float:
        guesses = [
            self.support.backends[name].compile_seconds(self.graph)
            for name in {c.backend for c in cover} - {EAGER.backend}
        ]
        return max(guesses, default=0.0)

    def examine(self, name: str, cover: Cover, faults: Faults | None = None) -> Contender:
        return examine(name, self.graph, cover, self.evidence, self._compile, faults)

    def enter(self, contender: Contender) -> Contender:
        """Add a contender, with a first, short race."""
        self.contenders.append(contender)
        if contender.executable:
            seconds = self.race_s / (2 if self.large else 5)
            try:
                race_on_example([contender], self.original, self.graph, self.evidence.example, seconds)
            except torch.OutOfMemoryError:
                contender.executable, contender.outcome = None, OUT_OF_MEMORY
        if contender.executable:
            assert contender.latency is not None and contender.score is not None
            progress.say(
                f"{contender.name}: {format_ms(contender.latency.median)}, error {contender.score.error:.1e}"
            )
        else:
            progress.say(f"{contender.name}: {contender.outcome}")
        if self.large:
            contender.executable = None
        return contender

    def enter_with_twin(self, contender: Contender) -> Contender:
        """On an accelerator it also races from a captured graph, on the same compiled stages."""
        plain = contender.executable
        self.enter(contender)
        if plain is not None and not contender.outcome and self.graph.device.type != "cpu":
            name = contender.name + CAPTURED
            if refusal := plain.capture_refusal() or (
                "" if self.captures else "padding would change its answers"
            ):
                self.enter(Contender(name, outcome=f"ruled out: {refusal}"))
            else:
                self.enter(
                    examine(
                        name,
                        self.graph,
                        contender.cover,
                        self.evidence,
                        self._compile,
                        contender.faults,
                        plain,
                    )
                )
        return contender

    def _compile(self, backend: str, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        """Contenders share the stages that they have in common."""
        # Eager is quick to compile, and on an accelerator each precision holds a copy of the weights.
        if self.large or backend == EAGER.backend:
            return compile_region(backend, region, precisions)
        key = backend, tuple(precisions.items()), region.outputs
        if key not in self._compiled:
            self._compiled[key] = compile_region(backend, region, precisions)
        return self._compiled[key]
