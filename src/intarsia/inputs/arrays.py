"""NumPy arrays, in which results travel, and their way to and from tensors. Only that way needs torch."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import torch

Arrays: TypeAlias = dict[str, np.ndarray]


def dtype_named(name: str) -> np.dtype:
    """By PyTorch's name for it. NumPy itself lacks bf16 and the floats of 8 bits."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def is_numpys_own(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def widened(array: np.ndarray) -> np.ndarray:
    """In fp32, if it has floats of fewer bits."""
    is_narrow = array.dtype == np.float16 or not is_numpys_own(array.dtype)
    return array.astype(np.float32) if is_narrow else array


def to_array(tensor: "torch.Tensor") -> np.ndarray:
    import torch

    tensor = tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor
    if is_numpys_own(dtype := dtype_named(str(tensor.dtype).removeprefix("torch."))):
        return tensor.numpy(force=True)
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)


def to_tensor(array: np.ndarray) -> "torch.Tensor":
    import torch

    if is_numpys_own(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
