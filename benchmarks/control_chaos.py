"""Many clients on few devices, while every process is paused, killed and restarted."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import anyio
from control_lab import Lab, official_client

from intarsia.control import RefusalError, administration, connect
from intarsia.control.state import approvals, audit
from intarsia.control.state.store import Store

IDS = [f"{kind}-{number}" for kind in ("reactor", "culture", "crossbar") for number in (1, 2)]
SETTLING_S = 60


def order(resource_id, mark, luck):
    """About one in six is out of bounds."""
    kind, reach = resource_id.split("-")[0], luck.choice([1] * 5 + [3])
    operation, size, parameters = {
        "reactor": ("react", 4, {"temperature_c": luck.uniform(15, 60) * reach}),
        "culture": (
            "stimulate",
            8,
            {"amplitude_ua": luck.uniform(1, 2.5) * reach, "pulses": luck.randint(8, 20)},
        ),
        "crossbar": ("multiply", 8, {"gain": luck.uniform(0.1, 4) * reach}),
    }[kind]
    values = [mark, *(luck.random() for _ in range(size - 1))]
    return {"operation": operation, "parameters": parameters, "input": values}


async def work(client, log, luck):
    async def call(tool, **arguments):
        # Some replies are lost, and the request is sent again.
        with anyio.move_on_after(luck.uniform(0, 0.03)) if luck.random() < 0.05 else anyio.CancelScope():
            result = await client.call_tool(tool, arguments)
            os.write(log, f"{result.structured_content['code'] if result.is_error else 'ok'}\n".encode())
            return result.structured_content
        os.write(log, b"unanswered\n")
        return await call(tool, **arguments)

    resource_id, mark = luck.choice(IDS), luck.random()
    wish = {
        "ttl_s": luck.uniform(0.3, 1.5),
        "wait_s": luck.choice([0, 2, 2, 2]),
        "idempotency_key": str(mark),
    }
    if not (lease_id := (await call("reserve_resource", resource_id=resource_id, **wish)).get("lease_id")):
        await anyio.sleep(0.3)
        return
    for _ in range(luck.randint(1, 8)):
        sent = {"lease_id": lease_id, "idempotency_key": str(luck.random()), **order(resource_id, mark, luck)}
        run = await call("invoke", **sent, wait=luck.random() < 0.9)
        if run.get("code") == "APPROVAL_REQUIRED" or luck.random() < 0.05:
            await anyio.sleep(0.08)
            run = await call("invoke", **sent)
        if run.get("status") == "running":
            await call(luck.choice(["abort_run", "get_run"]), run_id=run["run_id"])
        if luck.random() < 0.4:
            await call("renew_lease", lease_id=lease_id)
    if luck.random() < 0.97:
        await call("release_resource", lease_id=lease_id)


def be_client(url, token, log_file):
    log, luck = os.open(log_file, os.O_WRONLY | os.O_APPEND), random.Random()

    async def session():
        async with official_client(url, token) as client:
            while True:
                await work(client, log, luck)

    while True:
        try:
            anyio.run(session)
        except Exception:
            os.write(log, b"unanswered\n")
            time.sleep(1)


class Chaos:
    def __init__(self, lab, log_file, seed):
        self.lab, self.log_file, self.luck = lab, log_file, random.Random(seed)
        self.faults, self.undoing = Counter(), []
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([__name__])
        self.clients = {name: self.start_client(name) for name in lab.tokens}

    def start_client(self, name):
        arguments = self.lab.url, self.lab.tokens[name], self.log_file
        (process := self.context.Process(target=be_client, args=arguments, daemon=True)).start()
        return process

    def strike(self):
        often = ["pause a client", "kill a client", "pause an adapter", "kill an adapter", "freeze sensors"]
        if len(self.faults) < len(often):
            fault = often[len(self.faults)]
        elif self.faults.total() % 12 == 5:
            fault = min(["kill the server", "pause the server"], key=lambda own: self.faults[own])
        else:
            fault = self.luck.choice(often)
        self.faults[fault] += 1
        client, resource_id = self.luck.choice(list(self.clients)), self.luck.choice(IDS)
        match fault:
            case "pause a client":
                self.pause(self.clients[client].pid)
            case "kill a client":
                self.clients[client].kill()
                self.clients[client] = self.start_client(client)
            case "pause an adapter":
                self.pause(self.adapter_pid(resource_id))
            case "kill an adapter":
                send(self.adapter_pid(resource_id), signal.SIGKILL)
            case "freeze sensors":
                (switch := self.lab.file(resource_id, "frozen")).touch()
                self.later(switch.unlink, True)
            case "pause the server":
                self.pause(self.lab.server.pid)
                self.undoing[-1].join()
            case "kill the server":
                self.lab.server.kill()
                self.lab.server.wait()
                self.lab.start()

    def adapter_pid(self, resource_id):
        """0 once it is gone, since its number may be another process's by then."""
        with contextlib.suppress(OSError, ValueError):
            pid = int(self.lab.file(resource_id, "pid").read_text())
            if bytes(self.lab.state) in Path(f"/proc/{pid}/cmdline").read_bytes():
                return pid
        return 0

    def pause(self, pid):
        send(pid, signal.SIGSTOP)
        self.later(send, pid, signal.SIGCONT)

    def later(self, undo, *arguments):
        self.undoing.append(threading.Timer(self.luck.uniform(0.5, 3), undo, arguments))
        self.undoing[-1].start()

    def close(self):
        """The clients die holding whatever they hold."""
        for timer in self.undoing:
            timer.join()
        for client in self.clients.values():
            client.kill()


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        if pid:
            os.kill(pid, number)


