"""The part of a context that answers a question."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_MOST_TOKENS = 30
_MOST_OVERLAP = 128


def find_answer(
    tokenizer: Any,
    limit: int | None,
    pair: tuple[str, str],
    first: Mapping[str, Tensor],
    model: Callable[..., Mapping[str, Tensor]],
) -> dict[str, Any]:
    """A long context is read in overlapping windows. `first` has the outputs for the first of them."""
    question, context = pair
    room = (limit or 0) - len(tokenizer([(question, "")])["input_ids"][0])
    windows = tokenizer(
        [pair],
        truncation="only_second" if limit else False,
        max_length=limit,
        stride=max(0, min(_MOST_OVERLAP, room // 2)),
        return_overflowing_tokens=True,
    )
    found = []
    for number, window in enumerate(windows.encodings):
        inputs = {name: torch.tensor([rows[number]]) for name, rows in windows.items()}
        in_context = torch.tensor([part == 1 for part in window.sequence_ids])
        if in_context.any():
            is_null = torch.tensor([token == tokenizer.cls_token_id for token in window.ids])
            logit, score, start, end = _best_span(model(**inputs) if number else first, in_context, is_null)
            found.append((logit, score, window.offsets[start][0], window.offsets[end][1]))
    if not found:
        return {"answer": "", "score": 0.0, "start": 0, "end": 0}
    # Each window's probabilities add up to 1 even if it lacks the answer, so their logits are compared.
    _, score, start, end = max(found)
    start = end - len(context[start:end].lstrip())
    return {"answer": context[start:end], "score": score, "start": start, "end": end}


def _best_span(
    outputs: Mapping[str, Tensor], in_context: Tensor, is_null: Tensor
) -> tuple[float, float, int, int]:
    """Its logit, its probability, and its first and last token. "No answer" counts in the total."""
    starts, ends = (outputs[name][0].float() for name in ("start_logits", "end_logits"))
    allowed = (in_context[:, None] & in_context).triu().tril(_MOST_TOKENS - 1)
    logits = (starts[:, None] + ends).masked_fill(~allowed, -math.inf)
    start, end = divmod(int(logits.argmax()), len(ends))
    total = sum(x[in_context | is_null].logsumexp(0) for x in (starts, ends))
    return logits[start, end].item(), (logits[start, end] - total).exp().item(), start, end
