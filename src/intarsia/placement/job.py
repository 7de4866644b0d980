"""What is to be optimized: the user's arguments, checked and put in one form."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from intarsia import backends
from intarsia.errors import BackendError, InputError, suggest
from intarsia.graph.ir import leaves
from intarsia.graph.reference import device_of
from intarsia.graph.signature import Call, Signature
from intarsia.hardware.accelerators import choose_device, explaining_out_of_memory
from intarsia.placement.evidence import USUAL_TOLERANCE, Metric
from intarsia.placement.planner import Goal
from intarsia.timing import Deadline


class _Unstated(float):
    """A default that can be told from the same number given by the user."""


UNSTATED = _Unstated(USUAL_TOLERANCE)


@dataclass(frozen=True)
class Job:
    """`calls[0]` is the example. With `shapes_are_guessed`, a model that can't vary in shape is no error."""

    model: nn.Module
    calls: Sequence[Call]
    dynamic_shapes: Mapping[str, Any] | None = None
    shapes_are_guessed: bool = False
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    notes: Sequence[str] = ()
    generates: bool = True

    @property
    def device(self) -> torch.device:
        return device_of(self.model, self.calls[0])

    def on(self, device: torch.device) -> "Job":
        """For a command, whose model is its own to move."""
        calls = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), list(self.calls))
        with explaining_out_of_memory(device, "The model doesn't fit. Try --devices, or --device cpu."):
            return replace(self, model=self.model.to(device), calls=calls)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            "The model must be a torch.nn.Module, a SentenceTransformer or a pipeline, "
            f"not a {type(model).__name__}."
        )
    if torch._C._is_any_autocast_enabled():
        raise InputError("Autocast is on, but Intarsia chooses precisions itself. Call it outside autocast.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError(
            "The model holds TorchScript, which torch.export can't read. Pass the Python module."
        )
    if hasattr(model, "_entry_points"):
        raise InputError("This module is already optimized. Pass the original model.")
    if training := next(
        (name or "The model" for name, module in model.named_modules() if module.training), None
    ):
        raise InputError(
            f"{training} is in training mode, where dropout and batch norm give other answers. "
            "Call model.eval() first."
        )
    if any(
        nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in (*model.parameters(), *model.buffers())
    ):
        raise InputError(
            "Some of the model's weights have no values yet. Load them, or run a lazy module once."
        )


def name_calls(model: nn.Module, args: Any, kwargs: Any, samples: Any) -> list[Call]:
    """The example and the samples, each with its arguments by name."""
    if isinstance(args, Mapping) and not kwargs:
        args, kwargs = (), args
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args must be a tuple of the model's arguments, such as (x,), not a {type(args).__name__}."
        )
    if not isinstance(kwargs, Mapping | None):
        raise InputError(
            f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}."
        )
    if isinstance(samples, str | Mapping | torch.Tensor) or not isinstance(samples, Iterable):
        raise InputError(
            f"samples must be a list of inputs, not a {type(samples).__name__}. Wrap it: [sample]."
        )
    signature = Signature.of(model)
    example = signature.name(args, kwargs or {})
    if not _has_tensors(example):
        kinds = ", ".join(type(value).__name__ for value in example.values()) or "empty"
        raise InputError(
            f"The example ({kinds}) holds no tensor. Tokenize text, and convert arrays with torch.as_tensor."
        )
    # Options such as a flag need not be repeated in every sample.
    options = {name: value for name, value in (kwargs or {}).items() if not _has_tensors(value)}
    calls = [example]
    for number, sample in enumerate(samples):
        sample = (sample,) if isinstance(sample, torch.Tensor) else sample
        if not isinstance(sample, tuple | list | Mapping) or not _has_tensors(sample):
            raise InputError(
                f"samples[{number}] is a {type(sample).__name__} with no tensors. Each sample is a tuple of "
                "positional arguments or a dict of keyword arguments."
            )
        positional, keywords = ((), sample) if isinstance(sample, Mapping) else (sample, {})
        given = signature.positional_names[: len(positional)]
        inherited = {name: value for name, value in options.items() if name not in given}
        calls.append(signature.name(positional, {**inherited, **keywords}))
    return calls


def name_shapes(model: nn.Module, example: Call, dynamic_shapes: Any) -> dict[str, Any] | None:
    """Any form that `torch.export` takes, as a dict by argument name."""
    signature = Signature.of(model)
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        args, kwargs = signature.unname(example)
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    if dynamic_shapes is None:
        return None
    if isinstance(dynamic_shapes, tuple | list):
        names = list(example)
        # Export takes the arguments that `*args` collects as one nested item.
        if starred := [name for name in names if name.isdigit()]:
            at = names.index(starred[0])
            nested = dynamic_shapes[at] if at < len(dynamic_shapes) else None
            if isinstance(nested, tuple | list) and any(
                isinstance(s, Mapping | tuple | list) for s in nested
            ):
                dynamic_shapes = [*dynamic_shapes[:at], *nested, *dynamic_shapes[at + 1 :]]
        if len(dynamic_shapes) == len(names):
            dynamic_shapes = dict(zip(names, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping):
        raise InputError(
            f"dynamic_shapes must be a dict by name, or a tuple with one item each for {list(example)}."
        )
    named: dict[str, Any] = {}
    kinds = {parameter.name: parameter.kind for parameter in signature.parameters}
    for name, spec in dynamic_shapes.items():
        if kinds.get(name) == "VAR_POSITIONAL":
            named.update(zip(filter(str.isdigit, example), spec or (), strict=False))
        elif kinds.get(name) == "VAR_KEYWORD":
            named.update(spec or {})
        else:
            named[name] = spec
    return named


def check_limits(tolerance: Any, budget_s: Any) -> None:
    if not _is_number(tolerance) or not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance must be a number of at least 0, such as 1e-3, not {tolerance!r}.")
    if not _is_number(budget_s) or not budget_s > 0:
        raise InputError(f"The budget must be a number of seconds above 0, such as 120, not {budget_s!r}.")


def make_goal(
    tolerance: Any, metric: Metric | None, names: Any, budget_s: Any, device: torch.device | None = None
) -> tuple[Goal, list[str]]:
    """The goal, and a note on each backend that is missing. With no names, it takes those for the device."""
    allows_own_error = tolerance is UNSTATED and metric is None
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
            raise InputError(
                f"There is no backend {name!r} for {device}. {backends.remedy(name, device, others)}"
            )
        try:
            found[name] = backends.find(name)
        except BackendError as error:
            if names:
                raise BackendError(f"The backend {name} can't run here: {error}.") from error
            notes.append(f"The backend {name} can't run here: {error}.")
    goal = Goal(float(tolerance), metric, found, backends.FALLBACK not in found, float(budget_s), deadline)
    tries_evolved = names is None or backends.EVOLVED in found
    return replace(goal, tries_evolved=tries_evolved, allows_own_error=allows_own_error), notes


def device_for_command(name: str | None, backend_names: str | None) -> torch.device:
    """The accelerator by default, unless a backend is named that doesn't run there."""
    device, named = choose_device(name), backend_names.split(",") if backend_names else []
    if name is None and not all(backends.runs_on(backend.strip(), device) for backend in named):
        return torch.device("cpu")
    return device


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _has_tensors(value: Any) -> bool:
    items = (
        getattr(item, "__dict__", {}).values() if hasattr(item, "__dataclass_fields__") else [item]
        for item in leaves(value)
    )
    return any(isinstance(item, torch.Tensor) for group in items for item in group)
