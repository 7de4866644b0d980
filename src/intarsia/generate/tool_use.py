"""Holding an answer's calls of tools to their schemas, and telling them from its text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.generate.grammar import Constraint, Vocabulary
from intarsia.generate.tool_format import Call, ToolFormat
from intarsia.runtime.text_stream import Decode, TextStream, unfinished_start


@dataclass(frozen=True)
class Tools:
    """`schemas` are those of each tool's arguments. `added` has the tokens that no text spells."""

    format: ToolFormat
    schemas: Mapping[str, Any]
    is_required: bool
    is_parallel: bool
    added: Mapping[str, int]

    def grammar(self, written: str = "") -> str:
        return self.format.grammar(self.schemas, self.is_parallel, self.added, written)


class ToolUse:
    """The `Rule` of one sequence. Unless a call is required, the model is free until it begins one.

    `decode` keeps special tokens, since a call may start with one.
    """

    def __init__(self, tools: Tools, vocabulary: Vocabulary, decode: Decode, stops: Collection[int]) -> None:
        self._tools, self._vocabulary, self._stops = tools, vocabulary, stops
        self._stream, self._seen, self._text, self._given = TextStream(decode), 0, "", 0
        self._constraint: Constraint | None = None
        self._written, self._start = "", 0
        if tools.is_required:
            self._begin_calls("")

    def __call__(self, new: Sequence[int], logits: np.ndarray) -> None:
        self._follow(new)
        if self._constraint:
            self._constraint(new[self._start :], logits)

    def text(self, new: Sequence[int], has_ended: bool) -> str:
        """What has come since the last call, and is surely no part of a call."""
        self._follow(new)
        if has_ended and not self._constraint:
            self._text += self._stream.flush()
        end = len(self._text)
        if not (has_ended or self._constraint):
            end = unfinished_start(self._text, [self._tools.format.trigger])
        if self._constraint or not has_ended:
            end = max(len(self._text[:end].rstrip()), self._given)
        piece, self._given = self._text[self._given : end], end
        return piece

    def calls(self, new: Sequence[int]) -> list[Call]:
        if not self._constraint:
            return []
        names = {token: text for text, token in self._tools.added.items()}
        spelled = (
            names[x].encode() if x in names else self._vocabulary.bytes_of(x) for x in new[self._start :]
        )
        text = self._written + b"".join(spelled).decode(errors="ignore")
        return list(self._tools.format.calls_in(text, list(self._tools.schemas)))

    def _follow(self, new: Sequence[int]) -> None:
        form = self._tools.format
        while not self._constraint and self._seen < len(new):
            token, self._seen = new[self._seen], self._seen + 1
            self._text += "" if token in self._stops else self._stream.add(token)
            before, trigger, after = self._text.partition(form.trigger)
            if trigger and (form.may_follow_text or not before.strip()):
                self._text = before
                # The token may have gone on in a way of its own.
                self._begin_calls(trigger + after if form.opening.startswith(trigger + after) else trigger)

    def _begin_calls(self, written: str) -> None:
        self._written, self._start = written, self._seen
        self._constraint = Constraint(self._tools.grammar(written), self._vocabulary, self._stops)
