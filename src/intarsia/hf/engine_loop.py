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
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import GenerationMode

from intarsia.errors import NotCoveredError
from intarsia.generate.beams import Beams, search
from intarsia.generate.drafts import Drafter
from intarsia.generate.engine import Answer, Engine, Request
from intarsia.hf.logits_rules import has_warper, rules_of, sampling_of

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.ASSISTED_GENERATION,
)
# With a `custom_generate`, transformers drops the tokenizer that `stop_strings` need.
_NEED_THEIR_LOOP = ("cache", "past_key_values", "position_ids", "custom_generate", "tokenizer")


class EngineLoop:
    """One call. It gives None, having done nothing, if the call needs transformers' own loop."""

    def __init__(
        self, engine: Engine, drafter: Callable[[], Drafter], count_step: Callable[[], object]
    ) -> None:
        self._engine, self._drafter, self._count_step = engine, drafter, count_step
        self._streamer: Any = None

    def run(self, generate: Callable[[dict[str, Any]], Any], given: dict[str, Any]) -> Tensor | None:
        if any(given.get(name) is not None for name in _NEED_THEIR_LOOP):
            return None
        # The engine's order of warpers is fixed.
        if has_warper(given.get("logits_processor") or ()):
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
        settings, mask = generation_config, model_kwargs.get(model.mask_name)
        mask = torch.ones_like(input_ids) if mask is None else mask
        stops, others = _read_criteria(stopping_criteria, settings.max_length)
        if settings.get_generation_mode() not in _MODES or settings.return_dict_in_generate:
            return None
        if mask.shape != input_ids.shape or not (mask if model.counts_padding else mask[:, -1:]).all():
            return None
        # transformers pads a row that has ended only if there is a stop.
        if (others and not stops) or (settings.num_beams > 1 and (others or self._streamer is not None)):
            return None
        sampling = sampling_of(logits_processor, bool(settings.do_sample))
        sources, requests = model.sources_in(model_kwargs), []
        most_tokens = settings.max_length - input_ids.shape[1]
        for row in range(0, len(input_ids), settings.num_beams):
            rules = rules_of(logits_processor, input_ids[row].tolist(), row, self._engine.decoder.vocabulary)
            if rules is None:
                return None
            prompt, source = input_ids[row][mask[row] != 0].tolist(), sources[row] if sources else None
            requests.append(Request(prompt, most_tokens, sampling, stops, rules, source, self._drafter))
        if settings.num_beams > 1:
            return self._search(requests, input_ids, settings)
        return self._sample(requests, input_ids, settings, others)

    def _search(self, requests: Sequence[Request], input_ids: Tensor, settings: Any) -> Tensor:
        beams = Beams(settings.num_beams, settings.length_penalty, settings.early_stopping)
        found, wanted = (
            search(self._engine.decoder, requests, beams, self._count_step),
            settings.num_return_sequences,
        )
        rows = [torch.tensor(best[min(n, len(best) - 1)].new) for best in found for n in range(wanted)]
        # transformers takes a padding token of 0 for none here.
        padding = next(iter(filter(None, [settings.pad_token_id, *requests[0].stops])), 0)
        new = pad_sequence(rows, batch_first=True, padding_value=padding).to(input_ids.device)
        return torch.cat([input_ids[:: beams.width].repeat_interleave(wanted, 0), new], 1)

    def _sample(
        self, requests: Sequence[Request], input_ids: Tensor, settings: Any, others: Sequence[Any]
    ) -> Tensor:
        noise = _Noise(len(input_ids), self._engine.decoder.vocabulary)
        if settings.do_sample:
            # A step's draws are kept until its last row has used them.
            requests = [
                replace(each, noise=partial(noise.row, n), most_ahead=16) for n, each in enumerate(requests)
            ]
        padding = next(
            (token for token in (settings.pad_token_id, *requests[0].stops) if token is not None), 0
        )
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
    """The draws of `torch.multinomial`, in its order, so that a seed gives transformers' text."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        self._shape, self._count, self._drawn = (rows, vocabulary), 0, dict[int, np.ndarray]()

    def row(self, row: int, step: int) -> np.ndarray:
        while self._count <= step:
            draws = torch.empty(self._shape, dtype=torch.float32, device="cpu").exponential_()
            self._drawn[self._count], self._count = draws.numpy(), self._count + 1
        return self._drawn[step][row]

    def forget(self, step: int) -> None:
        self._drawn.pop(step, None)


def _read_criteria(criteria: Sequence[Any], most: int) -> tuple[list[int], list[Any]]:
    """The tokens that end a row, and the criteria that must be asked."""
    stops, others = [], []
    for each in criteria:
        if type(each) is transformers.EosTokenCriteria:
            stops += each.eos_token_id.flatten().tolist()
        elif type(each) is not transformers.MaxLengthCriteria or each.max_length < most:
            others.append(each)
    return stops, others
