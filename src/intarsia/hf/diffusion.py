"""A diffusers pipeline as a module that holds its models, and what it asks of them."""

import copy
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from intarsia.errors import InputError, summarize
from intarsia.graph.copies import borrow
from intarsia.graph.ir import leaves
from intarsia.graph.reference import cloned, device_of, repeatable
from intarsia.graph.signature import Call, Signature
from intarsia.hf.models import drop_cache, is_transformers_model

PROVENANCE = tuple(
    form.format(key)
    for key in ("_name_or_path", "_diffusers_version", "_use_default_values")
    for form in (".{}", "[{!r}]")
)
"""The keys of a config that say only how it was made."""
_LEFT_ALONE = ("safety_checker",)
_PICTURE_OBJECTS = ("pil", None)


def is_diffusion_pipeline(owner: object) -> bool:
    utilities = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return utilities is not None and isinstance(owner, utilities.DiffusionPipeline)


def models_of(pipeline: Any) -> nn.Module:
    """Copies of its models, by their names in it. They share its weights."""
    if hasattr(pipeline, "plan"):
        raise InputError("This pipeline is already optimized. Pass the original one.")
    found = {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}
    if moved := next((name for name, model in found.items() if hasattr(model, "_hf_hook")), None):
        raise InputError(
            f"The pipeline's {moved} is offloaded or spread over devices, and a plan is for one device. "
            "Load the pipeline without that, and move it with to()."
        )
    (models := borrow(nn.ModuleDict(found))).eval()
    drop_cache(models)
    for model in filter(is_transformers_model, models.modules()):
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        # Else the first call for hidden states adds them, and the model no longer is what was optimized.
        # transformers would add a second set to an inner model that has had such a call.
        if not any(hasattr(part, "_output_capturing_hooks_installed") for part in model.modules()):
            maybe_install_capturing_hooks(model)
    return models


def pipeline_with(pipeline: Any, models: nn.Module) -> Any:
    """A copy that runs these models. A call changes the schedulers, so they are copied too."""
    other = copy.copy(pipeline)
    schedulers = {name: part for name, part in pipeline.components.items() if hasattr(part, "set_timesteps")}
    vars(other).update(copy.deepcopy(schedulers) | dict(models.named_children()))
    return other


def parameters_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def generate(pipeline: Any, models: nn.Module, request: Mapping[str, Any]) -> Any:
    """The result from the same noise each time, and with arrays for pictures."""
    request = cloned({name: value for name, value in request.items() if name != "generator"})
    if "output_type" in parameters_of(pipeline) and request.get("output_type") in _PICTURE_OBJECTS:
        request["output_type"] = "np"
    pipeline = pipeline_with(pipeline, models)
    pipeline.set_progress_bar_config(disable=True)
    try:
        with repeatable(device_of(models, {})):
            return pipeline(**request)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"The {type(pipeline).__name__} fails on a sample with the arguments {', '.join(request)}: "
            f"{summarize(error)}"
        ) from error


def values_in(result: Any) -> list[torch.Tensor]:
    arrays = (x for x in leaves(result) if isinstance(x, np.ndarray | torch.Tensor))
    return [torch.as_tensor(x).cpu().float() for x in arrays]


@dataclass
class Recording:
    """One run of a pipeline. `calls` has those of its outermost modules, such as `unet` and `vae.decoder`.

    Those in `stateful` changed a list or a dict that they were given.
    """

    result: Any = None
    calls: dict[str, list[Call]] = field(default_factory=dict)
    stateful: set[str] = field(default_factory=set)


def record(pipeline: Any, models: nn.Module, request: Mapping[str, Any]) -> Recording:
    recording, models = Recording(), borrow(models)
    paths = {module: path for path, module in models.named_modules()}
    running: list[list[Any]] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        path = paths[module]
        # A single layer, such as a VAE's 1x1 convolution, is not worth a plan of its own.
        if not running and path not in _LEFT_ALONE and next(module.children(), None) is not None:
            recording.calls.setdefault(path, []).append(cloned(Signature.of(module).name(args, kwargs)))
        running.append([] if running else list(leaves((args, kwargs))))

    def leave(module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        given = running.pop()
        if not running and list(map(id, given)) != list(map(id, leaves((args, kwargs)))):
            recording.stateful.add(paths[module])

    for module in paths:
        module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(leave, with_kwargs=True)
    recording.result = generate(pipeline, models, request)
    return recording
