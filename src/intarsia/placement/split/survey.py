"""Timing a graph's operators on each device, under each backend that the budget allows."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from intarsia import progress
from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import on_each
from intarsia.errors import BackendError, InputError, suggest
from intarsia.graph.codec import encode_graph
from intarsia.graph.ir import Graph
from intarsia.placement.pieces import costs, segments
from intarsia.placement.split.operators import Operators
from intarsia.placement.verification.diagnosis import inputs_of
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.executable import EAGER, Choice
from intarsia.timing import Deadline

_RACE_S = 0.25
_LEAST_TRIAL_S = 12
# A winner is compiled again for the device alone, and for each split that is tried.
_DEPLOYMENTS = 3


@dataclass
class Timings:
    """For each segment on one device: its time under each choice, and each of its operators' share."""

    ms: list[dict[Choice, float]]
    shares: list[Sequence[float]]
    notes: list[str] = field(default_factory=list)


def ask_about(
    crew: Crew, device: int, command: str, region: Graph, given: Mapping[str, torch.Tensor], **more: Any
) -> Any:
    """The worker makes up whichever of the region's inputs and weights are not `given`."""
    sizes = region.typical_sizes
    return crew.ask(
        device, command, given, graph=encode_graph(region), weights=list(region.weights), sizes=sizes, **more
    )


def in_waves(
    devices: Sequence[int], shared: Sequence[frozenset[int]], work: Callable[[int], Any]
) -> dict[int, Any]:
    """Devices work at the same time, as they will later, unless they have a core in common."""
    waves: list[set[int]] = []
    for device in devices:
        rivals = set().union(*(group for group in shared if device in group))
        if (wave := next((wave for wave in waves if not wave & rivals), None)) is None:
            waves.append(wave := set())
        wave.add(device)
    return {device: result for wave in waves for device, result in on_each(wave, work).items()}


def candidate_backends(crew: Crew, device: int, named: Sequence[str] | None) -> Sequence[str]:
    known = crew.facts(device)["backends"]
    for name in named or ():
        if name not in known:
            raise InputError(f"There is no backend {name!r} for {crew.sites[device]}. {suggest(name, known)}")
    return named or known


class Survey:
    """Segments are timed whole, so that fusion counts, and a repeated one is timed once."""

    def __init__(
        self, crew: Crew, operators: Operators, evidence: Evidence, memory_bytes: Mapping[int, int]
    ) -> None:
        self._crew, self._operators, self._evidence, self._memory = crew, operators, evidence, memory_bytes
        graph = operators.graph
        starts = sorted({operators.index_at(part.start) for part in segments.cut(graph)})
        self.groups: list[range] = []
        for group in itertools.starmap(range, itertools.pairwise([*starts, len(operators.nodes)])):
            fits = operators.bytes_of(group) <= min(memory_bytes.values())
            self.groups += [group] if fits else [range(index, index + 1) for index in group]
        self.segments = [slice(operators.cuts[each.start], operators.cuts[each.stop]) for each in self.groups]
        self._alike = list(costs.distinct(graph, self.segments).values())
        self._regions = [graph.region(graph.nodes[self.segments[alike[0]]]) for alike in self._alike]
        self._integers = [self._tensors_of(region, floating=False) for region in self._regions]

    def time(self, device: int, named: Sequence[str] | None, deadline: Deadline) -> Timings:
        timings = Timings([{} for _ in self.groups], [[1.0] * len(group) for group in self.groups])
        needs = [self._operators.bytes_of(self.groups[alike[0]]) for alike in self._alike]
        fitting = [number for number, nbytes in enumerate(needs) if nbytes <= self._memory[device]]
        choices = self._choices(device, named, fitting, deadline, timings.notes) if fitting else []
        names = ", ".join(map(str, choices))
        progress.say(f"Timing {len(fitting)} distinct pieces on {self._crew.sites[device]}: {names}")
        for done, number in enumerate(fitting):
            seconds = min(_RACE_S, max(deadline.left_s, 0) / (4 * (len(fitting) - done)))
            measured, shares = self._time(device, number, choices, seconds, timings.notes)
            if all(choice.rounds for choice in measured):
                measured |= self._time(device, number, [EAGER], seconds, timings.notes)[0]
            for index in self._alike[number]:
                timings.ms[index], timings.shares[index] = measured, shares
        return timings

    def _time(
        self, device: int, number: int, choices: Sequence[Choice], seconds: float, notes: list[str]
    ) -> tuple[dict[Choice, float], Sequence[float]]:
        group, region, cuts = self.groups[self._alike[number][0]], self._regions[number], self._operators.cuts
        starts = [cuts[n] - cuts[group.start] for n in (*group, group.stop)]
        request = {"choices": choices, "seconds": seconds, "cuts": starts}
        try:
            result = ask_about(self._crew, device, "time", region, self._integers[number], **request)
        except BackendError:
            # Some operators, such as a Cholesky factorisation, refuse made-up values.
            real = self._tensors_of(region, floating=True)
            result = ask_about(self._crew, device, "time", region, real, **request)
        site, first, measured = self._crew.sites[device], region.nodes[0].name, {}
        for choice, outcome in zip(choices, result["choices"], strict=True):
            if isinstance(outcome, str):
                notes.append(f"On {site}, {choice} is kept from the piece at {first}: {outcome}.")
            else:
                measured[choice] = outcome
        return measured, result["parts"]

    def _choices(
        self,
        device: int,
        named: Sequence[str] | None,
        fitting: Sequence[int],
        deadline: Deadline,
        notes: list[str],
    ) -> list[Choice]:
        site, names = self._crew.sites[device], candidate_backends(self._crew, device, named)
        heaviest = max(fitting, key=lambda number: self._regions[number].weight_bytes)
        chosen: list[Choice] = []
        promised_s, untried = 0.0, []
        for name in names:
            # Even asking takes seconds, since the worker imports the runtime.
            if len(chosen) > 1 and not named and deadline.left_s < promised_s + _LEAST_TRIAL_S:
                untried.append(name)
                continue
            region, given = self._regions[heaviest], self._integers[heaviest]
            offer = ask_about(self._crew, device, "offers", region, given, backends=[name])[name]
            if "reason" in offer:
                if named:
                    raise BackendError(f"The backend {name} can't run on {site}: {offer['reason']}.")
                notes.append(f"The backend {name} can't run on {site}: {offer['reason']}.")
                continue
            accuracy = self._evidence.accuracy
            allowed = [Choice(name, each) for each in offer["precisions"] if not accuracy.rules_out(each)]
            timing_s = offer["compile_s"] * len(allowed) * len(fitting)
            deploying_s = _DEPLOYMENTS * offer["compile_s"] * math.sqrt(len(self.groups))
            is_quick = offer["compile_s"] < costs.QUICK_S / 2
            if not chosen or is_quick or promised_s + timing_s + deploying_s < deadline.left_s:
                chosen += allowed
                promised_s += timing_s
            else:
                untried.append(name)
        if untried:
            notes.append(f"On {site}, the budget was too short to try {', '.join(untried)}.")
        return chosen or [EAGER]

    def _tensors_of(self, region: Graph, floating: bool) -> dict[str, torch.Tensor]:
        """The region's real inputs and weights: all of them, or only those such as indices and masks."""
        names = (*region.inputs, *region.weights)
        wanted = tuple(name for name in names if floating or not region.types[name].dtype.is_floating_point)
        values = inputs_of(replace(region, inputs=wanted), self._operators.graph, self._evidence.example)
        return dict(zip(wanted, values, strict=True))
