"""`intarsia fleet serve`: the gateway and the controller in one process."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from intarsia import progress
from intarsia.errors import InputError
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE
from intarsia.fleet.deployment.manifests import KEY_SECRET
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving import store
from intarsia.fleet.serving.controller import Controller
from intarsia.fleet.serving.gateway import Gateway
from intarsia.fleet.serving.launcher_choice import launcher_for
from intarsia.fleet.serving.replanner import Replanner
from intarsia.hardware.keys import key_in
from intarsia.hardware.sites import listen_on
from intarsia.http.hosting import Hosting, url_of
from intarsia.http.limits import keys_for


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    state: Path
    keeps_replicas: bool


def serve(
    scenario: Scenario, options: Options, ready: Callable[[str], None], warn: Callable[[str], None]
) -> None:
    keys = keys_for(options.host)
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
            state.set("url", url := f"{url_of(listener)}/v1")

            async def run() -> None:
                controller = Controller(scenario, state, launcher, replanner, warn)
                await _run(controller, options, keys, listener, lambda: ready(url))

            asyncio.run(run())


async def _run(
    controller: Controller,
    options: Options,
    keys: Sequence[str],
    listener: socket.socket,
    ready: Callable[[], None],
) -> None:
    gateway = Gateway(controller.settings, keys, controller.routers, controller.meters, controller.metrics)
    hosting, drained = Hosting(gateway, listener), asyncio.Event()
    await hosting.start()
    ready()
    controlling = asyncio.create_task(controller.run(drained))
    try:
        waits = [controlling, asyncio.create_task(hosting.asked_to_stop())]
        for task in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        controller.is_stopping = True
        await hosting.drain()
        drained.set()
        await controlling
        await controller.close()
        await hosting.close()
        if options.keeps_replicas:
            progress.say(
                "The replicas are still running. To stop them, serve again without --keep and interrupt that"
            )
        else:
            progress.say("Waiting for the replicas to end")
            await controller.stop_replicas()
    finally:
        await controller.close()