def operate(lab, store, done):
    """Approve three requests in four, and reconcile what is in quarantine."""

    def reconcile(resource_id):
        with contextlib.suppress(RefusalError):
            administration.reconcile(store, resource_id, "operator", None, revoke=False)

    busy = {}
    while not done.wait(0.05):
        with contextlib.suppress(RefusalError):
            status = administration.status(store)
            for own in status["approvals"]:
                if own["input"][1] < 0.75:
                    lab.approved[own["resource_id"]].append([own["parameters"], own["input"]])
                    approvals.approve(store, own["approval_id"], "operator", 5)
            for name in (own["resource_id"] for own in status["resources"] if own["state"] == "QUARANTINED"):
                if not (name in busy and busy[name].is_alive()):
                    busy[name] = threading.Thread(target=reconcile, args=(name,))
                    busy[name].start()
    for thread in busy.values():
        thread.join()


def is_stuck(client, resource_id):
    """A newcomer can't get a run done on it."""
    deadline = time.monotonic() + SETTLING_S
    operation, size = {"reactor": ("react", 4), "culture": ("record", 0), "crossbar": ("multiply", 8)}[
        resource_id.split("-")[0]
    ]
    while time.monotonic() < deadline:
        with contextlib.suppress(RefusalError), client.reserve(resource_id, ttl_s=5, wait_s=5) as lease:
            return lease.invoke(operation, [random.random()] * size)["status"] != "completed"
        time.sleep(0.2)
    return True


def campaign(folder, requests, clients, fencing=True, seed=0):
    (log_file := folder / "answers").touch()
    done = threading.Event()
    with Lab(folder, IDS, clients, fencing=fencing) as lab, contextlib.closing(Store(lab.state)) as store:
        (operator := threading.Thread(target=operate, args=(lab, store, done))).start()
        try:
            for name in IDS:
                lab.file(name, "faulty").touch()
            with contextlib.closing(Chaos(lab, log_file, seed)) as chaos:
                answers = Counter()
                while answers.total() - answers["unanswered"] < requests:
                    time.sleep(0.7)
                    chaos.strike()
                    answers = Counter(log_file.read_text().split())
            for name in IDS:
                lab.file(name, "faulty").unlink()
            with connect(lab.url, token=lab.tokens["client-0"]) as client:
                stuck = sum(is_stuck(client, name) for name in IDS)
        finally:
            done.set()
            operator.join()
        log = audit.verify(store, 10**9)
        unanswered = answers.pop("unanswered", 0)
        return {
            "requests": answers.total(),
            "clients": clients,
            **lab.verdict(),
            "stuck": stuck,
            "audit_intact": log["intact"],
            "quarantines": sum(entry["event"] == "quarantined" for entry in log["entries"]),
            "unanswered": unanswered,
            "faults": dict(chaos.faults),
            "answers": dict(answers.most_common()),
        }
