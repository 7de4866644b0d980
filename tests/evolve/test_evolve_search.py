"""The search: its policies, its store, language models, and its winners in `optimize`."""

import contextlib
import json
import runpy
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
import torch
from caches import with_shared_kernels
from evolving import EXAMPLES, SMALL, example, problem, search
from helpers import Function, assert_same, command, eventually, graph_of, nodes_on, optimize, reloaded
from servers import SMOLLM, real_model

import intarsia
from intarsia.evolve import search as searching
from intarsia.evolve import targets
from intarsia.evolve.asker import split_reply
from intarsia.evolve.endpoint import Endpoint
from intarsia.evolve.policies import POLICIES
from intarsia.evolve.reference import Reference
from intarsia.evolve.rewriter import Rewriter
from intarsia.evolve.task import Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.graph.matcher import Matcher
from intarsia.timing import Deadline

# The generator has no kernel for this operator, so only a model can solve it.
GAMMA = problem("torch.lgamma(x).clamp(min=0)")
KERNEL = """The idea.
```c
#include "intarsia.h"
int kernel(const float *in_x, float *out0, char *scratch) {
    for (i64 i = 0; i < N0 * N1; i++) {
        float y = lgammaf(in_x[i]);
        out0[i] = %s;
    }
    return 0;
}
```"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Winners' schedules go to the cache, where other searches would find them."""
    monkeypatch.setenv("INTARSIA_CACHE_DIR", with_shared_kernels(tmp_path / "cache"))


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_climbs_and_never_picks_a_failure(name, tmp_path):
    tree, random, picked = Tree(tmp_path / "t.db", "search"), Random(0), Counter()
    tree.save(Kernel(None, "first", "", ms=100))
    for _ in range(120):
        parent, mate = POLICIES[name](tree, random)
        assert not parent.fault and not (mate and mate.fault)
        picked.update({"other than the best": parent is not tree.ranked[0], "crossed": bool(mate)})
        fault = "it fails" * (random.random() < 0.2)
        tree.save(Kernel(parent.id, "", "", fault=fault, ms=parent.ms * random.uniform(0.9, 1.3)))
    assert tree.ranked[0].ms < 75
    assert bool(picked["other than the best"]) == (name != "greedy") and bool(picked["crossed"]) == (
        name == "evolution"
    )
    assert (
        Tree(tmp_path / "t.db", "search").kernels == tree.kernels
        and not Tree(tmp_path / "t.db", "other").kernels
    )


def test_a_killed_search_resumes_and_writes_a_solution_that_runs(tmp_path):
    (tmp_path / "p.py").write_text(example("chain_linear_gelu").source)
    arguments = [
        "evolve",
        tmp_path / "p.py",
        "-o",
        tmp_path / "out",
        "--eager-only",
        "--policy",
        "mcts",
        "--json",
    ]

    def stored():
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(tmp_path / "out/search.db")) as db,
        ):
            return db.execute("SELECT id, source FROM kernels").fetchall()
        return []

    with subprocess.Popen([sys.executable, "-m", "intarsia", *arguments, "--budget", "600"]) as first:
        try:
            before = eventually(lambda: len(rows := stored()) >= 3 and rows)
        finally:
            first.kill()
    done = command(*arguments, "--budget", "1", "--report", tmp_path / "search.html")
    facts = json.loads(done.stdout)
    assert facts["correct"] and facts["pytorch_operators"] == [] and "Resuming after" in done.stderr
    assert stored()[: len(before)] == before and facts["kernels"] == len(stored())
    assert all(
        text in (tmp_path / "search.html").read_text()
        for text in ("The search tree", "best so far", "winner")
    )

    theirs = runpy.run_path(tmp_path / "p.py")["Model"](20, 48)
    ours = runpy.run_path(facts["files"]["solution"])["ModelNew"](20, 48)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x := torch.randn(13, 20)), theirs(x))
    subprocess.run(["cc", "-fsyntax-only", "-march=native", "-DN0=6", facts["files"]["source"]], check=True)


