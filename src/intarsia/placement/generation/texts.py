"""The texts that a step is rounded with and judged on: the samples, continued by the model itself."""

import copy
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from intarsia.errors import CaptureError
from intarsia.generate.decoder import Context, Run
from intarsia.generate.engine import Engine, Request
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.rules import ruling_out
from intarsia.generate.sampling import Sampling
from intarsia.graph.capture import Capture
from intarsia.graph.copies import widen
from intarsia.graph.reference import Reference
from intarsia.graph.residence import release
from intarsia.graph.scratch import Scratch
from intarsia.hardware.memory import trim
from intarsia.placement.conventions import TextModel
from intarsia.placement.verification.evidence import spread

# The last tokens of a text run one at a time. The first are judged apart, since a short prompt is only those.
_DECODED, _OPENING = 2, 20
_REPEATS, _MOST_SAMPLES, _LONGEST_SAMPLE = 40, 24, 128
_ROWS_AT_ONCE, _SOURCES_AT_ONCE, _MOST_RECORDINGS = 8, 16, 12


@dataclass(frozen=True, eq=False)
class Text:
    ids: list[int]
    source: Tensor | None = None

    @property
    def is_recorded(self) -> bool:
        """Whether its source is a sound or a picture."""
        return self.source is not None and self.source.is_floating_point()

    @property
    def inputs(self) -> list[Tensor]:
        """For the graph over a whole text."""
        ids, positions = torch.tensor([self.ids], device="cpu"), torch.arange(len(self.ids), device="cpu")
        return [ids, positions[None], *([] if self.source is None else [self.source])]


@dataclass(frozen=True)
class Quality:
    """The worst relative error of the logits, and their mean KL divergence in nats a token."""

    error: float
    kl: float
    top1_agreement: float


def sample_texts(whole: Capture, model: TextModel) -> list[Text]:
    """Each row of the samples, without its padding."""
    texts, name = [], model.source or "input_ids"
    for sample in whole.samples:
        call = whole.entry.signature.unflatten(sample)
        if name not in call:
            raise CaptureError(f"its samples have no {name} to start from")
        given, mask = call[name], call.get("attention_mask")
        if not given.is_floating_point():
            mask = torch.ones_like(given) if mask is None else mask
            if mask.dim() != 2 or mask.shape != given.shape:
                raise CaptureError(f"its samples' {name} and attention_mask are not both [batch, length]")
            given = [row[kept != 0].long() for row, kept in zip(given, mask, strict=True) if kept.any()]
        texts += [
            Text(list(model.start), widen(row)[None]) if model.source else Text(row.tolist()) for row in given
        ]
    if not texts:
        raise CaptureError("its samples are all padding")
    return texts


