"""Fleets' plans: what they promise, what they write, and how they fare in a replay."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fleets
import kubernetes_validate
import numpy as np
import pytest
import yaml
from fleets import model, planned
from helpers import command, command_json

import intarsia
from intarsia.fleet.deployment.targets import emit
from intarsia.fleet.inputs.stock import Stock
from intarsia.fleet.inputs.traces import random_trace
from intarsia.fleet.plan import read_plan
from intarsia.fleet.scenario import read_scenario
from intarsia.fleet.simulator.replay import attainment_on
from intarsia.fleet.simulator.simulation import Simulation, StockChange, traces_of
from intarsia.fleet.transition import Room, next_moves

PRICES = {
    ("small", "east"): 0.8,
    ("medium", "east"): 1.9,
    ("medium", "west"): 2.1,
    ("quad", "east"): 4.6,
    ("large", "west"): 6.9,
}
LARGE = model("big", "org--large.json", requests_per_s=0.5, ttft_ms=8000, tpot_ms=400)


def used(plan):
    return Counter(place for own in plan.replicas for place in own.places * own.count)


def test_a_plan_adds_up_and_beats_its_baselines(tmp_path):
    path = fleets.write_fleet(tmp_path, [model(), LARGE], available={"east": {"medium": 2}, "large": 1})
    printed = command_json("fleet", "plan", path, "-o", tmp_path / "plan.json")
    plan = read_plan(tmp_path / "plan.json")
    assert printed["served"] == {"chat": 8, "big": 0.5}
    assert printed["usd_per_hour"] == pytest.approx(
        sum(PRICES[place] * count for place, count in used(plan).items())
    )
    assert 0.99 * plan.usd_per_hour <= plan.lower_bound_usd_per_hour <= plan.usd_per_hour
    assert used(plan)["medium", "east"] <= 2 and used(plan)["large", "west"] <= 1
    assert all(plan.usd_per_hour <= plan.baselines[name] for name in ("one_gpu_type", "uniform_replicas"))
    for name, layers in (("chat", 32), ("big", 80)):
        own = [replica for replica in plan.replicas if replica.model == name]
        assert sum(replica.count * replica.rate for replica in own) >= plan.demand[name]
        assert all(
            sum(s.layers for s in replica.stages) == layers and replica.runs_on_stock_vllm for replica in own
        )


def test_a_stored_plan_of_version_1_opens(tmp_path):
    stored = read_plan(Path(__file__).parents[1] / "data" / "fleet_plan_1.json")
    planner, _ = planned(tmp_path, [model(), LARGE])
    assert stored.replicas and all(planner.rerated(replica).rate > 0 for replica in stored.replicas)


def test_short_stock_serves_what_it_can_and_says_what_is_missing(tmp_path):
    path = fleets.write_fleet(tmp_path, [model(requests_per_s=50), LARGE], available={"medium": 2, "*": 0})
    done = command("fleet", "plan", path, "--json")
    plan = json.loads(done.stdout)
    assert done.returncode == 1 and "chat is short of" in done.stderr and "It needs" in done.stderr
    assert sum(own["count"] for own in plan["replicas"]) == 2
    assert plan["served"] == {"chat": pytest.approx(2 * plan["replicas"][0]["rate"]), "big": 0}
    assert "no layout meets 1 ms" in planned(tmp_path, [model(ttft_ms=1)])[1].notes[0]
    assert planned(tmp_path, max_usd_per_hour=2)[1].usd_per_hour <= 2


def test_a_running_replica_is_kept_unless_the_change_pays_for_its_start(tmp_path):
    _, western = planned(tmp_path, available={"west": {"medium": 9}, "*": 0})
    for minutes, region in ((30, "west"), (1, "east")):
        _, plan = planned(
            tmp_path, current=western.replicas, startup_minutes=minutes, available={"medium": 9, "*": 0}
        )
        assert set(used(plan)) == {("medium", region)}
        assert bool(plan.startup_usd_per_hour) == (region == "east")
        assert plan.lower_bound_usd_per_hour <= western.usd_per_hour * 1.9 / 2.1 + 1e-6


def test_all_layouts_cost_no_more_and_are_labelled(tmp_path):
    tight = [model(requests_per_s=60, input_tokens=3000, output_tokens=300, tpot_ms=12)]
    (_, stock), (planner, plan) = (planned(tmp_path, tight, own) for own in (False, True))
    assert plan.usd_per_hour <= min(stock.usd_per_hour, plan.baselines["per_phase_uniform_replicas"]) * 1.005
    assert {own.phase for own in plan.replicas} >= {"prefill", "decode"}
    assert all(
        own.runs_on_stock_vllm == (own.phase == "both") for own in plan.replicas if len(own.instances) == 1
    )
    assert (
        attainment_on(planner, planner.scenario.demands[0], plan.replicas, random_trace(60, 3000, 300, 60, 0))
        > 0.95
    )


@pytest.mark.parametrize(
    "wish",
    [
        model(),
        model(input_tokens=4000, output_tokens=20, ttft_ms=1500),
        model(input_tokens=100, output_tokens=800, tpot_ms=40),
        LARGE,
    ],
)
def test_a_replica_carries_its_rate_and_not_three_times_as_much(wish, tmp_path):
    planner, plan = planned(tmp_path, [wish])
    one, lengths = (
        plan.replicas[0].model_copy(update={"count": 1}),
        (wish["input_tokens"], wish["output_tokens"]),
    )
    at_rate, overloaded = (
        attainment_on(
            planner, planner.scenario.demands[0], [one], random_trace(rate, *lengths, 3000 / rate, 0)
        )
        for rate in (one.rate, 3 * one.rate)
    )
    assert at_rate >= 0.95 > overloaded


def write_bursty_trace(path):
    random = np.random.default_rng(0)
    times = np.sort(np.concatenate([random.uniform(0, 600, 1500), random.uniform(300, 330, 900)]))
    rows = (
        f"{time:.2f},{int(random.lognormal(6.3, 0.7))},{int(random.lognormal(4.5, 0.7))}" for time in times
    )
    path.write_text("time_s,input_tokens,output_tokens\n" + "\n".join(rows))


def test_a_bursty_trace_gets_headroom(tmp_path):
    write_bursty_trace(tmp_path / "trace.csv")
    plan = command_json(
        "fleet", "plan", fleets.write_fleet(tmp_path, [model(trace="trace.csv")]), "-o", tmp_path / "p.json"
    )
    replay = command_json("fleet", "simulate", tmp_path / "p.json")
    assert plan["served"]["chat"] == pytest.approx(4, rel=0.01) and plan["headroom"]["chat"] > 3
    assert replay["figures"] == "simulated" and replay["requests"] == 2400 and replay["attainment"] >= 0.95
    assert replay["usd_per_hour"] == pytest.approx(plan["usd_per_hour"])


def test_a_trace_that_the_stock_carries_is_served_whatever_else_is_short(tmp_path):
    write_bursty_trace(tmp_path / "trace.csv")
    _, free = planned(tmp_path, [model(trace="trace.csv")], available={"small": 999, "*": 0})
    models = [model(trace="trace.csv"), model("hopeless", ttft_ms=1)]
    for stock in (used(free).total(), 999):
        _, plan = planned(tmp_path, models, available={"small": stock, "*": 0})
        assert list(plan.missing) == ["hopeless"] and plan.usd_per_hour <= free.usd_per_hour


def test_planning_again_recovers_from_lost_stock(tmp_path):
    planner, plan = planned(tmp_path, startup_minutes=1)
    changes = [StockChange(120, Stock({(name, ""): 0 for name, _ in used(plan)}))]
    traces = traces_of(planner.scenario, 900, {})
    fixed, adapted = (Simulation(planner, plan, traces).run(changes, every) for every in (None, 300))
    assert fixed["attainment"] == pytest.approx(120 / 900, abs=0.03) and fixed["usd"] == pytest.approx(
        plan.usd_per_hour / 30
    )
    assert adapted["attainment"] > 0.6 and adapted["models"]["chat"]["unserved"] == 0
    assert {"lost", "started"} <= {event["event"] for event in adapted["events"]}


def test_new_replicas_start_before_old_ones_drain_unless_the_cap_forbids(tmp_path):
    old, new = (
        planned(tmp_path, available={name: 9, "*": 0})[1].replicas[0].model_copy(update={"count": 1})
        for name in ("medium", "large")
    )

    def moves(plan, states, rate=1, cap=None):
        rented = [
            SimpleNamespace(replica=r, state=s, is_outdated=False)
            for r, s in zip((old, new), states, strict=False)
        ]
        found = next_moves([plan], {"chat": rate}, rented, Room(Stock(), cap))
        return found.start, [own.replica for own in found.drain]

    assert moves(new, ["ready"]) == ([new], [])
    assert moves(new, ["ready", "starting"]) == moves(new, ["ailing", "starting"]) == ([], [])
    assert moves(new, ["ready", "ready"]) == ([], [old])
    assert moves(new, ["ready"], rate=2 * old.rate, cap=7) == ([], [old])
    # Neither for a change that the demand doesn't need, nor for one that could never fit.
    assert moves(new, ["ready"], cap=7) == moves(new, ["ready"], rate=2 * old.rate, cap=5) == ([], [])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A pipeline over unlike nodes, and a name that a shell or Kubernetes would act on."""
    models = [model("Chat $(touch x) 'é'", requests_per_s=1), LARGE | {"requests_per_s": 0.2}]
    planner, plan = planned(
        tmp_path_factory.mktemp("fleet"),
        models,
        available={"large": 1, "west": {"medium": 2}, "small": 2, "*": 0},
    )
    assert not plan.missing and any(len(set(own.instances)) == 2 for own in plan.replicas)
    return plan, planner.scenario


