"""Tensor files: inputs are read from them, and results written."""

import contextlib
import itertools
import json
import math
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors.numpy

from intarsia import files
from intarsia.errors import InputError
from intarsia.inputs.arrays import is_numpys_own, to_tensor, widened

if TYPE_CHECKING:
    import torch

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt")
_COPIED_BYTES = 2**20


def read_tensors(path: Path) -> "tuple[torch.Tensor, ...] | dict[str, torch.Tensor]":
    import safetensors.torch
    import torch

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


def _tensor(value: Any) -> "torch.Tensor":
    import torch

    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"it holds a {type(value).__name__} where a tensor should be")
    return value


def write_tensors(path: Path, results: Iterable[Mapping[str, np.ndarray] | None]) -> Path:
    """Each output is joined over the inputs, or, if its shape varies, numbered: `logits.0`, `logits.1`.

    A `.npy` file holds one array, so it gets the first output. None stands for an input that failed. Such
    a file must not pass for whole, so it gets another name, which is returned.
    """
    spools: dict[str, _Spool] = {}
    failed: list[int] = []
    with contextlib.ExitStack() as stack:
        try:
            for number, result in enumerate(results):
                if result is None:
                    failed.append(number)
                    continue
                names = list(result)[: 1 if path.suffix == ".npy" else None]
                if spools and names != list(spools):
                    raise InputError(f"The inputs give different outputs, which can't be joined in {path}.")
                for name in names:
                    tensor = result[name]
                    if not is_numpys_own(tensor.dtype) and path.suffix in (".npy", ".npz"):
                        tensor = widened(tensor)
                    if name not in spools:
                        file = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                        spools[name] = _Spool(file, tensor.dtype)
                    spools[name].add(tensor)
                    if path.suffix == ".npy" and len(spools[name].row_shapes) > 1:
                        raise InputError(
                            f"The results differ in shape, and {path} holds only one array. Use .npz."
                        )
        except OSError as error:
            raise files.disk_error(f"Can't write {path}", error) from error
        arrays = [array for name, spool in spools.items() for array in spool.arrays(name, set(failed))]
        path = _free_partial_name(path) if failed else path
        with files.atomic_path(path) as scratch, scratch.open("wb") as output:
            _WRITERS[path.suffix](output, arrays)
    return path


def _free_partial_name(path: Path) -> Path:
    """The user didn't name this file, so it must replace none."""
    marks = itertools.chain([".partial"], (f".partial.{number}" for number in itertools.count(2)))
    return next(itertools.filterfalse(os.path.lexists, (path.with_suffix(x + path.suffix) for x in marks)))


class _Array(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    data: Iterator[bytes]


@dataclass
class _Spool:
    """One output's values on disk, since a file's header needs sizes that only the last input settles."""

    file: IO[bytes]
    dtype: np.dtype
    row_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # Each shape in turn, and how many inputs in a row gave it.
    runs: list[tuple[tuple[int, ...], int]] = field(default_factory=list)

    def add(self, tensor: np.ndarray) -> None:
        shape = tensor.shape
        self.file.write(tensor.astype(self.dtype, copy=False).tobytes())
        self.row_shapes.add(shape[1:])
        before = self.runs.pop()[1] if self.runs and self.runs[-1][0] == shape else 0
        self.runs.append((shape, before + 1))

    def arrays(self, name: str, failed: set[int]) -> Iterator[_Array]:
        """In a joined array, an input that failed has one row of NaN, or of zeros if that is of integers."""
        if len(self.row_shapes) > 1:
            for number, (shape, data) in enumerate(self._by_input(failed)):
                if number not in failed:
                    yield _Array(f"{name}.{number}", self.dtype, shape, data)
            return
        rows = len(failed) + sum(math.prod(shape[:1]) * count for shape, count in self.runs)
        data = (part for _, parts in self._by_input(failed) for part in parts)
        yield _Array(name, self.dtype, (rows, *self.runs[0][0][1:]), data)

    def _by_input(self, failed: set[int]) -> Iterator[tuple[tuple[int, ...], Iterator[bytes]]]:
        shapes, start = (shape for shape, count in self.runs for _ in range(count)), 0
        fill = 0 if self.dtype.kind in "biu" else math.nan
        gap = np.full(self.runs[0][0][1:], fill, self.dtype).tobytes()
        for number in range(len(failed) + sum(count for _, count in self.runs)):
            if number in failed:
                yield (), iter([gap])
            else:
                size = math.prod(shape := next(shapes)) * self.dtype.itemsize
                yield shape, self._read(start, size)
                start += size

    def _read(self, start: int, size: int) -> Iterator[bytes]:
        self.file.seek(start)
        for done in range(0, size, _COPIED_BYTES):
            yield self.file.read(min(_COPIED_BYTES, size - done))


def _write_npy(file: IO[bytes], arrays: list[_Array]) -> None:
    (array,) = arrays
    kind = np.lib.format.dtype_to_descr(array.dtype)
    np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": array.shape})
    file.writelines(array.data)


def _write_npz(file: IO[bytes], arrays: list[_Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for array in arrays:
            with archive.open(f"{array.name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, [array])


def _write_safetensors(file: IO[bytes], arrays: list[_Array]) -> None:
    """The library writes only what is in memory. The widest types come first, which aligns them all."""
    arrays = sorted(arrays, key=lambda array: -array.dtype.itemsize)
    header, end = {}, 0
    for array in arrays:
        ((_, empty),) = safetensors.deserialize(safetensors.numpy.save({"": np.empty(0, array.dtype)}))
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[array.name] = {"dtype": empty["dtype"], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        file.writelines(array.data)


def _write_pt(file: IO[bytes], arrays: list[_Array]) -> None:
    import torch

    tensors = {}
    for array in arrays:
        values = np.empty(array.shape, array.dtype)
        memory, end = values.reshape(-1).view(np.uint8).data, 0
        for part in array.data:
            memory[end : end + len(part)] = part
            end += len(part)
        tensors[array.name] = to_tensor(values)
    torch.save(tensors, file)


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors, ".pt": _write_pt}
