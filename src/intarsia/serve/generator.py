"""A causal language model. Each choice of each request is a sequence in the engine's running batch."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from intarsia.generate.adjustments import Penalties, Score, Scorer
from intarsia.generate.engine import MOST_SEQUENCES, Rule
from intarsia.generate.options import Options
from intarsia.generate.tool_format import Call, ToolFormat, format_of
from intarsia.runtime.text_stream import unfinished_start
from intarsia.serve.lanes import Job, Lane

if TYPE_CHECKING:
    from intarsia.generate.tool_use import Tools
    from intarsia.hf.chat import Chat

LANGUAGE_MODEL = "language model"
# Products are near their best speed with so many rows, and a stream's pause is some ten tokens' time.
_CHUNK_TOKENS = 128
_UNSTATED_LIMIT = 2**13


@dataclass(frozen=True)
class Ask:
    """One choice. With `alternatives`, its tokens are scored, each beside so many others."""

    prompt: Sequence[int]
    options: Options
    stops: Sequence[str] = ()
    alternatives: int | None = None
    bias: Mapping[int, float] = field(default_factory=dict)
    presence: float = 0
    frequency: float = 0
    tools: "Tools | None" = None


class Piece(NamedTuple):
    """What a choice has gained. Its last piece has the `ending`, and counts its tokens."""

    choice: int
    text: str
    scores: Sequence[Score] = ()
    calls: Sequence[Call] = ()
    ending: str | None = None
    new_tokens: int = 0
    reused_tokens: int = 0


class _Choice:
    def __init__(self, number: int, chat: "Chat", ask: Ask) -> None:
        self._number, self._chat, self._stops, self._held, self._scored = number, chat, ask.stops, "", 0
        self._scorer = None if ask.alternatives is None else Scorer(ask.alternatives)
        rules: list[Rule] = [self._scorer] if self._scorer else []
        if ask.bias or ask.presence or ask.frequency:
            rules.append(Penalties(ask.bias, ask.presence, ask.frequency))
        self._tool_use = None
        if ask.tools:
            from intarsia.generate.tool_use import ToolUse

            decode = functools.partial(chat.tokenizer.decode, clean_up_tokenization_spaces=False)
            self._tool_use = ToolUse(ask.tools, chat.vocabulary, decode, chat.stops)
            rules.append(self._tool_use)
        self.reply = chat.reply(ask.prompt, ask.options, rules)

    def read(self) -> Piece | None:
        reply = self.reply
        text, calls = reply.read(), list[Call]()
        if reply.error:
            raise reply.error
        if self._tool_use:
            text = self._tool_use.text(reply.tokens, bool(reply.ending))
        text, has_stopped = self._before_stop(text)
        scores = self._scorer.scores(reply.tokens, self._scored) if self._scorer else []
        scores, self._scored = [x for x in scores if x.token not in reply.request.stops], len(reply.tokens)
        if not (has_stopped or reply.ending):
            return Piece(self._number, text, scores) if text or scores else None
        ending = "stop" if has_stopped or reply.ending == "stop" else "length"
        reply.cancel()
        if self._tool_use and not has_stopped and (calls := self._tool_use.calls(reply.tokens)):
            ending = "tool_calls" if ending == "stop" else ending
        return Piece(self._number, text, scores, calls, ending, len(reply.tokens), reply.reused)

    def _before_stop(self, piece: str) -> tuple[str, bool]:
        """What may be the start of a stop is held back."""
        if not self._stops:
            return piece, False
        text = self._held + piece
        if found := re.search("|".join(map(re.escape, self._stops)), text):
            return text[: found.start()], True
        end = len(text) if self.reply.ending else unfinished_start(text, self._stops)
        self._held = text[end:]
        return text[:end], False


class Choices(Job):
    def __init__(self, asks: Sequence[Ask]) -> None:
        super().__init__()
        self.asks = asks
        self.open: list[_Choice] = []

    def drop(self) -> None:
        for choice in self.open:
            choice.reply.cancel()


class Generator(Lane[Choices]):
    """A place is a choice. `defaults` are the API's settings for sampling, unless the model has its own."""

    kind, width = LANGUAGE_MODEL, MOST_SEQUENCES

    def __init__(self, name: str, chat: "Chat") -> None:
        super().__init__(name)
        self.chat, self.limit = chat, int(chat.limit if chat.limit < math.inf else _UNSTATED_LIMIT)
        chat.engine.chunk_tokens = _CHUNK_TOKENS
        config = json.loads(chat.module._identity.generation_json)
        own = {key: config.get(key) for key in ("temperature", "top_k") if config.get("do_sample")}
        self.defaults = {"temperature": 1.0, "top_k": 0} | {key: x for key, x in own.items() if x is not None}
        self._names = {token: text.encode() for text, token in chat.added.items()}
        # The first step builds and maps what all the others use.
        list(chat.reply(chat.prompt_of_text("a")[-1:], Options(1)))

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        return format_of(self.chat.text_of_messages)

    def bytes_of(self, token: int) -> bytes:
        return self._names.get(token) or self.chat.vocabulary.bytes_of(token)

    def advance(self, jobs: list[Choices]) -> None:
        begun = sum(len(job.open) for job in jobs)
        for job in jobs:
            if not job.has_begun and begun < self.width:
                self._begin(job)
                begun += len(job.open)
        self.chat.engine.step()
        for job in jobs:
            if job.has_begun and not job.has_ended:
                self._read(job)

    def rest(self) -> None:
        self.chat.engine.step()

    def _begin(self, job: Choices) -> None:
        job.has_begun = True
        try:
            for number, ask in enumerate(job.asks):
                job.open.append(_Choice(number, self.chat, ask))
        except Exception as error:
            self.end(job, error)

    def _read(self, job: Choices) -> None:
        try:
            pieces = [piece for choice in job.open if (piece := choice.read())]
        except Exception as error:
            self.end(job, error)
            return
        job.open = [choice for choice in job.open if not choice.reply.ending]
        if pieces:
            self.post(job, pieces)
        if not job.open:
            self.end(job)
