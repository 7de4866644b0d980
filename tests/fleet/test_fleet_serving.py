"""`intarsia fleet serve`, as a real process in front of real engine processes."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleets
import httpx
import openai
import pytest
from fleets import model
from helpers import command, command_json, eventually, has_ended, python
from servers import keeping_models

from intarsia.fleet.serving.reports import status_of
from intarsia.fleet.serving.router import Engine, QueueFullError, Router

# The official client calls plain completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
ROOT = Path(__file__).parents[2]
ENGINE = [sys.executable, str(ROOT / "benchmarks" / "light_engine.py"), "{port}", "{instance_type}"]
# An L40S is rated at 5 to 7 of these a second.
ONE, TWO = model(requests_per_s=2), model(requests_per_s=9)


class Served:
    def __init__(self, path):
        self.path, self.folder, self.process = path, path.parent, None

    def start(self, *flags):
        arguments = [
            sys.executable,
            "-m",
            "intarsia",
            "fleet",
            "serve",
            self.path,
            "--port",
            "0",
            "--json",
            *flags,
        ]
        self.process = subprocess.Popen(arguments, stdout=subprocess.PIPE)
        with self.process.stdout:
            self.url = json.loads(self.process.stdout.readline())["url"]
        self.client = openai.OpenAI(base_url=self.url, api_key="secret", max_retries=0)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(120) == 0
        assert not self.status()["replicas"]

    def status(self):
        return status_of(self.path.with_suffix(".db"))

    def ready(self, *types):
        """Waits until these, and no others, are serving."""

        def replicas():
            found = self.status()["replicas"]
            is_settled = all(own["state"] == "ready" and own["healthy"] for own in found)
            return is_settled and sorted(own["instances"][0] for own in found) == sorted(types) and found

        return eventually(replicas)

    def ask(self, **body):
        return httpx.post(
            f"{self.url}/completions", json={"model": "chat", "prompt": "Hi", **body}, timeout=120
        )

    def stream(self, tokens, **more):
        return self.client.completions.create(
            model="chat", prompt="Hi", max_tokens=tokens, stream=True, extra_body=more
        )


def write(folder, models=(ONE,), serve=None, **settings):
    serve = {"command": ENGINE, "check_s": 0.1, **(serve or {})}
    return fleets.write_fleet(
        folder, list(models), serve=serve, **{"available": {"east": {"medium": 9}, "*": 0}} | settings
    )


def engine_facts(replica):
    return httpx.get(f"{replica['url']}/health").json()


def text_of(chunks):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)


def test_the_example_serves_a_real_model_to_the_official_client(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv(*keeping_models().popitem())
    with Served(Path(shutil.copy(ROOT / "examples/fleet/fleet.yaml", tmp_path))).start() as fleet:
        eventually(lambda: httpx.get(fleet.url.replace("/v1", "/health")).is_success, 400)
        done = python(ROOT / "examples/fleet/client.py", fleet.url)
        whole, streamed = done.stdout.splitlines()
        (replica,) = fleet.status()["replicas"]
        assert httpx.get(f"{replica['url']}/v1/models").status_code == 401
        assert "Paris" in whole and whole == streamed, done.stderr
        assert fleet.client.completions.create(model="chat", prompt="One, two,", max_tokens=2).model == "chat"


def test_the_gateway_guards_its_door_and_counts_what_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("INTARSIA_API_KEYS", "other, secret")
    with Served(write(tmp_path, serve={"max_body_bytes": "2kB"})).start() as fleet:
        (replica,) = fleet.ready("medium")
        assert (
            [own.id for own in fleet.client.models.list()]
            == [fleet.client.models.retrieve("chat").id]
            == ["chat"]
        )
        assert (
            fleet.client.completions.create(model="chat", prompt="Hi", max_tokens=2).choices[0].text == "0 1 "
        )
        assert text_of(fleet.stream(3)) == "0 1 2 "
        with pytest.raises(openai.NotFoundError, match="Did you mean 'chat'"):
            fleet.client.completions.create(model="chad", prompt="Hi")
        with httpx.Client(base_url=fleet.url, headers={"Authorization": "Bearer secret"}) as own:
            bodies = [b"{", b"[]", b"x" * 3000, iter([b"x" * 3000])]
            refused = [
                fleet.ask(),
                *(own.post("/completions", content=body) for body in bodies),
                own.get("/nothing"),
            ]
            metrics = own.get(fleet.url.replace("/v1", "/metrics")).text
        assert [response.status_code for response in refused] == [401, 400, 400, 413, 413, 404]
        assert all(response.json()["error"]["message"] for response in refused)
        assert 'intarsia_requests_total{model="chat",outcome="200"} 2.0' in metrics and "chad" not in metrics
        assert 'intarsia_tokens_total{kind="output",model="chat"} 5.0' in metrics
        for key in ("", "secret"):
            direct = httpx.post(
                f"{replica['url']}/v1/completions", headers={"Authorization": f"Bearer {key}".strip()}
            )
            assert direct.status_code == 401
        (stored,) = tmp_path.glob("fleet.db.replicas/*/key")
        assert stored.stat().st_mode & 0o777 == 0o600 and stored.read_text() not in str(fleet.status())
        assert "is using" in command("fleet", "serve", fleet.path, "--port", "0").stderr
    refused = command("fleet", "serve", fleet.path, "--host", "0.0.0.0", INTARSIA_API_KEYS=" ")
    assert "needs an API key" in refused.stderr


def children_of(fleet):
    """Each one's command line, by its number."""
    tasks = Path(f"/proc/{fleet.process.pid}/task").iterdir()
    pids = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    return {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in pids}


