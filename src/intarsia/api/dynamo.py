"""The backend behind `torch.compile(model, backend="intarsia")`."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from intarsia.api.optimizer import optimize
from intarsia.errors import InputError, suggest, warn_of_fallback
from intarsia.graph.fingerprints import fingerprint

_OPTIONS = ("tolerance", "backends", "budget_s")


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may set those arguments of `optimize` that `_OPTIONS` lists."""
    options = dict(options or {})
    if mode not in (None, "default"):
        raise InputError(
            f"The backend intarsia has no mode {mode!r}. Pass options={{'budget_s': ...}} instead."
        )
    for name in options.keys() - set(_OPTIONS):
        raise InputError(f"The backend intarsia has no option {name!r}. {suggest(name, _OPTIONS)}")
    if reason := _why_not(graph):
        warn_of_fallback(f"One of this model's graphs runs on plain PyTorch, because {reason}.")
        return graph.forward
    return _LazyGraph(graph, example_inputs, options).__call__


def _why_not(graph: torch.fx.GraphModule) -> str | None:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is on"

    def storages(nodes: Sequence[torch.fx.Node]) -> list[int]:
        fakes = (node.meta.get("example_value") for node in nodes)
        return [fake.untyped_storage()._cdata for fake in fakes if isinstance(fake, torch.Tensor)]

    # Optimized results share no memory, but the code after a graph break may write through a view.
    given = storages(graph.graph.find_nodes(op="placeholder"))
    returned = storages(graph.graph.output_node().all_input_nodes)
    goes_on = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", True)
    if not set(given).isdisjoint(returned) or (goes_on and len(set(returned)) < len(returned)):
        return "it returns a view of a tensor that lives on"
    return None


class _LazyGraph:
    """Optimizes on the first call, since Dynamo's own tracing is still under way when it asks for a backend.

    Dynamo passes a model's parameters as arguments. Here they become weights again, and the graph is
    optimized anew if they change.
    """

    def __init__(
        self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self.graph, self.options, self.lock = graph, options, threading.Lock()
        self.fakes = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        tensors = [index for index, value in enumerate(example_inputs) if isinstance(value, torch.Tensor)]
        self.weights = [index for index in tensors if isinstance(example_inputs[index], nn.Parameter)]
        # Buffers stay inputs, since a call may update them.
        self.tensors = [index for index in tensors if index not in self.weights]
        self.shown: dict[str, tuple[int, int]] = {}
        self.free: dict[str, dict[int, Any]] = {}
        for position, index in enumerate(self.tensors):
            for axis, size in enumerate(getattr(self.fakes[index], "shape", ())):
                if isinstance(size, torch.SymInt):
                    self.shown[str(size)] = position, axis
                    self.free.setdefault(str(position), {})[axis] = torch.export.Dim.AUTO
        self.versions: dict[tuple[int, ...], tuple[object, Callable[..., Any]]] = {}

    def __call__(self, *args: Any) -> Any:
        if not self.tensors:
            return self.graph(*args)
        weights = [args[index] for index in self.weights]
        # One compiled graph serves all the modules of a class, each with its own weights.
        owner, version = tuple(map(id, weights)), list(map(fingerprint, weights))
        numbers = self._numbers(args)
        with self.lock:
            if self.versions.get(owner, (None,))[0] != version:
                self.versions[owner] = version, self._optimize(args)
                for weight in weights[:1]:
                    weakref.finalize(weight, self.versions.pop, owner, None)
        outputs = self.versions[owner][1](*(args[index] for index in self.tensors), *numbers.values())
        needs_gradient = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        if not (needs_gradient and torch.is_grad_enabled()):
            return outputs
        return tuple(
            _NoBackward.apply(needs_gradient[0], [out])
            if isinstance(out, torch.Tensor) and out.is_floating_point()
            else out
            for out in outputs
        )

    def _numbers(self, args: Sequence[Any]) -> dict[int, Any]:
        """The arguments that are neither tensors nor the size of one."""
        others = {index: arg for index, arg in enumerate(args) if not isinstance(arg, torch.Tensor)}
        return {index: arg for index, arg in others.items() if str(self.fakes[index]) not in self.shown}

    def _optimize(self, args: Sequence[Any]) -> Callable[..., Any]:
        numbers = self._numbers(args)
        symbols = {i: str(fake) for i, fake in enumerate(self.fakes) if isinstance(fake, torch.SymInt)}
        sizes = {index: self.shown[symbol] for index, symbol in symbols.items() if index not in numbers}
        weights = {index: args[index] for index in self.weights}
        module = _WithWeights(self.graph, weights, [*self.tensors, *numbers], sizes)
        example = (*(args[index].detach() for index in self.tensors), *numbers.values())
        return optimize(module.eval(), example, dynamic_shapes=self.free or None, **self.options)


class _WithWeights(nn.Module):
    """Dynamo's graph as a module that owns its weights, and reads sizes from its tensors."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        weights: Mapping[int, nn.Parameter],
        given: Sequence[int],
        sizes: Mapping[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        # A function, so that copies of this module share the graph.
        self.run = lambda *args: graph.forward(*args)
        self.weights = nn.ParameterDict({str(index): weight for index, weight in weights.items()})
        self.given, self.sizes = given, sizes

    def forward(self, *inputs: Any) -> Any:
        args = dict(zip(self.given, inputs, strict=True))
        args |= {int(index): weight for index, weight in self.weights.items()}
        args |= {index: inputs[position].shape[axis] for index, (position, axis) in self.sizes.items()}
        return self.run(*(args[index] for index in range(len(args))))


class _NoBackward(torch.autograd.Function):
    """Makes training fail loudly, where it would otherwise miss gradients in silence."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, output: list[torch.Tensor]) -> torch.Tensor:
        return output[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise InputError("The backend intarsia is for inference only. Train the model without it.")
