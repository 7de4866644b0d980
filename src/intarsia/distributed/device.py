"""A device's side of the conversation: the caller's commands and the requests, all on one thread."""

import contextlib
import itertools
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from intarsia import backends, files
from intarsia.distributed import survey
from intarsia.distributed.stages import LoadedStage, StageRunner
from intarsia.distributed.switchboard import CALLER, Header, Named, Switchboard, finish_queued_work
from intarsia.distributed.wire import Line
from intarsia.distributed.wiring import Wiring
from intarsia.errors import InputError, summarize
from intarsia.graph.codec import decode_graph
from intarsia.graph.residence import release
from intarsia.graph.scratch import Scratch
from intarsia.hardware import cpu, find_devices, memory
from intarsia.hardware.accelerators import device_key, fp32_products
from intarsia.hardware.sites import Site
from intarsia.runtime.executable import Choice, safe_executable
from intarsia.runtime.guards import index_checker


class DeviceServer:
    def __init__(self, control: Line, site: Site, hello: Header, key: bytes, allows_nccl: bool) -> None:
        logging.disable(logging.WARNING)
        # Listing the GPUs would start their driver.
        is_cpu = site.torch_device == "cpu"
        devices = {device.name: device for device in ([cpu()] if is_cpu else find_devices())}
        if site.torch_device not in devices:
            raise InputError(f"its host has only {', '.join(devices)}")
        self._control, self._device = control, torch.device(site.torch_device)
        if not is_cpu:
            torch.accelerator.set_device_index(self._device)
        self._calls: queue.PriorityQueue[tuple[int, int, Callable[[], None]]] = queue.PriorityQueue()
        self._order = itertools.count()
        index, timeout_s = hello["index"], hello["timeout_s"]
        self._board = Switchboard(index, key, timeout_s, self._device, self._deliver, self._report_broken)
        self._runner = StageRunner(index, self._board.send, self._schedule)
        self._weights: dict[str, torch.Tensor] = {}
        self._compiled: dict[str, LoadedStage] = {}
        self._scratch = Scratch()
        found = devices[site.torch_device]
        is_remote = control.socket.family != socket.AF_UNIX
        facts = {
            "model": found.model,
            "key": found.model if is_cpu else device_key(self._device),
            "memory_bytes": memory.free_bytes(self._device) or found.memory_bytes,
            "machine": files.digest(Path("/proc/sys/kernel/random/boot_id").read_text()),
            "units": sorted(os.sched_getaffinity(0)) if is_cpu else [site.device],
            "backends": backends.names(),
            "local_address": self._board.listen(None),
            "port": self._board.listen(control.socket.getsockname()[0]) if is_remote else None,
            "allows_nccl": allows_nccl,
            "pid": os.getpid(),
        }
        control.send({"ready": facts})

    @torch.no_grad()
    def serve(self) -> NoReturn:
        threading.Thread(target=self._end_with_the_caller, daemon=True).start()
        with fp32_products(self._device):
            while True:
                self._calls.get()[2]()

    def _end_with_the_caller(self) -> None:
        with contextlib.suppress(OSError):
            self._control.receive()
        os._exit(0)

    def _report_broken(self, peer: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._control.send({"broken": peer, "reason": reason})

    def _schedule(self, request: int, call: Callable[[], None]) -> None:
        self._calls.put((request, next(self._order), call))

    def _deliver(self, header: Header, tensors: Named) -> None:
        if header["kind"] == "request":
            self._schedule(header["request"], partial(self._runner.arrive, header, tensors))
        else:
            self._schedule(-1, partial(self._obey, header, tensors))

    def _obey(self, header: Header, tensors: Named) -> None:
        commands: dict[str, Callable[[Header, Named], Any]] = {
            "dial": lambda h, _: self._board.dial(h["peer"], h["address"], h["is_direct"]),
            "echo": lambda h, _: self._board.echo(h["peer"], h["nbytes"], h["repeats"]),
            "busy_ms": lambda *_: time.process_time() * 1e3,
            "offers": lambda h, t: survey.offers(survey.made_up(h, t, self._device)[0], h["backends"]),
            "time": self._time,
            "time_once": lambda h, t: survey.time_once(
                *survey.made_up(h, t, self._device), h["sizes"], Choice(*h["choice"])
            ),
            "store": self._store,
            "load": self._load,
            "keep_only": self._keep_only,
            "set_state": lambda _, given: self._runner.state.update(given),
            "get_state": lambda *_: None,
        }
        try:
            reply = {"result": commands[header["command"]](header, tensors)}
            # The tensors belong to a channel's stream, which reuses their memory as soon as they are dropped.
            finish_queued_work(self._device)
        except Exception as error:
            reply = {"error": summarize(error)}
        state = dict(self._runner.state) if header["command"] == "get_state" else {}
        self._board.send(CALLER, {"kind": "reply", "ticket": header["ticket"], **reply}, state)

    def _time(self, header: Header, tensors: Named) -> Header:
        region, inputs = survey.made_up(header, tensors, self._device)
        choices = [Choice(*choice) for choice in header["choices"]]
        sizes, cuts = header["sizes"], header["cuts"]
        return {
            "choices": survey.time_choices(region, inputs, sizes, choices, header["seconds"]),
            "parts": survey.time_parts(region, inputs, sizes, cuts) if len(cuts) > 2 else [1.0],
        }

    def _store(self, _: Header, tensors: Named) -> None:
        """In scratch files, so that a backend with a packed copy doesn't hold them twice."""
        self._weights |= {key: self._scratch.copy(tensor) for key, tensor in tensors.items()}

    def _load(self, header: Header, _: Named) -> list[Any]:
        """Returns each stage's cover, which differs from the wish where a backend refuses or is unsafe."""
        stages = []
        for spec in header["stages"]:
            wiring = Wiring(**spec.pop("wiring"))
            if (key := files.digest(spec)) not in self._compiled:
                weights = {name: self._weights[stored] for name, stored in spec["weights"].items()}
                balances = {name: self._weights[stored] for name, stored in spec["balances"].items()}
                region = replace(decode_graph(spec["graph"], weights, self._device), balances=balances)
                cover = survey.grant(region, [Choice(*wish) for wish in spec["wishes"]])
                # One bad call must not end the device for all. A stage waits for it anyway.
                check = None if self._device.type == "cpu" else index_checker(region)
                self._compiled[key] = LoadedStage(wiring, region, safe_executable(region, cover), check)
            stages.append(replace(self._compiled[key], wiring=wiring))
        self._runner.routes[header["route"]] = stages
        for weight in self._weights.values():
            release(weight)
        return [stage.run.cover for stage in stages]

    def _keep_only(self, header: Header, _: Named) -> None:
        routes = {key: stages for key, stages in self._runner.routes.items() if key in header["routes"]}
        self._runner.routes = routes
        used = [stage.run for stages in routes.values() for stage in stages]
        self._compiled = {key: stage for key, stage in self._compiled.items() if stage.run in used}
        self._weights = {key: self._weights[key] for key in header["weights"]}
        memory.trim()
