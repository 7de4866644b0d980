"""Timing each kind of layer with the code that will train it."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.hardware import memory
from intarsia.hf.sources import load_source
from intarsia.pipeline.backward import Run, each, tensors_in
from intarsia.pipeline.chains import Chain, LanguageModel, Modules
from intarsia.pipeline.profile import Layer
from intarsia.timing import finished, time_in_sequence

Tensor = torch.Tensor


class Profiler:
    """Only the first layer of each kind is loaded, and stands for the rest."""

    def __init__(self, chain: Chain, microbatch: object, device: torch.device, dtype: torch.dtype) -> None:
        self._chain, self._device, self._dtype = chain, device, dtype
        firsts: dict[object, int] = {}
        self._stand_ins = [firsts.setdefault(kind, layer) for layer, kind in enumerate(chain.kinds)]
        chain.load(list(firsts.values()))
        step = chain.read([microbatch], 1)
        self._context, self._inputs, self._sizes = step.contexts[0], {}, {}
        value = step.inputs[0]
        for layer in firsts.values():
            self._inputs[layer] = value
            try:
                value, self._sizes[layer] = self._measure_sizes(layer)
            except IntarsiaError:
                raise
            except Exception as error:
                raise InputError(f"Layer {chain.names[layer]} failed with {summarize(error)}") from error

    def measure(self, seconds: float) -> list[Layer]:
        calls = [finished(call, self._device) for layer in self._inputs for call in self._calls(layer)]
        with memory.keeping_the_heap(), torch.enable_grad():
            medians = iter(
                [round(statistics.median(rounds_ms), 3) for rounds_ms in time_in_sequence(calls, seconds)]
            )
        rows = {
            layer: Layer("", next(medians), next(medians), next(medians), *self._sizes[layer])
            for layer in self._inputs
        }
        return [
            replace(rows[stand_in], layer=name)
            for stand_in, name in zip(self._stand_ins, self._chain.names, strict=True)
        ]

    def _start(self, layer: int) -> Run:
        value = self._inputs[layer]
        fresh = (
            each(value, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
            if layer
            else value
        )
        return Run(
            lambda given: self._chain.run(layer, given, self._context),
            fresh,
            not layer,
            self._dtype,
            self._device,
        )

    def _calls(self, layer: int) -> list[Callable[[], object]]:
        runs: list[Run] = []
        gradients = tuple(torch.ones_like(output) for output in tensors_in(self._start(layer).take_output()))
        return [
            lambda: runs.append(self._start(layer)),
            lambda: runs[-1].input_gradient(gradients),
            lambda: runs.pop().weight_gradient(),
        ]

    def _measure_sizes(self, layer: int) -> tuple[Any, tuple[int, int, int]]:
        """Its output, and its activation, state and output bytes."""
        tensors, saved = self._chain.tensors(layer).values(), {}
        weights = {tensor.untyped_storage().data_ptr() for tensor in tensors}

        def note(tensor: Tensor) -> Tensor:
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = self._start(layer).take_output()
        state = sum(tensor.nbytes * (4 if tensor.requires_grad else 1) for tensor in tensors)
        return output, (sum(saved.values()), state, sum(tensor.nbytes for tensor in tensors_in(output)))


def profiler_for(model: str, rows: int, length: int, device: torch.device, dtype: torch.dtype) -> Profiler:
    """`file.py:function` gives an `nn.Sequential` and one microbatch's input.

    Its loss is taken to be cheap.
    """
    if ".py:" in model:
        source = load_source(model)
        if (
            not isinstance(source.model, nn.Sequential)
            or source.example is None
            or len(source.example[0]) != 1
        ):
            raise InputError(f"{model} must return an nn.Sequential and its one input.")
        return Profiler(
            Modules(source.model.train(), _mean, device), (source.example[0][0], None), device, dtype
        )
    chain = LanguageModel(model, device)
    ids = torch.randint(
        chain.stack.embedding.num_embeddings, (rows, min(length, chain.stack.max_length or length))
    )
    return Profiler(chain, {"input_ids": ids, "labels": ids}, device, dtype)


def _mean(output: object, _: object) -> Tensor:
    return torch.stack(
        [leaf.float().mean() for leaf in _pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
    ).sum()
