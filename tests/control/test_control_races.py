"""Servers, adapters and requests that meet at awkward moments."""

import contextlib
import copy
import json
import os
import pickle
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import eventually, has_ended, in_process
from labs import CONTRACT, Lab, refused

from intarsia import IntarsiaError
from intarsia.control import connect
from intarsia.control.adapters import host
from intarsia.control.adapters.link import Link

HEAT = {"operation": "heat", "input": [0.25, 0.5]}


def test_an_adapter_that_is_ending_takes_no_new_caller(tmp_path, monkeypatch):
    accept, callers = socket.socket.accept, []

    def accept_as_the_last_caller_leaves(listener):
        accepted = accept(listener)
        callers.append(accepted[0])
        if len(callers) == 2:
            first.close()
            eventually(lambda: callers[0].fileno() == -1)
            time.sleep(0.2)
        return accepted

    monkeypatch.setattr(socket.socket, "accept", accept_as_the_last_caller_leaves)
    (serving := threading.Thread(target=host.serve, args=(SimpleNamespace(), tmp_path))).start()
    with (
        socket.socket(socket.AF_UNIX) as first,
        socket.socket(socket.AF_UNIX) as second,
        host.address_in(tmp_path) as address,
    ):
        eventually(lambda: first.connect_ex(address) == 0)
        second.connect(address)
        eventually(lambda: not serving.is_alive())


def test_a_second_server_cant_loosen_the_contract_of_the_first(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    (tmp_path / "loose.json").write_text(
        json.dumps(CONTRACT | {"safety": CONTRACT["safety"] | {"dose": {"budget": 1e9, "window_s": 1}}})
    )
    other = json.loads(lab.config.read_text())
    other["resources"][0]["contract"] = "loose.json"
    (config := tmp_path / "other.json").write_text(json.dumps(other))
    monkeypatch.setattr("intarsia.control.plane.Plane._watch", lambda *_: None)
    with connect(state=lab.state, config=lab.config) as first:
        with pytest.raises(IntarsiaError, match="other settings"):
            connect(state=lab.state, config=config)
        with contextlib.closing(Link(lab.device.parent, None)) as link:
            os.kill(pid := link.call({"call": "fence", "token": 0})["pid"], signal.SIGKILL)
        assert has_ended(pid)
        with (
            connect(state=lab.state, config=config),
            first.reserve("bench") as lease,
            refused("UNAVAILABLE", "Restart this one"),
        ):
            first.call("invoke", lease_id=lease.lease_id, **HEAT)
    assert not lab.history


def test_a_key_is_held_during_the_recovery_before_its_run(tmp_path):
    lab = Lab(tmp_path)
    with (
        connect(state=lab.state, config=lab.config) as client,
        client.reserve("bench") as lease,
        ThreadPoolExecutor() as pool,
    ):
        lab.set("pressure", 6)
        lab.set("slow vent")
        order = {"lease_id": lease.lease_id, "idempotency_key": "k", **HEAT}
        first = pool.submit(client.call, "invoke", **order)
        eventually(lambda: lab.history)
        for wait in (True, False):
            with refused("REQUEST_IN_PROGRESS"):
                client.call("invoke", **order, wait=wait)
        lab.set("slow vent", False)
        assert first.result()["run_id"] == client.call("invoke", **order)["run_id"]
    assert lab.history == ["vent", "heat"]


def test_the_dose_of_an_unknown_run_counts_until_it_is_reconciled(tmp_path):
    lab = Lab(
        tmp_path,
        timing={"timeout_s": 0.5},
        safety=CONTRACT["safety"] | {"dose": {"budget": 25, "window_s": 0.2}},
    )
    with connect(state=lab.state, config=lab.config) as client:
        lab.set("crash")
        with client.reserve("bench") as lease, refused("EXECUTION_STATUS_UNKNOWN"):
            lease.invoke(**HEAT)
        time.sleep(3)
        assert client.describe("bench")["dose_left"] == 24
        in_process("control", "reconcile", "bench", "--state", lab.state)
        eventually(lambda: client.describe("bench")["dose_left"] == 25)


def test_a_lease_is_shared_by_copies_and_cant_be_saved(tmp_path):
    lab = Lab(tmp_path)
    with connect(state=lab.state, config=lab.config) as client, client.reserve("bench") as lease:
        assert copy.deepcopy([lease])[0] is lease
        with pytest.raises(IntarsiaError, match="state_dict"):
            pickle.dumps(lease)
