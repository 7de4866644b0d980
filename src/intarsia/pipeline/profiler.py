"""Timing each kind of layer with the code that will train it."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.hardware import memory
from intarsia.hf.sources import load_source
from intarsia.pipeline.backward import Run, as_leaf, each, tensors_in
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
            medians = (round(statistics.median(rounds), 3) for rounds in time_in_sequence(calls, seconds))
        times = {layer: (next(medians), next(medians), next(medians)) for layer in self._inputs}
        pairs = zip(self._chain.names, self._stand_ins, strict=True)
        return [Layer(name, *times[first], *self._sizes[first]) for name, first in pairs]

    def _start(self, layer: int) -> Run:
        value = each(self._inputs[layer], as_leaf) if layer else self._inputs[layer]
        forward = partial(self._chain.run, layer, context=self._context)
        return Run(forward, value, not layer, self._dtype, self._device)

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
        inputs = source.example[0] if source.example else ()
        if not isinstance(source.model, nn.Sequential) or len(inputs) != 1:
            raise InputError(f"{model} must return an nn.Sequential and its one input.")
        return Profiler(Modules(source.model.train(), _mean, device), (inputs[0], None), device, dtype)
    chain = LanguageModel(model, device)
    length = min(length, chain.stack.max_length or length)
    ids = torch.randint(chain.stack.embedding.num_embeddings, (rows, length))
    return Profiler(chain, {"input_ids": ids, "labels": ids}, device, dtype)


def _mean(output: object, _: object) -> Tensor:
    leaves = [leaf for leaf in _pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
    return torch.stack([leaf.float().mean() for leaf in leaves]).sum()
