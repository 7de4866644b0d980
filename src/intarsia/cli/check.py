"""`intarsia check`."""

from typing import Annotated

import typer

from intarsia.cli.options import Device, Report, check_report, check_seconds
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError

# As `--precision` and the plans spell them.
_DTYPES = {"fp32": "float32", "fp64": "float64"}


def check(
    backend: Annotated[
        list[str] | None,
        typer.Option("--backend", "--backends", metavar="A,B", help="The backends to check. [default: all]"),
    ] = None,
    contract: Annotated[
        list[str] | None,
        typer.Option(metavar="ID_OR_FILE", help="A contract, a family or a file. [default: the suite]"),
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="file.py:function", help="Check your own kernel.")
    ] = None,
    op: Annotated[
        str | None, typer.Option("--op", metavar="OP", help="The operation, such as softmax.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Check only these, such as float32 or int64.")
    ] = None,
    device: Device = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Check the contracts themselves.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When an operation counts as hung.")
    ] = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Measure whether backends, or your kernel, compute what they claim."""
    if calibrate and (backend or kernel or op or dtype or device not in (None, "cpu")):
        raise InputError("--calibrate brings its own kernels for the CPU, so it goes only with --contract.")
    check_seconds("--timeout", timeout)
    check_report(report)
    with working():
        from intarsia.contracts import checker

        found = (
            checker.calibrate(contract)
            if calibrate
            else checker.check(
                kernel or None,
                op,
                backends=_names(backend),
                contracts=contract,
                dtypes=[_DTYPES.get(name, name) for name in _names(dtype)],
                timeout_s=timeout,
                device=device,
            )
        )
    if report:
        from intarsia.report import verdicts

        verdicts.page(found).write(report)
    emit(found.to_dict(), str(found), as_json)
    raise typer.Exit(0 if found.passed else 1)


def _names(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",")]
