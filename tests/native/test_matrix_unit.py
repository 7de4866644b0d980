"""The code for AMX, on a stand-in for its instructions."""

import ctypes
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import graph_of
from torch import nn

from intarsia.native import toolchain
from intarsia.native.program import Program
from intarsia.native.targets import runnable_targets

_TARGETS = [
    variant
    for target in runnable_targets()
    for variant in target.variants
    if target.name != "avx512_amx" and target.lanes >= 8 and variant.panel >= 3 * target.lanes
]


@pytest.mark.skipif(not _TARGETS, reason="this is no x86 processor with AVX2")
def test_the_matrix_unit_gives_the_answers_of_the_vector_unit(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(300, 150, 3, padding=1), nn.Conv1d(150, 70, 1)).eval()
    graph = graph_of(model, x := torch.randn(1, 300, 117))
    precisions, target = {node.name: "int8" for node in graph.nodes}, _TARGETS[0]
    on_vectors, usual = Program(graph, precisions, target)([x], {}), toolchain.library(target)
    files = toolchain.LIBRARY_FILES[: toolchain.LIBRARY_FILES.index("linear.c") + 1]
    source = (Path(__file__).parent / "matrix_unit.h").read_text() + toolchain.c_source(*files)
    library = toolchain.build(source, replace(target, flags=f"{target.flags} -O1", integer_bits=(8,)))
    monkeypatch.setattr(usual, "linear", library.linear)
    torch.testing.assert_close(Program(graph, precisions, target)([x], {}), on_vectors, rtol=0, atol=2e-3)
    assert ctypes.c_int.in_dll(library, "square_products").value
