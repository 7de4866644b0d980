"""`intarsia compare`: real runs in real processes, and the claims that it makes from given times."""

import csv
import json
import random
import signal
import subprocess
import sys

import pytest
from helpers import command, command_json, python

from intarsia.compare import results
from intarsia.compare.cells import Block, Cell, Machine
from intarsia.errors import InputError

MODELS = """
import os, signal, time, torch
from torch import nn

class Layer(nn.Module):
    def __init__(self, trouble=lambda: None):
        super().__init__()
        self.linear, self.trouble = nn.Linear(64, 64), trouble

    def forward(self, x):
        if len(x) == 2:
            self.trouble()
        return self.linear(x).relu()

def with_trouble(trouble):
    return Layer(trouble).eval(), (torch.randn(1, 64),)

def plain(): return with_trouble(lambda: None)
def crashes(): return with_trouble(lambda: os.kill(os.getpid(), signal.SIGSEGV))
def hangs(): return with_trouble(lambda: time.sleep(1000))
def greedy(): return with_trouble(lambda: torch.empty(2**50))
"""
MACHINE = Machine("m", "cpu", 2, 2**30, "linux", {"torch": "2"})


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return lambda name: f"{tmp_path}/models.py:{name}"


def cell(model, backend, ms, batch=1, race="race", noise=0.02, **more):
    draw = random.Random(f"{model}{backend}{batch}")
    return Cell(
        model,
        backend,
        batch,
        "m",
        rounds_ms={race: [ms * draw.lognormvariate(0, noise) for _ in range(12)]},
        **more,
    )


def claims(*cells):
    return results.Results([MACHINE], list(cells)).to_dict()


def test_a_run_gives_every_figure_and_file(models, tmp_path):
    outputs = ["-o", tmp_path / "r.json", "-o", tmp_path / "r.csv", "--report", tmp_path / "r.html"]
    data = command_json(
        "compare",
        models("plain"),
        "--backends",
        "native,onnxruntime",
        "--batch",
        "1,4",
        "--budget",
        5,
        *outputs,
    )
    cells = {(c["backend"], c["batch"]): c for c in data["cells"]}
    assert list(cells) == [
        (name, n) for n in (1, 4) for name in ("eager", "native", "onnxruntime", "intarsia")
    ]
    for (name, batch), own in cells.items():
        assert own["status"] == "ok" and own["error"] < 1e-3 and own["inputs"] == f"[{batch}, 64]"
        assert own["interval_ms"][0] <= own["latency_ms"] <= own["interval_ms"][1]
        assert own["throughput"] == pytest.approx(1e3 * batch / own["latency_ms"])
        assert own["peak_memory_bytes"] > 2**20 and own["cpu_percent"] > 0
        assert (own["compile_s"] > 0) == (name != "eager")
    assert json.loads((tmp_path / "r.json").read_text())["cells"] == data["cells"]
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [float(row["latency_ms"]) for row in rows] == [c["latency_ms"] for c in data["cells"]]
    assert rows[0]["version_onnxruntime"] and rows[0]["processor"]
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_a_crash_a_hang_and_a_lack_of_memory_are_recorded_and_the_rest_go_on(models):
    names = [models(name) for name in ("crashes", "hangs", "greedy")]
    data = command_json(
        "compare", *names, "--backends", "eager", "--no-plan", "--batch", "2,3", "--timeout", 8
    )
    assert [c["status"] for c in data["cells"]] == ["crash", "ok", "timeout", "ok", "out_of_memory", "ok"]
    assert "SIGSEGV" in data["cells"][0]["detail"] and data["cells"][0]["latency_ms"] is None


def test_an_interrupted_run_resumes(models):
    options = ["--backends", "eager", "--no-plan", "--batch", "1,2", "--timeout"]
    run = subprocess.Popen(
        [sys.executable, "-m", "intarsia", "compare", models("hangs"), *options, "600"],
        stderr=subprocess.PIPE,
        text=True,
    )
    next(line for line in run.stderr if "at batch 2: building" in line)
    run.send_signal(signal.SIGKILL)
    run.communicate()
    data = command_json("compare", models("hangs"), *options, 5)
    assert data["resumed_cells"] == 1 and [c["status"] for c in data["cells"]] == ["ok", "timeout"]


