"""`intarsia export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from intarsia import progress
from intarsia.cli.options import Columns, Model, Samples, check_finite, check_output
from intarsia.cli.output import Json, emit, working
from intarsia.units import format_bytes, format_ranges

_TOLERANCE, _INT8_TOLERANCE = 1e-3, 5e-2


def export(
    model: Model,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .pte file for ExecuTorch, or a .onnx file."),
    ],
    samples: Samples = None,
    columns: Columns = None,
    int8: Annotated[bool, typer.Option("--int8", help="Store and compute the heavy layers in int8.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", min=0, help="Write nothing above this error. [default: 0.001, or 0.05 with --int8]"
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model for ExecuTorch or ONNX Runtime, checked on that runtime."""
    check_finite("--tolerance", tolerance)
    check_output(output, model)
    with working():
        progress.say(f"Loading {model}")
        import torch

        from intarsia.api.export import export_model, find_format
        from intarsia.api.jobs import job_from_source
        from intarsia.hf.sources import load_source
        from intarsia.inputs.items import read_path

        find_format(output)
        items = [item for path in samples or () for item in read_path(path, columns or ())]
        if tolerance is None:
            tolerance = _INT8_TOLERANCE if int8 else _TOLERANCE
        job = job_from_source(load_source(model), items).on(torch.device("cpu"))
        result = export_model(job, output, int8, tolerance)
    size = output.stat().st_size
    agreement = "" if result.top1_agreement is None else f"; top-1 agreement {result.top1_agreement:.1%}"
    lines = [
        f"Error    {result.error:.1e}, worst of {result.samples} inputs on {result.runtime}{agreement}",
        f"Inputs   {', '.join(f'{name}: {kind}' for name, kind in result.inputs.items())}",
        f"Outputs  {', '.join(result.outputs)}",
        *([f"Ranges   {format_ranges(result.ranges)}"] if result.ranges else []),
        *(f"Note     {note}" for note in result.notes),
        f"\nWrote {output} ({format_bytes(size)}, {result.precision}).",
    ]
    emit({**asdict(result), "output": str(output), "output_bytes": size}, "\n".join(lines), as_json)
