"""What a submodule's graph takes for granted of the Python around it, and whether that still holds."""

import re
import types
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from intarsia import files
from intarsia.graph.fingerprints import fingerprint
from intarsia.graph.reach import ABSENT, CONTAINERS, Reach, is_record, label
from intarsia.graph.structure import CONSTANT_TYPES

_LITERALS = (Enum, torch.dtype, torch.device, np.generic, complex, bytes, range, slice)
# A model that switches between a few settings finds each of them here.
_REMEMBERED = 4
# The label of a key that is an object, which another process has at another address.
_BY_ADDRESS = re.compile(r"<\w+ \d+>")
# An artifact has one digest for all the items of a larger container.
_MOST_LISTED = 64
# Checking this many bytes of an array takes about as long as checking one item of a container.
_BYTES_PER_ITEM = 64


class Settings:
    """All that a module reaches, at one moment. The values of the buffers that `state` names are left out."""

    def __init__(self, module: nn.Module, state: Collection[str]) -> None:
        self._reach = Reach(module, named_only=True)
        values = self._reach.values
        changing = {id(values.get(name)) for name in state}
        arrays = {
            id(value): value
            for value in values.values()
            if isinstance(value, torch.Tensor | np.ndarray) and id(value) not in changing
        }
        self._arrays = list(arrays.values())
        self._contents = list(map(_content, self._arrays))
        contents = dict(zip(arrays, self._contents, strict=True))
        first_paths: dict[int, str] = {}
        self._keys = {}
        for path, value in values.items():
            # What two paths share is walked only once, so the second stands for the first.
            is_walked = not isinstance(value, (*CONSTANT_TYPES, *_LITERALS, torch.Tensor))
            first = first_paths.setdefault(id(value), path) if is_walked and not _is_empty(value) else path
            self._keys[path] = type(value), first, contents.get(id(value)) or _key(value)

    def are_current(self) -> bool:
        return self._reach.is_intact() and list(map(_content, self._arrays)) == self._contents

    def difference(self, other: "Settings") -> str | None:
        """The path of something that is not the same in both."""
        if self._keys == other._keys:
            return None
        paths = self._keys | other._keys
        return next(path for path in paths if self._keys.get(path) != other._keys.get(path)) or "structure"

    @property
    def size(self) -> int:
        """The work of `are_current`, in items compared."""
        unmarked = sum(array.nbytes for array in self._arrays if isinstance(array, np.ndarray))
        return self._reach.size + unmarked // _BYTES_PER_ITEM

    def portable(self, provenance: tuple[str, ...] = ()) -> dict[str, Any]:
        """Those that another process can compare with its own model, as numbers and digests.

        `provenance` names the attributes that only say where a model came from.
        """
        values, public, described = self._reach.values, {"": ""}, {"": _describe(self._reach.values[""])}
        summaries: dict[str, list[str]] = {}
        summary_of: dict[str, list[str]] = {}
        for path, parent in self._reach.parents.items():
            if not path or parent not in public:
                continue
            if path.endswith(provenance) or "__class__." in path or "<global " in path:
                continue
            step, holder = path[len(parent) :], values[parent]
            if isinstance(holder, dict | set | frozenset) and step.startswith(("[", "{")):
                if _BY_ADDRESS.search(step):
                    continue
                # A key is as likely to be someone's data as a value is.
                step = f"[{files.digest(step)}]"
            public[path] = public[parent] + step
            if parent in summary_of:
                summary_of[path] = summary_of[parent]
            elif isinstance(holder, (*CONTAINERS, tuple, frozenset)) and len(holder) > _MOST_LISTED:
                summary_of[path] = summaries.setdefault(f"{public[parent]}[...]", [])
            if path in summary_of:
                summary_of[path].append(f"{public[path]} {_describe(values[path])!r}")
            else:
                described[public[path]] = _describe(values[path])
        return described | {path: files.digest(sorted(items)) for path, items in summaries.items()}

    def unmet(self, assumes: Mapping[str, Any], provenance: tuple[str, ...]) -> str | None:
        """The path of something that is not as `portable` described it, or as it is given in plain."""
        described = self.portable(provenance)
        for path, assumed in assumes.items():
            value = self._reach.values.get(path, assumed)
            if path in described and repr(described[path]) == repr(assumed):
                continue
            if path in described and path not in self._reach.values:
                return path
            # `repr` tells 1 from 1.0 and True, and takes NaN for NaN.
            is_same = isinstance(value, CONSTANT_TYPES) and repr(value) == repr(assumed)
            if not is_same and repr(_describe(value)) != repr(assumed):
                return path or "structure"
        return None


class Watch:
    """Compares a module with what was assumed of it, and with how it stood when the watch began."""

    def __init__(
        self,
        module: nn.Module,
        assumes: Mapping[str, Any],
        state: Collection[str],
        provenance: tuple[str, ...] = (),
    ) -> None:
        self._module, self._state = module, state
        self._captured = Settings(module, state)
        self._unmet = self._captured.unmet(assumes, provenance)
        self._verdicts = [(self._captured, self._unmet)]

    def change(self) -> str | None:
        """The path of something that keeps the graph from standing for the module now."""
        for settings, verdict in self._verdicts:
            if settings.are_current():
                return verdict
        settings = Settings(self._module, self._state)
        verdict = self._unmet or self._captured.difference(settings)
        self._verdicts = [(settings, verdict), *self._verdicts][:_REMEMBERED]
        return verdict


def _content(array: torch.Tensor | np.ndarray) -> tuple[object, ...]:
    if isinstance(array, torch.Tensor):
        return fingerprint(array)
    return array.dtype, array.shape, array.tobytes()


def _is_empty(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, tuple, frozenset)) and not value


def _key(value: Any) -> object:
    """Equal for two values of one type if a call can't tell them apart, given that their parts are equal."""
    if isinstance(value, (*CONSTANT_TYPES, *_LITERALS)):
        return repr(value)
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, dict | nn.Module):
        # Order counts, as in a `Sequential`.
        return list(map(label, value._modules if isinstance(value, nn.Module) else value))
    has_parts = isinstance(value, (*CONTAINERS, tuple, frozenset, types.MethodType, torch.Tensor))
    return None if has_parts or is_record(value) else id(value)


def _describe(value: Any) -> Any:
    if isinstance(value, (str, *_LITERALS)):
        # An artifact is passed on, and text may be a key or someone's data.
        return files.digest(repr(value))
    if isinstance(value, CONSTANT_TYPES):
        return value
    if isinstance(value, torch.Tensor):
        return "a tensor"
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        return value.__name__
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        keys = sorted(key for key in value if isinstance(key, str)) if isinstance(value, dict | set) else []
        return f"{len(value)} items {files.digest(keys) if keys else ''}".strip()
    if isinstance(value, nn.Module):
        patched = [name for name in vars(value) if callable(getattr(type(value), name, None))]
        names = [name for name in (*value._modules, *patched) if name != "_compiled_call_impl"]
        return f"a {type(value).__name__}" + (f" with {', '.join(names)}" if names else "")
    return "absent" if value is ABSENT else f"a {type(value).__name__}"
