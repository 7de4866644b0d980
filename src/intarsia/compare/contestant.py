"""One cell's work, inside its own process: load, compile, check the answer, and take turns."""

import contextlib
import gc
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from intarsia import backends
from intarsia.api.jobs import job_from_source
from intarsia.api.loader import load
from intarsia.compare import blocks
from intarsia.compare.cells import BASELINE, PLAN, Cell
from intarsia.errors import BackendError, CaptureError, InputError, summarize
from intarsia.files import write_text
from intarsia.graph.capture import trace
from intarsia.graph.copies import HALF, borrow, copy_model, widen
from intarsia.graph.dimensions import resize
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.ir import leaves
from intarsia.graph.reference import cloned, repeatable, try_call
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import flatten
from intarsia.hardware import memory
from intarsia.hardware.accelerators import fp32_products
from intarsia.hf.sources import Source, load_source
from intarsia.inputs.items import Item
from intarsia.placement.assembly import assemble
from intarsia.placement.job import Job, make_goal, settle
from intarsia.placement.pieces.support import Support
from intarsia.placement.search.description import finite
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import make_judge
from intarsia.runtime.entrypoint import EntryPoint, Tally
from intarsia.runtime.executable import Choice, Executable
from intarsia.timing import finished, take_turn

_TURN_S = 0.04
_SHORT_OF_MEMORY = re.compile(
    "MemoryError|can't allocate memory|bad_alloc|out of memory|Failed to allocate|_ALLOC_FAILED"
)


@dataclass(frozen=True)
class Settings:
    """`plan_backends` limits Intarsia's own plan. The `repr` holds what a resumed run must have in common."""

    items: Sequence[Item] = field(repr=False)
    accuracy: Accuracy
    budget_s: float
    plan_backends: Sequence[str] | None
    device: torch.device
    timeout_s: float = field(repr=False)


class Contestant:
    """Answers `check`, or `build` and then `turn`s. `artifact` keeps the plan between batch sizes."""

    def __init__(self, cell: Cell, model: str, settings: Settings, artifact: Path) -> None:
        self._cell, self._model, self._settings, self._artifact = cell, model, settings, artifact
        self._name = cell.backend.partition("#")[0]
        self._call: Callable[[], object] = lambda: None

    def __call__(self, request: str) -> dict[str, Any]:
        memory.die_first_if_memory_runs_out()
        if request == "check":
            self._job(torch.device("cpu"))
            return {}
        device = self._settings.device
        # All race in the same arithmetic, but for the plan, which chooses its own.
        products = contextlib.nullcontext() if self._name == PLAN else fp32_products(device)
        try:
            if device.type != "cpu":
                torch.accelerator.set_device_index(device)
            with torch.no_grad(), products:
                return self._build() if request == "build" else {"ms": take_turn(self._call, _TURN_S)}
        except Exception as error:
            detail, is_unsupported = summarize(error), isinstance(error, _UnsupportedError)
            if _SHORT_OF_MEMORY.search(f"{detail} {error.__cause__!r}"):
                return {"status": "out_of_memory", "detail": detail}
            return {"status": "unsupported" if is_unsupported else "failed", "detail": detail}

    def _job(self, device: torch.device) -> Job:
        # Every cell must get the same weights and inputs from a function that draws them.
        torch.manual_seed(0)
        source: Source = blocks.stack(self._cell.block) if self._cell.block else load_source(self._model)
        example = tree_map_only(torch.Tensor, lambda x: x.to(device), source.example)
        source = replace(source, model=source.model.to(device), example=example)
        return replace(job_from_source(source, self._settings.items), generates=False)

    def _build(self) -> dict[str, Any]:
        name, device = self._name, self._settings.device
        if name not in (BASELINE, PLAN) and not _find(name).runs_on(device):
            remedy = backends.remedy(name, device, "Choose another device with --device")
            raise _UnsupportedError(f"it doesn't run on {device.type} devices. {remedy}")
        job = self._job(device)
        settled, _ = settle(replace(job, model=borrow(job.model)))
        model, call = settled.model, _at_batch(settled.calls[0], self._cell.batch)
        signature = Signature.of(model)
        with fp32_products(device):
            judge = _judge(model, signature, call)
        if name == PLAN:
            run, facts = self._plan(job, signature, call)
        else:
            run, facts = (model, {"compile_s": 0.0}) if name == BASELINE else _compile(name, model, call)
        args, kwargs = signature.unname(cloned(call))
        self._call = finished(partial(run, *args, **kwargs), device)
        started = time.perf_counter()
        with repeatable():
            result = run(*args, **kwargs)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        # Some backends finish compiling on their first call.
        if name != BASELINE:
            facts["compile_s"] += time.perf_counter() - started
        (error, eager_error), accuracy = judge(result), self._settings.accuracy
        if not accuracy.allows(error) and error > 2 * (finite(eager_error) or 0):
            facts |= {"status": "inexact", "detail": f"its error is over the tolerance of {accuracy}"}
        shapes = (str(list(x.shape)) for x in leaves(call) if isinstance(x, torch.Tensor))
        facts |= {
            "error": finite(error),
            "inputs": " ".join(dict.fromkeys(shapes)),
            "compile_memory_bytes": memory.peak_bytes(),
        }
        del job, settled, model, judge, result
        return facts | self._usage()

    def _plan(self, job: Job, signature: Signature, call: Call) -> tuple[Any, dict[str, Any]]:
        """One plan serves every batch size, as a user's would. A size that it doesn't cover gets its own."""
        settings, seconds = self._settings, self._artifact.with_suffix(".seconds")
        args, kwargs = signature.unname(cloned(call))

        def optimized(job: Job) -> tuple[Any, float]:
            started = time.perf_counter()
            tolerance = settings.accuracy.tolerance
            goal, _ = make_goal(tolerance, None, settings.plan_backends, settings.budget_s, job.device)
            fast = assemble(job, goal)
            return fast, time.perf_counter() - started

        if not seconds.exists():
            fast, took = optimized(job)
            fast.save(self._artifact)
            write_text(seconds, str(took))
        fast, took = load(self._artifact, model=job.model), float(seconds.read_text())
        fast(*args, **kwargs)
        if fast.stats["fallbacks"] and fast.plan.pieces:
            fast, took = optimized(replace(job, calls=[call], dynamic_shapes=None))
        else:
            fast = load(self._artifact, model=job.model if fast.plan.needs_model else None)
        used = dict.fromkeys(f"{p.backend} {p.precision}" for p in fast.plan.pieces)
        return fast, {"compile_s": took, "detail": " + ".join(used) or "it stays in Python"}

    def _usage(self) -> dict[str, Any]:
        gc.collect()
        memory.trim()
        memory.reset_peak()
        device = self._settings.device
        if device.type != "cpu":
            # The cells that are built next need what compiling has left in the allocator's cache.
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats(device)
        started, used = time.perf_counter(), time.process_time()
        while time.perf_counter() - started < 5 * _TURN_S:
            self._call()
        cores = (time.process_time() - used) / (time.perf_counter() - started)
        on_device = None if device.type == "cpu" else torch.accelerator.max_memory_reserved(device)
        return {
            "cpu_percent": 100 * cores,
            "peak_memory_bytes": memory.peak_bytes(),
            "peak_device_memory_bytes": on_device,
        }


