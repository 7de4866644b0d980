"""`intarsia.PipelineTrainer`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError
from intarsia.pipeline.chains import Chain, LanguageModel, Modules
from intarsia.pipeline.engine import Engine
from intarsia.pipeline.plan import read_plan
from intarsia.pipeline.team import Team
from intarsia.training.arguments import number
from intarsia.training.trainer import Trainer


class PipelineTrainer(Trainer[Engine]):
    """Trains one rank's layers of a model by a plan. Every rank makes the same calls, with the same batches.

    `model` is a Hugging Face causal language model, or modules that run one after another and end in
    `loss_fn(output, target)`. A rank that is silent for `timeout_s` counts as dead.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Iterable[nn.Module],
        plan: str | os.PathLike[str] | Mapping[str, Any],
        lr: float = 1e-5,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        *,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        timeout_s: float = 600,
    ) -> None:
        super().__init__(lr, weight_decay)
        limit = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm, positive=True)
        checked = read_plan(plan)
        team = Team(device, number("timeout_s", timeout_s, positive=True))
        try:
            with team.together():
                chain = _chain(model, loss_fn, team.device)
            self._open = Engine(chain, checked, team, team.choose_dtype(precision), limit)
        except BaseException:
            team.close()
            raise

    def backward(self, batch: Any) -> float:
        """For your own optimizer: replace `.grad` with the step's clipped gradient, and return its loss."""
        outcome = self._engine.backward(batch)
        self.grad_norm = outcome.grad_norm
        return outcome.loss

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's."""
        return iter(self._engine.parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return iter(self._engine.parameters.values())


def _chain(model: object, loss_fn: Callable[..., torch.Tensor] | None, device: torch.device) -> Chain:
    if isinstance(model, str | os.PathLike):
        if loss_fn is not None:
            raise InputError("A language model brings its own loss. Leave loss_fn out.")
        return LanguageModel(model, device)
    if not isinstance(model, Iterable):
        raise InputError("The model is a Hugging Face id, a folder, or a sequence of modules.")
    if not callable(loss_fn):
        raise InputError("A sequence of modules needs loss_fn(output, target).")
    return Modules(model, loss_fn, device)
