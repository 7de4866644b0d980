"""Noticing any write to a tensor, without reading it on each call.

A tensor's version counter misses writes through `.data` and in inference mode. But PyTorch clears a
storage's copy-on-write mark before any operator writes to it, so a hash holds for as long as that mark does.
"""

import ctypes
import weakref
from pathlib import Path

import torch
import xxhash
from torch import nn

_hashes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_false_alarms: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_unmarkable: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# A few operators clear the mark on what they only read. It then saves nothing, and threads would race for it.
_MOST_FALSE_ALARMS = 8
# One tensor, and the storage's own Python object.
_SOLE_OWNER = 2


def fingerprint(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal to an earlier one only if the tensor holds the same values."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
        return id(tensor), None if tensor.is_inference() else tensor._version
    storage = tensor.untyped_storage()
    if not torch._C._is_cow_tensor(tensor) or (content := _hashes.get(storage)) is None:  # type: ignore[attr-defined]
        content = _read(tensor, storage)
    return content, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def address(tensor: torch.Tensor) -> int:
    """Where its values start. `data_ptr()` and `numpy()` would count as writes."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def _read(tensor: torch.Tensor, storage: torch.UntypedStorage) -> int:
    before = _hashes.pop(storage, None)
    is_marked = _mark(tensor, storage)
    content = _hash(storage)
    if is_marked:
        _hashes[storage] = content
    if content == before:
        _false_alarms[storage] = _false_alarms.get(storage, 0) + 1
    return content


def _hash(storage: torch.UntypedStorage) -> int:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
    return xxhash.xxh3_64_intdigest((ctypes.c_char * len(data)).from_address(address(data)))


def _mark(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """False for memory that NumPy or another process can write to behind PyTorch's back."""
    if storage in _unmarkable or _false_alarms.get(storage, 0) >= _MOST_FALSE_ALARMS:
        return False
    if not storage.resizable() and _is_private_mapping(storage):
        # A checkpoint's mapped pages take no mark, so they move to ordinary memory.
        storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        _unmarkable.add(storage)
        return False
    # The clone is dropped at once, so a later write only clears the mark and copies nothing.
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # Pinned memory, and some other allocators'.
        _unmarkable.add(storage)
        return False
    return True


def _is_private_mapping(storage: torch.UntypedStorage) -> bool:
    """Whether the storage is a private view of a file, which only one tensor refers to."""
    maps = Path("/proc/self/maps")
    if torch._C._storage_Use_Count(storage._cdata) > _SOLE_OWNER or not maps.exists():
        return False
    for line in maps.read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= storage.data_ptr() < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
