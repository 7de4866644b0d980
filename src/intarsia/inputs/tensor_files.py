"""Tensor files: inputs are read from them, and results written."""

import contextlib
import json
import math
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from intarsia import files
from intarsia.errors import InputError

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt")
_COPIED_BYTES = 2**20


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


def write_tensors(path: Path, results: Iterable[Mapping[str, torch.Tensor] | None]) -> Path:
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
                    tensor = result[name].cpu()
                    if tensor.dtype == torch.bfloat16 and path.suffix in (".npy", ".npz"):
                        tensor = tensor.float()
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
        path = path.with_suffix(f".partial{path.suffix}") if failed else path
        with files.atomic_path(path) as scratch, scratch.open("wb") as output:
            _WRITERS[path.suffix](output, arrays)
    return path


class _Array(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: Iterator[bytes]


@dataclass
class _Spool:
    """One output's values on disk, since a file's header needs sizes that only the last input settles."""

    file: IO[bytes]
    dtype: torch.dtype
    row_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # Each shape in turn, and how many inputs in a row gave it.
    runs: list[tuple[tuple[int, ...], int]] = field(default_factory=list)

    def add(self, tensor: torch.Tensor) -> None:
        shape = tuple(tensor.shape)
        self.file.write(_bytes_of(tensor.to(self.dtype)))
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
        fill = math.nan if self.dtype.is_floating_point else 0
        gap = _bytes_of(torch.full(self.runs[0][0][1:], fill, dtype=self.dtype))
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


def _bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def _write_npy(file: IO[bytes], arrays: list[_Array]) -> None:
    (array,) = arrays
    kind = np.lib.format.dtype_to_descr(torch.empty(0, dtype=array.dtype).numpy().dtype)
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
        ((_, empty),) = safetensors.deserialize(
            safetensors.torch.save({"": torch.empty(0, dtype=array.dtype)})
        )
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[array.name] = {"dtype": empty["dtype"], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        file.writelines(array.data)


def _write_pt(file: IO[bytes], arrays: list[_Array]) -> None:
    tensors = {array.name: torch.empty(array.shape, dtype=array.dtype) for array in arrays}
    for array in arrays:
        memory, end = tensors[array.name].view(-1).view(torch.uint8).numpy().data, 0
        for part in array.data:
            memory[end : end + len(part)] = part
            end += len(part)
    torch.save(tensors, file)


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors, ".pt": _write_pt}
