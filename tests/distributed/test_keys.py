"""Who is let in: at a worker's sockets, and at the engines that emitted files start."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import typer
import yaml
from fleet.test_fleet_plans import awkward  # noqa: F401
from fleets import model, planned
from hypothesis import given, settings
from hypothesis import strategies as st

import intarsia
from intarsia import cli
from intarsia.distributed.crew import Crew
from intarsia.distributed.wire import PROTOCOL, Line
from intarsia.fleet.deployment import commands
from intarsia.fleet.deployment.targets import emit
from intarsia.hardware.sites import Site, parse_sites

KEY = "a-key-that-both-hosts-know"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Its process and its address. Its key is in a file, as an editor saves it."""
    (path := tmp_path_factory.mktemp("worker") / "key").write_text(f"\ufeff{KEY}\r\n", encoding="utf-8")
    arguments = [sys.executable, "-m", "intarsia", "worker", "--port", "0", "--json"]
    environment = os.environ | {"INTARSIA_WORKER_KEY_FILE": str(path)}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as daemon:
        yield daemon, Site.parse(f"cpu@{json.loads(daemon.stdout.readline())['address']}").address
        daemon.terminate()


def crew_at(address):
    return contextlib.closing(Crew(parse_sites([f"cpu@127.0.0.1:{address[1]}"]), 120))


@contextlib.contextmanager
def recorded(address):
    """An address that leads to this one, and what passes each way."""
    sent, received = bytearray(), bytearray()

    def copy(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                record += data
                target.sendall(data)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(address) as far:
            threading.Thread(target=copy, args=(far, near, received), daemon=True).start()
            copy(near, far, sent)
            far.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname(), sent, received


def answers_to(address, data):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.socket(family) as connected, contextlib.suppress(ConnectionError):
        connected.connect(address)
        connected.sendall(data)
        with contextlib.suppress(OSError):
            connected.shutdown(socket.SHUT_WR)
        while True:
            yield Line(connected).receive()


def framed(*messages):
    bodies = (json.dumps(message).encode() for message in messages)
    return b"".join(b"inta" + len(body).to_bytes(4, "big") + body for body in bodies)


def listening_ports(pid):
    held = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    return {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}


@pytest.mark.parametrize(
    ("key", "message"), [("", "needs a key"), (KEY + "!", "has another key"), ("short", "at least 16")]
)
def test_a_caller_without_the_key_starts_nothing(worker, key, message, monkeypatch):
    monkeypatch.setenv("INTARSIA_WORKER_KEY", key)
    with pytest.raises(intarsia.IntarsiaError, match=message), crew_at(worker[1]):
        pass


JSON = st.recursive(
    st.none() | st.integers(0, 3) | st.text(max_size=3),
    lambda inner: st.dictionaries(st.sampled_from(["protocol", "nonce", "proof", "device"]), inner),
)


@settings(max_examples=30)
@given(st.just({"protocol": PROTOCOL, "nonce": "0"}) | JSON, JSON)
def test_a_stranger_gets_a_challenge_and_a_refusal_at_most(worker, first, second):
    answers = list(answers_to(worker[1], framed(first, second)))
    assert {name for answer in answers for name in answer} <= {"nonce", "has_key", "refused"}
    assert worker[0].poll() is None


def test_every_socket_takes_a_key_that_never_crosses_the_wire(worker, monkeypatch):
    monkeypatch.setenv("INTARSIA_WORKER_KEY", KEY)
    ports_before = listening_ports(os.getpid())
    with contextlib.ExitStack() as stack:
        # More than may wait at once, and all silent.
        for _ in range(150):
            stack.enter_context(socket.create_connection(worker[1]))
        address, sent, received = stack.enter_context(recorded(worker[1]))
        crew = stack.enter_context(crew_at(address))
        facts = crew.facts(0)
        for door in (("127.0.0.1", facts["port"]), facts["local_address"]):
            answers = answers_to(door, framed({"protocol": PROTOCOL, "nonce": "0"}, {"proof": "0" * 64}))
            assert "refused" in list(answers)[-1]
        crew.connect()
        crew.ask(0, "set_state", state := {"x": torch.randn(300_001), "none": torch.ones(0, 2)})
        torch.testing.assert_close(crew.ask(0, "get_state"), state, rtol=0, atol=0)
        assert listening_ports(facts["pid"]) == {facts["port"]}
        assert listening_ports(os.getpid()) - ports_before == {address[1]}
        seen = sent + received + Path(f"/proc/{facts['pid']}/cmdline").read_bytes()
        assert not any(form in seen for form in (KEY.encode(), KEY.encode().hex().encode()))
        assert crew._key.hex().encode() not in seen
    assert "refused" in list(answers_to(worker[1], sent))[-1], "a recording was accepted"


@pytest.mark.parametrize("has_key", [True, False])
def test_a_caller_sends_nothing_to_a_worker_that_lacks_the_key(has_key, monkeypatch):
    from intarsia.distributed import handshake

    monkeypatch.setattr(handshake, "_is_on_this_host", lambda _: False)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ConnectionError, match="may be a stranger"):
        theirs.sendall(framed({"nonce": "0", "has_key": has_key}, {"proof": "0" * 64}))
        handshake.greet(Line(ours), KEY.encode())


