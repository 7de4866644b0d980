"""`intarsia.export`: a plan as a library that needs no PyTorch."""

import json
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from intarsia import files, progress
from intarsia.api.loader import load
from intarsia.api.module_runner import ModuleRunner
from intarsia.errors import BackendError, CaptureError, FallbackWarning, InputError, ToleranceError
from intarsia.graph.entry import Entry
from intarsia.hf.text_files import TextFiles, text_files
from intarsia.placement.assembly import assemble
from intarsia.placement.job import UNSTATED, Job, make_goal, with_max_kl
from intarsia.placement.padding import padding_notes
from intarsia.placement.verification.accuracy import MARGIN
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint
from intarsia.runtime.executable import EAGER, Cover, graph_to_run
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import WHOLE, Plan
from intarsia.standalone import folder
from intarsia.standalone.description import NATIVE, Portable, describe, describe_generation
from intarsia.standalone.generation_settings import notes_on
from intarsia.standalone.platforms import find_platform
from intarsia.standalone.project import Platform

_BUDGET_S = 120


@dataclass(frozen=True)
class Library:
    """What was written. `error` is the plan's, and `self_test` has that of each set that ran here.

    `kl` is the plan's, if that has a budget of it.
    """

    output: str
    target: str
    name: str
    library: str
    library_bytes: int
    weights_bytes: int
    instruction_sets: list[str]
    precisions: list[str]
    error: float
    tolerance: float
    self_test: dict[str, float]
    methods: list[str]
    inputs: dict[str, str]
    outputs: list[str]
    ranges: dict[str, list[int | None]]
    notes: list[str]
    generates: bool = False
    kl: float | None = None


def export(
    fast: Any, dir: str | os.PathLike[str], target: str | None = None, *, name: str = folder.NAME
) -> Library:
    """Write a folder that runs the model with no PyTorch: a C library, its weights, and `model.py`.

    Args:
        fast: What `optimize` or `load` returned, or the path of an artifact.
        dir: The folder. An earlier export there is replaced, and other files stay.
        target: Such as `x86_64-linux` or `wasm32`. By default it is this machine's.
        name: Starts the names of the C functions and files, so that several models link into one program.
    """
    platform, directory = find_platform(target), files.as_path(dir)
    folder.check_request(directory, name)
    with progress.shown(sys.stderr is not None and sys.stderr.isatty()):
        return export_module(_module_in(fast), directory, platform, name)


def export_job(
    job: Job,
    directory: Path,
    platform: Platform,
    name: str,
    tolerance: float | None,
    max_kl: float | None = None,
) -> Library:
    goal, _ = make_goal(UNSTATED if tolerance is None else tolerance, None, [NATIVE], _BUDGET_S)
    goal = with_max_kl(goal, max_kl)
    if max_kl and not platform.generates:
        raise InputError(
            f"A library for {platform.name} doesn't generate, so it takes no --max-kl. Leave that out."
        )
    job = replace(job, generates=job.generates and platform.generates, has_parts=False, shares_weights=True)
    with warnings.catch_warnings():
        # What native can't run is an error here, which says more.
        warnings.filterwarnings("ignore", "Everything runs eagerly", FallbackWarning)
        module = assemble(job, goal)
    library = export_module(module, directory, platform, name)
    of_the_module = padding_notes(module._entry_points[WHOLE].entry)
    return replace(
        library, notes=[*(note for note in module.plan.notes if note not in of_the_module), *library.notes]
    )


@torch.inference_mode(False)
@torch.no_grad()
def export_module(
    module: OptimizedModule, directory: Path, platform: Platform, name: str, tolerance: float | None = None
) -> Library:
    """A `tolerance` takes the place of the plan's."""
    plan, portable = module.plan, portable_of(module, tolerance, platform)
    runner, generates = ModuleRunner(module), bool(portable.generation)
    text = text_of(runner, generates) if runner.settings.get("modality") == "text" else None
    extra = {**(text.files if text else {}), **_label_file(runner.config)}
    written = folder.write(portable, directory, platform, name, extra)
    notes, forward = list(portable.notes), portable.methods[0]
    if text and not text.is_whole:
        notes.append(
            f"model.py {'takes only ids' if generates else 'has no encode'}, because {text.refusal}."
        )
    if text and text.chat_refusal:
        notes.append(f"model.py takes only ids and raw text, because {text.chat_refusal}.")
    if (widest := max(check.limit for check in written.checks)) > max(portable.tolerance, 1e-5):
        notes.append(
            f"Its made-up inputs are harder than the samples, so the self-test allows up to {widest:.1e}."
        )
    if not written.errors:
        notes.append(f"The library has not run yet. Run its self-test on {platform.name}.")
    is_verified = all(variant.is_verified for variant in portable.variants)
    measured = max(check.error for check in written.checks)
    error = plan.error if is_verified else max(measured, plan.error if portable.rounds else 0)
    return Library(
        output=str(directory),
        target=platform.name,
        name=name,
        library=written.library.name,
        library_bytes=written.library.stat().st_size,
        weights_bytes=written.weights.stat().st_size,
        instruction_sets=written.instruction_sets,
        precisions=platform.precisions_for(portable),
        error=max(error, plan.generation.error) if generates and plan.generation else error,
        tolerance=portable.tolerance,
        self_test=written.errors,
        methods=[method.name for method in portable.methods],
        inputs={port.name: str(port.kind) for port in forward.inputs},
        outputs=[port.name for port in forward.outputs],
        ranges=plan.ranges,
        notes=notes,
        generates=generates,
        kl=plan.kl,
    )


