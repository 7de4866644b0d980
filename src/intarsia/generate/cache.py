"""A cache of padded rows, as transformers' loop holds one."""

from abc import ABC, abstractmethod

from torch import Tensor

from intarsia.errors import InputError, NotCoveredError


class RowCache(ABC):
    """Besides `step`, its names are those that transformers asks of a cache."""

    is_compileable, is_croppable = False, True

    @abstractmethod
    def step(self, ids: Tensor, mask: Tensor, positions: Tensor, keep: int) -> Tensor:
        """The logits of the last `keep` of these new tokens. `mask` also covers those in the cache."""

    @abstractmethod
    def keep(self, length: int) -> None: ...

    @abstractmethod
    def get_seq_length(self, layer_idx: int = 0) -> int: ...

    @abstractmethod
    def reorder_cache(self, rows: Tensor) -> None: ...

    def crop(self, length: int) -> None:
        """Keep so many positions, or, if it is not positive, drop so many."""
        held = self.get_seq_length()
        self.keep(min(length, held) if length > 0 else max(held + length, 0))

    def activate_past_recording(self, **_: object) -> None:  # noqa: B027
        """Any position can be dropped again, so there is nothing to record."""


def check_rows(ids: Tensor, mask: Tensor, past: int, keep: int, rows_held: int) -> None:
    count = ids.shape[1]
    if mask.shape != (len(ids), past + count) or not count:
        raise InputError(
            f"attention_mask has the shape {tuple(mask.shape)}, but there are {len(ids)} rows of {count} "
            f"new tokens after {past} in the cache. It must cover both, and some must be new."
        )
    if past and rows_held != len(ids):
        raise InputError(f"The cache holds {rows_held} rows, and the call has {len(ids)}.")
    if not mask[:, -keep:].all():
        raise NotCoveredError("A row ends in padding. Pad on the left.")
