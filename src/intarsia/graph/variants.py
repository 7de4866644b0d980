"""Made-up inputs like a given one, on which anything that was frozen at its value shows."""

from collections.abc import Sequence

import torch


def nearby(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Other values of the same kind and size."""
    random = torch.Generator().manual_seed(0)
    return [_nearby(tensor, random, len(tensors) == 1) for tensor in tensors]


def opposite(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Other signs and switches, which may lead Python down another branch."""

    def flipped(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return -tensor
        return (tensor == 0).to(tensor.dtype) if tensor.numel() == 1 else tensor

    return list(map(flipped, nearby(tensors)))


def _nearby(tensor: torch.Tensor, random: torch.Generator, is_alone: bool) -> torch.Tensor:
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor
    moved = tensor.roll(1, -1) if tensor.dim() else tensor.clone()
    is_flat = torch.equal(moved, tensor)
    if tensor.is_floating_point() or tensor.is_complex():
        noise = torch.rand(tensor.shape, generator=random).to(tensor) if is_flat else 0
        return moved * 0.75 + noise
    if not is_flat or tensor.dtype == torch.bool:
        return moved
    # A lower id is as valid as the given one. Zeros and ones beside other inputs are more likely a mask.
    highest = int(tensor.long().max())
    if highest > 1 or is_alone:
        drawn = torch.randint(max(highest, 2), tensor.shape, generator=random)
        return drawn.to(tensor)
    return moved
