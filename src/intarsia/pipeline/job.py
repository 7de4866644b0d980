"""`intarsia pipeline train`, as each rank runs it."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from intarsia import progress
from intarsia.pipeline.chains import LanguageModel
from intarsia.pipeline.engine import Engine
from intarsia.pipeline.plan import Plan
from intarsia.pipeline.team import Team
from intarsia.training.arguments import number
from intarsia.training.corpus import PACKED_LENGTH
from intarsia.training.course import Course
from intarsia.training.recipe import Recipe


def train(
    model: str,
    plan: Plan,
    recipe: Recipe,
    folder: Path,
    team: Team,
    resume: bool,
    max_grad_norm: float | None,
    precision: str | None,
) -> dict[str, Any]:
    limit = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm, positive=True)
    dtype = team.choose_dtype(precision)
    joined = f", joined by {team.backend}" if team.size > 1 else ""
    progress.say(f"Using {', '.join(team.devices)}{joined}")
    torch.manual_seed(recipe.seed + team.rank)
    with contextlib.ExitStack() as stack:
        with team.together():
            progress.say(f"Opening {model}")
            chain = LanguageModel(model, team.device)
            course = Course(recipe, chain.stack, {"max_grad_norm": limit}, folder, resume)
            stack.enter_context(course)
            if course.recipe.length is None and course.longest > PACKED_LENGTH:
                course.notes.append(
                    f"The longest example has {course.longest:,} tokens. The plan's memory and times hold "
                    f"only if its profile had --length {course.longest}."
                )
            if folder.exists() and not team.rank:
                course.lock()
            checkpoint = course.starting_point()
            if not team.rank:
                trained = sum(parameter.numel() for parameter in chain.stack.parameters.values())
                course.claim_disk(trained, chain.stack.source.saved_bytes())
        progress.say("Loading the weights")
        engine = Engine(chain, plan, team, dtype, limit)
        with team.together():
            if not team.rank:
                course.lock()
        if course.checkpoints_at_once:
            engine.check_shared(folder)
        for note in course.notes:
            progress.say(note)
        team.insist_on_one(
            checkpoint is None, "The ranks see different checkpoints. They need one shared folder."
        )
        if checkpoint:
            progress.say(f"Resuming from {checkpoint.folder}")
            engine.restore(checkpoint)
        measured = course.follow(engine, agree=lambda is_due: bool(team.total([is_due])[0]))
    return {"ranks": team.size, "devices": team.devices} | course.describe() | measured
