"""Jobs for ONNX files, which declare their own shapes and so need no example."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from intarsia import files
from intarsia.api.arguments import name_calls, name_shapes
from intarsia.errors import InputError, summarize
from intarsia.graph.signature import Call
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.onnx_models.model import read_onnx
from intarsia.placement.job import Job

_MADE_UP = (
    "The file was tried on random inputs. Real ones are better evidence, and where they are unlike these "
    "they run more slowly, in fp32."
)


def job_from_onnx(model: Any, calls: Sequence[Call]) -> Job:
    notes = [*model.notes] if calls else [*model.notes, _MADE_UP]
    if not calls:
        calls = [model.made_up_call()]
        try:
            model(**calls[0])
        except Exception as error:
            raise InputError(
                f"The file doesn't run on made-up inputs ({summarize(error)}). Give it real ones as samples."
            ) from error
    return Job(
        model, calls, model.dynamic_shapes, True, notes=notes, conventions=TRANSFORMERS, has_parts=False
    )


def job_from_onnx_call(path: Any, args: Any, kwargs: Any, samples: Any, dynamic_shapes: Any) -> Job:
    """Arrays may stand for tensors, and the first sample for the example."""
    model = read_onnx(files.as_path(path))
    args, kwargs, samples = tree_map_only(np.ndarray, torch.tensor, (args, kwargs, samples))
    if not isinstance(args, torch.Tensor) and not args and not kwargs:
        args, *samples = [samples] if isinstance(samples, Mapping) else list(samples) or [None]
    job = job_from_onnx(model, [] if args is None else name_calls(model, args, kwargs, samples))
    if dynamic_shapes is None:
        return job
    return replace(
        job, dynamic_shapes=name_shapes(model, job.calls[0], dynamic_shapes), shapes_are_guessed=False
    )