def test_a_similar_problem_starts_from_the_winners_schedule(tmp_path):
    def rewriter(script):
        task = Task.capture(Reference(script), [])
        return Rewriter(task, targets.find("c"), Tree(tmp_path / "t.db", script.source), Random(0))

    first = rewriter(example("op_matmul"))
    (default,) = first.first_kernels()
    first.remember(winner := Kernel(None, "", "", {first._task.likenesses[0]: {"swaps": True}}))
    assert first(default, None, Deadline(60)).source != default.source
    assert [own.schedule for own in rewriter(example("op_matmul", rows=40)).first_kernels()] == [
        {},
        winner.schedule,
    ]
    assert len(rewriter(example("op_softmax")).first_kernels()) == 1


def test_batch_statistics_dropout_and_random_constants_are_followed(nursery, tmp_path):
    layers = "self.layers = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout()); self.scale = SCALE"
    script = problem("self.layers(x) * self.scale > 0.5", layers)
    verdict = search(
        replace(script, source=script.source + "SCALE = torch.randn(width)"), nursery, tmp_path
    ).verdict
    assert verdict.correct, verdict.reason


def test_a_problem_may_name_a_gpu_and_write_to_an_attribute(nursery, tmp_path):
    inputs = "torch.rand(batch_size, width, device='cuda')"
    script = problem("self.hidden.copy_(x).tanh()", "self.hidden = torch.zeros(batch_size, width)", inputs)
    assert (verdict := search(script, nursery, tmp_path).verdict).correct, verdict.reason


def test_a_pattern_never_takes_its_own_result_for_an_input():
    x, y = torch.randn(2, 4)
    pattern = graph_of(Function(lambda _, x, y: x.relu() + y), x, y)
    for function, count in (
        (lambda _, x, y: (r := x.relu()) + r, 0),
        (lambda _, x, y: y.relu() + x.exp(), 1),
    ):
        assert len(list(Matcher(graph_of(Function(function), x, y)).matches(pattern, ()))) == count


def test_someones_own_files_are_not_overwritten(nursery, tmp_path):
    (tmp_path / "solution.py").write_text("mine")
    with pytest.raises(intarsia.IntarsiaError, match="not from an earlier search"):
        search(example("op_relu"), nursery, tmp_path)
    assert (tmp_path / "solution.py").read_text() == "mine"


def test_an_operator_with_no_kernel_is_named(nursery, tmp_path):
    verdict = search(GAMMA, nursery, tmp_path).verdict
    assert not verdict.correct and "aten.lgamma" in verdict.reason and "--llm" in verdict.reason


@contextlib.contextmanager
def scripted(answer):
    """`answer` maps a request's number and prompt to a reply's text, a status, or None for silence."""
    requests, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body["messages"][-1]["content"]))
            if (reply := answer(len(requests), requests[-1][2])) is None:
                ended.wait()
                return
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": str(reply)}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            ended.set()
            server.shutdown()


def test_a_failed_kernel_is_repaired_through_the_feedback(nursery, tmp_path, monkeypatch):
    def answer(number, prompt):
        current = prompt.partition("The current kernel")[2]
        if number <= 3:
            return (None, 429, "I would fuse the loops.")[number - 1]
        if "no code block" in current:
            return KERNEL % "fmaxf(z, 0)"
        if "undeclared" in current:
            return KERNEL % "fmaxf(y, 0)"
        return (
            KERNEL % "y < 0 ? 0 : y" if "inputs with a NaN" in current and "fmaxf` drop it" in prompt else 401
        )

    monkeypatch.setenv("INTARSIA_LLM_KEY", "secret")
    (notes := tmp_path / "notes/hardware/c").mkdir(parents=True)
    (notes / "mine.md").write_text("Our lgamma advice.")
    (notes.parent / "triton.md").write_text("Other lgamma advice.")
    with scripted(answer) as (url, requests), pytest.warns(intarsia.FallbackWarning, match="answered 401"):
        outcome = search(
            GAMMA,
            nursery,
            tmp_path / "out",
            600,
            endpoint=Endpoint(url, "m", 2),
            knowledge=[tmp_path / "notes"],
        )
    assert outcome.verdict.correct and outcome.to_dict()["written_by"] == "model"
    assert [(own.parent, bool(own.fault)) for own in outcome.kernels] == [
        (None, True),
        (1, True),
        (2, True),
        (3, False),
    ]
    assert {request[:2] for request in requests} == {("/v1/chat/completions", "Bearer secret")}
    last = requests[-1][2]
    assert "Our lgamma advice" in last and "Other lgamma" not in last and "Earlier attempts" in last