def test_no_command_takes_a_secret_as_an_argument():
    def names(command):
        yield from (parameter.name for parameter in command.params)
        for subcommand in getattr(command, "commands", {}).values():
            yield from names(subcommand)

    secret = re.compile(r"(^|_)(keys?|token|secret|password)$")
    assert not list(filter(secret.search, names(typer.main.get_command(cli.app))))


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        (["vllm", "--api-key=k"], True),
        (["env", "HF_TOKEN=k", "vllm"], True),
        (["sh", "-c", 'vllm --api-key "$KEY"'], True),
        (["fetch", "https://me:k@server.invalid/model"], True),
        (["vllm", "--tokenizer", "org/model", "--max-tokens=9"], False),
        (["docker", "run", "-e", "VLLM_API_KEY", "image@sha256:0"], False),
        (["sh", "-c", 'OTHER_API_KEY="$VLLM_API_KEY" exec engine'], False),
    ],
)
def test_a_secret_in_an_engines_command_is_found(command, is_refused):
    from intarsia.hardware.keys import command_holds_secret

    assert command_holds_secret(command) == is_refused


def launches(kind, paths):
    """The command and the variables of each node that the files start."""
    for path in paths:
        if kind == "vllm":
            yield [path], {}
            continue
        for document in yaml.safe_load_all(path.read_text()):
            if kind == "skypilot":
                assert "ports" not in document["resources"] and "service" not in document
                assert document["secrets"] == {"VLLM_API_KEY": None}
                assert re.fullmatch(r"pip install vllm==[\d.]+\n", document["setup"])
                yield ["sh", "-c", document["run"]], {k: v for k, v in document["envs"].items() if v}
            elif document["kind"] == "Service":
                assert "type" not in document["spec"]
            elif document["kind"] == "Deployment":
                (container,) = document["spec"]["template"]["spec"]["containers"]
                (key,) = (variable for variable in container["env"] if variable["name"] == "VLLM_API_KEY")
                assert key["valueFrom"] == {"secretKeyRef": {"name": "vllm", "key": "api-key"}}
                assert container["image"] == f"vllm/vllm-openai:v{commands.VLLM_VERSION}"
                yield container["command"] + container["args"], {}


@pytest.mark.parametrize("kind", ["vllm", "skypilot", "k8s"])
def test_no_emitted_file_starts_an_engine_without_a_key(kind, awkward, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_API_KEY" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    paths = emit(kind, *awkward, tmp_path / "out", pytest.fail)
    assert not any(KEY in path.read_text() for path in paths)
    usual = {"PATH": f"{tmp_path}:{os.defpath}", "MASTER_ADDR": "first", "SKYPILOT_NODE_RANK": "0"}
    nodes = list(launches(kind, paths))
    assert len(nodes) == 4
    for command, variables in nodes:
        unset, empty, started = (
            subprocess.run(command, env=usual | variables | key, cwd=tmp_path, capture_output=True, text=True)
            for key in ({}, {"VLLM_API_KEY": ""}, {"VLLM_API_KEY": KEY})
        )
        assert all(
            done.returncode and not done.stdout and "VLLM_API_KEY" in done.stderr for done in (unset, empty)
        )
        key, *arguments = started.stdout.splitlines()
        assert (key, arguments[0]) == (KEY, "serve") and KEY not in arguments
        if kind != "k8s" and "--headless" not in arguments:
            assert arguments[arguments.index("--host") + 1] == "127.0.0.1"


def test_a_policy_covers_each_pod_and_an_image_with_no_version_is_named(tmp_path):
    planner, plan = planned(tmp_path, [model(requests_per_s=1)], image="registry.invalid:5000/vllm")
    paths = emit("k8s", plan, planner.scenario, tmp_path / "out", (warnings := []).append)
    assert len(warnings) == 1 and "names no version" in warnings[0]
    specs = {item["kind"]: item["spec"] for item in yaml.safe_load_all(paths[0].read_text())}
    pod, policy = specs["Deployment"]["template"]["metadata"]["labels"], specs["NetworkPolicy"]
    assert policy["podSelector"]["matchLabels"].items() <= pod.items()
    assert all(rule["from"] for rule in policy["ingress"])
