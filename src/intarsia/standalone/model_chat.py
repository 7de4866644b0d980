"""The text half of an exported model that generates: its chat template, and its answer as it comes.

`model.py` loads this file for a prompt that is not ids. It needs tokenizers, and for a template jinja2.
"""

import datetime
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from intarsia.runtime.text_stream import TextStream


class Chat:
    """`settings` are those of `text.json`. What an export lacks has a `refusal` there."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        import tokenizers

        self._settings, self._splits_special = settings["chat"], settings["tokenizer"]["split_special_tokens"]
        # A prompt that is too long is an error, and is never cut.
        stored = json.loads((folder / "tokenizer.json").read_bytes()) | {"truncation": None}
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
        self._is_compiled = hasattr(backend, "compile")
        self._tokenizer = backend.compile() if self._is_compiled else backend
        if not self._is_compiled:
            backend.encode_special_tokens = self._splits_special

    def ids_of(self, prompt: str | Sequence[Mapping[str, Any]], raw: bool) -> list[int]:
        """With a template, a text is a user's message, unless it is `raw`."""
        is_plain = isinstance(prompt, str) and (raw or not self._settings["has_template"])
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = str(prompt) if is_plain else self._rendered(messages)
        # Raises a ValueError for a lone surrogate, which the tokenizer would call a wrong type.
        text.encode()
        options = {"encode_special_tokens": self._splits_special} if self._is_compiled else {}
        return [int(x) for x in self._tokenizer.encode(text, add_special_tokens=is_plain, **options).ids]

    def pieces_of(self, tokens: Iterable[int]) -> Iterator[str]:
        stream = TextStream(lambda ids: self._tokenizer.decode(ids, skip_special_tokens=True))
        yield from filter(None, map(stream.add, tokens))
        yield from filter(None, [stream.flush()])

    def _rendered(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        if self._settings["template"] is None:
            raise ValueError(
                f"This export can't take messages, because {self._settings['refusal']}. "
                "Give one text with raw=True, or ids."
            )
        for number, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(
                    f"Message {number} is {message!r:.60}, and must be a dict with a role and content."
                )
        template, usual = self._template, {"add_generation_prompt": True, "tools": None, "documents": None}
        given = usual | self._settings["special_tokens"] | variables
        try:
            return str(template.render(messages=messages, **given))
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"The model's chat template refuses these messages: {error}") from error

    @functools.cached_property
    def _template(self) -> Any:
        """With what transformers gives a template to use."""
        try:
            from jinja2 import TemplateError, ext, sandbox
        except ImportError as error:
            raise ImportError(
                "The chat template needs the package jinja2. Run: pip install jinja2"
            ) from error

        class Generation(ext.Extension):
            """The tag marks a part for training."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        def refuse(message: str) -> None:
            raise ValueError(message)

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        functions = {
            "raise_exception": refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        try:
            return environment.from_string(self._settings["template"], functions)
        except TemplateError as error:
            raise ValueError(f"The model's chat template can't be read: {error}") from error