def test_the_generator_goes_on_when_the_server_fails(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_STALLED", 1)
    with (
        scripted(lambda *_: 503) as (url, requests),
        pytest.warns(intarsia.FallbackWarning, match="went on alone"),
    ):
        outcome = search(example("op_relu"), nursery, tmp_path, 600, endpoint=Endpoint(url, "m", 60))
    assert outcome.verdict.correct and len(outcome.kernels) > 1 and "Profile: " in requests[0][2]


@pytest.mark.parametrize(
    ("reply", "source"),
    [
        (
            "<think>```c\nint kernel(old)\n```</think>So:\r\n```C\r\nint kernel(a)\r\n```\n```sh\ncc\n```",
            "int kernel(a)\n",
        ),
        ("Cut off:\n```\nint kernel(a", "int kernel(a\n"),
        ("#include <x>\nint kernel(a)", "#include <x>\nint kernel(a)\n"),
        ("Call kernel(x) twice.", ""),
    ],
)
def test_the_code_is_found_in_a_reply(reply, source):
    assert split_reply(reply)[1] == source


def test_a_real_server_with_a_small_model_is_asked(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr("intarsia.evolve.endpoint._MOST_TOKENS", 24)
    monkeypatch.setattr(searching, "_STALLED", 1)
    with real_model() as server:
        outcome = search(
            example("op_relu"), nursery, tmp_path, 600, endpoint=Endpoint(server.url, SMOLLM, 600)
        )
    # So few tokens make no kernel, and the judge must not be taken in by them.
    assert outcome.kernels[-1].schedule is None and outcome.kernels[-1].fault
    assert outcome.verdict.correct and "the winner is the generator's" in " ".join(outcome.verdict.notes)


def test_optimize_uses_evolved_kernels_only_where_they_were_verified(nursery, tmp_path, monkeypatch):
    build = runpy.run_path(EXAMPLES / "dlrm.py")["build"]
    sizes = {name: SMALL[name] for name in ("batch_size", "tables", "bag", "rows", "width")}
    model, inputs = build(**sizes)
    with pytest.raises(intarsia.IntarsiaError, match="has written no kernel"):
        optimize(model, inputs, on="evolved")
    for name in ("dlrm_bags", "dlrm_interaction"):
        assert search(example(name), nursery, tmp_path / name).verdict.correct

    batch = {0: torch.export.Dim("batch", max=16)}
    for shapes in (None, (batch, batch)):
        fast = optimize(model, inputs, on="evolved", dynamic_shapes=shapes)
        taken = " ".join(nodes_on(fast, "evolved"))
        assert taken.count("embedding_bag") == 3 and "matmul" in taken and "linear" not in taken
        for given in [build(**sizes)[1], *[build(**sizes | {"batch_size": 9})[1]] * bool(shapes)]:
            assert_same(reloaded(fast, tmp_path)(*given), model(*given), 1e-5)
        with pytest.raises(IndexError):
            fast(inputs[0], inputs[1] + 33)
    raced = intarsia.optimize(model, inputs, backends=["eager", "native", "evolved"], budget_s=60).plan.trials
    # Native may be among the two best plans by itself or in a mix.
    assert any(trial.name.startswith("evolved + ") and "native" in trial.name for trial in raced)
    other, others = build(**sizes | {"width": 24})
    assert "evolved" not in str(intarsia.optimize(other, others, budget_s=1).plan)

    monkeypatch.setenv("INTARSIA_DATA_DIR", str(tmp_path / "another machine"))
    with pytest.warns(intarsia.FallbackWarning, match="pieces for evolved run eagerly"):
        assert_same(intarsia.load(tmp_path / "model.intarsia")(*inputs), model(*inputs), 1e-5)
