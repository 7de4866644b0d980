"""From a job and a team of devices to an optimized module that runs on them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployer
from intarsia.distributed.entrypoint import SpreadEntryPoint
from intarsia.distributed.pipeline import Pipeline
from intarsia.errors import BackendError, CaptureError, InputError, ToleranceError
from intarsia.graph import operators as kinds
from intarsia.graph.capture import Capture
from intarsia.graph.copies import snapshot
from intarsia.placement.assembly import capture_graphs, spilled
from intarsia.placement.job import Job, settle
from intarsia.placement.original import working_copy
from intarsia.placement.planner import Goal, prepare, with_circumstances, with_spot_check
from intarsia.placement.search.field import LARGE_BYTES
from intarsia.placement.split import layouts, predictor
from intarsia.placement.split.contest import Contest
from intarsia.placement.split.links import measure_links, shared_cores
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.precisions import ever_safer_offers
from intarsia.placement.split.problem import HOST, Problem
from intarsia.placement.split.survey import Survey, in_waves
from intarsia.placement.split.team import Team, objectives
from intarsia.placement.split.trials import Trials
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.entrypoint import Tally
from intarsia.runtime.layout import MeasuredLink, Spread
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import WHOLE, Plan


@torch.inference_mode(False)
@torch.no_grad()
def assemble_spread(job: Job, goal: Goal, team: Team) -> OptimizedModule:
    # The workers import torch while the model is captured.
    crew = Crew(team.sites, team.timeout_s)
    large = sum(parameter.nbytes for parameter in job.model.parameters()) > LARGE_BYTES
    make_copy = (lambda model: spilled(model)[0]) if large else snapshot
    with crew.closed_on_error(), working_copy(job, make_copy) as model:
        job, identity = settle(replace(job, model=model))
        capture = capture_for_devices(job)
        crew.check()
        evidence = Evidence(capture, goal.tolerance, goal.metric)
        entry, graph = prepare(capture.entry, evidence)
        operators = Operators(replace(entry, graph=graph))
        progress.say("Connecting the workers")
        crew.connect()
        pipeline = Pipeline(crew, operators.entry)
        plan = with_circumstances(
            _place(operators, pipeline, evidence, goal, team), capture, job.model, evidence
        )
        entry = with_spot_check(entry, pipeline.answer, plan, evidence, machine="")
        notes = ["generate() runs the original model, on this host."] * bool(identity.generation_json)
        plan, tally = replace(plan, notes=[*job.notes, *plan.notes, *notes]), Tally()
        entry_points = {WHOLE: SpreadEntryPoint(entry, pipeline, job.model, tally)}
        return job.conventions.module(plan, identity, entry_points, job.model, tally)


def capture_for_devices(job: Job) -> Capture:
    alone = "Optimize it without devices."
    try:
        capture, *others = capture_graphs(job, bounded=False)
    except CaptureError as error:
        raise CaptureError(
            f"A model is spread as one graph, and this one doesn't export, because {error}. {alone}"
        ) from error
    if others:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in others[0].samples[0])
        raise InputError(
            f"A model is spread as one graph, but dynamic_shapes takes {1 + len(others)}: inputs of the "
            f"shapes {shapes} need another. Declare a narrower range, or a multiple such as 8 * Dim('n'). "
            + alone
        )
    for node in capture.entry.graph.nodes:
        if kinds.is_custom(node.op):
            raise InputError(
                f"The model uses the custom operator {node.op}, and workers are sent no code. {alone}"
            )
        if node.kind in kinds.RANDOM:
            raise InputError(
                f"The model draws random numbers ({node.kind}), so its answers can't be checked. {alone}"
            )
    if not capture.entry.graph.ancestors(capture.entry.graph.outputs):
        raise InputError(f"The model computes nothing, so there is nothing to spread. {alone}")
    return capture


def describe_devices(crew: Crew, team: Team) -> Problem:
    """The problem, less the model."""
    memory_bytes = {device: crew.facts(device)["memory_bytes"] for device in range(len(team.sites))}
    memory_bytes |= team.memory_bytes
    return Problem(team.names, [], [], measure_links(crew), {}, memory_bytes, shared_cores(crew), team.source)


def _place(operators: Operators, pipeline: Pipeline, evidence: Evidence, goal: Goal, team: Team) -> Plan:
    crew, devices, wanted, notes = (
        pipeline.crew,
        range(len(team.sites)),
        objectives(team.objective),
        list(pipeline.crew.notes),
    )
    if len(wanted) > 1 and operators.entry.state:
        wanted = wanted[:1]
        notes.append("The model keeps state, which lives in its stages, so only the throughput plan is held.")
    problem = replace(
        describe_devices(crew, team), values=operators.values, weight_bytes=operators.weight_bytes
    )
    shortlist = predictor.shortlist(crew, team, operators, problem, wanted[0], notes)
    survey, until = Survey(crew, operators, evidence, problem.memory_bytes), goal.share(0.5).deadline
    timed = in_waves(
        devices, problem.shared, lambda device: survey.time(device, team.backends.get(device), until)
    )
    timings = [timed[device] for device in devices]
    notes += [note for own in timings for note in own.notes]
    deployer, runner = (
        Deployer(crew, operators.entry, team.names),
        Trials(pipeline, operators.entry, evidence.example),
    )
    failure = ""
    for offers in ever_safer_offers(operators, survey, timings, evidence, goal.share(0.3).deadline, notes):
        contest = Contest(operators, problem, offers, deployer, runner, evidence, goal.deadline)
        try:
            score = contest.run(wanted, shortlist)
        except (ToleranceError, BackendError) as error:
            progress.say(failure := str(error))
            notes.append(f"A faster plan was dropped. {failure.rstrip('.')}.")
            continue
        held = {winner.name: contest.routes_of(winner) for winner in contest.winners.values()}
        pipeline.use(
            held if len(held) == 1 else {o: held[winner.name] for o, winner in contest.winners.items()}
        )
        if len(held) < len(wanted):
            notes.append("One layout is the best under any load, so there is nothing to switch to.")
        return _plan(contest, crew, team, score, evidence, notes)
    raise ToleranceError(
        f"Nothing on these devices stays within the tolerance {evidence.tolerance:g}: {failure}."
    )


def _plan(
    contest: Contest, crew: Crew, team: Team, score: Score, evidence: Evidence, notes: Sequence[str]
) -> Plan:
    problem, names = contest.problem, [*team.names, "the caller"]
    winners = {winner.name: objective for objective, winner in contest.winners.items()}
    spread = Spread(
        team.objective,
        {objective: name for name, objective in winners.items()},
        list(map(contest.describe, contest.candidates)),
        layouts.device_uses(
            problem,
            [crew.facts(device)["model"] for device in range(len(team.sites))],
            [own for winner in contest.winners.values() for own in winner.assignments],
        ),
        [
            MeasuredLink(names[start], names[end], link.latency_ms, link.bytes_per_ms / 1e3)
            for (start, end), link in problem.links.items()
            if link.medium or HOST not in (start, end)
        ],
        team.timeout_s,
    )
    held = list(spread.held.values())
    return Plan(
        pieces=[piece for route in held[0].routes for stage in route.stages for piece in stage.pieces],
        tolerance=evidence.tolerance,
        error=score.error,
        latency_ms=held[-1].latency_ms or 0.0,
        baselines_ms={own.name: own.latency_ms for own in spread.layouts if own.latency_ms},
        samples=len(evidence.choosing) + len(evidence.held_out),
        held_out_samples=len(evidence.held_out),
        machine=", ".join(team.names),
        measured_at=", ".join(f"{symbol} {size}" for symbol, size in evidence.example.sizes.items()),
        top1_agreement=score.top1_agreement,
        notes=list(dict.fromkeys(notes)),
        throughput_per_s=held[0].throughput_per_s,
        spread=spread,
    )
