"""Estimating the least time that an untried backend could take, to spare the compiles that can't win."""

from functools import cached_property, partial

import torch

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.sizes import evaluate
from intarsia.placement.search.field import OUT_OF_TIME, Covering, LocalField
from intarsia.runtime.executable import EAGER, Choice, Executable
from intarsia.timing import quickest_ms
from intarsia.units import format_ms

# A trial that takes no more of the budget than this is made whatever the estimates say.
_NEGLIGIBLE_SHARE, _LEAST_TRIAL_S = 0.01, 2.0
# Below this, a call's time is that of its overheads.
_FEWEST_FLOPS = 5e7
# The product that sets the pace: its weights fit a cache, and each thread gets many rows.
_WIDTH, _ROWS_A_THREAD, _PACE_S = 768, 192, 0.04
# Runtimes differ little where products take this share of the time, since all multiply near the peak.
# None is then taken to be this much faster than the best of so many others.
_MOSTLY_PRODUCTS, _MOST_SURPRISE, _FEWEST_WITNESSES = 0.5, 1.25, 2


class Bounds:
    """They hold for backends that multiply in fp32 on this process's cores."""

    def __init__(self, field: LocalField, applies: bool) -> None:
        graph, sizes = field.graph, field.evidence.example.sizes
        products = (
            node
            for node in graph.nodes
            if (node.kind in operators.PRODUCTS or node.kind in operators.CONVOLUTIONS)
            and graph.is_typed(node)
            and graph.types[node.outputs[0]].dtype == torch.float32
        )
        self._field, self._flops = field, sum(evaluate(graph.flops(node), sizes) for node in products)
        self._applies = applies and self._flops >= _FEWEST_FLOPS

    def against_backend(self, name: str, compile_s: float) -> str:
        """Why it is not worth a trial, or nothing."""
        field = self._field
        rules_out = field.evidence.accuracy.rules_out
        may_round = any(c.rounds and not rules_out(c.precision) for c in field.support.choices(name))
        if may_round or not field.support.backends[name].multiplies_on_cores:
            return ""
        return self._against(compile_s, has_peak=True)

    def against_mixing(self) -> str:
        """Why the pieces of the backends that ran are not worth timing, or nothing."""
        guess = max((self._field.compile_guess(rival.cover) for rival in self._witnesses()), default=0.0)
        is_rounded = any(rival.cover and not rival.is_exact for rival in self._rivals())
        return "" if is_rounded or not guess else self._against(guess, has_peak=False)

    def _against(self, compile_s: float, has_peak: bool) -> str:
        field = self._field
        trial_s = max(compile_s + field.checking_s, _LEAST_TRIAL_S)
        if not self._applies or trial_s <= _NEGLIGIBLE_SHARE * field.budget_s:
            return ""
        # Only a leader that will stand may keep others out.
        while field.eligible and (estimate := self._estimate(leader := field.leaders[0], has_peak)):
            if field.stands(leader):
                return f"{OUT_OF_TIME}: estimated at over {estimate}"
        return ""

    def _estimate(self, leader: Covering, has_peak: bool) -> str:
        """A time that is more than the leader's, and its ground. Or nothing."""
        assert leader.latency is not None
        leader_ms = leader.latency.median
        if has_peak and self._products_ms > leader_ms:
            return f"{format_ms(self._products_ms)}, its products' time at the best rate measured in fp32"
        witnesses = self._witnesses()
        if len(witnesses) < _FEWEST_WITNESSES or self._products_ms < _MOSTLY_PRODUCTS * leader_ms:
            return ""
        best = min(witnesses, key=lambda rival: rival.relative)
        least_ms = leader_ms * best.relative / leader.relative / _MOST_SURPRISE
        return f"{format_ms(least_ms)}, from the time of {best.name}" if least_ms > leader_ms else ""

    def _rivals(self) -> list[Covering]:
        """The whole runs of the backends that the leader doesn't use."""
        field = self._field
        used = {EAGER.backend, *(choice.backend for leader in field.leaders[:1] for choice in leader.cover)}
        return [rival for choice, rival in field.whole.items() if choice.backend not in used]

    def _witnesses(self) -> list[Covering]:
        """Those of them that these bounds hold for too, and that left no node to eager."""
        backends = self._field.support.backends
        return [
            rival
            for rival in self._rivals()
            if rival.latency and rival.is_exact and not rival.outcome and len(set(rival.cover)) == 1
            if backends[rival.cover[0].backend].multiplies_on_cores
        ]

    @cached_property
    def _products_ms(self) -> float:
        """At the pace of an ideal product. PyTorch's counts too, since its BLAS may have a matrix unit."""
        field, rows = self._field, _ROWS_A_THREAD * torch.get_num_threads()
        x, weight = (torch.ones(n, _WIDTH, dtype=torch.float32, device="cpu") for n in (rows, _WIDTH))
        node = Node("product", "aten.linear.default", {"input": Ref("x"), "weight": Ref("w")}, ("y",))
        types = {name: TensorType(x.dtype, (_WIDTH if name == "w" else rows, _WIDTH)) for name in "xwy"}
        graph = Graph(("x",), (node,), ("y",), types, {"w": weight}, {}, x.device)
        # The first backend to run is the quickest to compile.
        ran = (c.backend for c, rival in field.whole.items() if rival.latency and not rival.outcome)
        first = next((name for name in ran if field.support.backends[name].runs_single_nodes), EAGER.backend)
        runs = (Executable(graph, (Choice(name),)) for name in dict.fromkeys((first, EAGER.backend)))
        ideal_ms = min(quickest_ms(partial(run, [x], {}), _PACE_S) for run in runs)
        return ideal_ms * self._flops / (2 * rows * _WIDTH**2)
