"""A loop nest: `output += term + term ...`, for every value of its variables."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Index:
    """A sum of variables, each times its stride."""

    strides: tuple[tuple[str, int], ...]
    offset: int = 0

    def __str__(self) -> str:
        parts = [name if stride == 1 else f"{stride}*{name}" for name, stride in self.strides]
        if self.offset > 0 or not parts:
            parts.append(str(self.offset))
        return "+".join(parts)


@dataclass(frozen=True)
class Access:
    tensor: str
    indices: tuple[Index, ...]

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for index in self.indices for name, _ in index.strides))

    def __str__(self) -> str:
        return f"{self.tensor}[{','.join(map(str, self.indices))}]"


ONE = Access("1", ())
"""Stands in where a term has fewer than two tensors."""


@dataclass(frozen=True)
class Term:
    """One multiply-add. `banked` is read from a core's bank, and `held` times `scale` from its registers."""

    scale: float
    banked: Access
    held: Access


@dataclass(frozen=True)
class Nest:
    """`resident` tensors are in the banks beforehand, and `local` ones stay in their group's buffer."""

    output: Access
    terms: tuple[Term, ...]
    extents: Mapping[str, int]
    relu: bool = False
    resident: frozenset[str] = frozenset()
    local: frozenset[str] = frozenset()

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """In the order of the loops. Those of held operands go outside, so that registers change seldom."""
        held = {name for term in self.terms for name in term.held.variables}
        return (*sorted(self.output.variables, key=lambda name: name not in held), *self.summed)

    @cached_property
    def summed(self) -> tuple[str, ...]:
        used = dict.fromkeys(name for access in self.reads for name in access.variables)
        return tuple(name for name in used if name not in self.output.variables)

    @property
    def reads(self) -> list[Access]:
        return [access for term in self.terms for access in (term.banked, term.held) if access != ONE]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor is just large enough for all its uses."""
        shapes: dict[str, tuple[int, ...]] = {}
        for access in (*self.reads, self.output):
            needed = [
                1 + index.offset + sum(stride * (self.extents[name] - 1) for name, stride in index.strides)
                for index in access.indices
            ]
            shapes[access.tensor] = tuple(map(max, needed, shapes.get(access.tensor, needed)))
        return shapes

    def elements(self, tensors: Iterable[str]) -> int:
        return sum(math.prod(self.shapes[name]) for name in set(tensors))

    def elements_used(self, tensors: Iterable[str]) -> int:
        """Without those that strides, offsets or diagonals skip."""
        uses = dict.fromkeys(self.shapes, 0)
        for access in {*self.reads, self.output}:
            uses[access.tensor] += math.prod(self.extents[name] for name in access.variables)
        return sum(min(uses[name], self.elements([name])) for name in set(tensors))

    @cached_property
    def sent(self) -> set[str]:
        """The tensors that the host sends for each run. Registers keep nothing between runs."""
        banked = {term.banked.tensor for term in self.terms} - self.resident
        return (banked | {term.held.tensor for term in self.terms}) - self.local - {ONE.tensor}

    @property
    def flops(self) -> int:
        return sum(1 + (term.held != ONE) for term in self.terms) * math.prod(self.extents.values())

    def __str__(self) -> str:
        def written(term: Term) -> str:
            factors = [str(access) for access in (term.banked, term.held) if access != ONE]
            if term.scale != 1 or not factors:
                factors.insert(0, f"{term.scale:g}")
            return " * ".join(factors)

        total = " + ".join(map(written, self.terms))
        return f"{self.output} {'+=' if self.summed else '='} {f'relu({total})' if self.relu else total}"
