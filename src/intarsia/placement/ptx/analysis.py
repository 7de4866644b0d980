"""Which pointer parameters a kernel reads and writes, found by following where its addresses come from.

The order of instructions is ignored, so an access counts if it could happen at all.
"""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from intarsia.placement.ptx.flows import Access, Effects, Flow, Names, Step, effects_of
from intarsia.placement.ptx.parsing import Module, Parameter

Root: TypeAlias = int | str
"""A parameter's index, or the name of a variable."""
_SCRATCH = "shared and local memory"
R = TypeVar("R", bound=Step | Access)


class How(enum.Enum):
    IS = "the root's own value, maybe moved"
    FROM = "computed from it"
    BEHIND = "loaded through it"
    PART = "loaded through it, and too narrow to be an address by itself"


class Origin(NamedTuple):
    root: Root
    how: How = How.IS

    @property
    def may_be_address(self) -> bool:
        return self.how in (How.IS, How.BEHIND)


@dataclass(frozen=True)
class Accesses:
    """The unknown parameters are among both `reads` and `writes`.

    An indirect kernel reaches memory that no parameter points to, and so may touch any buffer.
    """

    parameters: int
    reads: list[int]
    writes: list[int]
    unknown: list[int]
    indirect: bool
    variables_read: list[str]
    variables_written: list[str]


def analyse(module: Module) -> dict[str, Accesses]:
    return {
        name: _Analysis(name, function.parameters, effects_of(name, module)).result()
        for name, function in module.functions.items()
        if function.is_kernel
    }


class _Analysis:
    def __init__(self, kernel: str, parameters: Sequence[Parameter], effects: Effects) -> None:
        self._effects, self._parameters = effects, parameters
        self._seeds: dict[str, set[Origin]] = {
            f"{kernel}/{parameter.name}": {Origin(index)}
            for index, parameter in enumerate(parameters)
            if parameter.may_hold_address
        }
        for name, space in effects.spaces.items():
            if space in ("global", "const", "shared", "local"):
                self._seeds[name] = {Origin(name if space in ("global", "const") else _SCRATCH)}
        self._pointers: set[Root] = {index for index, each in enumerate(parameters) if each.is_marked_pointer}
        seeds = (origin for seeded in self._seeds.values() for origin in seeded)
        self._pointers |= {origin.root for origin in seeds if isinstance(origin.root, str)}
        self._addresses: set[str] = set()
        # For each distance between two pointers, the one that was taken away.
        self._bases: dict[Names, set[Origin]] = {}
        # A 64-bit size looks like a pointer. One that is an address all by itself is certainly a pointer.
        self._origins = self._propagate(effects.steps)
        used = [step.sources[0] for step in effects.steps if step.flow is Flow.CONVERSION and step.sources]
        single = [step for step in effects.steps if step.flow is Flow.COPY or self._terms(step) < 2]
        alone = self._propagate(single)
        for names in (*used, *(access.address for access in effects.accesses if not access.is_on_chip)):
            self._pointers |= {o.root for name in names for o in alone[name] if o.how is How.IS}
        for step in effects.steps:
            if step.flow is Flow.DIFFERENCE and len(step.sources) == 2:
                first, second = (_roots(self._of(names), How.IS) for names in step.sources)
                if len(second) == 1 and second <= self._pointers:
                    self._bases[step.results] = set(map(Origin, second))
                    # Only from a pointer is a pointer taken.
                    self._pointers |= first
        self._addresses = self._certain_addresses()
        self._origins = self._propagate(effects.steps)

    def result(self) -> Accesses:
        reads, writes, unknown = set[Root](), set[Root](), set[Root]()
        indirect, escaped = self._effects.calls_unknown_code, self._of(self._effects.escapes)
        for access in self._effects.accesses:
            if access.is_on_chip and access.space != "const":
                continue
            direct, doubtful, is_indirect = self._targets(access)
            reads |= direct if access.reads else set()
            writes |= direct if access.writes else set()
            unknown, indirect = unknown | doubtful, indirect or is_indirect
            if direct != {_SCRATCH} and access.is_wide:
                escaped |= {origin for origin in self._of(access.stored) if origin.root in self._pointers}
        if Origin(_SCRATCH) in escaped:
            escaped |= self._origins[_SCRATCH]
        if self._effects.prints:
            # Its arguments pass through local memory, and any of them may be a string.
            reads |= _roots(self._origins[_SCRATCH], How.IS)
        unknown |= _roots(escaped, How.IS)
        reads, writes = reads | unknown, writes | unknown
        indices = _indices(reads), _indices(writes), _indices(unknown)
        return Accesses(len(self._parameters), *indices, indirect, _variables(reads), _variables(writes))

    def _targets(self, access: Access) -> tuple[set[Root], set[Root], bool]:
        """What it points into, what it can't be followed through, and whether it may point anywhere."""
        origins = self._of(access.address)
        direct, behind = _roots(origins, How.IS), _roots(origins, How.BEHIND)
        if access.is_descriptor:
            # A tensor map that is passed by value stands for its buffer. Any other is a pointer in memory.
            behind |= {root for root in direct if not self._is_structure(root)}
        if not (direct or behind or access.is_on_chip):
            every = {index for index, parameter in enumerate(self._parameters) if parameter.may_hold_address}
            return direct, {origin.root for origin in origins} or set[Root](every), True
        # Offsets from a certain address were dropped on the way, so these were used in its place.
        computed = set() if any(map(self._is_structure, direct)) else _roots(origins, How.FROM) - direct
        return direct, behind | computed, bool(behind)

    def _of(self, names: Iterable[str]) -> set[Origin]:
        return {origin for name in names for origin in self._origins[name]}

    def _terms(self, step: Step) -> int:
        """How many of its sources could be an address."""
        return sum(any(origin.may_be_address for origin in self._of(names)) for names in step.sources)

    def _propagate(self, steps: Sequence[Step]) -> dict[str, set[Origin]]:
        rules: list[Step | Access] = list(steps)
        rules += [access for access in self._effects.accesses if access.loaded or access.stored]
        origins = defaultdict(set, {name: set(seeded) for name, seeded in self._seeds.items()})

        def apply(rule: Step | Access) -> Iterable[str]:
            flows = self._flow(rule, origins) if isinstance(rule, Step) else _through_memory(rule, origins)
            for names, found in flows:
                for name in names:
                    if not found <= origins[name]:
                        origins[name] |= found
                        yield name

        _until_settled(rules, apply)
        return origins

    def _flow(self, step: Step, origins: dict[str, set[Origin]]) -> list[tuple[Names, set[Origin]]]:
        found: set[Origin] = set()
        has_base = step.flow is Flow.SUM and any(map(self._is_address, step.sources))
        for position, names in enumerate(step.sources):
            carried = {origin for name in names for origin in origins[name]}
            if step.flow is Flow.DIFFERENCE and position and self._is_address(step.sources[0]):
                continue  # In `a + (b - a)`, a compiler's way to reach b, it is b that matters.
            if step.flow is Flow.OTHER or (step.flow is Flow.DIFFERENCE and position):
                direct = How.IS, How.FROM
                carried = {Origin(root, How.FROM if how in direct else How.PART) for root, how in carried}
            elif step.flow is Flow.PACKING:
                carried = _widened(carried)
            elif has_base and not self._is_address(names):
                # What is added to an address is an offset, unless it is a distance between pointers.
                carried &= set(map(Origin, self._pointers))
            found |= carried
        if step.flow is Flow.DIFFERENCE:
            found -= self._bases.get(step.results, set())
        return [(step.results, found)]

    def _is_address(self, names: Names) -> bool:
        return not self._addresses.isdisjoint(names)

    def _certain_addresses(self) -> set[str]:
        # A structure may hold sizes beside its pointers.
        plain = {root for root in self._pointers if not self._is_structure(root)}
        found = {name for name, seeded in self._seeds.items() if all(root in plain for root, _ in seeded)}
        steps = self._effects.steps
        distances = {name for step in steps if step.flow is Flow.DIFFERENCE for name in step.results}

        def apply(step: Step) -> Iterable[str]:
            flows = step.flow in (Flow.COPY, Flow.SUM) and not all(map(found.isdisjoint, step.sources))
            new = set(step.results) - found - distances if flows or step.flow is Flow.CONVERSION else set()
            found.update(new)
            return new

        _until_settled(steps, apply)
        return found

    def _is_structure(self, root: Root) -> bool:
        return isinstance(root, int) and self._parameters[root].is_structure


