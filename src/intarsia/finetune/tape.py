"""A layer's graph on one microbatch, kept from the forward pass to the backward without its values.

PyTorch's checkpointing recomputes them, replays dropout, and stops at the last one that is needed. The
results of matrix products and of attention cost the most for their size, so they are kept if there is room.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, noop_context_fn

from intarsia.finetune.storage import LINE, aligned, stored_at

Tensor = torch.Tensor
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
# A product with a shorter inner side, such as LoRA's, is as fast to compute as to copy.
_LEAST_DEPTH = 32


class Tape:
    def __init__(self, hidden: Tensor, passes_on: bool) -> None:
        self._input, self._shape = hidden.detach().requires_grad_(passes_on), hidden.shape
        self._recaller = _Recaller()

    def record(self, layer: Callable[[Tensor], Tensor], room: Tensor | None) -> Tensor:
        hidden, contexts = self._input, noop_context_fn()
        if room is not None and len(room):
            contexts = Keeper(room, self._recaller.places), self._recaller
        with torch.enable_grad():
            # The argument only says whose random state to keep.
            output = checkpoint(
                lambda _: layer(hidden), hidden.new_empty(0), use_reentrant=False, context_fn=lambda: contexts
            )
            self._output = get_gradient_edge(output)
        return output.detach()

    def drop_input(self) -> None:
        self._input.data = self._input.new_empty(0)

    def restore_input(self, saved: Tensor) -> None:
        values = stored_at(saved, 0, self._shape, self._input.dtype)
        self._input.data = values.to(self._input.device, non_blocking=True)

    def play_back(self, gradient: Tensor, room: Tensor | None) -> Tensor:
        """The input's gradient, if it was asked for. `room` holds what `record` left in its own."""
        self._recaller.room = room
        torch.autograd.backward([self._output], [gradient])
        return gradient if self._input.grad is None else self._input.grad


class _Place(NamedTuple):
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def inside(self, room: Tensor) -> Tensor:
        """Not a view of the room, whose other parts would then share its version."""
        flat = room[self.offset :].view(self.dtype)
        return flat.new_empty(0).set_(flat.untyped_storage(), flat.storage_offset(), self.shape, self.strides)


class Keeper(TorchDispatchMode):
    """Copies costly results into `room` until it is full. `wanted` is the size that all would take."""

    def __init__(self, room: Tensor, places: deque[list[_Place]]) -> None:
        super().__init__()
        self._room, self._places, self.wanted = room, places, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _is_costly(func, args):
            tensors, places = result if isinstance(result, tuple) else (result,), []
            for tensor in tensors:
                places.append(_Place(self.wanted, tensor.shape, tensor.stride(), tensor.dtype))
                self.wanted += aligned(-(-tensor.untyped_storage().nbytes() // 4), LINE)
            if self.wanted <= len(self._room):
                self._places.append(places)
                for place, tensor in zip(places, tensors, strict=True):
                    place.inside(self._room).copy_(tensor)
        return result


class _Recaller(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.places: deque[list[_Place]] = deque()
        self.room: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.room is None or not self.places or not _is_costly(func, args):
            return func(*args, **kwargs or {})
        tensors = tuple(place.inside(self.room) for place in self.places.popleft())
        return tensors[0] if func in _PRODUCTS else tensors


def _is_costly(func: Any, args: Any) -> bool:
    if func in _PRODUCTS:
        return len(args[-1]) >= _LEAST_DEPTH
    return func.name() == "aten::_scaled_dot_product_flash_attention_for_cpu"
