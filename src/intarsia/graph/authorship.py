"""Whose code a class or function is: the user's, a library's or a framework's."""

import functools
import inspect
import sys
import sysconfig
import types
from abc import ABC
from argparse import Namespace
from typing import Any, Generic

from torch import nn

from intarsia.graph.mentions import mentioned

# Their objects and globals are machinery, and hold no model's settings.
FRAMEWORKS = {*sys.stdlib_module_names, "torch", "numpy", "intarsia"}
LIBRARIES = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_PLAIN_BASES = (object, nn.Module, types.SimpleNamespace, Namespace, ABC, Generic)
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


def package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_users(code: Any) -> bool:
    """Whether a class or a Python module comes from outside the installed libraries."""
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return package(name) not in FRAMEWORKS and not file.startswith(LIBRARIES)


def is_from_library(value: Any) -> bool:
    """Whether it is code from an installed package other than the frameworks."""
    if not isinstance(value, types.ModuleType | types.FunctionType | type):
        return False
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return package(name) not in FRAMEWORKS and not is_users(value)


def is_plain(kind: type) -> bool:
    """Whether a class has no code but the user's, all of which can be followed."""
    return _is_plain(kind)


@functools.lru_cache(1024)
def _is_plain(kind: type) -> bool:
    return kind is not object and all(base in _PLAIN_BASES or is_users(base) for base in kind.__mro__)


@functools.lru_cache(1024)
def library_names(kind: type) -> frozenset[str]:
    """What the class's methods that aren't followed may read, of the user's objects too."""
    bases = [base for base in kind.__mro__ if base not in _PLAIN_BASES and not is_users(base)]
    members = [member for base in bases for name, member in vars(base).items() if name not in CONSTRUCTORS]
    functions = (member.fget if isinstance(member, property) else member for member in members)
    unwrapped = (inspect.unwrap(function) for function in functions if inspect.isfunction(function))
    return frozenset().union(*(mentioned(f.__code__) for f in unwrapped if inspect.isfunction(f)))
