"""`intarsia pipeline`."""

import contextlib
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from intarsia import files, progress
from intarsia.cli import training as shared
from intarsia.cli.options import Device, Report, check_finite, check_report
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError
from intarsia.timeline import write_trace
from intarsia.training.recipe import Recipe
from intarsia.units import format_bytes, format_table, parse_bytes


def profile(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A causal language model, or file.py:function returning an nn.Sequential and its input.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.csv", help="Save the profile.")
    ] = None,
    batch_size: shared.BatchSize = 2,
    length: Annotated[int, typer.Option(min=2, metavar="N", help="Tokens in an example.")] = 512,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="As many as one rank will have.")
    ] = None,
    budget: Annotated[float, typer.Option(min=0, max=1e6, metavar="SECONDS", help="The time to spend.")] = 10,
    device: Device = None,
    precision: shared.Precision = None,
    as_json: Json = False,
) -> None:
    """Time each layer's forward pass and its two gradients, for one microbatch."""
    check_finite("--budget", budget)
    if output:
        files.check_writable(output)
        if output.resolve() == Path(model.rpartition(":")[0] or model).resolve():
            raise InputError(f"Can't write {output}: it is the model's file. Choose another name.")
    with working():
        import torch

        from intarsia.pipeline.profile import write_profile
        from intarsia.pipeline.profiler import profiler_for
        from intarsia.training.arguments import choose_dtype
        from intarsia.training.devices import training_device

        torch.set_num_threads(threads or torch.get_num_threads())
        place = training_device(device)
        progress.say(f"Timing {model} on {place}")
        profiler = profiler_for(model, batch_size, length, place, choose_dtype(precision, place))
        layers = profiler.measure(budget)
        if output:
            write_profile(output, layers)
    rows = [["Layer", "Forward, ms", "Input gradient", "Weight gradient", "Activations", "State"]]
    for layer in layers:
        times = [f"{ms:.2f}" for ms in (layer.f_ms, layer.input_grad_ms, layer.weight_grad_ms)]
        rows.append([layer.layer, *times, *map(format_bytes, (layer.activation_bytes, layer.state_bytes))])
    text = "\n".join([f"Measured on {place}:", *format_table(rows)])
    if output:
        text += f"\nSaved {output}."
    facts = {"layers": [asdict(layer) for layer in layers], "device": str(place), "figures": "measured"}
    emit(facts, text, as_json)


