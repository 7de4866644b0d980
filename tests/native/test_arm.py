"""The Arm kernels against float64, each on an emulated core that has nothing better, and an export."""

import copy
import functools
import math
import re
import signal

import pytest
import torch
from aarch64 import CORES, TRIPLE, EmulatedProgram, needs_qemu, run_on, self_test
from helpers import Function, graph_of, optimize, relative_error, tiny_bert
from torch import nn
from torch.nn import functional as F

import intarsia
from intarsia.native import lowering, toolchain
from intarsia.native.targets import TARGETS

pytestmark = needs_qemu
targets = pytest.mark.parametrize("target", [TARGETS[name] for name in CORES], ids=lambda target: target.name)
# What each precision runs as, and the range of a product's error in that.
ARITHMETIC = {
    "neon": {"fp32": "fp32", "int16": "fp32", "int8": "fp32"},
    "neon_dot": {"fp32": "fp32", "int16": "fp32", "int8": "int8"},
    "neon_i8mm": {"fp32": "fp32", "int16": "int16", "int8": "int8"},
}
# Leaving out the product of int16's low bytes would pass its limit several times over.
ERRORS = {"fp32": (0, 1e-6), "int16": (5e-5, 1.7e-4), "int8": (4e-3, 1.3e-2)}


class Case:
    def __init__(self, model, *inputs):
        self.inputs, self.graph = inputs, graph_of(model, *inputs)
        with torch.no_grad(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            wide = (x.double() if x.is_floating_point() else x for x in inputs)
            self.expected = copy.deepcopy(model).double()(*wide)

    def errors(self, precision, target):
        """Of each output, which must have NaN and Inf where they belong."""
        program = EmulatedProgram(self.graph, {node.name: precision for node in self.graph.nodes}, target)
        errors = []
        for actual, expected in zip(program(self.inputs, {}), self.expected, strict=True):
            finite = expected.isfinite()
            torch.testing.assert_close(actual[~finite].double(), expected[~finite].double(), equal_nan=True)
            errors.append(relative_error(actual[finite], expected[finite]))
        return errors


def spoiled(x):
    """With NaN and both infinities, in places that are far apart."""
    for place, special in enumerate((math.nan, math.inf, -math.inf), 1):
        x.view(-1)[x.numel() * place // 4] = special
    return x


@functools.cache
def products(in_bf16):
    """Tiles of each height, whole panels and halves, and depths that end anywhere in a vector."""
    weights = [torch.randn(*shape) for shape in ((71, 301), (76, 514), (16, 131))]
    weights = [weight.bfloat16().float() if in_bf16 else weight for weight in weights]
    weights[1][3, 7] = math.inf
    inputs = [torch.randn(rows, 301) for rows in range(1, 8)]
    inputs += [spoiled(torch.randn(101, 514)), torch.randn(17, 131).relu() + 1]
    model = Function(
        lambda m, *xs: [F.linear(x, {301: m.a, 514: m.b, 131: m.c}[x.shape[1]]) for x in xs],
        **dict(zip("abc", weights, strict=True)),
    )
    return Case(model, *inputs)


@functools.cache
def extremes():
    """Rows whose products fill 31 bits, and rows that are one peak."""
    rows = torch.cat([torch.ones(1, 256), torch.eye(2, 256), torch.randn(2, 256).sign()])
    rows = torch.cat([rows, -rows])
    return Case(Function(lambda m, x: [F.linear(x, m.rows)], rows=rows.clone()), rows)


@functools.cache
def pictures():
    layers = nn.ModuleList(
        [
            nn.Conv2d(33, 21, 3, stride=2, padding=1),
            nn.Conv2d(33, 19, 3, padding=1),
            nn.Conv2d(33, 33, 5, padding=2, groups=33),
            nn.Conv2d(33, 45, 3, groups=3),
            nn.ConvTranspose2d(33, 5, 2, stride=2),
            nn.MaxPool2d(3, 2),
        ]
    )
    model = Function(
        lambda m, x, deep: [*(layer(x) for layer in m.layers), m.deep(deep)],
        layers=layers,
        deep=nn.Conv2d(66, 65, 3, padding=1),
    )
    return Case(model, spoiled(torch.randn(1, 33, 23, 22)), spoiled(torch.randn(1, 66, 11, 10)))


@functools.cache
def sequences():
    def forward(m, query, key, value, mask, x):
        attend = F.scaled_dot_product_attention
        return [
            attend(query, key, value, mask),
            attend(query, key, value[..., :8], is_causal=True),
            attend(query[:, :, :3], key, value),
            query @ key.mT,
            key.mT @ value,
            F.gelu(F.layer_norm(query, query.shape[-1:])).softmax(-1),
            torch.view_as_real(torch.fft.rfft(x)),
            x.sort().indices,
            m.lstm(x)[0],
        ]

    query, key, value = (torch.randn(1, 2, *shape) for shape in ((53, 39), (107, 39), (107, 23)))
    query[0, 1, 5, 0] = math.nan
    model = Function(forward, lstm=nn.LSTM(70, 70))
    return Case(model, query, key, value, torch.rand(53, 107) < 0.7, torch.randn(5, 7, 70))


@targets
def test_the_self_test_passes(target):
    done = self_test(target, CORES[target.name])
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(("name", "lesser"), [("neon_dot", "neon"), ("neon_i8mm", "neon_dot")])
def test_a_set_really_uses_what_the_lesser_core_lacks(name, lesser):
    assert self_test(TARGETS[name], CORES[lesser]).returncode == -signal.SIGILL


@targets
@pytest.mark.parametrize("precision", ERRORS)
def test_products_round_only_where_that_pays(target, precision):
    least, most = ERRORS[ARITHMETIC[target.name][precision]]
    errors = products(False).errors(precision, target)
    assert least < min(errors[:-1]) and max(errors) < most
    assert max(extremes().errors(precision, target)) < most


@targets
def test_weights_that_bf16_holds_lose_nothing(target):
    assert max(products(True).errors("fp32", target)) < 1e-6


@targets
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("int16-winograd", 4e-4), ("int8", 2e-2)])
def test_convolutions(target, precision, limit):
    assert max(pictures().errors(precision, target)) < limit


