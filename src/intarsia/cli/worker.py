"""`intarsia worker`."""

import contextlib
import signal
import sys
from typing import Annotated

import typer

from intarsia import progress
from intarsia.cli.options import Host
from intarsia.cli.output import Json, announce
from intarsia.errors import require_linux


def worker(
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 29650,
    trusted_network: Annotated[
        bool, typer.Option("--trusted-network", help="Join GPUs through NCCL, whose ports take no key.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Lend this host's devices to `optimize --devices DEVICE@HOST:PORT`, until it is stopped.

    Beyond loopback it needs a key, in INTARSIA_WORKER_KEY or in the file INTARSIA_WORKER_KEY_FILE. Callers
    set the same.
    """
    require_linux("intarsia worker", "it holds cores and shares memory")
    from intarsia.distributed.daemon import serve

    def ready(address: str) -> None:
        announce(
            {"address": address}, f"Listening on {address}. Name a device here as cpu@{address}.", as_json
        )

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with progress.shown(), contextlib.suppress(KeyboardInterrupt):
        serve(host, port, trusted_network, ready)
