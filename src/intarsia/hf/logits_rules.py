"""transformers' logits processors as the engine's settings and rules."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers

from intarsia.generate import rules
from intarsia.generate.engine import Rule
from intarsia.generate.sampling import Sampling

# The field of `Sampling` that each of these sets, from its attribute of that name. They come last.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def has_warper(processors: Iterable[Any]) -> bool:
    return any(type(each) in _WARPERS for each in processors)


def sampling_of(processors: Iterable[Any], samples: bool) -> Sampling:
    fields = {name: getattr(each, name) for each in processors if (name := _WARPERS.get(type(each)))}
    fields.setdefault("temperature", float(samples))
    return Sampling(**fields)


def rules_of(processors: Iterable[Any], ids: Sequence[int], row: int, vocabulary: int) -> list[Rule] | None:
    """For a batch's row, which starts with these `ids`, padding and all. None if a processor is unknown."""
    found = [_rule(each, ids, row, vocabulary) for each in processors if type(each) not in _WARPERS]
    return [rule for rule in found if rule] if all(found) else None


def _rule(processor: Any, ids: Sequence[int], row: int, vocabulary: int) -> Rule | None:
    def known(tokens: torch.Tensor) -> list[int]:
        return [token for token in tokens.flatten().tolist() if 0 <= token < vocabulary]

    width = len(ids)
    # By the exact class, since a subclass may do anything.
    match type(processor):
        case transformers.MinLengthLogitsProcessor:
            return rules.ruling_out(known(processor.eos_token_id), end=processor.min_length - width)
        case transformers.MinNewTokensLengthLogitsProcessor:
            end = processor.prompt_length_to_skip + processor.min_new_tokens - width
            return rules.ruling_out(known(processor.eos_token_id), end=end)
        case transformers.SuppressTokensLogitsProcessor:
            return rules.ruling_out(known(processor.suppress_tokens))
        case transformers.SuppressTokensAtBeginLogitsProcessor:
            start = processor.begin_index - width
            return rules.ruling_out(known(processor.begin_suppress_tokens), start, start + 1)
        case transformers.ForcedBOSTokenLogitsProcessor:
            return rules.forcing(processor.bos_token_id, 1 - width)
        case transformers.ForcedEOSTokenLogitsProcessor:
            return rules.forcing(processor.eos_token_id.tolist(), processor.max_length - 1 - width)
        case transformers.RepetitionPenaltyLogitsProcessor:
            ignored = processor.prompt_ignore_length
            ignored = int(ignored[row]) if isinstance(ignored, torch.Tensor) else ignored or 0
            return rules.penalizing(ids[ignored:], processor.penalty) if ignored <= width else None
        case transformers.NoRepeatNGramLogitsProcessor:
            return rules.without_repeats(ids, processor.ngram_size)
        case transformers.NoBadWordsLogitsProcessor | transformers.SequenceBiasLogitsProcessor:
            biases = processor.sequence_bias
            return rules.biasing(ids, biases) if all(max(run) < vocabulary for run in biases) else None
        case transformers.LogitNormalization:
            return rules.normalizing()
        case transformers.WhisperTimeStampLogitsProcessor if processor.begin_index == width:
            first, latest_start = processor.timestamp_begin, processor.max_initial_timestamp_index
            return rules.in_timed_segments(first, processor.eos_token_id, latest_start)
    return None
