"""The places that a model's run can have written to, as opposed to another thread."""

import functools
import re
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from intarsia.graph.authorship import is_plain
from intarsia.graph.mentions import Writes, mentioned

REGISTRIES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_CODE = (types.FunctionType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, type)
# Code knows what these hold by other names.
_BOUND = ("__defaults__", "__kwdefaults__", "__self__", "args", "keywords")
_LAST_NAME = re.compile(r"(\w+)>?((?:\[[^\[\]]*\])*)$")


class Written:
    """Beside other threads, only those are put back that the model owns or that its code writes to."""

    def __init__(
        self,
        values: Mapping[str, Any],
        parents: Mapping[str, str],
        codes: Collection[types.CodeType],
        runs_root: bool,
    ) -> None:
        self._is_alone = len(sys._current_frames()) == 1
        self._ids: set[int] = set()
        self._owned: set[int] = set()
        if self._is_alone:
            return
        self._writes = Writes.of(codes)
        self._mentioned = frozenset().union(*map(mentioned, codes))
        self._texts = {value for value in values.values() if isinstance(value, str)}
        self._sets_any_name = any(not {"setattr", "delattr"}.isdisjoint(mentioned(c)) for c in codes)
        shared = set() if runs_root else {""}
        for path, value in values.items():
            parent = parents[path]
            holder = values[parent]
            is_own = runs_root and (isinstance(value, nn.Module) or _is_modules_own(holder, path, value))
            is_foreign = isinstance(holder, (*_CODE, functools.partial)) or is_plain(type(holder))
            if (parent in shared or is_foreign) and not is_own:
                shared.add(path)
            if path not in shared:
                self._owned.add(id(value))
            if path not in shared or self._is_mutated(path):
                self._ids.add(id(value))
            if isinstance(value, nn.Module):
                registries = (vars(value)[name] for name in REGISTRIES)
                self._ids.update(id(r) for r in registries if runs_root or self._writes.assigned & r.keys())

    def has(self, value: Any) -> bool:
        return self._is_alone or id(value) in self._ids

    def has_variable(self, path: str) -> bool:
        name = path.rstrip(">").replace(" ", ".").rpartition(".")[2]
        return self._is_alone or name in self._writes.assigned

    def has_field(self, owner: Any, name: str) -> bool:
        return (
            self._is_alone
            or name in self._writes.assigned
            or (id(owner) in self._owned and (isinstance(owner, nn.Module) or not is_plain(type(owner))))
            or (self._sets_any_name and name in self._texts)
        )

    def may_use_up(self, key: Any, value: Any) -> bool:
        """Whether the model's code may draw from the iterator or generator there."""
        return self._is_alone or id(value) in self._owned or key in self._mentioned

    def _is_mutated(self, path: str) -> bool:
        if not (found := _LAST_NAME.search(path)):
            return False
        mutated, keys = self._writes.mutated, re.findall(r"\['([^']*)'\]", found[2])
        is_named = found[1] in mutated or found[1] in _BOUND
        return is_named and all(key in mutated or key in self._texts for key in keys)


def _is_modules_own(holder: Any, path: str, value: Any) -> bool:
    return isinstance(holder, nn.Module) and (isinstance(value, torch.Tensor) or path.endswith(HOOKS))
