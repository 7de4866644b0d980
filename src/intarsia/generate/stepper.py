"""Running a causal language model on its `prefill` and `decode` entry points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from intarsia.errors import InputError, NotCoveredError
from intarsia.generate.cache import KeyValueCache
from intarsia.runtime.buckets import bucket_of
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint

Step = Callable[..., dict[str, Tensor]]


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

    def __call__(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: KeyValueCache, keep: int
    ) -> Tensor:
        """The logits of the last `keep` of these new tokens. `mask` also covers those in the cache."""
        past, count, logits = cache.get_seq_length(), ids.shape[1], []
        if mask.shape != (len(ids), past + count) or not count:
            raise InputError(
                f"attention_mask has the shape {tuple(mask.shape)}, but there are {len(ids)} rows of {count} "
                f"new tokens after {past} in the cache. It must cover both, and some must be new."
            )
        done = 0 if past else count - keep + 1
        if not mask[:, max(past + done, past + count - keep) :].all():
            raise NotCoveredError("A row that continues from a cache ends in padding. Pad on the left.")
        for end in range(max(done, 1), count + 1):
            if end == done:
                result = self.prefill(ids[:, :end], mask[:, :end], positions[:, :end])
            else:
                new = slice(end - 1, end)
                result = self.decode(ids[:, new], mask[:, : past + end - 1], positions[:, new], cache.tensor)
            cache.append(result["added"])
            logits.append(result["logits"])
        return logits[-1][:, None] if keep == 1 else torch.stack(logits[-keep:], 1)
