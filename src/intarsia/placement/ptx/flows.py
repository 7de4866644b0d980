"""What each instruction does with addresses: where they flow, and which it reads or writes through."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from intarsia.placement.ptx.parsing import Function, Instruction, Module, Operand

Names = tuple[str, ...]

_ON_CHIP = {"shared", "local", "const", "param"}
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy", "fence"}
_NO_EFFECT = _HINTS | {"bra", "brx", "setp", "set", "isspacep"}
_NO_RESULT = {"bar", "barrier", "ret", "exit", "trap", "membar", "nanosleep", "setmaxnreg", "stackrestore"}
_READS = {"ld", "ldu", "ldmatrix", "tex", "tld4", "suld", "txq", "suq"}
_WRITES = {"st", "stmatrix", "sust", "discard"}
_UPDATES = {"atom", "red", "sured", "mbarrier"}


class Flow(enum.Enum):
    COPY = "the result is one of the sources"
    SUM = "it is one of the sources, moved by the others"
    DIFFERENCE = "it is the first source, moved by the others, or else a distance"
    CONVERSION = "it is the source, which is certainly an address"
    PACKING = "it is two halves joined"
    OTHER = "it is computed from the sources, as an index is"


_FLOWS = {
    **dict.fromkeys(("mov", "selp", "slct", "shfl", "cvt", "min", "max", "mapa"), Flow.COPY),
    **dict.fromkeys(("add", "addc", "and", "or", "xor"), Flow.SUM),
    **dict.fromkeys(("sub", "subc"), Flow.DIFFERENCE),
    "cvta": Flow.CONVERSION,
}


@dataclass(frozen=True)
class Step:
    flow: Flow
    results: Names
    sources: Sequence[Names]


@dataclass(frozen=True)
class Access:
    """`space` is empty for a generic one. `loaded` and `stored` are the registers with its integer data."""

    address: Names
    space: str
    reads: bool
    writes: bool
    loaded: Names = ()
    stored: Names = ()
    is_wide: bool = True
    is_descriptor: bool = False

    @property
    def is_on_chip(self) -> bool:
        return self.space in _ON_CHIP


@dataclass
class Effects:
    """Of a kernel and all that it calls. `escapes` go where this file's code can't follow them."""

    steps: list[Step] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    escapes: list[str] = field(default_factory=list)
    prints: bool = False
    spaces: dict[str, str] = field(default_factory=dict)
    calls_unknown_code: bool = False


def effects_of(kernel: str, module: Module) -> Effects:
    """A function's names are prefixed with its own. The module's variables keep theirs."""
    effects, reached = Effects(spaces=dict(module.spaces)), [kernel]
    for owner in reached:
        function = module.functions[owner]
        effects.spaces |= {f"{owner}/{name}": space for name, space in function.spaces.items()}
        for instruction in function.instructions:
            operands = [_qualified(operand, owner, module) for operand in instruction.operands]
            if instruction.parts[0] != "call":
                _add(effects, instruction.parts, operands, module.address_bits)
            elif (callee := _call(effects, instruction, operands, module)) and callee not in reached:
                reached.append(callee)
    return effects


def _qualified(operand: Operand, owner: str, module: Module) -> Operand:
    outer, inner = module.spaces, module.functions[owner].spaces
    names = (name if name in outer and name not in inner else f"{owner}/{name}" for name in operand.names)
    return Operand(tuple(names), operand.is_address)


def _call(
    effects: Effects, instruction: Instruction, operands: Sequence[Operand], module: Module
) -> str | None:
    """Returns the function that is called, if its code is here."""
    for at, operand in enumerate(instruction.operands[:2]):
        if len(operand.names) == 1 and (function := module.functions.get(callee := operand.names[0])):
            arguments = [name for operand in operands[at + 1 : at + 2] for name in operand.names]
            effects.steps += _passing(callee, function, arguments, operands[0].names if at else ())
            return callee
    harmless = any(operand.names[:1] in (("vprintf",), ("__assertfail",)) for operand in instruction.operands)
    effects.prints |= any(operand.names[:1] == ("vprintf",) for operand in instruction.operands)
    if not harmless:
        effects.escapes += [name for operand in operands for name in operand.names]
        effects.calls_unknown_code = True
    return None


def _passing(callee: str, function: Function, arguments: Sequence[str], results: Names) -> Iterator[Step]:
    # A constant among the arguments has no name, and then any may stand for any.
    is_aligned = len(arguments) == len(function.parameters)
    for index, parameter in enumerate(function.parameters):
        given = arguments[index : index + 1] if is_aligned else arguments
        yield Step(Flow.COPY, (f"{callee}/{parameter.name}",), [tuple(given)])
    yield Step(Flow.COPY, results, [(f"{callee}/{result.name}",) for result in function.results])


def _add(effects: Effects, parts: Sequence[str], operands: Sequence[Operand], address_bits: int) -> None:
    if not operands or parts[0] in _NO_RESULT or _NO_EFFECT.intersection(parts):
        return
    types = [part for part in parts if part[:1] in "bsuf" and part[1:].isdigit()]
    is_wide = any(int(kind[1:]) >= address_bits for kind in types)
    results, sources = operands[0].names, [operand.names for operand in operands[1:]]
    if parts[0] in ("ld", "st") and "param" in parts:
        effects.steps.append(Step(Flow.COPY if is_wide else Flow.OTHER, results, sources))
    elif any(operand.is_address for operand in operands):
        effects.accesses += _accesses(parts, operands, is_wide, f"copied {len(effects.accesses)}")
    elif parts[0] == "mov" and is_wide and len(sources[0] if sources else ()) > 1:
        effects.steps.append(Step(Flow.PACKING, results, sources))
    elif flow := _FLOWS.get(parts[0]):
        effects.steps.append(Step(flow, results, sources[:2] if parts[0] in ("selp", "slct") else sources))
    elif parts[0] in ("mad", "madc", "mad24"):
        product = (f"product {len(effects.steps)}",)
        effects.steps.append(Step(Flow.OTHER, product, sources[:2]))
        effects.steps.append(Step(Flow.SUM, results, [product, *sources[2:]]))
    elif parts[0] == "neg":
        effects.steps.append(Step(Flow.DIFFERENCE, results, [(), *sources]))
    elif not any(kind.startswith("f") for kind in types):
        effects.steps.append(Step(Flow.OTHER, results, sources))


def _accesses(
    parts: Sequence[str], operands: Sequence[Operand], is_wide: bool, copied: str
) -> Iterator[Access]:
    addresses = [operand.names[:1] for operand in operands if operand.is_address]
    spaces = [part for part in parts if part in _ON_CHIP or part == "global"]
    if parts[0] == "cp" and len(addresses) > 1:
        # The destination comes first, and any third address is a barrier in shared memory.
        destination, source = [*spaces, "", ""][:2]
        is_mapped = "tensor" in parts
        yield Access(addresses[0], destination, "reduce" in parts, True, (), (copied,), False, is_mapped)
        yield Access(addresses[1], source, True, False, (copied,), (), False, is_mapped)
        return
    action = parts[1] if parts[0] in ("wmma", "multimem") else parts[0]
    reads = action not in _WRITES and action != "store"
    writes = action not in _READS and action not in ("load", "ld_reduce")
    is_float = any(part in ("f16", "f32", "f64") for part in parts)
    loaded = () if is_float or operands[0].is_address else operands[0].names
    data = [name for operand in operands[1:] if not operand.is_address for name in operand.names]
    stored = tuple(data) if writes and not is_float else ()
    is_known = action in _READS | _WRITES | _UPDATES or parts[0] in ("wmma", "multimem")
    space = spaces[0] if spaces and (is_known or len(addresses) == 1) else ""
    if parts[0] == "tcgen05":
        space = "shared"  # Tensor memory has addresses of its own.
    for address in addresses:
        yield Access(address, space, reads, writes, loaded, stored, is_wide)
