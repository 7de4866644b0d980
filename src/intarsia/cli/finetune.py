"""`intarsia finetune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia.cli import training as shared
from intarsia.cli.options import Device, Report
from intarsia.cli.output import Json, emit, warn, working
from intarsia.errors import require_linux
from intarsia.timeline import write_trace
from intarsia.training.recipe import Recipe
from intarsia.units import format_bytes, format_duration, format_table, plural

_TIERS = {"device": "on the device", "ram": "in RAM", "disk": "on disk"}


def finetune(
    model: shared.Model,
    data: shared.Data,
    output: shared.Output,
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="The most RAM that the process may take.")
    ] = "2GiB",
    offload_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A fast disk for what doesn't fit.  [default: the cache]"),
    ] = None,
    steps: shared.Steps = None,
    epochs: shared.Epochs = None,
    batch_size: shared.BatchSize = 2,
    accumulate: Annotated[int, typer.Option(min=1, metavar="N", help="Microbatches in a step.")] = 1,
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
    freeze: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Parameters to leave alone, such as '*.layers.0'."),
    ] = None,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, metavar="R", help="Train LoRA adapters instead.")
    ] = None,
    lora_alpha: Annotated[float | None, typer.Option(metavar="X", help="[default: twice the rank]")] = None,
    device: Device = None,
    precision: shared.Precision = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only predict the memory, disk and time.")
    ] = False,
    report: Report = None,
    trace: shared.Trace = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a language model within a memory budget, by streaming its layers."""
    require_linux("intarsia finetune", "it keeps to its budget by Linux's figures for memory")
    recipe = Recipe(
        *(data, steps, epochs, batch_size, accumulate, length, lr, weight_decay, schedule, warmup, seed),
        *(eval_data, eval_fraction, eval_every, checkpoint_every),
    )
    shared.check_outputs(output, report, trace, (data, eval_data, Path(model)))
    with working():
        from intarsia.finetune import job
        from intarsia.finetune.setup import Options

        options = Options(
            memory, offload_dir, max_grad_norm, device, precision, freeze or (), lora_rank, lora_alpha
        )
        facts, spans = job.finetune(model, options, recipe, output, resume, dry_run)
        if dry_run and (report or trace):
            warn("--dry-run trains nothing, so it writes no report and no trace.")
        if report and not dry_run:
            from intarsia.report import trainings

            trainings.finetune_page(model, facts, spans).write(report)
        if trace and not dry_run:
            write_trace(trace, spans)
    emit(facts, _forecast(facts) if dry_run else _summary(facts), as_json)


def _forecast(facts: dict[str, Any]) -> str:
    trained = f"{facts['trained_parameters']:,} of {facts['parameters']:,} parameters"
    tiers = [f"{format_bytes(size)} {_TIERS[tier]}" for tier, size in facts["state_bytes"].items() if size]
    peak, budget = format_bytes(facts["predicted_peak_bytes"]), format_bytes(facts["memory_budget_bytes"])
    disk = format_bytes(facts["predicted_disk_bytes"])
    step, total = format_duration(facts["predicted_step_s"]), format_duration(facts["predicted_total_s"])
    rows = [
        ("Trained", f"{trained}, in {facts['precision']} on {facts['device']}"),
        ("State", ", ".join(tiers)),
        ("Peak memory", f"{peak} of {budget}"),
    ]
    if facts["predicted_device_bytes"]:
        rows.append(("Device memory", format_bytes(facts["predicted_device_bytes"])))
    rows.append(("Disk", f"{disk}, with checkpoints and the saved model"))
    rows.append(("Time", f"{step} a step of full rows, and {total} in all"))
    heading = f"Estimated for {plural(facts['steps'], 'step')} on {plural(facts['examples'], 'example')}:"
    return "\n".join([heading, *format_table(rows), *facts["notes"]])


def _summary(facts: dict[str, Any]) -> str:
    lines = shared.describe_run(facts)
    if facts["peak_bytes"]:
        budget = format_bytes(facts["memory_budget_bytes"])
        lines.append(f"Memory peaked at {format_bytes(facts['peak_bytes'])} of {budget}.")
    if facts["peak_device_bytes"]:
        lines.append(f"On {facts['device']} it peaked at {format_bytes(facts['peak_device_bytes'])}.")
    return "\n".join([*lines, f"Saved {facts['output']}."])
