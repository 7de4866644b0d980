"""PTX text as functions and their instructions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from intarsia.errors import InputError

_NOISE = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*"?', re.DOTALL)
# These end with their line, and have no semicolon.
_LINE_DIRECTIVE = re.compile(r"^[ \t]*(?:\.(?:loc|file)\b|#)[^\n]*", re.MULTILINE)
_NAME = r"[A-Za-z_$%][\w$]*"
_NAMES = re.compile(rf"(?<![\w$.]){_NAME}")
_HEAD = re.compile(
    rf"\.(entry|func)\b\s*(?:\.attribute\s*\(\.unified\([^()]*\)\)\s*)?(?:\(([^()]*)\))?\s*({_NAME})\s*(?:\(([^()]*)\))?"
)
_START = re.compile(rf"(?:\s|[{{}}]|{_NAME}\s*:(?!:))*+")
_STATEMENT = re.compile(rf"(?:@\s*!?\s*{_NAME}\s*)?([.\w:]+)(.*)", re.DOTALL)
_DECLARED = re.compile(rf"(?<![\w$.])({_NAME})\s*(?:<\d+>)?\s*(?:\[[^\[\]]*\]\s*)*(?:,|=|$)")
_BITS = re.compile(r"\.([bsuf])(8|16|32|64|128)\b")


@dataclass(frozen=True)
class Operand:
    """The registers and variables that it names. An address is in square brackets."""

    names: tuple[str, ...]
    is_address: bool


@dataclass(frozen=True)
class Instruction:
    """`parts` is the opcode between its dots, with `shared::cta` and the like shortened to `shared`."""

    parts: tuple[str, ...]
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    may_hold_address: bool
    is_marked_pointer: bool
    is_structure: bool


@dataclass
class Function:
    is_kernel: bool
    parameters: list[Parameter]
    results: list[Parameter]
    instructions: list[Instruction] = field(default_factory=list)
    spaces: dict[str, str] = field(default_factory=dict)


@dataclass
class Module:
    """`spaces` gives each variable's state space, such as `global`. Functions have their own besides."""

    address_bits: int
    functions: dict[str, Function] = field(default_factory=dict)
    spaces: dict[str, str] = field(default_factory=dict)


def parse(text: str, origin: str) -> Module:
    text = _LINE_DIRECTIVE.sub("", _NOISE.sub(lambda noise: "\n" * noise[0].count("\n") + " ", text))
    if not re.match(r"\s*\.version\s+\d", text):
        raise InputError(f"{origin} is not PTX, which starts with .version. Make it with: nvcc -ptx FILE.cu")
    module = Module(64 if re.search(r"\.address_size\s+64", text) else 32)
    for head, body, position in _top_level(text, origin):
        if not (match := _HEAD.search(head)):
            if re.search(r"\.entry\b", head):
                raise _malformed(origin, text, position, "this kernel's header can't be read")
            module.spaces |= _declarations(head)
        elif body is not None:
            parameters = _parameters(match[4], module.address_bits)
            results = _parameters(match[2], module.address_bits)
            module.functions[match[3]] = function = Function(match[1] == "entry", parameters, results)
            _read_body(function, body, origin, text, position)
    if not any(function.is_kernel for function in module.functions.values()):
        raise InputError(f"{origin} has no kernel, which PTX marks with .entry.")
    return module


def _top_level(text: str, origin: str) -> Iterator[tuple[str, str | None, int]]:
    """Each declaration, its body if it has one, and where that starts."""
    depth = start = opened = 0
    for mark in re.finditer(r"[{};]", text):
        if mark[0] == "{":
            opened = opened if depth else mark.start()
            depth += 1
        elif mark[0] == "}":
            if (depth := depth - 1) < 0:
                raise _malformed(origin, text, mark.start(), "this brace closes nothing")
            if not depth:
                yield text[start:opened], text[opened + 1 : mark.start()], opened + 1
                start = mark.end()
        elif not depth:
            yield text[start : mark.start()], None, start
            start = mark.end()
    if depth or re.search(r"\.(entry|func)\b", text[start:]):
        raise _malformed(origin, text, opened if depth else len(text), "the file ends inside a function")


def _read_body(function: Function, body: str, origin: str, text: str, position: int) -> None:
    scopes: list[dict[str, str]] = [{}]
    for statement in body.split(";"):
        lead = _START.match(statement)[0]  # type: ignore[index]
        for brace in re.findall("[{}]", lead):
            scopes = [*scopes, {}] if brace == "{" else scopes[:-1] or [{}]
        position += len(statement) + 1
        if not (rest := statement[len(lead) :].strip()):
            continue
        if not (match := _STATEMENT.fullmatch(rest)):
            raise _malformed(origin, text, position - len(rest), f"{rest[:40]!r} is not an instruction")
        if match[1].startswith("."):
            for name, space in _declarations(rest).items():
                # Every call declares its own `param0`, and every piece of inline assembly its own registers.
                if len(scopes) > 1 and "<" not in rest:
                    scopes[-1][name] = f"{name}@{position}"
                function.spaces[scopes[-1].get(name, name)] = space
            continue
        parts = tuple(part.partition("::")[0] for part in match[1].split("."))
        renamed = {name: unique for scope in scopes for name, unique in scope.items()}
        operands = []
        for operand in _operands(match[2]):
            names = tuple(renamed.get(name, name) for name in _NAMES.findall(operand))
            operands.append(Operand(names, operand.startswith("[")))
        function.instructions.append(Instruction(parts, tuple(operands)))


def _operands(listed: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(r"[\[\]{}(),]", listed):
        depth += (mark[0] in "[{(") - (mark[0] in "]})")
        if mark[0] == "," and not depth:
            yield listed[start : mark.start()].strip()
            start = mark.end()
    if listed.strip():
        yield listed[start:].strip()


def _declarations(statement: str) -> dict[str, str]:
    if not (space := re.search(r"\.(global|const|shared|local|param|reg)\b", statement)):
        return {}
    return dict.fromkeys(_DECLARED.findall(statement[space.end() :].partition("=")[0].strip()), space[1])


def _parameters(listed: str | None, address_bits: int) -> list[Parameter]:
    parameters = []
    for declared in filter(str.strip, (listed or "").split(",")):
        kind, names = _BITS.search(declared), _NAMES.findall(declared)
        is_wide = kind is None or "[" in declared or (kind[1] != "f" and int(kind[2]) >= address_bits)
        parameters.append(Parameter(names[-1] if names else "", is_wide, ".ptr" in declared, "[" in declared))
    return parameters


def _malformed(origin: str, text: str, position: int, problem: str) -> InputError:
    return InputError(f"{origin}, line {text.count(chr(10), 0, position) + 1}: {problem}.")
