"""A stage's run on one microbatch, whose backward pass comes in two parts.

Linear layers, convolutions and embeddings put off their weight gradients. Every other parameter, such as a
norm's, gets its gradient along with the input's.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intarsia.errors import InputError

Tensor = torch.Tensor
Value = Tensor | tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]
Jobs = list[Callable[[], object]]
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_DEFERRED = {functional.linear, torch.addmm, functional.embedding, *_CONVOLUTIONS}


class Run:
    def __init__(
        self,
        function: Callable[[Any], Any],
        value: Any,
        is_first: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """The first stage's `value` is the user's own, of any kind."""
        self._inputs = () if is_first else tensors_in(value)
        self._jobs: Jobs = []
        is_mixed = dtype != torch.float32
        with (
            torch.autocast(device.type, dtype, cache_enabled=False) if is_mixed else contextlib.nullcontext(),
            _Deferring(self._jobs),
        ):
            # Autograd forbids writing to a leaf, which a stage that starts with an in-place layer would.
            output = function(value if is_first else each(value, Tensor.clone))
        self._edges = [
            torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else None
            for tensor in tensors_in(output)
        ]
        self._output: Value | None = each(output, as_leaf)

    def take_output(self) -> Value:
        output, self._output = self._output, None
        assert output is not None
        return output

    def input_gradient(self, gradients: Gradients) -> Gradients:
        pairs = zip(self._edges, gradients, strict=True)
        if reached := [(edge, gradient) for edge, gradient in pairs if edge and gradient is not None]:
            torch.autograd.backward([edge for edge, _ in reached], [gradient for _, gradient in reached])
        inputs, self._inputs, self._edges = self._inputs, (), []
        return tuple(tensor.grad for tensor in inputs)

    def weight_gradient(self) -> None:
        with torch.no_grad():
            while self._jobs:
                self._jobs.pop()()


def tensors_in(value: object) -> tuple[Tensor, ...]:
    tensors = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(
            f"A stage returned a {type(value).__name__}, and must return a tensor or a tuple of them."
        )
    return tensors


def each(value: Value, change: Callable[[Tensor], Tensor]) -> Value:
    return tuple(map(change, value)) if isinstance(value, tuple) else change(value)


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


@contextlib.contextmanager
def fresh_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Reuses their memory, whose pages cost more to fault in than to clear. Those not reached end as None."""
    cleared = [
        (parameter, parameter.grad.zero_(), parameter.grad._version)
        for parameter in parameters
        if parameter.grad is not None
    ]
    try:
        yield
    finally:
        for parameter, gradient, version in cleared:
            if parameter.grad is gradient and gradient._version == version:
                parameter.grad = None


class _Deferring(TorchFunctionMode):
    def __init__(self, jobs: Jobs) -> None:
        super().__init__()
        self._jobs = jobs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Checkpointing recomputes without this mode, and would then find other saved tensors.
        if func in _DEFERRED and torch.is_grad_enabled() and not _is_checkpointed():
            if func is functional.linear and not kwargs and _can_wait(args[1]) and args[1].dim() == 2:
                return self._product(args[0], args[1], args[2] if len(args) > 2 else None, False)
            if func is torch.addmm and not kwargs and len(args) == 3 and _can_wait(args[2]):
                return self._product(args[1], args[2], args[0], True)
            if func in _CONVOLUTIONS and not kwargs and len(args) > 2:
                weights = [weight for weight in args[1:3] if weight is not None]
                if all(map(_can_wait, weights)):
                    return _Apart.apply(args[0], lambda x: func(x, *args[1:]), self._jobs, *weights)
            if func is functional.embedding and _can_wait(args[1]):
                options = {**(kwargs or {}), "norm_type": None}
                padding = options.pop("padding_idx", None)
                if len(args) == 2 and not any(options.values()):
                    return _Lookup.apply(args[0], args[1], padding, self._jobs)
        return func(*args, **kwargs or {})

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_flipped: bool) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return _Product.apply(x, weight, bias, is_flipped, self._jobs)


class _Product(torch.autograd.Function):
    """The weight gradient goes straight into its sum, with no tensor of its own.

    GPT-2's weights are flipped.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_flipped: bool, jobs: Jobs
    ) -> Tensor:
        context.save_for_backward(x)
        context.weight, context.is_flipped, context.jobs = weight, is_flipped, jobs
        # A view, as `linear` may give, can't be written to by a later layer.
        return functional.linear(x, weight.T if is_flipped else weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, gradient = context.saved_tensors, context.weight, gradient.contiguous()
        sides = [side.reshape(-1, side.shape[-1]) for side in (gradient, x)]
        context.jobs.append(partial(_add_product, weight, *sides[:: -1 if context.is_flipped else 1]))
        needs_input, _, needs_bias, *_ = context.needs_input_grad
        matrix = weight.T if context.is_flipped else weight
        of_input = gradient @ matrix.to(gradient.dtype) if needs_input else None
        # Autograd sums the bias's gradient down to its shape.
        return of_input, None, gradient if needs_bias else None, None, None


class _Lookup(torch.autograd.Function):
    """PyTorch would build a whole table of zeros for each microbatch's few rows."""

    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding: int | None, jobs: Jobs) -> Tensor:
        context.job, context.jobs = partial(_add_rows, weight, ids, padding), jobs
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.jobs.append(partial(context.job, gradient))
        return (None,) * 4


class _Apart(torch.autograd.Function):
    """Any operation, in a graph of its own that is run backward twice: for its input, and for its weights."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, function: Callable[[Tensor], Tensor], jobs: Jobs, *weights: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            output = function(leaf := x.detach().requires_grad_())
        context.parts = leaf, torch.autograd.graph.get_gradient_edge(output), jobs, weights
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, edge, jobs, weights = context.parts
        del context.parts
        jobs.append(partial(torch.autograd.backward, [edge], [gradient], inputs=weights))
        is_needed = context.needs_input_grad[0]
        of_input = torch.autograd.grad([edge], [x], [gradient], retain_graph=True)[0] if is_needed else None
        return of_input, None, None, *[None] * len(weights)


def _add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype != weight.dtype:
        gradient_of(weight).add_(left.T @ right)
    elif weight.grad is None:
        weight.grad = left.T @ right
    else:
        weight.grad.addmm_(left.T, right)


def _add_rows(weight: Tensor, ids: Tensor, padding: int | None, gradient: Tensor) -> None:
    counted = ids != (-1 if padding is None else padding % len(weight))
    gradient_of(weight).index_add_(0, ids[counted], gradient[counted])


def _can_wait(weight: object) -> bool:
    """A hook must see the gradient pass."""
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.is_floating_point()
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    )


def _is_checkpointed() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "checkpoint" in getattr(hooks[0], "__module__", "")