def test_the_scripts_give_vllm_the_plan_and_keep_text_as_text(awkward, tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_PP_LAYER_PARTITION" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "MASTER_ADDR": "first", "VLLM_API_KEY": "key"}
    calls = [
        subprocess.check_output([path], env=environment, cwd=tmp_path, encoding="utf-8").splitlines()
        for path in emit("vllm", *awkward, tmp_path / "out", pytest.fail)
    ]
    assert calls[0][:5] == ["", "serve", "org/small", "--served-model-name", "Chat $(touch x) 'é'"]
    spread = [call for call in calls if "--nnodes" in call]
    assert [call[call.index("--node-rank") + 1] for call in spread] == ["0", "1", "2"]
    assert ["--headless" in call for call in spread] == [False, True, True]
    (partition,) = {call[0] for call in spread}
    assert sum(layers := list(map(int, partition.split(",")))) == 80 and len(set(layers)) > 1
    assert not (tmp_path / "x").exists()


def test_the_manifests_fit_their_schemas_and_replace_an_earlier_plans(awkward, tmp_path):
    plan, scenario = awkward
    (tmp_path / "mine.yaml").write_text("# mine")
    objects = [
        own
        for path in emit("k8s", plan, scenario, tmp_path, pytest.fail)
        for own in yaml.safe_load_all(path.read_text())
    ]
    for own in objects:
        kubernetes_validate.validate(own, kubernetes_validate.utils.latest_version(), strict=True)
    nodes = Counter()
    for spec in (own["spec"] for own in objects if own["kind"] == "Deployment"):
        nodes[spec["template"]["spec"]["nodeSelector"]["node.kubernetes.io/instance-type"]] += spec[
            "replicas"
        ]
    assert nodes == Counter(name for own in plan.replicas for name in own.instances * own.count)
    assert "$$(touch x)" in json.dumps(objects)
    emit("k8s", plan.model_copy(update={"replicas": plan.replicas[:1]}), scenario, tmp_path, pytest.fail)
    assert sorted(path.name[:4] for path in tmp_path.iterdir()) == ["chat", "mine", "serv"]


def test_weights_in_another_format_must_be_named_before_anything_is_written(tmp_path):
    planner, plan = planned(tmp_path, [model(dtype="int4")])
    with pytest.raises(intarsia.IntarsiaError, match="planned in int4"):
        emit("vllm", plan, planner.scenario, tmp_path / "out", pytest.fail)


def test_each_skypilot_task_has_one_shape_of_node_and_a_script_that_parses(awkward, tmp_path):
    tasks = [yaml.safe_load(path.read_text()) for path in emit("skypilot", *awkward, tmp_path, pytest.fail)]
    assert sorted(task["resources"]["accelerators"] for task in tasks)[:2] == ["H100:1", "L40S:1"]
    assert all(subprocess.run(["sh", "-n", "-c", task["run"]], check=False).returncode == 0 for task in tasks)


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ([model(tpot=1)], {}, "Did you mean 'tpot_ms'"),
        ([model(), model()], {}, "two models"),
        ([model(requests_per_s=None)], {}, "or else a trace"),
        ([model(ttft_ms=-1)], {}, r"models\[0\].ttft_ms should be greater than 0"),
        ([model(input_tokens=40_000)], {}, "the model takes 32768"),
        ([model("--help")], {}, "name"),
        (None, {"available": {"medum": 1}}, "Did you mean 'medium'"),
        (None, {"available": {"medium": -1}}, "whole number"),
        (None, {"prices": "none.csv"}, "none.csv"),
    ],
)
def test_a_bad_fleet_file_is_refused(models, settings, message, tmp_path):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        read_scenario(fleets.write_fleet(tmp_path, models, **settings))
