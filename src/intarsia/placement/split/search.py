"""The search on a team of devices."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from intarsia import backends, progress
from intarsia.contracts.judge import Score
from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployer
from intarsia.distributed.pipeline import Pipeline
from intarsia.errors import BackendError, CaptureError, InputError, ToleranceError
from intarsia.graph import operators as kinds
from intarsia.graph.capture import Capture
from intarsia.placement.description import verified_plan
from intarsia.placement.job import Job, capture_graphs
from intarsia.placement.split import layouts, predictor
from intarsia.placement.split.contest import Contest
from intarsia.placement.split.links import measure_links, shared_cores
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.precisions import ever_safer_offers
from intarsia.placement.split.problem import HOST, Problem
from intarsia.placement.split.survey import Survey, in_waves
from intarsia.placement.split.team import Team, objectives
from intarsia.placement.split.trials import Trials
from intarsia.placement.task import Goal, Placed, Task
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.layout import MeasuredLink, Spread
from intarsia.runtime.plan import Plan


def search_on(team: Team, crew: Crew, task: Task) -> Placed:
    crew.check()
    operators = Operators(replace(task.entry, graph=task.graph))
    progress.say("Connecting the workers")
    crew.connect()
    pipeline = Pipeline(crew, operators.entry)
    plan = _place(operators, pipeline, task.evidence, task.goal, team)
    return Placed(task.entry, pipeline, plan, task.evidence.accuracy)


def goal_for_generation(goal: Goal, team: Team, device: torch.device) -> tuple[Goal, list[str]]:
    """Each step reads the whole cache, which would have to travel, so the steps run in the caller's process.

    They get those of the team's backends that run there.
    """
    is_limited = len(team.backends) == len(team.sites)
    named = {name for names in team.backends.values() for name in names}
    found, notes = {}, [f"generate() is planned for this process, on {device}, and doesn't use the workers."]
    for name in backends.names(device):
        try:
            if name in named or not is_limited:
                found[name] = backends.find(name)
        except BackendError as error:
            notes.append(f"The backend {name} can't run here: {error}.")
    return replace(goal, backends=found, exclusive=backends.FALLBACK not in found) if found else goal, notes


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
    memory_bytes = {device: crew.facts(device)["memory_bytes"] for device in devices} | dict(
        team.memory_bytes
    )
    problem = Problem(
        team.names,
        [],
        operators.values,
        measure_links(crew),
        operators.weight_bytes,
        memory_bytes,
        shared_cores(crew),
        team.source,
    )
    shortlist = predictor.shortlist(crew, team, operators, problem, wanted[0], notes)
    survey, until = Survey(crew, operators, evidence, problem.memory_bytes), goal.share(0.5).deadline
    timed = in_waves(
        devices, problem.shared, lambda device: survey.time(device, team.backends.get(device), until)
    )
    timings = [timed[device] for device in devices]
    notes += [note for measured in timings for note in measured.notes]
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
        f"Nothing on these devices stays within the tolerance {evidence.accuracy}: {failure}."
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
            [assignment for winner in contest.winners.values() for assignment in winner.assignments],
        ),
        [
            MeasuredLink(names[start], names[end], link.latency_ms, link.bytes_per_ms / 1e3)
            for (start, end), link in problem.links.items()
            if link.medium or HOST not in (start, end)
        ],
        team.timeout_s,
    )
    held = list(spread.held.values())
    return verified_plan(
        evidence,
        score,
        pieces=[piece for route in held[0].routes for stage in route.stages for piece in stage.pieces],
        latency_ms=held[-1].latency_ms or 0.0,
        baselines_ms={layout.name: layout.latency_ms for layout in spread.layouts if layout.latency_ms},
        machine=", ".join(team.names),
        notes=list(dict.fromkeys(notes)),
        throughput_per_s=held[0].throughput_per_s,
        spread=spread,
    )
