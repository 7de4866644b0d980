"""Compiling a stored plan for this machine, and checking it if that is not where it was made."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION, Compiled
from intarsia.backends.casting import CastingBackend
from intarsia.errors import BackendError, warn_of_fallback
from intarsia.graph import narrow
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import named
from intarsia.runtime import spot_checks
from intarsia.runtime.executable import (
    EAGER,
    Choice,
    Cover,
    Executable,
    compile_region,
    graph_to_run,
    obey,
    probe,
    with_threads,
)
from intarsia.runtime.plan import Piece, Plan


def rebuild(plan: Plan, name: str, entry: Entry, changes: list[str]) -> Executable:
    """Whatever can't run as planned runs more exactly, or eagerly, and is added to `changes`."""
    pieces = [piece for piece in plan.pieces if piece.entry == name]
    usable = [piece for piece in pieces if _is_usable(piece, entry.graph, changes)]
    choices = {node: Choice(piece.backend, piece.precision) for piece in usable for node in piece.nodes}
    graph = with_threads(graph_to_run(entry), pieces)
    cover = _as_offered(graph, tuple(choices.get(node.name, EAGER) for node in graph.nodes), changes)
    has_moved = any(x.instruction_set not in ("", backends.find(x.backend).instruction_set()) for x in usable)
    executable = _checked(plan, entry, graph, cover, changes, has_moved)
    if not any(piece.captured for piece in pieces):
        return executable
    if refusal := executable.capture_refusal():
        changes.append(f"it runs with no captured graph, because {refusal}")
        return executable
    return executable.captured()


class Deferred(Executable):
    """For the CPU. It is rebuilt, with the same checks and warnings, when it is first needed."""

    def __init__(self, plan: Plan, name: str, entry: Entry) -> None:
        self._recipe, self._captured = (plan, name, entry), None

    @property
    def cover(self) -> Cover:  # type: ignore[override]
        return self._rebuilt.cover

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        return self._rebuilt(inputs, sizes)

    @cached_property
    def _rebuilt(self) -> Executable:
        changes: list[str] = []
        with torch.inference_mode(False), torch.no_grad():
            executable = rebuild(*self._recipe, changes)
        if changes:
            warn_of_fallback(
                f"A plain call doesn't run here as planned: {'; '.join(dict.fromkeys(changes))}."
            )
        return executable


def _as_offered(graph: Graph, cover: Cover, changes: list[str]) -> Cover:
    """The casting pass's precisions depend on the device, and another may lack them."""
    lacking = set()
    for choice in sorted(set(cover)):
        backend = backends.find(choice.backend)
        offered = (precision for node in graph.nodes for precision in backend.precisions(node, graph))
        if isinstance(backend, CastingBackend) and choice.precision not in offered:
            lacking.add(choice)
            changes.append(f"{graph.device} has no {choice.precision}, so those pieces run in fp32")
    return tuple(Choice(choice.backend) if choice in lacking else choice for choice in cover)


def _checked(
    plan: Plan, entry: Entry, graph: Graph, cover: Cover, changes: list[str], has_moved: bool
) -> Executable:
    executable, check = _compile(graph, cover, changes), entry.spot_check
    is_at_home = check and check.machine == spot_checks.machine_of(executable.cover, graph.device)
    if is_at_home or not (check or changes or has_moved):
        return executable
    check, fault, change = check or spot_checks.improvised(entry, plan.tolerance), "", ""
    for how, safer in _ever_safer(graph, cover):
        if check.inputs:
            excess = spot_checks.excess(entry, check, executable)
        else:
            # Narrow weights are rounded in the file, and no other precision would undo that.
            pairs = zip(graph.nodes, executable.cover, strict=True)
            rounds = any(choice.rounds for node, choice in pairs if node.kind != narrow.LINEAR)
            excess = "made-up inputs can't show its error" if rounds else ""
        if not excess:
            break
        fault = fault or excess
        executable, change = _compile(graph, safer, changes), f"here {fault}, so it runs {how}"
    if change:
        changes.append(change)
    elif changes and check.inputs:
        changes.append("its answers were checked here on made-up inputs, and hold")
    return executable


def _ever_safer(graph: Graph, cover: Cover) -> Iterator[tuple[str, Cover]]:
    """The last is PyTorch itself, which needs no check."""

    def finer(node: Node, choice: Choice) -> Choice:
        offered = backends.find(choice.backend).precisions(node, graph) if choice.rounds else ()
        if len(offered) < 3:
            return Choice(choice.backend)
        # A node may bear the name of a precision that only other nodes offer.
        is_coarser = named(choice.precision).least_error > named(offered[1]).least_error
        has_finer = is_coarser or choice.precision in offered[2:]
        return Choice(choice.backend, offered[1] if has_finer else FULL_PRECISION)

    while any(choice.rounds for choice in cover):
        cover = tuple(map(finer, graph.nodes, cover))
        yield f"in {' and '.join(sorted({choice.precision for choice in cover}))}", cover
    if any(choice != EAGER for choice in cover):
        yield "eagerly", (EAGER,) * len(cover)


def _compile(graph: Graph, planned: Cover, changes: list[str]) -> Executable:
    def compile_or_fall_back(name: str, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        try:
            return compile_region(name, region, precisions)
        except BackendError as error:
            changes.append(f"the pieces for {name} run eagerly, because {error}")
            return compile_region(EAGER.backend, region, {})

    # Verdicts are never taken from the file. The cache has them, unless the backend or the processor is new.
    cover, faults = obey(graph, planned, probe(graph, planned))
    for node, was, now in zip(graph.nodes, planned, cover, strict=True):
        if was != now:
            changes.append(f"{node.kind} runs eagerly, because here {was.backend} breaks a contract on it")
    return Executable(graph, cover, faults, compile_or_fall_back)


def _is_usable(piece: Piece, graph: Graph, changes: list[str]) -> bool:
    try:
        backend = backends.find(piece.backend)
        if not backend.runs_on(graph.device):
            raise BackendError(f"it doesn't run on {graph.device}")
    except BackendError as error:
        changes.append(f"the pieces for {piece.backend} run eagerly, because {error}")
        return False
    planned, here = piece.instruction_set, backend.instruction_set()
    if planned not in (here, "") and not backend.extends(planned):
        changes.append(f"{piece.backend} was planned with the instruction set {planned}, and uses {here}")
    return True
