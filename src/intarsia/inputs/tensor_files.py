"""Tensor files: inputs are read from them, and results written."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from intarsia import files
from intarsia.errors import InputError

_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt")


def read_tensors(path: Path) -> tuple[torch.Tensor, ...] | dict[str, torch.Tensor]:
    loaded: Any
    if path.suffix.lower() == ".safetensors":
        loaded = safetensors.torch.load_file(path)
    elif path.suffix.lower() in (".pt", ".pth"):
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    else:
        loaded = np.load(path, allow_pickle=False)
        loaded = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    if isinstance(loaded, dict) and not all(name.startswith("arr_") for name in loaded):
        return {name: _tensor(value) for name, value in loaded.items()}
    values = (
        loaded.values()
        if isinstance(loaded, dict)
        else loaded
        if isinstance(loaded, tuple | list)
        else [loaded]
    )
    return tuple(map(_tensor, values))


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"it holds a {type(value).__name__} where a tensor should be")
    return value


def check_suffix(path: Path) -> None:
    if path.suffix not in _SUFFIXES:
        raise InputError(
            f"Can't write tensors to {path}: its name must end in one of {', '.join(_SUFFIXES)}."
        )


def write_tensors(path: Path, results: Sequence[Mapping[str, torch.Tensor]]) -> None:
    """Each output is joined over the inputs, or, if its shape varies, numbered: `logits.0`, `logits.1`.

    A `.npy` file holds one array, so it gets the first output.
    """
    named: dict[str, torch.Tensor] = {}
    for name in list(results[0])[: 1 if path.suffix == ".npy" else None]:
        tensors = [result[name].cpu() for result in results]
        if len({tensor.shape[1:] for tensor in tensors}) == 1:
            named[name] = torch.cat(tensors).contiguous() if tensors[0].dim() else torch.stack(tensors)
        else:
            named |= {f"{name}.{number}": tensor.contiguous() for number, tensor in enumerate(tensors)}
    if path.suffix == ".npy" and len(named) != 1:
        raise InputError(f"The results differ in shape, so they don't fit the one array of {path}. Use .npz.")
    with files.atomic_path(path) as scratch:
        if path.suffix == ".safetensors":
            scratch.write_bytes(safetensors.torch.save(named))
        elif path.suffix == ".pt":
            torch.save(named, scratch)
        else:
            arrays = {
                name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in named.items()
            }
            np.save(scratch, *arrays.values()) if path.suffix == ".npy" else np.savez(scratch, **arrays)  # type: ignore[arg-type]
