"""The `intarsia` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc
import io
import itertools
import json
import sys
from collections.abc import Callable

import typer

from intarsia.cli import (
    chat,
    check,
    compare,
    control,
    devices,
    evolve,
    export,
    finetune,
    fleet,
    fleet_serving,
    optimize,
    pim,
    pipeline,
    predictor,
    ptx,
    rollout,
    run,
    serve,
    show,
    worker,
)
from intarsia.cli.output import fail
from intarsia.errors import IntarsiaError, refuse_windows

app = typer.Typer(
    help="Fit PyTorch models to this machine: measure every runtime, check the answers, save one file.",
    callback=refuse_windows,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    optimize.optimize,
    run.run,
    chat.chat,
    serve.serve,
    show.show,
    export.export,
    compare.compare,
    check.check,
    evolve.evolve,
    finetune.finetune,
    rollout.rollout,
    control.lease,
    devices.devices,
    worker.worker,
    predictor.predictor,
    ptx.ptx,
):
    app.command()(command)


def _add_group(name: str, summary: str, *commands: Callable[..., None]) -> None:
    group = typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None)
    for subcommand in commands:
        group.command()(subcommand)
    app.add_typer(group, name=name)


_add_group(
    "fleet",
    "Plan and serve fleets of GPUs for LLMs.",
    fleet.plan,
    fleet.estimate,
    fleet.simulate,
    fleet_serving.serve,
    fleet_serving.status,
)
_add_group(
    "pipeline",
    "Tune a pipeline over several devices, and train with it.",
    pipeline.profile,
    pipeline.plan,
    pipeline.train,
)
_add_group(
    "control",
    "Share scarce, stateful devices with people and AI agents.",
    control.serve,
    control.status,
    control.validate,
    control.approve,
    control.reconcile,
    control.audit,
)
_add_group("pim", "Compile for processing-in-memory, and simulate it.", pim.compile, pim.llm)


def main() -> None:
    # Importing torch and tracing a model make millions of objects that live on. Scanning them takes seconds.
    gc.set_threshold(200_000)
    # Triton prints pages about leaks unless its objects are collected.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' text is echoed, and the terminal may lack some of its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = "--json" in itertools.takewhile(lambda word: word != "--", sys.argv[1:])
    try:
        app(prog_name="intarsia")
    except IntarsiaError as error:
        fail(error, as_json)
    except SystemExit as ending:
        # Typer explains a bad flag on stderr, and exits while it is handling that error.
        if as_json and (describe := getattr(ending.__context__, "format_message", None)):
            print(json.dumps({"error": describe()}))
        raise