def test_stacks_of_blocks_give_a_gain_for_each_depth():
    data = command_json(
        "compare",
        "--blocks",
        "conv,attention",
        "--depth",
        "1,2",
        "--width",
        16,
        "--backends",
        "native",
        "--no-plan",
    )
    assert all(c["status"] == "ok" for c in data["cells"])
    assert [(row["block"], row["depths"]) for row in data["depth_gains"]] == [
        ("conv", [1, 2]),
        ("attention", [1, 2]),
    ]


def test_scaling_metrics_follow_their_definitions():
    times = {("eager", 1): 10, ("eager", 4): 20, ("fast", 1): 2, ("fast", 4): 8}
    cells = claims(*(cell("a", name, ms, batch, noise=0) for (name, batch), ms in times.items()))["cells"]
    keys = ("throughput", "relative_throughput", "scaling_efficiency", "scaling_resilience")
    assert [cells[1][key] for key in keys] == [200, 2, 0.5, 1]
    assert [cells[3][key] for key in keys] == [500, 1, 0.25, 0.5]


def test_only_a_clear_and_right_result_wins():
    eager = cell("a", "eager", 10)
    assert claims(eager, cell("a", "x", 5))["winners"][0]["backend"] == "x"
    assert claims(eager, cell("a", "x", 9.5))["winners"][0]["backend"] is None
    assert claims(eager, cell("a", "x", 8, noise=0.5, race="another"))["winners"][0]["backend"] is None
    assert (
        claims(eager, cell("a", "x", 1, status="inexact"), cell("a", "y", 20))["winners"][0]["backend"]
        == "eager"
    )


def test_equal_contenders_are_not_called_different():
    cells = [
        cell(f"model {n}", name, 10, noise=n % 5 / 20) for n in range(200) for name in ("eager", "eager#2")
    ]
    assert not any(row["faster"] for row in claims(*cells)["winners"])


def test_a_reversal_needs_both_orders_to_be_clear():
    def found(compiled_a, race="race"):
        return claims(
            cell("a", "eager", 10),
            cell("a", "x", compiled_a),
            cell("b", "eager", 20, race=race),
            cell("b", "x", 5, race=race),
        )["reversals"]

    assert [(r["backend"], r["faster_in_eager"], r["faster_compiled"]) for r in found(7)] == [("x", "a", "b")]
    assert not found(4) and not found(5.2)
    assert not found(7, race="an hour later") and found(9, race="an hour later")


def test_a_trend_with_depth_needs_intervals_that_are_apart():
    def trend(deep_ms):
        times = {("eager", 1): 1, ("x", 1): 0.5, ("eager", 4): 4, ("x", 4): deep_ms}
        return claims(
            *(cell(f"d{d}", name, ms, block=Block("conv", d, 8)) for (name, d), ms in times.items())
        )["depth_gains"][0]["trend"]

    assert [trend(1), trend(2), trend(4)] == ["grows", None, "shrinks"]


def test_merge_sets_machines_side_by_side_without_torch(tmp_path):
    for name, ms in (("laptop", 7), ("server", 3)):
        results.write(tmp_path / f"{name}.json", claims(cell("a", "eager", ms, noise=0)))
    script = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import intarsia.__main__"
    )
    done = python("-c", script, "compare", "--merge", tmp_path / "laptop.json", tmp_path / "server.json")
    assert "m [laptop]" in done.stdout and done.stdout.endswith("False\n"), done.stderr
    assert any("7 ms" in line and "3 ms" in line for line in done.stdout.splitlines())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "not JSON"),
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"batch": 1', '"batch": 0', "cells.0.batch"),
        ("intarsia-compare", "x", "no comparison"),
    ],
)
def test_a_bad_result_file_gets_a_clear_error(tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(json.dumps(claims(cell("a", "eager", 1))).replace(old, new))
    with pytest.raises(InputError, match=message):
        results.merge([tmp_path / "r.json"])


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    results.write(tmp_path / "r.csv", claims(cell('=HYPERLINK("x"),\n1', "eager", 1)))
    with (tmp_path / "r.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["model"] == '\'=HYPERLINK("x"),\n1'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to compare"),
        ("m --batch 1,0", "whole numbers"),
        ("--blocks cov", "Did you mean 'conv'"),
        ("m -o r.txt", ".json or .csv"),
        ("m --report r.intarsia", "must end in .html"),
        ("m --backends onnx", "no backend"),
        ("m --backends eager --device cuda:0", "no device 'cuda:0'"),
        ("missing.py:build --backends eager", "no file"),
    ],
)
def test_bad_input_stops_before_any_work(arguments, message):
    done = command("compare", *arguments.split())
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