def portable_of(
    module: OptimizedModule, tolerance: float | None = None, platform: Platform | None = None
) -> Portable:
    """With a `tolerance` that the plan's error passes, nothing is rounded.

    Without a `platform`, it leaves out generation.
    """
    plan, points = module.plan, module._entry_points
    if WHOLE not in points:
        why = next(
            (note.partition(". ")[0] for note in plan.notes if "export whole" in note), "Its plan says why"
        )
        raise CaptureError(
            "A library holds whole graphs, but this model was optimized in parts, with Python between them. "
            f"{why}. Export a submodule, or change what torch.export can't follow."
        )
    if module.device.type != "cpu":
        raise InputError(
            f"This module is on {module.device}, and a library runs on CPUs. Optimize the model there, or "
            "save this module and export the file."
        )
    tolerance = plan.tolerance if tolerance is None else tolerance
    entries = {name: _planned(point) for name, point in points.items()}
    portable = describe(entries, tolerance, plan.refusals)
    if not _holds(plan, tolerance):
        if any(variant.narrow_products for variant in portable.variants):
            raise ToleranceError(
                f"This plan's weights are rounded for good, and err by {plan.error:.1e}, too much for the "
                f"tolerance {tolerance:g}. Leave that out, or export the model that the plan was made from."
            )
        portable = portable.in_full_precision()
    return _with_generation(portable, module, entries, platform) if platform and plan.generation else portable


def _with_generation(
    portable: Portable,
    module: OptimizedModule,
    entries: Mapping[str, tuple[Entry, Cover]],
    platform: Platform,
) -> Portable:
    """Or with a note that says why not."""
    plan, config = module.plan, json.loads(module._saved_identity().generation_json or "{}")
    assert plan.generation
    try:
        if not platform.generates:
            raise BackendError(f"the target {platform.name} has no cache in pages")
        if portable.tolerance < min(plan.tolerance, plan.generation.error):
            raise BackendError(f"its step errs by {plan.generation.error:.1e}, which is over the tolerance")
        generation = describe_generation(entries, plan.generation, config)
    except BackendError as error:
        note = f"The library has the model's forward pass, and doesn't generate, because {error}."
        return replace(portable, notes=[note, *portable.notes])
    return replace(portable, generation=generation, notes=[*portable.notes, *notes_on(config)])


def text_of(runner: ModuleRunner, generates: bool = False) -> TextFiles:
    assert runner.processor is not None
    class_name = runner.module._identity.class_name
    return text_files(
        runner.processor, runner.entry, asdict(runner.batching), class_name, runner.config, generates
    )


def _label_file(config: Any) -> dict[str, bytes]:
    """transformers gives every model two labels with no meaning."""
    labels = getattr(config, "id2label", None) or {}
    if all(label == f"LABEL_{index}" for index, label in labels.items()):
        return {}
    return {"labels.json": json.dumps(labels, ensure_ascii=False, indent=1).encode()}


def _holds(plan: Plan, tolerance: float) -> bool:
    return tolerance >= plan.tolerance or plan.error <= MARGIN * tolerance


def _planned(point: BaseEntryPoint) -> tuple[Entry, Cover]:
    """With its state as it is now. Pieces on workers count as PyTorch's."""
    entry = replace(point.entry, state=dict(point.state))
    if isinstance(point, EntryPoint):
        return entry, point.executable.cover
    return entry, (EAGER,) * len(graph_to_run(entry).nodes)


def _module_in(fast: Any) -> OptimizedModule:
    if isinstance(fast, str | os.PathLike):
        return load_for_export(files.as_path(fast))
    # A pipeline or a model of sentence-transformers offers its module's `save`.
    module = getattr(getattr(fast, "save", None), "__self__", None)
    if not isinstance(module, OptimizedModule):
        raise InputError(
            f"export takes what intarsia.optimize or intarsia.load returns, not a {type(fast).__name__}. "
            'Call intarsia.optimize(model, example, backends=["native"]) first.'
        )
    return module


def load_for_export(path: Path) -> OptimizedModule:
    with warnings.catch_warnings():
        # A runtime that is missing here doesn't matter, and the library's notes say what takes its place.
        warnings.simplefilter("ignore", FallbackWarning)
        return load(path, device="cpu")
