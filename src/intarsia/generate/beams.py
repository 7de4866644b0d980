"""Beam search, with the results of transformers'."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from intarsia.errors import InputError
from intarsia.generate.decoder import Context, Decoder, Run
from intarsia.generate.engine import Request
from intarsia.native import toolchain
from intarsia.native.host_target import host_target

_TOKENS_AT_ONCE = 512


@dataclass(frozen=True)
class Beams:
    """An ended text scores its log-probability over its length to the power of `length_penalty`.

    Once `width` texts have ended, the search stops if no other could beat the worst of them by ending now.
    With `early_stopping` it stops at once, and with "never" only if none could at any length.
    """

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


class Hypothesis(NamedTuple):
    score: float
    new: list[int]


def search(
    decoder: Decoder, requests: Sequence[Request], beams: Beams, on_step: Callable[[], object] = lambda: None
) -> list[list[Hypothesis]]:
    """Each request's texts, from the best down. Its rules get log-probabilities, and it never samples."""
    searches = [_Search(decoder, request, beams) for request in requests]
    while running := [each for each in searches if each.running]:
        rows = decoder.step([run for each in running for run in each.runs()])
        on_step()
        log_softmax(rows)
        for each in running:
            own, rows = rows[: len(each.running)], rows[len(each.running) :]
            each.advance(own)
    return [each.ended for each in searches]


class _Search:
    def __init__(self, decoder: Decoder, request: Request, beams: Beams) -> None:
        self._decoder, self._request, self._beams = decoder, request, beams
        self.running, self.ended = [Hypothesis(0, [])], list[Hypothesis]()
        self._contexts = [Context(source=request.source)]

    def runs(self) -> Iterator[Run]:
        """All but the last chunk of a prompt is read here."""
        prompt = self._request.prompt
        for context, (_, new) in zip(self._contexts, self.running, strict=True):
            if context.is_long != self._decoder.is_long(len(prompt) + len(new)):
                context.length, context.is_long = 0, True
            unread = new[-1:] if context.length else [*prompt, *new]
            while len(unread) > _TOKENS_AT_ONCE:
                self._decoder.step([Run(context, unread[:_TOKENS_AT_ONCE], 0)])
                del unread[:_TOKENS_AT_ONCE]
            yield Run(context, unread)

    def advance(self, rows: np.ndarray) -> None:
        request, width, length = self._request, self._beams.width, len(self.running[0].new) + 1
        for row, (_, new) in zip(rows, self.running, strict=True):
            for rule in request.rules:
                rule(new, row)
        # Enough that the beams stay full if each of them meets every stop.
        best = _best(rows, [each.score for each in self.running], (1 + len(request.stops)) * width)
        running, parents = list[Hypothesis](), list[int]()
        for rank, (score, place) in enumerate(best):
            parent, token = divmod(place, rows.shape[1])
            if token in request.stops or length >= request.most_tokens:
                if rank < width:
                    self._end(score, [*self.running[parent].new, token])
            elif len(running) < width:
                running.append(Hypothesis(score, [*self.running[parent].new, token]))
                parents.append(parent)
        if not (running or self.ended):
            raise InputError("No token can be chosen: the model's logits hold NaN, or all are ruled out.")
        if not (running and self._may_improve(running[0].score, length)):
            running, parents = [], []
        self.running, contexts = running, [self._contexts[parent] for parent in parents]
        self._contexts = [
            self._decoder.fork(context, context.length) if context in contexts[:number] else context
            for number, context in enumerate(contexts)
        ]

    def _end(self, score: float, new: list[int]) -> None:
        self.ended.append(Hypothesis(score / len(new) ** self._beams.length_penalty, new))
        self.ended.sort(key=lambda each: -each.score)
        del self.ended[self._beams.width :]

    def _may_improve(self, score: float, length: int) -> bool:
        beams = self._beams
        if len(self.ended) < beams.width:
            return True
        if beams.early_stopping == "never" and beams.length_penalty > 0:
            length = self._request.most_tokens
        return (
            beams.early_stopping is not True and score / length**beams.length_penalty > self.ended[-1].score
        )


def log_softmax(logits: np.ndarray) -> None:
    """In place, along the last axis."""
    _library().log_softmax_rows(_address(logits), logits.size // logits.shape[-1], logits.shape[-1])


def _best(rows: np.ndarray, scores: Sequence[float], most: int) -> Iterator[tuple[float, int]]:
    sums, places = (ctypes.c_float * most)(), (ctypes.c_int64 * most)()
    added = (ctypes.c_float * len(rows))(*scores)
    found = _library().best_continuations(_address(rows), *rows.shape, added, most, sums, places)
    return zip(sums[:found], places[:found], strict=True)


def _address(rows: np.ndarray) -> int:
    assert rows.dtype == np.float32
    assert rows.flags.c_contiguous
    return rows.ctypes.data


@functools.cache
def _library() -> ctypes.CDLL:
    library, pointer, number = toolchain.generation_library(host_target()), ctypes.c_void_p, ctypes.c_int64
    library.log_softmax_rows.argtypes = (pointer, number, number)
    library.best_continuations.argtypes = (pointer, number, number, pointer, number, pointer, pointer)
    library.best_continuations.restype = number
    return library