def test_the_users_engine_key_is_sent_and_is_in_no_file_or_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key := "for-the-engines-only")
    with Served(write(tmp_path)).start() as fleet:
        (replica,) = fleet.ready("medium")
        assert fleet.ask().is_success
        direct, body = f"{replica['url']}/v1/completions", {"model": "chat"}
        assert httpx.post(direct, json=body).status_code == 401
        assert httpx.post(direct, json=body, headers={"Authorization": f"Bearer {key}"}).is_success
        arguments = children_of(fleet).values()
        # The planner is sent the fleet's settings, which may hold anything.
        assert len(arguments) == 2 and not any(key in line or "ttft_ms" in line for line in arguments)
        assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert not command_json("fleet", "serve", fleet.path, "--dry-run")["drain"]
        monkeypatch.setenv("VLLM_API_KEY", "rotated")
        assert command_json("fleet", "serve", fleet.path, "--dry-run")["drain"] == [replica["id"]]


def test_a_full_queue_gives_429_and_a_client_that_leaves_frees_its_place(tmp_path):
    with (
        Served(write(tmp_path, serve={"max_running": 1, "max_waiting": 1})).start() as fleet,
        ThreadPoolExecutor() as pool,
    ):
        (replica,) = fleet.ready("medium")
        endless = fleet.stream(10**6, pace_ms=20)
        waiting = pool.submit(fleet.ask)
        eventually(lambda: fleet.status()["demand"]["chat"]["waiting"])
        assert (fleet.ask().status_code, fleet.ask().headers["Retry-After"]) == (429, "1")
        endless.close()
        assert waiting.result().status_code == 200
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(
                f"{fleet.url}/completions",
                json={"model": "chat", "pace_ms": 10**6},
                timeout=httpx.Timeout(60, read=1),
            )
        eventually(lambda: engine_facts(replica).get("cancelled") == 2)
        assert (
            httpx.get(f"{fleet.url}/models", headers={"Origin": "http://elsewhere.invalid"}).status_code
            == 403
        )


