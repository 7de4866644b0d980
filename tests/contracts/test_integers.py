"""At the edges of every integer type, each backend gives PyTorch's values or leaves the node to PyTorch."""

import itertools
import logging

import pytest
import torch
from evolving import problem
from helpers import Function, graph_of, in_process, nodes_on, optimize, tiny_bert, tiny_lm
from torch import nn

import intarsia
from intarsia import backends
from intarsia.backends.formats import FORMATS, Request
from intarsia.contracts.exact_integers import with_exact_integers
from intarsia.evolve import targets
from intarsia.evolve.cases import Cases
from intarsia.evolve.reference import Reference
from intarsia.evolve.task import Task
from intarsia.runtime import executable
from intarsia.runtime.executable import EAGER, Choice, Executable, obey, probe

ARITHMETIC = (
    "x + y; x - y; x * y; -x; x.abs(); x + 1; x + 100; 5 - x; x ** 3; x // 7; x // -7; x % 7; x.fmod(7); "
    "x.div(7, rounding_mode='trunc'); x & y; ~x; x.sum(-1); x.cumsum(-1); x.prod(-1); x.amax(-1); "
    "x.argmax(-1); x.clamp(1, 100); torch.minimum(x, y); x == y; x > y; x > 300; x.bool(); x.float()"
)
SHIFTS = "x << 3; x >> 3; x << y"
CHAINS = "(x + y) > x; (x * y).float(); (x * 4) // 4; x.abs() < 0; f.to(x.dtype).float(); (f * 2).to(x.dtype)"
# Each compile takes seconds, so the slower backends get the operators and the types that they get wrong.
SWEEPS = {
    "openvino": {
        torch.int8: f"{ARITHMETIC}; {SHIFTS}",
        torch.int32: "x.bool(); x // -7; x % 7; x.sum(-1); x.amax(-1); x + y",
        **dict.fromkeys((torch.uint8, torch.int16), f"{CHAINS}; x + 1; (x + y).long(); (x << 3) >> 3"),
        torch.int64: "x == y; x != 1; x * y; x.any(-1); x.int()",
        torch.bool: "x + y; (x + y).long(); (~x).float(); x.sum(-1)",
    },
    "native": {
        torch.int32: "(x + y) > x; x.abs() < 0; (x * y).float(); x > 2**32 + 1; x % 7; x.sum(-1)",
        torch.int64: "x % 7; x.prod(-1); x.amax(-1); x.argmax(-1)",
    },
    "onnxruntime": {torch.int64: "x.sum(-1); x.prod(-1); x.div(7, rounding_mode='trunc'); x + y"},
    "executorch": {torch.int64: "x ** 2; x % 7; x.fmod(7); x + y"},
    "inductor": {torch.int32: "(x + y) > x; x + y", torch.int8: "x.abs() < 0; x.argmax(-1)"},
}


def hard_pairs(dtype, width=3):
    """Every pair of edges, as rows so short that compilers write scalar code for them."""
    values = [0, 1]
    if dtype != torch.bool:
        ends = torch.iinfo(dtype)
        wanted = (
            ends.min,
            -(2**32) + 1,
            -8,
            -1,
            0,
            1,
            7,
            100,
            2**24,
            2**24 + 1,
            2**32 + 1,
            2**53 + 1,
            ends.max,
        )
        values = [value for value in wanted if ends.min <= value <= ends.max]
    pairs = torch.tensor(list(itertools.product(values, values)) * width, dtype=dtype)
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))]
    floats = torch.linspace(-70_000.5, 70_000.5, len(pairs))
    return list(zip(*(x.reshape(-1, 1, width) for x in (*pairs.t().contiguous(), floats)), strict=True))


def side_by_side(formulas):
    """A model of all the formulas, their names, and calls that hold each dtype's hard pairs."""
    named = [(dtype, text) for dtype, texts in formulas.items() for text in texts.split("; ")]
    functions = [eval(f"lambda x, y, f: {text}") for _, text in named]
    # With inputs of its own, no formula shares a node with another.
    model = Function(lambda m, *inputs: [f(*inputs[3 * i : 3 * i + 3]) for i, f in enumerate(functions)])
    pairs = {dtype: hard_pairs(dtype) for dtype in formulas}
    calls = [
        [x.clone() for dtype, _ in named for x in pairs[dtype][turn % len(pairs[dtype])]]
        for turn in range(max(map(len, pairs.values())))
    ]
    return model, named, calls


