"""Recurrent layers: by a kernel that takes any number of steps, or else unrolled into nests."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from intarsia.graph.ir import Envelope
from intarsia.graph.precisions import FP32, INT16, Precision
from intarsia.graph.sizes import product
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Blocking, Pointer, Weights
from intarsia.native.ir.values import FLOAT, Buffer, Value
from intarsia.native.ops.context import Context, Rule, constant, named, require, tuned
from intarsia.native.ops.products import multiply, multiply_staged, padded_bias

Cell = Callable[[NestBuilder, Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]
"""From each gate's share of the input and of the hidden state, and from the state, to the next state."""
_MOST_STEPS = 512
_GATES = {"aten.lstm": 4, "aten.gru": 3, "aten.rnn_tanh": 1, "aten.rnn_relu": 1}
# Rounding fewer features saves no time, and they are often raw ones of unlike scales.
_LEAST_ROUNDED_DEPTH = 32


def _first_states(c: Context) -> list[Value]:
    require(c["input"] and not (c["train"] and c["dropout"]), "it has no packed sequences and no dropout")
    return c["hx"] if isinstance(c["hx"], list) else [c["hx"]]


def _parameters(c: Context, firsts: Sequence[Value]) -> list[list[torch.Tensor | None]]:
    """For each layer and direction: two matrices, their biases and a projection. All shapes are checked."""
    ways, gates, x = 1 + c["bidirectional"], _GATES[c.node.kind], c.floats("input")
    ranks = [len(value.shape) for value in (x, *firsts)]
    require(ranks == [3] * (2 + (gates == 4)), "its states don't match its input")
    count, size, width = ways * c["num_layers"], firsts[0].shape[2], firsts[-1].shape[2]
    rows = (count, x.shape[0 if c["batch_first"] else 1])
    fits = all((first.shape[:2], first.dtype) == (rows, FLOAT) for first in firsts)
    require(fits and 0 < count <= len(c["params"]) and ways in (1, 2), "its states don't match its input")
    largest = c.builder.target.max_state_size
    fixed = all(isinstance(n, int) and 0 < n <= largest for n in (size, width))
    require(fixed and x.shape[2], f"it takes states of a fixed size up to {largest}")
    bias, projection = (gates * width,) if c["has_biases"] else None, (size, width) if size != width else None
    shapes = [
        [
            (gates * width, x.shape[2] if at < ways else ways * size),
            (gates * width, size),
            bias,
            bias,
            projection,
        ]
        for at in range(count)
    ]
    wanted = [(shape, FLOAT) for layer in shapes for shape in layer if shape]
    require([(p.shape, p.dtype) for p in c["params"]] == wanted, "its weights don't match its input")
    tensors = map(constant, c["params"])
    return [[next(tensors) if shape else None for shape in layer] for layer in shapes]


def _state_product(
    builder: Builder, matrix: torch.Tensor | None, bias: torch.Tensor | None, gates: int, precision: Precision
) -> list[Argument]:
    if matrix is None:
        return [0] * len(abi.words("StateProduct"))
    blocking = Blocking.of(matrix.shape[1], precision, builder.target)
    stack = matrix.unflatten(0, (gates, -1)).transpose(0, 1)
    return abi.struct(
        "StateProduct",
        blocking=abi.struct("Blocking", **vars(blocking)),
        # Only a first state can be larger than tanh leaves it.
        envelope=abi.struct("Envelope", squares=float(blocking.depth), share=math.inf),
        columns=len(stack),
        weights=Weights(stack, replace(blocking, groups=gates), stacked=True),
        bias=padded_bias(builder, bias, len(matrix), gates),
    )


