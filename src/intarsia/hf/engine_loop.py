"""`generate` on the engine, for the common settings.

transformers still reads the arguments. It hands its processors and criteria to a `custom_generate`, and the
engine takes the call only if it knows what each processor does.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation import GenerationMode

from intarsia.errors import NotCoveredError
from intarsia.generate.drafts import Drafter
from intarsia.generate.engine import Answer, Engine, Request, Rule
from intarsia.generate.sampling import Sampling

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)
_NEED_THEIR_LOOP = ("cache", "past_key_values", "position_ids", "custom_generate")
# The field of `Sampling` that each of these sets, from which of its attributes.
_SETTINGS = {
    transformers.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}


class EngineLoop:
    """One call. It gives None, having done nothing, if the call needs transformers' own loop."""

    def __init__(
        self, engine: Engine, drafter: Callable[[], Drafter], count_step: Callable[[], object]
    ) -> None:
        self._engine, self._drafter, self._count_step = engine, drafter, count_step
        self._streamer: Any = None

    def run(self, generate: Callable[[dict[str, Any]], Any], given: dict[str, Any]) -> Tensor | None:
        if given.get("logits_processor") or any(given.get(name) is not None for name in _NEED_THEIR_LOOP):
            return None
        self._streamer = given.get("streamer")
        return generate(given | {"streamer": None, "assistant_model": None, "custom_generate": self._decode})

    def _decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Sequence[Any],
        stopping_criteria: Sequence[Any],
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor | None:
        settings, mask = generation_config, model_kwargs.get("attention_mask")
        mask = torch.ones_like(input_ids) if mask is None else mask
        read = _read_processors(logits_processor, input_ids.shape[1], bool(settings.do_sample))
        stops, others = _read_criteria(stopping_criteria, settings.max_length)
        if read is None or settings.get_generation_mode() not in _MODES or settings.return_dict_in_generate:
            return None
        sampling, rules = read
        # transformers penalizes the padding too, and pads a row that has ended only if there is a stop.
        is_particular = (sampling.repetition_penalty != 1 and not mask.all()) or (others and not stops)
        if is_particular or mask.shape != input_ids.shape or not mask[:, -1:].any(1).all():
            return None
        noise = _Noise(len(input_ids), self._engine.decoder.vocabulary)
        request = Request(
            (), settings.max_length - input_ids.shape[1], sampling, stops, rules, drafter=self._drafter
        )
        requests = [
            replace(
                request,
                prompt=ids[real != 0].tolist(),
                noise=partial(noise.row, n) if settings.do_sample else None,
            )
            for n, (ids, real) in enumerate(zip(input_ids, mask, strict=True))
        ]
        padding = next((token for token in (settings.pad_token_id, *stops) if token is not None), 0)
        answers: list[Answer] = []
        try:
            answers.extend(map(self._engine.submit, requests))
            columns = list(self._columns(answers, input_ids, others, padding, noise))
        finally:
            for answer in answers:
                answer.ending = answer.ending or "cancelled"
        if self._streamer is not None:
            self._streamer.end()
        return torch.cat([input_ids, torch.tensor(columns, device=input_ids.device).T], 1)

    def _columns(
        self, answers: Sequence[Answer], ids: Tensor, criteria: Sequence[Any], padding: int, noise: "_Noise"
    ) -> Iterator[list[int]]:
        """The rows' tokens in lockstep, as a streamer and the criteria expect them."""
        if self._streamer is not None:
            self._streamer.put(ids.cpu())
        running = set(range(len(answers)))
        for count in itertools.count(1):
            column = [padding] * len(answers)
            for row in sorted(running):
                if not self._engine.wait(answer := answers[row], count):
                    raise NotCoveredError(
                        f"The text has passed the model's {len(answer.tokens) - 1:,} tokens."
                    )
                column[row] = answer.new[count - 1]
                if column[row] in answer.request.stops or count == answer.request.most_tokens:
                    running.remove(row)
            self._count_step()
            noise.forget(count - 1)
            if self._streamer is not None:
                self._streamer.put(torch.tensor(column, device="cpu"))
            if criteria:
                ids = torch.cat([ids, torch.tensor(column, device=ids.device)[:, None]], 1)
                for row in transformers.StoppingCriteriaList(criteria)(ids, None).nonzero()[:, 0].tolist():
                    answers[row].ending = answers[row].ending or "cancelled"
                    running.discard(row)
            yield column
            if not running:
                return


class _Noise:
    """The draws of `torch.multinomial`, in its order, so that a seed gives the text that transformers gives."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        self._shape, self._count, self._drawn = (rows, vocabulary), 0, dict[int, np.ndarray]()

    def row(self, row: int, step: int) -> np.ndarray:
        while self._count <= step:
            draws = torch.empty(self._shape, dtype=torch.float32, device="cpu").exponential_()
            self._drawn[self._count], self._count = draws.numpy(), self._count + 1
        return self._drawn[step][row]

    def forget(self, step: int) -> None:
        self._drawn.pop(step, None)


def _read_processors(
    processors: Sequence[Any], width: int, samples: bool
) -> tuple[Sampling, list[Rule]] | None:
    settings: dict[str, Any] = {"temperature": float(samples)}
    rules: list[Rule] = []
    for each in processors:
        if type(each) in _SETTINGS:
            field, attribute = _SETTINGS[type(each)]
            settings[field] = getattr(each, attribute)
        elif type(each) is transformers.MinLengthLogitsProcessor:
            rules.append(partial(_rule_out, each.eos_token_id.tolist(), each.min_length - width))
        elif type(each) is transformers.MinNewTokensLengthLogitsProcessor:
            rules.append(partial(_rule_out, each.eos_token_id.tolist(), each.min_new_tokens))
        else:
            return None
    return Sampling(**settings), rules


def _rule_out(tokens: list[int], until: int, new: Sequence[int], logits: np.ndarray) -> None:
    if len(new) < until:
        logits[[token for token in tokens if token < len(logits)]] = -np.inf


def _read_criteria(criteria: Sequence[Any], most: int) -> tuple[list[int], list[Any]]:
    """The tokens that end a row, and the criteria that must be asked."""
    stops, others = [], []
    for each in criteria:
        if type(each) is transformers.EosTokenCriteria:
            stops += each.eos_token_id.flatten().tolist()
        elif type(each) is not transformers.MaxLengthCriteria or each.max_length < most:
            others.append(each)
    return stops, others
