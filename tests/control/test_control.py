"""Leases and runs, on real adapter processes. The device's own history says whether it was touched."""

import contextlib
import fcntl
import json
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import eventually, has_ended, in_process
from hypothesis import given, settings
from hypothesis import strategies as st
from labs import CONTRACT, Lab, refused

from intarsia import IntarsiaError
from intarsia.control import RefusalError, Substrate, connect, machine
from intarsia.control.adapters.link import Link
from intarsia.control.state import audit, leases, lifecycle
from intarsia.control.state.idempotency import Key
from intarsia.control.state.store import Store

HEAT = {"operation": "heat", "input": [0.25, 0.5]}


@pytest.fixture
def opened(tmp_path):
    with contextlib.ExitStack() as stack:

        def open_lab(**changes):
            lab = Lab(tmp_path, **changes)
            return lab, stack.enter_context(connect(state=lab.state, config=lab.config))

        yield open_lab


def reserve(client, **arguments):
    return client.call("reserve_resource", resource_id="bench", **arguments)["lease_id"]


def state_of(client):
    return client.describe("bench")["state"]


def operate(lab, *arguments):
    return in_process("control", *arguments, "--state", lab.state)


def test_a_lease_is_exclusive_until_it_expires(opened):
    lab, client = opened()
    first = client.call("reserve_resource", resource_id="bench")
    with refused("RESOURCE_BUSY") as caught:
        reserve(client)
    assert caught.value.retryable
    client.call("renew_lease", lease_id=first["lease_id"], ttl_s=0.05)
    eventually(lambda: state_of(client) == "READY")
    assert client.call("reserve_resource", resource_id="bench")["fencing_token"] > first["fencing_token"]
    for tool, more in (("invoke", HEAT), ("renew_lease", {}), ("release_resource", {})):
        with refused("LEASE_EXPIRED"):
            client.call(tool, lease_id=first["lease_id"], **more)
    assert state_of(client) == "RESERVED" and not lab.history


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["reserve", "renew", "release", "wait"]), st.integers(1, 4)), max_size=30
    )
)
def test_leases_agree_with_a_plain_model(tmp_path_factory, steps):
    clock, made, holder, expires = [0.0], {}, None, 0
    with contextlib.closing(Store(tmp_path_factory.mktemp("state"))) as store:
        store.now = lambda: clock[0]
        with store.transaction(durable=False):
            lifecycle.register(store, "cpu", machine.find("cpu").contract)
        tokens = [0]
        for step, number in steps:
            who = str(number)
            clock[0] += number * (step == "wait")
            holder = holder if expires > clock[0] else None
            if step == "reserve":
                with refused("RESOURCE_BUSY") if holder else contextlib.nullcontext():
                    lease = leases.reserve(store, leases.Claim("cpu", Key(who, None, None), ttl_s=3))
                    assert lease["fencing_token"] > tokens[-1]
                    tokens.append(lease["fencing_token"])
                    made[who], holder, expires = lease["lease_id"], who, clock[0] + 3
            elif step != "wait" and who in made:
                with contextlib.nullcontext() if holder == who else refused("LEASE_EXPIRED"):
                    getattr(leases, step)(store, who, made[who])
                    holder, expires = (who, clock[0] + 3) if step == "renew" else (None, 0)
                    made = made if holder else {name: own for name, own in made.items() if name != who}
        assert audit.verify(store, 0)["intact"]


def test_the_queue_is_served_in_order_and_cant_be_jumped(opened):
    _, client = opened()
    lease_id, served = reserve(client), []

    def queue(number):
        with client.reserve("bench", wait_s=100):
            served.append(number)

    with ThreadPoolExecutor(4) as threads:
        for number in range(4):
            threads.submit(queue, number)
            eventually(lambda: len(client.describe("bench")["waiting"]) > number)  # noqa: B023
        client.call("release_resource", lease_id=lease_id)
        while "late" not in served:
            with contextlib.suppress(RefusalError), client.reserve("bench"):
                served.append("late")
    assert served == [0, 1, 2, 3, "late"]


