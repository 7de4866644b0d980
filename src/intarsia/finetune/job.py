"""`intarsia finetune`, from its arguments to its result."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from intarsia import files, progress
from intarsia.finetune import forecast
from intarsia.finetune.budget import Load
from intarsia.finetune.engine import Engine
from intarsia.finetune.setup import Options, Setup
from intarsia.hardware import memory
from intarsia.hardware.accelerators import describe_device
from intarsia.timeline import Span
from intarsia.training.course import Course, sole_writer
from intarsia.training.recipe import Recipe


@dataclass(frozen=True)
class Result:
    """`spans` is the last step's timeline."""

    facts: dict[str, Any]
    spans: list[Span]


def finetune(
    model: str, options: Options, recipe: Recipe, folder: Path, resume: bool, dry_run: bool
) -> Result:
    torch.manual_seed(recipe.seed)
    progress.say(f"Opening {model}")
    setup = Setup(model, options)
    device = setup.stack.device
    progress.say(f"Using {describe_device(device)}")
    setup.stack.source.check_destination(folder)
    settings = {key: getattr(options, key) for key in ("max_grad_norm", "lora_rank", "lora_alpha")}
    progress.say(f"Reading {recipe.data}")
    course = Course(
        recipe, setup.stack, settings | {"freeze": sorted(options.freeze)}, folder if resume else None
    )
    with contextlib.ExitStack() as stack:
        stack.callback(course.close)
        if is_locked := folder.exists() and not dry_run:
            stack.enter_context(sole_writer(folder))
        checkpoint = course.starting_point(folder, resume)
        model_bytes = (setup.adapters or setup.stack.source).saved_bytes()
        output_bytes = course.claim_disk(folder, setup.units.parameters(only_trained=True), model_bytes)
        is_one_disk = files.nearest_existing(folder).stat().st_dev == setup.disk.existing.stat().st_dev
        room = setup.room(kept_disk=output_bytes if is_one_disk else 0)
        layout = setup.arrange(Load.of(recipe.batch_size, course.longest, recipe.accumulate), room)
        facts = forecast.describe(setup, layout)
        facts |= {
            "examples": course.examples,
            "length": course.longest,
            "steps": course.steps,
            "output": str(folder),
        }
        facts |= {
            "predicted_disk_bytes": layout.disk_bytes + output_bytes,
            "notes": course.notes + facts["notes"],
        }
        if dry_run:
            progress.say("Timing one block")
            seconds, left = forecast.step_seconds(setup, layout), course.steps - len(course.history.losses)
            return Result(
                facts
                | {"predicted_step_s": seconds, "predicted_total_s": seconds * left, "figures": "estimated"},
                [],
            )
        if not is_locked:
            stack.enter_context(sole_writer(folder))
        for note in facts["notes"]:
            progress.say(note)
        progress.say(f"Resuming from {checkpoint.folder}" if checkpoint else "Loading the weights")
        engine = stack.enter_context(contextlib.closing(Engine(setup, room, layout, checkpoint)))
        course.follow(engine, folder)
        progress.say(f"Saving {folder}")
        engine.save(folder, torch.float32)
        on_device = 0 if device.type == "cpu" else torch.accelerator.max_memory_allocated(device)
        measured = {"peak_bytes": memory.peak_bytes(), "peak_device_bytes": on_device, "figures": "measured"}
        return Result(facts | course.history.to_dict() | measured, engine.spans)
