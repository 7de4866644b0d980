"""Writing an artifact. `docs/artifact.md` describes the format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from intarsia.errors import warn_of_fallback
from intarsia.graph import narrow
from intarsia.graph.codec import encode_entry
from intarsia.graph.copies import HALF, identity, named_tensors
from intarsia.graph.entry import SpotCheck
from intarsia.graph.ir import Graph, Origin
from intarsia.graph.residence import mapping_of
from intarsia.runtime import archive, shards
from intarsia.runtime.entrypoint import BaseEntryPoint
from intarsia.runtime.identity import Identity, merges_of
from intarsia.runtime.plan import WHOLE, Plan

_SHARD_BYTES = 64 * 2**20


def save(
    path: Path,
    plan: Plan,
    model_identity: Identity,
    entry_points: Mapping[str, BaseEntryPoint],
    model: nn.Module | None,
    compact: bool = False,
) -> None:
    if model is not None:
        model_identity = replace(model_identity, merges=merges_of(model))
    store = _Store(model_identity.dtype)
    # What stays in Python gets its code from the user's model, and its weights from the file.
    in_python = named_tensors(model) if model is not None and plan.needs_model else {}
    graphs = [point.entry.graph for point in entry_points.values()]
    needed = {identity(weight) for graph in graphs for weight in graph.weights.values()}
    origins = [
        {
            name: origin
            for name, origin in graph.origins.items()
            if not compact or identity(origin.tensor) in needed
        }
        for graph in graphs
    ]
    if (
        compact
        and sum(map(len, origins)) == sum(len(graph.origins) for graph in graphs)
        and not _is_compact(graphs)
    ):
        warn_of_fallback(
            "compact leaves nothing out, since this plan runs on the model's own weights. A model that "
            "generates gets rounded ones with max_kl."
        )
    manifest: dict[str, Any] = {
        "written_by": {"intarsia": version("intarsia"), "torch": str(torch.__version__)},
        "plan": plan.to_dict(),
        "model": model_identity.to_json(),
        "model_tensors": store.add("", in_python),
        "entries": {
            name: {
                **encode_entry(point.entry),
                **_stored_weights(name.removesuffix(WHOLE), point.entry.graph, kept, store),
                "state": store.add(name.removesuffix(WHOLE), point.state),
                "balances": store.add(f"{name}/balance/", point.entry.graph.balances),
                "spot_check": point.entry.spot_check and _stored_check(name, point.entry.spot_check, store),
            }
            for (name, point), kept in zip(entry_points.items(), origins, strict=True)
        },
    }
    processor = ((f"processor/{name}", content) for name, content in model_identity.processor_files.items())
    archive.write(path, manifest, itertools.chain(store.members(), processor))


def _is_compact(graphs: Sequence[Graph]) -> bool:
    return any(
        n.kind == narrow.LINEAR and n["weights"].name not in g.origins for g in graphs for n in g.nodes
    )


def _stored_weights(
    prefix: str, graph: Graph, origins: Mapping[str, Origin], store: "_Store"
) -> dict[str, Any]:
    """Weights of 12 or 16 bits are left out if their originals are there, since packing them is quick."""
    quick = {n["weights"].name for n in graph.nodes if n.kind == narrow.LINEAR and n["weight_bits"] > 8}
    weights = {name: x for name, x in graph.weights.items() if name not in quick or name not in origins}
    stored: dict[str, Any] = {"weights": store.add(prefix, weights)}
    if origins:
        keys = store.add(prefix, {origin.name: origin.tensor for origin in origins.values()})
        stored["origins"] = {name: [o.name, keys[o.name], o.is_transposed] for name, o in origins.items()}
    return stored


def _stored_check(entry: str, check: SpotCheck, store: "_Store") -> dict[str, Any]:
    def keys(part: object, tensors: Sequence[torch.Tensor]) -> list[str]:
        named = {str(index): tensor for index, tensor in enumerate(tensors)}
        return list(store.add(f"{entry}/check/{part}/", named).values())

    return {
        **vars(check),
        "inputs": [keys(call, tensors) for call, tensors in enumerate(check.inputs)],
        "answers": keys("answers", check.answers),
    }


class _Store:
    """Each tensor once, under the first name that it is known by."""

    def __init__(self, model_dtype: torch.dtype) -> None:
        self._model_dtype = model_dtype
        self._tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[object, str] = {}

    def add(self, prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        keys = {}
        for name, tensor in tensors.items():
            key = self._keys.get(prefix + name) or self._keys.setdefault(identity(tensor), prefix + name)
            keys[name] = self._keys[prefix + name] = key
            self._tensors.setdefault(key, tensor)
        return keys

    def members(self) -> Iterator[tuple[str, archive.Content]]:
        for mapping in set(map(mapping_of, self._tensors.values())):
            if isinstance(mapping, archive.Mapped):
                mapping.confirm_unchanged()
        groups: list[list[str]] = []
        room = 0
        for key, tensor in self._tensors.items():
            if tensor.nbytes > room or not groups:
                groups.append([])
                room = _SHARD_BYTES
            groups[-1].append(key)
            room -= tensor.nbytes
        for number, keys in enumerate(groups):
            yield (
                f"weights/{number}.safetensors",
                shards.encode({key: self._stored(key) for key in keys}),
            )

    def _stored(self, key: str) -> shards.Stored:
        tensor, half = self._tensors[key], self._model_dtype
        # The graph of a half-precision model may hold its weights widened to fp32.
        may_narrow = half in HALF and tensor.dtype == torch.float32
        fits = may_narrow and all(
            torch.equal(part.to(half).float(), part) for part in shards.in_parts(tensor)
        )
        return shards.Stored(tensor, half if fits else tensor.dtype)