def test_renewals_end_at_the_longest_hold(opened):
    _, client = opened(timing={"max_hold_s": 0.3, "max_ttl_s": 100})
    with refused("INADMISSIBLE", "at most 100 s"):
        reserve(client, ttl_s=101)
    with client.reserve("bench", ttl_s=0.2):
        eventually(lambda: state_of(client) == "READY")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"parameters": {"watts": 10.001}}, "INADMISSIBLE"),
        ({"parameters": {"wats": 1}}, "INADMISSIBLE"),
        ({"parameters": {"watts": float("nan")}}, "INVALID_ARGUMENT"),
        ({"parameters": {"watts": "1"}}, "INVALID_ARGUMENT"),
        ({"parameters": {"watts": True}}, "INVALID_ARGUMENT"),
        ({"parameters": {"watts": 10**400}}, "INVALID_ARGUMENT"),
        ({"input": [0.5, -0.1]}, "INADMISSIBLE"),
        ({"input": [0.5]}, "INADMISSIBLE"),
        ({"operation": "vent"}, "INADMISSIBLE"),
        ({"operation": "ignite", "input": []}, "INADMISSIBLE"),
        ({"operation": "ignite", "input": [], "parameters": {"sparks": 1.5}}, "INADMISSIBLE"),
        ({"operation": "ignite", "input": [], "parameters": {"sparks": 1}}, "APPROVAL_REQUIRED"),
        ({"approved": True}, "INVALID_ARGUMENT"),
        ({"lease_id": "' OR 1 --"}, "LEASE_NOT_FOUND"),
    ],
)
def test_a_bad_order_never_reaches_the_device(opened, change, code):
    lab, client = opened()
    # Not even for the recovery that is due.
    lab.set("pressure", 6)
    with refused(code):
        client.call("invoke", **{"lease_id": reserve(client), **HEAT, **change})
    assert not lab.history and state_of(client) == "RESERVED"
    assert operate(lab, "audit")["entries"][-1]["code"] == code


@pytest.mark.parametrize(
    ("name", "value", "code", "why"),
    [
        ("age", 31, "TELEMETRY_STALE", "31 s old"),
        ("age", -60, "TELEMETRY_STALE", "future"),
        ("pressure", None, "TELEMETRY_STALE", "no value for pressure"),
        ("pressure", float("nan"), "TELEMETRY_STALE", "no value for pressure"),
        ("broken sensor", True, "TELEMETRY_STALE", "no signal"),
        ("pressure", -1, "RESOURCE_UNFIT", "must be 0 to 9"),
    ],
)
def test_bad_telemetry_stops_a_run(opened, name, value, code, why):
    lab, client = opened()
    with client.reserve("bench") as lease:
        lab.set(name, value)
        with refused(code, why):
            lease.invoke(**HEAT)
        assert not lab.history
        (lab.device / name).unlink()
        assert lease.invoke(**HEAT)["output"] == [0.5, 1]


def test_a_reading_from_before_the_last_run_is_stale(opened):
    lab, client = opened()
    lease_id = reserve(client)
    assert client.call("invoke", lease_id=lease_id, **HEAT)["checked_after"]
    lab.set("wait")
    started = client.call("invoke", lease_id=lease_id, wait=False, **HEAT)
    lab.set("age", 20)
    lab.set("wait", False)
    eventually(lambda: client.call("get_run", run_id=started["run_id"]).get("checked_after") is False)
    with refused("TELEMETRY_STALE", "since its last run"):
        client.call("invoke", lease_id=lease_id, **HEAT)


def test_recovery_comes_first_and_must_help(opened):
    lab, client = opened()
    with client.reserve("bench") as lease:
        lab.set("pressure", 10)
        assert lease.invoke(**HEAT)["recoveries"] == ["vent"]
        lab.set("pressure", 10)
        lab.set("blocked")
        with refused("RESOURCE_UNFIT"):
            lease.invoke(**HEAT)
    assert lab.history.count("heat") == 1