def differing(run, model, named, calls):
    return {
        name
        for call in calls
        for name, got, want in zip(named, run(*call), model(*call), strict=True)
        if got.dtype != want.dtype or not torch.equal(got, want)
    }


def placed(graph, backend):
    """The graph on the backend as far as the probes allow, and the nodes that they move."""
    found = backends.find(backend)
    wished = tuple(EAGER if found.refusal(node, graph) else Choice(backend) for node in graph.nodes)
    cover, faults = obey(graph, wished, probe(graph, wished))
    moved = [node for node, was, now in zip(graph.nodes, wished, cover, strict=True) if was != now]
    return cover, faults, moved


@pytest.mark.parametrize("backend", SWEEPS)
def test_each_backend_agrees_with_pytorch_at_the_edges(backend):
    model, named, calls = side_by_side(SWEEPS[backend])
    graph = graph_of(model, *calls[0])
    cover, faults, _ = placed(graph, backend)
    run = Executable(graph, cover, faults)
    assert Choice(backend) in cover
    assert differing(lambda *inputs: run(inputs, {}), model, named, calls) == set()


def test_a_verdict_on_one_constant_is_not_recalled_for_another():
    x = torch.zeros(4, dtype=torch.int64)
    for number, is_moved in ((2**20, False), (2**40, True)):
        graph = graph_of(Function(lambda m, x, n=number: torch.full_like(x, n)), x)
        assert bool(placed(graph, "openvino")[2]) == is_moved


def test_a_plan_that_was_stored_with_wrong_integers_is_put_right(tmp_path, monkeypatch):
    model = Function(lambda m, x, a, b: (m.layer(x), a + 1, (b * b).float()), layer=nn.Linear(8, 8))
    example = torch.randn(3, 8), torch.ones(3, dtype=torch.int8), torch.ones(3, dtype=torch.int16)
    hard = example[0], example[1] * 127, example[2] * 300
    with monkeypatch.context() as unprobed:
        unprobed.setattr(executable, "find_faults", lambda *_: {})
        stored = optimize(model, example, on="openvino")
    assert stored(*hard)[1].tolist() == [127] * 3
    stored.save(tmp_path / "m.intarsia")
    with pytest.warns(intarsia.FallbackWarning, match="aten.add runs eagerly"):
        loaded = intarsia.load(tmp_path / "m.intarsia")
    # The cache holds the same plan.
    again = optimize(model, example, on="openvino")
    assert "linear" in nodes_on(again, "openvino")
    for module in (loaded, again):
        torch.testing.assert_close(module(*hard)[1:], model(*hard)[1:], rtol=0, atol=0)


def test_positions_stay_on_the_backend_until_they_grow_large(caplog):
    model = Function(lambda m, x: (torch.arange(x.shape[0]) * 30_000 * 7).float() + x)
    fast = optimize(
        model, (torch.zeros(4),), on="openvino", dynamic_shapes=({0: torch.export.Dim("n", max=60)},)
    )
    assert not nodes_on(fast, "eager")
    graph = graph_of(model, torch.zeros(4), dynamic_shapes={"0": {0: torch.export.Dim("n")}})
    cover, faults, moved = placed(graph, "openvino")
    run = Executable(graph, cover, faults)
    assert not moved
    for size, trips in ((60, False), (20_000, True)):
        with caplog.at_level(logging.INFO, "intarsia"):
            assert torch.equal(run([x := torch.zeros(size)], {"n": size})[0], model(x))
        assert ("guard tripped" in caplog.text) == trips


def test_narrow_positions_wrap_on_inductor_at_sizes_past_the_example():
    model = Function(lambda m, x: torch.arange(x.shape[0]).to(torch.uint8).float() + x)
    graph = graph_of(model, torch.zeros(4), dynamic_shapes={"0": {0: torch.export.Dim("n")}})
    run = Executable(graph, (Choice("inductor"),) * len(graph.nodes))
    assert torch.equal(run([x := torch.zeros(300)], {"n": 300})[0], model(x))


