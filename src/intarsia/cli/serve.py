"""`intarsia serve`."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import IO, Annotated

import typer

from intarsia import processes, progress
from intarsia.cli.options import Backends, Device, Host, Port, check_seconds
from intarsia.cli.output import Json, announce, warn, working
from intarsia.errors import InputError
from intarsia.http.limits import ServeLimits, keys_for
from intarsia.units import parse_bytes


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="Artifacts, or Hugging Face ids or folders, which are optimized once."
        ),
    ],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    device: Device = None,
    tolerance: Annotated[float | None, typer.Option(metavar="X", help="As for `optimize`.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="As for `optimize`.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="As for `optimize`.")] = None,
    backends: Backends = None,
    max_waiting: Annotated[
        int, typer.Option(min=0, metavar="N", help="The requests in one model's queue. More get 429.")
    ] = ServeLimits.max_waiting,
    max_batch: Annotated[
        int, typer.Option(min=1, metavar="N", help="The inputs of one request.")
    ] = ServeLimits.max_batch,
    max_body_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="[default: 8MiB, and 100MiB with a recording]")
    ] = None,
    max_audio_s: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest recording.")
    ] = ServeLimits.max_audio_s,
    as_json: Json = False,
) -> None:
    """Serve models through the APIs of OpenAI, text-embeddings-inference and Cohere.

    If INTARSIA_API_KEYS has keys, with commas between them, clients must send one. Beyond loopback it must.
    """
    check_seconds("--max-audio-s", max_audio_s)
    sizes = {}
    if max_body_bytes is not None:
        if not (size := parse_bytes(max_body_bytes)):
            raise InputError(f"--max-body-bytes is {max_body_bytes!r}, and must be a size such as 8MiB.")
        sizes = {"max_body_bytes": size, "max_upload_bytes": size}
    limits = ServeLimits(max_waiting, max_batch=max_batch, max_audio_s=max_audio_s, **sizes)
    keys, stdout = keys_for(host), sys.stdout
    wishes = {"--tolerance": tolerance, "--max-kl": max_kl, "--budget": budget, "--backends": backends}
    flags = [
        f"{flag}={value}" for flag, value in (wishes | {"--device": device}).items() if value is not None
    ]
    # Requests are tokenized one by one, and the cores are the model's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with working():
        from intarsia.hardware.sites import listen_on
        from intarsia.http.hosting import url_of
        from intarsia.serve import server
        from intarsia.serve.catalog import Catalog
        from intarsia.serve.models import is_artifact, kept_artifact, names_for, open_lane

        names = names_for(models)
        # A port that is taken shows before minutes of work.
        listen_on(host, port).close()
        if all(map(is_artifact, models)) and any(value is not None for value in wishes.values()):
            warn(f"{', '.join(wishes)} have no effect, since artifacts are optimized already.")
        paths = [
            Path(model).expanduser()
            if is_artifact(model)
            else kept_artifact(model, flags, partial(_optimize, model, flags, stdout if as_json else None))
            for model in models
        ]
        lanes = {name: open_lane(name, path, device) for name, path in zip(names, paths, strict=True)}
        for lane in lanes.values():
            progress.say(f"Loaded the {lane.kind} {lane.name}")
        with listen_on(host, port) as listener:
            url = url_of(listener)
            ready = partial(announce, {"url": url, "models": names}, f"Serving at {url}", as_json, stdout)
            server.serve(Catalog(lanes, dict(zip(models, names, strict=True)), limits), keys, listener, ready)


def _optimize(model: str, flags: list[str], json_out: IO[str] | None, path: Path) -> None:
    """In a process of its own, whose memory all comes back. It reports its own failure."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "intarsia",
        "optimize",
        *flags,
        "--json",
        "-o",
        str(path),
        "--",
        model,
    ]
    # The exception ends the child too.
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    signal.signal(signal.SIGTERM, usual)
    if done.returncode and not done.stdout:
        raise InputError(f"Optimizing {model} failed: the process {processes.describe(done.returncode)}.")
    if done.returncode:
        if json_out:
            json_out.write(done.stdout)
        raise typer.Exit(done.returncode)
