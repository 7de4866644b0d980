"""The scheduler. Each step takes a token of every sequence that is answering, and a chunk of the prompts."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from intarsia.errors import IndexRangeError, InputError, IntarsiaError
from intarsia.generate.decoder import Context, Decoder, Run
from intarsia.generate.drafts import Drafter, Ngrams
from intarsia.generate.prefixes import Prefixes, shared_length
from intarsia.generate.sampling import Sampler, Sampling

# A longer step gains no speed, and makes the sequences that are answering wait.
_STEP_TOKENS, MOST_SEQUENCES = 512, 64
# Drafts fill a step only while it still waits on memory.
_CHEAP_TOKENS = 12
# Copying a page pays from this many tokens on, and waiting for another sequence to read them from that many.
_LEAST_REUSED, _LEAST_AWAITED = 16, 64

Rule: TypeAlias = Callable[[Sequence[int], np.ndarray], None]
"""Changes the logits in place, given the new tokens so far. It is called once before each token, in order."""


@dataclass(frozen=True)
class Request:
    """`source` is what `encode` gave. `noise` gives the draws to sample a new token with, by its number.

    Its answer pauses once it is `most_ahead` tokens past those that anyone has waited for.
    """

    prompt: Sequence[int]
    most_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stops: Collection[int] = ()
    rules: Sequence[Rule] = ()
    source: Context | None = None
    drafter: Callable[[], Drafter] | None = Ngrams
    noise: Callable[[int], np.ndarray] | None = None
    most_ahead: float = math.inf


class Answer:
    """A request's `new` tokens so far, with any stop. Its prompt `reused` so many from the cache."""

    def __init__(self, request: Request, decoder: Decoder) -> None:
        self.request, self.new, self.reused, self.awaited = request, list[int](), 0, 0
        self.ending: Literal["", "stop", "length", "cancelled", "error"] = ""
        self.error: Exception | None = None
        self.is_new = True
        self.tokens, self.prompt = list(request.prompt), np.array(request.prompt)
        self.context = Context(source=request.source, is_long=decoder.is_long(len(self.tokens)))
        self.sampler = Sampler(request.sampling, decoder.vocabulary)
        self.drafter = request.drafter() if request.drafter and decoder.is_paged else None
        self.end = len(self.tokens) + request.most_tokens
        if decoder.most_tokens:
            # The last token is never read, and so needs no place.
            self.end = min(self.end, decoder.most_tokens + 1)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.context.length

    @property
    def is_paused(self) -> bool:
        return len(self.new) >= self.awaited + self.request.most_ahead

    def pick(self, logits: np.ndarray) -> int:
        request = self.request
        for rule in request.rules:
            rule(self.new, logits)
        token = self.sampler.pick(
            logits, self.tokens, request.noise(len(self.new)) if request.noise else None
        )
        self.tokens.append(token)
        self.new.append(token)
        if token in request.stops or len(self.tokens) >= self.end:
            self.ending = "stop" if token in request.stops else "length"
        return token

    def fail(self, error: Exception) -> None:
        self.error, self.ending = error, "error"


