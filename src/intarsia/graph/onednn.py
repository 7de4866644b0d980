"""Large products in fp32 through oneDNN, since MKL has half its speed on AMD's processors."""

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_WORK = 2**23
# It keeps over half a megabyte for each shape that it has seen, so the rows are padded to one of these.
_ROWS = (8, 16, 32, 48, 64, 96, 128, 192, 256)


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, with no gradient."""
    pays = len(left) * right.numel() >= _LEAST_WORK and (right.is_contiguous() or len(left) >= _ROWS[-1])
    if not (pays and left.is_cpu and torch.backends.mkldnn.is_available()):
        return left @ right.T
    right, parts = right.contiguous(), []
    for rows in left.split(_ROWS[-1]):
        lacking = next(count for count in _ROWS if count >= len(rows)) - len(rows)
        padded = functional.pad(rows, (0, 0, 0, lacking)) if lacking else rows
        result = torch.ops.mkldnn._linear_pointwise(padded.contiguous(), right, None, "none", [], "")
        parts.append(result[: len(rows)])
    return torch.cat(parts) if len(parts) > 1 else parts[0]
