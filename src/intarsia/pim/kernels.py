"""The kernels that can be asked for, with their shapes. Attention is two nests around a softmax."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from intarsia.errors import InputError, suggest
from intarsia.pim import host
from intarsia.pim.commands import Program
from intarsia.pim.expression import parse
from intarsia.pim.nest import Nest
from intarsia.pim.target import Target
from intarsia.pim.tiling import Array

ATTENTION = "attention"
BUILT_IN = {
    "gemv": "y[b,h,n] += w[h,n,k] * x[b,h,k]",
    "reduce": "y[b] += x[b,n]",
    "add": "y[b,n] = x[b,n] + z[b,n]",
    "relu": "y[b,n] = relu(x[b,n])",
}
_SCORES, _CONTEXT = "s[h,r,l] += k[h,l,d] * q[h,r,d]", "o[h,r,d] += v[h,l,d] * p[h,r,l]"
_DEFAULT_SHAPES = {
    "gemv": {"b": 1, "h": 1, "n": 4096, "k": 4096},
    ATTENTION: {"r": 1, "b": 1, "h": 32, "l": 4096, "d": 128},
    **{name: {"b": 1, "n": 2**20} for name in ("reduce", "add", "relu")},
}
_MOST_EXTENT = 2**30


@dataclass(frozen=True)
class Kernel:
    name: str
    shape: Mapping[str, int]
    nests: tuple[Nest, ...]

    @property
    def is_attention(self) -> bool:
        return len(self.nests) > 1

    def variants(self, target: Target) -> list[tuple[Nest, ...]]:
        """Attention may keep its scores in a group that has a softmax unit. The first is the usual way."""
        if not (self.is_attention and target.group.softmax_per_cycle and target.core.results == "registers"):
            return [self.nests]
        return [tuple(replace(nest, local=frozenset("sp")) for nest in self.nests), self.nests]

    def roofline_ns(self, target: Target) -> float:
        """On the host alone. A fused attention keeps its scores on the chip."""
        fused = set("sp") if self.is_attention else set()
        elements = sum(nest.elements_used(set(nest.shapes) - fused) for nest in self.nests)
        return target.roofline_ns(sum(nest.flops for nest in self.nests), 2 * elements)

    def run(self, programs: Sequence[Program], inputs: Mapping[str, Array]) -> Array:
        output = host.run(programs[0], inputs)
        if self.is_attention:
            with np.errstate(all="ignore"):
                weights = np.exp((output - output.max(-1, keepdims=True)) / math.sqrt(self.shape["d"]))
                output = host.run(programs[1], {**inputs, "p": weights / weights.sum(-1, keepdims=True)})
        return output


def make_kernel(
    text: str, shape: Sequence[str] | Mapping[str, int], resident: Collection[str] | None = None
) -> Kernel:
    """From a built-in name or an expression. `shape` may be texts such as `n=512,k=128` or `512x128`."""
    name = text.strip().lower() if text.strip().lower() in _DEFAULT_SHAPES else text.strip()
    if name not in _DEFAULT_SHAPES and "=" not in name:
        raise InputError(
            f"There is no kernel {text!r}. {suggest(name, _DEFAULT_SHAPES)} Or write one, such as "
            "'y[b,n] += w[n,k] * x[b,k]'."
        )
    expressions = list(map(parse, (_SCORES, _CONTEXT) if name == ATTENTION else [BUILT_IN.get(name, name)]))
    defaults = _DEFAULT_SHAPES.get(name, {})
    variables = list(defaults or expressions[0].variables)
    sizes = {**defaults, **(shape if isinstance(shape, Mapping) else _parse_shape(shape, variables))}
    if missing := [f"{variable}=256" for variable in variables if variable not in sizes]:
        raise InputError(f"Give each variable a size, as in --shape {','.join(missing)}.")
    for variable, size in sizes.items():
        if not 1 <= size <= _MOST_EXTENT:
            raise InputError(f"The size of {variable} must be from 1 to {_MOST_EXTENT:,}, not {size}.")
    sizes = {variable: sizes[variable] for variable in variables}
    if name != ATTENTION:
        return Kernel(name, sizes, (expressions[0].nest(sizes, resident),))
    cached = {"k", "v"} if resident is None else set(resident)
    for tensor in cached - {"k", "v"}:
        raise InputError(f"Attention can keep k and v resident, and not {tensor!r}.")
    # Each sequence has its own cache, so a batch is just more heads.
    extents = {**sizes, "h": sizes["b"] * sizes["h"]}
    nests = (expression.nest(extents, [tensor]) for expression, tensor in zip(expressions, "kv", strict=True))
    return Kernel(name, sizes, tuple(replace(nest, resident=nest.resident & cached) for nest in nests))


def _parse_shape(texts: Sequence[str], variables: Sequence[str]) -> dict[str, int]:
    """Sizes without names are those of the last variables."""
    text = re.sub(r"\s*=\s*", "=", ",".join(texts))
    if re.fullmatch(r"\s*[0-9]{1,12}(\s*[x,\s]\s*[0-9]{1,12})*\s*", text):
        if len(numbers := re.findall(r"[0-9]+", text)) > len(variables):
            raise InputError(f"--shape {text} has more sizes than the variables {', '.join(variables)}.")
        return dict(zip(variables[-len(numbers) :], map(int, numbers), strict=True))
    sizes: dict[str, int] = {}
    for item in text.replace(",", " ").split():
        if not (match := re.fullmatch(r"(\w+)=([0-9]{1,12})", item)):
            raise InputError(
                f"Can't read {item!r} in --shape. Write whole numbers, as in {variables[-1]}=256."
            )
        name = match[1] if match[1] in variables else match[1].lower()
        if name not in variables:
            raise InputError(f"The kernel has no variable {match[1]!r}. Choose from: {', '.join(variables)}.")
        if name in sizes:
            raise InputError(f"--shape gives {name} twice.")
        sizes[name] = int(match[2])
    return sizes
