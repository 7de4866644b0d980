"""One model on several devices: real worker processes, here and behind `intarsia worker`."""

import contextlib
import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from clocks import Preferring, Priced
from helpers import Function, assert_same, command, command_json, has_ended, mlp, tiny_bert, tiny_lm
from torch import nn

import intarsia
from intarsia.distributed.buffers import DriverError, GpuBuffer
from intarsia.distributed.carriers import LineStore
from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployer
from intarsia.distributed.monitor import Monitor
from intarsia.distributed.pipeline import MOST_WAITING, Pipeline
from intarsia.distributed.wire import Line
from intarsia.graph.capture import capture
from intarsia.graph.interpreter import Interpreter, fold_constants
from intarsia.graph.signature import Signature
from intarsia.hardware.links import Link
from intarsia.hardware.sites import Site, parse_sites
from intarsia.placement.split import search
from intarsia.placement.split.offers import Offer
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import HOST, Problem
from intarsia.placement.split.team import make_team
from intarsia.runtime.executable import EAGER, Choice
from intarsia.timing import timed_by

FIRST, SECOND = (f"cores:{core}" for core in (sorted(os.sched_getaffinity(0)) * 2)[:2])
pytestmark = pytest.mark.skipif(FIRST == SECOND, reason="this machine has one core")


@pytest.fixture(scope="module")
def worker():
    arguments = [sys.executable, "-m", "intarsia", "worker", "--port", "0", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as daemon:
        yield json.loads(daemon.stdout.readline())["address"]
        daemon.terminate()
    assert daemon.returncode == 0


def layers(count=4, width=256, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))).eval()


def spread(model, args, devices=(FIRST, SECOND), **options):
    usual = {"objective": "throughput", "backends": ["eager"], "budget_s": 10}
    return intarsia.optimize(model, args, devices=devices, **usual | options)


def devices_of(fast):
    return {piece["device"] for piece in fast.plan.to_dict()["pieces"]}


def pids(fast):
    crew = fast._entry_points["forward"]._pipeline.crew
    return [crew.facts(index)["pid"] for index in range(len(crew.sites))]


