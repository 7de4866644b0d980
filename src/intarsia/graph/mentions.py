"""The names that Python code mentions, and those of them that it may write to."""

import dis
import functools
import inspect
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import dropwhile, zip_longest

# With these, code may call a method that it doesn't spell out.
_LOOKUPS = frozenset({"getattr", "__getattribute__", "attrgetter", "methodcaller", "getmembers", "exec"})
# And with these, it may read all of an object's data.
_BULK_READS = frozenset(
    {"vars", "__dict__", "asdict", "astuple", "replace", "copy", "deepcopy", "dumps", "format", "format_map"}
)
_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "rotate"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "move_to_end"}
    | {"fill", "__setitem__", "__delitem__"}
)
_MUTATING_FUNCTIONS = frozenset({"copyto", "heappush", "heappop", "insort", "shuffle", "setitem"})
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ASSIGNMENTS = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")}

Steps = list[dis.Instruction]


@dataclass(frozen=True)
class Writes:
    """`assigned` names may be bound to something else. What `mutated` names hold may be changed in place."""

    assigned: frozenset[str]
    mutated: frozenset[str]

    @classmethod
    def of(cls, codes: Collection[types.CodeType]) -> "Writes":
        mutated, writers, size = set[str](), set[str](), -1
        while size != len(writers):
            size = len(writers)
            for code in codes:
                names, changes_an_argument = _mutated(code, frozenset(writers & mentioned(code)))
                mutated |= names
                if changes_an_argument:
                    writers.add(code.co_name)
        assigned = (step.argval for code in codes for step in _steps(code) if step.opname in _ASSIGNMENTS)
        return cls(frozenset(assigned), frozenset(mutated))


@functools.lru_cache(4096)
def mentioned(code: types.CodeType) -> frozenset[str]:
    """Its attributes, globals, free variables and text constants."""
    return frozenset({*code.co_names, *code.co_freevars, *_texts(code.co_consts)})


@functools.lru_cache(1024)
def operands(code: types.CodeType, instructions: str | tuple[str, ...]) -> list[str]:
    """What the code's instructions with these endings refer to."""
    return list(dict.fromkeys(step.argval for step in _steps(code) if step.opname.endswith(instructions)))


@functools.lru_cache(1024)
def computes_names(code: types.CodeType) -> bool:
    """Whether it looks up attributes in any way but `getattr(a.b, "constant")`."""
    if _LOOKUPS.isdisjoint(mentioned(code)):
        return False
    steps = list(_steps(code))
    for index, step in enumerate(steps):
        if step.opname.startswith("LOAD_") and isinstance(step.argval, str) and step.argval in _LOOKUPS:
            name, after, *_ = *dropwhile(lambda s: s.opname == "LOAD_ATTR", steps[index + 2 :]), step, step
            is_whole = after.opname in ("LOAD_CONST", "PRECALL", "CALL") and name.opname == "LOAD_CONST"
            if not (step.argval == "getattr" and is_whole and str(name.argval).isidentifier()):
                return True
            if after.opname == "LOAD_CONST" and isinstance(after.argval, str):
                return True  # The two may be the start of one expression.
    return False


def reads_in_bulk(code: types.CodeType) -> bool:
    """A function that it imports isn't followed, and may read anything of what it is given."""
    return not _BULK_READS.isdisjoint(mentioned(code)) or bool(operands(code, "IMPORT_NAME"))


def _texts(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from mentioned(constant)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _texts(item)


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _steps(inner)


@functools.lru_cache(1024)
def _mutated(code: types.CodeType, writers: frozenset[str]) -> tuple[frozenset[str], bool]:
    """The names of what the code changes in place or hands to `writers`, and whether an argument is one."""
    steps = list(_steps(code))
    targets = list(_targets(steps, writers))
    names, aliases = set[str](), set[str]()
    for target in targets:
        names.update(step.argval for step in target if isinstance(step.argval, str))
        for step, following in zip_longest(target, target[1:]):
            is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            if is_variable and not (following and following.opname == "LOAD_ATTR"):
                for alias in _variables(step) - aliases:
                    aliases.add(alias)
                    targets += _sources(steps, alias)
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
    return frozenset(names), not aliases.isdisjoint(code.co_varnames[:count])


def _targets(steps: Steps, writers: frozenset[str]) -> Iterator[Steps]:
    """The expressions that give what is changed in place."""
    for index, step in enumerate(steps):
        name = step.argval if step.opname.startswith("LOAD_") and isinstance(step.argval, str) else ""
        # PyTorch's in-place operators end in one underscore.
        is_mutator = name in _MUTATORS or (name[-1:] == "_" and name[-2:] != "__")
        if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            yield _within(steps, step)
        elif step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            stores = (later for later in steps[index:] if later.opname.startswith("STORE_"))
            yield _within(steps, next(stores))
        elif name in writers or name in _MUTATING_FUNCTIONS:
            calls = (_within(steps, later) for later in steps[index:] if later.opname.startswith("CALL"))
            yield next((call for call in calls if step in call), [step])
        elif is_mutator and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield _within(steps, step)[:-1] or steps[:index]


def _sources(steps: Steps, variable: str) -> Iterator[Steps]:
    """The lines that may make the variable another name for something. Arithmetic makes a new object."""
    for store in steps:
        if store.opname.startswith(("STORE_FAST", "STORE_DEREF")) and variable in _variables(store):
            line = [step for step in steps if _span(step)[0][0] == _span(store)[0][0]]
            if all(step.opname != "BINARY_OP" for step in line):
                yield line


def _variables(step: dis.Instruction) -> set[str]:
    return set(step.argval) if isinstance(step.argval, tuple) else {step.argval}


def _within(steps: Steps, outer: dis.Instruction) -> Steps:
    start, end = _span(outer)
    return [step for step in steps if start <= _span(step)[0] and _span(step)[1] <= end]


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where its expression starts and ends in the source."""
    line, end_line, column, end_column = (number or 0 for number in step.positions or dis.Positions())
    return (line, column), (end_line, end_column)
