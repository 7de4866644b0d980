"""From a scenario to replicas, by way of its templates and the integer program."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from intarsia import progress
from intarsia.fleet.costs.capacity import Phase
from intarsia.fleet.costs.rater import Rater
from intarsia.fleet.inputs.demand import Service
from intarsia.fleet.inputs.prices import Offer
from intarsia.fleet.inputs.stock import Stock
from intarsia.fleet.plan import Replica
from intarsia.fleet.planner.allocation import Allocation, Column, Market, Supply, allocate
from intarsia.fleet.planner.templates import Limits, Template, replica_of, templates_for
from intarsia.fleet.scenario import Scenario

_NODES, _MIXED_NODES = 4, 3
_SPLIT: tuple[Phase, ...] = ("prefill", "decode")
BASELINES = ("one_gpu_type", "uniform_replicas", "per_phase_uniform_replicas")


class Candidate(NamedTuple):
    column: Column
    template: Template
    phase: Phase


@dataclass(frozen=True)
class Outcome:
    allocation: Allocation
    replicas: Sequence[Replica]

    def of(self, model: str) -> list[Replica]:
        return [replica for replica in self.replicas if replica.model == model]


class Planner:
    """It holds the templates, so that planning again for other rates or stock is quick."""

    def __init__(self, scenario: Scenario, all_layouts: bool = False) -> None:
        self.scenario, self._all_layouts = scenario, all_layouts
        self.kinds = sorted({offer.kind for offer in scenario.offers}, key=repr)
        wanted = scenario.settings.max_nodes
        mixed_nodes = (wanted or _MIXED_NODES) if all_layouts else 0
        self.limits = Limits(wanted or _NODES, mixed_nodes).within_reach(self.kinds)
        self.raters = {demand.name: Rater(demand.service, scenario.cost_model) for demand in scenario.demands}
        self._candidates: dict[str, dict[Phase, list[Candidate]]] = {model: {} for model in self.raters}

    def rate_anew(self, model: str, service: Service) -> None:
        """For when a model's requests turn out to have other lengths."""
        self.raters[model] = Rater(service, self.scenario.cost_model)
        self._candidates[model].clear()

    def candidates(self, phases: Sequence[Phase]) -> list[Candidate]:
        pairs = itertools.product(self.raters, phases)
        return [candidate for model, phase in pairs for candidate in self._candidates_for(model, phase)]

    def can_serve(self, model: str) -> bool:
        return bool(self._candidates_for(model, "both"))

    def cheapest(
        self, rates: Sequence[float], stock: Stock, running: Sequence[Replica] | None, seconds: float
    ) -> Outcome:
        """With `running`, even if that is empty, a new replica also costs its start-up."""
        candidates = self.candidates(("both", *_SPLIT) if self._all_layouts else ("both",))
        return self._solve(candidates, rates, stock, running, seconds)

    def baseline(self, name: str, rates: Sequence[float], stock: Stock, seconds: float) -> Outcome:
        candidates = self.candidates(_SPLIT if "phase" in name else ("both",))
        plain = [candidate for candidate in candidates if candidate.template.is_stock]
        if name != "one_gpu_type":
            alike = [candidate for candidate in plain if len(set(candidate.template.nodes)) == 1]
            return self._solve(alike, rates, stock, None, seconds, uniform=True)
        by_gpu: dict[str, list[Candidate]] = {kind.gpu.name: [] for kind in self.kinds}
        for candidate in plain:
            if len(gpus := {self.kinds[node].gpu.name for node in candidate.template.nodes}) == 1:
                by_gpu[gpus.pop()].append(candidate)
        outcomes = [self._solve(some, rates, stock, None, seconds / len(by_gpu)) for some in by_gpu.values()]
        return min(
            outcomes, key=lambda outcome: (-round(sum(outcome.allocation.served), 6), outcome.allocation.cost)
        )

    def rerated(self, replica: Replica) -> Replica | None:
        """At today's lengths and prices. None if it has no place in this fleet."""
        if (offers := self.scenario.offers_of(replica)) is None:
            return None
        rate = self.raters[replica.model].rate(replica, [offer.kind for offer in offers])
        return replica.replace(rate=rate, usd_per_hour=sum(offer.usd_per_hour for offer in offers))

    def _candidates_for(self, model: str, phase: Phase) -> list[Candidate]:
        if phase in self._candidates[model]:
            return self._candidates[model][phase]
        if phase == "both":
            progress.say(f"Laying out {model}")
        kinds_in: dict[str, set[int]] = {}
        for offer in self.scenario.offers:
            kinds_in.setdefault(offer.region, set()).add(self.kinds.index(offer.kind))
        index, every_kind, candidates = list(self.raters).index(model), range(len(self.kinds)), []
        # Without all layouts, the split phases are wanted only for a baseline of uniform replicas.
        groups = [every_kind] if phase == "both" or self._all_layouts else [[kind] for kind in every_kind]
        for group in groups:
            kinds = [self.kinds[kind] for kind in group]
            for template in templates_for(self.raters[model], kinds, phase, self.limits):
                nodes = tuple(group[node] for node in template.nodes)
                for region, offered in kinds_in.items():
                    if offered.issuperset(nodes):
                        column = Column(index, phase, template.rate, tuple((region, node) for node in nodes))
                        candidates.append(Candidate(column, template._replace(nodes=nodes), phase))
        self._candidates[model][phase] = candidates
        return candidates

    def _solve(
        self,
        candidates: Sequence[Candidate],
        rates: Sequence[float],
        stock: Stock,
        running: Sequence[Replica] | None,
        seconds: float,
        uniform: bool = False,
    ) -> Outcome:
        offers, settings, names = self.scenario.offers, self.scenario.settings, list(self.raters)
        supplies, columns = [], []
        for offer in offers:
            limits = tuple(stock.places(offer.instance_type, offer.region))
            supplies.append(Supply((offer.region, self.kinds.index(offer.kind)), offer.usd_per_hour, limits))
        kept = [replica for replica in map(self.rerated, merged(running or ())) if replica and replica.rate]
        for replica in kept:
            nodes = tuple(offers.index(self.scenario.offer_at[place]) for place in replica.places)
            model = names.index(replica.model)
            columns.append(Column(model, replica.phase, replica.rate, (), nodes, replica.count))
        share = 0 if running is None else settings.startup_minutes / settings.interval_minutes
        columns += [candidate.column for candidate in candidates]
        market = Market(supplies, columns, rates, stock.limits, share, settings.max_usd_per_hour, uniform)
        allocation = allocate(market, seconds)
        rented: dict[object, list[Offer]] = {}
        for index, count in allocation.rented.items():
            rented.setdefault(supplies[index].pool, []).extend([offers[index]] * count)
        replicas = []
        for index, count in allocation.counts.items():
            if index < len(kept):
                replicas.append(kept[index].replace(count=count))
                continue
            column, template, phase = candidates[index - len(kept)]
            name = names[column.model]
            alike = Counter(tuple(rented[pool].pop() for pool in column.pools) for _ in range(count))
            for node_offers, copies in alike.items():
                replica = replica_of(template, name, phase, self.raters[name], node_offers)
                replicas.append(replica.replace(count=copies))
        ranked = sorted(merged(replicas), key=lambda replica: (names.index(replica.model), -replica.rate))
        return Outcome(allocation, ranked)


def merged(replicas: Sequence[Replica]) -> list[Replica]:
    alike: dict[str, Replica] = {}
    for replica in replicas:
        count = replica.count + (alike[replica.identity].count if replica.identity in alike else 0)
        alike[replica.identity] = alike.get(replica.identity, replica).replace(count=count)
    return list(alike.values())