@targets
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("int8", 2e-2)])
def test_sequences_whose_attention_stays_in_fp32(target, precision, limit):
    *exact, recurrent = sequences().errors(precision, target)
    assert max(exact) < 2e-6 and recurrent < limit


@targets
def test_optimize_is_offered_only_what_the_set_has(target):
    def offered(case, kind):
        nodes = (node for node in case.graph.nodes if node.kind == f"aten.{kind}")
        return {each.name for node in nodes for each in lowering.reduced_precisions(node, case.graph, target)}

    integers = set(ARITHMETIC[target.name].values()) - {"fp32"}
    assert offered(products(False), "linear") == integers
    coarse = {"int16-coarse"} if "int16" in integers else set()
    assert offered(pictures(), "conv2d") == {*integers, "int16-winograd", *coarse}
    assert offered(sequences(), "scaled_dot_product_attention") == set()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model in int8, and a program that says which instruction set it opens with."""
    folder = tmp_path_factory.mktemp("arm") / "model"
    model = Function(lambda m, ids: m.bert(ids).last_hidden_state, bert=tiny_bert(layers=1))
    first, *samples = [(torch.randint(100, (2, 50)),) for _ in range(4)]
    fast = optimize(model, first, samples=samples, tolerance=5e-2)
    assert "int8" in intarsia.export(fast, folder, target="aarch64-linux").precisions
    source = """
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            intarsia_model model;
            if (model_open(&model, &(intarsia_options){.weights_path = "model.weights"})) return 1;
            return fputs(model.instruction_set, stdout) < 0;
        }
    """
    objects = [toolchain.compile_object(source, TRIPLE, f"-I{folder}"), folder / "libmodel.so"]
    toolchain.link(objects, TRIPLE, folder / "chosen", "-Wl,-rpath,$ORIGIN")
    return folder


@pytest.mark.parametrize(("name", "core"), CORES.items())
def test_an_export_chooses_the_best_set_and_passes_its_self_test(exported, name, core):
    assert run_on(core, exported / "chosen", cwd=exported).stdout == name
    done = run_on(core, exported / "self_test")
    errors = dict(re.findall(r"(\w+) +passed: error (\S+),", done.stdout))
    assert done.returncode == 0, done.stdout
    assert set(errors) == set(list(CORES)[: list(CORES).index(name) + 1])
    assert (float(errors[name]) > 1e-5) == (ARITHMETIC[name]["int8"] == "int8")
