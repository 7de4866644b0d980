"""Choosing the kernels for this machine: the best instruction set that passes its self-test, with the
tile that is fastest here."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from intarsia import files, progress
from intarsia.errors import BackendError, warn_of_fallback
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.precisions import FP32, INT16
from intarsia.hardware import cpu
from intarsia.native import toolchain
from intarsia.native.program import Program
from intarsia.native.targets import Target, instruction_sets
from intarsia.timing import Race, race

# In a process of its own, since an instruction that the processor lacks would end this one.
_SELF_TEST = """
import ctypes, sys
test = ctypes.CDLL(sys.argv[1]).self_test
test.restype = ctypes.c_char_p
print(test().decode(), end="")
"""
# The rows, and the widths of a chain of layers, that tiles are timed on.
_ROWS, _WIDTHS = 128, (384, 1536, 384, 256, 64, 256)
_RACE_S = 0.4
# Another tile replaces the first only if it is faster by this much, so that a tie always ends alike.
_CLEAR_WIN = 1.01


def host_target(rounds: bool = True) -> Target:
    """`INTARSIA_ISA` may name the instruction set.

    Integer products can take a register more, so a region that never `rounds` may have a better tile.
    """
    return _choose(tuple(instruction_sets()), toolchain.compiler_version())[(INT16 if rounds else FP32).name]


def self_test(target: Target) -> str:
    """Why these kernels can't be used here, or nothing."""
    try:
        path = toolchain.library(target)._name
    except BackendError as error:
        return str(error)
    command = [sys.executable, "-I", "-S", "-c", _SELF_TEST, path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return f"their self-test ended with status {done.returncode}"
    return done.stdout and f"{done.stdout} is wrong in their self-test"


@functools.cache
def _choose(targets: tuple[Target, ...], compiler: str) -> dict[str, Target]:
    failures: list[str] = []
    for target in targets:
        machine = (cpu().model, sorted(cpu().features), compiler, toolchain.compiler())
        key = files.digest(target.name, machine, toolchain.c_source(*toolchain.LIBRARY_FILES), target.tiles)
        if (chosen := files.recall("tiles", key)) is None:
            progress.say(f"Building, testing and tuning the {target.name} kernels")
            with ThreadPoolExecutor() as pool:
                faults = list(pool.map(self_test, target.variants))
            if all(faults):
                failures.append(f"the {target.name} kernels can't be used, because {faults[0]}")
                continue
            sound = [variant for variant, fault in zip(target.variants, faults, strict=True) if not fault]
            chosen = {each.name: target.variants.index(_fastest(sound, each.name)) for each in (INT16, FP32)}
            files.remember("tiles", key, chosen)
        if failures:
            warn_of_fallback(f"The native backend uses {target.name}: {failures[0]}.")
        return {precision: target.variants[number] for precision, number in chosen.items()}
    raise BackendError(failures[-1])


def _fastest(variants: list[Target], precision: str) -> Target:
    if len(variants) == 1:
        return variants[0]
    graph, x = _chain_of_layers(), torch.ones(_ROWS, _WIDTHS[0], dtype=torch.float32, device="cpu")
    precisions = {node.name: precision for node in graph.nodes}
    calls = {str(v.tiles): partial(Program(graph, precisions, v), [x], {}) for v in variants}
    result = race(calls, _RACE_S, is_over=Race.has_clear_leaders)
    gains = {v: result.speedup(str(v.tiles), over=str(variants[0].tiles)).median for v in variants[1:]}
    return max((v for v in gains if gains[v] > _CLEAR_WIN), key=gains.__getitem__, default=variants[0])


def _chain_of_layers() -> Graph:
    types = {f"x{n}": TensorType(torch.float32, (_ROWS, width)) for n, width in enumerate(_WIDTHS)}
    nodes, weights = [], {}
    for n in range(1, len(_WIDTHS)):
        shape = (_WIDTHS[n], _WIDTHS[n - 1])
        weights[f"w{n}"] = torch.full(shape, 1 / shape[1], dtype=torch.float32, device="cpu")
        types[f"w{n}"] = TensorType(torch.float32, shape)
        arguments = {"input": Ref(f"x{n - 1}"), "weight": Ref(f"w{n}")}
        nodes.append(Node(f"layer{n}", "aten.linear.default", arguments, (f"x{n}",)))
    return Graph(("x0",), tuple(nodes), nodes[-1].outputs, types, weights, {}, torch.device("cpu"))
