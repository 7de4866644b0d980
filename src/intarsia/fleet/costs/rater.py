"""Rating nodes and replicas for one model."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from intarsia.fleet.costs import capacity, steps
from intarsia.fleet.costs.capacity import Phase, Unit
from intarsia.fleet.costs.measurements import CostModel
from intarsia.fleet.inputs.demand import Service
from intarsia.fleet.inputs.prices import NodeKind
from intarsia.fleet.plan import Replica

# vLLM needs compute capability 7.5.
_TOO_OLD = ("V100-16GB", "V100-32GB")
_NETWORK_SHARE = 0.8


class Member(NamedTuple):
    """One node's part in one stage. `share` is the part of the requests that it takes."""

    unit: Unit
    layers: int
    share: float


class Rater:
    def __init__(self, service: Service, cost_model: CostModel) -> None:
        self.service, self.cost_model = service, cost_model
        self.table = functools.cache(self._table)

    def refusal(self, kind: NodeKind) -> str | None:
        shape = self.service.shape
        if kind.gpu.name in _TOO_OLD:
            return "vLLM no longer runs on it"
        formats = {shape.expert_format, shape.dense_format, self.service.cache_format}
        if not kind.gpu.has_bf16 and (shape.needs_bf16 or formats & {"fp8", "fp4"}):
            return "the model needs a GPU with bf16"
        return None

    def widths(self, kind: NodeKind) -> list[int]:
        """The degrees of tensor parallelism that use the whole node."""
        divisors = [tp for tp in range(1, kind.gpus + 1) if kind.gpus % tp == 0 and not self.refusal(kind)]
        return [tp for tp in divisors if self.service.shape.splits_over(tp)]

    def unit(self, kind: NodeKind, tp: int, stages: int, spans_nodes: bool) -> Unit:
        shape, gpu = self.service.shape, kind.gpu
        shard = steps.shard_of(shape, gpu, tp, cache_format=self.service.cache_format)
        link = _network(kind) if spans_nodes else steps.peer_bytes_per_ms(gpu)
        return Unit(shard, self.cost_model.constants(shape, gpu, tp), stages, link)

    def _table(
        self, kind: NodeKind, tp: int, stages: int, spans_nodes: bool, phase: Phase
    ) -> NDArray[np.float32]:
        """One stage's rates for each setting, and for 1, 2, ... layers. They never rise with the layers."""
        unit, layers = self.unit(kind, tp, stages, spans_nodes), self.service.shape.layers
        table, held = np.zeros((len(capacity.SETTINGS), layers), np.float32), np.arange(1, layers + 1)
        if spans_nodes:
            held = held[unit.sequences(held, self.service.max_tokens) >= 1]
        else:
            # Within a node, the stages are alike and so as equal as can be.
            held = held[[(layers - 1) // stages]]
        if len(held):
            # All of a node's GPUs hand their caches over through its one network.
            table[:, held - 1] = capacity.rates(unit, self.service, phase, held, kind.gpus / _network(kind))
        if spans_nodes:
            return np.minimum.accumulate(table, axis=1)
        return np.maximum.accumulate(table[:, ::-1], axis=1)[:, ::-1]

    def stage_rates(self, replica: Replica, kinds: Sequence[NodeKind]) -> list[list[float]]:
        """For each stage, the rate of each of its nodes, at the pace that suits the replica best."""
        chunk = min(capacity.CHUNKS, key=lambda tokens: abs(tokens - replica.chunk_tokens))
        rates = []
        for stage in replica.stages:
            tables = [
                self.table(kinds[node], tp, len(replica.stages), len(kinds) > 1, replica.phase)
                for node, tp in zip(stage.nodes, stage.tensor_parallel, strict=True)
            ]
            rates.append(np.array([table[:, stage.layers - 1] for table in tables]))
        is_alike = len(set(kinds)) == 1 and all(len(stage.nodes) == 1 for stage in replica.stages)
        allowed = np.array([tokens == chunk and bool(pace or is_alike) for tokens, pace in capacity.SETTINGS])
        setting = (np.minimum.reduce([by_node.sum(axis=0) for by_node in rates]) * allowed).argmax()
        return [(by_node[:, setting] * allowed[setting]).tolist() for by_node in rates]

    def rate(self, replica: Replica, kinds: Sequence[NodeKind]) -> float:
        return replica.copies * min(map(sum, self.stage_rates(replica, kinds)))

    def members(self, replica: Replica, kinds: Sequence[NodeKind]) -> list[Member]:
        members = []
        for stage, rates in zip(replica.stages, self.stage_rates(replica, kinds), strict=True):
            for node, tp, rate in zip(stage.nodes, stage.tensor_parallel, rates, strict=True):
                unit = self.unit(kinds[node], tp, len(replica.stages), len(kinds) > 1)
                share = rate / sum(rates) if all(rates) else 1 / len(rates)
                members.append(Member(unit, stage.layers, share))
        return members

    def handover_ms_per_token(self, replica: Replica, kinds: Sequence[NodeKind]) -> float:
        context, members = self.service.lengths.input, self.members(replica, kinds)
        nodes = [kinds[node] for stage in replica.stages for node in stage.nodes]
        sent = (member.layers * member.unit.shard.cache_bytes(context) / context for member in members)
        return max(nbytes * kind.gpus / _network(kind) for nbytes, kind in zip(sent, nodes, strict=True))


def _network(kind: NodeKind) -> float:
    return _NETWORK_SHARE * kind.network_gbit * 1e6 / 8
