"""A causal language model's answers to the prompts of `run`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from intarsia import files
from intarsia.api.answering import Answerer, Task
from intarsia.api.loader import load
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.predictions import Prediction
from intarsia.errors import InputError, warn_of_fallback
from intarsia.generate.engine import Request
from intarsia.generate.options import Options
from intarsia.generate.replies import Reading, Reply
from intarsia.hf.base_processor import BaseProcessor, check_has_tokens
from intarsia.hf.chat import Chat
from intarsia.hf.plain_tokenizer import processor_for_chat
from intarsia.hf.readout import read_out
from intarsia.inputs.items import Item
from intarsia.runtime.plan import STEP

# More sequences in a step gain little, and each holds its cache.
_MOST_AT_ONCE = 32


def open_chat(runner: ModuleRunner, draft: Path | None) -> Chat:
    chat = Chat(runner.module, processor_for_chat(runner.module._identity.processor_files))
    if draft:
        chat.draft_with(load(draft), str(draft))
    return chat


class Continuations(Answerer):
    """A model with a chat template gets each prompt as a user's message, unless it is to be `raw`.

    Unless `only_text` is wanted, a result also tells of the logits for the prompt as it was given.
    """

    def __init__(
        self, runner: ModuleRunner, options: Options, draft: Path | None, raw: bool, only_text: bool
    ) -> None:
        self._runner, self._options, self._raw, self._only_text = runner, options, raw, only_text
        if draft:
            # One that doesn't suit is the command's fault, and not each prompt's.
            self._chat = open_chat(runner, draft)
        self.width = _MOST_AT_ONCE if STEP in runner.module._entry_points else 1

    @functools.cached_property
    def _chat(self) -> Chat:
        return open_chat(self._runner, None)

    def takes(self, item: Item) -> bool:
        return item.modality == "text"

    def start(self, item: Item) -> Task:
        chat, text = self._chat, item.content
        if not isinstance(text, str):
            raise InputError(f"{item.name} is a pair, and a prompt is one text. Give --column once.")
        if fault := files.fault_in_text(text):
            raise InputError(f"{item.name}: {fault}.")
        prompt = plain = chat.prompt_of_text(text)
        if chat.has_template and not self._raw:
            prompt = chat.prompt_of_messages([{"role": "user", "content": text}])
        check_has_tokens(item, np.array(prompt))
        return _Continuation(item, chat, self._options, prompt, [] if self._only_text else plain)


class _Continuation(Task):
    def __init__(self, item: Item, chat: Chat, options: Options, prompt: list[int], plain: list[int]) -> None:
        self._item, self._options, self._next = item, options, _NextTokens(chat.processor)
        self._shapes = {"logits": (1, len(plain), chat.engine.decoder.vocabulary)}
        self._replies = [chat.reply(prompt, options, [self._next] if prompt == plain else [])]
        if plain and prompt != plain and len(plain) <= chat.limit:
            request = Request(plain, 1, rules=[self._next], drafter=None)
            self._replies.append(Reply(chat.engine, request, Reading(lambda tokens: "")))

    @property
    def has_ended(self) -> bool:
        return all(reply.ending for reply in self._replies)

    def wait(self) -> None:
        next(reply for reply in self._replies if not reply.ending).wait()

    def read(self) -> str:
        return "".join(reply.read() for reply in self._replies)

    def result(self) -> Prediction:
        text, reply = "".join(reply.text() for reply in self._replies), self._replies[0]
        count = len(reply.tokens)
        if reply.ending == "length" and count < self._options.most_tokens:
            warn_of_fallback(f"The answer stops after {count} tokens, at the model's limit.")
        reading = {"text": text, "new_tokens": count} | self._next.reading
        return Prediction(self._item, {}, reading, False, self._shapes)

    def cancel(self) -> None:
        for reply in self._replies:
            reply.cancel()


class _NextTokens:
    """A rule that only looks at the first logits."""

    def __init__(self, processor: BaseProcessor) -> None:
        self._processor, self.reading = processor, dict[str, Any]()

    def __call__(self, new: Sequence[int], logits: np.ndarray) -> None:
        if not new:
            self.reading = read_out(self._processor, None, {}, {"logits": logits[None, None]})