def plan(
    profile: Annotated[Path, typer.Argument(metavar="PROFILE.csv", help="What `pipeline profile` wrote.")],
    ranks: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Devices, one process each.")],
    microbatches: Annotated[int, typer.Option(min=1, metavar="N", help="In one step.")],
    speeds: Annotated[
        str | None, typer.Option(metavar="X,X", help="Each rank's, where 1 is the profile's.")
    ] = None,
    link_ms: Annotated[
        float, typer.Option(min=0, max=1e12, metavar="MS", help="The delay of a transfer between ranks.")
    ] = 0,
    link_gbps: Annotated[
        float | None,
        typer.Option(
            min=1e-6, max=1e9, metavar="X", help="Gigabits a second. Adds the time of output_bytes."
        ),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="For activations and state: one size, or one for each rank."),
    ] = None,
    budget: Annotated[
        float, typer.Option(min=0.01, max=1e6, metavar="SECONDS", help="The most to tune for.")
    ] = 20,
    seed: Annotated[int, typer.Option(metavar="N", help="For the search.")] = 0,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.json", help="Save the plan.")
    ] = None,
    torch_csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Also write the order for torch.distributed.pipelining."),
    ] = None,
    report: Report = None,
    trace: shared.Trace = None,
    as_json: Json = False,
) -> None:
    """Tune which layers go to which rank, and in what order they run. It needs no GPU."""
    from intarsia.pipeline import planner
    from intarsia.pipeline.plan import read_plan
    from intarsia.pipeline.profile import Problem, read_profile

    for flag, value in (("--link-ms", link_ms), ("--link-gbps", link_gbps), ("--budget", budget)):
        check_finite(flag, value)
    check_report(report)
    written = [path for path in (output, torch_csv, trace, report) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise InputError(f"Two of {', '.join(map(str, written))} are one file. Give each output its own.")
    for path in written:
        files.check_writable(path)
        if path.resolve() == profile.resolve():
            raise InputError(f"Can't write {path}: it is the profile. Choose another name.")
    rate = 125_000 * (link_gbps or math.inf)
    layers = read_profile(profile)
    problem = Problem(layers, microbatches, _speeds(speeds, ranks), _limits(memory, ranks), link_ms, rate)
    if memory and not any(layer.activation_bytes or layer.state_bytes for layer in layers):
        raise InputError(f"{profile} has no activation_bytes, so --memory can't be kept. Add the column.")
    if link_gbps and not any(layer.output_bytes for layer in layers):
        raise InputError(
            f"{profile} has no output_bytes, which --link-gbps needs. Add the column, or use --link-ms."
        )
    with working():
        progress.say(f"Tuning for up to {budget:g} s")
        planned = planner.plan(problem, budget, seed)
        data = planned.to_dict()
        if output:
            with files.atomic_path(output) as scratch:
                scratch.write_text(json.dumps(data))
        if trace:
            write_trace(trace, planned.tuned.spans())
        if report:
            from intarsia.report import trainings

            trainings.pipeline_page(profile.name, planned).write(report)
        if torch_csv:
            read_plan(data).write_for_pytorch(torch_csv)
    emit(data, f"{planned}\n\nSaved {output}." if output else str(planned), as_json)


def train(
    model: shared.Model,
    data: shared.Data,
    plan: Annotated[Path, typer.Option(metavar="FILE.json", help="What `pipeline plan` wrote.")],
    output: shared.Output,
    steps: shared.Steps = None,
    epochs: shared.Epochs = None,
    batch_size: shared.BatchSize = 2,
    length: shared.Length = None,
    lr: shared.Lr = 1e-5,
    weight_decay: shared.WeightDecay = 0.0,
    max_grad_norm: shared.MaxGradNorm = None,
    schedule: shared.Schedule = "constant",
    warmup: shared.Warmup = 0,
    seed: shared.Seed = 0,
    eval_data: shared.EvalData = None,
    eval_fraction: shared.EvalFraction = 0.0,
    eval_every: shared.EvalEvery = None,
    checkpoint_every: shared.CheckpointEvery = None,
    resume: shared.Resume = False,
    device: Device = None,
    precision: shared.Precision = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=1e7, metavar="SECONDS", help="A rank that is silent this long is dead."),
    ] = 600,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Train a language model by a plan. Start it with torchrun, one process a rank."""
    from intarsia.pipeline.plan import read_plan

    check_finite("--timeout", timeout)
    checked, is_first = read_plan(plan), os.environ.get("RANK", "0") == "0"
    if (started := os.environ.get("WORLD_SIZE", "1")) != str(checked.ranks):
        raise InputError(
            f"{plan} is for {checked.ranks} ranks, and this job has {started}. Start it with: "
            f"torchrun --nproc-per-node {checked.ranks} -m intarsia pipeline train ..."
        )
    accumulate = checked.microbatches
    recipe = Recipe(
        *(data, steps, epochs, batch_size, accumulate, length, lr, weight_decay, schedule, warmup, seed),
        *(eval_data, eval_fraction, eval_every, checkpoint_every),
    )
    shared.check_outputs(output, report if is_first else None, None)
    with working(shows_progress=is_first):
        from intarsia.pipeline import job
        from intarsia.pipeline.team import Team

        with contextlib.closing(Team(device, timeout)) as team:
            facts = job.train(model, checked, recipe, output, team, resume, max_grad_norm, precision)
        if report and is_first:
            from intarsia.report import trainings

            trainings.pipeline_run_page(model, facts).write(report)
    if is_first:
        emit(facts, "\n".join([*shared.describe_run(facts), f"Saved {output}."]), as_json)


def _speeds(text: str | None, ranks: int) -> list[float]:
    with contextlib.suppress(ValueError):
        speeds = [1.0] * ranks if text is None else [float(word) for word in text.split(",")]
        if len(speeds) == ranks and all(1e-6 <= speed <= 1e6 for speed in speeds):
            return speeds
    raise InputError(
        f"--speeds is {text!r}, and must be {ranks} numbers above 0, such as {','.join('1' * ranks)[:31]}."
    )


def _limits(text: str | None, ranks: int) -> list[float]:
    sizes: list[float] = [math.inf] if text is None else [parse_bytes(word) or 0 for word in text.split(",")]
    if len(sizes) not in (1, ranks) or not all(sizes):
        raise InputError(f"--memory is {text!r}, and must be a size such as 24GiB, or {ranks} of them.")
    return sizes * (ranks // len(sizes))
