"""Reading contract files. `docs/contracts.md` describes the language."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from intarsia import files
from intarsia.contracts.formula import Formula, parse_formula
from intarsia.contracts.generators import GENERATORS
from intarsia.contracts.operations import DTYPES, OPERATIONS
from intarsia.contracts.signatures import PLANTED
from intarsia.errors import InputError, suggest

PARTS = ("scope", "precondition", "postcondition", "tolerance", "oracle", "protocol", "signature")
ORACLES = ("float64", "pytorch", "unfused", "itself")
VARIATIONS = ("calls", "threads", "scale", "order", "arrival")
_IDENTIFIER = r"[A-Za-z][\w.-]{0,63}"
_INPUT_NAMES = ("x", "n", "rows", "true")
_BOUND_NAMES = (*_INPUT_NAMES, "reference", "magnitude", "u", "q", "tiny", "smallest")
_RESULT_NAMES = (*_BOUND_NAMES, "result", "tolerance", "raises")
_MAX_ELEMENTS = 2**24
_MAX_COUNT = 1000
_AMOUNTS = {"scale": (-100, 100), "threads": (1, 64), "arrival": (2, 8)}
_HEADER = "`contract IDENTIFIER: title`"
_Lines = list[tuple[int, str]]
"""Each with its number."""


@dataclass(frozen=True)
class Protocol:
    generators: Sequence[str]
    shapes: Sequence[tuple[int, int]]
    samples: int
    vary: str | None = None
    amounts: Sequence[int] = ()


@dataclass(frozen=True)
class Contract:
    """`scope` lists operations, each with a dtype. No `backends` means all."""

    identifier: str
    title: str
    scope: Sequence[tuple[str, str]]
    backends: Sequence[str]
    precondition: Formula
    postcondition: Formula
    tolerance: Formula
    oracle: str
    protocol: Protocol
    signature: str
    source: str = field(default="", compare=False)

    @property
    def must_raise(self) -> bool:
        return "raises" in self.postcondition.names


def built_in() -> list[Contract]:
    folder = resources.files("intarsia.contracts") / "suite"
    return [c for file in sorted(folder.iterdir(), key=str) for c in parse(file.read_text(), file.name)]


def find_contracts(wanted: Sequence[str | Path]) -> list[Contract]:
    """Each is a built-in identifier, a family such as `C-EXC`, or a file. None at all means the suite."""
    suite = built_in()
    found: dict[str, Contract] = {}
    for name in wanted:
        matches = [c for c in suite if f"{c.identifier}-".startswith(f"{str(name).upper()}-")]
        if not matches and not (Path(name).suffix or Path(name).exists()):
            hint = suggest(str(name).upper(), (contract.identifier for contract in suite))
            raise InputError(f"{str(name)!r} is neither a built-in contract nor a file. {hint}")
        for contract in matches or parse(files.read_text(Path(name)), str(name)):
            if found.setdefault(contract.identifier, contract).source != contract.source:
                raise InputError(
                    f"{contract.source}: this identifier is also at {found[contract.identifier].source}."
                )
    return list(found.values()) or suite


class _LineError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def parse(text: str, source: str) -> list[Contract]:
    contracts: dict[str, Contract] = {}
    try:
        for line, header, parts in _blocks(text):
            if not (match := re.fullmatch(rf"({_IDENTIFIER})(?:\s*:\s*(.*))?", header)):
                raise _LineError(line, f"write {_HEADER}, such as `contract MY-01: Sums`.")
            if missing := [part for part in PARTS if part not in parts]:
                raise _LineError(line, f"the contract {match[1]} lacks its {' and '.join(missing)}.")
            if match[1] in contracts:
                raise _LineError(line, f"there is already a contract {match[1]}.")
            contracts[match[1]] = _contract(match[1], match[2] or "", parts, f"{source}, line {line}")
    except _LineError as error:
        raise InputError(f"{source}, line {error.line}: {error}") from None
    return list(contracts.values())


def _blocks(text: str) -> list[tuple[int, str, dict[str, _Lines]]]:
    """Each contract's line, its header and its parts."""
    blocks: list[tuple[int, str, dict[str, _Lines]]] = []
    current: _Lines | None = None
    for number, raw in enumerate(text.split("\n"), 1):
        if not (line := " ".join(raw.partition("#")[0].split())):
            continue
        word, colon, rest = (piece.strip() for piece in line.partition(":"))
        if line.lower().split()[0] == "contract":
            blocks.append((number, line[len("contract") :].strip(), {}))
            current = None
        elif not blocks:
            raise _LineError(number, f"expected {_HEADER}, not {line[:40]!r}.")
        elif not colon and current is not None:
            current.append((number, line))
        elif (part := word.lower()) not in PARTS:
            raise _LineError(number, f"{word[:40]!r} is no part of a contract. {suggest(part, PARTS)}")
        elif part in blocks[-1][2] or not colon:
            raise _LineError(number, f"write `{part}: ...` exactly once in a contract.")
        else:
            current = blocks[-1][2][part] = [(number, rest)]
    if not blocks:
        raise _LineError(1, f"there is no contract here. One starts with {_HEADER}.")
    return blocks


