"""Giving each device its stages, and only the weights that those read."""

import contextvars
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch

from intarsia.distributed.crew import Crew
from intarsia.distributed.wiring import Wiring, wire
from intarsia.graph.codec import encode_graph
from intarsia.graph.copies import identity
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node
from intarsia.runtime.executable import Choice
from intarsia.runtime.layout import Route

_PARCEL_BYTES = 2**25
T = TypeVar("T")


@dataclass(eq=False)
class Deployed:
    """A route that the workers have compiled. `choices` says what really runs each node."""

    key: int
    route: Route
    devices: Sequence[int]
    wirings: Mapping[int, Wiring]
    choices: Mapping[Node, Choice]
    weights: Mapping[int, set[str]]


def weight_keys(graph: Graph) -> dict[str, str]:
    """One name for each weight and all that are tied to it."""
    first: dict[object, str] = {}
    return {name: first.setdefault(identity(weight), name) for name, weight in graph.weights.items()}


def on_each(devices: Iterable[int], work: Callable[[int], T]) -> dict[int, T]:
    """At the same time, since each call only waits for a worker."""
    devices = list(dict.fromkeys(devices))
    pool, context = ThreadPoolExecutor(len(devices) or 1), contextvars.copy_context()
    try:
        results = pool.map(lambda device: context.copy().run(work, device), devices)
        return dict(zip(devices, results, strict=True))
    finally:
        # After Ctrl-C, these threads end only once the crew is closed.
        pool.shutdown(wait=False)


class Deployer:
    """`entry`'s graph has its constants folded. `names` are the devices as the routes call them."""

    def __init__(self, crew: Crew, entry: Entry, names: Sequence[str]) -> None:
        self._crew, self._entry, self._names, self._keys = crew, entry, list(names), itertools.count()
        graph = entry.graph
        self._weight_keys = weight_keys(graph)
        balances = {f"balance/{name}": balance for name, balance in graph.balances.items()}
        self._tensors = {**graph.weights, **balances}
        self._deployed: list[Deployed] = []
        self.held: list[set[str]] = [set() for _ in names]

    def deploy(self, route: Route, instead_of: Sequence[Deployed] = ()) -> Deployed:
        """What it replaces is dropped first, so that the two never need memory at once."""
        graph = self._entry.graph
        nodes = {node.name: node for node in graph.nodes}
        regions = [
            graph.region([nodes[n] for piece in stage.pieces for n in piece.nodes]) for stage in route.stages
        ]
        devices = [self._names.index(stage.device) for stage in route.stages]
        key, wirings = next(self._keys), wire(self._entry, regions, devices)
        specs: dict[int, list[dict[str, Any]]] = {device: [] for device in devices}
        weights: dict[int, set[str]] = {device: set() for device in devices}
        for number, (stage, region) in enumerate(zip(route.stages, regions, strict=True)):
            stored = {name: self._weight_keys[name] for name in region.weights}
            balances = {name: f"balance/{name}" for name in region.weights if name in graph.balances}
            wishes = [(piece.backend, piece.precision) for piece in stage.pieces for _ in piece.nodes]
            spec = {"wiring": asdict(wirings[number]), "graph": encode_graph(region), "wishes": wishes}
            specs[devices[number]].append({**spec, "weights": stored, "balances": balances})
            weights[devices[number]].update(stored.values(), balances.values())
        if instead_of:
            self.keep_only([deployed for deployed in self._deployed if deployed not in instead_of], weights)

        def load(device: int) -> list[Any]:
            self._send(device, weights[device])
            return self._crew.ask(device, "load", route=key, stages=specs[device])

        granted = on_each(devices, load)
        choices = {
            node: Choice(*choice)
            for device, region in zip(devices, regions, strict=True)
            for node, choice in zip(region.nodes, granted[device].pop(0), strict=True)
        }
        self._deployed.append(Deployed(key, route, devices, wirings, choices, weights))
        return self._deployed[-1]

    def keep_only(self, kept: Sequence[Deployed], coming: Mapping[int, set[str]] | None = None) -> None:
        self._deployed = list(kept)
        routes = [deployed.key for deployed in kept]
        needs = [*(deployed.weights for deployed in kept), coming or {}]
        for device, held in enumerate(self.held):
            held &= {key for need in needs for key in need.get(device, ())}
            self._crew.ask(device, "keep_only", routes=routes, weights=sorted(held))

    def _send(self, device: int, keys: set[str]) -> None:
        parcel: dict[str, torch.Tensor] = {}
        missing = sorted(keys - self.held[device])
        for key in missing:
            parcel[key] = self._tensors[key]
            if key == missing[-1] or sum(tensor.nbytes for tensor in parcel.values()) > _PARCEL_BYTES:
                self._crew.ask(device, "store", parcel)
                self.held[device].update(parcel)
                parcel = {}
