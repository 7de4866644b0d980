"""A made-up text through a model's step in one go: on PyTorch with no cache, and on the native kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from intarsia.graph import paged
from intarsia.graph.entry import solve_sizes
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.narrowing import without_unused
from intarsia.graph.paged import PAGE
from intarsia.native.host_target import host_target
from intarsia.native.program import Program
from intarsia.standalone.description import Generation, Method

# The text fills more than a page, and the logits of its last tokens are compared.
_TOKENS, _COMPARED = PAGE + 6, 6


@dataclass(frozen=True)
class StepTrial:
    generation: Generation
    ids: Tensor
    source: Tensor | None

    @classmethod
    def of(cls, generation: Generation) -> "StepTrial":
        random = torch.Generator().manual_seed(0)
        options: dict[str, Any] = {"generator": random, "device": "cpu"}
        count = min(_TOKENS, generation.most_tokens or _TOKENS, generation.rope_switch or _TOKENS)
        ids = torch.randint(generation.vocabulary, (1, count), **options)
        if not (generation.encode and (port := generation.source)):
            return cls(generation, ids, None)
        ranges = generation.encode.variants[0].graph.ranges
        shape = port.kind.shape_at(
            {name: min(max(_TOKENS, x.low), x.high or _TOKENS) for name, x in ranges.items()}
        )
        if port.kind.dtype.is_floating_point:
            return cls(generation, ids, torch.randn(shape, dtype=port.kind.dtype, **options))
        # The encoder's vocabulary may be the smaller.
        return cls(generation, ids, torch.randint(min(generation.vocabulary, 64), shape, **options))

    @property
    def compared(self) -> int:
        return min(_COMPARED, self.ids.shape[1])

    def pytorchs_logits(self) -> Tensor:
        """On the step's own weights, with inputs, keys and values that are not rounded."""
        inputs, of_source = self.inputs(), {}
        if encode := self.generation.encode:
            graph = encode.variants[0].graph
            stores = [node for node in graph.nodes if node.kind == paged.STORE]
            names = tuple(node[part].name for node in stores for part in ("key", "value"))
            found = _called(graph, Interpreter(without_unused(replace(graph, outputs=names))), inputs)
            of_source = {node["start"]: found[2 * n : 2 * n + 2] for n, node in enumerate(stores)}
        graph = self.generation.step.variants[0].graph
        plain = _without_cache(graph, self.ids.shape[1], of_source)
        return _called(graph, Interpreter(plain), inputs)[0].view(self.compared, -1)

    def native_logits(self) -> Tensor:
        def run(method: Method) -> list[Tensor]:
            (variant,) = method.variants
            return _called(variant.graph, Program(variant.graph, variant.precisions, host_target()), inputs)

        inputs = self.inputs()
        if self.generation.encode:
            run(self.generation.encode)
        return run(self.generation.step)[0].view(self.compared, -1)

    def inputs(self) -> dict[str, Tensor]:
        """By the names of the step's and the encoder's. `source_runs` is for the encoder."""
        count, keys = self.ids.shape[1], self.generation.source_keys(self.source)
        first, end = -(-keys // PAGE), -(-keys // PAGE) - (-count // PAGE)
        positions = torch.arange(count, device="cpu")
        return {
            "ids": self.ids,
            "positions": positions[None],
            "wanted": positions[-self.compared :],
            "horizon": positions[0],
            "cache": torch.zeros(end * self.generation.page_words, dtype=torch.int32, device="cpu"),
            "runs": torch.tensor([[count, count, *range(first, end)]], dtype=torch.int32, device="cpu"),
            "source_runs": torch.tensor([[keys, keys, *range(first)]], dtype=torch.int32, device="cpu"),
            **({} if self.source is None else {"source": self.source}),
        }


def _called(graph: Graph, run: Callable[..., list[Tensor]], named: Mapping[str, Tensor]) -> list[Tensor]:
    if "ids" in graph.inputs:
        named = {**named, "source_runs": named["source_runs"].clone()}
        named["source_runs"][0, 0] = named["ids"].shape[1]
    inputs = [named[name] for name in graph.inputs]
    return run(inputs, solve_sizes([graph.types[name] for name in graph.inputs], inputs))


def _without_cache(step: Graph, tokens: int, of_source: Mapping[int, Sequence[Tensor]]) -> Graph:
    """For a whole text. `of_source` has the source's keys and values, by where a layer's start in a page."""
    weights, types = dict(step.weights), dict(step.types)

    def constant(name: str, tensor: Tensor) -> Ref:
        weights[name], types[name] = tensor, TensorType(tensor.dtype, tuple(tensor.shape))
        return Ref(name)

    def plain(node: Node) -> Node:
        arguments = {"query": node["query"], "scale": node["scale"], "enable_gqa": True}
        if node["causal"]:
            store = step.makers[node["stored"].name]
            mask = _mask(tokens, node["window"], weights[node["bias"].name] if node["bias"] else None)
            arguments |= {"key": store["key"], "value": store["value"]}
            arguments["attn_mask"] = constant(f"{node.name}/mask", mask)
        else:
            for part, tensor in zip(("key", "value"), of_source[node["start"]], strict=True):
                arguments[part] = constant(f"{node.name}/{part}", tensor)
        return replace(node, op="aten.scaled_dot_product_attention.default", arguments=arguments)

    nodes = tuple(plain(node) if node.kind == paged.ATTEND else node for node in step.nodes)
    return without_unused(replace(step, nodes=nodes, outputs=step.outputs[:1], weights=weights, types=types))


def _mask(tokens: int, window: int, bias: Tensor | None) -> Tensor:
    places = torch.arange(tokens, device="cpu")
    distances = places[:, None] - places
    bias = torch.zeros(1, 1, dtype=torch.float32, device="cpu") if bias is None else bias
    scores = bias[:, distances.clamp(0, bias.shape[1] - 1)]
    return scores.masked_fill((distances < 0) | (distances >= (window or tokens)), -torch.inf)[None]
