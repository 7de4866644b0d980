"""Stacks of one repeated block, with seeded weights."""

import torch
from torch import nn
from torch.nn import functional as F

from intarsia.compare.cells import Block
from intarsia.hf.sources import Source

_SIDE, _TOKENS, _HEAD_SIZE = 28, 64, 32


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = 1 if width % _HEAD_SIZE else width // _HEAD_SIZE
        self.norm = nn.LayerNorm(width)
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.inward(self.norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return x + self.outward(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def _convolution(width: int) -> nn.Module:
    layer = nn.Conv2d(width, width, 3, padding=1, bias=False)
    # With the default weights, a deep stack's values would shrink to nothing.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU())


def stack(block: Block) -> Source:
    make, shape = {
        "conv": (_convolution, (block.width, _SIDE, _SIDE)),
        "attention": (_Attention, (_TOKENS, block.width)),
    }[block.kind]
    model = nn.Sequential(*(make(block.width) for _ in range(block.depth))).eval()
    return Source(model, example=((torch.randn(1, *shape),), {}))
