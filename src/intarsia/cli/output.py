"""What all commands share: results on stdout, and everything else on stderr."""

import contextlib
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn, TextIO

import typer

from intarsia import progress
from intarsia.errors import FallbackWarning, InputError, IntarsiaError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class ReportedError(InputError):
    """The command's JSON object is printed already, and has this for its `error`."""


@contextlib.contextmanager
def working(shows_progress: bool = True) -> Iterator[None]:
    """Show progress and Intarsia's own warnings, and keep libraries and users' files off stdout."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable(logging.WARNING)
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(sys.stderr),
        progress.shown(shows_progress),
    ):
        warnings.simplefilter("always", FallbackWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def emit(data: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(_strict(data), indent=2) if as_json else text)


def announce(data: dict[str, Any], text: str, as_json: bool, stdout: TextIO | None = None) -> None:
    """A server's one line, which whoever started it can wait for."""
    print(json.dumps(data) if as_json else text, file=stdout, flush=True)


def fail(error: IntarsiaError, as_json: bool) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    if as_json and not isinstance(error, ReportedError):
        print(json.dumps({"error": str(error)}))
    sys.exit(error.exit_status)


def _strict(data: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
