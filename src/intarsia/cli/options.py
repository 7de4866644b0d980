"""Arguments and flags that several commands take."""

import math
from pathlib import Path
from typing import Annotated

import typer

from intarsia import files
from intarsia.errors import InputError

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hugging Face id, a folder, an .onnx file, or file.py:function giving a module and inputs.",
    ),
]
Artifact = Annotated[Path, typer.Argument(metavar="FILE", help="An artifact that `intarsia optimize` wrote.")]
Samples = Annotated[
    list[Path] | None,
    typer.Option(
        "--samples",
        metavar="PATH",
        help="Real inputs: a file or folder of texts, images, sounds or tensors.",
    ),
]


def _at_most_a_pair(columns: list[str] | None) -> list[str] | None:
    if columns and len(columns) > 2:
        raise InputError(
            f"--column is given {len(columns)} times. Give it once, or twice for pairs of texts."
        )
    return columns


Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="NAME",
        callback=_at_most_a_pair,
        help="The column of a table, or the key of JSON Lines, that holds the text. Twice for pairs.",
    ),
]
Report = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.html", help="Also write a self-contained page.")
]
Backends = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Limit the candidates to these. For one device, write DEVICE=A+B."),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="NAME", help="cpu, cuda:0 and so on. [default: the accelerator, if there is one]"
    ),
]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")]
Catalogs = Annotated[
    list[Path] | None, typer.Option("--catalog", metavar="FILE", help="More devices, or corrected figures.")
]


def split_settings(text: str | None) -> str | dict[str | None, str] | None:
    """`DEVICE=VALUE,...` by device. What names no device is under None, and stands for the rest."""
    if text is None or "=" not in text:
        return text
    settings: dict[str | None, str] = {}
    for item in text.split(","):
        device, _, value = item.rpartition("=")
        key = device.strip() or None
        settings[key] = f"{settings[key]},{value}" if key in settings else value
    return settings


def check_finite(flag: str, value: float | None) -> None:
    """Typer's `min` and `max` let NaN through."""
    if value is not None and not math.isfinite(value):
        raise InputError(f"{flag} is {value}, and must be finite.")


def check_seconds(flag: str, seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"{flag} must be a number of seconds above 0, not {seconds:g}.")


def check_output(path: Path, model: str) -> None:
    files.check_writable(path)
    if path.resolve() == Path(model).expanduser().resolve():
        raise InputError(f"{path} is the model, and the result would replace it. Name another file with -o.")


def check_report(path: Path | None) -> None:
    if path is not None:
        # A slip of the shell's completion must not put a page in the place of an artifact.
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"Can't write the report to {path}: its name must end in .html.")
        files.check_writable(path)