@pytest.mark.parametrize("build", [lambda: tiny_bert(layers=1), lambda: tiny_lm(num_hidden_layers=1)])
def test_a_transformer_keeps_its_positions_and_masks_on_the_backend(build):
    model = Function(lambda m, ids, mask: m.inner(ids, mask, use_cache=False)[0], inner=build())
    graph = graph_of(model, torch.randint(3, 100, (2, 9)), torch.ones(2, 9, dtype=torch.int64))
    assert placed(graph, "native")[1:] == ({}, [])
    # OpenVINO reads int64 as int32, so it can't be the first to read such a tensor.
    later = [node for node in placed(graph, "openvino")[2] if not set(node.inputs) <= set(graph.inputs)]
    assert {node.kind for node in later} <= {"aten.expand"}


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_exported_file_computes_integers_as_pytorch_does(suffix, tmp_path):
    formulas = {torch.int64: "x.sum(-1); x ** 3; x % -7; x.fmod(7); x.div(7, rounding_mode='trunc')"}
    model, named, calls = side_by_side(formulas)
    graph, target = graph_of(model, *calls[0]), FORMATS[suffix]
    names = [f"in{i}" for i in range(len(calls[0]))], [f"out{i}" for i in range(len(named))]
    target.write(Request(with_exact_integers(target.runtime, graph), *names, None), tmp_path / f"m{suffix}")
    run = target.load(tmp_path / f"m{suffix}")
    assert differing(lambda *inputs: run(inputs), model, named, calls) == set()


def test_what_cannot_be_exported_exactly_is_named():
    graph = graph_of(Function(lambda m, x: x.prod(-1)), torch.ones(1, 3, dtype=torch.int64))
    with pytest.raises(intarsia.IntarsiaError, match=r"aten\.prod on torch\.int64"):
        with_exact_integers("onnxruntime", graph)


def evolved_task(forward):
    script = problem(forward, inputs="torch.randint(9, (batch_size, width), dtype=torch.int32)")
    return Task.capture(Reference(script, seed=0), []), targets.find("c")


def test_a_generated_kernel_wraps_constants_as_pytorch_does():
    task, target = evolved_task("x > 2**32 + 1, x.long().add(100_000, alpha=100_000), (x + 1) > x")
    assert target.offer(task, target.generate(task, {}))
    (x,), model = task.reference.inputs, task.reference.model.eval()
    fast = optimize(model, (x,), on="evolved")
    assert not nodes_on(fast, "eager")
    x = torch.where(x == 0, 2**31 - 1, x)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


def test_an_evolved_kernel_that_counts_in_floats_is_kept_out():
    task, target = evolved_task("x * 3")
    given, result = task.interface.arguments[0].name, task.interface.results[0].name
    loop = f"for (int i = 0; i < 8 * 96; i++) {result}[i] = 3.0f * {given}[i];"
    assert target.offer(task, f'#include "intarsia.h"\n{task.interface.prototype} {{ {loop} return 0; }}')
    (x,), model = task.reference.inputs, task.reference.model.eval()
    with pytest.warns(intarsia.FallbackWarning, match="Everything runs eagerly"):
        fast = optimize(model, (x,), on="evolved")
    assert torch.equal(fast(x + 2**24), model(x + 2**24))
    assert "C-INT" in fast.plan.to_dict()["refusals"][0]["reason"]


def test_the_export_command_writes_exact_sums(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Total(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.sum(-1)\n"
        "def build():\n"
        "    return Total().eval(), (torch.ones(1, 3, dtype=torch.int64),)\n"
    )
    in_process("export", f"{tmp_path}/model.py:build", "-o", tmp_path / "m.onnx")
    run = FORMATS[".onnx"].load(tmp_path / "m.onnx")
    assert run([torch.tensor([[2**60, 2, 1]])])[0].tolist() == [2**60 + 3]


def test_the_search_judges_kernels_on_the_edges_of_integers_but_keeps_indices():
    inputs = "torch.randint(9, (batch_size, width)), torch.randint(9, (batch_size, width))"
    script = problem("x.gather(1, at) * 3", inputs=inputs, arguments="x, at")
    cases = list(Cases(Reference(script, seed=0)).at(0, every_kind=False))

    def faulted(kernel):
        return [case.kind for case in cases if case.answer.fault([kernel(*case.inputs)])]

    assert faulted(lambda x, at: x.gather(1, at) * 3) == []
    assert faulted(lambda x, at: (x.gather(1, at) * 3.0).long()) == ["edges"]
