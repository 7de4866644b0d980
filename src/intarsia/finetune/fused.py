"""Liger's Triton kernels for RMSNorm, SwiGLU and the loss, wherever they give the same answers."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from intarsia.errors import summarize
from intarsia.finetune.loss import Loss, SlicedLoss, Totals
from intarsia.training.anatomy import Anatomy
from intarsia.training.stack import LayerStack

Tensor = torch.Tensor
Forward = Callable[[Tensor], Tensor]
# A slot's weights, their pinned copy and a pinned gradient. Pinned sizes are rounded up to powers of two.
_HOST_BYTES_A_WEIGHT = 20


def install(stack: LayerStack, notes: list[str], spare_host_bytes: int) -> Callable[..., Loss]:
    """Returns the loss to use. Liger's own patches would change transformers for the whole process."""
    try:
        liger = importlib.import_module("liger_kernel.transformers.functional")
    except Exception as error:
        notes.append(f"Liger's fused kernels are not used ({summarize(error)}). Install the extra finetune.")
        return SlicedLoss
    try:
        forwards = dict(_forwards(liger, stack))
        _try_loss(liger, stack)
    except Exception as error:
        notes.append(f"Liger's fused kernels are not used, since they fail here with {summarize(error)}.")
        return SlicedLoss
    for module, forward in forwards.items():
        module.forward = forward or module.forward
    if unlike := sorted({type(module).__name__ for module, forward in forwards.items() if not forward}):
        notes.append(
            f"Liger's kernels compute something else than {', '.join(unlike)}, which stay as they are."
        )
    if _HOST_BYTES_A_WEIGHT * _head_size(stack) > spare_host_bytes:
        notes.append("Liger's fused loss is not used, since the memory budget doesn't hold the whole head.")
        return SlicedLoss
    if stack.anatomy.scale != 1:
        notes.append("Liger's fused loss is not used, since this model scales its logits.")
        return SlicedLoss
    return partial(FusedLoss, liger)


def loss_bytes(stack: LayerStack) -> int:
    """Liger makes the head's gradient in fp32, and a copy in the head's dtype."""
    return (4 + stack.dtype.itemsize) * _head_size(stack)


def _head_size(stack: LayerStack) -> int:
    return sum(parameter.numel() for parameter in stack.head.parameters())


class FusedLoss:
    """It takes the head whole, and gives all gradients in one pass."""

    def __init__(self, liger: Any, hidden: Tensor, targets: Tensor, anatomy: Anatomy, learns: bool) -> None:
        self._hidden, self._learns = hidden.detach().requires_grad_(learns), learns
        kernel = liger.liger_fused_linear_cross_entropy
        self._loss = partial(kernel, target=targets, softcap=anatomy.cap, accum_dtype=torch.float32)

    def absorb(self, rows: range, weight: Tensor, bias: Tensor | None) -> None:
        head = [part.detach().requires_grad_(self._learns) for part in (weight, bias) if part is not None]
        with torch.enable_grad():
            loss = self._loss(self._hidden, head[0], bias=None if bias is None else head[1])
        self._mean = float(loss.detach())
        self._gradients = torch.autograd.grad(loss, [self._hidden, *head]) if self._learns else ()

    def finish(self) -> tuple[float, Tensor | None]:
        return self._mean, self._gradients[0] if self._learns else None

    def add_gradient(self, rows: range, weight: Tensor, bias: Tensor | None, totals: Totals) -> None:
        for total, gradient in zip(totals, self._gradients[1:], strict=False):
            if total is not None:
                total += gradient


def _try_loss(liger: Any, stack: LayerStack) -> None:
    """So that a kernel that can't be compiled fails now, and not in the first step."""
    ones = torch.ones(16, 16, dtype=stack.dtype, device=stack.device)
    FusedLoss(liger, ones, ones[0].long(), stack.anatomy, learns=True).absorb(range(16), ones, None)


def _forwards(liger: Any, stack: LayerStack) -> Iterator[tuple[nn.Module, Forward | None]]:
    """Each module that Liger has a kernel for, with that kernel if it gives the same answers."""
    verdicts: dict[str, list[bool]] = {}
    for module in stack.model.modules():
        if candidates := list(_candidates(liger, module)):
            settings = [setting for setting in vars(module).items() if isinstance(setting[1], float)]
            kind = f"{module}{settings}{[parameter.shape for parameter in module.parameters()]}"
            if kind not in verdicts:
                verdicts[kind] = [_agrees(stack, module, forward) for forward in candidates]
            yield module, next(itertools.compress(candidates, verdicts[kind]), None)


def _candidates(liger: Any, module: Any) -> Iterator[Forward]:
    is_gated = dict(module.named_children()).keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if type(module).__name__.endswith("RMSNorm") and epsilon and getattr(module, "weight", None) is not None:
        # Gemma stores its weights less one.
        yield lambda x: liger.liger_rms_norm(x, module.weight, epsilon, 0.0, "llama", False)
        yield lambda x: liger.liger_rms_norm(x, module.weight, epsilon, 1.0, "gemma", False)
    elif is_gated and "SiLU" in type(module.act_fn).__name__:
        yield lambda x: module.down_proj(liger.liger_swiglu(module.gate_proj(x), module.up_proj(x)))


def _agrees(stack: LayerStack, module: nn.Module, forward: Forward) -> bool:
    like = {"dtype": stack.dtype, "device": stack.device}
    random: Callable[..., Tensor] = partial(torch.randn, **like)
    with stack.private_randomness(), torch.no_grad(), contextlib.suppress(TypeError):
        values = {
            parameter: random(parameter.shape) / parameter.shape[-1] ** (0.5 * (parameter.dim() - 1))
            for parameter in module.parameters()
        }
        with stack.bound(values):
            # Large enough to reach the limits at which some models clamp their gates.
            given = 40 * random(1, 4, next(module.parameters()).shape[-1])
            wanted = module(given).float()
            return bool((forward(given) - wanted).norm() <= 16 * torch.finfo(stack.dtype).eps * wanted.norm())
    return False