class Awkward(nn.Module):
    """Branches, skips, state, a write to an input, a size that depends on data, and odd outputs."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x, scratch):
        left, right = self.a(x).relu(), self.b(x).t().sin().t()
        scratch.mul_(0.5).add_(left)
        self.total += right.mean(0)
        mixed = self.c(left + right) + self.total + torch.arange(8)
        self.calls += 1
        return mixed + x, mixed[mixed > 0].sum(), x, left > right, self.a.bias, right[:0], self.calls * 1


@pytest.mark.parametrize("model_name", ["awkward", "bert"])
def test_any_assignment_gives_the_graphs_answers(model_name, crew_of_three):
    model, inputs = {
        "awkward": lambda: (Awkward().eval(), [torch.randn(3, 8), torch.randn(3, 8)]),
        "bert": lambda: (tiny_bert(), [torch.randint(100, (2, 9)), torch.ones(2, 9, dtype=torch.long)]),
    }[model_name]()
    signature = Signature.of(model)
    entry = capture(model, signature, [signature.name(inputs, {})], None).entry
    entry = replace(entry, graph=fold_constants(entry.graph))
    inputs, names, operators = [*inputs, *entry.state.values()], ["a", "b", "c"], Operators(entry)
    deployer, pipeline = Deployer(crew_of_three, entry, names), Pipeline(crew_of_three, entry)
    count, draw = len(operators.nodes), random.Random(0)
    links = {(start, end): Link(1, 1e6) for start in range(HOST, 3) for end in range(HOST, 3)}
    problem = Problem(
        names, operators.timed([[1] * count] * 3), operators.values, links, operators.weight_bytes
    )
    for _ in range(12):
        assignment = tuple(draw.choices(range(3), k=count))
        here = replace(problem, source=draw.randint(HOST, 2))
        route = operators.route(here, assignment, [dict.fromkeys(entry.graph.nodes, EAGER)] * 3)
        deployer.keep_only([])
        pipeline.use({"": [deployer.deploy(route)]})
        assert_same(pipeline(inputs, {}), Interpreter(entry.graph)(inputs, {}), 1e-5)
        for device, held in enumerate(deployer.held):
            own = {
                name
                for op, at in zip(problem.operators, assignment, strict=True)
                if at == device
                for name in op.weights
            }
            assert held == own - set(entry.graph.inputs)


@pytest.fixture(scope="module")
def crew_of_three(worker):
    with contextlib.closing(Crew(parse_sites([FIRST, SECOND, f"{SECOND}@{worker}"]), 60)) as crew:
        crew.connect()
        yield crew


def test_a_tensor_larger_than_the_shared_buffer_arrives_whole(crew_of_three):
    state = {
        "large": torch.randn(5_000_001),
        "odd": torch.randn(3, 5).bfloat16().t(),
        "one": torch.tensor(True),
    }
    for device in (0, 2):
        crew_of_three.ask(device, "set_state", state)
        back = crew_of_three.ask(device, "get_state")
        assert all(torch.equal(back[name], value) for name, value in state.items())


@pytest.fixture
def lines():
    ends = [Line(end) for end in socket.socketpair()]
    yield ends
    for end in ends:
        end.close()


def test_the_store_answers_c10d_and_keeps_off_the_line_once_it_is_hung_up(lines):
    stores = [LineStore(line) for line in lines]
    # Through a prefix, each call comes from C++, as NCCL's do.
    first, second = (torch.distributed.PrefixStore("group", store) for store in stores)
    first.set("0:1", b"\0\xff")
    second.wait(["0:1"], timedelta(seconds=1))
    assert second.get("0:1") == b"\0\xff" and second.check(["0:1"]) and not second.check(["exception_dump"])
    stores[0].hang_up()
    first.set("exception_dump", b"0")
    lines[0].send("a header")
    assert first.check(["exception_dump"]) and lines[1].receive() == "a header"


def test_both_ends_learn_that_there_is_no_peer_copy(lines):
    with ThreadPoolExecutor() as pool:
        ends = [pool.submit(GpuBuffer, line, line is lines[0], torch.device("cuda:99")) for line in lines]
    first, second = (end.exception() for end in ends)
    assert isinstance(first, DriverError) and isinstance(second, DriverError) and first.args == second.args


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model that fits on neither core alone."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 256), layers()).eval()
    samples = [(torch.randint(50, (rows,)),) for rows in (8, 3, 20, 5)]
    with spread(model, samples[0], samples=samples[1:], memory="900KB", backends=["eager", "native"]) as fast:
        fast.save(path := tmp_path_factory.mktemp("spread") / "split.intarsia")
    return model, fast, path


def test_a_model_that_fits_nowhere_is_split_within_the_limits(saved):
    _, fast, path = saved
    plan = json.loads(json.dumps(fast.plan.to_dict(), allow_nan=False))
    assert devices_of(fast) == {FIRST, SECOND} and plan["error"] <= 1e-3 and plan["throughput_per_s"] > 0
    assert all(0 < device["needs_bytes"] <= 900_000 for device in plan["spread"]["devices"])
    outcomes = {layout["name"]: layout["outcome"] for layout in plan["spread"]["layouts"]}
    assert "doesn't fit" in outcomes[f"{FIRST} alone"] and "no two devices" in outcomes["replicas"]
    assert command_json("show", path, "--report", path.with_suffix(".html"))["spread"] == plan["spread"]
    assert "Stages of split for throughput" in path.with_suffix(".html").read_text()
    with pytest.raises(intarsia.IntarsiaError, match="closed"):
        fast(torch.tensor([1, 2]))


def test_results_stream_in_order_and_a_bad_request_fails_alone(saved, worker):
    model, _, path = saved
    inputs, taken = [(torch.randint(50, (3 + index % 9,)),) for index in range(150)], []
    with intarsia.load(path, devices=[FIRST, f"{SECOND}@{worker}"]) as fast:
        for index, result in enumerate(fast.map(taken.append(own) or own for own in inputs)):
            assert_same(result, model(*inputs[index]))
            assert len(taken) <= index + 1 + MOST_WAITING
        assert fast.stats == {"optimized_calls": 150, "fallbacks": 0}
        reused = torch.tensor([1, 2, 3])
        futures = [fast.submit(reused), fast.submit(reused.add_(100)), fast.submit(reused.sub_(99))]
        processes = pids(fast)
    assert_same([futures[0].result(), futures[2].result()], [model(reused - 1), model(reused)])
    assert isinstance(futures[1].exception(), IndexError)
    assert all(map(has_ended, processes))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_a_lost_worker_is_a_clear_error_after_the_results_so_far(saved, worker, fault, is_remote):
    model, _, path = saved
    fast = intarsia.load(path, devices=[FIRST, SECOND + f"@{worker}" * is_remote])
    fast._entry_points["forward"]._pipeline.crew.timeout_s = 3
    inputs, results, processes = [(torch.randint(50, (4,)),) for _ in range(200)], [], pids(fast)
    with pytest.raises(intarsia.IntarsiaError, match=f"{SECOND}.* has (died|stalled|failed)"):
        for result in fast.map(inputs):
            results.append(result)
            if len(results) == 20:
                os.kill(processes[1], fault)
    assert_same(results, [model(*own) for own in inputs[: len(results)]])
    with pytest.raises(intarsia.IntarsiaError, match=SECOND):
        fast.submit(*inputs[0])
    if is_remote and fault == signal.SIGSTOP:
        os.kill(processes[1], signal.SIGCONT)
    del fast
    gc.collect()
    assert all(map(has_ended, processes))


def test_a_file_alone_never_sends_inputs_to_another_host(saved, tmp_path):
    model, fast, _ = saved
    text = json.dumps(fast.plan.to_dict()).replace(f'"{SECOND}"', '"cpu@elsewhere.invalid:9"')
    plan, fast.plan = fast.plan, intarsia.runtime.archive.Archive(None, {"plan": json.loads(text)}).plan
    fast.save(tmp_path / "far.intarsia")
    fast.plan = plan
    with pytest.warns(intarsia.FallbackWarning, match="contacted only if `devices` names it"):
        loaded = intarsia.load(tmp_path / "far.intarsia")
    assert_same(list(loaded.map([(x := torch.tensor([1, 2, 3]),)])), [model(x)])


def test_a_stored_split_of_version_1_opens():
    with intarsia.load(
        Path(__file__).parents[1] / "data" / "split_1.intarsia", devices=[FIRST, SECOND]
    ) as fast:
        assert len(fast.plan.spread.held["throughput"].routes[0].stages) > 1
        assert_same(fast(x := torch.ones(2, 16)), layers(2, 16, seed=0)(x))


def test_state_and_writes_to_inputs_follow_the_order_of_the_calls(tmp_path):
    model, (scratch, expected_scratch) = Awkward().eval(), torch.ones(2, 3, 8)
    inputs = [torch.randn(3 if index != 7 else 5, 8) for index in range(20)]
    with spread(model, (inputs[0], scratch.clone()), objective="adaptive", source=SECOND) as fast:
        assert "keeps state" in str(fast.plan)
        with pytest.warns(intarsia.FallbackWarning):
            results = list(fast.map((x, scratch if len(x) == 3 else x.clone()) for x in inputs))
    with torch.no_grad():
        assert_same(results, [model(x, expected_scratch if len(x) == 3 else x.clone()) for x in inputs])
        assert_same(scratch, expected_scratch)
        fast.save(tmp_path / "state.intarsia")
        with intarsia.load(tmp_path / "state.intarsia") as loaded:
            assert_same(loaded(inputs[0], scratch), model(inputs[0], expected_scratch))


def test_callbacks_may_submit_and_a_cancelled_call_never_holds_up_a_wait():
    model = Function(lambda m, x: m.layer(x.mul_(0.5)), layer=mlp())
    with spread(model, (torch.ones(2, 16),), devices=[FIRST]) as fast:
        shared, chained, (process,) = torch.ones(2, 16), [], pids(fast)
        os.kill(process, signal.SIGSTOP)
        fast.submit(torch.ones(2, 16)).add_done_callback(
            lambda _: chained.append(fast.submit(torch.ones(2, 16)))
        )
        fast.submit(shared)
        threading.Timer(0.3, os.kill, (process, signal.SIGCONT)).start()
        assert_same(
            [fast.submit(shared).result(), chained[0].result()],
            [model(torch.ones(2, 16) / own) for own in (2, 1)],
        )
        os.kill(process, signal.SIGSTOP)
        futures = [fast.submit(torch.ones(2, 16)) for _ in range(24)]
        assert futures[-1].cancel()
        os.kill(process, signal.SIGKILL)
        assert not wait(futures, 60).not_done and "died" in str(futures[0].exception())


def test_every_layout_is_raced_and_a_dropped_module_ends_its_workers():
    model, x = layers(), torch.randn(64, 256)
    fast = spread(
        model, (x,), backends={FIRST: ["eager"], SECOND: ["native"]}, objective="adaptive", budget_s=40
    )
    raced = {layout.name: layout.throughput_per_s for layout in fast.plan.spread.layouts}
    assert all(raced[name] > 0 for name in (f"{FIRST} alone", f"{SECOND} alone", "replicas"))
    assert all(piece.backend == "eager" for piece in fast.plan.pieces if piece.device == FIRST)
    assert_same(
        list(fast.map([(x * scale,) for scale in range(1, 60)])), [model(x * scale) for scale in range(1, 60)]
    )
    processes = pids(fast)
    del fast
    gc.collect()
    assert all(map(has_ended, processes))


def test_layouts_that_are_too_inexact_give_way_to_safer_ones(monkeypatch):
    offered = search.ever_safer_offers

    def int8_first(*arguments):
        safer = list(offered(*arguments))
        # Only on the second device, whose layouts aren't the first to be checked.
        exact, other = safer[0]
        return iter(
            [[exact, Offer(dict.fromkeys(other.choices, Choice("native", "int8")), other.ms)], *safer]
        )

    monkeypatch.setattr(search, "ever_safer_offers", int8_first)
    model, x = layers(), torch.randn(64, 256)
    with timed_by(Preferring(f"{SECOND} alone")), spread(model, (x,), objective="adaptive") as fast:
        assert any("dropped" in note and "too inexact" in note for note in fast.plan.notes)
        assert fast.plan.spread.chosen == dict.fromkeys(["throughput", "latency"], f"{SECOND} alone")
        assert_same(fast(x), model(x), 1e-5)
        assert "switches" not in fast.stats and "eager" not in fast.plan.baselines_ms


@pytest.mark.parametrize("devices", [None, [FIRST]], ids=["here", "on a worker"])
def test_nothing_ships_if_even_eager_fails_a_held_out_sample(devices):
    model, (x, held_out) = mlp(), torch.randn(2, 2, 16)
    answer = model(held_out)

    def metric(reference, _):
        return float(torch.allclose(reference, answer, atol=1e-5))

    with pytest.raises(intarsia.IntarsiaError, match=r"not even .* own operators .*on a held-out sample"):
        spread(model, (x,), devices, objective="latency", samples=[(held_out,)], metric=metric)


def batch(*lengths):
    mask = (torch.arange(60) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 100, mask.shape) * mask, mask


@pytest.fixture
def sent(monkeypatch):
    """The tokens in each request to the workers."""
    sizes, submit = [], Pipeline.submit
    monkeypatch.setattr(
        Pipeline, "submit", lambda self, x, *more: sizes.append(x[0].numel()) or submit(self, x, *more)
    )
    return sizes


def test_the_users_model_takes_the_calls_that_wait_if_no_layout_beats_it(sent, tmp_path):
    model = tiny_bert("BertForSequenceClassification", initializer_range=0.3)
    full, padded = batch(60, 60, 60, 60), batch(5, 60, 6, 4)
    with timed_by(Priced(original_ms=1e-6)):
        fast = spread(model, batch(60, 9, 30, 4), devices=["cpu"], tolerance=1e-5)
    with fast:
        assert fast.plan.runs_original and fast.plan.latency_ms == fast.plan.baselines_ms["eager"]
        assert [layout.outcome for layout in fast.plan.spread.layouts] == ["chosen for throughput", "chosen"]
        fast.save(tmp_path / "m")
        sent.clear()
        assert_same([fast(*full), *fast.map([full])], [model(*full)] * 2, 1e-5)
        assert not sent
        assert_same([fast.submit(*full).result(), fast(*padded)], [model(*full), model(*padded)], 1e-5)
        assert sent == [4 * 60, 3 * 7, 60] and fast.stats == {"optimized_calls": 4, "fallbacks": 0}
    with intarsia.load(tmp_path / "m", model=model) as loaded:
        sent.clear()
        assert_same(loaded(*full), model(*full), 1e-5)
        assert sent == [4 * 60]


@pytest.mark.parametrize(
    ("devices", "wishes", "competes"),
    [
        (["cuda:0", "cpu"], {}, True),
        (["cores:" + "+".join(map(str, os.sched_getaffinity(0)))], {}, True),
        ([FIRST, SECOND], {}, False),
        (["cpu@server:29650", "cuda:0"], {}, False),
        (["cuda:0", "cpu"], {"source": "cuda:0"}, False),
        (["cuda:0", "cpu"], {"source": "cpu", "memory": {"cuda:0": 999}}, True),
        (["cpu"], {"memory": 999}, False),
        (["cpu"], {"backends": ["native"]}, False),
    ],
)
def test_the_users_model_competes_only_where_it_keeps_to_the_wishes(devices, wishes, competes):
    team = make_team(devices, "latency", **dict.fromkeys(["backends", "memory", "source"]) | wishes)
    assert team.admits_the_original(torch.device("cpu"), 1000) == competes


def test_a_split_skips_padding(sent, tmp_path):
    model, (ids, mask) = tiny_bert("BertForSequenceClassification", initializer_range=0.3), batch(5, 60, 6, 4)
    with spread(model, batch(60, 9, 30, 4), tolerance=1e-5) as fast:
        fast.save(tmp_path / "m")
        sent.clear()
        assert_same(list(fast.map([(ids, mask)] * 3)), [model(ids, mask)] * 3, 1e-5)
        assert sent == [3 * 7, 60] * 3 and fast.stats == {"optimized_calls": 3, "fallbacks": 0}
        with pytest.raises(IndexError):
            fast(ids.index_put((torch.tensor(1), torch.tensor(50)), torch.tensor(100)), mask)
    with intarsia.load(tmp_path / "m") as loaded:
        sent.clear()
        assert_same(loaded(ids, mask), model(ids, mask), 1e-5)
        assert sent == [3 * 7, 60]


def test_a_split_language_model_generates_from_its_artifact_alone(tmp_path):
    model, prompt = tiny_lm(num_hidden_layers=1), torch.tensor([[1, 17, 40, 8, 93]])
    options = {"max_new_tokens": 9, "min_new_tokens": 9}
    with spread(model, (prompt,), tolerance=1e-5) as fast:
        fast.save(tmp_path / "m")
        assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
        assert "doesn't use the workers" in str(fast.plan)
    with intarsia.load(tmp_path / "m") as loaded:
        assert torch.equal(loaded.generate(prompt, **options), model.generate(prompt, **options))
        assert_same(loaded(prompt).logits, model(prompt).logits, 1e-5)
        assert pids(loaded) and loaded.stats == {"optimized_calls": 10, "fallbacks": 0}


def test_the_monitor_follows_the_load_without_flapping():
    """A simulated queue: the latency plan serves one request in 10 ms, and the other plan two in 14."""
    monitor, free_at, now, seen = Monitor(0.010), [0.0, 0.0], 0.0, []
    for gap_s in [0.03] * 50 + [0.008] * 500 + [0.03] * 50:
        now += gap_s
        lanes, took_s = ([0], 0.010) if monitor.objective == "latency" else ([0, 1], 0.014)
        lane = min(lanes, key=free_at.__getitem__)
        free_at[lane] = max(free_at[lane], now) + took_s
        monitor.observe(now, free_at[lane] - now, took_s)
        seen.append(monitor.objective)
    assert monitor.switches == 2
    assert (set(seen[:50]), set(seen[60:550]), set(seen[570:])) == ({"latency"}, {"throughput"}, {"latency"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["gpu0"]}, "not a device"),
        ({"devices": ["cpu:0"]}, "not a device"),
        ({"devices": ["npu:0"]}, "its host has only cpu"),
        ({"devices": [FIRST, FIRST]}, "named twice"),
        ({"devices": ["cpu@host"]}, "a host and a port"),
        ({"devices": ["cores:4000"]}, "cores that it may use"),
        ({"objective": "througput"}, "Did you mean 'throughput'"),
        ({"memory": "lots"}, "not an amount of memory"),
        ({"source": "cuda:3"}, "not among the devices"),
        ({"devices": [FIRST], "memory": 100}, "doesn't fit"),
    ],
)
def test_bad_wishes_are_refused(options, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        spread(mlp(), (torch.ones(2, 16),), **options)


def test_a_worker_keeps_to_loopback_and_outlives_a_stranger(worker, crew_of_three):
    refused = command("worker", "--host", "0.0.0.0", "--trusted-network")
    assert refused.returncode == 2 and "INTARSIA_WORKER_KEY" in refused.stderr
    with socket.create_connection(Site.parse(f"cpu@{worker}").address) as stranger:
        stranger.sendall(b"GET / HT")
        assert stranger.recv(9) == b""
    assert crew_of_three.ask(2, "busy_ms") > 0
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(intarsia.IntarsiaError, match="Can't reach a worker"):
            spread(mlp(), (torch.ones(2, 16),), devices=[f"cpu@127.0.0.1:{unused.getsockname()[1]}"])


def test_without_devices_the_same_calls_work():
    model, x = Function(lambda m, x: m.layer(x), layer=mlp()), torch.randn(2, 16)
    with intarsia.optimize(model, (x,), backends=["eager"], budget_s=2) as fast:
        assert_same([fast.submit(x).result(), *fast.map([(x,), x])], [model(x)] * 3)
