"""Training data as people keep it: text, CSV and JSON Lines."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from intarsia import files
from intarsia.errors import InputError
from intarsia.files.tables import json_values, parse_json, plain_name, read_table

_FIELDS = {
    "text": (),
    "prompt": ("instruction", "question"),
    "completion": ("response", "answer", "output"),
    "input": ("context",),
    "messages": ("conversations",),
}
_FIELD_OF = {name: field for field, names in _FIELDS.items() for name in (field, *names)}
_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = "text, or prompt and completion, or messages"
_PASSAGE_CHARACTERS = 2**15


@dataclass(frozen=True)
class Text:
    """A text file comes in passages, of which only the last ends the document."""

    text: str
    starts: bool = True
    ends: bool = True
    is_passage: bool = False


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any = None
    first_learnt: int = 0
    """The messages before this one are a prompt."""


Record = Text | Pair | Chat


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record with its place in the file."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        for word, number, fields in json_values(path, files.read_lines(path)):
            yield (place := f"{path}, {word} {number}"), _record(fields, place)
    elif suffix in (".csv", ".tsv", ".xlsx", ".xls", ".ods"):
        table = read_table(path, _FIELDS, required=(), verbatim=True)
        if not table.positions:
            raise InputError(f"{path} has no header that names {_FORMS}.")
        for row in table.rows:
            place = f"{path}, line {row.line}"
            yield place, _record({field: row.text(field) for field in table.positions}, place)
    else:
        yield from ((str(path), passage) for passage in _passages(path))


def _passages(path: Path) -> Iterator[Text]:
    lines: list[str] = []
    size, starts = 0, True
    for line in (piece for whole in files.read_lines(path) for piece in _pieces(whole)):
        # Tokens don't span the start of an unindented line, so a cut there changes none.
        if size >= _PASSAGE_CHARACTERS * (8 if line[0].isspace() else 1):
            yield Text("".join(lines), starts, ends=False, is_passage=True)
            lines, size, starts = [], 0, False
        lines.append(line)
        size += len(line)
    yield Text("".join(lines), starts, is_passage=True)


def _pieces(line: str) -> Iterator[str]:
    """Tokenizing a very long line takes gigabytes, so it is cut before a space, where a token starts."""
    start, longest = 0, 8 * _PASSAGE_CHARACTERS
    while len(line) - start > longest:
        space = line.rfind(" ", start + 1, start + longest)
        yield line[start : (start := space if space > 0 else start + longest)]
    yield line[start:]


def _record(given: Any, place: str) -> Record:
    if not isinstance(given, Mapping):
        raise InputError(f"{place}: expected an object with {_FORMS}.")
    named = {plain_name(key): value for key, value in given.items() if value is not None}
    fields = {field: named[name] for name, field in reversed(_FIELD_OF.items()) if name in named}
    if "input" in fields and "completion" in fields:
        parts = (_text(fields.get(field, ""), field, place) for field in ("prompt", "input"))
        fields["prompt"] = "\n\n".join(filter(None, parts))
    match fields:
        case {"messages": messages} if messages:
            listed = parse_json(messages, place) if isinstance(messages, str) else messages
            return Chat(_messages(listed, place), named.get("tools"))
        case {"prompt": list() as prompt, "completion": list() as completion}:
            return Chat(_messages(prompt + completion, place), named.get("tools"), len(prompt))
        case {"prompt": prompt, "completion": completion} if prompt or completion or "text" not in fields:
            return Pair(_text(prompt, "prompt", place), _text(completion, "completion", place))
        case {"text": text}:
            return Text(_text(text, "text", place))
    raise InputError(
        f"{place}: expected {_FORMS}, but found {', '.join(map(repr, given))[:200] or 'nothing'}."
    )


def _text(value: object, field: str, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: {field} must be text, not {type(value).__name__}.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        raise InputError(f"{place}: {field} holds half of a surrogate pair, which is not text.") from error


def _messages(given: object, place: str) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(message, Mapping) for message in given):
        raise InputError(f"{place}: messages must be a list of objects, each with role and content.")
    messages = []
    for message in given:
        fields = {key.strip().lower(): value for key, value in message.items() if value is not None}
        role = str(fields.get("role", fields.get("from", ""))).strip().lower()
        content = fields.get("content", fields.get("value", "" if "tool_calls" in fields else None))
        if not role or content is None:
            raise InputError(f"{place}: each message needs a role and content.")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        fields |= {"role": _ROLES.get(role, role), "content": _text(content, "content", place)}
        messages.append(fields)
    return messages
