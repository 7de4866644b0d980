"""Exporting a model for another runtime. The file is run there and judged before it gets its name."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from intarsia import backends, files, progress
from intarsia.backends.formats import FORMATS, Format, Request
from intarsia.contracts.exact_integers import with_exact_integers
from intarsia.contracts.judge import Score
from intarsia.errors import BackendError, CaptureError, InputError, ToleranceError, summarize
from intarsia.graph.copies import borrow
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.precisions import FP32, INT8
from intarsia.graph.quiet import quietly
from intarsia.placement.job import Job, capture_whole, settle
from intarsia.placement.original import working_copy
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence


@dataclass(frozen=True)
class Exported:
    runtime: str
    precision: str
    error: float
    tolerance: float
    top1_agreement: float | None
    samples: int
    inputs: dict[str, str]
    outputs: list[str]
    ranges: dict[str, list[int | None]]
    notes: list[str]


def find_format(path: Path) -> Format:
    if path.suffix not in FORMATS:
        raise InputError(f"Can't export to {path}: its name must end in {' or '.join(FORMATS)}.")
    runtime = FORMATS[path.suffix].runtime
    try:
        backends.find(runtime)
    except BackendError as error:
        raise BackendError(f"Writing {path.suffix} needs {runtime}: {error}.") from error
    return FORMATS[path.suffix]


@torch.no_grad()
def export_model(job: Job, path: Path, int8: bool, tolerance: float) -> Exported:
    target = find_format(path)
    with working_copy(job, borrow) as model:
        job, _ = settle(replace(job, model=model))
        return _write(job, target, path, int8, tolerance)


def _write(job: Job, target: Format, path: Path, int8: bool, tolerance: float) -> Exported:
    try:
        capture = capture_whole(job, target.needs_bounded_sizes)
    except CaptureError as error:
        raise CaptureError(
            f"A {path.suffix} file holds one whole graph, but this model has none, because {error}. "
            "`intarsia optimize` can take it in parts."
        ) from error
    entry, evidence = capture.entry, Evidence(capture, Accuracy(math.inf))
    inputs = [*entry.signature.labels, *entry.state]
    outputs = [*entry.result.names(), *(f"new_{inputs[index]}" for index in entry.writes)]
    outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    calibration = [case.inputs for case in evidence.choosing if case not in evidence.range_ends]
    cases = evidence.cases
    with files.atomic_path(path) as scratch:
        try:
            graph = with_exact_integers(target.runtime, fold_constants(entry.graph))
            progress.say(f"Converting for {target.runtime}")
            with quietly():
                target.write(Request(graph, inputs, outputs, calibration if int8 else None), scratch)
            progress.say(f"Running the file on {target.runtime}, on {len(cases)} inputs")
            run = target.load(scratch)
            score = Score.worst(evidence.scores(lambda tensors, sizes: run(tensors), cases))
        except (InputError, OSError):
            raise
        except Exception as error:
            raise BackendError(f"{target.runtime} can't take this model: {summarize(error)}") from error
        if not score.error <= tolerance:
            fix = "Leave out --int8, or raise" if int8 else "Raise"
            raise ToleranceError(
                f"On {target.runtime} the error is {score.error:.1e}, which is over the tolerance of "
                f"{tolerance:g}, so {path} was not written. {fix} --tolerance if that error will do."
            )
    notes = [*job.notes, *capture.notes]
    if entry.writes:
        notes.append("What a call writes in place is an extra output, named new_*, to pass to the next call.")
    types = (entry.graph.types[name] for name in entry.graph.inputs)
    return Exported(
        runtime=target.runtime,
        precision=(INT8 if int8 else FP32).name,
        error=score.error,
        tolerance=tolerance,
        top1_agreement=score.top1_agreement,
        samples=len(cases),
        inputs={name: str(kind) for name, kind in zip(inputs, types, strict=True)},
        outputs=outputs,
        ranges={name: [span.low, span.high] for name, span in entry.graph.ranges.items()},
        notes=notes,
    )
