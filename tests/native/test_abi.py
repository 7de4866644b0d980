"""Python and the C compiler read `abi.h` alike, and a program is data that can move."""

import ctypes
import itertools
from dataclasses import fields, replace

import pytest
import torch
from helpers import Function, graph_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from intarsia.errors import BackendError
from intarsia.graph import sizes
from intarsia.native import abi, program, toolchain
from intarsia.native.host import host
from intarsia.native.image import encode
from intarsia.native.ir import steps
from intarsia.native.ir.values import Buffer
from intarsia.native.targets import TARGETS, runnable_targets

TARGET = runnable_targets()[0]
A, B = sizes.symbol("a"), sizes.symbol("b")


def compile_claims(claims, triple=None):
    lines = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    source = f"#include <stddef.h>\n{toolchain.c_source('abi.h')}{lines}"
    return (
        toolchain.compile_object(source, triple) if triple else toolchain.build(source, TARGETS["portable"])
    )


def test_the_compiler_lays_out_each_struct_as_python_does():
    claims = [f"{name} == {value}" for name, value in abi.CONSTANTS.items()]
    # Only C writes a Scale.
    for struct in sorted(set(abi.STRUCTS) - {"Scale"}):
        claims.append(f"sizeof({struct}) == {8 * len(abi.words(struct))}")
        for place, (name, c_type, _) in enumerate(abi.words(struct)):
            claims.append(f"offsetof({struct}, {name}) == {8 * place}")
            types = f"{c_type}: 1" + ("" if c_type in ("i64", "double", "Map*") else f", const {c_type}: 1")
            claims.append(f"_Generic((({struct} *)0)->{name}, {types}, default: 0)")
    compile_claims(claims)
    compile_claims(claims, "thumb-freestanding-eabihf")
    with pytest.raises(BackendError, match="Linear, rows"):
        compile_claims(["offsetof(Linear, rows) == 0"])


def test_python_mirrors_agree_with_the_header():
    assert all(abi.CONSTANTS[format.name] == format for format in steps.Format)
    assert [field.name for field in fields(steps.Blocking)] == [word.name for word in abi.words("Blocking")]
    libraries = toolchain.library(TARGET), toolchain.generation_library(TARGET)
    assert all(sum(hasattr(library, kernel) for library in libraries) == 1 for kernel in abi.KERNELS)


def test_a_struct_is_ordered_by_the_header_and_needs_all_its_fields():
    assert abi.struct("Window", x=[4, 5], batches=1, y=[3], z=[2]) == [1, 2, 3, 4, 5]
    with pytest.raises(TypeError, match="has the fields"):
        abi.struct("Axis", length=1, step=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda words: words[:-1], "takes 5 arguments, not 4"),
        (lambda words: [*words, 0], "takes 5 arguments, not 6"),
        (lambda words: [words[1], words[0], *words[2:]], r"takes float\* as its x"),
        (lambda words: [words[0], 1.0, *words[2:]], "takes i64 as its outer"),
        (lambda words: [*words[:-1], steps.Pointer(Buffer(torch.int64, 1))], r"takes float\* as its out"),
    ],
)
def test_arguments_that_disagree_with_the_header_are_refused(change, message):
    x, out = Buffer(torch.float32, 4), Buffer(torch.float32, 1)
    step = steps.Step(steps.Function("sum"), change([steps.Pointer(x), 1, 4, 1, steps.Pointer(out)]), [out])
    with pytest.raises(BackendError, match=message):
        encode(steps.Lowered([step], [(x, (4,))], [(out, (1,))], []), {}, {})


def bind(shape, footprints, a, b):
    """The status, and the shape as C computes it."""
    lowered = steps.Lowered([], [(Buffer(torch.float32, 0), shape)], [], footprints)
    image, header = encode(lowered, {}, {"a": 1, "b": 1}), len(abi.words("Binding"))
    binding = (ctypes.c_int64 * (header + image.size_count))()
    status = host().bind_program(image.code, (ctypes.c_int64 * 2)(a, b), 1, binding)
    return status, [binding[header + number] for number in image.inputs[0][1]]


numbers = st.integers(-50, 50) | st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)])


@given(st.sampled_from(["floordiv", "mod", "min", "max", "product", "sum"]), numbers, numbers)
def test_c_computes_sizes_as_python_does_or_refuses(function, a, b):
    size = {"product": A * B, "sum": A + B}.get(function) or sizes.call(function, A, B)
    status, shape = bind((size,), [], a, b)
    divides = function in ("floordiv", "mod")
    if divides and (b == 0 or a // b == 2**63):
        assert status == abi.CONSTANTS["BAD_SIZE"]
    elif -(2**63) <= (exact := sizes.evaluate(size, {"a": a, "b": b})) < 2**63:
        assert (status, shape) == (abi.CONSTANTS["DONE"], [exact])
    else:
        assert status == abi.CONSTANTS["BAD_SIZE"]


def test_c_checks_bounds_as_brute_force_does():
    footprint = steps.Footprint(Buffer(torch.float32, 12), B, ((A, 3), (2, 1)))
    for rows, offset in itertools.product(range(7), range(-2, 13)):
        is_inside = all(0 <= offset + 3 * row + column < 12 for row in range(rows) for column in range(2))
        assert (
            bind((), [footprint], rows, offset)[0] == abi.CONSTANTS["DONE" if is_inside else "OUT_OF_BOUNDS"]
        )
    # Three times this wraps around to 2.
    assert bind((), [footprint], (2**64 + 2) // 3 + 1, 0)[0] == abi.CONSTANTS["OUT_OF_BOUNDS"]


def test_a_program_holds_no_address_and_runs_on_copies_of_its_constants():
    model = Function(lambda m, x: m.norm(m.linear(x).relu()), linear=nn.Linear(20, 30), norm=nn.LayerNorm(30))
    graph = graph_of(model, x := torch.randn(9, 20))
    first, second = (program.Program(graph, {}, TARGET) for _ in range(2))
    assert first.image.code == second.image.code
    expected, originals = first([x], {})[0], second.image.links
    torch.testing.assert_close(expected, model(x))
    copies = [link.clone() if torch.is_tensor(link) else link for link in originals]
    second._links = program.link(replace(second.image, links=copies), TARGET)
    for link in filter(torch.is_tensor, originals):
        link.detach().zero_()
    assert torch.equal(second([x], {})[0], expected)
