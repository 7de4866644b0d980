"""What Intarsia raises and warns. A message gives the value, the cause and the fix."""

import difflib
import importlib
import inspect
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

BAD_INDEX = "index out of range: an index, such as a token id, lies outside its table"


class IntarsiaError(Exception):
    """The base of every error that Intarsia raises on purpose."""

    exit_status = 2


class InputError(IntarsiaError, ValueError):
    """An argument, a model or a file can't be used as given."""


class NotCoveredError(InputError):
    """A call may suit the original model, but lies outside what was optimized."""


class IndexRangeError(IntarsiaError, IndexError):
    """An index, such as a token id, lies outside its table."""


class DivisionError(IntarsiaError, RuntimeError):
    """An integer is divided by zero. PyTorch raises `RuntimeError` for that."""


class ArtifactError(IntarsiaError):
    """An artifact is damaged, too new, or needs something that is missing."""


class CaptureError(IntarsiaError):
    """A module can't be turned into a graph that gives its answers."""


class BackendError(IntarsiaError):
    """A backend is missing, or can't compile what it was given."""


class WorkerError(IntarsiaError):
    """A worker can't be reached, has died or has stalled."""

    exit_status = 1


class CapacityError(IntarsiaError):
    """What is asked for doesn't fit the hardware."""

    exit_status = 1


class ToleranceError(IntarsiaError):
    """No result stays within the tolerance."""

    exit_status = 1


class FallbackWarning(UserWarning):
    """The answer is right, but it was not computed as planned."""


def warn_of_fallback(message: str) -> None:
    """Warn at the user's line, which lies beyond the frames of Intarsia and of torch."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(
        lambda frame: frame.f_globals.get("__name__", "").startswith(("intarsia.", "torch.")), frames
    )
    warnings.warn(message, FallbackWarning, stacklevel=len(list(ours)) + 1)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} can't be imported ({error}). In Intarsia's folder, run: pip install \".[{extra}]\""
        ) from error


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise InputError(
            "Intarsia runs on Linux and macOS, and this is Windows. Run it in WSL, where "
            "`intarsia export --standalone --target x86_64-windows` makes a library for Windows itself."
        )


def require_linux(feature: str, reason: str) -> None:
    if sys.platform != "linux":
        system = "macOS" if sys.platform == "darwin" else sys.platform
        raise InputError(
            f"{feature} needs Linux, since {reason}, and this is {system}. "
            "Run it in a Linux container or virtual machine."
        )


def refuse_newer_format(path: object, version: int, known: int) -> None:
    if version > known:
        raise InputError(f"{path} has format version {version}, and this Intarsia reads {known}. Upgrade it.")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def summarize(error: BaseException) -> str:
    """One line on another library's exception, whose text can run to pages."""
    while error.__cause__ is not None and not isinstance(error, IntarsiaError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt):
        # torch wraps Ctrl-C in errors of its own, and no caller may take that for a failure to work around.
        raise error
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    paragraph = " ".join(text.split("\n\n")[0].split())
    if isinstance(error, IntarsiaError):
        return paragraph
    return f"{type(error).__name__}: {paragraph[:240]}{'...' if len(paragraph) > 240 else ''}"
