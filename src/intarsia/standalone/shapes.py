"""The calls that a graph takes, as sizes that C computes from the inputs' dimensions.

These are the rules of `Entry.sizes_at`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from intarsia.graph.entry import solve_shapes
from intarsia.graph.sizes import Guard, Size, call, solve, substitute, symbol, symbols_in
from intarsia.native.program import work_of
from intarsia.standalone.description import Method, Variant

# By its comparison, the least and the most that a guard's left side may exceed its right by.
_DIFFERENCES = {"==": (0, 0), "<": (None, -1), "<=": (None, 0), ">": (1, None), ">=": (0, None)}


class Condition(NamedTuple):
    """If the size is out of range, the message is the complaint and then the value of `shown`."""

    size: Size
    low: int | None
    high: int | None
    shown: Size
    complaint: str


@dataclass(frozen=True)
class Shapes:
    """All sizes are in terms of the `dimensions`. `symbols` are the graph's own, in its order."""

    dimensions: Sequence[str]
    symbols: Sequence[Size]
    conditions: Sequence[Condition]
    outputs: Sequence[Sequence[Size]]
    work: Size

    @property
    def sizes(self) -> list[Size]:
        tested = (size for condition in self.conditions for size in (condition.size, condition.shown))
        return [*self.symbols, *tested, *itertools.chain(*self.outputs), self.work]


def shapes_of(method: Method, variant: Variant) -> Shapes:
    graph = variant.graph
    kinds = [graph.types[name] for name in graph.inputs]
    names = [[f"input{n}_axis{axis}" for axis in range(len(kind.shape))] for n, kind in enumerate(kinds)]
    given = [list(map(symbol, axes)) for axes in names]
    symbols = solve_shapes(kinds, given)
    conditions = []
    for port, kind, shape in zip(method.inputs, kinds, given, strict=True):
        for axis, (size, got) in enumerate(zip(kind.shape, shape, strict=True)):
            subject = f"Dimension {axis} of {port.name} must be"
            if solved := solve(size, got):
                span = graph.ranges[name := solved[0]]
                wanted = f"{span} ({name})" if size == symbol(name) else f"{size}, with {name} {span}"
                conditions.append(
                    Condition(symbols[name], span.low, span.high, got, f"{subject} {wanted}, but is")
                )
            wanted = str(size) if isinstance(size, int) else f"{size}, to match the other dimensions"
            conditions.append(
                Condition(got - substitute(size, symbols), 0, 0, got, f"{subject} {wanted}, but is")
            )
    conditions += _guards(variant.entry.guards, symbols)
    return Shapes(
        list(itertools.chain(*names)),
        [symbols[name] for name in graph.ranges],
        conditions,
        [[substitute(size, symbols) for size in graph.types[name].shape] for name in variant.results],
        substitute(work_of(graph), symbols),
    )


def _guards(guards: Sequence[Guard], symbols: Mapping[str, Size]) -> Iterator[Condition]:
    one_as_two = {name: call("min", 2 * size, call("max", size, 2)) for name, size in symbols.items()}
    for guard in guards:
        values = one_as_two if guard.takes_one_for_two else symbols
        difference = substitute(guard.left, values) - substitute(guard.right, values)
        name = min(symbols_in(guard.left) | symbols_in(guard.right), default="")
        complaint = f"The sizes must meet the condition {guard}, but {name} is"
        if guard.comparison == "!=":
            yield Condition(call("max", difference, -difference), 1, None, symbols.get(name, 0), complaint)
        else:
            yield Condition(difference, *_DIFFERENCES[guard.comparison], symbols.get(name, 0), complaint)
