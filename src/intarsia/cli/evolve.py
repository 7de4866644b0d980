"""`intarsia evolve`."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from intarsia.cli.options import Device, Report, check_report, check_seconds
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError, require_linux
from intarsia.timing import Deadline

_BUDGET_S, _REPLY_S = 60.0, 300.0


def evolve(
    problem: Annotated[Path, typer.Argument(metavar="PROBLEM.py", help="A file in KernelBench's format.")],
    judge: Annotated[
        Path | None,
        typer.Option(metavar="SOLUTION.py", help="Grade this file's ModelNew, and search for nothing."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="c|triton", help="What the kernel is written in. [default: triton on a GPU, or else c]"
        ),
    ] = None,
    device: Device = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The time for the search.")] = _BUDGET_S,
    policy: Annotated[
        str, typer.Option(metavar="greedy|mcts|evolution", help="Which kernel to rewrite next.")
    ] = "greedy",
    llm: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server that writes the kernels.")
    ] = None,
    llm_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name at that server.")
    ] = None,
    knowledge: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="More notes for the model.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a size of the problem.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Where to write. [default: PROBLEM_evolved]"),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When a kernel or the server counts as hung.")
    ] = None,
    eager_only: Annotated[
        bool, typer.Option("--eager-only", help="Leave torch.compile out of the baseline.")
    ] = False,
    unconfined: Annotated[
        bool,
        typer.Option("--unconfined", help="Give a model's kernels, or a solution, your files and network."),
    ] = False,
    trust_winner: Annotated[
        bool,
        typer.Option("--trust-winner", help="Let `optimize` run a model's winning kernel, with your rights."),
    ] = False,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Search for a faster kernel and check its answers, or judge one.

    A model's kernels and a judged solution run without your environment, files and network. The problem
    runs with your rights.
    """
    require_linux("intarsia evolve", "its judge forks, watches and confines kernels")
    check_seconds("--budget", budget)
    check_seconds("--timeout", timeout)
    if (llm is None) != (llm_model is None) or (knowledge and not llm):
        raise InputError("--llm and --llm-model go together, and --knowledge goes with both.")
    if judge and (llm or output or report or trust_winner):
        raise InputError(
            "--judge searches for nothing, so it goes without --llm, -o, --report and --trust-winner."
        )
    check_report(report)
    deadline = Deadline(budget)
    with working():
        from intarsia import progress
        from intarsia.evolve import job, targets
        from intarsia.evolve.endpoint import Endpoint
        from intarsia.evolve.judge import Rules
        from intarsia.evolve.nursery import Nursery
        from intarsia.evolve.problem import Script, parse_settings, read_problem
        from intarsia.hardware.accelerators import model_of

        script = read_problem(problem, values := parse_settings(settings or ()))
        solution = judge and Script.read(judge)
        endpoint = None if llm is None or llm_model is None else Endpoint(llm, llm_model, timeout or _REPLY_S)
        chosen = targets.choose(target, device)
        rules = Rules(timeout, eager_only, str(chosen.device), chosen.is_timed, confines=not unconfined)
        progress.say(f"Running on {chosen.device} ({model_of(chosen.device)})")
        with contextlib.closing(Nursery()) as nursery:
            if solution:
                outcome = job.Outcome(job.grade(script, solution, values, rules, nursery))
            else:
                folder = output or Path(f"{problem.stem}_evolved")
                wishes = job.Wishes(folder, deadline, policy, endpoint, knowledge or (), trust_winner)
                outcome = job.evolve(script, chosen, rules, wishes, nursery)
    if report:
        from intarsia.report import searches

        searches.page(problem.name, outcome).write(report)
    data = asdict(outcome.verdict) if solution else outcome.to_dict()
    place = {"device": str(chosen.device), "device_model": model_of(chosen.device)}
    text = f"{outcome}\nDevice: {place['device']} ({place['device_model']})."
    if not outcome.verdict.correct and chosen.device.type != "cpu" and device is None and target is None:
        text += " For a kernel that runs on the processor, add --device cpu."
    emit({**data, **place, "figures": "measured"}, text, as_json)
    raise typer.Exit(0 if outcome.verdict.correct else 1)
