"""Recurrent layers, unrolled over their steps. Steps are alike, so they share their functions."""

from collections.abc import Callable, Sequence

from intarsia.graph.sizes import product
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.values import Value
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.products import multiply

Cell = Callable[[NestBuilder, Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]
"""From each gate's share of the input and of the hidden state, and from the state, to the next state."""
_MOST_STEPS = 512


def _lstm(
    b: NestBuilder, given: Sequence[Value], hidden: Sequence[Value], state: Sequence[Value]
) -> list[Value]:
    enter, forget, new, show = (b.formula("{0} + {1}", *pair) for pair in zip(given, hidden, strict=True))
    template = "sigmoid({0}) * {1} + sigmoid({2}) * hyperbolic_tangent({3})"
    memory = b.store(b.formula(template, forget, state[1], enter, new))
    return [b.formula("sigmoid({0}) * hyperbolic_tangent({1})", show, memory), memory]


def _gru(
    b: NestBuilder, given: Sequence[Value], hidden: Sequence[Value], state: Sequence[Value]
) -> list[Value]:
    new = b.formula(
        "hyperbolic_tangent({0} + sigmoid({1} + {2}) * {3})", given[2], given[0], hidden[0], hidden[2]
    )
    return [b.formula("{0} + sigmoid({1} + {2}) * ({3} - {0})", new, given[1], hidden[1], state[0])]


def _plain(template: str) -> Cell:
    return lambda b, given, hidden, _: [b.formula(template, b.formula("{0} + {1}", given[0], hidden[0]))]


def _layers(cell: Cell, gates: int) -> Rule:
    def lower(c: Context) -> list[Value]:
        b, ways, weights = c.builder, 1 + c["bidirectional"], c["params"]
        require(c["input"] and not (c["train"] and c["dropout"]), "it has no packed sequences and no dropout")
        order, each = [1, 0, 2] if c["batch_first"] else [0, 1, 2], 2 + 2 * c["has_biases"]
        sequence, firsts = (
            c.floats("input").arrange(order),
            c["hx"] if isinstance(c["hx"], list) else [c["hx"]],
        )
        (steps, batch, _), width = sequence.shape, firsts[0].shape[-1]
        require(len(weights) == each * ways * c["num_layers"], "it has no projections")
        require(
            isinstance(steps, int) and steps * ways * c["num_layers"] <= _MOST_STEPS,
            f"it unrolls only a fixed number of steps, up to {_MOST_STEPS} in all",
        )
        assert isinstance(steps, int)
        lasts = [b.new(first.shape)[1] for first in firsts]

        def by_gate(value: Value, weight: Value, bias: Sequence[Value]) -> list[Value]:
            b.limit_plain_work(product(value.shape) * weight.shape[0])
            mixed = multiply(b, value, weight.arrange([1, 0]))
            mixed = b.store(b.formula("{0} + {1}", mixed, *bias)) if bias else mixed
            return [mixed.narrow(len(mixed.shape) - 1, gate * width, width) for gate in range(gates)]

        for layer in range(c["num_layers"]):
            source, sequence = sequence, b.new((steps, batch, ways * width))[1]
            for way, at in enumerate(range(layer * ways, (layer + 1) * ways)):
                of_input, of_state, *biases = weights[at * each : (at + 1) * each]
                given, state = by_gate(source, of_input, biases[:1]), [_row(first, at) for first in firsts]
                for step in range(steps)[:: -1 if way else 1]:
                    state = cell(
                        b,
                        [_row(gate, step) for gate in given],
                        by_gate(state[0], of_state, biases[1:]),
                        state,
                    )
                    b.write(state[0], place := _row(sequence, step).narrow(1, way * width, width))
                    state[0] = place
                for part, last in zip(state, lasts, strict=True):
                    b.write(part, _row(last, at))
        return [sequence.arrange(order), *lasts]

    return lower


def _row(value: Value, index: int) -> Value:
    return value.narrow(0, index, 1).arrange([1, 2])


RULES = named(
    {
        "lstm": _layers(_lstm, 4),
        "gru": _layers(_gru, 3),
        "rnn_tanh": _layers(_plain("hyperbolic_tangent({0})"), 1),
        "rnn_relu": _layers(_plain("{0} < 0 ? 0 : {0}"), 1),
    }
)
