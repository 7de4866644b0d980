"""A causal language model on `prefill` and `decode`, which any backend and device can run."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from intarsia.generate.cache import RowCache, check_rows
from intarsia.generate.decoder import Context, Decoder, Run
from intarsia.graph.sizes import evaluate
from intarsia.runtime.buckets import bucket_of
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint

Step = Callable[..., dict[str, Tensor]]
_LEAST_ROOM = 128


@dataclass(frozen=True)
class CausalModel:
    """Both steps return the last `logits`, and what is `added` to the cache. They hold the model as `model`.

    `logits` is the model's own pass over whole texts, which it takes as `prefill` does.
    """

    prefill: nn.Module
    decode: nn.Module
    logits: Callable[..., Tensor]
    most_tokens: int | None


def positions(attention_mask: Tensor) -> Tensor:
    return (attention_mask.cumsum(1) - 1).clamp(min=0)


def prefill_in_buckets(prefill: Step, longest: int | None, *inputs: Tensor) -> dict[str, Tensor]:
    """Padded on the left to one of a few lengths, so that a captured graph serves many."""
    length = inputs[0].shape[1]
    extra = _padding(length, bucket_of(length), longest)
    result = prefill(*(functional.pad(x, (extra, 0)) for x in inputs))
    return result | {"added": result["added"][..., extra:, :]}


def decode_in_buckets(
    decode: Step, longest: int | None, ids: Tensor, past_mask: Tensor, positions: Tensor, cache: Tensor
) -> dict[str, Tensor]:
    past = past_mask.shape[1]
    extra = _padding(past, bucket_of(past + 1) - 1, longest)
    padded = functional.pad(cache[..., :past, :], (0, 0, extra, 1))
    return decode(ids, functional.pad(past_mask, (extra, 0)), positions, padded)


def _padding(length: int, bucket: int, longest: int | None) -> int:
    return max(min(bucket, longest or bucket) - length, 0)


@dataclass(frozen=True)
class Stepper:
    prefill: Step
    decode: Step

    @classmethod
    def over(cls, prefill: BaseEntryPoint, decode: BaseEntryPoint) -> "Stepper":
        def step(point: BaseEntryPoint, in_buckets: Step, size: str) -> Step:
            if isinstance(point, EntryPoint) and point.executable.is_captured:
                return partial(in_buckets, point, point.entry.graph.ranges[size].high)
            return point

        return cls(step(prefill, prefill_in_buckets, "length"), step(decode, decode_in_buckets, "past"))


class DenseCache(RowCache):
    """One tensor, which `decode` reads in place."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.tensor, self._length = stepper, torch.empty(0), 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, rows: Tensor) -> None:
        filled = self.tensor[..., : self._length, :]
        filled.copy_(filled[:, rows])

    def keep(self, length: int) -> None:
        self._length = length

    def __deepcopy__(self, memo: object) -> "DenseCache":
        copy = DenseCache(self.stepper)
        copy.tensor, copy._length = self.tensor.clone(), self._length
        return copy

    def step(self, ids: Tensor, mask: Tensor, positions: Tensor, keep: int) -> Tensor:
        past, count, logits = self._length, ids.shape[1], []
        # `prefill` takes a row that ends in padding, as the model does.
        checked = mask if past or keep > 1 else torch.ones_like(mask)
        check_rows(ids, checked, past, keep, self.tensor.shape[1] if past else 0)
        done = 0 if past else count - keep + 1
        for end in range(max(done, 1), count + 1):
            if end == done:
                result = self.stepper.prefill(ids[:, :end], mask[:, :end], positions[:, :end])
            else:
                new, past_mask = slice(end - 1, end), mask[:, : past + end - 1]
                result = self.stepper.decode(ids[:, new], past_mask, positions[:, new], self.tensor)
            self.append(result["added"])
            logits.append(result["logits"])
        return logits[-1][:, None] if keep == 1 else torch.stack(logits[-keep:], 1)

    def append(self, added: Tensor) -> None:
        end = self._length + added.shape[3]
        if not self._length or end >= self.tensor.shape[3]:
            grown = added.new_empty(*added.shape[:3], end + max(end // 2, _LEAST_ROOM), added.shape[4])
            if self._length:
                grown[..., : self._length, :] = self.tensor[..., : self._length, :]
            self.tensor = grown
        self.tensor[..., self._length : end, :] = added
        self._length = end


class DenseDecoder(Decoder):
    """For the engine. Each sequence has a cache of its own, and runs alone."""

    def __init__(self, prefill: BaseEntryPoint, decode: BaseEntryPoint, rope_switch: int | None) -> None:
        graph = prefill.entry.graph
        self.stepper, self._device, self.rope_switch = (
            Stepper.over(prefill, decode),
            graph.device,
            rope_switch,
        )
        self.vocabulary = evaluate(graph.types[graph.outputs[0]].shape[-1], {})
        self.most_tokens = graph.ranges["length"].high if "length" in graph.ranges else None

    @torch.no_grad()
    def step(self, runs: Sequence[Run]) -> np.ndarray:
        rows = []
        for context, tokens, wanted, _ in runs:
            (cache,) = context.memory = context.memory or [DenseCache(self.stepper)]
            cache.keep(context.length)
            ids = torch.tensor([tokens], device=self._device)
            mask = ids.new_ones(1, context.length + len(tokens))
            rows.append(cache.step(ids, mask, positions(mask)[:, context.length :], wanted or 1)[0, :wanted])
            context.length += len(tokens)
        return torch.cat(rows).float().cpu().numpy()

    def fork(self, context: Context, length: int) -> Context:
        return Context(length, deepcopy(context.memory), is_long=context.is_long)
