"""Giving back the memory that reading a tensor took, if it lies in a checkpoint or another mapped file."""

import contextlib
import ctypes
import mmap
import os
import re
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from intarsia.graph.fingerprints import address
from intarsia.graph.reach import is_plain_tensor

# Reading one page maps its neighbours too, up to a huge page.
_NEIGHBOURHOOD = 2**21
_LEAST_BYTES = 2**16
# In an entry of /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = 2**63, 2**62, 2**61
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ [1-9]", re.MULTILINE)
_own: "weakref.WeakKeyDictionary[mmap.mmap, range]" = weakref.WeakKeyDictionary()
_foreign: "weakref.WeakKeyDictionary[torch.UntypedStorage, range]" = weakref.WeakKeyDictionary()


def as_bytes(mapping: mmap.mmap, offset: int, count: int) -> torch.Tensor:
    """A part of a file's mapping that nothing writes through."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch has no tensors that are only for reading.
        tensor = torch.frombuffer(mapping, dtype=torch.uint8, count=count, offset=offset)
    _own[mapping] = range(address(tensor) - offset, address(tensor) - offset + len(mapping))
    return tensor


def mapping_of(tensor: torch.Tensor) -> mmap.mmap | None:
    """The one that `as_bytes` was given."""
    mappings = (reference() for reference in _own.keyrefs() if tensor.is_cpu)
    return next((each for each in mappings if each is not None and address(tensor) in _own[each]), None)


def release(tensor: torch.Tensor, whole_file: bool = False) -> None:
    """Its values stay, and so does any page that was changed. A tensor in ordinary memory is left alone."""
    if (
        not is_plain_tensor(tensor)
        or not tensor.is_cpu
        or tensor.nbytes < _LEAST_BYTES
        or (storage := tensor.untyped_storage()).resizable()
    ):
        return
    start = address(tensor)
    last = start + tensor.itemsize * sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )

    def pages_within(span: range) -> range:
        if whole_file:
            return span[:: mmap.PAGESIZE]
        end = min(last - last % _NEIGHBOURHOOD + _NEIGHBOURHOOD, span.stop)
        return range(max(start - start % _NEIGHBOURHOOD, span.start), end, mmap.PAGESIZE)

    if (mapping := mapping_of(tensor)) is not None:
        _drop(pages_within(_own[mapping]))
        return
    with contextlib.suppress(OSError):
        if storage not in _foreign:
            _foreign[storage] = _file_mapping_at(start)
        if start in _foreign[storage]:
            for pages in _unchanged(pages_within(_foreign[storage])):
                _drop(pages)


def release_weights(model: torch.nn.Module) -> None:
    """With all else that was read of their files."""
    released: list[range] = []
    for weight in filter(is_plain_tensor, model.parameters()):
        if not any(address(weight) in span for span in released):
            release(weight, whole_file=True)
            released += filter(None, [_foreign.get(weight.untyped_storage())])


class ReleasingJoined(TorchFunctionMode):
    """For a loader that joins a checkpoint's tensors, as those of experts are, and would hold them twice."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for part in args[0] if args and func in (torch.stack, torch.cat) else ():
            release(part)
        return result


def parts_of(tensor: torch.Tensor, rows: int) -> Iterator[torch.Tensor]:
    """So many rows at a time, released as the later ones are asked for."""
    first = 0
    for number, part in enumerate(tensor.split(rows), 1):
        yield part
        # The rows of a transposed matrix all lie on the same pages.
        if part.is_contiguous() and (read := tensor[first : number * rows]).nbytes >= 2 * _NEIGHBOURHOOD:
            release(read)
            first = number * rows
    release(tensor)


def _file_mapping_at(place: int) -> range:
    found = _FILE_MAPPING.findall(Path("/proc/self/maps").read_bytes())
    spans = (range(int(start, 16), int(end, 16)) for start, end in found)
    return next((span for span in spans if place in span), range(0))


def _unchanged(pages: range) -> list[range]:
    """The runs that the file can give again. A private mapping's page leaves its file once written."""
    with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        entries = os.pread(file.fileno(), 8 * len(pages), 8 * (pages.start // mmap.PAGESIZE))
    flags = np.frombuffer(entries, np.uint64)
    changed = np.flatnonzero((flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_A_FILE == 0))
    bounds = np.concatenate([[-1], changed, [len(flags)]])
    runs = (slice(bounds[at] + 1, bounds[at + 1]) for at in np.flatnonzero(np.diff(bounds) > 1))
    return [pages[run] for run in runs if (flags[run] & _OF_A_FILE).any()]


def _drop(pages: range) -> None:
    size = len(pages) * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(int(pages.start)), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
