"""The structs, kernels and constants of `c/abi.h`, read from that file so that they are stated once."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from intarsia.native.toolchain import c_source

_TEXT = re.sub(r"//.*|#.*|WIDE ", "", c_source("abi.h"))
_BODIES = {name: body for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", _TEXT)}

STRUCTS = tuple(_BODIES)
KERNELS: dict[str, str] = dict(re.findall(r"void (\w+)\(const (\w+) \*, Team \*\);", _TEXT))
"""The struct that each kernel takes."""
CONSTANTS = {
    name: value
    for names in re.findall(r"enum \{([^}]*)\}", _TEXT)
    for value, name in enumerate(re.findall(r"\w+", names))
}


class Field(NamedTuple):
    """`c_type` ends in a star for a pointer. An array has a `length`, which is 0 if it is left open."""

    name: str
    c_type: str
    length: int | None = None


@functools.cache
def fields(struct: str) -> list[Field]:
    return [
        Field(name, c_type + star, int(length or 0) if bracket else None)
        for c_type, declarators in re.findall(r"(?:const )?(\w+) ([^;]+);", _BODIES[struct])
        for star, name, bracket, length in re.findall(r"(\*?)(\w+)(\[(\d*)\])?", declarators)
    ]


@functools.cache
def words(struct: str) -> list[Field]:
    """Its fields with nested structs and arrays spelled out, named as `offsetof` takes them."""
    return list(_flatten(struct, ""))


def struct(name: str, /, **values: Any) -> list[Any]:
    """The struct's words in order, from all its fields by name.

    A nested struct is given as its words, or as 0 if they all are.
    """
    names = [field.name for field in fields(name)]
    if values.keys() != set(names):
        raise TypeError(f"{name} in abi.h has the fields {names}, but was given {list(values)}")
    return [word for field in fields(name) for word in _as_words(values[field.name], field)]


def _as_words(value: Any, field: Field) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    is_absent = isinstance(value, int) and value == 0 and field.c_type in _BODIES
    return [value] * (len(words(field.c_type)) if is_absent else 1)


def _flatten(struct: str, prefix: str) -> Iterator[Field]:
    for name, c_type, length in fields(struct):
        for path in [name] if length is None else [f"{name}[{index}]" for index in range(length)]:
            if c_type in _BODIES:
                yield from _flatten(c_type, f"{prefix}{path}.")
            else:
                yield Field(prefix + path, c_type)
