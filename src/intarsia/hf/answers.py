"""The part of a context that answers a question."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from intarsia.hf.base_processor import BaseProcessor
from intarsia.inputs.arrays import Arrays, widened

_MOST_TOKENS = 30
_MOST_OVERLAP = 128


def find_answer(
    processor: BaseProcessor, pair: tuple[str, str], first: Arrays, model: Callable[[Arrays], Arrays]
) -> dict[str, Any]:
    """A long context is read in overlapping windows. `first` has the outputs for the first of them."""
    question, context = pair
    ((alone, _),) = processor.windows((question, ""), 0)
    room = (processor.settings["max_length"] or 0) - len(alone.ids)
    found = []
    for number, (window, inputs) in enumerate(processor.windows(pair, max(0, min(_MOST_OVERLAP, room // 2)))):
        in_context = np.array([part == 1 for part in window.sequence_ids])
        if in_context.any():
            is_null = np.array([token == processor.tokenizer.cls_token_id for token in window.ids])
            logit, score, start, end = _best_span(model(inputs) if number else first, in_context, is_null)
            found.append((logit, score, window.offsets[start][0], window.offsets[end][1]))
    if not found:
        return {"answer": "", "score": 0.0, "start": 0, "end": 0}
    # Each window's probabilities add up to 1 even if it lacks the answer, so their logits are compared.
    _, score, start, end = max(found)
    start = end - len(context[start:end].lstrip())
    return {"answer": context[start:end], "score": score, "start": start, "end": end}


def _best_span(outputs: Arrays, in_context: np.ndarray, is_null: np.ndarray) -> tuple[float, float, int, int]:
    """Its logit, its probability, and its first and last token. "No answer" counts in the total."""
    starts, ends = (widened(outputs[name][0]) for name in ("start_logits", "end_logits"))
    allowed = np.tril(np.triu(in_context[:, None] & in_context), _MOST_TOKENS - 1)
    logits = np.where(allowed, starts[:, None] + ends, -math.inf)
    start, end = divmod(int(logits.argmax()), len(ends))
    total = sum(np.logaddexp.reduce(x[in_context | is_null], dtype=float) for x in (starts, ends))
    return logits[start, end].item(), np.exp(logits[start, end] - total).item(), start, end
