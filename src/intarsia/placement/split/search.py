"""The search on a team of devices."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from intarsia import backends, progress
from intarsia.distributed.crew import Crew
from intarsia.distributed.pipeline import Pipeline
from intarsia.errors import BackendError
from intarsia.placement.contest.task import Goal, Placed, Task
from intarsia.placement.split import layouts, predictor
from intarsia.placement.split.field import TeamField
from intarsia.placement.split.links import measure_links, shared_cores
from intarsia.placement.split.offers import ever_safer_offers
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import HOST, Problem
from intarsia.placement.split.survey import Survey, in_waves
from intarsia.placement.split.team import Team
from intarsia.runtime.layout import MeasuredLink
from intarsia.runtime.plan import Plan


def search_on(team: Team, crew: Crew, task: Task) -> Placed:
    crew.check()
    operators, evidence = Operators(replace(task.entry, graph=task.graph)), task.evidence
    progress.say("Connecting the workers")
    crew.connect()
    pipeline, devices, notes = Pipeline(crew, operators.entry), range(len(team.sites)), list(crew.notes)
    if team.objective == "adaptive" and task.entry.state:
        notes.append("The model keeps state, which lives in its stages, so only the throughput plan is held.")
    limits = {device: team.memory_bytes.get(device, crew.facts(device)["memory_bytes"]) for device in devices}
    links, shared, weights = measure_links(crew), shared_cores(crew), operators.weight_bytes
    problem = Problem(team.names, [], operators.values, links, weights, limits, shared, team.source)
    shortlist = predictor.shortlist(crew, team, operators, problem, notes)
    survey, until = Survey(crew, operators, evidence, limits), task.goal.share(0.5).deadline
    timed = in_waves(devices, shared, lambda device: survey.time(device, team.backends.get(device), until))
    timings = [timed[device] for device in devices]
    notes += [note for measured in timings for note in measured.notes]
    offers = ever_safer_offers(operators, survey, timings, evidence, task.goal.share(0.3).deadline, notes)
    field = TeamField(task, team, pipeline, operators, problem, offers, shortlist)
    return Placed(task.entry, pipeline, _decide(field, team, crew, notes), evidence.accuracy)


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


def _decide(field: TeamField, team: Team, crew: Crew, earlier_notes: Sequence[str]) -> Plan:
    winners = field.decide()
    held, names = list(dict.fromkeys(winners.values())), [*team.names, "the caller"]
    runs_original, notes = field.original_wins(), [*earlier_notes, *field.notes]
    if len(held) < len(winners):
        notes.append("One layout is the best under any load, so there is nothing to switch to.")
    if runs_original:
        notes.append("submit() doesn't wait for its result, so it still runs on the workers.")
    models = [crew.facts(device)["model"] for device in range(len(team.sites))]
    described = [field.describe(candidate, candidate in held) for candidate in field.contenders]
    spread = layouts.spread_of(team.objective, field.problem, models, winners, described)
    links = [
        MeasuredLink(names[start], names[end], link.latency_ms, link.bytes_per_ms / 1e3)
        for (start, end), link in field.problem.links.items()
        if link.medium or HOST not in (start, end)
    ]
    baselines = {layout.name: layout.latency_ms for layout in spread.layouts if layout.latency_ms}
    if (original := field.describe(field.original)).latency_ms:
        spread = replace(spread, layouts=[*spread.layouts, original])
        baselines[backends.FALLBACK] = original.latency_ms
    running = [original] if runs_original else list(spread.held.values())
    return field.plan(
        held,
        pieces=layouts.held_pieces(spread),
        latency_ms=running[-1].latency_ms or 0.0,
        throughput_per_s=running[0].throughput_per_s,
        baselines_ms=baselines,
        machine=", ".join(team.names),
        notes=list(dict.fromkeys(notes)),
        spread=replace(spread, links=links, timeout_s=team.timeout_s),
    )