def test_a_request_is_tried_again_only_before_its_first_byte(tmp_path):
    with Served(write(tmp_path, [TWO])).start() as fleet, ThreadPoolExecutor() as pool:
        replicas = fleet.ready("medium", "medium")
        slow = pool.submit(fleet.ask, max_tokens=3, pace_ms=1000)
        busy = eventually(lambda: [own for own in map(engine_facts, replicas) if own.get("started")])
        os.kill(busy[0]["pid"], signal.SIGKILL)
        assert slow.result().json()["choices"][0]["text"] == "0 1 2 "
        eventually(lambda: "failed" in fleet.status()["last_change"]["reason"])
        fleet.ready("medium", "medium")
        seen = []
        with pytest.raises(openai.APIError, match="middle of its answer"):
            seen.extend(fleet.stream(5, die_after=2, pace_ms=100))
        assert text_of(seen) == "0 1 "


def test_an_engine_that_hangs_is_replaced_and_its_request_answered(tmp_path):
    with Served(write(tmp_path, serve={"unhealthy_s": 3})).start() as fleet:
        (replica,) = fleet.ready("medium")
        stream = fleet.stream(10**6, pace_ms=20)
        os.kill(pid := engine_facts(replica)["pid"], signal.SIGSTOP)
        answer = fleet.ask()
        with pytest.raises(openai.APIError, match="middle of its answer"):
            list(stream)
        assert answer.status_code == 200 and answer.headers["Intarsia-Replica"] != replica["id"]
        assert has_ended(pid)


def test_less_stock_moves_the_traffic_only_once_the_new_replica_is_ready(tmp_path):
    with Served(write(tmp_path)).start() as fleet:
        (old,) = fleet.ready("medium")
        long, pid = fleet.stream(10**6, pace_ms=20), engine_facts(old)["pid"]
        (tmp_path / "hold").touch()
        write(tmp_path, available={"large": 1, "*": 0})
        eventually(
            lambda: [own for own in fleet.status()["replicas"] if own["url"] and own["state"] == "starting"]
        )
        assert {fleet.ask().headers["Intarsia-Replica"] for _ in range(5)} == {old["id"]}
        (tmp_path / "hold").unlink()
        eventually(lambda: [own["state"] for own in fleet.status()["replicas"]] == ["draining", "ready"])
        assert fleet.ask().headers["Intarsia-Replica"] != old["id"]
        assert text_of(next(long) for _ in range(200)).endswith(" 199 ") and "cancelled" not in engine_facts(
            old
        )
        long.close()
        fleet.ready("large")
        assert has_ended(pid) and "the stock or the cap" in command("fleet", "status", fleet.path).stdout


def test_a_launch_without_capacity_spills_to_another_gpu_within_the_cap(tmp_path):
    (tmp_path / "sold-out-medium").touch()
    with Served(
        write(tmp_path, [TWO], available={"medium": 9, "large": 1, "*": 0}, max_usd_per_hour=7)
    ).start() as fleet:
        costs = set()
        eventually(lambda: costs.add(fleet.status()["usd_per_hour"]) or 6.9 in costs)
        fleet.ready("large")
        assert max(costs) <= 7 and "no capacity for medium" in fleet.status()["last_change"]["reason"]


def test_the_plan_follows_the_measured_demand(tmp_path):
    with Served(write(tmp_path, [model(requests_per_s=1)], serve={"replan_s": 2})).start() as fleet:
        fleet.ready("medium")
        deadline = time.monotonic() + 120
        while len(fleet.status()["replicas"]) < 2 and time.monotonic() < deadline:
            assert fleet.ask(prompt="x" * 4000, max_tokens=200).status_code == 200
            time.sleep(0.05)
        assert "the demand is now" in fleet.status()["last_change"]["reason"]
        fleet.ready("medium")


