"""The key-value cache."""

import torch
from torch import Tensor

_LEAST_ROOM = 128


class KeyValueCache:
    """What `generate` asks of a cache, over the one tensor that `decode` reads in place."""

    is_compileable, is_croppable = False, True

    def __init__(self) -> None:
        self.tensor, self._length = torch.empty(0), 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, rows: Tensor) -> None:
        filled = self.tensor[..., : self._length, :]
        filled.copy_(filled[:, rows])

    def crop(self, length: int) -> None:
        """Keep so many positions, or, if it is not positive, drop so many."""
        self._length = min(length, self._length) if length > 0 else max(self._length + length, 0)

    def activate_past_recording(self, **_: object) -> None:
        """Any position can be dropped again, so there is nothing to record."""

    def append(self, added: Tensor) -> None:
        end = self._length + added.shape[3]
        if not self._length or end >= self.tensor.shape[3]:
            grown = added.new_empty(*added.shape[:3], end + max(end // 2, _LEAST_ROOM), added.shape[4])
            if self._length:
                grown[..., : self._length, :] = self.tensor[..., : self._length, :]
            self.tensor = grown
        self.tensor[..., self._length : end, :] = added
        self._length = end