def _contract(identifier: str, title: str, parts: Mapping[str, _Lines], source: str) -> Contract:
    def read(part: str, reader: Callable[[_Lines], Any]) -> Any:
        try:
            return reader(parts[part])
        except ValueError as error:
            at = getattr(error, "line", parts[part][0][0])
            stop = "" if str(error).endswith("?") else "."
            raise _LineError(at, f"in the {part}, {str(error).rstrip('.')}{stop}") from None

    def formula(part: str, names: Collection[str]) -> Formula:
        return read(part, lambda lines: parse_formula(_joined(lines), names))

    scope, backends = read("scope", _scope)
    protocol = read("protocol", _protocol)
    return Contract(
        identifier=identifier,
        title=title,
        scope=scope,
        backends=backends,
        precondition=formula("precondition", _INPUT_NAMES),
        postcondition=read("postcondition", _postcondition),
        tolerance=formula("tolerance", _BOUND_NAMES),
        oracle=read("oracle", lambda lines: _oracle(_joined(lines), scope, protocol)),
        protocol=protocol,
        signature=read("signature", lambda lines: _one_of(_joined(lines), PLANTED, "signature")),
        source=source,
    )


def _joined(lines: _Lines) -> str:
    return " ".join(text for _, text in lines).strip()


def _one_of(word: str, known: Collection[str], what: str) -> str:
    if word.lower() not in known:
        raise ValueError(f"{word[:40]!r} is no {what}. {suggest(word.lower(), known)}")
    return word.lower()


def _clauses(lines: _Lines, readers: Mapping[str, Callable[..., Any]], *required: str) -> dict[str, Any]:
    """Clauses end at a semicolon, or at a line's end unless that is a comma. Each is a keyword and a list."""
    clauses: _Lines = []
    for number, text in lines:
        first, *others = text.split(";")
        if clauses and clauses[-1][1].rstrip().endswith(","):
            clauses[-1] = (clauses[-1][0], f"{clauses[-1][1]} {first}")
        else:
            others.insert(0, first)
        clauses += [(number, other) for other in others]
    found: dict[str, Any] = {}
    for number, text in clauses:
        if words := text.replace(",", " ").split():
            try:
                keyword = _one_of(words[0], readers, "clause")
                if keyword in found or len(words) == 1:
                    raise ValueError(f"`{keyword}` must stand once, with a list after it")
                found[keyword] = readers[keyword](words[1:])
            except ValueError as error:
                raise _LineError(number, str(error)) from None
    if missing := [keyword for keyword in required if keyword not in found]:
        raise ValueError(f"the clause `{missing[0]} ...` is missing")
    return found


def _each_of(known: Collection[str], what: str) -> Callable[[list[str]], list[str]]:
    return lambda words: list(dict.fromkeys(_one_of(word, known, what) for word in words))


def _scope(lines: _Lines) -> tuple[list[tuple[str, str]], list[str]]:
    operations, dtypes = _each_of(OPERATIONS, "operation"), _each_of(DTYPES, "dtype")
    readers: dict[str, Callable[..., Any]] = {"operations": operations, "dtypes": dtypes, "backends": list}
    found = _clauses(lines, readers, "operations", "dtypes")
    named = itertools.product(found["operations"], found["dtypes"])
    pairs = [(op, dtype) for op, dtype in named if dtype in OPERATIONS[op].dtypes]
    for op in set(found["operations"]) - {op for op, _ in pairs}:
        raise ValueError(f"{op} takes none of these dtypes, only {', '.join(OPERATIONS[op].dtypes)}")
    return pairs, found.get("backends", [])


def _whole(word: str, low: int, high: int) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", word) or not low <= int(word) <= high:
        raise ValueError(f"{word[:40]!r} is not a whole number from {low} to {high}")
    return int(word)


def _shape(word: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", word)):
        raise ValueError(f"{word[:40]!r} is not a shape such as 4x64")
    if not 0 < math.prod(shape := (int(match[1]), int(match[2]))) <= _MAX_ELEMENTS:
        raise ValueError(f"the shape {word} must have from 1 to {_MAX_ELEMENTS} elements")
    return shape


def _variation(words: list[str]) -> tuple[str, list[int]]:
    kind = _one_of(words[0], VARIATIONS, "variation")
    low, high = _AMOUNTS.get(kind, (2, _MAX_COUNT))
    several = kind in ("scale", "threads")
    if len(words) < 2 or (len(words) > 2 and not several):
        raise ValueError(f"`vary {kind}` takes {'a list of numbers' if several else 'one number'}")
    return kind, [_whole(word, low, high) for word in words[1:]]


def _protocol(lines: _Lines) -> Protocol:
    readers: dict[str, Callable[[list[str]], Any]] = {
        "inputs": _each_of(GENERATORS, "kind of input"),
        "shapes": lambda words: list(map(_shape, words)),
        "samples": lambda words: _whole(" ".join(words), 1, _MAX_COUNT),
        "vary": _variation,
    }
    found = _clauses(lines, readers, "inputs", "shapes")
    return Protocol(found["inputs"], found["shapes"], found.get("samples", 1), *found.get("vary", ()))


def _postcondition(lines: _Lines) -> Formula:
    formula = parse_formula(_joined(lines), _RESULT_NAMES)
    if formula.names.isdisjoint({"result", "raises"}):
        raise ValueError("nothing is said of `result` or `raises`, so no kernel could fail")
    return formula


def _oracle(word: str, scope: Sequence[tuple[str, str]], protocol: Protocol) -> str:
    oracle = _one_of(word, ORACLES, "oracle")
    if oracle == "itself" and not protocol.vary:
        raise ValueError("`itself` needs a `vary` clause in the protocol, or no kernel could fail")
    if oracle == "unfused" and (single := [op for op, _ in scope if not OPERATIONS[op].stages]):
        raise ValueError(f"`unfused` needs fused operations, and {single[0]} is not one")
    return oracle