def _by_kernel(c: Context) -> list[Value]:
    builder, firsts, gates, ways = c.builder, _first_states(c), _GATES[c.node.kind], 1 + c["bidirectional"]
    layers, sequence, time = _parameters(c, firsts), c["input"], int(bool(c["batch_first"]))
    steps, batch = sequence.shape[time], sequence.shape[1 - time]
    size, width = firsts[0].shape[2], firsts[-1].shape[2]
    # An error in the state meets all later steps, so that is rounded only where it is bounded, and to int16.
    is_bounded = size == width and c.node.kind != "aten.rnn_relu"
    rounds = c.precision.rounds and is_bounded and builder.typical(size) >= _LEAST_ROUNDED_DEPTH
    lasts = [builder.new(first.shape)[1] for first in firsts]
    # In rows of the sequence, which keeps its layout.
    step_rows, batch_rows = (1, steps) if time else (batch, 1)
    for layer in range(c["num_layers"]):
        x, envelope = builder.rows(sequence), Envelope() if layer else c.envelope("input")
        may_round = (is_bounded or not layer) and builder.typical(x.shape[1]) >= _LEAST_ROUNDED_DEPTH
        blocking = Blocking.of(
            builder.typical(x.shape[1]), c.precision if may_round else FP32, builder.target
        )
        out, sequence = builder.new((*sequence.shape[:2], ways * size))
        written, directions = [out], []
        for way, at in enumerate(range(layer * ways, (layer + 1) * ways)):
            of_input, of_state, input_bias, state_bias, projection = layers[at]
            assert of_input is not None
            weights = Weights(of_input[:, None], blocking)
            given = multiply_staged(builder, x, weights, envelope, input_bias, x.shape[0])
            first_state, *first_memory = (builder.rows(_row(first, at), 2).pointer for first in firsts)
            memory = [builder.stored(_row(last, at)).pointer for last in lasts[1:]]
            shown = [] if projection is None else [Pointer(Buffer(FLOAT, batch * width))]
            written += [pointer.buffer for pointer in (*memory, *shown)]
            directions += abi.struct(
                "Direction",
                gates=_state_product(builder, of_state, state_bias, gates, INT16 if rounds else FP32),
                projection=_state_product(builder, projection, None, 1, FP32),
                given=builder.stored(given).pointer,
                first_state=first_state,
                first_memory=first_memory or 0,
                out=Pointer(out, way * size),
                memory=memory or 0,
                shown=shown or 0,
            )
        builder.call(
            "recurrent",
            written,
            cell=abi.CONSTANTS[c.node.kind.removeprefix("aten.").upper()],
            ways=ways,
            steps=steps,
            batch=batch,
            given_step=step_rows * gates * width,
            given_row=batch_rows * gates * width,
            out_step=step_rows * ways * size,
            out_row=batch_rows * ways * size,
            directions=directions + [0] * len(abi.words("Direction")) * (2 - ways),
        )
        by_step = sequence.arrange([time, 1 - time, 2])
        for way in range(ways if c.is_used(1) else 0):
            final = by_step.narrow(0, 0 if way else steps - 1, 1).narrow(2, way * size, size)
            builder.write(final, lasts[0].narrow(0, layer * ways + way, 1))
    return [sequence, *lasts]


def _has_constant_weights(c: Context) -> bool:
    return all(constant(weight) is not None for weight in c["params"])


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


def _layers(cell: Cell) -> Rule:
    def unrolled(c: Context) -> list[Value]:
        """Steps are alike, so they share their functions."""
        b, ways, weights, gates = c.builder, 1 + c["bidirectional"], c["params"], _GATES[c.node.kind]
        order, each = [1, 0, 2] if c["batch_first"] else [0, 1, 2], 2 + 2 * c["has_biases"]
        firsts, sequence = _first_states(c), c.floats("input").arrange(order)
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

    return tuned(_by_kernel, unrolled, _has_constant_weights)


def _row(value: Value, index: int) -> Value:
    return value.narrow(0, index, 1).arrange([1, 2])


RULES = named(
    {
        "lstm": _layers(_lstm),
        "gru": _layers(_gru),
        "rnn_tanh": _layers(_plain("hyperbolic_tangent({0})")),
        "rnn_relu": _layers(_plain("{0} < 0 ? 0 : {0}")),
    }
)
