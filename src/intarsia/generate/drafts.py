"""Guesses at a sequence's next tokens, which one step then checks together.

The model picks each token as it would without them, and a guess counts only while it equals that pick. So a
draft changes how many steps a text takes, and never the text.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from intarsia.generate.decoder import Context, Decoder, Run

# One more token makes a step up to a fifth longer, so a guess must be likelier than this.
_LEAST_CHANCE = 0.3
_MEMORY = 0.9


class Drafter(ABC):
    """For one sequence, whose tokens only ever grow."""

    @abstractmethod
    def draft(self, tokens: Sequence[int], most: int) -> list[int]: ...


class _Chance:
    """How often recent guesses were right."""

    def __init__(self, prior: float) -> None:
        self._right, self._all = 2 * prior, 2.0

    def __float__(self) -> float:
        return self._right / self._all

    def record(self, was_right: bool) -> None:
        self._right, self._all = _MEMORY * self._right + was_right, _MEMORY * self._all + 1


class Ngrams(Drafter):
    """What followed the last tokens where they stood before. Guesses are scored even if they are not used."""

    def __init__(self) -> None:
        # As a string of one character a token, which Python searches at the speed of C.
        self._text = ""
        self._chances = {6: _Chance(0.8), 4: _Chance(0.5), 3: _Chance(0.25), 2: _Chance(0.15)}
        self._guesses: list[tuple[int, _Chance]] = []

    def draft(self, tokens: Sequence[int], most: int) -> list[int]:
        added = tokens[len(self._text) :]
        for token, (guess, chance) in zip(added, self._guesses, strict=False):
            chance.record(token == guess)
            if token != guess:
                break
        text = self._text = self._text + "".join(map(chr, added))
        self._guesses, matched, end = [], 0, 0
        for length in reversed(self._chances):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            matched, end = length, start + length
        drafted, likelihood = list[int](), 1.0
        while matched and likelihood >= _LEAST_CHANCE and len(drafted) <= most:
            # A copy that reaches the end of the text goes on with itself.
            guess = tokens[end + len(drafted) % (len(tokens) - end)]
            chance = next(each for length, each in self._chances.items() if length <= matched + len(drafted))
            self._guesses.append((guess, chance))
            drafted.append(guess)
            likelihood *= float(chance)
        return drafted[:-1]


class SmallerModel(Drafter):
    """Its greedy continuation, for as many tokens as have lately been worth their `cost`.

    That is the time of one of its steps, as a share of the larger model's.
    """

    def __init__(self, decoder: Decoder, cost: float) -> None:
        self._decoder, self._least_chance = decoder, _LEAST_CHANCE + cost
        self._context, self._chance = Context(), _Chance(0.8)
        self._confirmed, self._guesses = 0, list[int]()

    def draft(self, tokens: Sequence[int], most: int) -> list[int]:
        decoder, context, right = self._decoder, self._context, 0
        for token, guess in zip(tokens[self._confirmed :], self._guesses, strict=False):
            self._chance.record(token == guess)
            if token != guess:
                break
            right += 1
        context.length = min(context.length, self._confirmed + right, len(tokens) - 1)
        self._confirmed, self._guesses = len(tokens), []
        if decoder.is_long(len(tokens)) != context.is_long:
            context = self._context = Context(is_long=decoder.is_long(len(tokens)))
        new = tokens[context.length :]
        if max(new) >= decoder.vocabulary:
            return []
        for count in range(1, min(most, (decoder.most_tokens or len(tokens) + most) - len(tokens)) + 1):
            if count > 1 and float(self._chance) ** count < self._least_chance:
                break
            new = [int(decoder.step([Run(context, new)]).argmax())]
            self._guesses += new
        return list(self._guesses)
