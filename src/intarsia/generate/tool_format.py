"""How a model writes calls of tools, found by having its chat template write some."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from intarsia.errors import InputError

Render: TypeAlias = Callable[..., str]
"""Gives the text of messages, and takes `tools`."""
_NAMES, _ARGUMENTS = ("probe_one", "probe_two"), {"place": "Bergen"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Finds a place.",
            "parameters": {
                "type": "object",
                "properties": {"place": {"type": "string", "description": "Its name."}},
                "required": ["place"],
            },
        },
    }
    for name in _NAMES
]
_QUESTION = {"role": "user", "content": "Where is it?"}
_CALL = r'probe_(?:one|two)(.*?)\{\s*"place":\s*"Bergen"\s*\}'
# A tag, or else the first word.
_TRIGGER = re.compile(r"<[^>]*>|\[[A-Z_]+\]|[^\s:]+")


class Call(NamedTuple):
    """The `arguments` are JSON, which stops short if the answer did."""

    name: str
    arguments: str


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening` NAME `middle` ARGUMENTS, more of that after `between`, and `closing`.

    A model that makes one call at a time has nothing `between`. A template that only tells the model what to
    write doesn't render earlier calls, which then go into the turn's text.
    """

    opening: str
    middle: str
    between: str | None
    closing: str
    is_rendered: bool = True

    @property
    def trigger(self) -> str:
        """What shows that an answer has begun to call."""
        return _TRIGGER.findall(self.opening)[0]

    @property
    def may_follow_text(self) -> bool:
        """Bare JSON later in an answer is only text."""
        return self.trigger.startswith("<") or self.trigger.endswith("]")

    def grammar(
        self, schemas: Mapping[str, Any], is_parallel: bool, added: Mapping[str, int], written: str
    ) -> str:
        """In llguidance's Lark, for all after the part of the opening that is `written`."""

        def spelled(text: str) -> str:
            tokens = sorted(
                (token for token in added if token.strip() and token in text), key=len, reverse=True
            )
            parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
            return " ".join(
                f"<[{added[x]}]>" if x in tokens else json.dumps(x, ensure_ascii=False) for x in parts if x
            )

        more = f"({spelled(self.between)} call)*" if is_parallel and self.between is not None else ""
        lines = [
            f"start: {spelled(self.opening.removeprefix(written))} call {more} {spelled(self.closing)}",
            "call: "
            + " | ".join(f"{spelled(name + self.middle)} tool_{n}" for n, name in enumerate(schemas)),
            *(f"tool_{n}: %json {json.dumps(schema)}" for n, schema in enumerate(schemas.values())),
        ]
        return "\n".join(lines)

    def text_of(self, calls: Sequence[Call]) -> str:
        between = self.between or f"{self.closing}\n{self.opening}"
        return self.opening + between.join(name + self.middle + x for name, x in calls) + self.closing

    def calls_in(self, text: str, names: Sequence[str]) -> Iterator[Call]:
        """The text was held to the grammar, and starts with the opening."""
        lead: str | None = self.opening
        while lead is not None and text.startswith(lead):
            text = text.removeprefix(lead)
            if not (fitting := [name for name in names if text.startswith(name + self.middle)]):
                return
            text = text.removeprefix((name := max(fitting, key=len)) + self.middle)
            try:
                _, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                end = len(text)
            yield Call(name, text[:end])
            text, lead = text[end:], self.between


_IN_TAGS = ToolFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)
_BARE = ToolFormat('{"name": "', '", "arguments": ', None, "}")


def format_of(render: Render) -> ToolFormat:
    plain = render([_QUESTION, {"role": "assistant", "content": "\u2603"}], tools=_TOOLS)
    if _NAMES[0] not in plain:
        raise InputError("This model's chat template has no place for tools. Leave them out.")
    one = _turn_with_calls(render, plain, 1)
    if _NAMES[0] not in one:
        return replace(_IN_TAGS if "<tool_call>" in plain else _BARE, is_rendered=False)
    opening, middle, closing = parts if len(parts := re.split(_CALL, one, flags=re.S)) == 3 else ("", "", "")
    if not opening.strip():
        raise InputError(
            "This model's chat template doesn't write a call as a mark, the name and then JSON, so its calls "
            "can't be read. Leave out the tools."
        )
    two = re.split(_CALL, _turn_with_calls(render, plain, 2), flags=re.S)
    return ToolFormat(opening.lstrip(), middle, two[2] if len(two) == 5 else None, closing.rstrip())


def _turn_with_calls(render: Render, plain: str, count: int) -> str:
    """Without what stands around a turn of plain text too. Empty if the template refuses so many."""
    calls = [
        {"id": "call00001", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for name in _NAMES[:count]
    ]
    try:
        text = render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], tools=_TOOLS)
    except InputError:
        return ""
    before, _, after = plain.rpartition("\u2603")
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(before, text, strict=False))
    return text[len(list(shared)) :].rstrip().removesuffix(after.strip())