def test_the_dose_and_the_rest_outlast_leases_and_servers(opened):
    lab, client = opened()
    with client, client.reserve("bench") as lease:
        for _ in range(2):
            lease.invoke(**HEAT, parameters={"watts": 10})
    lab, client = opened(timing={"rest_s": 1000})
    lease_id = reserve(client)
    with refused("DOSE_EXCEEDED", "has 5 left"):
        client.call("invoke", lease_id=lease_id, **HEAT, parameters={"watts": 6})
    with refused("RESOURCE_RESTING"):
        client.call("invoke", lease_id=lease_id, **HEAT, parameters={"watts": 5})
    assert lab.history == ["heat"] * 2


def test_an_approval_is_for_one_run_as_it_was_asked(opened):
    lab, client = opened()
    with client.reserve("bench") as lease:
        with refused("APPROVAL_REQUIRED") as caught:
            lease.invoke("ignite", parameters={"sparks": 1})
        (asked,) = operate(lab, "approve")["approvals"]
        assert asked["approval_id"] == caught.value.details["approval_id"]
        operate(lab, "approve", asked["approval_id"])
        with refused("APPROVAL_REQUIRED"):
            lease.invoke("ignite", parameters={"sparks": 3})
        assert lease.invoke("ignite", parameters={"sparks": 1})["approval_id"] == asked["approval_id"]
        with refused("APPROVAL_REQUIRED"):
            lease.invoke("ignite", parameters={"sparks": 1})
    assert lab.history == ["ignite"]


def test_a_key_makes_a_request_happen_once(opened):
    lab, client = opened()
    lease_id = reserve(client, idempotency_key="a")
    assert reserve(client, idempotency_key="a") == lease_id
    order = {"lease_id": lease_id, "idempotency_key": "b", **HEAT}
    lab.set("wait")
    run_id = client.call("invoke", **order, wait=False)["run_id"]
    with refused("REQUEST_IN_PROGRESS"):
        client.call("invoke", **order)
    with refused("IDEMPOTENCY_CONFLICT"):
        client.call("invoke", **order, parameters={"watts": 2})
    lab.set("wait", False)
    eventually(lambda: client.call("get_run", run_id=run_id)["status"] == "completed")
    client.call("release_resource", lease_id=lease_id)
    assert client.call("invoke", **order)["output"] == [0.5, 1] and lab.history == ["heat"]


def test_a_run_keeps_the_device_after_its_lease_and_can_be_aborted(opened):
    lab, client = opened()
    lab.set("wait")
    run_id = client.call("invoke", lease_id=(lease_id := reserve(client)), **HEAT, wait=False)["run_id"]
    eventually(lambda: lab.history)
    with refused("RESOURCE_BUSY", "another run"):
        client.call("invoke", lease_id=lease_id, **HEAT)
    client.call("release_resource", lease_id=lease_id)
    with refused("RESOURCE_BUSY", "finishing"):
        reserve(client)
    assert client.call("abort_run", run_id=run_id)["status"] == "aborted"
    assert state_of(client) == "READY"


def test_a_time_out_quarantines_until_the_device_is_idle(opened):
    lab, client = opened(timing={"timeout_s": 1})
    lab.set("hang")
    with refused("EXECUTION_STATUS_UNKNOWN") as caught:
        client.call("invoke", lease_id=reserve(client), **HEAT)
    assert not caught.value.retryable
    with refused("RECONCILIATION_FAILED", "still at work"):
        operate(lab, "reconcile", "bench")
    lab.set("hang", False)
    with refused("RESOURCE_QUARANTINED"):
        reserve(client)
    assert operate(lab, "reconcile", "bench")["state"] == "READY"
    assert lab.history == ["heat", "vent"] and client.describe("bench")["dose_left"] == 24


