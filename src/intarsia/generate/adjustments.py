"""The rules behind OpenAI's penalties, biases and log probabilities."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Penalties:
    """`presence` is taken once from each token that the answer has, and `frequency` for each time."""

    def __init__(self, bias: Mapping[int, float], presence: float, frequency: float) -> None:
        self._biased, self._bias = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        self._presence, self._frequency, self._counts = presence, frequency, Counter[int]()

    def __call__(self, new: Sequence[int], logits: np.ndarray) -> None:
        logits[self._biased] += self._bias
        if new:
            self._counts[new[-1]] += 1
            logits[list(self._counts)] -= self._presence + self._frequency * np.array(
                [*self._counts.values()]
            )


class Score(NamedTuple):
    """A token's log probability, and those of the `likeliest` in its place."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Scorer:
    """It only looks, and must come before any rule that changes the logits."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives, self._scores, self._seen = alternatives, list[Score](), 0
        self._row: np.ndarray | None = None

    def __call__(self, new: Sequence[int], logits: np.ndarray) -> None:
        self._settle(new)
        shifted = logits - logits.max()
        self._row, self._seen = shifted - np.log(np.exp(shifted).sum()), len(new)

    def scores(self, new: Sequence[int], start: int) -> list[Score]:
        """Of the new tokens from `start` on."""
        self._settle(new)
        return self._scores[start : len(new)]

    def _settle(self, new: Sequence[int]) -> None:
        """Which token a row gave is known only later."""
        if (row := self._row) is None or len(new) <= self._seen:
            return
        count, token = min(self._alternatives, len(row)), new[self._seen]
        top = np.argpartition(row, -count)[-count:].tolist() if count else []
        likeliest = sorted(((other, float(row[other])) for other in top), key=lambda pair: -pair[1])
        self._scores.append(Score(token, float(row[token]), likeliest))
        self._row = None
