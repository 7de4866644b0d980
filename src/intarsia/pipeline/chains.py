"""A model as a chain of layers that ends in a loss: a Hugging Face causal LM, or the user's own modules."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree

from intarsia import files
from intarsia.errors import InputError
from intarsia.training.anatomy import Call
from intarsia.training.batches import count_targets, read_batches
from intarsia.training.pretrained import WEIGHTS, Pretrained, is_weights_file
from intarsia.training.stack import Inputs, LayerStack
from intarsia.training.tensors import Fill, Spec, write_tensors

Tensor = torch.Tensor


@dataclass(frozen=True)
class Step:
    """A step's microbatches, each with its first layer's input. `signature` must be the same on all ranks."""

    inputs: Sequence[Any]
    contexts: Sequence[Any]
    tokens: int
    targets: int
    signature: int


@dataclass
class _Microbatch:
    inputs: Inputs
    step_targets: int
    calls: list[Call] = field(default_factory=list)


class LanguageModel:
    def __init__(self, model: object, device: torch.device) -> None:
        self.stack = stack = LayerStack(Pretrained(model), device, torch.float32)
        ends = [stack.names(module.parameters()) for module in (stack.embedding, stack.head)]
        blocks = [stack.names(block.parameters()) for block in stack.blocks]
        self._parameters = stack.parameters
        self._names = [[*ends[0], *stack.anatomy.stem], *blocks, [*stack.anatomy.tail, *ends[1]]]
        self.names = ["embedding", *(f"block_{n}" for n in range(len(blocks))), "head"]
        types = getattr(stack.source.config.get_text_config(), "layer_types", None) or [None] * len(blocks)
        shapes = [tuple(self._parameters[name].shape for name in names) for names in blocks]
        self.kinds: Sequence[object] = ["embedding", *zip(shapes, types, strict=False), "head"]

    def tensors(self, layer: int) -> dict[str, Tensor]:
        return {name: self._parameters[name] for name in self._names[layer]}

    def load(self, layers: Collection[int]) -> None:
        for name in dict.fromkeys(name for layer in layers for name in self._names[layer]):
            self.stack.source.fill(name, 0, (values := torch.empty(self._parameters[name].shape)).view(-1))
            self._parameters[name].data = values.to(self.stack.device)

    def read(self, given: object, microbatches: int) -> Step:
        """One dict is cut between its rows."""
        batches = read_batches(given, self.stack)
        if isinstance(given, Mapping):
            rows = len(batches[0].input_ids)
            cuts = sorted({rows * n // microbatches for n in range(microbatches + 1)})
            batches = [batches[0].rows(start, end) for start, end in itertools.pairwise(cuts)]
        count, tokens = count_targets(batches), sum(batch.input_ids.numel() for batch in batches)
        signature = int(files.digest([batch.input_ids.tolist() for batch in batches], count)[:12], 16)
        contexts = [_Microbatch(batch.to(self.stack.device), count) for batch in batches]
        return Step([context.inputs.input_ids for context in contexts], contexts, tokens, count, signature)

    def run(self, layer: int, value: Tensor, context: _Microbatch) -> Tensor:
        stack, inputs = self.stack, context.inputs
        if layer == 0:
            # The table's own module may scale the rows, which the stem sees to.
            rows = functional.embedding(value, stack.embedding.weight, stack.embedding.padding_idx)
            hidden, context.calls = stack.stem(inputs, rows)
            return hidden
        if layer <= len(stack.blocks):
            return stack.block(layer - 1, value, self._calls(context)[layer - 1])
        counted = inputs.targets >= 0
        logits = stack.anatomy.logits(stack.head(stack.tail(value)[counted]))
        loss = functional.cross_entropy(logits.float(), inputs.targets[counted], reduction="sum")
        return loss / context.step_targets

    def set_training(self, is_training: bool) -> None:
        self.stack.model.train(is_training)

    def fingerprint(self) -> str:
        return self.stack.source.fingerprint()

    def save(self, folder: Path, fill: Fill, dtype: torch.dtype) -> None:
        self.stack.source.save(folder, {name for names in self._names for name in names}, fill, dtype)

    def _calls(self, context: _Microbatch) -> list[Call]:
        """Masks and positions depend on no weight, so each rank works them out instead of receiving them."""
        if not context.calls:
            rows = self.stack.hollow((*context.inputs.input_ids.shape, self.stack.embedding.embedding_dim))
            with torch.no_grad(), self.stack.private_randomness():
                _, context.calls = self.stack.stem(context.inputs, rows)
        return context.calls


class Modules:
    """Tensors are named as in `nn.Sequential(*layers).state_dict()`."""

    def __init__(
        self, layers: Iterable[nn.Module], loss_fn: Callable[..., Tensor], device: torch.device
    ) -> None:
        self._layers, self._loss_fn, self._device = list(layers), loss_fn, device
        if not self._layers or not all(isinstance(layer, nn.Module) for layer in self._layers):
            raise InputError("The model is a Hugging Face id, a folder, or a sequence of modules.")
        self._whole = nn.Sequential(*self._layers)
        self.names = [f"{type(layer).__name__}_{index}" for index, layer in enumerate(self._layers)]
        self.kinds: Sequence[object] = self.names
        first: dict[int, str] = {}
        self._aliases = {key: first.setdefault(id(tensor), key) for key, tensor in self._state().items()}

    def tensors(self, layer: int) -> dict[str, Tensor]:
        state = self._layers[layer].state_dict(prefix=f"{layer}.", keep_vars=True)
        return {self._aliases[key]: tensor for key, tensor in state.items() if key in self._aliases}

    def load(self, layers: Collection[int]) -> None:
        for layer in layers:
            if any(tensor.is_meta for tensor in self.tensors(layer).values()):
                raise InputError(f"The plan gives layer {layer} to this rank, but it is on the meta device.")
            self._layers[layer].to(self._device)

    def read(self, given: object, microbatches: int) -> Step:
        pairs = given if isinstance(given, Sequence) else ()
        if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            raise InputError("A step takes a list of microbatches, each a tuple (input, target).")
        moved = _pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self._device), list(pairs))
        count = len(moved)
        return Step([pair[0] for pair in moved], [(pair[1], count) for pair in moved], count, count, count)

    def run(self, layer: int, value: Any, context: tuple[Any, int]) -> Any:
        output = self._layers[layer](value)
        if layer < len(self._layers) - 1:
            return output
        if not isinstance(loss := self._loss_fn(output, context[0]), Tensor) or loss.dim():
            raise InputError("loss_fn must return a tensor with one number and no dimensions.")
        return loss / context[1]

    def set_training(self, is_training: bool) -> None:
        """Modules that the user keeps in eval mode stay there."""
        if not is_training:
            self._training = [module for module in self._whole.modules() if module.training]
        for module in self._training:
            module.training = is_training

    def fingerprint(self) -> str:
        return files.digest({key: tensor.shape for key, tensor in self._state().items()})

    def save(self, folder: Path, fill: Fill, dtype: torch.dtype) -> None:
        specs = {
            key: Spec(dtype if tensor.is_floating_point() else tensor.dtype, tuple(tensor.shape))
            for key, tensor in self._state().items()
        }
        with files.atomic_files(folder, last=WEIGHTS, replacing=is_weights_file) as scratch:
            write_tensors(
                scratch / WEIGHTS, specs, lambda key, start, out: fill(self._aliases[key], start, out)
            )

    def _state(self) -> dict[str, Tensor]:
        state = self._whole.state_dict(keep_vars=True)
        return {key: tensor for key, tensor in state.items() if isinstance(tensor, Tensor)}


Chain = LanguageModel | Modules
"""Layers of one of its `kinds` take the same time. The last one gives a microbatch's share of the loss.

A layer's `tensors` are its parameters and lasting buffers. One that is tied goes by one name everywhere.
"""
