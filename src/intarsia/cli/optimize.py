"""`intarsia optimize`."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from intarsia import files, progress
from intarsia.cli.options import (
    Backends,
    Catalogs,
    Columns,
    Device,
    Model,
    Report,
    Samples,
    check_output,
    check_report,
    split_settings,
)
from intarsia.cli.output import Json, emit, warn, working
from intarsia.errors import InputError
from intarsia.files.leftovers import scratch_beside
from intarsia.runtime.plan import Plan
from intarsia.timing import Deadline
from intarsia.units import format_bytes

# For saving the artifact and leaving Python.
_CLOSING_S = 3
# For the build that lets `run` start at once, which the first run makes otherwise.
_BUILDING_S = 3
_BUDGET_S, _TIMEOUT_S = 120.0, 15.0


def optimize(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The artifact. [default: MODEL.intarsia, if that is free]"
        ),
    ] = None,
    samples: Samples = None,
    columns: Columns = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The largest relative error allowed. [default: 0.001, or on a GPU a half model's own]",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="For a model that generates, in place of --tolerance: the mean KL divergence allowed, in "
            "nats a token. 0.01 is close to the original, and 0.1 far smaller.",
        ),
    ] = None,
    compact: Annotated[
        bool, typer.Option("--compact", help="Store only the rounded weights, without their originals.")
    ] = False,
    device: Device = None,
    backends: Backends = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="The most time to spend, downloads aside.")
    ] = _BUDGET_S,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Also plan for other tolerances, to show error against speed.")
    ] = False,
    devices: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Spread it over these: cuda:0, cores:0-3, cuda:0@host:port."),
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="latency, throughput or adaptive. [default: latency; --what-if: throughput]"
        ),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most that each device may hold, or DEVICE=SIZE,..."),
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="DEVICE", help="Where the inputs arise.")] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a worker may stall.")
    ] = _TIMEOUT_S,
    what_if: Annotated[
        bool,
        typer.Option(
            "--what-if", help="Estimate for devices of the catalog, such as L40S. It saves nothing."
        ),
    ] = False,
    catalog: Catalogs = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Make a model fast on this machine, with the same answers."""
    check_report(report)
    if device and (devices or what_if):
        raise InputError("--device names one device, and --devices several. Give one of the two.")
    if what_if:
        if not devices or output or sweep or compact or max_kl is not None:
            raise InputError(
                "--what-if needs --devices, such as A100-80GB,L40S. It runs and saves nothing, so it takes "
                "no -o or --sweep, and no --max-kl or --compact."
            )
        if (tolerance, budget, timeout) != (None, _BUDGET_S, _TIMEOUT_S):
            warn("--what-if measures nothing, so --tolerance, --budget and --timeout have no effect.")
        plan = _estimate(
            model,
            samples or [],
            columns,
            devices,
            objective or "throughput",
            memory,
            source,
            catalog or [],
            backends,
        )
        _write_report(model, plan, report)
        emit(plan.to_dict(), str(plan), as_json)
        return
    if catalog:
        raise InputError("--catalog describes devices for --what-if. Add that, or leave it out.")
    is_named, output = output is not None, output or _default_output(model)
    check_output(output, model)
    with working():
        progress.say(f"Loading {model}")
        from intarsia.native.head_start import compiling_kernels

        may_be_on_cpu = backends is None and not devices and device in (None, "cpu")
        with compiling_kernels() if may_be_on_cpu else contextlib.nullcontext():
            from intarsia.api import quick_start
            from intarsia.api.jobs import job_from_source
            from intarsia.backends import FALLBACK
            from intarsia.hardware.accelerators import describe_device
            from intarsia.hf.sources import load_source
            from intarsia.inputs.items import read_path
            from intarsia.placement.assembly import assemble
            from intarsia.placement.job import UNSTATED, device_for_command, make_goal, with_max_kl
            from intarsia.placement.split.team import make_team

            team = make_team(
                devices,
                objective or "latency",
                split_settings(backends),
                split_settings(memory),
                source,
                timeout,
            )
            if team and sweep:
                raise InputError("--sweep is for one device. Leave it out, or --devices.")
            chosen = (
                None if team else device_for_command(device or (None if max_kl is None else "cpu"), backends)
            )
            goal_for = partial(
                make_goal, UNSTATED if tolerance is None else tolerance, None, budget_s=budget, device=chosen
            )
            names = [FALLBACK] if team else backends
            # Bad options are refused before a download. Finding all the backends would wait for the kernels.
            with_max_kl(goal_for([FALLBACK] if names is None else names)[0], max_kl)
            items = [item for path in samples or () for item in read_path(path, columns or ())]
            job = job_from_source(load_source(model), items)
            # Processor time counts the imports and the loading, but not the wait for a download.
            deadline = Deadline(budget - time.process_time() - _CLOSING_S)
        goal, missing = goal_for(names)
        goal = replace(with_max_kl(goal, max_kl), deadline=deadline)
        if chosen:
            progress.say(f"Optimizing for {describe_device(chosen)}")
            job = job.on(chosen)
        job = replace(job, notes=[*job.notes, *missing], owns_model=True)
        with assemble(job, goal, team, sweep) as fast:
            if is_named:
                fast.save(output, compact=compact)
            else:
                _save_as_new(partial(fast.save, compact=compact), output)
            if goal.deadline.left_s > _BUILDING_S:
                quick_start.prepare(fast, output)
    _write_report(model, fast.plan, report)
    size = output.stat().st_size
    text = f"{fast.plan}\n\nSaved {output} ({format_bytes(size)})."
    emit(
        {**fast.plan.to_dict(), "artifact": str(output), "artifact_bytes": size, "device": str(fast.device)},
        text,
        as_json,
    )


def _default_output(model: str) -> Path:
    path = Path(re.sub(r"\.py:.*|\.onnx$", "", Path(model).absolute().name) + ".intarsia")
    if os.path.lexists(path):
        raise InputError(f"{path} exists already. Name another file with -o, or replace it with -o {path}.")
    return path


def _save_as_new(save: Callable[[Path], None], path: Path) -> None:
    """If another program took the name meanwhile, both files are kept."""
    scratch = scratch_beside(path)
    try:
        save(scratch)
        others = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(2))
        scratch.replace(free := next(filter(_claim, itertools.chain([path], others))))
    except OSError as error:
        raise files.disk_error(f"Can't write {path}", error) from error
    finally:
        scratch.unlink(missing_ok=True)
    if free != path:
        raise InputError(f"{path} appeared during the work, and was left as it is. The artifact is {free}.")


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _estimate(
    model: str,
    samples: list[Path],
    columns: list[str] | None,
    devices: str,
    objective: str,
    memory: str | None,
    source: str | None,
    catalogs: list[Path],
    backend: str | None,
) -> Plan:
    with working():
        from intarsia.api.jobs import job_from_source
        from intarsia.hardware.catalog import load_catalog
        from intarsia.hf.sources import load_source
        from intarsia.inputs.items import read_path
        from intarsia.placement.what_if import find_sheets, find_simulated, what_if

        sheets, simulated = find_sheets(devices, load_catalog(catalogs)), find_simulated(backend)
        progress.say(f"Loading {model}")
        job = job_from_source(
            load_source(model), [item for path in samples for item in read_path(path, columns or ())]
        )
        return what_if(job, sheets, objective, split_settings(memory), source, simulated)


def _write_report(title: str, plan: Plan, path: Path | None) -> None:
    if path:
        from intarsia.report import plans

        plans.page(title, plan).write(path)
