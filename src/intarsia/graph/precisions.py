"""The kinds of arithmetic that plans choose between. Plans and backends pass them by name."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """Not even one layer gets closer than `least_error`, so a tolerance below that rules it out unmeasured.

    `cost` is a product's time on tensor cores beside fp16's, roughly. It orders trials, and races decide.
    """

    name: str
    least_error: float
    cost: float = 1.0
    operands: torch.dtype = torch.float32

    @property
    def rounds(self) -> bool:
        return self.least_error > 0


LEAST_REDUCED_ERROR = 2e-5

FP32 = Precision("fp32", 0.0, cost=12)
BF16X3 = Precision("bf16x3", LEAST_REDUCED_ERROR, cost=3.5, operands=torch.bfloat16)
INT16 = Precision("int16", LEAST_REDUCED_ERROR, operands=torch.int16)
# With Winograd's transforms where they suit. It stands apart, since they add error.
INT16_WINOGRAD = Precision("int16-winograd", LEAST_REDUCED_ERROR, operands=torch.int16)
# That, with the large tiles rounded too, which errs several times as much.
INT16_COARSE = Precision("int16-coarse", 1e-4, operands=torch.int16)
TF32 = Precision("tf32", 1e-4, cost=2)
FP16 = Precision("fp16", 1e-4, operands=torch.float16)
BF16 = Precision("bf16", 2e-3, cost=0.9, operands=torch.bfloat16)
INT8 = Precision("int8", 3e-3, cost=0.7, operands=torch.int8)
# With attention in bytes too, which plain int8 leaves in int16.
INT8_ATTENTION = Precision("int8-attention", 3e-3, cost=0.7, operands=torch.int8)
FP8 = Precision("fp8", 2e-2, cost=0.6, operands=torch.float8_e4m3fn)

KNOWN = (FP32, BF16X3, INT16, INT16_WINOGRAD, INT16_COARSE, TF32, FP16, BF16, INT8, INT8_ATTENTION, FP8)
_BY_NAME = {precision.name: precision for precision in KNOWN}


def named(name: str) -> Precision:
    """A backend may offer any other name too."""
    return _BY_NAME.get(name) or Precision(name, LEAST_REDUCED_ERROR)