def _through_memory(access: Access, origins: dict[str, set[Origin]]) -> list[tuple[Names, set[Origin]]]:
    """Shared and local memory count as one cell, which holds every address that is stored in it."""
    roots = {origin.root for name in access.address for origin in origins[name] if origin.may_be_address}
    roots = {_SCRATCH} if access.space in ("shared", "local") else roots
    loaded = {Origin(root, How.PART) for root in roots - {_SCRATCH}}
    loaded |= origins[_SCRATCH] if _SCRATCH in roots else set()
    flows = [(access.loaded, _widened(loaded) if access.is_wide else loaded)]
    if _SCRATCH in roots:
        flows.append(((_SCRATCH,), {origin for name in access.stored for origin in origins[name]}))
    return flows


def _widened(origins: set[Origin]) -> set[Origin]:
    return {Origin(origin.root, How.BEHIND) if origin.how is How.PART else origin for origin in origins}


def _roots(origins: set[Origin], how: How) -> set[Root]:
    return {origin.root for origin in origins if origin.how is how}


def _inputs_of(rule: Step | Access) -> Iterable[str]:
    if isinstance(rule, Step):
        return (name for names in rule.sources for name in names)
    return (*rule.address, *rule.stored, _SCRATCH)


def _until_settled(rules: Sequence[R], apply: Callable[[R], Iterable[str]]) -> None:
    """Apply each rule, and again whenever `apply` says that one of its inputs has changed."""
    users: dict[str, list[int]] = defaultdict(list)
    for index, rule in enumerate(rules):
        for name in _inputs_of(rule):
            users[name].append(index)
    waiting = deque(range(len(rules)))
    is_waiting = set(waiting)
    while waiting:
        is_waiting.remove(index := waiting.popleft())
        for name in apply(rules[index]):
            waiting += (new := [user for user in dict.fromkeys(users[name]) if user not in is_waiting])
            is_waiting.update(new)


def _indices(roots: set[Root]) -> list[int]:
    return sorted(root for root in roots if isinstance(root, int))


def _variables(roots: set[Root]) -> list[str]:
    return sorted(root for root in roots - {_SCRATCH} if isinstance(root, str))
