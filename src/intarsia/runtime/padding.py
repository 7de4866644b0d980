"""Skipping padding: the tokens run end to end, or else in groups of rows, each cut to its longest."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from intarsia.backends.base import Compiled
from intarsia.errors import NotCoveredError
from intarsia.graph.entry import Entry
from intarsia.runtime.executable import Executable
from intarsia.runtime.packing_trial import packing_holds
from intarsia.runtime.row_groups import Group, groups_to_run

_IS_IGNORED = ContextVar("padding is ignored", default=False)


@contextlib.contextmanager
def ignoring_padding() -> Iterator[None]:
    """Within this block, and in this thread only, nobody reads an output at a padded position."""
    token = _IS_IGNORED.set(True)
    try:
        yield
    finally:
        _IS_IGNORED.reset(token)


def shows_padding(entry: Entry, inputs: Sequence[Tensor]) -> bool:
    """Whether the call has padding that this entry was not verified on."""
    if entry.unpadded is None or (entry.padding_mask == entry.unpadded[0] and _IS_IGNORED.get()):
        return False
    mask, real = entry.unpadded
    return bool((inputs[mask] != real).any())


def have_tokens(entry: Entry, names: Iterable[str]) -> list[bool]:
    """For each of these values, whether its second dimension is the length of the padding mask."""
    assert entry.padding_mask is not None
    length = entry.input_types[entry.padding_mask].shape[1]
    return [entry.graph.types[name].shape[1:2] == (length,) for name in names]


def row_lengths(mask: Tensor) -> list[int]:
    """Up to each row's last token. A row with no tokens depends on all its padding."""
    return (mask.shape[1] - (mask != 0).flip(1).byte().argmax(1)).tolist()


class PaddingSkipper:
    """For an entry with a `padding_mask`.

    Outputs for each token are zero where it skips, so a call with such skips only in `ignoring_padding`.
    """

    def __init__(self, entry: Entry, executable: Compiled) -> None:
        assert entry.padding_mask is not None
        self._entry, self._executable, self._mask = entry, executable, entry.padding_mask
        self._inputs_by_token = have_tokens(entry, entry.graph.inputs[: len(entry.input_dtypes)])
        self.outputs_by_token = have_tokens(entry, entry.graph.outputs)

    def __call__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> Sequence[Tensor]:
        if self._may_skip(inputs) and _is_padded_on_the_right(inputs[self._mask]) and self._packed:
            return self._packed(inputs, sizes)
        groups = self.groups(inputs)
        return (self.run(inputs, groups) if groups else []) or self._executable(inputs, sizes)

    @cached_property
    def _packed(self) -> Compiled | None:
        """Compiled for the first call with padding, which many a module never gets."""
        plain = self._executable
        if not isinstance(plain, Executable) or not (packed := plain.packed(self._mask)):
            return None
        return packed if packing_holds(self._entry, plain, packed) else None

    def _may_skip(self, inputs: Sequence[Tensor]) -> bool:
        return (_IS_IGNORED.get() or not any(self.outputs_by_token)) and not inputs[self._mask][:, -1].all()

    def groups(self, inputs: Sequence[Tensor]) -> list[Group]:
        """No groups if there is nothing to gain."""
        mask = inputs[self._mask]
        return groups_to_run(row_lengths(mask), mask.shape[1]) if self._may_skip(inputs) else []

    def run(self, inputs: Sequence[Tensor], groups: Sequence[Group], checked: bool = True) -> list[Tensor]:
        """Nothing if the inputs can't be divided."""
        calls = self.divide(inputs, groups, checked)
        return self.join(inputs, groups, (self._executable(*call) for call in calls)) if calls else []

    def divide(
        self, inputs: Sequence[Tensor], groups: Sequence[Group], checked: bool = True
    ) -> list[tuple[list[Tensor], dict[str, int]]]:
        """Each group's call. None if one is not covered, or if what is skipped could make the model fail."""
        by_token = self._inputs_by_token
        parts = [
            [x[rows, :length] if cut else x[rows] for x, cut in zip(inputs, by_token, strict=True)]
            for rows, length in groups
        ]
        cut_inputs = ((x, kept) for x, cut, *kept in zip(inputs, by_token, *parts, strict=True) if cut)
        if checked and not all(_is_harmless(x, kept) for x, kept in cut_inputs):
            return []
        try:
            sizes = [self._entry.sizes_for(self._entry.as_given(part)) for part in parts]
        except NotCoveredError:
            return []
        return [([x.contiguous() for x in part], size) for part, size in zip(parts, sizes, strict=True)]

    def join(
        self, inputs: Sequence[Tensor], groups: Sequence[Group], answers: Iterable[Sequence[Tensor]]
    ) -> list[Tensor]:
        (batch, width), outputs = inputs[self._mask].shape, list[Tensor]()
        for (rows, length), answer in zip(groups, answers, strict=True):
            results = list(zip(answer, self.outputs_by_token, strict=True))
            outputs = outputs or [
                y.new_zeros(batch, width, *y.shape[2:]) if cut else y.new_empty(batch, *y.shape[1:])
                for y, cut in results
            ]
            for output, (result, cut) in zip(outputs, results, strict=True):
                (output[:, :length] if cut else output)[rows] = result
        return outputs


def _is_padded_on_the_right(mask: Tensor) -> bool:
    """Whether each row is some ones, and then only zeros."""
    # PyTorch would wake its own threads for a large one, and they would then spin beside the kernels'.
    rows = mask.numpy(force=True)
    lengths = np.count_nonzero(rows, 1)
    return bool(lengths.all() and (rows == (np.arange(rows.shape[1]) < lengths[:, None])).all())


def _is_harmless(whole: Tensor, kept: Sequence[Tensor]) -> bool:
    """No mask hides NaN, and an id is known to be in range only if a higher one was looked up."""
    if whole.is_floating_point():
        return bool(whole.isfinite().all())
    low, high = torch.aminmax(whole)
    return bool(low >= 0 and high <= max(part.max().item() for part in kept))
