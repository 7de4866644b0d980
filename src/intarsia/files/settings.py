"""Configuration files, in YAML or JSON, checked against a pydantic model."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from intarsia.errors import InputError, suggest
from intarsia.files import MARKDOWN_FENCE, read_text

MAX_DEPTH = 32
MAX_YAML_CHARACTERS = 2**20
# YAML's aliases let a small file stand for a huge one.
MAX_VALUES = 2_000_000
_MOST_PROBLEMS = 4
T = TypeVar("T")


class Settings(pydantic.BaseModel):
    """Keys may come in any letter case. An unknown one is an error, and an empty one counts as left out."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        by_key: dict[str, Any] = {}
        for written, value in data.items():
            key = str(written).strip().lower().replace("-", "_")
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {written!r}. {suggest(key, cls.model_fields)}")
            if key in by_key:
                raise ValueError(f"the key {key!r} is given twice")
            if isinstance(value, bool) and "bool" not in str(cls.model_fields[key].annotation):
                raise ValueError(f"{key} can't be {str(value).lower()}. If that is a name, put it in quotes")
            by_key[key] = value
        return {key: value for key, value in by_key.items() if value is not None}


def read_settings(path: Path, kind: type[T]) -> T:
    return validate(read_document(path), kind, str(path))


def validate(data: Any, kind: type[T], origin: str) -> T:
    try:
        return pydantic.TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as error:
        text = "; ".join(map(_describe, error.errors()[:_MOST_PROBLEMS]))
        raise InputError(f"{origin}: {text}{'' if text.endswith('?') else '.'}") from error


def read_document(path: Path, is_json: bool = False) -> Any:
    """Plain data, within the limits on size and nesting."""
    is_json = is_json or path.suffix.lower() == ".json"
    text = _without_fence(read_text(path))
    if not text.strip():
        raise InputError(f"{path} is empty.")
    try:
        data = json.loads(text, object_pairs_hook=_unique) if is_json else _parse_yaml(text)
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}, line {line}: this is not valid YAML: {error.problem}.{hint}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: {error}.") from error
    for count, depth in enumerate(_depths(data, 0)):
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(f"{path} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values.")
    return data


def _without_fence(text: str) -> str:
    """Every line keeps its number."""
    opening, _, rest = text.lstrip().partition("\n")
    body, _, closing = rest.rstrip().rpartition("\n")
    if not (MARKDOWN_FENCE.fullmatch(opening) and MARKDOWN_FENCE.fullmatch(closing)):
        return text
    return "\n" * (text.count("\n", 0, text.index(opening)) + 1) + f"{body}\n"


def _parse_yaml(text: str) -> Any:
    if len(text) > MAX_YAML_CHARACTERS:
        raise ValueError(f"it is over {MAX_YAML_CHARACTERS:,} characters, the limit for YAML")
    # Word processors and web pages put these in the place of spaces.
    return yaml.load(text.replace("\xa0", " "), _Loader)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise double at each level.
        latest = {(k.value if isinstance(k.value, str) else id(k)): (k, v) for k, v in node.value}
        node.value = list(latest.values())

    def construct_number(self, node: yaml.ScalarNode) -> float | str:
        """As in YAML 1.2. Version 1.1 reads 010 as 8 and 1:30 as 90, and no limit may be misread."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    by_key: dict[str, Any] = {}
    for key, value in pairs:
        if key in by_key:
            raise ValueError(f"the key {key!r} is given twice")
        by_key[key] = value
    return by_key


def _depths(data: Any, depth: int) -> Iterator[int]:
    yield depth
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _depths(item, depth + 1)


def _describe(problem: Any) -> str:
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    place = "".join(steps).lstrip(".")
    if problem["type"] == "missing":
        return f"{place} is missing"
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"]).removesuffix(".")
        return f"in {place}, {reason}" if place else reason
    wish = problem["msg"].removeprefix("Input ").split(" or instance of")[0]
    return f"{place or 'the file'} {wish[0].lower()}{wish[1:]}, but is {str(problem['input'])[:60]!r}"
