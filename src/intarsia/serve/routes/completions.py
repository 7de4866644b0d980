"""OpenAI's completions and chat completions, whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web

from intarsia.http.exchange import END_OF_STREAM, Exchange, event, json_response
from intarsia.http.refusals import invalid
from intarsia.serve.catalog import Catalog
from intarsia.serve.generator import LANGUAGE_MODEL, Ask, Choices, Generator, Piece
from intarsia.serve.routes import asks
from intarsia.serve.routes.fields import parse, texts_or_ids

# JSON has no infinity, and OpenAI writes this for a token that can't come.
_LEAST_LOGPROB = -9999.0


async def chat(catalog: Catalog, exchange: Exchange) -> web.Response | None:
    request = parse(asks.ChatCompletion, body := await exchange.json())
    generator: Generator = catalog.lane(exchange, request.model, LANGUAGE_MODEL)
    with generator.admitting(request.n):
        asked = await generator.aside(asks.asks_of_chat, generator, request, body)
        return await _ChatAnswer(generator, request, asked).send(exchange)


async def complete(catalog: Catalog, exchange: Exchange) -> web.Response | None:
    request = parse(asks.Completion, await exchange.json())
    generator: Generator = catalog.lane(exchange, request.model, LANGUAGE_MODEL)
    prompts = texts_or_ids("prompt", request.prompt)
    catalog.check_batch("prompt", len(prompts))
    if (count := len(prompts) * request.n) > asks.MOST_CHOICES:
        message = f"The prompts have {count:,} choices in all, and the limit is {asks.MOST_CHOICES}."
        raise invalid("prompt", message, "batch_too_large")
    with generator.admitting(count):
        asked = await generator.aside(asks.asks_of_completion, generator, request, prompts)
        decode = generator.chat.tokenizer.decode
        texts = await generator.aside(lambda: [x if isinstance(x, str) else decode(x) for x in prompts])
        return await _TextAnswer(generator, request, asked, texts).send(exchange)


class _Answer(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    opens_empty = False

    def __init__(self, generator: Generator, request: asks.Sampled, asked: Sequence[Ask]) -> None:
        self._generator, self._request, self._asked = generator, request, asked
        self._is_scored, self._begun = asked[0].alternatives is not None, set[int]()
        identity = f"{self.id_prefix}-{secrets.token_hex(12)}"
        kind = self.chunk_kind if request.stream else self.whole_kind
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": generator.name}

    @abstractmethod
    def choice(self, piece: Piece, is_first: bool) -> dict[str, Any]:
        """A whole choice is one piece."""

    async def send(self, exchange: Exchange) -> web.Response | None:
        request, pieces = self._request, [list[Piece]() for _ in self._asked]
        counts = bool(request.stream_options and request.stream_options.include_usage)
        head = self._head | ({"usage": None} if counts else {})
        with self._generator.results_of(Choices(self._asked)) as results:
            async for gained in results:
                for piece in gained:
                    if piece.ending or not request.stream:
                        pieces[piece.choice].append(piece)
                if request.stream:
                    await exchange.write(
                        b"".join(event(head | {"choices": [x]}) for x in self._deltas(gained))
                    )
        wholes = list(map(_joined, pieces))
        # The choices of one prompt share its tokens.
        read = sum(len(ask.prompt) for ask in self._asked[:: request.n])
        exchange.tokens = read, (written := sum(whole.new_tokens for whole in wholes))
        usage: dict[str, Any] = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        usage["prompt_tokens_details"] = {"cached_tokens": sum(x.reused_tokens for x in wholes[:: request.n])}
        if not request.stream:
            made = map(self._next, wholes)
            choices = await self._generator.aside(list, made) if self._is_scored else list(made)
            return json_response(head | {"choices": choices, "usage": usage})
        await exchange.write(
            (event(head | {"choices": [], "usage": usage}) if counts else b"") + END_OF_STREAM
        )
        return None

    def _deltas(self, pieces: Sequence[Piece]) -> Iterator[dict[str, Any]]:
        for piece in pieces:
            # The official client counts the scores of a later choice's first chunk twice.
            if self.opens_empty and piece.choice not in self._begun:
                yield self._next(Piece(piece.choice, ""))
            yield self._next(piece)

    def _next(self, piece: Piece) -> dict[str, Any]:
        is_first = piece.choice not in self._begun
        self._begun.add(piece.choice)
        return {"index": piece.choice, **self.choice(piece, is_first), "finish_reason": piece.ending}

    def _spelled(self, token: int) -> str:
        """Part of a character shows as its bytes."""
        return self._generator.bytes_of(token).decode(errors="backslashreplace")


class _ChatAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opens_empty = True

    def choice(self, piece: Piece, is_first: bool) -> dict[str, Any]:
        streams, logprobs = self._request.stream, None
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        if piece.text or is_first:
            message["content"] = piece.text or (None if piece.calls else "")
        for index, call in enumerate(piece.calls):
            # Mistral's templates take only nine letters or digits.
            named = {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(named | ({"index": index} if streams else {}))
        if self._is_scored:
            content = [
                self._scored(token, logprob) | {"top_logprobs": [self._scored(*other) for other in likeliest]}
                for token, logprob, likeliest in piece.scores
            ]
            logprobs = {"content": content, "refusal": None}
        return {"delta" if streams else "message": message, "logprobs": logprobs}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = list(self._generator.bytes_of(token))
        return {"token": self._spelled(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": spelled}


class _TextAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, generator: Generator, request: asks.Completion, asked: Sequence[Ask], prompts: Sequence[str]
    ) -> None:
        super().__init__(generator, request, asked)
        self._echoes, self._prompts = request.echo, [text for text in prompts for _ in range(request.n)]
        self._offsets = list(map(len, self._prompts))

    def choice(self, piece: Piece, is_first: bool) -> dict[str, Any]:
        text = (self._prompts[piece.choice] if self._echoes and is_first else "") + piece.text
        if not self._is_scored:
            return {"text": text, "logprobs": None}
        logprobs: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for token, logprob, likeliest in piece.scores:
            logprobs["tokens"].append(self._spelled(token))
            logprobs["token_logprobs"].append(max(logprob, _LEAST_LOGPROB))
            others = [*likeliest, (token, logprob)]
            logprobs["top_logprobs"].append({self._spelled(x): max(y, _LEAST_LOGPROB) for x, y in others})
            logprobs["text_offset"].append(self._offsets[piece.choice])
            # A character counts at its first byte.
            self._offsets[piece.choice] += sum(
                byte & 0xC0 != 0x80 for byte in self._generator.bytes_of(token)
            )
        return {"text": text, "logprobs": logprobs}


def _joined(pieces: Sequence[Piece]) -> Piece:
    scores = [score for piece in pieces for score in piece.scores]
    return pieces[-1]._replace(text="".join(piece.text for piece in pieces), scores=scores)
