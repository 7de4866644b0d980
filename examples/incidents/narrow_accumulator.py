"""A matrix product that declares fp32, but keeps its running sum in fp16.

    intarsia check --kernel examples/incidents/narrow_accumulator.py:matmul --op matmul --contract C-PRC-01

Signature: excess_rounding.
"""

import torch


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    total = a.new_zeros(len(a), b.shape[1], dtype=torch.float16)
    for start in range(0, len(b), 16):
        total += a[:, start : start + 16] @ b[start : start + 16]
    return total.to(a.dtype)
