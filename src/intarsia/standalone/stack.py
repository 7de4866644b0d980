"""The most stack that a call can take on a Cortex-M, from clang's assembly."""

import functools
import re

_FUNCTION = re.compile(r"^(\w+):[^\n]*\n(?:\.L\w+:\n)*\t\.fnstart\n(.*?)^\t\.fnend", re.M | re.S)
_BRANCH = re.compile(r"\tb[\w.]*\t(\w+)")
_ADDRESS = re.compile(r"(?::lower16:|\.long\t)(\w+)")
_CALL_BY_POINTER = re.compile(r"\tblx\w*\t|\tbx\w*\tr\d")
_ALIGNING = re.compile(r"\tbfc\t\w+, #0, #(\d)\n\tmov\tsp")
_REGISTER_BYTES = {"r": 4, "l": 4, "d": 8}
# Only sorting calls itself, at most twice for each bit of a row's length.
_DEEPEST_RECURSION = 64


def deepest_call(assembly: str) -> int:
    """In bytes, within one file. A call by pointer may reach any function whose address the code takes."""
    bodies: dict[str, str] = dict(_FUNCTION.findall(assembly))
    pointed_at = set(_ADDRESS.findall("".join(bodies.values())))

    @functools.cache
    def depth(name: str, callers: frozenset[str]) -> int:
        body, above = bodies[name], callers | {name}
        callees = set(_BRANCH.findall(body))
        frames = _DEEPEST_RECURSION if name in callees else 1
        if _CALL_BY_POINTER.search(body):
            callees |= pointed_at
        below = (depth(callee, above) for callee in callees & bodies.keys() - above)
        return frames * _frame_bytes(body) + max(below, default=0)

    return max((depth(name, frozenset()) for name in bodies), default=0)


def _frame_bytes(body: str) -> int:
    saved = ",".join(re.findall(r"\.v?save\t\{(.*)\}", body))
    registers = sum(_REGISTER_BYTES[kind] for kind in re.findall(r"\b([rld])\w+", saved))
    aligning = sum(1 << int(bits) for bits in _ALIGNING.findall(body))
    return registers + aligning + sum(map(int, re.findall(r"\.pad\t#(\d+)", body)))