def test_an_adapter_that_raises_quarantines_and_a_wrong_output_fails(opened):
    lab, client = opened()
    with client.reserve("bench") as lease:
        lab.set("output", [1, float("inf")])
        with refused("POSTCONDITION_FAILED"):
            lease.invoke(**HEAT)
        lab.set("crash")
        with refused("EXECUTION_STATUS_UNKNOWN", "cable pulled"):
            lease.invoke(**HEAT)
    lab.set("age", 100)
    with refused("RECONCILIATION_FAILED", "100 s old"):
        operate(lab, "reconcile", "bench")
    assert state_of(client) == "QUARANTINED"


def test_the_device_refuses_an_old_token_even_after_its_adapter_is_killed(opened):
    lab, client = opened()
    for _ in range(2):
        with client.reserve("bench") as lease:
            lease.invoke(**HEAT)
    late = {"call": "invoke", "run_id": "late", "token": 1, "start_by": 1e18, "parameters": {}, **HEAT}
    with contextlib.closing(Link(lab.device.parent, None)) as link:
        os.kill(pid := link.call({"call": "fence", "token": 0})["pid"], signal.SIGKILL)
        assert has_ended(pid)
        eventually(lambda: "signals" in link.telemetry())
        assert "other settings" in link.call(late | {"token": 2, "adapter": "another"})["why"]
        late["adapter"] = link.call({"call": "describe"})["digest"]
        assert "has seen 2" in link.call(late)["why"]
        assert "run out" in link.call(late | {"token": 2, "start_by": 0})["why"]
        assert lab.history == ["heat"] * 2
        assert link.call(late | {"token": 2})["status"] == "completed"


def test_a_killed_server_leaves_its_run_unknown(tmp_path):
    lab = Lab(tmp_path, timing={"timeout_s": 1})
    with (
        lab.served() as (server, told),
        connect(told["url"], token=Path(told["token_file"]).read_text()) as client,
    ):
        lab.set("wait")
        run_id = client.call("invoke", lease_id=reserve(client), **HEAT, wait=False)["run_id"]
        eventually(lambda: lab.history)
        server.kill()
        with refused("UNAVAILABLE"):
            client.discover()
        with lab.served(port=int(told["url"].split(":")[2].removesuffix("/mcp"))):
            eventually(lambda: client.call("get_run", run_id=run_id)["status"] == "unknown")
            assert state_of(client) == "QUARANTINED"
    assert operate(lab, "reconcile", "bench", "--config", lab.config)["state"] == "READY"
    with (lab.device.parent / "adapter.lock").open() as lock:
        # It comes free only when the adapter's process has ended.
        (taking := threading.Thread(target=fcntl.flock, args=(lock, fcntl.LOCK_EX), daemon=True)).start()
        eventually(lambda: not taking.is_alive())


def test_matching_names_each_constraint_and_a_fallback_says_so(opened):
    twins = [{"id": name, "adapter": f"{name}-twin"} for name in ("chemical", "wetware", "solid-state")]
    _, client = opened(more=twins)

    def excluded(**needs):
        return {
            own["resource_id"]: own["constraint"]
            for own in client.call("discover_resources", **needs)["excluded"]
        }

    assert not client.discover(min_evidence="E5") and all(own["simulated"] for own in client.discover())
    assert excluded(max_cost=1) == {"bench": "max_cost", "wetware": "max_cost"}
    assert excluded(modality="stimulus", unattended=True)["wetware"] == "unattended"
    assert [own["resource_id"] for own in client.discover(max_latency_ms=60)] == [
        "bench",
        "wetware",
        "solid-state",
    ]
    with client.reserve("bench"), client.reserve("bench", fallback=["wetware"]) as lease:
        assert lease.resource_id == "wetware" and lease.passed_over[0]["code"] == "RESOURCE_BUSY"
        assert set(excluded(available=True)) == {"bench", "wetware"}


