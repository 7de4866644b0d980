"""For one model and phase, the best layout of each small set of nodes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from intarsia import files
from intarsia.fleet.costs import capacity
from intarsia.fleet.costs.capacity import Phase
from intarsia.fleet.costs.rater import Rater
from intarsia.fleet.inputs.prices import NodeKind, Offer
from intarsia.fleet.plan import Replica, ReplicaStage
from intarsia.fleet.planner.layouts import Assignment, best_rates, layout_with

MOST_STAGES = 8
_MOST_SETS = 100_000
_SETS_AT_ONCE = 2048
# A pipeline must beat the replicas that its nodes could be instead by this much.
_WORTH_A_PIPELINE = 1.001


class Template(NamedTuple):
    """`nodes` are indices of kinds, in order. A `tp` of 0 stands for all of each node's GPUs."""

    nodes: tuple[int, ...]
    rate: float
    tp: int
    stages: int
    setting: int
    is_stock: bool


class Limits(NamedTuple):
    """The most nodes in a layout that stock vLLM runs, and in one with mixed stages."""

    nodes: int
    mixed_nodes: int

    def within_reach(self, kinds: Sequence[NodeKind]) -> "Limits":
        def most(wanted: int, choices: int) -> int:
            counts = [n for n in range(1, wanted + 1) if math.comb(choices + n - 1, n) <= _MOST_SETS]
            return max(counts, default=wanted)

        alike = max(sum(kind.gpus == other.gpus for other in kinds) for kind in kinds)
        return Limits(most(self.nodes, alike), most(self.mixed_nodes, len(kinds)))


