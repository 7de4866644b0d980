"""`intarsia pim`, and the backend, as users call them."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import Function, command, command_json, graph_of, in_process, python, relative_error

import intarsia
from intarsia import backends
from intarsia.errors import CapacityError, InputError
from intarsia.inputs.model_shape import load_shape

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/pim"


def test_an_expression_is_compiled_and_its_trace_written(tmp_path):
    kernel = "y[b,n] += w[n,k] * x[b,k]", "--shape", "b=2,n=300", "--shape", "k=500"
    facts = command_json("pim", "compile", *kernel, "--target", "attacc", "--emit", tmp_path / "trace")
    times, (stage,) = facts["time_us"], facts["schedule"]
    assert facts["figures"] == "simulated" and stage["resident"] == ["w"]
    assert times["total"] == pytest.approx(
        times["rearranging_in"] + times["computing"] + times["rearranging_out"]
    )
    assert facts["gain_over_gpu"] == pytest.approx(2 * (300 * 500 + 1000 + 600) / 2715.1e3 / times["total"])
    ops = [line.split()[0] for line in (tmp_path / "trace").read_text().splitlines() if line[0] != "#"]
    assert {op: ops.count(op) for op in set(ops)} == stage["commands"]


def test_a_third_target_needs_only_a_file_and_no_torch():
    script = "import sys; from intarsia import cli; cli.app(sys.argv[1:], standalone_mode=False); "
    given = "pim", "compile", "relu", "--shape", "3x1000", "--target", EXAMPLES / "hbm2-pim.yaml"
    done = python("-c", script + "assert 'torch' not in sys.modules", *given)
    assert done.returncode == 0, done.stderr
    assert "relu on hbm2-pim, with b=3, n=1000" in done.stdout and "Simulated" in done.stdout


def test_a_matrix_that_is_sent_each_time_cant_beat_the_gpu():
    resident, sent = (in_process("pim", "compile", "gemv", *more) for more in ([], ["--resident", "none"]))
    assert sent["gain_over_gpu"] < 1 < resident["gain_over_gpu"]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["gemv", "--target", "atacc"], InputError, "Did you mean 'attacc'"),
        (["relu", "--target", "attacc"], InputError, "no relu"),
        (["gemv", "--shape", "m=3"], InputError, "no variable 'm'"),
        (["gemv", "--shape", "n=0"], InputError, "from 1 to"),
        (["gemv", "--shape", "n=1.5"], InputError, "whole numbers"),
        (["y[i] = x[i]"], InputError, "--shape i=256"),
        (["gemv", "--resident", "w,x"], InputError, "can't be resident too"),
        (["gemv", "--shape", "250000x250000"], CapacityError, "No schedule"),
    ],
)
def test_bad_arguments_are_explained(arguments, kind, message):
    with pytest.raises(kind, match=message):
        in_process("pim", "compile", *arguments)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("cores: 8", "core: 8", "Did you mean 'cores'"), ("banks: 2", "lanes: 8", "burst_bytes of 16")],
)
def test_a_bad_target_is_explained(tmp_path, old, new, message):
    (path := tmp_path / "t.yaml").write_text((EXAMPLES / "hbm2-pim.yaml").read_text().replace(old, new))
    done = command("pim", "compile", "add", "--target", path)
    assert done.returncode == 2 and message in done.stderr


def test_decoding_reads_every_weight_and_the_whole_cache(tmp_path):
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = {
        "model_type": "llama",
        "intermediate_size": 1024,
        "vocab_size": 900,
        "max_position_embeddings": 99,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    facts = in_process(
        "pim", "llm", tmp_path, "--target", "attacc", "--batch", "1", "--length", "999,999999999"
    )
    (step, too_long), shape = facts["steps"], load_shape(str(tmp_path))
    read_bytes = 2 * (shape.dense + shape.embedding + 3 * 999 * 2 * 128)
    assert step["gpu_ms"] == pytest.approx(read_bytes / 2715.1e6, rel=0.01)
    assert step["best_ms"] <= min(step["gpu_ms"], step["attention_ms"], step["everything_ms"])
    assert step["everything_ms"] <= step["everything_fixed_ms"] and not too_long["fits"]


def test_the_timing_benchmark_scores_bank_level_rows(tmp_path):
    # A head's 512 multiply-adds fill 16 rows of 232 cycles, and refreshes take 9%.
    rows = (
        "L,nhead,dhead,dbyte,pim_type,power_constraint,cycle",
        "2048,16,128,2,BA,True,4079",
        "9,9,9,2,BG,True,1",
    )
    (table := tmp_path / "t.csv").write_text("\n".join(rows))
    facts = json.loads(python(ROOT / "benchmarks/pim_timing.py", table, "--json").stdout)
    assert facts["rows"] == 1 and 0 < facts["median_error"] == facts["p95_error"] < 0.1
    table.write_text("\n".join(rows).replace("BA,True", "BA,yes"))
    assert "line 2: power_constraint is 'yes'" in python(ROOT / "benchmarks/pim_timing.py", table).stderr


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda m, x: m.layer(x).relu().sum(-1), [(2, 3, 20)]),
        (lambda m, x, y: (x @ y) * (x @ y) - x @ y, [(2, 3, 20), (2, 20, 5)]),
        (lambda m, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv), [(2, 3, 4, 8)] * 3),
    ],
)
def test_the_backend_computes_in_fp16(function, shapes):
    model, inputs = Function(function, layer=torch.nn.Linear(20, 7)), list(map(torch.randn, shapes))
    graph, backend = graph_of(model, *inputs), backends.find("pim")
    assert not any(backend.refusal(node, graph) for node in graph.nodes)
    assert 1e-6 < relative_error(backend.compile(graph, {})(inputs, {})[0], model(*inputs)) < 3e-3


def test_attention_with_another_scale_is_refused():
    model = Function(lambda m, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, scale=0.0))
    graph = graph_of(model, *map(torch.randn, [(2, 3, 4, 8)] * 3))
    assert backends.find("pim").refusal(graph.nodes[-1], graph)


def test_what_if_leaves_an_operator_with_nothing_resident_on_the_device():
    graph = graph_of(Function(lambda m, x: x.relu()), torch.ones(64, 4096))
    assert backends.find("pim").simulated_ms(graph.nodes[-1], graph, math.inf) == math.inf


def test_check_finds_what_fp16_keeps_and_what_it_breaks():
    report = intarsia.check(op="linear", backends="pim", contracts=[EXAMPLES / "fp16.contract", "C-PRC-04"])
    verdicts = {own["contract"]: own["verdict"] for own in report.to_dict()["results"]}
    assert verdicts == {"PIM-01": "pass", "C-PRC-04": "violation"}


def test_it_is_chosen_only_by_name_and_only_for_what_if(tmp_path):
    assert "pim" not in backends.names()
    with pytest.raises(InputError, match="--what-if"):
        intarsia.optimize(torch.nn.Linear(2, 2).eval(), (torch.ones(2),), backends=["pim"])
    (tmp_path / "m.py").write_text(
        "from torch import nn, randn\n"
        "def make(): return nn.Sequential(nn.Linear(4096, 4096), nn.GELU()).eval(), (randn(1, 4096),)"
    )
    given = "optimize", f"{tmp_path}/m.py:make", "--what-if", "--devices", "A100-80GB"
    plain, with_pim = in_process(*given), in_process(*given, "--backends", "pim")
    assert [own["backend"] for own in with_pim["pieces"]] == ["pim", "roofline"]
    assert (plain["figures"], with_pim["figures"]) == ("estimated", "simulated")
    assert with_pim["latency_ms"] < plain["latency_ms"]
