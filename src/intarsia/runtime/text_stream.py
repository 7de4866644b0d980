"""Tokens as text, while they come. It imports only the standard library, so an export can carry it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Decode: TypeAlias = Callable[[Sequence[int]], str]
# A character has at most 4 bytes, so more tokens than this in a row that end in none are no text.
_MOST_HELD = 16
_UNFINISHED = "\ufffd"


class TextStream:
    """Each token's text, from decoding only the last few. Part of a character waits for the rest.

    tokenizers' own stream takes only its own tokenizers, and can't be flushed.
    """

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        # How a token is written depends on the one before it, so the last that were given out stay.
        self._given, self._given_text, self._held = list[int](), "", list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._decode(self._given + self._held)
        if not text.endswith(_UNFINISHED):
            return self._give(text)
        if len(self._held) < _MOST_HELD:
            return ""
        # Tokens may straddle characters for long. Only the last character waits then.
        piece = text[len(self._given_text) : -1]
        self._given, self._held = self._held[-4:], []
        self._given_text = self._decode(self._given)[:-1]
        return piece

    def flush(self) -> str:
        return self._give(self._decode(self._given + self._held))

    def _give(self, text: str) -> str:
        held, self._held = self._held, []
        # A stray byte makes some decoders give up on the whole run of bytes before it.
        piece = text[len(self._given_text) :] if text.startswith(self._given_text) else self._decode(held)
        if piece:
            self._given, self._given_text = held, self._decode(held)
        elif not self._given:
            # A decoder drops the space that starts a text, but only that one.
            self._given = held if self._decode(held * 2) else []
        return piece


def unfinished_start(text: str, marks: Sequence[str]) -> int:
    """Where the text's end could be the beginning of a mark. Its length if it couldn't."""
    starts = range(max(len(text) - max(map(len, marks), default=0) + 1, 0), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))