def test_the_twins_wear_and_recover(opened):
    twins = [{"id": n, "adapter": f"{n}-twin", "options": {"speed": 100}} for n in ("chemical", "wetware")]
    lab, client = opened(more=twins)
    with client.reserve("chemical") as lease:
        runs = [lease.invoke("react", [0.2, 0.9, 0.3, 0.1]) for _ in range(30)]
    assert all(torch.tensor(run["output"]).argmax() == 1 for run in runs)
    assert {action for run in runs for action in run["recoveries"]} == {"flush", "recharge"}
    with client.reserve("wetware") as lease:
        with refused("APPROVAL_REQUIRED") as caught:
            lease.invoke("stimulate", [1] * 8)
        operate(lab, "approve", caught.value.details["approval_id"])
        lease.invoke("stimulate", [1] * 8)
    harmed = json.loads((lab.state / "resources/wetware/adapter/wear.json").read_text())[0]["viability"]
    assert harmed < 0.98
    eventually(lambda: client.describe("wetware")["telemetry"]["viability"]["value"] > 0.99)


def test_a_model_trains_through_a_substrate(tmp_path):
    with connect(state=tmp_path) as client, client.reserve("solid-state-twin", ttl_s=30) as lease:
        layer, twin = Substrate(lease, "multiply"), torch.nn.Linear(8, 8, bias=False).requires_grad_(False)
        twin.weight.copy_(layer(torch.eye(8)).T)
        x = torch.rand(2, 3, 8, requires_grad=True)
        assert torch.allclose(layer(x), twin(x), atol=0.05) and layer(x[:0]).shape == (0, 3, 8)
        with pytest.raises(IntarsiaError, match="no gradient"):
            layer(x).sum().backward()
        with pytest.raises(IntarsiaError, match="from -1 to 1"):
            layer(x + 1)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), Substrate(lease, "multiply", surrogate=twin)
        )
        optimizer, x, losses = torch.optim.Adam(model[0].parameters(), 0.05), torch.randn(4, 4), []
        for _ in range(25):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE audit SET entry = replace(entry, 'bench', 'other') WHERE number = 2", "entry 2 was changed"),
        ("DELETE FROM audit WHERE number = 2", "entry 2 is missing"),
        ("DELETE FROM audit WHERE number = 3", "after 2 were removed"),
        ("DELETE FROM audit WHERE number = 3; UPDATE sqlite_sequence SET seq = 2", "no entry has the hash"),
    ],
)
def test_the_audit_log_shows_tampering(opened, damage, problem):
    lab, client = opened()
    client.reserve("bench").release()
    assert (before := operate(lab, "audit"))["intact"]
    with contextlib.closing(sqlite3.connect(lab.state / "control.db")) as database:
        database.executescript(damage)
    assert problem in operate(lab, "audit", "--head", before["head"])["problem"]


def test_a_state_of_version_1_opens_and_a_restart_ends_its_leases(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "control.db")) as database:
        database.executescript((Path(__file__).parents[1] / "data/control_state_1.sql").read_text())
    found = in_process("control", "status", "--state", tmp_path)["resources"]
    assert [own["state"] for own in found] == ["QUARANTINED", "READY", "READY"]
    assert in_process("control", "audit", "--state", tmp_path)["intact"]
    assert in_process("control", "reconcile", "chemical-twin", "--state", tmp_path)["state"] == "READY"


def test_a_contract_cant_pass_a_twin_off_as_hardware(tmp_path):
    (tmp_path / "real.json").write_text(json.dumps(CONTRACT | {"evidence": "E5", "attested_by": "the lab"}))
    lab = Lab(tmp_path, more=[{"id": "real", "adapter": "chemical-twin", "contract": "real.json"}])
    with pytest.raises(IntarsiaError, match="claims evidence E5, but its adapter is E1"):
        connect(state=lab.state, config=lab.config)


def test_setting_the_wall_clock_doesnt_end_a_lease(opened, monkeypatch):
    _, client = opened()
    reserve(client)
    monkeypatch.setattr(time, "time", lambda: 4e9)
    assert state_of(client) == "RESERVED"
