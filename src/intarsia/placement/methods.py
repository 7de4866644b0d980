"""A model's other methods, such as each tower of CLIP, as entry points beside `forward`."""

from collections.abc import Sequence
from dataclasses import replace

from intarsia import progress
from intarsia.errors import CaptureError, InputError, ToleranceError
from intarsia.graph.signature import Signature
from intarsia.placement.contest.task import Goal, Placed
from intarsia.placement.job import Job, capture_whole
from intarsia.placement.planner import place


def place_methods(job: Job, names: Sequence[str], goal: Goal) -> tuple[dict[str, Placed], list[str]]:
    """Those that could be placed, and a note on each of the others."""
    placed, notes = {}, []
    goal = replace(goal, accuracy=goal.accuracy.for_a_step())
    for done, name in enumerate(names):
        progress.say(f"Placing {name}")
        method = _job_for(job, name)
        try:
            capture = capture_whole(method, goal.needs_bounded_sizes)
            placed[name] = place(name, capture, method.model, goal.share(1 / (len(names) - done)))
        except (CaptureError, InputError, ToleranceError) as error:
            notes.append(f"{name} is not optimized and needs the original model, because {error}.")
    return placed, notes


def _job_for(job: Job, name: str) -> Job:
    """A method gets those arguments of each call that it names."""
    method = job.conventions.original_for(name, job.model)
    assert method is not None
    taken = {parameter.name for parameter in Signature.of(method).parameters}
    calls = [{key: value for key, value in call.items() if key in taken} for call in job.calls]
    shapes = job.dynamic_shapes and {key: spec for key, spec in job.dynamic_shapes.items() if key in taken}
    return replace(job, model=method, calls=calls, dynamic_shapes=shapes)
