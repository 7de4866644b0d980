"""A plan as it is stored and run: stages and each rank's order, checked before anything starts."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from intarsia import files, timeline
from intarsia.errors import InputError
from intarsia.files.settings import read_document, validate
from intarsia.files.tables import write_table
from intarsia.pipeline.schedule import Cell, Stage, needs_of, task_of

FORMAT = 1


@dataclass(frozen=True)
class Plan:
    """`stage_ms` has each stage's three times, and only orders the transfers."""

    stages: Sequence[Stage]
    order: Sequence[Sequence[Cell]]
    stage_ms: Sequence[Sequence[float]]

    @property
    def ranks(self) -> int:
        return len(self.order)

    @property
    def layers(self) -> int:
        return self.stages[-1].end

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(cell.microbatch for order in self.order for cell in order)

    @cached_property
    def transfers(self) -> list[tuple[Cell, int, int]]:
        """Each cell whose result changes ranks, with both ranks, after every transfer that it waits for.

        Ranks that all keep to this one order can't block each other, even if every send and receive blocks.
        """
        count, stages = self.microbatches, len(self.stages)
        cells = {task_of(cell, stages, count): cell for order in self.order for cell in order}
        durations = [times[kind] for kind in range(3) for times in self.stage_ms for _ in range(count)]
        orders = [[task_of(cell, stages, count) for cell in order] for order in self.order]
        try:
            ends = timeline.simulate(orders, durations, needs_of([0.0] * (stages - 1), count))
        except timeline.Deadlock as error:
            waiting = ", ".join(str(cells[task]) for task in error.waiting[:8])
            raise InputError(f"The plan would deadlock: {waiting} can never start. Reorder them.") from None
        transfers = []
        for cell in (cells[task] for task in sorted(ends, key=ends.__getitem__)):
            taker = cell.stage + 1 if cell.action == "F" else cell.stage - 1
            if cell.action != "W" and 0 <= taker < stages:
                transfers.append((cell, self.stages[cell.stage].device, self.stages[taker].device))
        return [(cell, source, target) for cell, source, target in transfers if source != target]

    def write_for_pytorch(self, path: Path) -> None:
        """The CSV that `torch.distributed.pipelining` loads, with a row for each rank."""
        if not all(self.order):
            raise InputError("PyTorch's runtime needs a stage on every rank, and this plan leaves one out.")
        write_table(path, [[*map(str, order)] for order in self.order])


@dataclass(frozen=True)
class _StoredStage:
    layers: tuple[NonNegativeInt, NonNegativeInt]
    device: NonNegativeInt


_Ms = Annotated[float, Field(ge=0, lt=1e15)]


@dataclass(frozen=True)
class _Stored:
    stages: Annotated[list[_StoredStage], Field(min_length=1)]
    order: list[list[str]]
    stage_ms: list[tuple[_Ms, _Ms, _Ms]] | None = None


def read_plan(given: str | os.PathLike[str] | Mapping[str, Any]) -> Plan:
    """Only `stages` and `order` are needed, so a plan can be written by hand."""
    origin = "The plan" if isinstance(given, Mapping) else str(files.as_path(given))
    document = given if isinstance(given, Mapping) else read_document(Path(origin))
    if isinstance(document, Mapping) and document.get("format", FORMAT) != FORMAT:
        raise InputError(f"{origin} has format {document['format']!r}. Upgrade Intarsia to read it.")
    stored = validate(document, _Stored, origin)
    stages = [Stage(*stage.layers, stage.device) for stage in stored.stages]
    times: Sequence[Sequence[float]] = stored.stage_ms or ()
    if len(times) != len(stages):
        times = [(1, 1, 1)] * len(stages)
    plan = Plan(stages, [[_cell(text, origin) for text in order] for order in stored.order], times)
    if fault := _stage_fault(plan) or _order_fault(plan):
        raise InputError(f"{origin} can't be run: {fault}.")
    _ = plan.transfers
    return plan


def _cell(text: str, origin: str) -> Cell:
    if not (match := re.fullmatch(r"(\d{1,9})([FIWB])(\d{1,9})", text.strip().upper())):
        raise InputError(
            f"{origin} has the cell {text[:40]!r}. A cell is a stage, F, I, W or B, and a microbatch."
        )
    return Cell(int(match[1]), match[2], int(match[3]))


def _stage_fault(plan: Plan) -> str | None:
    for number, (before, stage) in enumerate(itertools.pairwise([Stage(0, 0, 0), *plan.stages])):
        if not before.end == stage.first < stage.end:
            return f"stage {number} must start at layer {before.end}, and hold one or more"
        if stage.device >= plan.ranks:
            return f"stage {number} is on device {stage.device}, which has no order"
    return None


def _order_fault(plan: Plan) -> str | None:
    for rank, order in enumerate(plan.order):
        for cell in order:
            if cell.stage >= len(plan.stages) or plan.stages[cell.stage].device != rank:
                return f"device {rank} has {cell}, but not stage {cell.stage}"
    if not (counts := Counter(cell for order in plan.order for cell in order)):
        return "its order is empty"
    for stage, microbatch in ((s, n) for n in range(plan.microbatches) for s in range(len(plan.stages))):
        actions = "".join(action * counts[Cell(stage, action, microbatch)] for action in "FIWB")
        if actions not in ("FIW", "FB"):
            return (
                f"stage {stage} needs F and then B, or F, I and W, for microbatch {microbatch}, "
                f"and has {', '.join(actions) or 'none'}"
            )
    return None
