"""`intarsia compare`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from intarsia.cli.options import Columns, Device, Report, Samples, check_report, check_seconds
from intarsia.cli.output import Json, emit, warn, working
from intarsia.errors import InputError, suggest
from intarsia.units import plural

if TYPE_CHECKING:
    from intarsia.compare.cells import Block

_BLOCKS = ("conv", "attention")
_DOUBLINGS = "1,2,4,8,16"


def compare(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...",
            help="Hugging Face ids, folders or file.py:function. With --merge, result files.",
        ),
    ] = None,
    backends: Annotated[
        str | None, typer.Option(metavar="A,B", help="Race only these, beside eager. [default: all]")
    ] = None,
    device: Device = None,
    batch: Annotated[
        str | None, typer.Option(metavar="N,N", help=f"Batch sizes. [default: {_DOUBLINGS}; 1 for blocks]")
    ] = None,
    blocks: Annotated[
        str | None, typer.Option(metavar="conv,attention", help="Race stacks of these blocks.")
    ] = None,
    depth: Annotated[
        str | None, typer.Option(metavar="N,N", help=f"Blocks in a stack. [default: {_DOUBLINGS}]")
    ] = None,
    width: Annotated[
        str | None, typer.Option(metavar="N,N", help="Channels of a block. [default: 64]")
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Set the machines of these result files side by side.")
    ] = False,
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the results: .json or .csv."),
    ] = None,
    report: Report = None,
    samples: Samples = None,
    columns: Columns = None,
    plan: Annotated[bool, typer.Option(help="Race Intarsia's own plan too.")] = True,
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="A cell with a larger error can't win.")
    ] = 1e-3,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For Intarsia's plan of each model.")] = 45,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="When a cell counts as hung.")] = 600,
    resume: Annotated[bool, typer.Option(help="Keep what an interrupted run had measured.")] = True,
    as_json: Json = False,
) -> None:
    """Race every backend, and Intarsia's own plan, on each model and batch size."""
    from intarsia.compare import results

    check_report(report)
    for path in output or ():
        results.check_output(path)
    if merge:
        if not models or any((backends, device, batch, blocks, depth, width, samples)):
            raise InputError("--merge takes only result files: intarsia compare --merge A.json B.json")
        _present(results.merge(list(map(Path, models))).to_dict(), output, report, as_json)
        return
    if not (subjects := [*(models or ()), *_stacks(blocks, depth, width)]):
        raise InputError("There is nothing to compare. Give a MODEL, or --blocks conv,attention.")
    check_seconds("--timeout", timeout)
    batches = _numbers("--batch", batch if batch is not None else _DOUBLINGS if models else "1")
    with contextlib.ExitStack() as until_saved:
        with working():
            import torch

            from intarsia.compare import runner
            from intarsia.compare.cells import PLAN
            from intarsia.compare.contestant import Settings
            from intarsia.compare.machine import find_machine
            from intarsia.inputs.items import read_path
            from intarsia.placement.job import check_limits
            from intarsia.placement.verification.accuracy import Accuracy

            check_limits(tolerance, budget)
            named = None if backends is None else _words("--backends", backends)
            items = [item for path in samples or () for item in read_path(path, columns or ())]
            names = runner.contestants(named, plan)
            machine = find_machine(device, names, are_named=named is not None, timeout_s=timeout)
            plan_backends = [name for name in named or () if name != PLAN] or None
            place = torch.device(machine.device)
            settings = Settings(items, Accuracy(tolerance), budget, plan_backends, place, timeout)
            run = runner.compare(subjects, names, batches, settings, machine, resume)
            cells, resumed = until_saved.enter_context(run)
        if resumed:
            warn(f"Kept {plural(resumed, 'cell')} from an interrupted run. --no-resume measures all anew.")
        data = results.Results([machine], cells).to_dict()
        _present(data | {"tolerance": tolerance, "resumed_cells": resumed}, output, report, as_json)
    raise typer.Exit(0 if any(cell.rounds_ms for cell in cells) else 1)


def _present(data: dict[str, Any], output: list[Path] | None, report: Path | None, as_json: bool) -> None:
    from intarsia.compare import results
    from intarsia.report import comparisons

    for path in output or ():
        results.write(path, data)
    if report:
        comparisons.page(data).write(report)
    emit(data, comparisons.text(data), as_json)


def _words(flag: str, text: str) -> list[str]:
    if not (words := text.replace(",", " ").split()):
        raise InputError(f"{flag} is empty. Give one or more values, with commas.")
    return words


def _numbers(flag: str, text: str) -> list[int]:
    for word in (words := _words(flag, text)):
        if not word.isdecimal() or not 0 < int(word[:10]) < 10**9:
            raise InputError(f"{flag} takes whole numbers above 0, such as 1,2,4, and not {word!r}.")
    return sorted(set(map(int, words)))


def _stacks(blocks: str | None, depth: str | None, width: str | None) -> "list[Block]":
    from intarsia.compare.cells import Block

    if blocks is None:
        if depth or width:
            raise InputError("--depth and --width size the stacks of --blocks. Add --blocks conv,attention.")
        return []
    for kind in (kinds := dict.fromkeys(_words("--blocks", blocks))):
        if kind not in _BLOCKS:
            raise InputError(f"There is no block {kind!r}. {suggest(kind, _BLOCKS)}")
    depths = _numbers("--depth", _DOUBLINGS if depth is None else depth)
    widths = _numbers("--width", "64" if width is None else width)
    return [Block(kind, count, channels) for kind in kinds for channels in widths for count in depths]
