"""The contexts of finished sequences, kept for prompts that start alike."""

from collections.abc import Iterable, Sequence

import numpy as np

from intarsia.generate.decoder import Context, Decoder

# The newest is kept whatever its size, since a conversation goes on from it.
_KEPT_BYTES, _MOST_KEPT = 2**26, 64


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


class Prefixes:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kept: list[tuple[np.ndarray, Context]] = []

    def keep(self, tokens: Sequence[int], context: Context) -> None:
        held = np.array(tokens[: context.length])
        others = [
            (older, each)
            for older, each in self._kept
            if each.is_long != context.is_long or shared_length(older, held) < len(older)
        ]
        self._kept = [*others[-_MOST_KEPT:], (held, context)]
        while len(self._kept) > 1 and self._decoder.memory_bytes([c for _, c in self._kept]) > _KEPT_BYTES:
            self.drop_oldest()

    def drop_oldest(self) -> bool:
        had_one = bool(self._kept)
        del self._kept[:1]
        return had_one

    def longest(
        self, tokens: np.ndarray, like: Context, running: Iterable[tuple[np.ndarray, Context]]
    ) -> tuple[int, Context]:
        """Of the kept and the `running`, the context that holds the most of these tokens, and how many."""
        found = (
            (min(shared_length(held, tokens), context.length), context)
            for held, context in (*self._kept, *running)
            if (context.is_long, context.source) == (like.is_long, like.source)
        )
        return max(found, key=lambda pair: pair[0], default=(0, like))