def templates_for(rater: Rater, kinds: Sequence[NodeKind], phase: Phase, limits: Limits) -> list[Template]:
    """Without those whose nodes do as well apart, which loses nothing. They are cached."""
    question = rater.service, kinds, phase, limits, rater.cost_model.measurements
    key = files.digest(_model_version(), *map(repr, question))
    if (stored := files.recall("templates", key)) is not None:
        return [Template(tuple(nodes), *rest) for nodes, *rest in stored]
    best: dict[tuple[int, ...], Template] = {}
    for template in itertools.chain(
        _on_one_node(rater, kinds, phase), _across_nodes(rater, kinds, phase, limits)
    ):
        if template.rate > (_WORTH_A_PIPELINE * best[template.nodes].rate if template.nodes in best else 0):
            best[template.nodes] = template

    def either_way(nodes: tuple[int, ...]) -> float:
        return max(apart(nodes), best[nodes].rate if nodes in best else 0)

    @functools.cache
    def apart(nodes: tuple[int, ...]) -> float:
        parts = {part for n in range(1, len(nodes) // 2 + 1) for part in itertools.combinations(nodes, n)}
        return max((either_way(part) + either_way(_without(nodes, part)) for part in parts), default=0)

    kept = [template for nodes, template in best.items() if template.rate > _WORTH_A_PIPELINE * apart(nodes)]
    files.remember("templates", key, kept)
    return kept


def replica_of(
    template: Template, model: str, phase: Phase, rater: Rater, offers: Sequence[Offer]
) -> Replica:
    """`offers` has one for each of the template's nodes."""
    kinds, layers = [offer.kind for offer in offers], rater.service.shape.layers
    widths = [template.tp or kind.gpus for kind in kinds]
    per_node = template.stages if len(kinds) == 1 else kinds[0].gpus // widths[0]
    groups = [Assignment(layers, (0,))]
    if len(kinds) > 1:
        tables = {}
        for node, (kind, tp) in enumerate(zip(kinds, widths, strict=True)):
            table = _node_table(rater, kind, tp, template.stages, phase)
            tables[node] = [0, *table[template.setting].tolist()]
        layout = layout_with(layers, list(tables), tables, template.stages // per_node)
        groups = _with_at_least(per_node, sorted(layout.stages, key=lambda stage: stage.nodes))
    stages = [
        ReplicaStage(
            layers=(held + part) // per_node,
            nodes=nodes,
            instances=tuple(offers[node].instance_type for node in nodes),
            gpus=tuple(kinds[node].gpu.name for node in nodes),
            tensor_parallel=tuple(widths[node] for node in nodes),
        )
        for held, nodes in groups
        for part in range(per_node)
    ]
    replica = Replica(
        model=model,
        count=1,
        instances=tuple(offer.instance_type for offer in offers),
        region=offers[0].region,
        stages=tuple(stages),
        rate=template.rate,
        usd_per_hour=sum(offer.usd_per_hour for offer in offers),
        phase=phase,
        copies=kinds[0].gpus // (widths[0] * per_node),
        max_sequences=1,
        chunk_tokens=capacity.SETTINGS[template.setting][0],
        runs_on_stock_vllm=template.is_stock and phase == "both",
    )
    members, service = rater.members(replica, kinds), rater.service
    sequences = min(capacity.most_sequences(unit, service, held) / share for unit, held, share in members)
    rests_on = [
        f"{kind.gpu.name}: {rater.cost_model.evidence(service.shape, kind.gpu, tp)}"
        for kind, tp in zip(kinds, widths, strict=True)
    ]
    if len(stages) > 1:
        rests_on.append("pipelines: no measurement")
    if phase != "both":
        rests_on.append("split phases: no measurement")
    return replica.replace(max_sequences=int(sequences), rests_on=tuple(dict.fromkeys(rests_on)))


def _on_one_node(rater: Rater, kinds: Sequence[NodeKind], phase: Phase) -> Iterator[Template]:
    layers = rater.service.shape.layers
    for index, kind in enumerate(kinds):
        for stages, tp in itertools.product(range(1, min(MOST_STAGES, layers) + 1), rater.widths(kind)):
            if kind.gpus % (tp * stages) == 0:
                rates = rater.table(kind, tp, stages, False, phase)[:, (layers - 1) // stages]
                setting, copies = int(_best_setting(rates)), kind.gpus // (tp * stages)
                yield Template((index,), float(rates[setting]) * copies, tp, stages, setting, is_stock=True)


def _across_nodes(
    rater: Rater, kinds: Sequence[NodeKind], phase: Phase, limits: Limits
) -> Iterator[Template]:
    """vLLM gives every node as many GPUs, every stage as many, and a stage to one node."""
    families: dict[tuple[int, int, str, bool], list[int]] = {}
    for index, kind in enumerate(kinds):
        for tp in rater.widths(kind):
            families.setdefault((tp, kind.gpus // tp, kind.gpu.vendor, kind.gpu.has_bf16), []).append(index)
    for (tp, per_node, *_), members in families.items():
        most_nodes = min(limits.nodes, min(MOST_STAGES, rater.service.shape.layers) // per_node)
        for count in range(2, most_nodes + 1):
            alone = [[node] for node in range(count)]
            yield from _screen(rater, kinds, members, tp, count * per_node, [alone], phase)
    members = [index for index, kind in enumerate(kinds) if kind.gpus in rater.widths(kind)]
    for count in range(2, limits.mixed_nodes + 1):
        for stages in range(2, count + 1):
            patterns = [pattern for pattern in _partitions(list(range(count))) if len(pattern) == stages]
            yield from _screen(rater, kinds, members, 0, stages, patterns, phase)


def _screen(
    rater: Rater,
    kinds: Sequence[NodeKind],
    members: Sequence[int],
    tp: int,
    stages: int,
    patterns: Sequence[Sequence[Sequence[int]]],
    phase: Phase,
) -> Iterator[Template]:
    """Every set of these kinds, with its nodes grouped into stages in each of these patterns."""
    tables = {at: _node_table(rater, kinds[at], tp or kinds[at].gpus, stages, phase) for at in members}
    if not (members := [index for index in members if tables[index].any()]):
        return
    table, layers = np.array([tables[index] for index in members]), rater.service.shape.layers
    reach = table.any(axis=1).sum(axis=1)
    table = table[..., : reach.max()]
    size = sum(map(len, patterns[0]))
    sets = np.array(list(itertools.combinations_with_replacement(range(len(members)), size)))
    sets = sets[reach[sets].sum(axis=1) >= layers]
    for start in range(0, len(sets), _SETS_AT_ONCE):
        batch = sets[start : start + _SETS_AT_ONCE]
        by_pattern = [
            best_rates(layers, [table[batch[:, group]].sum(axis=1) for group in pattern])
            for pattern in patterns
        ]
        rates = np.maximum.reduce(by_pattern)
        # Only alike stages each keep their own pace.
        rates[(batch[:, 0] != batch[:, -1]) | (batch.shape[1] > len(patterns[0])), : len(capacity.CHUNKS)] = 0
        rows = np.array(members)[batch].tolist(), rates.tolist(), _best_setting(rates).tolist()
        for nodes, by_setting, setting in zip(*rows, strict=True):
            yield Template(tuple(nodes), by_setting[setting], tp, stages, setting, bool(tp))


def _node_table(rater: Rater, kind: NodeKind, tp: int, stages: int, phase: Phase) -> NDArray[np.float32]:
    """By the layers on the whole node, which may run several of the stages."""
    per_stage = rater.table(kind, tp, stages, True, phase)
    return per_stage[:, np.arange(per_stage.shape[1]) // (kind.gpus // tp)]


def _best_setting(rates: NDArray[np.float32]) -> NDArray[np.intp]:
    """Among equals, the one whose chunk is nearest the middle, and so has room on both sides."""
    order = np.argsort([abs(math.log(chunk / 1500)) for chunk, _ in capacity.SETTINGS], kind="stable")
    return order[rates[..., order].argmax(axis=-1)]


def _with_at_least(least: int, stages: Sequence[Assignment]) -> list[Assignment]:
    """Each of a node's own stages needs a layer."""
    held = [stage.layers for stage in stages]
    while min(held) < least:
        held[held.index(max(held))] -= 1
        held[held.index(min(held))] += 1
    return [Assignment(layers, stage.nodes) for layers, stage in zip(held, stages, strict=True)]


def _partitions(items: list[int]) -> Iterator[list[list[int]]]:
    if not items:
        yield []
        return
    for rest in _partitions(items[1:]):
        yield [items[:1], *rest]
        yield from ([*rest[:at], items[:1] + rest[at], *rest[at + 1 :]] for at in range(len(rest)))


def _without(nodes: tuple[int, ...], part: tuple[int, ...]) -> tuple[int, ...]:
    left = list(nodes)
    for node in part:
        left.remove(node)
    return tuple(left)


@functools.cache
def _model_version() -> str:
    """Cached templates are as old as the code and the constants that made them."""
    fleet = Path(__file__).parents[1]
    sources = [fleet / "constants.json", *fleet.glob("costs/*.py"), *fleet.glob("planner/*.py")]
    return files.digest([source.read_text() for source in sorted(sources)])
