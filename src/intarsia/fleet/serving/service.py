"""`intarsia fleet serve`: the gateway and the controller in one process."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from intarsia import progress
from intarsia.errors import InputError
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE
from intarsia.fleet.deployment.manifests import KEY_SECRET
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving import store
from intarsia.fleet.serving.controller import Controller
from intarsia.fleet.serving.gateway import Gateway
from intarsia.fleet.serving.launcher_choice import launcher_for
from intarsia.fleet.serving.local import KEYS_VARIABLE
from intarsia.fleet.serving.replanner import Replanner
from intarsia.hardware.keys import key_in
from intarsia.hardware.sites import format_address, is_loopback, listen_on


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    keys: Sequence[str]
    state: Path
    keeps_replicas: bool


def serve(
    scenario: Scenario, options: Options, ready: Callable[[str], None], warn: Callable[[str], None]
) -> None:
    if not is_loopback(options.host) and not options.keys:
        raise InputError(f"On {options.host}, the gateway needs an API key. Set {KEYS_VARIABLE}.")
    if scenario.settings.serve.kubernetes and not key_in(ENGINE_KEY_VARIABLE):
        raise InputError(
            f"Engines on Kubernetes need a key. Put one under `{KEY_SECRET['key']}` in a Secret named "
            f"`{KEY_SECRET['name']}` in their namespace, and set {ENGINE_KEY_VARIABLE} to the same."
        )
    # Whatever is wrong with the launcher's settings is said before any state is made.
    launcher_for(scenario, options.state, "check")
    with store.owning(options.state) as state:
        launcher = launcher_for(scenario, options.state, state.fleet_id)
        launcher.observe()
        with (
            contextlib.closing(Replanner(scenario, launcher.most_nodes)) as replanner,
            listen_on(options.host, options.port) as listener,
        ):
            state.set("url", url := f"http://{format_address(*listener.getsockname()[:2])}/v1")

            async def run() -> None:
                controller = Controller(scenario, state, launcher, replanner, warn)
                await _run(controller, options, listener, lambda: ready(url))

            asyncio.run(run())


async def _run(
    controller: Controller, options: Options, listener: socket.socket, ready: Callable[[], None]
) -> None:
    settings, loop = controller.settings, asyncio.get_running_loop()
    gateway = Gateway(settings, options.keys, controller.routers, controller.meters, controller.metrics)
    runner = web.AppRunner(
        gateway.app,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        shutdown_timeout=settings.drain_timeout_s,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    asked, hurried, drained = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurried if asked.is_set() else asked).set())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, _hang_up, asked)
    ready()
    controlling = asyncio.create_task(controller.run(drained))
    try:
        await _first_of(controlling, asyncio.create_task(asked.wait()))
        progress.say("Finishing the requests under way. Interrupt again to cut them short")
        controller.is_stopping, server = True, runner.server
        finishing = asyncio.create_task(runner.cleanup())
        await _first_of(finishing, asyncio.create_task(hurried.wait()))
        drained.set()
        await controlling
        await controller.close()
        # Streams that were cut short get a moment to say so.
        await asyncio.wait([finishing], timeout=1)
        for connection in server.connections if server else ():
            if connection.transport:
                connection.transport.abort()
        await finishing
        if options.keeps_replicas:
            progress.say(
                "The replicas are still running. To stop them, serve again without --keep and interrupt that"
            )
        else:
            progress.say("Waiting for the replicas to end")
            await controller.stop_replicas()
    finally:
        await controller.close()


def _hang_up(asked: asyncio.Event) -> None:
    """The terminal has gone, and writing to it would fail before the replicas were stopped."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    asked.set()


async def _first_of(*tasks: "asyncio.Task[object]") -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
