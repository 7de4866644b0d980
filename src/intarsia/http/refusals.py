"""An error as an answer, in the form that the caller's API gives it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from intarsia.errors import suggest

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


class Refusal(Exception):
    """`param` is the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param


Dialect: TypeAlias = Callable[[Refusal], tuple[int, dict[str, Any]]]
"""Gives the status and the body."""


def invalid(param: str | None, message: str, code: str = "invalid_value") -> Refusal:
    return Refusal(400, code, message, param)


def unknown_model(name: str, known: Iterable[str]) -> Refusal:
    return Refusal(
        404, "model_not_found", f"There is no model {name[:80]!r}. {suggest(name[:80], known)}", "model"
    )


def as_openai(refusal: Refusal) -> tuple[int, dict[str, Any]]:
    status = refusal.status
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    error = {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}
    return status, {"error": error}


def as_tei(refusal: Refusal) -> tuple[int, dict[str, Any]]:
    """That of text-embeddings-inference."""
    status, kind = refusal.status, _TEI_TYPES.get(refusal.status, "Validation")
    if refusal.code == "empty_input":
        kind = "Empty"
    elif refusal.code == "batch_too_large":
        status = 413
    elif refusal.code in ("wrong_model", "model_failed"):
        status, kind = 424, "Backend"
    elif status == 400 and refusal.code != "invalid_json":
        status = 422
    return status, {"error": refusal.message, "error_type": kind}


def as_cohere(refusal: Refusal) -> tuple[int, dict[str, Any]]:
    return refusal.status, {"message": refusal.message}
