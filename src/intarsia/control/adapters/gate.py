"""The last check before a device. A lease alone can't exclude, since its holder's messages may come late."""

import json
import math
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from intarsia.control.adapters import AbortedError, Adapter, Job
from intarsia.errors import summarize

Message = dict[str, Any]


class Gate:
    """It lets one job through at a time, and none with a lower token than it has ever seen."""

    def __init__(self, adapter: Adapter, folder: Path, digest: str) -> None:
        self.adapter = adapter
        self._identity = {"contract": json.loads(json.dumps(dict(adapter.describe()))), "digest": digest}
        self._fence = os.open(folder / "fence", os.O_RDWR | os.O_CREAT, 0o666)
        self._token = int(os.read(self._fence, 64) or 0)
        self._job: Job | None = None
        # An earlier process may have been at work until now.
        self._touched_at = time.time()
        self._aborted: deque[str] = deque(maxlen=64)
        self._reading: Message = {"fault": "the device has been busy since its adapter started"}
        self._deciding, self._touching = threading.Lock(), threading.Lock()

    def handle(self, message: Message) -> Message:
        match message["call"]:
            case "describe":
                return self._identity | {"token": self._token}
            case "telemetry":
                # A job's end brings a new reading. Until then the last one stands, and ages.
                if self._job is None:
                    with self._touching:
                        self._read()
                return self._reading
            case "abort":
                with self._deciding:
                    # It may have overtaken its run.
                    self._aborted.append(message["run_id"])
                    if self._job and self._job.run_id == message["run_id"]:
                        self._job._abort.set()
                return {"pid": os.getpid()}
            case "fence":
                with self._deciding:
                    self._raise_fence(message["token"])
                    if self._job and self._job.token < self._token:
                        self._job._abort.set()
                    return {"is_busy": self._job is not None, "pid": os.getpid()}
            case _:
                return self._run(message)

    def why_fenced(self, message: Message) -> str | None:
        if message["token"] < self._token:
            return f"its fencing token is {message['token']}, and the device has seen {self._token}"
        if time.clock_gettime(time.CLOCK_BOOTTIME) > message["start_by"]:
            return "it came after its lease or its telemetry had run out"
        if message["run_id"] in self._aborted:
            return "it was aborted before it started"
        return None

    def _run(self, message: Message) -> Message:
        job = Job(*(message[key] for key in ("operation", "parameters", "input", "run_id", "token")))
        if message["adapter"] != self._identity["digest"]:
            return {"status": "refused", "why": "another server now runs its adapter with other settings"}
        with self._deciding:
            if why := self.why_fenced(message) or (self._job and "the device is at another run"):
                return {"status": "refused", "why": why}
            sync_s = self._raise_fence(job.token)
            self._job = job
        try:
            with self._touching:
                # The disk, or a slow sensor, may have taken a while.
                if why := self.why_fenced(message):
                    return {"status": "refused", "why": why}
                started = time.perf_counter()
                reply = self._perform(message["call"], job)
                device_s, self._touched_at = time.perf_counter() - started, time.time()
                self._read()
                return reply | {"telemetry": self._reading, "device_s": device_s, "sync_s": sync_s}
        finally:
            self._job = None

    def _perform(self, call: str, job: Job) -> Message:
        try:
            output = (self.adapter.recover if call == "recover" else self.adapter.invoke)(job)
            return {"status": "completed", "output": [] if output is None else list(map(_finite, output))}
        except AbortedError:
            return {"status": "aborted"}
        except Exception as error:
            return {"status": "unknown", "why": f"the adapter raised {summarize(error)}"}

    def _read(self) -> None:
        try:
            signals = {
                str(name): {
                    "value": None if _finite(observation.observed_at) is None else _finite(observation.value),
                    "observed_at": _finite(observation.observed_at),
                    "unit": str(observation.unit),
                    "uncertainty": _finite(observation.uncertainty),
                }
                for name, observation in self.adapter.telemetry().items()
            }
            self._reading = {"signals": signals, "touched_at": self._touched_at}
        except Exception as error:
            self._reading = {"fault": f"the adapter raised {summarize(error)}"}

    def _raise_fence(self, token: int) -> float:
        """The seconds that the disk took. The token must outlast this process."""
        if token <= self._token:
            return 0
        os.pwrite(self._fence, b"%020d" % token, 0)
        started = time.perf_counter()
        os.fdatasync(self._fence)
        self._token = token
        return time.perf_counter() - started


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
