"""The field on workers: layouts, whose real times correct the costs that they were solved with."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.distributed.deployer import Deployed, Deployer
from intarsia.distributed.pipeline import Pipeline
from intarsia.placement.contest.contender import Contender, Original
from intarsia.placement.contest.field import Field
from intarsia.placement.contest.task import Task
from intarsia.placement.split import layouts, trials
from intarsia.placement.split.layouts import Candidate
from intarsia.placement.split.offers import Offer
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import Assignment, Cost, Objective, Problem
from intarsia.placement.split.team import Team
from intarsia.placement.verification.evidence import Case
from intarsia.runtime.layout import Layout
from intarsia.timing import SelfTimed
from intarsia.units import format_ms

_MOST_CORRECTIONS = 3
_WORTH_REDEPLOYING = 0.98
# A layout that is predicted to be this much slower isn't worth its weights' journey to another host.
_HOPELESS = 1.5


@dataclass
class _Findings:
    """About one assignment on its workers. `stage_ms` has a row for each time that it was run."""

    deployed: Deployed
    cost: Cost
    stage_ms: list[list[float]] = field(default_factory=list)
    scores: dict[Case, Score] = field(default_factory=dict)


class TeamField(Field[Candidate]):
    """Each of `offers` is for when the layouts on the one before gave wrong answers."""

    # One turn of a large model may take a minute.
    least_rounds = 1

    def __init__(
        self,
        task: Task,
        team: Team,
        pipeline: Pipeline,
        operators: Operators,
        problem: Problem,
        offers: Iterator[Sequence[Offer]],
        shortlist: Sequence[Assignment],
    ) -> None:
        entry, nbytes = operators.entry, operators.bytes_of(range(len(operators.nodes)))
        # The workers put the calls in order, which matters only to a model that writes.
        is_pure = not (entry.state or entry.writes)
        self._races_original = is_pure and team.admits_the_original(task.graph.device, nbytes)
        super().__init__(task, self._races_original)
        self._pipeline, self._operators, self._rounds = pipeline, operators, offers
        self._deployer, self._shortlist = Deployer(pipeline.crew, entry, team.names), shortlist
        self._keeps_state, self._objectives = bool(entry.state), team.objectives_for(entry)
        self._objective, self._turn_s = self._objectives[0], 0.0
        self._offers: Sequence[Offer] = ()
        self._found: dict[Assignment, _Findings] = {}
        self._measured: dict[Objective, dict[str, float]] = {"latency": {}, "throughput": {}}
        self.problem, self.notes = problem, list[str]()

    def decide(self) -> Mapping[Objective, Candidate]:
        """The winner for each objective. The pipeline is left with only their routes."""
        winners = {self._objective: self.winner()}
        # The plan shows both figures, even if only one decides.
        (self._objective,) = self._measured.keys() - winners.keys()
        self._race()
        if self._objective in self._objectives:
            winners[self._objective] = self.winner()
        # The races saw the stages for longer than their first timing did, and the dispatcher goes by these.
        for assignment in self._found:
            self._correct(assignment)
        held = {str(objective): self._routes_of(winner) for objective, winner in winners.items()}
        self._deployer.keep_only([route for routes in held.values() for route in routes])
        self._pipeline.use(held)
        return winners

    def describe(self, contender: Contender, is_held: bool = False) -> Layout:
        layout = Layout(contender.name, [], outcome=contender.outcome)
        if isinstance(contender, Candidate):
            known = {assignment: found.cost for assignment, found in self._found.items()}
            costs = [known.get(each) or self.problem.cost(each) for each in contender.assignments]
            layout = contender.estimated(costs)
            if is_held and contender.confirmed:
                routes = [deployed.route for deployed in self._routes_of(contender)]
                layout = replace(layout, routes=routes, error=contender.confirmed.error)
        latency_ms, interval_ms = (self._measured[o].get(contender.name) for o in ("latency", "throughput"))
        return replace(layout, latency_ms=latency_ms, throughput_per_s=interval_ms and 1e3 / interval_ms)

    def prepare(self, contender: Candidate) -> None:
        """Deploy its routes, and time their stages."""
        for assignment in contender.assignments:
            if assignment in self._found:
                continue
            route = self._operators.route(self.problem, assignment, [offer.choices for offer in self._offers])
            devices = (stage.device for stage in route.stages if stage.pieces)
            progress.say(f"Compiling for {' then '.join(devices)}")
            spare = self._found.keys() - {used for rival in self.contenders for used in rival.assignments}
            deployed = self._deployer.deploy(route, [self._found.pop(other).deployed for other in spare])
            self._found[assignment] = _Findings(deployed, self.problem.cost(assignment))
            trials.serve(self._pipeline, [deployed], self.evidence.example, 0, is_crowded=False)
            self._turn([assignment], self.evidence.example, 9 * self._turn_s)
            self._correct(assignment)

    def score_on(self, contender: Candidate, case: Case) -> Score:
        """That of its worst route. Replicas share theirs with the devices alone."""
        routes = [self._found[assignment] for assignment in contender.assignments]
        for found in routes:
            if case not in found.scores:
                self._pipeline.use({"": [found.deployed]})
                found.scores[case] = self.evidence.scores(self._pipeline, [case])[0]
        return max((found.scores[case] for found in routes), key=lambda score: score.error)

    def call_on(self, contender: Candidate, case: Case) -> Callable[[], object]:
        if self._objective == "throughput" and self._keeps_state:
            # State may run out, as a cache does, so such a model isn't sent a stream.
            return SelfTimed(partial(contender.predict, self.problem, self._objective))
        return SelfTimed(partial(self._turn, contender.assignments, case, self._turn_s))

    def enter_safer(self) -> bool:
        for offers in self._rounds:
            if rejected := self.last_rejected:
                note = f"A faster plan was dropped: {rejected.name}, {rejected.outcome.rstrip('.')}."
                self.notes.append(note)
                progress.say(note)
            if self._enter(offers):
                self._race()
                return True
        return False

    def _routes_of(self, candidate: Candidate) -> list[Deployed]:
        return [self._found[assignment].deployed for assignment in candidate.assignments]

    def _enter(self, offers: Sequence[Offer]) -> bool:
        """Whether all their layouts hold. If one doesn't, neither may those that share a device with it."""
        self._deployer.keep_only([])
        self._offers, self._found = offers, {}
        self._turn_s = min(max(self.deadline.left_s / 450, 0.01), 0.15)
        self.problem = replace(self.problem, operators=self._operators.timed([offer.ms for offer in offers]))
        self.contenders = layouts.unsplit(self.problem, self._keeps_state)
        for objective in self._objectives if len(self.problem.devices) > 1 else ():
            self._enter_split(objective)
            if self.last_rejected:
                return False
        if not self.eligible:
            raise layouts.no_room_error(self.problem)
        self._drop_the_hopeless()
        return all(map(self._holds, self.eligible))

    def _holds(self, candidate: Candidate) -> bool:
        rounds = any(choice.rounds for offer in self._offers for choice in offer.choices.values())
        return not self.check(candidate, needs_margin=rounds).outcome

    def _enter_split(self, objective: Objective) -> None:
        """Pieces timed apart don't add up to a stage, so its real time corrects them. The cut may move."""
        progress.say(f"Placing {len(self.problem.operators)} operators for {objective}")
        solve = partial(
            layouts.split_for,
            objective=objective,
            seconds=min(max(self.deadline.left_s / 20, 0.5), 3.5),
            beside=[assignment for rival in self.eligible for assignment in rival.assignments],
        )
        self.contenders.append(split := solve(self.problem, shortlist=self._shortlist))
        for correction in range(_MOST_CORRECTIONS + 1):
            started_s = self.deadline.left_s
            if split.outcome or not self._holds(split) or correction == _MOST_CORRECTIONS:
                return
            if self.deadline.left_s < 4 * (started_s - self.deadline.left_s):
                return
            again = solve(self.problem, shortlist=split.assignments)
            worthwhile_ms = _WORTH_REDEPLOYING * split.predict(self.problem, objective)
            if again.outcome or again.predict(self.problem, objective) > worthwhile_ms:
                return
            self.contenders[-1] = split = again

    def _drop_the_hopeless(self) -> None:
        problem, sites = self.problem, self._pipeline.crew.sites
        best = {aim: min(rival.predict(problem, aim) for rival in self.eligible) for aim in self._objectives}
        for candidate in self.eligible:
            missing = set[int]().union(*(each for each in candidate.assignments if each not in self._found))
            is_dear = any(self.deadline.left_s < 0 or sites[device].address for device in missing)
            if is_dear and all(candidate.predict(problem, aim) > _HOPELESS * best[aim] for aim in best):
                candidate.outcome = "not run, since it is estimated to be far slower"

    def _race(self) -> None:
        objective, running = self._objective, list[Candidate | Original](self.eligible)
        progress.say(f"Racing {len(running)} layouts for {objective}")
        if self._races_original:
            running.append(self.original)
        seconds = self.deadline.left_s / (4 if objective in self._objectives else 16)
        self.race_on_example(running, seconds)
        for candidate in self.eligible:
            candidate.handicap = candidate.handicap_for(objective)
        if objective == "latency" or not self._keeps_state:
            self._measured[objective] = {c.name: c.latency.median for c in running if c.latency}
            for name, ms in self._measured[objective].items():
                progress.say(f"{name}: {format_ms(ms)} a call")

    def _turn(self, assignments: Sequence[Assignment], case: Case, seconds: float) -> float:
        routes = [self._found[assignment] for assignment in assignments]
        is_crowded = self._objective == "throughput" and not self._keeps_state
        deployed = [found.deployed for found in routes]
        requests = trials.serve(self._pipeline, deployed, case, seconds, is_crowded)
        for found in routes:
            if served := [request for request in requests if request.deployed is found.deployed]:
                found.stage_ms.append(trials.stage_ms(served))
        return trials.interval_ms(requests) if is_crowded else trials.latency_ms(requests)

    def _correct(self, assignment: Assignment) -> None:
        found = self._found[assignment]
        stage_ms = list(map(statistics.median, zip(*found.stage_ms, strict=True)))
        self.problem = self.problem.corrected(assignment, stage_ms)
        granted = [found.deployed.choices] * len(self._offers)
        found.deployed.route = self._operators.route(self.problem, assignment, granted)
        found.cost = self.problem.cost(assignment)
