"""Loop nests as Triton: a kernel for each, and the function that launches them."""

from collections.abc import Sequence

import torch

from intarsia.graph.sizes import Size
from intarsia.native.c_kernel import Interface
from intarsia.native.codegen.triton_blocks import Blocks, cut, extent, power_of_two
from intarsia.native.codegen.triton_formulas import HELPERS
from intarsia.native.codegen.triton_kernels import Writer, number
from intarsia.native.codegen.tuning import Schedule, Tuning, likeness
from intarsia.native.ir.nests import Loops, Nest

_START = """from functools import cache
from operator import floordiv, mod

import torch
import triton
import triton.language as tl

from intarsia.evolve import sizes_for

# The interpreter pays for each program, and hardly for its size.
WIDER = 32 if triton.knobs.runtime.interpret else 1
SIZES = {}
"""


def write_triton(loops: Loops, interface: Interface, schedule: Schedule) -> str:
    given, results = ([tensor.name for tensor in group] for group in (interface.arguments, interface.results))
    names = dict(zip((*loops.arguments, *loops.outputs), (*given, *results), strict=True))
    lines = [
        # Working the sizes out takes longer than a small kernel does.
        f"key = {', '.join(f'{name}.shape, {name}.dtype' for name in given)}",
        "if key not in SIZES:",
        f"    SIZES[key] = sizes_for({interface.to_dict()!r}, [{', '.join(given)}])",
        "sizes = SIZES[key]",
        *(f"{name} = sizes[{name!r}]" for name in loops.sizes),
        f"device = {given[0]}.device",
        *(f"{result.name} = {_empty(result.kind.shape, result.kind.dtype)}" for result in interface.results),
    ]
    kernels, launches, code, checks_indices = dict[tuple[str, ...], str](), list[str](), "", False
    for nest in loops.nests:
        for buffer in (buffer for buffer in nest.buffers if buffer not in names):
            names[buffer] = name = f"buffer{len(names)}"
            if buffer.constant is None:
                lines.append(f"{name} = {_empty([buffer.numel], buffer.dtype)}")
            else:
                values = ", ".join(map(number, buffer.constant.tolist()))
                made = f"return torch.tensor([{values}], dtype={buffer.dtype}, device=device)"
                code += _function(f"constant_{name}(device)", [made], "@cache\n")
                lines.append(f"{name} = constant_{name}(device)")
        tuning = Tuning(**schedule.get(likeness(nest, loops), {}))
        nest = nest.merged()
        writer = Writer(nest, blocks := cut(nest, tuning, loops.typical))
        if (text := (*writer.parameters, *writer.lines)) not in kernels:
            kernels[text] = f"{loops.kinds.get(nest.node, 'copy').strip('_')}_{len(kernels)}"
            code += _function(f"{kernels[text]}({', '.join(writer.parameters)})", writer.lines)
        arguments = [names[buffer] for buffer in nest.buffers]
        if writer.checks_indices:
            checks_indices = True
            arguments.append("bad")
        launches += _launch(kernels[text], [*arguments, *map(str, writer.sizes)], nest, blocks, loops)
    if checks_indices:
        lines.append("bad = torch.zeros(1, dtype=torch.int32, device=device)")
        launches += ["if bad.item():", '    raise IndexError("index out of range")']
    # Triton launches on the current device, wherever the tensors are.
    lines.append("with torch.accelerator.device_index(device.index):")
    lines += [f"    {line}" for line in (*launches, f"return [{', '.join(results)}]")]
    for name, formula in reversed(HELPERS.items()):
        if f"{name}(" in code:
            code = _function(f"{name}(x)", [f"return {formula}"]) + code
    return _START + code + _function(f"kernel({', '.join(given)})", lines, "")


def _launch(kernel: str, arguments: Sequence[str], nest: Nest, blocks: Blocks, loops: Loops) -> list[str]:
    height = extent(nest, blocks.row_axes)
    programs = f"({height} + rows - 1) // rows"
    if blocks.column_axes:
        across = (extent(nest, blocks.column_axes) + blocks.columns - 1) // blocks.columns
        programs += f" * ({across * extent(nest, blocks.batch_axes)})"
    return [
        f"rows = min({blocks.rows} * WIDER, {power_of_two(loops.typical(height), blocks.rows)})",
        f"{kernel}[({programs},)]({', '.join(arguments)}, rows, num_warps={blocks.warps})",
    ]


def _function(head: str, lines: Sequence[str], decorator: str = "@triton.jit\n") -> str:
    return f"\n\n{decorator}def {head}:\n" + "".join(f"    {line}\n" for line in lines)


def _empty(shape: Sequence[Size], dtype: torch.dtype) -> str:
    return f"torch.empty([{', '.join(map(str, shape))}], dtype={dtype}, device=device)"
