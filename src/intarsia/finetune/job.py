"""`intarsia finetune`, from its arguments to its result."""

import contextlib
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
from intarsia.training.course import Course
from intarsia.training.recipe import Recipe


def finetune(
    model: str, options: Options, recipe: Recipe, folder: Path, resume: bool, dry_run: bool
) -> tuple[dict[str, Any], list[Span]]:
    """Its facts, and the last step's timeline."""
    torch.manual_seed(recipe.seed)
    progress.say(f"Opening {model}")
    setup = Setup(model, options)
    device = setup.stack.device
    progress.say(f"Using {describe_device(device)}")
    settings = {key: getattr(options, key) for key in ("max_grad_norm", "lora_rank", "lora_alpha")}
    settings["freeze"] = sorted(options.freeze)
    with Course(recipe, setup.stack, settings, folder, resume) as course:
        if folder.exists() and not dry_run:
            course.lock()
        checkpoint = course.starting_point()
        model_bytes = (setup.adapters or setup.stack.source).saved_bytes()
        output_bytes = course.claim_disk(setup.units.parameters(only_trained=True), model_bytes)
        is_one_disk = files.nearest_existing(folder).stat().st_dev == setup.disk.existing.stat().st_dev
        room = setup.room(kept_disk=output_bytes if is_one_disk else 0)
        layout = setup.arrange(Load.of(recipe.batch_size, course.longest, recipe.accumulate), room)
        facts = forecast.describe(setup, layout) | course.describe()
        facts["notes"] = course.notes + setup.notes_on(layout)
        facts["predicted_disk_bytes"] = layout.disk_bytes + output_bytes
        if dry_run:
            progress.say("Timing one block")
            seconds, left = forecast.step_seconds(setup, layout), course.steps - len(course.history.losses)
            times = {"predicted_step_s": seconds, "predicted_total_s": seconds * left}
            return facts | times | {"figures": "estimated"}, []
        course.lock()
        for note in facts["notes"]:
            progress.say(note)
        progress.say(f"Resuming from {checkpoint.folder}" if checkpoint else "Loading the weights")
        with contextlib.closing(Engine(setup, room, layout, checkpoint)) as engine:
            facts |= course.follow(engine)
            on_device = 0 if device.type == "cpu" else torch.accelerator.max_memory_allocated(device)
            return facts | {"peak_bytes": memory.peak_bytes(), "peak_device_bytes": on_device}, engine.spans
