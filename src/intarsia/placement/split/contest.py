"""Trying the layouts on the real workers: correct the costs, solve again, race, and confirm the winners."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.distributed.deployer import Deployed, Deployer
from intarsia.errors import ToleranceError
from intarsia.placement.split import layouts, trials
from intarsia.placement.split.layouts import Candidate
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.precisions import Offer
from intarsia.placement.split.problem import Assignment, Objective, Problem, joint_interval_ms
from intarsia.placement.verification.evidence import Evidence
from intarsia.runtime.layout import Layout, Route
from intarsia.timing import Deadline, alternate
from intarsia.units import format_ms

_MOST_CORRECTIONS = 3
_WORTH_REDEPLOYING = 0.98
# A layout with more parts must win by this much.
_WORTH_MORE_PARTS = 0.97
# A layout that is predicted to be this much slower isn't worth its weights' journey to another host.
_HOPELESS = 1.5
_ROUNDS = 5


class Contest:
    def __init__(
        self,
        operators: Operators,
        problem: Problem,
        offers: Sequence[Offer],
        deployer: Deployer,
        runner: trials.Trials,
        evidence: Evidence,
        deadline: Deadline,
    ) -> None:
        self._evidence = evidence
        self._operators, self._deployer, self._runner, self._deadline = operators, deployer, runner, deadline
        self._choices = [offer.choices for offer in offers]
        self.problem = replace(problem, operators=operators.timed([offer.ms for offer in offers]))
        self._keeps_state = bool(operators.entry.state)
        self._turn_s = min(max(deadline.left_s / 150, 0.02), 0.4)
        self._deployed: dict[Assignment, Deployed] = {}
        self._corrected: dict[Assignment, Problem] = {}
        self._measured: dict[Objective, dict[str, float]] = {"latency": {}, "throughput": {}}
        self._scores: dict[Assignment, Score] = {}
        self._stage_ms: dict[Deployed, list[list[float]]] = {}
        self.candidates: list[Candidate] = []
        self.winners: dict[Objective, Candidate] = {}

    def run(self, objectives: Sequence[Objective], shortlist: Sequence[Assignment]) -> Score:
        """Raises `ToleranceError` or `BackendError` if these offers don't give the model's answers."""
        self._deployer.keep_only([])
        self.candidates = layouts.unsplit(self.problem, self._keeps_state)
        for objective in objectives if len(self.problem.devices) > 1 else ():
            self._add_split(objective, shortlist)
        if not self._running:
            raise layouts.no_room_error(self.problem)
        self._drop_the_hopeless(objectives)
        for candidate in self._running:
            for assignment in candidate.assignments:
                self._deploy(assignment, objectives[0])
        self._race(objectives)
        for objective in objectives:
            self.winners[objective] = self._leader(objective)
        kept = [route for winner in self.winners.values() for route in self.routes_of(winner)]
        self._deployer.keep_only(kept)
        return Score.worst(
            [
                self._confirm(assignment)
                for winner in self.winners.values()
                for assignment in winner.assignments
            ]
        )

    def routes_of(self, candidate: Candidate) -> list[Deployed]:
        return [self._deployed[assignment] for assignment in candidate.assignments]

    def describe(self, candidate: Candidate) -> Layout:
        if not candidate.assignments:
            return Layout(candidate.name, [], outcome=candidate.outcome)
        costs = [
            self._corrected.get(assignment, self.problem).cost(assignment)
            for assignment in candidate.assignments
        ]
        won = [objective for objective, winner in self.winners.items() if winner is candidate]
        interval_ms = self._measured["throughput"].get(candidate.name)
        return Layout(
            candidate.name,
            [deployed.route for deployed in self.routes_of(candidate)] if won else [],
            min(cost.latency_ms for cost in costs),
            1e3 / joint_interval_ms(costs),
            self._measured["latency"].get(candidate.name),
            interval_ms and 1e3 / interval_ms,
            max(self._scores[assignment].error for assignment in candidate.assignments) if won else None,
            outcome=f"chosen for {' and '.join(won)}" if won else candidate.outcome or "no faster",
        )

    @property
    def _running(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.outcome]

    def _add_split(self, objective: Objective, shortlist: Sequence[Assignment]) -> None:
        """Pieces timed apart don't add up to a stage, so its real time corrects them. The cut may move."""
        progress.say(f"Placing {len(self.problem.operators)} operators for {objective}")
        others = [other for candidate in self._running for other in candidate.assignments]
        solve = partial(
            layouts.split_for, objective=objective, seconds=min(max(self._deadline.left_s / 20, 0.5), 3.5)
        )
        split = solve(self.problem, shortlist=shortlist)
        for correction in range(_MOST_CORRECTIONS + 1):
            if not split.assignments:
                break
            (assignment,) = split.assignments
            if not self._fit_together([*others, assignment]):
                split = Candidate(split.name, [], "it doesn't fit in memory beside the other split")
                break
            started_s = self._deadline.left_s
            self._deploy(
                assignment, objective, instead_of=[other for other in self._deployed if other not in others]
            )
            if correction == _MOST_CORRECTIONS or self._deadline.left_s < 4 * (
                started_s - self._deadline.left_s
            ):
                break
            again = solve(self.problem, shortlist=[assignment])
            ms = split.predict(self.problem, objective)
            if not again.assignments or again.predict(self.problem, objective) > _WORTH_REDEPLOYING * ms:
                break
            split = again
        self.candidates.append(split)

    def _fit_together(self, assignments: Sequence[Assignment]) -> bool:
        limits = self.problem.memory_bytes.items()
        return all(
            layouts.needs_bytes(self.problem, device, assignments) <= limit for device, limit in limits
        )

    def _drop_the_hopeless(self, objectives: Sequence[Objective]) -> None:
        best = {
            objective: min(c.predict(self.problem, objective) for c in self._running)
            for objective in objectives
        }
        sites = self._runner.pipeline.crew.sites
        for candidate in self._running:
            missing = [assignment for assignment in candidate.assignments if assignment not in self._deployed]
            is_dear = self._deadline.left_s < 0 or any(
                sites[device].address for assignment in missing for device in assignment
            )
            if (
                is_dear
                and missing
                and all(candidate.predict(self.problem, o) > _HOPELESS * best[o] for o in best)
            ):
                candidate.outcome = "not run, since it is estimated to be far slower"

    def _deploy(
        self, assignment: Assignment, objective: Objective, instead_of: Sequence[Assignment] = ()
    ) -> None:
        if assignment in self._deployed:
            return
        route = self._operators.route(self.problem, assignment, self._choices)
        progress.say(f"Compiling for {' then '.join(stage.device for stage in route.stages if stage.pieces)}")
        replaced = [self._deployed.pop(other) for other in instead_of]
        self._deployed[assignment] = deployed = self._deployer.deploy(route, *replaced[:1])
        if not self._scores:
            # If these offers are too inexact, that is best known before the race.
            self._confirm(assignment)
        self._runner.alone([deployed], 0)
        trial = self._runner.alone if objective == "latency" or self._keeps_state else self._runner.crowded
        self._correct(assignment, trials.stage_ms(trial([deployed], 3 * self._turn_s)))

    def _correct(self, assignment: Assignment, stage_ms: Sequence[float]) -> None:
        """Scale each stage's operators to its time, and those that a device didn't run by its average."""
        groups = self.problem.stages(assignment)
        ms = [
            [operator.ms[device] for operator in self.problem.operators]
            for device in range(len(self._choices))
        ]
        timed = list(zip(groups, stage_ms[len(stage_ms) - len(groups) :], strict=True))
        for device in set(assignment):
            on_device = [(group, took) for group, took in timed if assignment[group[0]] == device]
            average = sum(took for _, took in on_device) / sum(
                ms[device][index] for group, _ in on_device for index in group
            )
            factors = {
                index: took / sum(ms[device][i] for i in group)
                for group, took in on_device
                for index in group
            }
            ms[device] = [was * factors.get(index, average) for index, was in enumerate(ms[device])]
        self.problem = self._corrected[assignment] = replace(
            self.problem, operators=self._operators.timed(ms)
        )
        deployed = self._deployed[assignment]
        deployed.route = self._as_granted(
            self._operators.route(self.problem, assignment, self._choices), deployed
        )

    def _as_granted(self, route: Route, deployed: Deployed) -> Route:
        nodes = {node.name: node for node in self._operators.graph.nodes}
        stages = [
            replace(
                stage,
                pieces=self._operators.pieces(
                    [nodes[n] for p in stage.pieces for n in p.nodes], cover, stage.device
                ),
            )
            for stage, cover in zip(route.stages, deployed.covers, strict=True)
        ]
        return replace(route, stages=stages)

    def _race(self, objectives: Sequence[Objective]) -> None:
        progress.say(f"Racing {len(self._running)} layouts")
        # State may run out, as a cache does, so such a model isn't sent a stream.
        measures: Mapping[Objective, object] = dict.fromkeys(
            ["latency"] if self._keeps_state else self._measured
        )
        for objective in sorted(measures, key=lambda objective: objective not in objectives):
            turns = {c.name: partial(self._turn, self.routes_of(c), objective) for c in self._running}
            seconds = self._deadline.left_s / 4
            result = alternate(
                turns, _ROUNDS if objective in objectives else 2, Deadline(seconds), least_rounds=1
            )
            self._measured[objective] = {name: result.latency_ms(name).median for name in turns}
        # The race saw the stages for longer than their first timing did, and the dispatcher goes by these.
        for assignment, deployed in self._deployed.items():
            if rounds := self._stage_ms.get(deployed):
                self._correct(assignment, list(map(statistics.median, zip(*rounds, strict=True))))
        for name, ms in self._measured["latency"].items():
            interval_ms = self._measured["throughput"].get(name)
            progress.say(
                f"{name}: {format_ms(ms)}" + (f", {1e3 / interval_ms:.1f} a second" if interval_ms else "")
            )

    def _turn(self, routes: Sequence[Deployed], objective: Objective) -> float:
        requests = (self._runner.alone if objective == "latency" else self._runner.crowded)(
            routes, self._turn_s
        )
        for route in routes:
            if served := [request for request in requests if request.deployed is route]:
                self._stage_ms.setdefault(route, []).append(trials.stage_ms(served))
        return trials.latency_ms(requests) if objective == "latency" else trials.interval_ms(requests)

    def _leader(self, objective: Objective) -> Candidate:
        """Candidates come in order of their complexity, and the single devices first."""
        best: tuple[float, Candidate | None] = math.inf, None
        for candidate in self._running:
            ms = self._measured[objective].get(candidate.name) or candidate.predict(self.problem, objective)
            is_plain = len(candidate.assignments) == len(set(candidate.assignments[0])) == 1
            # With one request at a time, replicas are only their fastest device.
            if len(candidate.assignments) > 1 and objective == "latency":
                continue
            if ms < best[0] * (1 if is_plain else _WORTH_MORE_PARTS):
                best = ms, candidate
        return best[1] or self._running[0]

    def _confirm(self, assignment: Assignment) -> Score:
        if assignment not in self._scores:
            progress.say("Checking the answers")
            deployed = self._deployed[assignment]
            rounds = any(choice.rounds for cover in deployed.covers for choice in cover)
            score, holds = self._evidence.verify(partial(self._runner.answer, deployed), needs_margin=rounds)
            self._scores[assignment] = score
            if not holds:
                raise ToleranceError(f"Its answers were off by {score.error:.1e}")
        return self._scores[assignment]
