"""`intarsia pim`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from intarsia import files
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError
from intarsia.units import printable

Target = Annotated[
    str, typer.Option(metavar="hbm-pim|attacc|FILE", help="A built-in target, or a file that describes one.")
]


def compile(
    kernel: Annotated[
        str,
        typer.Argument(
            metavar="KERNEL",
            help="gemv, attention, reduce, add, relu, or such as 'y[b,n] += w[n,k] * x[b,k]'.",
        ),
    ],
    target: Target = "hbm-pim",
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE,...", help="The variables' sizes, such as n=4096,k=128."),
    ] = None,
    resident: Annotated[
        str | None,
        typer.Option(
            metavar="A,B|none", help="Tensors that are in the banks already. [default: weights and caches]"
        ),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option("--emit", "--output", "-o", metavar="FILE", help="Write the command trace.")
    ] = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every draft that could win, and run every group.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Tune a kernel's layout and compute together, check its values, and simulate its time."""
    if trace:
        files.check_writable(trace)
        if trace.exists() and Path(target).exists() and trace.samefile(target):
            raise InputError(f"--emit would overwrite the target's file, {target}. Choose another name.")
    with working():
        from intarsia.pim.compiler import compile_kernel
        from intarsia.pim.kernels import make_kernel
        from intarsia.pim.target import load_target

        tensors = None if resident is None else set(resident.replace(",", " ").split()) - {"none"}
        compiled = compile_kernel(
            make_kernel(kernel, shape or [], tensors), load_target(target), exhaustive, exhaustive
        )
    if trace:
        with files.atomic_path(trace) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in compiled.trace())
    emit(compiled.to_dict(), printable(str(compiled)), as_json)


def llm(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a folder or a config.json.")
    ],
    target: Target = "hbm-pim",
    batch: Annotated[str, typer.Option(metavar="N,N", help="Sequences that are decoded together.")] = "1,4",
    length: Annotated[str, typer.Option(metavar="N,N", help="Tokens in each one's cache.")] = "512,2048",
    as_json: Json = False,
) -> None:
    """Simulate what processing-in-memory buys for an LLM's decoding."""
    batches, lengths = _counts("--batch", batch), _counts("--length", length)
    with working():
        from intarsia.inputs.model_shape import load_shape
        from intarsia.pim.decode_step import decode
        from intarsia.pim.target import load_target

        hardware = load_target(target)
        decoding = decode(model, load_shape(model), hardware, batches, lengths)
    emit(decoding.to_dict(), printable(str(decoding)), as_json)
    raise typer.Exit(0 if any(step.fits for step in decoding.steps) else 1)


def _counts(flag: str, text: str) -> list[int]:
    items = text.replace(",", " ").split()
    if not items or not all(re.fullmatch(r"[1-9][0-9]{0,8}", item) for item in items):
        raise InputError(f"{flag} must be whole numbers above 0, such as 1,4, not {text!r}.")
    return list(dict.fromkeys(map(int, items)))
