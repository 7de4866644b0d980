"""What is to be optimized, and to what goal."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from intarsia import backends, progress
from intarsia.errors import BackendError, CaptureError, InputError, suggest
from intarsia.graph import operators
from intarsia.graph.capture import Capture, capture
from intarsia.graph.ir import leaves
from intarsia.graph.range_cover import cover_ranges, cover_samples
from intarsia.graph.reference import device_of
from intarsia.graph.signature import Call, Signature
from intarsia.hardware.accelerators import choose_device, explaining_out_of_memory
from intarsia.placement.contest.task import Goal
from intarsia.placement.conventions import Conventions
from intarsia.placement.verification.accuracy import USUAL_ERROR, Accuracy, Metric
from intarsia.runtime.identity import Identity
from intarsia.timing import Deadline


class _Unstated(float):
    """A default that can be told from the same number given by the user."""


UNSTATED = _Unstated(USUAL_ERROR)


@dataclass(frozen=True)
class Job:
    """`calls[0]` is the example. With `shapes_are_guessed`, a model that can't vary in shape is no error.

    Such shapes get one graph, unless `covers_samples` allows more for the samples that it doesn't take.
    What `is_part` of another model has one entry point there, so its padded calls get no plan of their own.
    With `shares_weights`, even a small model that generates runs a plain call on its step's weights.
    With `owns_model`, as a command does, nobody else will use the model, so its weights need no copy.
    """

    model: nn.Module
    calls: Sequence[Call]
    dynamic_shapes: Mapping[str, Any] | None = None
    shapes_are_guessed: bool = False
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    notes: Sequence[str] = ()
    generates: bool = True
    covers_samples: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    has_parts: bool = True
    is_part: bool = False
    shares_weights: bool = False
    owns_model: bool = False

    @property
    def device(self) -> torch.device:
        return device_of(self.model, self.calls[0])

    def on(self, device: torch.device) -> "Job":
        """For a command, whose model is its own to move."""
        calls = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), list(self.calls))
        with explaining_out_of_memory(device, "The model doesn't fit. Try --devices, or --device cpu."):
            return replace(self, model=self.model.to(device), calls=calls)


def settle(job: Job) -> tuple[Job, Identity]:
    """The job as it is captured. Its model is changed, and so must be a copy."""
    model, conventions = job.model, job.conventions
    notes = [*job.notes, *conventions.prepare(model)]
    example = [item for item in leaves(job.calls[0]) if isinstance(item, torch.Tensor)]
    identity = replace(Identity.of(model, example), processor_files=job.processor_files)
    identity = conventions.describe(model, identity)
    calls, shapes = conventions.calls_to_capture(model, identity, job.calls, job.dynamic_shapes)
    return replace(job, calls=calls, dynamic_shapes=shapes, notes=notes), identity


def capture_graphs(job: Job, bounded: bool) -> list[Capture]:
    """The example's graph, and any others that the declared ranges need."""
    if job.shapes_are_guessed and not job.covers_samples:
        return [capture_whole(job, bounded)]
    progress.say("Capturing the model with torch.export")
    cover = cover_samples if job.shapes_are_guessed else cover_ranges
    return cover(job.model, Signature.of(job.model), job.calls, job.dynamic_shapes, bounded)


def capture_whole(job: Job, bounded: bool) -> Capture:
    progress.say("Capturing the model with torch.export")
    signature = Signature.of(job.model)
    try:
        return capture(job.model, signature, job.calls, job.dynamic_shapes, bounded)
    except CaptureError as error:
        if not job.shapes_are_guessed:
            raise
        fixed = capture(job.model, signature, job.calls, None)
        note = f"Only the samples' shapes are covered, because with others {error}."
        return replace(fixed, notes=[note, *fixed.notes])