class _UnsupportedError(BackendError):
    pass


class _NoFallback(Tally):
    """PyTorch's time must never pass for a backend's."""

    def fall_back(self, reason: str) -> None:
        raise BackendError(reason)


def _at_batch(call: Call, batch: int) -> Call:
    """The first dimension of the first tensor is the batch, and so is any other tensor's that equals it."""
    if not (first := next((x.shape[:1] for x in leaves(call) if torch.is_tensor(x) and x.dim()), None)):
        raise InputError("none of its inputs has a dimension to use as the batch")

    return tree_map_only(torch.Tensor, lambda x: resize(x, [batch]) if x.shape[:1] == first else x, call)


def _judge(model: nn.Module, signature: Signature, call: Call) -> Callable[[Any], tuple[float, float]]:
    """A result's error, and eager's own. A half-precision model's reference is its weights in fp32."""

    def tensors(result: Any) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        flatten(result, found, opaque=True)
        return list(map(widen, found))

    answer = reference = try_call(model, signature, call)
    if any(parameter.dtype in HALF for parameter in model.parameters()):
        wide = copy_model(model, widen, widen)
        reference = try_call(wide, signature, tree_map_only(torch.Tensor, widen, call))
    expected = tensors(reference)
    judge = make_judge([expected], flatten(reference, [], opaque=True), None)
    eager_error = judge.score(expected, tensors(answer)).error
    return lambda result: (judge.score(expected, tensors(result)).error, eager_error)


def _find(name: str) -> backends.Backend:
    try:
        return backends.find(name)
    except BackendError as error:
        raise _UnsupportedError(str(error)) from None


def _compile(name: str, model: nn.Module, call: Call) -> tuple[Any, dict[str, Any]]:
    """The backend as it comes: at this one shape, in full precision, and with no guards."""
    started, backend = time.perf_counter(), _find(name)
    try:
        entry = trace(model, Signature.of(model), [call], None).reference.entry
    except (BackendError, CaptureError) as error:
        raise _UnsupportedError(str(error)) from None
    graph = fold_constants(entry.graph)
    cover = Support(graph, entry, {name: backend}, exclusive=True).cover(Choice(name))
    refused = [node for node, choice in zip(graph.nodes, cover, strict=True) if choice.backend != name]
    if refused and len(refused) == len(cover):
        raise _UnsupportedError(f"it runs none of the nodes: {backend.refusal(refused[0], graph)}")
    executable = Executable(graph, cover)
    kinds = ", ".join(dict.fromkeys(node.kind for node in refused))
    facts = {"compile_s": time.perf_counter() - started, "detail": kinds and f"eager runs {kinds} for it"}
    return EntryPoint(entry, executable, None, _NoFallback()), facts
