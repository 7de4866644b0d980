"""Checking the arguments that all trainers take."""

import math
import numbers

import torch

from intarsia.errors import InputError, suggest
from intarsia.units import parse_bytes

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def number(name: str, value: object, positive: bool = False) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        given = float(value)
        if math.isfinite(given) and (given > 0 if positive else given >= 0):
            return given
    raise InputError(f"{name} is {value!r}, and must be a number, {'above' if positive else 'at least'} 0.")


def size_in_bytes(name: str, value: object) -> int:
    if not (size := parse_bytes(value)):
        raise InputError(f"{name} is {value!r}, and must be a size such as 2GiB or 1500MB.")
    return size


def choose_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        has_bf16 = device.type != "cpu" and torch.get_device_module(device).is_bf16_supported(False)
        return torch.bfloat16 if has_bf16 else torch.float32
    if precision not in _DTYPES:
        raise InputError(f"There is no precision {precision!r}. {suggest(str(precision), _DTYPES)}")
    return _DTYPES[precision]