class Engine:
    """It has no thread. Whichever caller waits for a token runs the next step, for all of them.

    While any sequence is answering, a step reads at most `chunk_tokens` of the prompts.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.steps, self.chunk_tokens = decoder, 0, _STEP_TOKENS
        self._answers: list[Answer] = []
        self._prefixes = Prefixes(decoder)
        self._stepping = threading.Lock()

    def submit(self, request: Request) -> Answer:
        """Setting the answer's `ending` cancels it."""
        decoder, prompt = self.decoder, request.prompt
        if not len(prompt) or request.most_tokens < 1:
            raise InputError("A request needs a prompt of at least one token, and room for a new one.")
        if decoder.most_tokens and len(prompt) > decoder.most_tokens:
            raise InputError(
                f"The prompt has {len(prompt):,} tokens, and the model takes {decoder.most_tokens:,}. "
                "Shorten it."
            )
        # Checked here, since it would fail the step of all the others.
        if not 0 <= min(prompt) <= max(prompt) < decoder.vocabulary:
            raise IndexRangeError(f"index out of range: the model has {decoder.vocabulary:,} tokens")
        answer = Answer(request, decoder)
        self._answers.append(answer)
        return answer

    def wait(self, answer: Answer, count: int) -> bool:
        """Until it has so many new tokens or has ended. Returns whether it has them."""
        answer.awaited = max(answer.awaited, count)
        while len(answer.new) < count and not answer.ending:
            with self._stepping:
                if len(answer.new) < count and not answer.ending:
                    self._step()
        if answer.error and len(answer.new) < count:
            raise answer.error
        return len(answer.new) >= count

    def step(self) -> None:
        """For a caller that follows all the answers. It also frees those that were cancelled."""
        with self._stepping:
            self._step()

    def stream(self, request: Request) -> Iterator[int]:
        answer, count = self.submit(request), 0
        try:
            while self.wait(answer, count := count + 1):
                yield answer.new[count - 1]
        finally:
            answer.ending = answer.ending or "cancelled"

    def complete(self, requests: Sequence[Request]) -> list[Answer]:
        answers: list[Answer] = []
        try:
            answers.extend(map(self.submit, requests))
            for answer in answers:
                self.wait(answer, answer.request.most_tokens)
        finally:
            for answer in answers:
                answer.ending = answer.ending or "cancelled"
        return answers

    def _step(self) -> None:
        self._retire()
        scheduled = self._schedule()
        try:
            logits = self.decoder.step([run for _, run in scheduled]) if scheduled else np.empty(0)
        except IntarsiaError as error:
            for answer, _ in scheduled:
                answer.fail(error)
            return
        self.steps += 1
        try:
            for answer, run in scheduled:
                rows, logits = logits[: run.wanted], logits[run.wanted :]
                self._accept(answer, run, rows)
        finally:
            # That forgets the guesses that were wrong, and after an interrupt what was never picked from.
            for answer, _ in scheduled:
                answer.context.length = min(answer.context.length, len(answer.tokens) - 1)
        self._retire()

    def _accept(self, answer: Answer, run: Run, rows: np.ndarray) -> None:
        guesses = [*run.tokens[len(run.tokens) - run.wanted + 1 :], None]
        try:
            for row, guess in zip(rows, guesses, strict=False):
                if answer.ending or answer.pick(row) != guess:
                    break
        except Exception as error:
            answer.fail(error)

    def _retire(self) -> None:
        for answer in [answer for answer in self._answers if answer.ending]:
            self._answers.remove(answer)
            context, answer.context, answer.drafter = answer.context, Context(), None
            if self.decoder.is_paged and not context.source and context.length >= _LEAST_REUSED:
                self._prefixes.keep(answer.tokens, replace(context, memory=list(context.memory)))
            # The traceback of any answer's error may still hold the context.
            context.memory.clear()

    def _schedule(self) -> list[tuple[Answer, Run]]:
        """If the cache is short of room, kept prefixes go first, and then the newest sequences start over."""
        answers = [answer for answer in self._answers if not answer.is_paused][:MOST_SEQUENCES]
        while True:
            scheduled = self._runs_for(answers)
            while not (fits := self.decoder.has_room_for([run for _, run in scheduled])):
                if not self._prefixes.drop_oldest():
                    break
            if fits or len(answers) <= 1:
                return scheduled
            context = answers.pop().context
            context.length, context.memory = 0, []

    def _runs_for(self, answers: Sequence[Answer]) -> list[tuple[Answer, Run]]:
        decoder, scheduled = self.decoder, []
        for answer in answers:
            if decoder.is_long(len(answer.tokens)) != answer.context.is_long:
                answer.context = Context(source=answer.context.source, is_long=True)
            # What the cache has of a prompt doesn't count as its length.
            if answer.is_new:
                answer.is_new = False
                self._starts(answer, answers)
        prompts = [answer for answer in answers if answer.unread > 1]
        room = _STEP_TOKENS if decoder.is_paged else sum(answer.unread for answer in answers)
        if decoder.is_paged and (answering := len(answers) - len(prompts)):
            room = min(room, answering + self.chunk_tokens)
        # Short prompts go first. The oldest keeps a share, so that they can't hold it up for ever.
        kept = min(prompts[0].unread, self.chunk_tokens // 4) if prompts and decoder.is_paged else 0
        guesses = _CHEAP_TOKENS - sum(answer.unread for answer in answers)
        for answer in sorted(answers, key=lambda answer: answer.unread):
            if prompts and answer is prompts[0]:
                kept = 0
            if room <= kept or (not answer.context.length and not self._starts(answer, answers)):
                continue
            tokens = answer.tokens[answer.context.length :][: room - kept]
            wanted = int(len(tokens) == answer.unread)
            if answer.new and wanted and guesses > 0:
                drafted = self._draft(answer, guesses)
                tokens, wanted, guesses = tokens + drafted, 1 + len(drafted), guesses - len(drafted)
            scheduled.append((answer, Run(answer.context, tokens, wanted)))
            room -= len(tokens)
        return scheduled

    def _draft(self, answer: Answer, most: int) -> list[int]:
        length, switch = len(answer.tokens), self.decoder.rope_switch or 0
        most = min(most, answer.end - length - 1, switch - length if length <= switch else most)
        try:
            drafted = answer.drafter.draft(answer.tokens, most) if answer.drafter and most > 0 else []
        except IntarsiaError as error:
            answer.fail(error)
            return []
        return drafted if all(token < self.decoder.vocabulary for token in drafted) else []

    def _starts(self, answer: Answer, answers: Sequence[Answer]) -> bool:
        """From the longest prefix in the cache, unless an earlier sequence is about to add a longer one."""
        if not self.decoder.is_paged or answer.context.source:
            return True
        running, start = [(other.prompt, other.context) for other in answers], answer.prompt[:-1]
        length, holder = self._prefixes.longest(start, answer.context, running)
        for earlier in answers[: answers.index(answer)]:
            is_alike = earlier.context.is_long == answer.context.is_long
            if is_alike and shared_length(earlier.prompt, start) >= length + _LEAST_AWAITED:
                return False
        if length >= _LEAST_REUSED and self.decoder.has_room_for([Run(answer.context, ())]):
            answer.context, answer.reused = self.decoder.fork(holder, length), length
        return True
