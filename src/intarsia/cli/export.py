"""`intarsia export`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from intarsia import progress
from intarsia.cli.options import Columns, Samples, check_finite, check_output
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError
from intarsia.units import format_bytes, format_ranges, printable

if TYPE_CHECKING:
    from intarsia.api.export import Exported
    from intarsia.api.standalone import Library
    from intarsia.placement.job import Job

_TOLERANCE, _INT8_TOLERANCE = 1e-3, 5e-2


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face id, a folder, an .onnx file, file.py:function, or an artifact.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .pte file for ExecuTorch, a .onnx file, or with --standalone a folder.",
        ),
    ],
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Write a C library that needs no PyTorch or other runtime.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The library's platform, such as aarch64-linux or wasm32. [default: this one]",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="What the library's functions and files start with. [default: model]",
        ),
    ] = None,
    samples: Samples = None,
    columns: Columns = None,
    int8: Annotated[bool, typer.Option("--int8", help="Store and compute the heavy layers in int8.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            min=0,
            help="Write nothing above this error. [default: 0.001, 0.05 with --int8, or an artifact's own]",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="For a library that generates, in place of --tolerance: the mean KL divergence allowed, "
            "in nats a token.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a standalone library, or for ExecuTorch or ONNX Runtime, and check it there."""
    check_finite("--tolerance", tolerance)
    is_artifact = _is_artifact(Path(model))
    if not standalone and (is_artifact or target is not None or name is not None):
        what = f"The artifact {model}" if is_artifact else "--name" if target is None else "--target"
        raise InputError(f"{what} can only go with --standalone. Add that, and name a folder with -o.")
    if max_kl is not None and not standalone:
        raise InputError("--max-kl can only go with --standalone. Add that, and name a folder with -o.")
    if max_kl is not None and (int8 or tolerance is not None):
        raise InputError("--max-kl takes the place of --tolerance and --int8. Give only one of them.")
    if is_artifact and (samples or columns or int8 or max_kl is not None):
        flag = "--samples" if samples else "--column" if columns else "--int8" if int8 else "--max-kl"
        raise InputError(
            f"{model} has its plan already, so {flag} can't change it. "
            "Leave that out, or export the model that it was made from."
        )
    if tolerance is None and max_kl is None and not is_artifact:
        tolerance = _INT8_TOLERANCE if int8 else _TOLERANCE
    if standalone:
        _export_library(model, output, target, name, samples, columns, int8, tolerance, max_kl, as_json)
    else:
        assert tolerance is not None
        _export_file(model, output, samples, columns, int8, tolerance, as_json)


def _export_file(
    model: str,
    output: Path,
    samples: list[Path] | None,
    columns: list[str] | None,
    int8: bool,
    tolerance: float,
    as_json: bool,
) -> None:
    check_output(output, model)
    with working():
        progress.say(f"Loading {model}")
        from intarsia.api.export import export_model, find_format

        find_format(output)
        result = export_model(_job(model, samples, columns), output, int8, tolerance)
    size = output.stat().st_size
    agreement = "" if result.top1_agreement is None else f"; top-1 agreement {result.top1_agreement:.1%}"
    lines = [
        f"Error    {result.error:.1e}, worst of {result.samples} inputs on {result.runtime}{agreement}",
        *_interface(result),
        f"\nWrote {output} ({format_bytes(size)}, {result.precision}).",
    ]
    emit({**asdict(result), "output": str(output), "output_bytes": size}, "\n".join(lines), as_json)


def _export_library(
    model: str,
    output: Path,
    target: str | None,
    name: str | None,
    samples: list[Path] | None,
    columns: list[str] | None,
    int8: bool,
    tolerance: float | None,
    max_kl: float | None,
    as_json: bool,
) -> None:
    with working():
        progress.say(f"Loading {model}")
        from intarsia.api.standalone import export_job, export_module, load_for_export
        from intarsia.standalone.folder import NAME, check_request
        from intarsia.standalone.platforms import find_platform

        platform, name = find_platform(target), NAME if name is None else name
        check_request(output, name)
        if _is_artifact(Path(model)):
            result = export_module(load_for_export(Path(model)), output, platform, name, tolerance)
        else:
            result = export_job(_job(model, samples, columns), output, platform, name, tolerance, max_kl)
    if int8 and not any(re.match(r"int8|w[4-8]a", precision) for precision in result.precisions):
        result.notes.append("No layer is in int8, since that was no faster within the tolerance.")
    tested = f"; the self-test passed on {', '.join(result.self_test)}" if result.self_test else ""
    sizes = f"{format_bytes(result.library_bytes)} of code, {format_bytes(result.weights_bytes)} of weights"
    error = f"{result.error:.1e} (tolerance {result.tolerance:g})"
    methods = [*result.methods, *(["generate"] if result.generates else [])]
    lines = [
        f"Error    {error if result.kl is None else f'KL {result.kl:.2g} nats a token'}{tested}",
        *([f"Methods  {', '.join(methods)}"] if len(methods) > 1 else []),
        *_interface(result),
        f"\nWrote {output} for {result.target} ({sizes}, {' and '.join(result.precisions) or 'fp32'}).",
    ]
    emit(asdict(result), printable("\n".join(lines)), as_json)


def _is_artifact(path: Path) -> bool:
    from intarsia.runtime.archive import stated_checksum

    return path.suffix == ".intarsia" or bool(stated_checksum(path))


def _job(model: str, samples: list[Path] | None, columns: list[str] | None) -> "Job":
    import torch

    from intarsia.api.jobs import job_from_source
    from intarsia.hf.sources import load_source
    from intarsia.inputs.items import read_path

    items = [item for path in samples or () for item in read_path(path, columns or ())]
    return job_from_source(load_source(model), items).on(torch.device("cpu"))


def _interface(result: "Exported | Library") -> list[str]:
    return [
        f"Inputs   {', '.join(f'{name}: {kind}' for name, kind in result.inputs.items())}",
        f"Outputs  {', '.join(result.outputs)}",
        *([f"Ranges   {format_ranges(result.ranges)}"] if result.ranges else []),
        *(f"Note     {note}" for note in result.notes),
    ]
