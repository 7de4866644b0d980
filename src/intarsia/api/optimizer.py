"""`intarsia.optimize`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from intarsia import progress
from intarsia.api.diffusion import optimize_pipeline
from intarsia.api.jobs import job_from_call, job_from_host
from intarsia.backends import FALLBACK
from intarsia.errors import InputError
from intarsia.graph.reference import device_of
from intarsia.hf.hosts import DiffusionHost, find_host
from intarsia.onnx_models import is_onnx_file
from intarsia.placement.assembly import assemble
from intarsia.placement.job import UNSTATED, make_goal, with_max_kl
from intarsia.placement.split.team import TIMEOUT_S, make_team
from intarsia.placement.verification.accuracy import Metric


def optimize(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: Iterable[Any] = (),
    tolerance: float = UNSTATED,
    metric: Metric | None = None,
    max_kl: float | None = None,
    backends: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    budget_s: float = 120,
    dynamic_shapes: Any = None,
    devices: Sequence[str] | None = None,
    objective: str = "latency",
    memory: int | str | Mapping[str, int | str] | None = None,
    source: str | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Any:
    """Return a faster module with the same answers. The model itself is left as it is.

    Args:
        model: A module in eval mode. Or a model of sentence-transformers, or a pipeline of transformers or
            diffusers, whose samples are its usual inputs; the result is then a copy of it that holds the
            optimized module. It runs on the model's device.
            Or the path of an .onnx file, which needs no example.
        args, kwargs: An example call, for which the speed is tuned.
        samples: More real inputs, each a tuple of positional arguments or a dict of keyword arguments.
            Dimensions that differ between them become dynamic.
        tolerance: The largest error allowed: the relative L2 difference of any output. By default it is
            1e-3, or for a half model on an accelerator the error that the model has itself.
        metric: Replaces that measure with `metric(reference, result)`, a number that is 0 at best.
        max_kl: For a model that generates, in place of both: the mean KL divergence from fp32 that is
            allowed, in nats a token. Weights then get as few as 4 bits.
        backends: Limits the candidates. Unless eager is named, it runs only what these can't, and the
            model as it is doesn't compete. With `devices`, it may be a dict by device.
        budget_s: The most seconds to spend. What doesn't fit or can't win is skipped, and the plan says so.
        dynamic_shapes: The dimensions that may vary, in any form that `torch.export` takes.
        devices: Spreads the model over these, such as `cuda:0`, `cores:0-3` or `cuda:0@host:port`.
        objective: `latency`, `throughput`, or `adaptive` to hold both plans and switch with the load.
        memory: The most that each device may hold, such as `2GiB`, or a dict by device.
        source: The device where the inputs arise. The others get them only through it.
        timeout_s: How long a worker may stall before the calls fail.

    Returns:
        A module for inference, with `plan`, `stats`, `save(path)`, `map`, `submit` and `close`.
    """
    with progress.shown(sys.stderr is not None and sys.stderr.isatty()):
        team = make_team(devices, objective, backends, memory, source, timeout_s)
        host = find_host(model, kwargs)
        inner = host.model if host else model
        device = device_of(inner, {"args": args, "kwargs": kwargs}) if isinstance(inner, nn.Module) else None
        goal, missing = make_goal(tolerance, metric, [FALLBACK] if team else backends, budget_s, device)
        goal = with_max_kl(goal, max_kl)
        if isinstance(host, DiffusionHost):
            if max_kl:
                raise InputError("max_kl is for a model that generates text. Give this one a tolerance.")
            if team or dynamic_shapes:
                raise InputError(
                    "A diffusers pipeline takes neither devices nor dynamic_shapes. It runs on its own "
                    "device, with any batch, and with the sizes from its smallest sample to its largest."
                )
            return host.around(optimize_pipeline(host, args, kwargs, samples, goal, missing))
        if host:
            job = job_from_host(host, [*host.inputs_in(args), *host.inputs_in(samples)], dynamic_shapes)
        elif is_onnx_file(model):
            from intarsia.api.onnx_jobs import job_from_onnx_call

            job = job_from_onnx_call(model, args, kwargs, samples, dynamic_shapes)
        else:
            job = job_from_call(model, args, kwargs, samples, dynamic_shapes)
        job = replace(job, notes=[*job.notes, *missing])
        fast = assemble(job, goal, team)
    return host.around(fast) if host else fast