class Writer:
    """It continues the samples as the model would at a temperature of 1, the same way on every run."""

    def __init__(self, decoder: PagedDecoder, model: TextModel) -> None:
        self._decoder, self._model, self._random = decoder, model, random.Random(0)

    def write(self, sets: Iterable[tuple[Sequence[Text], int]], length: int) -> list[list[Text]]:
        """From each set's samples, about so many tokens: in texts of this length, or in whole answers."""
        length = min(length, self._model.most_tokens or length)
        counted = [(samples, math.ceil(tokens / length)) for samples, tokens in sets]
        if self._model.source:
            return [self._answers(samples, count, length) for samples, count in counted]
        # All at once, since each step reads all the weights.
        openings = [text for samples, count in counted for text in self._openings(samples, count, length)]
        texts = iter(self._continued(openings, length))
        return [list(itertools.islice(texts, count)) for _, count in counted]

    def _answers(self, samples: Sequence[Text], count: int, length: int) -> list[Text]:
        # Each costs a pass through the encoder, which for a sound or a picture is most of the work.
        count = min(2 * count, _MOST_RECORDINGS) if samples[0].is_recorded else 2 * count
        chosen, texts = (self._random.sample(list(samples), len(samples)) * count)[:count], list[Text]()
        while batch := chosen[len(texts) :][: min(len(samples), _SOURCES_AT_ONCE)]:
            is_new = len(texts) < len(samples) or samples[0].is_recorded
            texts += self._continued(
                batch if is_new else [self._spliced(x, texts) for x in batch], length, len(texts)
            )
        return texts

    def _spliced(self, sample: Text, earlier: Sequence[Text]) -> Text:
        """The start of a sample and an earlier answer, less tokens that the encoder may lack."""
        assert sample.source is not None
        ids, answer = sample.source[0].tolist(), self._random.choice(earlier[::2]).ids[1:]
        ids[self._random.randrange(len(ids)) : -1] = [token for token in answer if token <= max(ids)]
        return replace(
            sample, source=torch.tensor([ids[-(self._model.most_source_tokens or 0) :]], device="cpu")
        )

    def _openings(self, samples: Sequence[Text], count: int, length: int) -> Iterator[Text]:
        """Once the samples are used up, a random token after the first one leads to other subjects."""
        pieces = [text.ids[at : at + length] for text in samples for at in range(0, len(text.ids), length)]
        self._random.shuffle(pieces)
        for number in range(count):
            piece = pieces[number % len(pieces)]
            is_new = number < len(pieces) and (len(piece) >= length // 2 or number % 3 < 2)
            yield Text(piece if is_new else [piece[0], self._random.randrange(self._decoder.vocabulary)])

    def _continued(self, texts: Sequence[Text], length: int, first: int = 0) -> list[Text]:
        """An answer may be only a word, so every other one, counted from `first`, may not stop."""
        model, unfinished = self._model, [text for text in texts if len(text.ids) < length]
        vocabulary = self._decoder.vocabulary
        requests = [
            Request(
                text.ids,
                length - len(text.ids),
                Sampling(temperature=1, min_p=1e-4, seed=self._random.getrandbits(32)),
                stops=model.stops if model.source else (),
                rules=[
                    ruling_out(token for token in model.avoided if token < vocabulary),
                    ruling_out(x for x in model.stops if model.source and number % 2 == 0 and x < vocabulary),
                ],
                source=None if text.source is None else self._decoder.encode(text.source),
                drafter=None,
            )
            for number, text in enumerate(unfinished, first)
        ]
        answers = dict(zip(unfinished, Engine(self._decoder).complete(requests), strict=True))
        return [replace(text, ids=answers[text].tokens) if text in answers else text for text in texts]


def hard_texts(texts: Sequence[Text], length: int, model: TextModel) -> list[Text]:
    """A long one that repeats itself, and single tokens many times. Or a long source, and one of a token."""
    first, length = texts[0], min(length, model.most_tokens or length)
    if first.is_recorded:
        return []
    if first.source is not None:
        long = torch.cat([text.source for text in texts if text.source is not None] * length, 1)
        return [
            replace(first, source=long[:, -size:])
            for size in (min(length, model.most_source_tokens or length), 1)
        ]
    # A model can hardly tell a text's first token from its copies, which magnifies any error.
    tokens = dict.fromkeys(first.ids[len(first.ids) * part // 3] for part in range(3))
    return [Text((first.ids * length)[:length]), *(Text([token] * min(_REPEATS, length)) for token in tokens)]


def as_given(samples: Sequence[Text], answered: Text, most_tokens: int | None) -> list[Text]:
    """The samples themselves, since the worst of them counts. A source gets the answer to another."""
    length = min(_LONGEST_SAMPLE, most_tokens or _LONGEST_SAMPLE)
    return [
        Text(sample.ids[:length]) if sample.source is None else replace(answered, source=sample.source)
        for sample in spread(samples, _MOST_RECORDINGS // 3 if answered.is_recorded else _MOST_SAMPLES)
    ]


class Exam:
    """Some texts, with the logits of the model's own pass over each in fp32, and the last `errors`."""

    def __init__(self, texts: Sequence[Text], reference: Reference) -> None:
        self.texts, self.errors = texts, dict.fromkeys(texts, 0.0)
        with Scratch() as scratch:
            self._expected = [scratch.copy(reference.outputs(text.inputs)[0][0].float()) for text in texts]
        trim()

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    def first(self, count: int) -> "Exam":
        fewer = copy.copy(self)
        fewer.texts = self.texts[:count]
        return fewer

    def quality_of(self, decoder: PagedDecoder) -> Quality:
        """Each text is read as a prompt. Its last tokens are decoded beside those of the text before it."""
        self.errors, divergence, agreeing = dict.fromkeys(self.texts, 0.0), 0.0, 0.0
        for number, rows, logits in self._logits(decoder):
            expected, actual = self._expected[number][rows], torch.from_numpy(logits)
            parts = map(_compared, expected.split(_ROWS_AT_ONCE), actual.split(_ROWS_AT_ONCE))
            by_row = torch.cat(list(parts)).double().nan_to_num(math.inf, math.inf)
            for sums in (part.sum(0) for part in by_row.tensor_split([_OPENING]) if len(part)):
                error = float((sums[0] / sums[1]).sqrt().nan_to_num(math.inf)) if sums[0] else 0
                self.errors[self.texts[number]] = max(self.errors[self.texts[number]], error)
                divergence, agreeing = divergence + float(sums[2]), agreeing + float(sums[3])
            release(expected)
        return Quality(max(self.errors.values()), divergence / self.tokens, agreeing / self.tokens)

    def _logits(self, decoder: PagedDecoder) -> Iterator[tuple[int, slice, np.ndarray]]:
        before: list[Run] = []
        for number, text in enumerate(self.texts):
            source = None if text.source is None else decoder.encode(text.source)
            context = Context(source=source, is_long=decoder.is_long(len(text.ids)))
            read = max(len(text.ids) - _DECODED, 1)
            yield number, slice(read), decoder.step([Run(context, text.ids[:read], read)])
            decoded = []
            for token in text.ids[read:]:
                beside = [Run(decoder.fork(run.context, 0), run.tokens, 0) for run in before]
                decoded.append(decoder.step([*beside, Run(context, [token])]))
            if decoded:
                yield number, slice(read, None), np.concatenate(decoded)
            before = [Run(context, text.ids[:3])]


def _compared(expected: Tensor, actual: Tensor) -> Tensor:
    """By row: the squares of the centred error and logits, the KL divergence, and whether the best agree."""
    agree, chances = expected.argmax(-1) == actual.argmax(-1), expected.softmax(-1)
    difference = actual - expected
    if expected.min() == -math.inf:
        difference, expected = difference.where(actual != expected, 0), expected.nan_to_num(neginf=0)
    squares = [(x - x.mean(-1, keepdim=True)).square_().sum(-1) for x in (difference, expected)]
    # In this form fp32 resolves a tiny divergence too.
    difference -= torch.linalg.vecdot(chances, difference)[:, None]
    divergence = torch.linalg.vecdot(chances, difference.clamp(max=80).expm1_().sub_(difference)).log1p()
    return torch.stack([*squares, divergence.clamp(min=0), agree], 1)
