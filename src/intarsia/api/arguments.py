"""The model, the calls and the shapes that a user passes, checked and put in one form."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError
from intarsia.graph.ir import leaves
from intarsia.graph.signature import Call, Signature


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            "The model must be a torch.nn.Module, a SentenceTransformer, a pipeline or an .onnx file, "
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


def _has_tensors(value: Any) -> bool:
    items = (
        getattr(item, "__dict__", {}).values() if hasattr(item, "__dataclass_fields__") else [item]
        for item in leaves(value)
    )
    return any(isinstance(item, torch.Tensor) for group in items for item in group)
