"""Choosing a token from logits, in C."""

import ctypes
import functools
import math
import numbers
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intarsia.errors import InputError
from intarsia.native import abi, toolchain
from intarsia.native.host_target import host_target


@dataclass(frozen=True)
class Sampling:
    """As in transformers. A temperature of 0 is greedy, and a `top_k` of 0 is no limit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        is_whole = isinstance(self.top_k, numbers.Integral)
        limits = {
            "temperature": (0 <= self.temperature < math.inf, "a number of at least 0, such as 0.7"),
            "top_k": (is_whole and 0 <= self.top_k < 2**63, "a whole number of at least 0, such as 50"),
            "top_p": (0 <= self.top_p <= 1, "from 0 to 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "a number above 0, such as 1.1"),
        }
        for name, (holds, wanted) in limits.items():
            if not holds:
                raise InputError(f"The {name} must be {wanted}, not {getattr(self, name)}.")


class Sampler:
    """For one sequence. It draws only when it picks, so drafts don't change what a seed gives."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        state = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        settings = {name: value for name, value in vars(sampling).items() if name != "seed"}
        layout = "".join("d" if field.c_type == "double" else "q" for field in abi.words("Sampling"))
        packed = struct.pack(layout, *abi.struct("Sampling", **settings, state=state))
        self._settings = ctypes.create_string_buffer(packed)
        self._reads_history, self._vocabulary = sampling.repetition_penalty != 1, vocabulary
        self._candidates = np.empty(vocabulary, np.int64)
        self._pick = _library().pick_token

    def pick(self, logits: np.ndarray, history: Sequence[int], noise: np.ndarray | None = None) -> int:
        """It overwrites the logits. With `noise`, an exponential draw for each, it picks as PyTorch would."""
        past = np.array(history if self._reads_history else (), np.int32)
        drawn = None if noise is None else self._address(noise)
        arguments = self._address(logits), len(logits), past.tobytes(), len(past), drawn
        token = self._pick(self._settings, *arguments, self._candidates.ctypes.data)
        if token < 0:
            raise InputError("No token can be chosen: the model's logits hold NaN, or all are ruled out.")
        return token

    def _address(self, row: np.ndarray) -> int:
        assert row.dtype == np.float32
        assert (row.shape, row.strides) == ((self._vocabulary,), (4,))
        return row.ctypes.data


def allow_only(logits: np.ndarray, bits: np.ndarray) -> None:
    """Rules out each token whose bit is clear in these int32 words."""
    assert logits.dtype == np.float32
    assert logits.strides == bits.strides == (bits.itemsize,) == (4,)
    assert 32 * len(bits) >= len(logits)
    _library().allow_only(logits.ctypes.data, len(logits), bits.ctypes.data)


@functools.cache
def _library() -> ctypes.CDLL:
    library, pointer, number = toolchain.generation_library(host_target()), ctypes.c_void_p, ctypes.c_int64
    library.pick_token.argtypes = (pointer, pointer, number, pointer, number, pointer, pointer)
    library.pick_token.restype = number
    library.allow_only.argtypes = (pointer, number, pointer)
    return library