def test_after_a_crash_the_replicas_are_adopted_and_a_stray_is_stopped(tmp_path):
    with Served(write(tmp_path, [TWO])).start() as fleet:
        before = fleet.ready("medium", "medium")
        pids = [engine_facts(own)["pid"] for own in before]
        fleet.process.kill()
        fleet.process.wait()
        assert command_json("fleet", "status", fleet.path)["controller_running"] is False
        assert not command_json("fleet", "serve", fleet.path, "--dry-run")["start"]
        with contextlib.closing(sqlite3.connect(tmp_path / "fleet.db")) as database, database:
            database.execute("UPDATE replicas SET id = 'never-launched' WHERE id = ?", (before[1]["id"],))
        fleet.start()
        assert has_ended(pids[1])
        eventually(lambda: "Starting" in fleet.status()["last_change"]["change"])
        after = fleet.ready("medium", "medium")
        assert engine_facts(after[0])["pid"] == pids[0] and fleet.ask().is_success
        assert len(list(tmp_path.glob("fleet.db.replicas/*/"))) == 2
    assert has_ended(pids[0])


def test_a_restart_replaces_what_was_launched_another_way(tmp_path):
    wrapper = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    with Served(write(tmp_path, serve={"command": [*wrapper, *ENGINE]})).start("--keep") as fleet:
        (old,) = fleet.ready("medium")
        pid = engine_facts(old)["pid"]
        fleet.process.send_signal(signal.SIGTERM)
        assert fleet.process.wait() == 0 and engine_facts(old)["pid"] == pid
        write(tmp_path, [TWO])
        assert command_json("fleet", "serve", fleet.path, "--dry-run")["drain"] == [old["id"]]
        fleet.start()
        assert has_ended(pid)
        assert old["id"] not in {own["id"] for own in fleet.ready("medium", "medium")}


def test_a_planner_that_is_killed_comes_back_with_the_same_fleet(tmp_path):
    with Served(write(tmp_path)).start() as fleet:
        fleet.ready("medium")
        (planner,) = (pid for pid, line in children_of(fleet).items() if "replanner" in line)
        os.kill(planner, signal.SIGKILL)
        write(tmp_path, [model("renamed")], available={"large": 1, "*": 0})
        assert fleet.ready("large")[0]["model"] == "chat"
        assert any("without a restart" in note for note in fleet.status()["notes"])


def test_a_dry_run_only_prints_and_bad_launchers_are_refused(tmp_path):
    name = "a b; touch x"
    path = write(
        tmp_path, [model(name, requests_per_s=1)], serve={"command": "echo {name} --port={port} {vllm_args}"}
    )
    before = set(tmp_path.iterdir())
    (start,) = command_json("fleet", "serve", path, "--dry-run")["start"]
    assert start["launch"].startswith(f"echo '{name}' --port=PORT org/small --served-model-name '{name}'")
    for template, message in [
        ("echo {prot}", "Did you mean 'port'"),
        ("no-such-engine {port}", "can't be found"),
        (None, "how to start"),
        ("echo {port} --api-key hunter2", "holds a key"),
    ]:
        done = command("fleet", "serve", write(tmp_path, serve={"command": template}), "--port", "0")
        assert done.returncode == 2 and message in done.stderr and "hunter2" not in done.stderr
    assert set(tmp_path.iterdir()) == before


def test_a_stored_state_of_version_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "fleet.db")) as database:
        database.executescript((ROOT / "tests/data/fleet_state_1.sql").read_text())
    status = status_of(tmp_path / "fleet.db")
    assert [own["instances"] for own in status["replicas"]] == [("medium",)] and status["last_change"][
        "reason"
    ]


@pytest.mark.parametrize("held", [1, 40])
def test_requests_are_shared_by_rate_whether_engines_are_idle_or_busy(held):
    async def share():
        router, counts = Router(0, print), Counter()
        router.engines += [Engine(str(rate), "", "", rate, 10 * rate, is_healthy=True) for rate in (1, 3)]
        for _ in range(400 // held):
            async with contextlib.AsyncExitStack() as stack:
                counts.update([(await stack.enter_async_context(router.slot(1))).id for _ in range(held)])
                if held == 40:
                    with pytest.raises(QueueFullError):
                        await stack.enter_async_context(router.slot(1))
        for engine in router.engines:
            await engine.session.close()
        return counts

    assert asyncio.run(share())["1"] == pytest.approx(100, abs=2)