def capture_for_devices(job: Job) -> Capture:
    alone = "Optimize it without devices."
    try:
        capture, *others = capture_graphs(job, bounded=False)
    except CaptureError as error:
        raise CaptureError(
            f"A model is spread as one graph, and this one doesn't export, because {error}. {alone}"
        ) from error
    if others:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in others[0].samples[0])
        raise InputError(
            f"A model is spread as one graph, but dynamic_shapes takes {1 + len(others)}: inputs of the "
            f"shapes {shapes} need another. Declare a narrower range, or a multiple such as 8 * Dim('n'). "
            + alone
        )
    for node in capture.entry.graph.nodes:
        if operators.is_custom(node.op):
            raise InputError(
                f"The model uses the custom operator {node.op}, and workers are sent no code. {alone}"
            )
        if node.kind in operators.RANDOM:
            raise InputError(
                f"The model draws random numbers ({node.kind}), so its answers can't be checked. {alone}"
            )
    if not capture.entry.graph.ancestors(capture.entry.graph.outputs):
        raise InputError(f"The model computes nothing, so there is nothing to spread. {alone}")
    return capture


def check_limits(tolerance: Any, budget_s: Any) -> None:
    if not _is_number(tolerance) or not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance must be a number of at least 0, such as 1e-3, not {tolerance!r}.")
    if not _is_number(budget_s) or not budget_s > 0:
        raise InputError(f"The budget must be a number of seconds above 0, such as 120, not {budget_s!r}.")


def make_goal(
    tolerance: Any, metric: Metric | None, names: Any, budget_s: Any, device: torch.device | None = None
) -> tuple[Goal, list[str]]:
    """The goal, and a note on each backend that is missing. With no names, it takes those for the device."""
    check_limits(tolerance, budget_s)
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of the reference and the result, not {metric!r}.")
    deadline = Deadline(float(budget_s))
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    if names is not None and (not isinstance(names, Iterable) or not (names := list(names))):
        raise InputError(
            f"backends must name at least one of {', '.join(backends.names())}, or be None for all."
        )
    found, notes = {}, []
    for name in names or backends.names(device):
        if name in backends.SIMULATED:
            raise InputError(
                f"The backend {name} is simulated, so no model can run faster on it. To see what it would "
                f"buy, run: intarsia optimize MODEL --what-if --devices A100-80GB --backends {name}"
            )
        if name not in (known := [*backends.known(), backends.EVOLVED]):
            raise InputError(f"There is no backend {name!r}. {suggest(str(name), known)}")
        if device is not None and not backends.runs_on(name, device):
            others = f"Move the model, or choose from {', '.join(backends.names(device))}."
            remedy = backends.remedy(name, device, others)
            raise InputError(f"There is no backend {name!r} for {device}. {remedy}")
        try:
            found[name] = backends.find(name)
        except BackendError as error:
            if names:
                raise BackendError(f"The backend {name} can't run here: {error}.") from error
            notes.append(f"The backend {name} can't run here: {error}.")
    accuracy = Accuracy(float(tolerance), metric, is_default=tolerance is UNSTATED and metric is None)
    goal = Goal(accuracy, found, backends.FALLBACK not in found, float(budget_s), deadline)
    tries_evolved = names is None or backends.EVOLVED in found
    return replace(goal, tries_evolved=tries_evolved, are_named=names is not None), notes


def with_max_kl(goal: Goal, max_kl: Any) -> Goal:
    if max_kl is None:
        return goal
    if not _is_number(max_kl) or not 0 < max_kl < math.inf:
        raise InputError(f"max_kl must be a number above 0, in nats a token, such as 0.01, not {max_kl!r}.")
    if not goal.accuracy.is_default:
        raise InputError("max_kl takes the place of tolerance and metric. Give only one of them.")
    return replace(goal, accuracy=replace(goal.accuracy, is_default=False, max_kl=float(max_kl)))


def device_for_command(name: str | None, backend_names: str | None) -> torch.device:
    """The accelerator by default, unless a backend is named that doesn't run there."""
    device, named = choose_device(name), backend_names.split(",") if backend_names else []
    if name is None and not all(backends.runs_on(backend.strip(), device) for backend in named):
        return torch.device("cpu")
    return device


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
