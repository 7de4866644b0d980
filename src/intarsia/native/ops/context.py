"""What a lowering rule sees of its node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from intarsia.graph.envelopes import envelope_of
from intarsia.graph.ir import Envelope, Graph, Node, Ref, TensorType, map_leaves
from intarsia.graph.precisions import Precision
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.values import Buffer, Read, UnsupportedError, Value


@dataclass(frozen=True)
class Context:
    builder: NestBuilder
    node: Node
    region: Graph
    values: dict[str, Value]
    precision: Precision

    @property
    def result(self) -> TensorType:
        return self.region.types[self.node.outputs[0]]

    def __getitem__(self, name: str) -> Any:
        """The node's argument, with a `Value` for each tensor."""
        return map_leaves(
            lambda item: self.value(item.name) if isinstance(item, Ref) else item, self.node[name]
        )

    def is_used(self, result: int) -> bool:
        """Whether the node has a result of this number, and anything needs it."""
        names = self.node.outputs[result : result + 1]
        return any(name in self.region.readers or name in self.region.outputs for name in names)

    def floats(self, name: str) -> Value:
        value = self[name]
        require(value.dtype == torch.float32, f"it has no kernel for this operator on {value.dtype}")
        return value

    def balance(self, name: str) -> torch.Tensor | None:
        """What to multiply each input channel by before rounding, for the weight in this argument."""
        exponents = self.region.balances.get(self.node[name].name) if self.precision.rounds else None
        return None if exponents is None else torch.exp2(-exponents.float())

    def envelope(self, name: str) -> Envelope:
        """The rows of this argument that may be rounded."""
        return envelope_of(self.region, self.node, name) if self.precision.rounds else Envelope()

    def axis(self, name: str, rank: int) -> int:
        require(rank > 0 and isinstance(self.node[name], int), "it needs a tensor with dimensions here")
        return self.node[name] % rank

    def value(self, name: str) -> Value:
        if name not in self.values:
            weight = self.region.weights[name].resolve_neg()
            span = 1 + sum(
                (size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True)
            )
            memory = weight.as_strided([span if weight.numel() else 0], [1])
            self.values[name] = Value(
                tuple(weight.shape), Read(Buffer(weight.dtype, len(memory), memory), 0, weight.stride())
            )
        return self.values[name]


Rule: TypeAlias = Callable[[Context], Value | list[Value]]


def tuned(kernel: Rule, plain: Rule, fits: Callable[[Context], object] = lambda _: True) -> Rule:
    """The backend takes `kernel` where it `fits`. Elsewhere, and always for `evolve`, `plain` is used."""
    return lambda c: kernel(c) if c.builder.has_kernels and fits(c) else plain(c)


def constant(value: Value | None) -> torch.Tensor | None:
    """The value as a tensor, if it is a view of a weight that is the same at every input shape."""
    read = value and value.term
    if value is None or not isinstance(read, Read) or not read.buffer or read.buffer.constant is None:
        return None
    numbers = [number for number in (read.offset, *value.shape, *read.strides) if isinstance(number, int)]
    if len(numbers) <= 2 * len(value.shape):
        return None
    memory, rank = read.buffer.constant, len(value.shape)
    return memory.as_strided(numbers[1 : 1 + rank], numbers[1 + rank :], memory.storage_offset() + numbers[0])


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def named(rules: dict[str, Rule]) -> dict[str, Rule]:
    """Rules by operator, from rules by space-separated ATen names."""
    return {f"aten.{name}": rule for names, rule in rules.items() for name in names.split()}
