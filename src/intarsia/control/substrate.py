"""A leased device as a layer of a PyTorch model."""

from collections.abc import Mapping
from typing import Any

import torch

from intarsia.control.client import Lease
from intarsia.errors import InputError, suggest


class Substrate(torch.nn.Module):
    """Each row of the input's last dimension is one run, with all of a run's checks.

    A device has no gradient. With a `surrogate`, a differentiable model of it, values come from the device
    and gradients from the model.
    """

    def __init__(
        self,
        lease: Lease,
        operation: str,
        parameters: Mapping[str, float] | None = None,
        *,
        surrogate: torch.nn.Module | None = None,
    ) -> None:
        super().__init__()
        operations = lease._client.describe(lease.resource_id)["contract"]["operations"]
        usable = {name: terms for name, terms in operations.items() if "input" in terms and "output" in terms}
        if operation not in usable:
            hint = suggest(operation, usable) if usable else ""
            raise InputError(f"{lease.resource_id} has no {operation!r} with an input and an output. {hint}")
        self.lease, self.operation, self.surrogate = lease, operation, surrogate
        self._settings, self._input = dict(parameters or {}), usable[operation]["input"]
        self.in_features: int = self._input["size"]
        self.out_features: int = usable[operation]["output"]["size"]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        low, high = self._input["min"], self._input["max"]
        if x.shape[-1:] != (self.in_features,) or not x.is_floating_point():
            raise InputError(
                f"{self.operation} takes floats of shape (..., {self.in_features}), "
                f"not {x.dtype} {tuple(x.shape)}."
            )
        # Otherwise the rows before a bad one would wear the device for nothing.
        if not ((x >= low) & (x <= high)).all():
            raise InputError(
                f"{self.operation} takes values from {low:g} to {high:g}. Clamp or squash them first."
            )
        if self.surrogate is None or not torch.is_grad_enabled():
            return _OnDevice.apply(self, x, None)
        modelled = self.surrogate(x)
        if modelled.shape != (shape := (*x.shape[:-1], self.out_features)):
            raise InputError(
                f"The surrogate gives the shape {tuple(modelled.shape)}, and the device {shape}."
            )
        return _OnDevice.apply(self, x.detach(), modelled)

    def extra_repr(self) -> str:
        return f"{self.lease.resource_id}, {self.operation}{', simulated' if self.lease.simulated else ''}"

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        # A bound such as 0.1 may round outward in the tensor's precision.
        rows = x.cpu().double().clamp(self._input["min"], self._input["max"]).reshape(-1, self.in_features)
        outputs = [self.lease.invoke(self.operation, row, self._settings)["output"] for row in rows]
        return x.new_tensor(outputs).reshape(*x.shape[:-1], self.out_features)


class _OnDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Substrate, x: torch.Tensor, modelled: torch.Tensor | None) -> torch.Tensor:
        ctx.has_surrogate = modelled is not None
        return layer._run(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        if not ctx.has_surrogate:
            raise InputError("A device has no gradient. Give Substrate a surrogate, or detach its input.")
        return None, None, gradient
