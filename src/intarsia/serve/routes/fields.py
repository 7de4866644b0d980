"""Checking a request's fields. One that isn't declared is refused, so that no option is passed over."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import pydantic

from intarsia.errors import suggest
from intarsia.http.refusals import invalid
from intarsia.serve.readers import Content

T = TypeVar("T")
Listed: TypeAlias = Annotated[list[T], pydantic.FailFast()]
"""An error for each of a million items would take gigabytes."""


class Fields(pydantic.BaseModel):
    """A null counts as left out. So does an option that we lack, if it has one of its `neutral` values.

    An option of the API that has no such value is listed with none, so that it isn't taken for a slip.
    """

    model_config = pydantic.ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in data.items():
            if key not in known and value is not None and value not in cls.neutral.get(key, ()):
                hint = "Leave it out." if key in cls.neutral else suggest(key[:80], known)
                raise _Unhonoured(key[:80], hint)
        return {key: value for key, value in data.items() if value is not None}


class _Unhonoured(ValueError):
    pass


F = TypeVar("F", bound=Fields)


def parse(kind: type[F], fields: Mapping[str, Any]) -> F:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(
        "."
    )
    if isinstance(cause := problem.get("ctx", {}).get("error"), _Unhonoured):
        key, hint = cause.args
        place = f"{place}.{key}".lstrip(".")
        raise invalid(place, f"This server doesn't honour `{place}`. {hint}", "unsupported_parameter")
    if problem["type"] == "missing":
        raise invalid(place, f"`{place}` is missing.", "missing_required_parameter")
    if cause:
        raise invalid(place, f"`{place}` {cause}.")
    wish = problem["msg"].removeprefix("Input ").split(" or instance of")[0]
    raise invalid(place, f"`{place}` {wish[0].lower()}{wish[1:]}, but is {shown(problem['input'])}.")


def shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"{'a list' if isinstance(value, list) else 'an object'} of {len(value):,}"
    return f"{value!r:.60}"


def texts_or_ids(field: str, value: Any) -> list[Content]:
    """A text, a list of token ids, or a list of either."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    contents = [value] if is_one else value
    if not isinstance(contents, list) or not all(map(_is_text_or_ids, contents)):
        raise invalid(field, f"`{field}` must be a text, a list of token ids, or a list of either.")
    return contents


def check_filled(field: str, contents: list[Content]) -> None:
    for number, content in enumerate(contents):
        if not (any(content) if isinstance(content, tuple) else content):
            raise invalid(field, f"Input {number} is empty.", "empty_input")


def _is_text_or_ids(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int})
