"""Padding texts to a few lengths, so that a few captured graphs serve them all."""

import functools
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional

from intarsia.backends.base import Compiled
from intarsia.errors import NotCoveredError
from intarsia.graph.entry import Entry
from intarsia.runtime.padding import have_tokens

_LEAST_STEP, _STEPS_PER_DOUBLING = 16, 8


def bucket_of(length: int) -> int:
    """A multiple of 16, or at most an eighth longer."""
    step = max(_LEAST_STEP, 2 ** (length.bit_length() - 1) // _STEPS_PER_DOUBLING)
    return length + -length % step


class Bucketed:
    """For an entry with a `padding_mask`, whose answers don't depend on further padding."""

    def __init__(self, entry: Entry, run: Compiled) -> None:
        assert entry.padding_mask is not None
        self._entry, self._run, self._mask = entry, run, entry.padding_mask
        self._inputs_by_token = have_tokens(entry, entry.graph.inputs[: len(entry.input_dtypes)])
        self._outputs_by_token = have_tokens(entry, entry.graph.outputs)
        self._sizes_at = functools.lru_cache(4096)(self._padded_sizes)

    def __call__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> Sequence[Tensor]:
        length = inputs[self._mask].shape[1]
        return self.padded_by(bucket_of(length) - length, inputs) or self._run(inputs, sizes)

    def padded_by(self, extra: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Nothing if there is no padding to add, or the graph doesn't take that length."""
        if not extra or (sizes := self._sizes_at(tuple(x.shape for x in inputs), extra)) is None:
            return []
        padded = [
            functional.pad(x, (0, 0) * (x.dim() - 2) + (0, extra)) if by_token else x
            for x, by_token in zip(inputs, self._inputs_by_token, strict=True)
        ]
        outputs = zip(self._run(padded, sizes), self._outputs_by_token, strict=True)
        return [y[:, :-extra] if by_token else y for y, by_token in outputs]

    def _padded_sizes(self, shapes: Sequence[Sequence[int]], extra: int) -> dict[str, int] | None:
        longer = [
            (shape[0], shape[1] + extra, *shape[2:]) if by_token else shape
            for shape, by_token in zip(shapes, self._inputs_by_token, strict=True)
        ]
        try:
            return self._entry.sizes_at(longer)
        except NotCoveredError:
            return None
